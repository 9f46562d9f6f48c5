"""Quantised files run on their own codes, and give ONNX Runtime's answers."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import agreeing, codes, model, normal, session, steps

F, U8, I8 = np.float32, np.uint8, np.int8
SMALL = {"low": -64, "high": 63}  # without VNNI, ONNX Runtime saturates on larger weights


def products(ours, feed):
    assert not ours.summary().fallbacks
    return [x.types for x in steps(ours, feed) if x.operation in ("matmul", "conv2d")]


@pytest.mark.parametrize("zeros", [I8(0), codes(I8, 24, low=-9, high=9)])
def test_a_dynamic_layer_is_one_integer_product(zeros):
    text = """(float[b, t, 70] x) => (float[b, t, 24] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        both = Mul(scale, scales)
        sums = MatMulInteger(q, w, zero, zeros)
        real = Cast<to=1>(sums)
        scaled = Mul(real, both)
        y = Relu(scaled)
    }"""
    proto = model(text, w=codes(I8, 70, 24, **SMALL), scales=abs(normal(24)), zeros=zeros)
    feeds = [{"x": x} for x in (normal(2, 5, 70), abs(normal(1, 1, 70)), 0 * normal(1, 2, 70))]
    ours = agreeing(proto, feeds)
    assert products(ours, feeds[0]) == ["uint8 x packed int8 to float32"]
    assert steps(ours, feeds[0])[-1].operation == "matmul"


def test_integer_sums_are_exact_where_floats_would_not_be():
    text = "(uint8[2, 4000] a) => (int32[2, 3] y) { y = MatMulInteger(a, b, za, zb) }"
    a, b = codes(U8, 2, 4000, low=200), codes(U8, 4000, 3, low=200)
    (found,) = session(text, b=b, za=U8([3, 9]), zb=U8([1, 2, 255])).run(None, {"a": a})
    np.testing.assert_array_equal(found, (a - np.c_[[3, 9]]) @ (b - np.array([1, 2, 255])))


@pytest.mark.parametrize(("group", "w_zero"), [(1, 0), (1, 5), (2, 5), (8, 0)])
def test_a_requantised_convolution(group, w_zero):
    text = f"""(uint8[n, 8, h, w] x) => (uint8[n, 8, ?, ?] y) {{
        y = QLinearConv<pads=[1, 0, 1, 2], strides=[1, 2], group={group}>(
            x, x_scale, x_zero, filters, scales, zeros, scale, zero, bias
        )
    }}"""
    proto = model(  # powers of two, so that there are ties and no other rounding
        text,
        **{"x_scale": F(0.5), "x_zero": U8(117), "scale": F(32), "zero": U8(101)},
        **{"scales": F([0.25, 0.5] * 4), "zeros": I8([w_zero] * 8)},
        filters=codes(I8, 8, 8 // group, 3, 3, **SMALL),
        bias=codes(np.int32, 8, low=-999, high=999),
    )
    feeds = [{"x": codes(U8, 2, 8, 6, 7)}]
    assert products(agreeing(proto, feeds, 0), feeds[0])[-1] == "uint8 x packed int8"


def test_layers_between_dequantised_operands_multiply_codes():
    text = """(float[n, 4, 5, 5] x) => (float[n, 6] y) {
        q = QuantizeLinear(x, step, zero)
        d = DequantizeLinear(q, step, zero)
        filters = DequantizeLinear<axis=0>(filter_codes, filter_scales)
        bias = DequantizeLinear(bias_codes, step)
        found = Conv<pads=[1, 1, 1, 1]>(d, filters, bias)
        q2 = QuantizeLinear(found, step, zero)
        flat = Flatten(q2)
        d2 = DequantizeLinear(flat, step, zero)
        w = DequantizeLinear(w_codes, step, w_zero)
        y = Gemm<transB=1, alpha=0.5>(d2, w, shift)
    }"""
    proto = model(
        text,
        **{"step": F(1 / 32), "zero": U8(131), "w_zero": I8(3), "shift": normal(6)},
        **{"filter_codes": codes(I8, 2, 4, 3, 3), "filter_scales": F([1 / 512, 1 / 256])},
        **{"bias_codes": np.int32([40, -7]), "w_codes": codes(I8, 6, 50)},
    )
    feeds = [{"x": normal(n, 4, 5, 5)} for n in (3, 1)]
    found = products(agreeing(proto, feeds), feeds[0])
    assert found == ["uint8 x packed int8", "uint8 x packed int8 to float32"]


@pytest.mark.parametrize(
    ("settings", "dtype", "shape", "format"),
    [
        ("axis=1", U8, (6,), "int8"),
        ("axis=0, block_size=32", ml_dtypes.int4, (3, 6), "int4"),
        ("axis=0", I8, (70,), None),  # scales along K, which no packed format has
    ],
)
def test_weights_alone_stay_in_their_codes(settings, dtype, shape, format):
    text = f"""(float[n, 70] x) => (float[n, 6] y) {{
        w = DequantizeLinear<{settings}>(w_codes, scales, zeros)
        y = MatMul(x, w)
    }}"""
    w, zeros = (codes(I8, *x, low=0, high=7).astype(dtype) for x in ((70, 6), shape))
    proto = model(text, w_codes=w, scales=abs(normal(*shape)), zeros=zeros)
    summary = agreeing(proto, [{"x": normal(3, 70)}]).summary()
    assert (summary.swapped.get("y"), summary.fallbacks) == (format, {})


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, U8), (4, F), (8, U8), (2, None)])
def test_matmul_n_bits(bits, zeros):
    text = f"""(float[b, t, 80] x) => (float[b, t, 5] y) {{
        y = com.microsoft.MatMulNBits<K=80, N=5, bits={bits}, block_size=32>(
            x, w, scales, {"zeros" if zeros else '""'}, "", bias
        )
    }}"""
    given = {U8: codes(U8, 5, -(-3 * bits // 8)), F: abs(normal(5, 3))}
    constants = {"w": codes(U8, 5, 3, 4 * bits), "scales": normal(5, 3), "bias": normal(5)}
    proto = model(text, **constants, **({"zeros": given[zeros]} if zeros else {}))
    feeds = [{"x": normal(2, 3, 80)}]
    assert products(agreeing(proto, feeds), feeds[0]) == [f"float32 x packed int{max(bits, 4)}"]
