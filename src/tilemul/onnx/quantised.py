"""Rules for quantised operators. Codes are multiplied as the integers that they are."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.counting import ceil_div
from ..core.dtypes import FLOAT32, INT32, UINT8, DType
from ..core.expression import Expression
from ..dispatch.zero_points import column_sums, exact_product
from ..graph import compose, nodes
from ..graph.compose import unsqueezed, wide
from ..graph.nodes import Node, cast, elementwise, reduce, reshape
from .constants import constant, evaluated, is_known, is_packed
from .model import Operator
from .products import convolved, matrices, per_filter
from .rules import axis_in, check, fitted, named_type, require, rule, scalar, shaped
from .sizes import same

LONGEST_SUM = (1 << 31) // (255 * 255)  # of products of bytes, that int32 is sure to hold


def _spread(x: Node, factors: Node, axis: int, block_size: int) -> Node:
    """Scales or zero points, for the whole of `x`, for each place on an axis, or for each block."""
    if not block_size and all(same(size, 1) for size in factors.shape):
        return scalar(factors)
    size = x.shape[axis := axis_in(len(x.shape), axis)]
    if not block_size:
        return unsqueezed(shaped(factors, [size]), len(x.shape) - 1 - axis)
    check(block_size > 0, "block_size is negative")
    factors = shaped(factors, nodes.resized(x.shape, axis, ceil_div(size, block_size)))
    return compose.look_up(
        factors, {axis: elementwise("floor_divide", nodes.arange(size), block_size)}
    )


def _codes(levels: Node, zero: Node | None, dtype: DType) -> Node:
    """Ties go to even before the zero point is added."""
    require(dtype.kind in "iu" and dtype.size <= 2)
    shifted = elementwise("rint", levels) + cast(zero, levels.dtype) if zero else levels
    return elementwise("saturate", shifted, dtype=dtype)


@rule("QuantizeLinear", as_given=True)
def _quantise(
    _: Operator,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Node:
    require(x.dtype == scale.dtype == FLOAT32)  # others round their quotient to 16 bits
    dtype = zero.dtype if zero else named_type(output_dtype) if output_dtype else UINT8
    levels = x / _spread(x, scale, axis, block_size)
    return _codes(levels, zero and _spread(x, zero, axis, block_size), dtype)


@rule("DequantizeLinear", as_given=True)
def _dequantise(
    _: Operator,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    levels = cast(x, FLOAT32)
    levels = levels - cast(_spread(x, zero, axis, block_size), FLOAT32) if zero else levels
    dtype = named_type(output_dtype) if output_dtype else scale.dtype
    return cast(levels * wide(_spread(x, scale, axis, block_size)), dtype)


@rule("DynamicQuantizeLinear")
def _quantise_by_range(_: Operator, x: Node) -> tuple[Node, Node, Node]:
    def extreme(reduction: str, bound: str) -> Node:
        """Of each row first, so that the threads can share the work."""
        rows = reduce(reduction, x, [-1]) if len(x.shape) > 1 else x
        return elementwise(bound, reduce(reduction, rows, range(len(x.shape))), 0)

    low, high = extreme("min", "minimum"), extreme("max", "maximum")
    scale = elementwise("where", elementwise("equal", low, high), 1, (high - low) / 255)
    zero = _codes(elementwise("negative", low) / scale, None, UINT8)
    return _codes(x / scale, zero, UINT8), reshape(scale, ()), reshape(zero, ())


def _unless_zero(zero: Node | None) -> Node | None:
    return None if not zero or (is_known(zero) and not evaluated(zero).any()) else zero


def _corrected(y: Node, *terms: tuple[Node | None, Node | None]) -> Node:
    """A product of bytes as int32, less each term's two factors multiplied."""
    factors = [
        cast(x, INT32) for first, second in terms if first and second for x in (first, second)
    ]
    options = y.options._replace(expression=Expression(corrections=len(factors) // 2))
    return replace(y, inputs=(*y.inputs, *factors), dtype=INT32, options=options)


def _sums(b: Node, axes: Any, shape: Any) -> Node:
    """Of each column's or filter's codes."""
    if is_packed(b):
        sums = column_sums(np.ones(1, np.uint8), b.options, exact_product)
        return constant(sums.astype(np.int32).reshape(shape))
    return reshape(reduce("sum", cast(b, INT32), axes), shape)


def _along_rows(a: Node, factors: Node) -> Node:
    is_list = len(factors.shape) == 1
    return fitted(unsqueezed(factors, is_list), (*a.shape[:-1], 1))


def _along_columns(b: Node, factors: Node) -> Node:
    return fitted(factors, (*b.shape[:-2], 1, b.shape[-1]))


def _byte_product(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    """`(a - za) @ (b - zb)` is `a @ b - za * (b's sums) - zb * (a's sums - K za)`."""
    require(a.dtype.size == b.dtype.size == 1 and (k := a.shape[-1]) <= LONGEST_SUM)
    a_zero, b_zero = _unless_zero(a_zero), _unless_zero(b_zero)
    a_zero, b_zero = a_zero and _along_rows(a, a_zero), b_zero and _along_columns(b, b_zero)
    rows = reduce("sum", cast(a, INT32), [-1])
    rows = rows - cast(a_zero, INT32) * k if a_zero else rows
    columns = a_zero and _sums(b, [-2], nodes.resized(b.shape, -2, 1))
    return _corrected(nodes.product(a, b), (a_zero, columns), (b_zero, rows))


@rule("MatMulInteger")
def _integer_product(_: Operator, a: Node, b: Node, a_zero: Any = None, b_zero: Any = None) -> Node:
    a, b, shape = matrices(a, b)
    return reshape(_byte_product(a, b, a_zero, b_zero), shape)


@rule("QLinearMatMul")
def _requantised_product(_: Operator, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    a, b, shape = matrices(a, b)
    factor = wide(_along_rows(a, a_scale)) * wide(_along_columns(b, b_scale)) / wide(scalar(scale))
    levels = cast(_byte_product(a, b, a_zero, b_zero), FLOAT32) * factor
    return reshape(_codes(levels, scalar(zero), zero.dtype), shape)


def _for_filters(y: Node, factors: Node) -> Node:
    return _spread(y, factors, 1, 0)


def _byte_convolution(
    x: Node, w: Node, x_zero: Node | None, w_zero: Node | None, bias: Node | None, settings: Any
) -> Node:
    """As a product of bytes. Padding is the zero point, and a row's sum is a convolution too."""
    y = convolved(x, w, None, **settings)
    x_zero = _unless_zero(x_zero)
    w_zero = _unless_zero(w_zero)
    require((k := math.prod(w.shape[1:])) <= LONGEST_SUM)
    x_zero, (stride, padding, dilation, groups) = x_zero and scalar(x_zero), y.options.settings
    if x_zero:
        x = compose.padded(
            x, {i: pair for i, pair in enumerate(padding, 2) if pair != (0, 0)}, x_zero
        )
        padding = ((0, 0),) * len(padding)

    def over_x(filters: Node, *terms: Any) -> Node:
        shape = nodes.resized(y.shape, 1, filters.shape[0])
        sums = nodes.convolution(x, filters, shape, None, stride, padding, dilation, groups)
        return _corrected(sums, *terms)

    ones = nodes.expand(nodes.number(1, w.dtype), (1, *w.shape[1:]) if groups == 1 else w.shape)
    rows = over_x(ones, (x_zero, nodes.number(k, INT32)))
    columns = x_zero and _sums(w, range(1, len(w.shape)), (w.shape[0], *[1] * len(padding)))
    added = bias and per_filter(y, bias), nodes.number(-1, INT32)
    return over_x(w, (x_zero, columns), (w_zero and _for_filters(y, w_zero), rows), added)


@rule("ConvInteger")
def _integer_convolution(
    _: Operator, x: Node, w: Node, x_zero: Any = None, w_zero: Any = None, **settings: Any
) -> Node:
    return _byte_convolution(x, w, x_zero, w_zero, None, settings)


@rule("QLinearConv")
def _requantised_convolution(_: Operator, *inputs: Any, **settings: Any) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = _byte_convolution(x, w, x_zero, w_zero, next(iter(bias), None), settings)
    factor = scalar(x_scale) * _for_filters(y, w_scale) / scalar(scale)
    return _codes(cast(y, FLOAT32) * factor, scalar(zero), zero.dtype)
