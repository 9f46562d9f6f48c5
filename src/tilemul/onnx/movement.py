"""Rules for shapes, for views, and for operators that only move elements."""

import math
from functools import partial
from typing import Any

import numpy as np
from onnx import numpy_helper

from ..core.counting import ceil_div
from ..core.dtypes import INT64
from ..graph import compose, nodes
from ..graph.compose import from_start, look_up, positions
from ..graph.nodes import Node, Size, cast, elementwise, permute, reshape, resized, sliced
from .constants import OPAQUE, constant
from .model import Operator
from .pointwise import clipped
from .rules import (
    axes_in,
    axis_in,
    check,
    common_shape,
    fitted,
    require,
    rule,
    scalar,
    shaped,
    values,
)
from .sizes import same

_moving = partial(rule, as_given=True)
_ENDLESS = 1 << 62  # no axis is as long


@_moving("Shape")
def _shape(_: Operator, x: Node, start: int = 0, end: int | None = None) -> Node:
    return constant(np.array(x.shape[start:end], object), INT64)


@_moving("Size")
def _size(_: Operator, x: Node) -> Node:
    return nodes.number(math.prod(x.shape), INT64)


def _sizes(x: Any) -> tuple[Size, ...]:
    check(all(size >= 0 for size in values(x)), "a size is negative")
    return tuple(values(x))


@_moving("ConstantOfShape")
def _filled(_: Operator, shape: Node, value: Any = None) -> Node:
    fill = constant(np.zeros((), np.float32) if value is None else numpy_helper.to_array(value))
    require(fill.dtype != OPAQUE)
    return nodes.expand(scalar(fill), _sizes(shape))


@_moving("Reshape")
def _reshape(_: Operator, x: Node, shape: Any, allowzero: int = 0) -> Node:
    sizes, total = values(shape), math.prod(x.shape)
    for i, size in enumerate(sizes):
        if not allowzero and x.shape[i : i + 1] != (size,) and same(size, 0):
            check(i < len(x.shape), "a size of 0 has no axis to copy")
            sizes[i] = x.shape[i]
    if left := [i for i, size in enumerate(sizes) if size < 0]:
        check(len(left) == 1 and same(sizes.pop(left[0]), -1), "only one size may be -1")
        sizes.insert(left[0], total // math.prod(sizes))
    check(same(math.prod(sizes), total), "the new shape has another number of elements")
    return reshape(x, sizes)


@_moving("Flatten")
def flattened(_: Operator, x: Node, axis: int = 1) -> Node:
    check(abs(axis) <= len(x.shape), f"the axis {axis} is out of range")
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@_moving("Squeeze")
def _squeeze(_: Operator, x: Node, axes: Any = None) -> Node:
    chosen = axes_in(len(x.shape), axes or ())
    dropped = [i for i in chosen or range(len(x.shape)) if same(x.shape[i], 1)]
    check(not chosen or dropped == chosen, "an axis to drop does not have size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


@_moving("Unsqueeze")
def _unsqueeze(_: Operator, x: Node, axes: Any) -> Node:
    rank, sizes = len(x.shape) + len(values(axes)), iter(x.shape)
    added = set(axes_in(rank, axes))
    return reshape(x, [1 if i in added else next(sizes) for i in range(rank)])


@_moving("Transpose")
def _transpose(_: Operator, x: Node, perm: list[int] | None = None) -> Node:
    rank = len(x.shape)
    check(not perm or len(axes_in(rank, perm)) == rank, "perm does not have every axis")
    return permute(x, perm or range(rank)[::-1])


@_moving("Expand")
def _expand(_: Operator, x: Node, shape: Node) -> Node:
    sizes = common_shape(x.shape, wanted := _sizes(shape))
    fitted(nodes.given(wanted, x.dtype), sizes)
    return nodes.expand(fitted(x, sizes), sizes)


@_moving("Tile")
def _tile(_: Operator, x: Node, repeats: Node) -> Node:
    check(len(counts := _sizes(repeats)) == len(x.shape), "repeats needs a number for each axis")
    return compose.tiled(
        x, counts, tuple(n * size for n, size in zip(counts, x.shape, strict=True))
    )


@_moving("Concat")
def concatenated(_: Operator, *pieces: Node, axis: int = 1) -> Node:
    shape = pieces[0].shape
    axis = axis_in(len(shape), axis)
    parts = [shaped(x, resized(shape, axis, *x.shape[axis : axis + 1])) for x in pieces]
    check(all(len(x.shape) == len(shape) for x in parts), "the inputs differ in rank")
    whole = resized(shape, axis, sum(x.shape[axis] for x in parts))
    return compose.concatenated(parts, axis, whole) if parts[1:] else parts[0]


@_moving("Split")
def _split(op: Operator, x: Node, split: Any = None, axis: int = 0, num_outputs: int = 0) -> Any:
    total, count = x.shape[axis := axis_in(len(x.shape), axis)], len(op.outputs)
    each = ceil_div(total, count)
    sizes = _sizes(split or [*[each] * (count - 1), total - each * (count - 1)])
    check(len(sizes) == count and same(sum(sizes), total), "the parts do not add up to the whole")
    starts = np.cumsum([0, *sizes], dtype=object)
    return tuple(sliced(x, axis, start, size) for start, size in zip(starts, sizes, strict=False))


def _clamped(place: Size, size: Size, low: Size, high: Size) -> Size:
    if type(place) is int and abs(place) >= _ENDLESS:
        return high if place > 0 else low
    return min(max(place + size if place < 0 else place, low), high)


@_moving("Slice")
def _slice(
    _: Operator, x: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Any:
    count = len(values(starts))
    lists = axes_in(len(x.shape), axes or range(count)), values(starts), values(ends)
    for axis, start, end, step in zip(*lists, map(int, values(steps or [1] * count)), strict=True):
        check(step, "a step is 0")
        size, back = x.shape[axis], int(step < 0)
        start, end = _clamped(start, size, 0, size - back), _clamped(end, size, -back, size - back)
        length = max(-((start - end) // step), 0)
        x = sliced(x, axis, start, length, 1 if abs(step) > 1 and length < 2 else step)
    return x


@_moving("Pad")
def _pad(
    op: Operator, x: Node, pads: Any, value: Any = 0, axes: Any = None, mode: str = "constant"
) -> Node:
    """A negative amount cuts."""
    chosen, amounts = axes_in(len(x.shape), axes or range(len(x.shape))), values(pads)
    check(len(amounts) == 2 * len(chosen), "pads needs two numbers for each axis")
    sides: dict[int, tuple[Size, Size]] = {}
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        first, last = max(-before, 0), max(-after, 0)
        require(x.shape[axis] >= first + last)
        x = sliced(x, axis, first, x.shape[axis] - first - last)
        sides |= {axis: (before + first, after + last)} if (before, after) != (0, 0) else {}
    if mode == "constant":
        fill = scalar(value) if type(value) is Node else nodes.number(value or 0, x.dtype)
        return compose.padded(x, sides, fill)
    for axis, (before, after) in sides.items():
        size = x.shape[axis]
        require(mode == "edge" or (mode in ("reflect", "wrap") and max(before, after) < size))
        places = nodes.arange(before + size + after) - before
        if mode == "reflect":
            beyond = compose.absolute(compose.absolute(places) - (size - 1))
            places = elementwise("subtract", size - 1, beyond)
        elif mode == "wrap":
            places = places - elementwise("floor_divide", places, size) * size
        x = look_up(x, {axis: clipped(op, places, 0, size - 1)})
    return x


def _indices(indices: Node, size: Size) -> Node:
    return from_start(cast(indices, INT64), size)


@_moving("Gather")
def _gather(_: Operator, x: Node, indices: Node, axis: int = 0) -> Node:
    size = x.shape[axis := axis_in(len(x.shape), axis)]
    if indices.operation == "number" and -size <= (index := indices.options) < size:  # a view
        row = sliced(x, axis, index + size if index < 0 else index, 1)
        return reshape(row, resized(x.shape, axis))
    return look_up(x, {axis: _indices(indices, size)})


@_moving("GatherElements")
def _gather_elements(_: Operator, x: Node, indices: Node, axis: int = 0) -> Node:
    axis = axis_in(len(x.shape), axis)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    check(all(i == axis or n <= size for i, (n, size) in sizes), "the indices outgrow the data")
    return compose.take_along(x, axis, _indices(indices, x.shape[axis]))


@_moving("GatherND")
def _gather_points(_: Operator, x: Node, indices: Node, batch_dims: int = 0) -> Node:
    check(0 <= batch_dims < len(indices.shape), "batch_dims is out of range")
    check(0 < (count := int(indices.shape[-1])) <= len(x.shape) - batch_dims, "too many indices")
    lead = (*x.shape[:batch_dims], *indices.shape[batch_dims:-1])
    indices = shaped(indices, (*lead, count))
    chosen = {i: positions(lead, i) for i in range(batch_dims)}
    for i, size in enumerate(x.shape[batch_dims:][:count]):
        chosen[batch_dims + i] = _indices(reshape(sliced(indices, -1, i, 1), lead), size)
    return look_up(x, chosen)


@_moving("ScatterND")
def _scatter_points(
    op: Operator, x: Node, indices: Node, updates: Node, reduction: str = "none"
) -> Node:
    require(reduction == "none" and indices.shape and (count := int(indices.shape[-1])) > 0)
    lead, rest, points = x.shape[:count], x.shape[count:], indices.shape[:-1]
    places = _gather_points(op, reshape(nodes.arange(math.prod(lead)), lead), indices)
    rows = reshape(shaped(updates, points + rest), (math.prod(points), *rest))
    return reshape(nodes.scatter(reshape(x, (math.prod(lead), *rest)), 0, places, rows), x.shape)


@_moving("Trilu")
def _triangle(_: Operator, x: Node, k: Node | None = None, upper: int = 1) -> Node:
    check(len(x.shape) >= 2, "the input is no matrix")
    diagonals = positions(x.shape, -1) - positions(x.shape, -2)
    is_kept = elementwise(
        "greater_equal" if upper else "less_equal", diagonals, scalar(k) if k else 0
    )
    return elementwise("where", is_kept, x, 0)


def _regrouped(x: Node, split: Any, order: Any, shape: Any) -> Node:
    check(same(math.prod(split), math.prod(x.shape)), "blocksize does not divide the input")
    return reshape(permute(reshape(x, split), order), shape)


@_moving("DepthToSpace")
def _depth_to_space(_: Operator, x: Node, blocksize: int, mode: str = "DCR") -> Node:
    check(len(x.shape) == 4 and blocksize > 0, "it needs four axes and a positive blocksize")
    (n, depth, h, w), b = x.shape, blocksize
    c = depth // (b * b)
    if mode == "DCR":
        return _regrouped(x, (n, b, b, c, h, w), (0, 3, 4, 1, 5, 2), (n, c, h * b, w * b))
    return _regrouped(x, (n, c, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, c, h * b, w * b))


@_moving("SpaceToDepth")
def _space_to_depth(_: Operator, x: Node, blocksize: int, mode: str = "DCR") -> Node:
    check(len(x.shape) == 4 and blocksize > 0, "it needs four axes and a positive blocksize")
    (n, c, *sides), b = x.shape, blocksize
    h, w = (size // b for size in sides)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return _regrouped(x, (n, c, h, b, w, b), order, (n, c * b * b, h, w))
