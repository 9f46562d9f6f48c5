"""`einsum` and `tensordot`."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from ..core.dtypes import BOOL, DType, as_dtype
from ..core.stores import OutputStore, as_integer
from ..dispatch.call import delivered
from ..dispatch.chains import last_pair
from ..dispatch.lowering import notation
from ..dispatch.lowering.contraction import contraction
from ..dispatch.reduction import simplified
from ..dispatch.shortcuts import dispatch
from ..interop.dynamo import untraced
from ..interop.tensors import is_jax, read_input


@untraced
def einsum(
    *operands: Any,
    optimize: Any = True,
    out: Any = None,
    out_dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    precision: str | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
) -> Any:
    """`einsum(subscripts, *operands)` in NumPy's notation, with `matmul`'s types and keywords.

    NumPy's other form, `einsum(a, labels, b, labels, ...[, labels])`, is taken too. The keywords
    apply to the final result, whose axes may lie in memory in another order, as NumPy's and
    PyTorch's do. Zero points are scalars, and are for two operands.

    Args:
        optimize: The order in which three or more operands meet: True lets `opt_einsum` choose,
            and False is from left to right. Its strategies' names and its paths are taken too.
    """
    if len(operands) < 2:
        raise TypeError("einsum takes subscripts and at least one operand")
    if isinstance(operands[0], str):
        subscripts, tensors = operands[0], operands[1:]
    else:
        count = len(operands) // 2
        subscripts = notation.subscripts_of(*operands[1::2], *operands[2 * count :], count=count)
        tensors = operands[: 2 * count : 2]
    if len(tensors) == 2:
        a, b = tensors
    elif a_zero_point is b_zero_point is None:
        named = (scale, "scale"), (bias, "bias"), (residual, "residual")
        inputs = [_type_of(x, name) for x, name in named if x is not None]
        asked = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
        asked = asked if out is None else _type_of(out, "out")
        counts = bool(inputs or activation or epilogue) or asked not in (None, BOOL)
        subscripts, a, b, narrow = last_pair(subscripts, tensors, optimize, precision, counts)
        if not asked and all(x.kind != "c" for x in inputs):
            out_dtype = narrow
    else:
        raise TypeError(f"a_zero_point and b_zero_point are for two operands, not {len(tensors)}")
    result = dispatch(
        simplified, contraction(subscripts, "einsum"), a, b, out, out_dtype, scale, bias, residual,
        activation, epilogue, precision, a_zero_point, b_zero_point, out_zero_point,
    )  # fmt: skip
    if out is None and a is not tensors[0] and type(a) is np.ndarray and is_jax(tensors[0]):
        return delivered(result, _type_of(result, "the result"), tensors[0])
    return result


def _type_of(x: Any, name: str) -> DType:
    return as_dtype(read_input(x.tensor if type(x) is OutputStore else x, name)[0][1], name)


@untraced
def tensordot(a: Any, b: Any, axes: Any = 2, **as_matmul: Any) -> Any:
    """Sums over a's last `axes` axes and b's first, or over a pair of lists of axes, as
    `numpy.tensordot` does. It takes `einsum`'s keywords."""
    left, right = tuple(np.shape(a)), tuple(np.shape(b))
    if isinstance(axes, int | np.integer):
        if not 0 <= axes <= min(len(left), len(right)):
            raise ValueError(f"axes is {axes}, and a and b have the shapes {left} and {right}")
        axes = range(-axes, 0), range(axes)
    if not isinstance(axes, Collection) or len(axes) != 2:
        raise TypeError(f"axes must be a number, or a pair for a and b, not {axes!r}")
    ours, theirs = map(_summed_axes, axes, (left, right), "ab")
    if [left[i] for i in ours] != [right[i] for i in theirs]:
        raise ValueError(f"axes {ours} of a's {left} do not match axes {theirs} of b's {right}")
    labels = dict(zip(theirs, ours, strict=True))
    second = [labels.get(i, len(left) + i) for i in range(len(right))]
    return einsum(a, range(len(left)), b, second, **as_matmul)  # whose other labels are in order


def _summed_axes(given: Any, shape: tuple[int, ...], name: str) -> list[int]:
    axes = [as_integer(x, "axes") for x in (given if isinstance(given, Iterable) else [given])]
    places = [x % len(shape) for x in axes if -len(shape) <= x < len(shape)]
    if len(set(places)) != len(axes):
        raise ValueError(f"axes has {axes} for {name}, which are not distinct axes of {shape}")
    return places
