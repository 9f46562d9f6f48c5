"""One call of `from_pretrained`: checking the checkpoint, and packing each weight as it comes.

Transformers' own loader does the names, shards and ties. It hands `convert` each tensor that this
wants. For a weight that is packed already, that is only a marker, and its values were read before.
"""

import re
import struct
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from .. import system
from ..files.common import Part, blaming
from ..files.shards import parts_of
from ..files.snapshot import Snapshot
from ..torch import accelerate
from ..torch.layers import form_of
from ..torch.operators import unpacked
from ..torch.parameter import PackedWeight, holding
from ..torch.survey import Survey
from ..torch.swapping import formats_of, skipped_modules
from ..torch.values import Form, Values, packed_from
from ..weights.packed import PLAIN_FORMATS, Packed, stacked
from ..weights.quantise import QUANTISERS
from . import stacks
from .config import TilemulConfig


def is_in_a_layer(model: Any, name: str) -> bool:
    """A head may be new or left out, though its own modules be numbered, but never one of these."""
    child = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return child in model.base_model._modules and bool(re.search(r"\.\d+\.", name))


def check_shape(shape: tuple[int, ...], form: Form) -> None:
    if shape != form.shape:
        raise ValueError(f"its shape is {shape}, and the model's configuration needs {form.shape}")


def check_pickles(files: Iterable[Path]) -> None:
    """PyTorch's error for a damaged one does not name it. What it will not trust is left to
    Transformers, whose caller may permit that."""
    for path in (x for x in files if x.suffix == ".bin"):
        with blaming(path), suppress(UnpicklingError):
            try:
                load_state_dict(str(path), map_location="meta")
            except (RuntimeError, EOFError, IndexError, OSError, struct.error) as error:
                raise ValueError("it is truncated or damaged") from error


def steps_of(conversions: list[Any]) -> list[list[Any]]:
    """Those that only rename, and those that convert."""
    kinds = WeightRenaming, WeightConverter
    return [[x for x in conversions if isinstance(x, kind)] for kind in kinds]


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
        self.ready, config.handover.packed = config.handover.packed, {}
        self.watchers, config.handover.watchers = config.handover.watchers, []
        self.refused: set[str] = set()  # for their shapes, which is for Transformers to deal with
        self.missing: set[str] = set()  # Transformers' own set, which it keeps up to date
        self.error: ValueError | None = None
        self.done: dict[int, Packed] = {}  # by the identity of the empty weight

        with Snapshot() as snapshot:
            is_readable = files and self.first.suffix == ".safetensors"
            parts = parts_of(snapshot, self.first) if is_readable else []
            check_pickles(files)
            self.is_saved = any(part.model for part in parts)
            if self.is_saved or self.ready:
                self._drop_conversions([*self.ready, *(x for y in parts for x in y.tensors)])
            if in_mxfp4 := stacks.with_mxfp4(parts):
                parts, self.conversions = in_mxfp4, [*self.conversions, stacks.mxfp4_renaming()]
            self.skip = self._own(config.skip) if self.is_saved else config.skip
            self.survey = Survey(model, skipped_modules(model, self.skip))
            self.formats = formats_of(self.survey, None if self.is_saved else config.weights)
            for part in parts:
                self._read(part)
        if self.ready:  # their arrays have been read
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, r":\w+$", "_proj_blocks$"}
        self.conversions = [stacks.deferring(x, self.wants) for x in self.conversions]

    def _drop_conversions(self, names: list[str]) -> None:
        """The tensors are the model's own. Only a later Transformers may need to rename them."""
        renamings, self.conversions = steps_of(self.conversions)[0], []
        if any(self._renamed(name)[0] not in self.expected for name in names):
            self.conversions = renamings

    def _renamed(self, name: str) -> tuple[str, bool]:
        """The model's name for a stored tensor, and whether its values are converted too."""
        for steps in map(steps_of, (self.conversions, [])):
            own, pattern = rename_source_key(
                name, *steps, self.model.base_model_prefix, self.expected
            )
            if own in self.expected or name not in self.expected:
                break
        return own, pattern is not None

    def _own(self, modules: list[str]) -> list[str]:
        """Those of a saved model's modules that this one has, which may be of another class."""
        names = (
            self._renamed(f"{x}.{leaf}")[0] for x in modules for leaf in ("weight", "down_proj")
        )
        return [name.rpartition(".")[0] for name in names if name in self.expected]

    def _read(self, part: Part) -> None:
        for name, stored in part.tensors.items():
            own, is_converted = self._renamed(name)
            if own not in self.expected:
                if self._is_strict and is_in_a_layer(self.model, own):
                    with blaming(part.path, name):
                        raise ValueError("the model that config.json describes has no such tensor")
                continue
            self.sources[own], shape = (part.path, name), stored.shape
            if self.is_saved or shape is None:  # reading checks a saved tensor's bytes
                value = stored.read()
                if type(value) is Packed:
                    self.ready[own], shape = value, self._form(own).shape_of(value)
            if shape is not None and not is_converted:
                self._check_shape(own, shape)

    @property
    def _is_strict(self) -> bool:
        """Whether the checkpoint was saved from just such a model."""
        return self.is_saved and self.model.config.architectures == [type(self.model).__name__]

    def _blaming(self, name: str) -> AbstractContextManager[None]:
        return blaming(*self.sources.get(name, (self.first, name)), RuntimeError)

    def _form(self, name: str) -> Form:
        return form_of(self.survey.modules[name.rpartition(".")[0]], self.expected[name])

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape == self.expected[name].shape:
            return
        model = self.model
        if model.base_model is not model and not name.startswith(f"{model.base_model_prefix}."):
            self.refused.add(name)  # a head, which `ignore_mismatched_sizes` may replace
            return
        with self._blaming(name):
            check_shape(shape, self._form(name))

    def wants(self, name: str) -> bool:
        is_chosen = id(self.expected.get(name)) in self.formats
        return (is_chosen or name in self.ready) and name not in self.refused

    def convert(self, input_dict: dict[str, Any], **facts: Any) -> dict[str, Any]:
        """Transformers would bury an error in its log, so `finish` raises it."""
        self.missing, weights = facts["missing_keys"], {}
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if not self.wants(name):
                weights[name] = tensor
                continue
            try:
                with self._blaming(name):
                    weights[name] = (
                        self.expected[name] if self.error else self._weight(name, tensor)
                    )
            except ValueError as error:
                self.error, weights[name] = error, self.expected[name]  # which stays empty
        return {name: x for name, x in weights.items() if x is not None}

    def _weight(self, name: str, tensor: Any) -> Any:
        """None for a second copy of a tied weight, which Transformers would compare in floats."""
        key, packed = id(self.expected[name]), self.ready.pop(name, None)
        form = self._form(name)._replace(dtype=tensor.dtype, device=tensor.device)
        if packed is None:
            self._check_shape(name, tuple(tensor.shape))
            if name in self.refused:
                return tensor
            packed = self._packed(name, tensor, form)
        elif not (
            form.fits(packed)
            and (key in self.formats or (key in self.survey.tables and packed.format))
        ):
            return form.filled(unpacked(packed))
        earlier = self.done.setdefault(key, packed)
        is_tied = any(name in pair for pair in self.model.all_tied_weights_keys.items())
        if earlier is not packed and is_tied and _are_equal(earlier, packed):
            return None
        trains = packed.format in (None, *PLAIN_FORMATS)
        return holding(Values(form, packed.to(form.device)), trains)

    def _packed(self, name: str, tensor: Any, form: Form) -> Packed:
        format = self.formats[id(self.expected[name])]

        def pack(floats: Any, form: Form) -> Packed:
            group = self.config.group if format in QUANTISERS else None
            packed = packed_from(floats, form, format, group)
            for watch in self.watchers:
                watch(name, floats.T if form.is_turned else floats, packed)
            if floats.nbytes > 1 << 22:  # or holes of that size would pile up between the weights
                system.release_free_memory()
            return packed

        if not form.is_stack:
            return pack(tensor, form)
        each = form._replace(shape=form.shape[1:], is_stack=False)
        return stacked(form.shape[0], lambda i: pack(tensor[i], each))

    def finish(self) -> None:
        """Once Transformers has tied the weights, and made up those that the checkpoint lacks."""
        if self.error:
            raise self.error
        ignored = "|".join(self.model._keys_to_ignore_on_load_missing or ["^$"])
        formats = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if type(tensor) is PackedWeight:
                continue
            if name in self.missing:
                is_needed = self._is_strict or (
                    self.wants(name) and is_in_a_layer(self.model, name)
                )
                if is_needed and not re.search(ignored, name):
                    with self._blaming(name):
                        raise ValueError("the model needs it, and the checkpoint lacks it")
            elif self.wants(name) and (format := self.formats[id(self.expected[name])]):
                formats[name] = format  # it was cut from one tensor with a weight that is skipped
        config = self.config
        accelerate(self.model, formats, config.precision, self.skip, compile=config.compile)
        for name, precision in config.precisions.items():
            for own in self._own([name]):
                self.model.get_submodule(own).tilemul_precision = precision


def _are_equal(a: Packed, b: Packed) -> bool:
    a, b = a.to("cpu"), b.to("cpu")
    return a._kind == b._kind and all(map(np.array_equal, a._storage, b._storage))
