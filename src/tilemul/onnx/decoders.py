"""Rules for the attention of language models, as ONNX Runtime's own builder writes it."""

import math
import operator
from typing import Any

from ..core.dtypes import INT64
from ..graph import nodes
from ..graph.compose import positions, take_along, unsqueezed, wide
from ..graph.nodes import Node, cast, elementwise, reshape, sliced
from .attention import attention, by_head, rotary_embedding, side_by_side
from .model import Operator
from .pointwise import clipped
from .rules import check, require, rule, shaped, value
from .sizes import same

_USUAL = {"causal": 1, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}


def _check_types(floats: list[Any], integers: list[Any]) -> None:
    kinds = {x.dtype for x in floats if x}
    check(len(kinds) == 1 and min(kinds).is_float, "its floats must have one type")
    check(all(x.dtype.kind == "i" for x in integers if x), "a length or a position is no integer")


@rule("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    op: Operator,
    x: Node,
    places: Node,
    cos: Node,
    sin: Node,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Node:
    """`places` may have only the first token's."""
    check(x and places and cos and sin and len(x.shape) in (3, 4), "an input is missing or unsound")
    _check_types([x, cos, sin], [places])
    require(scale == 1 and not is_packed_batching)
    heads, turned = map(operator.index, (num_heads, rotary_embedding_dim))
    places = cast(places, INT64)
    if len(places.shape) < 2:
        places = reshape(shaped(places, [1] * len(places.shape)), (1, 1)) + nodes.arange(
            x.shape[-2]
        )
    heads = heads or x.shape[-1] // (2 * cos.shape[-1])
    return rotary_embedding(op, x, cos, sin, places, interleaved, heads, turned)


@rule("com.microsoft.GroupQueryAttention", as_given=True)
def _grouped_attention(
    op: Operator,
    queries: Node,
    k: Any,
    v: Any,
    past_key: Node | None,
    past_value: Node | None,
    lasts: Node,
    total: Node,
    cos: Any = None,
    sin: Any = None,
    *others: Node | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    **settings: Any,
) -> tuple[Node, ...]:
    """A row's new tokens end at its `lasts`, unless they are a first prompt, which begins at 0."""
    require(not any(others) and smooth_softmax <= 0 and not any(op.outputs[3:]))
    require(settings.items() <= _USUAL.items())
    check(queries and lasts and total and len(queries.shape) == 3, "an input is missing or unsound")
    check(bool(k) == bool(v) and bool(past_key) == bool(past_value), "keys need their values")
    _check_types([queries, k, v, past_key, past_value, cos, sin], [lasts, total])
    heads, groups, window = map(operator.index, (num_heads, kv_num_heads, local_window_size))
    check(heads > 0 and groups > 0, "it has no heads")
    if k:
        q, k, v = by_head(queries, heads), by_head(k, groups), by_head(v, groups)
    else:
        x, parts = by_head(queries, heads + 2 * groups), (heads, groups, groups)
        q, k, v = (sliced(x, 1, sum(parts[:i]), size) for i, size in enumerate(parts))
    batch, _, m, depth = q.shape
    k, v = (shaped(x, (batch, groups, m, depth)) for x in (k, v))
    past, count = past_key.shape[2] if past_key else 0, value(total)
    check(0 < m <= count <= past + m, "total_sequence_length does not fit the tokens")
    check(same(math.prod(lasts.shape), batch), "seqlens_k needs a number for each row")
    starts = nodes.expand(nodes.number(0, INT64), (batch, 1, 1, 1))
    if not (is_first := same(m, count)):  # looking each up checks it
        starts = reshape(cast(lasts, INT64), starts.shape) + (1 - m)
        starts = nodes.gather(nodes.arange(count - m + 1), starts)
    places, n = starts + unsqueezed(nodes.arange(m), 1), max(past, count)
    if do_rotary:
        check(cos and sin, "do_rotary needs the caches")
        tables = wide(cos), wide(sin), reshape(places, (batch, m)), rotary_interleaved
        turned = (rotary_embedding(op, wide(x), *tables, 0, 2 * cos.shape[-1]) for x in (q, k))
        q, k = (cast(x, v.dtype) for x in turned)

    def present(old: Node | None, new: Node) -> Node:
        """Zeros follow each row's own tokens."""
        shape, slots = (batch, groups, n, depth), positions((n, 1), 0)

        def at(x: Node, index: Node) -> Node:
            index = clipped(op, index, 0, x.shape[2] - 1)
            return take_along(x, 2, nodes.expand(index, shape))

        y = elementwise("where", elementwise("less", slots, starts + m), at(new, slots - starts), 0)
        if old and not is_first:
            old = shaped(old, (batch, groups, past, depth))
            y = elementwise("where", elementwise("less", slots, starts), at(old, slots), y)
        return y

    k, v, behind = present(past_key, k), present(past_value, v), places - nodes.arange(n)
    seen = elementwise("greater_equal", behind, 0)
    if window >= 0:
        seen = elementwise("logical_and", seen, elementwise("less", behind, window))
    y = attention(op, q, k, v, seen, scale=scale or None, softcap=softcap)[0]
    return side_by_side(y, queries), k, v
