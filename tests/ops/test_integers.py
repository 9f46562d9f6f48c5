"""Integers are exact, or the call raises."""

import numpy as np
import pytest
from reference import assert_product, random

import tilemul as tm

MORE_ISAS = ["avx_vnni", "avx512", "amx", "neon_dot", "neon_i8mm"]

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize(
    ("a", "b", "k", "expected"),
    [
        (np.uint8(255), np.int8(127), 2, 64770),
        (np.int8(-128), np.int8(-128), 64, 1048576),
        (np.int8(-128), np.uint8(255), 67, -2186880),
        (np.uint8(255), np.uint8(255), 33025, 2147450625),
    ],
)
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 64), (12, 64)])
def test_extremes_do_not_saturate(a, b, k, expected, m, n):
    left, right = np.full((m, k), a), np.full((k, n), b)
    for weights in (right, tm.pack(right)):
        result = tm.matmul(left, weights)
        assert result.dtype == np.int32
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (12, 64)])
def test_overflow_of_int32_raises_and_int64_holds_it(m, n):
    a, b = np.full((m, 40_000), 255, np.uint8), np.full((40_000, n), 255, np.uint8)
    for weights in (b, tm.pack(b)):
        for _ in range(2):
            with pytest.raises(OverflowError, match="out_dtype"):
                tm.matmul(a, weights)
        np.testing.assert_array_equal(tm.matmul(a, weights, out_dtype="int64"), 2601000000)
    np.testing.assert_array_equal(tm.matmul(a // 255, b), 255 * 40_000)


def test_a_narrow_out_raises_only_if_a_value_does_not_fit():
    a, out = np.array([[100, 100]], np.int8), np.zeros((1, 1), np.int8)
    assert tm.matmul(a, np.array([[1], [-1]], np.int8), out=out, bias=-128) == -128
    with pytest.raises(OverflowError):
        tm.matmul(a, np.ones((2, 1), np.int8), out=out)
    with pytest.raises(OverflowError):
        tm.matmul(a, -np.ones((2, 1), np.int8), out_dtype="uint64")


def test_lanes_past_the_last_column_cannot_overflow():
    a, b = np.full((2, 1), -100, np.int8), np.full((1, 3), 10, np.int8)
    np.testing.assert_array_equal(tm.matmul(a, b, bias=1005, out_dtype="int8"), 5)


def test_integer_steps_are_exact():
    a, b = random((7, 50), "int8"), random((50, 21), "uint8")
    bias = np.arange(21) + 2**60
    product = a.astype(object) @ b.astype(object)
    result = tm.matmul(a, b, scale=-3, bias=bias, activation="relu", out_dtype="int64")
    assert result.tolist() == (-3 * product + bias.astype(object)).tolist()
    assert (
        tm.matmul(a, b, scale=2, activation="relu").tolist() == np.maximum(2 * product, 0).tolist()
    )
    for steps in ({"scale": 2**62}, {"bias": 2**63 - 1}):
        with pytest.raises(OverflowError):
            tm.matmul(a, b, out_dtype="int64", **steps)


def test_a_float_step_gives_floats_or_requantises():
    a, b, scale = random((7, 50), "uint8"), random((50, 21), "int8"), np.float32(2**-9)
    result = tm.matmul(a, b, scale=scale)
    assert result.dtype == np.float32
    assert_product(result, a, b, scale=scale)
    expected = np.clip(np.rint(result), -128, 127)
    np.testing.assert_array_equal(tm.matmul(a, b, scale=scale, out_dtype="int8"), expected)


@pytest.mark.parametrize(
    ("a_type", "b_type", "result_type"),
    [
        ("int16", "int16", "int64"),
        ("uint16", "int8", "int64"),
        ("bool", "int8", "int32"),
        ("uint8", "bool", "int32"),
        ("int32", "int8", "int32"),
        ("uint32", "int32", "int64"),
        ("uint64", "uint64", "uint64"),
        ("int64", "int64", "int64"),
        ("bool", "bool", "bool"),
    ],
)
def test_other_integers_are_exact_or_wrap_as_in_numpy(a_type, b_type, result_type):
    a, b = random((6, 23), a_type), random((23, 16), b_type)
    expected = a.astype(result_type) @ b.astype(result_type)
    for weights in (b, np.asfortranarray(b), tm.pack(b)):
        np.testing.assert_array_equal(tm.matmul(a, weights), expected, strict=True)


def test_steps_on_wide_integers_lose_nothing_of_an_input():
    unsigned, signed = np.ones(2, np.uint32), np.ones(2, np.int32)
    assert tm.matmul(unsigned, unsigned, bias=-5, out_dtype="float64") == -3
    assert tm.matmul(unsigned, unsigned, bias=-5, activation="relu") == 0
    assert tm.matmul(signed, signed, bias=np.array(2**40), out_dtype="float64") == 2**40 + 2
    assert tm.matmul(signed, signed, bias=2**31 - 1) == -(2**31) + 1  # as in NumPy
    most = np.full(1, 2**64 - 1, np.uint64)
    for a, steps in ((signed, {"scale": 2**32}), (most, {"scale": most[0], "bias": -2})):
        with pytest.raises(OverflowError):
            tm.matmul(a, np.ones_like(a), **steps)


def test_bools_count_as_one_whatever_their_byte():
    odd = np.array([[2, 0, 255]], np.uint8).view(bool)
    assert tm.matmul(odd, odd.T, out_dtype="int32") == 2


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "uint32"])
def test_wide_integers_on_both_sides_of_32_bits(isa, dtype):
    """Values that fit take a shorter instruction, which must not outlive them."""
    low, high = max(np.iinfo(dtype).min, -(2**31)), 2**31 - 1
    rng, wide = np.random.default_rng(0), "uint64" if dtype == "uint64" else "int64"
    a, b = (rng.integers(low, high, shape, dtype) for shape in ((2, 90, 70), (70, 100)))
    a[0, 0, 0], b[0, 0] = low, high
    for x, value in ((a, high), (a, high + 1), (a, low), (b, low - 1), (b, np.iinfo(dtype).max)):
        x[..., -1, -1] = np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype=object)
        for right in (b, a[1].T):
            expected = a[1].astype(wide) @ right.astype(wide)
            np.testing.assert_array_equal(tm.matmul(a, right, out_dtype=wide)[1], expected)
            np.testing.assert_array_equal(tm.matmul(a[1], right, out_dtype=wide), expected)
