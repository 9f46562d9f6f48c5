"""Passes that hand attention's kernel what models do for it beforehand, at a far greater cost."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ..core.dtypes import BOOL, INT64
from . import nodes
from .nodes import Node, Shape, Size, elementwise, resized, unexpanded
from .passes import rewritten


def read_keys_in_place(outputs: Sequence[Node]) -> list[Node]:
    """Keys and values need not be repeated for each head of their group or each beam, nor
    widened."""

    def rule(node: Node) -> Node:
        if node.operation != "attention":
            return node
        q, k, v, *mask = node.inputs
        if (pair := [_unrepeated(x, -3) for x in (k, v)])[0].shape[-3:-2] == pair[1].shape[-3:-2]:
            k, v = pair
        if len(node.shape) == 4 and node.shape[2] == 1 and not node.options.settings[0]:
            keys, values = (_unrepeated(x, -4) for x in (k, v))
            if keys is not k and values is not v and keys.shape[:-3] == values.shape[:-3]:
                return _beams_as_queries(node, k.inputs[0].shape[-5:-3], keys, values)
        return replace(node, inputs=(q, _unwidened(k), _unwidened(v), *mask))

    return rewritten(outputs, rule)


def _unrepeated(x: Node, axis: int) -> Node:
    if x.operation != "reshape" or len(x.shape) < -axis or x.inputs[0].operation != "expand":
        return x
    spread, (source,) = x.inputs[0].shape, x.inputs[0].inputs
    others = spread[: axis - 1] + spread[axis + 1 :]
    if others != resized(x.shape, axis) or len(spread) <= len(x.shape):
        return x
    is_repeated = source.shape == resized(spread, axis, 1)
    return nodes.reshape(source, resized(spread, axis)) if is_repeated else x


def _beams_as_queries(node: Node, split: Shape, k: Node, v: Node) -> Node:
    """One pass over an input's keys serves all its beams. `split` is (inputs, beams)."""

    def gathered(x: Node) -> Node:
        _, heads, _, length = shape = nodes.broadcast(x.shape, (node.shape[0], 1, 1, 1))
        return nodes.transpose(nodes.reshape(nodes.expand(x, shape), (*split, heads, length)), 1, 2)

    q, _, _, *mask = node.inputs
    inputs = gathered(q), _unwidened(k), _unwidened(v), *map(gathered, mask)
    joint = replace(node, inputs=inputs, shape=(*inputs[0].shape[:3], node.shape[3]))
    return nodes.reshape(nodes.transpose(joint, 1, 2), node.shape)


def _unwidened(x: Node) -> Node:
    source = x.inputs[0] if x.operation == "cast" else x
    return source if source.dtype.is_float and source.dtype.size < x.dtype.size else x


def find_causality(outputs: Sequence[Node]) -> list[Node]:
    """Takes comparisons of positions out of a mask, since they fill a square of the length. What
    is left, such as padding, is as a rule one row."""

    def rule(node: Node) -> Node:
        if node.operation != "attention" or not node.inputs[3:] or node.inputs[3].dtype != BOOL:
            return node
        (q, k, v, mask), (causal, window, scale) = node.inputs, node.options.settings
        rest, behind = [], dict[str, Size]()
        # The mask's own symbols for its sizes are the ones that its positions have.
        queries, keys = nodes.broadcast(mask.shape, (q.shape[-2], k.shape[-2]))[-2:]
        for test in _conjuncts(mask):
            lag = _lag(test, queries, keys)
            is_causal = test.operation == "less_equal" and lag == 0
            is_window = test.operation == "greater" and str(lag).isdecimal() and lag != 0
            if (is_causal or is_window) and test.operation not in behind:
                behind[test.operation] = lag
            else:
                rest.append(test)
        if causal or window or "less_equal" not in behind:
            return node
        left = reduce(partial(elementwise, "logical_and"), rest) if rest else None
        window = int(behind.get("greater", 0))
        return nodes.attention(q, k, v, left, True, scale, node.options.precision, window)

    return rewritten(outputs, rule)


def _conjuncts(x: Node) -> list[Node]:
    x = unexpanded(x)
    return (
        [y for each in x.inputs for y in _conjuncts(each)] if x.operation == "logical_and" else [x]
    )


def _lag(test: Node, queries: Size, keys: Size) -> Size | None:
    """If it compares each key's position with that of so many keys before its query's own."""
    if test.operation not in ("less_equal", "greater"):
        return None
    key, query = _first(test.inputs[0], (1, keys)), _first(test.inputs[1], (queries, 1))
    return None if key is None or query is None else key + keys - queries - query


def _first(x: Node, line: tuple[Size, Size]) -> Size | None:
    """Where x starts, if it is a row or a column of that shape which counts upwards."""
    if x.dtype != INT64 or nodes.broadcast(x.shape, (1, 1)) != (*[1] * (len(x.shape) - 2), *line):
        return None
    first: Size = 0
    while x.operation != "arange":
        if x.operation in ("add", "subtract") and x.inputs[1].operation == "number":
            first += x.inputs[1].options * (1 if x.operation == "add" else -1)
        elif x.operation != "reshape":
            return None
        x = x.inputs[0]
    return first
