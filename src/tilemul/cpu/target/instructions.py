"""Emitting the multiply instructions of the table, or plain IR that models them."""

from ...core.dtypes import BFLOAT16
from ...jit.convert import element_of
from ...jit.ir import I16, I32, I64, Function, Type, Value
from .isa import Instruction, Isa


def multiply_add(instruction: Instruction, acc: Value, a: Value, b: Value) -> Value:
    """One instruction of the table."""
    function, depth = acc.function, a.type.lanes // acc.type.lanes
    if acc.type.kind == "c":
        return _multiply_add_complex(acc, a, b)
    if instruction.registers == 2:
        return _multiply_add_long(acc, a, b)
    if instruction.intrinsic:
        name, *then = (f"llvm.{name}" for name in _signed(instruction.intrinsic, b).split())
        if instruction.operand == BFLOAT16:
            a, b = (x.view(Type("b", 16)) for x in (a, b))
        elif b.type.kind == "u":  # the unsigned operand comes first
            a, b = b, a
        if then:
            pairs = function.call(I16.vector(2 * acc.type.lanes), name, a, b)
            return _added(acc, function.call(acc.type, then[0], pairs, pairs.like(1)))
        if instruction.accumulates:
            return function.call(acc.type, name, acc, a, b)
        return _added(acc, function.call(acc.type, name, a, b))
    if depth == 1:
        return a.times_plus(b, acc)
    if instruction.operand == BFLOAT16:  # a model
        for shift in (0, 16):
            x, y = (((z.view(I32) << shift) & -0x10000).view(acc.type) for z in (a, b))
            acc = x.times_plus(y, acc)
        return acc
    if a.type.bits == 8:  # a model, in the form that LLVM compiles soonest
        bits = acc.type.bits
        for shift in range(0, bits, 8):
            x, y = ((z.view(z.type._replace(bits=bits)) << shift) >> (bits - 8) for z in (a, b))
            acc += x.to(acc.type) * y.to(acc.type)
        return acc
    products = a.to(acc.type) * b.to(acc.type)
    first, *others = (products.shuffle(range(i, a.type.lanes, depth)) for i in range(depth))
    return acc + sum(others, first)


def _signed(intrinsic: str, operand: Value) -> str:
    return intrinsic.format("u" if operand.type.kind == "u" else "s")


def multiply_add_square(instruction: Instruction, acc: Value, a: Value, b: Value) -> Value:
    """Arm's instruction for 2 x 2 sums, of two rows and two columns of eight bytes each."""
    if instruction.intrinsic:
        name = _signed(f"llvm.{instruction.intrinsic}".replace("dot", "mmla"), b)
        return acc.function.call(acc.type, name, acc, a, b)
    for half in (0, 1):  # a model
        x = a.view(I32).shuffle(half + i // 2 * 2 for i in range(4)).view(a.type)
        y = b.view(I32).shuffle(half + i % 2 * 2 for i in range(4)).view(b.type)
        acc = multiply_add(instruction, acc, x, y)
    return acc


def _added(acc: Value, x: Value) -> Value:
    """AVX's add, in place: LLVM gives each total a new register, then spills from a full tile."""
    if not acc.function.module.register:
        return acc + x
    return acc.assembled(f"vpadd{ {16: 'w', 32: 'd', 64: 'q'}[acc.type.bits] } $2, $0, $0", x)


def _multiply_add_long(acc: Value, a: Value, b: Value) -> Value:
    """The low halves' product, and apart from it the two cross products, of which 32 bits count."""
    lanes = a.type.lanes
    low, cross = acc.shuffle(range(lanes)), acc.shuffle(range(lanes, 2 * lanes)).view(I32)
    low = _added(low, (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF))
    cross = _added(cross, a.view(I32) * b.view(I32).shuffle(i ^ 1 for i in range(2 * lanes)))
    return low.shuffle(range(2 * lanes), cross.view(I64))


def _multiply_add_complex(acc: Value, a: Value, b: Value) -> Value:
    """b times a's real part, and apart from it b times the imaginary part."""
    lanes, x, halves = a.type.lanes, a.parts(), []
    for part in (0, 1):
        total = acc.shuffle(range(part * lanes, (part + 1) * lanes)).parts()
        factor = x.shuffle(i & ~1 | part for i in range(2 * lanes))
        halves.append(factor.times_plus(b.parts(), total).pinned())
    return halves[0].shuffle(range(4 * lanes), halves[1]).view(a.type)


def zero_acc(isa: Isa, instruction: Instruction, function: Function) -> Value:
    if instruction.in_halves:
        return function.constant(0, I16.vector(isa.vector // 2))
    lanes = isa.lanes(instruction.acc) * instruction.registers
    return function.constant(0, element_of(instruction.acc).vector(lanes))


def settled(instruction: Instruction, acc: Value) -> Value:
    """What `multiply_add` has accumulated, as one vector."""
    if instruction.registers == 1:
        return acc
    lanes = acc.type.lanes // 2
    cross = acc.shuffle(range(lanes, 2 * lanes))
    if acc.type.kind == "c":
        return acc.shuffle(range(lanes)) + cross.times_i()
    return acc.shuffle(range(lanes)) + (cross << 32) + (cross & -(1 << 32))
