"""Checking a convolution's options and shapes, and stating it as a product."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from ...core.counting import ceil_div
from ...core.dtypes import DType
from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import Matrices, Problem
from ...core.stores import as_integer
from ...core.window import Axis, Window
from .operation import Lowering, Operation
from .reordering import TensorReordering

_MAX_OPTION = (1 << 31) - 1
# Where a layout has its (image, run of channels, row, column, channel), if it has them.
_LAYOUTS: dict[int, dict[str, tuple[int | None, ...]]] = {
    1: {"NCW": (0, None, None, 2, 1), "NWC": (0, None, None, 1, 2)},
    2: {"NCHW": (0, None, 2, 3, 1), "NHWC": (0, None, 1, 2, 3), "NCHW_VECT_C": (0, 1, 2, 3, 4)},
}
_PER_CHANNEL = ("scale", "bias", "x_zero_point", "w_zero_point")


class Convolution(Operation):
    """The options, always as for two axes: conv1d has one row."""

    operands = ("x", "w")

    def __init__(
        self,
        axes: int,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        layout: Any,
        reordering: Any,
        name: str,
    ) -> None:
        self.name, self.axes, self.layout = name, axes, layout
        self.options = axes, stride, padding, dilation, groups, layout
        if not isinstance(layout, str) or layout not in _LAYOUTS[axes]:
            raise ValueError(f"layout is {layout!r}; use one of {', '.join(_LAYOUTS[axes])}")
        if reordering not in tuple(TensorReordering):
            raise ValueError(f"reordering is {reordering!r}; use a TensorReordering")
        self.reordering, self.groups = TensorReordering(reordering), _number(groups, "groups", 1)
        self.stride, self.dilation = (
            (1, *(_number(x, name, 1) for x in _each(option, name, axes)))[-2:]
            for name, option in (("stride", stride), ("dilation", dilation))
        )
        self.padding = self._padding(padding)

    def _padding(self, padding: Any) -> list[list[int]] | None:
        """Before and after each axis; None for "same"."""
        if isinstance(padding, str):
            if padding not in ("valid", "same"):
                raise ValueError(f"padding is {padding!r}; use numbers, 'valid' or 'same'")
            if padding == "same" and self.stride != (1, 1):
                raise ValueError(f"padding='same' needs a stride of 1, not {self.options[1]}")
            return None if padding == "same" else [[0, 0], [0, 0]]
        if self.axes == 1 and isinstance(padding, tuple) and len(padding) == 2:
            padding = (padding,)
        sides = (_each(x, "padding", 2) for x in _each(padding, "padding", self.axes))
        return [[0, 0], *([_number(x, "padding", 0) for x in pair] for pair in sides)][-2:]

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        return _ConvolutionLowering(self, a, b, weights)

    def labels(self, a: tuple[int, ...], b: tuple[int, ...]) -> Sequence[Sequence[str]]:
        x = self.layout.replace("_VECT_C", "V")[-len(a) :]
        return x, "OC23456"[: len(b)], x.translate(str.maketrans("CHWV", "Ohwv"))

    def input_labels(self, name: str, ndim: int, result: Sequence[str]) -> Sequence[str]:
        is_per_channel = ndim == 1 and name in _PER_CHANNEL
        return "O" if is_per_channel else super().input_labels(name, ndim, result)


def convolution(*options: Any) -> Convolution:
    """The same object for the same options."""
    try:
        return _interned(*options)
    except TypeError:  # lists and arrays have no hash; any other error comes again
        return _interned(*map(_frozen, options))


@lru_cache(1024, typed=True)
def _interned(*options: Any) -> Convolution:
    if not all(map(_is_frozen, options)):
        raise TypeError  # a PyTorch tensor has a hash, and may yet change
    return Convolution(*options)


def _is_frozen(option: Any) -> bool:
    return all(map(_is_frozen, option)) if type(option) is tuple else not hasattr(option, "tolist")


def _frozen(option: Any) -> Any:
    option = option.tolist() if hasattr(option, "tolist") else option
    if isinstance(option, list | tuple):
        return tuple(map(_frozen, option))
    return option if isinstance(option, Hashable) else repr(option)


def _each(option: Any, name: str, count: int) -> tuple[Any, ...]:
    values = option if isinstance(option, tuple) else (option,)
    if len(values) not in (1, count):
        raise ValueError(f"{name} needs one number{f' or {count}' * (count > 1)}, not {option}")
    return values * (count // len(values))


def _number(value: Any, name: str, least: int) -> int:
    if not least <= as_integer(value, name) <= _MAX_OPTION:
        raise ValueError(f"{name} must be from {least} to {_MAX_OPTION}, not {value}")
    return int(value)


class _ConvolutionLowering(Lowering):
    takes_stores = False

    def __init__(self, options: Convolution, x: Layout, w: Layout, weights: Weights | None) -> None:
        self.options, self.places = options, _LAYOUTS[options.axes][options.layout]
        rank = sum(place is not None for place in self.places)
        if len(x.shape) == rank - 1:  # one image
            self.places = tuple(place - 1 if place else None for place in self.places)
        elif len(x.shape) != rank:
            raise ValueError(
                f"x has shape {x.shape}, and {options.layout} needs {rank} axes, "
                f"or {rank - 1} with no batch"
            )
        self.a, self.b = self.viewed(x), w
        images, runs, height, width, run = self.a.shape
        self.filter, self.matrix = self._filter(w, weights)
        (filters, channels, *taps), groups = self.filter, options.groups
        both = f"x has shape {x.shape} in {options.layout} and w has shape {self.filter}"
        if runs * run != channels * groups:
            raise ValueError(
                f"{both}: x has {runs * run} channels, and w with groups={groups} "
                f"takes {channels * groups}"
            )
        if filters % groups:
            raise ValueError(f"{both}: {filters} filters do not divide into {groups} groups")
        blocked = self.places[1] is not None
        if blocked and (not run or filters % run):
            raise ValueError(f"{both}: {filters} filters do not make runs of {run} channels")
        rows, columns = (
            self._axis(i, size, count, both)
            for i, (size, count) in enumerate(zip((height, width), (1, *taps)[-2:], strict=True))
        )
        self.window = Window(rows, columns, groups, channels, filters // groups, run)
        self.batch = images, filters // run if blocked else 1, rows.outputs
        self.m, self.k = columns.outputs, channels * math.prod(taps)
        self.n = run if blocked else filters
        placed = zip(self.places, self.full, strict=True)
        self.visible = tuple(size for _, size in sorted(x for x in placed if x[0] is not None))

    def _filter(self, w: Layout, weights: Weights | None) -> tuple[tuple[int, ...], Matrices]:
        options = self.options
        if weights and not weights.filter:
            raise TypeError("w was packed as a matrix; use pack_filter")
        if weights and options.reordering:
            raise ValueError("reordering is for a plain w, and this one is packed")
        if options.reordering:
            shape, matrix = options.reordering._matrix(w)
            return shape[:2] + shape[3:] if options.axes == 1 == shape[2] else shape, matrix
        shape = weights.filter if weights else w.shape
        if len(shape) != options.axes + 2:
            wanted = "(O, I/groups, H, W)" if options.axes == 2 else "(O, I/groups, W)"
            raise ValueError(f"w has shape {shape}, and needs {wanted}")
        return shape, Matrices.of(w) if weights else Matrices.of_filter(w)

    def _axis(self, index: int, size: int, taps: int, both: str) -> Axis:
        options = self.options
        stride, dilation = options.stride[index], options.dilation[index]
        reach = (taps - 1) * dilation
        before, after = (
            options.padding[index] if options.padding else (reach // 2, ceil_div(reach, 2))
        )
        name, padded = ("height", "width")[index], before + size + after
        if len(self.filter) != options.axes + 2 or not taps:
            raise ValueError(f"{both}: the filter has no {name} that {options.name} could use")
        if padded <= reach:
            raise ValueError(
                f"{both}: the filter spans {reach + 1} along the {name}, "
                f"and x has only {padded} with its padding"
            )
        return Axis(size, taps, stride, dilation, before, (padded - reach - 1) // stride + 1)

    def __str__(self) -> str:
        window, (images, *_), axes = self.window, self.batch, self.options.axes
        sides = (window.height, window.width)[-axes:]
        notes = {"stride": max(self.options.stride), "dilation": max(self.options.dilation)}
        notes["groups"] = window.groups
        return ", ".join(
            [
                f"{f'{images} of ' * (images != 1)}{'x'.join(str(x.size) for x in sides)}",
                f"{window.channels * window.groups} to {self.filter[0]}",
                "x".join(str(x.taps) for x in sides),
                *(f"{name} {value}" for name, value in notes.items() if value > 1),
            ]
        )

    def viewed(self, layout: Layout) -> Layout:
        axes = [(1, 0) if i is None else (layout.shape[i], layout.strides[i]) for i in self.places]
        shape, strides = zip(*((size, stride * (size > 1)) for size, stride in axes), strict=True)
        return layout._replace(shape=shape, strides=strides)

    def new_result(self, dtype: DType) -> Layout:
        """As in PyTorch, an NCHW image whose channels come last in memory gives another."""
        _, _, row, column, channel = self.a.strides
        last = 0 < channel < (column or row) and (not row or column <= row)
        if self.options.layout != "NCHW" or not last:
            return super().new_result(dtype)
        order = [self.places[i] for i in (0, 2, 3, 4)]
        return Layout.ordered(dtype, self.visible, [i for i in order if i is not None])

    def spread(self, layout: Layout, name: str) -> Layout | None:
        if len(layout.shape) == 1 and name in _PER_CHANNEL:
            if not (each := layout.broadcast_to(self.filter[:1])):
                raise ValueError(
                    f"{name} has shape {layout.shape}, and there are {self.filter[0]} filters"
                )
            steps = {self.places[1]: each.strides[0] * self.n, self.places[4]: each.strides[0]}
            strides = tuple(steps.get(axis, 0) for axis in range(len(self.visible)))
            return layout._replace(shape=self.visible, strides=strides)
        return super().spread(layout, name)

    def operands(self) -> tuple[Matrices, Matrices]:
        return Matrices.of(self.a), self.matrix._replace(batch=(0, 0, 0))

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        """A 1 x 1 filter that visits every pixel is a plain product."""
        window = self.window
        pointwise = window.height.is_plain and window.width.is_plain and window.groups == 1
        # Packed filters are read best from pixels that lie, or are copied, with channels together.
        together = self.a.strides[4] == self.a.dtype.size or not problem.packing
        if pointwise and self.places[1] is None and together:
            return problem
        return problem._replace(window=window._replace(zero_point=names[:1] == ("x_zero_point",)))
