"""A convolution with very few filters in each group, with vectors along the image's rows.

An item is one group of one image, and a task's rows and columns are those of its outputs. Each
channel is copied to padded planes, one for each phase of the strides. All rows of outputs are then
one long line, with a few unused accumulators between them, and a tap is an offset.
"""

from functools import partial
from typing import NamedTuple

from ... import system
from ...core.counting import ceil_div, even_share
from ...core.dtypes import FLOAT32, FLOAT64, INT32, DType
from ...core.problem import Matrices, Problem
from ...core.window import Axis, Window
from ...jit.convert import convert, element_of
from ...jit.ir import I32, Module, Value, Variable
from ..epilogue import EpilogueKernel, EpilogueRecord
from ..grid import Grid, GridTask, Partition, grid_step, plain_summary, take
from ..runtime.program import Binding, Program, Scratch, constant, task_cycles, threads_for
from ..runtime.records import Table
from ..target.isa import Isa
from ..target.vectors import first_lanes, gather, in_order, load
from .depthwise import Filter, cycles_of, filter_panels
from .image import Image, channel_offset, inside, padding_of

MOST_FILTERS = 3  # in a group; a microkernel's one vector of them would be mostly empty
_VECTORS = 8  # summed at once, which hides an add's latency
_MOST_STEPS = 1 << 24  # in a task, since signals are looked for between tasks
_BLOCK_TAPS = 512  # that are summed by themselves
_LONGEST_FLOAT32_SUM = 1 << 19


def plan(
    isa: Isa,
    problem: Problem,
    window: Window,
    most_threads: int,
    tensors: list[Binding],
    dtype: DType,
) -> Program:
    x, (down, across), items = problem.tensors[0], window[:2], problem.batch[0] * window.groups
    lanes, size, scratch = isa.lanes(dtype), dtype.size, Scratch()
    threads = threads_for(cycles := cycles_of(problem, lanes), most_threads)
    pieces = ceil_div(2 * threads, items) if threads > 1 else 1
    rows, columns = _block(window, problem.k, dtype, lanes, pieces)
    lefts, columns_of = _planes(across, columns)
    pitch = columns + max(offset for _, offset in columns_of)
    if pitch > 2 * max(columns, _VECTORS * lanes):  # most sums would be unused
        rows = 1
    tops, rows_of = _planes(down, rows)
    height = rows + max(offset for _, offset in rows_of)
    offsets = [
        ((((channel * len(tops) + i) * len(lefts) + j) * height + row) * pitch + column) * size
        for j, column in columns_of
        for i, row in rows_of
        for channel in range(window.channels)
    ]

    def by_plane(t: Matrices) -> Matrices:
        return t._replace(batch=(*t.batch[:2], t.column), row=t.batch[2], column=t.row)

    placing = problem._replace(
        batch=(*problem.batch[:2], problem.n),
        m=down.outputs,
        n=across.outputs,
        tensors=tuple(map(by_plane, problem.tensors)),
    )
    acc = problem.types.acc
    acc = FLOAT64 if acc == FLOAT32 and problem.k > _LONGEST_FLOAT32_SUM else acc
    each = cycles / items * rows * columns / (down.outputs * across.outputs)
    together = max(1, min(items, int(task_cycles(cycles, threads) / each)))
    tasks = Partition(threads, together, rows, columns, problem.k, cycles)
    planes, spare = window.channels * len(tops) * len(lefts), (_VECTORS + 1) * lanes
    record = _Record(
        Grid.of(tasks, (items, placing.m, problem.k, placing.n), placing),
        EpilogueRecord.of(EpilogueKernel.of(placing, acc), placing, pitch * acc.size, acc.size),
        Image.of(problem, window, placing),
        Filter.of(isa, problem, dtype, 1, scratch),
        scratch.reserve((planes * height * pitch + spare) * size),
        scratch.reserve((rows * pitch + spare) * acc.size),
        *(len(tops), len(lefts), height, pitch),
        *(tops, lefts, offsets),
    )
    stride = across.stride * x.row / x.dtype.size
    kernel = _Kernel(x.dtype, x.byte_swapped, dtype, acc, int(stride) if stride in (1, 2) else 0)
    step = grid_step(kernel, record, [constant(placing.m), *tensors], tasks, scratch)
    about = "depthwise, along rows", dtype, (1, _VECTORS * lanes), tasks, step, "a"
    return Program([step], 0, partial(plain_summary, isa, *about, *record.filter.packs(dtype)))


def _block(window: Window, k: int, dtype: DType, lanes: int, least_pieces: int) -> tuple[int, int]:
    """Outputs whose planes fit the level-1 cache, or as few as keep the borders small."""
    down, across = window[:2]
    phases = min(down.stride, down.taps) * min(across.stride, across.taps)
    room = system.caches().level1 // 2 // (dtype.size * window.channels * phases)
    most = min(room, ceil_div(down.outputs * across.outputs, least_pieces))
    least_rows, span = min(down.outputs, 2 * down.taps), _VECTORS * lanes
    limit = _MOST_STEPS * lanes // k
    widest = max(span, min(max(most // least_rows, across.taps), limit))
    columns = even_share(across.outputs, widest, 1)
    tallest = min(max(most // columns, least_rows), limit // columns)
    return even_share(down.outputs, tallest, 1), columns


def _planes(axis: Axis, outputs: int) -> tuple[list[int], list[tuple[int, int]]]:
    """Where each plane starts, and each tap's plane and offset in it. Taps share a plane if they
    are whole strides apart, and near enough that it saves copying."""
    starts: list[int] = []
    latest: dict[int, tuple[int, int]] = {}  # by phase, its newest plane and that one's last offset
    taps = []
    for place in range(0, axis.taps * axis.dilation, axis.dilation):
        plane, last = latest.get(place % axis.stride, (-1, 0))
        if plane < 0 or (place - starts[plane]) // axis.stride - last > outputs:
            plane = len(starts)
            starts.append(place)
        latest[place % axis.stride] = plane, (place - starts[plane]) // axis.stride
        taps.append(latest[place % axis.stride])
    return [start - axis.before for start in starts], taps


class _Record(NamedTuple):
    grid: Grid
    epilogue: EpilogueRecord
    image: Image
    filter: Filter
    planes_scratch: int
    acc_scratch: int
    planes_down: int
    planes_across: int
    plane_rows: int
    pitch: int
    tops: Table  # each plane's first row of the image
    lefts: Table
    offsets: Table  # of each tap


class _Kernel(NamedTuple):
    x: DType
    byte_swapped: bool
    dtype: DType  # of the arithmetic
    acc: DType
    step: int  # elements from one output's pixel to the next one's, if that is 1 or 2; or 0

    def generate(self, module: Module, isa: Isa) -> None:
        _Task(module, isa, self).generate()


class _Task(GridTask):
    def __init__(self, module: Module, isa: Isa, spec: _Kernel) -> None:
        super().__init__(module, _Record)
        self.image = self.record.image
        self.planes = self.scratch + self.record.planes_scratch
        self.isa, self.spec, self.lanes = isa, spec, isa.lanes(spec.dtype)
        self.vector = element_of(spec.dtype).vector(self.lanes)
        self.tops, self.lefts, self.offsets = map(self.record.table, ("tops", "lefts", "offsets"))
        self.plane = self.record.plane_rows * self.record.pitch * spec.dtype.size
        self.pad = convert(
            isa, padding_of(self, self.image).to(I32).splat(self.lanes), INT32, spec.dtype
        )

    def generate(self) -> None:
        function, w, image = self.function, self.record.filter, self.image
        planes = image.channels * self.record.planes_down * self.record.planes_across
        end = planes * self.plane + _VECTORS * self.isa.vector
        with function.loop(0, end, self.isa.vector) as at:  # every item has the same padding
            (self.planes + at).store(self.pad)
        acc, panels = self.scratch + self.record.acc_scratch, Variable(self.scratch)
        width, held = self.row.like(1) << w.shift, Variable(self.row.like(-1))
        with function.loop(self.first_item, self.end_item) as item:
            rest = Variable(item)
            group = take(rest, image.groups)
            self.copy_planes(self.base(0) + rest.value * image.image_stride, group)
            with function.loop(0, image.filters) as index:
                column = group * image.filters + index
                first = column & -width
                with function.when(first.differs(held.value)):
                    held.value, panels.value = first, filter_panels(self, self.isa, first, width)
                panel = panels.value + (column - first) // self.lanes * w.vector
                self.add_taps(panel + column % self.lanes * self.spec.dtype.size, acc)
                bases = self.locate(item * image.filters + index)
                self.call_epilogue(bases, acc, acc, self.row, self.column, self.rows, self.columns)

    def copy_planes(self, x: Value, group: Value) -> None:
        function, image, target = self.function, self.image, Variable(self.planes)
        size, pitch = self.spec.dtype.size, self.record.pitch * self.spec.dtype.size
        row_step = image.stride_down * image.row_stride
        step = image.stride_across * image.column_stride
        with (
            function.loop(0, image.channels) as channel,
            function.loop(0, self.record.planes_down) as down,
            function.loop(0, self.record.planes_across) as across,
        ):
            top = self.row * image.stride_down + (self.tops + down * 8).load()
            left = self.column * image.stride_across + (self.lefts + across * 8).load()
            rows = inside(top, image.stride_down, self.record.plane_rows, image.height)
            low, high = inside(left, image.stride_across, self.record.pitch, image.width)
            corner = x + channel_offset(image, group * image.channels + channel)
            corner += top * image.row_stride + left * image.column_stride
            whole = low + ((high - low) & -self.lanes)
            with function.loop(*rows) as row:
                at, to = corner + row * row_step, target.value + row * pitch
                with function.loop(low, whole, self.lanes) as i:
                    (to + i * size).store(self.read(at + i * step, step, None))
                # The vector's spare lanes fall on padding, or on what is copied later.
                with function.when(whole < high):
                    last = self.read(at + whole * step, step, high - whole)
                    (to + whole * size).store(
                        first_lanes(high - whole, self.lanes).select(last, self.pad)
                    )
            target.value += self.plane

    def read(self, address: Value, step: Value, count: Value | None) -> Value:
        spec, lanes = self.spec, self.lanes
        type = element_of(spec.x).vector(lanes)
        if not spec.step:
            stored = gather(address, step, type, count)
        elif spec.step == 1:
            stored = load(self.isa, address, type, count)
        elif count is None:  # the second half starts one early, so that nothing is read past it
            high = (address + (lanes - 1) * spec.x.size).load(type)
            stored = address.load(type).shuffle(
                (2 * i + (2 * i >= lanes) for i in range(lanes)), high
            )
        else:
            stored = load(self.isa, address, type.vector(2 * lanes), 2 * count - 1)
            stored = stored.shuffle(range(0, 2 * lanes, 2))
        return convert(self.isa, in_order(stored, spec.byte_swapped), spec.x, spec.dtype)

    def add_taps(self, weights: Value, acc: Value) -> None:
        function, spec, taps = self.function, self.spec, self.grid.k
        stored, span = element_of(spec.acc).vector(self.lanes), _VECTORS * self.lanes
        length = (self.rows - 1) * self.record.pitch + self.columns
        with function.loop(0, length, span) as at, function.loop(0, taps, _BLOCK_TAPS) as first:
            start = self.planes + at * spec.dtype.size
            totals = [Variable(function.constant(0, self.vector)) for _ in range(_VECTORS)]
            with function.loop(first, (first + _BLOCK_TAPS).at_most(taps)) as tap:
                weight = (weights + tap * self.isa.vector).load(self.vector.vector(0))
                x = start + (self.offsets + tap * 8).load()
                for i, total in enumerate(totals):
                    values = (x + i * self.isa.vector).load(self.vector)
                    total.value = values.times_plus(weight, total.value)
            places = [acc + (at + i * self.lanes) * spec.acc.size for i in range(_VECTORS)]
            wide = [Variable(total.value.to(stored)) for total in totals]
            with function.when(first > 0):
                for place, total in zip(places, wide, strict=True):
                    total.value += place.load(stored)
            for place, total in zip(places, wide, strict=True):
                place.store(total.value)
