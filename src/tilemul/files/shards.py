"""Which files make up a checkpoint, and whether they are all there and belong together."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from . import gguf, safetensors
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
        if path.is_symlink() and not (NUMBERED.fullmatch(path.name) or _index_naming(path)):
            path = _followed(path)
        index = path if _is_index(snapshot, path) else _index_naming(path)

    places = _places(index, snapshot.bytes(index, 0, snapshot.size(index))) if index else {}
    if index:
        files = sorted(set(places.values()))
        for file in files:
            _check_present(file, f"{str(index)!r} names it")
    else:
        files = _files_in(path, read) if path.is_dir() else [path]
    parts = [read(file) for file in _completed(files)]
    _check_splits(parts)
    _check_names(parts)
    for name, file in places.items():
        if name not in read(file).tensors and name.rpartition(":")[0] not in read(file).packed:
            raise BadFileError(
                f"{str(file)!r} lacks the tensor {name!r}, which {str(index)!r} places there"
            )
    return parts


def _part(snapshot: Snapshot, path: Path) -> Part:
    is_gguf = snapshot.bytes(path, 0, 4) == b"GGUF"
    return (gguf if is_gguf else safetensors).part(snapshot, path)  # type: ignore[no-any-return]


def _followed(link: Path) -> Path:
    """A link to a shard or an index stands for it. Hugging Face's cache links on from there to
    files without telling names, so links are followed one at a time."""
    link.stat()  # which refuses a loop
    path = link
    while path.is_symlink() and not path.match(_INDEX):
        path = path.parent / path.readlink()
        if NUMBERED.fullmatch(path.name) or path.match(_INDEX) or _index_naming(path):
            return path
    return link


def _is_index(snapshot: Snapshot, path: Path) -> bool:
    """A file of tensors may have any name, and starts with GGUF or with its header's length."""
    start = snapshot.bytes(path, 0, 8)
    return path.suffix.lower() == ".json" and start[:4] != b"GGUF" and start[4:] != bytes(4)


def _places(index: Path, text: bytes) -> dict[str, Path]:
    """The file that holds each tensor."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise ValueError(f"it gives {key!r} twice")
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
    """A folder may hold the same weights twice. Transformers reads `model`, whatever else it has."""
    first, *others = _indexes(folder) or [None]
    if first and first.name != "model.safetensors.index.json":
        for other in filter(None, others):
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


def _completed(files: Iterable[Path]) -> list[Path]:
    """With all the others of each file that is named like model-00001-of-00003.safetensors."""
    found = dict.fromkeys(files)
    for file in list(found):
        if match := NUMBERED.fullmatch(file.name):
            before, number, after, count = match.groups()
            width = len(number) if number.startswith("0") or len(number) == len(count) else 1
            if int(number) > int(count):
                raise BadFileError(f"{str(file)!r} cannot be part {int(number)} of {int(count)}")
            for i in range(int(count) + 1):
                other = file.with_name(f"{before}{i:0{width}}{after}")
                if other not in found and (i or other.exists()):  # a few models also have part 0
                    _check_present(other, f"{file.name!r} is only a part of the checkpoint")
                    found[other] = None
    return sorted(found)


def _check_present(file: Path, reason: str) -> None:
    if not file.is_file():
        raise BadFileError(f"{str(file)!r} is missing, and {reason}")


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
