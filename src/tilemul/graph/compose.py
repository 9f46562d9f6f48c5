"""Operators that every front end has, written over the primitives."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..core.dtypes import FLOAT64, INT64
from ..core.formula import widened
from . import nodes
from .nodes import Node, Shape, Size, cast, elementwise, permute, reduce, reshape, resized


class Windows(NamedTuple):
    """Of a convolution or a pooling. Each field has an entry for each axis."""

    counts: Shape
    size: Shape
    stride: Shape
    padding: tuple[tuple[Size, Size], ...]
    dilation: Shape


def require(condition: object) -> None:
    """For a front end's rule, which leaves any other case to a fallback."""
    if not condition:
        raise NotImplementedError


def unsqueezed(x: Node, after: int) -> Node:
    """With so many more axes of size 1."""
    return reshape(x, (*x.shape, *[1] * after))


def positions(shape: Shape, axis: int) -> Node:
    """Each element's index along the axis."""
    return unsqueezed(nodes.arange(shape[axis]), len(shape) - 1 - axis % len(shape))


def flipped(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        x = nodes.sliced(x, axis, -1, x.shape[axis], -1)
    return x


def tiled(x: Node, counts: Sequence[Size], shape: Shape) -> Node:
    sizes = (*[1] * (len(counts) - len(x.shape)), *x.shape)
    spaced = reshape(x, [n for size in sizes for n in (1, size)])
    paired = tuple(n for pair in zip(counts, sizes, strict=True) for n in pair)
    return reshape(nodes.expand(spaced, paired), shape)


def concatenated(pieces: Sequence[Node], axis: int, shape: Shape) -> Node:
    starts = accumulate((x.shape[axis] for x in pieces), initial=0)
    return nodes.assemble(shape, [(x, {axis: (next(starts), 1)}) for x in pieces])


def padded(x: Node, sides: dict[int, tuple[Size, Size]], value: Node) -> Node:
    """`sides` has, for some axes, how much to add before and after."""
    shape, pieces = x.shape, []
    for axis, (before, after) in sides.items():
        shape = resized(shape, axis, before + x.shape[axis] + after)
    for axis, (before, after) in sides.items():
        for start, size in ((0, before), (before + x.shape[axis], after)):
            border = nodes.expand(value, resized(shape, axis, size))
            pieces += [(border, {axis: (start, 1)})] * (size != 0)
    places = {axis: (before, 1) for axis, (before, _) in sides.items()}
    return nodes.assemble(shape, [*pieces, (x, places)]) if pieces else x


def from_start(indices: Node, size: Size) -> Node:
    """For indices that may count from the end."""
    return elementwise("where", is_negative(indices), indices + size, indices)


def look_up(x: Node, indices: dict[int, Node]) -> Node:
    """By NumPy's rule, the indices' axes stand where they index, or first if those lie apart."""
    axes, rank = list(indices), max(len(index.shape) for index in indices.values())
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    table = permute(x, kept + axes)
    table = reshape(table, (*table.shape[:before], *[1] * rank, *table.shape[before:]))
    return nodes.gather(table, *(unsqueezed(i, len(kept) - before) for i in indices.values()))


def take_along(x: Node, axis: int, indices: Node) -> Node:
    """On the other axes, the indices may be shorter than `x`."""
    for other, size in enumerate(indices.shape):
        x = x if other == axis else nodes.sliced(x, other, 0, size)
    return nodes.gather(nodes.transpose(unsqueezed(x, 1), axis, -1), indices)


def is_negative(x: Node) -> Node:
    return elementwise("less", x, 0)


def absolute(x: Node) -> Node:
    if x.dtype.is_float:
        return elementwise("absolute", x)
    return elementwise("where", is_negative(x), elementwise("negative", x), x)


def sign(x: Node) -> Node:
    return cast(elementwise("greater", x, 0), x.dtype) - cast(is_negative(x), x.dtype)


def truncated_quotient(x: Node, y: Any) -> Node:
    """Of integers, by a positive one."""
    down = elementwise("floor_divide", x, y)
    is_short = elementwise("logical_and", is_negative(x), elementwise("not_equal", down * y, x))
    return down + cast(is_short, x.dtype)


def wide(x: Node) -> Node:
    return cast(x, widened(x.dtype))


def count(x: Node, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes if x.shape)


def average(x: Node, axes: Sequence[int]) -> Node:
    return elementwise("divide", reduce("sum", x, axes), count(x, axes))


def place_of(extreme: str, x: Node, axis: int) -> Node:
    """Of the first "max" or "min", or of the first NaN."""
    is_extreme = elementwise("equal", x, reduce(extreme, x, [axis]))
    is_found = elementwise("logical_or", is_extreme, elementwise("not_equal", x, x))
    places = elementwise("where", is_found, positions(x.shape, axis), INT64.limits[1])
    return reduce("min", places, [axis])


def reciprocal_root(x: Node) -> Node:
    return elementwise("divide", 1, elementwise("sqrt", x))


def standardised(x: Node, axes: Sequence[int], eps: Any) -> tuple[Node, Node, Node]:
    """In at least float32, with the mean and the factor that did it. The mean is taken off before
    squaring, so that a large one costs no precision."""
    x = wide(x)
    deviation = x - (mean := average(x, axes))
    factor = reciprocal_root(average(deviation * deviation, axes) + eps)
    return deviation * factor, mean, factor


def normalised(x: Node, axes: Sequence[int], eps: Any, shape: Any, *affine: Node | None) -> Node:
    """The weight and the bias take `shape`."""
    y = standardised(x, axes, eps)[0]
    for operation, other in zip(("multiply", "add"), affine, strict=True):
        y = elementwise(operation, y, reshape(cast(other, y.dtype), shape)) if other else y
    return cast(y, x.dtype)


def group_norm(x: Node, groups: Size, eps: Any, weight: Node | None, bias: Node | None) -> Node:
    batch, channels, *sides = x.shape
    split = groups, channels // groups
    grouped, shape = reshape(x, (batch, *split, *sides)), (*split, *[1] * len(sides))
    return reshape(normalised(grouped, range(2, len(shape) + 1), eps, shape, weight, bias), x.shape)


def batch_norm(x: Node, eps: Any, *vectors: Any) -> Node:
    """A scale and a shift, which each call works out afresh, and a convolution's epilogue takes."""
    y = wide(x)
    weight, bias, mean, variance = (
        v and unsqueezed(cast(v, y.dtype), len(x.shape) - 2) for v in vectors
    )
    scale = reciprocal_root(variance + eps) * (weight or 1)
    return cast(y * scale + elementwise("subtract", bias or 0, mean * scale), x.dtype)


def taps(x: Node, fill: Any, where: Windows, rounds_up: Any) -> Node:
    """Windows along each of the last axes, with their elements on new last axes. If their count was
    rounded up, the last may reach past the padding."""
    first, pairs = len(x.shape) - len(where.counts), zip(where.padding, where.stride, strict=True)
    padding = [(before, after + (step - 1) * bool(rounds_up)) for (before, after), step in pairs]
    x = padded(x, dict(enumerate(padding, first)), nodes.number(fill, x.dtype))
    for i, windows in enumerate(where.counts):
        x = nodes.windows(x, first + i, windows, where.size[i], where.stride[i], where.dilation[i])
    return x


def pooled(reduction: str, x: Node, axes: int) -> Node:
    """Of `taps`."""
    return reshape(reduce(reduction, x, range(-axes, 0)), x.shape[:-axes])


def window_sums(x: Node, where: Windows, rounds_up: Any) -> Node:
    return pooled("sum", taps(x, 0, where, rounds_up), len(where.size))


def window_means(x: Node, where: Windows, rounds_up: Any, counts_padding: Any) -> Node:
    total, unpadded = window_sums(x, where, rounds_up), ((0, 0),) * len(where.size)
    if not rounds_up and (counts_padding or where.padding == unpadded):
        return total / math.prod(where.size)
    sides = x.shape[-len(where.size) :]
    if counts_padding:
        sides = tuple(size + sum(pads) for size, pads in zip(sides, where.padding, strict=True))
        where = where._replace(padding=unpadded)
    counts = window_sums(nodes.expand(nodes.number(1, FLOAT64), sides), where, rounds_up)
    return total / cast(counts, x.dtype)
