"""Passes that rewrite a graph into a simpler one. Each takes outputs, and gives their like."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

from ..core.dtypes import BOOL, FLOAT32, INT32
from ..core.formula import widened
from . import nodes
from .nodes import ELEMENTWISE, VIEWS, Node, elementwise, in_order, unexpanded

_MOST_PADDING = 1 << 16


def rewritten(
    outputs: Sequence[Node],
    rule: Callable[[Node], Node] = lambda node: node,
    is_end: Callable[[Node], bool] | None = None,
    swaps: Mapping[Node, Node] = {},
) -> list[Node]:
    """Applies the rule to each node, once its inputs have been rewritten, unless it is an end.
    `swaps` has nodes that first take the place of others, and whose inputs are the old ones."""
    new: dict[Node, Node] = {}
    for old in in_order(outputs, is_end):
        node = swaps.get(old, old)
        inputs = node.inputs if is_end and is_end(node) else tuple(new[x] for x in node.inputs)
        new[old] = rule(node if inputs == node.inputs else replace(node, inputs=inputs))
    return [new[x] for x in outputs]


def readers(outputs: Sequence[Node]) -> dict[Node, set[Node | None]]:
    """None stands for the caller."""
    found: dict[Node, set[Node | None]] = defaultdict(set, {x: {None} for x in outputs})
    for node in in_order(outputs):
        for x in node.inputs:
            found[x].add(node)
    return found


def share_repeats(outputs: Sequence[Node]) -> list[Node]:
    """Computes equal nodes once, such as the mask that each layer makes again."""
    seen: dict[Any, Node] = {}

    def rule(node: Node) -> Node:
        key = node.work, node.inputs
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
        is_widening = (node.operation, last.dtype, node.dtype) == ("cast", INT32, FLOAT32)
        if is_widening and last.operation in ("product", "convolution"):  # it can store floats
            return nodes.expand(replace(last, dtype=FLOAT32), node.shape)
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


def avoid_copies(outputs: Sequence[Node]) -> list[Node]:
    """A convolution takes over the zeros that were put around its input, and matrices that were
    stacked only to be transposed stay where they are."""

    def rule(node: Node) -> Node:
        if node.operation == "convolution" and node.inputs[0].operation == "assemble":
            return _padding_itself(node)
        turned = node.inputs[0] if node.operation == "reshape" else node
        if turned is node or (turned.operation, turned.options) != ("permute", (0, 2, 1)):
            return node
        stack = turned.inputs[0]
        x = stack.inputs[0] if stack.operation == "reshape" else stack
        is_same = x.shape[-2:] == stack.shape[1:] and nodes.transpose(x).shape == node.shape
        return nodes.transpose(x) if is_same else node

    return rewritten(outputs, rule)


def _padding_itself(node: Node) -> Node:
    whole, (stride, padding, *rest) = node.inputs[0], node.options.settings
    *borders, x = whole.inputs
    starts = {axis: start if step == 1 else None for axis, start, step in whole.options[-1]}
    if any(_value(unexpanded(y)) != 0 for y in borders) or x.shape[:2] != whole.shape[:2]:
        return node
    sides = []
    for axis, (before, after) in enumerate(padding, 2):
        start, added = starts.get(axis, 0), whole.shape[axis] - x.shape[axis]
        if not (type(start) is type(added) is int and 0 <= start <= added <= _MOST_PADDING):
            return node
        sides.append((before + start, after + added - start))
    options = node.options._replace(settings=(stride, tuple(sides), *rest))
    return replace(node, inputs=(x, *node.inputs[1:]), options=options)


def find_gelu(outputs: Sequence[Node]) -> list[Node]:
    """Finds `x * (1 + erf(x / sqrt(2))) / 2`, in any order. An epilogue can take the result."""

    def argument(step: Node) -> Node | None:
        """The x of `1 + erf(x / sqrt(2))`."""
        for erf, one in permutations(step.inputs) if step.operation == "add" else ():
            scaled = erf.inputs[0] if erf.operation == "erf" and _value(one) == 1 else None
            for i, x in enumerate(scaled.inputs if scaled else ()):
                if scaled and math.isclose(_scale(scaled, i), 0.5**0.5, rel_tol=2e-7):
                    return x
        return None

    def rule(node: Node) -> Node:
        is_narrow = node.dtype.size < 8  # float64 would show a constant's rounding
        for pair, last in permutations(node.inputs) if node.operation == "multiply" else ():
            factors = (*pair.inputs, last) if pair.operation == "multiply" and is_narrow else ()
            for x, half, step in permutations(factors, 3):
                if _value(half) == 0.5 and argument(step) is x and x.shape == node.shape:
                    return elementwise("gelu", x, dtype=node.dtype)
        return node

    return rewritten(outputs, rule)


def find_attention(outputs: Sequence[Node]) -> list[Node]:
    """Finds `softmax(q @ k * scale + mask) @ v`, where nothing else reads the scores."""
    counts = {node.serial: len(each) for node, each in readers(outputs).items()}

    def own(x: Node) -> Node | None:
        """Past any casts, if nothing else reads it."""
        while counts.get(x.serial) == 1 and x.dtype.is_float:
            if x.operation != "cast":
                return x
            x = x.inputs[0]
        return None

    def scores(x: Node | None, shape: Any, may_mask: bool) -> tuple[Node, Any, Node | None] | None:
        """Their product, their scale, and what is added to them."""
        if x is None or x.shape != shape:
            return None
        if x.operation == "product":
            return x, 1.0, None
        for i, inner in enumerate(x.inputs):
            if (scale := _scale(x, i)) != 1 and (found := scores(own(inner), shape, False)):
                return found[0], found[1] * scale, None
            if may_mask and _masks(x, i) and (found := scores(own(inner), shape, True)):
                return found[0], found[1], _mask_after(x, i, found[2])
        return None

    def probabilities(x: Node | None) -> Node | None:
        """Past the step that exporters add, to give zeros to a query that may see no key."""
        if x and x.operation == "where" and _value(x.inputs[1]) == 0:
            test, _, kept = x.inputs
            is_guard = (test.operation, test.inputs) == ("not_equal", (kept, kept))
            is_alone = (counts.get(test.serial), counts.get(kept.serial)) == (1, 2)
            return kept if is_guard and is_alone else None
        return x

    def unscaled(x: Node) -> tuple[Node, float]:
        """Exporters give the queries and the keys each the scale's square root."""
        for i, inner in enumerate(x.inputs):
            if (scale := _scale(x, i)) != 1 and (inner.shape, inner.dtype) == (x.shape, x.dtype):
                return inner, scale
        return x, 1

    def rule(node: Node) -> Node:
        weights = probabilities(own(node.inputs[0])) if node.operation == "product" else None
        if not weights or (weights.operation, weights.options) != (
            "softmax",
            (len(weights.shape) - 1,),
        ):
            return node
        if not (found := scores(own(weights.inputs[0]), weights.shape, True)):
            return node
        (first, scale, mask), v = found, node.inputs[1]
        (q, q_scale), (k, k_scale) = map(unscaled, first.inputs[:2])
        scale *= q_scale * k_scale
        if "input" in (k.operation, v.operation) and 2 in (len(k.shape), len(v.shape)):
            return node  # a layer's weights, which may be packed
        if not (q.dtype == k.dtype == v.dtype == node.dtype and 1e-30 < abs(scale) < 1e30):
            return node
        q, k, v = (nodes.expand(x, (*node.shape[:-2], *x.shape[-2:])) for x in (q, k, v))
        return nodes.attention(
            q, nodes.transpose(k), v, mask, False, scale, first.options.precision
        )

    return rewritten(outputs, rule)


def _scale(x: Node, i: int) -> float:
    """The constant that a node multiplies its input `i` by, or else 1."""
    factor = _value(x.inputs[1 - i]) if x.operation in ("multiply", "divide") else None
    if not factor or (x.operation, i) == ("divide", 1):
        return 1
    return factor if x.operation == "multiply" else 1 / factor


def _masks(x: Node, i: int) -> bool:
    """Whether a node adds to its input `i`, or hides some of it. A finite fill is no mask: it
    replaces a NaN, which adding would keep."""
    fill = _value(x.inputs[3 - i]) if x.operation == "where" and i else None
    return x.operation == "add" or fill == -math.inf


def _mask_after(x: Node, i: int, earlier: Node | None) -> Node:
    """The same step, on the earlier mask in place of the scores."""
    if x.operation == "add" and not earlier:
        return x.inputs[1 - i]
    inputs = (*x.inputs[:i], earlier or nodes.number(0.0, x.dtype), *x.inputs[i + 1 :])
    dtype = widened(x.dtype) if earlier else x.dtype
    return elementwise(
        x.operation, *(y if y.dtype == BOOL else nodes.cast(y, dtype) for y in inputs)
    )


def expand_softmax(outputs: Sequence[Node]) -> list[Node]:
    def rule(node: Node) -> Node:
        if node.operation != "softmax":
            return node
        (x,), axes = node.inputs, node.options
        weights = elementwise("exp", x - nodes.reduce("max", x, axes))
        return weights / nodes.reduce("sum", weights, axes)

    return rewritten(outputs, rule)
