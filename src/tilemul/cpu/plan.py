"""A problem's plan: the method, its tasks, the kernels that they need, and their record."""

from typing import NamedTuple

from ..core.problem import Problem
from . import kernels, runtime
from .arrangement import Arrangement
from .isa import Isa
from .methods import Method, methods
from .sizes import ceil_div
from .specs import KernelSpec, Nest, Work
from .tasks import Tasks, divide

_UNLOCK_CYCLES = 10_000  # below this, releasing the GIL costs more than others gain
# PyTorch's threads spin for milliseconds after each operation, so a short job runs on them. A long
# one outlasts that, and must answer signals while it waits, which OpenMP's barrier would not.
_TEAM_CYCLES = 200_000_000


class Plan(NamedTuple):
    isa: Isa
    method: Method
    tasks: Tasks
    kernels: dict[str, KernelSpec]  # by their fields in the nest, which are 0 until `load`
    nest: Nest
    scratch: int


def plan(isa: Isa, problem: Problem, threads: int) -> Plan:
    """For a result that is not empty. Compiles nothing."""
    method = min(methods(isa, problem), key=lambda method: method.total_cycles)
    tasks = divide(method, threads)
    arranged = Arrangement(isa, method, tasks)
    if arranged.scratch > runtime.SCRATCH_BYTES:  # not an assert, which -O would remove
        raise AssertionError(f"a plan needs {arranged.scratch} bytes of scratch: {method}")
    return Plan(isa, method, tasks, arranged.kernels, Nest(**arranged.fields), arranged.scratch)


def load(plan: Plan, openmp_user: str | None = None) -> bytes:
    """The record for `runtime.launch`. It prefers the threads of the library `openmp_user`."""
    problem, tasks = plan.method.problem, plan.tasks
    nest = plan.nest._replace(
        **{name: kernels.address(plan.isa, spec) for name, spec in plan.kernels.items()}
    )
    runtime.start(tasks.threads)
    shares = openmp_user and tasks.threads > 1 and tasks.cycles < _TEAM_CYCLES * tasks.threads
    team = (runtime.openmp(openmp_user) if shares else None) or (0, 0, 0)
    pieces = nest.row_tasks * nest.column_tasks * nest.parts
    work = Work(
        task=kernels.frame()["multiply"],
        after=kernels.frame()["gather_parts"] if nest.parts > 1 else 0,
        tasks=ceil_div(problem.matrices, tasks.items) * pieces,
        threads=tasks.threads,
        scratch=plan.scratch,
        unlock=tasks.cycles > _UNLOCK_CYCLES,
        exchange=plan.method.transposed,
        team_run=team[0],
        team_seat=team[1],
        team_size=team[2],
    )
    strides = [stride for tensor in problem.tensors for stride in (tensor.row, tensor.column)]
    for axis in reversed(range(len(problem.batch))):
        strides += [problem.batch[axis], *(tensor.batch[axis] for tensor in problem.tensors)]
    return runtime.words((*work, *nest, *strides))
