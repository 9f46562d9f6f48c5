"""Planning a product whose b is quantised."""

from collections.abc import Iterator
from typing import ClassVar

from ...core.caching import cached_property
from ...core.counting import ceil_div, round_up
from ...core.dtypes import FLOAT32, UINT8, DType
from ...core.problem import Problem
from ..gemm.macrokernel import ReadingA
from ..gemm.operands import OperandLayout
from ..gemm.plan import GemmPlanner
from ..gemm.register_tile import Reads, step_cycles
from ..gemm.strategies import Feed, Strategies, Strategy
from ..runtime.records import Kernel
from ..target.caches import padded
from ..target.isa import Instruction, Isa
from .activations import QuantiseKernel
from .decode import DecodeKernel, DecodingMicrokernel
from .dynamic import DynamicMicrokernel, passes_in

_DECODE_CYCLES = 1.2  # for a vector of weights
_FEW_ROWS = 2  # whose products take less time than their weights take to come
_FETCHING_STRIPS = 8  # spread over so many, the next block of b comes at memory's own rate


def planner_for(problem: Problem) -> type[GemmPlanner]:
    if not (problem.packing and problem.packing.layout.qblock):
        return GemmPlanner
    return DynamicPlanner if _is_dynamic(problem) else _DecodingPlanner


def _is_dynamic(problem: Problem) -> bool:
    """Whether a is quantised: where that is permitted, and b has levels to multiply."""
    qblock = problem.packing.layout.qblock
    format, length = qblock.scheme.format, qblock.length
    if problem.precision != "int8" or format.is_float:
        return False
    fits = length % 8 == 0 and length <= qblock.longest_for_integers(format)
    return fits and problem.tensors[0].dtype.is_float and problem.types.acc == FLOAT32


class _Decoding(Strategies):
    pack_cycles: ClassVar = {"quantised": 1 + _DECODE_CYCLES}

    def ways_to_read_b(
        self, instruction: Instruction, dtype: DType
    ) -> Iterator[tuple[bool, int, Reads]]:
        """For few rows, decoded in the microkernel's registers; for many, by a packer."""
        if dtype == FLOAT32:
            reads = Reads(0.5, _DECODE_CYCLES, spare=4, widest=4)
            yield False, self.streamed(self.problem.packing.block_k), reads
        yield from super().ways_to_read_b(instruction, dtype)

    def streamed(self, block_k: int) -> int:
        """As many blocks of quantised b as leave all of a in the level-2 cache."""
        return block_k * max(1, min(16, self.caches.level2 // 2 // (4 * self.m * block_k)))


class _Dynamic(_Decoding):
    @classmethod
    def all(cls, isa: Isa, problem: Problem, prunes: bool = False) -> Iterator[Strategy]:
        """There is one way only, or a row's bits would depend on M."""
        yield cls(isa, problem.simplified(), False).dynamic()

    def dynamic(self) -> Strategy:
        """Integer accumulators for each block, of a quantised to 8 bits and the levels of b."""
        isa, m, k, qblock = self.isa, self.m, self.k, self.b.qblock
        k = round_up(k, qblock.length)
        reduced_range = self.problem.packing.weights.reduced_range
        instruction = isa.instruction_for_levels(qblock.scheme.format.middle, reduced_range)
        vectors = ceil_div(self.n, qblock.width)
        # Narrow codes are fetched ahead by the microkernel, and memory serves one panel best.
        bits = qblock.scheme.format.bits
        widest = 1 if bits < 8 and m <= _FEW_ROWS else 4
        reads = Reads(1.5, 0.3 + 0.6 * (bits in (5, 6)), widest=widest)
        tile = self.tile(instruction, m, qblock.width, reads)
        left = Feed(
            self.a, instruction.operand, True, 8 * k / qblock.length + 2.5 * k / qblock.width
        )
        # Even for many rows, a block is as long as leaves a strip of a in the level-1 cache.
        unit, strip = self.problem.packing.block_k, tile.rows * instruction.operand.size
        block_k = max(self.streamed(unit), min(4, self.caches.level1 // (3 * strip * unit)) * unit)
        cycles = k / instruction.depth * step_cycles(instruction, m, vectors, tile, reads)
        cycles += 3 * m * vectors * k / qblock.length + self.overhead(block_k, m, vectors, tile, 3)
        right = Feed(self.b, UINT8, False, 0)
        return self.strategy(instruction, False, tile, qblock.width, left, right, block_k, cycles)


class _DecodingPlanner(GemmPlanner):
    strategies: type[Strategies] = _Decoding

    @staticmethod
    def b_packer(layout: OperandLayout, dtype: DType, lanes: int, depth: int) -> Kernel:
        return DecodeKernel(layout.qblock, dtype)

    def microkernel(
        self,
        a_step: int | None,
        b: OperandLayout,
        acc: DType,
        prefetch: int,
        rows: int,
        columns: int,
    ) -> Kernel:
        if not b.qblock:
            return super().microkernel(a_step, b, acc, prefetch, rows, columns)
        vectors, ragged = ceil_div(columns, self.lanes), columns % self.lanes > 0
        return DecodingMicrokernel(b.qblock, rows, vectors, a_step, acc, ragged, self.indirect)

    @property
    def name(self) -> str:
        return "microkernel" if self.strategy.b.packed else "decoding microkernel"

    def packs(self, name: str, feed: Feed) -> str:
        decoded = f"{name}, decoded to {feed.dtype.name}"
        return decoded if feed.layout.qblock else super().packs(name, feed)


class DynamicPlanner(_DecodingPlanner):
    strategies = _Dynamic

    @property
    def indirect(self) -> bool:
        return False  # im2col's rows are quantised in their turn

    def place_a(self) -> tuple[ReadingA, int | None, tuple[int, int, int]]:
        reading, _, (strip, _, _) = super().place_a()
        return reading, None, (strip, 0, self.quantiser.block_bytes)

    def a_packer(self) -> tuple[Kernel, int, int]:
        kernel = self.quantiser
        return (
            kernel,
            kernel.rows,
            padded(ceil_div(self.block_k, kernel.length) * kernel.block_bytes),
        )

    def fetch_ahead(self, b_vector: int) -> tuple[int, tuple[int, int, int, int]]:
        """Each of the first strips fetches its part of every panel in the next block of b."""
        strategy, qblock = self.strategy, self.strategy.b.layout.qblock
        rows = min(self.partition.rows, self.problem.m)
        if rows <= strategy.tile_rows or self.band > 1:
            return 0, (0, 0, 0, 0)
        rows = 2 * rows // 3 + 1 if self.problem.rows_vary else rows  # fewer may come
        strips = min(ceil_div(rows, strategy.tile_rows), _FETCHING_STRIPS)
        passes = passes_in(qblock, strategy.instruction)
        share = ceil_div(qblock.size, passes * strips)
        blocks = ceil_div(min(self.block_k, self.problem.k), qblock.length)
        tile = b_vector * strategy.tile_columns // self.lanes
        return 0, (strips, blocks * passes * share, tile, share)

    @cached_property
    def quantiser(self) -> QuantiseKernel:
        strategy, qblock = self.strategy, self.strategy.b.layout.qblock
        instruction, indirect = strategy.instruction, bool(self.problem.window)
        layout = OperandLayout(FLOAT32, "k") if indirect else strategy.a.layout
        middle = qblock.scheme.format.middle % (128 if instruction.signs == "same" else 256)
        return QuantiseKernel(
            layout, instruction, qblock.length, strategy.tile_rows, middle, indirect
        )

    def microkernel(
        self,
        a_step: int | None,
        b: OperandLayout,
        acc: DType,
        prefetch: int,
        rows: int,
        columns: int,
    ) -> Kernel:
        vectors, ragged = ceil_div(columns, self.lanes), columns % self.lanes > 0
        # One row of bytes is so little work that a CPU's own prefetcher keeps up.
        streams = self.problem.m <= self.strategy.tile_rows and (
            rows > 1 or b.qblock.scheme.format.bits < 8
        )
        return DynamicMicrokernel(
            self.strategy.instruction, b.qblock, rows, vectors, acc, ragged, streams
        )

    @property
    def name(self) -> str:
        return "int8 microkernel"

    def packs(self, name: str, feed: Feed) -> str:
        return f"{name}, quantised to int8"
