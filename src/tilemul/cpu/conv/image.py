"""What every kind of convolution shares: its geometry, and placing its outputs."""

from typing import NamedTuple

from ...core.problem import RESULT, Matrices, Problem
from ...core.window import Window
from ...jit.ir import I64, Value
from ..grid import GridTask, runs
from ..runtime.records import Record


class Image(NamedTuple):
    """A convolution's geometry."""

    height: int
    width: int
    taps_down: int
    taps_across: int
    stride_down: int
    stride_across: int
    dilation_down: int
    dilation_across: int
    top: int
    left: int
    rows: int  # of outputs
    columns: int
    channels: int  # in a group
    filters: int
    groups: int
    run: int
    zero_point: int
    # The image's strides.
    image_stride: int
    run_stride: int
    row_stride: int
    column_stride: int
    channel_stride: int
    # The result: all its pixels, those that one stride walks, and a run of its channels.
    pixels: int
    pixel_run: int
    filter_run: int

    @classmethod
    def of(cls, problem: Problem, window: Window, placing: Problem) -> "Image":
        axes = [size for pair in zip(window.height, window.width, strict=True) for size in pair]
        channels = window.channels, window.filters, window.groups, max(window.run, 1)
        result = pixels_of(problem), placing.m, problem.n
        return cls(*[*axes, *channels, window.zero_point, *problem.tensors[0].strides, *result])


def pixels_of(problem: Problem) -> int:
    images, _, rows = problem.batch
    return images * rows * problem.m


def placing_by_pixel(problem: Problem) -> Problem:
    """The result and the inputs, with rows that count (run of channels, image, row, column)."""
    tensors = [t._replace(batch=(t.batch[1], t.batch[0], t.batch[2])) for t in problem.tensors]
    tensors[:2] = (Matrices(t.dtype, False, (0, 0, 0), 0, 0) for t in tensors[:2])
    images, runs, rows = problem.batch
    return problem._replace(batch=(runs, images, rows), tensors=tuple(tensors)).simplified()


def inside(start: Value, step: Value, count: Value, size: Value) -> tuple[Value, Value]:
    """Of `count` places from `start` on, the range that lies within an axis of that size."""

    def before(place: Value) -> Value:
        distance = (place - start).at_least(0)
        steps = step.function.choose(
            step > 1, lambda: (distance + step - 1) // step, lambda: distance
        )
        return steps.at_most(count)

    return before(size.like(0)), before(size)


def channel_offset(image: Record, channel: Value) -> Value:
    return channel.function.choose(
        channel < image.run,
        lambda: channel * image.channel_stride,
        lambda: (
            channel // image.run * image.run_stride + channel % image.run * image.channel_stride
        ),
    )


def padding_of(task: GridTask, image: Record) -> Value:
    """Its value: the zero point, which is then the first input, or 0."""
    return task.function.choose(
        image.zero_point.differs(0), lambda: task.base(RESULT + 1).to(I64), lambda: task.row.like(0)
    )


def store_pixels(task: GridTask, image: Record, acc: Value, zeros: Value, *where: Value) -> None:
    """Runs the epilogue in pieces that plain strides can walk. `where` is a first pixel and
    channel, and how many of each."""
    (pixel, channel, pixels, channels), function, epilogue = where, task.function, task.epilogue

    def divided(index: Value, size: Value) -> tuple[Value, Value]:
        quotient = function.choose(index < size, lambda: size.like(0), lambda: index // size)
        return quotient, index - quotient * size

    with runs(channel, channels, image.filter_run) as (first_channel, columns):
        run, column = divided(first_channel, image.filter_run)
        start, skip = run * image.pixels + pixel, (first_channel - channel) * epilogue.acc_size
        with runs(start, pixels, image.pixel_run) as (first, rows):
            item, row = divided(first, image.pixel_run)
            piece = acc + ((first - start) * epilogue.acc_row + skip)
            task.call_epilogue(task.locate(item), piece, zeros + skip, row, column, rows, columns)
