"""Keeping `torch.compile` out of tilemul's own Python."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Within a compiled function Dynamo captures every function that is called, piece by piece. It
    would take seconds over a planner, and can fail there."""
    disabled: list[Any] = []

    @wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **named)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*arguments, **named)  # type: ignore[no-any-return]

    return call
