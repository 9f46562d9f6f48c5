"""The macrokernel: the loops around the microkernel, which take all that varies from a record.

task: some matrices of the batch, some rows, some columns, a split of K
  block of K          a is packed here, if at all
    block of columns  b is packed here, if at all, and stays in the level-2 cache
      band of strips  after the last block of K, the epilogue
        strip of rows a stays in the level-1 cache; the microkernel runs these two loops
          tiles
"""

from typing import NamedTuple

from ...jit.ir import I32, I64, Module, Value, Variable
from ..epilogue import EpilogueRecord
from ..grid import Grid, GridTask
from ..runtime.records import Kernel, Record, Table
from ..target.isa import Isa
from .microkernel import Corner, Strides
from .pack import folded_strides

_SHIFTED_ZEROS = 0x80808080


class Blocking(NamedTuple):
    block_k: int
    block_columns: int
    tile_rows: int
    tile_columns: int
    band: int  # strips to one call of a kernel
    microkernels: Table  # for each height from 1, that of whole tiles and that of the last columns
    fused: Table  # if there is one, such a pair with the epilogue, for all strips but the last
    shifted: int  # whether a ends with a row of zeros; see `Strategy.shifted`
    # The first strips fetch the next block of b, each its own share.
    ahead_strips: int
    ahead_strip: int
    # Accumulators go straight to the result, or to scratch: a task's worth, or a reused band.
    direct: int
    reused: int
    late: int  # whether the epilogue waits for all of a task's rows
    acc_scratch: int


class ReadingA(NamedTuple):
    pack: Kernel | None
    row: int  # its strides in memory
    step: int
    folds: Table
    scratch: int
    panel: int  # bytes, once packed


class ReadingB(NamedTuple):
    """A block starts at `k // block_k * block + (column >> shift) * line`, and is packed to the
    start of scratch."""

    pack: Kernel | None
    block: int
    line: int
    shift: int
    step: int
    folds: Table


class Gemm(NamedTuple):
    grid: Grid
    epilogue: EpilogueRecord
    strides: Strides
    blocking: Blocking
    a: ReadingA
    b: ReadingB
    table_scratch: int  # for a folded operand's offsets


class Macrokernel(NamedTuple):
    def generate(self, module: Module, isa: Isa) -> None:
        GemmTask(module).generate()


class GemmTask(GridTask):
    def __init__(self, module: Module) -> None:
        super().__init__(module, Gemm)

    def generate(self) -> None:
        function, grid, record = self.function, self.grid, self.record
        first_k = self.split * grid.task_k
        end_k = (first_k + grid.task_k).at_most(grid.k)
        with function.loop(self.first_item, self.end_item) as item:
            k, b = Variable(first_k), Variable(self.begin(item) + first_k * record.b.step)
            with function.repeat() as leave_if:  # once even for K = 0, which stores zeros
                depth = (end_k - k.value).at_most(record.blocking.block_k)
                last = k.value + depth >= end_k
                self.block_of_k(k.value, depth, b.value, k.value > first_k, last)
                leave_if(last)
                self.leave_if_stopped()
                k.value += depth
                b.value += record.b.block

    def begin(self, item: Value) -> Value:
        """Turns to one matrix of the batch, and gives its b."""
        self.bases = self.locate(item)
        return self.base(1)

    def packer_strides(self, operand: Record, line: Value, *ranges: Value) -> list[Value]:
        strides = Variable(line), Variable(operand.step)
        with self.function.when(operand.folds.differs(0)):
            table = self.scratch + self.record.table_scratch
            strides[0].value, strides[1].value = folded_strides(
                operand.table("folds"), table, *ranges
            )
        return [stride.value for stride in strides]

    def block_of_a(self, k: Value, depth: Value) -> Value:
        function, a, blocking = self.function, self.record.a, self.record.blocking
        block = Variable(self.base(0) + (self.row * a.row + k * a.step))
        with function.when(a.pack.differs(0)):
            packed, seen = self.scratch + a.scratch, self.record.strides
            strides = self.packer_strides(a, a.row, self.row, self.rows, k, depth)
            function.call(I64, a.pack, block.value, packed, self.rows, depth, *strides, a.panel)
            block.value = packed
            with function.when(blocking.shifted.differs(0)):
                strip, row = self.rows // blocking.tile_rows, self.rows % blocking.tile_rows
                zeros = packed + (strip * seen.a_strip + row * seen.a_row)
                with function.loop(0, (depth + 3) // 4) as step:
                    (zeros + step * seen.a_step).store(function.constant(_SHIFTED_ZEROS, I32))
        return block.value

    def block_of_k(
        self, k: Value, depth: Value, start: Value, continued: Value, last: Value
    ) -> None:
        function, b, a = self.function, self.record.b, self.block_of_a(k, depth)
        width = self.record.blocking.block_columns

        def columns_at(start: Value, column: Value) -> Value:
            return start + ((self.column + column) >> b.shift) * b.line

        below = (self.row + self.rows - self.column).at_most(self.columns)
        with function.loop(
            0, self.grid.triangle.differs(0).select(below, self.columns), width
        ) as column:
            columns = (self.columns - column).at_most(width)
            ahead = (column + columns < self.columns).select(
                columns_at(start, column + columns), columns_at(start + b.block, column.like(0))
            )
            block = Variable(columns_at(start, column))
            with function.when(b.pack.differs(0)):
                strides = self.packer_strides(b, b.line, self.column + column, columns, k, depth)
                strides.append(self.record.strides.b_vector)
                function.call(I64, b.pack, block.value, self.scratch, columns, depth, *strides)
                block.value = self.scratch
            self.bands(a, block.value, ahead, depth, column, columns, continued, last)

    def bands(
        self,
        a: Value,
        b: Value,
        ahead: Value,
        depth: Value,
        column: Value,
        columns: Value,
        continued: Value,
        last: Value,
    ) -> None:
        function, blocking, strides = self.function, self.record.blocking, self.record.strides
        grid, size, acc_row = self.grid, self.epilogue.acc_size, strides.acc_row
        height, late = self.rows + blocking.shifted, blocking.late.differs(0)
        reused = blocking.reused.differs(0) & ~late
        shared = self.last_argument + (self.split * self.epilogue.split_stride + self.column * size)
        in_scratch = (grid.splits > 1).select(shared, self.scratch + blocking.acc_scratch)
        in_result = self.base(2) + (self.row * acc_row + self.column * size)
        acc = blocking.direct.differs(0).select(in_result, in_scratch)
        acc += blocking.reused.differs(0).select(0, column * size)
        all_tiles = columns // blocking.tile_columns

        # The last strip may be short, so it is a band by itself. A shifted a ends with a row of
        # zeros, whose accumulators every epilogue needs: that strip then goes first, and it has
        # room of its own where the others' is reused.
        full = (height - 1) // blocking.tile_rows
        band_rows, last_row = blocking.band * blocking.tile_rows, full * blocking.tile_rows
        zeros = acc + reused.select(band_rows + self.rows - last_row, self.rows) * acc_row
        strip, turn = Variable(blocking.shifted * full), Variable(function.constant(0))
        with function.repeat() as leave_if:
            first, is_last = strip.value, strip.value.equals(full)
            strips = is_last.select(1, (full - first).at_most(blocking.band))
            row = first * blocking.tile_rows
            band_acc = acc + reused.select(is_last.select(band_rows, 0), row) * acc_row
            tile_rows = (height - row).at_most(blocking.tile_rows)
            fuses = blocking.fused.differs(0) & ~is_last
            kernels = blocking.table("microkernels") + (tile_rows - 1) * 16
            kernels = fuses.select(blocking.table("fused"), kernels)
            count = Variable(all_tiles + 1)  # the last may be empty
            with function.when(grid.triangle.differs(0), rarely=True):
                reach = (
                    self.row + row + strips * blocking.tile_rows - self.column - column
                ).at_least(0)
                count.value = (reach + blocking.tile_columns - 1) // blocking.tile_columns
            tiles = count.value.at_most(all_tiles)
            width = (count.value * blocking.tile_columns).at_most(columns)
            extra = width - tiles * blocking.tile_columns
            fetches = turn.value < blocking.ahead_strips
            band_ahead = fetches.select(ahead + turn.value * blocking.ahead_strip, b)

            def run(kernel: Value, tile: Value, count: Value, columns: Value) -> None:
                left = tile * blocking.tile_columns
                corner = Record.on_stack(
                    function,
                    Corner,
                    epilogue=self.epilogue.address,
                    bases=self.bases,
                    zeros=zeros + left * size,
                    row=self.row + row,
                    column=self.column + column + left,
                )
                function.call(
                    None,
                    kernel.load(),
                    strides.address,
                    a + first * strides.a_strip,
                    b + tile * strides.b_tile,
                    fuses.select(corner.address, band_acc + left * size),
                    band_ahead + tile * strides.ahead_tile,
                    *(depth, strips, count, tile_rows, columns, continued.to(I64), fetches.to(I64)),
                )

            with function.when(tiles > 0):
                run(kernels, tiles.like(0), tiles, blocking.tile_columns)
            with function.when(extra > 0):
                run(kernels + 8, tiles, tiles.like(1), extra)
            turn.value += strips
            due = last & ~fuses & (~late | (turn.value > full))
            with function.when(due & self.epilogue.kernel.differs(0) & grid.splits.equals(1)):
                rows = late.select(
                    self.rows, (self.rows - row).at_most(strips * blocking.tile_rows)
                )
                where = self.row + late.select(0, row), self.column + column, rows, width
                self.store(late.select(acc, band_acc), zeros, *where)
            leave_if(turn.value > full)
            strip.value = is_last.select(0, first + strips)

    def store(self, acc: Value, zeros: Value, *where: Value) -> None:
        self.call_epilogue(self.bases, acc, zeros, *where)
