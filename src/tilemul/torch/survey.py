"""Which modules of a model can be swapped faithfully, and why the others cannot."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from . import private
from .layers import form_of, is_experts, kind_of, stock_methods, weight_names
from .parameter import PackedWeight
from .values import obstacle

Owners = list[tuple[str, Any]]  # the modules that share a weight, with their names
# A module with two weights, as experts have, goes by the name of each.


class Survey:
    def __init__(self, model: nn.Module, skipped: Iterable[nn.Module] = ()) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.tensors = dict(model.named_parameters(remove_duplicate=False))
        self.tensors |= model.named_buffers(remove_duplicate=False)
        owners: dict[int, Owners] = defaultdict(list)
        for name, module in self.modules.items():
            for leaf, parameter in module._parameters.items():
                is_one_of_two = leaf != "weight" and leaf in weight_names(module)
                place = f"{name}.{leaf}".lstrip(".") if is_one_of_two else name
                owners[id(parameter)] += [(place, module)] * torch.is_tensor(parameter)
        overlapping = _overlapping(self.tensors.values())
        attention = (x for x in self.modules.values() if isinstance(x, nn.MultiheadAttention))
        excluded = {x.out_proj: "its parent uses its weight directly" for x in attention}
        excluded |= dict.fromkeys(_adapters(model), "it is an adapter")
        excluded |= dict.fromkeys(offloaded := set(_offloaded(model)), "it is offloaded")
        excluded |= dict.fromkeys(skipped, "skipped")
        self.empty = [
            name
            for name, x in self.tensors.items()
            if x.is_meta and self.modules[name.rpartition(".")[0]] not in offloaded
        ]

        def own_reason(module: nn.Module) -> str:
            return excluded.get(module) or _objection(module)

        self.reasons: dict[str, str] = {}
        self.chosen: dict[int, Owners] = {}  # by the identity of the weight
        self.tables: dict[int, Owners] = {}  # embeddings that only `choose` adds to those
        for name, module in self.modules.items():
            if not kind_of(type(module)):
                continue
            weights = list(map(module._parameters.get, weight_names(module)))
            unfit = [
                x
                for weight in weights
                for x, other in owners[id(weight)]
                if own_reason(other) or not _can_share(module, other, weight)
            ]
            if reason := own_reason(module):
                self.reasons[name] = reason
            elif unfit:
                self.reasons[name] = f"its weight is also that of {unfit[0] or 'the model'}"
            elif overlapping.intersection(map(id, weights)):
                self.reasons[name] = "its weight shares memory with another tensor"
            else:
                self.chosen |= {id(x): owners[id(x)] for x in weights}

        def is_free(module: nn.Module, weight: Any) -> bool:
            """It may have its own `forward`, since only its weight changes."""
            is_allowed = _is_table(module, weight) and module not in excluded
            return is_allowed and not _weights_objection(module)

        for weight in self.tensors.values():
            sharing = owners[key := id(weight)]
            if sharing and key not in overlapping and all(is_free(x, weight) for _, x in sharing):
                (self.chosen if type(weight) is PackedWeight else self.tables)[key] = sharing

    def choose(self, tensor: Any) -> None:
        """Has an embedding's table packed too, if it is one."""
        if owners := self.tables.pop(id(tensor), None):
            self.chosen[id(tensor)] = owners


def _objection(module: nn.Module) -> str:
    """Why a layer, or an embedding that shares its weight, cannot be swapped faithfully."""
    own = getattr(module, "tilemul_original", type(module))
    methods = stock_methods(own) | {x: getattr(nn.Module, x) for x in ("__call__", "_call_impl")}
    if any(x in vars(module) or getattr(own, x) is not stock for x, stock in methods.items()):
        return "it has its own forward"
    return _weights_objection(module)


def _weights_objection(module: nn.Module) -> str:
    weights = map(module._parameters.get, weight_names(module))
    return next(filter(None, (_weight_objection(module, x) for x in weights)), "")


def _weight_objection(module: nn.Module, weight: Any) -> str:
    if weight is None or nn.utils.parametrize.is_parametrized(module):
        return "its weight or bias is computed"
    if type(weight) not in (nn.Parameter, PackedWeight):
        return f"its weight is a {type(weight).__name__}"
    if any(getattr(weight, x, True) for x in ("_backward_hooks", "_post_accumulate_grad_hooks")):
        return "its weight has hooks"
    if not private.CAN_WRAP:
        return "this version of PyTorch cannot hold it packed"
    if (is_stack := is_experts(type(module))) and weight.ndim != 3:
        return "its weight is no stack of matrices"
    return obstacle(weight, is_stack, ("cpu", "cuda", "meta"))  # an empty one can be given values


def _can_share(layer: nn.Module, other: nn.Module, weight: Any) -> bool:
    if not any(other._parameters.get(x) is weight for x in weight_names(other)):
        return False
    is_alike = form_of(layer, weight) == form_of(other, weight)
    return is_alike and (_is_table(other, weight) or bool(kind_of(type(other))))


def _is_table(module: nn.Module, weight: Any) -> bool:
    is_own = isinstance(module, nn.Embedding) and module._parameters.get("weight") is weight
    return is_own and module.max_norm is None


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """What PEFT has added to a model, and whatever else it trains."""
    for module in model.modules():
        names = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            if name in names or (name == "prompt_encoder" and hasattr(module, "peft_config")):
                yield from child.modules()
        if type(module).__module__.startswith("peft.") and hasattr(module, "peft_config"):
            weights = ((x, x._parameters.get("weight")) for x in module.modules())
            yield from (x for x, weight in weights if weight is not None and weight.requires_grad)


def _offloaded(model: nn.Module) -> Iterator[nn.Module]:
    """Hugging Face's Accelerate leaves their tensors empty, and fills them for each call."""
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        if any(getattr(x, "offload", False) for x in getattr(hook, "hooks", [hook])):
            yield from module.modules()


def is_dense(x: Any) -> bool:
    """Whether it is an ordinary tensor, with memory."""
    is_plain = type(x) in (nn.Parameter, torch.Tensor) and x.layout == torch.strided
    return is_plain and not x.is_nested and not x.is_meta and x.numel() > 0


def _overlapping(tensors: Iterable[Any]) -> set[int]:
    """The identities of those that share memory, and so must follow each other's writes."""
    spans = set()
    for x in filter(is_dense, tensors):
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        spans.add((x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize, id(x)))
    found, furthest = set(), (0, 0)
    for start, end, key in sorted(spans):
        if start < furthest[0]:
            found |= {key, furthest[1]}
        furthest = max(furthest, (end, key))
    return found
