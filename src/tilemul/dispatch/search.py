"""`topk` with a filter, a metric or a corpus in parts, as searches of runs of its columns."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import BOOL, DType, as_dtype
from ..core.formats import Array
from ..interop import tensors
from ..interop.library import SCALARS, Tensor
from ..weights.packed import Packed, columns_of
from . import zero_points
from .call import delivered, perform_search
from .lowering.product import MATMUL
from .lowering.search import Search, searching
from .metrics import Metric, is_worth_sieving
from .pieces import Found, Job, cut, merged, renumbered, runs_of
from .request import check_labels
from .statement import stated
from .tracing import Recording, record

METRICS = ("dot", "cosine", "l2")
_MOST_GATHERED = 1 << 19  # elements
_LEAST_TO_GATHER = 1 << 24  # products, counted as `_worth_gathering` does
_MOST_LENGTHS = 1 << 20  # of columns, that a metric holds at once


class Wanted(NamedTuple):
    k: int
    largest: bool
    metric: str
    is_masked: bool

    @property
    def operation(self) -> Search:
        return searching(self.k, self.largest, is_masked=self.is_masked, metric=self.metric)

    def completed(
        self, steps: Recording, where: Any, read: Callable[[Any, str], Tensor]
    ) -> Recording:
        """Checked, and with `where` as their last input."""
        if "bias" in steps.names and _type_of(steps, "bias") == BOOL:
            raise TypeError("bias is bool, which would only add 1; pass a filter as where")
        if where is None:
            return steps
        steps = steps.reading(where, "where", read)
        if (dtype := _type_of(steps, "where")) != BOOL:
            raise TypeError(f"where must be bool, not {dtype.name}")
        return steps

    def ranked_in(self, result: DType) -> str:
        """The type in which pieces are compared."""
        return result.name if self.metric == "dot" else "float64"


def _type_of(steps: Recording, name: str) -> DType:
    return as_dtype(steps.forms[steps.names.index(name)][1], name)


def parts_of(b: Any) -> list[Any] | None:
    """If it is a list of matrices. Any other list is the nested values of one tensor."""
    is_list = isinstance(b, list | tuple) and any(len(getattr(x, "shape", ())) > 1 for x in b)
    if not is_list:
        return None
    for i, part in enumerate(b):
        if len(shape := tuple(np.shape(part))) != 2 or shape[0] != np.shape(b[0])[0]:
            raise ValueError(f"b[{i}] has shape {shape}; b's parts must be matrices with one K")
    return list(b)


def is_one_search(wanted: Wanted, a: Any, b: Any) -> bool:
    """Whether the operands as they are can go to one kernel, and no other way would save time."""
    if wanted.metric == "dot" and not wanted.is_masked:
        return True
    if type(b) is Packed:
        return False
    left, right = tensors.read(a, "a")[0], tensors.read(b, "b")[0]
    if not left[0].device.is_host or len(right[2]) < 2:
        return False
    queries = math.prod(left[2][-2:-1] if len(right[2]) > 2 else left[2][:-1])
    corpus = tensors.layout_of(right, "b")
    if wanted.is_masked and (queries + 10) * math.prod(corpus.shape) > _LEAST_TO_GATHER:
        return False
    return wanted.metric == "dot" or not is_worth_sieving(queries, corpus, wanted.k)


def topk(
    wanted: Wanted, a: Any, b: Any, where: Any, out_dtype: Any, precision: Any, *given: Any
) -> tuple[Any, Any]:
    """`given` are `read_steps`'s arguments, from `scale` on."""
    scale, bias, residual, activation, epilogue, a_zero, b_zero = given
    steps = record(scale, bias, residual, activation, epilogue, None, _read)
    steps, listed = wanted.completed(steps, where, _read), parts_of(b)
    queries, parts = tensors.as_numpy(a, "a"), [_on_host(x) for x in listed or [b]]
    zeros = [
        None if x is None else tensors.as_numpy(x, name)
        for x, name in ((a_zero, "a_zero_point"), (b_zero, "b_zero_point"))
    ]
    result = _checked(wanted, queries, parts, zeros, out_dtype, precision, steps)
    for part in listed or [b]:
        check_labels(MATMUL, a, part, None, Recording() if listed else steps)

    job = Job(steps.expression, steps.names, wanted.ranked_in(result), precision)
    inputs = [_distinct(x) for x in steps.data]
    if is_vector := queries.ndim == 1:
        queries, inputs = queries[None], [x[..., None, :] if np.ndim(x) else x for x in inputs]
    ends = list(accumulate((part.shape[-1] for part in parts), initial=0))
    runs = (
        renumbered(best(job, wanted, queries, x, *(cut(y, -1, run) for y in zeros + inputs)), run)
        for x, run in zip(parts, map(slice, ends, ends[1:]), strict=True)
    )
    values, indices = (x[..., 0, :] if is_vector else x for x in merged(runs, *wanted[:2]))
    index = tensors.read(a, "a")[0][0].index_type(ends[-1])
    return delivered(values, result, a), delivered(indices, index, a)


def _read(x: Any, name: str) -> Tensor:
    """The data is a number or a NumPy array, which each piece reads again."""
    form = tensors.read_input(x, name)[0]
    return form, x if form[0] is SCALARS else tensors.as_numpy(x, name), x


def _on_host(b: Any) -> Any:
    if type(b) is not Packed:
        return tensors.as_numpy(b, "b")
    if not b.device.is_host:
        raise ValueError(f"b is on the device {b.device}, and is needed on the CPU")
    return b


def _distinct(x: Any) -> Any:
    return tensors.distinct(x) if type(x) is np.ndarray else x


def _checked(wanted: Wanted, a: Array, parts: list[Any], zeros: list[Any], *rest: Any) -> DType:
    """Checks the call as a whole, and gives the scores' type. `rest` starts at `out_dtype`."""
    out_dtype, precision, steps = rest
    types, has_zeros = [], any(x is not None for x in zeros)
    for b in parts:
        if len(parts) > 1:
            shape = b.shape[0], sum(part.shape[1] for part in parts)
            b = np.broadcast_to(np.zeros((), b.dtype), shape)
        terms = zero_points.corrections(a, b, zeros[0], zeros[1], None) if has_zeros else []
        checked = steps.corrected(terms)
        statement = stated(wanted.operation, a, b, None, out_dtype, precision, checked)
        types.append(statement.problem.types.result)
    return max(types, key=lambda x: (x.is_float, x.size, x.kind == "i"))


def best(job: Job, wanted: Wanted, a: Array, b: Any, *inputs: Any) -> Found:
    """For checked arrays, of which a has rows. The zero points lead the inputs. Gives `k` places,
    or as many as b has columns."""
    k, mask = min(wanted.k, b.shape[-1]), inputs[-1] if wanted.is_masked else None
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], k)

    def search(columns: Any, piece: Any) -> Found:
        theirs, count = [cut(x, -1, columns) for x in inputs], min(k, piece.shape[-1])
        if wanted.metric == "dot":
            operation = wanted._replace(k=count).operation
            steps = job.corrected_steps(a, piece, *theirs)
            found = perform_search(
                operation, a, piece, job.out_dtype, job.precision, steps, job.threads
            )
        else:
            metric = Metric(wanted.metric, count, wanted.largest, wanted.is_masked, job)
            found = metric.best(a, piece, theirs[2:])
        return renumbered(found, columns)

    def empty_places() -> Iterator[Found]:
        worst = as_dtype(job.out_dtype, "").worst(wanted.largest)
        yield np.full(shape, worst, job.out_dtype), np.full(shape, -1, np.int64)

    if not math.prod(shape):
        return next(empty_places())
    kept = _worth_gathering(b, mask, math.prod(shape[:-1]))
    if kept is not None:
        tallest = max(math.prod(np.shape(x)[:-1]) for x in (b, *inputs))
        runs = [kept[run] for run in runs_of(len(kept), max(64, _MOST_GATHERED // tallest))]
        each = (search(run, _gathered(b, run, wanted.metric)) for run in runs)
        return merged(chain(each, empty_places() if len(kept) < k else ()), k, wanted.largest)
    if wanted.metric == "dot" or type(b) is Packed:
        return search(slice(0, None), b)
    each = (search(run, b[..., run]) for run in runs_of(b.shape[-1], _MOST_LENGTHS))
    return merged(each, k, wanted.largest)


def _gathered(b: Any, columns: Array, metric: str) -> Any:
    if type(b) is not Packed:
        return b.mT[..., columns, :].mT
    return columns_of(b, columns) if metric == "dot" else b._values(columns)


def _worth_gathering(b: Any, mask: Any, queries: int) -> Array | None:
    """The columns that some query may see, if copying them saves time."""
    if np.shape(mask)[-1:] != b.shape[-1:]:
        return None
    seen = mask.ravel() if mask.size == b.shape[-1] else mask.any(tuple(range(mask.ndim - 1)))
    # A copy costs about as much as so many queries, and reading a column in place as ten.
    if type(b) is Packed:
        copying = 1500 if b.group else 700
    else:
        copying = 40 if b.strides[-2] == b.itemsize else 600
    is_worth = np.count_nonzero(seen) * (queries + 10 + copying) < len(seen) * (queries + 10)
    return np.flatnonzero(seen) if is_worth else None
