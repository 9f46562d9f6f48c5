"""`from_gguf`.

llama.cpp's converter renames tensors, and moves the rows of some. Transformers knows how to undo
that on floats. Run on the rows' numbers, its functions say where each row of blocks belongs.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.core_model_loading import rename_source_key
from transformers.integrations.gguf import GGUF_ARCHS
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

from ..core.formats import Array
from ..files import pretrained
from ..files.common import BadFileError, Part, blaming
from ..files.gguf import Blocks
from ..files.shards import parts_of
from ..files.snapshot import Snapshot
from ..torch.layers import form_of
from ..torch.operators import as_tensor
from ..torch.values import Form
from ..weights.packed import Packed
from .config import TilemulConfig
from .gguf_config import ALIKE, ROPE_TENSORS, config_of
from .loading import check_shape, steps_of

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.(weight|bias)")
_SUFFIXES = ".weight", ".bias"
Undo = Callable[[Array], Array]


def from_gguf(
    path: str | os.PathLike[str],
    precision: str | None = None,
    compile: bool = False,
    **options: Any,
) -> Any:
    """The causal language model in a GGUF file, on the file's own codes.

    Args:
        path: The file; if it is split, any part or their folder.
        precision, compile: As for `tilemul.torch.accelerate`.
        options: For `from_pretrained`, such as `dtype`, which is float32 by default.

    Raises:
        ValueError: For an architecture that Transformers has no mapping for, and for a file that
            is damaged or disagrees with its own metadata.
    """
    packing, state = TilemulConfig(None, precision, compile=compile), {}
    with Snapshot() as snapshot:
        file = _File(parts_of(snapshot, Path(path)))
        for name, value in file.tensors():
            if type(value) is Packed:
                packing.handover.packed[name], value = value, pretrained.marker()
            state[name] = as_tensor(value)
    options = {"dtype": torch.float32, **options, "quantization_config": packing}
    model = type(file.model).from_pretrained(None, config=file.config, state_dict=state, **options)
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    return model


class _File:
    def __init__(self, parts: list[Part]) -> None:
        self.homes = {name: part for part in parts for name in part.tensors}
        self.path, fields = parts[0].path, parts[0].fields
        if fields is None:
            raise BadFileError(f"{str(self.path)!r} is not a GGUF file")
        rope = {x: self._blocks(x).values() for x in ROPE_TENSORS if x in self.homes}
        with blaming(self.path, None, ArithmeticError, AssertionError, RuntimeError):
            self.architecture = fields["general.architecture"].contents()
            self.config = config_of(fields, list(self.homes), self._tokens, rope)
            with torch.device("meta"):
                self.model = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)](self.config)
        self.expected = self.model.state_dict()
        self.names = self._names()
        self.steps = GGUF_ARCHS.get(self.architecture, lambda _: [])(self.config)
        kind = TENSOR_PROCESSORS.get(
            ALIKE.get(self.architecture, self.architecture), TensorProcessor
        )
        self.processor = kind(self.config.to_dict())

    def _tokens(self) -> int:
        return self._blocks("token_embd.weight").shape[0]

    def _form(self, own: str) -> Form:
        return form_of(self.model.get_submodule(own.rpartition(".")[0]), self.expected[own])

    def _blocks(self, name: str) -> Blocks:
        if name not in self.homes:
            with blaming(self.path, name):
                raise ValueError("it is missing")
        blocks: Blocks = self.homes[name].tensors[name].blocks()
        return blocks

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Each of the model's, by its own name, as a `Packed` or an array."""
        ignored = "|".join(self.model._keys_to_ignore_on_load_unexpected or ["^$"])
        found = set()
        for name, part in self.homes.items():
            own, undo = self._mapping(name)
            is_spare = own not in self.expected and re.search(ignored, own)
            if name in ROPE_TENSORS or own in found or is_spare:
                continue
            with blaming(part.path, name, NotImplementedError, RuntimeError):
                if own not in self.expected:
                    raise ValueError(
                        f"Transformers' {type(self.model).__name__} has no place for it"
                    )
                value = (
                    self._experts(name, own)
                    if _EXPERTS.fullmatch(name)
                    else self._value(name, own, undo)
                )
                form = self._form(own)
                check_shape(form.shape_of(value) if type(value) is Packed else value.shape, form)
            found.add(own)
            yield own, value
        ties = self.model.all_tied_weights_keys
        for own in self.expected:
            if own not in found and ties.get(own) not in found:
                with blaming(self.path, next((x for x, y in self.names.items() if y == own), own)):
                    raise ValueError("it is missing")

    def _names(self) -> dict[str, str]:
        """The model's name for each of GGUF's, by the converter's own table."""
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        table = gguf.get_tensor_name_map(kinds[self.architecture], self.config.num_hidden_layers)
        names = {}
        for own in self.expected:
            bare = own.removeprefix(f"{self.model.base_model_prefix}.")
            if experts := re.search(r"\.(\d+)\.mlp\.experts\.(\w+)_proj(_bias)?$", own):
                layer, parts, bias = experts.groups()
                for x in parts.split("_"):
                    names[f"blk.{layer}.ffn_{x}_exps.{'bias' if bias else 'weight'}"] = own
            elif name := table.get_name(own, _SUFFIXES) or table.get_name(bare, _SUFFIXES):
                names[name] = names[f"{name}.weight"] = own  # which the converter adds to some
        return names

    def _mapping(self, name: str) -> tuple[str, Undo]:
        """Transformers has two kinds of table, for its newer architectures and for the others."""
        if not self.steps or _EXPERTS.fullmatch(name):
            process = partial(self.processor.process, name=name, parsed_parameters={"tensors": {}})
            return self.names.get(name, name), lambda x: process(x).weights
        renamings, converters = steps_of(self.steps)
        own, pattern = rename_source_key(name, renamings, converters)
        steps = [y for x in converters if pattern in x.source_patterns for y in x.operations]

        def undo(x: Array) -> Array:
            for step in steps:
                x = step.convert({name: as_tensor(x)}, [name], [own])[own].numpy()
            return x

        return own, undo

    def _value(self, name: str, own: str, undo: Undo) -> Any:
        blocks = self._blocks(name)
        if len(blocks.shape) == 2 == self.expected[own].ndim:
            rows = _rows_moved_by(undo, blocks.shape, self._form(own).inputs_first)
            if rows is not None:
                return Blocks(blocks.kind, blocks.data[rows]).decoded()
        return np.ascontiguousarray(undo(blocks.values().astype(np.float32)))

    def _experts(self, name: str, own: str) -> Any:
        """The model has each expert's gate and up projections as one matrix."""
        if "down" in name:
            blocks = self._blocks(name)
        else:
            halves = [self._blocks(re.sub("gate|up", x, name)) for x in ("gate", "up")]
            if halves[0].kind != halves[1].kind:
                halves = [Blocks(gguf.GGMLQuantizationType.F32, x.values()) for x in halves]
            # gpt-oss interleaves their rows, and the others have one after the other.
            both = np.stack([x.data for x in halves], 2 if self.architecture == "gpt-oss" else 1)
            blocks = Blocks(halves[0].kind, both.reshape(len(both), -1, *both.shape[3:]))
        return blocks.values() if name.endswith("bias") else blocks.decoded()


def _rows_moved_by(undo: Undo, shape: tuple[int, ...], is_transposed: bool) -> Any:
    """An index that moves a matrix's rows as `undo` does, or None if that does more."""
    rows, columns = (np.broadcast_to(x, shape) for x in np.indices(shape, np.int32, sparse=True))
    moved = [undo(x).T if is_transposed else undo(x) for x in (rows, columns)]
    if any(x.shape != shape for x in moved) or (moved[1][0] != columns[0]).any():
        return None
    return slice(None) if (moved[0][:, 0] == rows[:, 0]).all() else moved[0][:, 0]
