"""`matmul` and `topk` on Dask arrays, as graphs of the same calls on their chunks."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache, partial, reduce
from typing import Any

import dask
import dask.array as da
import numpy as np

from ..core.expression import Expression
from ..core.formats import Array, Weights
from ..core.layout import Layout
from ..core.promotion import Arithmetic
from ..interop import tensors
from ..interop.library import Tensor
from ..interop.numpy import is_lazy
from ..weights.packed import Packed
from . import search, zero_points
from .call import check_offset, perform
from .lowering.operation import Lowering, Operation
from .lowering.product import MATMUL, Product, ProductLowering
from .lowering.search import Search
from .pieces import Job, best_first
from .statement import stated
from .tracing import Recording, record

# An argument and the names of its axes, or None if it is no Dask array.
_Argument = tuple[Any, Any]
_LONG_K = 1 << 31  # stands for an unknown K, so that integer sums get a type that is wide enough


def matmul(a: Any, b: Any, out: Any, out_dtype: Any, precision: Any, *given: Any) -> Any:
    """`given` are `read_steps`'s arguments, from `scale` on."""
    if out is not None:
        raise TypeError("out cannot be given with a Dask array, whose product is lazy")
    graph = _Graph(MATMUL, a, b, out_dtype, precision, *given)
    types, job, axes = graph.types, graph.job, graph.axes
    if len(graph.sizes["k"]) == 1:
        product = partial(_product, job)
        return graph.visible(graph.blockwise(product, axes, graph.arguments, job.out_dtype))

    # The partial sums stay wide, and the epilogue waits for all of them.
    wide = job._replace(expression=Expression(), names=(), out_dtype=types.acc.name)
    parts = graph.blockwise(partial(_part, wide), [*axes, "k"], graph.operands, wide.out_dtype, k=1)
    meta = parts._meta[..., 0:0].sum(-1)
    sums = da.reduction(parts, _same, _added, -1, dtype=parts.dtype, concatenate=False, meta=meta)
    if job.expression.is_empty and types.acc == types.result:
        return graph.visible(sums)
    finish, arguments = partial(_with_epilogue, job, types), [(sums, axes), *graph.inputs]
    return graph.visible(graph.blockwise(finish, axes, arguments, job.out_dtype))


def topk(
    wanted: search.Wanted, a: Any, b: Any, where: Any, out_dtype: Any, precision: Any, *given: Any
) -> tuple[Any, Any]:
    if parts := search.parts_of(b):
        if Packed in map(type, parts):
            raise TypeError("b is a list with a Packed in it, which Dask cannot join")
        b = da.concatenate([_lazy(part, "b") for part in parts], -1)
    complete = partial(wanted.completed, where=where, read=_read_lazily)
    graph = _Graph(wanted.operation, a, b, out_dtype, precision, *given, complete=complete)
    job = graph.job._replace(out_dtype=wanted.ranked_in(graph.types.result))
    # Each entry knows how many columns it was chosen from, since chunks' sizes may be unknown.
    entry = np.dtype([("value", job.out_dtype), ("index", "i8"), ("among", "i8")])
    best = partial(_best, job, wanted, entry)
    found = graph.blockwise(best, graph.axes, graph.arguments, entry)
    found = da.reduction(
        found,
        _same,
        partial(_all_merged, wanted.k, wanted.largest),
        axis=-1,
        keepdims=True,
        dtype=entry,
        combine=partial(_merged, wanted.k, wanted.largest),
        concatenate=False,
        output_size=wanted.k,
        meta=found._meta,
    )
    values = found["value"].astype(graph.job.out_dtype)
    return graph.visible(values), graph.visible(found["index"])


class _Graph:
    """A call that has been checked, with its tensors as Dask arrays on named axes."""

    def __init__(
        self,
        operation: Operation,
        a: Any,
        b: Any,
        out_dtype: Any,
        precision: Any,
        scale: Any,
        bias: Any,
        residual: Any,
        activation: Any,
        epilogue: Any,
        a_zero: Any,
        b_zero: Any,
        out_zero: Any = None,
        *,
        complete: Callable[[Recording], Recording] = lambda steps: steps,
    ) -> None:
        offset = zero_points.out_offset(_computed(out_zero, "out_zero_point"))
        steps = record(scale, bias, residual, activation, epilogue, offset, _read_lazily)
        steps = checked = complete(steps)
        self.whole_n = type(b) is Packed  # packed weights cannot be cut
        a, b = _lazy(a, "a"), b if self.whole_n else _lazy(b, "b")
        zeros = [_computed(a_zero, "a_zero_point"), _computed(b_zero, "b_zero_point")]
        columns = operation.k if isinstance(operation, Search) else 0
        left, right = _stand_ins(a, b, zeros, steps.data, columns)
        if a_zero is not None or b_zero is not None:
            checked = steps.corrected(
                zero_points.corrections(left, right, zeros[0], zeros[1], None)
            )
        statement = stated(operation, left, right, None, out_dtype, precision, checked)
        assert isinstance(statement.lowering, ProductLowering)
        self.shape, self.types = statement.lowering, statement.problem.types
        check_offset(steps, self.types.result)

        batch = [f"batch{i}" for i in range(len(self.shape.batch))]
        self.axes = [*batch, "m", "n"]
        a = a if self.shape.has_rows else a[None]
        if self.whole_n:
            a, b = _whole(a, -1), (dask.delayed(b, traverse=False), None)
        else:
            b = b if self.shape.has_columns else b[:, None]
            a, b = (_whole(a, -1), _whole(b, -2)) if isinstance(operation, Search) else (a, b)
            b = b, [*batch, "k", "n"][-b.ndim :]
        self.arguments: list[_Argument] = [(a, [*batch, "m", "k"][-a.ndim :]), b]
        for zero, axes in zip(zeros, (["m", "column"], ["n"]), strict=True):
            is_scalar = zero is None or zero.size == 1
            self.arguments.append((zero, None) if is_scalar else (_lazy(zero, ""), axes))
        self.arguments += map(self._input, steps.data)
        self._align()
        self.operands, self.inputs = self.arguments[:4], self.arguments[4:]  # with zero points
        tasks = math.prod(map(len, self.sizes.values()))
        self.job = Job(steps.expression, steps.names, self.types.result.name, precision, tasks)

    def _input(self, x: Any) -> _Argument:
        if not np.ndim(x) and not is_lazy(x):
            return x, None
        x = x if is_lazy(x) else _lazy(x, "")  # `_read_lazily` has checked it
        x = x[(None,) * (len(self.shape.visible) - x.ndim)]
        x = x if self.shape.has_columns else x[..., None]
        return x if self.shape.has_rows else x[..., None, :], self.axes

    def _align(self) -> None:
        """Gives each axis the same chunks in every argument, which are its `sizes`."""
        unknown = {axis for x in self.arguments for axis in _unknown_axes(*x)}
        whole = {axis for axis in unknown if not self._pairs_up(axis)}
        whole |= {"n"} if self.whole_n else set()
        apart = []  # Dask aligns the known axes, and must not take the others for one and the same
        for place, (x, axes) in enumerate(self.arguments):
            for axis in sorted(whole.intersection(axes or ())):
                x = _joined(x, axes.index(axis))
            apart += [x, axes and [(axis, place) if axis in unknown else axis for axis in axes]]
        aligned = da.core.unify_chunks(*apart, warn=False)[1]
        self.arguments = [(x, axes) for x, (_, axes) in zip(aligned, self.arguments, strict=True)]
        self.sizes = {"n": (self.shape.n,)} if self.whole_n else {}
        for x, axes in self.arguments:
            for axis, chunks in zip(axes, x.chunks, strict=True) if axes else ():
                if self.sizes.get(axis, (1,)) == (1,):
                    self.sizes[axis] = chunks

    def _pairs_up(self, axis: str) -> bool:
        """Whether tasks can take an unknown axis chunk by chunk, as they can if every array that
        has it was filtered alike. Otherwise it is joined, and the task compares the sizes."""
        counts = set()
        for x, axes in self.arguments:
            if axis in _unknown_axes(x, axes):
                counts.add(x.numblocks[axes.index(axis)])
            elif axis in (axes or ()) and (x.shape[axes.index(axis)] != 1 or axis == "k"):
                return False
        return len(counts) == 1 and any(axis in _unknown_axes(*x) for x in self.arguments[:2])

    def blockwise(
        self, function: Any, axes: list[str], arguments: list[_Argument], dtype: Any, **sizes: int
    ) -> Any:
        paired = [
            [(i, x[1].index(axis)) for i, x in enumerate(arguments) if axis in _unknown_axes(*x)]
            for axis in axes
            if len(self.sizes[axis]) > 1
        ]
        return da.blockwise(
            partial(_if_alike, function, [places for places in paired if len(places) > 1]),
            axes,
            *(part for argument in arguments for part in argument),
            token="tilemul",
            new_axes={"n": self.shape.n} if self.whole_n else None,
            adjust_chunks={axis: self.sizes[axis] for axis in axes} | sizes,
            align_arrays=False,
            concatenate=True,
            meta=np.empty((0,) * len(axes), dtype),
        )

    def visible(self, result: Any) -> Any:
        rows = slice(None) if self.shape.has_rows else 0
        columns = slice(None) if self.shape.has_columns else 0
        return result[..., rows, columns]


def _unknown_axes(x: Any, axes: list[str] | None) -> list[str]:
    return [axis for i, axis in enumerate(axes or ()) if math.isnan(x.shape[i])]


def _stand_ins(a: Any, b: Any, zeros: list[Any], inputs: Iterable[Any], columns: int) -> list[Any]:
    """The operands as the call is checked with them. An unknown size is taken to be the one that
    another argument has there, or else one that passes: there are at least `columns` of N."""
    batch, m, n = range(max(len(a.shape), len(b.shape)) - 2), len(a.shape) > 1, len(b.shape) > 1
    operands = [(a, [*batch, "m", "k"]), (b, [*batch, "k", *["n"] * n])]
    others = [(x, [*batch, *["m"] * m, *["n"] * n]) for x in inputs]
    others += zip(zeros, (["m", "column"], ["n"]), strict=True)
    sizes: dict[object, int] = {"k": _LONG_K, "n": max(1, columns)}
    for x, axes in reversed(operands + others):
        for size, axis in zip(np.shape(x)[::-1], axes[::-1], strict=False):
            if not math.isnan(size) and (size != 1 or axis == "k"):
                sizes[axis] = size
    return [_stand_in(x, [sizes.get(axis, 1) for axis in axes]) for x, axes in operands]


def _stand_in(x: Any, guesses: list[int]) -> Any:
    """Has the shape and type of a Dask array, and no memory. `guesses` are for its last axes."""
    if not is_lazy(x):
        return x
    shape = [guesses[i] if math.isnan(size) else size for i, size in enumerate(x.shape, -x.ndim)]
    return np.broadcast_to(np.zeros((), x.dtype), shape)


def _read_lazily(x: Any, name: str) -> Tensor:
    """The data is the value itself, which each task reads again."""
    if type(x) not in (int, float):
        x = _lazy(x, name) if is_lazy(x) else tensors.as_numpy(x, name)
    return tensors.read_input(_stand_in(x, [1] * np.ndim(x)), name)[0], x, None


def _lazy(x: Any, name: str) -> Any:
    """With plain arrays as chunks. Each is checked first, since joining chunks drops a mask, and
    what Dask says of their type is a guess."""
    if not is_lazy(x):
        return da.from_array(tensors.as_numpy(x, name), -1, name=False)
    read, axes = partial(tensors.as_numpy, name=name), range(x.ndim)
    meta = np.empty((0,) * x.ndim, x.dtype)
    x = da.blockwise(read, axes, x, axes, token="tilemul-read", align_arrays=False, meta=meta)
    # A filter leaves empty chunks, and Dask broadcasts an axis only if it is in one.
    return reduce(_joined, [axis for axis in axes if x.shape[axis] <= 1], x)


def _computed(x: Any, name: str) -> Any:
    if x is None:
        return None
    return tensors.as_numpy(_lazy(x, name).compute() if is_lazy(x) else x, name)


def _whole(x: Any, axis: int) -> Any:
    """With that axis in one chunk, and the others cut to make up for it where Dask can do that."""
    if x.numblocks[axis] == 1 or math.isnan(x.size) or not x.size:
        return _joined(x, axis % x.ndim)
    return x.rechunk({**dict.fromkeys(range(x.ndim), "auto"), axis % x.ndim: -1})


def _joined(x: Any, axis: int) -> Any:
    """With that axis in one chunk, also if its size is unknown, which `rechunk` refuses."""
    if x.numblocks[axis] == 1:
        return x
    axes = list(range(x.ndim))
    return da.blockwise(
        *(_same, [x.ndim if i == axis else i for i in axes], x, axes),
        new_axes={x.ndim: x.shape[axis]},
        align_arrays=False,
        concatenate=True,
        meta=x._meta,
    )


def _if_alike(function: Any, paired: list[list[tuple[int, int]]], *chunks: Any) -> Any:
    """Each of `paired` has the chunks and axes that must agree: a size of 1 must not broadcast."""
    for places in paired:
        if len(sizes := {chunks[i].shape[axis] for i, axis in places}) > 1:
            raise ValueError(
                f"Dask chunks of unknown size were paired, and have the sizes {sorted(sizes)}; "
                "call the arrays' compute_chunk_sizes()"
            )
    return function(*chunks)


def _product(job: Job, a: Any, b: Any, *rest: Any) -> Any:
    steps = job.corrected_steps(a, b, *rest)
    return perform(MATMUL, a, b, None, job.out_dtype, job.precision, steps, job.threads)[1]


def _part(job: Job, *operands: Any) -> Any:
    return _product(job, *operands)[..., None]


def _same(x: Array, **_: Any) -> Array:
    return x


def _added(parts: Any, keepdims: bool, **_: Any) -> Any:
    total = reduce(operator.add, parts if isinstance(parts, list) else [parts])
    return total if keepdims else total[..., 0]


class _EpilogueOnly(Product):
    """A product with K = 0 and the whole call's types, which takes the sums as a correction."""

    def __init__(self, types: Arithmetic) -> None:
        self.name, self.types = "matmul", types

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        shape = ProductLowering(a, b)
        shape.arithmetic = lambda *_: self.types  # type: ignore[method-assign]
        return shape


_epilogue_only = lru_cache(256)(_EpilogueOnly)


def _with_epilogue(job: Job, types: Arithmetic, sums: Array, *inputs: Any) -> Any:
    steps = job.steps(inputs).corrected([("the sums", sums, -1)])
    dtype = types.acc.name if types.acc.kind in "fc" else "int32"
    a, b = np.empty((*sums.shape[:-1], 0), dtype), np.empty((0, sums.shape[-1]), dtype)
    return perform(_epilogue_only(types), a, b, None, job.out_dtype, None, steps, job.threads)[1]


def _best(job: Job, wanted: search.Wanted, entry: Any, a: Any, b: Any, *rest: Any) -> Array:
    values, indices = search.best(job, wanted, a, b, *rest)
    found = np.empty(values.shape, entry)
    found["value"], found["index"], found["among"] = values, indices, b.shape[-1]
    return found


def _merged(k: int, largest: bool, parts: Any, **_: Any) -> Array:
    """`parts` are of neighbouring runs of columns, in order. Each counts from its own first."""
    parts = parts if isinstance(parts, list) else [parts]
    found = np.concatenate(parts, -1)
    widths = [part["among"].max(initial=0) for part in parts]
    firsts = np.repeat(np.cumsum([0, *widths[:-1]]), [x.shape[-1] for x in parts])
    found["index"] += firsts * (found["index"] >= 0)
    found["among"] = sum(widths)
    order = best_first(found["value"], found["index"], largest)
    return np.take_along_axis(found, order[..., :k], -1)


def _all_merged(k: int, largest: bool, parts: Any, computing_meta: bool = False, **_: Any) -> Array:
    found = _merged(k, largest, parts)
    if found.shape[-1] < k and not computing_meta:
        raise ValueError(f"k is {k}, and b has only {found.shape[-1]} columns")
    return found
