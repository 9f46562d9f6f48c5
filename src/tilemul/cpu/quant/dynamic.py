"""The microkernel for `precision="int8"`: quantised a times the weights' levels, as integers."""

from typing import NamedTuple

from ...core.dtypes import DType
from ...jit.convert import element_of
from ...jit.ir import F32, I16, I32, U8, U16, Module, Value, Variable
from ..epilogue import EpilogueKernel
from ..gemm.microkernel import Band, apart, update
from ..target.caches import CACHE_LINE
from ..target.instructions import zero_acc
from ..target.isa import Instruction, Isa
from .activations import CODES, CORRECTIONS, SCALES, SUMS
from .block import BlockReader, QuantBlock
from .decode import blocks_of_k, fetch, stream_ahead


class DynamicMicrokernel(NamedTuple):
    """Integer accumulators take the registers. After each block they are scaled, and added to the
    totals, which wait on the stack."""

    instruction: Instruction
    qblock: QuantBlock
    rows: int
    vectors: int
    acc: DType
    ragged: bool
    streams: bool  # whether b is read only once, and so is fetched just ahead of its use
    epilogue: EpilogueKernel | None = None

    def generate(self, module: Module, isa: Isa) -> None:
        band = Band(module, isa, self.acc, epilogue=self.epilogue)
        function, qblock, count = band.function, self.qblock, self.rows * self.vectors
        real, passes = F32.vector(qblock.width), passes_in(qblock, self.instruction)
        zeros, stack = (function.reserve(real, count, isa.vector).pinned() for _ in range(2))
        for i in range(count):
            (zeros + i * isa.vector).store(function.constant(0, real))

        with band.tiles(self.rows, self.vectors * qblock.width) as (a_rows, b, result, ahead):
            band.fetch_acc(result, self.rows, self.vectors * qblock.width)
            with blocks_of_k(band, qblock) as (first, k, continued):
                index, earlier = Variable(first), Variable(zeros)
                end = first + (k + (qblock.length - 1)) // qblock.length
                totals = [Variable(function.constant(0, real)) for _ in range(count)]
                with function.when(k > 0), function.repeat() as leave_if:
                    a = (a_rows[0] + index.value * band.a_step).pinned()
                    at = index.value * qblock.size
                    panels = apart(b + at, band.b_vector, self.vectors)
                    blocks = [BlockReader(isa, qblock, panel) for panel in panels]
                    later = ahead + index.value * passes * band.ahead_pass
                    if self.streams:
                        later = stream_ahead(band, qblock, b, index.value)
                    acc = self._multiply(
                        band, a, blocks, later, band.k - index.value * qblock.length
                    )
                    self._scale(a, blocks, acc, earlier.value, totals)
                    index.value += 1
                    leave_if(index.value >= end)
                    for i, total in enumerate(totals):
                        (stack + i * isa.vector).store(total.value)
                    earlier.value = stack
                rows = [totals[i : i + self.vectors] for i in range(0, count, self.vectors)]
                band.keep_vectors(
                    result, [[x.value for x in row] for row in rows], self.ragged, continued
                )

    def _multiply(
        self, band: Band, a: Value, b: list[BlockReader], ahead: Value, left: Value
    ) -> list[list[Variable]]:
        """One block, or what is `left` of K. Accumulators start from zero, which is free."""
        function, qblock, instruction = band.function, self.qblock, self.instruction
        operand = instruction.operand
        zero = zero_acc(band.isa, instruction, function)
        acc = [[Variable(zero) for _ in b] for _ in range(self.rows)]

        def step(pair: Value, second: int, odd: int) -> None:
            """Of eight along K, a half as bytes or a quarter as words."""

            def from_a(row: int) -> Value:
                at = CODES + (row * qblock.length + 4 * second) * operand.size + 4 * odd
                codes = _spread(a + (pair * (8 * operand.size) + at), qblock.width)
                return codes.view(U8 if instruction.reduced_range else element_of(operand))

            def from_b(i: int) -> Value:
                levels = b[i].levels(pair, second)
                if instruction.signs == "same" or instruction.reduced_range:  # as signed bytes
                    return (levels ^ qblock.scheme.format.middle & 128).to(element_of(operand))
                if operand.size == 1:
                    return levels
                return (levels.view(U16) >> 8 if odd else levels.view(U16) & 0xFF).to(I16)

            update(instruction, acc, from_a, from_b)

        passes = passes_in(qblock, instruction)
        together, share = qblock.pairs // passes, qblock.size // passes
        needed = ((left + (8 * together - 1)) // (8 * together)).at_most(passes)
        with function.loop(0, needed) if passes > 1 else function.turns(1) as turn:
            if self.streams:
                fetch(band, ahead + turn * share, len(b), share)
            else:
                with function.loop(0, band.ahead_pass, CACHE_LINE) as line:
                    for i in range(len(b)):
                        (ahead + (turn * band.ahead_pass + line + band.b_vector * i)).prefetch(2)
            for i in range(together):
                for second in (0, 1):
                    for odd in range(operand.size):
                        step(turn * together + i, second, odd)
        return acc

    def _scale(
        self,
        a: Value,
        b: list[BlockReader],
        acc: list[list[Variable]],
        earlier: Value,
        totals: list[Variable],
    ) -> None:
        isa, width = b[0].isa, self.qblock.width
        fields = [self._factors(block) for block in b]
        shifts = [block.sums() * -128 for block in b if self.instruction.reduced_range]
        for row in range(self.rows):
            a_scale, correction, codes = (
                _spread(a + (field + 4 * row), width) for field in (SCALES, CORRECTIONS, SUMS)
            )
            for i, (scale, zero, offset) in enumerate(fields):
                a_scale, codes, place = a_scale.view(F32), codes.view(F32), row * len(b) + i
                whole = acc[row][i].value
                whole += shifts[i] if shifts else correction.view(whole.type)
                if self.instruction.in_halves:
                    whole = _add_halves(isa, whole)
                x = whole.to(F32) if zero is None else codes.times_plus(zero, whole.to(F32))
                total = (earlier + place * isa.vector).load(x.type)
                if offset is None:  # the scales meet first, or a huge weight would overflow alone
                    total = x.times_plus(scale * a_scale, total)
                else:
                    total = x.times_plus(scale, codes * offset).times_plus(a_scale, total)
                totals[place].value = total.pinned()

    def _factors(self, block: BlockReader) -> tuple[Value, Value | None, Value | None]:
        """The scale; and what a's sum of codes is multiplied by, before or after that."""
        scheme, scale = self.qblock.scheme, block.field("scales")
        if scheme.has("offsets"):
            return scale, None, scale.times_plus(scheme.format.middle, block.field("offsets"))
        return scale, -block.field("zero_points") if scheme.has("zero_points") else None, None


def passes_in(qblock: QuantBlock, instruction: Instruction) -> int:
    """Of the microkernel's loop, for one block. Each has up to eight steps."""
    together = next(n for n in (4 // instruction.operand.size, 2, 1) if qblock.pairs % n == 0)
    return qblock.pairs // together


def _spread(address: Value, lanes: int) -> Value:
    return address.load(I32).splat(lanes)


def _add_halves(isa: Isa, halves: Value) -> Value:
    if name := isa.instruction_for_levels(128).intrinsic:  # the one on words
        whole = I32.vector(halves.type.lanes // 2)
        return halves.function.call(whole, f"llvm.{name}", halves, halves.like(1))
    return (halves.view(I32) >> 16) + ((halves.view(I32) << 16) >> 16)
