"""Which files make up a checkpoint, and whether they are all there and belong together."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from . import gguf, pretrained, safetensors
from .common import BadFileError, Part, blaming
from .snapshot import Snapshot

_INDEX = "*.safetensors.index*.json"
NUMBERED = re.compile(r"(.*-)(\d{1,9})(-of-(\d{1,9})(?:\D.*)?\.(?:safetensors|gguf))", re.I)


def parts_of(snapshot: Snapshot, path: Path) -> list[Part]:
    """`path` is a file, an index, or a folder. No tensor is in two of the parts."""
    read = cache(partial(_part, snapshot))
    if path.is_dir():
        index = _index_in(path)
    else:
        path = _followed(path) if path.is_symlink() else path
        index = path if _is_index(snapshot, path) else _index_naming(path)

    places = _places(index, snapshot.bytes(index, 0, snapshot.size(index))) if index else {}
    if index:
        files = sorted(set(places.values()))
        for file in files:
            if not file.is_file():
                raise _missing(file, f"{str(index)!r} names it")
    else:
        files = _files_in(path, read) if path.is_dir() else [path]
    parts = [read(file) for file in _completed(files, bool(index))]
    _check_splits(parts)
    _check_names(parts)
    for name, file in places.items():
        if name not in read(file).tensors and name.rpartition(":")[0] not in read(file).packed:
            raise BadFileError(
                f"{str(file)!r} lacks the tensor {name!r}, which {str(index)!r} places there"
            )
    if parts[0].model is not None:
        snapshot.vouch()
    return pretrained.joined(parts)


def _part(snapshot: Snapshot, path: Path) -> Part:
    is_gguf = snapshot.bytes(path, 0, 4) == b"GGUF"
    return (gguf.part if is_gguf else safetensors.part)(snapshot, path)


def _followed(link: Path) -> Path:
    """A link to a shard or an index stands for it. Hugging Face's cache links on from there to
    files without telling names, so links are followed one at a time."""
    link.stat()  # which refuses a loop
    path = link
    while not (NUMBERED.fullmatch(path.name) or path.match(_INDEX) or _index_naming(path)):
        if not path.is_symlink():
            return link
        path = path.parent / path.readlink()
    return path


def _is_index(snapshot: Snapshot, path: Path) -> bool:
    """A file of tensors may have any name, and starts with GGUF or with its header's length."""
    start = snapshot.bytes(path, 0, 8)
    return path.suffix.lower() == ".json" and start[:4] != b"GGUF" and start[4:] != bytes(4)


def _places(index: Path, text: bytes) -> dict[str, Path]:
    """The file that holds each tensor."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise ValueError(f"it gives {key!r} twice")
            found[key] = value
        return found

    with blaming(index, None, AttributeError):
        names = json.loads(text, object_pairs_hook=without_conflicts)["weight_map"]
        if not names:
            raise ValueError("its weight_map is empty")
        for tensor, name in names.items():
            if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"it places {tensor!r} in {name!r}, which is no file beside it")
        files = {name: index.parent / name for name in set(names.values())}
        return {tensor: files[name] for tensor, name in names.items()}


def _indexes(folder: Path) -> list[Path]:
    """A variant's index, as for float16, has a longer name than the model's own."""
    return sorted(_listed(folder, _INDEX), key=lambda path: len(path.name))


def _listed(folder: Path, pattern: str) -> list[Path]:
    """macOS keeps a file's attributes beside it on some disks, under its name after `._`."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("._"))


def _index_in(folder: Path) -> Path | None:
    """A folder may hold the same weights twice. Transformers reads `model`, whatever is beside."""
    if not (indexes := _indexes(folder)):
        return None
    first, *others = indexes
    if first.name != "model.safetensors.index.json":
        for other in others:
            if len({frozenset(_places(x, x.read_bytes())) for x in (first, other)}) > 1:
                raise BadFileError(
                    f"{str(first)!r} and {str(other)!r} list different tensors; name one of them"
                )
    return first


def _index_naming(file: Path) -> Path | None:
    """A damaged index stops only the files that it mentions."""
    for index in filter(Path.is_file, _indexes(file.parent)):
        text = index.read_bytes()
        with suppress(*() if json.dumps(file.name).encode() in text else (BadFileError,)):
            if file in _places(index, text).values():
                return index
    return None


def _files_in(folder: Path, read: Callable[[Path], Part]) -> list[Path]:
    """Not `tilemul pack`'s outputs, which have only names that their originals have too."""
    parts = [read(file) for file in _listed(folder, "*.safetensors")]
    if all(part.origin for part in parts):
        parts += map(read, _listed(folder, "*.gguf"))
    if not parts:
        raise BadFileError(f"{str(folder)!r} holds no .safetensors or .gguf file")
    outputs = {x.path for x in parts if (x.origin or x.packed) and not NUMBERED.match(x.path.name)}
    names = {name for part in parts if part.path not in outputs for name in part.tensors}
    return [x.path for x in parts if x.path not in outputs or not names.issuperset(x.tensors)]


def _completed(files: list[Path], are_indexed: bool) -> list[Path]:
    """With all the others of each file that is named like model-00001-of-00003.safetensors."""
    sets: dict[tuple[Path, str, str], list[re.Match[str]]] = {}
    for file in files:
        if match := NUMBERED.fullmatch(file.name):
            sets.setdefault((file.parent, match[1], match[3]), []).append(match)
    found = set(files)
    for (folder, before, after), given in sets.items():
        if are_indexed and len(given) >= int(given[0][4]):  # however they are numbered
            continue
        matches = filter(None, map(NUMBERED.fullmatch, os.listdir(folder)))
        numbers = {folder / x[0]: int(x[2]) for x in matches if x.group(1, 3) == (before, after)}
        present, width = set(numbers.values()), len(given[0][2])
        # A few models have a part 0 as well, so that one does not stand in for the last.
        if missing := next((i for i in range(1, int(given[0][4]) + 1) if i not in present), 0):
            reason = f"{given[0][0]!r} is only a part of the checkpoint"
            raise _missing(folder / f"{before}{missing:0{width}}{after}", reason)
        found.update(numbers)
    return sorted(found)


def _missing(file: Path, reason: str) -> BadFileError:
    return BadFileError(f"{str(file)!r} is missing, and {reason}")


def _check_splits(parts: list[Part]) -> None:
    """Each part of a split GGUF file knows its place, and how many tensors there are in all."""
    if not (whole := next((part.split for part in parts if part.split), None)):
        return
    for part in parts:
        match, split = NUMBERED.fullmatch(part.path.name), part.split
        if split and not match:
            raise BadFileError(
                f"{str(part.path)!r} is part {split.number} of {split.parts}, and the others are "
                f"found only if it is named like model-{split.number:05}-of-{split.parts:05}.gguf"
            )
        if not (split and match) or split != (int(match[2]), int(match[4]), whole.tensors):
            raise BadFileError(
                f"{str(part.path)!r} does not belong with {parts[0].path.name!r}: "
                f"it is {split or 'a whole file'}, and that is {parts[0].split or 'a whole file'}"
            )
    if whole.tensors not in (None, count := sum(len(part.tensors) for part in parts)):
        held = ", ".join(f"{part.path.name!r} has {len(part.tensors)}" for part in parts)
        raise BadFileError(
            f"the parts of {str(parts[0].path)!r} have {count} tensors, not {whole.tensors}: {held}"
        )


def _check_names(parts: list[Part]) -> None:
    holders: dict[str, Path] = {}
    for part in parts:
        for name in part.tensors:
            if holders.setdefault(name, part.path) != part.path:
                raise BadFileError(
                    f"the tensor {name!r} is in two files, "
                    f"{str(holders[name])!r} and {str(part.path)!r}"
                )
