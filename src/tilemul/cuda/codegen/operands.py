"""A tile of each operand for one step along K, and its conversion for the instruction."""

from ...core.axes import Digits
from ...core.dtypes import BOOL, DTYPES, FLOAT8_E4M3, FLOAT32, FLOAT64, INT8, UINT8, DType
from ...core.problem import RESULT, Problem
from ...jit.convert import convert, element_of
from ...jit.ir import F32, I32, U8, Value
from ..schedule import Schedule, Sizes
from .source import Source
from .store import batch_offset

# Triton's names, in a signature and in code, for what an instruction multiplies.
_NATIVE = {
    "float64": ("fp64", "float64"),
    "float32": ("fp32", "float32"),
    "tf32": ("fp32", "float32"),
    "float16": ("fp16", "float16"),
    "bfloat16": ("bf16", "bfloat16"),
    "int8": ("i8", "int8"),
    "float8_e4m3fn": ("fp8e4nv", "float8e4nv"),
    "float8_e5m2": ("fp8e5", "float8e5"),
}
_LARGEST = {"int8": 127.0, FLOAT8_E4M3.name: 448.0}
_ROUNDER = 1.5 * 2.0**23  # adding it leaves the nearest integer in a float32's low bits


class Operands:
    """A type that the instruction takes is loaded as that, and any other as its bits."""

    def __init__(self, problem: Problem, schedule: Schedule, source: Source) -> None:
        self.problem, self.schedule, self.source = problem, schedule, source
        self.a, self.b = problem.tensors[:2]
        self.sizes = Sizes.of(problem)
        self.native = f"tl.{_NATIVE[schedule.mode][1]}"

    def pointer(self, name: str, slot: int) -> str:
        dtype = self.problem.tensors[slot].dtype
        is_native = dtype.name == self.schedule.mode and not self.schedule.rounds
        element = _NATIVE[dtype.name][0] if is_native else element_of(dtype)
        return self.source.pointer(name, element, slot)

    def describe_for_tma(self, name: str, slot: int, sides: str, block: list[int]) -> None:
        source, tensor = self.source, self.problem.tensors[slot]
        if tensor.column != tensor.dtype.size:  # TMA wants the contiguous axis last
            sides, block = sides[::-1], block[::-1]
        pitch = source.stride(f"{name}_stride", max(tensor.row, tensor.column) // tensor.dtype.size)
        layout = f"[{', '.join(sides)}], [{pitch}, 1], {block}"
        source(f"{name}_tiles = tl.make_tensor_descriptor({self.pointer(name, slot)}, {layout})")

    def by_tma(self, name: str, slot: int, corner: tuple[str, str]) -> Value:
        tensor = self.problem.tensors[slot]
        plain = tensor.column == tensor.dtype.size
        load = f"{name}_tiles.load([{', '.join(corner[:: 1 if plain else -1])}])"
        return self.source.value(element_of(tensor.dtype), load if plain else f"{load}.T")

    def axes(self, slot: int) -> tuple[Digits, Digits]:
        tensor = self.problem.tensors[slot]
        return tensor.folds or (((0, tensor.row),), ((0, tensor.column),))

    def within(self, index: str) -> str:
        return f" & ({index} < K)" if self.sizes.k % self.schedule.depth else ""

    def start_a(self) -> None:
        source, window, a = self.source, self.problem.window, self.a
        if self.schedule.tma:
            return
        if not window:
            item = batch_offset(source, "a", self.problem, a)
            rows = source.offset("a_m", "m", self.axes(0)[0], a.dtype.size)
            source(f"a_rows = {self.pointer('a', 0)} + {item} + {rows}")
            return
        for side, axis in (("down", window.height), ("across", window.width)):
            for field, value in axis._asdict().items():
                source.size(f"{side}_{field}", value, hint=False)
        image = source.stride("a_image", a.batch[0] // a.dtype.size)
        source(
            "line = m.to(tl.int64) // across_outputs",
            "left = m.to(tl.int64) % across_outputs * across_stride - across_before",
            "high = line % down_outputs * down_stride - down_before",
            f"a_rows = {self.pointer('a', 0)} + line // down_outputs * {image}",
        )

    def tile_of_a(self, depth: int) -> Value:
        source, window, a = self.source, self.problem.window, self.a
        element, size = element_of(a.dtype), a.dtype.size
        if self.schedule.tma:
            return self.by_tma("a", 0, ("row", "k"))
        if not window:
            columns = source.offset("a_k", "across_k", self.axes(0)[1], size)
            return source.value(
                element, f"tl.load(a_rows + {columns}, m_in{self.within('across_k')}, 0.0)"
            )
        channels = source.size("channels", max(window.channels, 1))
        if window.channels % depth == 0:  # the tile lies within one tap
            source(f"tap, c = k // {channels}, k % {channels} + tl.arange(0, {depth})[None, :]")
        else:
            source(f"tap, c = across_k // {channels}, across_k % {channels}")
        digits: Digits = ((window.run, a.column),)
        if window.run < window.channels * window.groups:
            digits = ((0, a.batch[1]), *digits)
        channel = source.offset("a_c", f"(item * {channels} + c)", digits, size)
        row = source.stride("a_row", a.batch[2] // size)
        column = source.stride("a_column", a.row // size)
        source(
            "y, x = high + (tap % down_taps).to(tl.int64) * down_dilation, "
            "left + (tap // down_taps).to(tl.int64) * across_dilation",
            "there = m_in & (y >= 0) & (y < down_size) & (x >= 0) & (x < across_size)",
        )
        place = f"a_rows + y * {row} + x * {column} + {channel}"
        tile = source.value(element, f"tl.load({place}, there{self.within('across_k')}, 0.0)")
        if not window.zero_point:
            return tile
        padding = source.word("padding", RESULT + 1)
        return source.value(element, f"tl.where(there, {tile}, {padding}.to({tile}.dtype))")

    def tile_of_b(self, depth: int) -> Value:
        source, b = self.source, self.b
        if self.schedule.tma:
            return self.by_tma("b", 1, ("k", "column"))
        rows, columns = self.axes(1)
        start = f"{self.pointer('b', 1)} + {batch_offset(source, 'b', self.problem, b)}"
        place = f"{start} + {source.offset('b_n', 'channel', columns, b.dtype.size)}"
        place += f" + {source.offset('b_k', 'down_k', rows, b.dtype.size)}"
        return source.value(
            element_of(b.dtype), f"tl.load({place}, n_in{self.within('down_k')}, 0.0)"
        )

    def operand(self, tile: Value, dtype: DType) -> Value:
        """As the instruction takes it."""
        source, mode = self.source, self.schedule.mode
        if dtype.name == mode:
            return tile
        if mode == "int8":
            signed = tile ^ 0x80 if dtype == UINT8 else convert(source, tile, dtype, BOOL)
            return signed.view(element_of(INT8))
        wide = convert(source, tile, dtype, FLOAT64 if mode == "float64" else FLOAT32)
        if mode == "tf32":  # the instruction only truncates
            wide = wide.equals(wide).select((wide.view(I32) + 0x1000 & -0x2000).view(F32), wide)
        return source.value(element_of(DTYPES.get(mode, FLOAT32)), f"{wide}.to({self.native})")

    def rounded(self, tile: Value, dtype: DType, axis: int) -> tuple[Value, Value]:
        """8 bits, and a scale for each line. NaN or infinity makes the scale NaN."""
        source, x = self.source, convert(self.source, tile, dtype, FLOAT32)
        along = f"{axis}, keep_dims=True"
        reduced = f"tl.max(tl.abs({x}), {along}) + tl.sum({x} * 0.0, {along})"
        size, largest = source.value(F32, reduced).at_least(1e-35), _LARGEST[self.schedule.mode]
        scaled = x * (largest / size)
        if self.schedule.mode == "int8":
            codes = (scaled + _ROUNDER).view(I32).to(element_of(INT8))
        else:
            codes = source.value(U8, f"{scaled}.to({self.native})")
        return codes, size * (1 / largest)
