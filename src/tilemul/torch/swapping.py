"""`accelerate`: choosing the modules, packing their weights, and only then changing the model."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from rich.console import RenderableType
from torch import nn

from .. import system
from ..dispatch.request import check_precision
from ..report import text
from ..weights.codes import format_name
from ..weights.pack import PACK_FORMATS
from ..weights.packed import Packed
from .fusion import Fused, fuse
from .modules import Swapped, SwappedLayer, swapped_class
from .operators import as_tensor
from .weight import PackedWeight, packed_from, restored

_CONV1D = "transformers.pytorch_utils", "Conv1D"
_OWN_METHODS = ("forward", "_conv_forward", "__call__", "_call_impl")
_OUR_NAMES = {"original", "layer", "packed_shape", "how", "configure", "fused"}
_FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16


def accelerate(
    model: Any, weights: Any = None, precision: str | None = None, skip: Iterable[str] = ()
) -> Any:
    """Swaps the model's linear and convolution layers for tilemul's, in place, and returns it.

    Args:
        weights: A format, such as "int8"; or a mapping from modules' names to formats or `Packed`
            weights. A container's name stands for all that it holds. The mapping may also be
            what `tilemul.load` gives, whose tensors then replace the model's of the same names.
        precision: As for `matmul`.
        skip: Names of modules to leave alone.

    `summary(model)` shows what was swapped. After an error, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_precision(precision)
    survey = _Survey(model, [skip] if isinstance(skip, str) else list(skip))
    formats, given = survey.read(weights if isinstance(weights, Mapping) else {"": weights})
    packed = {
        key: survey.packed(owners, formats, given.pop(key, (None, None))[1])
        for key, owners in survey.chosen.items()
    }
    values = [(tensor, _values_for(tensor, value)) for tensor, value in given.values()]
    for tensor, _ in values:  # raises if it cannot be written
        tensor.detach().copy_(tensor.detach().clone())

    for tensor, value in values:
        tensor.detach().copy_(value)
    for key, weight in packed.items():
        for _, module in survey.chosen[key]:
            _swap(module, weight, precision)
    for module in filter(_kind_of, survey.skipped):
        module.skipped_by_tilemul = True
    fuse(model)
    del survey, given, values
    _release_memory(model)
    return model


def _kind_of(module: nn.Module) -> type | None:
    """The class that it is a layer of."""
    for kind in type(module).__mro__:
        if kind in (nn.Linear, nn.Conv1d, nn.Conv2d) or (kind.__module__, kind.__name__) == _CONV1D:
            return kind
    return None


def _inputs_first(module: nn.Module) -> bool:
    return getattr(_kind_of(module), "__name__", "") == _CONV1D[1]


class _Survey:
    def __init__(self, model: nn.Module, skip: list[str]) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.tensors = dict(model.named_parameters(remove_duplicate=False))
        self.tensors |= model.named_buffers(remove_duplicate=False)
        for name in skip:
            if name not in self.modules:
                raise ValueError(f"skip names {name!r}, and {_nearest(name, self.modules)}")
        self.skipped = {x for name in skip for x in self.modules[name].modules()}
        owners = defaultdict(list)
        for name, module in self.modules.items():
            for parameter in filter(torch.is_tensor, module._parameters.values()):
                owners[id(parameter)].append((name, module))
        attention = (x for x in self.modules.values() if isinstance(x, nn.MultiheadAttention))
        read_by_parent = {x.out_proj for x in attention}

        def own_reason(module: nn.Module) -> str:
            if module in self.skipped:
                return "skipped"
            if module in read_by_parent:
                return "its parent uses its weight directly"
            return _objection(module)

        self.reasons: dict[str, str] = {}
        self.chosen: dict[int, list[tuple[str, Any]]] = {}  # by weight, all that share it
        for name, module in self.modules.items():
            if not _kind_of(module):
                continue
            sharing = owners[id(module._parameters.get("weight"))]
            unfit = [
                x for x, other in sharing if own_reason(other) or not _can_share(module, other)
            ]
            if reason := own_reason(module):
                self.reasons[name] = reason
            elif unfit:
                self.reasons[name] = f"its weight is also that of {unfit[0] or 'the model'}"
            else:
                self.chosen[id(module.weight)] = sharing

    def read(self, weights: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[int, tuple[Any, Any]]]:
        """Formats by module; and by the identity of each tensor that is given values, both."""
        formats, given = {}, {}
        for name, value in weights.items():
            is_module = name in self.modules
            if not is_module and name not in self.tensors:
                known = [*self.modules, *self.tensors]
                raise ValueError(f"weights names {name!r}, and {_nearest(name, known)}")
            module = name if is_module else name.rpartition(".")[0]
            if not isinstance(value, Packed | np.ndarray | torch.Tensor):
                formats[module] = None if value is None else format_name(value, PACK_FORMATS)
                continue
            tensor = self.tensors.get(f"{name}.weight".lstrip(".") if is_module else name)
            if tensor is None:
                raise ValueError(f"weights gives values to {name!r}, which has no weight")
            if type(value) is Packed:
                turned = len(value.shape) == 2 and not _inputs_first(self.modules[module])
                shape = value.shape[::-1] if turned else value.shape
                if id(tensor) not in self.chosen:
                    value = value.unpack().T if turned else value.unpack()
            else:
                shape = tuple(value.shape)
            if shape != tensor.shape:
                raise ValueError(
                    f"weights gives {name!r} the shape {shape}, and it has {tuple(tensor.shape)}"
                )
            given[id(tensor)] = tensor, value
        return formats, given

    def packed(self, owners: list[tuple[str, Any]], formats: dict[str, Any], value: Any) -> Any:
        name, module = next(owner for owner in owners if _kind_of(owner[1]))
        weight, inputs_first = module.weight, _inputs_first(module)
        holders = [
            x for x in formats for owner, _ in owners if f"{owner}.".startswith(f"{x}.") or not x
        ]
        format = formats[max(holders, key=len)] if holders else None
        if value is None and type(weight) is PackedWeight:  # from an earlier call
            held = weight.bytes.packed
            value = held if format in (None, held.format) else weight.dense()
        if type(value) is not Packed:
            try:
                values = weight.detach() if value is None else _values_for(weight, value)
                value = packed_from(values, inputs_first, format)
            except ValueError as error:
                cause = str(error).partition(" ")[2]
                raise ValueError(f"the weight of {name or 'the model'!r} {cause}") from None
        return restored(value, inputs_first, weight.dtype, str(weight.device))


def _objection(module: nn.Module) -> str:
    """Why a layer, or an embedding that shares its weight, cannot be swapped faithfully."""
    kind, own = _kind_of(module) or nn.Embedding, getattr(type(module), "original", type(module))
    weight = module._parameters.get("weight")
    if "forward" in vars(module) or any(
        getattr(own, x, 0) is not getattr(kind, x, 0) for x in _OWN_METHODS
    ):
        return "it has its own forward"
    if not isinstance(module, Swapped) and (taken := _OUR_NAMES.intersection(dir(module))):
        return f"it has an attribute {min(taken)!r}"
    if weight is None or (kind is not nn.Embedding and "bias" not in module._parameters):
        return "its weight is computed"
    if type(weight) not in (nn.Parameter, PackedWeight):
        return f"its weight is a {type(weight).__name__}"
    if weight.device.type not in ("cpu", "cuda") or weight.dtype not in _FLOATS or weight.is_sparse:
        return f"its weight is {weight.dtype} on {weight.device}"
    return "" if weight.numel() else "it is empty"


def _can_share(layer: nn.Module, other: nn.Module) -> bool:
    if other._parameters.get("weight") is not layer.weight:
        return False
    if _inputs_first(layer) != _inputs_first(other):
        return False
    return bool(_kind_of(other)) or (isinstance(other, nn.Embedding) and other.max_norm is None)


def _nearest(name: Any, known: Iterable[str]) -> str:
    near = ", ".join(map(repr, difflib.get_close_matches(str(name), list(known), 3)))
    return "the model has no such name" + (f"; the nearest are {near}" if near else "")


def _values_for(tensor: Any, value: Any) -> Any:
    value = as_tensor(value) if isinstance(value, np.ndarray) else value.detach()
    return value.to(tensor.device, tensor.dtype)


def _swap(module: Any, weight: Any, precision: str | None) -> None:
    if isinstance(module, SwappedLayer):
        precision = precision or module.layer.precision
    if not isinstance(module, Swapped):
        module.__class__ = swapped_class(module.__class__)
    module._parameters["weight"] = weight
    if _kind_of(module):
        module.packed_shape = weight.bytes.packed.shape
        module.configure(precision)
        if module.bias is not None:
            module.bias.requires_grad_(False)


def _release_memory(model: nn.Module) -> None:
    """A checkpoint that was mapped stays in memory while any tensor is a view of it."""
    for tensor in (*model.parameters(), *model.buffers()):
        if (
            type(tensor) not in (nn.Parameter, torch.Tensor)
            or not tensor.is_cpu
            or tensor.is_sparse
        ):
            continue
        if not tensor.untyped_storage().resizable() and system.is_file_backed(tensor.data_ptr()):
            tensor.data = tensor.data.clone()
    system.release_free_memory()


class Summary(text.Shown):
    """`swapped` has each layer's format, `fused` what follows it in its kernel, and `left` the
    reason for each layer that stays PyTorch's."""

    def __init__(self, model: nn.Module) -> None:
        survey = _Survey(model, [])
        self.swapped, self.fused, self.left = (dict[str, str]() for _ in range(3))
        forwards = (vars(module).get("forward") for module in model.modules())
        chains = [chain for x in forwards if isinstance(x, Fused) for chain in x.chains]
        longest = {chain.layer: str(chain) for chain in sorted(chains, key=lambda x: len(str(x)))}
        for name, module in survey.modules.items():
            if isinstance(module, Swapped) and type(module.weight) is PackedWeight:
                packed = module.weight.bytes.packed
                self.swapped[name] = packed.format or packed.dtype
                if module in longest:
                    self.fused[name] = longest[module]
            elif _kind_of(module):
                usual = "skipped" if hasattr(module, "skipped_by_tilemul") else "not accelerated"
                self.left[name] = survey.reasons.get(name, usual)

    def __rich__(self) -> RenderableType:
        rows = [(name, format, self.fused.get(name, "")) for name, format in self.swapped.items()]
        rows += [(name, "left alone", reason) for name, reason in self.left.items()]
        title = f"{len(self.swapped)} swapped, {len(self.left)} left alone"
        return text.table(title, "module,weights,fused with or why", rows)


def summary(model: Any) -> Summary:
    """Which layers were swapped and which were not. It prints as a table."""
    return Summary(model)
