"""Copying a block of an operand into panels, converted to the type that is multiplied.

`kernel(source, panels, lines, k, line_stride, k_stride, panel_stride)` pads K with zeros to a
whole step, and gives 1 if it watches for overflow and saw one.
"""

import math
from typing import NamedTuple

from ...core.dtypes import FLOAT32, FLOAT64, DType
from ...jit.convert import convert
from ...jit.ir import BIT, I64, POINTER, Function, Module, Type, Value, Variable
from ..grid import runs, take
from ..target.isa import Isa
from ..target.vectors import transpose
from .operands import OperandLayout, Reader

_ROWS_AT_ONCE = 8  # streams to read together: enough to keep memory busy, and to fill whole lines


class PackKernel(NamedTuple):
    """Converts a block of an operand to panels. A width of 1 gives plain lines along K."""

    source: OperandLayout
    dtype: DType
    width: int
    depth: int
    shift: bool = False  # moves bytes by 128, from one signedness to the other
    watch: bool = False  # reports a finite value that became infinite
    shuffled: bool = False  # whether a table, in place of K's stride, says where each step goes

    def generate(self, module: Module, isa: Isa) -> None:
        packer = Packer(module, isa, self)
        if self.width == 1 and self.source.order != "panels" and not self.shuffled:
            packer.copy_lines()
        elif self.source.folded == "any":
            packer.gather_steps()
        elif self.source.order == "k":
            packer.transpose_lines()
        else:
            packer.copy_steps()
        packer.function.give(packer.overflowed.value.to(I64))


class Packer:
    def __init__(self, module: Module, isa: Isa, spec: PackKernel) -> None:
        self.isa, self.spec = isa, spec
        self.function = Function(module, "kernel", I64, POINTER, POINTER, *[I64] * 5)
        self.source, self.panels, self.lines, self.k, *strides = self.function.arguments
        self.line_stride, self.k_stride, self.panel_stride = strides
        self.reader = Reader(isa, spec.source, self.line_stride, self.k_stride)
        self.step_bytes = spec.width * spec.depth * spec.dtype.size
        self.overflowed = Variable(self.function.constant(0, BIT))

    def converted(self, stored: Value) -> Value:
        isa, old, new = self.isa, self.spec.source.dtype, self.spec.dtype
        vector = convert(isa, stored, old, new)
        if self.spec.watch:
            before = convert(isa, stored, old, FLOAT64 if old == FLOAT64 else FLOAT32)
            after = convert(isa, vector, new, FLOAT32)
            grew = (abs(before) < math.inf) & abs(after).equals(math.inf)
            self.overflowed.value |= grew.any()
        return vector ^ 0x80 if self.spec.shift else vector

    def along_k(self, line: Value, k: Value, lanes: int, count: Value | None) -> Value:
        return self.converted(self.reader.along_k(line, k, lanes, count))

    def copy_lines(self) -> None:
        """Each line stays a line. The last vector is stored whole, into the line's padding."""
        function, source, size = self.function, self.spec.source, self.spec.dtype.size
        lanes = self.isa.lanes(self.spec.dtype)
        if source.order != "k" or source.folded == "any":  # each lane is loaded by itself
            lanes = min(lanes, 8)
        whole = self.k & -lanes
        with function.loop(0, self.lines) as i:
            line, copy = self.reader.line(self.source, i), self.panels + i * self.panel_stride
            with function.loop(0, whole, lanes) as k:
                if source.order == "k" and not source.folded:
                    (line + (self.line_stride * _ROWS_AT_ONCE + k * source.dtype.size)).prefetch(2)
                (copy + k * size).store(self.along_k(line, k, lanes, None))
            with function.when(whole < self.k):
                (copy + whole * size).store(self.along_k(line, whole, lanes, self.k - whole))

    def panel_from(self, first: Value) -> tuple[list[Value], Value]:
        """Its lines, and where it goes. The last panel repeats its last line, whose further sums
        are never stored."""
        indices = [(first + i).at_most(self.lines - 1) for i in range(self.spec.width)]
        lines = [self.reader.line(self.source, index) for index in indices]
        return lines, self.panels + first // self.spec.width * self.panel_stride

    def gather_steps(self) -> None:
        """For a folded operand. If its lines lie near each other, a few steps go at a time."""
        function, width, depth = self.function, self.spec.width, self.spec.depth
        steps, end = (self.k + (depth - 1)) // depth, self.k if depth > 1 else None
        together = 2 * _ROWS_AT_ONCE if self.spec.source.order == "lines" else steps
        with function.loop(0, steps, together) as start, function.loop(0, self.lines, width) as at:
            lines, panel = self.panel_from(at)
            with function.loop(start, (start + together).at_most(steps)) as step:
                vector = self.reader.step(lines, step, width, depth, None, end)
                (panel + step * self.step_bytes).store(self.converted(vector))

    def transpose_lines(self) -> None:
        """For lines that run along K: squares of `width` lines by `width` steps are transposed."""
        function = self.function
        dtype = self.spec.dtype
        width = self.spec.width
        depth = self.spec.depth
        span, unit = width * depth, Type("c" if dtype.kind == "c" else "u", 8 * dtype.size * depth)
        whole = self.k & -span
        with function.loop(0, self.lines, width) as first:
            lines, panel = self.panel_from(first)

            def square(k: Value, count: Value | None) -> list[Value]:
                return transpose([self.along_k(at, k, span, count).view(unit) for at in lines])

            def place(step: Value) -> Value:
                if self.spec.shuffled:
                    return panel + (self.k_stride.to(POINTER) + step * 8).load()
                return panel + step * self.step_bytes

            with function.loop(0, whole, span) as k:
                for i, step in enumerate(square(k, None)):
                    place(k // depth + i).store(step)
            with function.when(whole < self.k):
                for i, step in enumerate(square(whole, self.k - whole)):
                    with function.when(whole + i * depth < self.k):
                        place(whole // depth + i).store(step)

    def copy_steps(self) -> None:
        """For lines that lie side by side, and for any other order by gathering them."""
        function, reader, source = self.function, self.reader, self.spec.source
        width, depth = self.spec.width, self.spec.depth

        def copy(panel: Value, step: Value, count: Value | None, k: Value | None = None) -> None:
            line = reader.line(self.source, panel * width)
            vector = self.converted(reader.step(line, step, width, depth, count, k))
            (self.panels + panel * self.panel_stride + step * self.step_bytes).store(vector)

        steps = (self.k + (depth - 1)) // depth
        if source.order == "panels":
            panels = (self.lines + (width - 1)) // width
            with function.loop(0, panels) as panel, function.loop(0, steps) as step:
                copy(panel, step, None, self.k)
            return

        together = _ROWS_AT_ONCE // depth if source.order == "lines" else 1
        grouped, whole = self.k // depth & -together, self.lines // width
        end = self.k if depth > 1 else None  # the last step may be only partly there
        with function.loop(0, grouped, together) as step, function.loop(0, whole) as panel:
            for i in range(together):
                copy(panel, step + i, None)
        with function.loop(grouped, steps) as step, function.loop(0, whole) as panel:
            copy(panel, step, None, end)
        with function.when(whole * width < self.lines), function.loop(0, steps) as step:
            copy(whole, step, self.lines - whole * width, end)


def folded_strides(folds: Value, table: Value, *ranges: Value) -> tuple[Value, Value]:
    """What a packer takes as a folded operand's strides: two tables of offsets, made at `table`.

    `folds` is a `folds_table`. `ranges` are a first line and their count, and the same along K.
    """
    function, (line, lines, k, depth) = folds.function, ranges
    if "offsets" not in function.module.functions:
        _generate_offsets(function.module)
    rest = function.call(POINTER, "offsets", folds, line, lines, table)
    function.call(POINTER, "offsets", rest, k, depth, table + lines * 8)
    return table.to(I64), (table + lines * 8).to(I64)


def _generate_offsets(module: Module) -> None:
    """`offsets(parts, first, count, table)` tabulates a folded axis, and gives what follows it."""
    function = Function(module, "offsets", POINTER, POINTER, I64, I64, POINTER)
    parts, first, count, table = function.arguments
    end, size, stride = parts + (parts.load() * 16 + 8), (parts + 8).load(), (parts + 16).load()
    with runs(first, count, size) as (start, length):
        offset, rest = Variable(first.like(0)), Variable(start)
        with function.loop(0, parts.load() * 16, 16) as at:
            offset.value += take(rest, (parts + 8 + at).load()) * (parts + 16 + at).load()
        with function.loop(0, length) as i:
            (table + (start - first + i) * 8).store(offset.value + i * stride)
    function.give(end)
