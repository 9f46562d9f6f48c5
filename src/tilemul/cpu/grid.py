"""Cutting a batch of results into tasks, and a task's way to its own piece.

A step on a grid takes the number of rows as its first argument, and then the problem's tensors.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..core.counting import ceil_div
from ..core.dtypes import DType
from ..core.problem import Problem
from ..jit.ir import I64, POINTER, Module, Operand, Value, Variable
from .runtime.program import Binding, Scratch, Step, Summary, slot
from .runtime.records import Kernel, Record, Table
from .runtime.scheduler import MAX_ARGUMENTS
from .runtime.task import Task
from .target.isa import Isa


class Partition(NamedTuple):
    """What one task takes."""

    threads: int
    items: int  # matrices of the batch
    rows: int
    columns: int
    k: int
    cycles: float  # to expect of all tasks on one thread


class Grid(NamedTuple):
    k: int
    n: int
    items: int
    task_items: int
    row_unit: int  # the rows are shared out evenly, in whole units
    task_columns: int
    task_k: int
    row_tasks: int
    column_tasks: int
    splits: int  # of K
    triangle: int  # whether what lies above the diagonal is left out
    tensors: int
    batch_axes: int
    batch: Table  # for each axis from the innermost, its size and each tensor's stride

    @classmethod
    def of(
        cls, partition: Partition, sizes: tuple[int, ...], placed: Problem, row_unit: int = 0
    ) -> "Grid":
        """`sizes` are the items, M, K and N to cut. `placed` has the tensors' strides."""
        (items, m, k, n), (_, each, rows, columns, depth, _) = sizes, partition
        batch: list[int] = []
        for axis in reversed(range(len(placed.batch))):
            batch += [placed.batch[axis], *[tensor.batch[axis] for tensor in placed.tensors]]
        counts = ceil_div(m, rows), ceil_div(n, columns), ceil_div(k, depth) or 1
        task, tensors = (each, row_unit or rows, columns, depth), len(placed.tensors)
        return cls(k, n, items, *task, *counts, placed.triangle, tensors, len(placed.batch), batch)

    @property
    def tasks(self) -> int:
        pieces = self.row_tasks * self.column_tasks * self.splits
        return ceil_div(self.items, self.task_items) * pieces


def grid_step(
    task: Kernel, record: Any, arguments: Sequence[Binding], partition: Partition, scratch: Scratch
) -> Step:
    tasks = record.grid.tasks
    threads = min(partition.threads, tasks)
    return Step(task, record, arguments, tasks, threads, partition.cycles, scratch.size)


def slots_of(problem: Problem) -> list[Binding]:
    return list(map(slot, range(len(problem.tensors))))


def take(index: Variable, count: Value) -> Value:
    """Splits the lowest digit, of base `count`, off `index`."""
    digit = Variable(count.like(0))
    with count.function.when(count > 1):  # dividing is slow, and most counts are 1
        digit.value, index.value = index.value % count, index.value // count
    return digit.value


@contextmanager
def runs(first: Value, count: Value, size: Value) -> Iterator[tuple[Value, Value]]:
    """Cuts a range at each multiple of `size`, and gives each piece's start and length."""
    function, start, end = first.function, Variable(first), first + count
    room = Variable(
        function.choose(first < size, lambda: size - first, lambda: size - first % size)
    )
    with function.repeat() as leave_if:
        leave_if(start.value >= end)
        length = (end - start.value).at_most(room.value)
        yield start.value, length
        start.value, room.value = start.value + length, size


class GridTask(Task):
    """Finds its piece. Its record has a `grid`, and may have an `epilogue`."""

    def __init__(self, module: Module, layout: Any) -> None:
        super().__init__(module, layout)
        self.grid = grid = self.record.grid
        self.tensors = self.context.pointer("arguments") + 8
        self.bases, self.m, rest = self.tensors, self.argument(0).to(I64), Variable(self.index)
        self.column = take(rest, grid.column_tasks) * grid.task_columns
        self.columns = (grid.n - self.column).at_most(grid.task_columns)
        height = Variable(self.m)
        with self.function.when(grid.row_tasks > 1):
            units = (self.m - 1) // (grid.row_tasks * grid.row_unit) + 1
            height.value = units * grid.row_unit
        turn = take(rest, grid.row_tasks)
        from_each_end = (turn & 1).equals(0).select(grid.row_tasks - 1 - turn // 2, turn // 2)
        self.row = grid.triangle.differs(0).select(from_each_end, turn) * height.value
        self.rows = (self.m - self.row).at_most(height.value)
        with self.function.when(self.rows <= 0, rarely=True):  # fewer came than were planned for
            self.function.give()
        self.split = take(rest, grid.splits)
        self.first_item = rest.value * grid.task_items
        self.end_item = (self.first_item + grid.task_items).at_most(grid.items)

    @property
    def epilogue(self) -> Record:
        return self.record.epilogue

    def base(self, tensor: int) -> Value:
        return (self.bases + 8 * tensor).load(POINTER)

    @property
    def last_argument(self) -> Value:
        """One that follows the tensors. If K is split, it is where the splits are summed."""
        return (self.tensors + 8 * self.grid.tensors).load(POINTER)

    def locate(self, item: Value) -> Value:
        """Gives a table with the address of each tensor's matrix, for one item of the batch."""
        function, grid = self.function, self.grid
        size, bases = grid.tensors * 8, function.reserve(I64, MAX_ARGUMENTS)
        start, rest = Variable(self.tensors), Variable(item)
        with function.loop(0, grid.batch_axes) as axis:
            table = grid.table("batch") + axis * (size + 8)
            outermost = (axis + 1).equals(grid.batch_axes)
            index = function.choose(outermost, lambda: rest.value, lambda: take(rest, table.load()))
            with function.loop(0, size, 8) as at:
                (bases + at).store((start.value + at).load() + index * (table + 8 + at).load())
            start.value = bases
        return start.value

    def call_epilogue(self, bases: Value, acc: Value, zeros: Value, *where: Operand) -> None:
        """`where` is a first row and column, and how many of each."""
        record = self.epilogue
        self.report(
            self.function.call(I64, record.kernel, record.address, bases, acc, zeros, *where)
        )


def plain_summary(
    isa: Isa,
    name: str,
    dtype: DType,
    tile: tuple[int, int],
    partition: Partition,
    step: Step,
    *packs: str,
) -> Summary:
    """Of a task that has loops of its own, and computes in `dtype`."""
    blocks = partition.rows, partition.k, partition.columns
    return Summary(
        name, isa.instruction(dtype, dtype, dtype), tile, blocks, packs, step, step.cycles
    )
