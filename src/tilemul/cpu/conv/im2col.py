"""im2col, a task at a time: what some outputs read of an image, padded and converted, in scratch.

A copied pixel holds [tap down][channel]. An output's taps across are neighbouring pixels there, so
its whole K is contiguous, and neighbouring outputs share most of theirs. A 3 x 3 filter thus copies
each element three times and not nine. Dilated taps are no neighbours, and each has its own pass.
The address of each output's row of `a` goes into a table.
"""

import math
from itertools import product
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import INT32, DType
from ...core.problem import Problem
from ...core.window import Axis, Window
from ...jit.convert import convert, element_of
from ...jit.ir import I32, I64, POINTER, Function, Module, Operand, Value, Variable
from ..gemm.operands import OperandLayout
from ..grid import GridTask, runs
from ..runtime.records import Kernel, Record
from ..target.isa import Isa
from ..target.vectors import gather, in_order, joined, load, transpose
from .image import Image, channel_offset, inside, padding_of

_SQUARE = 8  # pixels and channels that are transposed together
_WOVEN_CHANNELS, _WOVEN_TAPS, _WOVEN_PIXELS = 4, 7, 4  # beyond which shuffles outnumber stores


class Im2col(NamedTuple):
    kernel: Kernel
    piece: int  # channels that lie at one stride, wherever a group starts
    passes: int
    step: int  # columns of the image from one copied pixel to the next
    advance: int  # copied pixels from one output to the next


class Im2colKernel(NamedTuple):
    source: OperandLayout  # whose lines are pixels, and whose K is channels
    dtype: DType
    shift: bool
    has_vectors: bool  # whether the channels fill one
    tail: int  # channels after the last whole vector
    woven: int  # the taps down, if pixels are so short that several of each are shuffled together

    def generate(self, module: Module, isa: Isa) -> None:
        _Copier(module, isa, self).generate()


def plan_im2col(
    isa: Isa,
    problem: Problem,
    window: Window,
    placing: Problem,
    dtype: DType,
    shift: bool,
    rows: int,
) -> tuple[Im2col, Image, int]:
    """Its records, and the bytes that so many outputs need."""
    x, (down, across) = problem.tensors[0], window[:2]
    if down.is_plain and across.is_plain and x.batch[2] == across.size * x.row:  # one long row
        size = down.size * across.size
        down, across = Axis(1, 1, 1, 1, 0, 1), Axis(size, 1, 1, 1, 0, size)
    advance, spare = divmod(across.stride, across.dilation)
    passes, step = 1, across.dilation
    if spare or advance > across.taps or across.taps == 1:
        passes, step, advance = across.taps, across.stride, across.taps
    piece = max(1, math.gcd(window.channels, window.run))
    if x.column == x.dtype.size or piece == 1:
        order, lanes = "k", isa.lanes(dtype)
    else:
        order, lanes = "lines" if x.row * step == x.dtype.size else "strided", _SQUARE
    image = Image.of(problem, window._replace(height=down, width=across), placing)
    pixels = rows * advance + min(rows, ceil_div(rows, across.outputs) + 1) * (
        across.taps - advance
    )
    layout = OperandLayout(x.dtype, order, x.byte_swapped)
    dense = order == "k" and passes == 1 and x.row * step == piece * x.dtype.size
    weaves = dense and piece == window.channels <= min(_WOVEN_CHANNELS, lanes - 1)
    weaves &= down.taps <= _WOVEN_TAPS and down.size > 0
    kernel = Im2colKernel(layout, dtype, shift, piece >= lanes, piece % lanes, down.taps * weaves)
    size = pixels * down.taps * window.channels * dtype.size + isa.vector
    return Im2col(kernel, piece, passes, step, advance), image, size


def call_im2col(
    task: GridTask, record: Record, target: Value, table: Value, *which: Operand
) -> None:
    """`record` has an `im2col` and an `image`. `which` is a first output, their number, and the
    first channel."""
    places = record.im2col.address, record.image.address, task.base(0), target, table
    task.function.call(None, record.im2col.kernel, *places, *which, padding_of(task, record.image))


class _Copier:
    def __init__(self, module: Module, isa: Isa, spec: Im2colKernel) -> None:
        self.isa, self.spec, self.size = isa, spec, spec.dtype.size
        self.function = Function(module, "kernel", None, *[POINTER] * 5, *[I64] * 4)
        record, image = map(Record, (Im2col, Image), self.function.arguments)
        self.record, self.image = record, image
        self.lanes = isa.lanes(spec.dtype) if spec.source.order == "k" else _SQUARE
        self.whole = record.piece - spec.tail if spec.has_vectors else self.function.constant(0)
        self.channel_stride = image.channel_stride
        self.pixel = image.taps_down * image.channels * self.size
        self.pitch, self.step = self.pixel * record.passes, image.column_stride * record.step
        zero_point = self.function.arguments[-1].to(I32).splat(self.lanes)
        self.padding = self.shifted(convert(isa, zero_point, INT32, spec.dtype))

    def shifted(self, vector: Value) -> Value:
        return vector ^ 0x80 if self.spec.shift else vector

    def converted(self, stored: Value) -> Value:
        source = self.spec.source
        stored = in_order(stored, source.byte_swapped)
        return self.shifted(convert(self.isa, stored, source.dtype, self.spec.dtype))

    def generate(self) -> None:
        function, record, image = self.function, self.record, self.image
        _, _, x, start, table, first, count, first_channel, _ = function.arguments
        copied, advance = Variable(start), record.advance * self.pixel
        with runs(first, count, image.columns) as (output, outputs):
            line, left = output // image.columns, output % image.columns * image.stride_across
            pixels = (outputs - 1) * record.advance + image.taps_across
            each = (record.passes > 1).select(outputs, pixels)
            with function.loop(0, outputs) as i:
                (table + (output - first + i) * 8).store(copied.value + i * advance)
            picture = x + line // image.rows * image.image_stride
            top = line % image.rows * image.stride_down - image.top
            with function.loop(0, record.passes) as tap:
                column = left + tap * image.dilation_across - image.left
                low, high = inside(column, record.step, each, image.width)
                source = picture + column * image.column_stride
                target = copied.value + tap * self.pixel
                self.taps_down(source, target, top, first_channel, low, high, each)
            copied.value += pixels * self.pixel

    def taps_down(
        self, source: Value, target: Value, top: Value, first: Value, *pixels: Value
    ) -> None:
        """Copies the pixels from `low` to `high`, and pads the rest."""
        function, record, image = self.function, self.record, self.image
        low, high, count = pixels
        left = Variable(high - low)
        if self.spec.woven:
            with function.when(high - low >= _WOVEN_PIXELS):
                at = source + (low * self.step + channel_offset(image, first))
                self.weave(at, target + low * self.pitch, top, high - low)
                left.value = low.like(0)
        with (
            function.loop(0, image.taps_down) as tap,
            function.loop(0, image.channels, record.piece) as channel,
        ):
            row = top + tap * image.dilation_down
            end = ((row >= 0) & (row < image.height)).select(high, low)
            to = target + (tap * image.channels + channel) * self.size
            at = source + (row * image.row_stride + channel_offset(image, first + channel))
            copy = self.copy_pixels if self.spec.source.order == "k" else self.transpose_pixels
            copy(at + low * self.step, to + low * self.pitch, (end - low).at_most(left.value))
            with function.loop(0, count - (end - low)) as i:
                self.pad(to + (i < low).select(i, i + (end - low)) * self.pitch)

    def weave(self, source: Value, target: Value, top: Value, count: Value) -> None:
        """Copies all taps down at once. One that is padding reads the nearest row meanwhile."""
        image, taps, channels = self.image, self.spec.woven, self.spec.tail
        type = element_of(self.spec.source.dtype).vector(_WOVEN_PIXELS * channels)
        rows = (top + image.dilation_down * tap for tap in range(taps))
        starts = [
            source + row.at_most(image.height - 1).at_least(0) * image.row_stride for row in rows
        ]
        order = product(range(_WOVEN_PIXELS), range(taps), range(channels))
        picks = [tap * type.lanes + pixel * channels + channel for pixel, tap, channel in order]
        with self.function.loop(0, count, _WOVEN_PIXELS) as pixel:
            pixel = pixel.at_most(count - _WOVEN_PIXELS)  # the last few are copied again
            lines = [self.converted((start + pixel * self.step).load(type)) for start in starts]
            (target + pixel * self.pitch).store(joined(lines).shuffle(picks))

    def pad(self, pixel: Value) -> None:
        with self.function.loop(0, self.whole, self.lanes) as channel:
            (pixel + channel * self.size).store(self.padding)
        if self.spec.tail:
            (pixel + self.whole * self.size).store(self.padding.shuffle(range(self.spec.tail)))

    def copy_pixels(self, source: Value, target: Value, count: Value) -> None:
        dtype = self.spec.source.dtype
        with self.function.loop(0, count) as pixel:
            at, to = source + pixel * self.step, target + pixel * self.pitch

            def copy(channel: Value, lanes: int) -> None:
                stored = (at + channel * dtype.size).load(element_of(dtype).vector(lanes))
                (to + channel * self.size).store(self.converted(stored))

            with self.function.loop(0, self.whole, self.lanes) as channel:
                copy(channel, self.lanes)
            if self.spec.tail:
                copy(self.whole, self.spec.tail)

    def transpose_pixels(self, source: Value, target: Value, count: Value) -> None:
        """For channels that lie in planes."""
        function, type = self.function, element_of(self.spec.source.dtype).vector(_SQUARE)

        def square(channel: Value, channels: int, pixel: Value, pixels: Value | None) -> None:
            def read(address: Value) -> Value:
                if self.spec.source.order == "lines":
                    return self.converted(load(self.isa, address, type, pixels))
                return self.converted(gather(address, self.step, type, pixels))

            at = source + (channel * self.channel_stride + pixel * self.step)
            planes = [read(at + self.channel_stride * i) for i in range(channels)]
            transposed = transpose(planes + planes[-1:] * (_SQUARE - channels))
            for i, vector in reversed(list(enumerate(transposed))):  # spare ones are overwritten
                place = pixel + (i if pixels is None else (pixels - 1).at_most(i))
                (target + (channel * self.size + place * self.pitch)).store(
                    vector.shuffle(range(channels))
                )

        def squares(channel: Value, channels: int) -> None:
            with function.loop(0, count & -_SQUARE, _SQUARE) as pixel:
                square(channel, channels, pixel, None)
            with function.when((count & (_SQUARE - 1)).differs(0)):
                square(channel, channels, count & -_SQUARE, count & (_SQUARE - 1))

        with function.loop(0, self.whole, _SQUARE) as channel:
            squares(channel, _SQUARE)
        if self.spec.tail:
            squares(self.whole, self.spec.tail)
