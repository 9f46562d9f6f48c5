"""A layer on packed weights: as a plain call, and as operators that PyTorch can trace."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.formats import Array
from ..cpu.runtime import pool
from ..dispatch.lowering.convolution import convolution
from ..dispatch.lowering.operation import Operation
from ..dispatch.lowering.product import MATMUL
from ..dispatch.shortcuts import dispatch
from ..dispatch.zero_points import of_product
from ..ops.conv import conv1d, conv2d
from ..ops.matmul import matmul
from ..weights.packed import Packed
from .storage import from_bytes, weights_of

_forward_ad = torch.autograd.forward_ad


class Layer(NamedTuple):
    """How weights are applied. A linear layer has no stride."""

    precision: str | None
    stride: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1

    def __str__(self) -> str:
        return json.dumps(self)

    @property
    def operation(self) -> Operation:
        if not (axes := len(self.stride)):
            return MATMUL
        geometry = self.stride, self.padding, self.dilation, self.groups
        return convolution(axes, *geometry, "NCHW" if axes == 2 else "NCW", 0, f"conv{axes}d")

    def result_shape(self, x: Any, weights: tuple[int, ...]) -> tuple[int, ...]:
        if not self.stride:
            return (*x.shape[:-1], weights[1])
        sizes = x.shape[-len(self.stride) :]
        axes = zip(sizes, weights[2:], self.stride, self.padding, self.dilation, strict=True)
        sides = [(size + sum(p) - d * (taps - 1) - 1) // s + 1 for size, taps, s, p, d in axes]
        return (*x.shape[: -len(sides) - 1], weights[0], *sides)


@lru_cache(1024)
def _layer(text: str) -> Layer:
    precision, stride, padding, dilation, groups = json.loads(text)
    return Layer(precision, tuple(stride), tuple(map(tuple, padding)), tuple(dilation), groups)


def as_tensor(array: Array) -> Any:
    """PyTorch does not know NumPy's bfloat16, and takes no array that is read-only."""
    bits = np.require(array, requirements="W").view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def run(
    x: Any, weights: Packed, layer: Layer, scale: Any, bias: Any, residual: Any, activation: Any
) -> Any:
    """Keeps to PyTorch's limit on threads."""
    threads = min(pool.get_num_threads(), torch.get_num_threads())
    return dispatch(
        of_product, layer.operation, x, weights, None, x.dtype, scale, bias, residual,
        activation, None, layer.precision, None, None, None, threads,
    )  # fmt: skip


@torch.library.custom_op("tilemul::layer", mutates_args=())
def layer(
    x: Tensor,
    data: Tensor,
    weights: str,
    how: str,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    options = _layer(how)
    y = run(x, from_bytes(data, weights), options, scale, bias, residual, activation)
    return y.contiguous(memory_format=_memory_format(x, options))


@layer.register_fake
def _(x: Any, data: Any, weights: str, how: str, *_: Any) -> Any:
    held, options = weights_of(weights), _layer(how)
    shape = options.result_shape(x, held.shape)
    order = _memory_format(x, options)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)


def _memory_format(x: Any, options: Layer) -> Any:
    is_last = len(options.stride) == 2 and x.ndim == 4 and not x.is_contiguous()
    is_last = is_last and x.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_last else torch.contiguous_format


@torch.library.custom_op("tilemul::unpack", mutates_args=())
def unpack(data: Tensor, weights: str, columns: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A filter, or a matrix's columns as rows."""
    packed = from_bytes(data, weights)
    values = packed.unpack(None if columns is None else columns.cpu().numpy())
    values = values if packed._weights.filter else values.T
    return as_tensor(values).to(data.device, dtype).contiguous()


@unpack.register_fake
def _(data: Any, weights: str, columns: Any, dtype: Any) -> Any:
    held = weights_of(weights)
    shape = held.filter or (held.n if columns is None else columns.shape[0], held.k)
    return data.new_empty(shape, dtype=dtype)


@torch.library.custom_op("tilemul::layer_backward", mutates_args=())
def _layer_backward(grad: Tensor, data: Tensor, weights: str, how: str, shape: list[int]) -> Tensor:
    """The input's. A convolution's is its flipped filter on `grad`, spread by the stride."""
    _, stride, padding, dilation, groups = _layer(how)
    w = unpack(data, weights, None, grad.dtype)
    if not (axes := len(stride)):
        return matmul(grad, w)
    w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(-axes, 0)))
    sides = shape[-axes:]
    reach = [d * (taps - 1) for d, taps in zip(dilation, w.shape[2:], strict=True)]
    padded = [size + sum(p) - r for size, p, r in zip(sides, padding, reach, strict=True)]
    spread = grad.new_zeros(*grad.shape[:-axes], *padded)
    spread[(..., *(slice(None, None, step) for step in stride))] = grad
    convolve = conv1d if axes == 1 else conv2d
    whole = convolve(spread, w, padding=reach, dilation=dilation, groups=groups)
    inside = (slice(p[0], p[0] + size) for p, size in zip(padding, sides, strict=True))
    return whole[(..., *inside)].contiguous()


@_layer_backward.register_fake
def _(grad: Any, data: Any, weights: str, how: str, shape: list[int]) -> Any:
    return grad.new_empty(shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, data, weights, how, scale, _, residual, activation = inputs
    ctx.is_plain = scale is None and residual is None and activation is None
    ctx.weights, ctx.how, ctx.shape = weights, how, list(x.shape)
    ctx.save_for_backward(data)


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    if not ctx.is_plain:
        raise RuntimeError("a fused layer has no gradient; trace with an input that requires one")
    (data,) = ctx.saved_tensors
    of_x, of_bias = _layer_backward(grad, data, ctx.weights, ctx.how, ctx.shape), None
    if ctx.needs_input_grad[5]:  # a bias that was thawed
        channels = -1 - len(_layer(ctx.how).stride)
        of_bias = grad.movedim(channels, 0).reshape(grad.shape[channels], -1).sum(1)
    return of_x, None, None, None, None, of_bias, None, None


layer.register_autograd(_backward, setup_context=_remember)
