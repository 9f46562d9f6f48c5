"""Swapped modules. Each stays the same object, and gains a class that puts these first."""

import copy
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from .. import pickles
from . import experts, operators, private
from .operators import Layer
from .parameter import PackedWeight
from .values import FLOATS, Form, Values, obstacle

_CONV1D = "transformers.pytorch_utils", "Conv1D"
# In their order. The interface and gpt-oss have their own names for the last two.
_EXPERTS_ARGUMENTS = (
    "hidden_states",
    "top_k_index",
    "router_indices",
    "top_k_weights",
    "routing_weights",
)


def kind_of(cls: type) -> type | None:
    """The class that it is a layer of."""
    for kind in cls.__mro__:
        if kind in (nn.Linear, nn.Conv1d, nn.Conv2d) or (kind.__module__, kind.__name__) == _CONV1D:
            return kind
        if _home_of(vars(kind).get("forward")) == experts.INTERFACE:
            return kind
    return None


def _home_of(method: Any) -> str | None:
    """The module that a function was written in."""
    return getattr(method, "__globals__", {}).get("__name__")


def is_experts(cls: type) -> bool:
    return _home_of(getattr(kind_of(cls), "forward", None)) == experts.INTERFACE


def weight_names(module: Any) -> tuple[str, ...]:
    return experts.names_of(module) if is_experts(type(module)) else ("weight",)


def form_of(module: Any, tensor: Any) -> Form:
    """That of a module's tensor, as it would be packed."""
    if is_experts(type(module)):
        return Form.of(tensor, module.is_transposed, True)
    return Form.of(tensor, has_inputs_first(type(module)), False)


def has_inputs_first(cls: type) -> bool:
    return getattr(kind_of(cls), "__name__", "") == _CONV1D[1]


def stock_methods(cls: type) -> dict[str, Any]:
    """What computes such a layer, as its library wrote it. One that is patched is None."""
    kind = kind_of(cls) or nn.Embedding
    methods = {x: getattr(kind, x) for x in ("forward", "_conv_forward") if hasattr(kind, x)}
    home = experts.INTERFACE if is_experts(kind) else kind.__module__
    return {name: x if _home_of(x) == home else None for name, x in methods.items()}


class Swapped(nn.Module):
    """Holds a `PackedWeight`. An embedding needs no more."""

    tilemul_original: type

    def _packed_weights(self) -> dict[str, Any]:
        return {name: x for name, x in self._parameters.items() if type(x) is PackedWeight}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in self._packed_weights().items():
                saved, key = weight.held.saved(), weight.held.saved_as
                if saved is None or destination.get(key) is not saved:  # unless it is tied
                    saved = weight.view_as(weight).detach()  # plain, with the weight's version
                    weight.held.saved, weight.held.saved_as = weakref.ref(saved), prefix + name
                destination[prefix + name] = saved

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        before = [(x.held, x.held.settle()) for x in self._packed_weights().values()]
        super()._load_from_state_dict(*arguments, **options)
        for held, packed in before:
            held.round_like(packed)
            held.settle()

    def _apply(self, convert: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        """PyTorch would exchange the weight for another, which fails while a graph holds it."""
        weights = self._packed_weights()
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(convert, *arguments, **options)
            for name, weight in weights.items():
                weights[name] = _converted(weight, convert)
        finally:
            self._parameters.update(weights)
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return pickles.module, (self.tilemul_original,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        """TorchScript compiles PyTorch's own layer, over the same floats."""
        plain = copy.copy(self)
        plain.__class__, plain._parameters = self.tilemul_original, dict(self._parameters)
        for name, weight in self._packed_weights().items():
            plain._parameters[name] = nn.Parameter(weight.data, weight.requires_grad)
        return plain

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"tilemul={format_of(self)}"]))


def format_of(module: Any) -> str | None:
    """That of the values that tilemul holds for a module, if it holds any."""
    weights = map(
        module._parameters.get, weight_names(module) if isinstance(module, Swapped) else ()
    )
    packed = [type(x) is PackedWeight and x.held.settle() for x in weights]
    formats = dict.fromkeys(x.format or x.dtype for x in packed if x)
    return ", ".join(formats) if formats and all(packed) else None


def _converted(weight: Any, convert: Callable[[Any], Any]) -> Any:
    """The weight after `Module.to` or the like. Quantised values keep their codes."""
    with torch.inference_mode(False), torch.no_grad():
        grad, new = weight.grad, convert(weight)
        if new is weight:
            return weight
        if obstacle(new, weight.held.form.is_stack):
            return nn.Parameter(new, weight.requires_grad)
        if type(new) is PackedWeight:
            new = new.data
        packed, form = weight.held.settle(), weight.held.form.like(new)
        is_same = packed and packed.format and torch.equal(new, weight.to(new, copy=True))
        held = Values(form, packed.to(new.device)) if is_same else Values(form, None, new.detach())
        del new
        weight.grad = None
        weight.hold(held)
        weight.grad = None if grad is None else convert(grad)
        held.settle()
        return weight


class SwappedLayer(Swapped):
    tilemul_stock: tuple[tuple[str, Any], ...]
    tilemul_inputs_first: bool
    tilemul_precision: str | None = None

    def forward(self, input: Any) -> Any:
        weight: Any = self._parameters.get("weight")
        if isinstance(weight, PackedWeight) and _can_take(
            self, input, weight, self.tilemul_inputs_first
        ):
            try:
                return _forward(self, input, weight)
            except (TypeError, ValueError):
                pass  # PyTorch takes the input, or refuses it in the way that its callers expect
        return super().forward(input)


class _SwappedConv1D(SwappedLayer):
    def forward(self, x: Any) -> Any:  # Transformers' name for the argument
        return super().forward(x)


class _SwappedExperts(SwappedLayer):
    def forward(self, *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *(named[x] for x in _EXPERTS_ARGUMENTS if x in named)]
        if len(given) == len(arguments) + len(named) == 3 and _can_route(self, *given):
            try:
                return experts.forward(self, *given)
            except (TypeError, ValueError, IndexError):
                pass  # as for a layer. Some experts skip an index that is out of range.
        return super(SwappedLayer, self).forward(*arguments, **named)


def _can_route(module: Any, x: Any, which: Any, shares: Any) -> bool:
    for name in experts.names_of(module):
        weight = module._parameters.get(name)
        if not isinstance(weight, PackedWeight) or not _can_take(
            module, x, weight, module.is_transposed
        ):
            return False
        is_training = module.training and weight.requires_grad and torch.is_grad_enabled()
        if is_training and not torch.compiler.is_compiling() and weight.held.is_written:
            return False  # packing after each of an optimiser's steps would cost more than it saves
    is_whole = not getattr(module, "_is_expert_parallel", False)
    return bool(is_whole and x.is_cpu and x.ndim == which.ndim == shares.ndim == 2)


def _can_take(module: Any, x: Any, weight: Any, inputs_first: bool) -> bool:
    """Whether tilemul would compute what the module's own `forward` does."""
    cls = type(module)
    for name, method in cls.tilemul_stock:
        if getattr(cls.tilemul_original, name) is not method:
            return False
    if torch.compiler.is_compiling():
        is_plain = type(x).__name__ in ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")
        is_plain = is_plain and weight.outward_form != ""  # so that Dynamo guards it
    else:  # a mode, such as the one that counts operations, knows only PyTorch's operators
        is_plain = type(x) in (torch.Tensor, nn.Parameter) and not private.dispatch_modes()
    return bool(
        is_plain
        and x.dtype in FLOATS
        and x.layout == torch.strided
        and not x.is_nested
        and weight.inputs_first == inputs_first
        and "_conv_forward" not in module.__dict__
        and not private.is_transformed()
    )


def _forward(module: Any, x: Any, weight: Any) -> Any:
    device = "cpu" if x.is_cpu else "cuda"
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    if not isinstance(module, (nn.Conv1d, nn.Conv2d)):
        layer = Layer(module.tilemul_precision, (), (), (), 1, weight.inputs_first)
        return _product(x, weight, module.bias, layer, module.training)

    axes = 1 if isinstance(module, nn.Conv1d) else 2
    stride, dilation = _each(module.stride, axes), _each(module.dilation, axes)
    padding = (0,) * axes
    if module.padding_mode != "zeros":
        x = nn.functional.pad(x, module._reversed_padding_repeated_twice, module.padding_mode)
    elif not isinstance(module.padding, str):
        padding = _each(module.padding, axes)
    is_single = x.ndim == axes + 1
    x = x.unsqueeze(0) if is_single else x
    if module.padding_mode == "zeros" and module.padding == "same":
        sums = [dilation[i] * (weight.shape[2 + i] - 1) for i in range(axes)]
        padding = tuple(total // 2 for total in sums)
        if any(total % 2 for total in sums):
            x = nn.functional.pad(x, [side for total in sums[::-1] for side in (0, total % 2)])
    is_last = _is_channels_last(x) or _is_channels_last(weight)
    layer = Layer(
        module.tilemul_precision, stride, padding, dilation, module.groups, False, is_last
    )
    y = _product(x, weight, module.bias, layer, module.training)
    return y.squeeze(0) if is_single else y


def _each(setting: Any, axes: int) -> tuple[int, ...]:
    sizes = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return sizes * axes if len(sizes) == 1 else sizes


def _is_channels_last(x: Any) -> bool:
    """PyTorch's own guess from the strides, which decides the order of a convolution's result."""
    shape, strides = x.shape, x.stride()
    if len(shape) != 4 or not (least := strides[1]):
        return False
    for axis in (1, 3, 2, 0):
        if not shape[axis] or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _product(x: Any, weight: Any, bias: Any, layer: Layer, is_training: bool) -> Any:
    if torch.compiler.is_compiling():
        return operators.traced(x, weight, bias, None, "", *layer)
    if private.is_tracing():  # TorchScript saves a tensor's memory
        return operators.traced(x, weight.pin(), bias, None, "", *layer)
    if torch.is_grad_enabled():
        return _Differentiable.apply(x, weight, bias, layer, is_training)
    return _computed(x, weight, bias, layer)


def _computed(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    if (packed := weight.held.settle()) is None:
        raise ValueError("the weight cannot be packed")
    return operators.apply(x, packed, bias, layer)


class _Differentiable(torch.autograd.Function):
    """As `operators.traced`, at a fraction of its cost for a call."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, layer: Layer, is_training: bool) -> Any:
        operators.remember(ctx, x, weight, layer)
        if is_training and ctx.needs_input_grad[1] and weight.held.is_written:
            # An optimiser is at work, and packing after each step would cost more than it saves.
            return operators.apply_floats(x, weight.held.read(), bias, layer)
        return _computed(x, weight, bias, layer)

    backward = staticmethod(operators.gradients)


@cache
def swapped_class(original: type) -> type:
    inputs_first = has_inputs_first(original)
    base = _SwappedConv1D if inputs_first else SwappedLayer if kind_of(original) else Swapped
    base = _SwappedExperts if is_experts(original) else base
    facts = {
        "tilemul_original": original,
        "tilemul_stock": tuple(stock_methods(original).items()),
        "tilemul_inputs_first": inputs_first,
    }
    return type(original.__name__, (base, original), facts)
