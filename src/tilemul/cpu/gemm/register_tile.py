"""Choosing a register tile, and counting the cycles of a result that is covered with it."""

from functools import lru_cache
from typing import NamedTuple

from ...core.counting import ceil_div, round_up
from ..target.isa import Instruction, Isa

MAX_SIDE = 8  # each row of a, and each vector of b, takes a general register
_LOADS_A_CYCLE = 1.8  # two at best
MANY = 840  # stands for any long side: every tile divides it


class RegisterTile(NamedTuple):
    rows: int
    vectors: int


class Reads(NamedTuple):
    """What a vector of b costs each strip that reads it."""

    loads: float = 1  # more where it may straddle two cache lines
    decode: float = 0  # cycles of arithmetic
    spare: int = 0  # registers
    widest: int = MAX_SIDE  # vectors in a tile


def rung_of(rows: int) -> int:
    """The rows to plan for, where their number varies. Those that one strip might hold have rungs
    of their own. Then there are two to an octave."""
    return rows if rows <= MAX_SIDE else round_up(rows, 1 << (rows - 1).bit_length() - 2)


def best_tile(
    isa: Isa,
    instruction: Instruction,
    rows: int,
    vectors: int,
    reads: Reads,
    wanted: tuple[float | None, float | None] = (None, None),
) -> RegisterTile:
    """Of the tiles that fit the registers, the nearest to what is `wanted`, then the fastest."""
    if instruction.has_tile_registers:  # two of each operand's, around four of accumulators
        return RegisterTile(min(rows, 2 * instruction.height), min(vectors, 2))
    rows, vectors = rows if rows <= 96 else MANY, vectors if vectors <= 48 else MANY
    return _best_tile(isa.registers, instruction, rows, vectors, reads, wanted)


@lru_cache(4096)
def _best_tile(
    registers: int,
    instruction: Instruction,
    rows: int,
    vectors: int,
    reads: Reads,
    wanted: tuple[float | None, float | None],
) -> RegisterTile:
    # Besides the accumulators: the shorter side, the passing vector, and a product on its way to an
    # add.
    free = registers - reads.spare - (1 if instruction.accumulates else 2)
    free -= instruction.reduced_range  # for the ones that add pairs up
    free += instruction.acc.kind == "c"  # whose shorter side needs only half of its share

    tiles = [
        (height, width)
        for height in range(1, min(rows, MAX_SIDE) + 1)
        for width in range(1, min(vectors, reads.widest) + 1)
        if (height * width + min(height, width) * instruction.height) * instruction.registers
        <= free
    ]
    if any(wanted):
        off = [
            sum(abs(x / asked - 1) for x, asked in zip(tile, wanted, strict=True) if asked)
            for tile in tiles
        ]
        tiles = [tile for tile, distance in zip(tiles, off, strict=True) if distance == min(off)]
    costs = _costs(instruction, reads)
    return RegisterTile(*min(tiles, key=lambda tile: _covering(costs, rows, vectors, *tile)))


def step_cycles(
    instruction: Instruction, rows: int, vectors: int, tile: RegisterTile, reads: Reads
) -> float:
    """For one step along K, over the whole result."""
    if instruction.has_tile_registers:  # which the level-2 cache feeds at two thirds of their rate
        return 1.5 * ceil_div(rows, instruction.height) * vectors
    return _covering(_costs(instruction, reads), rows, vectors, *tile)


@lru_cache(1024)
def least_cycles(instruction: Instruction, reads: Reads) -> float:
    """A floor under `step_cycles` for each accumulator, whatever the tile."""
    if instruction.has_tile_registers:
        return 0
    costs, sides = _costs(instruction, reads), range(1, MAX_SIDE + 1)
    return min(costs[height][width] / (height * width) for height in sides for width in sides)


def _covering(costs: list[list[float]], rows: int, vectors: int, height: int, width: int) -> float:
    (strips, short), (count, narrow) = divmod(rows, height), divmod(vectors, width)
    whole, last = costs[height], costs[short]
    return (
        strips * count * whole[width] + strips * whole[narrow] + count * last[width] + last[narrow]
    )


@lru_cache(1024)
def _costs(instruction: Instruction, reads: Reads) -> list[list[float]]:
    """The cycles of one step of a tile, by its height and width."""

    def cycles(height: int, width: int) -> float:
        rate = instruction.rate / (instruction.height if height % instruction.height else 1)
        arithmetic = height * width / rate + width * reads.decode
        loads = (height * instruction.registers + width * reads.loads) / _LOADS_A_CYCLE
        # No bound is ever quite reached, and b comes from a farther cache than a does.
        friction = 0.15 + 0.03 * height + 0.12 * width
        return max(arithmetic, loads, instruction.latency) + friction if height and width else 0

    return [
        [cycles(height, width) for width in range(MAX_SIDE + 1)] for height in range(MAX_SIDE + 1)
    ]
