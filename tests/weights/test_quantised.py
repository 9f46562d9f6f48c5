"""Quantised formats: packing, multiplying, and `precision="int8"`."""

import pickle

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import LAYOUTS, assert_product, random, wide

import tilemul as tm
from tilemul.weights.packed import from_portable, to_portable

MORE_ISAS = ["avx512", "neon_dot"]

# The most relative error in norm on normal weights, and the bits that each may take.
FORMATS = {
    "int8": (0.009, 8.25),
    "int4": (0.086, 4.5),
    "mxfp4": (0.12, 4.5),
    "float8_e4m3fn": (0.028, 8.25),
}
INTEGER_FORMATS = ("int8", "int4", "mxfp4")


def error(actual, expected):
    return np.linalg.norm(wide(actual) - wide(expected)) / np.linalg.norm(wide(expected))


def rounded(a, run):
    """The model of precision="int8": each run of a row is scaled to 127, and rounded."""
    pieces = np.split(wide(a), range(run, a.shape[-1], run), -1)
    scales = [abs(x).max(-1, keepdims=True) / 127 for x in pieces]
    return np.concatenate([np.rint(x / s) * s for x, s in zip(pieces, scales, strict=True)], -1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1, 1e-9, 1e6, 1e-30, 1e30])
def test_accuracy_and_size_at_any_magnitude(format, size):
    b = random((1024, 64)) * np.float32(size)
    weights = tm.pack(b, format)
    assert (weights.format, weights.shape) == (format, b.shape)
    assert error(weights.unpack(), b) < FORMATS[format][0]
    assert 8 * weights.nbytes <= FORMATS[format][1] * b.size


def test_int4_uses_every_code_and_beats_q4_0():
    b, kind = random((1024, 64)), gguf.GGMLQuantizationType.Q4_0
    assert error(tm.pack(b, "int4").unpack(), b) < error(
        gguf.dequantize(gguf.quantize(b.T, kind), kind).T, b
    )
    every = np.tile(np.arange(-8.0, 8), 2)[:, None] / 4
    np.testing.assert_array_equal(tm.pack(every, "int4").unpack(), every)


def test_mxfp4_holds_its_own_values():
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2) * np.repeat([1, -1], 8) * 2.0**-20
    np.testing.assert_array_equal(tm.pack(values[:, None], "mxfp4").unpack()[:, 0], values)


sizes = st.sampled_from([0, 1, 2, 5, 16, 33, 131, 1100])


@settings(max_examples=30)
@given(
    st.tuples(st.sampled_from([1, 3, 40]), sizes, sizes),
    st.sampled_from(list(FORMATS)),
    st.sampled_from([None, None, 1, 20, 64, 131, 256]),
    st.sampled_from(["float32", "float32", "float64", "bfloat16", "int8"]),
    st.sampled_from(["contiguous", "transposed", "stepped"]),
)
def test_products_use_exactly_the_unpacked_values(isa, shape, format, group, dtype, layout):
    m, k, n = shape
    a, b = LAYOUTS[layout](random((m, k), dtype)), random((k, n))
    weights = tm.pack(LAYOUTS[layout](b), format, group=group)
    values = weights.unpack()
    assert not b.size or error(values, b) < 0.2
    assert_product(tm.matmul(a, weights), a, values)
    np.testing.assert_array_equal(weights.unpack(slice(1, None, 3)), values[:, 1::3])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(weights)).unpack(), values)


@pytest.mark.parametrize("format", FORMATS)
def test_each_weight_is_decoded_to_the_bit(isa, format):
    weights = tm.pack(random((77, 40)), format)
    for rows in (slice(None), slice(76, 77)):
        result = tm.matmul(np.eye(77, dtype="f")[rows], weights)
        np.testing.assert_array_equal(result, weights.unpack()[rows])


@pytest.mark.parametrize(
    ("format", "group", "run"),
    [
        ("int8", None, 128),
        ("int8", 2555, 128),
        ("int8", 24, 24),
        ("int4", None, 32),
        ("int4", 128, 64),
        ("mxfp4", 64, 32),
    ],
)
@pytest.mark.parametrize(("m", "layout"), [(1, "contiguous"), (14, "transposed")])
def test_int8_precision_is_the_rounded_product(isa, format, group, run, m, layout):
    a, weights = (
        LAYOUTS[layout](random((m, 2555))),
        tm.pack(random((2555, 37)), format, group=group),
    )
    result = tm.matmul(a, weights, precision="int8")
    assert error(result, rounded(a, run) @ weights.unpack()) < 1e-4  # a tie may fall either way
    assert 1e-3 < error(result, wide(a) @ weights.unpack()) < 8e-3


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("group", [32, 128, 256])
def test_extreme_codes_do_not_saturate(isa, format, group):
    extreme = {"int8": 127, "int4": -8, "mxfp4": 6}[format]
    weights = tm.pack(np.tile([extreme, -extreme], (256, 4)), format, group=group)
    a = np.repeat([[127], [-127]], 256, 1).astype("f")
    np.testing.assert_allclose(
        tm.matmul(a, weights, precision="int8"), a @ weights.unpack(), rtol=1e-6
    )


@pytest.mark.parametrize("group", [None, 32])
def test_int8_limits_the_sum_of_neighbours(group):
    b = random((512, 40))
    b[:, 0], b[:, 1] = 1, -1
    weights = tm.pack(b, "int8", group=group)
    assert weights.group == (group or 128)
    levels = to_portable(weights)[1]["codes"].astype(int) - 128
    assert abs(levels[0::2] + levels[1::2]).max() <= 128
    for same in (weights, pickle.loads(pickle.dumps(weights))):
        assert same._weights.reduced_range


@pytest.mark.parametrize(
    ("pair", "fits"),
    [
        ((64, 64), True),
        ((-128, 0), True),
        ((127, -128), True),
        ((65, 64), False),
        ((-2, -127), False),
    ],
)
@pytest.mark.parametrize("rows", [1, 20])
def test_pairs_at_and_past_the_limit_are_exact(isa, pair, fits, rows):
    """One such column decides, wherever it lies. K ends within a block, and within a pair."""
    levels = np.zeros((301, 1000), int)
    levels[:, -1] = np.resize(pair, 301)
    levels[-1] = 1
    parts = {"codes": (levels + 128).astype("u1"), "scales": np.ones((3, 1000), "bfloat16")}
    weights = from_portable({"format": "int8", "shape": levels.shape, "group": 128}, parts)
    assert weights._weights.reduced_range == fits
    np.testing.assert_array_equal(weights.unpack(), levels)
    for signs in ((1, 1), (-1, -1), (1, -1), (-1, 1)):
        a = np.tile(np.resize(signs, 301) * 127, (rows, 1))
        np.testing.assert_array_equal(
            tm.matmul(a.astype("f"), weights, precision="int8"), a @ levels
        )


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_zeros_outliers_and_nan_in_activations(isa, format):
    a, b = random((5, 512)), random((512, 16))
    a[0], a[1, 300], a[2, 7], a[3, 3] = 0, np.nan, np.inf, 100
    a[4] *= 1e-30
    b[:128], b[:, 0] = 0, 0
    weights = tm.pack(b, format, group=32)
    result = tm.matmul(a, weights, precision="int8")
    assert not result[0].any()
    assert not result[3:, 0].any()
    assert not np.isfinite(result[1:3]).any()
    for row in (3, 4):
        assert error(result[row], wide(a[row]) @ weights.unpack()) < 0.015


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_rows_bits_depend_on_neither_other_rows_nor_threads(isa, format, precision):
    a, weights = random((257, 9000)), tm.pack(random((9000, 40)), format)
    together = tm.matmul(a, weights, precision=precision)
    tm.set_num_threads(1)
    for rows in (slice(0, 1), slice(100, 104), slice(0, 257)):
        assert (
            tm.matmul(a[rows], weights, precision=precision).tobytes() == together[rows].tobytes()
        )


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float8_e4m3fn"])
def test_precisions_that_would_gain_nothing_round_nothing(precision):
    a, weights = random((3, 64)), tm.pack(random((64, 8)), "int8")
    np.testing.assert_array_equal(tm.matmul(a, weights, precision=precision), tm.matmul(a, weights))


@pytest.mark.parametrize(
    ("format", "low", "high", "dtype"),
    [
        ("int8", -128, 127, "i1"),
        ("int8", 0, 255, "u1"),
        ("int4", -8, 7, ">i8"),
        ("int4", 0, 15, "u1"),
    ],
)
@pytest.mark.parametrize(("group", "shifted"), [(None, True), (32, True), (48, False)])
def test_from_codes_is_lossless(isa, format, low, high, dtype, group, shifted):
    rng, shape = np.random.default_rng(0), (-(-100 // group), 19) if group else (19,)
    codes = rng.integers(low, high + 1, (100, 19)).astype(dtype)
    scales, zeros = random(shape), rng.integers(low, high + 1, shape) if shifted else None

    def spread(x):
        return np.repeat(x, group, 0)[:100] if group else x

    expected = (codes.astype("f") - (spread(zeros).astype("f") if shifted else 0)) * spread(scales)
    weights = tm.Packed.from_codes(codes, format, scales, zeros, group=group)
    np.testing.assert_array_equal(weights.unpack(), expected, strict=True)
    a = random((2, 100))
    assert_product(tm.matmul(a, weights), a, expected)
    assert error(tm.matmul(a, weights, precision="int8"), a @ expected) < 0.015


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_huge_weights_and_tiny_activations(format):
    a, weights = np.full(128, 1e-10, "f"), tm.pack(np.full((128, 1), 1e36), format)
    np.testing.assert_allclose(tm.matmul(a, weights, precision="int8"), a @ weights.unpack(), 1e-5)


@pytest.mark.parametrize("k", [32, 160, 576])
def test_a_short_last_group_is_not_padded(k):
    assert tm.pack(random((k, 16)), "int8").nbytes == 16 * (k + 4 * -(-k // 128))


@pytest.mark.parametrize("group", [136, 2053, 4106])
def test_awkward_groups_stay_compact(group):
    b = random((8212, 16))
    weights = tm.pack(b, "int8", group=group)
    assert weights.nbytes < 1.1 * b.size
    for a in (random((1, 8212)), random((70, 8212), "float64")):
        assert error(tm.matmul(a, weights), wide(a) @ weights.unpack()) < 2e-6


ONES, CODES = np.ones((64, 2)), np.ones((64, 2), int)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tm.pack(ONES * np.nan, "int4"), ValueError, "^b cannot be quantised.*NaN"),
        (lambda: tm.pack(ONES * np.inf, "float8_e4m3fn"), ValueError, "^b cannot be quantised"),
        (lambda: tm.pack(ONES * 1e300, "int8"), ValueError, "^b cannot be quantised"),
        (lambda: tm.pack(ONES * 3.4e38, "int8"), ValueError, "^b cannot be quantised.*too large"),
        (lambda: tm.pack(np.ones((9000, 1)), "int8", group=8209), ValueError, "no divisor"),
        (lambda: tm.pack(ONES, "q4_k"), ValueError, "^format is 'q4_k'"),
        (lambda: tm.pack(ONES, "int8", group=0), ValueError, "^group must be at least 1"),
        (lambda: tm.pack(ONES, "int8", group=1.5), TypeError, "^group must be an integer"),
        (lambda: tm.Packed.from_codes(ONES, "int8", [1, 1]), TypeError, "^codes must be integers"),
        (lambda: tm.Packed.from_codes(CODES * 8, "int4", [1, 1]), ValueError, "^codes.*-8 to 7"),
        (lambda: tm.Packed.from_codes(CODES, "mxfp4", [1, 1]), ValueError, "^format is"),
        (lambda: tm.Packed.from_codes(CODES, "int8", [1, 1, 1]), ValueError, "^scales has shape"),
        (lambda: tm.Packed.from_codes(CODES, "int8", ONES[:2]), ValueError, "^scales has shape"),
        (lambda: tm.Packed.from_codes(CODES, "int8", [1, np.nan]), ValueError, "^scales must be"),
        (lambda: tm.Packed.from_codes(CODES, "int8", [1, 1], ONES), ValueError, "^zero_points"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
