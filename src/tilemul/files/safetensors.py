"""safetensors files. docs/weights.md describes how a `Packed` is kept in one."""

import errno
import json
import math
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core import tensors
from ..core.formats import Array
from ..ops.packed import Packed, from_portable, to_portable
from .common import blaming, require

VERSION = 1
_LONGEST_HEADER = 100_000_008  # the format's own limit
_FLOAT8 = {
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
    library = require("safetensors.numpy")
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to tensors, not be a {type(weights).__name__}")
    arrays: dict[str, Array] = {}
    described = {}
    for name, value in weights.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"weights: {name!r} cannot be the name of a tensor")
        if type(value) is Packed:
            description, parts = to_portable(value)
            described[name] = {**description, "arrays": sorted(parts)}
            entries = {f"{name}:{part}": array for part, array in parts.items()}
        else:
            array = tensors.as_numpy(tensors.detached(value), f"weights[{name!r}]")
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
        except require("safetensors").SafetensorError as error:
            raise OSError(f"{str(path)!r} cannot be written: {error}") from error
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any]:
    library = require("safetensors")
    require("ml_dtypes")  # which teaches NumPy, and so safetensors, bfloat16
    with blaming(path, None, library.SafetensorError, AttributeError):
        start, entries = _header(path)
        with library.safe_open(path, "np") as file:
            manifest = json.loads((file.metadata() or {}).get("tilemul", "null"))
            if manifest and manifest["version"] != VERSION:
                raise ValueError(
                    f"it has tilemul's format version {manifest['version']!r}, "
                    f"and this release reads {VERSION}"
                )

            def read(key: str) -> Array:
                entry = entries.pop(key)
                if entry["dtype"].startswith(("F4", "F6_")):
                    raise ValueError(f"NumPy cannot hold its type, {entry['dtype']}")
                if entry["dtype"] not in _FLOAT8:
                    return np.asarray(file.get_tensor(key))
                first, end = entry["data_offsets"]  # the package cannot give these to NumPy
                data = np.fromfile(path, np.uint8, end - first, offset=start + first)
                return data.view(_FLOAT8[entry["dtype"]]).reshape(entry["shape"])

            weights: dict[str, Any] = {}
            for name, description in manifest["packed"].items() if manifest else ():
                with blaming(path, name, library.SafetensorError, AttributeError):
                    arrays = {part: read(f"{name}:{part}") for part in description["arrays"]}
                    weights[name] = from_portable(description, arrays)
            for name in list(entries):
                with blaming(path, name, library.SafetensorError, AttributeError):
                    if name in weights:
                        raise ValueError("it is there twice")
                    weights[name] = read(name)
    return dict(sorted(weights.items()))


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
            width = re.search(r"\d+|$", entry["dtype"])[0]  # type: ignore[index]
            if math.prod(map(operator.index, entry["shape"])) * int(width or 8) != 8 * (
                end - first
            ):
                raise ValueError(
                    f"its shape {entry['shape']} disagrees with its {end - first} bytes"
                )
            if start + end > size:
                raise ValueError(f"the file is truncated, at {size} of its {start + end} bytes")
    return start, entries
