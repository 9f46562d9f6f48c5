"""The microkernel on AMX: up to 32 x 32 accumulators in four tile registers, from two of a and two
of b.

Sixteen steps of a panel are just what a tile register of b holds. The last few steps along K go
through zeroed memory on the stack, so nothing is read past an operand's end.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from ...core.dtypes import DType
from ...jit.convert import element_of
from ...jit.ir import I32, U8, U16, Function, Module, Operand, Value, Variable
from ..target.instructions import multiply_add
from ..target.isa import Instruction, Isa
from .microkernel import Band

_ROWS, _BYTES = 16, 64  # of a tile register
_A, _B = 4, 6  # the first register of each operand; accumulators have those before them


class AmxMicrokernel(NamedTuple):
    """a has K contiguous, and b lies in panels."""

    instruction: Instruction
    rows: int
    vectors: int
    a: DType
    b: DType
    acc: DType
    ragged: bool

    def generate(self, module: Module, isa: Isa) -> None:
        _generate(module, isa, self)


class _Registers:
    """The tile registers; or, for an instruction with no intrinsic, a model of them in memory."""

    def __init__(self, function: Function, instruction: Instruction, heights: list[int]) -> None:
        self.function, self.instruction, self.heights = function, instruction, heights
        if not instruction.intrinsic:
            self.memory = function.reserve(U8, 8 * _ROWS * _BYTES, _BYTES)
            return
        settings = function.reserve(U8, _BYTES, _BYTES)
        settings.store(function.constant(0, U8.vector(_BYTES)))
        settings.store(function.constant(1, U8))  # the palette
        for register, rows in enumerate(heights):
            (settings + 16 + 2 * register).store(function.constant(_BYTES * bool(rows), U16))
            (settings + 48 + register).store(function.constant(rows, U8))
        self.do("ldtilecfg", (), settings)

    def do(self, name: str, registers: tuple[int, ...], *others: Operand) -> None:
        if self.instruction.intrinsic:
            numbers = (self.function.constant(register, U8) for register in registers)
            self.function.call(None, f"llvm.x86.{name}", *numbers, *others)

    def model(self, register: int, each: Callable[[Value, Value], None]) -> None:
        """Calls `each(row, its address)`."""
        if not self.instruction.intrinsic:
            with self.function.loop(0, self.heights[register]) as row:
                each(row, self.row(register, row))

    def row(self, register: int, row: Value) -> Value:
        return self.memory + (row + register * _ROWS) * _BYTES

    def clear(self, register: int) -> None:
        self.do("tilezero", (register,))
        self.model(register, lambda _, at: at.store(self.function.constant(0, U8.vector(_BYTES))))

    def load(self, register: int, start: Value, stride: Operand) -> None:
        self.do("tileloadd64", (register,), start, stride)
        self.model(register, lambda i, at: at.store((start + i * stride).load(U8.vector(_BYTES))))

    def store(self, register: int, start: Value) -> None:
        self.do("tilestored64", (register,), start, _BYTES)
        self.model(register, lambda i, at: (start + i * _BYTES).store(at.load(U8.vector(_BYTES))))

    def multiply(self, acc: int, a: int, b: int, spec: AmxMicrokernel) -> None:
        signs = "".join("s" if dtype.kind == "i" else "u" for dtype in (spec.a, spec.b))
        self.do(self.instruction.intrinsic.format(signs), (acc, a, b))

        def row_of_acc(row: Value, at: Value) -> None:
            total = Variable(at.load(element_of(self.instruction.acc).vector(_ROWS)))
            with self.function.loop(0, _ROWS) as step:
                x = (self.row(a, row) + step * 4).load(I32).splat(_ROWS).view(element_of(spec.a))
                y = self.row(b, step).load(U8.vector(_BYTES)).view(element_of(spec.b))
                total.value = multiply_add(self.instruction, total.value, x, y)
            at.store(total.value)

        self.model(acc, row_of_acc)


def _generate(module: Module, isa: Isa, spec: AmxMicrokernel) -> None:
    band = Band(module, isa, spec.acc)
    function, instruction, strides = band.function, spec.instruction, band.strides
    strips = [min(_ROWS, max(0, spec.rows - first)) for first in (0, _ROWS)]
    tiles = _Registers(
        function, instruction, [*(x for x in strips for _ in "01"), *strips, _ROWS, _ROWS]
    )
    pairs = list(product(range(1 + bool(strips[1])), range(spec.vectors)))
    stack = function.reserve(U8, 4 * _ROWS * _BYTES, _BYTES)
    zeros = function.constant(0, U8.vector(_BYTES))
    steps = (band.k + (instruction.depth - 1)) // instruction.depth

    def advance(a: Value, a_row: Operand, b: Value, b_vector: Operand) -> None:
        for i, j in pairs:
            if not j:
                tiles.load(_A + i, a + a_row * (i * _ROWS), a_row)
            if not i:
                tiles.load(_B + j, b + b_vector * j, _BYTES)
            tiles.multiply(2 * i + j, _A + i, _B + j, spec)

    with function.loop(0, band.strips) as strip, function.loop(0, band.count) as tile:
        a = band.a + strip * strides.a_strip
        b = band.b + tile * strides.b_tile
        whole = steps & -_ROWS
        for i, j in pairs:
            tiles.clear(2 * i + j)
        with function.loop(0, whole, _ROWS) as step:
            advance(a + step * 4, strides.a_row, b + step * _BYTES, band.b_vector)
        with function.when(whole < steps):
            with function.loop(0, 4 * _ROWS * _BYTES, _BYTES) as at:
                (stack + at).store(zeros)
            with function.loop(0, steps - whole) as step:
                with function.loop(0, spec.rows) as row:
                    unit = (a + (row * strides.a_row + (whole + step) * 4)).load(I32)
                    (stack + (row * _BYTES + step * 4)).store(unit)
                for j in range(spec.vectors):
                    line = (b + (band.b_vector * j + (whole + step) * _BYTES)).load(zeros.type)
                    (stack + (step + (2 + j) * _ROWS) * _BYTES).store(line)
            advance(stack, _BYTES, stack + 2 * _ROWS * _BYTES, _ROWS * _BYTES)

        for i, j in pairs:
            tiles.store(2 * i + j, stack + (2 * j + i) * _ROWS * _BYTES)
        acc = band.acc + (
            strip * spec.rows * band.acc_row + tile * (spec.vectors * _ROWS * spec.acc.size)
        )
        with function.loop(0, spec.rows) as row:
            places = (stack + (row + 2 * j * _ROWS) * _BYTES for j in range(spec.vectors))
            vectors = [place.load(element_of(instruction.acc).vector(_ROWS)) for place in places]
            band.keep_vectors(acc + row * band.acc_row, [vectors], spec.ragged, band.continued)
    tiles.do("tilerelease", ())


def repeat_on_registers(function: Function, instruction: Instruction, count: int) -> None:
    """As much arithmetic as so many vector instructions would do."""
    operand = instruction.operand
    tiles = _Registers(function, instruction, [_ROWS] * 8)
    types = AmxMicrokernel(instruction, 32, 2, operand, operand, instruction.acc, False)
    with function.loop(0, count, 4 * _ROWS * _ROWS):
        for i, j in product((0, 1), (0, 1)):
            tiles.multiply(2 * i + j, _A + i, _B + j, types)
    tiles.do("tilerelease", ())
