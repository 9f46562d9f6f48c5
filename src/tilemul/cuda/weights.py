"""Weights as a GPU holds them, and moving them to and from their portable form."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..core import formats
from ..core.counting import ceil_div, round_up
from ..core.dldevice import DLDevice
from ..core.formats import Array, Parts, Weights

ALIGNMENT = 256  # bytes, of each part of an allocation
_UNIT = 16  # columns and K are padded to this, so that every load can be a wide one


class Planes(NamedTuple):
    """Plain values lie [column][k], since 8-bit tensor-core instructions want K contiguous.

    Codes lie [cell][column][k in the cell], so that a tile is one run of memory. Two 4-bit codes
    share a byte, and wider ones have a byte each. Each field follows, as [group][column].
    """

    weights: Weights
    device: DLDevice
    cell: int  # along K; all of it, for plain values
    columns: int
    offsets: tuple[int, ...]  # of the codes, each field, and the end

    @property
    def nbytes(self) -> int:
        return self.offsets[-1]

    @property
    def cell_bytes(self) -> int:
        return self.cell // 2 if self.weights.bits == 4 else self.cell * self.weights.dtype.size

    @property
    def has_whole_groups(self) -> bool:
        """Whether each cell lies within one group."""
        return self.weights.group % self.cell == 0 or self.weights.group >= self.weights.k


@lru_cache(1024)
def planes_for(device: DLDevice, weights: Weights) -> Planes:
    k, n, scheme, group = weights.k, weights.n, weights.scheme, weights.group
    cell, columns = round_up(max(k, 1), _UNIT), round_up(n, _UNIT)
    if scheme:
        cell = next((x for x in (128, 64, 32, 16) if group % x == 0 or group >= k), 32)
    planes = Planes(weights, device, cell, columns, ())
    sizes = [ceil_div(k, cell) * columns * planes.cell_bytes]
    if scheme:
        sizes += [ceil_div(k, group) * columns * dtype.size for _, dtype in scheme.fields]
    ends = np.cumsum([round_up(size, ALIGNMENT) for size in sizes]).tolist()
    return planes._replace(offsets=(0, *ends))


def laid_out(planes: Planes, arrays: Parts) -> Array:
    """The bytes for the device, from the arrays that a file would hold."""
    k, n, bits = planes.weights.k, planes.weights.n, planes.weights.bits
    stored = np.zeros(planes.nbytes, np.uint8)
    views = _views(planes, stored)
    if not planes.weights.scheme:
        views["values"][:k, :n] = arrays["values"]
        return stored
    cells = views.pop("codes")
    codes = np.zeros((len(cells) * planes.cell, n), np.uint8)
    codes[:k] = formats.expand(arrays["codes"], bits, k)
    codes = formats.squeeze(codes, 4) if bits == 4 else codes
    cells[..., :n] = codes.reshape(len(cells), planes.cell_bytes, n)
    for name, view in views.items():
        view[:, :n] = arrays[name]
    return stored


def portable(planes: Planes, stored: Array) -> Parts:
    k, n, bits = planes.weights.k, planes.weights.n, planes.weights.bits
    arrays = {name: view[..., :n] for name, view in _views(planes, stored).items()}
    if not planes.weights.scheme:
        return {"values": arrays["values"][:k]}
    codes = arrays["codes"].reshape(len(arrays["codes"]) * planes.cell_bytes, n)
    arrays["codes"] = codes[: (k + 1) // 2] if bits == 4 else formats.squeeze(codes[:k], bits)
    return arrays


def _views(planes: Planes, stored: Array) -> Parts:
    """Each part, with columns as its last axis."""
    weights, columns = planes.weights, planes.columns

    def view(index: int, dtype: Any, *shape: int) -> Array:
        return np.ndarray(shape, dtype, stored, planes.offsets[index])

    if not weights.scheme:
        rows = planes.cell if weights.k else 0
        return {"values": view(0, weights.dtype.to_numpy(), columns, rows).T}
    codes = view(0, np.uint8, ceil_div(weights.k, planes.cell), columns, planes.cell_bytes)
    return {"codes": codes.swapaxes(1, 2)} | {
        name: view(index, dtype.to_numpy(), ceil_div(weights.k, weights.group), columns)
        for index, (name, dtype) in enumerate(weights.scheme.fields, 1)
    }
