"""Passes that rewrite a graph into a simpler one. Each takes outputs, and gives their like."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..core.dtypes import BOOL, FLOAT64
from ..core.formula import widened
from . import nodes
from .nodes import ELEMENTWISE, VIEWS, Node, elementwise, in_order, unexpanded

_ABSORBING = -1e30  # added to any score that a model has, it stays the same


def rewritten(
    outputs: Sequence[Node],
    rule: Callable[[Node], Node],
    is_end: Callable[[Node], bool] | None = None,
) -> list[Node]:
    """Applies the rule to each node, once its inputs have been rewritten, unless it is an end."""
    new: dict[Node, Node] = {}
    for node in in_order(outputs, is_end):
        inputs = node.inputs if is_end and is_end(node) else tuple(new[x] for x in node.inputs)
        new[node] = rule(node if inputs == node.inputs else replace(node, inputs=inputs))
    return [new[x] for x in outputs]


def readers(outputs: Sequence[Node]) -> Counter[Node]:
    return Counter([*outputs, *(x for node in in_order(outputs) for x in set(node.inputs))])


def share_repeats(outputs: Sequence[Node]) -> list[Node]:
    """Computes equal nodes once, such as the mask that each layer makes again."""
    seen: dict[Any, Node] = {}

    def rule(node: Node) -> Node:
        options = repr(node.options) if node.operation == "number" else node.options  # -0 is not 0
        key = node.operation, node.inputs, node.shape, node.dtype, options
        return node if node.operation == "input" else seen.setdefault(key, node)

    return rewritten(outputs, rule)


def fold_constants(outputs: Sequence[Node]) -> list[Node]:
    """Drops steps that change nothing. A mask that is the same for each query then stays one
    row."""

    def rule(node: Node) -> Node:
        if node.operation in VIEWS and unexpanded(node.inputs[0]).operation == "number":
            return nodes.expand(unexpanded(node.inputs[0]), node.shape)
        if node.operation not in ELEMENTWISE:
            return node
        *_, last = inputs = [unexpanded(x) for x in node.inputs]
        if node.operation == "cast" and last.dtype == BOOL and _value(last) is not None:
            return nodes.expand(nodes.number(last.options, node.dtype), node.shape)
        if node.operation == "greater_equal" and _is_position(inputs[0]) and _value(last) == 0:
            return nodes.expand(nodes.number(True, BOOL), node.shape)
        neutral = {"multiply": 1, "logical_and": 1 if node.dtype == BOOL else -1}
        neutral |= {} if node.dtype.is_float else {"add": 0}
        for x, other in zip(inputs, inputs[::-1], strict=True):
            if _value(x) == neutral.get(node.operation, math.nan) and other.dtype == node.dtype:
                return nodes.expand(other, node.shape)
        return nodes.expand(elementwise(node.operation, *inputs, dtype=node.dtype), node.shape)

    return rewritten(outputs, rule)


def _value(x: Node) -> float | None:
    """A number that is the same in every call."""
    return x.options if x.operation == "number" and isinstance(x.options, int | float) else None


def _is_position(x: Node) -> bool:
    return _is_position(x.inputs[0]) if x.operation in VIEWS else x.operation == "arange"


def find_attention(outputs: Sequence[Node]) -> list[Node]:
    """Finds `softmax(q @ k * scale + mask) @ v`, where nothing else reads the scores."""
    counts = {node.serial: count for node, count in readers(outputs).items()}

    def own(x: Node) -> Node | None:
        """Past any casts, if nothing else reads it."""
        while counts.get(x.serial) == 1 and x.dtype.is_float:
            if x.operation != "cast":
                return x
            x = x.inputs[0]
        return None

    def scores(x: Node | None, shape: Any, may_mask: bool) -> tuple[Node, Any, list[Node]] | None:
        """Their product, their scale, and what is added to them."""
        if x is None or x.shape != shape:
            return None
        if x.operation == "product":
            return x, 1.0, []
        for i, inner in enumerate(x.inputs):
            scale, masks = _step_on_scores(x, i)
            if (scale != 1 or (masks and may_mask)) and (
                found := scores(own(inner), shape, may_mask and scale == 1)
            ):
                return found[0], found[1] * scale, found[2] + masks
        return None

    def rule(node: Node) -> Node:
        weights = own(node.inputs[0]) if node.operation == "product" else None
        if not weights or (weights.operation, weights.options) != (
            "softmax",
            (len(weights.shape) - 1,),
        ):
            return node
        if not (found := scores(own(weights.inputs[0]), weights.shape, True)):
            return node
        (first, scale, masks), v = found, node.inputs[1]
        q, k = first.inputs
        if "input" in (k.operation, v.operation) and 2 in (len(k.shape), len(v.shape)):
            return node  # a layer's weights, which may be packed
        if not (q.dtype == k.dtype == v.dtype == node.dtype and 0 < abs(scale) < math.inf):
            return node
        q, k, v = (nodes.expand(x, (*node.shape[:-2], *x.shape[-2:])) for x in (q, k, v))
        wide = [nodes.cast(x, widened(q.dtype)) for x in masks] if masks[1:] else masks
        mask = sum(wide[1:], wide[0]) if masks else None
        return nodes.attention(
            q, nodes.transpose(k), v, mask, False, scale, first.options.precision
        )

    return rewritten(outputs, rule)


def _step_on_scores(x: Node, i: int) -> tuple[float, list[Node]]:
    """What a node does to its input `i`, if that is to scale it or to add a mask."""
    if x.operation == "where":
        fill = _value(x.inputs[3 - i]) if i else None
        if fill is None or not fill <= _ABSORBING or x.dtype == FLOAT64:
            return 1, []
        added = [nodes.number(0.0, x.dtype), x.inputs[3 - i]]
        return 1, [elementwise("where", x.inputs[0], *added[:: 1 if i == 1 else -1])]
    if x.operation == "add":
        return 1, [x.inputs[1 - i]]
    factor = _value(x.inputs[1 - i]) if x.operation in ("multiply", "divide") else None
    if not factor or (x.operation, i) == ("divide", 1):
        return 1, []
    return factor if x.operation == "multiply" else 1 / factor, []


def expand_softmax(outputs: Sequence[Node]) -> list[Node]:
    def rule(node: Node) -> Node:
        if node.operation != "softmax":
            return node
        (x,), axes = node.inputs, node.options
        weights = elementwise("exp", x - nodes.reduce("max", x, axes))
        return weights / nodes.reduce("sum", weights, axes)

    return rewritten(outputs, rule)
