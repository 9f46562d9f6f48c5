"""Rules for a mixture of experts: choosing each token's, and multiplying by them."""

from typing import Any

from ...core.dtypes import INT32, INT64
from ...graph import nodes
from ...graph.compose import positions, unsqueezed
from ...graph.nodes import Node, cast, elementwise, reduce, reshape, resized
from .rules import Like, require, rule

_MOST_RANKED = 512  # each is compared with every other


@rule("tilemul.experts")
def _experts(out: Like, x: Node, weight: Node, which: Node, data: Any, *settings: Any) -> Node:
    _, precision, inputs_first = settings
    require(data is None)
    return nodes.grouped(x, weight if inputs_first else nodes.transpose(weight), which, precision)


@rule("topk.default")
def _top(_: Like, x: Node, k: Any, dim: int, largest: bool, __: bool) -> tuple[Node, Node]:
    """Of a short axis. NaN is the largest, as in PyTorch, and ties go to the lower index."""
    require(x.shape and type(count := x.shape[dim]) is int and count <= _MOST_RANKED)
    x = nodes.transpose(x, dim, -1)
    own, other = unsqueezed(x, 1), reshape(x, resized(x.shape, -1, 1, count))
    pairs = (*x.shape, count)

    def is_no_worse(first: Node, second: Node) -> Node:
        high, low = (first, second) if largest else (second, first)
        is_nan = elementwise("not_equal", high, high)
        return elementwise("logical_or", elementwise("greater_equal", high, low), is_nan)

    is_earlier = elementwise("less", positions(pairs, -1), positions(pairs, -2))
    is_better = elementwise("logical_not", is_no_worse(own, other))
    is_before = elementwise("where", is_earlier, is_no_worse(other, own), is_better)
    ranks = reshape(reduce("sum", cast(is_before, INT32), [-1]), other.shape)
    is_chosen = elementwise("equal", cast(ranks, INT64), unsqueezed(nodes.arange(k), 1))
    places = reduce("sum", elementwise("where", is_chosen, positions(pairs, -1), 0), [-1])
    places = reshape(places, resized(x.shape, -1, k))
    return nodes.transpose(nodes.gather(other, places), dim, -1), nodes.transpose(places, dim, -1)
