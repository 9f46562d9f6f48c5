"""From accumulators to the values that are stored: an epilogue, lowered for any back end.

It uses only what a `Value` can do without control flow, so Triton's values serve as LLVM's do.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from ..core.dtypes import FLOAT64, INT32, UINT64, DType
from ..core.expression import Expression
from ..core.functions import DERIVED
from ..core.promotion import Arithmetic
from .convert import Target, convert, element_of, nearest_whole, requantised
from .elementary import Elementary, floor, remainder, rounded
from .ir import F64, Type, Value

_ON_NUMBERS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sign": lambda x: (x < 0).select(-1, (x > 0).select(1, abs(x))),
    "rint": rounded,
    "floor": floor,
    "remainder": remainder,
    "minimum": lambda x, y: y.equals(y).select(x.at_most(y), y),
    "maximum": lambda x, y: y.equals(y).select(x.at_least(y), y),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": lambda x, y: x.equals(y),
    "not_equal": lambda x, y: x.differs(y),
    "isnan": lambda x: x.differs(x),
}
_ON_BOOLS: dict[str, Callable[..., Value]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}


class Input(Protocol):
    """One of the expression's inputs, at the accumulator's place."""

    def __call__(self, dtype: DType, /) -> Value: ...


def apply_epilogue(
    target: Target,
    expression: Expression,
    types: Arithmetic,
    total: Value,
    inputs: Sequence[Input],
    numbers: Sequence[Value | None],
) -> tuple[Value, Value | None]:
    """The result, and where an integer does not fit it, if one might not. `numbers` has a float64
    scalar for each input that is one."""
    first = 2 * expression.corrections
    for i in range(0, first, 2):  # these may wrap, since the total is in range
        total = total - inputs[i](types.acc) * inputs[i + 1](types.acc)
    acc = total.to(element_of(types.steps))
    value = _evaluate(expression, acc, lambda i: inputs[first + i](types.steps), numbers[first:])
    outside = _outside(value, types.steps, types.result) if types.checked else None
    if not expression.offset:
        return convert(target, value, types.steps, types.result), outside
    if types.result.size < 4:
        return requantised(value, types.result, inputs[-1](INT32)), outside
    value = nearest_whole(value).to(F64) + inputs[-1](FLOAT64)
    return convert(target, value, FLOAT64, types.result), outside


def _evaluate(
    expression: Expression,
    acc: Value,
    read: Callable[[int], Value],
    numbers: Sequence[Value | None],
) -> Value:
    elementary = Elementary(64 if acc.type.bits == 64 else 32)
    values = [acc]

    def number(step: int) -> Value:
        return values[step].to(acc.type)

    def truth(step: int) -> Value:
        return values[step].differs(0)

    for operation, *uses in expression.steps[1:]:
        if operation == "input":
            value = read(uses[0])
        elif operation == "where":
            value = truth(uses[0]).select(number(uses[1]), number(uses[2]))
        elif operation == "power":
            kind, *source = expression.steps[uses[1]]
            scalar = numbers[source[0]] if kind == "input" else None
            value = elementary.power(number(uses[0]), number(uses[1]), scalar)
        else:
            value = operate(operation, *map(truth if operation in _ON_BOOLS else number, uses))
        values.append(value)
    return number(-1)


def operate(operation: str, *values: Value) -> Value:
    """One step on values of one type. On integers, logic is bit by bit."""
    if function := _ON_BOOLS.get(operation) or _ON_NUMBERS.get(operation):
        return function(*values)
    elementary = Elementary(64 if values[0].type.bits == 64 else 32)
    if operation in DERIVED:
        return cast(Value, DERIVED[operation](values[0], elementary))
    return cast(Value, getattr(elementary, operation)(*values))


def _outside(x: Value, steps: DType, result: DType) -> Value:
    (low, high), (least, greatest) = result.limits, steps.limits
    return (x < max(low, least)) | (x > min(high, greatest))


def key_of(scores: Value, dtype: DType, key: Type, largest: bool) -> Value:
    """For `topk`: an integer that is greatest for the best score, and least for NaN."""
    least = -1 << key.bits - 1
    if not dtype.is_float:
        ordered = scores.to(key) ^ least if dtype == UINT64 else scores.to(key)
        return ordered if largest else ~ordered
    ordered = _reflected((scores + 0.0).view(key))  # -0 ties with 0
    return scores.equals(scores).select(ordered if largest else ~ordered, least)


def score_of(keys: Value, dtype: DType, largest: bool) -> Value:
    """The least key gives a NaN."""
    ordered, element = keys if largest else ~keys, element_of(dtype)
    if dtype.is_float:
        return _reflected(ordered).view(element)
    return (ordered ^ (-1 << 63) if dtype == UINT64 else ordered).to(element)


def _reflected(bits: Value) -> Value:
    """Between a float's sign and size, and two's complement."""
    top = bits.type.bits - 1
    return bits ^ ((bits >> top) & ~(-1 << top))
