"""`matmul` and `topk` on Dask arrays, as graphs of the same calls on their chunks."""

import math
import operator
from collections.abc import Iterable
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from ..core.expression import Expression
from ..core.formats import Array, Weights
from ..core.layout import Layout
from ..core.promotion import Arithmetic
from ..cpu.runtime import pool
from ..interop import tensors
from ..interop.library import Tensor
from ..interop.numpy import is_lazy
from ..weights.packed import Packed
from . import zero_points
from .call import check_offset, perform, perform_search
from .lowering.operation import Lowering, Operation
from .lowering.product import MATMUL, Product, ProductLowering
from .lowering.search import Search, searching
from .statement import stated
from .tracing import Recording, record
from .zero_points import exact_product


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
    finish, arguments = partial(_finished, job, types), [(sums, axes), *graph.inputs]
    return graph.visible(graph.blockwise(finish, axes, arguments, job.out_dtype))


def topk(
    search: Search, a: Any, b: Any, out_dtype: Any, precision: Any, *given: Any
) -> tuple[Any, Any]:
    graph = _Graph(search, a, b, out_dtype, precision, *given)
    pair = np.dtype([("value", graph.types.result.name), ("index", np.int64)])
    columns = da.arange(graph.shape.n, chunks=(graph.sizes["n"],), dtype=np.int64)
    best = partial(_best, graph.job, search.k, search.largest, pair)
    found = graph.blockwise(best, graph.axes, [(columns, ["n"]), *graph.arguments], pair)
    merge = partial(_merged, search.k, search.largest)
    found = da.reduction(
        found,
        _same,
        merge,
        axis=-1,
        keepdims=True,
        dtype=pair,
        concatenate=False,
        output_size=search.k,
        meta=found._meta,
    )
    return graph.visible(found["value"]), graph.visible(found["index"])


class _Job(NamedTuple):
    """What a task needs besides its chunks. It pickles."""

    expression: Expression
    names: tuple[str, ...]
    out_dtype: str
    precision: str | None
    tasks: int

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
        corrections = zero_points.corrections(a, b, a_zero, b_zero, exact_product)
        return self.steps(inputs).corrected(corrections)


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
    ) -> None:
        whole_k = isinstance(operation, Search)
        offset = zero_points.out_offset(out_zero)
        steps = checked = record(scale, bias, residual, activation, epilogue, offset, _read_lazily)
        left, right = _stand_in(a, "a"), _stand_in(b, "b")
        zeros = [x if x is None else tensors.as_numpy(x, "a zero point") for x in (a_zero, b_zero)]
        if a_zero is not None or b_zero is not None:
            checked = steps.corrected(
                zero_points.corrections(left, right, zeros[0], zeros[1], None)
            )
        statement = stated(operation, left, right, None, out_dtype, precision, checked)
        assert isinstance(statement.lowering, ProductLowering)
        self.shape, self.types = statement.lowering, statement.problem.types
        check_offset(steps, self.types.result)

        batch = [f"batch{i}" for i in range(len(self.shape.batch))]
        self.axes, a = [*batch, "m", "n"], _lazy(a, "a")
        a = a if self.shape.has_rows else a[None]
        self.whole_n = type(b) is Packed  # packed weights cannot be cut
        if self.whole_n:
            a, b = _whole(a, -1), (dask.delayed(b, traverse=False), None)
        else:
            b = _lazy(b, "b") if self.shape.has_columns else _lazy(b, "b")[:, None]
            a, b = (_whole(a, -1), _whole(b, -2)) if whole_k else (a, b)
            b = b, [*batch, "k", "n"][-b.ndim :]
        self.arguments: list[tuple[Any, Any]] = [(a, [*batch, "m", "k"][-a.ndim :]), b]
        for zero, axes in zip(zeros, (["m", "column"], ["n"]), strict=True):
            is_scalar = zero is None or zero.size == 1
            self.arguments.append((zero, None) if is_scalar else (_lazy(zero, ""), axes))
        self.arguments += map(self._input, steps.data)
        self._align()
        self.operands, self.inputs = self.arguments[:4], self.arguments[4:]  # with zero points
        tasks = math.prod(map(len, self.sizes.values()))
        self.job = _Job(steps.expression, steps.names, self.types.result.name, precision, tasks)

    def _input(self, x: Any) -> tuple[Any, Any]:
        if not np.ndim(x) and not is_lazy(x):
            return x, None
        x = _lazy(x, "")[(None,) * (len(self.shape.visible) - x.ndim)]
        x = x if self.shape.has_columns else x[..., None]
        return x if self.shape.has_rows else x[..., None, :], self.axes

    def _align(self) -> None:
        """Gives each axis the same chunks in every argument, which are its `sizes`."""
        if self.whole_n:
            self.arguments = [
                (_whole(x, -1) if axes and axes[-1] == "n" else x, axes)
                for x, axes in self.arguments
            ]
        arrays = [part for x in self.arguments if x[1] for part in x]
        self.sizes, aligned = da.core.unify_chunks(*arrays, warn=False)
        if self.whole_n:
            self.sizes["n"] = (self.shape.n,)
        each = iter(aligned)
        self.arguments = [(next(each) if axes else x, axes) for x, axes in self.arguments]

    def blockwise(
        self,
        function: Any,
        axes: list[str],
        arguments: list[tuple[Any, Any]],
        dtype: Any,
        **sizes: int,
    ) -> Any:
        return da.blockwise(
            function,
            axes,
            *(part for argument in arguments for part in argument),
            token="tilemul",
            new_axes={"n": self.shape.n} if self.whole_n else None,
            adjust_chunks=sizes,
            concatenate=True,
            meta=np.empty((0,) * len(axes), dtype),
        )

    def visible(self, result: Any) -> Any:
        rows = slice(None) if self.shape.has_rows else 0
        columns = slice(None) if self.shape.has_columns else 0
        return result[..., rows, columns]


def _stand_in(x: Any, name: str) -> Any:
    """Has the shape and type of a Dask array, and no memory."""
    if not is_lazy(x):
        return x
    if any(map(math.isnan, x.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _read_lazily(x: Any, name: str) -> Tensor:
    """The data is the value itself, which each task reads again."""
    x = x if is_lazy(x) or type(x) in (int, float) else tensors.as_numpy(x, name)
    return tensors.read_input(_stand_in(x, name), name)[0], x, None


def _lazy(x: Any, name: str) -> Any:
    return x if is_lazy(x) else da.from_array(tensors.as_numpy(x, name), -1, name=False)


def _whole(x: Any, axis: int) -> Any:
    """With that axis in one chunk."""
    if x.numblocks[axis] == 1:
        return x
    return x.rechunk({**dict.fromkeys(range(x.ndim), "auto"), axis % x.ndim: -1})


def _product(job: _Job, a: Any, b: Any, *rest: Any) -> Any:
    steps = job.corrected_steps(a, b, *rest)
    return perform(MATMUL, a, b, None, job.out_dtype, job.precision, steps, job.threads)[1]


def _part(job: _Job, *operands: Any) -> Any:
    return _product(job, *operands)[..., None]


def _same(x: Array, **_: Any) -> Array:
    return x


def _added(parts: Any, keepdims: bool, **_: Any) -> Any:
    total = reduce(operator.add, parts if isinstance(parts, list) else [parts])
    return total if keepdims else total[..., 0]


class _Finishing(Product):
    """A product with K = 0 and the whole call's types, which takes the sums as a correction."""

    def __init__(self, types: Arithmetic) -> None:
        self.name, self.types = "matmul", types

    def lower(self, a: Layout, b: Layout, weights: Weights | None) -> Lowering:
        shape = ProductLowering(a, b)
        shape.types = self.types
        return shape


_finishing = lru_cache(256)(_Finishing)


def _finished(job: _Job, types: Arithmetic, sums: Array, *inputs: Any) -> Any:
    steps = job.steps(inputs).corrected([("the sums", sums, -1)])
    dtype = types.acc.name if types.acc.kind in "fc" else "int32"
    a, b = np.empty((*sums.shape[:-1], 0), dtype), np.empty((0, sums.shape[-1]), dtype)
    return perform(_finishing(types), a, b, None, job.out_dtype, None, steps, job.threads)[1]


def _best(
    job: _Job, k: int, largest: bool, pair: Any, columns: Array, a: Any, b: Any, *rest: Any
) -> Array:
    search, steps = searching(min(k, len(columns)), largest), job.corrected_steps(a, b, *rest)
    values, indices = perform_search(search, a, b, job.out_dtype, job.precision, steps, job.threads)
    found = np.empty(values.shape, pair)
    found["value"], found["index"] = values, columns[indices]
    return found


def _merged(k: int, largest: bool, parts: Any, **_: Any) -> Array:
    found = np.concatenate(parts if isinstance(parts, list) else [parts], -1)
    values = found["value"]
    keys = values if not largest else -values if values.dtype.kind == "f" else ~values
    order = np.lexsort((found["index"], keys))  # NaN goes last
    return np.take_along_axis(found, order[..., :k], -1)
