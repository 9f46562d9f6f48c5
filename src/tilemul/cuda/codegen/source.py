"""Writing a Triton kernel's source, and noting each parameter as it is first used.

Sizes and strides are parameters, so the text, and with it the compiled kernel, depends only on
their classes: whether a stride is 0 or 1, and whether a number is a multiple of 16.
"""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from ...core.axes import Digits
from ...jit.ir import BIT, F64, Operand, Type, Value


class Parameter(NamedTuple):
    name: str
    type: str  # as Triton's signatures spell it
    divisible: bool  # by 16
    value: int
    slot: int | str | None = None  # whose value at the launch is added: a tensor's, or a named one


class Kernel(NamedTuple):
    family: str
    source: str
    parameters: tuple[Parameter, ...]
    grid: int
    warps: int
    stages: int = 1


def spelt(type: Type) -> str:
    kind = {"f": "float", "i": "int", "u": "uint"}[type.kind]
    return "tl.int1" if type == BIT else f"tl.{kind}{type.bits}"


class Source:
    converts_float16 = True

    def __init__(self, aligned: bool) -> None:
        self.aligned, self.indent, self.numbers = aligned, 1, count()
        self.lines: list[str] = []
        self.parameters: dict[str, Parameter] = {}

    def __call__(self, *lines: str) -> None:
        self.lines += ("    " * self.indent + line for line in lines)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self(f"{head}:")
        self.indent += 1
        yield
        self.indent -= 1

    def size(self, name: str, value: int, hint: bool = True) -> str:
        type = "i32" if abs(value) < 1 << 30 else "i64"
        self.parameters[name] = Parameter(name, type, hint and value % 16 == 0, value)
        return name

    def stride(self, name: str, value: int) -> str:
        if value in (0, 1):
            return str(value)
        self.parameters[name] = Parameter(name, "i64", value % 16 == 0, value)
        return name

    def pointer(self, name: str, type: Type | str, slot: int | str, offset: int = 0) -> str:
        element = type if isinstance(type, str) else f"{type.kind.replace('f', 'fp')}{type.bits}"
        self.parameters[name] = Parameter(name, f"*{element}", self.aligned, offset, slot)
        return name

    def word(self, name: str, slot: int | str, divisible: bool = False) -> str:
        """A number that may change with each launch."""
        self.parameters[name] = Parameter(name, "i64", divisible, 0, slot)
        return name

    def offset(self, name: str, index: str, digits: Digits, size: int) -> str:
        """In elements of that size, of an index along an axis of those digits."""
        terms = []
        for place, (length, stride) in enumerate(reversed(digits)):
            part = index
            if place < len(digits) - 1:
                length_name = self.size(f"{name}_size{place}", length)
                part, index = f"({index} % {length_name})", f"({index} // {length_name})"
            terms.append(f"{part}.to(tl.int64) * {self.stride(f'{name}{place}', stride // size)}")
        return f"({' + '.join(terms)})"

    def value(self, type: Type, text: str) -> "Tile":
        tile = Tile(self, type, f"v{next(self.numbers)}")
        self(f"{tile} = {text}")
        return tile

    def kernel(self, grid: int, warps: int, stages: int = 1) -> Kernel:
        text = "\n".join([f"def kernel({', '.join(self.parameters)}):", *self.lines, ""])
        return Kernel("triton", text, tuple(self.parameters.values()), grid, warps, stages)


def _infix(symbol: str, result: Type | None = None) -> Callable[["Tile", Operand], Value]:
    return lambda x, y: x.source.value(result or x.type, f"{x} {symbol} {x.alike(y)}")


class Tile(Value):
    """A two-dimensional Triton tensor, with the methods that an epilogue is lowered through."""

    def __init__(self, source: Source, type: Type, name: str) -> None:
        self.source, self.type, self.name = source, type, name

    def __str__(self) -> str:
        return self.name

    __add__, __sub__, __mul__, __and__, __or__, __xor__ = map(_infix, "+-*&|^")
    __lshift__, __rshift__ = map(_infix, ("<<", ">>"))
    __lt__, __le__, __gt__, __ge__, equals, differs = (
        _infix(symbol, BIT) for symbol in ("<", "<=", ">", ">=", "==", "!=")
    )

    def __truediv__(self, other: Operand) -> Value:
        rounded = "tl.div_rn({}, {})" if self.type.bits == 32 else "{} / {}"
        return self.source.value(self.type, rounded.format(self, self.alike(other)))

    def __mod__(self, other: Operand) -> Value:
        """Of floats. A GPU divides and multiplies back, which float32 could not do exactly."""
        return self.source.value(F64, f"{self.to(F64)} % {self.alike(other).to(F64)}").to(self.type)

    def __neg__(self) -> Value:
        return self * -1

    def alike(self, other: Operand) -> Value:
        return other.to(self.type) if isinstance(other, Value) else self.like(other)

    def like(self, number: float) -> Value:
        kind, bits, _ = self.type
        if kind == "f" and not math.isfinite(number):
            word = int.from_bytes(struct.pack("<f" if bits == 32 else "<d", number), "little")
            return Tile(self.source, Type("i", bits), "").like(word).view(self.type)
        half = (kind == "i") << bits - 1
        number = float(number) if kind == "f" else (int(number) + half) % (1 << bits) - half
        return Tile(self.source, self.type, f"tl.full((1, 1), {number!r}, {spelt(self.type)})")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        if name == "copysign":
            bits, sign = Type("i", self.type.bits), -1 << self.type.bits - 1
            magnitude = self.view(bits) & ~sign
            return (magnitude | (self.alike(others[0]).view(bits) & sign)).view(self.type)
        names = {"fabs": "abs", "fmuladd": "fma", "smax": "maximum", "smin": "minimum"}
        name = "sqrt_rn" if (name, self.type.bits) == ("sqrt", 32) else names.get(name, name)
        arguments = ", ".join(map(str, (self, *map(self.alike, others))))
        return self.source.value(self.type, f"tl.{name}({arguments})")

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        model: Any = chosen if isinstance(chosen, Value) else otherwise
        return self.source.value(
            model.type, f"tl.where({self}, {model.alike(chosen)}, {model.alike(otherwise)})"
        )

    def to(self, element: Type) -> Value:
        if element == self.type:
            return self
        return self.source.value(element, f"{self}.to({spelt(element)})")

    def view(self, element: Type) -> Value:
        return self.source.value(element, f"{self}.to({spelt(element)}, bitcast=True)")
