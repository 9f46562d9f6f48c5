"""Attention as ONNX Runtime's builder of language models writes it, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import agreeing, model, normal

from tilemul.onnx import InferenceSession


def layer(settings="", is_joined=False, width=8):
    text = f"""(
        float[b, m, ?] q, float[b, m, 32] k, float[b, m, 32] v, float[b, 2, p, 16] keys,
        float[b, 2, p, 16] values, int32[b] lasts, int32 total
    ) => (float[b, m, 64] y, float[b, 2, n, 16] new_keys, float[b, 2, n, 16] new_values) {{
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<
            num_heads=4, kv_num_heads=2 {settings}
        >(q, {'"", ""' if is_joined else "k, v"}, keys, values, lasts, total, cos, sin)
    }}"""

    def feed(m, past, ends):
        shapes = [(m, 128 if is_joined else 64), (m, 32), (m, 32), (2, past, 16), (2, past, 16)]
        floats = (normal(len(ends), *shape, seed=i) for i, shape in enumerate(shapes))
        found = dict(zip(("q", "k", "v", "keys", "values"), floats, strict=True))
        return found | {"lasts": np.int32(ends) - 1, "total": np.array(max(ends), np.int32)}

    return model(text, cos=np.cos(normal(20, width)), sin=np.sin(normal(20, width))), feed


@pytest.mark.parametrize(
    ("settings", "is_joined"),
    [
        ("", False),
        (", do_rotary=1, local_window_size=3", True),
        (", do_rotary=1, rotary_interleaved=1, scale=0.1, softcap=2.0", False),
    ],
)
def test_prompts_and_steps(settings, is_joined):
    """The last two have rows of different lengths, and a cache with room to spare."""
    proto, feed = layer(settings, is_joined)
    cases = (5, 0, [5, 5]), (1, 0, [1]), (1, 5, [6]), (3, 6, [9]), (1, 7, [8, 3]), (1, 12, [4, 6])
    assert not agreeing(proto, [feed(*x) for x in cases]).summary().fallbacks


def test_lengths_are_checked():
    proto, feed = layer()
    ours = InferenceSession(proto.SerializeToString())
    for lasts in (-1, 6):
        with pytest.raises(IndexError, match="'lasts'"):
            ours.run(None, feed(1, 5, [6]) | {"lasts": [lasts]})
    with pytest.raises(ValueError, match="total_sequence_length"):
        ours.run(None, feed(1, 5, [7]))


@pytest.mark.parametrize("places", [[4], [[1, 0, 7], [2, 3, 4]]])
@pytest.mark.parametrize(
    ("settings", "shape"),
    [("interleaved=1", (2, 3, 16)), ("num_heads=2, rotary_embedding_dim=8", (2, 2, 3, 12))],
)
def test_rotary_embedding(settings, shape, places):
    text = f"""(float{list(shape)} x) => (float{list(shape)} y) {{
        y = com.microsoft.RotaryEmbedding<{settings}>(x, places, cos, sin)
    }}"""
    proto = model(text, places=places, cos=normal(9, 4), sin=normal(9, 4, seed=1))
    assert not agreeing(proto, [{"x": normal(*shape)}]).summary().fallbacks
