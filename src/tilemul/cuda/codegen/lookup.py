"""The kernel that decodes chosen columns of packed weights, as an embedding's lookup does."""

from ...core.counting import ceil_div
from ...jit.ir import I64, Type
from ..weights import Planes
from .codes import codes_of
from .source import Kernel, Source

_COLUMNS, _DEPTH = 16, 128  # of a tile


def generate_lookup(planes: Planes, count: int) -> Kernel:
    """Slot 0 has `count` indices, 1 the weights, and 2 gets each chosen column as a row.

    A negative index counts from the end. One that is out of range reads nothing.
    """
    source, held = Source(aligned=False), planes.weights
    word = min(held.dtype.size, 8)  # plain values are only moved, in words that Triton has
    k = held.k * held.dtype.size // word
    depth = min(planes.cell, _DEPTH) if held.scheme else _DEPTH
    source(
        f"tile, steps = tl.program_id(0).to(tl.int64), tl.cdiv({source.size('K', k)}, {depth})",
        f"k, n = tile % steps * {depth}, tile // steps * {_COLUMNS}",
        f"down_k, n = k + tl.arange(0, {depth})[:, None], n + tl.arange(0, {_COLUMNS})[None, :]",
        f"there = n < {source.size('count', count, hint=False)}",
        f"channel = tl.load({source.pointer('indices', I64, 0)} + n, there, 0)",
        f"channel = tl.where(channel < 0, channel + {source.size('N', held.n, False)}, channel)",
        "n_in = there & (channel >= 0) & (channel < N)",
    )
    if held.scheme:
        values = codes_of(source, planes, depth).values(source)
    else:
        element, pitch = Type("u", 8 * word), source.stride("pitch", planes.cell_bytes // word)
        place = f"{source.pointer('weights', element, 1)} + channel * {pitch} + down_k"
        values = source.value(element, f"tl.load({place}, n_in & (down_k < K), 0)")
    rows = source.pointer("rows", values.type, 2)
    source(f"tl.store({rows} + n * K + down_k, {values}, there & (down_k < K))")
    return source.kernel(ceil_div(k, depth) * ceil_div(count, _COLUMNS), 4)
