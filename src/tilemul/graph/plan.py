"""A lowered graph as one native program, and running that."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ..core.formula import Sweep
from ..core.garbage import uncollected
from ..cpu import host
from ..cpu.runtime import pool
from ..cpu.runtime.program import Binding, Program, constant, link, slot, workspace
from ..cpu.runtime.scheduler import FIRST_SLOT
from ..dispatch.call import Call, observers
from ..dispatch.engines import CpuLaunch
from ..dispatch.request import Request
from .executable import Lowered
from .joining import Part, hand_over_quantised, merge_products
from .lowering import Scan, Tensor
from .memory import Arena, Buffer
from .programs import Planned, planned
from .scans import lowered_turn


class Plan:
    """Its slots are the caller's, the arena, and then any other forms of weights. A server has
    many plans, so each keeps only its bytes, and lowers the graph again if it is profiled."""

    @uncollected()
    def __init__(
        self, lower: Callable[[], Lowered], threads: int, openmp_user: str | None = None
    ) -> None:
        self._lower, self._threads, self._isa = lower, threads, host.isa()
        self._link = partial(link, self._isa, openmp_user=openmp_user)
        lowered = lower()
        joined = hand_over_quantised(self._isa, threads, lowered.launches)
        parts, self._derived = self._parts(lowered, joined)
        shared = max((x.planned.program.workspace for x in parts), default=0)
        self._program = self._link(Program(merge_products(parts), shared))
        self._arena = lowered.arena

    def _parts(
        self, lowered: Lowered, joined: dict[int, Planned]
    ) -> tuple[list[Part], list[tuple[Any, CpuLaunch]]]:
        """One for each launch; and for each derived form of weights, their slot and its maker."""
        parts, derived = [], list[tuple[Any, CpuLaunch]]()

        def bound(x: Tensor) -> Binding:
            if isinstance(x.home, Buffer):
                return FIRST_SLOT + lowered.slots, x.home.offset + x.offset
            return constant(x.offset) if x.home is None else (FIRST_SLOT + x.home, x.offset)

        for i, (job, tensors) in enumerate(lowered.launches):
            program, rows, format = found = joined.get(i) or planned(self._isa, job, self._threads)
            bindings = [*map(bound, tensors), *map(constant, rows)]
            if format:
                bindings[0] = workspace()
            if program.derivation:
                first, size = program.derivation
                bindings.append(slot(lowered.slots + 1 + len(derived)))
                derived.append((tensors[1].home, CpuLaunch(b"", (self._link(first), size))))
            parts.append(Part(job, tensors, found, bindings))
        return parts, derived

    def run(self, data: list[Any], weights: Callable[[int], Any]) -> None:
        """`data` has an address or an array for each slot. `weights` gives a slot's `Packed`."""
        arena = Arena.take(self._arena)
        data.append(arena.memory)
        data += [launch.derived(weights(i)) for i, launch in self._derived]
        failed = self._run_observed(data) if observers else pool.launch(self._program, *data)
        arena.give_back()
        if failed:
            raise IndexError("index out of range in self")

    def _run_observed(self, data: list[Any]) -> bool:
        """One launch at a time, each with its own time."""
        lowered, failed, times = self._lower(), False, []
        parts = self._parts(lowered, {})[0]
        for program in [self._link(Program(x.steps, x.planned.program.workspace)) for x in parts]:
            start = time.perf_counter()
            failed |= bool(pool.launch(program, *data))
            times.append(time.perf_counter() - start)
        for (job, tensors), seconds in zip(lowered.launches, times, strict=True):
            b, calls = tensors[1], 1
            if type(job) is Scan:  # which counts as its first product, once for each turn
                calls, (job, inner) = job.turns * len(job.layouts), lowered_turn(job, 0).launches[0]
                b = tensors[inner[1].home if isinstance(inner[1].home, int) else 0]
            operands = 0, data[b.home if isinstance(b.home, int) else lowered.slots]
            for observe in list(observers) * calls:
                observe(_subject(job, self._threads), operands, seconds / calls)
        return failed


@lru_cache(1024)
def _subject(job: Request | Sweep, threads: int) -> Any:
    return job if type(job) is Sweep else Call(job, threads)  # type: ignore[arg-type]
