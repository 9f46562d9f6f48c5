"""Converting vectors between element types, with one rounding and no call to a runtime library."""

from ...core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from ...jit.ir import F16, F32, F64, I32, I64, U16, U32, Value
from ..isa import Isa
from .elementary import rounded
from .memory import element_of


def convert(isa: Isa, x: Value, old: DType, new: DType) -> Value:
    """Floats round to nearest even, and saturate in an integer type; integers wrap."""
    if old == BOOL:  # any byte but 0 is true
        x = x.differs(0).to(x.type)
    if old == new:
        return x
    if old in (FLOAT16, BFLOAT16):
        x, old = _from_float16(isa, x) if old == FLOAT16 else _from_bfloat16(x), FLOAT32
    if new == BOOL:
        return x.differs(0).to(element_of(BOOL))
    if new in (FLOAT16, BFLOAT16):
        x = x.to(F32) if old == FLOAT32 or old.size < 4 else _round_to_odd(x.to(F64))
        return _to_float16(isa, x) if new == FLOAT16 else _to_bfloat16(x)
    if old.is_float and not new.is_float:
        return _saturate(x if new.size < 4 else convert(isa, x, old, FLOAT64), new)
    return x.to(element_of(new))


def _saturate(x: Value, new: DType) -> Value:
    low, high = new.limits
    whole = rounded(x.equals(x).select(x, 0))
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


def _from_bfloat16(x: Value) -> Value:
    return (x.to(U32) << 16).view(F32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.view(U32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.equals(x).select(nearest, 0x7FC0).to(U16)


def _from_float16(isa: Isa, x: Value) -> Value:
    if isa.converts_float16:
        return x.view(F16).to(F32)
    sign, size = (x.to(I32) & 0x8000) << 16, x.to(I32) & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), 112 << 23)
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    return ((size < 0x400).select(subnormal, normal) | sign).view(F32)


def _to_float16(isa: Isa, x: Value) -> Value:
    if isa.converts_float16:
        return x.to(F16).view(U16)
    size = abs(x)
    bits = size.view(I32)
    normal = ((bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13).at_most(0x7C00)
    subnormal = (size + 0.5).view(I32) & 0x7FF  # 0.5's last place is float16's least value
    finite = (size < 2.0**-14).select(subnormal, normal)
    return (x.equals(x).select(finite, 0x7E00) | ((x.view(I32) >> 16) & 0x8000)).to(U16)
