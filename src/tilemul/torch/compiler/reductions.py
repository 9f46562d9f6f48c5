"""Rules for reductions, norms and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...core.dtypes import BOOL, FLOAT64, INT64
from ...core.formula import widened
from ...graph import nodes
from ...graph.nodes import Node, cast, elementwise, reduce, reshape
from .movement import padded
from .rules import Like, positions, require, rule, unsqueezed


def _axes(x: Node, dims: Any) -> Sequence[int]:
    """None and an empty list mean all."""
    return [dims] if type(dims) is int else dims or range(len(x.shape))


def _result(out: Like, x: Node) -> Node:
    return reshape(cast(x, out.dtype), out.shape)


def _wide(x: Node) -> Node:
    return cast(x, widened(x.dtype))


def _count(x: Node, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes if x.shape)


def _average(x: Node, axes: Sequence[int]) -> Node:
    return elementwise("divide", reduce("sum", x, axes), _count(x, axes))


@rule("sum.default sum.dim_IntList")
def _sum(out: Like, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    require(out.dtype != BOOL)
    return _result(out, reduce("sum", _wide(cast(x, out.dtype)), _axes(x, dims)))


@rule("mean.default mean.dim")
def _mean(out: Like, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    return _result(out, _average(_wide(cast(x, out.dtype)), _axes(x, dims)))


@rule("cumsum.default")
def _cumulative_sum(out: Like, x: Node, dim: int) -> Node:
    require(out.dtype != BOOL)
    return reduce("cumsum", cast(x, out.dtype), [dim])


def _extreme(operation: str, out: Like, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    return _result(out, reduce(operation, x, _axes(x, dims)))


def _truth(operation: str, out: Like, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    require(dims != [])
    return _extreme(operation, out, cast(x, BOOL), dims)


def _place(operation: str, out: Like, x: Node, dim: int | None, keepdim: bool) -> Node:
    """Of the first extreme, or of the first NaN."""
    if dim is None or not x.shape:
        x, dim = reshape(x, [math.prod(x.shape)]), 0
    is_extreme = elementwise("equal", x, reduce(operation, x, [dim]))
    is_found = elementwise("logical_or", is_extreme, elementwise("not_equal", x, x))
    places = elementwise("where", is_found, positions(x.shape, dim), INT64.limits[1])
    return reshape(reduce("min", places, [dim]), out.shape)


def _extreme_and_place(operation: str, *arguments: Any) -> tuple[Node, Node]:
    return _extreme(operation, *arguments), _place(operation, *arguments)


for _name, _any in (("max", "any"), ("min", "all")):
    rule(f"a{_name} {_name}.default")(partial(_extreme, _name))
    rule(_any)(partial(_truth, _name))
    rule(f"arg{_name}")(partial(_place, _name))
    rule(f"{_name}.dim")(partial(_extreme_and_place, _name))


@rule("var_mean.correction")
def _moments(out: Like, x: Node, dims: Any, correction: Any, keepdim: bool) -> tuple[Node, Node]:
    x, axes = _wide(x), _axes(x, dims)
    deviation = x - (mean := _average(x, axes))
    count = nodes.number(_count(x, axes) - (1 if correction is None else correction), x.dtype)
    variance = reduce("sum", deviation * deviation, axes) / elementwise("maximum", count, 0)
    return _result(out, variance), _result(out, mean)


@rule("var.correction")
def _variance(*arguments: Any, **options: Any) -> Node:
    return _moments(*arguments, **options)[0]


@rule("std.correction")
def _deviation(*arguments: Any, **options: Any) -> Node:
    return elementwise("sqrt", _variance(*arguments, **options))


@rule("_softmax")
def _softmax(out: Like, x: Node, dim: int, _: bool) -> Node:
    return cast(reduce("softmax", _wide(x), [dim]), out.dtype)


def _reciprocal_root(x: Node) -> Node:
    return elementwise("divide", 1, elementwise("sqrt", x))


def _normalised(x: Node, axes: Sequence[int], eps: Any, shape: Any, *affine: Node | None) -> Node:
    """The mean is taken off before squaring, so that a large one costs no precision."""
    wide = _wide(x)
    deviation = wide - _average(wide, axes)
    y = deviation * _reciprocal_root(_average(deviation * deviation, axes) + eps)
    for operation, other in zip(("multiply", "add"), affine, strict=True):
        y = elementwise(operation, y, reshape(cast(other, y.dtype), shape)) if other else y
    return cast(y, x.dtype)


@rule("layer_norm")
def _layer_norm(_: Like, x: Node, shape: Any, weight: Any, bias: Any, eps: Any, *__: Any) -> Node:
    return _normalised(x, range(-len(shape), 0), eps, shape, weight, bias)


@rule("group_norm")
def _group_norm(_: Like, x: Node, groups: int, weight: Any, bias: Any, eps: Any, *__: Any) -> Node:
    batch, channels, *sides = x.shape
    split = groups, channels // groups
    grouped, shape = reshape(x, (batch, *split, *sides)), (*split, *[1] * len(sides))
    return reshape(
        _normalised(grouped, range(2, len(shape) + 1), eps, shape, weight, bias), x.shape
    )


@rule("batch_norm")
def _batch_norm(out: Like, x: Node, *arguments: Any) -> Node:
    """A scale and a shift, which each call works out afresh, and a convolution's epilogue takes."""
    *vectors, is_training, _, eps, _ = arguments
    require(not is_training)
    wide = _wide(x)
    weight, bias, mean, variance = (
        v and unsqueezed(cast(v, wide.dtype), len(x.shape) - 2) for v in vectors
    )
    scale = _reciprocal_root(variance + eps) * (weight or 1)
    return cast(wide * scale + elementwise("subtract", bias or 0, mean * scale), out.dtype)


def _windows(out: Like, x: Node, axes: int, fill: Any, rounds_up: bool, *geometry: Any) -> Node:
    """Each output's window, on new last axes."""
    size, stride, padding, dilation = ((list(x or geometry[0]) * 2)[:axes] for x in geometry)
    first = len(x.shape) - axes
    sides = {first + i: (p, p + (stride[i] - 1) * rounds_up) for i, p in enumerate(padding)}
    x = padded(x, sides, fill)
    for i in range(axes):
        x = nodes.windows(x, first + i, out.shape[first + i], size[i], stride[i], dilation[i])
    return x


def _max_pool(axes: int, out: Like, x: Node, *settings: Any) -> Node:
    require(x.dtype.is_float)
    taps = _windows(out, x, axes, -math.inf, settings[-1], *settings[:-1])
    return reshape(reduce("max", taps, range(-axes, 0)), out.shape)


@rule("avg_pool2d")
def _average_pool(out: Like, x: Node, size: Any, stride: Any, padding: Any, *rest: Any) -> Node:
    rounds_up, counts_padding, divisor = rest
    require(x.dtype.is_float)

    def summed(x: Node, like: Like, padding: Any) -> Node:
        return reduce(
            "sum", _windows(like, x, 2, 0, rounds_up, size, stride, padding, [1]), (-2, -1)
        )

    total = summed(_wide(x), out, padding)
    if divisor or not (rounds_up or (any(padding) and not counts_padding)):
        return _result(out, total / (divisor or size[0] * size[-1]))
    sides = [n + 2 * p * counts_padding for n, p in zip(x.shape[-2:], padding * 2, strict=False)]
    ones = nodes.expand(nodes.number(1, FLOAT64), tuple(sides))
    counts = summed(ones, out._replace(shape=out.shape[-2:]), [0] if counts_padding else padding)
    return _result(out, total / cast(counts, total.dtype))


@rule("adaptive_avg_pool2d")
def _global_pool(out: Like, x: Node, size: list[Any]) -> Node:
    require(size == [1, 1])
    return _mean(out, x, [-2, -1])


rule("max_pool1d")(partial(_max_pool, 1))
rule("max_pool2d")(partial(_max_pool, 2))
