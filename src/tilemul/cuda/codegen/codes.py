"""A tile of quantised weights for one step along K: its levels, and its groups' fields."""

import struct
from typing import NamedTuple

from ...core.dtypes import FLOAT8_E4M3, FLOAT32, INT8, DType
from ...jit.convert import convert, element_of
from ...jit.ir import U8, U32, Value
from ..weights import Planes
from .source import Source


class Codes(NamedTuple):
    levels: Value
    dtype: DType  # of the levels
    scale: Value
    zero: Value | None
    offset: Value | None

    def values(self, source: Source) -> Value:
        """In float32, as `core.formats.values` has them."""
        weights = convert(source, self.levels, self.dtype, FLOAT32)
        weights = (weights if self.zero is None else weights - self.zero) * self.scale
        return weights if self.offset is None else weights + self.offset


def codes_of(source: Source, planes: Planes, depth: int) -> Codes:
    """From `k` on, within one cell, of the columns `channel`."""
    scheme = planes.weights.scheme
    assert scheme
    levels, dtype = _levels_of(source, planes, depth)
    scale = _field_of(source, planes, "scales")
    zero, offset = (
        _field_of(source, planes, name) if scheme.has(name) else None
        for name in ("zero_points", "offsets")
    )
    return Codes(levels, dtype, scale, zero, offset)


def _levels_of(source: Source, planes: Planes, depth: int) -> tuple[Value, DType]:
    scheme, per_byte = planes.weights.scheme, 2 if planes.weights.bits == 4 else 1
    assert scheme
    format = scheme.format
    codes_at, columns = source.pointer("codes", U8, 1), source.size("b_columns", planes.columns)
    skip = f"k % {planes.cell} // {per_byte}" if depth < planes.cell else 0
    source(
        "corner = k + tl.zeros((1, 1), tl.int32)",
        f"cell = (k // {planes.cell}).to(tl.int64) * {columns} + channel.T",
        f"byte = cell * {planes.cell_bytes} + {skip}",
        f"byte += tl.arange(0, {depth // per_byte})[None, :]",
        f"stored = tl.load({codes_at} + byte, n_in.T & (corner < K), 0)",
    )
    split = "tl.interleave(stored & 15, stored >> 4)" if per_byte == 2 else "stored"
    codes = source.value(U8, f"{split}.T")
    if format.is_float:
        return codes, FLOAT8_E4M3
    if format.table:  # its sixteen bytes are four words, from which a code selects
        words = struct.unpack("<4I", struct.pack("16b", *format.table))
        wide = codes.to(U32)
        low, high = ((wide & 4).equals(0).select(wide.like(words[i]), words[i + 1]) for i in (0, 2))
        return ((wide < 8).select(low, high) >> ((wide & 3) << 3)).to(element_of(INT8)), INT8
    middle = 0 if scheme.has("offsets") else format.middle
    return (codes - middle).view(element_of(INT8)), INT8


def _field_of(source: Source, planes: Planes, name: str) -> Value:
    assert planes.weights.scheme
    fields = dict(planes.weights.scheme.fields)
    element = element_of(fields[name])
    start = source.pointer(name, element, 1, planes.offsets[1 + list(fields).index(name)])
    k = "corner" if planes.has_whole_groups else "down_k"
    group = f"({k} // {source.size('group', planes.weights.group)}).to(tl.int64)"
    load = f"tl.load({start} + {group} * b_columns + channel, n_in & ({k} < K), 0)"
    value = convert(source, source.value(element, load), fields[name], FLOAT32)
    if f"{name}_factors" in fields:
        return value * _field_of(source, planes, f"{name}_factors")
    return value
