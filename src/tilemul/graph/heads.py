"""Passes that hand attention's kernel what models do for it beforehand, at a far greater cost."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ..core.dtypes import BOOL, INT64
from . import nodes
from .nodes import Node, Size, elementwise, resized, unexpanded
from .passes import rewritten


def read_keys_in_place(outputs: Sequence[Node]) -> list[Node]:
    """Keys and values need not be repeated for each head of their group, nor widened."""

    def rule(node: Node) -> Node:
        if node.operation != "attention":
            return node
        q, k, v, *mask = node.inputs
        if (pair := [_unrepeated(k), _unrepeated(v)])[0].shape[-3:-2] == pair[1].shape[-3:-2]:
            k, v = pair
        return replace(node, inputs=(q, _unwidened(k), _unwidened(v), *mask))

    return rewritten(outputs, rule)


def _unrepeated(x: Node) -> Node:
    if x.operation != "reshape" or len(x.shape) < 3 or x.inputs[0].operation != "expand":
        return x
    spread, (source,) = x.inputs[0].shape, x.inputs[0].inputs
    if spread[:-4] + spread[-2:] != x.shape[:-3] + x.shape[-2:] or len(spread) <= len(x.shape):
        return x
    is_repeated = source.shape == resized(spread, -3, 1)
    return nodes.reshape(source, resized(spread, -3)) if is_repeated else x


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
    if x.operation == "arange":
        return 0
    if x.operation == "reshape":
        turned = _first(x.inputs[0], (line[1], line[0]))
        return _first(x.inputs[0], line) if turned is None else turned
    if x.operation not in ("add", "subtract") or x.inputs[1].operation != "number":
        return None
    first, step = _first(x.inputs[0], line), x.inputs[1].options
    return None if first is None else first + (step if x.operation == "add" else -step)
