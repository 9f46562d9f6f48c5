"""The second step's task: some columns of one chunk.

It gathers the chunk's rows in scratch, runs a task of the plain product that was planned for so
many rows, and scatters the results. Its arguments are the workspace, and that product's tensors.
"""

from typing import NamedTuple

from ...core.problem import RESULT
from ...jit.ir import I64, U8, Module, Type, Value, Variable
from ..gemm.macrokernel import Gemm
from ..runtime.records import Kernel, Record, Table, size_of
from ..runtime.task import Task
from ..target import vectors
from ..target.isa import Isa
from .routing import chunk_at


class Rung(NamedTuple):
    """The product for chunks of up to so many rows."""

    rows: int
    record: Table  # a `Gemm`
    places: Table  # a `Place` for each tensor


class Place(NamedTuple):
    """A tensor's strides; and where its rows are gathered, and how far apart."""

    item: int
    row: int
    column: int
    start: int
    pitch: int


class Grouped(NamedTuple):
    macrokernel: Kernel
    item_rows: int
    column_tasks: int  # of the rung that has most
    stride: int  # of the stack
    chunks: int  # as `Routes` has them
    order: int
    rungs: Table


class Move(NamedTuple):
    """How a row is copied. `columns` is as an `Access` has it."""

    size: int
    columns: str


class GroupedTask(NamedTuple):
    moves: tuple[Move | None, ...]  # for each tensor, unless all rows share it

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, Grouped)
        function, record, space = task.function, task.record, task.argument(0)
        number, piece = task.index // record.column_tasks, task.index % record.column_tasks
        with function.when(number >= space.load()):
            function.give()
        chunk, found = chunk_at(space + record.chunks, number), Variable(record.table("rungs"))
        with function.repeat() as leave_if:
            leave_if(Record(Rung, found.value).rows >= chunk.rows)
            found.value += size_of(Rung)
        rung = Record(Rung, found.value)
        grid = Record(Gemm, rung.table("record")).grid
        with function.when(piece >= grid.column_tasks):
            function.give()
        column = piece * grid.task_columns
        columns = (grid.n - column).at_most(grid.task_columns)

        def place_of(tensor: int) -> Record:
            return Record(Place, rung.table("places") + tensor * size_of(Place))

        def copy(tensor: int, move: Move) -> None:
            place, order = place_of(tensor), space + (record.order + chunk.first * 8)
            first, count = (column, columns) if tensor else (column.like(0), grid.k)
            with function.loop(0, chunk.rows) as i:
                row = (order + i * 8).load()
                offset = row // record.item_rows * place.item + row % record.item_rows * place.row
                own = task.argument(1 + tensor) + (offset + first * place.column)
                gathered = task.scratch + (place.start + i * place.pitch)
                ends = (own, place.column), (gathered, count.like(move.size))
                _copy(isa, move, count, *(ends[::-1] if tensor == RESULT else ends))

        arguments = function.reserve(I64, 1 + len(self.moves))
        arguments.store(chunk.rows)
        for i, move in enumerate(self.moves):
            address = task.argument(1 + i) + chunk.matrix * record.stride * (i == 1)
            if move:  # the product counts columns from the first of all
                size = move.size * (i > 0 and move.columns != "zero")
                address = task.scratch + (place_of(i).start - column * size)
            if move and i != RESULT:
                copy(i, move)
            (arguments + 8 * (1 + i)).store(address)
        task.delegate(record.macrokernel, rung.table("record"), arguments, piece)
        result = self.moves[RESULT]
        assert result
        copy(RESULT, result)


def _copy(isa: Isa, move: Move, count: Value, *ends: tuple[Value, Value]) -> None:
    """`ends` are the source and the target, each with its stride."""
    (source, source_step), (target, target_step) = ends
    if move.columns == "unit":
        for at, rest in vectors.spans(count * move.size, isa.vector):
            data = vectors.load(isa, source + at, U8.vector(isa.vector), rest)
            vectors.store(isa, target + at, data, rest)
        return
    with count.function.loop(0, count if move.columns == "any" else 1) as i:
        (target + i * target_step).store((source + i * source_step).load(Type("u", 8 * move.size)))
