"""An independent reference, in float64 and Python's integers, and data as users really have it."""

import ctypes
import math
import mmap
import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ("float64", "float32", "bfloat16", "float16")
MAIN_TYPES = (*FLOATS, "int8", "uint8")
# The most that storing in each type may change a value, as a share of it.
ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "bfloat16": 2.0**-8, "float16": 2.0**-11}

_erfc = np.vectorize(math.erfc, otypes=[float])
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
}


def random(shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.2
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if dtype.kind == "c":
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_product(actual, a, b, scale=1, bias=0, residual=0, activation=None):
    """Checks every element against its own bound, so that no bad one hides in a norm."""
    a, b, actual = np.asarray(a), np.asarray(b), np.asarray(actual)
    scale, offset = wide(scale), wide(bias) + wide(residual)
    expected = ACTIVATIONS[activation](scale * (wide(a) @ wide(b)) + offset)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "iu":
        np.testing.assert_array_equal(actual, expected)
        return
    summed_in = "float64" if "float64" in (a.dtype.name, b.dtype.name) else "float32"
    size = abs(scale) * (abs(wide(a)) @ abs(wide(b))) + abs(wide(bias)) + abs(wide(residual))
    bound = 16 * ROUNDING[summed_in] * (size + (activation is not None))
    bound = bound + ROUNDING[actual.dtype.name] * abs(expected) + 6e-8 * (actual.itemsize == 2)
    error = abs(wide(actual) - expected)
    assert np.all(error <= bound), f"off by {np.max(error / (bound + 1e-300)):.3g} times the bound"


def attended(q, k, v, mask=None, causal=False, window=None, scale=None, softcap=None):
    """Attention. Whatever sees a value that is not finite is NaN."""
    if q.ndim == k.ndim == v.ndim == 2:
        return attended(q[None], k, v, mask, causal, window, scale, softcap)[0]
    q, k, v = (wide(x).reshape((1, *x.shape)[-max(3, x.ndim) :]) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    lead, (m, depth), n = (
        np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v))),
        q.shape[-2:],
        k.shape[-2],
    )
    with np.errstate(all="ignore"):
        scores = q @ k.mT * (max(depth, 1) ** -0.5 if scale is None else scale)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        bias = (
            0.0
            if mask is None
            else np.where(mask, 0, -np.inf)
            if mask.dtype == bool
            else wide(mask)
        )
        age = np.arange(m)[:, None] + n - m - np.arange(n)
        seen = (bias != -np.inf) & ((age >= 0) | (not causal)) & (age < (window or np.inf))
        seen = np.broadcast_to(seen, (*lead, m, n))
        scores = np.where(seen, scores + bias, -np.inf)
        weights = np.where(seen, np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf)), 0)
        total = np.where(seen.any(-1, keepdims=True), weights.sum(-1, keepdims=True), 1)
        finite = np.isfinite(v)
        return np.where(seen @ ~finite, np.nan, weights @ np.where(finite, v, 0)) / total


def _stepped(x):
    big = np.full([2 * size + 1 for size in x.shape], _poison(x.dtype), x.dtype)
    view = big[(*[slice(1, None, 2)] * x.ndim, ...)]
    view[...] = x
    return view


def _padded(x):
    """Rows a page apart, with poison just past each one's end."""
    big = np.full((*x.shape[:-1], x.shape[-1] // 1024 * 1024 + 1024), _poison(x.dtype), x.dtype)
    big[..., : x.shape[-1]] = x
    return big[..., : x.shape[-1]]


def _unaligned(x):
    view = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    view[...] = x
    return view


def _field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def _poison(dtype):
    return 99 if dtype.kind in "iub" else np.nan


# Each gives a new array of the same values.
LAYOUTS = {
    "contiguous": np.copy,
    "transposed": lambda x: x.copy() if x.ndim < 2 else x.mT.copy().mT,
    "fortran": lambda x: x.copy(order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "stepped": _stepped,
    "padded": _padded,
    "unaligned": _unaligned,
    "field": _field,
    "big-endian": lambda x: x.copy() if x.dtype == BFLOAT16 else x.astype(x.dtype.newbyteorder()),
}


def guard(memory, *offsets):
    """Makes the pages there fault on any access."""
    for offset in offsets:
        page = ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))
        else:
            assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def python(code, timeout=120, **environment):
    """Runs code in a new process, and gives what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
