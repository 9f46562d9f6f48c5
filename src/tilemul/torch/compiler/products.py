"""Rules for products, convolution and attention."""

from typing import Any

from ...core.dtypes import BOOL
from ...graph import nodes
from ...graph.compose import positions, unsqueezed
from ...graph.nodes import Node, elementwise, reshape
from .rules import Like, require, rule, typed


def _product(out: Like, a: Node, b: Node, precision: str | None) -> Node:
    require(out.dtype.is_float)
    a = a if a.shape[1:] else reshape(a, (1, *a.shape))
    return reshape(nodes.product(a, b if b.shape[1:] else unsqueezed(b, 1), precision), out.shape)


def _biased(y: Node, bias: Node | None, after: int = 0) -> Node:
    return y + unsqueezed(nodes.cast(bias, y.dtype), after) if bias else y


@rule("matmul mm.default bmm.default mv dot")
def _matmul(out: Like, a: Node, b: Node) -> Node:
    """Two batches may be attention's. A matrix may be the weight of a layer that was skipped."""
    is_batched = len(a.shape) > 2 and len(b.shape) > 2 and out.precision != "tf32"
    return _product(out, a, b, "bfloat16" if is_batched and out.precision else None)


@rule("addmm.default baddbmm.default")
def _multiply_add(out: Like, c: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    y: Node = _product(out, a, b, None) * alpha
    return y if beta == 0 else y + elementwise("multiply", c, beta)


@rule("linear")
def _linear(out: Like, x: Node, weight: Node, bias: Node | None) -> Node:
    if (
        x.operation == "permute"
        and x.options == (1, 0, 2)
        and weight.shape[1:]
        and not (bias and bias.shape[1:])
    ):
        # So `nn.MultiheadAttention` has it. As they lie, its rows are those of one matrix.
        rows = out._replace(shape=(out.shape[1], out.shape[0], out.shape[2]))
        return nodes.transpose(_linear(rows, x.inputs[0], weight, bias), 0, 1)
    return _biased(_product(out, x, nodes.transpose(weight, 0, -1), None), bias)


@rule("convolution")
def _convolution(out: Like, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    *geometry, is_transposed, _, groups = settings
    require(not is_transposed)
    return _convolved(out, x, weight, bias, None, groups, *geometry)


def _convolved(
    out: Like, x: Node, w: Node, bias: Any, precision: str | None, groups: int, *geometry: Any
) -> Node:
    axes = len(x.shape) - 2
    require(out.dtype.is_float and axes in (1, 2))
    stride, padding, dilation = ((tuple(each) * 2)[:axes] for each in geometry)
    settings = stride, tuple((p, p) for p in padding), dilation, groups
    return _biased(nodes.convolution(x, w, out.shape, precision, *settings), bias, axes)


@rule("tilemul.layer")
def _layer(out: Like, x: Node, weight: Node, bias: Any, data: Any, _: str, *fields: Any) -> Node:
    precision, *geometry, groups, inputs_first, _ = fields
    require(data is None)
    if geometry[0]:
        return _convolved(out, x, weight, bias, precision, groups, *geometry)
    weight = weight if inputs_first else nodes.transpose(weight)
    return _biased(_product(out, x, weight, precision), bias)


@rule("scaled_dot_product_attention")
def _attention(
    out: Like, q: Node, k: Node, v: Node, *settings: Any, scale: Any, enable_gqa: bool
) -> Node:
    mask, dropout, causal = settings
    require(dropout == 0 and out.dtype.is_float and len(q.shape) == len(k.shape) == len(v.shape))
    # A cache's keys and values may have two symbols for one length. Lowering compares the numbers.
    require(k.shape[-3:-2] == v.shape[-3:-2] and q.shape[-3:-2] == out.shape[-3:-2])
    require(not (causal and mask))
    if causal and q.shape[-2] != k.shape[-2]:  # PyTorch aligns the first query with the first key
        scores, causal = (q.shape[-2], k.shape[-2]), False
        mask = elementwise("greater_equal", positions(scores, 0), positions(scores, 1))
    if mask and mask.dtype not in (BOOL, q.dtype):
        mask = typed(mask, q.dtype) if q.dtype.size > mask.dtype.size else mask
    return nodes.attention(q, k, v, mask, causal, scale, out.precision)
