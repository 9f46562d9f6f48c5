"""`matmul`: reads its arguments, finds their planned call, and runs it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.dtypes import as_dtype
from ..core.epilogue import record
from ..core.stores import OutputStore
from ..core.tensors import read
from ..cpu import runtime
from . import zero_points
from .call import planned
from .packed import Packed

PRECISIONS = ("tf32", "bfloat16", "float8_e4m3fn", "int8")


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
        a, b: Tensors of NumPy, PyTorch, JAX or any DLPack producer, with `numpy.matmul`'s shape
            rules and any strides. `b` may be a `Packed`.
        out: A writable tensor of the result's shape, or an `OutputStore`. It may overlap inputs.
        out_dtype: The result's type, by name or as any library's dtype.
        scale, bias, residual: Numbers or tensors that broadcast against the result.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        epilogue: A function of one element of the result, compiled into the kernel. It may use
            arithmetic, comparisons and NumPy's element-wise functions.
        precision: Permits rounding the operands to "tf32", "bfloat16", "float8_e4m3fn" or "int8".
            "int8" is used with quantised weights; otherwise nothing would be gained.
        a_zero_point, b_zero_point: Taken off 8-bit integer operands. A scalar, or `(M, 1)` for
            `a` and `(N,)` for `b`.
        out_zero_point: Added to an integer result after rounding; the result then saturates.

    Returns:
        A tensor of `a`'s library, or the tensor given as `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before anything is written.
        OverflowError: If an exact integer result does not fit its type.
    """
    right, kind = (b._storage, b._kind) if type(b) is Packed else (b, None)
    plain = epilogue is None and a_zero_point is b_zero_point is out_zero_point is None
    if plain:  # a call on NumPy arrays that was seen before needs no more Python
        result = runtime.repeat(
            a, right, out, scale, bias, residual, activation, out_dtype, precision, kind
        )
        if result is not None:
            return result

    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise ValueError(f"precision is {precision!r}; use one of {', '.join(PRECISIONS)}")
    asked = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    terms, offset = [], None if out_zero_point is None else zero_points.out_offset(out_zero_point)
    if a_zero_point is not None or b_zero_point is not None:
        terms = zero_points.corrections(a, b, a_zero_point, b_zero_point, matmul)
    # The owners keep borrowed memory alive until the call ends.
    program, names, forms, inputs, _owners = record(
        scale, bias, residual, activation, epilogue, terms, offset
    )
    a_form, a_data, _a_owner = read(a, "a")
    b_form, b_data, _b_owner = read(right, "b")
    threads = runtime.get_num_threads()
    if out is None:
        call = planned(
            threads, a_form, kind or b_form, None, None, asked, precision, program, forms, names
        )
        zero_points.check_offset(offset, call.result.dtype)
        result, data = call.allocate()
        call.run(a_data, b_data, data, *inputs)
        result = call.library.deliver(result, a)
    else:
        result, store = out, None
        if type(out) is OutputStore:
            result, store = out.tensor, (out.spec, out.byte_offset)
        form, data, _out_owner = read(result, "out", write=True)
        call = planned(
            threads, a_form, kind or b_form, form, store, asked, precision, program, forms, names
        )
        zero_points.check_offset(offset, call.result.dtype)
        form[0].mark_written(result)
        call.run_into(a_data, b_data, data, *inputs)
    if plain and type(a) is np.ndarray:
        call.offer_shortcut(
            a, right, out, scale, bias, residual, activation, out_dtype, precision, kind
        )
    return result
