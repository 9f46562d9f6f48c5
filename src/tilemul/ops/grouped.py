"""`grouped_matmul`: a mixture of experts' product."""

from collections.abc import Callable
from typing import Any

from ..dispatch.call import perform
from ..dispatch.lowering.grouped import grouping
from ..dispatch.tracing import record
from ..dispatch.zero_points import grouped_corrections, out_offset
from ..interop.dynamo import untraced
from ..interop.tensors import read


@untraced
def grouped_matmul(
    a: Any,
    stack: Any,
    which: Any,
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
    """Multiplies each row of `a` by the matrices of `stack` that `which` names, on the CPU.

    Only those matrices are read. The other arguments are as for `matmul`.

    Args:
        a: (M, K); or (M, T, K), with a row of its own for each index.
        stack: (E, K, N), as a tensor or packed.
        which: Integers from 0 to E - 1. (M,) gives the result (M, N), and (M, T) gives (M, T, N).
        a_zero_point, b_zero_point: Scalars.

    Raises:
        IndexError: For an index out of range, before anything is written.
    """
    steps = record(scale, bias, residual, activation, epilogue, out_offset(out_zero_point))
    if a_zero_point is not None or b_zero_point is not None:
        steps = steps.corrected(grouped_corrections(a, stack, which, a_zero_point, b_zero_point))
    steps = steps.reading(which, "which", read)
    operation = grouping("grouped_matmul", len(steps.forms[-1][2]))
    call, result = perform(operation, a, stack, out, out_dtype, precision, steps)
    if not call.result.shape[-1]:  # so no kernel has seen the indices
        call.statement.lowering.check(steps.data)
    return result
