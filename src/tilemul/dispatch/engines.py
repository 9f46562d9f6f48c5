"""What a call needs of a device, from the CPU's back end or from CUDA's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..core.layout import Layout, aligned_empty
from ..core.problem import Problem
from ..cpu import host, planner
from ..cpu.runtime import pool
from ..cpu.runtime.program import link
from ..interop.library import SCALARS
from ..weights.packed import Packed
from .request import Request

# Runs a plan on data, and says whether an integer overflowed.
Launch = Callable[..., object]


@dataclass(slots=True)
class CpuLaunch:
    program: bytes
    derivation: tuple[bytes, int] | None  # as the `Program` had it

    def __call__(self, *data: Any) -> object:
        return pool.launch(self.program, *data)

    def derived(self, b: Packed) -> Any:
        """The other form of b that the program reads, which b then keeps."""

        def derive() -> Any:
            assert self.derivation
            program, size = self.derivation
            pool.launch(program, b._storage, result := aligned_empty((size,), np.dtype(np.uint8)))
            return result

        return b._kept("transformed", derive)


class CpuEngine:
    def __init__(self, request: Request, threads: int) -> None:
        self.threads, self.openmp_user = threads, request.a[0].openmp_user()

    def prepare(self, problem: Problem, general: bool = False) -> Launch:
        program = planner.plan(isa := host.isa(), problem, self.threads, general)
        first = program.derivation
        derivation = first and (link(isa, first[0], self.openmp_user), first[1])
        return CpuLaunch(link(isa, program, self.openmp_user), derivation)

    def scratch(self, size: int) -> tuple[object, int]:
        """What keeps the memory, and its address."""
        memory = np.empty(size, np.uint8)
        return memory, memory.ctypes.data

    def copy(self, dense: int, target: Layout, address: int) -> None:
        np.copyto(target.raw(address), Layout.contiguous(target.dtype, target.shape).raw(dense))

    def wait(self) -> None:
        """Until the work that was launched is done."""


class _Gpu:
    def __init__(self, request: Request) -> None:
        if (name := request.operation.name) in ("attention", "grouped_matmul"):
            first = request.operation.operands[0]
            raise TypeError(
                f"{first} is on {request.device}, and {name} does not take CUDA tensors"
            )
        from ..cuda.launching import Queue

        libraries: list[Any] = [form[0] for _, form in request.forms if form[0] is not SCALARS]
        self.queue = Queue(libraries)
        self.scratch = self.queue.scratch
        self.wait = self.queue.wait
        self._copier = cache(self.queue.copier)

    def prepare(self, problem: Problem, general: bool = False) -> Launch:
        from ..cuda.launching import Launcher
        from .proof import prove

        return Launcher(problem, self.queue, prove)

    def copy(self, dense: int, target: Layout, address: int) -> None:
        self._copier(target)(dense, address)


def engine_for(request: Request, threads: int) -> CpuEngine | _Gpu:
    return CpuEngine(request, threads) if request.device.is_host else _Gpu(request)
