"""Rules for the standard's attention and rotary embedding."""

import math
from functools import partial, reduce
from typing import Any

from ..core.dtypes import BOOL
from ..graph import compose, nodes
from ..graph.compose import positions, unsqueezed
from ..graph.nodes import Node, cast, elementwise, reshape, sliced, transpose
from .model import Operator
from .movement import concatenated
from .rules import check, fitted, require, rule, shaped
from .sizes import same


def by_head(x: Node, heads: int) -> Node:
    """As (batch, head, token, depth)."""
    if len(x.shape) == 4:
        return x
    check(len(x.shape) == 3 and heads > 0 and same(x.shape[2] % heads, 0), "its heads do not fit")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def side_by_side(y: Node, x: Node) -> Node:
    """With its heads side by side again, if they came so."""
    batch, heads, tokens, depth = y.shape
    return y if len(x.shape) == 4 else reshape(transpose(y, 1, 2), (batch, tokens, heads * depth))


@rule("Attention", as_given=True)
def attention(
    op: Operator,
    queries: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> tuple[Node, ...]:
    q, k, v = by_head(queries, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    require(q.dtype == v.dtype and (not mask or mask.dtype in (BOOL, q.dtype)))
    check(bool(past_key) == bool(past_value) and not (past_key and lengths), "its past is unsound")
    if past_key and past_value:
        k, v = concatenated(op, past_key, k, axis=2), concatenated(op, past_value, v, axis=2)
    (batch, heads, m, depth), (_, groups, n, _) = q.shape, k.shape
    k, v = shaped(k, (batch, groups, n, depth)), shaped(v, (batch, groups, n, v.shape[3]))
    check(groups > 0 and same(heads % groups, 0), "the keys' heads do not divide the queries'")
    scores, scale = (batch, heads, m, n), int(depth) ** -0.5 if scale is None else scale

    # How far each key lies behind each query, whose place follows the past.
    start, tests = past_key.shape[2] if past_key else 0, []
    behind = positions(scores, 2) - positions(scores, 3) + start
    if lengths:
        ends = unsqueezed(shaped(lengths, [batch]), 3)
        behind, tests = behind + (ends - m), [elementwise("less", positions(scores, 3), ends)]
    shows_scores = len(op.outputs) > 3 and op.outputs[3]
    is_fused = not (softcap or shows_scores)
    is_aligned = bool(is_causal and is_fused and not lengths and same(start + m, n))
    if (ahead := 0 if is_causal and not is_aligned else right_window_size) >= 0:
        tests.append(elementwise("greater_equal", behind, -ahead))
    if left_window_size >= 0:
        tests.append(elementwise("less_equal", behind, left_window_size))
    mask = _joined(mask, tests, scores)
    if is_fused:
        y = nodes.attention(q, k, v, mask, is_aligned, scale, op.precision)
        return side_by_side(y, queries), k, v
    y, *steps = _spelled_out(q, k, v, mask, scale, softcap)
    return (
        side_by_side(cast(y, q.dtype), queries),
        k,
        v,
        cast(steps[qk_matmul_output_mode], q.dtype),
    )


def _joined(mask: Node | None, tests: list[Node], scores: Any) -> Node | None:
    """One mask. Keys that the file's own is too short for are hidden."""
    if mask:
        hidden = nodes.number(False if mask.dtype == BOOL else -math.inf, mask.dtype)
        if mask.shape and mask.shape[-1] < scores[3]:
            short = {len(mask.shape) - 1: (0, scores[3] - mask.shape[-1])}
            mask = compose.padded(mask, short, hidden)
        mask = fitted(mask, scores)
    if not tests:
        return mask
    seen = reduce(partial(elementwise, "logical_and"), tests)
    return elementwise("where", seen, mask, hidden) if mask else seen


def _spelled_out(q: Node, k: Node, v: Node, mask: Node | None, scale: float, cap: float) -> Any:
    """The result; and the scores as they are, capped, masked and as probabilities."""
    q, k, v = map(compose.wide, (q, k, v))

    def shared(x: Node) -> Node:
        (batch, groups, *rest), heads = x.shape, q.shape[1]
        each = nodes.expand(
            reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest)
        )
        return reshape(each, (batch, heads, *rest))

    plain = nodes.product(q, transpose(shared(k))) * scale
    masked = capped = elementwise("tanh", plain / cap) * cap if cap else plain
    if mask and mask.dtype == BOOL:
        masked = elementwise("where", mask, capped, -math.inf)
    elif mask:
        masked = capped + compose.wide(mask)
    is_blind = elementwise("equal", nodes.reduce("max", masked, [3]), -math.inf)
    weights = elementwise("where", is_blind, 0, nodes.reduce("softmax", masked, [3]))
    return nodes.product(weights, shared(v)), plain, capped, masked, weights


@rule("RotaryEmbedding")
def rotary_embedding(
    op: Operator,
    tokens: Node,
    cos: Node,
    sin: Node,
    places: Node | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    batch, _, length, depth = (x := by_head(tokens, num_heads)).shape
    turned = rotary_embedding_dim or depth
    check(0 < turned <= depth and same(turned % 2, 0), "rotary_embedding_dim does not fit")
    half = turned // 2
    if places:
        check(len(cos.shape) == len(sin.shape) == 2, "the caches must be matrices")
        cos, sin = (compose.look_up(each, {0: places}) for each in (cos, sin))
    check(len(cos.shape) == len(sin.shape) == 3, "the caches need a row for each token")
    cos, sin = (fitted(each, (batch, length, half)) for each in (cos, sin))
    cos, sin = (reshape(each, (each.shape[0], 1, *each.shape[1:])) for each in (cos, sin))
    spans = ((0, 2), (1, 2)) if interleaved else ((0, 1), (half, 1))
    real, imaginary = (sliced(x, 3, start, half, step) for start, step in spans)
    pieces = (
        real * cos - imaginary * sin,
        real * sin + imaginary * cos,
        sliced(x, 3, turned, depth - turned),
    )
    where = [{3: span} for span in (*spans, (turned, 1))]
    return side_by_side(nodes.assemble(x.shape, zip(pieces, where, strict=True)), tokens)
