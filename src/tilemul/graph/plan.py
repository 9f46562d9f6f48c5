"""A lowered graph as one native program, and running that."""

import time
from array import array
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ..core.formula import Sweep
from ..cpu import host, planner
from ..cpu.rowwise import plan as rowwise
from ..cpu.runtime import kernels, pool
from ..cpu.runtime.program import Binding, Program, Step, constant, link, slot
from ..cpu.runtime.records import encode
from ..cpu.runtime.scheduler import FIRST_SLOT
from ..cpu.target.isa import Isa
from ..dispatch.call import Call, observers
from ..dispatch.engines import CpuLaunch
from ..dispatch.ladder import ladder_for
from ..dispatch.request import Request
from ..dispatch.statement import state
from .executable import Lowered
from .lowering import Tensor
from .memory import Arena, Buffer

_GENERAL_OPERATIONS = 1 << 30  # below which a plain product is not worth kernels for its own edges


class Plan:
    """Its slots are the caller's, the arena, and then any other forms of weights. A server has
    many plans, so each keeps only its bytes, and lowers the graph again if it is profiled."""

    def __init__(
        self, lower: Callable[[], Lowered], threads: int, openmp_user: str | None = None
    ) -> None:
        self._lower, self._threads, self._isa = lower, threads, host.isa()
        self._link = partial(link, self._isa, openmp_user=openmp_user)
        programs, self._derived = self._programs(lowered := lower())
        workspace = max((x.workspace for x in programs), default=0)
        self._program = self._link(Program([x for p in programs for x in p.steps], workspace))
        self._arena = lowered.arena

    def _programs(self, lowered: Lowered) -> tuple[list[Program], list[tuple[Any, CpuLaunch]]]:
        """One for each launch; and for each derived form of weights, their slot and the way to
        it."""
        programs, derived = [], list[tuple[Any, CpuLaunch]]()

        def bound(x: Tensor) -> Binding:
            if isinstance(x.home, Buffer):
                return FIRST_SLOT + lowered.slots, x.home.offset + x.offset
            return constant(x.offset) if x.home is None else (FIRST_SLOT + x.home, x.offset)

        for job, tensors in lowered.launches:
            program, rows = _planned(self._isa, job, self._threads)
            bindings = [*map(bound, tensors), *map(constant, rows)]
            if program.derivation:
                first, size = program.derivation
                bindings.append(slot(lowered.slots + 1 + len(derived)))
                derived.append((tensors[1].home, CpuLaunch(b"", (self._link(first), size))))
            programs.append(
                Program([_rebound(x, bindings) for x in program.steps], program.workspace)
            )
        return programs, derived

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
        for program in list(map(self._link, self._programs(lowered)[0])):
            start = time.perf_counter()
            failed |= bool(pool.launch(program, *data))
            times.append(time.perf_counter() - start)
        for (job, (_, b, *_)), seconds in zip(lowered.launches, times, strict=True):
            operands = 0, data[b.home if isinstance(b.home, int) else lowered.slots]
            for observe in list(observers):
                observe(_subject(job, self._threads), operands, seconds)
        return failed


@lru_cache(1024)
def _subject(job: Request | Sweep, threads: int) -> Any:
    return job if type(job) is Sweep else Call(job, threads)  # type: ignore[arg-type]


def _rebound(step: Step, bindings: list[Binding]) -> Step:
    """With a program's bindings in place of the step's own slots."""
    arguments = []
    for index, offset in step.arguments:
        index, start = bindings[index - FIRST_SLOT] if index >= FIRST_SLOT else (index, 0)
        arguments.append((index, start + offset))
    return Step(step[0], step[1], arguments, *step[3:])


@lru_cache(4096)
def _planned(isa: Isa, job: Request | Sweep, threads: int) -> tuple[Program, tuple[int, ...]]:
    """Its program, and the number of rows if that is an argument."""
    if isinstance(job, Sweep):
        return _encoded(isa, rowwise.plan(isa, job, threads)), ()
    if job.packing and (found := ladder_for(job, threads, _program)):
        return found[0], found[1:]
    return _program(job, threads, False), ()


def _program(request: Request, threads: int, rows_vary: bool) -> Program:
    problem, isa = state(request).problem._replace(rows_vary=rows_vary), host.isa()
    is_plain = not (problem.packing or problem.window or problem.attention)
    program = planner.plan(
        isa, problem, threads, is_plain and problem.operations < _GENERAL_OPERATIONS
    )
    # A condition would hold for all later steps. Without it, the steps that are left always work.
    if any(step.when is not None for step in program.steps):
        steps = [step._replace(when=None) for step in program.steps if step.when is False]
        program = program._replace(steps=steps)
    return _encoded(isa, program)


def _encoded(isa: Isa, program: Program) -> Program:
    """With its kernels compiled and its records as plain words, which are quick to link."""
    address = partial(kernels.address, isa)
    steps = [
        step._replace(task=address(step.task), record=array("q", encode(step.record, address)))  # type: ignore[arg-type]
        for step in program.steps
    ]
    return Program(steps, program.workspace, None, program.derivation)
