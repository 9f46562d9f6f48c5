"""`pack`: a matrix, as it is or rounded to a format, becomes a `Packed`."""

from typing import Any

from ..core.formats import FORMATS
from ..core.quantise import QUANTISERS, quantise
from . import packed
from .codes import FOUR_BIT_GROUP, as_matrix, format_name, group_size
from .packed import PLAIN_FORMATS, Packed


def pack(b: Any, format: Any = None, *, group: int | None = None) -> Packed:
    """Copies the (K, N) matrix `b` into the layout that the kernels read fastest.

    Pass a linear layer's weight as `weight.T`. No gradient reaches `b`.

    Args:
        format: None keeps the values as they are. "bfloat16" and "float16" round them. "int8",
            "int4", "float8_e4m3fn" and "mxfp4" quantise them, with scales.
        group: How many values along K share a scale. By default 32 for the 4-bit formats, and
            the whole column for the others.
    """
    name = None if format is None else format_name(format, (*PLAIN_FORMATS, *QUANTISERS))
    matrix = as_matrix(b, "b")
    if name not in QUANTISERS:
        if group is not None:
            raise ValueError(f"group is for formats with scales, and {name!r} has none")
        try:
            return packed.plain(matrix, PLAIN_FORMATS.get(name or ""))
        except OverflowError:
            raise ValueError(f"b has a value too large for the format {name!r}") from None

    chosen, (k, n) = FORMATS[name], matrix.shape
    size = group_size(FOUR_BIT_GROUP if group is None and chosen.bits == 4 else group, k)
    try:
        return packed.quantised(
            chosen, size, (k, n), lambda run: quantise(chosen, size, matrix[:, run])
        )
    except ValueError as error:
        raise ValueError(f"b cannot be quantised: {error}") from None
