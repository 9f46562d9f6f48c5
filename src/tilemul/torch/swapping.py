"""`accelerate`: reading its arguments, packing the weights, and only then changing the model."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import system
from ..dispatch.request import check_precision
from ..weights.codes import format_name
from ..weights.pack import PACK_FORMATS
from ..weights.packed import PLAIN_FORMATS, Packed
from ..weights.quantise import QUANTISERS
from .calibrating import calibrations
from .compiling import compile_in_place
from .layers import Swapped, form_of, kind_of, swapped_class, weight_names
from .operators import as_tensor, unpacked
from .parameter import PackedWeight, attributes_of, holding
from .survey import Owners, Survey, is_dense
from .values import Values, packed_from


def accelerate(
    model: Any,
    weights: Any = None,
    precision: str | None = None,
    skip: Iterable[str] = (),
    *,
    compile: bool = False,
    calibrate: Callable[[Any], object] | None = None,
) -> Any:
    """Swaps the model's linear and convolution layers for tilemul's, in place, and returns it.

    Args:
        weights: A format, such as "int8"; or a mapping from modules' names to formats or `Packed`
            weights. A container's name stands for all that it holds. The mapping may also be
            what `tilemul.load` gives, whose tensors then replace the model's of the same names.
        precision: As for `matmul`.
        skip: Names of modules to leave alone.
        compile: Whether inference runs the whole model as native programs, from its first call.
        calibrate: A function that runs the model which it is given on some typical inputs. Weights
            are then quantised to suit those. For a large model it is called several times.

    `summary(model)` shows what was swapped. After an error, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_precision(precision)
    if not (calibrate is None or callable(calibrate)):
        raise TypeError(
            f"calibrate must be a function that runs the model, not a {type(calibrate).__name__}"
        )
    if compile:
        from . import compiler  # noqa: F401  # it refuses a PyTorch that is too old
    skipped = skipped_modules(model, skip)
    _swap_all(Survey(model, skipped), weights, precision, calibrate)
    for module in skipped:
        if kind_of(type(module)):
            module.skipped_by_tilemul = True
    _release_memory(model)
    if compile:
        compile_in_place(model)
    return model


def skipped_modules(model: nn.Module, skip: Iterable[str]) -> list[Any]:
    modules, skipped = dict(model.named_modules(remove_duplicate=False)), list[Any]()
    for name in [skip] if isinstance(skip, str) else skip:
        if name not in modules:
            raise ValueError(f"skip names {name!r}, and {_nearest(name, modules)}")
        skipped += modules[name].modules()
    return skipped


def formats_of(survey: Survey, weights: Any) -> dict[int, str | None]:
    """What `accelerate` would make of each weight that it can swap, by identity."""
    formats, _ = _read(survey, weights)
    return {key: _format(owners, formats) for key, owners in survey.chosen.items()}


def _swap_all(survey: Survey, weights: Any, precision: str | None, calibrate: Any) -> None:
    formats, given = _read(survey, weights)
    for name in survey.empty:
        if id(survey.tensors[name]) not in given:
            raise ValueError(
                f"{name!r} is on the meta device, and weights gives it no values; pass a whole "
                "checkpoint, or load the model with tilemul.transformers.TilemulConfig"
            )
    weights, held = {id(x): x for x in survey.tensors.values()}, {}
    if calibrate:
        if given:
            raise ValueError("calibrate runs the model as it is, so weights may give only formats")
        layers = {
            key: [module for _, module in owners]
            for key, owners in survey.chosen.items()
            if (format := _format(owners, formats)) in QUANTISERS
            and not _is_packed(weights[key], format)
        }
        for key, calibration in calibrations(survey.modules[""], layers, calibrate):
            held[key] = _packed(survey.chosen[key], weights[key], formats, None, calibration)
    for key, owners in survey.chosen.items():
        if key not in held:
            held[key] = _packed(owners, weights[key], formats, given.pop(key, (None, None))[1])
    values = [(tensor, _values_for(tensor, value)) for tensor, value in given.values()]
    for tensor, _ in values:  # raises if it cannot be written
        tensor.detach().copy_(tensor.detach().clone())

    for tensor, value in values:
        if tensor.is_meta:
            _fill(survey, tensor, value)
        else:
            tensor.detach().copy_(value)
    for key, owners in survey.chosen.items():
        weight = _replaced(old := weights[key], held[key])
        for _, module in owners:
            if not isinstance(module, Swapped):
                module.__class__ = swapped_class(module.__class__)
            names = [x for x in weight_names(module) if module._parameters[x] is old]
            module._parameters.update(dict.fromkeys(names, weight))
            if precision:
                module.tilemul_precision = precision


def _fill(survey: Survey, empty: Any, value: Any) -> None:
    """Puts a copy of the value in each place that an empty tensor has."""
    value = value.clone(memory_format=torch.contiguous_format)
    if isinstance(empty, nn.Parameter):
        value = nn.Parameter(value, empty.requires_grad)
    for name in survey.empty:
        if survey.tensors[name] is empty:
            module, _, leaf = name.rpartition(".")
            setattr(survey.modules[module], leaf, value)


def _read(survey: Survey, weights: Any) -> tuple[dict[str, Any], dict[int, tuple[Any, Any]]]:
    """Formats by module; and by the identity of each tensor that is given values, both."""
    formats: dict[str, Any] = {}
    given: dict[int, tuple[Any, Any]] = {}
    is_mapping = isinstance(weights, Mapping)
    for name, value in weights.items() if is_mapping else [("", weights)]:
        is_module = name in survey.modules
        if not is_module and name not in survey.tensors:
            known = [*survey.modules, *survey.tensors]
            raise ValueError(f"weights names {name!r}, and {_nearest(name, known)}")
        module, _, leaf = (name, "", "weight") if is_module else name.rpartition(".")
        if not isinstance(value, Packed | np.ndarray | torch.Tensor):
            format = None if value is None else format_name(value, PACK_FORMATS)
            if leaf not in ("weight", *weight_names(survey.modules[module])):
                raise ValueError(f"weights gives {name!r} a format, which only a weight can have")
            if format and is_mapping:
                survey.choose(survey.modules[module]._parameters.get(leaf))
            module = module if leaf == "weight" else name
            if formats.setdefault(module, format) != format:
                raise ValueError(f"weights gives {module!r} two formats")
            continue
        tensor = survey.tensors.get(f"{module}.{leaf}".lstrip("."))
        if tensor is None:
            raise ValueError(f"weights gives values to {name!r}, which has no weight")
        if getattr(value, "is_meta", False):
            raise ValueError(f"weights gives {name!r} a tensor on the meta device, which is empty")
        shape = tuple(value.shape)
        if type(value) is Packed:
            if value.format:
                survey.choose(tensor)
            form = form_of(survey.modules[module], tensor)
            shape = form.shape_of(value)
            if id(tensor) not in survey.chosen or not form.fits(value):
                value = form.turned(unpacked(value))
        if shape != tensor.shape:
            raise ValueError(
                f"weights gives {name!r} the shape {shape}, and it has {tuple(tensor.shape)}"
            )
        if id(tensor) in given:
            value = _agreed(name, tensor, given[id(tensor)][1], value)
        given[id(tensor)] = tensor, value
    if is_mapping:
        _check_effect(survey, formats)
    return formats, given


def _agreed(name: str, tensor: Any, *values: Any) -> Any:
    """One of two values for a tied tensor. A checkpoint may hold it both packed and in floats."""
    packed = [x for x in values if type(x) is Packed]
    if len(packed) == 1:
        return packed[0]
    first, second = (_values_for(tensor, x.unpack() if packed else x) for x in values)
    if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
        raise ValueError(f"weights gives {name!r} other values than a tensor that it is tied to")
    return values[0]


def _holds(container: str, name: str) -> bool:
    return not container or f"{name}.".startswith(f"{container}.")


def _check_effect(survey: Survey, formats: Iterable[str]) -> None:
    swapped = [name for owners in survey.chosen.values() for name, _ in owners]
    for name in formats:
        if not any(_holds(name, x) for x in swapped):
            reasons = (why for x, why in survey.reasons.items() if _holds(name, x))
            why = next(reasons, "it has no linear or convolution layer")
            raise ValueError(f"weights names {name!r}, where nothing can be swapped: {why}")


def _subject(owners: Owners) -> str:
    name = next((name for name, module in owners if kind_of(type(module))), owners[0][0])
    return f"the weight of {name or 'the model'!r}"


def _format(owners: Owners, formats: dict[str, Any], value: Any = None) -> Any:
    """That of the module itself, or else of its nearest container."""
    exact = [x for x, _ in owners if x in formats]
    wishes = {formats[x] for x in exact}
    if len(wishes | ({value.format} if type(value) is Packed else set())) > 1:
        raise ValueError(f"weights gives {_subject(owners)} two formats, through {exact}")
    containers = [x for x in formats for owner, _ in owners if _holds(x, owner)]
    return formats[max(exact or containers, key=len)] if containers else None


def _is_packed(weight: Any, format: str | None) -> bool:
    """In that format, if there is one."""
    earlier = type(weight) is PackedWeight and weight.held.settle()
    return bool(earlier and format in (None, earlier.format))


def _packed(
    owners: Owners, weight: Any, formats: dict[str, Any], value: Any, calibration: Any = None
) -> Values:
    format = _format(owners, formats, value)
    form = form_of(owners[0][1], weight)._replace(device=_home(weight))
    if value is None and _is_packed(weight, format) and weight.held.form == form:
        return weight.held  # type: ignore[no-any-return]
    if type(value) is not Packed:
        values = weight.held.read() if type(weight) is PackedWeight else weight.detach()
        values = values if value is None else _values_for(weight, value)
        value = packed_from(values, form, format, None, calibration, _subject(owners))
    return Values(form, value.to(form.device))


def _home(tensor: Any) -> Any:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _nearest(name: Any, known: Iterable[str]) -> str:
    near = ", ".join(map(repr, difflib.get_close_matches(str(name), list(known), 3)))
    return "the model has no such name" + (f"; the nearest are {near}" if near else "")


def _values_for(tensor: Any, value: Any) -> Any:
    value = as_tensor(value) if isinstance(value, np.ndarray) else value.detach()
    return value.to(_home(tensor), tensor.dtype)


def _replaced(old: Any, held: Values) -> Any:
    """The parameter with packed values. An optimiser may hold it, so it stays the same object."""
    if type(old) is PackedWeight and old.held is held:
        return old
    assert held.packed is not None
    trains = old.requires_grad and held.packed.format in (None, *PLAIN_FORMATS)
    grad = old.grad if trains else None
    if type(old) is PackedWeight:
        old.hold(held)
        weight = old.requires_grad_(trains)
    else:
        weight = holding(held, trains)
        vars(weight).update(attributes_of(old))
        try:
            torch.utils.swap_tensors(old, weight)
            weight = old
        except (RuntimeError, AttributeError):  # a view, a graph or a weak reference holds it
            old.replaced_by_tilemul, old.grad = trains, None
            _guard_optimisers()
    weight.grad = grad
    return weight


@cache
def _guard_optimisers() -> None:
    def check(optimiser: Any, *_: Any) -> None:
        parameters = (x for group in optimiser.param_groups for x in group["params"])
        if any(vars(x).get("replaced_by_tilemul") and x.grad is None for x in parameters):
            raise RuntimeError(
                "this optimiser holds a weight that tilemul's accelerate has replaced; "
                "make the optimiser after accelerate"
            )

    register_optimizer_step_pre_hook(check)


def _release_memory(model: nn.Module) -> None:
    """A checkpoint that was mapped stays in memory while any tensor is a view of it."""
    copies: dict[Any, Any] = {}  # tensors that are tied by their memory stay so
    for tensor in filter(is_dense, (*model.parameters(), *model.buffers())):
        is_foreign = tensor.is_cpu and not tensor.untyped_storage().resizable()
        if is_foreign and system.is_file_backed(tensor.data_ptr()):
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            tensor.data = copies.setdefault(key, tensor.data.clone())
    system.release_free_memory()
