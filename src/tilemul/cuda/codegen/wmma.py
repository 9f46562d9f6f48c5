"""The tensor cores of V100 and T4, which Triton has dropped, through LLVM's NVPTX target.

Four warps stage tiles of a and b in shared memory, and each sums a quarter of a 64 x 64 tile. The
sums go to the workspace, padded to whole tiles, and the Triton finishing kernel stores them.
"""

from itertools import product

from ...core.counting import ceil_div, round_up
from ...core.dtypes import INT8, UINT8
from ...core.problem import Matrices, Problem
from ...jit.ir import F32, I32, I64, POINTER, Function, Module, Type, Value, Variable
from ..schedule import Schedule, Sizes
from .source import Kernel, Parameter

SIDE, _DEPTH, _THREADS = 64, 32, 128
_PITCH = 48  # elements between lines in shared memory: fragments stay aligned, and banks apart
_WMMA = "llvm.nvvm.wmma.m16n16k16"


def generate_wmma(problem: Problem, schedule: Schedule) -> Kernel:
    sizes, (a, b) = Sizes.of(problem), problem.tensors[:2]
    numbers = sizes._asdict() | {"share": round_up(ceil_div(sizes.k, schedule.splits), _DEPTH)}
    numbers |= {"a_line": a.row, "a_step": a.column, "b_line": b.column, "b_step": b.row}
    for axis, length in enumerate(problem.batch):
        numbers |= {f"size{axis}": length, f"a{axis}": a.batch[axis], f"b{axis}": b.batch[axis]}
    parameters = [
        Parameter(name, "*u8", False, 0, slot)
        for name, slot in (("a", 0), ("b", 1), ("work", "work"))
    ]
    parameters += [Parameter(name, "i64", False, value) for name, value in numbers.items()]

    module = Module(aligned=True)
    shared = f"[{2 * SIDE * _PITCH * a.dtype.size} x i8]"
    module.declarations["tiles"] = f"@tiles = internal addrspace(3) global {shared} undef, align 32"
    function = Function(module, "kernel", None, *[POINTER] * 3, *[I64] * len(numbers))
    given = {x.name: value for x, value in zip(parameters, function.arguments, strict=True)}
    _Kernel(function, given, a, b, len(problem.batch)).generate()
    text = str(module).replace("define void", "define ptx_kernel void")
    grid = sizes.tiles(SIDE, SIDE) * schedule.splits
    return Kernel("wmma", text, tuple(parameters), grid, warps=_THREADS // 32)


class _Kernel:
    def __init__(
        self, function: Function, given: dict[str, Value], a: Matrices, b: Matrices, axes: int
    ) -> None:
        self.function, self.given, self.a, self.b, self.axes = function, given, a, b, axes
        self.size, self.is_float = a.dtype.size, a.dtype.is_float
        self.kind = "f16" if self.is_float else "u8" if a.dtype == b.dtype == UINT8 else "s8"
        self.register, self.registers = (Type("f", 16, 2), 8) if self.is_float else (I32, 2)
        self.sum = F32 if self.is_float else I32
        self.thread, self.block = (
            function.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x").to(I64)
            for name in ("tid", "ctaid")
        )
        self.shared = Value(function, POINTER, "addrspacecast (ptr addrspace(3) @tiles to ptr)")

    def generate(self) -> None:
        function, given = self.function, self.given
        down, across = ((given[side] + (SIDE - 1)) // SIDE for side in "mn")
        column, row = self.block % across * SIDE, self.block // across % down * SIDE
        matrix = self.block // (across * down)  # the part, and then the item
        item, first = matrix % given["batch"], matrix // given["batch"] * given["share"]
        starts = {name: given[name] for name in "ab"}
        for axis in reversed(range(self.axes)):
            index, item = item % given[f"size{axis}"], item // given[f"size{axis}"]
            starts = {name: at + index * given[f"{name}{axis}"] for name, at in starts.items()}

        zero = function.constant(0, self.sum)
        corner = self.thread // 64 * 32, self.thread // 32 % 2 * 32  # of this warp's quarter
        acc = {(i, j): [Variable(zero) for _ in range(8)] for i, j in product((0, 16), (0, 16))}
        with function.loop(first, (first + given["share"]).at_most(given["k"]), _DEPTH) as k:
            self.stage("a", self.a.column, starts["a"], row, given["m"], k, 0)
            self.stage("b", self.b.row, starts["b"], column, given["n"], k, SIDE)
            self.synchronise()
            for step in range(0, _DEPTH, 16):
                a = {i: self.fragment("a.row", corner[0] + i, step) for i in (0, 16)}
                b = {j: self.fragment("b.col", corner[1] + (SIDE + j), step) for j in (0, 16)}
                for (i, j), total in acc.items():
                    self.multiply(a[i], b[j], total)
            self.synchronise()

        pitch = across * SIDE
        name = f"{_WMMA}.store.d.row.stride.{'f32' if self.is_float else 's32'}.p0"
        for (i, j), total in acc.items():
            at = (matrix * down * SIDE + row + corner[0] + i) * pitch + column + corner[1] + j
            function.call(
                None, name, given["work"] + at * 4, *(x.value for x in total), pitch.to(I32)
            )

    def is_moved(self, name: str) -> bool:
        """Both operands must have one sign, so an unsigned one beside a signed is moved by 128."""
        return {self.a.dtype, self.b.dtype} == {INT8, UINT8} and getattr(self, name).dtype == UINT8

    def stage(
        self, name: str, step: int, start: Value, first: Value, lines: Value, k: Value, to: int
    ) -> None:
        """Neighbouring threads read neighbouring elements, whichever way the operand lies."""
        function, given, element = self.function, self.given, Type("u", 8 * self.size)
        with function.loop(self.thread, SIDE * _DEPTH, _THREADS) as i:
            line, at = (i // _DEPTH, i % _DEPTH) if step == self.size else (i % SIDE, i // SIDE)
            address = start + (
                (first + line) * given[f"{name}_line"] + (k + at) * given[f"{name}_step"]
            )
            there = (first + line < lines) & (k + at < given["k"])
            value = function.choose(
                there, lambda: address.load(element), lambda: function.constant(0, element)
            )
            place = self.shared + ((line + to) * _PITCH + at) * self.size
            place.store(value ^ 0x80 if self.is_moved(name) else value)

    def synchronise(self) -> None:
        self.function.call(
            None, "llvm.nvvm.barrier.cta.sync.aligned.all", self.function.constant(0, I32)
        )

    def fragment(self, which: str, line: Value, k: int) -> list[Value]:
        name = f"{_WMMA}.load.{which}.stride.{self.kind}.p0"
        place = self.shared + (line * _PITCH + k) * self.size
        pitch = self.function.constant(_PITCH, I32)
        return self.function.call_for_several(self.register, self.registers, name, place, pitch)

    def multiply(self, a: list[Value], b: list[Value], total: list[Variable]) -> None:
        sixty_fours = [self.function.constant(0x40404040, I32)] * 2  # twice, they undo a move
        pairs = [(a, b)]
        if self.is_moved("a"):
            pairs += [(sixty_fours, b)] * 2
        if self.is_moved("b"):
            pairs += [(a, sixty_fours)] * 2
        name = f"{_WMMA}.mma.row.col.{'f32.f32' if self.is_float else self.kind}"
        for x, y in pairs:
            values = self.function.call_for_several(
                self.sum, 8, name, *x, *y, *(z.value for z in total)
            )
            for variable, value in zip(total, values, strict=True):
                variable.value = value
