"""Where a node's elements lie once sizes are known, and what each kind of view does to that."""

import math
from functools import lru_cache
from typing import Any

from ..core.axes import digits_of
from ..core.dtypes import DType
from ..core.layout import Layout

_Shape = tuple[int, ...]


@lru_cache(4096)  # a model's layers are alike
def viewed(operation: str, x: Layout, shape: _Shape, options: Any) -> tuple[Layout, int] | None:
    """The view's layout and how far its first element has moved; or None if it needs a copy."""
    strides, offset = list(x.strides), 0
    if 0 in shape:
        return Layout.contiguous(x.dtype, shape), 0
    if operation == "reshape":
        assert math.prod(shape) == math.prod(x.shape)
        layout = _reshaped(x, shape)
        return layout and (layout, 0)
    if operation == "expand":
        layout = x.broadcast_to(shape)
        assert layout
        return layout, 0
    if operation == "permute":
        strides = [x.strides[axis] for axis in options]
        assert shape == tuple(x.shape[axis] for axis in options)
    elif operation == "slice":
        axis, start, step = options
        places = range(x.shape[axis])[start::step]
        assert len(places) >= shape[axis]
        offset, strides[axis] = places[0] * strides[axis], step * strides[axis]
    else:
        axis, step, dilation = options
        assert (shape[axis] - 1) * step + (shape[-1] - 1) * dilation < x.shape[axis]
        strides.append(strides[axis] * dilation)
        strides[axis] *= step
    return Layout(x.dtype, shape, tuple(strides)), offset


def _reshaped(x: Layout, shape: _Shape) -> Layout | None:
    """Each new axis has to lie within one run of elements that a single stride walks."""
    runs, strides = list(digits_of(zip(x.shape, x.strides, strict=True))), []
    left, stride = runs.pop()
    for size in reversed(shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return Layout(x.dtype, shape, tuple(strides[::-1]))


@lru_cache(4096)
def following(dtype: DType, shape: _Shape, *others: Layout) -> Layout:
    """Dense, with its axes in the order of the largest other that has them all and repeats none."""

    def is_whole(x: Layout) -> bool:
        steps = zip(shape, x.shape, x.strides, strict=True)
        return all((step and size > 1) or wanted == 1 for wanted, size, step in steps)

    fitting = [x for x in others if len(x.shape) == len(shape) and is_whole(x)]
    if not fitting:
        return Layout.contiguous(dtype, shape)
    lead = max(fitting, key=lambda x: math.prod(x.shape))
    order = sorted(range(len(shape)), key=lambda i: -abs(lead.strides[i]))
    moving = iter(axis for axis in order if shape[axis] > 1)  # those of size 1 keep their places
    return Layout.ordered(dtype, shape, [next(moving) if n > 1 else i for i, n in enumerate(shape)])
