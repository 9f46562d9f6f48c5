"""Rules for reductions, norms and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...core.dtypes import BOOL
from ...graph import compose, nodes
from ...graph.compose import average, wide
from ...graph.nodes import Node, cast, elementwise, reduce, reshape
from .rules import Like, require, rule


def _axes(x: Node, dims: Any) -> Sequence[int]:
    """None and an empty list mean all."""
    return [dims] if type(dims) is int else dims or range(len(x.shape))


def _result(out: Like, x: Node) -> Node:
    return reshape(cast(x, out.dtype), out.shape)


@rule("sum.default sum.dim_IntList")
def _sum(out: Like, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    require(out.dtype != BOOL)
    return _result(out, reduce("sum", wide(cast(x, out.dtype)), _axes(x, dims)))


@rule("mean.default mean.dim")
def _mean(out: Like, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    return _result(out, average(wide(cast(x, out.dtype)), _axes(x, dims)))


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
    return reshape(compose.place_of(operation, x, dim), out.shape)


def _extreme_and_place(operation: str, *arguments: Any) -> tuple[Node, Node]:
    return _extreme(operation, *arguments), _place(operation, *arguments)


for _name, _any in (("max", "any"), ("min", "all")):
    rule(f"a{_name} {_name}.default")(partial(_extreme, _name))
    rule(_any)(partial(_truth, _name))
    rule(f"arg{_name}")(partial(_place, _name))
    rule(f"{_name}.dim")(partial(_extreme_and_place, _name))


@rule("var_mean.correction")
def _moments(out: Like, x: Node, dims: Any, correction: Any, keepdim: bool) -> tuple[Node, Node]:
    x, axes = wide(x), _axes(x, dims)
    deviation = x - (mean := average(x, axes))
    count = nodes.number(
        compose.count(x, axes) - (1 if correction is None else correction), x.dtype
    )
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
    return cast(reduce("softmax", wide(x), [dim]), out.dtype)


@rule("layer_norm")
def _layer_norm(_: Like, x: Node, shape: Any, weight: Any, bias: Any, eps: Any, *__: Any) -> Node:
    return compose.normalised(x, range(-len(shape), 0), eps, shape, weight, bias)


@rule("group_norm")
def _group_norm(_: Like, x: Node, groups: int, weight: Any, bias: Any, eps: Any, *__: Any) -> Node:
    return compose.group_norm(x, groups, eps, weight, bias)


@rule("batch_norm")
def _batch_norm(_: Like, x: Node, *arguments: Any) -> Node:
    *vectors, is_training, _, eps, _ = arguments
    require(not is_training)
    return compose.batch_norm(x, eps, *vectors)


def _windows(counts: Any, *geometry: Any) -> compose.Windows:
    size, stride, padding, dilation = (
        (tuple(x or geometry[0]) * 2)[: len(counts)] for x in geometry
    )
    return compose.Windows(counts, size, stride, tuple((p, p) for p in padding), dilation)


def _max_pool(axes: int, out: Like, x: Node, *settings: Any) -> Node:
    require(x.dtype.is_float)
    where = _windows(out.shape[-axes:], *settings[:-1])
    return compose.pooled("max", compose.taps(x, -math.inf, where, settings[-1]), axes)


@rule("avg_pool2d")
def _average_pool(out: Like, x: Node, size: Any, stride: Any, padding: Any, *rest: Any) -> Node:
    rounds_up, counts_padding, divisor = rest
    require(x.dtype.is_float)
    where = _windows(out.shape[-2:], size, stride, padding, [1])
    if divisor:
        return _result(out, compose.window_sums(wide(x), where, rounds_up) / divisor)
    return _result(out, compose.window_means(wide(x), where, rounds_up, counts_padding))


@rule("adaptive_avg_pool2d")
def _adaptive_pool(out: Like, x: Node, size: list[Any]) -> Node:
    """PyTorch's decomposition of uneven windows has a step for each of their elements."""
    if size == [1, 1]:
        return _mean(out, x, [-2, -1])
    is_even = all(n % count == 0 for n, count in zip(x.shape[-2:], size, strict=True) if count)
    require(x.dtype.is_float and not is_even and 0 not in x.shape + out.shape)
    x = wide(x)
    for axis, count in enumerate(size, len(x.shape) - 2):
        n, after = x.shape[axis], len(x.shape) - 1 - axis
        edges = compose.positions((count, 1), 0) * n
        starts, stops = (elementwise("floor_divide", edges + i, count) for i in (0, n + count - 1))
        places = starts + nodes.arange((n - 1) // count + 2)
        inside = compose.unsqueezed(elementwise("less", places, stops), after)
        taps = compose.look_up(x, {axis: elementwise("minimum", places, n - 1)})
        total = reduce("sum", elementwise("where", inside, taps, 0), [axis + 1])
        means = total / cast(compose.unsqueezed(stops - starts, after), x.dtype)
        x = reshape(means, nodes.resized(x.shape, axis, count))
    return cast(x, out.dtype)


rule("max_pool1d")(partial(_max_pool, 1))
rule("max_pool2d")(partial(_max_pool, 2))
