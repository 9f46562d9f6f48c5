"""A depthwise convolution with vectors along channels, which lie side by side.

The image is read in place. An item is a row of outputs, and the grid's rows are pixels. Each line
of a table has the addresses of the pixels that a few outputs read, for one tap or for all that lie
across. Padding is a pixel in scratch.
"""

from functools import partial
from typing import NamedTuple

from ... import system
from ...core.counting import ceil_div, even_share
from ...core.dtypes import INT32, DType
from ...core.problem import Problem
from ...core.window import Window
from ...jit.convert import convert, element_of
from ...jit.ir import I32, I64, POINTER, Module, Value, Variable
from ..epilogue import Epilogue, EpilogueKernel, EpilogueRecord, is_column_major
from ..grid import Grid, GridTask, Partition, grid_step, plain_summary, take
from ..runtime.program import Binding, Program, Scratch, constant, task_cycles, threads_for
from ..target.caches import CACHE_LINE, FAR
from ..target.isa import Isa
from ..target.vectors import in_order, load
from .depthwise import Filter, cycles_of, filter_panels
from .image import Image, padding_of

_PIXELS = 4  # summed at once, which hides an add's latency
_MOST_TAPS = 1024  # which are one running sum
_MOST_BYTES = 4 << 20  # of the filter, which a task may have to convert
_MOST_SLIDING_TAPS = 7  # whose weights fit sixteen registers beside the accumulators


def suits(isa: Isa, problem: Problem, window: Window, dtype: DType) -> bool:
    x, lanes = problem.tensors[0], isa.lanes(dtype)
    together = (
        x.column == x.dtype.size and window.run >= lanes // 2 and not is_column_major(problem)
    )
    whole_runs = window.run == window.groups or window.run % lanes == 0
    small = problem.k <= _MOST_TAPS and problem.k * window.groups * dtype.size <= _MOST_BYTES
    return window.channels == window.filters == 1 and together and whole_runs and small


def plan(
    isa: Isa,
    problem: Problem,
    window: Window,
    most_threads: int,
    tensors: list[Binding],
    dtype: DType,
) -> Program:
    x, (down, across), lanes, scratch = problem.tensors[0], window[:2], isa.lanes(dtype), Scratch()
    threads = threads_for(cycles := cycles_of(problem, lanes), most_threads)
    items = problem.matrices * task_cycles(cycles, threads) / cycles
    pixels = even_share(problem.m, int(problem.m * items), _PIXELS)
    tasks = Partition(threads, max(1, int(items)), pixels, problem.n, problem.k, cycles)
    slides = across.dilation == 1 and across.stride < across.taps <= _MOST_SLIDING_TAPS
    taps, advance = (across.taps, across.stride) if slides else (1, 1)
    epilogue = EpilogueKernel.of(problem, problem.types.acc)
    tail = ceil_div(problem.n % (2 * lanes), lanes)
    kernel = _Kernel(x.dtype, x.byte_swapped, dtype, tail, epilogue, taps, advance)
    dense = x.row == problem.n * x.dtype.size and x.batch[2] == across.size * x.row
    far = problem.batch[0] * down.size * x.batch[2] > FAR * system.caches().level2 * threads
    record = _Record(
        Grid.of(tasks, (problem.matrices, problem.m, problem.k, problem.n), problem),
        EpilogueRecord.of(None, problem, 0, 0),
        Image.of(problem, window, problem),
        Filter.of(isa, problem, dtype, window.groups, scratch),
        scratch.reserve((problem.n + lanes) * x.dtype.size),
        scratch.reserve(8 * kernel.places * problem.k // taps),
        down.stride * (dense and far and down.stride * across.stride <= 4),
    )
    step = grid_step(kernel, record, [constant(problem.m), *tensors], tasks, scratch)
    about = "depthwise, along channels", dtype, (_PIXELS, 2 * lanes), tasks, step
    return Program([step], 0, partial(plain_summary, isa, *about, *record.filter.packs(dtype)))


class _Record(NamedTuple):
    grid: Grid
    epilogue: EpilogueRecord  # which is compiled into the task
    image: Image
    filter: Filter
    padding_scratch: int
    table_scratch: int
    rows_ahead: int  # of the image, to fetch


class _Kernel(NamedTuple):
    x: DType
    byte_swapped: bool
    dtype: DType  # of the arithmetic
    tail: int  # vectors of channels after the last whole pair, of which the last may be partial
    epilogue: EpilogueKernel
    taps: int  # across, that share what they read with neighbouring outputs; or 1
    advance: int  # places in the table from one output to the next

    @property
    def places(self) -> int:
        """In a line of the table of pixels."""
        return (_PIXELS - 1) * self.advance + self.taps

    def generate(self, module: Module, isa: Isa) -> None:
        _Task(module, isa, self).generate()


class _Task(GridTask):
    def __init__(self, module: Module, isa: Isa, spec: _Kernel) -> None:
        super().__init__(module, _Record)
        self.image = self.record.image
        self.table = self.scratch + self.record.table_scratch
        self.padding = self.scratch + self.record.padding_scratch
        self.isa, self.spec, self.lanes = isa, spec, isa.lanes(spec.dtype)

    def generate(self) -> None:
        function, grid, image, spec = self.function, self.grid, self.image, self.spec
        panels = filter_panels(self, self.isa, self.row.like(0), image.groups)
        zero_point = convert(
            self.isa, padding_of(self, image).to(I32).splat(self.lanes), INT32, spec.x
        )
        with function.loop(0, grid.n, self.lanes) as channel:
            (self.padding + channel * spec.x.size).store(in_order(zero_point, spec.byte_swapped))

        with function.loop(self.first_item, self.end_item) as item:
            rest = Variable(item)
            top = take(rest, image.rows) * image.stride_down - image.top
            run = take(
                rest,
                function.choose(
                    grid.n < image.groups, lambda: image.groups // grid.n, lambda: item.like(1)
                ),
            )
            x = self.base(0) + (rest.value * image.image_stride + run * image.run_stride)
            epilogue = Epilogue(
                self.isa,
                spec.epilogue,
                self.epilogue,
                self.locate(item),
                item.like(0),
                item.like(0),
            )
            self.row_of_outputs(
                x, top, panels + run * grid.n // self.lanes * self.record.filter.vector, epilogue
            )
            self.report(epilogue.overflowed.value)

    def row_of_outputs(self, x: Value, top: Value, panels: Value, epilogue: Epilogue) -> None:
        function, grid, image, end = self.function, self.grid, self.image, self.row + self.rows
        stride, left, width, channels = image.stride_across, image.left, image.width, grid.n
        reach = (image.taps_across - 1) * image.dilation_across + (_PIXELS - 1) * stride
        bottom = top + (image.taps_down - 1) * image.dilation_down
        clear, advance = (top >= 0) & (bottom < image.height), stride * image.column_stride
        lines, b_vector, wide = grid.k // self.spec.taps, self.record.filter.vector, 2 * self.lanes
        # Taps jump about too much for the hardware to follow, so the next rows are fetched here.
        row_stride, span = image.row_stride, _PIXELS * wide * self.spec.x.size
        ahead, rows_ahead = x + (bottom + 1) * row_stride, self.record.rows_ahead
        # Away from the edges, one table serves every pixel, with a shift.
        tabulated = Variable(top.like(-1))
        with function.loop(self.row, end, _PIXELS) as pixel:
            column = pixel * stride - left
            within = clear & (column >= 0) & (column + reach < width)
            reusable = within & (tabulated.value >= 0)
            with function.when(~reusable):
                self.tabulate(x, top, column)
                tabulated.value = within.select(pixel, -1)
            shift = reusable.select((pixel - tabulated.value) * advance, 0)
            fetch = Variable(ahead + pixel * advance)

            def convolve(channel: Value, vectors: int, count: Value | None) -> None:
                weights = panels + channel // self.lanes * b_vector
                at = shift + channel * self.spec.x.size
                with function.loop(0, rows_ahead) as row, function.loop(0, stride) as turn:
                    start = fetch.value + (row * row_stride + turn * span)
                    for offset in range(0, span, CACHE_LINE):
                        (start + offset).prefetch(level=2)
                fetch.value += stride * span
                totals = self.accumulate(
                    at, [weights + b_vector * i for i in range(vectors)], lines, count
                )
                for i, total in enumerate(totals):
                    with function.when(pixel + i < end):
                        epilogue.apply(total, pixel + i, channel, count)

            with function.loop(0, channels & -wide, wide) as channel:
                convolve(channel, 2, None)
            if self.spec.tail:
                convolve(channels & -wide, self.spec.tail, channels & (wide - 1))

    def tabulate(self, x: Value, top: Value, left: Value) -> None:
        function, image, spec = self.function, self.image, self.spec
        step = image.stride_across if spec.taps == 1 else 1
        starts = function.lane_numbers(spec.places).to(I64) * step + left
        line = Variable(self.table)
        with function.loop(0, image.taps_across, spec.taps) as across:
            columns = starts + across * image.dilation_across
            places = columns * image.column_stride + x.to(I64)
            present = (columns >= 0) & (columns < image.width)
            with function.loop(0, image.taps_down) as down:
                row = top + down * image.dilation_down
                there = present & (row >= 0) & (row < image.height)
                line.value.store(
                    there.select(places + row * image.row_stride, self.padding.to(I64))
                )
                line.value += 8 * spec.places

    def accumulate(
        self, at: Value, panels: list[Value], lines: Value, count: Value | None
    ) -> list[Value]:
        function, spec = self.function, self.spec
        vector, stored = (element_of(x).vector(self.lanes) for x in (spec.dtype, spec.x))
        zero = function.constant(0, vector)
        totals = [[Variable(zero) for _ in panels] for _ in range(_PIXELS)]
        with function.loop(0, lines) as line:
            for i, panel in enumerate(panels):
                taps = (line + lines * tap for tap in range(spec.taps))
                last = (
                    count - i * self.lanes if count is not None and i == len(panels) - 1 else None
                )
                weights = [(panel + tap * self.isa.vector).load(vector) for tap in taps]
                for place in range(spec.places):
                    x = (self.table + (line * spec.places + place) * 8).load(POINTER) + at
                    values = load(self.isa, x + i * self.lanes * spec.x.size, stored, last)
                    values = convert(
                        self.isa, in_order(values, spec.byte_swapped), spec.x, spec.dtype
                    )
                    for pixel, row in enumerate(totals):
                        if 0 <= (tap := place - pixel * spec.advance) < spec.taps:
                            row[i].value = values.times_plus(weights[tap], row[i].value)
        lanes, acc = range(self.lanes * len(panels)), element_of(spec.epilogue.types.acc)
        return [row[0].value.shuffle(lanes, row[-1].value).to(acc) for row in totals]
