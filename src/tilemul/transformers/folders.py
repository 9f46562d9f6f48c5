"""`tilemul pack` on a model's folder."""

import json
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key
from transformers.modeling_utils import load_state_dict

from ..files.checkpoints import (
    Outcome,
    Progress,
    Recipe,
    check_parent,
    matching,
    relative,
    squared_error,
)
from ..files.common import BadFileError, blaming
from ..files.shards import parts_of
from ..files.snapshot import Snapshot
from ..torch.parameter import PackedWeight
from ..weights.packed import Packed
from ..weights.transfer import on_host
from .config import METHOD, TilemulConfig
from .loading import check_pickles, is_in_a_layer, steps_of

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|gguf|h5|msgpack|onnx|ot|pth?|tflite)(\.index.*\.json)?"
)
# Of sentence-transformers' other modules, and of a tokeniser. Others hold more copies of the model.
_FOLDERS = re.compile(r"\d+_\w+|additional_chat_templates")


def quantise(source: Path, target: Path, recipe: Recipe, progress: Progress) -> list[Outcome]:
    """`target` appears only once it is whole."""
    if target.exists() and any(target.iterdir()):
        raise ValueError(f"{str(target)!r} is not empty; remove it first if it is to be replaced")
    check_parent(target)
    target = target.resolve()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix=".tilemul-", dir=target.parent) as folder:
        model, outcomes = _loaded(source, recipe, progress)
        model.save_pretrained(draft := Path(folder) / "model")
        for path in source.iterdir():
            if path.is_dir() and _FOLDERS.fullmatch(path.name):
                shutil.copytree(path, draft / path.name)
            elif path.is_file() and not (
                _WEIGHTS.fullmatch(path.name) or (draft / path.name).exists()
            ):
                shutil.copyfile(path, draft / path.name)
        if target.exists():
            target.rmdir()
        draft.rename(target)
    return outcomes


def _loaded(source: Path, recipe: Recipe, progress: Progress) -> tuple[Any, list[Outcome]]:
    with blaming(source / "config.json", None, AttributeError, StrictDataclassError):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if (getattr(config, "quantization_config", None) or {}).get("quant_method") == METHOD:
            raise BadFileError(f"{str(source)!r} is packed already")
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        kind = kind or transformers.MODEL_MAPPING[type(config)]
        with torch.device("meta"):
            tensors = kind(config).state_dict()

    _check_files(source)
    skip = {x.rpartition(".")[0] for x in matching(tensors, recipe.skip, "--skip")}
    named = [
        x
        for x in matching(tensors, recipe.include, "--include")
        if x.rpartition(".")[0] not in skip
    ]
    packing = TilemulConfig(recipe.format, skip=sorted(skip), group=recipe.group)
    if named:
        packing.weights = dict.fromkeys(["", *sorted(named)], recipe.format)
    squares: dict[str, Any] = defaultdict(int)
    with progress(sum(x.ndim > 1 for x in tensors.values())) as advance:

        def watch(name: str, floats: Any, packed: Packed) -> None:
            if name not in squares:
                advance()
            squares[name] += squared_error(packed, on_host(floats, name)[0])

        packing.handover.watchers.append(watch)
        model, facts = kind.from_pretrained(
            source, quantization_config=packing, output_loading_info=True
        )
    if unused := {x for x in facts["unexpected_keys"] if not is_in_a_layer(model, x)}:
        model.hf_quantizer.spare = _spare(source, model, unused)
    return model, [_outcome(name, x, squares.get(name)) for name, x in model.named_parameters()]


def _check_files(source: Path) -> None:
    """Transformers may read these before `Loading` does, and its errors name no file."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (index := source / f"{name}.index.json").exists():
            with blaming(index):
                json.loads(index.read_text("utf-8"))
    if not any(source.glob("*.safetensors")):
        check_pickles(source.glob("pytorch_model*.bin"))


def _spare(source: Path, model: Any, unused: set[str]) -> dict[str, Any]:
    """Such as BERT's pooler, which another class of model may want."""
    renamings = steps_of(get_model_conversion_mapping(model))[0]

    def is_unused(name: str) -> bool:
        return rename_source_key(name, renamings, [])[0] in unused

    if not any(source.glob("*.safetensors")):
        files = (load_state_dict(str(x)) for x in source.glob("pytorch_model*.bin"))
        return {name: x.clone() for file in files for name, x in file.items() if is_unused(name)}
    with Snapshot() as snapshot:
        stored = (x for part in parts_of(snapshot, source) for x in part.tensors.items())
        return {name: x.read() for name, x in stored if is_unused(name)}


def _outcome(name: str, weight: Any, squares: Any) -> Outcome:
    packed = weight.held.settle() if type(weight) is PackedWeight else None
    source = str(weight.dtype).removeprefix("torch.")
    if packed is None or not packed.format:
        return Outcome(name, tuple(weight.shape), source, None, weight.nbytes, weight.nbytes, 0.0)
    if squares is None:  # it came packed
        return Outcome(name, packed.shape, packed.format, None, packed.nbytes, packed.nbytes, 0.0)
    return Outcome(
        name, packed.shape, source, packed.format, weight.nbytes, packed.nbytes, relative(squares)
    )
