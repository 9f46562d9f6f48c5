"""A launch as data: steps over slots, which the threads enter once and run to the end.

The caller fills the *slots*, with tensors' addresses and numbers. A step's tasks may run in any
order, on any thread, once every task of the steps before it has ended.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ... import system
from ...core.counting import round_up
from ..target.caches import CACHE_LINE
from ..target.isa import Instruction, Isa
from . import kernels, pool
from .records import Kernel, encode
from .scheduler import FIRST_SLOT, WORKSPACE_SLOT, ZERO_SLOT, ProgramHead, StepHead
from .task import CONDITION

_UNLOCK_CYCLES = 10_000  # below this, releasing the GIL costs more than others gain
# PyTorch's threads spin for milliseconds after each operation, so a short program runs on them. A
# long one outlasts that, and must answer signals while it waits, which OpenMP's barrier would not.
_TEAM_CYCLES = 200_000_000
_THREAD_CYCLES = 6_000  # the least work that repays bringing in one more thread
_LONGEST_TASK_CYCLES = 3_000_000  # signals are looked for between tasks
_MAX_BYTES = 1 << 62

Binding = tuple[int, int]  # a step's argument: a slot, and what to add to its value


def slot(index: int) -> Binding:
    return FIRST_SLOT + index, 0


def constant(value: int) -> Binding:
    return ZERO_SLOT, value


def workspace(offset: int = 0) -> Binding:
    return WORKSPACE_SLOT, offset


class Step(NamedTuple):
    task: Kernel
    record: Any
    arguments: Sequence[Binding]
    tasks: int
    threads: int
    cycles: float  # to expect of all its tasks on one thread
    scratch: int = 0  # bytes for each thread
    when: bool | None = None  # runs only if an earlier step has, or has not, raised `CONDITION`


class Summary(NamedTuple):
    """What reports say of a program."""

    kernel: str
    instruction: Instruction
    tile: tuple[int, int]
    blocks: tuple[int, int, int]
    packs: tuple[str, ...]
    step: Step  # that does most of the work
    cycles: float  # of that step, with all that its tasks repeat
    gain: int = 1  # operations of the problem for each that is done


class Program(NamedTuple):
    steps: Sequence[Step]
    workspace: int = 0  # bytes that the steps share, which start undefined
    summary: Callable[[], Summary] | None = None
    # If it reads another form of packed b, as its last slot: a program from b to that, and its
    # size.
    derivation: "tuple[Program, int] | None" = None


class Scratch:
    """Lays out a thread's own memory."""

    size = 0

    def reserve(self, size: int) -> int:
        start, self.size = self.size, self.size + round_up(size, CACHE_LINE)
        return start


def threads_for(cycles: float, most: int) -> int:
    return max(1, min(most, int(cycles // _THREAD_CYCLES)))


def task_cycles(cycles: float, threads: int) -> float:
    """Of a step's cycles, as many as one task should take: a few each, so that threads end level,
    and more where a slow core may have the last one."""
    each = 8 if system.has_slow_cores() and cycles > 8 * _THREAD_CYCLES * threads else 4
    return min(cycles / (each * threads if threads > 1 else 1), _LONGEST_TASK_CYCLES)


def link(isa: Isa, program: Program, openmp_user: str | None = None) -> bytes:
    """For `pool.launch`, with its kernels compiled. It prefers that library's OpenMP threads."""
    heads = []
    for step in program.steps:
        bindings = [len(step.arguments), array("q", chain.from_iterable(step.arguments))]
        condition = CONDITION * (step.when is not None), CONDITION * bool(step.when)
        heads.append(
            StepHead(step.task, step.tasks, step.threads, *condition, bindings, [step.record])
        )
    return encode((head_of(program, openmp_user), *heads), partial(kernels.address, isa))


def head_of(program: Program, openmp_user: str | None) -> ProgramHead:
    """Starts the threads that it needs."""
    threads = max([1] + [step.threads for step in program.steps])
    scratch = max([0] + [step.scratch for step in program.steps])
    cycles = sum([step.cycles for step in program.steps])
    pool.start(threads)
    shares = openmp_user and threads > 1 and cycles < _TEAM_CYCLES * threads
    team = (pool.openmp(openmp_user) if shares else None) or (0, 0, 0)
    sizes = round_up(scratch, CACHE_LINE), min(program.workspace, _MAX_BYTES)
    return ProgramHead(len(program.steps), threads, *sizes, cycles > _UNLOCK_CYCLES, *team)
