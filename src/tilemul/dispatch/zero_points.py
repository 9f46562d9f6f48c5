"""Zero points, as corrections to the sums of the operands as they are:

    (a - za) @ (b - zb)  =  a @ b  -  za * (b's column sums)  -  zb * (a's row sums - K za)

So every kernel serves unchanged, and the corrections are exact in the epilogue.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.dtypes import INT8, INT64, UINT8, DType, as_dtype
from ..core.formats import Array
from ..interop.dlpack import device_of
from ..interop.labels import has_labels
from ..interop.tensors import as_indexable, as_numpy, ones, read
from ..weights.packed import Packed
from .call import perform
from .lowering.contraction import contraction
from .lowering.convolution import Convolution, convolution
from .lowering.grouped import grouping
from .lowering.product import HELPER
from .lowering.reordering import TensorReordering
from .statement import stated
from .tracing import Recording, record

# (name, x, y): `x * y` comes off the accumulators, and both broadcast against the result.
Term = tuple[str, Any, Any]
# Gives a product in the type that is named. None leaves sums unworked, for a call that never runs.
Multiply = Callable[[Any, Any, str, Recording], Any] | None


def corrections(
    a: Any, b: Any, a_zero_point: Any, b_zero_point: Any, multiply: Multiply
) -> list[Term]:
    given = "b_zero_point" if a_zero_point is None else "a_zero_point"
    (a, a_type), (b, b_type) = byte_operand(a, "a", given), byte_operand(b, "b", given)
    if not a.shape or not b.shape:
        return []  # matmul refuses these
    k, has_rows, has_columns = a.shape[-1], len(a.shape) > 1, len(b.shape) > 1
    a_zero = checked(a_zero_point, "a_zero_point", a_type, (a.shape[-2] if has_rows else 1, 1))
    b_zero = checked(b_zero_point, "b_zero_point", b_type, (b.shape[-1] if has_columns else 1,))
    a_zero = a_zero if has_columns or type(a_zero) is int else as_indexable(a_zero)[:, 0]

    terms, wide = [], sum_type(k)
    if a_zero_point is not None:
        terms.append(("a_zero_point", a_zero, column_sums(a, b, multiply, has_rows)))
    if type(b_zero) is not int or b_zero:
        shift = Recording().corrected([("a_zero_point", a_zero, k)])
        rows = multiply(a, ones(a, (k,) + (1,) * has_columns), wide, shift) if multiply else 0
        terms.append(("b_zero_point", b_zero, rows))
    return terms


def column_sums(a: Any, b: Any, multiply: Multiply, as_row: bool = False) -> Any:
    if not multiply:
        return 0
    k = b._weights.k if type(b) is Packed else b.shape[-2:][0]

    def sums(rows: tuple[int, ...]) -> Any:
        return multiply(ones(a, (*rows, k)), b, sum_type(k), Recording())

    if type(b) is not Packed:
        return sums((1,) * as_row)
    # On a GPU, kept sums could be read from another stream before they are written.
    return b._kept("sums", lambda: sums(())) if b.device.is_host else sums(())


def sum_type(k: int) -> str:
    """For sums of `k` bytes; the narrower is quicker to correct with."""
    return "int32" if k < 1 << 15 else "int64"


def out_offset(value: Any) -> int | None:
    return None if value is None else checked(value, "out_zero_point", INT64, ())


def byte_operand(operand: Any, name: str, given: str) -> tuple[Any, DType]:
    """The operand as something with a shape, and its type."""
    if type(operand) is not Packed:
        operand = as_numpy(operand, name) if device_of(operand).is_host else operand
    elif operand.format:
        raise TypeError(f"{given} is for plain 8-bit integers, and {name} is packed in a format")
    if (dtype := as_dtype(operand.dtype, name)) not in (INT8, UINT8):
        raise TypeError(f"{given} is for int8 and uint8 operands, and {name} is {dtype.name}")
    return operand, dtype


def checked(value: Any, name: str, dtype: DType, shape: tuple[int, ...]) -> Any:
    """An int, or an array of that shape."""
    if value is None or (type(value) is int and dtype.holds(value, value)):
        return value or 0
    if not device_of(value).is_host:  # reading it would stop the stream, so its type must vouch
        each = f", or {dtype.name} values of shape {shape}" * bool(shape)
        if as_dtype(value.dtype, name) != dtype or not shape or tuple(value.shape) != shape:
            raise TypeError(f"{name} is on a GPU; give a number{each}")
        return value
    x: Array = as_numpy(value, name)
    if as_dtype(x.dtype, name).kind not in "iu":
        raise TypeError(f"{name} must be an integer, not {x.dtype.name}")
    if x.size != 1 and x.shape != shape:
        wanted = f" or have shape {shape}" if shape else ""
        raise ValueError(f"{name} must be a scalar{wanted}, and has shape {x.shape}")
    low, high = (int(x.min()), int(x.max())) if x.size > 1 else (x.item() if x.size else 0,) * 2
    if not dtype.holds(low, high):
        raise ValueError(f"{name} has a value outside the range of {dtype.name}")
    if x.size <= 1 or low == high == 0:
        return low
    return (value if has_labels(value) else x).astype(np.int32)


def exact_product(a: Any, b: Any, dtype: str, steps: Recording) -> Any:
    """One that only serves another call."""
    return perform(HELPER, a, b, None, dtype, None, steps)[1]


def read_steps(
    a: Any,
    b: Any,
    scale: Any = None,
    bias: Any = None,
    residual: Any = None,
    activation: Any = None,
    epilogue: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
    multiply: Multiply = exact_product,
) -> Recording:
    """All that follows the product. Without `multiply`, zero points' sums are only imagined."""
    offset = out_offset(out_zero_point)
    steps = record(scale, bias, residual, activation, epilogue, offset)
    if a_zero_point is None and b_zero_point is None:
        return steps
    return steps.corrected(corrections(a, b, a_zero_point, b_zero_point, multiply))


def convolution_corrections(
    options: Convolution, x: Any, w: Any, x_zero_point: Any, w_zero_point: Any
) -> list[Term]:
    """As for a product; a row's sum is a convolution with ones."""
    given = "w_zero_point" if x_zero_point is None else "x_zero_point"
    x, x_type = byte_operand(x, "x", given)
    w, w_type = byte_operand(w, "w", given)
    if len(w.shape) < 3:
        return []  # the convolution refuses it
    x_zero = checked(x_zero_point, "x_zero_point", x_type, ())
    w_zero = checked(w_zero_point, "w_zero_point", w_type, tuple(w.shape[:1]))
    if type(w) is Packed:
        shape, sums = w.shape, column_sums(x, w, exact_product)
    else:
        plain = options.reordering.undo(w)
        shape = plain.shape[:2] + plain.shape[-options.axes :]
        matrix = plain.reshape(shape[0], math.prod(plain.shape[1:])).T
        sums = column_sums(x, matrix, exact_product)
    terms = [("x_zero_point", x_zero, sums)]
    if type(w_zero) is not int or w_zero:
        one_will_do = options.groups == 1 and options.layout != "NCHW_VECT_C"
        filters, k = ones(x, (1 if one_will_do else shape[0], *shape[1:])), math.prod(shape[1:])
        steps = Recording().corrected([("x_zero_point", x_zero, k)])
        helper = convolution(*options.options, TensorReordering.NONE, "")
        wide = sum_type(k)
        terms.append(
            ("w_zero_point", w_zero, perform(helper, x, filters, None, wide, None, steps)[1])
        )
    return terms


def contraction_corrections(subscripts: str, a: Any, b: Any, zeros: list[int]) -> list[Term]:
    helper, (a_zero, b_zero) = contraction(subscripts, ""), zeros
    a, b = as_indexable(a), b if type(b) is Packed else as_indexable(b)
    k = stated(helper, a, b, None, None, None, Recording()).lowering.k

    def sums(x: Any, y: Any, steps: Recording) -> Any:
        return perform(helper, x, y, None, sum_type(k), None, steps)[1]

    shift = Recording().corrected([("a_zero_point", a_zero, k)])
    return [
        ("a_zero_point", a_zero, sums(ones(a, a.shape), b, Recording())),
        ("b_zero_point", b_zero, sums(a, ones(a, b.shape), shift)),
    ]


def grouped_corrections(a: Any, stack: Any, which: Any, *zeros: Any) -> list[Term]:
    given = "b_zero_point" if zeros[0] is None else "a_zero_point"
    (a, a_type), (stack, b_type) = byte_operand(a, "a", given), byte_operand(stack, "stack", given)
    a_zero = checked(zeros[0], "a_zero_point", a_type, ())
    b_zero = checked(zeros[1], "b_zero_point", b_type, ())
    routed = Recording().reading(which, "which", read)
    helper = grouping("", len(routed.forms[0][2]))
    k = stated(helper, a, stack, None, None, None, routed).lowering.k

    def sums(x: Any, y: Any, steps: Recording) -> Any:
        return perform(helper, x, y, None, sum_type(k), None, steps)[1]

    shift = routed.corrected([("a_zero_point", a_zero, k)])
    return [
        ("a_zero_point", a_zero, sums(ones(a, a.shape), stack, routed)),
        ("b_zero_point", b_zero, sums(a, ones(a, (stack.shape[0], k, 1)), shift)),
    ]


def correcting(corrections: Callable[..., list[Term]]) -> Callable[..., Any]:
    """A `Preparation` that takes those terms off, which follow from an operation, a, b and
    zeros."""

    def prepare(
        operation: Any, a: Any, b: Any, out_dtype: Any, steps: Recording, zeros: Any, *_: Any
    ) -> Any:
        if zeros[0] is not None or zeros[1] is not None:
            steps = steps.corrected(corrections(operation, a, b, *zeros))
        return operation, a, b, out_dtype, steps

    return prepare


of_product = correcting(lambda _, *given: corrections(*given, multiply=exact_product))  # type: ignore[misc]
of_convolution = correcting(convolution_corrections)
