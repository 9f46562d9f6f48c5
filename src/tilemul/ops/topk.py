"""`topk`: the best of each row of a product, which is never stored."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.stores import as_integer
from ..dispatch.call import perform_search
from ..dispatch.lowering.search import searching
from ..dispatch.zero_points import read_steps
from ..interop.numpy import is_lazy


def topk(
    a: Any,
    b: Any,
    k: int,
    *,
    largest: bool = True,
    out_dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    precision: str | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
) -> tuple[Any, Any]:
    """The `k` best of each row of `matmul(a, b, ...)`, best first, as values and int64 indices.

    Pass a corpus of shape (N, K) as `corpus.T`; it is read where it lies. Float scores are at least
    float32. Ties go to the lower index, and NaN ranks last.
    """
    if as_integer(k, "k") < 0:
        raise ValueError(f"k must not be negative, and is {k}")
    if not isinstance(largest, bool | np.bool_):
        raise TypeError(f"largest must be True or False, not {largest!r}")
    search = searching(int(k), bool(largest))
    given = scale, bias, residual, activation, epilogue, a_zero_point, b_zero_point
    if is_lazy(a) or is_lazy(b):
        from ..dispatch import lazy

        return lazy.topk(search, a, b, out_dtype, precision, *given)
    return perform_search(search, a, b, out_dtype, precision, read_steps(a, b, *given))
