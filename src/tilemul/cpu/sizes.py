"""Rules of size and layout that planning and packing share."""

from ..core.dtypes import DType
from .isa import Instruction
from .specs import CACHE_LINE, UNROLL, Source

# Of each row of a: enough to pay for a tile's store, while a strip stays in the level-1 cache.
_BLOCK_BYTES = 2048


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, unit: int) -> int:
    return -(-x // unit) * unit


def even_share(total: int, most: int, unit: int) -> int:
    """The size of the fewest equal pieces of at most about `most`, in whole units."""
    total = max(total, 1)
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit)


def block_of_k(k: int, instruction: Instruction, times: int = 1) -> int:
    most = times * _BLOCK_BYTES // instruction.operand.size
    return even_share(k, most, UNROLL * instruction.depth)


def padded(size: int) -> int:
    """An odd number of cache lines: rows at that stride spread over all the cache's sets."""
    lines = ceil_div(size, CACHE_LINE)
    return (lines | 1 if lines > 8 else lines) * CACHE_LINE


def source_of(
    dtype: DType, swapped: bool, lines: int, line_stride: int, k: int, k_stride: int
) -> Source:
    """Classifies a layout. The stride along an axis of one element says nothing."""
    if lines > 1 and line_stride == dtype.size:
        order = "lines"
    elif k <= 1 or k_stride == dtype.size:
        order = "k"
    else:
        order = "lines" if lines == 1 else "strided"
    return Source(dtype, order, swapped)
