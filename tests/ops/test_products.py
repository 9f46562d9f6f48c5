"""Shapes, layouts and types, against the reference, on every instruction set."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import LAYOUTS, MAIN_TYPES, assert_product, random, wide

import tilemul as tm
from tilemul.cpu.gemm.plan import GemmPlanner
from tilemul.cpu.gemm.strategies import Strategies
from tilemul.dispatch.call import forget_plans

MORE_ISAS = ["amx", "neon_i8mm"]

pytestmark = pytest.mark.usefixtures("isa")

sizes = st.sampled_from([0, 1, 1, 2, 3, 7, 16, 33, 70, 131, 600])
layouts = st.sampled_from(list(LAYOUTS))
batches = st.sampled_from(
    [((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((4,), (4,))]
)


@settings(max_examples=60)
@given(sizes, sizes, sizes, batches, st.sampled_from(MAIN_TYPES), layouts, layouts, layouts)
def test_any_shape_and_layout(m, k, n, batch, dtype, a_layout, b_layout, out_layout):
    a = LAYOUTS[a_layout](random((*batch[0], m, k), dtype))
    b = LAYOUTS[b_layout](random((*batch[1], k, n), dtype, 1))
    result = tm.matmul(a, b)
    assert_product(result, a, b)
    out = LAYOUTS[out_layout](np.full_like(result, 7))
    assert tm.matmul(a, b, out=out) is out
    assert_product(out, a, b)


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(MAIN_TYPES, repeat=2)))
def test_every_pairing(a_type, b_type):
    a, b = random((12, 77), a_type), random((77, 64), b_type)
    assert_product(tm.matmul(a, b), a, b)
    assert_product(tm.matmul(a, tm.pack(b)), a, b)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", [(3, 2301, 139), (29, 45, 19)])
def test_every_strategy_and_not_only_the_chosen(monkeypatch, dtype, layout, shape):
    m, k, n = shape
    a, b = (LAYOUTS[layout](random(size, dtype)) for size in ((m, k), (k, n)))
    bias, found = random((n,), dtype), []

    def only_the_next(isa, problem):
        found[:] = Strategies.all(isa, problem)
        return found[index]

    monkeypatch.setattr(GemmPlanner, "cheapest", only_the_next)
    for index in itertools.count():
        forget_plans()
        assert_product(tm.matmul(a, b, bias=bias), a, b, bias=bias)
        if index + 1 == len(found):
            break
    assert index >= 3


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("shape", [(2503, 300, 64), (192, 2500, 1100), (8, 70_001, 16)])
def test_many_blocks_and_tasks(dtype, shape):
    m, k, n = shape
    a, b = random((m, k), dtype), random((k, n), dtype)
    if dtype == "uint8":
        b //= 4
    assert_product(tm.matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 3, 5), (5,)),
        ((3, 5), (40, 5, 1)),
        ((2, 1, 3, 1, 3, 5), (2, 1, 2, 5, 3)),
        ((0, 3, 5), (5, 3)),
        ((1, 3, 5), (0, 5, 3)),
        ((0,), (0,)),
    ],
)
def test_numpys_shape_rules(a_shape, b_shape):
    a, b = random(a_shape), random(b_shape, seed=1)
    residual = random(np.shape(a @ b), seed=2)
    for _ in range(2):  # the second call takes the shortcut
        assert type(tm.matmul(a, b)) is type(a @ b)
        assert_product(tm.matmul(a, b, residual=residual), a, b, residual=residual)


def test_zero_strides_and_any_stride_on_an_axis_of_one():
    row, b = random((1, 40)), random((40, 24))
    strided = np.lib.stride_tricks.as_strided
    for a in (np.broadcast_to(row, (9, 40)), strided(row, (1, 40), (-(2**50) - 3, 4))):
        assert_product(tm.matmul(a, b), a, b)
    same = np.broadcast_to(np.float32(1.5), (40, 24))
    assert_product(tm.matmul(b.T, same), b.T, same)


def test_empty_sum_is_zero_then_the_epilogue():
    bias, out = random((20,)), np.full((3, 20), np.nan, "f")
    tm.matmul(np.ones((3, 0), "f"), np.ones((0, 20), "f"), out=out)
    np.testing.assert_array_equal(out, 0)
    for dtype in ("float32", "int8"):
        weights = tm.pack(np.ones((0, 20), dtype))
        result = tm.matmul(np.ones((3, 0), dtype), weights, bias=bias, activation="relu")
        np.testing.assert_array_equal(result, np.tile(np.maximum(bias, 0), (3, 1)))


@pytest.mark.parametrize("shape", [(1, 16384, 300), (4, 16384, 256), (64, 16384, 64)])
@pytest.mark.parametrize("prepare", [np.asarray, np.asfortranarray, tm.pack])
def test_float32_error_in_norm(shape, prepare):
    m, k, n = shape
    a, b = random((m, k)), random((k, n))
    expected = wide(a) @ wide(b)
    assert np.linalg.norm(tm.matmul(a, prepare(b)) - expected) < 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(1, 3000, 900), (130, 700, 250), (5, 40_000, 7), (900, 2000, 2)])
def test_same_bits_on_any_number_of_threads(shape):
    m, k, n = shape
    a, b = random((m, k)), random((k, n))
    results = []
    for threads in (1, 2, 7):
        tm.set_num_threads(threads)
        results.append(tm.matmul(a, b, activation="gelu").tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("format", [None, "bfloat16"])
def test_a_rows_bits_do_not_depend_on_the_others_with_packed_weights(format):
    a, weights, bias = random((257, 1100)), tm.pack(random((1100, 75)), format), random((75,))
    together = tm.matmul(a, weights, bias=bias, activation="silu")
    for rows in (slice(0, 1), slice(100, 103), slice(240, 257), 256):
        alone = tm.matmul(a[rows], weights, bias=bias, activation="silu")
        assert alone.tobytes() == together[rows].tobytes()
