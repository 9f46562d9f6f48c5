"""`a @ a.T`, a Gram matrix: the lower triangle is computed, and then copied to the upper."""

from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import DType
from ...core.problem import RESULT, Problem
from ...jit.convert import element_of
from ...jit.ir import Module
from ..runtime.program import Program, Step, slot, threads_for
from ..runtime.task import CONDITION, Task
from ..target.isa import Isa
from ..target.vectors import transpose
from .plan import GemmPlanner

# With less, the copy costs more than is saved.
_LEAST_OPERATIONS, _LEAST_SIDE = 1 << 22, 24
_MIRRORED_ROWS = 32  # in a task


def may_be_symmetric(problem: Problem) -> bool:
    """It is, if a and b also start at one address."""
    if problem.m != problem.n:
        return False
    a, b, result, *inputs = problem.tensors
    plain = problem.matrices == 1 and not (
        problem.packing or problem.selection or problem.types.checked
    )
    large = problem.operations >= _LEAST_OPERATIONS and min(problem.m, problem.k) >= _LEAST_SIDE
    uniform = result.column == result.dtype.size and not any(x.row or x.column for x in inputs)
    return plain and large and uniform and a == b.transposed()


def halved(isa: Isa, problem: Problem, whole: Program, most_threads: int) -> Program:
    """Its first step compares the addresses. Then either the whole product runs, or its half."""
    strategy = GemmPlanner.cheapest(isa, problem._replace(triangle=True))
    if strategy.transposed:
        return whole
    half, result = GemmPlanner(isa, strategy, most_threads).program(), problem.tensors[RESULT]
    tasks, cycles = ceil_div(problem.m, _MIRRORED_ROWS), problem.m**2 / 8
    threads, arguments = threads_for(cycles, half.steps[0].threads), [slot(RESULT)]
    mirror = Step(
        _Mirror(result.dtype), _Square(problem.m, result.row), arguments, tasks, threads, cycles
    )
    steps = [Step(_Compare(), (), [slot(0), slot(1)], 1, 1, 0)]
    steps += [step._replace(when=False) for step in whole.steps]
    steps += [step._replace(when=True) for step in (*half.steps, mirror)]
    return whole._replace(steps=steps, workspace=max(whole.workspace, half.workspace))


class _Compare(NamedTuple):
    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module)
        task.report(task.argument(0).equals(task.argument(1)), CONDITION)


class _Square(NamedTuple):
    side: int
    stride: int


class _Mirror(NamedTuple):
    dtype: DType

    def generate(self, module: Module, isa: Isa) -> None:
        _generate_mirror(Task(module, _Square), self.dtype)


def _generate_mirror(task: Task, dtype: DType) -> None:
    function, matrix, size, element = task.function, task.argument(0), dtype.size, element_of(dtype)
    side, stride, lanes = task.record.side, task.record.stride, max(2, min(8, 32 // size))
    top = ((side - 1) // _MIRRORED_ROWS - task.index) * _MIRRORED_ROWS
    end = (top + _MIRRORED_ROWS).at_most(side)  # the longest rows go first
    whole = end & -lanes
    with (
        function.loop(0, whole, lanes) as column,
        function.loop((column + lanes).at_least(top), whole, lanes) as row,
    ):
        below = matrix + (row * stride + column * size)
        square = [(below + stride * i).load(element.vector(lanes)) for i in range(lanes)]
        for i, vector in enumerate(transpose(square)):
            (matrix + ((column + i) * stride + row * size)).store(vector)
    with (
        function.loop(top, end) as row,
        function.loop((row < whole).select(row & -lanes, 0), row) as column,
    ):
        value = (matrix + (row * stride + column * size)).load(element)
        (matrix + (column * stride + row * size)).store(value)
