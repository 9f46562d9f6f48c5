"""Quantising a whole checkpoint, a tensor at a time."""

import errno
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import FLOAT32
from ..core.extras import require
from ..core.formats import Array, Weights
from ..cpu.quant.layout import chunks_of
from ..weights.pack import describe, pack
from ..weights.packed import Packed
from . import roles, safetensors
from .common import BadFileError, Stored
from .shards import NUMBERED, parts_of
from .snapshot import Snapshot

_FLOATS = ("float64", "float32", "float16", "bfloat16")
# Is given the number of tensors, and gives a function to call after each.
Progress = Callable[[int], AbstractContextManager[Callable[[], None]]]


class Outcome(NamedTuple):
    name: str
    shape: tuple[int, ...]  # (K, N), if it is packed
    source: str  # its type or format
    format: str | None  # None if it was kept as it is
    bytes_before: int
    bytes_after: int
    error: float  # relative, in norm


class Recipe(NamedTuple):
    format: str
    group: int | None = None
    skip: Sequence[str] = ()  # patterns of names to keep as they are
    include: Sequence[str] = ()  # and of names to pack, though no layer is known to use them


def quantise(
    source: Path,
    target: Path,
    recipe: Recipe,
    progress: Progress = lambda _: nullcontext(lambda: None),
) -> list[Outcome]:
    """Packs each float matrix that a layer multiplies by, and keeps the rest as `load` gives it."""
    require("safetensors.numpy", "formats")  # before the work, not after it
    outcomes = []

    def each(tensors: dict[str, Stored]) -> Iterator[tuple[str, Any]]:
        with progress(len(tensors)) as advance:
            for value, outcome in _converted(tensors, recipe):
                outcomes.append(outcome)
                advance()
                yield outcome.name, value

    with Snapshot() as snapshot:
        parts = parts_of(snapshot, source)
        inputs, digest = [source, *(part.path for part in parts)], hashlib.sha256()
        for part in parts:
            for block in snapshot.blocks(part.path):
                digest.update(block.data)
        _check_target(target, inputs, digest.digest())
        tensors = {name: x for part in parts for name, x in part.tensors.items()}
        arrays, manifest = safetensors.flattened(each(tensors))
    manifest["origin"] = safetensors.origin(digest.digest(), sorted(arrays.items()))
    _check_target(target, inputs, digest.digest())  # again, since packing takes minutes
    safetensors.write(target, arrays, manifest)
    return outcomes


def check_parent(target: Path) -> None:
    if not target.resolve().parent.is_dir():
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), str(target.parent))


def _check_target(target: Path, inputs: list[Path], source: bytes) -> None:
    """Nothing is replaced but what the same input gave before, and so can give again."""
    check_parent(target)
    if target.exists() and any(file.exists() and target.samefile(file) for file in inputs):
        raise ValueError(f"{str(target)!r} is the input, which is never overwritten")
    if (match := NUMBERED.fullmatch(target.name)) and int(match[4]) != 1:
        raise ValueError(f"{str(target)!r} is named like a shard, and the output is one whole file")
    if not target.exists():
        return
    if not target.is_file():
        raise ValueError(f"{str(target)!r} must be the name of a file to write")
    with suppress(BadFileError), Snapshot() as snapshot:
        if not snapshot.size(target) or safetensors.is_made_from(snapshot, target, source):
            return
    raise ValueError(
        f"{str(target)!r} exists, and tilemul pack did not write it from this input; "
        "remove it first if it is to be replaced"
    )


def _converted(tensors: dict[str, Stored], recipe: Recipe) -> Iterator[tuple[Any, Outcome]]:
    wanted = describe((1, 1), FLOAT32, recipe.format, recipe.group)
    chosen = roles.multiplied(tensors) | matching(tensors, recipe.include, "--include")
    chosen -= matching(tensors, recipe.skip, "--skip")
    orders = roles.Orders({name: x.shape for name, x in tensors.items() if x.shape is not None})
    for name, stored in tensors.items():
        value = stored.read()
        source, size = getattr(value, "format", None) or str(value.dtype), value.nbytes
        order = type(value) is Packed or orders.is_inputs_first(name)
        if name not in chosen or order is None or not _gains(value, wanted):
            yield value, Outcome(name, value.shape, source, None, size, size, 0.0)
        else:
            value, error = _packed(name, value, order, recipe.format, recipe.group)
            yield (
                value,
                Outcome(name, value.shape, source, recipe.format, size, value.nbytes, error),
            )


def matching(tensors: Collection[str], patterns: Sequence[str], option: str) -> set[str]:
    found = set()
    for pattern in patterns:
        if not (names := {name for name in tensors if fnmatchcase(name, pattern)}):
            raise ValueError(f"{option} {pattern!r} matches no tensor's whole name; * is any text")
        found |= names
    return found


def _gains(value: Any, wanted: Weights) -> bool:
    """Quantised weights are rounded again only to fewer bits."""
    if len(value.shape) != 2 or 0 in value.shape:
        return False
    if type(value) is Packed and value._weights.scheme:
        return value._weights.bits > wanted.bits
    return str(value.dtype) in _FLOATS


def _packed(
    name: str, value: Any, inputs_first: bool, format: str, group: int | None
) -> tuple[Packed, float]:
    matrix: Array = value.unpack() if type(value) is Packed else value if inputs_first else value.T
    try:
        weights = pack(matrix, format, group=group)
    except ValueError as error:
        cause = str(error).removeprefix("b ")
        raise ValueError(f"the tensor {name!r} {cause}; --skip keeps it as it is") from None
    return weights, relative(squared_error(weights, matrix))


def squared_error(weights: Packed, values: Array) -> Array:
    """Of a matrix or filter against the values that it was made from; and their own squares."""
    squares = np.zeros(2)
    for chunk in chunks_of(*weights._weights[:2]):
        exact = (values[chunk] if values.ndim > 2 else values[:, chunk]).astype(np.float64)
        squares += [np.square(x).sum() for x in (weights.unpack(chunk) - exact, exact)]
    return squares


def relative(squares: Array) -> float:
    return float(np.sqrt(squares[0] / squares[1])) if squares[1] else 0.0
