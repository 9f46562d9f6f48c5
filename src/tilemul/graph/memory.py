"""A program's intermediate tensors: their places in one arena, and the arenas themselves."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.counting import round_up
from ..core.layout import aligned_empty
from ..cpu.target.caches import CACHE_LINE

_MOST_KEPT_BYTES = 256 << 20


@dataclass(eq=False, slots=True)
class Buffer:
    size: int
    first: int  # the launch that writes it
    last: int = 0  # the last that uses it
    offset: int = 0
    over: tuple["Buffer", ...] = ()  # which that launch could overwrite, if it is their last


def place(buffers: Sequence[Buffer]) -> int:
    """Gives each, in order of birth, the lowest place that is free then. Returns the arena's size.

    One that can overwrite another takes its place, which is in the cache already.
    """
    live: list[tuple[int, int, int]] = []  # start, end and last launch
    most = 0
    for buffer in buffers:
        live = [x for x in live if x[2] >= buffer.first]
        size, start = round_up(buffer.size, CACHE_LINE), 0
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = max(start, end)
        for old in buffer.over:
            if old.last == buffer.first:
                start = old.offset
                break
        buffer.offset, most = start, max(most, start + size)
        insort(live, (start, start + size, buffer.last))
    return most


class Arena(NamedTuple):
    """Kept between calls, since the system would have to clear new pages for each."""

    memory: Any
    size: int

    @staticmethod
    def take(size: int) -> "Arena":
        try:
            if (arena := _spare.pop()).size >= size:
                return arena
            del arena
        except IndexError:
            pass
        return Arena(aligned_empty((size,), np.dtype(np.uint8)), size)

    def give_back(self) -> None:
        if self.size + sum(x.size for x in _spare.copy()) <= _MOST_KEPT_BYTES:
            _spare.append(self)


_spare: list[Arena] = []
