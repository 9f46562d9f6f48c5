"""Quantising a to 8 bits, for `precision="int8"`: each row has a scale for each block along K.

Quantised a lies as [strip of rows][block], so a microkernel reads it through one pointer. A block
begins with three fields, each with room for the tallest strip: the rows' scales; the corrections,
which take off the middle that the weights' levels carry; and the sums of the codes, for zero points
and offsets. Each row's codes follow, as bytes or as words in the order 0, 2, 1, 3.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from ...core.counting import round_up
from ...core.dtypes import FLOAT32
from ...jit.convert import element_of
from ...jit.ir import F32, I32, POINTER, Module, Value, Variable
from ..gemm.operands import OperandLayout
from ..gemm.pack import Packer, PackKernel
from ..gemm.register_tile import MAX_SIDE
from ..target.caches import CACHE_LINE
from ..target.isa import Instruction, Isa
from ..target.vectors import fold_lanes

SCALES, CORRECTIONS, SUMS = range(0, 12 * MAX_SIDE, 4 * MAX_SIDE)  # bytes into a block
CODES = round_up(12 * MAX_SIDE, CACHE_LINE)
_LEAST_SIZE = 1e-36  # 127 over a smaller one would overflow
_ROUNDER = 1.5 * 2.0**23  # adding it leaves the nearest integer in a float's low bits


class QuantiseKernel(NamedTuple):
    """A packer. NaN or infinity becomes its block's scale, and so fills the result's row."""

    source: OperandLayout
    instruction: Instruction
    length: int  # of a block
    rows: int  # of a strip
    middle: int
    indirect: bool  # whether a is a table of its rows' addresses, and their stride an offset

    @property
    def block_bytes(self) -> int:
        return CODES + self.rows * self.length * self.instruction.operand.size

    def generate(self, module: Module, isa: Isa) -> None:
        packer = Packer(module, isa, PackKernel(self.source, FLOAT32, self.rows, 1))
        function, length = packer.function, self.length
        lanes = 16 if length % 16 == 0 and isa.vector >= 64 else 8
        staged = function.reserve(F32, self.rows * length, isa.vector)
        is_ready = self.source == OperandLayout(FLOAT32, "k")

        def line(row: Value) -> Value:
            row = row.at_most(packer.lines - 1)  # the last strip repeats its last row
            if self.indirect:
                return (packer.source + row * 8).load(POINTER) + packer.line_stride
            return packer.reader.line(packer.source, row)

        def stage(first: Value, k: Value) -> None:
            """As float32, and padded with zeros."""
            with function.loop(0, self.rows) as row:
                source, copy = line(first + row), staged + row * (4 * length)
                count = (packer.k - k).at_most(length)
                with function.loop(0, count & -lanes, lanes) as at:
                    (copy + at * 4).store(packer.along_k(source, k + at, lanes, None))
                with function.loop(count & -lanes, length, lanes) as at:
                    (copy + at * 4).store(function.constant(0, F32.vector(lanes)))
                    with function.when(at < count):
                        (copy + at * 4).store(packer.along_k(source, k + at, lanes, count - at))

        with function.loop(0, packer.lines, self.rows) as first:
            lines = [line(first + row) for row in range(self.rows)] if is_ready else []
            block = Variable(packer.panels + first // self.rows * packer.panel_stride)
            with function.loop(0, packer.k, length) as k:
                in_place = [Variable(x + k * 4) for x in lines]
                copies = [staged + 4 * length * row for row in range(self.rows)]
                with function.when((packer.k - k < length) | (not is_ready)):
                    stage(first, k)
                    for place, copy in zip(in_place, copies, strict=False):
                        place.value = copy
                self._quantise([x.value for x in in_place] or copies, block.value, lanes)
                block.value += self.block_bytes
        function.give(0)

    def _quantise(self, rows: list[Value], block: Value, lanes: int) -> None:
        """One block. The rows share their reductions across lanes, and their division."""
        function, operand, length = block.function, self.instruction.operand, self.length

        def whole(row: Value) -> Value:
            return row.load(F32.vector(length))

        def to_one_vector(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
            parts = [x.shuffle(range(i, i + lanes)) for i in range(0, length, lanes)]
            return reduce(combine, parts)

        def larger(x: Value, y: Value) -> Value:  # as integers, among which NaN is the greatest
            return x.intrinsic("smax", y)

        sizes = [to_one_vector(whole(row).view(I32) & 0x7FFFFFFF, larger) for row in rows]
        largest = fold_lanes(sizes, larger).view(F32)
        size = largest.at_least(_LEAST_SIZE)
        # A block of zeros, such as padding, must not get a subnormal scale: those multiply slowly.
        (block + SCALES).store(largest.equals(0).select(0, size) * (1 / 127))
        inverses = function.reserve(size.type)
        inverses.store(127 / size)
        inverses = inverses.pinned()  # so that loads broadcast them

        sums, rounder = [], function.constant(_ROUNDER + 128 * self.instruction.reduced_range, F32)
        for i, row in enumerate(rows):
            for at in range(0, 4 * length, CACHE_LINE):
                (row + (4 * length + at)).prefetch()
            codes = whole(row).times_plus((inverses + 4 * i).load(F32), rounder).view(I32)
            # The first two of each four are summed in a lane's low half, and the others above.
            total = to_one_vector(codes, operator.add) - rounder.view(I32) * (length // lanes)
            sums.append(total << ((function.lane_numbers(lanes) & 2) << 3))
            if operand.size == 2:
                codes = codes.shuffle(i & ~3 | (0, 2, 1, 3)[i & 3] for i in range(length))
            (block + (CODES + i * length * operand.size)).store(codes.to(element_of(operand)))

        if self.instruction.reduced_range:  # a is unsigned, and the weights hold the correction
            return
        both = fold_lanes(sums, operator.add)
        low = (both << 16) >> 16
        high = (both - low) >> 16
        (block + SUMS).store((low + high).to(F32))
        if self.instruction.in_halves:
            correction = (low * -self.middle) & 0xFFFF | (high * -self.middle) << 16
        else:
            correction = (low + high) * -self.middle
        (block + CORRECTIONS).store(correction)
