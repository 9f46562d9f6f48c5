"""Rounding weights to a format's codes and scales.

Each quantiser takes float32 `(groups, group, columns)`, which it may overwrite, with each group's
least and greatest value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.counting import ceil_div
from ..core.dtypes import BFLOAT16, FLOAT8_E4M3
from ..core.formats import FORMATS, Array, Format, Parts

INT8_GROUP = 128  # activations are scaled as often, so these scales take no more time
LEAST_SCALE = np.float32(2.0**-126)  # smaller ones are slow on many CPUs, and cannot be inverted
_GREATEST_SCALE = np.float32(2.0**120)  # that pairs may ask for, which `check_scales` still allows
# e2m1's code for a size, by its doubled level in halves: midway between two levels is a whole half.
_E2M1_CODES = np.searchsorted([1, 3, 5, 7, 10, 14, 20], np.arange(32), "right").astype(np.uint8)
_E2M1_LEVELS = np.array(FORMATS["mxfp4"].table, np.float32)


def quantise(format: Format, group: int, weights: Array) -> Parts:
    """Raises ValueError if a weight is not finite."""
    k, n = weights.shape
    groups = ceil_div(k, group)
    x = np.empty((groups * group, n), np.float32)
    with np.errstate(all="ignore"):  # the caller's settings are not about this arithmetic
        x[:k], x[k:] = weights, 0
        x = x.reshape(groups, group, n)
        low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            raise ValueError("it holds NaN, infinity or a value too large for float32")
        codes, scales = QUANTISERS[format.name](x, low, high)
    return {"codes": codes.reshape(groups * group, n)[:k], "scales": scales[:, 0]}


def _int8(x: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """In a short group, neighbours' sum is scaled to 127 too, which costs little accuracy there.
    `Weights.reduced_range` says what it gains."""
    scales = np.maximum(np.maximum(high, -low) / 127, LEAST_SCALE)
    if x.shape[1] <= INT8_GROUP:
        pairs = abs(x[:, :-1:2] + x[:, 1::2]).max(1, keepdims=True, initial=0)
        scales = np.maximum(scales, np.minimum(pairs / 127, _GREATEST_SCALE))
        scales = ((scales.view(np.uint32) + 0xFFFF) >> 16).astype(np.uint16)  # rounded up
        scales = scales.view(BFLOAT16.to_numpy())
    x *= 1 / scales.astype(np.float32)
    return _byte_codes(np.rint(x, out=x)), scales


def _int4(x: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The value farthest from 0 gets the code -8, and least squares then refit the scale."""
    first = np.where(high > -low, high, low) / -8
    first[abs(first) < LEAST_SCALE] = LEAST_SCALE
    x *= 1 / first
    levels = np.minimum(np.rint(x), 7)
    along, squares = (np.einsum("gkn,gkn->gn", levels, y)[:, None] for y in (x, levels))
    scales = first * np.where(squares > 0, along / squares, 1)
    return _nibble_codes(levels), scales.astype(BFLOAT16.to_numpy())


def _float8(x: Array, low: Array, high: Array) -> tuple[Array, Array]:
    scales = np.maximum(np.maximum(high, -low) / 448, LEAST_SCALE)
    x *= 1 / scales
    return _float8_codes(x), scales


def _mxfp4(x: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The power of two that puts the largest size between the levels 7 and 14; 12 is the last."""
    _, exponents = np.frexp(np.maximum(high, -low) / 14)
    scales = np.maximum(np.ldexp(np.float32(1), exponents), LEAST_SCALE)
    x *= 1 / scales
    return _e2m1_codes(x), scales.astype(BFLOAT16.to_numpy())


def _byte_codes(levels: Array) -> Array:
    return levels.astype(np.int8).view(np.uint8) ^ 128


def _nibble_codes(levels: Array) -> Array:
    return (levels.astype(np.int8) + 8).view(np.uint8)


def _float8_codes(x: Array) -> Array:
    return x.astype(FLOAT8_E4M3.to_numpy()).view(np.uint8)


def _e2m1_codes(x: Array) -> Array:
    codes: Array = _E2M1_CODES.take(np.minimum(abs(x) * 2, 31).astype(np.uint8), mode="clip")
    codes |= (x < 0).view(np.uint8) << 3
    return codes


def _nearest_float8(x: Array) -> Array:
    return np.clip(x, -448, 448).astype(FLOAT8_E4M3.to_numpy()).astype(np.float32)


def _nearest_whole(least: int, greatest: int) -> Callable[[Array], Array]:
    def nearest(x: Array) -> Array:
        levels: Array = np.rint(x)
        return levels.clip(least, greatest, out=levels)

    return nearest


class Rounding(NamedTuple):
    """For values that have been divided by any scale."""

    nearest: Callable[[Array], Array]  # their levels, as float32
    codes: Callable[[Array], Array]  # of levels


ROUNDINGS = {
    "int8": Rounding(_nearest_whole(-127, 127), _byte_codes),
    "int4": Rounding(_nearest_whole(-8, 7), _nibble_codes),
    "float8_e4m3fn": Rounding(_nearest_float8, _float8_codes),
    "mxfp4": Rounding(lambda x: _E2M1_LEVELS.take(_e2m1_codes(x)), _e2m1_codes),
}

QUANTISERS: dict[str, Callable[[Array, Array, Array], tuple[Array, Array]]] = {
    "int8": _int8,
    "int4": _int4,
    "float8_e4m3fn": _float8,
    "mxfp4": _mxfp4,
}
