"""Searching by distance or cosine, with the answers of float64.

A product is quick, but |q|^2 - 2 q.x + |x|^2 cancels far from the origin. So it only sieves: it
bounds each score, and the few columns with the best bounds are measured pair by pair. A query is
settled once no other column's bound reaches its k-th score. The rest are sieved again in float64,
and what is left then is measured against every column.
"""

from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import as_dtype
from ..core.formats import Array
from ..cpu import host
from ..cpu.runtime import pool
from ..cpu.runtime.program import link
from ..cpu.topk import measure
from ..interop.tensors import array_layout, read_input
from ..weights.packed import Packed
from .call import perform_search
from .lowering.search import searching
from .pieces import Found, Job, cut, merged, renumbered, runs_of
from .tracing import Recording, Symbol, Tape

_LINEAR = {"scale", "bias", "residual"}  # the steps through which a bound can be carried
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
        # Other steps may reorder the scores in any way, so nothing bounds them.
        steps = self.job.expression.steps
        is_linear = len(steps) == 1 + 2 * len(_LINEAR.intersection(self.job.names))
        if not is_linear or self._spare >= b.shape[1]:
            return self._scanned(a, b, inputs)
        is_wide = any(_is_wide(x.dtype) for x in (a, b))
        return self._sieved(a, b, inputs, ["float32", "float64"][is_wide:])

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

    def _sieved(self, a: Array, b: Any, inputs: list[Any], types: list[str]) -> Found:
        """`types` are those still to be tried."""
        # One query is measured as fast as memory gives it columns of wide numbers.
        if not types or (len(a) == 1 and type(b) is not Packed and b.itemsize >= 4):
            return self._scanned(a, b, inputs)
        with np.errstate(all="ignore"):
            sieved = self._sieve(a, b, inputs, types[0])
        if not sieved:
            return self._sieved(a, b, inputs, types[1:])
        columns, reach = sieved
        is_all = columns[:, -1] < 0  # that the mask allows
        columns.sort()  # for the order of ties
        theirs = [_at(x, columns) for x in inputs[: len(inputs) - self.is_masked]]
        job = self.job._replace(names=self.job.names[: len(theirs)])
        steps = job.steps(theirs).reading(columns >= 0, "where")
        values, places = self._ranked(self._chosen(a, b, columns), steps, True)
        indices = np.where(places < 0, -1, np.take_along_axis(columns, places, -1))
        is_settled = is_all | (reach < values[:, -1] if self.largest else reach > values[:, -1])
        if len(rest := np.flatnonzero(~is_settled)):
            theirs = [cut(x, -2, rest) for x in inputs]
            values[rest], indices[rest] = self._sieved(a[rest], b, theirs, types[1:])
        return values, indices

    def _sieve(self, a: Array, b: Any, inputs: list[Any], real: str) -> Found | None:
        """Each query's likeliest columns, and the best score that any other could have; or nothing,
        if the numbers are beyond that type."""
        given = dict(zip(self.job.names, inputs, strict=True))
        limit = float(np.finfo(real).max) ** 0.2
        linear = {name: x for name, x in given.items() if name in _LINEAR}
        if not all(-limit < float(np.min(x)) <= float(np.max(x)) < limit for x in linear.values()):
            return None
        kind = "inverse" if self.is_cosine else "squared"
        if type(b) is Packed:
            lengths = b._kept(f"{kind} lengths in {real}", lambda: self._all_lengths(b, real))
            if lengths is None:
                return None
        else:
            lengths = np.full(b.shape[1], -1, real)  # which the search finds
        own = self._squares(a.T)
        steps = self._bound(lengths, self._lengths(own, real)[:, None], linear, a.shape[1])
        steps = steps.reading(given["where"], "where") if self.is_masked else steps
        are_bytes = all(np.dtype(x.dtype).name in ("int8", "uint8") for x in (a, b))
        queries = a if are_bytes and real == "float32" else a.astype(real, copy=False)
        search = searching(
            self._spare, self.largest, self.is_masked, kind * (type(b) is not Packed)
        )
        bounds, columns = perform_search(search, queries, b, real, None, steps, self.job.threads)
        if type(b) is not Packed and not self._are_sound(lengths, b):
            return None
        return columns, np.where(self._fits(own, real), bounds[:, -1], np.nan)

    def _bound(self, lengths: Array, own: Array, linear: dict[str, Any], depth: int) -> Recording:
        """Steps from a product to the best score that its pair could have."""
        tape, limits = Tape(read_input), np.finfo(lengths.dtype)
        inputs = {"lengths": lengths, "own lengths": own, **linear}
        product, side = Symbol(tape, 0), 1 if self.largest else -1
        theirs, ours, *others = (
            Symbol(tape, tape.add_input(x, name)) for name, x in inputs.items()
        )
        # Above the worst rounding error of K terms and a few steps, and above all that underflows.
        error, least = side * (depth + 16) * float(limits.eps), float(limits.tiny) ** 0.5
        slack: Any
        if self.is_cosine:
            score, slack = product * theirs * ours, error
        else:
            both = theirs + ours
            score, slack = both - (product + product), (both + least) * error
        for name, x in zip(linear, others, strict=True):
            if name == "scale":
                score, slack = score * x, slack * (abs(x) + least) + side * least
            else:
                score, slack = score + x, slack + abs(x) * error
        tape.trace(lambda _: score + slack)
        return tape.recording(True)

    def _lengths(self, squares: Array, real: str) -> Array:
        """As the metric uses them."""
        return (np.where(squares, squares**-0.5, 0) if self.is_cosine else squares).astype(real)

    def _all_lengths(self, b: Packed, real: str) -> Array | None:
        squares = self._squares(b)
        return self._lengths(squares, real) if self._fits(squares, real).all() else None

    def _are_sound(self, lengths: Array, b: Array) -> bool:
        """Those that a search found. Any that may have left their type's range are measured."""
        most = float(np.finfo(lengths.dtype).max) ** (0.35 if self.is_cosine else 0.7)
        least = 1 / most if self.is_cosine else 0
        if least <= lengths.min() and lengths.max() <= most:
            return True
        doubtful = np.flatnonzero(~((least <= lengths) & (lengths <= most))).astype(np.int64)
        return bool(self._fits(self._squares(b, doubtful[None]), lengths.dtype.name).all())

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

    def _squares(self, b: Any, *columns: Array) -> Array:
        """The squared lengths of its columns, or of an array's chosen ones."""
        if type(b) is Packed:
            return np.concatenate([self._squares(_columns(b, x)) for x in _runs(b, _MOST_SCORES)])
        squares: Array = self._measured(np.zeros((1, len(b))), b, False, *columns)[0]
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


def _at(x: Any, columns: Array) -> Any:
    """An input's values for each row's own columns."""
    is_shared = np.shape(x)[-1:] in ((), (1,))
    return x if is_shared else np.take_along_axis(np.atleast_2d(x), columns, -1)


def _runs(b: Any, most: int) -> list[slice]:
    k, n = b.shape
    return runs_of(n, min(most, _MOST_UNPACKED // max(1, k)) if type(b) is Packed else most)


def _columns(b: Any, run: slice) -> Any:
    return b._values(np.arange(run.start, run.stop)) if type(b) is Packed else b[:, run]
