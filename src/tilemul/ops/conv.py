"""`conv2d` and `conv1d`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..dispatch.lowering.convolution import convolution
from ..dispatch.lowering.reordering import TensorReordering
from ..dispatch.shortcuts import dispatch
from ..dispatch.zero_points import of_convolution
from ..interop.tensors import as_indexable
from ..weights.packed import Packed

_DOCUMENTATION = """Computes what `torch.nn.functional.{name}` does, then `matmul`'s epilogue.

    Args:
        x: Images in `layout`, with or without a batch axis, and with any strides.
        w: A filter {filter} in every layout, or one from `pack_filter`.
        stride, dilation: A number, or one for each axis.
        padding: A number, one for each axis, (before, after) for each axis, "valid" or "same".
        layout: {layouts}. It is that of `x`, `residual` and the result.
        reordering: With `INT8x32`, `w` and `bias` come as its `apply` gives them.
        x_zero_point, w_zero_point: Taken off 8-bit integers. Padding counts as `x_zero_point`.
        scale, bias: With one axis they are for each filter, as is `w_zero_point`.
        precision: As for `matmul`. Any value permits Winograd's method for 3 x 3 filters.

    The other arguments are `matmul`'s.
    """


def _for_axes(axes: int, usual_layout: str, **words: str) -> Callable[..., Any]:
    name = f"conv{axes}d"

    def convolve(
        x: Any,
        w: Any,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        layout: str = usual_layout,
        reordering: TensorReordering = TensorReordering.NONE,
        x_zero_point: Any = None,
        w_zero_point: Any = None,
        out: Any = None,
        out_dtype: Any = None,
        scale: Any = None,
        bias: Any = None,
        residual: Any = None,
        activation: str | None = None,
        epilogue: Callable[[Any], Any] | None = None,
        precision: str | None = None,
        out_zero_point: Any = None,
    ) -> Any:
        options = convolution(axes, stride, padding, dilation, groups, layout, reordering, name)
        if options.reordering and type(w) is not Packed:
            w = as_indexable(w)
            w = w.reshape(-1).reshape(w.shape)  # its order is that of a contiguous tensor
            bias = _in_plain_order(options.reordering, bias)
        return dispatch(
            of_convolution, options, x, w, out, out_dtype, scale, bias, residual,
            activation, epilogue, precision, x_zero_point, w_zero_point, out_zero_point,
        )  # fmt: skip

    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = _DOCUMENTATION.format(name=name, **words)
    return convolve


conv1d = _for_axes(1, "NCW", filter="(O, I/groups, W)", layouts='"NCW" or "NWC"')
conv2d = _for_axes(
    2, "NCHW", filter="(O, I/groups, H, W)", layouts='"NCHW", "NHWC" or "NCHW_VECT_C"'
)


def _in_plain_order(reordering: TensorReordering, bias: Any) -> Any:
    """A reordered bias may have cuDNN's own shape, (1, O, 1, 1)."""
    shape = tuple(np.shape(bias))
    if math.prod(shape) == 1:
        return bias
    if math.prod(shape) not in shape:
        raise ValueError(
            f"bias has shape {shape}, and a reordered one has one value for each filter"
        )
    return reordering.undo(as_indexable(bias).reshape(-1))
