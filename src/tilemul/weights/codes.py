"""Checking the matrices, formats, groups and codes that a user gives to be packed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.counting import ceil_div
from ..core.dtypes import as_dtype
from ..core.formats import FORMATS, Array, Format, Parts
from ..core.stores import as_integer
from .transfer import on_host

FOUR_BIT_GROUP = 32


def portable(
    codes: Any, format: Any, scales: Any, zero_points: Any, group: int | None
) -> tuple[Format, int, tuple[int, int], Callable[[slice], Parts]]:
    """The format, group and shape, and a function that gives a run of columns' portable form."""
    chosen, codes = FORMATS[format_name(format, ("int8", "int4"))], as_matrix(codes, "codes")
    if codes.dtype.kind not in "iu":
        raise TypeError(f"codes must be integers, not {codes.dtype.name}")
    (k, n), middle = codes.shape, chosen.middle
    least = 0 if codes.dtype.kind == "u" else -middle
    if codes.size and not least <= codes.min() <= codes.max() < least + 2 * middle:
        raise ValueError(f"codes of {chosen.name} must be from {least} to {least + 2 * middle - 1}")

    fields = {"scales": on_host(scales, "scales")[0]}
    if group is None and chosen.bits == 4 and fields["scales"].size > n:
        group = FOUR_BIT_GROUP
    size = group_size(group, k)
    if zero_points is not None or least == 0:
        given = np.zeros(n) if zero_points is None else zero_points
        fields["zero_points"] = on_host(given, "zero_points")[0]
    fields = {name: _per_group(x, name, ceil_div(k, size), n, size) for name, x in fields.items()}
    if "zero_points" in fields:  # unsigned codes are kept as signed ones
        fields["zero_points"] = fields["zero_points"] - (least + middle)
        if not fields["zero_points"].any():
            del fields["zero_points"]
    fields = {name: _narrowest(x) for name, x in fields.items()}

    def columns(run: slice) -> Parts:
        parts = {name: x[:, run] for name, x in fields.items()}
        return {**parts, "codes": codes[:, run].astype(np.uint8) + np.uint8(-least)}

    return chosen, size, (k, n), columns


def format_name(format: Any, allowed: tuple[str, ...]) -> str:
    try:
        name = format if isinstance(format, str) else as_dtype(format, "format").name
    except TypeError:
        name = str(format)
    if name not in allowed:
        raise ValueError(f"format is {format!r}; use one of {', '.join(allowed)}")
    return str(name)


def as_matrix(x: Any, name: str) -> Array:
    matrix = on_host(x, name)[0]
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix (K, N), and has shape {matrix.shape}")
    return matrix


def group_size(group: Any, k: int) -> int:
    if group is not None and as_integer(group, "group") < 1:
        raise ValueError(f"group must be at least 1, not {group}")
    return max(1, k if group is None else min(int(group), k))


def _per_group(x: Array, name: str, groups: int, n: int, group: int) -> Array:
    if x.shape not in ((), (1,), (n,), (1, n), (groups, n)):
        raise ValueError(
            f"{name} has shape {x.shape}; with a group of {group} it needs {(n,)} or {(groups, n)}"
        )
    if x.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not {x.dtype.name}")
    with np.errstate(over="ignore"):
        x = x.astype(np.float32)
    if not np.isfinite(x).all():
        raise ValueError(f"{name} must be finite in float32")
    return np.broadcast_to(x, (groups, n))


def _narrowest(x: Array) -> Array:
    with np.errstate(all="ignore"):
        half = x.astype(np.float16)
    return half if (half == x).all() else x
