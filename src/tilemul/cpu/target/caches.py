"""Facts of caches and pages that hold on every CPU. `system.caches` has this one's sizes."""

from ...core.counting import ceil_div

CACHE_LINE = 64
PAGE = 4096  # the smallest on any system
STREAMS = 8  # lines to read side by side: the ways of a cache, so they cannot collide
BYTES_A_CYCLE = 20  # that a core reads from the cache that it shares
FAR = 8  # times the level-2 cache: data of that size is worth fetching ahead


def padded(size: int) -> int:
    """An odd number of cache lines: rows at that stride spread over all the cache's sets."""
    lines = ceil_div(size, CACHE_LINE)
    return (lines | 1 if lines > 8 else lines) * CACHE_LINE
