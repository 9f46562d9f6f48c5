"""How a tensor's elements lie in memory, and whether two of them meet."""

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .dtypes import DType

# Deciding overlap is NP-hard. Past this much search, strides count as overlapping.
_OVERLAP_EFFORT = 100_000


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, signed
    byte_swapped: bool = False  # stored in the other byte order

    @classmethod
    def contiguous(
        cls, dtype: DType, shape: tuple[int, ...], byte_swapped: bool = False
    ) -> "Layout":
        strides, step = [], dtype.size
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return cls(dtype, shape, tuple(reversed(strides)), byte_swapped)

    @classmethod
    def ordered(cls, dtype: DType, shape: tuple[int, ...], order: Sequence[int]) -> "Layout":
        """Dense, with the axes lying in memory in that order."""
        dense = cls.contiguous(dtype, tuple(shape[axis] for axis in order))
        return cls(dtype, shape, tuple(dense.strides[order.index(i)] for i in range(len(shape))))

    @property
    def is_contiguous(self) -> bool:
        dense = Layout.contiguous(self.dtype, self.shape, self.byte_swapped)
        if dense.strides == self.strides or 0 in self.shape:
            return True
        return self.broadcast_to(self.shape) == dense.broadcast_to(self.shape)

    @property
    def order(self) -> list[int]:
        """Its axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def nbytes(self) -> int:
        """Of its distinct elements."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(sizes) * self.dtype.size * (0 not in self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte and the end of the last, counted from element 0."""
        if 0 in self.shape:
            return 0, 0
        spans = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return sum(s for s in spans if s < 0), sum(s for s in spans if s > 0) + self.dtype.size

    def broadcast_to(self, shape: tuple[int, ...]) -> "Layout | None":
        """These elements repeated to `shape` by strides of 0, or None if NumPy would refuse."""
        if shape == self.shape and 1 not in shape:
            return self
        missing = len(shape) - len(self.shape)
        if missing < 0:
            return None
        strides = [0] * missing
        for size, wanted, stride in zip(self.shape, shape[missing:], self.strides, strict=True):
            if size not in (1, wanted):
                return None
            strides.append(0 if size == 1 else stride)
        return Layout(self.dtype, shape, tuple(strides), self.byte_swapped)

    def squeezed(self) -> "Layout":
        axes = [
            (size, stride)
            for size, stride in zip(self.shape, self.strides, strict=True)
            if size != 1
        ]
        return self._replace(shape=tuple(x for x, _ in axes), strides=tuple(x for _, x in axes))

    def raw(self, address: int, owner: object = None) -> np.ndarray[Any, Any]:
        """The memory at `address` as an array of uninterpreted elements, which keeps `owner`."""
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": f"|V{self.dtype.size}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))

    def repeats_elements(self) -> bool:
        """Whether two indices reach the same byte."""
        if 0 in self.shape:
            return False
        axes = sorted((abs(s), n) for s, n in zip(self.strides, self.shape, strict=True) if n > 1)
        covered = self.dtype.size
        for stride, size in axes:
            if stride < covered:
                break
            covered += stride * (size - 1)
        else:
            return False
        # The axes interleave, which may still be sound. Two indices that meet can be shifted
        # until one is 0 on the first axis where they differ, and both are 0 before it.
        rest = self.squeezed().raw(1 << 62)  # only the addresses are compared
        while rest.ndim:
            if share_memory(rest[:1], rest[1:]):
                return True
            rest = rest[0, ...]
        return False


def share_memory(x: np.ndarray[Any, Any], y: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(x, y, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def aligned_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int = 64
) -> np.ndarray[Any, Any]:
    memory = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # quicker than `memory.ctypes`
    return np.ndarray(shape, dtype, memory, -start % alignment)
