"""`matmul`."""

import sys
from collections.abc import Callable
from typing import Any

from ..dispatch.lowering.product import MATMUL
from ..dispatch.shortcuts import dispatch
from ..dispatch.zero_points import of_product
from ..interop.numpy import is_lazy
from ..system import NO_FORK


def matmul(
    a: Any,
    b: Any,
    *,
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
    """Computes `epilogue(activation(scale * (a @ b) + bias + residual))`, rounded once.

    Args:
        a, b: Tensors of NumPy, PyTorch, JAX, CuPy, Dask or any DLPack producer, with
            `numpy.matmul`'s shape rules and any strides. `b` may be a `Packed`.
        out: A writable tensor of the result's shape, or an `OutputStore`. It may overlap inputs.
        out_dtype: The result's type, by name or as any library's dtype.
        scale, bias, residual: Numbers or tensors that broadcast against the result.
        activation: "relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        epilogue: A function of one element of the result, compiled into the kernel. It may use
            arithmetic, comparisons and NumPy's element-wise functions.
        precision: Permits rounding the operands to "tf32", "bfloat16", "float8_e4m3fn" or "int8".
            A device that would gain nothing rounds nothing.
        a_zero_point, b_zero_point: Taken off 8-bit integer operands. A scalar, or `(M, 1)` for
            `a` and `(N,)` for `b`.
        out_zero_point: Added to an integer result after rounding; the result then saturates.

    Returns:
        A tensor of `a`'s library, or the tensor given as `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before anything is written.
        OverflowError: If an exact integer result does not fit its type.
    """
    if "dask" in sys.modules and (is_lazy(a) or is_lazy(b)):
        with NO_FORK:
            from ..dispatch import lazy

        given = scale, bias, residual, activation, epilogue, a_zero_point, b_zero_point
        return lazy.matmul(a, b, out, out_dtype, precision, *given, out_zero_point)
    return dispatch(
        of_product, MATMUL, a, b, out, out_dtype, scale, bias, residual,
        activation, epilogue, precision, a_zero_point, b_zero_point, out_zero_point,
    )  # fmt: skip
