"""Lloyd's k-means on `topk`, timed beside scikit-learn's. Needs the `examples` extra."""

import time

import numpy as np
from scipy.sparse import csc_array
from sklearn.cluster import KMeans

import tilemul as tm

POINTS, DEPTH, CLUSTERS, STEPS = 100_000, 128, 1000, 10


def kmeans(points, centres, steps):
    """Gives the sum of squared distances to the nearest centres."""
    ones, starts = np.ones(len(points), points.dtype), np.arange(len(points) + 1)
    for _ in range(steps):
        labels = tm.topk(points, centres.T, 1, metric="l2")[1][:, 0]
        sums = csc_array((ones, labels, starts), (len(centres), len(points))) @ points
        counts = np.bincount(labels, minlength=len(centres))[:, None]
        centres = np.where(counts, sums / counts.clip(1), centres).astype(points.dtype)
    return tm.topk(points, centres.T, 1, metric="l2")[0].sum(dtype=float)


def theirs(points, centres, steps):
    return KMeans(len(centres), init=centres, max_iter=steps, tol=0).fit(points).inertia_


points = np.random.default_rng(0).standard_normal((POINTS, DEPTH), np.float32)
for name, run in (("tilemul", kmeans), ("scikit-learn", theirs)):
    run(points, points[:CLUSTERS], 1)  # compiles, and starts threads
    start = time.perf_counter()
    inertia = run(points, points[:CLUSTERS], STEPS)
    print(f"{name}: {time.perf_counter() - start:.2f} s, inertia {inertia:.6g}")
