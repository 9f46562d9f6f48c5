"""The ways to compute a product on one core, each with its cost in cycles.

Nothing here knows the number of threads, so the order of summation cannot depend on it.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from ... import system
from ...core.counting import ceil_div, even_share, round_up
from ...core.dtypes import BFLOAT16, BOOL, FLOAT32, INT8, UINT8, DType
from ...core.problem import Problem
from ..epilogue import is_column_major
from ..target.caches import BYTES_A_CYCLE, CACHE_LINE, PAGE, STREAMS
from ..target.isa import Instruction, Isa
from .operands import UNROLL, OperandLayout, block_of_k, layout_of_operand
from .register_tile import MANY, Reads, RegisterTile, best_tile, least_cycles, step_cycles

_TILE_CYCLES = 12  # to enter and leave a tile, besides its loads and stores
_CALL_CYCLES = 55  # for the macrokernel to call a kernel
_NEAR = 4 * CACHE_LINE  # the prefetcher follows a stride up to here as if it were a stream
_MOST_LEVEL2 = 2 << 20  # a larger one is shared among cores
_FROM_PANELS = Reads()
_WIDE = 1024  # rows and columns of a result from which a copy of a is repaid
_NARROW = 64  # a result with more rows and columns than this fills any vector well
_DOT_BLOCK_BYTES = 16 << 10  # of a strip of a: half a level-1 cache


class Feed(NamedTuple):
    """How an operand reaches the microkernel."""

    layout: OperandLayout
    dtype: DType  # as the instruction takes it
    packed: bool  # whether blocks are copied to scratch, or read where they lie
    cycles: float  # to pack one line, over all of K


class Strategy(NamedTuple):
    problem: Problem
    transposed: bool  # whether that is the caller's problem with a and b exchanged
    instruction: Instruction
    along_k: bool  # whether vectors run along K, or along the result's rows
    tile_rows: int
    tile_columns: int
    a: Feed
    b: Feed
    block_k: int
    cycles: float  # for one matrix, packing aside
    total_cycles: float

    @property
    def shifted(self) -> bool:
        """Whether a is moved by 128 as it is packed, to the sign that the instruction needs. It
        then gets one more row, of zeros, whose accumulators the epilogue takes off the others."""
        return _is_shifted(self.instruction, self.a)

    @property
    def block_columns(self) -> int:
        """A block of b takes 3/8 of the level-2 cache; a quarter, if few strips will reuse it
        and the next must be fetched beside it. Few strips of packed weights take far less,
        since nothing hides the wait for the first block."""
        problem, b, rows, caches = self.problem, self.b, self.tile_rows, system.caches()
        room = min(caches.level2, _MOST_LEVEL2) // 8 * (3 if problem.m > 16 * rows else 2)
        depth = min(self.block_k, problem.k or 1) if b.layout.qblock else self.block_k
        most = room // (depth * (b.dtype if b.packed else b.layout.dtype).size)
        strip = caches.level1 // (rows * self.instruction.acc.size)
        changed = not problem.expression.is_empty or problem.types.result != problem.types.acc
        if problem.m <= rows and not b.packed:  # nothing is reused but the accumulators
            most = strip
        elif problem.m > 4 * STREAMS and (changed or self.shifted) and not problem.selection:
            most = min(most, strip // 4)  # which the epilogue should find in level 1
        if problem.packing and not b.packed and rows < problem.m <= 16 * rows:
            most = min(most, caches.level1 // (depth * b.layout.dtype.size))
        if self.along_k and problem.selection and problem.selection.lengths:  # it reads b again
            most = min(most, caches.level1 // 3 // (depth * b.layout.dtype.size))
        return even_share(problem.n, most, self.column_unit)

    @property
    def column_unit(self) -> int:
        """Tasks and blocks start where both a tile and a panel of b do."""
        return math.lcm(self.tile_columns, self.b.layout.width)


def _is_shifted(instruction: Instruction, a: Feed) -> bool:
    return instruction.operand.size == 1 and {a.layout.dtype, a.dtype} == {INT8, UINT8}


class Strategies:
    # Cycles to pack a vector of b, by how it lies; from "strided", for each of its lanes.
    pack_cycles: ClassVar = {"lines": 2.5, "panels": 1.5, "k": 4.5, "strided": 1.5}

    @classmethod
    def all(cls, isa: Isa, problem: Problem, prunes: bool = False) -> Iterator[Strategy]:
        """With `prunes`, some are left out that cost more than an earlier one."""
        # Packed weights fix the order of summation, and a requested tile fixes the form.
        free = problem.packing is None and problem.tile == (None, None)
        free &= not (problem.selection and problem.n == 1)  # whose batch would become its indices
        simple, bar = problem.simplified(), math.inf
        for transposed in (False, True)[: 1 + free]:
            ways = cls(isa, simple.transposed().simplified() if transposed else simple, transposed)
            ways.prunes, ways.bar = prunes, bar
            yield from ways.along_rows()
            if free and min(ways.m, ways.n) <= _NARROW:
                yield from ways.along_k()
            bar = ways.bar

    def __init__(self, isa: Isa, problem: Problem, transposed: bool) -> None:
        self.isa, self.problem, self.transposed = isa, problem, transposed
        self.m, self.k, self.n = problem.m, problem.k, problem.n
        a, b = problem.tensors[:2]
        self.a = layout_of_operand(isa, a, self.m, self.k)
        self.b: OperandLayout = (
            problem.packing.layout
            if problem.packing
            else layout_of_operand(isa, b.transposed(), self.n, self.k)
        )
        self.folded = bool(a.folds or b.folds)
        self.multiplied = self.a.dtype, self.b.dtype
        if problem.precision == "bfloat16" and {*self.multiplied} <= {FLOAT32, BFLOAT16}:
            self.multiplied = BFLOAT16, BFLOAT16
        self.a_step, self.b_step = abs(a.column), abs(b.row)
        self.caches = system.caches()
        self.matrices = problem.matrices
        self.prunes = False
        self.bar = math.inf
        self.epilogue = self.cycles_of_epilogue() + self.selecting()

    def along_rows(self) -> Iterator[Strategy]:
        """Values of a are broadcast against vectors of b: the way for all but narrow results."""
        isa, a, b, k = self.isa, self.a, self.b, self.k
        packing = self.problem.packing
        reduced_range = bool(packing and packing.weights.reduced_range)
        # Tile registers load rows that lie a stride apart, which im2col's do not.
        tiles = not self.problem.window
        instruction = isa.instruction(
            *self.multiplied, self.problem.types.acc, True, reduced_range, tiles
        )
        lanes, depth = isa.lanes(instruction.acc), instruction.depth
        a_type = b_type = instruction.operand
        if instruction.operand.size == 1:  # b keeps its sign, so that packed weights suit any a
            mixed = instruction.signs == "mixed"
            signed = b.dtype == INT8 or (b.dtype == BOOL and a.dtype == (UINT8 if mixed else INT8))
            b_type = INT8 if signed else UINT8
            a_signed = {"mixed": not signed, "same": signed, "any": a.dtype == INT8}
            a_type = INT8 if a_signed[instruction.signs] else UINT8

        in_place = a.dtype == a_type and not a.byte_swapped and self.is_near(self.a_step)
        # Rows on pages of their own strain the TLB and level 1; a wide result repays copying them.
        in_place &= abs(self.problem.tensors[0].row) < PAGE or min(self.m, self.n) < _WIDE
        in_place &= depth == 1 or (a.order == "k" and k % depth == 0)
        in_place &= not a.folded and not self.problem.window
        left = (
            Feed(a, a_type, False, 0)
            if in_place
            else self.packed_a(a_type, "k" if instruction.has_tile_registers else a.order)
        )
        rows, vectors = self.m + _is_shifted(instruction, left), ceil_div(self.n, lanes)

        for packed, block_k, reads in self.ways_to_read_b(instruction, b_type):
            right = Feed(b, b_type, packed, packed and self.cycles_to_pack_b(b_type, lanes))
            least = rows * vectors * (k // depth * least_cycles(instruction, reads) + 1.2)
            if self.is_hopeless(least + self.m * left.cycles + self.n * right.cycles):
                continue
            tile = self.tile(instruction, rows, lanes, reads)
            cycles = ceil_div(k, depth) * step_cycles(instruction, rows, vectors, tile, reads)
            cycles += self.overhead(block_k, rows, vectors, tile, 1.2)
            cycles += (self.n % lanes > 0) * rows * 5 * ceil_div(k, block_k)  # partial stores
            yield self.strategy(instruction, False, tile, lanes, left, right, block_k, cycles)

    def tile(self, instruction: Instruction, rows: int, lanes: int, reads: Reads) -> RegisterTile:
        """If the rows vary, one tile serves any number of them, and so one set of microkernels."""
        (mr, nr), rows = self.problem.tile, MANY if self.problem.rows_vary else rows
        wanted = mr, nr and nr / lanes
        return best_tile(self.isa, instruction, rows, ceil_div(self.n, lanes), reads, wanted)

    def ways_to_read_b(
        self, instruction: Instruction, dtype: DType
    ) -> Iterator[tuple[bool, int, Reads]]:
        """Whether to pack it, the block of K, and what a read then costs."""
        b, packing, depth = self.b, self.problem.packing, instruction.depth
        lanes = self.isa.lanes(instruction.acc)
        block_k = packing.block_k if packing else block_of_k(self.k, instruction)
        if not packing and self.n <= 2 * lanes:  # no strip of a is read twice, so let it stream
            block_k = block_of_k(self.k, instruction, 4)
        if self.folded and not packing:  # so that no vector straddles two runs
            block_k = round_up(block_k, self.isa.vector)
        decode = (2.5 if dtype == BFLOAT16 else 0.3) * (b.dtype != dtype)
        ready = b.order == "panels" and b.width == lanes and b.depth % depth == 0
        ready &= not (instruction.has_tile_registers and decode)
        if ready:
            yield False, block_k, Reads(1, decode)
        if b.order == "lines" and not (
            b.byte_swapped or b.folded or instruction.has_tile_registers
        ):
            yield from ((False, *way) for way in self.ways_in_place(block_k, lanes, depth, decode))
        if not ready or decode:
            yield True, block_k, _FROM_PANELS

    def ways_in_place(
        self, block_k: int, lanes: int, depth: int, decode: float
    ) -> Iterator[tuple[int, Reads]]:
        """For a b that lies in rows."""
        b, ragged = self.b, self.n % lanes > 0
        reads = Reads(1.5 * depth, decode + 0.8 * (depth - 1), ragged + depth // 4 * 2)
        if ragged and b.dtype.size < self.isa.masked_from:
            reads = reads._replace(decode=reads.decode + 3 * depth / ceil_div(self.n, lanes))
        if self.is_near(self.b_step):
            yield block_k, reads
        elif STREAMS < self.m <= 4 * STREAMS and lanes * b.dtype.size >= CACHE_LINE:
            if not self.folded:  # a tile uses its cache lines up, so rows of b may collide
                yield min(block_k, 4 * STREAMS), reads
        elif self.m <= 2 * STREAMS:  # more strips would each miss the level-1 cache again
            reads = reads._replace(loads=reads.loads * (1 + (self.b_step % 1024 == 0)))
            if self.b_step * self.k <= self.caches.level2:
                yield block_k, reads._replace(loads=reads.loads + 0.5)
            if not self.folded:
                yield round_up(STREAMS, UNROLL * depth), reads

    def along_k(self) -> Iterator[Strategy]:
        """Dot products of lines that run along K: the way where a result has few columns."""
        isa, m, n = self.isa, self.m, self.n
        instruction = isa.instruction(*self.multiplied, self.problem.types.acc, False)
        dtype, span = instruction.operand, isa.lanes(instruction.operand)
        # Both operands pass once, but a row of tiles streams better than a column of strips.
        steps = (1.1 if m <= n else 1.8) * ceil_div(self.k, span)
        if self.is_hopeless(m * n * (steps * least_cycles(instruction, _FROM_PANELS) + 3)):
            return
        reads = Reads(1.5, 0.3 * (self.b.dtype != dtype))
        tile = best_tile(isa, instruction, m, n, reads)
        # a and the accumulators need the cache's ways too, and short lines make poor streams.
        streams = STREAMS - (2 if self.k * self.b.dtype.size > PAGE else 4)
        tile = RegisterTile(tile.rows, min(tile.vectors, streams))

        def is_ready(layout: OperandLayout, uses: int) -> bool:
            plain = layout.order == "k" and not layout.byte_swapped and not layout.folded
            return plain and (layout.dtype == dtype or uses < 3)

        left, right = Feed(self.a, dtype, False, 0), Feed(self.b, dtype, False, 0)
        if not is_ready(self.a, ceil_div(n, tile.vectors)):
            left = self.packed_a(dtype, "k")
        if not is_ready(self.b, ceil_div(m, tile.rows)):
            right = Feed(self.b, dtype, True, self.cycles_to_copy(self.b, dtype, self.b_step, n))
            reads = _FROM_PANELS
        block_k = even_share(self.k, _DOT_BLOCK_BYTES // (tile.rows * dtype.size), 4 * span)
        block_k = round_up(block_k, isa.vector) if self.folded else block_k
        cycles = steps * step_cycles(instruction, m, n, tile, reads)
        cycles += self.overhead(block_k, m, n, tile, 3)
        yield self.strategy(instruction, True, tile, 1, left, right, block_k, cycles)

    def strategy(
        self,
        instruction: Instruction,
        along_k: bool,
        tile: RegisterTile,
        lanes: int,
        a: Feed,
        b: Feed,
        block_k: int,
        cycles: float,
    ) -> Strategy:
        total = self.matrices * (cycles + self.m * a.cycles + self.n * b.cycles)
        self.bar = min(self.bar, total) if self.prunes else self.bar
        shape = tile.rows, tile.vectors * lanes, a, b, block_k
        return Strategy(self.problem, self.transposed, instruction, along_k, *shape, cycles, total)

    def is_hopeless(self, cycles: float) -> bool:
        """Whether a strategy loses to an earlier one, if its tiles and packing take at least
        that."""
        return self.matrices * (cycles + self.epilogue) > self.bar

    def is_near(self, step: int) -> bool:
        """Whether walking along K at this stride stays on a stream, or within the level-1 cache."""
        return step <= _NEAR or step * self.k <= self.caches.level1

    def overhead(
        self, block_k: int, rows: int, vectors: int, tile: RegisterTile, each: float
    ) -> float:
        """All but the tiles' inner loops: `each` for an accumulator, calls, and the epilogue."""
        strips = ceil_div(rows, tile.rows)
        calls = 1 + (vectors % tile.vectors > 0 and vectors > tile.vectors)
        block = rows * vectors * each
        block += strips * ceil_div(vectors, tile.vectors) * _TILE_CYCLES
        block += (min(strips, 2) + strips / 4) * calls * _CALL_CYCLES  # small strips share calls
        return (ceil_div(self.k, block_k) or 1) * (block + _CALL_CYCLES) + self.epilogue

    def cycles_of_epilogue(self) -> float:
        m, n, problem, types = self.m, self.n, self.problem, self.problem.types
        apart = sum([n > 1 and x.column not in (0, x.dtype.size) for x in problem.tensors[2:]])
        steps = len(problem.expression.steps) - 1 + (types.result != types.acc)
        steps += 2 * bool(problem.selection)
        if not (steps or apart):
            return 0
        transposed = is_column_major(problem)
        scattered = apart * (0.2 if transposed else 1)
        row = ceil_div(n, max(1, self.isa.lanes(types.steps))) * (1 + steps + 4 * scattered)
        return m * (row + (10 + 2 * scattered * n + transposed * 8 * n / m))

    def selecting(self) -> float:
        """Keeping a search's candidates, if scores come in random order."""
        if not (selection := self.problem.selection):
            return 0
        queries, n = (self.n, self.m) if selection.down else (self.m, self.n)
        k = min(max(selection.k, 1), n)
        candidates = min(n, (k + 4) * (1 + math.log2(n / k)))
        return queries * candidates * (60 if selection.down else 45)

    def packed_a(self, dtype: DType, order: str) -> Feed:
        """Into panels of a strip each if `order` is "lines", and otherwise into plain rows."""
        if order == "lines":
            cycles = self.k * (1.2 if self.a.folded else 3 / min(self.m, 6))
            cycles += self.fetching(self.a, self.m)
        else:
            cycles = self.cycles_to_copy(self.a, dtype, self.a_step, self.m)
        return Feed(self.a, dtype, True, cycles + _CALL_CYCLES / self.m)

    def cycles_to_copy(self, layout: OperandLayout, dtype: DType, step: int, lines: int) -> float:
        """One line, into a plain line along K."""
        if layout.order == "k" and layout.folded != "any":
            each = 1.5 / self.isa.lanes(dtype)
        else:
            each = 1.2 if self.is_near(step) else 8
        return 8 + self.k * each + self.fetching(layout, lines)

    def cycles_to_pack_b(self, dtype: DType, lanes: int) -> float:
        """One column, into panels."""
        steps = self.k * dtype.size * lanes / self.isa.vector
        each = self.pack_cycles[self.b.order] * (lanes if self.b.order == "strided" else 1)
        each += 1.2 * lanes * (self.b.folded == "any")
        if self.b.order == "k":
            steps = round_up(math.ceil(steps), lanes)
        panels = ceil_div(self.n, lanes) + (self.n % lanes > 0 and self.b.order == "lines")
        return (panels * steps * each + _CALL_CYCLES) / self.n + self.fetching(self.b, self.n)

    def fetching(self, layout: OperandLayout, lines: int) -> float:
        """A packer waits for what a tile would have fetched while it multiplied."""
        size = self.k * layout.dtype.size
        return size / BYTES_A_CYCLE * (size * lines * self.problem.matrices > self.caches.level2)
