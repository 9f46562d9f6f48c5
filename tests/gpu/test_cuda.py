"""The contract on CUDA: on emulated cards, and on a real one where there is one."""

import os
import pickle

import numpy as np
import pytest
import torch
from edges import PRODUCTS, Calls, Sums, check_quantised
from reference import ACTIVATIONS, BFLOAT16, LAYOUTS, ROUNDING, random, wide
from test_conv import into, out_of, reference
from test_memory import spread
from test_topk import assert_best, small

import tilemul as tm

emulator = pytest.importorskip("emulator", reason="needs the cuda extra, which is for Linux")

from tilemul.cuda import launching, schedule  # noqa: E402
from tilemul.dispatch import proof  # noqa: E402
from tilemul.dispatch.call import forget_plans  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_hardware = [pytest.param(name, marks=needs_gpu) for name in ("hardware", "hardware-wmma")]


def to_torch(x):
    """With the same strides, where PyTorch can have them."""
    x = np.asarray(x)
    x = x.copy() if any(stride <= 0 for stride in x.strides) else x
    bits = torch.from_numpy(x.view(f"i{x.itemsize}"))
    there = torch.empty_strided(bits.shape, bits.stride(), dtype=bits.dtype, device="cuda")
    return there.copy_(bits).view(getattr(torch, x.dtype.name))


def from_torch(x):
    if x.is_complex():
        return x.cpu().numpy()
    name = str(x.dtype).removeprefix("torch.")
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).cpu().numpy().view(name)


@pytest.fixture(autouse=True)
def _a_fault_fails_one_test():
    """CUDA's faults last as long as the process, so a worker ends, and pytest-xdist replaces it."""
    yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(params=["H100", *on_hardware])
def gpu(request, monkeypatch):
    """Runs a public function on the device's copies of NumPy arrays, and gives NumPy's back."""
    if request.param.startswith("hardware"):
        if request.param.endswith("wmma"):
            choose = schedule.choose
            monkeypatch.setattr(schedule, "choose", lambda *x: choose(*x, family="wmma"))
        forget_plans()
        yield caller(to_torch, from_torch, None)
        return
    with emulator.emulating(monkeypatch, tm.TensorCore.named(request.param)) as driver:
        if "checked" not in request.node.name:  # that would only double the interpreter's work
            monkeypatch.setattr(proof, "prove", lambda *_: None)
        yield caller(emulator.put, lambda x: x.host, driver)


def caller(put, get, driver):
    def moved(x):
        return put(x) if isinstance(x, np.ndarray) else x.to("cuda") if type(x) is tm.Packed else x

    def call(function, *arguments, **options):
        result = function(*map(moved, arguments), **{key: moved(x) for key, x in options.items()})
        return tuple(map(get, result)) if type(result) is tuple else get(result)

    call.put, call.get, call.driver = put, get, driver
    return call


def cards(*names):
    return pytest.mark.parametrize("gpu", [*names, *on_hardware], indirect=True)


emulated = pytest.mark.parametrize("gpu", ["H100"], indirect=True)


def assert_near(actual, expected, size, error=1e-5):
    """Each element against its own bound; `size` is the product of the absolute values."""
    assert actual.shape == expected.shape
    bound = error * size + ROUNDING.get(actual.dtype.name, 0) * abs(expected) + 1e-7
    assert np.all(abs(wide(actual) - expected) <= bound)


def assert_product(actual, a, b, error=1e-5):
    exact = actual.dtype.kind in "iu"
    assert_near(actual, wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)), 0 if exact else error)


@cards("H100", "A10")
@pytest.mark.parametrize(
    "types",
    [
        *(
            f"{x} {x}"
            for x in ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "uint8")
        ),
        *(
            "uint8 int8",
            "int8 uint8",
            "float16 bfloat16",
            "bfloat16 int8",
            "float8_e5m2 float16",
            "int32 float32",
            "bool int8",
        ),
    ],
)
def test_types(gpu, types):
    a, b = (
        random(shape, x) for shape, x in zip(((37, 150), (150, 70)), types.split(), strict=True)
    )
    result = gpu(tm.matmul, a, b)
    assert result.dtype == tm.matmul(a, b).dtype
    assert_product(result, a, b, 1e-14 if result.dtype == "float64" else 1e-5)


@cards("T4", "V100")
@pytest.mark.parametrize(
    "types",
    [
        "float16 float16",
        "int8 int8",
        "uint8 uint8",
        "uint8 int8",
        "int8 uint8",
        "bfloat16 bfloat16",
    ],
)
def test_older_cards(gpu, types):
    a, b = (
        random(shape, x) for shape, x in zip(((2, 20, 40), (2, 40, 9)), types.split(), strict=True)
    )
    assert_product(gpu(tm.matmul, a, b), a, b)


@pytest.mark.parametrize("layout", ["transposed", "reversed", "stepped", "padded"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 1, 5, 33), (3, 33, 18)),
        ((33,), (33, 130)),
        ((4, 0), (0, 3)),
        ((0, 5), (5,)),
        ((3, 5000), (5000, 2)),
    ],
)
def test_shapes_and_strides(gpu, shapes, layout):
    a, b = (LAYOUTS[layout](random(shape, "float16")) for shape in shapes)
    out = LAYOUTS[layout](np.full((a @ b).shape, np.nan, "f"))
    assert_product(gpu(tm.matmul, a, b, out=out), a, b)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_large_products_by_tma(gpu, orders):
    a, b = (
        random((272, 272), BFLOAT16).copy(orders[0]),
        random((272, 304), BFLOAT16).copy(orders[1]),
    )
    assert "TMA" in tm.explain(a, b, on="H100").kernel
    assert_product(gpu(tm.matmul, a, b), a, b)


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_activations(gpu, activation):
    a, b, bias, residual = (
        random((20, 16)),
        random((16, 24)),
        random((24,)),
        random((20, 24), BFLOAT16),
    )
    bias[:3] = 1e30, -1e30, np.nan
    options = {
        "scale": np.float32(0.5),
        "bias": bias,
        "residual": residual,
        "activation": activation,
    }
    np.testing.assert_allclose(
        gpu(tm.matmul, a, b, **options), tm.matmul(a, b, **options), 1e-5, 4e-6
    )


@pytest.mark.parametrize(
    "out_dtype", ["float64", "bfloat16", "float8_e4m3fn", "int8", "uint32", "int64", "bool"]
)
def test_epilogues_and_result_types(gpu, out_dtype):
    a, b, gate = small((9, 16), "f"), small((16, 24), "f", 1), random((9, 1))

    def epilogue(gate):
        return lambda y: np.where(
            (y > 2) | (y == 0), y**2 * 9, np.maximum(np.log(abs(y) + 1) / 4, y * gate)
        )

    found = gpu(tm.matmul, a, b, epilogue=epilogue(gpu.put(gate)), out_dtype=out_dtype)
    np.testing.assert_allclose(
        wide(found), wide(tm.matmul(a, b, epilogue=epilogue(gate), out_dtype=out_dtype)), 1e-6
    )


def test_integers_are_exact(gpu):
    full = np.full((1, 40_000), 255, np.uint8)
    assert gpu(tm.matmul, full, full.T, out_dtype="int64") == 2_601_000_000
    with pytest.raises(OverflowError):
        gpu(tm.matmul, full, full.T)
    a, b = random((9, 70), "uint8"), random((70, 20), "int8")
    options = {
        "a_zero_point": a[:, :1].copy(),
        "b_zero_point": b[0],
        "scale": 2**-9,
        "out_zero_point": 1,
        "out_dtype": "uint8",
    }
    for right in (b, tm.pack(b)):
        assert (gpu(tm.matmul, a, right, **options) == tm.matmul(a, b, **options)).all()


@cards("H100", "A100")
@pytest.mark.parametrize(
    ("precision", "error"),
    [(None, 1e-6), ("tf32", 5e-4), ("bfloat16", 4e-3), ("int8", 0.015), ("float8_e4m3fn", 0.05)],
)
def test_precision(gpu, precision, error):
    a, b = random((20, 200)) * 1e4, random((200, 24))
    a[0, 0], a[1] = np.inf, 0
    result, exact = gpu(tm.matmul, a, b, precision=precision), wide(a[1:]) @ wide(b)
    assert not np.isfinite(result[0]).any()
    assert np.linalg.norm(result[1:] - exact) < error * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("format", "group"),
    [
        (None, None),
        ("float16", None),
        ("int8", None),
        ("int4", None),
        ("int4", 24),
        ("mxfp4", 64),
        ("float8_e4m3fn", 16),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "precision", "m"),
    [
        ("bfloat16", None, 3),
        ("float32", None, 20),
        ("float16", "int8", 20),
        ("float32", "float8_e4m3fn", 3),
    ],
)
def test_packed_weights(gpu, format, group, dtype, precision, m):
    a, weights = random((m, 203), dtype), tm.pack(gpu.put(random((203, 21))), format, group=group)
    values = tm.pack(random((203, 21)), format, group=group).unpack()
    assert (weights.device, tm.device_of(weights)) == ((2, 0), (2, 0))
    assert (weights.unpack() == values).all()
    assert (pickle.loads(pickle.dumps(weights)).unpack() == values).all()
    result = gpu(tm.matmul, a, weights, precision=precision, out_dtype="float32")
    assert_product(result, a, values, {None: 1e-5, "int8": 0.005}.get(precision, 0.03))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_every_scheme_that_a_file_can_hold(gpu, precision):
    for name, weights in tm.load(
        __file__.replace("test_cuda.py", "../data/version1.safetensors")
    ).items():
        if type(weights) is tm.Packed and weights.format:
            a = random((3, weights.shape[0]), "float16")
            assert (weights.to("cuda").unpack() == weights.unpack()).all(), name
            if not precision:
                assert (weights.to("cuda").unpack([1, 0]) == weights.unpack([1, 0])).all(), name
            result = gpu(tm.matmul, a, weights, precision=precision, out_dtype="float32")
            assert_product(result, a, weights.unpack(), 0.01 if precision else 1e-4)


@pytest.mark.parametrize(
    ("dtype", "format", "group"),
    [
        *((dtype, None, None) for dtype in ("int8", "float64", "complex128")),
        ("float32", "bfloat16", None),
        ("float32", "int8", None),
        ("float32", "int4", 24),
        ("float32", "mxfp4", 64),
        ("float32", "float8_e4m3fn", 16),
    ],
)
def test_chosen_columns(gpu, dtype, format, group):
    weights = tm.pack(random((203, 37), dtype), format, group=group)
    there, indices = weights.to("cuda"), np.array([36, -1, *range(17), 5, -37])
    for columns in (indices, 7, [], slice(30, None, 3), np.arange(37) % 5 == 0):
        np.testing.assert_array_equal(there.unpack(columns), weights.unpack(columns), strict=True)
    rows = gpu.get(there._look_up(gpu.put(indices)))
    np.testing.assert_array_equal(rows.astype(weights.dtype), weights.unpack(indices).T)
    assert not gpu.get(there._look_up(gpu.put(np.array([37, -38, 2**40])))).any()
    with pytest.raises(ValueError, match="columns: index 37"):
        there.unpack([37])


def test_a_filters_columns_and_those_of_no_rows(gpu):
    for weights in (tm.pack_filter(random((5, 4, 3, 2)), "int8"), tm.pack(np.ones((0, 5), "f"))):
        found = weights.to("cuda").unpack([4, 1])
        np.testing.assert_array_equal(found, weights.unpack([4, 1]), strict=True)


@emulated
def test_only_the_chosen_columns_move(gpu):
    weights, driver = tm.pack(random((64, 3000)), "int4").to("cuda"), gpu.driver
    indices = gpu.put(np.array([2999, 4]))
    weights.unpack([0])
    driver.log = []
    weights.unpack([2999, 4])
    assert [call[3] for call in driver.log if "Memcpy" in call[0]] == [2 * 8, 2 * 64 * 4]
    driver.log, driver.stream, driver.capturing = [], 77, 77
    weights._look_up(indices)
    assert not [call for call in driver.log if "Mem" in call[0] or "Synchronize" in call[0]]
    for wrong in (np.array([1]), gpu.put(np.array([1], "i4")), gpu.put(np.arange(4)[::2])):
        with pytest.raises(ValueError, match="contiguous int64 on cuda:0"):
            weights._look_up(wrong)


@emulated
def test_a_wrong_lookup_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(emulator, "interpret", lambda *_: None)
    with pytest.raises(RuntimeError, match="wrong results in its first check"):
        tm.pack(random((8, 8)), "int4").to("cuda").unpack([0])


def test_stores_and_overlap(gpu):
    a, b = small((2, 8, 8), "f"), small((8, 8), "f", 1)
    heads, square = gpu.put(np.zeros((8, 2, 8), "f")), gpu.put(a[0].copy())
    gpu(tm.matmul, a, b, out=tm.OutputStoreSpec.view(0, 2, mr=32, nr=16).wrap(heads))
    assert (gpu.get(heads) == (a @ b).swapaxes(0, 1)).all()
    assert (gpu(tm.matmul, square, b, residual=square.T, out=square) == a[0] @ b + a[0].T).all()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW_VECT_C"])
@pytest.mark.parametrize(("groups", "channels", "filters"), [(1, 64, 20), (4, 3, 5), (8, 1, 1)])
def test_convolution(gpu, layout, groups, channels, filters):
    options = {"stride": (2, 1), "padding": ((1, 2), (0, 1)), "dilation": (1, 2), "groups": groups}
    shapes = (2, groups * channels, 5, 6), (groups * filters, channels, 2, 3)
    (x, w), bias = (small(shape, "e") for shape in shapes), small(shapes[1][:1], "f")
    for right in (w, tm.pack_filter(w, "int8")):
        y = gpu(
            tm.conv2d, into(layout, x), right, bias=bias, layout=layout, out_dtype="f", **options
        )
        values = w if right is w else right.unpack()
        np.testing.assert_allclose(
            out_of(layout, y), reference(x, values, **options) + bias[:, None, None], atol=1e-3
        )
    x, w = random(shapes[0], "uint8"), random(shapes[1], "int8")
    y = gpu(
        tm.conv2d, into(layout, x), w, layout=layout, x_zero_point=200, w_zero_point=3, **options
    )
    assert (out_of(layout, y) == reference(x - 200.0, w - 3.0, **options)).all()


def test_int8x32(gpu):
    order, (x, w) = (
        tm.TensorReordering.INT8x32,
        (random(s, "int8") for s in ((1, 32, 3, 3), (32, 32, 2, 2))),
    )
    bias = random((32,), "int16")
    y = gpu(tm.conv2d, x, order.apply(gpu.put(w)), bias=order.apply(bias), reordering=order)
    assert (y == tm.conv2d(x, w, bias=bias)).all()


@pytest.mark.parametrize("subscripts", ["bqhd,bkhd->bhqk", "abcd,ebfd->feca", "abcc,efgh->ae"])
def test_einsum(gpu, subscripts):
    a, b = small((3, 4, 5, 5), "e"), small((3, 4, 5, 5), "e", 1)
    assert (
        gpu(tm.einsum, subscripts, a, b, out_dtype="f") == np.einsum(subscripts, wide(a), wide(b))
    ).all()


@pytest.mark.parametrize(("dtype", "largest"), [("float16", True), ("int8", False)])
def test_topk(gpu, dtype, largest, monkeypatch):
    monkeypatch.setattr("tilemul.cuda.codegen.store._MOST_SCORES", 5 * 2304)
    a, b = small((5, 16), dtype), small((16, 2600), dtype, 1)
    assert_best(gpu(tm.topk, a, b, 4, largest=largest), wide(a) @ b, 4, largest)


def on(gpu, name):
    """The interpreter is slow: `topk` takes a pass for each column, and K a step for each 64."""
    product = PRODUCTS[name]._replace(call=gpu)
    if not gpu.driver:
        return product
    product = product._replace(lacks=(*product.lacks, "speed"))
    return product._replace(m=min(product.m, 4), n=2) if "topk" in name else product


class TestEdges(Sums, Calls):
    @pytest.fixture(params=["rows", "packed-row", "topk", "folded", "taps"])
    def product(self, request, gpu):
        return on(gpu, request.param)


@cards("T4")
class TestSumsOnOlderCards(Sums):
    @pytest.fixture
    def product(self, gpu):
        return on(gpu, "rows")


def test_a_long_sum_does_not_stick(gpu):
    row = np.ones(4096, "f")
    row[0] = 2**24
    assert gpu(tm.matmul, row, np.ones_like(row)) > 2**24 + 2000


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("packed-rows", format) for format in ("int4", "int8", "float8_e4m3fn")),
        ("pointwise", "int4"),
        ("packed-topk", "int8"),
    ],
)
def test_zeros_outliers_and_magnitudes_when_quantised(gpu, name, format):
    check_quantised(on(gpu, name), format)


@pytest.mark.parametrize("name", ["rows", "taps"])
@pytest.mark.parametrize("overlap", ["a", "b", "bias"])
def test_out_may_overlap_any_input(gpu, name, overlap):
    """With several tiles, so that one is stored before another is read."""
    a, b, bias = (small((70, 70), "f", seed) for seed in range(3))
    there = {"a": gpu.put(a), "b": gpu.put(b), "bias": gpu.put(bias)}
    found = on(gpu, name)(there["a"], there["b"], bias=there["bias"][0], out=there[overlap])
    assert (found == a @ b + bias[0]).all()


@pytest.mark.parametrize("gpu", ["H100", "T4"], indirect=True)
@pytest.mark.parametrize("name", ["rows", "topk", "folded", "taps"])
def test_offsets_past_32_bits(gpu, name, monkeypatch):
    def far(x):
        copy = spread(x)
        monkeypatch.setitem(emulator.allocations, *np.lib.array_utils.byte_bounds(copy))
        return emulator.ndarray(copy)

    a, b = random((3, 6), "int8"), random((6, 2), "int8")
    options = {} if name == "topk" else {"out": far(np.zeros((3, 2), "i4"))}
    assert_product(on(gpu, name)(far(a), far(b), **options), a, b)


def test_same_padding_puts_the_extra_cell_at_the_end(gpu):
    x, w = small((1, 2, 5, 6), "f"), small((3, 2, 2, 4), "f")
    expected = reference(x, w, padding=((1, 2), (1, 2)), dilation=(3, 1))
    assert (gpu(tm.conv2d, x, w, padding="same", dilation=(3, 1)) == expected).all()


@emulated
def test_a_broadcast_out_is_refused_untouched(gpu):
    a, out = np.ones((2, 2), "f"), gpu.put(np.broadcast_to(np.zeros(2, "f"), (2, 2)))
    with pytest.raises(ValueError, match="written twice"):
        gpu(tm.matmul, a, a, out=out)
    assert not gpu.get(out).any()


def test_what_is_refused(gpu):
    a = np.ones((4, 4), "f")
    for error, message, call in (
        (
            ValueError,
            "b is on the device cpu:0, and a is on cuda:0",
            lambda: tm.matmul(gpu.put(a), a),
        ),
        (ValueError, "b is on the device cuda:0", lambda: tm.matmul(a, tm.pack(a).to("cuda:0"))),
        (
            ValueError,
            "bias is on the device cpu",
            lambda: tm.matmul(gpu.put(a), gpu.put(a), bias=a[0]),
        ),
        (TypeError, "for int16 products", lambda: gpu(tm.matmul, a.astype("i2"), a.astype("i2"))),
        (TypeError, "for complex64 products", lambda: gpu(tm.matmul, a.astype("F"), a)),
        (TypeError, "q is on cuda:0, and attention does not", lambda: gpu(tm.attention, a, a, a)),
        (ValueError, "v is on the device cuda:0", lambda: tm.attention(a, a, gpu.put(a))),
        (ValueError, "no device cuda:99", lambda: tm.pack(a).to("cuda:99")),
    ):
        with pytest.raises(error, match=message):
            call()


@cards("H100", "T4")
def test_each_family_is_checked_first(gpu):
    x, w = small((1, 16, 4, 4), "e"), small((8, 16, 3, 3), "e")
    a, b, bias = x.reshape(16, 16), w.reshape(-1, 16).T, small((72,), "f")
    assert (gpu(tm.matmul, a, b, bias=bias, activation="relu") == np.maximum(a @ b + bias, 0)).all()
    assert_product(
        gpu(tm.matmul, a, tm.pack(b, "int4"), precision="int8"),
        a,
        tm.pack(b, "int4").unpack(),
        0.01,
    )
    assert (gpu(tm.conv2d, x, w) == reference(x, w)).all()
    assert_best(gpu(tm.topk, a, b, 2), wide(a) @ b, 2)


def test_sines_rounding_and_remainders(gpu):
    x = np.concatenate([random((60,)) * 9, np.float32([1e7, 0, 2.5, -1e-20])])[None]

    def epilogue(y):
        return (
            np.sin(y)
            + np.cos(y)
            + np.log1p(abs(y))
            + np.sign(y) * (np.floor(y) - np.rint(y))
            + y % -1.5
        )

    found = gpu(tm.matmul, np.ones((1, 1), "f"), x, epilogue=epilogue)
    np.testing.assert_allclose(found, epilogue(wide(x)), 1e-6, 1e-6)


def test_any_epilogue_and_any_pitch_is_checked_without_a_false_alarm(gpu):
    a, b = small((256, 264), "e"), small((264, 1000), "e")[:, :264]
    assert_product(gpu(tm.matmul, a, b), a, b)
    x, w = random((1, 8, 4, 4), "uint8"), random((8, 8, 2, 2), "int8")
    for function, operands, options in (
        (tm.matmul, (a[:9], b[:, :9]), {"epilogue": lambda y: np.where(y > 0, y, 7)}),
        (tm.matmul, (a[:9], b[:, :9]), {"precision": "int8", "out_dtype": "int8", "scale": 0.0}),
        (tm.matmul, (x[0, 0] // 64, w[0, :4, 0] // 32), {"out_dtype": "int8"}),
        (
            tm.conv2d,
            (x, w),
            {"x_zero_point": 9, "scale": 0.01, "out_zero_point": 1, "out_dtype": "u1"},
        ),
    ):
        assert (gpu(function, *operands, **options) == function(*operands, **options)).all()


@emulated
def test_a_captured_calls_workspace_outlives_it(gpu):
    a, out = gpu.put(np.ones((1, 4096), "e")), gpu.put(np.zeros((1, 1), "e"))
    tm.matmul(a, a.T, out=out)
    before, gpu.driver.capturing = len(emulator.allocations), 0
    tm.matmul(a, a.T, out=out)
    assert len(emulator.allocations) == before + 1


@emulated
def test_a_wrong_kernel_is_refused_when_it_is_checked(gpu, monkeypatch):
    interpret = emulator.interpret

    def faulty(kernel, *rest):
        interpret(
            kernel._replace(
                source=kernel.source.replace("range(start, stop", "range(start + 32, stop")
            ),
            *rest,
        )

    monkeypatch.setattr(emulator, "interpret", faulty)
    a, out = np.ones((4, 64), "e"), gpu.put(np.zeros((4, 4), "e"))
    with pytest.raises(RuntimeError, match="wrong results in its first check"):
        gpu(tm.matmul, a, a.T, out=out)
    assert not gpu.get(out).any()


@emulated
def test_devices_streams_and_a_warm_call(gpu):
    (_, first, second), driver = tm.devices(), gpu.driver
    assert (first.device, first.generation, first.utilization) == (
        (2, 0),
        tm.TensorCoreGeneration.V4,
        0,
    )
    assert (second.core_id, second.memory_bandwidth) == (2, 1280)
    a, out = (emulator.put(np.ones((4, 4), "f"), 1) for _ in range(2))
    tm.matmul(a, a, out=out)
    driver.stream, driver.log = 77, []
    tm.matmul(a, a, out=out)  # which does nothing that a graph could not capture
    assert [call[0] for call in driver.log] == [
        "cuCtxPushCurrent",
        "cuLaunchKernel",
        "cuCtxPopCurrent",
    ]
    assert (driver.log[0][1], driver.log[1][9]) == (1, 77)
    with pytest.raises(ValueError, match="cuda:0, and a is on cuda:1"):
        tm.matmul(a, gpu.put(np.ones((4, 4), "f")))
    with tm.profile() as calls:
        tm.matmul(a, a, out=out)
    assert "triton" in calls[0].kernel == tm.explain(a, a, out=out).kernel


@emulated
@pytest.mark.parametrize("capturing", [None, 78])
@pytest.mark.parametrize("use", ["matmul", "topk", "conv1d", "lookup"])
def test_freeing_follows_the_work_of_each_stream_and_waits_for_none(gpu, use, capturing):
    """The emulator faults a free that could overtake a launch, and whatever spoils a capture."""
    a, driver = gpu.put(np.ones((1, 8, 8), "e")), gpu.driver
    pack, shape = (tm.pack_filter, (8, 8, 1)) if use == "conv1d" else (tm.pack, (8, 8))
    weights = pack(random(shape), "int4").to("cuda")
    for driver.stream in (77, 78):
        if use == "lookup":
            weights._look_up(gpu.put(np.array([1])))
        else:
            getattr(tm, use)(a, weights, *[1] * (use == "topk"))
    driver.log, driver.capturing, mode = [], capturing, driver.mode
    assert driver.in_flight
    del weights
    assert not driver.memory
    assert not [call for call in driver.log if "Synchronize" in call[0] or call[0] == "cuMemFree"]
    assert driver.mode == mode


@emulated
@pytest.mark.parametrize("why", ["captured", "no pools"])
def test_what_cannot_be_freed_in_order_goes_with_the_next_allocation(gpu, why):
    a, driver = gpu.put(np.ones((1, 8), "e")), gpu.driver
    driver.stream, driver.has_pools = 77, why != "no pools"
    weights = tm.pack(random((8, 8))).to("cuda")
    driver.capturing = 77 if why == "captured" else None
    tm.matmul(a, weights)
    driver.log = []
    del weights
    assert not [call for call in driver.log if "Synchronize" in call[0] or "Free" in call[0]]
    driver.capturing = None
    weights = tm.pack(random((8, 8))).to("cuda")
    assert list(driver.memory) == [weights._storage]


@emulated
@pytest.mark.parametrize(
    ("version", "message"),
    [
        (
            12_040,
            r"for CUDA 13\.0 \(release 580\) or later, and the one installed is for CUDA 12\.4",
        ),
        (13_000, r"for CUDA 13\.1 or later"),
        (13_010, "^CUDA's cuModuleLoadData failed"),
    ],
)
def test_an_old_driver_gets_ptx_or_is_named(gpu, monkeypatch, version, message):
    code = launching.Compiled(".version 9.1", b"cubin", (13, 1))
    monkeypatch.setattr(launching, "compiled", lambda *_: code)
    refusal = emulator.bindings.CUresult.CUDA_ERROR_INVALID_PTX
    monkeypatch.setattr(emulator.Driver, "ModuleLoadData", lambda *_: refusal)
    a, gpu.driver.version = np.ones((4, 4), "e"), version
    with pytest.raises(RuntimeError, match=message):
        gpu(tm.matmul, a, a)
    image = b".version 8.4\0" if version < 13_000 else b"cubin"
    assert ("cuModuleLoadData", image) in gpu.driver.log


@needs_gpu
def test_freeing_in_flight_and_during_a_capture_on_a_gpu():
    a, graph = torch.ones(512, 512, device="cuda").half(), torch.cuda.CUDAGraph()
    used, unused, stream = tm.pack(a), tm.pack(a), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tm.matmul(a, used), tm.matmul(a, a)
        torch.cuda._sleep(10**9)
        result = tm.matmul(a, used)
    del used
    assert not stream.query()
    tm.pack(np.zeros((512, 512), "e")).to("cuda")  # which may get the same memory
    assert (result == 512).all()
    with torch.cuda.graph(graph):
        del unused
        result = tm.matmul(a, a)
    graph.replay()
    assert (result == 512).all()


@needs_gpu
def test_a_side_stream_and_a_graph_on_a_gpu():
    a = torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
    weights, graph = tm.pack(a, "int4"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            torch.cuda.synchronize()
            torch.cuda._sleep(10**8)
            assert (tm.matmul(a * 2, a) == 4096).all()
            tm.matmul(a[:1], weights)
    with torch.cuda.graph(graph):
        results = tm.matmul(a, a), tm.matmul(a[:1], weights)
    a.zero_(), graph.replay()
    assert not any(result.any() for result in results)


@needs_gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_on_a_gpu(library):
    a = pytest.importorskip(library).ones((64, 64), "float16")
    result = tm.matmul(
        a, torch.ones(64, 64, device="cuda").half() if tm.device_of(a)[0] == 2 else a
    )
    assert (type(result), tm.device_of(result)) == (type(a), tm.device_of(a))
    assert bool((result == 64).all())
