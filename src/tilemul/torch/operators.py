"""A layer on packed weights: as a plain call, and as operators that PyTorch can trace."""

from typing import Any, NamedTuple, Sequence  # noqa: UP035 (PyTorch 2.6 knows only this one)

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..core.formats import Array, Weights
from ..cpu.runtime import pool
from ..dispatch.lowering.convolution import convolution
from ..dispatch.lowering.operation import Operation
from ..dispatch.lowering.product import MATMUL
from ..dispatch.shortcuts import dispatch
from ..dispatch.zero_points import of_product
from ..weights.packed import Packed
from .storage import BYTE, from_bytes, weights_of


class Layer(NamedTuple):
    """How weights are applied. A linear layer has no stride."""

    precision: str | None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    inputs_first: bool = False  # whether the weight is (K, N), as in Transformers' Conv1D
    channels_last: bool = False  # of the result

    @property
    def operation(self) -> Operation:
        if not (axes := len(self.stride)):
            return MATMUL
        geometry = self.stride, tuple((p, p) for p in self.padding), self.dilation, self.groups
        return convolution(axes, *geometry, "NCHW" if axes == 2 else "NCW", 0, f"conv{axes}d")

    def result_shape(self, x: Any, weight: tuple[int, ...]) -> tuple[int, ...]:
        if not self.stride:
            return (*x.shape[:-1], weight[self.inputs_first])
        axes = zip(x.shape[2:], weight[2:], self.stride, self.padding, self.dilation, strict=True)
        sides = [(size + 2 * p - d * (taps - 1) - 1) // s + 1 for size, taps, s, p, d in axes]
        return (x.shape[0], weight[0], *sides)

    @property
    def memory_format(self) -> Any:
        return torch.channels_last if self.channels_last else torch.contiguous_format


def as_tensor(array: Array) -> Any:
    """PyTorch does not know NumPy's bfloat16, and takes no array that is read-only."""
    bits = np.require(array, requirements="W").view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def threads() -> int:
    return int(min(pool.get_num_threads(), torch.get_num_threads()))


def apply(x: Any, weights: Packed, bias: Any, layer: Layer) -> Any:
    """The layer's result, with the strides that PyTorch would give it."""
    y = dispatch(
        of_product, layer.operation, x, weights, None, x.dtype, None, bias, None,
        None, None, layer.precision, None, None, None, threads(),
    )  # fmt: skip
    if not layer.stride:
        return y.contiguous()
    # Unlike `contiguous`, this minds axes of size 1, by which the next layer chooses its format.
    strides = torch.empty_like(y, device="meta", memory_format=layer.memory_format).stride()
    return y if y.stride() == strides else y.new_empty_strided(y.shape, strides).copy_(y)


def apply_floats(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    """The same as PyTorch's own, for a weight that is not packed."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if not layer.stride:
        return functional.linear(x, weight.T if layer.inputs_first else weight, bias).detach()
    convolve = functional.conv1d if len(layer.stride) == 1 else functional.conv2d
    return convolve(x, weight, bias, *layer[1:5]).contiguous(memory_format=layer.memory_format)


@torch.library.custom_op("tilemul::layer", mutates_args=())
def traced(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    data: Tensor | None,
    description: str,
    precision: str | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    inputs_first: bool,
    channels_last: bool,
) -> Tensor:
    """Autograd sees `weight`. Beneath autograd, a packed one gives its bytes as `data` instead."""
    layer = _layer(precision, stride, padding, dilation, groups, inputs_first, channels_last)
    if data is None or data.dtype != BYTE:  # PyTorch 2.6 keeps a graph when bytes become floats
        return apply_floats(x, weight if data is None else data, bias, layer)
    return apply(x, from_bytes(data, description), bias, layer)


def _layer(*fields: Any) -> Layer:
    return Layer._make(tuple(x) if isinstance(x, list) else x for x in fields)


@traced.register_fake
def _(x: Any, weight: Any, bias: Any, data: Any, description: str, *fields: Any) -> Any:
    layer = _layer(*fields)
    held = weight.shape if data is None else _shape(description, layer.inputs_first)
    shape = layer.result_shape(x, held)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layer.memory_format)


def _shape(description: str, inputs_first: bool) -> tuple[int, ...]:
    held = weights_of(description)
    return held.shape if inputs_first else outputs_first(held)


def outputs_first(held: Weights) -> tuple[int, ...]:
    """The shape that `unpacked` gives."""
    return held.filter or (*held.stack, held.n, held.k)


def unpacked(packed: Packed, rows: Any = None) -> Any:
    """A filter, or each matrix's columns as rows. They are on the CPU, unless `rows` are on a
    GPU."""
    if rows is not None and rows.is_cuda and packed.device.is_cuda and len(packed.shape) == 2:
        inside = (rows >= 0) & (rows < packed.shape[1])  # which the host does not wait to see
        torch._assert_async(inside.all(), "index out of range in self")
        return packed._look_up(rows.to(str(packed.device), torch.int64).contiguous())
    if rows is not None and ((rows < 0) | (rows >= packed.shape[1])).any():
        raise IndexError("index out of range in self")
    values = packed.unpack(None if rows is None else rows.cpu().numpy())
    return as_tensor(values if packed._weights.filter else values.mT)


@torch.library.custom_op("tilemul::unpack", mutates_args=())
def unpack(data: Tensor, description: str, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    return unpacked(from_bytes(data, description), rows).to(data.device, dtype).contiguous()


@unpack.register_fake
def _(data: Any, description: str, rows: Any, dtype: Any) -> Any:
    shape = _shape(description, False)
    return data.new_empty(shape if rows is None else (rows.shape[0], shape[1]), dtype=dtype)


def remember(ctx: Any, x: Any, weight: Any, layer: Layer) -> None:
    """Keeps what `gradients` needs, for a call whose first inputs are x, weight and bias."""
    of_x, of_weight = ctx.needs_input_grad[:2]
    ctx.layer, ctx.shapes = layer, (x.shape, weight.shape)
    ctx.save_for_backward(x if of_weight else None, weight if of_x else None)


def gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    """PyTorch's own, so they can be differentiated again."""
    (x, weight), layer = ctx.saved_tensors, ctx.layer
    of_x = of_weight = of_bias = None
    if weight is not None:
        weight = weight.to(grad.dtype, copy=True)  # a view would keep its floats
    if axes := len(layer.stride):
        if weight is not None:
            of_input = getattr(torch.nn.grad, f"conv{axes}d_input")
            of_x = of_input(ctx.shapes[0], weight, grad, *layer[1:5])
        if x is not None:
            of_filter = getattr(torch.nn.grad, f"conv{axes}d_weight")
            of_weight = of_filter(x, ctx.shapes[1], grad, *layer[1:5])
    else:
        if weight is not None:
            of_x = grad @ (weight.T if layer.inputs_first else weight)
        if x is not None:
            of_weight = grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])
            of_weight = of_weight.T if layer.inputs_first else of_weight
    if ctx.needs_input_grad[2]:
        of_bias = grad.movedim(1, -1) if axes else grad  # autograd sums it to the bias's shape
    return of_x, of_weight, of_bias, *[None] * (len(ctx.needs_input_grad) - 3)


def _remember_traced(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, _, data, description, *fields = inputs
    layer = _layer(*fields)
    if weight is None:  # a program that was decomposed has only the bytes
        weight = unpack(data, description, None, x.dtype)
        weight = weight.T if layer.inputs_first else weight
    remember(ctx, x, weight, layer)


def _traced_gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    if ctx.needs_input_grad[3]:
        raise RuntimeError("a decomposed program holds its weights as bytes, and cannot train them")
    return gradients(ctx, grad)


traced.register_autograd(_traced_gradients, setup_context=_remember_traced)
