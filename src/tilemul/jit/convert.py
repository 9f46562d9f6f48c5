"""Converting vectors between element types, with one rounding and no call to a runtime library."""

import math
from typing import Protocol

from ..core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
)
from .elementary import rounded
from .ir import F16, F32, F64, I16, I32, I64, U16, U32, Type, Value

# Bits of fraction, the exponent's bias, and the code for overflow: infinity, if there is one.
_NARROW = {
    FLOAT16: (10, 15, 0x7C00),
    FLOAT8_E5M2: (2, 15, 0x7C),
    FLOAT8_E4M3: (3, 7, 0x7E),
}
E4M3_AS_FLOAT16 = 256  # e4m3's bits, moved to float16's places, are this many times too small


class Target(Protocol):
    @property
    def converts_float16(self) -> bool: ...


def element_of(dtype: DType) -> Type:
    """How a type is held in registers. Bools and floats under 32 bits are held as their bits."""
    plain = dtype.kind in "iu" or dtype.size >= 4
    return Type(dtype.kind if plain else "u", 8 * dtype.size)


def convert(target: Target, x: Value, old: DType, new: DType) -> Value:
    """Floats round to nearest even, and saturate in an integer type; integers wrap."""
    if old == BOOL:  # any byte but 0 is true
        x = x.differs(0).to(x.type)
    if old == new:
        return x
    if new.kind == "c":
        x = x if old.kind == "c" else convert(target, x, old, new.part)
        return (x.conjugate() if old.is_conjugated != new.is_conjugated else x).to(element_of(new))
    if old.is_float and old.size < 4:
        x, old = _from_narrow(target, x, old), FLOAT32
    if new == BOOL:
        return x.differs(0).to(element_of(BOOL))
    if new.is_float and new.size < 4:
        x = x.to(F32) if old == FLOAT32 or old.size < 4 else _round_to_odd(x.to(F64))
        return _to_narrow(target, x, new)
    if old.is_float and not new.is_float:
        return _saturate(x if new.size < 4 else convert(target, x, old, FLOAT64), new)
    return x.to(element_of(new))


def e4m3_over_256(target: Target, x: Value) -> Value:
    """For values that are not NaN."""
    return _from_float16(target, ((x.to(Type("i", 8)).to(I16) << 7) & 0xBF80).to(U16))


def nearest_whole(x: Value) -> Value:
    """As requantisation rounds: ties go to even, and NaN to 0."""
    return rounded(x.equals(x).select(x, 0))


def requantised(x: Value, new: DType, offset: Value | None = None) -> Value:
    """Rounded, moved by `offset`, a 32-bit integer, and saturated, for a type of under 32 bits."""
    fraction, whole = (23, I32) if x.type.bits == 32 else (52, I64)
    # Adding this leaves the nearest integer in the low bits, and keeps larger values larger.
    shift, least = x.like(1.5 * 2.0**fraction), -(2.0**20)
    low, high = new.limits
    if offset is None and not low:  # NaN then falls to the lower bound, with no step of its own
        return ((x > 0).select(x, 0).at_most(high) + shift).view(whole).to(element_of(new))
    x = x.equals(x).select((x > least).select(x, least), 0)
    start = shift.view(whole) if offset is None else shift.view(whole) - offset.to(whole)
    moved = (x + shift).view(whole) - start
    return moved.intrinsic("smax", low).intrinsic("smin", high).to(element_of(new))


def _saturate(x: Value, new: DType) -> Value:
    if new.size < 4:
        return requantised(x, new)
    low, high = new.limits
    whole = nearest_whole(x)
    if new.size < 8:
        return whole.at_least(low).at_most(high).to(I64 if high >> 31 else I32).to(element_of(new))
    # No double is the greatest 64-bit integer, so that end is chosen after converting.
    too_great = whole >= high + 1
    return too_great.select(high, too_great.select(0, whole.at_least(low)).to(element_of(new)))


def _round_to_odd(x: Value) -> Value:
    """To float32, such that rounding it again is as if the float64 were rounded once."""
    near = x.to(F32)
    back = near.to(F64)
    toward_zero = near.view(U32) - (abs(back) > abs(x)).to(U32)
    return (toward_zero | back.differs(x).to(U32)).view(F32)


def _from_narrow(target: Target, x: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (x.to(U32) << 16).view(F32)
    if dtype == FLOAT8_E4M3:
        return (x & 0x7F).equals(0x7F).select(math.nan, e4m3_over_256(target, x) * E4M3_AS_FLOAT16)
    return _from_float16(target, x if dtype == FLOAT16 else x.to(U16) << 8)


def _from_float16(target: Target, x: Value) -> Value:
    if target.converts_float16:
        return x.view(F16).to(F32)
    sign, size = (x.to(I32) & 0x8000) << 16, x.to(I32) & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), 112 << 23)
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    return ((size < 0x400).select(subnormal, normal) | sign).view(F32)


def _to_narrow(target: Target, x: Value, dtype: DType) -> Value:
    if dtype == FLOAT16 and target.converts_float16:
        return x.to(F16).view(U16)
    if dtype == BFLOAT16:  # which has float32's own sign and range
        rounded_bits = _shifted_to_even(x.view(U32), 16)
        return x.equals(x).select(rounded_bits, 0x7FFF).to(U16)
    fraction, bias, largest = _NARROW[dtype]
    size, sign = abs(x), 1 << 8 * dtype.size - 1
    code = _shifted_to_even(size.view(I32) - (127 - bias << 23), 23 - fraction)
    # In a sum with this, the last place is the narrow type's least value.
    shift = size.like(2.0 ** (24 - bias - fraction))
    subnormal = (size + shift).view(I32) - shift.view(I32)
    code = (size < 2.0 ** (1 - bias)).select(subnormal, code.at_most(largest))
    code = x.equals(x).select(code, sign - 1)
    return (code | ((x.view(I32) >> 31) & sign)).to(element_of(dtype))


def _shifted_to_even(bits: Value, places: int) -> Value:
    return (bits + (((bits >> places) & 1) + ((1 << places - 1) - 1))) >> places
