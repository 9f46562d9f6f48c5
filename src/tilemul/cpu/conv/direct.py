"""A convolution on the product's own macrokernel: the batch is the groups, and the rows are pixels.

Only two things differ. `a` comes from im2col, and its rows are found through a table; and the
result is stored in pieces.
"""

from typing import NamedTuple

from ...core.counting import round_up
from ...core.dtypes import FLOAT32
from ...core.problem import Matrices, Problem
from ...core.window import Window
from ...jit.ir import I64, U8, Module, Value
from ..gemm.macrokernel import Gemm, GemmTask
from ..grid import Grid, grid_step
from ..quant.plan import planner_for
from ..runtime.program import Binding, Program, Summary, constant
from ..runtime.records import Record
from ..target.isa import Isa
from .im2col import Im2col, call_im2col, plan_im2col
from .image import Image, pixels_of, placing_by_pixel, store_pixels


def plan(
    isa: Isa, problem: Problem, window: Window, threads: int, tensors: list[Binding]
) -> Program:
    placing, (x, filters, *_) = placing_by_pixel(problem), problem.tensors
    groups, width = window.groups, problem.packing.layout.width
    leads = {group * window.filters % width for group in range(min(groups, width))}
    columns = round_up(max(leads) + window.filters, width) if any(leads) else window.filters
    pixels = Matrices(x.dtype, False, (0,), problem.k * x.dtype.size, x.dtype.size)
    product = problem._replace(
        batch=(groups,),
        m=pixels_of(problem),
        n=columns,
        tensors=(
            pixels,
            filters._replace(batch=(1,)),
            *(t._replace(batch=(0,)) for t in placing.tensors[2:]),
        ),
    )
    kind = planner_for(product)
    planner = kind(isa, kind.cheapest(isa, product), threads)
    strategy, rows, scratch = planner.strategy, planner.partition.rows, planner.scratch
    gemm = planner.record(placing, not placing.batch and groups == 1 and placing.m == product.m)
    dtype = strategy.a.dtype if planner.indirect else FLOAT32
    im2col, image, size = plan_im2col(isa, problem, window, placing, dtype, strategy.shifted, rows)
    sizes = size, 8 * (rows + strategy.tile_rows), (problem.k + 16) * strategy.shifted
    last_start = round_up(groups * window.filters, width) - round_up(columns, width)
    record = _Direct(gemm, image, im2col, last_start, *map(scratch.reserve, sizes))
    step = grid_step(_Kernel(), record, [constant(product.m), *tensors], planner.partition, scratch)

    def summary() -> Summary:
        plain = planner.summary(step)
        return plain._replace(kernel=f"{plain.kernel} on im2col")

    return Program([step], 0, summary)


class _Direct(NamedTuple):
    gemm: Gemm
    image: Image
    im2col: Im2col
    last_start: int  # the last column of the filter at which a group's tiles may start
    pixels_scratch: int
    table_scratch: int
    zeros_scratch: int

    @property
    def grid(self) -> Grid:
        return self.gemm.grid


class _Kernel(NamedTuple):
    def generate(self, module: Module, isa: Isa) -> None:
        _Convolving(module).generate()


class _Convolving(GemmTask):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.direct = Record(_Direct, self.record.address)
        self.image, self.table = self.direct.image, self.scratch + self.direct.table_scratch

    def begin(self, item: Value) -> Value:
        """A group's tiles start where a panel does, and its neighbours' columns are not stored."""
        function = self.function
        direct = self.direct
        b = self.record.b
        blocking = self.record.blocking
        self.first_filter = item * self.image.filters
        self.start = (self.first_filter >> b.shift << b.shift).at_most(direct.last_start)
        outputs = self.row, self.rows, item * self.image.channels
        call_im2col(self, direct, self.scratch + direct.pixels_scratch, self.table, *outputs)
        with function.when(blocking.shifted.differs(0)):
            zeros = self.scratch + direct.zeros_scratch
            with function.loop(0, self.grid.k, 16) as k:
                (zeros + k).store(function.constant(0x80, U8.vector(16)))
            with function.loop(self.rows, self.rows + blocking.tile_rows) as row:
                (self.table + row * 8).store(zeros)
        return self.base(1) + (self.start >> b.shift) * b.line

    def block_of_a(self, k: Value, depth: Value) -> Value:
        function, a, blocking = self.function, self.record.a, self.record.blocking
        strides = self.record.strides

        def quantised() -> Value:
            packed = self.scratch + a.scratch
            function.call(I64, a.pack, self.table, packed, self.rows, depth, k * 4, 0, a.panel)
            return packed

        def moved_on() -> Value:
            step = blocking.block_k * strides.a_step
            end = (k > 0).select(self.rows + blocking.shifted * blocking.tile_rows, 0)
            with function.loop(0, end * 8, 8) as at:
                (self.table + at).store((self.table + at).load() + step)
            return self.table

        return function.choose(a.pack.differs(0), quantised, moved_on)

    def store(self, acc: Value, zeros: Value, *where: Value) -> None:
        row, column, rows, columns = where
        first = (self.start + column).at_least(self.first_filter)
        end = (self.start + column + columns).at_most(self.first_filter + self.image.filters)
        skip = (first - self.start - column) * self.epilogue.acc_size
        store_pixels(self, self.image, acc + skip, zeros + skip, row, first, rows, end - first)
