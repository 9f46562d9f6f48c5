"""The table of ONNX's operators that have a rule, and the checks that rules share.

A rule takes the `Operator`, its inputs as nodes, and its attributes by name. Types have been
checked against the standard; shapes are the rule's to check. It raises ValueError for what the
standard forbids, and NotImplementedError for a case that it leaves to the reference.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import helper

from ..core.dtypes import DType
from ..graph import nodes
from ..graph.compose import require as require
from ..graph.nodes import Node, Shape, Size
from .constants import OPAQUE, Unknown, evaluated, is_known, type_of
from .sizes import at_hand, same

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Rule(NamedTuple):
    apply: Callable[..., Any]
    as_given: bool


RULES: dict[str, Rule] = {}
MOST_AXES = 32
_MOST_VALUES = 1 << 16  # in a tensor that a rule reads, such as a shape


def rule(names: str, as_given: bool = False) -> Callable[[_Rule], _Rule]:
    """Unless it takes them `as_given`, a rule gets 16-bit floats as float32."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), Rule(function, as_given)))
        return function

    return register


def check(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def named_type(code: int) -> DType:
    dtype = type_of(np.empty(0, helper.tensor_dtype_to_np_dtype(code)))
    require(dtype != OPAQUE)
    return dtype


def values(x: Node | Sequence[Any]) -> list[Any]:
    """Of a tensor, or of the attribute that it was in older opsets. Raises Unknown until the
    tensor has been computed."""
    if not isinstance(x, Node):
        return list(x)
    check(at_hand(math.prod(x.shape)) <= _MOST_VALUES, "an input is far too long")
    if not is_known(x):
        raise Unknown(x)
    return [x.options] if x.operation == "number" else list(evaluated(x).ravel().tolist())


def value(x: Node) -> Any:
    check(len(found := values(x)) == 1, "an input must have one element")
    return found[0]


def scalar(x: Node) -> Node:
    check(all(same(size, 1) for size in x.shape), "an input must have one element")
    return nodes.reshape(x, ())


def axis_in(rank: int, axis: Size) -> int:
    check(-rank <= (axis := int(axis)) < rank, f"the axis {axis} is out of range")
    return int(axis % rank)


def axes_in(rank: int, axes: Node | Sequence[int]) -> list[int]:
    found = [axis_in(rank, axis) for axis in values(axes)]
    check(len(set(found)) == len(found), "an axis is repeated")
    return found


def shaped(x: Node, shape: Sequence[Size]) -> Node:
    """Checks a node's shape, and has it go by these sizes."""
    fits = len(x.shape) == len(shape) and all(map(same, x.shape, shape))
    if not fits:
        raise ValueError(f"an input should have the shape {tuple(map(at_hand, shape))}")
    return nodes.reshape(x, shape)


def common_shape(*shapes: Shape) -> Shape:
    """As they broadcast."""
    sizes = []
    for column in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        sizes.append(max(column, key=lambda x: (at_hand(x) != 1, x != 1, type(x) is int)))
    return tuple(sizes[::-1])


def fitted(x: Node, shape: Shape) -> Node:
    """Checks that it broadcasts to the shape. Each of its sizes is then the shape's own, or 1."""
    check(len(x.shape) <= len(shape), "the shapes do not broadcast")
    sizes = []
    for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        is_whole = size != 1 and same(size, wanted)
        check(is_whole or same(size, 1), "the shapes do not broadcast")
        sizes.append(wanted if is_whole else 1)
    return nodes.reshape(x, sizes[::-1])


def alike(*inputs: Node) -> list[Node]:
    """Fitted to their common shape."""
    shape = common_shape(*(x.shape for x in inputs))
    return [fitted(x, shape) for x in inputs]
