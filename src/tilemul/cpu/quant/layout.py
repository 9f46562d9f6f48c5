"""Quantised weights as the CPU holds them: [panel][block], so each panel is one long stream.
A panel's last block is cut short where K ends."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from ...core.counting import ceil_div, round_up
from ...core.dtypes import FLOAT32, UINT8
from ...core.formats import Array, Parts, Scheme, Weights
from ...core.layout import aligned_empty
from ...system import NO_FORK
from ..gemm.operands import OperandLayout
from ..gemm.panels import Panels
from ..runtime import pool
from ..target.isa import Isa
from .arrange import arrange
from .block import QuantBlock

_BLOCK_K = 512
_TAIL_UNIT = 32  # the last block's codes end at a multiple of this, as a microkernel's passes do
_LONGEST_BLOCK = 8192  # it is summed as one block
_CHUNK_ELEMENTS = 1 << 18  # as float32, about a level-2 cache
_MOST_ELEMENTS_AT_ONCE = 1 << 22  # over all threads, which bounds the memory that packing needs


@lru_cache(1024)
def panels_for(isa: Isa, weights: Weights) -> Panels:
    k, n, scheme, width = weights.k, weights.n, weights.scheme, isa.lanes(FLOAT32)
    assert scheme
    signed = scheme.limits_pairs and isa.instruction_for_levels(128, True).reduced_range
    qblock = QuantBlock(scheme, width, _block_length(scheme, weights.group, k), signed)
    count = max(1, _BLOCK_K // qblock.length)
    source = OperandLayout(UINT8, "quantised", False, width, 4, qblock)
    unused = max(0, 8 * qblock.pairs - round_up(k % qblock.length or qblock.length, _TAIL_UNIT))
    panel = ceil_div(k, qblock.length) * qblock.size - unused * width * scheme.format.bits // 8
    return Panels(
        weights,
        source,
        count * qblock.length,
        panel,
        count * qblock.size,
        panel * ceil_div(n, width),
    )


def _block_length(scheme: Scheme, group: int, k: int) -> int:
    """Each block repeats its group's fields. Activations are quantised by the block too."""
    longest = QuantBlock.longest_for_integers(scheme.format)
    if scheme.format.group:
        return scheme.format.group
    if group >= k:
        return min(longest // _TAIL_UNIT * _TAIL_UNIT, round_up(max(k, 1), _TAIL_UNIT))
    divisors = [
        length for length in range(1, min(group, _LONGEST_BLOCK) + 1) if group % length == 0
    ]
    if divisors[-1] < min(group, 64):
        raise ValueError(f"a group of {group} has no divisor from 64 to {_LONGEST_BLOCK}")
    for_integers = [x for x in divisors if x % 8 == 0 and min(group, 32) <= x <= longest]
    return max(for_integers or [x for x in divisors if 64 <= x <= _BLOCK_K] or divisors)


def pack(
    isa: Isa, weights: Weights, columns: Callable[[slice], Parts], is_squeezed: bool = False
) -> tuple[Panels, Array]:
    """Lays out the weights whose portable form `columns` gives, a few columns at a time.

    Codes that are squeezed, as in a file, are ready as they lie, so the kernel takes many at once.
    """
    with NO_FORK:
        from concurrent.futures import ThreadPoolExecutor  # slow to import

    panels, shape = panels_for(isa, weights), weights[:2]
    storage = aligned_empty(
        (ceil_div(weights.n, panels.layout.width), panels.panel), np.dtype(np.uint8)
    )
    chunks = list(chunks_of(*shape, 64 if is_squeezed else 1)) if storage.size else []
    limits_pairs = bool(weights.scheme and weights.scheme.limits_pairs)
    size = shape[0] * (chunks[0].stop if chunks else 1)
    threads = min(pool.get_num_threads(), len(chunks), _MOST_ELEMENTS_AT_ONCE // max(size, 1))

    def fill(chunk: slice) -> bool:
        width = panels.layout.width
        part = storage[chunk.start // width : ceil_div(chunk.stop, width)]
        codes = (parts := columns(chunk))["codes"]
        if spare := -codes.shape[1] % width:
            codes = np.pad(codes, ((0, 0), (0, spare)), constant_values=128 * limits_pairs)
        codes = codes if codes.strides[1] == 1 else np.ascontiguousarray(codes)
        most_threads = pool.get_num_threads() if is_squeezed else 1
        is_small = arrange(isa, panels, codes, is_squeezed, part, most_threads)
        _fill_fields(panels, part, parts)  # second, so that all the threads share the page faults
        return is_small

    with ThreadPoolExecutor(max(threads, 1)) as workers:  # NumPy releases the GIL
        small = list(workers.map(fill, chunks) if threads > 1 else map(fill, chunks))
    storage.flags.writeable = False
    return panels_for(isa, weights._replace(reduced_range=limits_pairs and all(small))), storage


def chunks_of(k: int, n: int, times: int = 1) -> Iterator[slice]:
    """Runs of columns, each of whole panels on any CPU, and so many times the usual size."""
    step = round_up(ceil_div(times * _CHUNK_ELEMENTS, max(k, 1)), 16)
    return (slice(first, min(first + step, n)) for first in range(0, n, step))


def _places(qblock: QuantBlock, storage: Array, offset: int, rows: int, size: int) -> list[Array]:
    """Rows of elements of that size, from an offset into each block: as (block, row, panel, column)
    for the whole blocks, and for the last if it is short."""
    count, rest = divmod(storage.shape[1], qblock.size)
    whole = storage[:, : count * qblock.size].reshape(len(storage), count, qblock.size)
    places = []
    for blocks in (whole, storage[:, None, count * qblock.size :])[: 1 + bool(rest)]:
        place = blocks[..., offset : offset + rows * size * qblock.width].view(f"u{size}")
        shape = *place.shape[:2], place.shape[2] // qblock.width, qblock.width
        places.append(place.reshape(shape).transpose(1, 2, 0, 3))
    return places


def _fill_fields(panels: Panels, storage: Array, parts: Parts) -> None:
    qblock, k, n = panels.layout.qblock, panels.weights.k, parts["codes"].shape[1]
    groups = np.arange(0, k, qblock.length) // panels.weights.group
    for name, dtype in qblock.scheme.fields:
        rows = np.zeros((len(groups), 1, len(storage) * qblock.width), f"u{dtype.size}")
        rows[:, 0, :n] = parts[name].astype(dtype.to_numpy(), copy=False).view(rows.dtype)[groups]
        rows = rows.reshape(len(groups), 1, len(storage), qblock.width)
        for place in _places(qblock, storage, qblock.offset(name), 1, dtype.size):
            place[...], rows = rows[: len(place)], rows[len(place) :]


def _from_words(qblock: QuantBlock, steps: Array) -> Array:
    """From (block, word, byte, column) to (block, step, byte, column)."""
    bits, (count, _, _, n) = qblock.scheme.format.bits, steps.shape
    if bits == 8:
        return steps
    low = steps[:, : qblock.pairs]
    codes = np.stack([low & 15, low >> 4], 2).reshape(count, 2 * qblock.pairs, 4, n)
    if bits > 4:
        shifts = np.arange(0, 8, bits - 4, dtype=np.uint8)[:, None, None]
        codes |= (steps[:, -1:] >> shifts & (1 << bits - 4) - 1) << 4
    return codes


def unpack(panels: Panels, storage: Array, columns: Array) -> Parts:
    """The portable form of those columns."""
    qblock, n = panels.layout.qblock, len(columns)
    count = ceil_div(panels.weights.k, qblock.length)
    panel, column = divmod(columns, qblock.width)

    def take(offset: int, rows: int, size: int) -> Array:
        """As (block, rows of the block, column)."""
        taken, first = np.zeros((count, rows, n), f"u{size}"), 0
        for place in _places(qblock, storage, offset, rows, size):
            taken[first : first + len(place), : place.shape[1]] = place[..., panel, column]
            first += len(place)
        return taken

    if qblock.scheme.format.is_float:
        codes = take(qblock.offset("codes"), 8 * qblock.pairs, 1)
    else:
        words = take(qblock.offset("codes"), qblock.words, 4)
        codes = _from_words(qblock, words[..., None].view(np.uint8).swapaxes(2, 3))
    codes = codes.reshape(count, 8 * qblock.pairs, n)[:, : qblock.length]
    codes = codes ^ 128 if qblock.signed else codes
    parts = {"codes": codes.reshape(count * qblock.length, n)[: panels.weights.k]}
    firsts = np.arange(0, panels.weights.k, panels.weights.group) // qblock.length
    for name, dtype in qblock.scheme.fields:
        parts[name] = take(qblock.offset(name), 1, dtype.size)[firsts, 0].view(dtype.to_numpy())
    return parts
