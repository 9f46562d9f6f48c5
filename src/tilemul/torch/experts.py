"""Transformers' experts on stacks of packed weights: the forward pass, and its one operator."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.call import perform
from ..dispatch.lowering.grouped import grouping
from ..dispatch.lowering.product import MATMUL
from ..dispatch.tracing import Recording
from ..interop.tensors import read
from . import private
from .operators import threads
from .storage import BYTE, from_bytes, weights_of

INTERFACE = "transformers.integrations.moe"  # whose decorator gives a class its `forward`


def names_of(module: Any) -> tuple[str, str]:
    """Of its two weights."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def forward(module: Any, x: Any, which: Any, shares: Any) -> Any:
    """For tokens (M, K), each with T experts and their shares. The rest is the module's own."""
    up, down = names_of(module)
    y = _projected(module, up, x, which).flatten(0, 1)
    y = module._apply_gate(y) if module.has_gate else module.act_fn(y)
    y = _projected(module, down, y.unflatten(0, which.shape), which)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y.flatten(0, 1), which.flatten()).view(y.shape)
    if _is_recorded():
        return (y * shares.unsqueeze(-1)).sum(1).to(x.dtype)
    # As a product it needs no second tensor of y's size.
    mixed = perform(MATMUL, shares.unsqueeze(1), y, None, x.dtype, None, Recording(), threads())
    return mixed[1].squeeze(1)


def _is_recorded() -> bool:
    """Whether PyTorch has to see each operator."""
    return bool(torch.compiler.is_compiling() or torch.is_grad_enabled() or private.is_tracing())


def _projected(module: Any, name: str, x: Any, which: Any) -> Any:
    weight, settings = module._parameters[name], (module.tilemul_precision, module.is_transposed)
    if not torch.compiler.is_compiling() and private.is_tracing():
        weight.pin()  # TorchScript saves a tensor's memory
    if _is_recorded() or not (packed := weight.held.settle()):
        y = traced(x, weight, which, None, "", *settings)
    else:  # at a fraction of the operator's cost for a call
        y = _product(x, packed, which, module.tilemul_precision)
    return y + getattr(module, f"{name}_bias")[which] if module.has_bias else y


def _product(x: Any, stack: Any, which: Any, precision: str | None) -> Any:
    operation, steps = grouping("grouped_matmul", 2), Recording().reading(which, "which", read)
    return perform(operation, x, stack, None, x.dtype, precision, steps, threads())[1]


@torch.library.custom_op("tilemul::experts", mutates_args=())
def traced(
    x: Tensor,
    weight: Tensor | None,
    which: Tensor,
    data: Tensor | None,
    description: str,
    precision: str | None,
    inputs_first: bool,
) -> Tensor:
    """As `tilemul::layer`, it gets a packed weight's bytes as `data` beneath autograd."""
    if data is not None and data.dtype == BYTE:
        return _product(x.detach(), from_bytes(data, description), which, precision)
    floats: Any = weight if data is None else data
    return _product(x.detach(), (floats if inputs_first else floats.mT).detach(), which, precision)


@traced.register_fake
def _(x: Any, weight: Any, which: Any, data: Any, description: str, _: Any, first: bool) -> Any:
    n = weight.shape[1 + first] if data is None else weights_of(description).n
    return x.new_empty(*which.shape, n)


@torch.library.custom_op("tilemul::experts_gradient", mutates_args=())
def _of_weight(x: Tensor, grad: Tensor, which: Tensor, count: int) -> Tensor:
    """(E, K, N), from a row of x for each of the gradient's. Its sizes depend on the routing."""
    return torch.stack([x[which == i].T @ grad[which == i] for i in range(count)])


@_of_weight.register_fake
def _(x: Any, grad: Any, which: Any, count: int) -> Any:
    return grad.new_empty(count, x.shape[-1], grad.shape[-1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, which, *_, ctx.inputs_first = inputs
    ctx.save_for_backward(x, weight, which)


def _gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    (x, weight, which), of_x, of_weight = ctx.saved_tensors, None, None
    if weight is None:
        raise RuntimeError("a decomposed program holds its experts as bytes, and has no gradient")
    if ctx.needs_input_grad[0]:
        floats = weight.to(grad.dtype, copy=True)  # a view would keep its floats
        of_x = traced(grad, floats, which, None, "", None, not ctx.inputs_first)
        of_x = of_x if x.ndim == 3 else of_x.sum(1)
    if ctx.needs_input_grad[1]:
        rows = x if x.ndim == 3 else x.unsqueeze(1).expand(*which.shape, -1)
        of_weight = _of_weight(rows, grad, which, weight.shape[0])
        of_weight = of_weight if ctx.inputs_first else of_weight.mT
    return of_x, of_weight, *[None] * 5


traced.register_autograd(_gradients, setup_context=_remember)
