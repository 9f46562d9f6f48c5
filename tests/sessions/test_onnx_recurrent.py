"""Recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import agreeing, codes, model, normal, steps

from tilemul.graph import scans
from tilemul.onnx import InferenceSession

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, settings, inputs="b", fed=(), width=6, dtype="f"):
    """With the feed for so many turns and rows."""
    count, gates = 1 + ("bidirectional" in settings), width * GATES[kind]
    weights = {"w": normal(count, gates, 3), "r": normal(count, gates, width) / width}
    weights |= {"b": normal(count, 2 * gates), "p": normal(count, 3 * width)}
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    real, outputs = (
        {"f": "float", "e": "float16"}[dtype],
        ["y", "y_h", "y_c"][: 2 + (kind == "LSTM")],
    )
    given = ", ".join(f"{real}[] {name}" for name in ("x", "h", "c", *fed))
    text = f"""({given}, int32[] n) => ({", ".join(f"{real}[] {name}" for name in outputs)}) {{
        {", ".join(outputs)} = {kind}<hidden_size={width}, {settings}>(x, w, r, {inputs})
    }}"""

    def feed(turns, lengths):
        states = (normal(count, len(lengths), width, seed=i).astype(dtype) for i in (1, 2))
        x = normal(turns, len(lengths), 3).astype(dtype)
        found = dict(zip("xhcn", (x, *states, np.int32(lengths)), strict=True))
        return found | {name: weights[name] for name in fed}

    return model(text, **{name: x for name, x in weights.items() if name not in fed}), feed


@pytest.mark.parametrize(
    ("kind", "settings", "inputs"),
    [
        ("RNN", 'direction="bidirectional", activations=["Relu", "Softsign"]', '"", n, h'),
        ("GRU", 'direction="bidirectional"', "b, n, h"),
        ("GRU", 'direction="reverse", linear_before_reset=1, clip=0.7', "b"),
        ("LSTM", 'direction="bidirectional"', "b, n, h, c, p"),
        ("LSTM", "input_forget=1, clip=0.7", 'b, "", h, c'),
        (
            "LSTM",
            'activations=["HardSigmoid", "Tanh", "ScaledTanh"], activation_alpha=[0.3, 1.5],'
            " activation_beta=[0.4, 0.7]",
            'b, "", "", c',
        ),
    ],
)
def test_every_setting_runs_natively(kind, settings, inputs):
    proto, feed = layer(kind, settings, inputs)
    feeds = [feed(5, [2, 5, 0, 2]), feed(1, [1]), feed(9, [9])]
    assert not agreeing(proto, feeds).summary().fallbacks


def test_weights_may_be_fed_or_narrow():
    proto, feed = layer("GRU", 'direction="bidirectional"', fed="wrb")
    agreeing(proto, [feed(5, [5, 5])])
    proto, feed = layer("LSTM", 'direction="forward"', dtype="e")
    agreeing(proto, [feed(5, [5, 5])], 2e-3)


def test_threads_may_share_each_turn_for_the_same_bits(monkeypatch):
    results = []
    for cycles, width in ((0, 40), (np.inf, 40)):
        monkeypatch.setattr(scans, "_SHARED_CYCLES", cycles)
        proto, feed = layer("LSTM", 'direction="reverse"', "b, n, h, c", width=width)
        results.append(agreeing(proto, [fed := feed(4, [4, 3] * 20)]).run(None, fed)[0])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("lengths", [[1, 6], [-1, 2]])
def test_a_length_out_of_range_is_refused(lengths):
    proto, feed = layer("RNN", 'direction="forward"', "b, n")
    with pytest.raises(IndexError, match="'n'"):
        InferenceSession(proto.SerializeToString()).run(None, feed(5, lengths))


def test_weights_can_be_quantised_and_each_turn_is_profiled():
    proto, feed = layer("LSTM", 'direction="bidirectional"', width=32)
    ours = agreeing(proto, [feed(7, [7])], 0.03, weights="int8", precision="int8")
    assert ours.summary().swapped == {"y": "int8"}
    assert sum(x.shape == "1 x 32 x 128" for x in steps(ours, feed(7, [7]))) == 2 * 7


@pytest.mark.parametrize("scales", [(2,), (2, 32)])
def test_a_dynamically_quantised_layer(scales):
    text = """(float[5, 2, 16] x) => (float[5, 2, 2, 8] y) {
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=8, direction="bidirectional">(
            x, w, r, b, "", "", "", "", scale, zero, other, zero
        )
    }"""
    weights = {name: codes("i1", 2, k, 32, low=-63, high=63) for name, k in (("w", 16), ("r", 8))}
    scale, zero = (abs(normal(*scales)) + 1) / 400, np.zeros(scales, "i1")
    proto = model(text, b=normal(2, 64), scale=scale, other=scale / 2, zero=zero, **weights)
    assert not agreeing(proto, [{"x": normal(5, 2, 16)}], 0.02).summary().fallbacks


def test_a_layer_within_a_loop_follows_its_settings():
    text = """(float[5, 2, 3] x, bool test) => (float[1, 1, 2, 4] y) {
        y = Loop(once, test) <body = a (int64 i, bool go) => (bool on, float[1, 2, 4] h) {
            on = Identity(go)
            "", h = RNN<hidden_size=4, clip=0.5, activations=["Relu"]>(x, w, r, "", n)
        }>
    }"""
    proto = model(text, once=1, w=normal(1, 4, 3), r=normal(1, 4, 4), n=np.int32([2, 5]))
    agreeing(proto, [{"x": normal(5, 2, 3), "test": np.array(True)}])
