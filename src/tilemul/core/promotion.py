"""Which types a product is accumulated in, its epilogue computes in, and it is stored in."""

from typing import NamedTuple

import numpy as np

from .dtypes import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
)
from .expression import Expression

_LINEAR_OPERATIONS = {"acc", "input", "multiply", "add"}
_EXACT_OPERATIONS = {*_LINEAR_OPERATIONS, "relu"}
_EXACT_TYPES = (INT32, INT64, DType("int128", "i", 16), DType("int256", "i", 32))
_SHIFTED = (-255, 255)  # a byte less its zero point


class Arithmetic(NamedTuple):
    acc: DType
    steps: DType  # what the epilogue computes in
    result: DType
    checked: bool = False  # whether an integer may come out that the result cannot hold


def arithmetic(
    a: DType,
    b: DType,
    k: int,
    expression: Expression,
    inputs: tuple[DType, ...],
    asked: DType | None,
    formatted: bool = False,
) -> Arithmetic:
    """The types for `program(a @ b)`; `formatted` says that `b` was packed in a format."""
    inputs = inputs[2 * expression.corrections :]
    wide = any(t == FLOAT64 or (t.kind in "iu" and t.size >= 4) for t in (a, b))
    real = FLOAT64 if wide else FLOAT32
    if any(t and t.kind == "c" for t in (a, b, asked, *inputs)):
        return _complex(wide or COMPLEX128.size in (a.size, b.size), expression, asked, formatted)
    if formatted:
        return Arithmetic(real, real, asked or (a if a.is_float and a.size > 1 else FLOAT32))
    if a.is_float and b.is_float:
        wider = a if a == b or a.size > b.size else b if b.size > a.size else FLOAT32
        return Arithmetic(real, real, asked or (wider if wider.size > 1 else FLOAT32))
    float_step = (
        expression.traced
        or any(t.is_float for t in inputs)
        or any(step[0] not in _EXACT_OPERATIONS for step in expression.steps)
    )
    no_common_integer = UINT64 in (a, b) and "i" in (a.kind, b.kind)  # NumPy takes float64
    if (
        a.is_float
        or b.is_float
        or (no_common_integer and (float_step or not asked or asked.is_float))
    ):
        acc = FLOAT64 if asked == FLOAT64 else real
        return Arithmetic(acc, acc, asked or real)

    any_of = a == b == BOOL
    if no_common_integer:
        usual = acc = UINT64 if asked == UINT64 else INT64
    elif wide:
        usual = acc = DTYPES[np.promote_types(a.name, b.name).name]
    else:
        usual = BOOL if any_of else INT32 if a.size == b.size == 1 else INT64
    result = asked or (real if float_step else usual)
    if wide:
        if result.size > usual.size or result.is_float or float_step or expression.offset:
            acc = UINT64 if usual.kind == "u" and result != INT64 else INT64
        ranges = [acc.limits]
    else:
        products = (
            _times(_SHIFTED, _SHIFTED) if expression.corrections else _times(a.limits, b.limits)
        )
        ranges = [_times(products, (k, k))]
        if not INT64.holds(*ranges[0]):
            raise OverflowError(
                f"{k} products of {a.name} and {b.name} may pass 64 bits; convert one to a float"
            )
        acc = INT32 if INT32.holds(*ranges[0]) else INT64
    if float_step:
        return Arithmetic(acc, real, result)
    if expression.offset:  # which saturates at 32 bits or fewer, so a double's 53 are plenty
        return Arithmetic(acc, FLOAT64, result)

    # Steps wrap along with wide sums, if that loses nothing of an input. All others are exact.
    if wide and not result.is_float and all(acc.holds(*t.limits) for t in inputs):
        steps = acc
    else:
        _follow(expression, inputs, ranges)
        steps = next(t for t in _EXACT_TYPES if all(t.holds(*each) for each in ranges))
    if result.is_float:
        return Arithmetic(acc, steps if steps.size <= 8 else FLOAT64, result)
    fits = result.holds(*ranges[-1]) or (any_of and result == BOOL)
    return Arithmetic(acc, steps, result, checked=not fits)


def _complex(
    wide: bool, expression: Expression, asked: DType | None, formatted: bool
) -> Arithmetic:
    acc = COMPLEX128 if wide else COMPLEX64
    if formatted:
        raise TypeError("b is packed in a format, which is only for real products")
    if asked and asked.kind != "c":
        raise TypeError(f"the result is {acc.name}, and cannot be stored as {asked.name}")
    if expression.traced or any(step[0] not in _LINEAR_OPERATIONS for step in expression.steps):
        raise TypeError(f"an activation or an epilogue cannot follow a {acc.name} product")
    return Arithmetic(acc, acc, asked or acc)


def _follow(
    expression: Expression, inputs: tuple[DType, ...], ranges: list[tuple[int, int]]
) -> None:
    """Appends the range of each step's values to that of the sums."""
    for operation, *uses in expression.steps[1:]:
        if operation == "input":
            ranges.append(inputs[uses[0]].limits)
        elif operation == "relu":
            ranges.append((0, max(0, ranges[uses[0]][1])))
        else:
            x, y = (ranges[use] for use in uses)
            ranges.append(_times(x, y) if operation == "multiply" else (x[0] + y[0], x[1] + y[1]))


def _times(x: tuple[int, int], y: tuple[int, int]) -> tuple[int, int]:
    corners = [i * j for i in x for j in y]
    return min(corners), max(corners)
