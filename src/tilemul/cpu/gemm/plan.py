"""From a strategy to its record: where a, b and the accumulators lie, and which kernels run."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from ... import system
from ...core.counting import ceil_div, even_share, round_up
from ...core.dtypes import FLOAT32, FLOAT64, DType
from ...core.problem import RESULT, Problem
from ..epilogue import EpilogueKernel, EpilogueRecord, Sink
from ..grid import Grid, Partition, grid_step, slots_of
from ..runtime.program import Binding, Program, Scratch, Step, Summary, constant, slot
from ..runtime.records import Kernel, Table
from ..splitk import program_for
from ..target.caches import CACHE_LINE, FAR, padded
from ..target.isa import Isa
from .amx import AmxMicrokernel
from .dot import DotMicrokernel
from .macrokernel import Blocking, Gemm, Macrokernel, ReadingA, ReadingB
from .microkernel import Microkernel, Strides
from .operands import UNROLL, OperandLayout, folds_table
from .pack import PackKernel
from .partition import partition
from .register_tile import MAX_SIDE
from .strategies import Feed, Strategies, Strategy

_BAND_CYCLES = 3_000  # of work for one call of a kernel
_LEAST_SHARED_BLOCK = 128
_MOST_FUSED_CYCLES = 128  # of products for one accumulator, beside which an epilogue is little
_LEAST_FUSED_CYCLES = 20_000  # of a call, to be worth compiling one more kernel
_MAX_FLOAT32_BLOCKS = 1024  # more than this many are added up in float64

Sinks = Callable[[Problem], Sink]


class GemmPlanner:
    """Lays out one strategy. `quant` extends it with its own packers and microkernels."""

    strategies = Strategies

    @classmethod
    def cheapest(cls, isa: Isa, problem: Problem) -> Strategy:
        return min(cls.strategies.all(isa, problem, prunes=True), key=attrgetter("total_cycles"))

    def __init__(
        self,
        isa: Isa,
        strategy: Strategy,
        most_threads: int,
        general: bool = False,
        tasks: Partition | None = None,
    ) -> None:
        """With `general`, one microkernel serves every tile and edge, at some cost in speed.
        `tasks` are for a caller that shares the work out itself."""
        self.general = general and not strategy.instruction.has_tile_registers
        self.chains = (
            4 if strategy.along_k and strategy.tile_rows * strategy.tile_columns <= 2 else 1
        )
        widest = strategy.block_columns
        self.lanes = 1 if strategy.along_k else isa.lanes(strategy.instruction.acc)
        self.depth = 1 if strategy.along_k else strategy.instruction.depth
        if self.general:
            rows = MAX_SIDE // (
                2 * self.chains if strategy.along_k else strategy.instruction.registers
            )
            strategy = strategy._replace(tile_rows=rows, tile_columns=self.lanes)
        self.isa = isa
        self.strategy = strategy
        self.problem = strategy.problem
        self.scratch = Scratch()
        self.partition = tasks = tasks or partition(strategy, most_threads, general)
        self.shifted = strategy.shifted
        self.block_k = min(strategy.block_k, round_up(tasks.k, 16))
        self.acc_k = self.problem.packing.block_k if self.problem.packing else self.block_k
        self.block_columns = even_share(tasks.columns, widest, strategy.column_unit)
        self.height = tasks.rows + self.shifted * strategy.tile_rows  # with the strip of zeros
        self.band = self.strips_in_a_band()

    def step(self, tensors: Sequence[Binding], sinks: Sinks | None = None) -> Step:
        """`tensors` are those of the problem as it was given, which the rows follow if they
        vary."""
        a, b, *others = tensors
        rows = slot(len(tensors)) if self.problem.rows_vary else constant(self.problem.m)
        arguments = [rows, *((b, a) if self.strategy.transposed else (a, b)), *others]
        record = self.record(self.problem, sinks=sinks)
        return grid_step(Macrokernel(), record, arguments, self.partition, self.scratch)

    def program(self) -> Program:
        step = self.step(slots_of(self.problem))
        return program_for(step, partial(self.summary, step))

    def record(self, placed: Problem, may_store: bool = True, sinks: Sinks | None = None) -> Gemm:
        """`placed` has the result's strides, and `may_store` says if tiles could go by them."""
        strategy, problem, tasks = self.strategy, self.problem, self.partition
        sizes = problem.matrices, problem.m, problem.k, problem.n
        grid = Grid.of(tasks, sizes, placed, strategy.tile_rows * problem.rows_vary)
        b, b_layout, b_strides = self.place_b()
        a, a_step, a_strides = self.place_a()
        acc, epilogue, places = self.place_acc(placed, grid.splits, may_store, sinks)
        lines, (strips, strip, ahead_tile, ahead_pass) = self.fetch_ahead(b_strides[0])
        kernels = self.microkernels(partial(self.microkernel, a_step, b_layout, acc, lines))
        fused = self.fused(kernels, epilogue.kernel) if may_store else []
        tile = strategy.tile_rows, strategy.tile_columns
        blocking = Blocking(
            self.block_k,
            self.block_columns,
            *tile,
            self.band,
            kernels,
            fused,
            self.shifted,
            strips,
            strip,
            *places,
        )
        strides = Strides(
            *a_strides, *b_strides, ahead_tile, ahead_pass, epilogue.acc_row, self.acc_k
        )
        # Packers read a folded operand through tables of offsets, for a block's lines and K.
        entries = max(tasks.rows, self.block_columns) + self.block_k + 64
        table = self.scratch.reserve(8 * entries) if a.folds or b.folds else 0
        return Gemm(grid, epilogue, strides, blocking, a, b, table)

    @property
    def indirect(self) -> bool:
        """Whether the microkernel finds a's rows through a table, as im2col leaves them."""
        return bool(self.problem.window)

    def strips_in_a_band(self) -> int:
        """Enough to pay for calling the kernels, where a strip is little work."""
        strategy, problem = self.strategy, self.problem
        share = strategy.tile_rows / problem.m * min(1, self.block_columns / problem.n)
        cycles = strategy.cycles * share / max(1, ceil_div(problem.k, self.block_k))
        acc = strategy.tile_rows * self.block_columns * problem.types.acc.size
        return max(1, min(int(_BAND_CYCLES / cycles), system.caches().level1 // 4 // acc))

    @staticmethod
    def b_packer(layout: OperandLayout, dtype: DType, lanes: int, depth: int) -> Kernel:
        return PackKernel(layout, dtype, lanes, depth)

    def place_b(self) -> tuple[ReadingB, OperandLayout, tuple[int, int, int]]:
        """How it is read; and how it lies for the microkernel, with the strides that that takes."""
        (layout, dtype, packed, _), b = self.strategy.b, self.problem.tensors[1]
        pack = self.b_packer(layout, dtype, self.lanes, self.depth) if packed else None
        if panels := self.problem.packing:
            block, vector = self.block_k // panels.block_k * panels.block, panels.panel
            reading = ReadingB(pack, block, vector, layout.width.bit_length() - 1, b.row, [])
        elif b.folds:
            reading = ReadingB(pack, 0, 0, 0, 0, folds_table(b.transposed()))
        else:
            vector = self.lanes * b.column
            reading = ReadingB(pack, self.block_k * b.row, b.column, 0, b.row, [])
        if packed:
            layout = OperandLayout(dtype, "panels", False, self.lanes, self.depth)
            vector = padded(self.block_k * self.lanes * dtype.size)
            self.scratch.reserve(vector * ceil_div(self.block_columns, self.lanes))
        return reading, layout, (vector, b.row, vector * self.strategy.tile_columns // self.lanes)

    def place_a(self) -> tuple[ReadingA, int | None, tuple[int, int, int]]:
        """How it is read; its step along K, if that is one of the few that microkernels are
        compiled for; and the strides that they take."""
        (layout, dtype, packed, _), a = self.strategy.a, self.problem.tensors[0]
        rows, unit = self.strategy.tile_rows, self.depth * dtype.size
        reading = ReadingA(None, a.row, a.column, [], 0, 0)
        if self.indirect:
            return reading, unit, (8 * rows, 0, dtype.size)
        if not packed:
            strides = rows * a.row, a.row, self.depth * a.column
            return reading, unit if layout.order == "k" else None, strides
        pack, width, panel = self.a_packer()
        start = self.scratch.reserve(panel * ceil_div(self.height, width))
        memory = (0, 0, folds_table(a)) if a.folds else (a.row, a.column, [])
        strides = panel * rows // width, panel if width == 1 else unit, width * unit
        return ReadingA(pack, *memory, start, panel), width * unit, strides

    def a_packer(self) -> tuple[Kernel, int, int]:
        """And the rows and bytes of its panels."""
        strategy, (layout, dtype, _, _) = self.strategy, self.strategy.a
        needs_lines = strategy.along_k or strategy.instruction.has_tile_registers
        width = strategy.tile_rows if layout.order == "lines" and not needs_lines else 1
        pack = PackKernel(layout, dtype, width, self.depth, self.shifted)
        return pack, width, padded(self.block_k * width * dtype.size)

    def place_acc(
        self, placed: Problem, splits: int, may_store: bool, sinks: Sinks | None
    ) -> tuple[DType, EpilogueRecord, tuple[int, int, int, int]]:
        """The type that accumulators are stored in, the epilogue, and the end of `Blocking`."""
        problem, tasks, dtype = self.problem, self.partition, self.problem.types.acc
        if dtype == FLOAT32 and tasks.k > _MAX_FLOAT32_BLOCKS * self.acc_k:
            dtype = FLOAT64
        blocks, (result, *inputs) = ceil_div(tasks.k, self.block_k), problem.tensors[RESULT:]
        kernel = EpilogueKernel.of(
            problem, dtype, splits > 1, self.shifted, sinks and sinks(problem)
        )
        # The result can hold unfinished accumulators, unless an input may be that very memory.
        direct = needless = kernel.is_needless
        if blocks > 1 and not needless:
            direct = kernel.can_hold_acc and all(x.strides != result.strides for x in inputs)
        # Two threads' columns meet within a cache line, which every short block would fight over.
        direct &= tasks.columns >= problem.n or self.block_k >= _LEAST_SHARED_BLOCK or blocks <= 2
        direct &= may_store
        row, size, start, reused = result.row, 0, 0, not direct and blocks == splits == 1
        if splits > 1:
            row = problem.n * dtype.size
            size = padded(row * self.height)
        elif not direct:
            row = padded((self.block_columns if reused else tasks.columns) * dtype.size)
            few = reused and not kernel.transposed
            start = self.scratch.reserve(
                row * ((self.band + 1) * self.strategy.tile_rows if few else self.height)
            )
        used = None if direct and needless else kernel
        record = EpilogueRecord.of(used, placed, row, dtype.size, splits, size)
        return dtype, record, (direct, reused, kernel.transposed, start)

    def fetch_ahead(self, b_vector: int) -> tuple[int, tuple[int, int, int, int]]:
        """Has the first strips fetch the next block of b. Gives the cache lines for each pass of a
        microkernel's loop; then how many strips fetch, and the strides by strip, tile and pass."""
        strategy, problem = self.strategy, self.problem
        layout, b, nothing = strategy.b.layout, problem.tensors[1], (0, (0, 0, 0, 0))
        if self.general:
            return nothing
        if strategy.along_k:
            distance = self.lines_ahead() * b_vector
            return bool(distance), (0, 0, 0, distance)
        if problem.m <= strategy.tile_rows or self.band > 1 or layout.qblock:
            return nothing  # b streams, or is small
        if problem.packing:  # `row` is a tile's b, for one step
            steps = problem.packing.block_k / self.depth
            row = int(problem.packing.panel / steps * strategy.tile_columns / layout.width)
            strips = UNROLL + 1  # the last is for what rounding down left
            if (few := ceil_div(problem.m, strategy.tile_rows)) < strips:  # each then takes more
                strips, row = few, ceil_div(UNROLL * row * 33, 32 * few)
            passes = ceil_div(self.block_k, UNROLL * self.depth)
            tiles = ceil_div(self.block_columns, strategy.tile_columns)
            return ceil_div(row, CACHE_LINE), (strips, tiles * passes * row, passes * row, row)
        if layout.order == "lines" and strategy.b.packed:
            strips, row = UNROLL * self.depth, strategy.tile_columns * layout.dtype.size
            return ceil_div(row, CACHE_LINE), (strips, b.row, row, strips * b.row)
        return nothing

    def lines_ahead(self) -> int:
        """How far on in b a dot microkernel fetches, if a few streams would not keep memory
        busy."""
        strategy, problem = self.strategy, self.problem
        line = problem.k * strategy.b.layout.dtype.size
        is_far = not strategy.b.packed and line * problem.n > FAR * system.caches().level2
        if problem.m > strategy.tile_rows or (problem.selection and problem.selection.lengths):
            return self.block_columns * is_far
        return strategy.tile_columns * (strategy.tile_rows > 1 and strategy.tile_columns <= 4)

    @property
    def streams_a(self) -> bool:
        """Whether a comes from afar, and each strip is too little work to hide that."""
        (layout, dtype, packed, _), problem = self.strategy.a, self.problem
        size = problem.matrices * problem.m * problem.k * dtype.size
        is_far = size > FAR * system.caches().level2
        return is_far and not packed and layout.order == "k" and problem.n <= self.block_columns

    def microkernels(self, of_size: Callable[[int, int], Kernel]) -> Table:
        """`Blocking`'s table, with only those heights and widths that the tasks can have."""
        problem, rows, columns = self.problem, self.strategy.tile_rows, self.strategy.tile_columns
        if self.general:
            return [of_size(rows, columns)] * (2 * rows)
        table: Table = [0] * (2 * rows)
        tallest, last = min(self.partition.rows, problem.m), (problem.m - 1) % self.partition.rows
        heights = {(tallest - 1 + self.shifted) % rows + 1, (last + self.shifted) % rows + 1}
        heights |= {rows} if tallest + self.shifted > rows else set()
        for height in range(1, rows + 1) if problem.rows_vary else heights:
            for edge, width in enumerate((columns * (problem.n >= columns), problem.n % columns)):
                table[2 * height - 2 + edge] = width and of_size(height, width)
        return table

    def fused(self, kernels: Table, epilogue: Any) -> Table:
        """Where K is short, the tallest microkernels run the epilogue themselves. That saves a
        store and a load for each accumulator, and its steps overlap the next tile's products."""
        strategy, problem, instruction = self.strategy, self.problem, self.strategy.instruction
        cycles = problem.k / instruction.depth / instruction.rate
        is_short = cycles <= _MOST_FUSED_CYCLES and problem.k <= min(self.block_k, self.acc_k)
        repays = (
            strategy.total_cycles >= _LEAST_FUSED_CYCLES
            and self.partition.rows > strategy.tile_rows
        )
        if not (epilogue and epilogue.can_fuse and is_short and repays) or self.general:
            return []
        pair = kernels[-2:]
        if not all("epilogue" in x._fields for x in pair if x):
            return []
        return [x and x._replace(epilogue=epilogue) for x in pair]

    def microkernel(
        self,
        a_step: int | None,
        b: OperandLayout,
        acc: DType,
        prefetch: int,
        rows: int,
        columns: int,
    ) -> Kernel:
        strategy, instruction, general = self.strategy, self.strategy.instruction, self.general
        a = strategy.a.dtype if strategy.a.packed else strategy.a.layout.dtype
        vectors, ragged = ceil_div(columns, self.lanes), general or columns % self.lanes > 0
        if strategy.along_k:
            return DotMicrokernel(
                instruction, rows, columns, self.chains, a, b.dtype, acc, bool(prefetch), general
            )
        if instruction.has_tile_registers:
            return AmxMicrokernel(instruction, rows, vectors, a, strategy.b.dtype, acc, ragged)
        operands = a, None if general else a_step, b, strategy.b.dtype
        how = self.indirect, self.streams_a, general
        return Microkernel(instruction, rows, vectors, *operands, acc, ragged, prefetch, *how)

    @property
    def name(self) -> str:
        return "dot microkernel" if self.strategy.along_k else "microkernel"

    def packs(self, name: str, feed: Feed) -> str:
        return name if feed.layout.dtype == feed.dtype else f"{name}, as {feed.dtype.name}"

    def summary(self, step: Step) -> Summary:
        strategy, problem, grid = self.strategy, self.problem, step.record.grid
        order = slice(None, None, -1 if strategy.transposed else 1)
        feeds = zip("ab"[order], (strategy.a, strategy.b), strict=True)
        rows, columns = min(self.partition.rows, problem.m), min(self.block_columns, problem.n)
        packing = grid.column_tasks * problem.m * strategy.a.cycles
        packing += grid.row_tasks * problem.n * strategy.b.cycles
        return Summary(
            self.name + ", on the transposed product" * strategy.transposed,
            strategy.instruction,
            (strategy.tile_rows, strategy.tile_columns)[order],  # type: ignore[arg-type]
            (rows, min(self.block_k, problem.k), columns)[order],  # type: ignore[arg-type]
            tuple(sorted(self.packs(name, feed) for name, feed in feeds if feed.packed)),
            step,
            problem.matrices * (strategy.cycles + packing),
        )
