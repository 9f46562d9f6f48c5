"""Special values, long sums and rounding."""

import numpy as np
import pytest
from edges import PRODUCTS
from reference import BFLOAT16, FLOATS, random, wide

import tilemul as tm

MORE_ISAS = ["avx512_bf16", "amx"]

pytestmark = pytest.mark.usefixtures("isa")


def converted(values, dtype):
    """Each value as a product with 1, stored in `dtype`."""
    return tm.matmul(np.ones((1, 1), values.dtype), values[None], out_dtype=dtype)[0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_zero_times_infinity(dtype):
    assert np.isnan(tm.matmul(np.array([0.0], dtype), np.array([np.inf], dtype)))


@pytest.mark.parametrize("prepare", [np.asarray, np.asfortranarray, tm.pack])
@pytest.mark.parametrize("m", [2, 13])
def test_nan_and_infinity_reach_only_what_depends_on_them(prepare, m):
    a, b = abs(random((m, 21))), abs(random((21, 19)))
    a[-1, -1], b[-1, -1] = np.nan, np.inf
    result = tm.matmul(a, prepare(b))
    assert np.isnan(result[-1]).all()
    assert np.isposinf(result[:-1, -1]).all()
    assert np.isfinite(result[:-1, :-1]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["rows", "packed-row"])
def test_sixteen_bit_operands_sum_in_float32(dtype, name):
    ones = np.ones(4096, dtype)
    assert tm.matmul(ones, ones) == 4096
    assert (PRODUCTS[name].dot(ones, ones) == 4096).all()


@pytest.mark.parametrize("name", ["row", "rows", "packed-row"])
def test_float16_partial_sums_may_pass_its_range(name):
    a = np.array([60000] * 600 + [-60000] * 600 + [32], "float16")  # each exact in float32
    assert (PRODUCTS[name].dot(a, np.ones_like(a)) == 32).all()


@pytest.mark.parametrize("k", [2**25, 2**21 + 4])
def test_a_very_long_sum_does_not_stick(k):
    ones = np.broadcast_to(np.float32(1), (k,))
    assert tm.matmul(ones, ones) == k


def test_a_long_sum_of_packed_weights_stays_accurate():
    a = np.full(2**20, 0.1, "f")
    result = tm.matmul(a, tm.pack(np.ones((2**20, 1), "f")))
    assert result[0] == pytest.approx(wide(a).sum(), rel=1e-5)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
def test_every_sixteen_bit_value_is_read_exactly(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(converted(values, "float32"), values.astype("f"))


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
def test_results_round_once_to_nearest_even(dtype):
    infinity = np.array(np.inf, dtype).view(np.uint16)
    grid = wide(np.arange(infinity, dtype=np.uint16).view(dtype))
    low, high = grid[:-1], grid[1:]
    middle, even = (low + high) / 2, np.where(np.arange(len(low)) % 2, high, low)
    np.testing.assert_array_equal(wide(converted(middle.astype("f"), dtype)), even)
    # Too near the middle for float32 to tell, so rounding twice would go wrong.
    np.testing.assert_array_equal(wide(converted(middle * (1 + 1e-12), dtype)), high)
    np.testing.assert_array_equal(wide(converted(-middle * (1 - 1e-12), dtype)), -low)


FLOAT8 = [np.dtype("float8_e4m3fn"), np.dtype("float8_e5m2")]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_value_is_read_exactly_and_gives_float32(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    for weights in (values[None], tm.pack(values[None])):
        result = tm.matmul(np.ones((1, 1), dtype), weights)
        np.testing.assert_array_equal(result[0], values.astype("f"), strict=True)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_results_round_to_nearest_even(dtype):
    sizes = np.arange(0x5F01, dtype=np.uint16).view("float16").astype("f")  # to 448, with ties
    values = np.concatenate([sizes, -sizes])
    np.testing.assert_array_equal(wide(converted(values, dtype)), wide(values.astype(dtype)))


def test_float8_overflow():
    values = np.array([500, -1e9, np.inf, np.nan], "f")
    np.testing.assert_array_equal(wide(converted(values, FLOAT8[0])), [448, -448, 448, np.nan])
    np.testing.assert_array_equal(
        wide(converted(values, FLOAT8[1])), [512, -np.inf, np.inf, np.nan]
    )


def test_too_large_for_float16_is_infinite():
    values = np.array([65519, 65520, -1e9, np.nan, np.inf], "f")
    expected = [65504, np.inf, -np.inf, np.nan, np.inf]
    np.testing.assert_array_equal(converted(values, "float16"), expected)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_requantising_rounds_to_even_then_saturates(source, dtype):
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 3e19, -3e19, np.inf, np.nan], source)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert converted(values, dtype).tolist() == [0, 2, 2, 0, max(-2, low), high, low, high, 0]
