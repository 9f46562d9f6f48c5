"""The Triton kernel: a tile of a product or of a convolution's implicit one, over a part of K."""

from contextlib import ExitStack
from typing import Any

from ...core.counting import ceil_div, round_up
from ...core.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType
from ...core.problem import Problem
from ...jit.convert import convert, element_of
from ...jit.ir import F32, U8, Value
from ..schedule import Schedule, scheme_of
from .codes import codes_of
from .operands import Operands
from .source import Kernel, Source, Tile
from .store import acc_addresses, block_of, place_tile, store_tile


def accumulator(problem: Problem, schedule: Schedule) -> DType:
    """The instruction's own type of sums."""
    exact = schedule.mode == "int8" and not problem.types.acc.is_float
    return INT32 if exact else FLOAT64 if schedule.mode == "float64" else FLOAT32


def generate_product(problem: Problem, schedule: Schedule, aligned: bool, blocks: int) -> Kernel:
    """`blocks` is how many the card runs at once, for a persistent grid."""
    return _Product(problem, schedule, aligned).generate(blocks)


def _dot_options(mode: str, depth: int) -> str:
    if mode.startswith("float8"):
        return f", max_num_imprecise_acc={depth}"
    return {"float32": ', input_precision="ieee"', "tf32": ', input_precision="tf32"'}.get(mode, "")


class _Product(Operands):
    def __init__(self, problem: Problem, schedule: Schedule, aligned: bool) -> None:
        super().__init__(problem, schedule, Source(aligned))
        self.planes: Any = problem.packing if scheme_of(problem) else None
        # Triton multiplies no unsigned bytes, so they are moved by 128, and the sums moved back.
        exact = accumulator(problem, schedule) == INT32
        self.flips = [exact and tensor.dtype == UINT8 for tensor in (self.a, self.b)]

    def generate(self, blocks: int) -> Kernel:
        source, schedule, problem = self.source, self.schedule, self.problem
        sizes = self.sizes._replace(n=block_of(problem)) if problem.selection else self.sizes
        tiles = sizes.tiles(schedule.rows, schedule.columns) * schedule.splits
        if tiles >= 1 << 31:
            raise ValueError(f"the result has {tiles} tiles, and CUDA runs at most 2^31 - 1")
        k = source.size("K", sizes.k)
        with ExitStack() as loops:
            if schedule.tma:
                self.describe_for_tma("a", 0, "MK", [schedule.rows, schedule.depth])
                self.describe_for_tma("b", 1, "KN", [schedule.depth, schedule.columns])
                count = source.size("tiles", tiles, hint=False)
                each = (
                    f"tl.program_id(0), {count}, tl.num_programs(0), flatten={not schedule.chunk}"
                )
                loops.enter_context(source.block(f"for turn in tl.range({each})"))
                source("tile = turn + tl.zeros((), tl.int32)")
            else:
                widened = ".to(tl.int64)" if max(sizes) >= 1 << 30 else ""
                source(f"tile = tl.program_id(0){widened}")
            source(f"start, stop = 0, {k}")
            if schedule.splits > 1:
                splits = source.size("parts", schedule.splits, hint=False)
                unit = max(schedule.depth, 128)
                share = source.size("share", round_up(ceil_div(sizes.k, schedule.splits), unit))
                source(f"part, tile = tile % {splits}, tile // {splits}")
                source(
                    f"start = part.to({k}.dtype) * {share}",
                    f"stop = tl.minimum(start + {share}, {k})",
                )
            place_tile(source, problem, schedule.rows, schedule.columns)
            total = self.acc()
            if schedule.splits == 1:
                store_tile(source, problem, total)
            else:
                place, stride = acc_addresses(source, problem, problem.types.acc, 1)
                source(f"tl.store({place} + part.to(tl.int64) * {stride}, {total}, m_in & n_in)")
        return source.kernel(
            min(tiles, blocks) if schedule.tma else tiles, schedule.warps, schedule.stages
        )

    def acc(self) -> Value:
        source, schedule, acc = self.source, self.schedule, self.problem.types.acc
        shape, first, end = (schedule.rows, schedule.columns), "start", "stop"
        total = source.value(element_of(acc), f"tl.zeros({shape}, tl.{acc.name})")
        self.start_a()
        with ExitStack() as loops:
            if schedule.chunk:
                loops.enter_context(
                    source.block(f"for chunk in range(start, stop, {schedule.chunk})")
                )
                first, end = "chunk", f"tl.minimum(stop, chunk + {schedule.chunk})"
            source(f"sums = tl.zeros({shape}, tl.{accumulator(self.problem, schedule).name})")
            if any(self.flips):
                source(f"a_sums = tl.zeros(({schedule.rows}, 1), tl.int32)")
                source(f"b_sums = tl.zeros((1, {schedule.columns}), tl.int32)")
            with source.block(f"for at in range({first}, {end}, {schedule.depth})"):
                step = min(schedule.depth, self.planes.cell) if self.planes else schedule.depth
                for offset in range(0, schedule.depth, step):
                    source(f"k = at + {offset} + tl.zeros((), K.dtype)")
                    self.step(step)
            moved = " + 128 * (a_sums + b_sums)" if any(self.flips) else ""
            source(f"{total} {'+=' if schedule.chunk else '='} (sums{moved}).to(tl.{acc.name})")
        return total

    def step(self, depth: int) -> None:
        source, schedule = self.source, self.schedule
        source(
            f"across_k = k + tl.arange(0, {depth})[None, :]",
            f"down_k = k + tl.arange(0, {depth})[:, None]",
        )
        a = self.tile_of_a(depth)
        options = _dot_options(schedule.mode, depth)
        if self.planes:
            self.step_on_codes(a, depth, options)
            return
        b = self.tile_of_b(depth)
        if schedule.rounds:
            a, a_scale = self.rounded(a, self.a.dtype, 1)
            b, b_scale = self.rounded(b, self.b.dtype, 0)
            source(
                f"rounded_sums = tl.dot({a}, {b}{options}).to(tl.float32)",
                f"sums = tl.fma(rounded_sums, {a_scale * b_scale}, sums)",
            )
            return
        a, b = self.operand(a, self.a.dtype), self.operand(b, self.b.dtype)
        if self.flips[0]:  # (a + 128) b, and then (a + 128 or a) 128
            source(f"b_sums += tl.sum({b}.to(tl.int32), 0, keep_dims=True)")
        if self.flips[1]:
            source(f"a_sums += tl.sum({a}.to(tl.int32), 1, keep_dims=True)")
        if all(self.flips):
            source(f"a_sums += {128 * depth}")
        source(f"sums = tl.dot({a}, {b}, sums, out_dtype=sums.dtype{options})")

    def step_on_codes(self, a: Value, depth: int, options: str) -> None:
        source, schedule = self.source, self.schedule
        levels, dtype, scale, zero, offset = codes = codes_of(source, self.planes, depth)
        if not schedule.levels:
            b = self.operand(codes.values(source), FLOAT32)
            a = self.operand(a, self.a.dtype)
            source(f"sums = tl.dot({a}, {b}, sums, out_dtype=sums.dtype{options})")
            return
        if dtype.name == schedule.mode:
            b = source.value(U8, f"{levels}.to({self.native}, bitcast=True)")
        else:
            b = source.value(U8, f"{convert(source, levels, dtype, FLOAT32)}.to({self.native})")
        if schedule.rounds:
            a, a_scale = self.rounded(a, self.a.dtype, 1)
        else:
            a, a_scale = self.operand(a, self.a.dtype), None
        part: Value = source.value(F32, f"tl.dot({a}, {b}{options}).to(tl.float32)")
        if zero is not None or offset is not None:
            row_acc = source.value(F32, f"tl.sum({a}.to(tl.float32), 1, keep_dims=True)")
        acc: Value = Tile(source, F32, "sums")
        if offset is not None:
            acc = row_acc.times_plus(offset if a_scale is None else offset * a_scale, acc)
        part = part if zero is None else row_acc.times_plus(-zero, part)
        source(f"sums = {part.times_plus(scale if a_scale is None else scale * a_scale, acc)}")
