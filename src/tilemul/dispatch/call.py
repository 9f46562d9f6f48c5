"""A request that has been checked and planned, and can be run on any data of its form."""

import math
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from .. import system
from ..core.caching import cached_property
from ..core.dtypes import DType
from ..core.layout import Layout, share_memory
from ..core.problem import RESULT, Matrices
from ..core.stores import OutputStore
from ..cpu.runtime import pool
from ..interop.library import SCALARS, Library
from ..interop.tensors import address_of, read
from .engines import CpuEngine, CpuLaunch, Launch, engine_for
from .ladder import ladder_for, ladders
from .lowering.operation import Operation
from .lowering.search import Search
from .request import Request, check_labels, read_request
from .statement import Statement, state
from .tracing import Recording

_MAX_PLANS = 4096
# Once a process has planned so many calls, its shapes evidently vary. A new one then starts on a
# general microkernel, unless it has so many operations that compiling its own is repaid at once.
FEW_PLANS, MANY_OPERATIONS = 32, 1 << 30
_calls: OrderedDict[object, "Call"] = OrderedDict()
_met: set[int] = (
    set()
)  # forms that came once, as hashes, which the garbage collector need not visit

# Each is told of every `Call` that ends, and each `Sweep` of a graph, with its data and seconds.
observers: list[Callable[[Any, tuple[Any, ...], float], None]] = []


def check_offset(steps: Recording, result: DType) -> None:
    if not steps.expression.offset:
        return
    offset = steps.data[steps.names.index("out_zero_point")]
    if not result.holds(offset, offset):
        raise ValueError(f"out_zero_point is {offset}, outside the range of {result.name}")


def perform(
    operation: Operation,
    a: Any,
    b: Any,
    out: Any,
    out_dtype: Any,
    precision: Any,
    steps: Recording,
    threads: int = 0,
) -> tuple["Call", Any]:
    """Runs an operation, and gives its call and its result."""
    call, (a_data, b_data, out_data), _owners = _find(
        threads, operation, a, b, out, out_dtype, precision, steps
    )
    check_offset(steps, call.result.dtype)
    launch, inputs = call.launch, steps.data + call.last_slots
    if type(launch) is CpuLaunch and launch.derivation:
        inputs += (launch.derived(b),)
    if out is None:
        result, target = call.allocate()
        call.run(launch, a_data, b_data, target, *inputs)
        return call, call.library.deliver(result, a)
    result = out.tensor if type(out) is OutputStore else out
    call.request.out[0].mark_written(result)  # type: ignore[index]
    call.run_into(a_data, b_data, out_data, *inputs)
    return call, result


def perform_search(
    search: Search,
    a: Any,
    b: Any,
    out_dtype: Any,
    precision: Any,
    steps: Recording,
    threads: int = 0,
) -> tuple[Any, Any]:
    """Gives the values and the indices."""
    call, data, _owners = _find(threads, search, a, b, None, out_dtype, precision, steps)
    problem, library = call.statement.problem, call.library
    shape, index = (*call.result.shape[:-1], search.k), library.index_type(problem.n)
    (values, at), (indices, where) = (
        _allocator(library, x, shape)() for x in (problem.types.result, index)
    )
    if math.prod(shape):
        call.run(call.launch, data[0], data[1], at, *steps.data, where, index.size)
    return library.deliver(values, a), library.deliver(indices, a)


def delivered(x: Any, dtype: DType, like: Any) -> Any:
    """A NumPy array as a tensor of that type, in another tensor's library."""
    library = read(like, "a")[0][0]
    result, data = _allocator(library, dtype, x.shape)()
    if x.size:
        target = Layout.contiguous(dtype, x.shape).raw(address_of(data))
        with np.errstate(over="ignore"):
            target.view(dtype.name)[...] = x
    return library.deliver(result, like)


@lru_cache(256)
def _allocator(library: Library, dtype: DType, shape: tuple[int, ...]) -> Callable[[], Any]:
    return library.allocator(Layout.contiguous(dtype, shape))


def _find(threads: int, *arguments: Any) -> tuple["Call", tuple[Any, Any, Any], object]:
    """The call for `read_request`'s arguments, with their data and what keeps that alive."""
    fields, data, owners = read_request(*arguments)
    key = threads or pool.get_num_threads(), fields
    call = _calls.get(key) or _plan(key)
    if "pandas" in sys.modules:
        operation, a, b, out, _, _, steps = arguments
        check_labels(operation, a, b, out, steps)
    return call, data, owners


class Call:
    """Its methods take `data` in the problem's order: a, b, the result, the epilogue's inputs."""

    last_slots: tuple[int, ...] = ()  # which follow those
    has_epilogue = True
    is_provisional = False  # whether it is not kept, since its form may never come again

    def __init__(
        self, request: Request, threads: int, rows_vary: bool = False, hurry: bool = False
    ) -> None:
        self.request, self.threads, self.library = request, threads, request.a[0]
        self.statement = problem, _, lowering, self.result, self.layouts = state(request)
        self.has_epilogue = lowering.has_epilogue
        self.engine, self.types = engine_for(request, threads), problem.types
        if request.out is None and not problem.selection:
            self.allocate = self.library.allocator(self.result)
        self.launch: Launch = _nothing
        if 0 in self.layouts[RESULT].shape:
            return
        if hurry and not (
            problem.packing
            or problem.window
            or problem.selection
            or problem.attention
            or problem.routing
        ):
            is_cpu = type(self.engine) is CpuEngine
            self.is_provisional = is_cpu and problem.operations < MANY_OPERATIONS
        problem = problem._replace(rows_vary=True) if rows_vary else problem
        self.launch = self.engine.prepare(problem, self.is_provisional)

    def run(self, launch: Launch, *data: Any) -> None:
        if not observers:
            overflowed = launch(*data)
        else:
            self.engine.wait()
            start = time.perf_counter()
            overflowed = launch(*data)
            self.engine.wait()
            seconds = time.perf_counter() - start
            for observe in list(observers):
                observe(self, data, seconds)
        if overflowed:
            self.statement.lowering.check(data)
            name = self.result.dtype.name
            raise OverflowError(f"the result does not fit in {name}; choose a wider out_dtype")

    def run_into(self, a: Any, b: Any, out: Any, *inputs: Any) -> None:
        """Writes the caller's own tensor, by way of a new one if that overlaps an input."""
        target = address_of(out) + (self.request.store[1] if self.request.store else 0)
        if not self._overlaps(target, (a, b, out, *inputs)):
            self.run(self.launch, a, b, target, *inputs)
            return
        placed = self.statement.layouts[RESULT]
        _owner, temporary = self.engine.scratch(placed.nbytes)
        self.run(self._launch_for_temporary, a, b, temporary, *inputs)
        self.engine.copy(temporary, placed.squeezed(), target)

    @cached_property
    def _launch_for_temporary(self) -> Launch:
        _, plain, lowering, _, layouts = self.statement
        (dtype, shape, _, byte_swapped), tensors = layouts[RESULT], list(plain.tensors)
        tensors[RESULT] = Matrices.of(Layout.contiguous(dtype, shape, byte_swapped))
        plain = plain._replace(tensors=tuple(tensors))
        return self.engine.prepare(lowering.completed(plain, self.request.names))

    @cached_property
    def reaches(self) -> list[tuple[int, int, bool]]:
        """Each tensor's extent, and whether it may be the result's very memory: an input that lies
        as the result does is read, element for element, before it is written."""
        request, result, reaches = self.request, self.layouts[RESULT], []
        hidden = False, bool(request.packing), False, *[x[0] is SCALARS for x in request.inputs]
        for i, layout in enumerate(self.layouts):
            same = (
                i == RESULT or (i > RESULT and self.has_epilogue)
            ) and layout.strides == result.strides
            same = same and layout.dtype.size == result.dtype.size
            reaches.append((0, 0, False) if hidden[i] else (*layout.extent, same))
        return reaches

    def _overlaps(self, target: int, data: tuple[Any, ...]) -> bool:
        first, end, _ = self.reaches[RESULT]
        for i, (low, high, may_be_it) in enumerate(self.reaches):
            if i == RESULT or low == high:
                continue
            address = address_of(data[i])
            apart = address + low >= target + end or target + first >= address + high
            if apart or (may_be_it and address == target):
                continue
            if share_memory(
                self.layouts[i].squeezed().raw(address), self.layouts[RESULT].squeezed().raw(target)
            ):
                return True
        return False


class _Resized(Call):
    """Takes the launch of a call that was planned for at least as many rows."""

    def __init__(self, request: Request, rung: Call, rows: int, is_new: bool) -> None:
        self.is_provisional = is_new
        self.request = request
        self.threads = rung.threads
        self.library = rung.library
        self.rung = rung
        self.engine, self.types, self.launch = rung.engine, rung.types, rung.launch
        self.last_slots, dtype = (rows,), rung.result.dtype
        self.result = Layout.contiguous(dtype, (*request.a[2][:-1], rung.result.shape[-1]))
        if request.out is None:
            self.allocate = self.library.allocator(self.result)

    @cached_property
    def statement(self) -> Statement:
        return state(self.request)

    @cached_property
    def layouts(self) -> list[Layout]:  # type: ignore[override]
        (rows,), rung = self.last_slots, self.rung.layouts
        return [Layout(x.dtype, (rows, x.shape[1]), x.strides, x.byte_swapped) for x in rung]


def _nothing(*_: Any) -> None:
    """The launch for an empty result."""


def _plan(key: tuple[int, tuple[Any, ...]]) -> Call:
    """For a number of threads, and a `Request`'s fields."""
    threads, request, is_new = key[0], Request(*key[1]), (mark := hash(key)) not in _met
    if type(request.b) is not tuple and (found := ladder_for(request, threads, Call)):
        call: Call = _Resized(request, *found, is_new)
    else:
        call = Call(request, threads, hurry=is_new and len(_calls) >= FEW_PLANS)
    if not call.is_provisional:
        _calls[key] = call
        if len(_calls) > _MAX_PLANS:
            _calls.popitem(last=False)
    elif len(_met) < 16 * _MAX_PLANS:
        _met.add(mark)
    else:
        _met.clear()
    return call


def forget_plans() -> None:
    for table in (_calls, _met, pool.shortcuts):
        table.clear()
    ladders.cache_clear()


system.at_fork(after_in_child=forget_plans)  # planning again starts the child's workers
