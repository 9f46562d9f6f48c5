"""A model's tensors as `save_pretrained` keeps them. docs/checkpoints.md describes the format.

Transformers deals the arrays out to shards as it likes, and gives each the same metadata. So the
manifest describes the whole model, and a weight's arrays may lie in several files.
"""

import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.formats import Array
from . import safetensors
from .common import BadFileError, Part, Stored, blaming


def marker() -> Array:
    """Stands under a packed weight's own name. A loader that does not know tilemul then stops at
    its shape; it would give a weight that is missing random values."""
    return np.zeros(1, np.uint8)


def flattened(weights: Iterable[tuple[str, Any]]) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays to store, and each file's metadata."""
    arrays, manifest = safetensors.flattened(weights)
    arrays |= {name: marker() for name in manifest["packed"]}
    model = {"packed": manifest["packed"], "crc32": {x: _checksum(y) for x, y in arrays.items()}}
    return arrays, safetensors.metadata(
        {"version": safetensors.VERSION, "packed": {}, "model": model}
    )


def joined(parts: list[Part]) -> list[Part]:
    """With each weight's arrays as one `Packed`, in the part that has its marker."""
    if not (first := next((part for part in parts if part.model is not None), None)):
        return parts
    for part in parts:
        if part.model != first.model:
            raise BadFileError(f"{str(part.path)!r} was not saved with {first.path.name!r}")
    with blaming(first.path):
        packed, checksums = dict(first.model["packed"]), dict(first.model["crc32"])
    homes = {name: part for part in parts for name in part.tensors}
    for name in sorted(homes.keys() ^ checksums.keys()):
        with blaming(homes.get(name, first).path, name):
            raise ValueError(
                "it was not saved with the others" if name in homes else "it is missing"
            )

    tensors = {
        name: x._replace(read=partial(_checked, part.path, name, x, checksums[name]))
        for part in parts
        for name, x in part.tensors.items()
    }
    for name, description in packed.items():
        with blaming(first.path, name):
            arrays = {x: tensors.pop(f"{name}:{x}") for x in description["arrays"]}
            tensors[name] = safetensors.packed(homes[name].path, name, description, arrays)
    return [
        part._replace(tensors={x: tensors[x] for x in part.tensors if x in tensors}, packed=packed)
        for part in parts
    ]


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _checked(path: Path, name: str, stored: Stored, checksum: int) -> Any:
    with blaming(path, name):
        if _checksum(array := stored.read()) != checksum:
            raise ValueError("its bytes have changed since it was saved")
    return array
