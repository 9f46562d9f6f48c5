"""Dynamic quantisation, for `precision="int8"`: a is quantised to 8 bits block by block, and
multiplied with the weights' levels as integers.

For each block, a row of quantised a holds its codes, as bytes or as words in the order 0, 2, 1, 3;
then its scale; the start of its integer accumulators, which takes off the middle that the levels
carry; and the sum of its codes, for zero points and offsets.
"""

from typing import NamedTuple

from ...core.dtypes import FLOAT32, DType
from ...jit.convert import element_of
from ...jit.ir import F32, I16, I32, U16, Module, Value, Variable
from ..gemm.microkernel import Band, apart, update
from ..gemm.operands import OperandLayout
from ..gemm.pack import Packer, PackKernel
from ..target.isa import Instruction, Isa
from .block import BlockReader, QuantBlock
from .decode import blocks_of_k

_SCALE, _START, _SUM = 0, 4, 8  # bytes after the codes
_LEAST_SIZE = 1e-36  # 127 over a smaller one would overflow
_ROUNDER = 1.5 * 2.0**23  # adding it leaves the nearest integer in a float's low bits


def quantised_block_bytes(instruction: Instruction, length: int) -> int:
    """Of one row of a."""
    return length * instruction.operand.size + 16


class QuantiseKernel(NamedTuple):
    """A packer that quantises a."""

    source: OperandLayout
    instruction: Instruction
    length: int
    middle: int

    def generate(self, module: Module, isa: Isa) -> None:
        _generate_packer(module, isa, self)


class DynamicMicrokernel(NamedTuple):
    instruction: Instruction
    qblock: QuantBlock
    rows: int
    vectors: int
    acc: DType
    ragged: bool

    def generate(self, module: Module, isa: Isa) -> None:
        _generate_microkernel(module, isa, self)


def _generate_packer(module: Module, isa: Isa, spec: QuantiseKernel) -> None:
    """Has a packer's arguments. NaN or infinity becomes the block's scale, and so fills the row."""
    packer = Packer(module, isa, PackKernel(spec.source, FLOAT32, 1, 1))
    function, length, operand = packer.function, spec.length, spec.instruction.operand
    lanes = 16 if length % 16 == 0 and isa.vector >= 64 else 8
    starts, padded = range(0, length, lanes), function.reserve(F32, length)

    def quantise(vectors: list[Value], target: Value) -> None:
        largest, *others = (vector.view(I32) & 0x7FFFFFFF for vector in vectors)
        for other in others:  # as integers, among which NaN is the greatest
            largest = largest.intrinsic("smax", other)
        size = largest.reduce("smax").view(F32).at_least(_LEAST_SIZE)
        inverse, rounder = 127 / size, vectors[0].like(_ROUNDER)
        codes = [x.times_plus(inverse, rounder).view(I32) - rounder.view(I32) for x in vectors]
        for start, vector in zip(starts, codes, strict=True):
            if operand.size == 2:
                vector = vector.shuffle(i & ~3 | (0, 2, 1, 3)[i & 3] for i in range(lanes))
            (target + start * operand.size).store(vector.to(element_of(operand)))

        acc = sum(codes[1:], codes[0])
        while (half := acc.type.lanes // 2) >= 4:
            acc = acc.shuffle(range(half)) + acc.shuffle(range(half, 2 * half))
        halves = acc.shuffle((0, 2)) + acc.shuffle((1, 3))
        total, after = halves.lane(0) + halves.lane(1), target + length * operand.size
        (after + _SCALE).store(size * (1 / 127))
        start_value = (
            (halves * -spec.middle).to(I16) if spec.instruction.in_halves else total * -spec.middle
        )
        (after + _START).store(start_value)
        (after + _SUM).store(total.to(F32))

    with function.loop(0, packer.lines) as i, function.loop(0, packer.k, length) as k:
        line, left = packer.reader.line(packer.source, i), packer.k - k
        target = packer.panels + i * packer.panel_stride
        target += k // length * quantised_block_bytes(spec.instruction, length)
        with function.when(left >= length):
            quantise([packer.along_k(line, k + start, lanes, None) for start in starts], target)
        with function.when(left < length):
            padded.store(function.constant(0, F32.vector(length)))
            with function.loop(0, left, lanes) as at:
                (padded + at * 4).store(packer.along_k(line, k + at, lanes, left - at))
            quantise([(padded + start * 4).load(F32.vector(lanes)) for start in starts], target)
    function.give(0)


def _generate_microkernel(module: Module, isa: Isa, spec: DynamicMicrokernel) -> None:
    """Integer accumulators take the registers. After each block they are scaled, and added on the
    stack."""
    band = Band(module, isa, spec.acc)
    function, qblock, instruction = band.function, spec.qblock, spec.instruction
    width, operand = qblock.width, instruction.operand
    real, a_size = F32.vector(width), quantised_block_bytes(instruction, qblock.length)
    stack = function.reserve(real, spec.rows * spec.vectors, isa.vector).pinned()
    places = [
        [stack + (row * spec.vectors + i) * isa.vector for i in range(spec.vectors)]
        for row in range(spec.rows)
    ]

    def spread(address: Value) -> Value:
        return address.load(I32).splat(width)

    def add_pair(
        a: list[Value], b: list[BlockReader], acc: list[list[Variable]], pair: Value
    ) -> None:
        """Eight steps along K: two instructions on bytes, or four on words."""
        for second, odd in ((second, odd) for second in (0, 1) for odd in range(operand.size)):

            def from_a(row: int, at: int = 4 * (second * operand.size + odd)) -> Value:
                codes = spread(a[row] + (pair * (8 * operand.size) + at))
                return codes.view(element_of(operand))

            def from_b(i: int, second: int = second, odd: int = odd) -> Value:
                levels = b[i].levels(pair, second)
                if instruction.signs == "same":  # so those of 8 bits go without their middle
                    return (levels ^ qblock.scheme.format.middle & 128).to(element_of(operand))
                if operand.size == 1:
                    return levels
                return (levels.view(U16) >> 8 if odd else levels.view(U16) & 0xFF).to(I16)

            update(instruction, acc, from_a, from_b)

    def scale_block(
        after: list[Value], block: BlockReader, acc: list[Variable], places: list[Value]
    ) -> None:
        scheme, scale = qblock.scheme, block.field("scales")
        zero = -block.field("zero_points") if scheme.has("zero_points") else None
        offset = None
        if scheme.has("offsets"):
            offset = scale.times_plus(scheme.format.middle, block.field("offsets"))
        for fields, total, place in zip(after, acc, places, strict=True):
            whole, codes = total.value, spread(fields + _SUM).view(F32)
            if instruction.in_halves:
                whole = _add_halves(isa, whole)
            x = whole.to(F32) if zero is None else codes.times_plus(zero, whole.to(F32))
            a_scale = spread(fields + _SCALE).view(F32)
            if offset is None:  # the scales meet first, or a huge weight would overflow alone
                x = x.times_plus(scale * a_scale, place.load(real))
            else:
                x = x.times_plus(scale, codes * offset).times_plus(a_scale, place.load(real))
            place.store(x.pinned())

    with (
        band.tiles(spec.rows, spec.vectors * width) as (a_rows, b, result, _),
        blocks_of_k(band, qblock) as (first, k, continued),
    ):
        for place in (place for row in places for place in row):
            place.store(function.constant(0, real))
        panels = apart(b, band.b_vector, spec.vectors)
        with function.loop(first, first + (k + (qblock.length - 1)) // qblock.length) as index:
            a = [row + index * a_size for row in a_rows]
            after = [codes + qblock.length * operand.size for codes in a]
            here = [BlockReader(isa, qblock, panel + index * qblock.size) for panel in panels]
            starts = [spread(x + _START).view(I16 if instruction.in_halves else I32) for x in after]
            acc = [[Variable(start) for _ in here] for start in starts]
            together = next(n for n in (4 // operand.size, 2, 1) if qblock.pairs % n == 0)
            with function.turns(qblock.pairs // together) as turn:
                for i in range(together):
                    add_pair(a, here, acc, turn * together + i)
            for i, block in enumerate(here):
                scale_block(after, block, [row[i] for row in acc], [row[i] for row in places])
        band.keep_vectors(
            result, [[x.load(real) for x in row] for row in places], spec.ragged, continued
        )


def _add_halves(isa: Isa, halves: Value) -> Value:
    if name := isa.instruction_for_levels(128).intrinsic:  # the one on words
        whole = I32.vector(halves.type.lanes // 2)
        return halves.function.call(whole, f"llvm.{name}", halves, halves.like(1))
    return (halves.view(I32) >> 16) + ((halves.view(I32) << 16) >> 16)
