"""Rules for reductions, norms and pooling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.dtypes import FLOAT32, INT64
from ..graph import compose, nodes
from ..graph.compose import average, wide
from ..graph.nodes import Node, cast, elementwise, reduce, reshape
from .constants import is_known
from .model import Operator
from .movement import flattened
from .rules import axes_in, axis_in, check, fitted, require, rule, shaped, value, values
from .sizes import same
from .windows import windows


def _dropped(y: Node, axes: list[int], keepdims: int) -> Node:
    return reshape(y, [size for i, size in enumerate(y.shape) if keepdims or i not in axes])


def _reduction(
    compute: Callable[[Node, list[int]], Node],
    _: Operator,
    x: Node,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = axes_in(len(x.shape), axes or ())
    chosen = chosen or ([] if noop_with_empty_axes else list(range(len(x.shape))))
    return _dropped(compute(x, chosen), chosen, keepdims)


def _real(x: Node) -> Node:
    require(x.dtype.is_float)
    return x


def _sum_of_squares(x: Node, axes: list[int]) -> Node:
    return reduce("sum", x * x, axes)


def _log_sum_exp(x: Node, axes: list[int]) -> Node:
    top = reduce("max", _real(x), axes)
    top = elementwise("where", elementwise("less", compose.absolute(top), math.inf), top, 0)
    return elementwise("log", reduce("sum", elementwise("exp", x - top), axes)) + top


def _product_of_sizes(x: Node, axes: list[int]) -> Node:
    require(is_known(x) and x.dtype == INT64 and len(axes) == len(x.shape) == 1 and x.shape[0] < 64)
    return nodes.expand(nodes.number(math.prod(values(x)), INT64), (1,))


_REDUCTIONS: dict[str, Callable[[Node, list[int]], Node]] = {
    **{name: partial(reduce, name.lower()) for name in ("Sum", "Max", "Min")},
    "Mean": lambda x, axes: average(_real(x), axes),
    "L1": lambda x, axes: reduce("sum", compose.absolute(x), axes),
    "L2": lambda x, axes: elementwise("sqrt", _sum_of_squares(_real(x), axes)),
    "LogSum": lambda x, axes: elementwise("log", reduce("sum", _real(x), axes)),
    "SumSquare": _sum_of_squares,
    "LogSumExp": _log_sum_exp,
    "Prod": _product_of_sizes,
}
for _name, _compute in _REDUCTIONS.items():
    rule(f"Reduce{_name}")(partial(_reduction, _compute))


@rule("ArgMax ArgMin")
def _place(
    op: Operator, x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    extreme, size = op.kind[3:].lower(), x.shape[axis := axis_in(len(x.shape), axis)]
    check(size > 0, "the axis is empty")
    place = compose.place_of(extreme, compose.flipped(x, [axis] * bool(select_last_index)), axis)
    place = elementwise("subtract", size - 1, place) if select_last_index else place
    return _dropped(place, [axis], keepdims)


@rule("CumSum")
def _cumulative_sum(_: Operator, x: Node, axis: Node, exclusive: int = 0, reverse: int = 0) -> Node:
    along = axis_in(len(x.shape), value(axis))
    turned = [along] * bool(reverse)
    sums = reduce("cumsum", compose.flipped(x, turned), [along])
    if exclusive:
        sums = compose.padded(sums, {along: (1, 0)}, nodes.number(0, x.dtype))
    return compose.flipped(nodes.sliced(sums, along, 0, x.shape[along]), turned)


@rule("Softmax LogSoftmax")
def _softmax(op: Operator, x: Node, axis: int | None = None) -> Node:
    is_old, y = op.version < 13, x
    axis = axis_in(len(x.shape), (1 if is_old else -1) if axis is None else axis)
    if is_old and axis != len(x.shape) - 1:  # it took all later axes together
        y, axis = flattened(op, y, axis), 1
    if op.kind == "Softmax":
        y = reduce("softmax", y, [axis])
    else:
        # The largest weight, 1, stays out of the sum, where it would swamp tiny others.
        y = y - reduce("max", y, [axis])
        is_top = elementwise("equal", y, 0)
        rest = reduce("sum", elementwise("where", is_top, 0, elementwise("exp", y)), [axis])
        y = y - elementwise("log1p", reduce("sum", cast(is_top, y.dtype), [axis]) - 1 + rest)
    return reshape(y, x.shape)


def _last_axes(x: Node, axis: int) -> range:
    return range(axis_in(len(x.shape), axis), len(x.shape))


@rule("LayerNormalization")
def _layer_norm(
    _: Operator,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, ...]:
    require(stash_type == 1)
    y, *moments = compose.standardised(x, _last_axes(x, axis), epsilon)
    y = y * fitted(scale, x.shape)
    y = y + fitted(bias, x.shape) if bias else y
    return y, *(cast(each, FLOAT32) for each in moments)


@rule("RMSNormalization")
def _rms_norm(
    _: Operator, x: Node, scale: Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    y = wide(x)
    y = y * compose.reciprocal_root(average(y * y, _last_axes(x, axis)) + epsilon)
    return cast(y * cast(fitted(scale, x.shape), y.dtype), scale.dtype)


@rule("LpNormalization")
def _unit_length(_: Operator, x: Node, axis: int = -1, p: int = 2) -> Node:
    check(p in (1, 2), "p must be 1 or 2")
    length = _REDUCTIONS[f"L{p}"](x, [axis_in(len(x.shape), axis)])
    return elementwise("where", elementwise("equal", length, 0), 0, x / length)


def _per_channel(x: Node, *vectors: Node) -> list[Node]:
    require(len(x.shape) > 1)
    return [shaped(vector, x.shape[1:2]) for vector in vectors]


@rule("BatchNormalization")
def _batch_norm(
    _: Operator,
    x: Node,
    *vectors: Node,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
    spatial: int = 1,
) -> Node:
    require(spatial and not training_mode)
    return compose.batch_norm(x, epsilon, *_per_channel(x, *vectors))


@rule("InstanceNormalization")
def _instance_norm(_: Operator, x: Node, scale: Node, bias: Node, epsilon: float = 1e-5) -> Node:
    affine, shape = _per_channel(x, scale, bias), (*x.shape[1:2], *[1] * (len(x.shape) - 2))
    return compose.normalised(x, range(2, len(x.shape)), epsilon, shape, *affine)


@rule("GroupNormalization")
def _group_norm(
    op: Operator,
    x: Node,
    *affine: Node,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    require(op.version >= 21)
    scale, bias = _per_channel(x, *affine)
    check(num_groups > 0 and same(x.shape[1] % num_groups, 0), "the groups are not equal")
    return compose.group_norm(x, num_groups, epsilon, scale, bias)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool(op: Operator, x: Node) -> Node:
    compute = _REDUCTIONS["Max" if "Max" in op.kind else "Mean"]
    return compute(x, list(range(2, len(x.shape))))


@rule("MaxPool")
def _max_pool(_: Operator, x: Node, storage_order: int = 0, **geometry: Any) -> tuple[Node, Node]:
    """With the place in `x` of each window's first maximum."""
    where, rounds_up = windows(x.shape[2:], **geometry), geometry.get("ceil_mode")
    axes, nowhere = len(where.size), INT64.limits[1]
    taps = compose.taps(x, x.dtype.worst(True), where, rounds_up)
    is_less = elementwise("less", taps, reduce("max", taps, range(-axes, 0)))
    order = (0, 1, *range(2, axes + 2)[:: -1 if storage_order else 1])
    places = reshape(nodes.arange(math.prod(x.shape)), [x.shape[i] for i in order])
    places = compose.taps(nodes.permute(places, order), nowhere, where, rounds_up)
    first = compose.pooled("min", elementwise("where", is_less, nowhere, places), axes)
    return compose.pooled("max", taps, axes), first


@rule("AveragePool")
def _average_pool(_: Operator, x: Node, count_include_pad: int = 0, **geometry: Any) -> Node:
    where = windows(x.shape[2:], **geometry)
    return compose.window_means(x, where, geometry.get("ceil_mode"), count_include_pad)
