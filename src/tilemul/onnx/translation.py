"""Turning operators into nodes, up to the next place where Python has to step in.

That is an operator without a rule, or one whose rule needs a value that has to be computed first,
as where a shape depends on data.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import BOOL, DType
from ..graph import nodes
from ..graph.compose import wide
from ..graph.nodes import Node, Shape
from . import (  # noqa: F401  # they fill RULES
    attention,
    classical,
    decoders,
    movement,
    pointwise,
    products,
    quantised,
    recurrent,
    reductions,
    resizing,
)
from .constants import OPAQUE, Unknown, constant, folded, is_known, is_packed
from .model import Operator, type_name
from .rules import MOST_AXES, RULES, Rule, check, value
from .sizes import Call, at_hand, same

_MOST_ELEMENTS = 1 << 48


class Form(NamedTuple):
    """Of a value that comes from outside the stages: a feed, or a fallback's result."""

    dtype: DType
    shape: tuple[int, ...]


class Stop(NamedTuple):
    place: int  # of the first operator that is left
    wanted: Node | None = None  # to be computed before it; with none, it falls back


class Translation:
    def __init__(self, call: Call, named: dict[str, Node], constants: dict[str, Node]) -> None:
        self.call, self.named, self._constants = call, dict(named), constants
        self.arrivals: list[Node] = []
        self.reads: list[str] = []  # the values that it has looked at

    def __getitem__(self, name: str) -> Node:
        if not (found := self._found(name)):
            raise ValueError(f"the value {name!r} is read outside the branch that gives it")
        return found

    def arrives(self, name: str, form: Form, likely: list[Shape]) -> None:
        """An axis goes by the size that a `likely` shape has there, if this call agrees."""
        shape = []
        for axis, size in enumerate(map(self.call.brings, form.shape)):
            guesses = (x[axis] for x in likely if axis < len(x) and x[axis] is not None)
            guess = next((x for x in guesses if at_hand(x) == at_hand(size)), size)
            same(guess, size)
            shape.append(guess)
        self.named[name] = node = nodes.given(tuple(shape), form.dtype)
        self.arrivals.append(node)

    def run(self, operators: list[Operator], place: int, held: Callable[[Node], Any]) -> Stop:
        """`held` gives a node's array, if it is at hand."""
        looked: dict[str, Node] = {}
        while place < len(operators):
            op = operators[place]
            try:
                results = self._results(op, looked)
            except NotImplementedError:
                return Stop(place)
            except Unknown as unknown:
                name = next((x for x in op.reads if self._found(x) is unknown.args[0]), None)
                if name is None or name in looked:
                    return Stop(place)
                if (array := held(self[name])) is None:
                    return Stop(place, self[name])
                looked[name] = self._read(name, array)
                continue
            self.named.update(x for x in zip(op.outputs, results, strict=False) if x[0])
            place, looked = place + 1, {}
        return Stop(place)

    def _found(self, name: str) -> Node | None:
        """A branch that was not taken has left no values."""
        return self.named.get(name) or self._constants.get(name)

    def _results(self, op: Operator, looked: dict[str, Node]) -> Sequence[Node]:
        def holds(name: str) -> bool:
            """It is then a constant, for the rest of the branch and for later stages."""
            test = looked.get(name) or self[name]
            if test.dtype != BOOL or not all(same(size, 1) for size in test.shape):
                raise ValueError(f"the test {name!r} of an If must be one bool")
            answer = not same(value(test), 0)
            self.named[name] = nodes.expand(nodes.number(answer, BOOL), (1,) * len(test.shape))
            return answer

        if any(holds(name) != wanted for name, wanted in op.when):
            return ()
        if op.kind == "If":
            first = 0 if holds(op.inputs[0]) else len(op.outputs)
            return [self[name] for name in op.captured[first:][: len(op.outputs)]]
        return translated(op, [x and (looked.get(x) or self[x]) for x in op.inputs])

    def _read(self, name: str, array: Any) -> Node:
        """Whole numbers become sizes. Any others tie the translation to this call's."""
        self.reads.append(name)
        dtype = self[name].dtype
        are_bits, *sizes = map(self.call.brings, numbers_in(array))
        for size in (*self[name].shape, *(sizes if int(are_bits) else ())):
            int(size)
        if int(are_bits):
            return constant(array.copy())
        return constant(np.array(sizes, object).reshape(array.shape), dtype)


def numbers_in(array: Any) -> list[int]:
    """Whether they are only its elements' bits, and then the numbers."""
    flat = array.reshape(-1)
    if array.dtype == np.int64 or (not array.ndim and float(array).is_integer()):
        return [0, *map(int, flat.tolist())]
    return [1, *flat.view(f"i{array.itemsize}").tolist()]


def translated(op: Operator, arguments: list[Any]) -> tuple[Node, ...]:
    inputs = [x or None for x in arguments]
    rule, given = RULES.get(op.kind), [x for x in inputs if x]
    if not rule or any(x.dtype == OPAQUE for x in given):
        raise NotImplementedError
    if not _takes(rule.apply, len(inputs), *op.attributes):
        raise NotImplementedError
    try:
        if op.schema:  # or else its rule checks them
            _check_types(op, inputs)
        results = _applied(rule, op, inputs)[: len(op.outputs)]
        if any(op.outputs[len(results) :]):
            raise NotImplementedError
        for x in results:
            check(len(x.shape) <= MOST_AXES, f"its result has over {MOST_AXES} axes")
            count = math.prod(max(at_hand(size), 1) for size in x.shape)
            check(count <= _MOST_ELEMENTS, "its result is too large for any memory")
        return tuple(map(folded, results)) if all(map(is_known, given)) else results
    except (ValueError, TypeError, ArithmeticError, LookupError, RecursionError) as error:
        shapes = ", ".join(
            f"{name!r} {tuple(map(at_hand, x.shape))}"
            for name, x in zip(op.inputs, inputs, strict=True)
            if x
        )
        kind = IndexError if type(error) is IndexError else ValueError
        raise kind(f"{op} cannot take {shapes}: {error}") from None


def _applied(rule: Rule, op: Operator, inputs: list[Node | None]) -> tuple[Node, ...]:
    """As in ONNX Runtime, 16-bit floats are not rounded between one computing step and the next."""
    floats = {x.dtype for x in inputs if x and x.dtype.is_float}
    narrow = None if rule.as_given or len(floats) != 1 or min(floats).size > 2 else min(floats)
    if narrow:
        inputs = [x and _widened(x) for x in inputs]
    results = rule.apply(op, *inputs, **op.attributes)
    first, *others = results if type(results) is tuple else (results,)
    if narrow and first.dtype.is_float:
        first = nodes.elementwise("positive", first, dtype=narrow)
    return first, *others


def _widened(x: Node) -> Node:
    if x.operation == "positive":
        return x.inputs[0]
    return x if is_packed(x) else folded(wide(x)) if is_known(x) else wide(x)


@lru_cache(4096)
def _takes(rule: Callable[..., Any], inputs: int, *attributes: str) -> bool:
    """An old or a new opset may have an attribute that the rule does not know."""
    try:
        inspect.signature(rule).bind(*range(1 + inputs), **dict.fromkeys(attributes))
    except TypeError:
        return False
    return True


def _check_types(op: Operator, inputs: list[Node | None]) -> None:
    kinds: dict[str, DType] = {}
    for x, formal in zip(inputs, op.formals, strict=True):
        if x and (
            type_name(x.dtype) not in formal.types
            or kinds.setdefault(formal.kind, x.dtype) != x.dtype
        ):
            raise ValueError(f"its {formal.name} cannot be {x.dtype.name} there")
