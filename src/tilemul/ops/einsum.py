"""`einsum`, for two operands."""

from collections.abc import Callable
from typing import Any

from ..dispatch.lowering import notation
from ..dispatch.lowering.contraction import contraction
from ..dispatch.reduction import simplified
from ..dispatch.shortcuts import dispatch


def einsum(
    *operands: Any,
    out: Any = None,
    out_dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    precision: str | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
) -> Any:
    """`einsum(subscripts, a, b)` in NumPy's notation, with `matmul`'s types and keywords.

    NumPy's other form, `einsum(a, labels, b, labels[, labels])`, is taken too. Zero points are
    scalars. The result's axes may lie in memory in another order, as NumPy's and PyTorch's do.
    """
    if len(operands) == 3 and isinstance(operands[0], str):
        subscripts, a, b = operands
    elif len(operands) in (4, 5) and not isinstance(operands[0], str):
        a, b, subscripts = *operands[0:3:2], notation.subscripts_of(operands[1], *operands[3:])
    else:
        raise TypeError(f"einsum takes subscripts and two operands, not {len(operands)} arguments")
    return dispatch(
        simplified, contraction(subscripts, "einsum"), a, b, out, out_dtype, scale, bias, residual,
        activation, epilogue, precision, a_zero_point, b_zero_point, out_zero_point,
    )  # fmt: skip
