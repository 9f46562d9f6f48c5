"""A linear layer with bias and GELU in one call: checked, and timed beside NumPy."""

import math
import time
import timeit

import numpy as np

import tilemul as tm

M, K, N = 128, 384, 1536

rng = np.random.default_rng(0)
x = rng.standard_normal((M, K), np.float32)
weights = rng.standard_normal((K, N), np.float32) / math.sqrt(K)
bias = rng.standard_normal(N, np.float32)
packed = tm.pack(weights)  # once


def with_tilemul():
    return tm.matmul(x, packed, bias=bias, activation="gelu_tanh")


def with_numpy(x=x):
    y = x @ weights + bias
    return 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))


def milliseconds(function):
    time.sleep(0.3)  # until the other library's threads have stopped spinning
    return min(timeit.repeat(function, number=10, repeat=20)) * 100


exact = with_numpy(x.astype(np.float64))
error = np.linalg.norm(with_tilemul() - exact) / np.linalg.norm(exact)
if not error < 2e-6:
    raise SystemExit(f"wrong result: the relative error is {error:.1e}")

ours, theirs, bare = map(milliseconds, (with_tilemul, with_numpy, lambda: x @ weights))
print(f"gelu(x @ w + bias) in float32, {M} x {K} x {N}, on {tm.get_num_threads()} threads")
print(f"error against float64: {error:.1e}")
print(f"tilemul:           {ours:6.2f} ms")
print(f"NumPy:             {theirs:6.2f} ms, {theirs / ours:.1f} times as long")
print(f"NumPy, x @ w only: {bare:6.2f} ms")
