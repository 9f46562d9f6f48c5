"""Searching by distance or cosine, with the answers of float64.

A product is quick, but |q|^2 - 2 q.x + |x|^2 cancels far from the origin. So it only sieves: it
bounds each score, and the few columns with the best bounds are measured pair by pair. A query is
settled once no other column's bound reaches its k-th score. The rest are sieved again in float64,
and what is left then is measured against every column.
"""

from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import as_dtype
from ..core.expression import Expression
from ..core.formats import Array
from ..cpu import host
from ..cpu.runtime import pool
from ..cpu.runtime.program import link
from ..cpu.topk import measure
from ..interop.tensors import array_layout
from ..weights.packed import Packed
from .call import perform_search
from .lowering.search import searching
from .pieces import Found, Job, cut, merged, renumbered, runs_of
from .tracing import Recording, record

_FEW_QUERIES = 3  # which are measured in the time that the columns' lengths would take
_MOST_SCORES = 1 << 18
_MOST_UNPACKED = 1 << 19


class Metric(NamedTuple):
    is_cosine: bool
    k: int
    largest: bool
    is_masked: bool  # whether the last input is `where`
    job: Job

    def best(self, a: Array, b: Any, inputs: list[Any]) -> Found:
        """For a (M, K) and b (K, N), with float64 values."""
        if a.ndim > 2 or len(b.shape) > 2:
            return self._each(a, b, inputs)
        is_few = len(a) <= _FEW_QUERIES and type(b) is not Packed
        # A step may reorder the scores in any way, so nothing bounds them.
        if is_few or len(self.job.expression.steps) > 1 or self._spare >= b.shape[1]:
            return self._scanned(a, b, inputs)
        squares = self._squares(b)
        is_wide = any(_is_wide(x.dtype) for x in (a, b))
        return self._sieved(a, b, inputs, squares, ["float32", "float64"][is_wide:])

    @property
    def _spare(self) -> int:
        """How many columns a sieve keeps."""
        return self.k + self.k.bit_length()

    def _each(self, a: Array, b: Any, inputs: list[Any]) -> Found:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if len(b.shape) == 2 and all(np.ndim(x) < 2 for x in inputs):
            rows = a.reshape(np.prod(a.shape[:-1]), a.shape[-1])
            values, indices = self.best(rows, b, inputs)
        else:

            def at(x: Any, index: tuple[int, ...]) -> Any:
                has_batch = getattr(x, "ndim", 0) > 2
                return np.broadcast_to(x, (*batch, *x.shape[-2:]))[index] if has_batch else x

            each = (
                self.best(at(a, i), at(b, i), [at(x, i) for x in inputs]) for i in np.ndindex(batch)
            )
            values, indices = map(np.stack, zip(*each, strict=True))
        return values.reshape(*batch, -1, self.k), indices.reshape(*batch, -1, self.k)

    def _sieved(
        self, a: Array, b: Any, masks: list[Any], squares: Array, types: list[str]
    ) -> Found:
        """`squares` are the columns' squared lengths, and `types` those still to be tried."""
        if not types or len(a) <= _FEW_QUERIES * (type(b) is not Packed):
            return self._scanned(a, b, masks)
        if not self._fits(squares, types[0]).all():
            return self._sieved(a, b, masks, squares, types[1:])
        with np.errstate(all="ignore"):
            columns, reach = self._sieve(a, b, masks, squares, types[0])
        is_all = columns[:, -1] < 0  # that the mask allows
        columns.sort()  # for the order of ties
        scores = self._chosen(a, b, columns)
        steps = Job(Expression(), ("where",), "", None).steps([columns >= 0])
        values, places = self._ranked(scores, steps, True)
        indices = np.where(places < 0, -1, np.take_along_axis(columns, places, -1))
        is_settled = is_all | (reach < values[:, -1] if self.largest else reach > values[:, -1])
        if len(rest := np.flatnonzero(~is_settled)):
            theirs = [cut(x, -2, rest) for x in masks]
            values[rest], indices[rest] = self._sieved(a[rest], b, theirs, squares, types[1:])
        return values, indices

    def _sieve(self, a: Array, b: Any, masks: list[Any], squares: Array, real: str) -> Found:
        """Each query's likeliest columns, and the best score that any other could have."""
        # Above the worst rounding error of K terms and a few steps, towards the better side.
        error = (a.shape[1] + 8) * float(np.finfo(real).eps) * (1 if self.largest else -1)
        if self.is_cosine:
            scale = np.sqrt(squares, dtype=real)
            np.reciprocal(scale, out=scale, where=scale != 0)
            steps = record(scale, None, None, None, None)
        else:
            bias = np.multiply(squares, -0.5 - error / 2, dtype=real)
            steps = record(None, bias, None, None, None)
        steps = steps.reading(masks[0], "where") if masks else steps
        are_bytes = all(np.dtype(x.dtype).name in ("int8", "uint8") for x in (a, b))
        queries = a if are_bytes and real == "float32" else a.astype(real, copy=False)
        search = searching(self._spare, self.largest == self.is_cosine, self.is_masked)
        scores, columns = perform_search(search, queries, b, real, None, steps, self.job.threads)
        own, last = self._squares(a.T), scores[:, -1].astype(float)
        reach = last / np.sqrt(own) + error if self.is_cosine else own * (1 + error) - 2 * last
        if not self.is_cosine:  # for what underflowed
            reach += error * np.sqrt(np.finfo(real).tiny)
        return columns, np.where(self._fits(own, real), reach, np.nan)

    def _fits(self, squares: Array, real: str) -> Array:
        """Where such vectors' products keep their precision in that type. NaN ranks last anyway."""
        limit = float(np.finfo(real).max) ** 0.75
        unfit: Array = squares > limit
        return ~(unfit | (squares < 1 / limit) & (squares > 0)) if self.is_cosine else ~unfit

    def _scanned(self, a: Array, b: Any, inputs: list[Any]) -> Found:
        def run(rows: slice, columns: slice) -> Found:
            scores = self._measured(a[rows], _columns(b, columns), self.is_cosine)
            steps = self.job.steps(cut(cut(x, -2, rows), -1, columns) for x in inputs)
            return renumbered(self._ranked(scores, steps, self.is_masked), columns)

        runs = _runs(b, max(_MOST_SCORES // len(a), _MOST_SCORES // 64))
        each = [
            merged((run(rows, columns) for columns in runs), self.k, self.largest)
            for rows in runs_of(len(a), _MOST_SCORES // runs[0].stop)
        ]
        values, indices = map(np.concatenate, zip(*each, strict=True))
        return values, indices

    def _ranked(self, scores: Array, steps: Recording, is_masked: bool) -> Found:
        """Searches a product with K = 0, which takes the scores as a correction."""
        (m, n), steps = scores.shape, steps.corrected([("the scores", scores, -1)])
        search = searching(min(self.k, n), self.largest, is_masked)
        a, b = np.empty((m, 0)), np.empty((0, n))
        return perform_search(search, a, b, None, None, steps, self.job.threads)

    def _chosen(self, a: Array, b: Any, columns: Array) -> Array:
        if type(b) is not Packed:
            return self._measured(a, b, self.is_cosine, columns)
        scores = np.empty(columns.shape)
        for rows in runs_of(len(a), _MOST_UNPACKED // max(1, a.shape[1] * columns.shape[1])):
            distinct, places = np.unique(columns[rows].clip(0), return_inverse=True)
            places = places.reshape(-1, columns.shape[1]).astype(np.int64)
            scores[rows] = self._measured(a[rows], b._values(distinct), self.is_cosine, places)
        return scores

    def _squares(self, b: Any) -> Array:
        def of(x: Array) -> Any:
            return self._measured(np.zeros((1, len(x))), x, False)[0]

        def unpacked() -> Array:
            return np.concatenate([of(_columns(b, run)) for run in _runs(b, _MOST_SCORES)])

        squares: Array = b._kept("squares", unpacked) if type(b) is Packed else of(b)
        return squares

    def _measured(self, a: Array, b: Array, is_cosine: bool, *columns: Array) -> Array:
        """Against all of b, or for each row against its own `columns`, which are contiguous."""
        scores = np.empty(columns[0].shape if columns else (len(a), b.shape[1]))
        operands = array_layout(a, "a"), array_layout(b, "b")
        plan = measure.plan(*operands, scores.shape[1], is_cosine, bool(columns), self.job.threads)
        program = link(host.isa(), plan)  # which makes `pool.launch`, the first time
        pool.launch(program, a, b, scores, *columns)
        return scores


def _is_wide(name: Any) -> bool:
    dtype = as_dtype(name, "an operand")
    return dtype.size >= (8 if dtype.is_float else 4)


def _runs(b: Any, most: int) -> list[slice]:
    k, n = b.shape
    return runs_of(n, min(most, _MOST_UNPACKED // max(1, k)) if type(b) is Packed else most)


def _columns(b: Any, run: slice) -> Any:
    return b._values(np.arange(run.start, run.stop)) if type(b) is Packed else b[:, run]
