"""`pack`: a matrix, as it is or rounded to a format, becomes a `Packed`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.dtypes import UINT8, DType
from ..core.formats import FORMATS, Array, Scheme, Weights
from ..core.problem import Matrices
from ..core.stores import as_integer
from ..interop.dynamo import untraced
from ..interop.tensors import array_layout
from . import packed
from .calibrate import Calibration, Inputs, calibrated
from .codes import FOUR_BIT_GROUP, format_name, group_size
from .packed import PLAIN_FORMATS, Packed
from .quantise import INT8_GROUP, QUANTISERS, quantise
from .transfer import home_of, on_host

PACK_FORMATS = (*PLAIN_FORMATS, *QUANTISERS)


@untraced
def pack(
    b: Any, format: Any = None, *, group: int | None = None, activations: Any = None
) -> Packed:
    """Copies the (K, N) matrix `b`, or a stack of them, into the layout that kernels read fastest.

    Pass a linear layer's weight as `weight.T`. No gradient reaches `b`. A CUDA tensor is packed
    on the host, and the result goes to its device.

    Args:
        format: None keeps the values as they are. "bfloat16" and "float16" round them. "int8",
            "int4", "float8_e4m3fn" and "mxfp4" quantise them, with scales.
        group: How many values along K share a scale. By default 32 for the 4-bit formats, 128
            for "int8", and the whole column for float8.
        activations: Typical rows (..., K) that will be multiplied by it. It is then quantised for
            the least error in those products, and not in its own values.
    """
    values = on_host(b, "b")[0]
    if values.ndim not in (2, 3):
        raise ValueError(f"b must be a matrix (K, N) or a stack (E, K, N), not {values.shape}")
    calibration = _calibration(activations, values.shape[-2], format)
    if values.ndim == 2:
        return _matrix(values, format, group, calibration).to(home_of(b))
    stack = packed.stacked(len(values), lambda i: _matrix(values[i], format, group, calibration))
    return stack.to(home_of(b))


def _calibration(activations: Any, k: int, format: Any) -> Calibration | None:
    """`accelerate` has one ready."""
    if activations is None or type(activations) is Calibration:
        return activations
    if format is None or format_name(format, PACK_FORMATS) not in QUANTISERS:
        raise ValueError(f"activations is for formats with scales, and {format!r} has none")
    x = on_host(activations, "activations")[0]
    if x.shape[-1:] != (k,):
        raise ValueError(f"activations must have the shape (rows, {k}), as b's K, not {x.shape}")
    if x.dtype.kind == "c":
        raise TypeError(f"activations must be real, not {x.dtype.name}")
    return Inputs.of(x).calibration()


def _matrix(
    matrix: Array, format: Any, group: int | None, calibration: Calibration | None
) -> Packed:
    layout = array_layout(matrix, "b")
    held = describe(matrix.shape, layout.dtype, format, group)
    return _packed(held, Matrices.of(layout), matrix, lambda run: matrix[:, run], "b", calibration)


@untraced
def pack_filter(w: Any, format: Any = None, *, groups: int = 1, group: int | None = None) -> Packed:
    """Packs a filter (O, I/groups, H, W) for `conv2d`, or (O, I/groups, W) for `conv1d`.

    `format` and `group` are as for `pack`; each output channel is a column.
    """
    return calibrated_filter(w, format, groups, group, None)


def calibrated_filter(
    w: Any, format: Any, groups: int, group: int | None, calibration: Calibration | None
) -> Packed:
    filters, device = on_host(w, "w")
    if filters.ndim not in (3, 4):
        raise ValueError(f"w must be a filter (O, I, H, W) or (O, I, W), not {filters.shape}")
    if as_integer(groups, "groups") < 1 or len(filters) % groups:
        raise ValueError(f"w has {len(filters)} filters, which do not divide into {groups} groups")
    layout = array_layout(filters, "w")
    held = describe((math.prod(filters.shape[1:]), len(filters)), layout.dtype, format, group)

    def columns(run: slice) -> Array:
        return filters[run].T.reshape(held.k, len(filters[run]))

    weights = _packed(held, Matrices.of_filter(layout), filters, columns, "w", calibration)
    return packed.as_filter(weights, filters.shape).to(device)


def _packed(
    held: Weights,
    matrix: Matrices,
    data: Array,
    columns: Callable[[slice], Array],
    name: str,
    calibration: Calibration | None,
) -> Packed:
    if not (scheme := held.scheme):
        try:
            return packed.from_memory(held, matrix, data)
        except OverflowError:
            raise ValueError(
                f"{name} has a value too large for the format {held.format!r}"
            ) from None
    try:
        shape = held.k, held.n
        if calibration and held.n:
            parts = calibrated(scheme, held.group, shape, columns, calibration)
            return packed.quantised(
                scheme.format,
                held.group,
                shape,
                lambda run: {x: y[:, run] for x, y in parts.items()},
            )
        return packed.quantised(
            scheme.format,
            held.group,
            shape,
            lambda run: quantise(scheme.format, held.group, columns(run)),
        )
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantised: {error}") from None


def describe(shape: tuple[int, ...], dtype: DType, format: Any, group: int | None) -> Weights:
    """What `pack` makes of a matrix of this shape and type."""
    (k, n), name = shape, None if format is None else format_name(format, PACK_FORMATS)
    if name and dtype.kind == "c":
        raise TypeError(f"{dtype.name} weights can only be packed as they are, with no format")
    if name not in QUANTISERS:
        if group is not None:
            raise ValueError(
                f"group is for formats with scales, and {name or dtype.name!r} has none"
            )
        return Weights(k, n, PLAIN_FORMATS.get(name or "", dtype), name is not None)
    chosen = FORMATS[name]
    usual = {"int8": INT8_GROUP}.get(name, FOUR_BIT_GROUP if chosen.bits == 4 else None)
    size = group_size(usual if group is None else group, k)
    scheme = Scheme.of(chosen, quantise(chosen, size, np.zeros((1, 0), np.float32)))
    return Weights(k, n, UINT8, True, scheme, size, reduced_range=scheme.limits_pairs)
