"""`attention`."""

import math
from numbers import Real
from typing import Any

import numpy as np

from ..core.stores import as_integer
from ..dispatch.lowering.attention import attending
from ..dispatch.shortcuts import dispatch
from ..dispatch.zero_points import of_product
from ..interop.tensors import as_numpy


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    precision: str | None = None,
    out: Any = None,
) -> Any:
    """`softmax(softcap * tanh(scale * q @ k.mT / softcap) + mask) @ v`, without storing the scores.

    Args:
        q, k, v: (..., H, M, D), (..., G, N, D) and (..., G, N, E), with any strides. G divides H.
            With two axes there is one head.
        mask: Broadcasts against (..., H, M, N). Bools are true where a key may be seen, and floats
            are added. A key that is hidden has no effect, even if it is NaN.
        causal: Aligns the last query with the last key, and hides later keys.
        window: With `causal`, how many keys a query sees, its own among them.
        scale: By default `D ** -0.5`.
        softcap: Bounds the scores smoothly.
        precision: Any but "tf32" permits rounding the operands to bfloat16.
        out: A writable tensor of the result's shape, (..., H, M, E). It may overlap inputs.
    """
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    if window is not None and (as_integer(window, "window") < 1 or not causal):
        raise ValueError(f"window is {window}, and must be at least 1, with causal=True")
    if softcap is not None and (softcap := _finite(softcap, "softcap")) <= 0:
        raise ValueError(f"softcap must be positive, not {softcap}")
    scale = scale if scale is None else _finite(scale, "scale")
    options = attending(bool(causal), int(window or 0), scale, softcap or 0.0)
    return dispatch(of_product, options, q, k, out, None, v, mask, None, None, None, precision)


def _finite(value: Any, name: str) -> float:
    if not isinstance(value, float | Real):
        array = as_numpy(value, name)  # which refuses what a float would lose, such as a gradient
        if array.shape or array.dtype.kind == "c":
            raise TypeError(f"{name} must be one real number, not {array.dtype} {array.shape}")
        value = float(array)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)
