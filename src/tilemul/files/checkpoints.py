"""Quantising a whole checkpoint, a tensor at a time."""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import FLOAT32
from ..core.formats import Array, Weights
from ..cpu.quant.layout import chunks_of
from ..weights.pack import describe, pack
from ..weights.packed import Packed
from . import safetensors
from .common import Readers, blaming
from .load import readers

_INDEX = "*.safetensors.index.json"
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_OF_A_QUANTISER = re.compile(r"(scale|bias)[^.]*$")  # matrices that describe other weights


class Outcome(NamedTuple):
    name: str
    shape: tuple[int, ...]  # (K, N), if it is packed
    source: str  # its type or format
    format: str | None  # None if it was kept as it is
    bytes_before: int
    bytes_after: int
    error: float  # relative, in norm


class Checkpoint:
    """A safetensors or GGUF file, or a folder of safetensors shards."""

    def __init__(self, path: Path) -> None:
        self.files = _shards(path) if path.is_dir() else [path]
        self.tensors: Readers = {}
        for file in self.files:
            found = readers(file)
            if twice := found.keys() & self.tensors.keys():
                raise ValueError(
                    f"{str(path)!r} has the tensor {min(twice)!r} in two files; name one file"
                )
            self.tensors |= found
        if path.is_dir():
            self.files += path.glob("*.json")  # which must not be overwritten either

    def quantise(
        self,
        target: Path,
        format: str,
        group: int | None,
        skip: Sequence[str],
        tell: Callable[[Outcome], None],
    ) -> None:
        """Packs each float matrix whose name matches no pattern in `skip`, and keeps the rest."""
        wanted = describe((1, 1), FLOAT32, format, group)
        self._check_target(target)
        for pattern in skip:
            if not any(fnmatchcase(name, pattern) for name in self.tensors):
                raise ValueError(
                    f"--skip {pattern!r} matches no tensor's whole name; * is any text"
                )
        shown = self._orders_shown()

        def each() -> Iterator[tuple[str, Any]]:
            for name, read in self.tensors.items():
                value = read(mapped=True)
                source = getattr(value, "format", None) or str(value.dtype)
                size, kept = value.nbytes, any(fnmatchcase(name, pattern) for pattern in skip)
                order = _is_inputs_first(name, value.shape, shown)
                if kept or order is None or not _gains(name, value, wanted):
                    tell(Outcome(name, value.shape, source, None, size, size, 0.0))
                else:
                    value, error = _packed(name, value, order, format, group)
                    tell(Outcome(name, value.shape, source, format, size, value.nbytes, error))
                yield name, value

        safetensors.save_each(target, each())

    def _check_target(self, target: Path) -> None:
        if not target.resolve().parent.is_dir():
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), str(target.parent))
        if not target.exists():
            return
        if any(target.samefile(file) for file in self.files):
            raise ValueError(f"{str(target)!r} is the input, which is never overwritten")
        if not target.is_file():
            raise ValueError(f"{str(target)!r} must be the name of a file to write")
        if target.stat().st_size and not _manifest(target):  # as when the arguments change places
            raise ValueError(f"{str(target)!r} exists, and tilemul did not write it")

    def _orders_shown(self) -> dict[str, bool]:
        """Whether a weight is (K, N), like GPT-2's, or (N, K), where its bias shows which."""
        shown = {}
        for name, read in self.tensors.items():
            bias = self.tensors.get(name.removesuffix("weight") + "bias")
            if name.endswith(".weight") and bias:
                weight, length = read(mapped=True), bias(mapped=True).shape
                if type(weight) is not Packed and weight.shape[1:] != weight.shape[:1]:
                    shown[name] = weight.shape[1:] == length
        return shown


def _is_inputs_first(name: str, shape: tuple[int, ...], shown: dict[str, bool]) -> bool | None:
    """One that does not show it goes with the others of its name. None where a guess could be
    wrong without a sign: a square matrix with no such others, among some that are (K, N)."""
    if name in shown or not any(shown.values()):
        return shown.get(name, False)
    orders = {order for other, order in shown.items() if _last_part(other) == _last_part(name)}
    if len(orders) == 1 and not _last_part(name).isdigit():
        return orders.pop()
    return None if len(set(shape)) == 1 else False


def _last_part(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def _shards(folder: Path) -> list[Path]:
    """Those that the index names, if there is one: a folder may hold the same weights twice."""
    if index := min(folder.glob(_INDEX), key=lambda path: len(path.name), default=None):
        with blaming(index, None, AttributeError):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            shards = sorted(folder / name for name in names)
    else:
        shards = _without_outputs(sorted(folder.glob("*.safetensors")))
    if not shards:
        raise ValueError(f"{str(folder)!r} holds no .safetensors file")
    return shards


def _without_outputs(files: list[Path]) -> list[Path]:
    """An earlier run's output has packed weights, and only names that the plain files have too."""
    plain = [file for file in files if not _manifest(file).get("packed")]
    names = {name for file in plain for name in readers(file)}
    return [file for file in files if file in plain or not names.issuperset(readers(file))]


def _manifest(path: Path) -> dict[str, Any]:
    """Empty unless tilemul wrote the file."""
    with suppress(Exception):  # whatever else it is
        return dict(safetensors.manifest_of(path))
    return {}


def _gains(name: str, value: Any, wanted: Weights) -> bool:
    """Quantised weights are rounded again only to fewer bits."""
    if type(value) is Packed:
        held = value._weights
        return not held.filter and (not held.scheme or held.bits > wanted.bits)
    is_matrix = value.ndim == 2 and value.size and value.dtype.name in _FLOATS
    return bool(is_matrix) and not _OF_A_QUANTISER.search(name)


def _packed(
    name: str, value: Any, inputs_first: bool, format: str, group: int | None
) -> tuple[Packed, float]:
    matrix: Array = value.unpack() if type(value) is Packed else value if inputs_first else value.T
    try:
        weights = pack(matrix, format, group=group)
    except ValueError as error:
        cause = str(error).removeprefix("b ")
        raise ValueError(f"the tensor {name!r} {cause}; --skip keeps it as it is") from None
    squares = np.zeros(2)
    for chunk in chunks_of(*weights.shape):
        exact = matrix[:, chunk].astype(np.float64)
        squares += [np.square(x).sum() for x in (weights.unpack(chunk) - exact, exact)]
    return weights, float(np.sqrt(squares[0] / squares[1])) if squares[1] else 0.0
