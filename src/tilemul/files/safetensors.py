"""safetensors files. docs/weights.md describes how a `Packed` is kept in one."""

import errno
import hashlib
import importlib
import json
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import system
from ..core.extras import require
from ..core.formats import Array
from ..weights.packed import Packed, from_portable, to_portable
from ..weights.transfer import on_host
from .common import Part, Stored, blaming
from .snapshot import Snapshot

VERSION = 3  # 2 added filters, and 3 stacks and the manifest of a whole model
_LONGEST_HEADER = 100_000_008  # the format's own limit
_TYPES = {
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": "?",
    "C64": "<c8",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def save(path: str | os.PathLike[str], weights: Mapping[str, Any]) -> None:
    """Writes `Packed` weights and plain tensors, by name, to a safetensors file.

    The file is the same on every machine. It replaces `path` only once it is whole.
    """
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to tensors, not be a {type(weights).__name__}")
    write(path, *flattened(weights.items()))


def flattened(weights: Iterable[tuple[str, Any]]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays to store, and the manifest. No `Packed` is kept, so they may come one by one."""
    importlib.import_module("ml_dtypes")  # which teaches NumPy the narrow floats' names
    types = set(map(np.dtype, _TYPES.values()))
    arrays: dict[str, Array] = {}
    described = {}
    for name, value in weights:
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"weights: {name!r} cannot be the name of a tensor")
        if type(value) is Packed:
            description, parts = to_portable(value)
            described[name] = {**description, "arrays": sorted(parts)}
            entries = {f"{name}:{part}": array for part, array in parts.items()}
        elif type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            entries = {name: value}  # whose type may be one that no kernel takes
        else:
            entries = {name: on_host(value, f"weights[{name!r}]")[0]}
        for key, array in entries.items():
            if key in arrays:
                raise ValueError(f"weights: {key!r} is also the name of a part of a Packed")
            if (dtype := array.dtype.newbyteorder("<")) not in types:
                raise TypeError(f"weights[{name!r}] is {dtype.name}, which safetensors cannot hold")
            arrays[key] = np.asarray(array, dtype, order="C")
    has_stacks = any(len(x["shape"]) > 2 for x in described.values())  # or 0.2.0 can read it
    return arrays, {"version": VERSION if has_stacks else 2, "packed": described}


def metadata(manifest: dict[str, Any]) -> dict[str, str]:
    return {"tilemul": json.dumps(manifest, sort_keys=True)}


def write(path: str | os.PathLike[str], arrays: dict[str, Array], manifest: dict[str, Any]) -> None:
    library = require("safetensors.numpy", "formats")
    target = Path(path).resolve()  # a link stays a link
    if target.exists() and not target.is_file():
        raise ValueError(f"path {str(path)!r} exists, and is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):  # which renaming would not notice
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    draft = target.with_name(f".tilemul-{os.urandom(8).hex()}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        mode = (target if target.exists() else draft).stat().st_mode
        try:
            library.save_file(arrays, draft, metadata(manifest))
        except require("safetensors", "formats").SafetensorError as error:
            raise OSError(f"{str(path)!r} cannot be written: {error}") from error
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        system.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def origin(source: bytes, arrays: Iterable[tuple[str, Array]]) -> str:
    """Vouches that just these arrays, in their names' order, were made from that source."""
    digest = hashlib.sha256(source)
    for name, array in arrays:
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def is_made_from(snapshot: Snapshot, path: Path, source: bytes) -> bool:
    """Whether `tilemul pack` made it from that source, and nothing has changed it since."""
    arrays, manifest = _header(snapshot, path)
    each = ((name, arrays[name].read()) for name in sorted(arrays))
    return "origin" in manifest and manifest["origin"] == origin(source, each)


def packed(path: Path, name: str, description: Any, arrays: dict[str, Stored]) -> Stored:
    def read() -> Packed:
        with blaming(path, name, AttributeError):
            return from_portable(description, {key: x.read() for key, x in arrays.items()})

    return Stored(None, read)


def part(snapshot: Snapshot, path: Path) -> Part:
    arrays, manifest = _header(snapshot, path)
    weights = {}
    for name, description in manifest["packed"].items():
        with blaming(path, name):
            parts = {part: arrays.pop(f"{name}:{part}") for part in description["arrays"]}
            weights[name] = packed(path, name, description, parts)
    for name in weights.keys() & arrays.keys():
        with blaming(path, name):
            raise ValueError("it is there twice")
    tensors = dict(sorted((arrays | weights).items()))
    return Part(path, tensors, weights.keys(), manifest.get("origin"), model=manifest.get("model"))


def _header(snapshot: Snapshot, path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Each array, and the manifest. The package checks the same things, but would open the file
    again, and does not say which tensor is at fault."""
    importlib.import_module("ml_dtypes")
    size, start = snapshot.size(path), 8 + int.from_bytes(snapshot.bytes(path, 0, 8), "little")

    def read(name: str, offset: int, kind: str, shape: tuple[int, ...]) -> Array:
        with blaming(path, name):
            if kind not in _TYPES:
                raise ValueError(f"NumPy cannot hold its type, {kind}")
            return snapshot.array(path, offset, _TYPES[kind], shape)

    with blaming(path, None, AttributeError):
        if start > min(size, _LONGEST_HEADER):
            raise ValueError("it is neither GGUF nor safetensors, or ends within its header")
        entries = json.loads(snapshot.bytes(path, 8, start - 8))
        manifest = _manifest(entries.pop("__metadata__", None) or {})
        arrays, at = {}, start
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            with blaming(path, name):
                first, end = (start + operator.index(x) for x in entry["data_offsets"])
                shape = tuple(map(operator.index, entry["shape"]))
                width = re.search(r"\d+", entry["dtype"])  # BOOL names none
                bits = math.prod(shape) * (int(width[0]) if width else 8)
                if bits != 8 * (end - first) or min(shape, default=0) < 0:
                    raise ValueError(f"its shape {shape} disagrees with its {end - first} bytes")
                if end > size:
                    raise ValueError(f"the file is truncated, at {size} of its {end} bytes")
                if first != at:
                    raise ValueError(f"it starts at byte {first}, and should start at {at}")
            arrays[name], at = Stored(shape, partial(read, name, first, entry["dtype"], shape)), end
        if at != size:
            raise ValueError(f"its last {size - at} bytes belong to no tensor")
    return arrays, manifest


def _manifest(metadata: dict[str, str]) -> dict[str, Any]:
    """What `save` noted in a file."""
    if "tilemul" not in metadata:
        return {"packed": {}}
    manifest = json.loads(metadata["tilemul"])
    if manifest["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"it has tilemul's format version {manifest['version']!r}, "
            f"and this release reads up to {VERSION}"
        )
    return {**manifest, "packed": dict(manifest["packed"])}
