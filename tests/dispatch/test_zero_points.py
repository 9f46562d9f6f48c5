"""ONNX's MatMulInteger and QLinearMatMul."""

import itertools

import numpy as np
import pytest
from reference import random

import tilemul as tm


def shifted(x, zero_point):
    return x.astype(np.int64) - (0 if zero_point is None else zero_point)


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(["int8", "uint8"], repeat=2)))
@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((), ()), ((12, 1), (64,)), (None, (1,)), ((1,), None)]
)
def test_zero_points_are_exact(isa, a_type, b_type, a_shape, b_shape):
    a, b = random((12, 77), a_type), random((77, 64), b_type)
    a_zero = None if a_shape is None else random(a_shape, a_type, 1)
    b_zero = None if b_shape is None else random(b_shape, b_type, 2)
    expected = (shifted(a, a_zero) @ shifted(b, b_zero)).astype(np.int32)
    packed = tm.pack(b)
    for weights in (b, packed, packed):
        result = tm.matmul(a, weights, a_zero_point=a_zero, b_zero_point=b_zero)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 4)),
        ((4, 0), (0, 3)),
    ],
)
def test_vectors_and_batches(a_shape, b_shape):
    a, b = random(a_shape, "uint8"), random(b_shape, "int8")
    a_zero = random((4, 1), "uint8") if a.ndim > 1 else 200
    b_zero = random(b_shape[-1:], "int8") if b.ndim > 1 else -7
    result = tm.matmul(a, b, a_zero_point=a_zero, b_zero_point=b_zero)
    np.testing.assert_array_equal(result, shifted(a, a_zero) @ shifted(b, b_zero))


def test_zero_points_can_cause_an_overflow_or_prevent_one(isa):
    low, high = np.full(40_000, -128, np.int8), np.full(40_000, 255, np.uint8)
    with pytest.raises(OverflowError):
        tm.matmul(low, low, a_zero_point=127, b_zero_point=127)
    assert tm.matmul(low, low, a_zero_point=127, b_zero_point=127, out_dtype="int64") == 2601000000
    assert tm.matmul(high, high, a_zero_point=254) == 255 * 40_000


def test_out_may_overlap_what_the_corrections_read():
    a, b = random((8, 8), "int8") // 32, random((8, 8), "int8", 1) // 32
    expected = shifted(a, 1) @ shifted(b, -1)
    np.testing.assert_array_equal(tm.matmul(a, b, a_zero_point=1, b_zero_point=-1, out=a), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_requantising_rounds_then_offsets_then_saturates(isa, dtype):
    values = np.array([[0.5, 1.5, 2.5, -0.5, 3e9, -3e9, np.nan]], "f")
    result = tm.matmul(np.ones(1, "f"), values, out_dtype=dtype, out_zero_point=1)
    assert result.tolist() == [1, 3, 3, 1, np.iinfo(dtype).max, np.iinfo(dtype).min, 1]


def test_an_offset_alone_saturates_exact_sums(isa):
    a, b = np.array([100, 100], np.int8), np.array([[1, -1, 1], [1, -1, -1]], np.int8)
    assert tm.matmul(a, b, out_dtype="int8", out_zero_point=0).tolist() == [127, -128, 0]
    assert tm.matmul(a, b, scale=2**20 + 1, out_zero_point=1)[0] == 200 * (2**20 + 1) + 1


def test_qlinear_matmul(isa):
    a, b, scale = random((12, 77), "uint8"), random((77, 64), "uint8"), abs(random((64,))) / 999
    sums = (shifted(a, 120) @ shifted(b, 131)).astype("f")
    expected = np.clip(np.rint(sums * scale) + 118, 0, 255).astype(np.uint8)
    points = {"a_zero_point": 120, "b_zero_point": np.uint8(131), "out_zero_point": [118]}
    result = tm.matmul(a, b, scale=scale, out_dtype="uint8", **points)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a_zero_point": 1.0}, TypeError, "^a_zero_point must be an integer"),
        ({"a_zero_point": 128}, ValueError, "^a_zero_point has a value outside the range of int8"),
        ({"a_zero_point": [1, 2]}, ValueError, r"^a_zero_point must be .* \(2, 1\)"),
        ({"b_zero_point": [[1], [2]]}, ValueError, r"^b_zero_point must be .* \(2,\)"),
        ({"b_zero_point": 1, "a": np.ones((2, 2))}, TypeError, "^b_zero_point is for int8.*a is"),
        (
            {"a_zero_point": 1, "b": tm.pack(np.eye(2), "int8")},
            TypeError,
            "b is packed in a format",
        ),
        ({"a_zero_point": 1, "b": np.ones((3, 2), "i1")}, ValueError, "K is 2 in a and 3 in b"),
        ({"out_zero_point": 1, "scale": 0.5}, TypeError, "^out_zero_point needs an integer"),
        ({"out_zero_point": 1, "out_dtype": "int64"}, TypeError, "up to 32 bits"),
        ({"out_zero_point": -1, "out_dtype": "uint8"}, ValueError, "^out_zero_point is -1"),
        ({"out_zero_point": [1, 2]}, ValueError, "^out_zero_point must be a scalar"),
    ],
)
def test_bad_zero_points(changes, error, message):
    with pytest.raises(error, match=message):
        tm.matmul(**{"a": np.ones((2, 2), "i1"), "b": np.ones((2, 2), "i1"), **changes})
