"""Choosing a product's instruction and tiles on a card. All of it follows from rules."""

import math
from typing import NamedTuple

from ..core.counting import ceil_div
from ..core.devices import TensorCore
from ..core.dtypes import BFLOAT16, BOOL, FLOAT8_E4M3, FLOAT16, FLOAT64, INT8, UINT8, DType
from ..core.formats import Scheme
from ..core.problem import Matrices, Problem

_TRITON_FROM = (8, 0)  # Triton drives no older tensor cores
_BYTES = {"float64": 8, "float32": 4, "tf32": 4, "float16": 2, "bfloat16": 2}  # others have one
# The longest run of K for one accumulator: for accuracy, and so that integers stay exact.
_LONGEST = {"float32": 2048, "int8": 32768, "float64": 1 << 62}
_LONGEST_ON_TENSOR_CORES, _LONGEST_EXACT_IN_FLOAT32 = 16384, 256
_MOST_PARTS = 32


class Schedule(NamedTuple):
    family: str  # "triton" or "wmma"
    mode: str  # what the instruction multiplies; "float32" is on the ordinary cores
    rows: int
    columns: int
    depth: int
    warps: int
    splits: int  # of K, whose sums a second kernel adds in order
    stages: int = 1
    chunk: int = 0  # of K that is summed by itself, or 0 for all
    rounds: bool = False  # whether operands are scaled and rounded to 8 bits, tile by tile
    levels: bool = False  # whether quantised weights' levels are multiplied, and the sums scaled
    tma: bool = False  # which comes with a persistent grid


class Sizes(NamedTuple):
    """A product's, or a convolution's as one: its batch is then the groups."""

    batch: int
    m: int
    k: int
    n: int

    @classmethod
    def of(cls, problem: Problem) -> "Sizes":
        if window := problem.window:
            images, _, rows = problem.batch
            return cls(window.groups, images * rows * problem.m, problem.k, window.filters)
        return cls(problem.matrices, problem.m, problem.k, problem.n)

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * ceil_div(self.m, rows) * ceil_div(self.n, columns)


def scheme_of(problem: Problem) -> Scheme | None:
    """b's, if that is quantised."""
    return problem.packing.weights.scheme if problem.packing else None


def check(problem: Problem, core: TensorCore) -> None:
    """Raises for what no kernel here does."""
    assert core.capability
    if core.capability < (7, 0):
        raise ValueError(
            f"{core.name} is older than compute capability 7.0, the first that is served"
        )
    types = problem.types
    if types.acc.kind == "c":
        raise TypeError(f"a: CUDA has no tensor-core instruction for {types.acc.name} products")
    for name, tensor in zip("ab", problem.tensors, strict=False):
        if not types.acc.is_float and tensor.dtype.size > 1:
            kind = tensor.dtype.name
            raise TypeError(f"{name}: CUDA has no tensor-core instruction for {kind} products")
    if types.steps.size > 8:
        raise TypeError("on CUDA, an integer scale, bias or residual may have at most 32 bits")
    if any(t.byte_swapped or any(x % t.dtype.size for x in t.strides) for t in problem.tensors):
        raise ValueError("on CUDA, tensors need native byte order and strides of whole elements")


def choose(problem: Problem, core: TensorCore, aligned: bool, family: str = "") -> Schedule:
    """`aligned` says whether every address is a multiple of 16."""
    assert core.capability
    sizes, (a, b) = Sizes.of(problem), problem.tensors[:2]
    if (family == "wmma" or core.capability < _TRITON_FROM) and (mode := _wmma_mode(problem, core)):
        splits = max(1, ceil_div(sizes.k, _LONGEST.get(mode, _LONGEST_ON_TENSOR_CORES)))
        splits = max(splits, _splits(problem, core, sizes.tiles(64, 64), 32))
        return Schedule("wmma", mode, rows=64, columns=64, depth=32, warps=4, splits=splits)

    modes = core.precision_modes if core.capability >= _TRITON_FROM else frozenset()
    mode, rounds, levels = _mode(problem, modes)
    size, quantised = _BYTES.get(mode, 1), bool(scheme_of(problem))
    # Tiles that go from memory to the instruction untouched leave the registers to the sums.
    direct = not quantised and a.dtype.name == b.dtype.name == mode and size < 4
    longest = _LONGEST.get(mode, _LONGEST_ON_TENSOR_CORES)
    if mode == "float32" and not problem.types.acc.is_float:
        longest = _LONGEST_EXACT_IN_FLOAT32
    chunk = longest if sizes.k > longest else 0
    streams = direct and aligned and not problem.window and all(map(_has_wide_loads, (a, b)))
    tma = streams and core.capability >= (9, 0) and _suits_tma(problem, sizes)

    # A long epilogue takes registers from the tile, and so do float8's short sums.
    simple = len(problem.expression.steps) < 8 and problem.types.steps.size == 4
    simple = simple and not mode.startswith("float8")
    if not streams or chunk:
        room = 64 * 64
    elif not simple:
        room = 64 * 128
    else:
        room = 128 * 256 if tma and core.capability[0] == 9 else 128 * 128
    rows, columns = _tile(problem, sizes, core, room)

    depth = (128 if streams else 64) // size if mode != "float32" else 16
    depth = 64 if rounds else max(depth, 16)
    if rows == 16 and streams:  # memory is the limit, so more must be on its way
        depth *= 2
    if levels:
        depth = problem.packing.cell if rows > 16 else 128
    elif quantised:
        depth = min(problem.packing.cell, 16 if size == 8 else 32)
    warps = 8 if rows * columns > (64 * 128 if streams else 16 * 64) else 4
    stage = (rows * a.dtype.size + columns * b.dtype.size) * depth
    stages = max(1, min(4 if direct else 3, (core.shared_memory - (32 << 10)) // stage))
    splits = _splits(problem, core, sizes.tiles(rows, columns), depth)
    return Schedule(
        "triton", mode, rows, columns, depth, warps, splits, stages, chunk, rounds, levels, tma
    )


def _wmma_mode(problem: Problem, core: TensorCore) -> str | None:
    a, b = problem.tensors[:2]
    if problem.window or problem.selection or a.folds or b.folds or scheme_of(problem):
        return None
    if {a.dtype, b.dtype} <= {INT8, UINT8} and "int8" in core.precision_modes:
        return "int8"
    if a.dtype == b.dtype == FLOAT16 and "float16" in core.precision_modes:
        return "float16"
    return None


def _mode(problem: Problem, modes: frozenset[str]) -> tuple[str, bool, bool]:
    """The fastest that is exact, or that `precision` permits; and `rounds` and `levels`."""
    a, b = problem.tensors[0].dtype, problem.tensors[1].dtype
    acc, precision = problem.types.acc, problem.precision
    if not acc.is_float:
        return "int8" if "int8" in modes else "float32", False, False
    if acc == FLOAT64:
        return "float64", False, False
    planes, scheme = problem.packing, scheme_of(problem)
    format = scheme.format if scheme else None
    if format and not (modes and planes.has_whole_groups):
        return "float32", False, False
    if format:  # whose levels must be held exactly
        small = format.is_float or max(map(abs, format.table), default=2**format.bits) <= 16
        holds = {"int8": not format.is_float, FLOAT8_E4M3.name: small}
        b = FLOAT8_E4M3 if format.is_float else INT8
        if precision in holds and not (holds[precision] and planes.cell >= 32):
            precision = "bfloat16"
    if (
        precision == FLOAT8_E4M3.name
        and precision in modes
        and a.is_float
        and a.size == 1
        and a == b
    ):
        return a.name, False, bool(format)
    if precision in ("int8", FLOAT8_E4M3.name) and precision in modes:
        return precision, True, bool(format)
    exact = [x.name for x in (FLOAT16, BFLOAT16) if _holds(x, a) and _holds(x, b)]
    permitted = {None: [], "tf32": ["tf32"]}.get(precision, ["bfloat16"])
    mode = next((mode for mode in (*exact, *permitted) if mode in modes), "float32")
    return mode, False, bool(format) and mode != "float32"


def _holds(half: DType, dtype: DType) -> bool:
    return dtype in (half, BOOL) or dtype.size == 1


def _tile(problem: Problem, sizes: Sizes, core: TensorCore, room: int) -> tuple[int, int]:
    """The largest that the registers hold, unless smaller ones are needed to fill the card."""

    def side(size: int, asked: int | None, most: int) -> int:
        power = round(math.log2(asked)) if asked else (size - 1).bit_length()
        return min(most, max(16, 1 << power))

    most = 128 if room > 64 * 64 else 64
    rows = side(sizes.m, problem.tile[0], most)
    columns = side(sizes.n, problem.tile[1], min(room // rows, 256 if rows == 128 else most))
    while problem.tile == (None, None) and sizes.tiles(rows, columns) < core.cores:
        if columns > max(32, rows // 2):
            columns //= 2
        elif rows > 64:
            rows //= 2
        else:
            break
    return rows, columns


def _splits(problem: Problem, core: TensorCore, tiles: int, depth: int) -> int:
    """A second kernel is worth its launch only if half of the card would be idle."""
    if problem.selection or 2 * tiles > core.cores:
        return 1
    return max(1, min(_MOST_PARTS, 2 * core.cores // tiles, problem.k // max(8 * depth, 512)))


def _has_wide_loads(operand: Matrices) -> bool:
    """Whether its rows or its columns are contiguous, and each starts at a multiple of 16 bytes."""
    if operand.folds or operand.dtype.size not in (operand.row, operand.column):
        return False
    pitch = operand.row if operand.column == operand.dtype.size else operand.column
    return not any(stride % 16 for stride in (*operand.batch, pitch))


def _suits_tma(problem: Problem, sizes: Sizes) -> bool:
    if problem.batch or problem.selection:
        return False
    strides = (sorted((x.row, x.column)) for x in problem.tensors[:2])
    is_large = all(256 <= size < 1 << 31 for size in (sizes.m, sizes.k, sizes.n))
    return is_large and all(0 < step < pitch < 1 << 40 for step, pitch in strides)
