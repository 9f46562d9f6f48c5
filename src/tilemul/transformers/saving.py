"""What `save_pretrained` writes: the model as it is now, however it came to be so."""

import copy
from itertools import chain
from pathlib import Path
from statistics import mode
from typing import Any

from ..files import pretrained
from ..torch.compiling import CompiledForward
from ..torch.coverage import was_skipped
from ..torch.layers import SwappedLayer
from ..torch.operators import as_tensor
from ..torch.parameter import PackedWeight
from .config import TilemulConfig


def config_of(model: Any, loaded: TilemulConfig) -> TilemulConfig:
    """A later `accelerate` may have changed what the model was loaded with."""
    config, modules = copy.copy(loaded), dict(model.named_modules())
    precisions = {x: y.tilemul_precision for x, y in modules.items() if isinstance(y, SwappedLayer)}
    config.precision = mode(precisions.values()) if precisions else loaded.precision
    config.precisions = {name: x for name, x in precisions.items() if x != config.precision}
    config.skip = [name for name, module in modules.items() if was_skipped(module)]
    config.compile = type(vars(model).get("forward")) is CompiledForward
    formats = {x.format for x in map(_value, model.parameters()) if hasattr(x, "format")}
    if formats and not isinstance(config.weights, dict) and config.weights not in formats:
        config.weights, config.group = None, None  # the manifest has each weight's own
    return config


def state_of(model: Any, spare: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors to write, and each file's metadata."""
    tensors = model.state_dict(keep_vars=True)  # which lends no floats
    ties = model.all_tied_weights_keys.items()
    unsaved = {name for name, source in ties if tensors.get(name) is tensors.get(source)}
    unsaved.update(model._keys_to_ignore_on_save or ())
    values = ((name, _value(x)) for name, x in tensors.items() if name not in unsaved)
    arrays, metadata = pretrained.flattened(chain(values, spare.items()))
    return {name: as_tensor(x) for name, x in arrays.items()}, metadata


def check_state(model: Any, given: dict[str, Any]) -> None:
    """Transformers drops the `state_dict` that it is given for a quantised model."""
    own = model.state_dict(keep_vars=True)
    for name, tensor in given.items():
        is_alike = name in own and own[name].shape == tensor.shape
        if not (is_alike and own[name].allclose(tensor.to(own[name]), 0, 0, equal_nan=True)):
            raise ValueError(
                f"state_dict has other values for {name!r} than the model, and a packed model is "
                "saved as it is; call load_state_dict first"
            )


def remove_outdated(folder: Path, variant: str | None) -> None:
    """Of an earlier save, Transformers removes only the shards. It would then load an old single
    file in place of new shards; and beside a new single file, an old index names nothing."""
    suffix = "" if variant is None else f".{variant}"
    is_sharded = any(folder.glob(f"model{suffix}-00001-of-?????.safetensors"))
    name = f"model{suffix}.safetensors" if is_sharded else f"model.safetensors.index{suffix}.json"
    (folder / name).unlink(missing_ok=True)


def _value(tensor: Any) -> Any:
    """A weight that has no format is saved as an ordinary tensor."""
    packed = type(tensor) is PackedWeight and tensor.held.settle()
    return packed if packed and packed.format else tensor
