"""Typed values and structured control flow, written out as LLVM's textual IR.

Python's operators on a `Value` emit instructions. Python numbers take the other operand's type,
and a scalar spreads over a vector's lanes. No instruction carries a fast-math flag.
"""

import operator
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any, NamedTuple, Union

Operand = Union["Value", int, float]


class Type(NamedTuple):
    kind: str  # "f" float, "c" complex, "b" bfloat, "i" signed, "u" unsigned, "p" pointer
    bits: int
    lanes: int = 0  # 0 for a scalar

    @property
    def parts(self) -> "Type":
        """How LLVM sees a complex type: a vector of real and imaginary parts, in turn."""
        return Type("f", self.bits // 2, 2 * (self.lanes or 1)) if self.kind == "c" else self

    def __str__(self) -> str:
        if self.kind == "c":
            return str(self.parts)
        if self.lanes:
            return f"<{self.lanes} x {self.vector(0)}>"
        if self.kind == "b":
            return "bfloat"
        if self.kind == "f":
            return {16: "half", 32: "float", 64: "double"}[self.bits]
        return "ptr" if self.kind == "p" else f"i{self.bits}"

    @property
    def suffix(self) -> str:
        """As the name of an overloaded intrinsic spells it."""
        if self.kind == "c":
            return self.parts.suffix
        return f"{f'v{self.lanes}' if self.lanes else ''}{self.kind.replace('u', 'i')}{self.bits}"

    def vector(self, lanes: int) -> "Type":
        return Type(self.kind, self.bits, lanes)


BIT, U8, U16, U32, U64 = (Type("u", bits) for bits in (1, 8, 16, 32, 64))
I16, I32, I64 = (Type("i", bits) for bits in (16, 32, 64))
F16, F32, F64 = Type("f", 16), Type("f", 32), Type("f", 64)
POINTER = Type("p", 64)


def _binary(signed: str, unsigned: str, real: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit(left: "Value", right: Operand) -> "Value":
        left, right = left.function.matched(left, right)
        name = {"i": signed, "u": unsigned, "f": real}[left.type.parts.kind]
        return left.function.emit(left.type, f"{name} {left}, {right.name}")

    return emit


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[["Value", float], "Value"]:
    return lambda right, left: operation(right.like(left), right)


def _comparison(signed: str, unsigned: str, real: str) -> Callable[["Value", Operand], "Value"]:
    def emit(left: "Value", right: Operand) -> "Value":
        left, right = left.function.matched(left, right)
        name = {"i": f"icmp {signed}", "f": f"fcmp {real}"}.get(left.type.kind, f"icmp {unsigned}")
        return left.function.emit(BIT.vector(left.type.lanes), f"{name} {left}, {right.name}")

    return emit


class Value:
    def __init__(self, function: "Function", type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time; use Function.when or select")

    def __add__(self, other: Operand) -> "Value":
        """On a pointer, moves it by so many bytes."""
        if self.type.kind != "p":
            return self._add(other)
        return self.function.emit(POINTER, f"getelementptr i8, {self}, {self.function.word(other)}")

    _add = _binary("add", "add", "fadd")
    __sub__ = _binary("sub", "sub", "fsub")
    _multiply = _binary("mul", "mul", "fmul")
    __truediv__ = _binary("", "", "fdiv")
    __floordiv__ = _binary("udiv", "udiv")  # of sizes and indices, which are never negative
    __mod__ = _binary("urem", "urem", "frem")
    __and__ = _binary("and", "and")
    __or__ = _binary("or", "or")
    __xor__ = _binary("xor", "xor")
    __lshift__ = _binary("shl", "shl")
    __rshift__ = _binary("ashr", "lshr")
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(
        _reflected, (operator.add, operator.sub, operator.mul, operator.truediv)
    )
    __lt__ = _comparison("slt", "ult", "olt")
    __le__ = _comparison("sle", "ule", "ole")
    __gt__ = _comparison("sgt", "ugt", "ogt")
    __ge__ = _comparison("sge", "uge", "oge")
    equals = _comparison("eq", "eq", "oeq")
    differs = _comparison("ne", "ne", "une")

    def __mul__(self, other: Operand) -> "Value":
        if self.type.kind != "c":
            return self._multiply(other)
        x, y = (z.parts() for z in self.function.matched(self, other))
        real, imaginary = (x.shuffle(i & ~1 | part for i in range(x.type.lanes)) for part in (0, 1))
        return (real * y).view(self.type) + (imaginary * y).view(self.type).times_i()

    def parts(self) -> "Value":
        return Value(self.function, self.type.parts, self.name)

    def conjugate(self) -> "Value":
        x, lanes = self.parts(), self.type.parts.lanes
        return x.shuffle((i + i % 2 * lanes for i in range(lanes)), -x).view(self.type)

    def times_i(self) -> "Value":
        x = self.conjugate().parts()
        return x.shuffle(i ^ 1 for i in range(x.type.lanes)).view(self.type)

    def for_parts(self, type: Type) -> "Value":
        """This mask, for LLVM's lanes of that type."""
        doubles = type.kind == "c" and self.type.lanes
        return self.shuffle(i // 2 for i in range(type.parts.lanes)) if doubles else self

    def __neg__(self) -> "Value":
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def like(self, number: float) -> "Value":
        return self.function.constant(number, self.type)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """Calls an intrinsic whose arguments and result all have this value's type."""
        arguments = [self.function.matched(self, other)[1] for other in others]
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", self, *arguments)

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        """`self * factor + term`, fused where the target can."""
        if self.type.kind == "f":
            return self.intrinsic("fmuladd", factor, term)
        return self * factor + term

    def at_most(self, bound: Operand) -> "Value":
        """A NaN here stays; a NaN bound is ignored."""
        return (self > bound).select(bound, self)

    def at_least(self, bound: Operand) -> "Value":
        return (self < bound).select(bound, self)

    def select(self, chosen: Operand, otherwise: Operand) -> "Value":
        chosen, otherwise = self.function.matched(chosen, otherwise)
        return self.function.emit(
            chosen.type, f"select {self.for_parts(chosen.type)}, {chosen}, {otherwise}"
        )

    def to(self, element: Type) -> "Value":
        """Converts each lane's value, as a C cast does."""
        old, new = self.type, element.vector(self.type.lanes)
        if old == new:
            return self
        if old.kind == "c":
            return self.parts().to(new.parts).view(new)
        if new.kind == "c":
            real = self.to(new.parts)
            return real.shuffle(i // 2 + i % 2 * old.lanes for i in range(2 * old.lanes)).view(new)
        if "p" in (old.kind, new.kind):
            operation = "ptrtoint" if old.kind == "p" else "inttoptr"
        elif (old.kind == "f") != (new.kind == "f"):
            signed = "si" if "i" in (old.kind, new.kind) else "ui"
            operation = f"fpto{signed}" if old.kind == "f" else f"{signed}tofp"
        elif old.bits == new.bits:
            return Value(self.function, new, self.name)
        elif old.bits > new.bits:
            operation = "fptrunc" if old.kind == "f" else "trunc"
        else:
            operation = {"f": "fpext", "i": "sext", "u": "zext"}[old.kind]
        return self.function.emit(new, f"{operation} {self} to {new}")

    def view(self, element: Type) -> "Value":
        """The same bits as elements of another type; a vector stays a vector."""
        lanes = self.type.bits * (self.type.lanes or 1) // element.bits
        new = element.vector(lanes if self.type.lanes or lanes > 1 else 0)
        return self.function.emit(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> "Value":
        return self.function.vector([self]).shuffle([0] * lanes)

    def lane(self, index: int) -> "Value":
        if self.type.kind == "c":
            return Value(self.function, self.type.vector(0), self.shuffle([index]).name)
        return self.function.emit(self.type.vector(0), f"extractelement {self}, i32 {index}")

    def shuffle(self, indices: Iterable[int], other: "Value | None" = None) -> "Value":
        """Picks lanes; those of `other` are numbered after this value's."""
        if self.type.kind == "c":
            both = (2 * index + part for index in indices for part in (0, 1))
            return (
                self.parts().shuffle(both, None if other is None else other.parts()).view(self.type)
            )
        picks = [f"i32 {index}" for index in indices]
        second = self.like(0) if other is None else other
        text = f"shufflevector {self}, {second}, <{len(picks)} x i32> <{', '.join(picks)}>"
        return self.function.emit(self.type.vector(len(picks)), text)

    def assembled(self, text: str, *others: "Value") -> "Value":
        """Assembly that changes this value, $0, in place; `others` are $2 and on."""
        kind = self.function.module.register if self.type.lanes else "r"
        values = ", ".join(map(str, (self, *others)))
        constraints = ",".join([f"={kind}", "0", *[kind] * len(others), "~{memory}"])
        call = f'call {self.type} asm sideeffect "{text}", "{constraints}"({values})'
        return self.function.emit(self.type, call)

    def pinned(self) -> "Value":
        """This value, in a register and opaque to LLVM, which moves no load across the place."""
        return self.assembled("") if self.function.module.register else self

    def reduce(self, operation: str) -> "Value":
        name = f"llvm.vector.reduce.{operation}.{self.type.suffix}"
        return self.function.call(self.type.vector(0), name, self)

    def folded(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Every lane becomes all the lanes combined, in a fixed order."""
        x, lanes = self, self.type.lanes
        for stage in reversed(range(lanes.bit_length() - 1)):
            x = combine(x, x.shuffle(i ^ 1 << stage for i in range(lanes)))
        return x

    def any(self) -> "Value":
        return self.reduce("or")

    # On pointers.

    def load(self, type: Type = I64) -> "Value":
        return self.function.emit(type, f"load {type}, {self}{self.function.module.alignment}")

    def store(self, value: Operand) -> None:
        self.function.add(
            f"store {self.function.word(value)}, {self}{self.function.module.alignment}"
        )

    def prefetch(self, level: int = 1) -> None:
        hints = [self.function.constant(hint, I32) for hint in (0, 4 - level, 1)]
        self.function.call(None, "llvm.prefetch.p0", self, *hints)

    def acquire(self) -> "Value":
        return self.function.emit(I64, f"load atomic i64, {self} acquire, align 8")

    def release(self, value: Operand) -> None:
        self.function.add(f"store atomic {self.function.word(value)}, {self} release, align 8")

    def update(self, operation: str, value: Operand) -> "Value":
        """Atomically applies "add", "or" or "xchg" to a word, and gives its old value."""
        text = f"atomicrmw {operation} {self}, {self.function.word(value)} acq_rel"
        return self.function.emit(I64, text)

    def replace(self, old: Operand, new: Operand) -> "Value":
        """Atomically stores `new` if the word is `old`, and says whether it was."""
        word = self.function.word
        pair = self.function.emit(I64, f"cmpxchg {self}, {word(old)}, {word(new)} acq_rel acquire")
        return self.function.emit(BIT, f"extractvalue {{i64, i1}} {pair.name}, 1")


class Variable:
    """A value that changes, across branches and loops. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, initial.function.reserve(initial.type)
        self._slot.store(initial)

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


class Function:
    def __init__(self, module: "Module", name: str, result: Type | None, *parameters: Type) -> None:
        self.module, self.name, self.result = module, name, result
        self.arguments = [Value(self, type, f"%a{i}") for i, type in enumerate(parameters)]
        self._numbers = count()
        self._stack: list[str] = []
        self._body: list[str] = []
        module.functions[name] = self

    def __str__(self) -> str:
        head = f"define {self.result or 'void'} @{self.name}({', '.join(map(str, self.arguments))})"
        end = "unreachable" if self.result else "ret void"
        return "\n".join([f"{head} #0 {{", *self._stack, *self._body, end, "}"])

    def add(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, type: Type, instruction: str) -> Value:
        value = Value(self, type, f"%v{next(self._numbers)}")
        self.add(f"{value.name} = {instruction}")
        return value

    def constant(self, number: float, type: Type = I64) -> Value:
        if number == 0:
            return Value(self, type, "zeroinitializer")
        if type.kind == "f":  # spelt as a double that the type holds exactly
            code = "f" if type.bits == 32 else "d"
            text = "0x" + struct.pack(">d", *struct.unpack(code, struct.pack(code, number))).hex()
        else:
            half = 1 << (type.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Value(self, type, f"splat ({type.vector(0)} {text})" if type.lanes else text)

    def word(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def matched(self, left: Operand, right: Operand) -> tuple[Value, Value]:
        if not isinstance(left, Value):
            right = self.word(right)
            return right.like(left), right
        if not isinstance(right, Value):
            return left, left.like(right)
        if left.type.lanes and not right.type.lanes:
            return left, right.splat(left.type.lanes)
        if right.type.lanes and not left.type.lanes:
            return left.splat(right.type.lanes), right
        return left, right

    def vector(self, scalars: list[Value]) -> Value:
        if scalars[0].type.kind == "c":
            parts = [scalar.parts().lane(part) for scalar in scalars for part in (0, 1)]
            return self.vector(parts).view(scalars[0].type)
        vector = Value(self, scalars[0].type.vector(len(scalars)), "poison")
        for i, scalar in enumerate(scalars):
            vector = self.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {i}")
        return vector

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, I32.vector(lanes), f"<{', '.join(f'i32 {i}' for i in range(lanes))}>")

    def address_of(self, name: str) -> Value:
        return Value(self, POINTER, f"@{name}")

    def reserve(self, type: Type, number: int = 1, alignment: int = 8) -> Value:
        """Room on the stack, for the whole call."""
        pointer = Value(self, POINTER, f"%v{next(self._numbers)}")
        self._stack.append(f"{pointer.name} = alloca {type}, i32 {number}, align {alignment}")
        return pointer

    def call(self, result: Type | None, target: str | Value, *arguments: Operand) -> Value:
        """Calls an address, or a name: of this module, an intrinsic, or the process's."""
        values = [self.word(argument) for argument in arguments]
        if isinstance(target, str):
            types = ", ".join(str(value.type) for value in values)
            self.module.declarations[target] = f"declare {result or 'void'} @{target}({types})"
        callee = f"@{target}" if isinstance(target, str) else target.to(POINTER).name
        text = f"call {result or 'void'} {callee}({', '.join(map(str, values))})"
        if result is None:
            self.add(text)
            return self.constant(0)
        return self.emit(result, text)

    def call_for_several(
        self, type: Type, number: int, name: str, *arguments: Value
    ) -> list[Value]:
        """Calls a function that gives a structure of so many values."""
        result: Any = f"{{{', '.join([str(type)] * number)}}}"
        whole = self.call(result, name, *arguments)
        return [self.emit(type, f"extractvalue {whole}, {i}") for i in range(number)]

    def give(self, value: Operand | None = None) -> None:
        """Returns."""
        self.add("ret void" if value is None else f"ret {self.word(value)}")
        self.add(f"{self._label()}:")

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 500}' if rarely else ""
        self.add(f"br {condition}, label %{inside}, label %{after}{weights}\n{inside}:")
        yield
        self._enter(after)

    def choose(
        self, condition: Value, chosen: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """As `select`, but only the side that is taken runs."""
        first, second, after = self._label(), self._label(), self._label()
        self.add(f"br {condition}, label %{first}, label %{second}\n{first}:")
        result = Variable(chosen())
        self.add(f"br label %{after}\n{second}:")
        result.value = otherwise()
        self._enter(after)
        return result.value

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Gives a function that leaves the loop if its condition holds."""
        top, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            onward = self._label()
            self.add(f"br {condition}, label %{after}, label %{onward}\n{onward}:")

        self._enter(top)
        yield leave_if
        self.add(f"br label %{top}\n{after}:")

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = Variable(self.word(start))
        with self.when(index.value < stop), self.repeat() as leave_if:
            now = index.value
            yield now
            index.value = self.emit(I64, f"add nsw {now}, {self.word(step).name}")
            leave_if(index.value >= stop)

    @contextmanager
    def turns(self, count: int) -> Iterator[Value]:
        """A loop of a known length; for one turn, no loop."""
        with self.loop(0, count) if count > 1 else nullcontext(self.constant(0)) as turn:
            yield turn

    @contextmanager
    def set_bits(self, mask: Value) -> Iterator[Value]:
        """A loop over the numbers of a word's set bits, of which there is at least one."""
        rest = Variable(mask)
        with self.repeat() as leave_if:
            yield self.call(I64, "llvm.cttz.i64", rest.value, self.constant(1, BIT))
            rest.value &= rest.value - 1
            leave_if(rest.value.equals(0))

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self.add(f"br label %{label}\n{label}:")


class Module:
    def __init__(self, register: str = "", aligned: bool = False) -> None:
        self.alignment = "" if aligned else ", align 1"  # users' data on a CPU may have any
        self.register = register  # LLVM's letter for a vector register, if assembly may name one
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        attributes = 'attributes #0 = { nounwind "tune-cpu"="generic" }'
        return "\n".join([*map(str, self.functions.values()), *declared, attributes])
