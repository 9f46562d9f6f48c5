"""Rules for products and convolutions of floats."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.counting import ceil_div
from ..core.dtypes import FLOAT64
from ..graph import compose, nodes
from ..graph.compose import unsqueezed
from ..graph.nodes import Node, cast, permute, reshape
from .constants import constant, is_packed
from .model import Operator
from .rules import alike, check, fitted, require, rule, shaped, value
from .sizes import same
from .windows import for_each, shared_out, windows

_LONGEST_FRAME = 2048  # of a Fourier transform that runs as a product


def matrices(a: Node, b: Node) -> tuple[Node, Node, tuple[Any, ...]]:
    """The operands as `nodes.product` takes them, and the result's shape by NumPy's rules."""
    check(a.shape and b.shape, "an operand is a scalar")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    a, b = a if rows else reshape(a, (1, *a.shape)), b if columns else unsqueezed(b, 1)
    check(same(a.shape[-1], b.shape[-2]), "the operands differ in K")
    first, second = (x.shape for x in alike(*(nodes.given(x.shape[:-2], x.dtype) for x in (a, b))))
    a, b = reshape(a, (*first, a.shape[-2], b.shape[-2])), reshape(b, (*second, *b.shape[-2:]))
    return a, b, (*nodes.broadcast(first, second), *rows, *columns)


def _precision(op: Operator, b: Node) -> str | None:
    """Two batches may be attention's, which is rounded no further than to bfloat16."""
    if is_packed(b) or op.precision in (None, "tf32"):
        return op.precision
    return "bfloat16" if len(b.shape) > 2 else None


def multiplied(op: Operator, a: Node, b: Node) -> Node:
    require(a.dtype.is_float)
    a, b, shape = matrices(a, b)
    return reshape(nodes.product(a, b, _precision(op, b)), shape)


@rule("MatMul")
def _matmul(
    op: Operator, a: Node, b: Node, alpha: float = 1, transA: int = 0, transB: int = 0
) -> Node:
    """Only Microsoft's `FusedMatMul` has these attributes."""
    a, b = (
        nodes.transpose(x) if turns and x.shape[1:] else x
        for x, turns in ((a, transA), (b, transB))
    )
    y = multiplied(op, a, b)
    return y if alpha == 1 else y * alpha


@rule("Gemm")
def _gemm(
    op: Operator,
    a: Node,
    b: Node,
    c: Node | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    check(len(b.shape) == 2 and (len(a.shape) == 2 or op.version >= 29), "an operand is no matrix")
    y = _matmul(op, a, b, alpha, transA, transB)
    return y + fitted(c, y.shape) * beta if c and beta else y


@rule("Einsum")
def _einsum(op: Operator, *operands: Node, equation: str) -> Node:
    """Of two operands, as one batch of products."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    require(len(operands) == 2 and arrow and inputs.count(",") == 1)
    (first, second), (a, b) = inputs.split(","), operands
    require(all(len(set(x)) == len(x) and x.isalpha() for x in (first, second, result)))
    require(set(first) ^ set(second) <= set(result) <= {*first, *second})
    sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
    require(len(first) == len(a.shape) and all(map(same, a.shape, map(sizes.get, first))))
    batch, depth = ([x for x in first if x in second and (x in result) == y] for y in (True, False))
    rows, columns = [x for x in first if x not in second], [x for x in second if x not in first]

    def grouped(x: Node, labels: str, *groups: list[str]) -> Node:
        ordered = permute(x, [labels.index(label) for group in groups for label in group])
        return reshape(ordered, [math.prod(map(sizes.__getitem__, group)) for group in groups])

    lead, labels = [[x] for x in batch], batch + rows + columns
    y = multiplied(
        op, grouped(a, first, *lead, rows, depth), grouped(b, second, *lead, depth, columns)
    )
    return permute(reshape(y, [sizes[x] for x in labels]), map(labels.index, result))


@rule("STFT")
def _short_time_fourier_transform(
    op: Operator, x: Node, step: Node, window: Any = None, length: Any = None, onesided: int = 1
) -> Node:
    """Of a real signal, which ONNX Runtime also takes without its last axis. In float32 a quiet bin
    would now and then cancel to 0 + 0i, whose phase a voice computes as NaN."""
    check(len(x.shape) in (2, 3), "the signal needs three axes")
    require(same(math.prod(x.shape[2:]), 1))
    size = int(value(length) if length else math.prod(window.shape) if window else x.shape[1])
    check(0 < size <= x.shape[1] and (hop := int(value(step))) > 0, "no frame fits the signal")
    require(size <= _LONGEST_FRAME)
    frames = nodes.windows(reshape(x, x.shape[:2]), 1, (x.shape[1] - size) // hop + 1, size, hop)
    bins = size // 2 + 1 if onesided else size
    waves = np.exp(np.outer(range(size), range(bins)) % size * (-2j * np.pi / size))
    if window:
        frames = cast(frames, FLOAT64) * cast(shaped(window, [size]), FLOAT64)
    y = nodes.product(cast(frames, FLOAT64), constant(waves.view(np.float64)))
    return reshape(cast(y, x.dtype), (*y.shape[:2], bins, 2))


def convolved(
    x: Node, w: Node, precision: str | None, group: int = 1, kernel_shape: Any = None, **rest: Any
) -> Node:
    check(len(x.shape) == len(w.shape) > 2, "the input and the filter differ in rank")
    require(len(x.shape) <= 4)
    filters, channels, *taps = w.shape
    check(group > 0 and same(filters % group, 0), "the filters do not divide into the groups")
    check(same(x.shape[1], channels * group), "the input and the filter differ in channels")
    check(kernel_shape in (None, taps := list(map(int, taps))), "kernel_shape is not the filter's")
    counts, _, *settings = windows(x.shape[2:], taps, **rest)
    return nodes.convolution(x, w, (x.shape[0], filters, *counts), precision, *settings, group)


def per_filter(y: Node, vector: Node) -> Node:
    return unsqueezed(shaped(vector, y.shape[1:2]), len(y.shape) - 2)


@rule("Conv")
def _convolution(op: Operator, x: Node, w: Node, bias: Node | None = None, **settings: Any) -> Node:
    y = convolved(x, w, op.precision, **settings)
    return y + per_filter(y, bias) if bias else y


def phases(w: Node, group: int, strides: Sequence[int], dilations: Sequence[int]) -> Node:
    """A transposed convolution's filter, as that of an ordinary one with no stride. Its channels
    are the places within a stride, so no zeros are multiplied."""
    inputs, filters, *taps = w.shape
    check(group > 0 and same(inputs % group, 0), "the channels do not divide into the groups")
    axes = range(len(taps))
    counts = [ceil_div((int(taps[i]) - 1) * dilations[i] + 1, strides[i]) for i in axes]
    shape = (inputs, filters, *(counts[i] * strides[i] for i in axes))
    zeros = nodes.expand(nodes.number(0, w.dtype), shape)
    spread = nodes.assemble(shape, [(zeros, {}), (w, {2 + i: (0, dilations[i]) for i in axes})])
    sides = [n for i in axes for n in (counts[i], strides[i])]
    split = reshape(spread, (group, inputs // group, filters, *sides))
    reversed_taps = [3 + 2 * i for i in axes]
    order = 0, *(4 + 2 * i for i in axes), 2, 1, *reversed_taps
    ordered = permute(compose.flipped(split, reversed_taps), order)
    return reshape(ordered, (group * math.prod(strides) * filters, inputs // group, *counts))


@rule("ConvTranspose")
def _transposed_convolution(
    op: Operator,
    x: Node,
    w: Node,
    bias: Node | None = None,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    output_padding: Any = None,
    output_shape: Any = None,
) -> Node:
    """Packed weights are its phases already, and `kernel_shape` then has the filter's own."""
    check(len(x.shape) == len(w.shape) > 2, "the input and the filter differ in rank")
    require((axes := len(x.shape) - 2) <= 2)
    taps = for_each(axes, kernel_shape if is_packed(w) else list(map(int, w.shape[2:])), "W", 1)
    strides = for_each(axes, strides, "strides", 1)
    dilations = for_each(axes, dilations, "dilations", 1)
    pads = for_each(2 * axes, pads, "pads", 0)
    extra = for_each(axes, output_padding, "output_padding", 0)
    w = w if is_packed(w) else phases(w, group, strides, dilations)
    befores, afters, cuts = [], [], []
    for i, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        whole = (size - 1) * stride + (taps[i] - 1) * dilations[i] + 1 + extra[i]
        first, last = (0, 0) if auto_pad == "VALID" else pads[i::axes]
        if output_shape or auto_pad.startswith("SAME"):
            total = whole - (output_shape[i - axes] if output_shape else size * stride)
            first, last = shared_out(total, auto_pad) if total > 0 else (0, total)
        check(whole > first + last, "the padding leaves no result")
        lead = int(w.shape[2 + i]) - 1
        befores.append(max(lead - int(first) // stride, 0))
        afters.append(max(int(ceil_div(whole - last, stride) - size), 0))
        cuts.append((first + (befores[i] - lead) * stride, whole - first - last))
    y = convolved(x, w, op.precision, group, pads=befores + afters)
    (batch, channels, *counts), filters = y.shape, y.shape[1] // (group * math.prod(strides))
    if bias:
        each = reshape(shaped(bias, [group * filters]), (group, 1, filters))
        spread = nodes.expand(each, (group, math.prod(strides), filters))
        y = y + per_filter(y, reshape(spread, [channels]))
    return _interleaved(reshape(y, (batch, group, *strides, filters, *counts)), cuts)


def _interleaved(y: Node, cuts: list[Any]) -> Node:
    """From (batch, group, *phases, filter, *steps). Channels stay last, so along one axis this
    moves nothing."""
    axes = len(cuts)
    y = permute(y, (0, *(j for i in range(axes) for j in (3 + axes + i, 2 + i)), 1, 2 + axes))
    sizes = [y.shape[i] * y.shape[i + 1] for i in range(1, len(y.shape), 2)]
    y = permute(reshape(y, (y.shape[0], *sizes)), (0, -1, *range(1, axes + 1)))
    for axis, (start, length) in enumerate(cuts, 2):
        y = nodes.sliced(y, axis, start, length)
    return y
