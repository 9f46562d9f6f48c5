"""Which types a product is summed, finished and stored in."""

from typing import NamedTuple

import numpy as np

from .dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, INT64, INT128, UINT64, DType
from .epilogue import Program

_EXACT_OPERATIONS = {"sums", "input", "multiply", "add", "relu"}


class Arithmetic(NamedTuple):
    sums: DType
    steps: DType  # what the epilogue computes in
    result: DType
    checked: bool = False  # whether an integer may come out that the result cannot hold


def arithmetic(
    a: DType,
    b: DType,
    k: int,
    program: Program,
    inputs: tuple[DType, ...],
    asked: DType | None,
    formatted: bool = False,
) -> Arithmetic:
    """The types for `program(a @ b)`; `formatted` says that `b` was packed in a format."""
    if formatted:
        sums = FLOAT64 if a == FLOAT64 else FLOAT32
        return Arithmetic(sums, sums, asked or (a if a.is_float else FLOAT32))
    if a.is_float and b.is_float:
        sums = FLOAT64 if FLOAT64 in (a, b) else FLOAT32
        wider = a if a == b or a.size > b.size else b if b.size > a.size else FLOAT32
        return Arithmetic(sums, sums, asked or wider)

    wide = any(t == FLOAT64 or (not t.is_float and t.size >= 4) for t in (a, b))
    real = FLOAT64 if wide else FLOAT32
    if a.is_float or b.is_float or (UINT64 in (a, b) and "i" in (a.kind, b.kind)):
        sums = FLOAT64 if asked == FLOAT64 else real
        return Arithmetic(sums, sums, asked or real)

    float_step = (
        program.traced
        or any(t.is_float for t in inputs)
        or any(step[0] not in _EXACT_OPERATIONS for step in program.steps)
    )
    if wide:
        types = _wrapping(a, b, asked or (real if float_step else None))
    else:
        types = _exact(a, b, k, None if float_step else program, inputs, asked)
    return Arithmetic(types.sums, real, asked or real) if float_step else types


def _wrapping(a: DType, b: DType, asked: DType | None) -> Arithmetic:
    sums = DTYPES[np.promote_types(a.name, b.name).name]
    result = asked or sums
    if result.size > sums.size:
        sums = UINT64 if sums.kind == "u" and result != INT64 else INT64
    return Arithmetic(sums, sums, result, not result.is_float and not result.holds(*sums.limits))


def _exact(
    a: DType,
    b: DType,
    k: int,
    program: Program | None,
    inputs: tuple[DType, ...],
    asked: DType | None,
) -> Arithmetic:
    """Follows the range of every value, to find types that cannot overflow."""
    ranges = [_times(_times(a.limits, b.limits), (k, k))]
    for operation, *uses in program.steps[1:] if program else ():
        if operation == "input":
            ranges.append(inputs[uses[0]].limits)
        elif operation == "relu":
            ranges.append((0, max(0, ranges[uses[0]][1])))
        else:
            x, y = (ranges[use] for use in uses)
            ranges.append(_times(x, y) if operation == "multiply" else (x[0] + y[0], x[1] + y[1]))
    sums = INT32 if INT32.holds(*ranges[0]) else INT64
    steps = next((t for t in (INT32, INT64) if all(t.holds(*r) for r in ranges)), INT128)

    any_of = a == b == BOOL
    result = asked or (BOOL if any_of else INT32 if a.size == b.size == 1 else INT64)
    if result.is_float:
        return Arithmetic(sums, FLOAT64 if steps == INT128 else steps, result)
    safe = result.holds(*ranges[-1]) or (any_of and result == BOOL)
    return Arithmetic(sums, steps, result, not safe)


def _times(x: tuple[int, int], y: tuple[int, int]) -> tuple[int, int]:
    corners = [i * j for i in x for j in y]
    return min(corners), max(corners)
