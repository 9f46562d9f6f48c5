"""What is needed to run one call as several, on pieces of its NumPy arrays."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..core.expression import Expression
from ..core.formats import Array
from ..cpu.runtime import pool
from ..interop import tensors
from . import zero_points
from .tracing import Recording

Found = tuple[Array, Array]  # a search's values and indices
_MOST_HELD = 1 << 14  # scores that wait to be merged, unless k asks for more


class Job(NamedTuple):
    """What a piece needs besides its arrays. It pickles."""

    expression: Expression
    names: tuple[str, ...]
    out_dtype: str
    precision: str | None
    tasks: int = 1

    @property
    def threads(self) -> int:
        """Tasks run side by side, so each takes only its share of a worker's threads."""
        return max(1, pool.get_num_threads() // self.tasks)

    def steps(self, inputs: Iterable[Any]) -> Recording:
        read = zip(*map(tensors.read_input, inputs, self.names), strict=True)
        return Recording(self.expression, self.names, *read)

    def corrected_steps(self, a: Any, b: Any, a_zero: Any, b_zero: Any, *inputs: Any) -> Recording:
        if a_zero is None and b_zero is None:
            return self.steps(inputs)
        corrections = zero_points.corrections(a, b, a_zero, b_zero, zero_points.exact_product)
        return self.steps(inputs).corrected(corrections)


def cut(x: Any, axis: int, index: Any) -> Any:
    """Part of an input along a negative axis, unless it broadcasts there."""
    if getattr(x, "ndim", 0) < -axis or x.shape[axis] == 1:
        return x
    return x[(..., index, *[slice(None)] * (-1 - axis))]


def best_first(values: Array, indices: Array, largest: bool) -> Array:
    """The order of each row. Ties keep theirs, and last come NaN and then the empty places."""
    keys = values if not largest else -values if values.dtype.kind == "f" else ~values
    return np.lexsort((keys, indices < 0))


def merged(runs: Iterable[Found], k: int, largest: bool) -> Found:
    """The best of some runs of columns, which come in order. There is at least one."""
    held, width = list[Found](), 0
    for run in runs:
        held.append(run)
        width += run[0].shape[-1]
        if width >= 2 * k and width * math.prod(run[0].shape[:-1]) > _MOST_HELD:
            held, width = [_best_of(held, k, largest)], k
    return _best_of(held, k, largest)


def _best_of(runs: list[Found], k: int, largest: bool) -> Found:
    if len(runs) == 1:
        return runs[0]
    values, indices = (np.concatenate(x, -1) for x in zip(*runs, strict=True))
    order = best_first(values, indices, largest)[..., :k]
    return np.take_along_axis(values, order, -1), np.take_along_axis(indices, order, -1)


def renumbered(found: Found, columns: slice | Array) -> Found:
    """From indices among those columns to indices among all."""
    values, indices = found
    among_all = indices + columns.start if isinstance(columns, slice) else columns[indices]
    return values, np.where(indices < 0, -1, among_all)


def runs_of(count: int, length: int) -> list[slice]:
    length = max(1, length)
    return [slice(first, min(first + length, count)) for first in range(0, count, length)]
