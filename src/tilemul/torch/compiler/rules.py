"""The table of PyTorch's operators that have a rule, and what rules share.

A rule takes what the result must be like, and then the operator's own arguments, with nodes for
tensors. It raises NotImplementedError for a case that it does not cover.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...core.dtypes import BOOL, DType
from ...graph import nodes
from ...graph.compose import require as require
from ...graph.nodes import Node, Shape

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}  # by "name", for every overload, or by "name.overload"


class Like(NamedTuple):
    """Of an operator's first result."""

    shape: Shape
    dtype: DType
    precision: str | None  # of the latest swapped layer, which attention follows


def rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def typed(x: Any, dtype: DType) -> Node:
    """A tensor or a number, in that type."""
    require(not isinstance(x, complex))
    if type(x) is Node:
        return nodes.cast(x, dtype)
    return nodes.number(x != 0 if dtype == BOOL and isinstance(x, int | float) else x, dtype)
