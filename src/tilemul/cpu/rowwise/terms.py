"""What each term of a formula computes. Bools are held as bits, and narrow floats as float32."""

from collections.abc import Callable
from typing import cast

from ...core.dtypes import BOOL, FLOAT32, DType
from ...core.formula import widened
from ...core.functions import erf
from ...jit.convert import convert, element_of, requantised
from ...jit.elementary import Elementary, floor
from ...jit.epilogue import operate
from ...jit.ir import BIT, I64, U8, Type, Value
from ..target.isa import Isa


def held_as(dtype: DType) -> Type:
    return BIT if dtype == BOOL else element_of(widened(dtype))


def loaded(isa: Isa, stored: Value, dtype: DType) -> Value:
    return stored.differs(0) if dtype == BOOL else convert(isa, stored, dtype, widened(dtype))


def stored(isa: Isa, value: Value, dtype: DType) -> Value:
    return value.to(U8) if dtype == BOOL else convert(isa, value, widened(dtype), dtype)


def _cast(isa: Isa, x: Value, dtype: DType) -> Value:
    """As in C and PyTorch, floats are cut towards zero, and integers wrap."""
    if dtype == BOOL:
        return x.differs(0)
    if x.type.kind == "f" and not dtype.is_float:
        x = x.to(I64)
        x = x.function.emit(x.type, f"freeze {x}")  # out of range, LLVM's would be no value at all
    x = x.to(held_as(dtype))
    if dtype != widened(dtype):
        x = convert(isa, convert(isa, x, FLOAT32, dtype), dtype, FLOAT32)
    return x


def _floor_divide(x: Value, y: Value) -> Value:
    """Of integers, by a positive one."""
    if x.type.kind == "u":
        return x // y
    return (x < 0).select(~(~x // y), x // y)


_OWN: dict[str, Callable[..., Value]] = {
    "where": lambda test, x, y: test.select(x, y),
    "floor_divide": _floor_divide,
    "erf": lambda x: cast(Value, erf(x, Elementary(x.type.bits))),
    "power": lambda x, p: Elementary(x.type.bits).power(x, p, None),
    "ceil": lambda x: -floor(-x),
}


def compute(isa: Isa, operation: str, dtype: DType, values: list[Value]) -> Value:
    if lanes := max(x.type.lanes for x in values):
        values = [x if x.type.lanes else x.splat(lanes) for x in values]
    if operation == "saturate":
        return requantised(values[0], dtype)
    if operation == "cast":
        return _cast(isa, values[0], dtype)
    return _OWN[operation](*values) if operation in _OWN else operate(operation, *values)


def identity(reduction: str, dtype: DType) -> float:
    return dtype.worst(largest=reduction == "max") if reduction in ("max", "min") else 0


def combine(reduction: str, x: Value, y: Value) -> Value:
    return operate({"max": "maximum", "min": "minimum"}.get(reduction, "add"), x, y)
