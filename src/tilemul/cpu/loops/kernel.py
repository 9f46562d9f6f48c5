"""Plain loops over a contraction's axes, where an operand's elements are hardly used twice.

Nothing is packed, and both operands may move along both rows and columns.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ...core.dtypes import DType
from ...jit.convert import element_of
from ...jit.ir import Module, Value, Variable
from ..epilogue import EpilogueRecord
from ..grid import Grid, GridTask
from ..runtime.records import Table
from ..target.caches import STREAMS
from ..target.isa import Isa
from ..target.vectors import Access, first_lanes, load, read, store


class LoopsRecord(NamedTuple):
    grid: Grid  # whose K is the outermost summed axis
    epilogue: EpilogueRecord  # with no kernel, the accumulators go straight to the result
    a_row: int
    b_row: int
    a_column: int
    b_column: int
    axes: Table  # each summed one's size and its strides in a and b, from the outermost


class LoopsKernel(NamedTuple):
    """Each operand's `columns` is of the axis that vectors lie on."""

    a: Access
    b: Access
    acc: DType
    axes: int  # that are summed
    along_k: bool  # whether vectors lie on the last of those, or on the result's rows
    vectors: int  # that are summed at once
    streams: bool  # whether they take only `STREAMS` steps before they are stored
    is_short: bool  # whether the axis that vectors lie on cannot fill one vector

    def generate(self, module: Module, isa: Isa) -> None:
        _Loops(module, isa, self).generate()


class _Loops(GridTask):
    def __init__(self, module: Module, isa: Isa, spec: LoopsKernel) -> None:
        super().__init__(module, LoopsRecord)
        self.isa, self.spec, self.lanes = isa, spec, isa.lanes(spec.acc)
        table = self.record.table("axes")
        self.axes = [[(table + 8 * (3 * i + j)).load() for j in range(3)] for i in range(spec.axes)]
        self.down = [self.record.a_row, self.record.b_row]
        self.across = [self.record.a_column, self.record.b_column]
        self.along = self.axes[-1][1:] if spec.along_k else self.across  # from lane to lane

    def generate(self) -> None:
        function, grid, size = self.function, self.grid, self.spec.acc.size
        acc_row, is_split = self.epilogue.acc_row, grid.splits > 1
        with function.loop(self.first_item, self.end_item) as item:
            self.bases = self.locate(item)
            corner = _moved([self.base(0), self.base(1)], self.down, self.row)
            corner = _moved(corner, self.across, self.column)
            if self.axes:
                first = self.split * grid.task_k
                self.axes[0][0] = (grid.k - first).at_most(grid.task_k)
                corner = _moved(corner, self.axes[0][1:], first)
            whole = is_split.select(self.last_argument, self.base(2))
            whole += (
                self.split * self.epilogue.split_stride + self.row * acc_row + self.column * size
            )
            in_scratch = self.epilogue.kernel.differs(0) & ~is_split
            acc = in_scratch.select(self.scratch, whole)
            with self.passes(corner) as (starts, continued), function.loop(0, self.rows) as row:
                self.one_row(_moved(starts, self.down, row), acc + row * acc_row, continued)
            with function.when(in_scratch):
                self.call_epilogue(
                    self.bases, acc, acc, self.row, self.column, self.rows, self.columns
                )

    @contextmanager
    def passes(self, at: list[Value]) -> Iterator[tuple[list[Value], Value | None]]:
        """If the operands are to stream, the accumulators are passed over again for each few steps
        along K. Gives the operands' places, and whether the pass adds to earlier ones."""
        if not self.spec.streams:
            yield at, None
            return
        *outer, (size, *steps) = self.axes
        with ExitStack() as loops:
            done = size.like(0)
            for length, *strides in outer:
                index = loops.enter_context(self.function.loop(0, length))
                at, done = _moved(at, strides, index), done | index
            index = loops.enter_context(self.function.loop(0, size, STREAMS))
            self.axes = [[(size - index).at_most(STREAMS), *steps]]
            yield _moved(at, steps, index), (done | index).differs(0)

    def one_row(self, starts: list[Value], acc: Value, continued: Value | None) -> None:
        function, size = self.function, self.spec.acc.size
        if self.spec.along_k:
            with function.loop(0, self.columns) as column:
                total = self.summed(_moved(starts, self.across, column), 0, self.lanes, None)
                while (half := total.type.lanes // 2) > 0:
                    total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
                (acc + column * size).store(total)
            return
        overlap = continued is None
        for column, lanes, count in self.vectors(self.columns, self.spec.vectors, overlap):
            kept = Variable(self.summed(_moved(starts, self.across, column), 0, lanes, count))
            if continued is not None:
                with function.when(continued):
                    kept.value += load(self.isa, acc + column * size, kept.value.type, count)
            store(self.isa, acc + column * size, kept.value, count)

    def vectors(
        self, length: Value, together: int, overlap: bool = False
    ) -> Iterator[tuple[Value, int, Value | None]]:
        """Loops that cover a length: each gives a start, the lanes, and how many of them count.
        With `overlap`, the last vector starts early if it can, which is quicker than a mask."""
        function, lanes, start = self.function, self.lanes, length.like(0)
        if self.spec.is_short:
            yield start, lanes, length
            return
        if together > 1:
            start = length & -(together * lanes)
            with function.loop(0, start, together * lanes) as at:
                yield at, together * lanes, None
        end = (length >= lanes).select(length, 0) if overlap else length & -lanes
        with function.loop(start, end, lanes) as at:
            yield at.at_most(length - lanes) if overlap else at, lanes, None
        with function.when(end < length):
            yield end, lanes, length - end

    def summed(self, at: list[Value], level: int, lanes: int, count: Value | None) -> Value:
        """Each axis has a sum of its own, which keeps long ones accurate."""
        if level == len(self.axes):
            x, y = self.operands(at, lanes, count)
            return x.times_plus(y, self.zero(lanes))  # as in a microkernel, a sum is never -0
        (size, *steps), total = self.axes[level], Variable(self.zero(lanes))
        is_last = level + 1 == len(self.axes)
        if is_last and self.spec.along_k:
            for index, _, some in self.vectors(size, 1):
                x, y = self.operands(_moved(at, steps, index), lanes, some)
                if some is not None:  # an operand that does not move fills every lane
                    x, y = (first_lanes(some, lanes).select(z, 0) for z in (x, y))
                total.value = x.times_plus(y, total.value)
            return total.value
        with self.function.loop(0, size) as index:
            if is_last:
                x, y = self.operands(_moved(at, steps, index), lanes, count)
                total.value = x.times_plus(y, total.value)
            else:
                total.value += self.summed(_moved(at, steps, index), level + 1, lanes, count)
        return total.value

    def operands(self, at: list[Value], lanes: int, count: Value | None) -> list[Value]:
        places = zip((self.spec.a, self.spec.b), at, self.along, strict=True)
        return [read(self.isa, *place, lanes, count, self.spec.acc) for place in places]

    def zero(self, lanes: int) -> Value:
        return self.function.constant(0, element_of(self.spec.acc).vector(lanes))


def _moved(addresses: list[Value], strides: Sequence[Value], index: Value) -> list[Value]:
    return [address + index * stride for address, stride in zip(addresses, strides, strict=True)]
