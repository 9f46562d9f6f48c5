"""Quantised formats as data, and the portable form of their weights.

A weight is `(level - zero_point) * scale` or `level * scale + offset`, in float32. The portable
form is a dict of arrays: "codes" `(K, N)` in bytes, and for each of the scheme's fields one number
for each group along K, `(ceil(K / group), N)`. Each device derives its own layout from that.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from .dldevice import DLDevice
from .dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT8, DType, as_dtype

Array = np.ndarray[Any, Any]
Parts = dict[str, Array]


class Format(NamedTuple):
    name: str
    bits: int
    table: tuple[int, ...] = ()  # each code's level; by default the code less `middle`
    group: int | None = None  # the only one that it can have, if so

    @property
    def is_float(self) -> bool:
        """Whether a code is a float's bits, and so has no integer level."""
        return self.name == FLOAT8_E4M3.name

    @property
    def middle(self) -> int:
        """The power of two that, added to every level, makes none negative."""
        return 1 << (-min(self.table) - 1).bit_length() if self.table else 1 << self.bits - 1


FORMATS = {
    format.name: format
    for format in (
        Format("int8", 8),
        Format("int4", 4),
        Format("float8_e4m3fn", 8),
        # Twice e2m1's values, which makes them whole; its scales are halved to match.
        Format("mxfp4", 4, (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)),
        # The rest come only from GGUF files.
        Format("q4_1", 4),
        Format("q4_k", 4),
        *(Format(name, 5, group=32) for name in ("q5_0", "q5_1", "q5_k")),
        Format("q6_k", 6, group=16),
        Format(
            "iq4_nl", 4, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
        ),
    )
}

# A factor multiplies the field that it is named after. With "offsets", a level is the code itself.
_FIELD_TYPES = {
    "scales": (FLOAT32, BFLOAT16, FLOAT16),
    "scales_factors": (INT8,),
    "zero_points": (FLOAT32, FLOAT16),
    "offsets": (FLOAT16,),
    "offsets_factors": (INT8,),
}
_LARGEST_SCALED_MIDDLE = float(np.finfo(np.float32).max)


class Scheme(NamedTuple):
    """A format, and the fields that these weights have for each group."""

    format: Format
    fields: tuple[tuple[str, DType], ...]

    @classmethod
    def of(cls, format: Format, parts: Parts) -> "Scheme":
        """Raises ValueError for fields that no kernel reads."""
        types = {name: as_dtype(x.dtype, name) for name, x in parts.items() if name != "codes"}
        for name, dtype in types.items():
            if (
                dtype not in _FIELD_TYPES.get(name, ())
                or name.removesuffix("_factors") not in types
            ):
                raise ValueError(f"{format.name} has no {name!r} of {dtype.name}")
        shifts = len(types.keys() & {"zero_points", "offsets"})
        if "scales" not in types or shifts > (not format.is_float and not format.table):
            raise ValueError(f"{format.name} cannot have the fields {sorted(types)}")
        return cls(format, tuple((name, types[name]) for name in _FIELD_TYPES if name in types))

    def has(self, name: str) -> bool:
        return name in dict(self.fields)

    @property
    def limits_pairs(self) -> bool:
        """Whether it is what int8 weights in short groups are quantised to."""
        return self.format.name == "int8" and self.fields == (("scales", BFLOAT16),)


class Weights(NamedTuple):
    """What a `Packed` holds, whichever device lays it out."""

    k: int
    n: int
    dtype: DType  # of plain values; bytes, for a scheme
    formatted: bool  # whether its type was asked for, which changes a product's type
    scheme: Scheme | None = None
    group: int = 0  # along K, if there are scales
    filter: tuple[int, ...] = ()  # its own shape, if the matrix is a `Window`'s filter
    # Whether vpmaddubsw cannot saturate on them: plain int8 values all lie from -64 to 64, and the
    # levels of a scheme with `limits_pairs` add up, two by two along K, to at most 128 in size.
    reduced_range: bool = False
    stack: tuple[int, ...] = ()  # the number of such matrices, if they lie one after another

    @property
    def shape(self) -> tuple[int, ...]:
        return self.filter or (*self.stack, self.k, self.n)

    @property
    def bits(self) -> int:
        return self.scheme.format.bits if self.scheme else 8 * self.dtype.size

    @property
    def format(self) -> str | None:
        if self.scheme:
            return self.scheme.format.name
        return self.dtype.name if self.formatted else None


class Packing(Protocol):
    """A back end's own layout for some weights. It is hashable."""

    @property
    def weights(self) -> Weights: ...
    @property
    def device(self) -> DLDevice: ...
    @property
    def nbytes(self) -> int: ...


def check_scales(format: Format, parts: Parts) -> None:
    """Kernels multiply a scale by the format's middle, which must not overflow."""
    sizes = abs(_field(parts, "scales"))
    if ((sizes > _LARGEST_SCALED_MIDDLE / format.middle) & (sizes < np.inf)).any():
        raise ValueError(f"scales reach {np.nanmax(sizes):.3g}, too large for {format.name}")


def values(format: Format, group: int, parts: Parts) -> Array:
    """The weights, as float32 (K, N)."""
    codes = parts["codes"]
    rows = np.arange(len(codes)) // group
    levels: Array
    if format.is_float:
        levels = np.arange(256, dtype=np.uint8).view(FLOAT8_E4M3.to_numpy())
    else:
        levels = np.array(format.table or np.arange(256) - format.middle * ("offsets" not in parts))
    weights: Array = levels.astype(np.float32)[codes]
    if "zero_points" in parts:
        weights -= _field(parts, "zero_points")[rows]
    weights *= _field(parts, "scales")[rows]
    if "offsets" in parts:
        weights += _field(parts, "offsets")[rows]
    return weights


def _field(parts: Parts, name: str) -> Array:
    return parts[name].astype(np.float32) * parts.get(f"{name}_factors", np.int8(1))


def code_rows(bits: int, k: int) -> int:
    """How many rows of bytes `squeeze` makes of `k` rows of codes."""
    return k if bits == 8 else (k + 1) // 2 + (bits - 4) * ((k + 7) // 8)


def squeeze(codes: Array, bits: int) -> Array:
    """As saved: two rows of low nibbles to a row of bytes, then a plane for each higher bit."""
    if bits == 8:
        return codes
    nibbles = codes[0::2] & 15
    nibbles[: len(codes) // 2] |= codes[1::2] << 4
    planes = (np.packbits(codes >> bit & 1, 0, "little") for bit in range(4, bits))
    return np.concatenate([nibbles, *planes])


def expand(squeezed: Array, bits: int, k: int) -> Array:
    if bits == 8:
        return squeezed
    codes, half, eighth = np.empty((k, squeezed.shape[1]), np.uint8), (k + 1) // 2, (k + 7) // 8
    codes[0::2], codes[1::2] = squeezed[:half] & 15, squeezed[: k // 2] >> 4
    for i in range(bits - 4):
        plane = squeezed[half + i * eighth : half + (i + 1) * eighth]
        codes |= np.unpackbits(plane, 0, k, "little") << 4 + i
    return codes
