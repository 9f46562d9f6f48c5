"""`topk`: the best of each row of a product, which is never stored."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.stores import as_integer
from ..dispatch import search
from ..dispatch.call import perform_search
from ..dispatch.zero_points import read_steps
from ..interop.dynamo import untraced
from ..interop.numpy import is_lazy
from ..interop.tensors import read_input
from ..system import NO_FORK


@untraced
def topk(
    a: Any,
    b: Any,
    k: int,
    *,
    metric: str = "dot",
    where: Any = None,
    largest: bool | None = None,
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

    Args:
        b: Also a list of matrices or `Packed`s, which counts as their concatenation along N.
        metric: "dot", "cosine", or "l2" for squared distances. The last two rank as float64 would.
        where: Bools that broadcast against the scores. A column is never returned where they are
            false; places left over have the index -1 and the worst value of their type.
        largest: By default true, except for "l2".
    """
    if as_integer(k, "k") < 0:
        raise ValueError(f"k must not be negative, and is {k}")
    if not (isinstance(metric, str) and metric in search.METRICS):
        raise ValueError(f"metric is {metric!r}; use one of {', '.join(search.METRICS)}")
    largest = metric != "l2" if largest is None else largest
    if not isinstance(largest, bool | np.bool_):
        raise TypeError(f"largest must be True or False, not {largest!r}")
    if metric != "dot" and not (a_zero_point is b_zero_point is None):
        raise TypeError(f"a_zero_point and b_zero_point are for the metric 'dot', not {metric!r}")
    wanted = search.Wanted(int(k), bool(largest), metric, where is not None)
    parts = search.parts_of(b)
    given = scale, bias, residual, activation, epilogue, a_zero_point, b_zero_point
    if is_lazy(a) or any(map(is_lazy, parts or [b])):
        with NO_FORK:
            from ..dispatch import lazy

        return lazy.topk(wanted, a, b, where, out_dtype, precision, *given)
    if parts or not search.is_one_search(wanted, a, b):
        return search.topk(wanted, a, b, where, out_dtype, precision, *given)
    steps = wanted.completed(read_steps(a, b, *given), where, read_input)
    return perform_search(wanted.operation, a, b, out_dtype, precision, steps)
