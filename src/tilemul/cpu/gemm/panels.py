"""Weights laid out once, in the panels that the microkernel reads."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...core.counting import ceil_div
from ...core.dldevice import CPU, DLDevice
from ...core.dtypes import FLOAT32
from ...core.formats import Weights
from ...core.layout import Layout, aligned_empty
from ...core.problem import Matrices
from ...jit.ir import I64, Module, Variable
from ..runtime import pool
from ..runtime.program import Binding, Program, Step, link, slot
from ..runtime.records import Kernel, Table
from ..runtime.task import Task
from ..target.caches import padded
from ..target.isa import Isa
from .operands import OperandLayout, block_of_k, folds_table, layout_of_operand
from .pack import PackKernel, folded_strides

_TASK_ELEMENTS = 1 << 17
_MOST_PLACES = 1 << 14  # which a plan keeps


class Panels(NamedTuple):
    """[block of K][panel of `width` columns][step along K][width][depth], padded with zeros.

    A panel is one vector wide, so every shape of tile can read it. A block of K is contiguous,
    so tiles stream it; and it is fixed here, so a row's bits cannot depend on the other rows.
    Quantised weights have the same fields, in the order that quant/layout.py describes.
    """

    weights: Weights
    layout: OperandLayout
    block_k: int
    panel: int  # bytes from one to the next
    block: int
    matrix: int  # from one of a stack to the next

    @property
    def nbytes(self) -> int:
        return self.matrix * math.prod(self.weights.stack)

    @property
    def device(self) -> DLDevice:
        return CPU

    @property
    def rows(self) -> int:
        """Of its storage, which is an array of blocks or of quantised panels."""
        rows = ceil_div(self.weights.n, self.layout.width) if self.layout.qblock else self.blocks
        return rows * math.prod(self.weights.stack)

    @property
    def blocks(self) -> int:
        return ceil_div(self.weights.k, self.block_k)


@lru_cache(1024)  # equal layouts are then one object, which a call's shortcut compares quickly
def panels_for(isa: Isa, weights: Weights) -> Panels:
    k, n, dtype = weights[:3]
    width = isa.lanes(dtype if dtype.size >= 8 else FLOAT32)
    instruction = isa.instruction_for(dtype, weights.reduced_range)
    is_widened = dtype.size == 2 < instruction.operand.size  # so longer blocks stream as well
    block_k = block_of_k(k, instruction, 2 if is_widened else 1)
    panel = padded(block_k * width * dtype.size)
    source = OperandLayout(dtype, "panels", False, width, instruction.depth)
    block = panel * ceil_div(n, width)
    return Panels(weights, source, block_k, panel, block, block * ceil_div(k, block_k))


class _Packing(NamedTuple):
    """A task fills some panels of one block of K."""

    pack: Kernel
    k: int
    n: int
    block_k: int
    blocks: int
    task_columns: int
    width: int
    line_stride: int
    k_stride: int
    panel: int
    block: int
    folds: Table
    places: Table  # for a shuffled packer


class _PackingTask(NamedTuple):
    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, _Packing)
        function, record = task.function, task.record
        block = task.index % record.blocks
        column = task.index // record.blocks * record.task_columns
        k, columns = block * record.block_k, (record.n - column).at_most(record.task_columns)
        depth = (record.k - k).at_most(record.block_k)
        line, step = Variable(record.line_stride), Variable(record.k_stride)
        with function.when(record.folds.differs(0)):
            ranges = column, columns, k, depth
            line.value, step.value = folded_strides(record.table("folds"), task.scratch, *ranges)
        with function.when(record.places.differs(0)):
            step.value = record.table("places").to(I64)
        source = task.argument(0) + (k * record.k_stride + column * record.line_stride)
        target = task.argument(1) + (block * record.block + column // record.width * record.panel)
        sizes = columns, depth, line.value, step.value, record.panel
        task.report(function.call(I64, record.pack, source, target, *sizes))


def packing_step(
    isa: Isa, panels: Panels, b: Matrices, most_threads: int, source: Binding, target: Binding
) -> Step:
    """Overflows if a finite value would be infinite in the weights' type."""
    (k, n, dtype), lines, width = panels.weights[:3], b.transposed(), panels.layout.width
    layout, places = layout_of_operand(isa, lines, n, k), _places(panels, b)
    block_k, strides, folds = panels.block_k, (lines.row, lines.column), []
    if places:
        layout, block_k = OperandLayout(b.dtype, "k", b.byte_swapped), k
    elif b.folds:  # whose blocks start anywhere
        layout, strides, folds = layout._replace(folded="any"), (0, 0), folds_table(lines)
    pack = PackKernel(
        layout, dtype, width, panels.layout.depth, False, dtype != b.dtype, bool(places)
    )
    # A folded filter's blocks share cache lines, so its tasks are narrow enough to keep those.
    columns = ceil_div(_TASK_ELEMENTS, (4 * k if folds else block_k) * width) * width
    blocks, work = ceil_div(k, block_k), k * n * (8 if folds else 1)
    cuts = block_k, blocks, columns, width
    record = _Packing(pack, k, n, *cuts, *strides, panels.panel, panels.block, folds, places)
    threads = max(1, min(most_threads, ceil_div(work, _TASK_ELEMENTS)))
    tasks, tables = blocks * ceil_div(n, columns), 8 * (columns + panels.block_k + 64)
    return Step(_PackingTask(), record, [source, target], tasks, threads, work / 4, tables)


def pack(isa: Isa, weights: Weights, b: Matrices, data: Any) -> tuple[Panels, np.ndarray[Any, Any]]:
    """Raises OverflowError if a finite value would be infinite in the weights' type."""
    panels = panels_for(isa, weights)
    storage = aligned_empty((panels.blocks, panels.block), np.dtype(np.uint8))
    if storage.size:
        step = packing_step(isa, panels, b, pool.get_num_threads(), slot(0), slot(1))
        program = link(isa, Program([step]))
        if pool.launch(program, data, storage):
            raise OverflowError
    storage.flags.writeable = False
    return panels, storage


def _places(panels: Panels, b: Matrices) -> list[int]:
    """If each column is dense, as a filter is, but in another order than K's: where in a panel its
    elements go, in the order that they lie."""
    if not b.folds or b.folds[1][1:] or panels.layout.depth > 1 or panels.weights.k > _MOST_PLACES:
        return []
    shape, strides = zip(*b.folds[0], strict=True)
    column = Layout(b.dtype, shape, strides)
    if column != Layout.ordered(b.dtype, column.shape, column.order):
        return []
    k = np.arange(panels.weights.k).reshape(column.shape).transpose(column.order).ravel()
    step = panels.layout.width * panels.layout.dtype.size
    return list((k // panels.block_k * panels.block + k % panels.block_k * step).tolist())


def unpack(
    panels: Panels, storage: np.ndarray[Any, Any], columns: np.ndarray[Any, Any]
) -> np.ndarray[Any, Any]:
    """Those columns as a (K, len(columns)) array that holds their bits."""
    dtype, width, depth = panels.layout.dtype, panels.layout.width, panels.layout.depth
    bits, unit = np.dtype(f"{'u' if dtype.size <= 8 else 'c'}{dtype.size}"), depth * dtype.size
    result = np.empty((panels.weights.k, len(columns)), bits)
    shape = panels.block_k // depth, depth, ceil_div(panels.weights.n, width), width
    strides = width * unit, dtype.size, panels.panel, unit
    for block, first in zip(storage, range(0, panels.weights.k, panels.block_k), strict=True):
        if len(columns):
            chosen = np.ndarray(shape, bits, block, 0, strides)[
                ..., columns // width, columns % width
            ]
            rows = result[first : first + panels.block_k]
            rows[...] = chosen.reshape(panels.block_k, -1)[: len(rows)]
    return result
