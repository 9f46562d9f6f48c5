"""`matmul`: from a call's arguments to a planned call, which equal arguments find again."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.dtypes import as_dtype
from ..core.epilogue import Program, Tape
from ..core.layout import Layout, share_memory
from ..core.problem import Matrices
from ..core.stores import OutputStore
from ..core.tensors import address_of, read
from ..cpu import isa, plan, runtime
from ..cpu.specs import SHORTCUT_TENSORS
from .pack import Packed
from .statement import Request, state

PRECISIONS = ("tf32", "bfloat16", "float8_e4m3fn", "int8")
_MAX_PLANS = 4096
_PLAIN = Program()
_RESULT = 2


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
            The present kernels use no such permission.

    Returns:
        A tensor of `a`'s library, or the tensor given as `out`.

    Raises:
        TypeError, ValueError: For a bad argument, before anything is written.
        OverflowError: If an exact integer result does not fit its type.
    """
    right, kind = (b._storage, b._kind) if type(b) is Packed else (b, None)
    if epilogue is None:  # a call on NumPy arrays that was seen before needs no more Python
        result = runtime.repeat(
            a, right, out, scale, bias, residual, activation, out_dtype, precision, kind
        )
        if result is not None:
            return result

    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise ValueError(f"precision is {precision!r}; use one of {', '.join(PRECISIONS)}")
    target, store = out, None
    if type(out) is OutputStore:
        target, store = out.tensor, (out.spec, out.byte_offset)
    # The owners keep borrowed memory alive until the call ends.
    a_form, a_data, _a_owner = read(a, "a")
    b_form, b_data, _b_owner = read(right, "b")
    out_form, out_data, _out_owner = (None,) * 3 if out is None else read(target, "out", True)
    program, forms, inputs, names = _PLAIN, (), (), ()
    if not (scale is bias is residual is activation is epilogue is None):
        tape = Tape.of(scale, bias, residual, activation, epilogue)
        program, names = tape.program, tuple(tape.names)
        forms, inputs, _owners = zip(*tape.inputs, strict=True) if names else ((), (), ())
    asked = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    call = _planned(a_form, kind or b_form, out_form, store, asked, program, forms, names)

    if out is None:
        result, data = call.allocate()
        call.run(a_data, b_data, data, *inputs)
        result = a_form[0].deliver(result, a)
    else:
        out_form[0].mark_written(target)
        call.run_into(a_data, b_data, out_data, *inputs)
        result = target
    if epilogue is None and type(a) is np.ndarray:
        call.offer_shortcut(
            a, right, out, scale, bias, residual, activation, out_dtype, precision, kind
        )
    return result


class _Call:
    """A checked and planned request."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.problem, self.result, self.layouts = state(request)
        self.extents = [
            (0, 0) if tensor.by_value else layout.extent
            for tensor, layout in zip(self.problem.tensors, self.layouts, strict=True)
        ]
        self.record = self._record(self.problem)
        if request.out is None:
            self.allocate = request.a[0].allocator(self.result)

    def _record(self, problem: Any) -> bytes | None:
        if 0 in self.layouts[_RESULT].shape:
            return None
        return plan.load(plan.plan(isa.host(), problem, runtime.get_num_threads()))

    def run(self, *data: Any) -> None:
        if self.record and runtime.launch(self.record, *data):
            raise self._overflow()

    def run_into(self, *data: Any) -> None:
        """Writes the caller's own tensor, by way of a new one if that overlaps an input."""
        offset = self.request.store[1] if self.request.store else 0
        target, placed = address_of(data[_RESULT]) + offset, self.layouts[_RESULT]
        if not any(self._overlaps(i, item, target) for i, item in enumerate(data) if i != _RESULT):
            self.run(*data[:_RESULT], target, *data[_RESULT + 1 :])
            return
        dense = Layout.contiguous(placed.dtype, placed.shape, placed.swapped)
        tensors = list(self.problem.tensors)
        tensors[_RESULT] = Matrices.of(dense)
        record = self._record(self.problem._replace(tensors=tuple(tensors)))
        temporary = np.empty(dense.shape, f"V{dense.dtype.size}")
        if runtime.launch(record, *data[:_RESULT], temporary, *data[_RESULT + 1 :]):
            raise self._overflow()
        np.copyto(placed.raw(target), temporary)

    def _overlaps(self, index: int, data: Any, target: int) -> bool:
        (low, high), (first, end) = self.extents[index], self.extents[_RESULT]
        if low == high or first == end:
            return False
        address, layout, placed = address_of(data), self.layouts[index], self.layouts[_RESULT]
        if address + low >= target + end or target + first >= address + high:
            return False
        # An input that is the result element for element is read before it is written.
        same = layout.dtype.size == placed.dtype.size and layout.strides == placed.strides
        if index > _RESULT and address == target and same:
            return False
        return share_memory(layout.raw(address), placed.raw(target))

    def _overflow(self) -> OverflowError:
        name = self.result.dtype.name
        return OverflowError(f"the result does not fit in {name}; choose a wider out_dtype")

    def offer_shortcut(self, *arguments: Any) -> None:
        """Lets `runtime.repeat` serve these arguments, if it can read them."""
        if not self.record or self.problem.types.checked:
            return
        key = runtime.signature(*arguments)
        if key is None or key in runtime.shortcuts:
            return
        extents = iter(self.extents)
        facts = []
        for i, argument in enumerate(arguments[:SHORTCUT_TENSORS]):
            facts += next(extents) if argument is not None or i == _RESULT else (0, 0)
        facts += [len(self.result.shape), *self.result.shape]
        # The key holds these objects' addresses, which nothing else may come to have.
        named = [x.dtype if type(x) is np.ndarray else x for x in arguments]
        if len(runtime.shortcuts) >= _MAX_PLANS:
            runtime.shortcuts.clear()
        dtype = self.result.dtype.to_numpy()
        runtime.shortcuts[key] = (self.record, dtype, runtime.words(facts), *named)


@lru_cache(_MAX_PLANS)
def _planned(*request: Any) -> _Call:
    return _Call(Request(*request))


runtime.on_thread_change.append(_planned.cache_clear)
