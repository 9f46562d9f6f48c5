"""What a call costs beyond its arithmetic: starting, new sizes, small repeats, and a program's
steps.

Each figure comes from a new process, most of them with an empty kernel cache.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from statistics import fmean
from typing import Any

import numpy as np

from ..cpu import host
from ..cpu.peak.kernels import PeakKernel
from ..cpu.runtime import kernels, pool
from ..cpu.runtime.program import Program, Step, link
from ..ops.matmul import matmul
from ..weights.pack import pack

_FIRST_CALL = """
import time, numpy as np
a, b = np.ones((100, 300), "float32"), np.ones((300, 203), "float32")
start = time.perf_counter()
import tilemul
tilemul.matmul(a, b, bias=b[0], activation="gelu")
print(time.perf_counter() - start)
"""
Figure = tuple[str, float]  # what it is, and seconds


def figures() -> Iterator[Figure]:
    yield from _first_calls()
    for measure in (new_shapes, new_rows, small_repeats, steps):
        with tempfile.TemporaryDirectory() as cache, get_context("spawn").Pool(1) as child:
            yield from child.apply(_with_cache, (cache, measure))


def _with_cache(cache: str, measure: Callable[[], Iterator[Figure]]) -> list[Figure]:
    os.environ["TILEMUL_CACHE_DIR"] = cache
    return list(measure())


def _first_calls(runs: int = 5) -> Iterator[Figure]:
    def once(cache: str) -> float:
        environment = {**os.environ, "TILEMUL_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))

    pairs = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((once(cache), once(cache)))
    for state, seconds in zip(("empty", "warm"), zip(*pairs, strict=True), strict=True):
        yield f"import and first call, {state} kernel cache", min(seconds)


def _once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def new_shapes(seed: int = 0, most: int = 128) -> Iterator[Figure]:
    """The mean over 1,000 shapes, after 500 others. Compiling counts."""
    rng, ones = np.random.default_rng(seed), np.ones(most * most, np.float32)
    shapes = dict.fromkeys(map(tuple, rng.integers(1, most + 1, (1600, 3)).tolist()))
    pairs = [(ones[: m * k].reshape(m, k), ones[: k * n].reshape(k, n)) for m, k, n in shapes]
    for name, multiply in (("", matmul), (", by NumPy", np.matmul)):
        seconds = [_once(partial(multiply, *pair)) for pair in pairs[:1500]]
        yield f"a new shape of up to {most} a side{name}", fmean(seconds[500:])


def new_rows(seed: int = 0) -> Iterator[Figure]:
    """The mean over 300 row counts, after 10 others, beyond the same call's time as a repeat."""
    rng = np.random.default_rng(seed)
    x, b = (rng.standard_normal(shape, np.float32) for shape in ((310, 128), (128, 96)))
    for format in (None, "int8"):
        layer = partial(matmul, b=pack(b, format), bias=b[0], precision=format)
        extra, compiled = [], 0
        for i, rows in enumerate(rng.permutation(len(x)) + 1):
            compiled = kernels.address.cache_info().misses if i == 10 else compiled
            *seconds, repeated = [_once(partial(layer, x[:rows])) for _ in range(4)]
            extra.append(seconds[0] - repeated)
        count = kernels.address.cache_info().misses - compiled
        yield f"a new M on {format or 'float32'} weights, with {count} compiled", fmean(extra[10:])


def small_repeats() -> Iterator[Figure]:
    for name, home in (("NumPy", "numpy"), ("PyTorch", "torch"), ("JAX", "jax.numpy")):
        if find_spec(home.partition(".")[0]):
            a, b = (__import__(home, fromlist="_").ones((4, 4)) for _ in "ab")
            for who, code in (("", "matmul(a, b)"), (", by its own @", "a @ b")):
                runs = timeit.repeat(
                    code, number=2000, repeat=50, globals={**globals(), **locals()}
                )
                yield f"a repeated 4 x 4 product of {name}{who}", min(runs) / 2000


def steps(count: int = 1000) -> Iterator[Figure]:
    """What each step of a program adds to tasks that are just long enough for all threads to
    join."""
    isa, threads = host.isa(), pool.get_num_threads()
    task = PeakKernel(isa.instructions[0], 12, 400)

    def best(*steps: Step) -> float:
        program = link(isa, Program(steps))
        return min(_once(partial(pool.launch, program)) for _ in range(100)) / count

    in_steps = best(*[Step(task, (), [], threads, threads, math.inf)] * count)
    at_once = best(Step(task, (), [], threads * count, threads, math.inf))
    yield f"a program's step on {threads} threads", in_steps - at_once
