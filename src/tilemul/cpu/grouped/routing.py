"""The first step: checking the rows' indices, and sorting the rows into *chunks* of one matrix.

Its arguments are the workspace and the indices. After a bad index there is no chunk, so the step
that follows reads and writes nothing.
"""

from typing import NamedTuple

from ...jit.convert import element_of
from ...jit.ir import I64, Module, Value, Variable
from ..runtime.records import Record, size_of
from ..runtime.task import Task
from ..target.isa import Isa
from ..target.vectors import Access, in_order


class Chunk(NamedTuple):
    matrix: int
    first: int  # its place in the order
    rows: int


class Routes(NamedTuple):
    """A row's number counts through the items. The workspace starts with the number of chunks."""

    items: int
    item_rows: int
    matrices: int
    chunk_rows: int  # at most
    item_stride: int  # of the indices
    row_stride: int
    # Places in the workspace.
    chunks: int
    order: int  # the rows' numbers, sorted by matrix
    indices: int  # a copy, since another thread could change them once they are checked
    counts: int


class RoutingTask(NamedTuple):
    indices: Access

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, Routes)
        function, record, space = task.function, task.record, task.argument(0)
        order, indices, counts = (space + x for x in (record.order, record.indices, record.counts))
        space.store(0)
        with function.loop(0, record.matrices) as matrix:
            (counts + matrix * 8).store(0)
        with function.loop(0, record.items) as item, function.loop(0, record.item_rows) as row:
            place = task.argument(1) + (item * record.item_stride + row * record.row_stride)
            matrix = self._index(place)
            with function.when((matrix < 0) | (matrix >= record.matrices), rarely=True):
                task.report(matrix.like(1))
                function.give()
            (indices + (item * record.item_rows + row) * 8).store(matrix)
            _count(counts + matrix * 8)

        start = Variable(function.constant(0))
        with function.loop(0, record.matrices) as matrix:
            rows = (counts + matrix * 8).load()
            (counts + matrix * 8).store(start.value)
            with function.when(rows > 0):
                each = (rows - 1) // ((rows - 1) // record.chunk_rows + 1) + 1
                with function.loop(0, rows, each) as done:
                    chunk = chunk_at(space + record.chunks, _count(space))
                    values = matrix, start.value + done, (rows - done).at_most(each)
                    for name, value in zip(Chunk._fields, values, strict=True):
                        chunk.at(name).store(value)
            start.value += rows
        with function.loop(0, record.items * record.item_rows) as row:
            (order + _count(counts + (indices + row * 8).load() * 8) * 8).store(row)

    def _index(self, place: Value) -> Value:
        dtype, byte_swapped = self.indices[:2]
        return in_order(place.load(element_of(dtype)), byte_swapped).to(I64)


def chunk_at(chunks: Value, index: Value) -> Record:
    return Record(Chunk, chunks + index * size_of(Chunk))


def _count(counter: Value) -> Value:
    """Adds one, and gives what it was."""
    counter.store((before := counter.load()) + 1)
    return before
