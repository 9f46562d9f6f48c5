"""Axes as sizes and strides, and merging those that one stride can walk."""

from collections.abc import Iterable
from typing import NamedTuple


class Dim(NamedTuple):
    """An axis that several tensors share."""

    size: int
    strides: tuple[int, ...]  # in each of them

    def continues(self, inner: "Dim") -> bool:
        """Whether, in every tensor, one step along it is a whole run of `inner`."""
        return self.strides == tuple([stride * inner.size for stride in inner.strides])


def merge(dims: Iterable[Dim], any_order: bool = False) -> list[Dim]:
    """The same elements on the fewest axes, given and returned from the innermost.

    Only neighbours merge, unless the order in which elements are visited does not matter.
    """
    merged: list[Dim] = []
    for dim in dims:
        if dim.size == 1:
            continue
        for i in range(len(merged))[0 if any_order else -1 :]:
            if dim.continues(merged[i]):
                merged[i] = Dim(merged[i].size * dim.size, merged[i].strides)
                break
        else:
            merged.append(dim)
    return merged


# An axis that no one stride walks, as the sizes and strides of its parts, from the outermost.
Digits = tuple[tuple[int, int], ...]


def digits_of(parts: Iterable[tuple[int, int]]) -> Digits:
    """One tensor's axis in the fewest parts, which is at least one."""
    dims = merge([Dim(size, (stride,)) for size, stride in parts][::-1])
    if any(not dim.size for dim in dims):
        return ((0, 0),)
    return tuple((size, stride) for size, (stride,) in reversed(dims)) or ((1, 0),)
