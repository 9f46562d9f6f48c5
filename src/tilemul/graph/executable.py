"""A graph that is ready to run: fused once, and planned as one program for each set of sizes."""

import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..core.formula import MEMORY, Sweep
from ..core.layout import Layout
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
from . import fusion, passes
from .lowering import PACKED, Launch, Lowering, Tensor
from .memory import Arena, Buffer, place
from .nodes import Node, Size, in_order

PASSES = (
    passes.fold_constants,
    passes.find_attention,
    passes.expand_softmax,
    passes.share_repeats,
    fusion.fuse_epilogues,
    fusion.fuse_formulas,
)
_GENERAL_OPERATIONS = 1 << 30  # below which a plain product is not worth kernels for its own edges


class Executable:
    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        for rewrite in PASSES:
            outputs = rewrite(outputs)
        self.inputs, self.outputs = inputs, outputs
        self.order = [x for x in in_order(outputs) if x.operation != "input"]

    def plan(
        self,
        value_of: Callable[[Size], Any],
        inputs: Sequence[Hashable],
        outputs: Sequence[Layout],
        threads: int,
        openmp_user: str | None = None,
    ) -> "Plan":
        """Each input has a `Layout`, or the `Packing` of its weights."""
        places = [
            Tensor(MEMORY if type(x) is Layout else PACKED, x, i)
            for i, x in enumerate((*inputs, *outputs))
        ]
        lowering = Lowering(value_of, dict(zip(self.inputs, places, strict=False)))
        results = list(zip(self.outputs, places[len(inputs) :], strict=True))
        targets = dict(results)
        for node in self.order:
            lowering.add(node, targets.get(node))
        for node, target in results:
            if lowering.tensors[node] is not target:
                lowering.copy(lowering.tensors[node], target)
        return Plan(lowering.launches, place(lowering.buffers), len(places), threads, openmp_user)


class Plan:
    """Its slots are the inputs, the outputs, the arena, and then any other forms of weights."""

    def __init__(
        self, launches: list[Launch], size: int, slots: int, threads: int, openmp_user: str | None
    ) -> None:
        self.size, self.threads, isa = size, threads, host.isa()
        self.derived: list[tuple[int, CpuLaunch]] = []
        self.parts: list[_Part] = []
        self._link = partial(link, isa, openmp_user=openmp_user)

        def bound(x: Tensor) -> Binding:
            if type(x.home) is Buffer:
                return FIRST_SLOT + slots, x.home.offset + x.offset
            return constant(x.offset) if x.home is None else (FIRST_SLOT + x.home, x.offset)  # type: ignore[operator]

        for job, tensors in launches:
            program, rows = _planned(isa, job, threads)
            bindings = [*map(bound, tensors), *map(constant, rows)]
            if program.derivation:
                first, nbytes = program.derivation
                bindings.append(slot(slots + 1 + len(self.derived)))
                self.derived.append((tensors[1].home, CpuLaunch(b"", (self._link(first), nbytes))))  # type: ignore[arg-type]
            steps = [_rebound(step, bindings) for step in program.steps]
            self.parts.append(_Part(job, steps, program.workspace, bindings[1]))
        workspace = max((part.workspace for part in self.parts), default=0)
        self.program = self._link(Program([x for p in self.parts for x in p.steps], workspace))

    def run(self, data: list[Any], weights: Callable[[int], Any]) -> None:
        """`data` has the inputs' and outputs' addresses. `weights` gives an input's `Packed`."""
        arena = Arena.take(self.size)
        data.append(arena.memory)
        data += [launch.derived(weights(i)) for i, launch in self.derived]
        failed = self._run_observed(data) if observers else pool.launch(self.program, *data)
        arena.give_back()
        if failed:
            raise IndexError("index out of range in self")

    def _run_observed(self, data: list[Any]) -> bool:
        """One launch at a time, each with its own time."""
        programs = [self._link(Program(part.steps, part.workspace)) for part in self.parts]
        subjects = [_subject(part.job, self.threads) for part in self.parts]
        failed, times = False, []
        for program in programs:
            start = time.perf_counter()
            failed |= bool(pool.launch(program, *data))
            times.append(time.perf_counter() - start)
        for part, subject, seconds in zip(self.parts, subjects, times, strict=True):
            for observe in list(observers):
                observe(subject, (0, data[max(0, part.b[0] - FIRST_SLOT)]), seconds)
        return failed


class _Part(NamedTuple):
    job: Any
    steps: list[Step]
    workspace: int
    b: Binding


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
