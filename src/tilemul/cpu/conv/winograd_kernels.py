"""Winograd's F(4 x 4, 3 x 3), at the points 0, 1, -1, 2, -2 and infinity.

A 6 x 6 patch gives 4 x 4 outputs for 36 multiplications a channel, where the direct way takes 144.
A task's rows are patches. It copies and transforms them, runs 36 plain products, and transforms the
accumulators back.

The method spreads each value's rounding error, and NaN, over its whole patch. So a patch is done
again directly if it is *uneven*, with a value far larger than all that some output reads; and an
output that is not finite takes the direct value too.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...core.dtypes import FLOAT32
from ...jit.convert import convert
from ...jit.ir import F32, I32, I64, POINTER, Module, Operand, Value, Variable
from ..epilogue import EpilogueRecord
from ..gemm.macrokernel import Gemm
from ..gemm.operands import OperandLayout, Reader
from ..grid import Grid, GridTask, runs
from ..runtime.records import Kernel, Record
from ..runtime.task import Task
from ..target.isa import Isa
from .im2col import Im2col, call_im2col
from .image import Image, store_pixels

_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_MOST_CONTRAST = 32  # at which the method's error, of about 1e-5, grows to tf32's


class Inner(NamedTuple):
    """A product that a task runs by itself."""

    task: Kernel
    tasks: int
    record: Gemm


class Winograd(NamedTuple):
    grid: Grid
    epilogue: EpilogueRecord
    image: Image  # whose outputs are patches
    im2col: Im2col
    rows: int  # of real outputs
    columns: int
    last_start: int  # the last task's columns start early, so that the same products serve it
    products: Inner
    direct: Inner  # for one patch
    # Transformed patches, and their products, lie as [36][row][channel].
    patch_row: int
    patch_part: int
    product_row: int
    product_part: int
    # In scratch. The accumulators take the place of im2col's pixels, which by then are spent.
    patches: int
    multiplied: int
    pixels: int
    rows_table: int
    uneven: int
    direct_pixels: int
    direct_a: int
    direct_acc: int


class WinogradKernel(NamedTuple):
    def generate(self, module: Module, isa: Isa) -> None:
        _Task(module, isa).generate()


def _forward(x: list[Value]) -> list[Value]:
    even, odd = x[2].times_plus(-4, x[4]), x[1].times_plus(-4, x[3])
    near, far = x[4] - x[2], x[3] - x[1]
    return [
        *((x[0] - x[2]).times_plus(4, near), even + odd, even - odd),
        *(far.times_plus(2, near), far.times_plus(-2, near), far.times_plus(-4, x[5] - x[3])),
    ]


def _back(x: list[Value]) -> list[Value]:
    ones, twos, one, two = x[1] + x[2], x[3] + x[4], x[1] - x[2], x[3] - x[4]
    return [
        x[0] + ones + twos,
        two.times_plus(2, one),
        twos.times_plus(4, ones),
        two.times_plus(8, one) + x[5],
    ]


class _Task(GridTask):
    def __init__(self, module: Module, isa: Isa) -> None:
        super().__init__(module, Winograd)
        self.size, self.vector = isa.vector, F32.vector(isa.vector // 4)
        self.between = self.function.reserve(self.vector, 36, isa.vector).pinned()
        self.image, self.table = self.record.image, self.scratch + self.record.rows_table
        self.pixel = self.image.channels * 4
        self.start = self.column.at_most(self.record.last_start)

    def generate(self) -> None:
        function, record, image, scratch = self.function, self.record, self.image, self.scratch
        patches, products, acc = (
            scratch + x for x in (record.patches, record.multiplied, record.pixels)
        )
        call_im2col(self, record, scratch + record.pixels, self.table, self.row, self.rows, 0)
        with runs(self.row, self.rows, image.columns) as (first, count):
            _, height, left = self.place(first)
            with function.loop(0, count) as i:
                row = first - self.row + i
                source = (self.table + row * 8).load(POINTER)
                uneven = self.is_uneven(source, height, record.columns - left - 4 * i)
                (scratch + (record.uneven + row * 8)).store(uneven.to(I64))
                with function.loop(0, self.pixel, self.size) as at:
                    target, part = patches + (row * record.patch_row + at), record.patch_part
                    self.transform(_forward, source + at, self.pixel, target, part * 6, part)

        self.multiply(record.products, self.grid.row_unit, patches, self.last_argument, products)
        skip, across = (self.column - self.start) * 4, self.epilogue.acc_row
        down = self.grid.row_unit * 4 * across
        with runs(self.row, self.rows, image.columns) as (first, count):
            with function.loop(0, count) as i:
                row, outputs = first - self.row + i, acc + i * 4 * across
                spoilt = Variable(function.constant(0, self.vector))
                with function.loop(0, self.columns * 4, self.size) as at:
                    source = products + (row * record.product_row + skip + at)
                    places = source, record.product_part, outputs + at, across, down
                    for corner in self.transform(_back, *places):  # every product reaches one
                        spoilt.value = corner.times_plus(0, spoilt.value)
                uneven = (scratch + (record.uneven + row * 8)).load().differs(0)
                with function.when(uneven | spoilt.value.differs(0).any(), rarely=True):
                    self.mend(first + i, uneven, outputs, across, down)
            top, height, left = self.place(first)
            pixels = (record.columns - left).at_most(4 * count)
            with function.loop(0, height) as y:
                where = (top + y) * record.columns + left, self.column, pixels, self.columns
                store_pixels(self, image, acc + y * down, acc, *where)

    def place(self, patch: Value) -> tuple[Value, Value, Value]:
        """Its first row of outputs, counted over all images; how many it has; and its first
        column."""
        strip, image = patch // self.image.columns, self.image
        top = strip % image.rows * 4
        height = (self.record.rows - top).at_most(4)
        return strip // image.rows * self.record.rows + top, height, patch % image.columns * 4

    def multiply(self, inner: Record, rows: Operand, a: Value, b: Value, result: Value) -> None:
        panel = b + (self.start >> inner.record.b.shift) * inner.record.b.line
        self.run_within(inner.task, inner.record.address, inner.tasks, rows, a, panel, result)

    def is_uneven(self, patch: Value, height: Value, width: Value) -> Value:
        """Sizes are compared as integers. Each lane finds its own quietest window, which errs on
        the safe side, and saves a reduction for each."""
        function, bits, columns = self.function, I32.vector(self.vector.lanes), []

        def greatest(values: Sequence[Value]) -> Value:
            return reduce(lambda x, y: x.intrinsic("smax", y), values)

        for x in range(6):
            sizes = [Variable(function.constant(0, bits)) for _ in range(6)]
            with function.loop(0, self.pixel, self.size) as at:
                start = patch + (self.pixel * (6 * x) + at.at_most(self.pixel - self.size))
                for y, size in enumerate(sizes):
                    size.value = greatest(
                        [size.value, (start + self.pixel * y).load(bits) & 0x7FFFFFFF]
                    )
            columns.append([greatest([size.value for size in sizes[y : y + 3]]) for y in range(4)])
        windows = {
            (x, y): greatest([c[y] for c in columns[x : x + 3]]) for x in range(4) for y in range(4)
        }
        real = (((x < width) & (y < height)).select(w, 0x7FFFFFFF) for (x, y), w in windows.items())
        quietest = reduce(lambda x, y: x.intrinsic("smin", y), real).reduce("smax").view(F32)
        loudest = greatest([windows[x, y] for x in (0, 3) for y in (0, 3)]).reduce("smax").view(F32)
        return ~(loudest <= quietest * _MOST_CONTRAST)

    def mend(self, patch: Value, uneven: Value, outputs: Value, across: Value, down: Value) -> None:
        """Which outputs change does not depend on the task's columns, and so not on the threads."""
        function, record, line = self.function, self.record, self.pixel * 3
        pixels, a, acc = (
            self.scratch + x for x in (record.direct_pixels, record.direct_a, record.direct_acc)
        )
        call_im2col(self, record, pixels, self.table, patch, 1, 0)
        with function.loop(0, 48) as i, function.loop(0, line, self.size) as at:
            x, y = i // 3 % 4 + i % 3, i // 12  # an output's three taps across
            (a + (i * line + at)).store(
                (pixels + ((x * 6 + y) * self.pixel + at)).load(self.vector)
            )
        self.multiply(record.direct, 16, a, self.base(1), acc)
        with function.loop(0, 16) as i, function.loop(0, self.columns * 4, self.size) as at:
            place = outputs + (i // 4 * down + i % 4 * across + at)
            skip = (self.column - self.start) * 4
            direct = (acc + (i * across + skip + at)).load(self.vector)
            old = place.load(self.vector)
            place.store(uneven.select(direct, (abs(old) < math.inf).select(old, direct)))

    def transform(
        self,
        along: Callable[[list[Value]], list[Value]],
        source: Value,
        stride: Value,
        target: Value,
        across: Value,
        down: Value,
    ) -> list[Value]:
        """From [6 across][6 down], first down and then across. Gives the corners."""
        count, at = 0, source
        for i in range(6):
            line = []
            for _ in range(6):
                line.append(at.load(self.vector))
                at = (at + stride).pinned()  # or 36 offsets would each want a register
            for count, value in enumerate(along(line), 1):
                (self.between + (6 * (count - 1) + i) * self.size).store(value)
        corners = []
        for j in range(count):
            values = along(
                [(self.between + (6 * j + i) * self.size).load(self.vector) for i in range(6)]
            )
            at = target
            for value in values:
                at.store(value)
                at = (at + across).pinned()
            target = (target + down).pinned()
            corners += [values[0], values[-1]] if j in (0, count - 1) else []
        return corners


class FilterTransform(NamedTuple):
    channels: int
    source_block_k: int
    source_block: int
    source_panel: int
    block_k: int
    block: int
    panel: int
    matrix: int  # bytes from one of the 36 to the next


class FilterKernel(NamedTuple):
    """A task transforms one panel of a packed filter."""

    layout: OperandLayout

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, FilterTransform)
        function, record, lanes = task.function, task.record, isa.lanes(FLOAT32)
        reader = Reader(isa, self.layout, record.source_panel, record.source_panel)
        source, target = task.argument(0) + task.index * record.source_panel, task.argument(1)
        with function.loop(0, record.channels) as channel:
            taps = []
            for k in (channel + record.channels * tap for tap in range(9)):
                block = source + k // record.source_block_k * record.source_block
                stored = reader.step(block, k % record.source_block_k, lanes, 1)
                taps.append(convert(isa, stored, self.layout.dtype, FLOAT32))
            place = target + (channel // record.block_k * record.block + task.index * record.panel)
            place += channel % record.block_k * isa.vector
            for i, factors in enumerate(np.kron(_FILTER, _FILTER)):
                total = taps[0].like(0)
                for tap, factor in zip(taps, factors, strict=True):
                    total = tap.times_plus(factor, total) if factor else total
                (place + record.matrix * i).store(total)
