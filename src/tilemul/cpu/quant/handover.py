"""Activations that are quantised once, by the step that makes them, for the products that
follow."""

from typing import NamedTuple

from ...core.counting import ceil_div, round_up
from ...core.problem import Problem
from ...jit.ir import I64, Module
from ..gemm.macrokernel import ReadingA
from ..runtime.program import Program, Step, workspace
from ..runtime.records import Kernel, Table
from ..runtime.task import Task
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from .activations import QuantiseKernel
from .plan import DynamicPlanner, planner_for


class Quantised(NamedTuple):
    """The format of a whole matrix: its strips, each with all of its blocks."""

    kernel: QuantiseKernel
    k: int

    @property
    def strip(self) -> int:
        size = ceil_div(self.k, self.kernel.length) * self.kernel.block_bytes
        return round_up(size, self.kernel.rows * CACHE_LINE)


class _Reader(DynamicPlanner):
    def place_a(self) -> tuple[ReadingA, int | None, tuple[int, int, int]]:
        kernel, strip = self.quantiser, Quantised(self.quantiser, self.problem.k).strip
        reading = ReadingA(
            None, strip // kernel.rows, kernel.block_bytes // kernel.length, [], 0, 0
        )
        return reading, None, (strip, 0, kernel.block_bytes)


def reading(isa: Isa, problem: Problem, threads: int) -> tuple[Program, Quantised] | None:
    """A program that takes a already quantised, and gives the usual bits; if there is one."""
    if problem.window or planner_for(problem) is not DynamicPlanner:
        return None
    planner = _Reader(isa, _Reader.cheapest(isa, problem), threads)
    kernel, tasks, problem = planner.quantiser, planner.partition, planner.problem
    in_strips = tasks.rows >= problem.m or tasks.rows % kernel.rows == 0
    is_whole = problem.matrices == 1 and tasks.k >= problem.k > 0
    if not (in_strips and is_whole) or kernel.block_bytes % kernel.length:
        return None
    return planner.program(), Quantised(kernel, problem.k)


class _Writing(NamedTuple):
    producer: Kernel
    its_record: Table
    quantiser: Kernel
    rows: int
    task_rows: int
    strip_rows: int
    k: int
    size: int  # of an element
    strip: int


class _WritingTask(NamedTuple):
    """Its arguments are the quantised matrix, and then the producer's, whose result comes first."""

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, _Writing)
        record, arguments = task.record, task.context.pointer("arguments") + 8
        task.delegate(record.producer, record.table("its_record"), arguments, task.index)
        first, row = task.index * record.task_rows, record.k * record.size
        places = (
            task.argument(1) + first * row,
            task.argument(0) + first // record.strip_rows * record.strip,
        )
        sizes = (record.rows - first).at_most(record.task_rows), record.k, row, record.size
        task.function.call(I64, record.quantiser, *places, *sizes, record.strip)


def writing(producer: Step, format: Quantised) -> Program:
    """Has each of a step's tasks quantise its rows to the workspace, while they are in the cache.

    The step's record has `rows`, and the `task_rows` that each task writes, in order and densely.
    """
    (kernel, k), rows = format, producer.record.rows
    task_rows = round_up(producer.record.task_rows, kernel.rows)
    inner, size = [producer.record._replace(task_rows=task_rows)], kernel.source.dtype.size
    record = _Writing(
        producer.task, inner, kernel, rows, task_rows, kernel.rows, k, size, format.strip
    )
    tasks, arguments = ceil_div(rows, task_rows), [workspace(), *producer.arguments]
    step = Step(
        _WritingTask(), record, arguments, tasks, min(producer.threads, tasks), producer.cycles
    )
    return Program([step], ceil_div(rows, kernel.rows) * format.strip)
