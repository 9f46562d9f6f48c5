"""The microkernel: a register tile of accumulators, over one block of K.

One call does a band of strips, each a row of tiles. A block's accumulators start from zero, and are
then stored, or added to the earlier blocks'. So the order of summation follows from the blocks
alone, whatever the shape of the tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import BFLOAT16, DType
from ...jit.convert import convert, element_of
from ...jit.ir import I32, I64, POINTER, Function, Module, Operand, Type, Value, Variable
from ..epilogue import Epilogue, EpilogueKernel, EpilogueRecord
from ..runtime.records import Record
from ..target.caches import CACHE_LINE
from ..target.instructions import multiply_add, multiply_add_square, settled, zero_acc
from ..target.isa import Instruction, Isa
from ..target.vectors import exchange, load, store
from .operands import UNROLL, OperandLayout, Reader

_STRIPS_AHEAD = 2


class Strides(NamedTuple):
    """A microkernel's record: bytes as it sees them, which is in scratch for what is packed."""

    a_strip: int
    a_row: int
    a_step: int
    b_vector: int
    b_step: int
    b_tile: int
    ahead_tile: int  # through what it fetches ahead: from tile to tile, and for a pass of its loop
    ahead_pass: int
    acc_row: int
    acc_k: int  # the block of K that is summed by itself, of which a call may span several


class Corner(NamedTuple):
    """Where a band starts. A microkernel with a fused epilogue gets this in place of `acc`."""

    epilogue: int  # the address of its record
    bases: int
    zeros: int  # the accumulators of a shifted row of zeros
    row: int
    column: int


class Microkernel(NamedTuple):
    """Each step broadcasts a value from each row of a, against vectors along b's columns."""

    instruction: Instruction
    rows: int
    vectors: int
    a: DType  # as it finds it
    a_step: int | None  # bytes from one step along K to the next, where that is a constant
    b: OperandLayout
    b_operand: DType  # what b is converted to
    acc: DType  # as stored; wider than the instruction's where K is long
    ragged: bool  # whether the last vector is only partly there
    prefetch: int  # cache lines to fetch ahead in each pass of the loop
    indirect: bool = False  # whether a is a table of its rows' addresses
    streams: bool = False  # whether to fetch a later strip of a
    clamped: bool = False  # whether it serves any edge, by repeating the last row that is there
    epilogue: EpilogueKernel | None = None  # to run on the accumulators, in their registers

    def generate(self, module: Module, isa: Isa) -> None:
        _generate(module, isa, self)


class Band:
    """The arguments and the outer loops that every kind of microkernel shares."""

    def __init__(
        self,
        module: Module,
        isa: Isa,
        acc: DType,
        indirect: bool = False,
        clamped: bool = False,
        epilogue: EpilogueKernel | None = None,
    ) -> None:
        self.isa, self.stored, self.indirect, self.clamped = isa, element_of(acc), indirect, clamped
        self.fused = epilogue
        self.function = Function(module, "kernel", None, *[POINTER] * 5, *[I64] * 7)
        record, self.a, self.b, self.acc, self.ahead, *numbers = self.function.arguments
        self.k, self.strips, self.count, self.rows, self.columns, self.continued, fetches = numbers
        self.strides = strides = Record(Strides, record)
        self.a_step, self.b_vector, self.b_step = strides.a_step, strides.b_vector, strides.b_step
        self.ahead_tile = fetches * strides.ahead_tile
        self.ahead_pass, self.acc_row = fetches * strides.ahead_pass, strides.acc_row

    def row(self, index: int) -> Operand:
        return (self.rows - 1).at_most(index) if self.clamped else index

    def last_lanes(self, lanes: int) -> Value:
        """How many of a ragged tile's last vector count."""
        return (self.columns - 1) % lanes + 1

    @contextmanager
    def tiles(self, rows: int, columns: int) -> Iterator[tuple[list[Value], Value, Value, Value]]:
        """Gives each tile's rows of a, its b, its accumulators and what to fetch ahead."""
        strides = self.strides
        with self.function.loop(0, self.strips) as strip:
            a = self.a + strip * strides.a_strip
            if self.indirect:
                a_rows = [(a + 8 * row).load(POINTER) for row in range(rows)]
            else:
                a_rows = [(a + strides.a_row * self.row(i)).pinned() for i in range(rows)]
            acc, b_tile = self.acc + strip * rows * self.acc_row, strides.b_tile
            with self.function.loop(0, self.count) as tile:
                self.place = strip * rows, tile * columns
                tile_acc = acc + tile * (columns * self.stored.bits // 8)
                yield a_rows, self.b + tile * b_tile, tile_acc, self.ahead + tile * self.ahead_tile

    def fetch_acc(self, acc: Value, rows: int, columns: int) -> None:
        """Fetches the lines that a tile will be stored to."""
        if self.fused:
            epilogue, word = self.epilogue(self.fused), self.function.word
            later = _STRIPS_AHEAD * rows * self.fused.streams
            for tensor, row in product((epilogue.result, *epilogue.inputs), range(rows)):
                tensor.prefetch(word(row + later), word(0), columns)
            return
        for row in range(rows):
            for offset in range(0, columns * self.stored.bits // 8, CACHE_LINE):
                (acc + (self.acc_row * row + offset)).prefetch()

    def keep_vectors(
        self, acc: Value, rows: list[list[Value]], ragged: bool, continued: Value
    ) -> None:
        lanes, last = rows[0][0].type.lanes, len(rows[0]) - 1
        counts = [None] * last + [self.last_lanes(lanes) if ragged else None]
        if self.fused:
            self.finish(self.fused, rows, counts)
            return
        pieces = [
            (row, i * lanes, vector, counts[i])
            for row, vectors in enumerate(rows)
            for i, vector in enumerate(vectors)
        ]
        self.keep(acc, pieces, continued)

    def finish(
        self, spec: EpilogueKernel, rows: list[list[Value]], counts: list[Value | None]
    ) -> None:
        """Runs the epilogue down each column of vectors, which shares its bias and its scale."""
        epilogue, word = self.epilogue(spec), self.function.word
        lanes, size = rows[0][0].type.lanes, spec.types.acc.size
        zeros = Record(Corner, self.acc).pointer("zeros") + self.place[1] * size
        for i, count in enumerate(counts):
            held = epilogue.hold(word(0), word(i * lanes), lanes, count)
            totals = [vectors[i].to(self.stored) for vectors in rows]
            if spec.shifted:
                shift = (zeros + i * lanes * size).load(totals[0].type)
                totals = [total - shift for total in totals]
            for row, total in enumerate(totals):
                epilogue.apply(total, word(row), word(i * lanes), count, held)

    def epilogue(self, spec: EpilogueKernel) -> Epilogue:
        """From the present tile's corner."""
        corner, (row, column) = Record(Corner, self.acc), self.place
        record, bases = Record(EpilogueRecord, corner.pointer("epilogue")), corner.pointer("bases")
        return Epilogue(self.isa, spec, record, bases, corner.row + row, corner.column + column)

    def keep(
        self, acc: Value, pieces: list[tuple[int, int, Value, Value | None]], continued: Value
    ) -> None:
        """Stores each (row, column, vector, lanes to keep), added to what is there if continued."""
        size = self.stored.bits // 8
        places = [
            acc + (self.acc_row * self.row(row) + column * size) for row, column, _, _ in pieces
        ]
        totals = [Variable(vector.to(self.stored)) for _, _, vector, _ in pieces]
        with self.function.when(continued.differs(0)):
            for place, total, (*_, count) in zip(places, totals, pieces, strict=True):
                total.value = load(self.isa, place, total.value.type, count) + total.value
        for place, total, (*_, count) in zip(places, totals, pieces, strict=True):
            store(self.isa, place, total.value, count)


def _generate(module: Module, isa: Isa, spec: Microkernel) -> None:
    band = Band(module, isa, spec.acc, spec.indirect, spec.clamped, spec.epilogue)
    function, instruction = band.function, spec.instruction
    lanes, depth = isa.lanes(instruction.acc), instruction.depth
    reader = Reader(isa, spec.b, band.b_vector, band.b_step)
    in_panels = spec.b.order == "panels"
    b_vector = band.b_vector if in_panels else lanes * spec.b.dtype.size
    counts = [None] * (spec.vectors - 1) + [band.last_lanes(lanes) if spec.ragged else None]
    a_element = element_of(spec.a)
    a_unit = a_element if depth == 1 else Type("i", a_element.bits * depth)
    zero = zero_acc(isa, instruction, function)
    by_squares = instruction.height == 2 and not spec.rows % 2
    overruns = spec.indirect and spec.a == BFLOAT16 and depth == 2  # onto the next pixel's NaN
    padded = in_panels and not overruns

    with band.tiles(spec.rows, spec.vectors * lanes) as (a_rows, b, acc, ahead):
        totals = [[Variable(zero) for _ in counts] for _ in a_rows]
        b_lines = apart(b, b_vector, spec.vectors)
        a_row, later = band.strides.a_row, a_rows[0] + band.strides.a_strip * _STRIPS_AHEAD

        def unit_of_a(row: int, step: Value) -> Value:
            address = a_rows[row] + step * (spec.a_step or band.a_step)
            if a_unit.kind != "c":
                return address.load(a_unit)
            part = spec.a.part  # each is loaded by itself, and so broadcast by its load
            parts = [(address + i * part.size).load(element_of(part)) for i in (0, 1)]
            return function.vector(parts)

        def from_b(i: int, step: Value, k: Value | None = None) -> Value:
            stored = reader.step(b_lines[i], step, lanes, depth, counts[i], k)
            return convert(isa, stored, spec.b.dtype, spec.b_operand)

        def advance(step: Value, k: Value | None = None) -> None:
            def from_a(row: int) -> Value:
                unit = unit_of_a(row, step)
                unit = unit & 0xFFFF if overruns and k is not None else unit
                spread = unit.shuffle([0, 1] * lanes) if unit.type.lanes else unit.splat(lanes)
                return spread.view(a_element)

            update(instruction, totals, from_a, lambda i: from_b(i, step, k))

        def advance_by_squares(step: Value) -> None:
            """Two steps. A pair of rows' sums then lie as 2 x 2 squares; see `untangle`."""
            halves = []
            for i in range(spec.vectors):
                first, second = (from_b(i, step + x).view(I32) for x in (0, 1))
                picks = ([x, x + 4, x + 1, x + 5] for x in (0, 2))
                halves.append(
                    [first.shuffle(x, second).view(element_of(spec.b_operand)) for x in picks]
                )
            for row in range(0, spec.rows, 2):
                units = [unit_of_a(row + x, step + y) for x in (0, 1) for y in (0, 1)]
                a = function.vector(units).view(a_element)
                for i, half in product(range(spec.vectors), (0, 1)):
                    total = totals[row + half][i]
                    total.value = multiply_add_square(
                        instruction, total.value, a, halves[i][half]
                    ).pinned()

        def untangle() -> None:
            for row, i in product(range(0, spec.rows, 2), range(spec.vectors)):
                upper, lower = totals[row][i], totals[row + 1][i]
                upper.value, lower.value = exchange(upper.value, lower.value, 2)

        band.fetch_acc(acc, spec.rows, spec.vectors * lanes)
        steps = (band.k + (depth - 1 if padded else 0)) // depth
        with function.loop(0, steps // UNROLL) as turn:
            for line in range(spec.prefetch):
                (ahead + (turn * band.ahead_pass + line * CACHE_LINE)).prefetch(level=2)
            if spec.streams:  # each pass takes its share of the rows
                passes = max(1, CACHE_LINE // (UNROLL * a_unit.bits // 8))
                share = ceil_div(spec.rows, passes)
                at = turn % passes * share * a_row + turn // passes * CACHE_LINE
                for row in range(share):
                    (later + (at + a_row * row)).prefetch(level=2)
            for i in range(0, UNROLL, 1 + by_squares):
                (advance_by_squares if by_squares else advance)(turn * UNROLL + i)
        if by_squares:
            untangle()
        with function.loop(steps & -UNROLL, steps) as step:
            advance(step)
        if depth > 1 and not padded:
            with function.when(steps * depth < band.k):
                advance(steps, band.k)
        band.keep_vectors(
            acc,
            [[settled(instruction, x.value) for x in row] for row in totals],
            spec.ragged,
            band.continued,
        )


def apart(start: Value, stride: Value | int, count: int) -> list[Value]:
    """Addresses in a register each; LLVM would derive one from another inside the loop."""
    addresses = [start + stride * i for i in range(count)]
    return addresses if isinstance(stride, int) else [address.pinned() for address in addresses]


def update(
    instruction: Instruction,
    totals: list[list[Variable]],
    from_a: Callable[[int], Value],
    from_b: Callable[[int], Value],
) -> None:
    """One step for a whole tile. The shorter side waits in registers while the longer passes.

    The order is pinned: LLVM would hoist loads and regroup adds until accumulators spill.
    """
    rows, columns = range(len(totals)), range(len(totals[0]))
    hold_a = len(rows) < len(columns)
    held = [from_a(row) for row in rows] if hold_a else [from_b(i) for i in columns]
    for outer in columns if hold_a else rows:
        passing = from_b(outer) if hold_a else from_a(outer)
        for inner, waiting in enumerate(held):
            total = totals[inner][outer] if hold_a else totals[outer][inner]
            a, b = (waiting, passing) if hold_a else (passing, waiting)
            acc = multiply_add(instruction, total.value, a, b)
            total.value = acc.pinned() if instruction.registers == 1 else acc
