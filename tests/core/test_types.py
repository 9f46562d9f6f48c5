"""The result's type."""

import numpy as np
import pytest
from reference import BFLOAT16

import tilemul as tm


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        ("float64", "float16", {}, "float64"),
        ("bfloat16", "bfloat16", {}, "bfloat16"),
        ("float16", "float16", {"bias": np.ones(2)}, "float16"),
        ("float16", "bfloat16", {}, "float32"),
        ("float16", "float32", {}, "float32"),
        ("float16", "int8", {}, "float32"),
        ("float8_e4m3fn", "float8_e5m2", {}, "float32"),
        ("float8_e5m2", "float16", {}, "float16"),
        ("int16", "bfloat16", {}, "float32"),
        ("int32", "float32", {}, "float64"),
        ("uint64", "int8", {}, "float64"),
        ("uint8", "int8", {"scale": 2, "activation": "relu"}, "int32"),
        ("uint8", "int8", {"scale": 2.0}, "float32"),
        ("uint8", "int8", {"activation": "tanh"}, "float32"),
        ("uint8", "int8", {"epilogue": lambda y: y}, "float32"),
        ("int32", "int8", {"bias": 0.5}, "float64"),
        ("float32", "float32", {"out_dtype": np.float16}, "float16"),
        ("float32", "float32", {"out_dtype": BFLOAT16}, "bfloat16"),
        ("float32", "float32", {"out_dtype": float}, "float64"),
        ("float32", "float32", {"precision": "int8"}, "float32"),
    ],
)
def test_result_type(a, b, options, expected):
    for _ in range(2):
        assert tm.matmul(np.ones((2, 2), a), np.ones((2, 2), b), **options).dtype == expected


@pytest.mark.parametrize(
    ("a", "expected"),
    [
        ("float64", "float64"),
        ("float32", "float32"),
        ("float16", "float16"),
        ("int32", "float32"),
        ("float8_e5m2", "float32"),
    ],
)
def test_result_type_with_a_format(a, expected):
    result = tm.matmul(np.ones((2, 2), a), tm.pack(np.ones((2, 2)), "bfloat16"))
    np.testing.assert_array_equal(result, np.full((2, 2), 2, expected), strict=True)


def test_a_wider_result_widens_a_wrapping_sum():
    a = np.array([2**30, 2**30], np.int32)
    assert tm.matmul(a, a) == 0
    assert tm.matmul(a, a, out_dtype="int64") == 2**61
    assert tm.matmul(a, a, scale=1.0) == 2.0**61
    assert tm.matmul(a, a, out_dtype="float32") == 2.0**61
    assert tm.matmul(a, a, scale=2.0**-58, out_dtype="int8") == 8


def test_uint64_with_a_signed_integer_stays_exact_in_an_integer_result():
    a, b = np.array([2**60 + 1], np.uint64), np.array([-1], np.int8)
    assert tm.matmul(a, b, out_dtype="int64").item() == -(2**60) - 1
    with pytest.raises(OverflowError):
        tm.matmul(a, b, out_dtype="int8")


def test_wide_integers_are_not_rounded_against_a_format():
    weights = tm.pack(np.ones((1, 1)), "float16")
    assert tm.matmul(np.array([2**24 + 1], np.int32), weights, out_dtype="float64") == 2**24 + 1


def test_lists_give_numpy():
    np.testing.assert_array_equal(tm.matmul([[1, 2]], [[3], [4]]), np.array([[11]]), strict=True)
