"""safetensors files. docs/weights.md describes how a `Packed` is kept in one."""

import errno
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

from ..core.extras import require
from ..core.formats import Array
from ..weights.packed import Packed, from_portable, to_portable
from ..weights.transfer import on_host
from .common import Readers, blaming, stored

VERSION = 2  # which added filters, and changed nothing else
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
    save_each(path, weights.items())


def save_each(path: str | os.PathLike[str], weights: Iterable[tuple[str, Any]]) -> None:
    """As `save`. Only their portable form is kept, so the weights may be made one by one."""
    library = require("safetensors.numpy", "formats")
    arrays: dict[str, Array] = {}
    described = {}
    for name, value in weights:
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"weights: {name!r} cannot be the name of a tensor")
        if type(value) is Packed:
            description, parts = to_portable(value)
            described[name] = {**description, "arrays": sorted(parts)}
            entries = {f"{name}:{part}": array for part, array in parts.items()}
        else:
            array = on_host(value, f"weights[{name!r}]")[0]
            entries = {name: np.asarray(array, array.dtype.newbyteorder("="), order="C")}
        if taken := entries.keys() & arrays.keys():
            raise ValueError(f"weights: {min(taken)!r} is also the name of a part of a Packed")
        arrays |= entries
    manifest = json.dumps({"version": VERSION, "packed": described}, sort_keys=True)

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
            library.save_file(arrays, draft, {"tilemul": manifest})
        except require("safetensors", "formats").SafetensorError as error:
            raise OSError(f"{str(path)!r} cannot be written: {error}") from error
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def readers(path: Path) -> Readers:
    library = require("safetensors", "formats")
    importlib.import_module("ml_dtypes")  # which teaches NumPy the narrow floats' names

    def array(entry: dict[str, Any], mapped: bool) -> Array:
        if entry["dtype"] not in _TYPES:
            raise ValueError(f"NumPy cannot hold its type, {entry['dtype']}")
        offset = start + entry["data_offsets"][0]
        return stored(path, offset, _TYPES[entry["dtype"]], tuple(entry["shape"]), mapped)

    def read(name: str, description: Any, parts: dict[str, Any], mapped: bool) -> Any:
        with blaming(path, name, AttributeError):
            if description is None:
                return array(parts, mapped)
            return from_portable(description, {key: array(x, False) for key, x in parts.items()})

    found: Readers = {}
    with blaming(path, None, library.SafetensorError, AttributeError):
        start, entries = _header(path)
        manifest = manifest_of(path)
        if manifest and manifest["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"it has tilemul's format version {manifest['version']!r}, "
                f"and this release reads up to {VERSION}"
            )
        for name, description in manifest["packed"].items() if manifest else ():
            with blaming(path, name):
                parts = {part: entries.pop(f"{name}:{part}") for part in description["arrays"]}
                found[name] = partial(read, name, description, parts)
    for name, entry in entries.items():
        with blaming(path, name):
            if name in found:
                raise ValueError("it is there twice")
            found[name] = partial(read, name, None, entry)
    return dict(sorted(found.items()))


def manifest_of(path: Path) -> Any:
    """What `save` noted in this file, or None if it is another's. It checks the whole header."""
    with require("safetensors", "formats").safe_open(path, "np") as file:
        return json.loads((file.metadata() or {}).get("tilemul", "null"))


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry. The package checks the same things, but
    does not say which tensor is at fault."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, _LONGEST_HEADER):
            raise ValueError("it is neither GGUF nor safetensors, or ends within its header")
        entries = json.loads(file.read(start - 8))
    entries.pop("__metadata__", None)
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        with blaming(path, name):
            first, end = entry["data_offsets"]
            width = re.search(r"\d+", entry["dtype"])  # BOOL names none
            bits = math.prod(map(operator.index, entry["shape"])) * (int(width[0]) if width else 8)
            if bits != 8 * (end - first):
                raise ValueError(
                    f"its shape {entry['shape']} disagrees with its {end - first} bytes"
                )
            if start + end > size:
                raise ValueError(f"the file is truncated, at {size} of its {start + end} bytes")
    return start, entries
