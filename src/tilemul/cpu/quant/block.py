"""A quantisation block: a run along K, within one group, of a panel's columns.

It holds a vector for each of the scheme's fields, then the codes in words: a word has four steps'
bytes for one column, side by side as byte instructions take them. Under 8 bits, a byte's two
nibbles lie four apart along K, and one more word holds the block's higher bits. float8 is never
multiplied as bytes, and lies [k][column].

A scheme that limits pairs has one more field, each column's sum of levels. Where `vpmaddubsw`
multiplies them, they are its signed operand; a is then shifted by 128, and the sums take that off.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import FLOAT32, INT16
from ...core.formats import Format, Scheme
from ...jit.convert import E4M3_AS_FLOAT16, convert, e4m3_over_256, element_of
from ...jit.ir import F32, I16, I32, U8, U32, Value
from ..target.isa import Isa


class QuantBlock(NamedTuple):
    scheme: Scheme
    width: int
    length: int  # along K
    signed: bool = False  # whether bytes are the levels themselves, without the middle

    @property
    def pairs(self) -> int:
        """Of steps of four along K."""
        return ceil_div(self.length, 8)

    @property
    def words(self) -> int:
        bits = self.scheme.format.bits
        return 2 * self.pairs if bits == 8 else self.pairs + (bits > 4)

    @property
    def size(self) -> int:
        return self.offset("codes") + 4 * self.words * self.width

    def offset(self, name: str) -> int:
        """Of a field, or of the codes, which come last."""
        sums = [("sums", INT16)] * self.scheme.limits_pairs
        before = takewhile(lambda field: field[0] != name, [*self.scheme.fields, *sums])
        return self.width * sum(dtype.size for _, dtype in before)

    @staticmethod
    def longest_for_integers(format: Format) -> int:
        """Activations are rounded in runs of at most 128, and half a lane must hold its sum."""
        level = max(map(abs, format.table), default=format.middle)
        return 128 if format.middle == 128 else 4 * (32767 // (2 * 127 * level))


class BlockReader:
    """One panel's block, at an address."""

    def __init__(self, isa: Isa, qblock: QuantBlock, address: Value) -> None:
        self.isa, self.qblock, self.address = isa, qblock, address
        self.format, self.width = qblock.scheme.format, qblock.width

    def field(self, name: str) -> Value:
        dtype = dict(self.qblock.scheme.fields)[name]
        stored = (self.address + self.qblock.offset(name)).load(
            element_of(dtype).vector(self.width)
        )
        value = convert(self.isa, stored, dtype, FLOAT32)
        factors = f"{name}_factors"
        return value * self.field(factors) if self.qblock.scheme.has(factors) else value

    def sums(self) -> Value:
        """Of each column's levels, if they are signed."""
        return (self.address + self.qblock.offset("sums")).load(I16.vector(self.width)).to(I32)

    def levels(self, pair: Value, second: Value | int) -> Value:
        """Four bytes for each column, of the first or second half of eight along K.

        Each is its level plus the format's middle, so it is unsigned.
        """
        bits = self.format.bits
        if bits == 8:
            return self._word(pair * 2 + second).view(U8) ^ 128 * self.qblock.signed
        second = pair.function.word(second)
        codes = (self._word(pair) >> (second * 4).to(U32)) & 0x0F0F0F0F
        if bits > 4:
            high = self._word(self.qblock.pairs) >> ((pair * 2 + second) * (bits - 4)).to(U32)
            codes |= (high << 4) & 0x10101010 * ((1 << bits - 4) - 1)
        return self._looked_up(codes.view(U8)) if self.format.table else codes.view(U8)

    def weights(self) -> Callable[[Value, Value | int], list[Value]]:
        """Reads the fields, and gives a function from a half of a pair to its four vectors."""
        scheme, scale = self.qblock.scheme, self.field("scales")
        if self.format.is_float:
            scale *= E4M3_AS_FLOAT16
            return lambda pair, second: [x * scale for x in self._float8(pair * 2 + second)]
        middle = self.format.middle
        zero = self.field("zero_points") if scheme.has("zero_points") else None
        offset = self.field("offsets") if scheme.has("offsets") else None
        if zero is None and offset is None and "fma" in self.isa.features:
            offset = scale * -middle  # exact, so one fused step rounds as level * scale would

        def weight(levels: Value, index: int) -> Value:
            picks = (i + index if i % 4 == 0 else 4 * self.width for i in range(4 * self.width))
            x = levels.shuffle(picks).view(I32).to(F32)
            if offset is not None:
                return x.times_plus(scale, offset)
            return (x - middle if zero is None else x - middle - zero) * scale

        def four(pair: Value, second: Value | int) -> list[Value]:
            levels = self.levels(pair, second)
            return [weight(levels, index) for index in range(4)]

        return four

    def _word(self, index: Value | int) -> Value:
        start = self.address + self.qblock.offset("codes")
        return (start + index * (4 * self.width)).load(U32.vector(self.width))

    def _float8(self, step: Value) -> list[Value]:
        values, width = e4m3_over_256(self.isa, self._word(step).view(U8)), self.width
        return [values.shuffle(range(i * width, (i + 1) * width)) for i in range(4)]

    def _looked_up(self, codes: Value) -> Value:
        function, table = codes.function, [x + self.format.middle for x in self.format.table]
        if self.isa.look_up:
            entries = function.vector([function.constant(x, U8) for x in table * (self.width // 4)])
            return function.call(codes.type, f"llvm.{self.isa.look_up}", entries, codes)
        choices = [codes.like(x) for x in table]
        for bit in (1, 2, 4, 8):
            odd = (codes & bit).differs(0)
            choices = [odd.select(y, x) for x, y in zip(choices[0::2], choices[1::2], strict=True)]
        return choices[0]
