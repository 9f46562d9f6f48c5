"""Convolution, against PyTorch in float64."""

import hashlib
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ACTIVATIONS, LAYOUTS, ROUNDING, random, wide

import tilemul as tm

INT8x32 = tm.TensorReordering.INT8x32


def reference(x, w, stride=1, padding=((0, 0), (0, 0)), dilation=1, groups=1):
    (top, bottom), (left, right) = [(padding,) * 2] * 2 if isinstance(padding, int) else padding
    x = torch.nn.functional.pad(torch.from_numpy(wide(x)), (left, right, top, bottom))
    return torch.conv2d(x, torch.from_numpy(wide(w)), None, stride, 0, dilation, groups).numpy()


def assert_convolution(actual, x, w, bias=0, residual=0, activation=None, slack=16, **options):
    offset = wide(bias).reshape(-1, 1, 1) + wide(residual)
    expected = ACTIVATIONS[activation](reference(x, w, **options) + offset)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "iu":
        np.testing.assert_array_equal(actual, expected)
        return
    size = reference(abs(wide(x)), abs(wide(w)), **options) + abs(offset) + 1
    bound = slack * ROUNDING["float64" if "float64" in (x.dtype, w.dtype) else "float32"] * size
    assert np.all(
        abs(wide(actual) - expected) <= bound + ROUNDING[actual.dtype.name] * abs(expected)
    )


def into(layout, x, run=4):
    if layout == "NCHW_VECT_C":
        return x.reshape(len(x), -1, run, *x.shape[2:]).transpose(0, 1, 3, 4, 2).copy()
    return x.transpose(0, 2, 3, 1).copy() if layout == "NHWC" else x


def out_of(layout, y):
    if layout == "NCHW_VECT_C":
        return y.transpose(0, 1, 4, 2, 3).reshape(len(y), -1, *y.shape[2:4])
    return y.transpose(0, 3, 1, 2) if layout == "NHWC" else y


@st.composite
def convolutions(draw):
    layout = draw(st.sampled_from(["NCHW", "NHWC", "NCHW_VECT_C"]))
    groups, channels, filters = draw(
        st.sampled_from(
            [
                (1, 3, 20),
                (1, 16, 32),
                (1, 72, 8),
                (4, 3, 5),
                (20, 1, 1),
                (32, 1, 1),
                (4, 2, 2),
                (1, 4, 1),
            ]
        )
    )
    if layout == "NCHW_VECT_C" and (groups * channels % 4 or groups * filters % 4):
        layout = "NHWC"

    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    taps, dilation, padding = pair(1, 4), pair(1, 2), (pair(0, 3), pair(0, 3))
    sides = [
        max(1, (t - 1) * d + 1 - sum(p)) + more
        for t, d, p, more in zip(taps, dilation, padding, pair(0, 17), strict=True)
    ]
    options = {"stride": pair(1, 3), "padding": padding, "dilation": dilation, "groups": groups}
    shapes = (
        (draw(st.integers(1, 3)), groups * channels, *sides),
        (groups * filters, channels, *taps),
    )
    return layout, *shapes, options


@pytest.mark.parametrize(
    ("dtype", "channels", "taps", "width"),
    [("float32", 3, 7, 23), ("float32", 1, 2, 3), ("int8", 3, 3, 18), ("bfloat16", 4, 5, 9)],
)
def test_first_layers_of_few_channels(isa, dtype, channels, taps, width):
    x, w = random((2, channels, 11, width), dtype), random((20, channels, taps, 3), dtype)
    options = {"stride": 2, "padding": ((3, 2), (1, 2))}
    y = tm.conv2d(into("NHWC", x), w, layout="NHWC", **options)
    assert_convolution(out_of("NHWC", y), x, w, **options)


@settings(max_examples=60)
@given(convolutions(), st.sampled_from(list(LAYOUTS)), st.booleans())
def test_floats(isa, convolution, order, packed):
    layout, x_shape, w_shape, options = convolution
    x, w, bias = random(x_shape), random(w_shape), random(w_shape[:1])
    residual = random(reference(x, w, **options).shape)
    y = tm.conv2d(
        LAYOUTS[order](into(layout, x)),
        tm.pack_filter(w) if packed else LAYOUTS[order](w),
        **{"layout": layout, "bias": bias, "residual": into(layout, residual), **options},
    )
    assert_convolution(out_of(layout, y), x, w, bias, residual, **options)


@settings(max_examples=30)
@given(
    convolutions(),
    st.sampled_from(["int8", "uint8"]),
    st.sampled_from(["int8", "uint8"]),
    st.booleans(),
)
def test_integers_with_zero_points(isa, convolution, x_type, w_type, packed):
    layout, x_shape, w_shape, options = convolution
    x, w = random(x_shape, x_type), random(w_shape, w_type)
    x_zero, w_zero = random((), x_type), random(w_shape[:1], w_type) * packed
    y = tm.conv2d(
        into(layout, x),
        tm.pack_filter(w) if packed else w,
        **{"layout": layout, "x_zero_point": x_zero, "w_zero_point": w_zero, **options},
    )
    shifted = wide(x) - x_zero, wide(w) - w_zero.reshape(-1, 1, 1, 1)
    assert_convolution(out_of(layout, y), *shifted, **options)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int16", "bool"])
@pytest.mark.parametrize(("groups", "layout"), [(1, "NCHW"), (16, "NCHW"), (16, "NHWC")])
def test_other_types(dtype, groups, layout):
    x, w = random((2, 16, 9, 10), dtype), random((16, 16 // groups, 3, 3), dtype)
    options = {"padding": 1, "groups": groups}
    y = tm.conv2d(
        into(layout, x), w, layout=layout, **options, out_dtype="i4" if dtype == "bool" else None
    )
    assert_convolution(out_of(layout, y), x, w, **options)


@pytest.mark.parametrize("format", ["bfloat16", "int8", "int4", "mxfp4", "float8_e4m3fn"])
@pytest.mark.parametrize("groups", [1, 2, 72])
def test_formats(format, groups, tmp_path):
    x, w = random((2, 72, 7, 9)), random((72, 72 // groups, 3, 3))
    tm.save(tmp_path / "w", {"w": tm.pack_filter(w, format, groups=groups)})
    packed, options = pickle.loads(pickle.dumps(tm.load(tmp_path / "w")["w"])), {"groups": groups}
    assert (packed.shape, packed.format) == (w.shape, format)
    assert abs(packed.unpack() - w).max() < 1
    assert (packed.unpack([5]) == packed.unpack()[5:6]).all()
    exact = tm.conv2d(x, packed, **options)
    assert_convolution(exact, x, packed.unpack(), **options)
    rounded = tm.conv2d(x, packed, precision="int8", **options)
    assert np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW_VECT_C"])
@pytest.mark.parametrize(("channels", "filters"), [(20, 36), (520, 300)])
def test_winograd(isa, layout, channels, filters):
    x, w = random((3, channels, 13, 15)), random((filters, channels, 3, 3))
    packed, options = tm.pack_filter(w), {"padding": 1, "layout": layout, "precision": "tf32"}
    with tm.profile() as calls:
        y = out_of(layout, tm.conv2d(into(layout, x), packed, **options))
    assert "Winograd" in calls[0].kernel
    expected = reference(x, w, padding=1)
    assert abs(y - expected).max() < 1e-4 * abs(expected).max()
    tm.set_num_threads(1)
    assert (out_of(layout, tm.conv2d(into(layout, x[1:2]), packed, **options)) == y[1:2]).all()


@pytest.mark.parametrize("precision", [None, "tf32"])
@pytest.mark.parametrize("groups", [1, 2, 32])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_nan_reaches_only_what_depends_on_it(precision, groups, layout):
    x, w = random((1, 32, 12, 12)), random((32, 32 // groups, 3, 3))
    x[0, 3, 5, 11], x[0, 20, 9, 0] = np.nan, np.inf
    y = into(layout, np.ones(x.shape, "f"))
    options = {"padding": 1, "groups": groups}
    given = {"layout": layout, "precision": precision, "residual": y, "out": y}
    tm.conv2d(into(layout, x), tm.pack_filter(w), **given, **options)
    np.testing.assert_allclose(out_of(layout, y), reference(x, w, **options) + 1, atol=1e-3)


@pytest.mark.isas("avx512_bf16", "amx")
@pytest.mark.parametrize("channels", [3, 4])
def test_pairs_of_bfloat16_take_in_no_neighbour(isa, channels):
    x, w = np.ones((1, channels, 6, 9), "f"), np.ones((20, channels, 3, 3), "f")
    x[0, 0, 0, 4] = np.nan
    for dtype, packed in itertools.product(("float32", "bfloat16"), (tm.pack_filter, np.asarray)):
        y = tm.conv2d(x.astype(dtype), packed(w.astype(dtype)), precision="bfloat16")
        np.testing.assert_array_equal(wide(y), reference(x, w))


def test_qlinearconv():
    """Ties go to even before the offset, and padding counts as the zero point."""
    x, w = np.full((1, 1, 2, 2), 129, np.uint8), np.ones((4, 1, 3, 3), np.int8)
    scale, options = np.array([1, 3, 5, 800], "f") / 8, {"x_zero_point": 128, "out_zero_point": 1}
    y = tm.conv2d(x, w, padding=1, scale=scale, out_dtype="uint8", **options)
    assert (y == np.reshape([1, 3, 3, 255], (4, 1, 1))).all()
    with pytest.raises(OverflowError):
        tm.conv2d(x, w, padding=1, out_dtype="int8")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2, [1]])
def test_pytorchs_meanings(padding):
    x, w, bias = (torch.from_numpy(random(shape)) for shape in ((2, 6, 9, 20), (8, 3, 2, 4), (8,)))
    options = {"padding": padding, "dilation": 3 if padding == "same" else 1, "groups": 2}
    last = x.contiguous(memory_format=torch.channels_last)
    for image in (x, x[0], x[:0], last):
        y = tm.conv2d(image, w, bias=bias, **options)
        expected = torch.nn.functional.conv2d(image, w, bias, **options)
        torch.testing.assert_close(y, expected, check_stride=bool(y.numel()))
    expected = torch.nn.functional.conv1d(x[:, :, 0], w[:, :, 0], bias, **options)
    torch.testing.assert_close(tm.conv1d(x[:, :, 0], w[:, :, 0], bias=bias, **options), expected)
    y = tm.conv1d(x[0, :, 0].T, tm.pack_filter(w[:, :, 0]), bias=bias, layout="NWC", **options)
    torch.testing.assert_close(y.T, expected[0])


def test_a_repeated_call_and_an_out_that_is_the_image():
    x, w = random((1, 8, 6, 6)), tm.pack_filter(random((8, 8, 3, 3)))
    first, again = (tm.conv2d(x, w, padding=1, activation="relu6") for _ in range(2))
    assert_convolution(again, x, w.unpack(), activation="relu6", padding=1)
    assert tm.conv2d(x, w, activation="relu6").shape == (1, 8, 4, 4)
    assert (tm.conv2d(x, w, padding=1, activation="relu6", out=x) == first).all()
    assert (tm.conv2d(x[:, :0], np.ones((2, 0, 3, 3), "f"), bias=1.0) == 1).all()


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 1, 1, 30_000), (1, 1, 1, 5_000), {}),
        ((1, 2, 1, 9_000), (8, 2, 1, 3), {"dilation": 4_000}),
        ((1, 2, 300, 300), (2, 1, 3, 3), {"dilation": 140, "groups": 2}),
        ((1, 3, 64, 64), (24, 3, 16, 16), {"stride": 16}),
        ((1, 2, 3, 3), (1, 2, 2, 2), {"stride": 50, "padding": 200}),
        ((1, 70_000, 3, 3), (5, 70_000, 3, 3), {}),
    ],
)
def test_unusual_geometry(x_shape, w_shape, options):
    x, w = random(x_shape), random(w_shape)
    assert_convolution(tm.conv2d(x, w, **options), x, w, **options)


def test_no_im2col_buffer():
    x, w, y = (
        np.ones((1, 16, 600, 600), "f"),
        np.ones((16, 16, 5, 5), "f"),
        np.ones((1, 16, 596, 596), "f"),
    )
    tm.conv2d(x, w, out=y)
    tracemalloc.start()
    tm.conv2d(x, w, out=y)
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    assert (y == 400).all()


def test_int8x32():
    assert (tm.TensorReordering.NONE, INT8x32) == (0, 1)
    w = (np.arange(64 * 64 * 9) % 251 - 125).astype(np.int8).reshape(64, 64, 3, 3)
    bias, reordered = np.arange(64, dtype="f"), INT8x32.apply(w)
    assert reordered.shape == (64, 2, 3, 3, 32)
    assert hashlib.sha256(reordered.tobytes()).hexdigest() == (
        "7cb5f8e62bd185a5c4e92d0277ffc3f23d14728e10c9b4fcad1767735b9da3f1"
    )
    assert list(INT8x32.apply(bias)[:32:4]) == [0, 8, 16, 24, 4, 12, 20, 28]
    assert (INT8x32.undo(torch.from_numpy(reordered)).numpy() == w).all()
    assert (INT8x32.undo(INT8x32.apply(bias)) == bias).all()
    x = into("NCHW_VECT_C", random((2, 64, 5, 6), "int8"), 32)
    options = {"layout": "NCHW_VECT_C", "padding": 1, "x_zero_point": 3, "w_zero_point": -1}
    y = tm.conv2d(x, reordered.copy("F"), bias=INT8x32.apply(bias), reordering=INT8x32, **options)
    assert (y == tm.conv2d(x, w, bias=bias, **options)).all()
    as_cudnn = INT8x32.apply(bias).reshape(1, 64, 1, 1)
    assert (y == tm.conv2d(x, reordered, bias=as_cudnn, reordering=INT8x32, **options)).all()
    with pytest.raises(ValueError, match="48 input channels"):
        INT8x32.apply(w[:, :48])


@pytest.mark.parametrize(
    ("w_shape", "options", "message"),
    [
        ((4, 3, 3, 3), {}, "x has 6 channels, and w with groups=1 takes 3"),
        ((5, 3, 3, 3), {"groups": 2}, "5 filters do not divide into 2"),
        ((4, 6, 3, 3), {"dilation": 3}, "spans 7 along the height, and x has only 5"),
        ((4, 6, 0, 3), {}, "no height"),
        ((4, 6, 3), {}, r"needs \(O, I/groups, H, W\)"),
        ((4, 6, 3, 3), {"stride": 0}, "stride must be from 1"),
        ((4, 6, 3, 3), {"stride": (1, 2, 3)}, "stride needs one number or 2"),
        ((4, 6, 3, 3), {"stride": 1.5}, "stride must be an integer"),
        ((4, 6, 3, 3), {"padding": -1}, "padding must be from 0"),
        ((4, 6, 3, 3), {"padding": "same", "stride": 2}, "stride of 1"),
        ((4, 6, 3, 3), {"layout": "NCW"}, "layout is 'NCW'"),
        ((4, 6, 3, 3), {"bias": np.ones(6)}, "there are 4 filters"),
        ((4, 6, 3, 3), {"reordering": INT8x32}, "INT8x32 gives"),
    ],
)
def test_impossible_geometry(w_shape, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tm.conv2d(np.ones((1, 6, 5, 8)), np.ones(w_shape), **options)


def test_matrices_and_filters_are_not_confused():
    with pytest.raises(TypeError, match="pack_filter"):
        tm.conv2d(np.ones((1, 2, 3, 3)), tm.pack(np.ones((2, 2))))
    with pytest.raises(TypeError, match="packed filter"):
        tm.matmul(np.ones((2, 2)), tm.pack_filter(np.ones((2, 2, 1, 1))))


@pytest.mark.parametrize("groups", [1, 8])
def test_extreme_values(groups):
    def conv(x, w, side=4, **options):
        image, filter = np.full((1, 8, side, side), x), np.full((8, 8 // groups, side, side), w)
        return tm.conv2d(image, filter, groups=groups, **options).ravel().tolist()

    terms = 8 // groups * 16
    assert conv(np.uint8(255), np.int8(127)) == [255 * 127 * terms] * 8
    assert conv(np.int8(-128), np.int8(-128)) == [128 * 128 * terms] * 8
    assert conv(np.float16(1), np.float16(1), 64) == [256 * terms] * 8
    assert np.isnan(conv(np.float32(0), np.float32(np.inf), activation="relu")).all()
    most = np.uint8(255), np.uint8(255), 200
    assert conv(*most, out_dtype="int64") == [255 * 255 * 2500 * terms] * 8
    with pytest.raises(OverflowError):
        conv(*most)


def test_a_filter_as_wide_as_the_image_takes_no_quadratic_work():
    x, w = random((17, 20_000, 19), "int8") // 64, random((19, 1, 1, 20_000), "int8") // 64
    found = tm.conv2d(x.astype("f"), w.astype("f"), groups=19, layout="NHWC")
    np.testing.assert_array_equal(found[:, 0], np.einsum("hwc,cw->hc", x, w[:, 0, 0], dtype=int))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("packed", [np.asarray, tm.pack_filter])
@pytest.mark.parametrize("filters", [1, 8])
def test_complex_filters_with_many_channels(isa, dtype, packed, filters):
    """One complex128 fills a vector of 16 bytes, so its panels are one column wide."""
    x, w = random((1, 52, 5, 7), dtype), random((filters, 52, 2, 3), dtype)
    patches = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    expected = np.einsum("niyxhw,oihw->noyx", patches, w)
    np.testing.assert_allclose(tm.conv2d(x, packed(w)), expected, atol=1e-3)
