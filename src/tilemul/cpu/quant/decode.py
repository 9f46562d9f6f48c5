"""Decoding quantised weights: into registers for a few rows, and scratch for many.

Both give `core.formats.values` exactly, and add products in the plain microkernel's order, so a
row's bits do not depend on which of them runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import DType
from ...jit.convert import element_of
from ...jit.ir import F32, I64, POINTER, Function, Module, Value, Variable
from ..gemm.microkernel import Band, apart
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from .block import BlockReader, QuantBlock

_AHEAD = 3072  # bytes of each panel: enough to cover the latency of memory


class DecodeKernel(NamedTuple):
    """A packer for quantised weights, which decodes them to float panels."""

    qblock: QuantBlock
    dtype: DType

    def generate(self, module: Module, isa: Isa) -> None:
        _generate_packer(module, isa, self)


class DecodingMicrokernel(NamedTuple):
    """In float32. It decodes quantised weights in its registers."""

    qblock: QuantBlock
    rows: int
    vectors: int
    a_step: int | None
    acc: DType
    ragged: bool
    indirect: bool = False

    def generate(self, module: Module, isa: Isa) -> None:
        _generate_microkernel(module, isa, self)


@contextmanager
def blocks_of_k(band: Band, qblock: QuantBlock) -> Iterator[tuple[Value, Value, Value]]:
    """Gives each block of K's first quantisation block, its length, and whether it is continued.

    For few rows a microkernel runs through many blocks, since memory serves long streams best.
    """
    k, length = Variable(band.k.like(0)), band.strides.acc_k
    with band.function.repeat() as leave_if:
        first = k.value
        yield first // qblock.length, (band.k - first).at_most(length), band.continued | first
        k.value = first + length
        leave_if(k.value >= band.k)


def stream_ahead(band: Band, qblock: QuantBlock, b: Value, block: Value) -> Value:
    """The place in a tile's first panel that is read a little after that block, or in the next
    tile's. A CPU's own prefetcher keeps too few lines on their way while the core is busy."""
    block, count = block + ceil_div(_AHEAD, qblock.size), (band.k - 1) // qblock.length + 1
    here = b + block * qblock.size
    return (block < count).select(here, here + (band.strides.b_tile - count * qblock.size))


def fetch(band: Band, start: Value, panels: int, size: int) -> None:
    """So many bytes of each panel, to the nearest cache line."""
    for line in range(0, size - CACHE_LINE // 4, CACHE_LINE):
        for panel in range(panels):
            (start + (band.b_vector * panel + line)).prefetch()


def each_weight(
    isa: Isa,
    qblock: QuantBlock,
    panels: list[Value],
    k: Value,
    use: Callable[[int, Value, Value], None],
    fetch_for: Callable[[Value, Value], None] | None = None,
) -> None:
    """Calls `use(panel, index along K, vector of weights)`, in order along K for each panel.
    Before each eight along K it calls `fetch_for(block, pair)`."""
    function = k.function
    with function.loop(0, (k + (qblock.length - 1)) // qblock.length) as block:
        readers = [
            BlockReader(isa, qblock, panel + block * qblock.size).weights() for panel in panels
        ]
        first = block * qblock.length
        count = (k - first).at_most(qblock.length)
        with function.loop(0, count // 8) as pair:
            if fetch_for:
                fetch_for(block, pair)
            for second in (0, 1):
                for panel, read in enumerate(readers):
                    for i, weights in enumerate(read(pair, second)):
                        use(panel, first + pair * 8 + (4 * second + i), weights)
        with function.loop(count & -8, count) as index:
            for panel, read in enumerate(readers):
                chosen, *others = read(index // 8, index // 4 & 1)
                for i, other in enumerate(others, 1):
                    chosen = (index & 3).equals(i).select(other, chosen)
                use(panel, first + index, chosen)


def _generate_packer(module: Module, isa: Isa, spec: DecodeKernel) -> None:
    """Has a packer's arguments. Each panel makes one panel of float32, or two of float64."""
    function = Function(module, "kernel", I64, POINTER, POINTER, *[I64] * 5)
    source, target, lines, k, source_stride, _, target_stride = function.arguments
    lanes, width = isa.lanes(spec.dtype), spec.qblock.width
    with function.loop(0, (lines + (width - 1)) // width) as panel:
        targets = [
            target + (panel * (width // lanes) + i) * target_stride for i in range(width // lanes)
        ]

        def keep(_: int, index: Value, weights: Value) -> None:
            for i, start in enumerate(targets):
                part = weights.shuffle(range(i * lanes, (i + 1) * lanes))
                (start + index * isa.vector).store(part.to(element_of(spec.dtype)))

        each_weight(isa, spec.qblock, [source + panel * source_stride], k, keep)
    function.give(0)


def _generate_microkernel(module: Module, isa: Isa, spec: DecodingMicrokernel) -> None:
    band = Band(module, isa, spec.acc, spec.indirect)
    qblock, a_step = spec.qblock, spec.a_step or band.a_step
    zero = band.function.constant(0, F32.vector(qblock.width))
    with (
        band.tiles(spec.rows, spec.vectors * qblock.width) as (a_rows, b, acc, _),
        blocks_of_k(band, qblock) as (first, k, continued),
    ):
        totals = [[Variable(zero) for _ in range(spec.vectors)] for _ in a_rows]
        starts = [(row + first * qblock.length * a_step).pinned() for row in a_rows]

        def multiply(panel: int, index: Value, weights: Value) -> None:
            for start, row in zip(starts, totals, strict=True):
                a = (start + index * a_step).load(F32).splat(qblock.width)
                row[panel].value = a.times_plus(weights, row[panel].value).pinned()

        def fetch_for(block: Value, pair: Value) -> None:
            share = qblock.size // qblock.pairs
            ahead = stream_ahead(band, qblock, b, first + block)
            fetch(band, ahead + pair * share, spec.vectors, share)

        panels = apart(b + first * qblock.size, band.b_vector, spec.vectors)
        each_weight(isa, qblock, panels, k, multiply, fetch_for)
        band.keep_vectors(acc, [[x.value for x in row] for row in totals], spec.ragged, continued)
