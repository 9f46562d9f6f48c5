"""The ways to compute a problem on one core, each with its cost in cycles.

Nothing here knows the number of threads, so the order of summation cannot depend on it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from .. import system
from ..core.dtypes import BOOL, INT8, UINT8, DType
from ..core.problem import Problem
from .isa import Instruction, Isa
from .sizes import block_of_k, ceil_div, even_share, round_up, source_of
from .specs import CACHE_LINE, Source

_MAX_POINTERS = 8  # rows of a, or vectors of b: each takes a general register
_TILE_CYCLES = 12  # to enter and leave a tile, besides its loads and stores
_STRIP_CYCLES = 40
_STREAM_ROWS = 8  # rows of b to read side by side, where it streams from memory unpacked
_DOT_BLOCK_BYTES = 16 << 10
TUNE = {}


class Operand(NamedTuple):
    source: Source
    dtype: DType  # as the instruction takes it
    packed: bool  # whether blocks are copied to scratch, or read where they lie
    cycles: float  # to pack one line, over all of K


class Method(NamedTuple):
    problem: Problem
    transposed: bool  # whether that is the caller's problem with a and b exchanged
    instruction: Instruction
    along_k: bool  # whether vectors run along K, or along the result's rows
    tile_rows: int
    tile_columns: int
    a: Operand
    b: Operand
    block_k: int
    block_columns: int
    cycles: float  # for one matrix, packing aside

    @property
    def flipped(self) -> bool:
        return self.instruction.mixes_signs and self.a.source.dtype not in (self.a.dtype, BOOL)

    @property
    def total_cycles(self) -> float:
        problem = self.problem
        return problem.count * (self.cycles + problem.m * self.a.cycles + problem.n * self.b.cycles)


def methods(isa: Isa, problem: Problem) -> Iterator[Method]:
    stated = [(problem.simplified(), False)]
    if problem.packing is None and problem.tile == (None, None):
        stated.append((problem.transposed().simplified(), True))
    for version, transposed in stated:
        a, b = version.tensors[:2]
        a_source = source_of(a.dtype, a.swapped, version.m, a.row, version.k, a.column)
        b_source = source_of(b.dtype, b.swapped, version.n, b.column, version.k, b.row)
        if problem.packing:
            b_source = problem.packing.source
        yield from _along_rows(isa, version, transposed, a_source, b_source)
        if len(stated) == 2:
            yield _along_k(isa, version, transposed, a_source, b_source)


def _along_rows(
    isa: Isa, problem: Problem, transposed: bool, a: Source, b: Source
) -> Iterator[Method]:
    m, k, n = problem.m, problem.k, problem.n
    instruction = isa.instruction(a.dtype, b.dtype, problem.types.sums)
    lanes, depth = isa.lanes(instruction.sums), instruction.depth
    a_type, b_type = _operand_types(instruction, a.dtype, b.dtype)
    flipped = instruction.mixes_signs and a.dtype not in (a_type, BOOL)
    level1, level2 = system.caches()

    # Broadcasts read a where it lies. Lines far apart along K are packed all the same, since
    # each step would touch another page.
    a_step = abs(problem.tensors[0].column)
    a_fits = a.dtype == a_type and not a.swapped
    a_fits &= depth == 1 or (a.order == "k" and k % depth == 0)
    a_near = a_step <= 4 * CACHE_LINE or a_step * k <= level1
    if TUNE.get("pack_a"): a_near = False
    left = _operand(isa, a, a_type, k, not (a_fits and a_near), "lines" if a.order == "lines" else "k", min(m, 6))

    b_step = abs(problem.tensors[1].row)
    block_k = problem.packing.block_k if problem.packing else block_of_k(k, depth, TUNE.get("kc", 0))
    options = [(True, block_k, 0.0)]
    decode = (b.dtype != b_type) * TUNE.get("decode", 0.25)
    if b.order == "panels" and (b.width, b.depth) == (lanes, depth):
        options = [(False, block_k, decode), *options[: b.dtype != b_type]]
    elif b.order == "lines" and not b.swapped:
        decode += (depth - 1) * 0.7
        if b_step <= 4 * CACHE_LINE or b_step * k <= level1:
            options.append((False, block_k, decode))
        else:
            options.append((False, block_of_k(k, depth, TUNE.get("stream", _STREAM_ROWS) // depth), decode + 0.3))

    for packed, block, load in options:
        vectors, steps, blocks = ceil_div(n, lanes), ceil_div(k, depth), ceil_div(k, block)
        wanted = problem.tile[0], problem.tile[1] and problem.tile[1] / lanes
        rows, across = _best_tile(isa, instruction, min(m + flipped, 97), min(vectors, 49), load, wanted)
        rows, across = TUNE.get("tile", (rows, across))
        step_cycles, stores, tiles = _tiling(instruction, m + flipped, vectors, rows, across, load)
        cycles = steps * step_cycles + blocks * (stores + tiles * _TILE_CYCLES)
        cycles += blocks * ceil_div(m, rows) * _STRIP_CYCLES + _finish_cycles(isa, problem)
        unit = round_up(across * lanes, b.width) if across * lanes % b.width == 0 else 2 * across * lanes
        columns = even_share(n, TUNE.get("l2", level2 // 2) // (block * b_type.size), unit)
        right = _operand(isa, b, b_type, k, packed, "lines", min(n, lanes))
        yield Method(
            *(problem, transposed, instruction, False, rows, across * lanes),
            *(left, right, block, columns, cycles),
        )


def _along_k(isa: Isa, problem: Problem, transposed: bool, a: Source, b: Source) -> Method:
    m, k, n = problem.m, problem.k, problem.n
    instruction = isa.instruction(a.dtype, b.dtype, problem.types.sums, bytewise=False)
    dtype, span = instruction.operand, isa.lanes(instruction.operand)
    rows, columns = _best_tile(isa, instruction, min(m, 97), min(n, 49), None, (None, None))
    rows, columns = TUNE.get("dot", (rows, columns))

    def operand(source: Source, uses: int) -> Operand:
        packed = source.order != "k" or source.swapped or (source.dtype != dtype and uses > 2)
        return _operand(isa, source, dtype, k, packed, "k", span)

    left, right = operand(a, ceil_div(n, columns)), operand(b, ceil_div(m, rows))
    block = even_share(k, _DOT_BLOCK_BYTES // (rows * dtype.size), 4 * span)
    load = 0.25 * (not right.packed and b.dtype != dtype)
    step_cycles, sums, tiles = _tiling(instruction, m, n, rows, columns, load + 0.1)
    blocks = ceil_div(k, block)
    cycles = ceil_div(k, span) * step_cycles + blocks * (3 * sums + tiles * 2 * _TILE_CYCLES)
    cycles += blocks * ceil_div(m, rows) * _STRIP_CYCLES + _finish_cycles(isa, problem)
    block_columns = even_share(n, system.caches().level2 // 2 // (block * dtype.size), columns)
    if m <= rows and not right.packed:
        block_columns = even_share(n, 1024, columns)
    return Method(
        *(problem, transposed, instruction, True, rows, columns),
        *(left, right, block, block_columns, cycles),
    )


def _operand_types(instruction: Instruction, a: DType, b: DType) -> tuple[DType, DType]:
    """b keeps its sign, so that packed weights suit any a; a takes the other."""
    if not instruction.mixes_signs:
        return instruction.operand, instruction.operand
    return (UINT8, INT8) if b == INT8 or (b == BOOL and a == UINT8) else (INT8, UINT8)


def _operand(
    isa: Isa, source: Source, dtype: DType, k: int, packed: bool, order: str, run: int
) -> Operand:
    """Packing into `order`, `run` elements at a time."""
    if not packed:
        return Operand(source, dtype, False, 0)
    if source.order in (order, "panels"):
        each = 2 / min(run if order == "lines" else 64, isa.lanes(dtype)) + 0.05
    elif source.order == "k":
        each = 0.1 * dtype.size * isa.lanes(dtype) / run / (isa.vector // dtype.size) * 8
    else:
        each = 1.2
    return Operand(source, dtype, True, each * k + 4)


@lru_cache(4096)
def _best_tile(
    isa: Isa,
    instruction: Instruction,
    m: int,
    vectors: int,
    load: float | None,
    wanted: tuple[int | None, float | None],
) -> tuple[int, int]:
    """Among the tiles that fit the registers, the nearest to what is `wanted`, then the fastest."""
    spare = 1 if instruction.accumulates else 2
    if m == 97: m = 840
    if vectors == 49: vectors = 840

    def merit(tile: tuple[int, int]) -> tuple[float, float]:
        distance = sum(abs(size / asked - 1) for size, asked in zip(tile, wanted, strict=True) if asked)
        cycles, _, tiles = _tiling(instruction, m, vectors, *tile, load or 0)
        return distance, cycles + tiles * 0.1

    return min(
        (
            (rows, across)
            for rows in range(1, min(m, _MAX_POINTERS) + 1)
            for across in range(1, min(vectors, _MAX_POINTERS) + 1)
            if rows * across + min(rows, across) + spare <= isa.registers
        ),
        key=merit,
    )


def _tiling(
    instruction: Instruction, m: int, vectors: int, rows: int, across: int, load: float
) -> tuple[float, int, int]:
    """Cycles for one step along K over the whole result; its vectors of sums; and its tiles."""
    cycles, tiles = 0.0, 0
    for height, strips in ((rows, m // rows), (m % rows, m % rows > 0)):
        for width, count in ((across, vectors // across), (vectors % across, vectors % across > 0)):
            work = height * width / instruction.rate + width * load
            bound = max(work, (height + width) / 2, instruction.latency)
            cycles += strips * count * (bound + 0.02 * height + 0.06 * width)
            tiles += strips * count
    return cycles, m * vectors, tiles


def _finish_cycles(isa: Isa, problem: Problem) -> float:
    m, n, types = problem.m, problem.n, problem.types
    vectors = m * ceil_div(n, max(2, isa.lanes(types.steps)))
    scattered = sum(n > 1 and t.column not in (0, t.dtype.size) for t in problem.tensors[2:])
    steps = len(problem.program.steps) - 1 + (types.result != types.sums)
    return scattered * (m * n * 1.5 + m * 8) + (steps > 0) * (vectors * (1 + steps) + m * 8)
