"""One call of `from_pretrained`: checking the checkpoint, and packing each weight as it comes.

Transformers' own loader does the names, shards and ties. It hands `convert` each tensor that this
wants. For a weight that is packed already, that is only a marker, and its values were read before.
"""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ..files.common import Part, blaming
from ..files.shards import parts_of
from ..files.snapshot import Snapshot
from ..torch import accelerate
from ..torch.operators import unpacked
from ..torch.parameter import PackedWeight, holding
from ..torch.survey import Survey
from ..torch.swapping import formats_of, skipped_modules
from ..torch.values import Form, Values, packed_from
from ..weights.packed import PLAIN_FORMATS, Packed
from ..weights.quantise import QUANTISERS
from .config import TilemulConfig
from .shapes import check_shape, is_inputs_first, shape_in


class Loading(ConversionOps):
    def __init__(
        self, model: Any, config: TilemulConfig, files: list[Path], conversions: list[Any]
    ) -> None:
        """The model is still empty. `files` are none if the tensors come from memory."""
        self.model, self.config, self.conversions = model, config, conversions
        model.tie_weights(recompute_mapping=False)  # which `Survey` has to see
        self.expected = model.state_dict(keep_vars=True)
        self.first = files[0] if files else Path(model.config.name_or_path or "state_dict")
        self.sources: dict[str, tuple[Path, str]] = {}  # by the model's name, as are those below
        self.ready, config.given = config.given, {}
        self.refused: set[str] = set()  # for their shapes, which is for Transformers to deal with
        self.missing: set[str] = set()  # Transformers' own set, which it keeps up to date
        self.error: ValueError | None = None
        self.done: dict[int, Packed] = {}  # by the identity of the empty weight

        with Snapshot() as snapshot:
            parts = parts_of(snapshot, self.first) if self.first.suffix == ".safetensors" else []
            self.is_saved = any(part.model for part in parts)
            if self.is_saved or self.ready:
                self._drop_conversions([*self.ready, *(x for y in parts for x in y.tensors)])
            self.skip = self._own(config.skip) if self.is_saved else config.skip
            self.survey = Survey(model, skipped_modules(model, self.skip))
            self.formats = formats_of(self.survey, None if self.is_saved else config.weights)
            for part in parts:
                self._read(part)
        if self.is_saved:  # the arrays of packed weights have been read
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, r":\w+$"}

    def _drop_conversions(self, names: list[str]) -> None:
        """The tensors are the model's own. Only a later Transformers may need to rename them."""
        renamings, self.conversions = self.conversions, []
        if any(self._renamed(name)[0] not in self.expected for name in names):
            self.conversions = [x for x in renamings if isinstance(x, WeightRenaming)]

    def _renamed(self, name: str) -> tuple[str, bool]:
        """The model's name for a stored tensor, and whether its values are converted too."""
        kinds = WeightRenaming, WeightConverter
        steps = [[x for x in self.conversions if isinstance(x, kind)] for kind in kinds]
        own, pattern = rename_source_key(name, *steps, self.model.base_model_prefix, self.expected)
        if own not in self.expected and name in self.expected:
            return name, False
        return own, pattern is not None

    def _own(self, modules: list[str]) -> list[str]:
        """Those of a saved model's modules that this one has, which may be of another class."""
        names = (self._renamed(f"{name}.weight")[0] for name in modules)
        return [name.removesuffix(".weight") for name in names if name in self.expected]

    def _read(self, part: Part) -> None:
        for name, stored in part.tensors.items():
            own, is_converted = self._renamed(name)
            if own not in self.expected:
                if self._is_strict:
                    with blaming(part.path, name):
                        raise ValueError("the model that config.json describes has no such tensor")
                continue
            self.sources[own] = part.path, name
            shape = stored.shape
            if self.is_saved or shape is None:  # reading checks a saved tensor's bytes
                if type(value := stored.read()) is Packed:
                    self.ready[own], shape = value, shape_in(self.model, own, value)
            if shape is not None and not is_converted:
                self._check_shape(own, shape)

    @property
    def _is_strict(self) -> bool:
        """Whether the checkpoint must hold just this model's tensors."""
        return self.is_saved and self.model.config.architectures == [type(self.model).__name__]

    def _blaming(self, name: str) -> AbstractContextManager[None]:
        return blaming(*self.sources.get(name, (self.first, name)))

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        model, expected = self.model, self.expected[name]
        is_head = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
        if is_head and shape != expected.shape:
            self.refused.add(name)  # which `ignore_mismatched_sizes` may replace
            return
        with self._blaming(name):
            check_shape(shape, expected)

    def wants(self, name: str) -> bool:
        is_chosen = id(self.expected.get(name)) in self.formats
        return (is_chosen or name in self.ready) and name not in self.refused

    def convert(self, input_dict: dict[str, Any], **facts: Any) -> dict[str, Any]:
        """Transformers would bury an error in its log, so `finish` raises it."""
        self.missing, weights = facts["missing_keys"], {}
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            try:
                weights[name] = self._weight(name, tensor) if self.wants(name) else tensor
            except ValueError as error:
                self.error = self.error or error
                weights[name] = self.expected[name]  # which stays empty
        return {name: x for name, x in weights.items() if x is not None}

    def _weight(self, name: str, tensor: Any) -> Any:
        """None for a second copy of a tied weight, which Transformers would compare in floats."""
        empty, packed = self.expected[name], self.ready.pop(name, None)
        form = Form.of(empty, is_inputs_first(self.model, name))
        form = form._replace(dtype=tensor.dtype, device=tensor.device)
        if packed is None:
            self._check_shape(name, tuple(tensor.shape))
            if name in self.refused:
                return tensor
            format = self.formats[id(empty)]
            group = self.config.group if format in QUANTISERS else None
            with self._blaming(name):
                try:
                    packed = packed_from(tensor, form.inputs_first, format, group)
                except ValueError as error:
                    raise ValueError(f"it {str(error).partition(' ')[2]}") from None
        elif id(empty) not in self.formats:
            return form.filled(unpacked(packed))
        earlier = self.done.setdefault(id(empty), packed)
        if earlier is not packed and name in self._tied and _are_equal(earlier, packed):
            return None
        trains = packed.format in (None, *PLAIN_FORMATS)
        return holding(Values(form, packed.to(form.device)), trains)

    @property
    def _tied(self) -> set[str]:
        return {name for pair in self.model.all_tied_weights_keys.items() for name in pair}

    def finish(self) -> None:
        """Once Transformers has tied the weights, and made up those that the checkpoint lacks."""
        if self.error:
            raise self.error
        tensors = self.model.state_dict(keep_vars=True)
        ignored = "|".join(self.model._keys_to_ignore_on_load_missing or ["^$"])
        formats = {}
        for name, x in tensors.items():
            if name in self.missing and type(x) is not PackedWeight:
                # A new head is for training. A layer in the middle of a model is never meant.
                is_needed = self._is_strict or (self.wants(name) and re.search(r"\.\d+\.", name))
                if is_needed and not re.search(ignored, name):
                    with self._blaming(name):
                        raise ValueError("the model needs it, and the checkpoint lacks it")
            elif self.wants(name) and type(x) is not PackedWeight and self.formats[id(self.expected[name])]:
                # It came out of one stored tensor together with a weight that is skipped.
                formats[name] = self.formats[id(self.expected[name])]
        accelerate(self.model, formats, self.config.precision, self.skip, compile=self.config.compile)
        for name, precision in self.config.precisions.items():
            for own in self._own([name]):
                self.model.get_submodule(own).tilemul_precision = precision


def _are_equal(a: Packed, b: Packed) -> bool:
    a, b = a.to("cpu"), b.to("cpu")
    return a._kind == b._kind and all(map(np.array_equal, a._storage, b._storage))
