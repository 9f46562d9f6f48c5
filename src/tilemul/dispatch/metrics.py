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
from ..core.layout import Layout
from ..cpu import host
from ..cpu.topk.measure import pair_cycles
from ..interop.tensors import array_layout, read_input
from ..weights.packed import Packed
from .call import perform_search
from .lowering.search import searching
from .pieces import Found, Job, cut, merged, renumbered, runs_of
from .tracing import Recording, Symbol, Tape

_LINEAR = {"scale", "bias", "residual"}  # the steps through which a bound can be carried
_MOST_UNPACKED = 1 << 19
_SIEVE_CYCLES = 400_000  # of its Python, which idles every thread


def is_worth_sieving(queries: int, b: Layout, k: int) -> bool:
    """Whether that takes fewer cycles than measuring every pair."""
    (depth, n), spare, isa = b.shape[-2:], _spare(k), host.isa()
    pair = pair_cycles(isa, depth, b.strides[-2] != b.dtype.size)
    each = n * (0.5 + 2 * depth / isa.vector) + (spare + 1) * (pair + 120)
    # Both ways read b from memory, but one query is measured while it waits.
    reading = 4 + (queries == 1) * depth * b.dtype.size / 25
    return spare < n and _SIEVE_CYCLES + queries * each + n * reading < queries * n * pair


def _spare(k: int) -> int:
    """How many columns a sieve keeps."""
    return k + k.bit_length()


class Metric(NamedTuple):
    name: str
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
        if not is_linear or _spare(self.k) >= b.shape[1]:
            return self._scanned(a, b, inputs)
        is_wide = any(_is_wide(x.dtype) for x in (a, b))
        return self._sieved(a, b, inputs, ["float32", "float64"][is_wide:])

    @property
    def is_cosine(self) -> bool:
        return self.name == "cosine"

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
        is_packed = type(b) is Packed  # and so would have to be unpacked for a scan
        if not types or not (is_packed or is_worth_sieving(len(a), array_layout(b, "b"), self.k)):
            return self._scanned(a, b, inputs)
        with np.errstate(all="ignore"):
            sieved = self._sieve(a, b, inputs, types[0])
        if not sieved:
            return self._sieved(a, b, inputs, types[1:])
        columns, reach = sieved
        is_all = columns[:, -1] < 0  # that the mask allows
        values, indices = self._chosen(a, b, inputs, columns)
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
        own = self._squares(a)
        steps = self._bound(lengths, self._lengths(own, real)[:, None], linear, a.shape[1])
        steps = steps.reading(given["where"], "where") if self.is_masked else steps
        are_bytes = all(np.dtype(x.dtype).name in ("int8", "uint8") for x in (a, b))
        queries = a if are_bytes and real == "float32" else a.astype(real, copy=False)
        wanted = "" if type(b) is Packed else kind
        search = searching(_spare(self.k), self.largest, is_masked=self.is_masked, lengths=wanted)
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
        # They are tensors, since a kernel converts a number again for each vector.
        numbers = side * (depth + 16) * limits.eps, limits.tiny**0.5
        error, least = (tape.symbol(np.array(x, lengths.dtype)) for x in numbers)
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
        squares = self._column_squares(b, np.arange(b.shape[1]))
        return self._lengths(squares, real) if self._fits(squares, real).all() else None

    def _are_sound(self, lengths: Array, b: Array) -> bool:
        """Those that a search found. Any that may have left their type's range are measured."""
        most = float(np.finfo(lengths.dtype).max) ** (0.35 if self.is_cosine else 0.7)
        least = 1 / most if self.is_cosine else 0
        if least <= lengths.min() and lengths.max() <= most:
            return True
        doubtful = np.flatnonzero(~((least <= lengths) & (lengths <= most)))
        return bool(self._fits(self._column_squares(b, doubtful), lengths.dtype.name).all())

    def _fits(self, squares: Array, real: str) -> Array:
        """Where such vectors' products keep their precision in that type. NaN ranks last anyway."""
        limit = float(np.finfo(real).max) ** 0.75
        unfit: Array = squares > limit
        return ~(unfit | (squares < 1 / limit) & (squares > 0)) if self.is_cosine else ~unfit

    def _scanned(self, a: Array, b: Any, inputs: list[Any]) -> Found:
        if type(b) is not Packed:
            return self._measured(a, b, inputs)
        each = (self._among(a, b, inputs, run) for run in _runs(b, np.arange(b.shape[1])))
        return merged(each, self.k, self.largest)

    def _chosen(self, a: Array, b: Any, inputs: list[Any], columns: Array) -> Found:
        """The best of each row's own columns."""
        if type(b) is not Packed:
            return self._measured(a, b, inputs, columns)

        def some(rows: slice) -> Found:
            distinct = np.unique(columns[rows].clip(0))
            places = np.where(columns[rows] < 0, -1, distinct.searchsorted(columns[rows]))
            width = max(self.k, 1 << (len(distinct) - 1).bit_length())  # so that plans are few
            distinct = np.resize(distinct, width)
            return self._among(a[rows], b, [cut(x, -2, rows) for x in inputs], distinct, places)

        each = map(some, runs_of(len(a), _MOST_UNPACKED // max(1, a.shape[1] * columns.shape[1])))
        values, indices = map(np.concatenate, zip(*each, strict=True))
        return values, indices

    def _among(self, a: Array, b: Packed, inputs: list[Any], columns: Array, *own: Array) -> Found:
        theirs = [cut(x, -1, columns) for x in inputs]
        return renumbered(self._measured(a, b._values(columns), theirs, *own), columns)

    def _measured(self, a: Array, b: Array, inputs: list[Any], own: Array | None = None) -> Found:
        """Against all of b, or each row against its `own` columns, which the mask has allowed."""
        steps, k = self.job.steps(inputs), min(self.k, b.shape[1])
        if own is None:
            search = searching(k, self.largest, is_masked=self.is_masked, metric=self.name)
        else:  # the kernel reads on from each row's first
            steps = steps.reading(own[:, :1], "the columns")
            search = searching(k, self.largest, metric=self.name, chosen=own.shape[1])
        return perform_search(search, a, b, "float64", None, steps, self.job.threads)

    def _squares(self, rows: Array) -> Array:
        """Each one's squared length, as its distance from the origin."""
        search, origin = searching(1, False, metric="l2", name=""), np.zeros((1, rows.shape[1])).T
        found = perform_search(search, rows, origin, "float64", None, Recording(), self.job.threads)
        return found[0][:, 0]  # type: ignore[no-any-return]

    def _column_squares(self, b: Any, columns: Array) -> Array:
        each = (b._values(x).T if type(b) is Packed else b.T[x] for x in _runs(b, columns))
        return np.concatenate([self._squares(rows) for rows in each])


def _is_wide(name: Any) -> bool:
    dtype = as_dtype(name, "an operand")
    return dtype.size >= (8 if dtype.is_float else 4)


def _runs(b: Any, columns: Array) -> list[Array]:
    """Of as many as may be copied at once."""
    return [columns[x] for x in runs_of(len(columns), _MOST_UNPACKED // max(1, b.shape[0]))]
