"""How an operand lies in memory, and reading vectors of it."""

import math
from itertools import chain
from typing import Any, NamedTuple

from ...core.counting import even_share
from ...core.dtypes import DType
from ...core.problem import Matrices
from ...jit.convert import element_of
from ...jit.ir import POINTER, Type, Value
from ..target.isa import Instruction, Isa
from ..target.vectors import gather, in_order, interleave, load, pick

# Of each row of a: enough to pay for a tile's store, while a strip stays in the level-1 cache.
_BLOCK_BYTES = 2048


UNROLL = 4  # steps along K in one pass of a microkernel's loop


class OperandLayout(NamedTuple):
    """How an operand lies in memory. Its *lines* are the rows of a, or the columns of b.

    `order` is "lines" if neighbouring lines are neighbours in memory, "k" if neighbours along K
    are, "strided" if neither, and "panels" for [line / width][k / depth][width][depth].
    """

    dtype: DType
    order: str
    byte_swapped: bool = False
    width: int = 1
    depth: int = 1
    qblock: Any = None  # the `QuantBlock` of the order "quantised", which only `quant` reads
    # If lines and K are folded, tables give their offsets, and `order` only says which is the
    # nearer. "runs" promises that each vector along it is contiguous; "any" promises nothing.
    folded: str = ""


def block_of_k(k: int, instruction: Instruction, times: int = 1) -> int:
    most = times * _BLOCK_BYTES // instruction.operand.part.size
    return even_share(k, most, max(UNROLL, instruction.height) * instruction.depth)


def layout_of_operand(isa: Isa, operand: Matrices, lines: int, k: int) -> OperandLayout:
    """Classifies the layout of a, or of b's transpose. The stride along an axis of one element
    says nothing."""
    dtype, byte_swapped, _, line_stride, k_stride = operand[:5]
    if operand.folds:
        (count, stride), order = min(
            ((operand.folds[1][-1], "k"), (operand.folds[0][-1], "lines")),
            key=lambda part: abs(part[0][1]) or math.inf,
        )
        whole = stride == dtype.size and count % isa.lanes(dtype) == 0 and order == "k"
        return OperandLayout(dtype, order, byte_swapped, folded="runs" if whole else "any")
    if lines > 1 and line_stride == dtype.size:
        order = "lines"
    elif k <= 1 or k_stride == dtype.size:
        order = "k"
    else:
        order = "lines" if lines == 1 else "strided"
    return OperandLayout(dtype, order, byte_swapped)


def folds_table(operand: Matrices) -> list[int]:
    """For its rows and then its columns: how many parts, and each one's size and stride from the
    innermost."""
    assert operand.folds
    return [x for axis in operand.folds for x in (len(axis), *chain(*reversed(axis)))]


def _entry(table: Value, index: Value) -> Value:
    return (table.to(POINTER) + index * 8).load()


class Reader:
    """Reads a step along K for a vector of lines. It feeds microkernels and packers."""

    def __init__(
        self, isa: Isa, layout: OperandLayout, line_stride: Value, k_stride: Value
    ) -> None:
        self.isa, self.layout, self.element = isa, layout, element_of(layout.dtype)
        self.line_stride, self.k_stride = line_stride, k_stride

    def line(self, start: Value, index: Value) -> Value:
        """The address of a line. In panels, `line_stride` is from one panel to the next."""
        if self.layout.folded:  # the strides are then the addresses of tables
            return start + _entry(self.line_stride, index)
        width, unit = self.layout.width, self.layout.depth * self.layout.dtype.size
        return start + (index // width * self.line_stride + index % width * unit)

    def along_k(self, line: Value, k: Value, lanes: int, count: Value | None) -> Value:
        """One line's elements from `k` on."""
        layout, type = self.layout, self.element.vector(lanes)
        if layout.folded == "any":
            stored = pick(lambda lane: line + _entry(self.k_stride, k + lane), type, count)
        elif layout.folded:
            stored = load(self.isa, line + _entry(self.k_stride, k), type, count)
        elif layout.order == "k":
            stored = load(self.isa, line + k * layout.dtype.size, type, count)
        else:
            stored = gather(line + k * self.k_stride, self.k_stride, type, count)
        return in_order(stored, layout.byte_swapped)

    def step(
        self,
        line: Value | list[Value],
        step: Value,
        lanes: int,
        depth: int,
        count: Value | None = None,
        k: Value | None = None,
    ) -> Value:
        """[lanes][depth] elements as stored; zeros past `count` lines, or from `k` on.
        `line` is the first one's address, or each one's if the layout is folded."""
        if isinstance(line, Value) and self.layout.order == "panels" and self.layout.depth >= depth:
            return self._from_panel(line, step, lanes, depth)
        vectors = []
        for index in (step * depth + i for i in range(depth)):
            if k is None:
                vectors.append(self._across(line, index, lanes, count))
            else:
                vector = self._across(line, index.at_most(k - 1), lanes, count)
                vectors.append((index < k).select(vector, 0))
        return interleave(vectors)

    def _across(
        self, line: Value | list[Value], index: Value, lanes: int, count: Value | None
    ) -> Value:
        type = self.element.vector(lanes)
        if isinstance(line, list):
            offset = _entry(self.k_stride, index)
            elements = [(each + offset).load(self.element) for each in line]
            return in_order(index.function.vector(elements), self.layout.byte_swapped)
        if self.layout.order == "panels":  # which are shallower than is asked for
            return self._from_panel(line, index, lanes, 1)
        address = line + self.k_stride * index
        if self.layout.order == "lines":
            return in_order(load(self.isa, address, type, count), self.layout.byte_swapped)
        return in_order(gather(address, self.line_stride, type, count), self.layout.byte_swapped)

    def _from_panel(self, line: Value, step: Value, lanes: int, depth: int) -> Value:
        """Panels are padded with zeros to a whole step, which may be deeper than is asked for."""
        dtype, width, stored = self.layout.dtype, self.layout.width, self.layout.depth
        steps = stored // depth
        address = line + step // steps * (width * stored * dtype.size)
        vector = address.load(self.element.vector(lanes * stored))
        if steps == 1:
            return vector
        whole, part = (Type("u", self.element.bits * n) for n in (stored, depth))
        return (
            (vector.view(whole) >> (step % steps * part.bits).to(whole)).to(part).view(self.element)
        )
