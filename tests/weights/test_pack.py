import copy
import pickle

import numpy as np
import pytest
from reference import LAYOUTS, MAIN_TYPES, assert_product, python, random, wide

import tilemul as tm


@pytest.mark.parametrize("dtype", MAIN_TYPES)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped"])
def test_unpack_gives_what_was_packed(isa, dtype, layout):
    b = random((2101, 37), dtype)
    weights = tm.pack(LAYOUTS[layout](b))
    assert (weights.shape, weights.format, weights.dtype) == (b.shape, None, dtype)
    np.testing.assert_array_equal(weights.unpack(), b, strict=True)


@pytest.mark.parametrize("format", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "big-endian"])
def test_sixteen_bit_formats(isa, format, layout):
    b = random((600, 128))
    weights = tm.pack(LAYOUTS[layout](b), format)
    assert weights.format == format
    assert weights.nbytes < 0.53 * b.nbytes
    np.testing.assert_array_equal(weights.unpack(), b.astype(format).astype("f"), strict=True)
    for a in (random((1, 600)), random((60, 600)), random((2, 3, 600), "float64")):
        assert_product(tm.matmul(a, weights), a, weights.unpack())


@pytest.mark.parametrize(("format", "value"), [("float16", 65520), ("bfloat16", -3.4e38)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", "CF")
def test_a_format_refuses_overflow_and_keeps_what_was_not_finite(format, value, dtype, order):
    b = np.ones((9, 11), dtype, order)
    b[0, :2] = np.inf, np.nan
    np.testing.assert_array_equal(tm.pack(b, format).unpack(), b)
    b[-1, -1] = value
    with pytest.raises(ValueError, match=f"b has a value too large.*{format}"):
        tm.pack(b, format)


@pytest.mark.parametrize("columns", [[5, 0, 5, -1], slice(3, 30, 7), np.arange(37) > 30, []])
def test_unpack_some_columns(columns):
    b = random((700, 37))
    np.testing.assert_array_equal(tm.pack(b).unpack(columns), b[:, columns])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_empty_and_tiny(shape):
    b = random(shape)
    np.testing.assert_array_equal(tm.pack(b).unpack(), b)
    assert_product(tm.matmul(random((2, shape[0])), tm.pack(b)), random((2, shape[0])), b)


def test_it_is_an_immutable_snapshot():
    b = np.ones((3, 3), "f")
    weights = tm.pack(b)
    b[:] = weights.unpack()[:] = 9
    np.testing.assert_array_equal(tm.matmul(np.ones(3, "f"), weights), 3)
    with pytest.raises(AttributeError):
        weights.shape = (1, 9)
    assert copy.deepcopy(weights) is weights


def test_weights_of_one_shape_are_not_confused():
    a = np.ones((2, 3), "f")
    weights = [tm.pack(np.full((3, 3), value, "f")) for value in (1, 2, 3)]
    assert [tm.matmul(a, w)[0, 0] for w in weights] == [3, 6, 9]


@pytest.mark.parametrize(("dtype", "format"), [("int8", None), ("float32", "bfloat16")])
def test_a_pickle_opens_on_another_instruction_set(tmp_path, dtype, format):
    weights = tm.pack(random((33, 21), dtype), format)
    (tmp_path / "w").write_bytes(pickle.dumps(weights))
    code = f"""
        import pickle
        w = pickle.load(open({str(tmp_path / "w")!r}, "rb"))
        print(w.format, w.unpack().astype(float).tolist())
    """
    assert python(code, TILEMUL_ISA="generic") == f"{format} {wide(weights.unpack()).tolist()}"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tm.pack(np.ones(3)), ValueError, "b must be a matrix"),
        (lambda: tm.pack(np.ones((2, 2)), "float12"), ValueError, "format is 'float12'"),
        (lambda: tm.pack(np.ones((2, 2)), "float32"), ValueError, "format is"),
        (lambda: tm.pack(np.ones((2, 2)), group=32), ValueError, "group"),
        (lambda: tm.pack(np.ones((2, 2))).unpack([2]), ValueError, "columns"),
        (lambda: tm.pack(np.ones((2, 2))).unpack([0.5]), ValueError, "columns"),
        (lambda: tm.matmul(tm.pack(np.eye(2)), np.eye(2)), TypeError, "a cannot.*matmul's b"),
        (lambda: tm.matmul(np.eye(3), tm.pack(np.eye(2))), ValueError, "K is 3 in a and 2 in b"),
        (tm.Packed, TypeError, "tilemul.pack"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
