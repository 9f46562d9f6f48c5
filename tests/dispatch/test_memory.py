"""Bounds, large offsets, scratch and leaks."""

import contextlib
import itertools
import mmap
import sys
import tracemalloc

import numpy as np
import pytest
from edges import PRODUCTS
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import MAIN_TYPES, assert_product, guard, python, random, wide

import tilemul as tm
from tilemul.cpu.runtime import kernels

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's mmap and /proc")


def fenced(x, order, at_end):
    """A copy of `x` that touches a page which faults on any access."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    guard(memory, 0, mmap.PAGESIZE + size)
    offset = mmap.PAGESIZE + (size - x.nbytes) * at_end
    copy = np.ndarray(x.shape, x.dtype, memory, offset, order=order)
    copy[...] = x
    return copy


sizes, orders = st.sampled_from([1, 3, 13, 37, 301]), st.sampled_from("CF")


@settings(max_examples=40)
@given(sizes, sizes, sizes, st.sampled_from(MAIN_TYPES), orders, orders, orders)
def test_no_access_past_either_end(isa, m, k, n, dtype, a_order, b_order, out_order):
    for at_end in (True, False):
        a = fenced(random((m, k), dtype), a_order, at_end)
        b = fenced(random((k, n), dtype), b_order, at_end)
        bias = fenced(random((n,), dtype), "C", at_end)
        out = fenced(tm.matmul(a, b), out_order, at_end)
        assert_product(tm.matmul(a, b, out=out), a, b)
        assert_product(tm.matmul(a, tm.pack(b), bias=bias, out=out), a, b, bias=bias)


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("m", [1, 13])
def test_no_access_past_the_end_with_quantised_weights(isa, precision, m):
    a, weights = (
        random((m, 77), "float32" if m == 1 else "float16"),
        tm.pack(random((77, 19)), "int4"),
    )
    expected = tm.matmul(a, weights, precision=precision)
    object.__setattr__(weights, "_storage", fenced(weights._storage, "C", True))
    out = fenced(np.zeros_like(expected), "C", True)
    tm.matmul(fenced(a, "C", True), weights, precision=precision, out=out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("format", ["int4", "float8_e4m3fn"])
def test_quantised_weights_are_never_whole_as_floats(format):
    b, a = np.ones((8192, 4096), "float16"), np.ones((64, 8192), "f")
    tracemalloc.start()
    weights = tm.pack(b, format)
    tm.matmul(a, weights)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most - weights.nbytes < 64 << 20  # as float32 they have 128 MB


def spread(x):
    """A copy whose rows are 2 GB apart."""
    memory = mmap.mmap(-1, 2**31 * len(x), flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    copy = np.ndarray(x.shape, x.dtype, memory, strides=(2**31, x.itemsize))
    copy[...] = x
    return copy


@linux
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_offsets_past_32_bits(dtype):
    a, b = spread(random((5, 5), dtype)), spread(random((5, 40), dtype))
    out = spread(np.zeros_like(tm.matmul(a, b)))
    assert_product(tm.matmul(a, b, out=out), a, b)
    assert_product(tm.matmul(a.T, tm.pack(b), residual=b, out=out), a.T, b, residual=b)
    np.testing.assert_array_equal(tm.topk(a, b, 3), tm.topk(a.copy(), b.copy(), 3))
    left, right = spread(random((5, 40), dtype, 1)), spread(random((40, 5), dtype))
    assert_product(PRODUCTS["folded"](left, right, out=out[:, :5]), left, right)
    image = b.reshape(1, 5, 8, 5)
    for view, groups in itertools.product((image, image.transpose(0, 3, 1, 2)), (1, 5)):
        w = random((5, 5 // groups, 3, 3), dtype)
        found, expected = (tm.conv2d(x, w, padding=1, groups=groups) for x in (view, view.copy()))
        np.testing.assert_allclose(wide(found), wide(expected), atol=0.02)


@pytest.mark.parametrize("size", [2**24, 2**40])
def test_a_result_too_large_for_memory(size):
    column = np.broadcast_to(np.float32(1), (size, 1))
    with pytest.raises(MemoryError):
        tm.matmul(column, column.T)
    assert tm.matmul(column[:3, 0], column[:3, 0]) == 3


@linux
def test_no_operand_is_copied_whole():
    code = """
        import resource, numpy as np, tilemul as tm
        big, thin = np.ones((8192, 8192), "float16"), np.ones((8192, 24), "float16")
        tm.matmul(thin.T, thin)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tm.matmul(big.T, thin), tm.matmul(thin.T, big)
        tm.matmul(thin, thin.T, out=big, residual=big)
        tm.matmul(big[:, :24], thin[:24], out=big[:, 24:48])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10)
    """
    assert int(python(code, TILEMUL_NUM_THREADS="2")) < 32  # MB, where one operand has 128


def test_many_calls_and_errors_leak_nothing():
    a, out, weights = np.ones((2, 2), "f"), np.ones((2, 2), "f"), tm.pack(np.ones((2, 2), "f"))

    def calls(quick, slow):
        for _ in range(quick):
            tm.matmul(a, a), tm.matmul(a[0], a[0]), tm.matmul(a, weights, scale=0.5, out=out)
        for _ in range(slow):
            tm.matmul(a, a, out=out, residual=out), tm.matmul(a, a, epilogue=lambda y: y * a)
            out[:] = 0
            with contextlib.suppress(ValueError):
                tm.matmul(a, a[:1])

    calls(2, 2)
    watched = a, out, weights, weights._storage, a.dtype
    references = [sys.getrefcount(x) for x in watched]
    calls(330_000, 0)
    tracemalloc.start()
    calls(5000, 1000)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 50_000
    assert [sys.getrefcount(x) for x in watched] == references


def test_a_thousand_shapes_share_a_few_kernels():
    rng, ones = np.random.default_rng(0), np.ones(300 * 300, "f")
    counts = [kernels.address.cache_info().misses]
    for _ in range(4):
        for m, k, n in rng.integers(1, 300, (250, 3)):
            result = tm.matmul(ones[: m * k].reshape(m, k), ones[: k * n].reshape(k, n))
            assert (result == k).all()
        counts.append(kernels.address.cache_info().misses)
    assert counts[-1] - counts[0] < 300
    assert counts[-1] - counts[-2] < 50
