"""Looking columns of packed weights up, as the rows of an embedding.

The step's arguments are the result, the indices and the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import FLOAT32, DType
from ...core.formula import Sweep
from ...jit.convert import convert, element_of
from ...jit.ir import F32, I64, Module, Value
from ..gemm.operands import OperandLayout
from ..runtime.program import Program, Step, slot, task_cycles, threads_for
from ..runtime.task import Task
from ..target.isa import Isa
from .decode import each_weight

_CYCLES = 6  # for a weight, whose whole panel passes through the cache


class _LookUp(NamedTuple):
    rows: int
    task_rows: int
    k: int
    n: int
    block_k: int
    panel: int
    block: int
    index_stride: int
    row: int  # the result's strides
    step: int


class _LookUpTask(NamedTuple):
    """An index out of range is reported, and reads the first column."""

    table: OperandLayout
    indices: DType
    result: DType

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, _LookUp)
        record, width = task.record, self.table.width
        first, step = task.index * record.task_rows, record.step
        with task.function.loop(first, (first + record.task_rows).at_most(record.rows)) as row:
            index = (task.argument(1) + row * record.index_stride).load(element_of(self.indices))
            task.report(outside := (index.to(I64) < 0) | (index.to(I64) >= record.n))
            column, target = outside.select(0, index.to(I64)), task.argument(0) + row * record.row

            def keep(k: Value, weight: Value, dtype: DType) -> None:
                (target + k * step).store(convert(isa, weight, dtype, self.result))

            read = self._decode if self.table.qblock else self._copy
            read(isa, task, task.argument(2) + column // width * record.panel, column % width, keep)

    def _decode(
        self, isa: Isa, task: Task, panel: Value, lane: Value, keep: Callable[..., None]
    ) -> None:
        vector = task.function.reserve(F32, self.table.width, isa.vector)

        def use(_: int, k: Value, weights: Value) -> None:
            vector.store(weights)
            keep(k, (vector + lane * 4).load(F32), FLOAT32)

        each_weight(isa, self.table.qblock, [panel], task.record.k, use)

    def _copy(
        self, isa: Isa, task: Task, panel: Value, lane: Value, keep: Callable[..., None]
    ) -> None:
        function, record = task.function, task.record
        dtype, _, _, width, depth = self.table[:5]
        with function.loop(0, record.k, record.block_k) as first:
            start = panel + (first // record.block_k * record.block + lane * (depth * dtype.size))
            with function.loop(0, (record.k - first).at_most(record.block_k)) as k:
                place = start + (k // depth * (width * depth) + k % depth) * dtype.size
                keep(first + k, place.load(element_of(dtype)), dtype)


def plan(isa: Isa, sweep: Sweep, most_threads: int) -> Program:
    """For a sweep that only gathers: its sources are indices along one axis, and the weights."""
    (rows, k), result = sweep.space, sweep.result
    indices, panels = (source.layout for source in sweep.sources)
    threads = threads_for(cycles := rows * k * _CYCLES, most_threads)
    task_rows = ceil_div(rows, round(cycles / task_cycles(cycles, threads)))
    places = panels.block_k, panels.panel, panels.block, *indices.strides, *result.strides
    record = _LookUp(rows, task_rows, k, panels.weights.n, *places)
    tasks = ceil_div(rows, task_rows)
    kernel, slots = _LookUpTask(panels.layout, indices.dtype, result.dtype), map(slot, range(3))
    return Program([Step(kernel, record, [*slots], tasks, min(threads, tasks), cycles)])
