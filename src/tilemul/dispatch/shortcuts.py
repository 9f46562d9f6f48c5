"""The way in for every product, convolution and contraction, with the fast path for repeats.

A call whose signature is known runs no more Python: `cpu/runtime/entry.py` reads its tensors, finds
its shortcut, makes its result and runs its program. Any other takes the general path.
"""

import operator
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.problem import RESULT
from ..cpu.runtime import pool
from ..cpu.runtime.entry import TENSORS, Shortcut
from ..interop.dynamo import untraced
from ..interop.library import SCALARS
from ..interop.numpy import NUMPY
from ..weights.packed import Packed
from .call import Call, observers, perform
from .engines import CpuLaunch
from .lowering.operation import Operation
from .tracing import Recording
from .zero_points import out_offset

_MAX_SHORTCUTS = 4096

Prepared = tuple[Operation, Any, Any, Any, Recording]  # with a, b, the result's type and the steps
# From those, the zero points, `out` and `precision`, to what is left once other calls have helped.
Preparation = Callable[..., Prepared]


def dispatch(
    prepare: Preparation,
    operation: Operation,
    a: Any,
    b: Any,
    out: Any,
    out_dtype: Any,
    scale: Any,
    bias: Any,
    residual: Any,
    activation: Any,
    epilogue: Any,
    precision: Any,
    a_zero: Any = None,
    b_zero: Any = None,
    out_zero: Any = None,
    threads: int | None = None,
) -> Any:
    right, kind, sums = b, None, None
    if type(b) is Packed:
        right, kind, sums = b._storage, b._kind, None if a_zero is None else b._derived.get("sums")
    # The tensors come first, in the order of a problem's.
    seen = (
        a, right, out, a_zero, sums, scale, bias, residual, out_zero,
        operation, kind, out_dtype, activation, epilogue, precision, b_zero, threads,
    )  # fmt: skip
    if (result := pool.repeat(*seen)) is not None:
        return result
    return _in_python(prepare, b, seen)


@untraced
def _in_python(prepare: Preparation, b: Any, seen: tuple[Any, ...]) -> Any:
    a, _, out, a_zero, _, scale, bias, residual, out_zero = seen[:TENSORS]
    operation, _, out_dtype, activation, epilogue, precision, b_zero, threads = seen[TENSORS:]
    steps = operation.record(scale, bias, residual, activation, epilogue, out_offset(out_zero))
    rest, a, b, out_dtype, steps = prepare(
        operation, a, b, out_dtype, steps, (a_zero, b_zero), out, precision
    )
    call, result = perform(rest, a, b, out, out_dtype, precision, steps, threads or 0)
    if rest is operation and epilogue is b_zero is None and not call.is_provisional:
        _offer(call, steps, seen, threads)
    return result


def _offer(call: Call, steps: Recording, seen: tuple[Any, ...], threads: int | None) -> None:
    """Lets `repeat` serve these arguments from now on, if it would launch just what this call
    did."""
    launch, request = call.launch, call.request
    if type(launch) is not CpuLaunch or launch.derivation or call.types.checked or observers:
        return
    # `repeat` passes each input on as it finds it. One that Python first converted, or took a
    # number out of, or left out for its values' sake, would then mean something else.
    given = [x for x in seen[RESULT + 1 : TENSORS] if x is not None]
    used = [
        datum if owner is None else owner
        for datum, owner in zip(steps.data, steps.owners, strict=True)
    ]
    if len(given) != len(used) or any(map(operator.is_not, given, used)):
        return
    writer = (request.out or request.a)[0]
    if {form[0] for _, form in request.forms} - {NUMPY, SCALARS, writer}:
        return
    target, dtype = writer.shortcut(call.result), None
    if writer is NUMPY:
        dtype = call.result.dtype.to_numpy()
    elif not target:
        return
    for kind, reader in writer.native_readers().items():
        pool.readers.setdefault(kind, reader)
    if (key := pool.signature(*seen)) is None:
        return

    reaches, facts = iter(call.reaches), list[int]()
    for i, argument in enumerate(seen[:TENSORS]):
        facts += next(reaches) if argument is not None or i == RESULT else (0, 0, 0)
    facts += [*(call.last_slots or (0,)), len(call.result.shape), *call.result.shape]
    facts += call.result.strides
    kept = [x.dtype for x in seen[:TENSORS] if type(x) is np.ndarray], seen[TENSORS:]
    if len(pool.shortcuts) >= _MAX_SHORTCUTS:
        pool.shortcuts.clear()
    pool.shortcuts[key] = Shortcut(launch.program, array("q", facts).tobytes(), dtype, target, kept)
    if call.threads != (threads or pool.get_num_threads()) or observers:  # changed meanwhile
        pool.shortcuts.pop(key, None)
