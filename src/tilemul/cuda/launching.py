"""Running a plan on the caller's stream, with memory from the caller's allocator."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ..core.counting import round_up
from ..core.dtypes import INT32, INT64
from ..core.layout import Layout
from ..core.problem import RESULT, Problem
from ..interop.library import OnGpu
from . import discovery, driver
from .codegen.select import generate_select, segments_of
from .codegen.source import Kernel
from .codegen.store import block_of, generate_copy
from .compiler import Compiled, compiled
from .memory import Memory
from .plan import Plan, plan
from .schedule import Schedule
from .weights import ALIGNMENT

Slots = Mapping[int | str, int]
_captured: list[object] = []  # scratch that a graph may use at any time from now on
_FIRST_DRIVERS = {(12, 0): 525, (13, 0): 580}  # by NVIDIA's own numbers


def _function(index: int, code: Compiled) -> Any:
    has = driver.version()
    try:
        return driver.function(index, code.image_for(has), code.shared)
    except RuntimeError as error:
        if has >= code.toolkit:
            raise
        needs = code.toolkit if has[0] == code.toolkit[0] else (code.toolkit[0], 0)
        release = f" (release {_FIRST_DRIVERS[needs]})" if needs in _FIRST_DRIVERS else ""
        raise RuntimeError(
            f"this kernel needs NVIDIA's driver for CUDA {needs[0]}.{needs[1]}{release} or later, "
            f"and the one installed is for CUDA {has[0]}.{has[1]}: {error}"
        ) from None


class Loaded:
    """A kernel on a device, with all of its arguments but those of each launch."""

    def __init__(self, index: int, kernel: Kernel) -> None:
        core = discovery.gpu(index)
        assert core.capability
        code = compiled(kernel, core.capability, core.shared_memory)
        self.scratch, parameters = code.scratch * kernel.grid, kernel.parameters
        self.arguments = driver.Arguments([x.value for x in parameters] + [0] * code.hidden)
        self.changing = [
            (i, x.slot, x.value) for i, x in enumerate(parameters) if x.slot is not None
        ]
        if self.scratch:
            self.changing.append((len(parameters), "scratch", 0))
        self.how = _function(index, code), kernel.grid, 1, 1, 32 * kernel.warps, 1, 1, code.shared

    def __call__(self, stream: int, slots: Slots) -> None:
        arguments = self.arguments
        with arguments.lock:
            for i, slot, offset in self.changing:
                arguments.words[i] = slots[slot] + offset
            driver.call("cuLaunchKernel", *self.how, stream, arguments.address, 0)


class Queue:
    """One device, as the libraries of a call use it. The first one's stream takes the work."""

    def __init__(self, libraries: Sequence[OnGpu]) -> None:
        self.library, *self.others = dict.fromkeys(libraries)
        self.index, self.context = self.library.index, driver.context(self.library.index)
        self.waits = not all(library.follows_stream for library in libraries)

    def scratch(self, size: int) -> tuple[object, int]:
        """Memory for the work that is queued while its owner lives."""
        if lent := self.library.scratch(size):
            if self.library.follows_stream and not self.library.pools_graphs:
                with self.context:
                    if driver.call("cuStreamIsCapturing", self.library.stream()):
                        _captured.append(lent)
            return lent
        memory = Memory.new(self.index, size)
        return memory, memory

    def run(self, work: Callable[[int], None], wait: bool = False) -> None:
        stream = self.library.stream()
        with self.context:
            if self.others:
                with driver.ordered(stream, [library.stream() for library in self.others]):
                    work(stream)
            else:
                work(stream)
            if wait or self.waits:
                driver.call("cuStreamSynchronize", stream)

    def wait(self) -> None:
        self.run(lambda _: None, wait=True)

    def copier(self, target: Layout) -> Callable[[int, int], None]:
        """From a contiguous tensor's address to that of one of this layout."""
        kernel = Loaded(self.index, generate_copy(target))
        return lambda dense, to: self.run(lambda stream: kernel(stream, {0: dense, 1: to}))


class Launcher:
    """Takes a problem's data, and says whether an integer overflowed."""

    def __init__(
        self,
        problem: Problem,
        queue: Queue,
        prove: Callable[[Plan, bool, int], None],
        schedule: Schedule | None = None,
        may_align: bool = True,
    ) -> None:
        """A trial gives the schedule, and may ask for the kernel that takes any address."""
        self.problem, self.queue, self.may_align = problem, queue, may_align
        core = discovery.gpu(queue.index)
        self.addresses = [i for i, tensor in enumerate(problem.tensors) if not tensor.by_value]
        self.floats = [i for i, t in enumerate(problem.tensors) if t.by_value and t.dtype.is_float]
        if problem.selection:
            self.addresses.remove(RESULT)

        @cache
        def loaded(aligned: bool) -> tuple[list[Loaded], int, int]:
            """The kernels, the bytes of their workspace, and those of their own scratch."""
            chosen = plan(problem, core, aligned, schedule)
            prove(chosen, aligned, queue.index)
            kernels = [Loaded(queue.index, kernel) for kernel in chosen.kernels]
            scratch = max(kernel.scratch for kernel in kernels)
            return kernels, round_up(chosen.workspace, ALIGNMENT), round_up(scratch, ALIGNMENT)

        self.loaded = loaded
        self.selecting = cache(lambda *how: Loaded(queue.index, generate_select(problem, *how)))
        plan(problem, core)  # so that what it refuses is refused now

    def __call__(self, *data: Any) -> bool:
        slots: dict[int | str, Any] = dict(enumerate(data))
        bits = 0
        for i in self.addresses:
            bits |= data[i]
        if bits & 15 and any(data[i] % self.problem.tensors[i].dtype.size for i in self.addresses):
            raise ValueError("on CUDA, a tensor must be aligned to the size of its elements")
        for i in self.floats:
            (slots[i],) = struct.unpack("q", struct.pack("d", data[i]))
        kernels, workspace, scratch = self.loaded(self.may_align and not bits & 15)
        checked, selection = self.problem.types.checked, self.problem.selection
        if workspace or scratch or checked:
            pairs = self.candidate_bytes() if selection else 0
            _owner, slots["work"] = self.queue.scratch(workspace + scratch + ALIGNMENT + 2 * pairs)
            slots["scratch"] = slots["work"] + workspace
            slots["flag"] = slots["scratch"] + scratch
            slots["candidates"] = slots["flag"] + ALIGNMENT
            slots["next"] = slots["candidates"] + pairs

        def work(stream: int) -> None:
            if checked:
                driver.call("cuMemsetD32Async", slots["flag"], 0, 1, stream)
            if selection:
                self.search(kernels[0], stream, slots)
            else:
                for kernel in kernels:
                    kernel(stream, slots)
            if type(data[1]) is Memory:
                data[1].used_on(stream)

        self.queue.run(work)
        return checked and bool(driver.download(self.queue.index, slots["flag"], 1)[0])

    def candidate_bytes(self) -> int:
        problem = self.problem
        assert problem.selection
        segments, _ = segments_of(problem)
        return 16 * problem.matrices * problem.m * (segments + 1) * problem.selection.k

    def search(self, product: Loaded, stream: int, slots: dict[int | str, Any]) -> None:
        end = len(self.problem.tensors)  # the indices and their size follow the tensors
        slots["values"], slots["indices"] = slots[RESULT], slots[end]
        index_type = INT64 if slots[end + 1] == INT64.size else INT32
        block, n = block_of(self.problem), self.problem.n
        for first in range(0, n, block):
            slots["first"], is_last = first, first + block >= n
            select = self.selecting(False)
            merge = self.selecting(True, index_type if is_last else None)
            for kernel in (product, select, merge):
                kernel(stream, slots)
            slots["candidates"], slots["next"] = slots["next"], slots["candidates"]
