"""The only names that tilemul's pickles hold, and those that version 0.2.0's hold.

The constructors' names and arguments are a stored format. Each finds its code when it is
called, so that code may move, and importing this module costs nothing.
"""

import sys
from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


def packed(description: dict[str, Any], arrays: dict[str, Any]) -> Any:
    """A `Packed`, from its portable form."""
    return resolve_name("tilemul.weights.packed:from_portable")(description, arrays)


def module(original: type) -> Any:
    """A swapped PyTorch module, still without its state."""
    return object.__new__(resolve_name("tilemul.torch.layers:swapped_class")(original))


def weight(
    values: Any,
    inputs_first: bool,
    like: Any,
    strides: tuple[int, ...] | None,
    requires_grad: bool,
    attributes: dict[str, Any],
    is_stack: bool = False,
) -> Any:
    """A swapped module's weight, from a `Packed` or a tensor.

    It gets the type and device of the empty tensor `like`, which `torch.load` may have moved.
    """
    make = resolve_name("tilemul.torch.parameter:parameter")
    made = make(values, inputs_first, like, strides, requires_grad, is_stack)
    vars(made).update(attributes)
    return made


def compiled_forward(module: Any) -> Any:
    """The `forward` of a module that was accelerated with `compile=True`."""
    return resolve_name("tilemul.torch.compiling:CompiledForward")(module)


def sealing_generate(module: Any) -> Any:
    """The `generate` of such a module."""
    return resolve_name("tilemul.torch.compiling:SealingGenerate")(module)


def beam_reordering(module: Any) -> Any:
    """The `_reorder_cache` of such a module."""
    return resolve_name("tilemul.torch.compiling:BeamReordering")(module)


def quantisation_config(fields: dict[str, Any]) -> Any:
    """A `TilemulConfig`, from what config.json would hold."""
    return resolve_name("tilemul.transformers:TilemulConfig").from_dict(fields)


def quantiser(config: Any) -> Any:
    """The `hf_quantizer` of a model that was loaded with that `TilemulConfig`."""
    return resolve_name("tilemul.transformers.quantiser:Quantiser")(config)


def _old_weight(values: Any, inputs_first: bool, dtype: Any, device: str) -> Any:
    like = resolve_name("torch:empty")(0, dtype=dtype, device=device)
    return weight(values, inputs_first, like, None, False, {})


def _migrate(instance: Any, change: Callable[[dict[str, Any]], object]) -> None:
    """Changes a state that is yet to come: pickle looks for `__setstate__` on the instance."""

    def restore(state: dict[str, Any]) -> None:
        del vars(instance)["__setstate__"]
        change(state)
        instance.__setstate__(state)

    vars(instance)["__setstate__"] = restore


def _old_module(original: type) -> Any:
    def change(state: dict[str, Any]) -> None:
        if "packed_shape" in state:  # a tied embedding has none of these
            state["tilemul_precision"] = state["layer"][0]
            del state["layer"], state["packed_shape"], state["how"]

    _migrate(blank := module(original), change)
    return blank


class _OldForward:
    """A parent held this as its `forward`, and gets its class's back."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parent = state["parent"]
        if vars(self.parent).pop("forward", None) is None:
            _migrate(self.parent, lambda later: later.pop("forward", None))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return type(self.parent).forward(self.parent, *arguments, **named)


class _OldRecord(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_OldRecord":
        return super().__new__(cls, fields)


# Modules that are gone. A pickle that names one imports `tilemul` first, and then finds it.
_MOVED: dict[str, dict[str, Any]] = {
    "tilemul.ops.packed": {"from_portable": packed},
    "tilemul.torch.fusion": {"Fused": _OldForward, "Chain": _OldRecord},
    "tilemul.torch.modules": {"blank": _old_module},
    "tilemul.torch.tracing": {"Step": _OldRecord},
    "tilemul.torch.weight": {"restored": _old_weight},
}
for _path, _names in _MOVED.items():
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_names)
