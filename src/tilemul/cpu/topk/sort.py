"""Turning a search's candidates into its results."""

from typing import NamedTuple

from ...core.dtypes import INT32, INT64, DType
from ...jit.convert import element_of
from ...jit.epilogue import score_of
from ...jit.ir import I64, POINTER, Function, Module, Value, Variable
from ..runtime.records import Record
from ..runtime.task import Task
from ..target.isa import Isa
from .candidates import (
    CANDIDATE,
    LIST_HEAD,
    PAIR,
    SIGN,
    Head,
    Lists,
    first_list,
    generate_partition,
    queries_of,
)

_FEW = 12  # candidates that are ranked by comparing each with each


class Sort(NamedTuple):
    """A task for some queries. Takes the workspace, the values, the indices and an index's size."""

    key: DType
    ranked: DType  # whose keys those are
    scores: DType
    largest: bool
    is_shared: bool  # whether it leaves the ranking to `SortPiece`

    def generate(self, module: Module, isa: Isa) -> None:
        generate_partition(module)
        _generate_ranking(module, self)
        task = Task(module, Lists)
        function, lists = task.function, task.record
        with queries_of(task) as (query, first):
            own = Record(Head, first)
            end = Variable(own.used)
            with function.loop(1, lists.ranges) as i:  # the others join the first
                other = Record(Head, first + i * (LIST_HEAD + lists.room))
                with function.loop(0, other.used, CANDIDATE) as at:
                    (own.end + end.value).store((other.end + at).load(PAIR))
                    end.value += CANDIDATE
            results = _results(task, self, query)
            if self.is_shared:
                _cut_into_pieces(task, query, own.end, end.value)
            else:
                function.call(None, "rank", own.end, 0, end.value, lists.k, *results)
            worst = function.constant(self.scores.worst(self.largest), element_of(self.scores))
            with function.loop(end.value // CANDIDATE, lists.k) as rank:  # what a mask left over
                _write(*results, rank, worst, function.constant(-1))


class SortPiece(NamedTuple):
    """A task for one piece of one query's candidates, with `Sort`'s arguments."""

    sort: Sort

    def generate(self, module: Module, isa: Isa) -> None:
        generate_partition(module)
        _generate_ranking(module, self.sort)
        task = Task(module, Lists)
        lists, query = task.record, task.index // task.record.pieces
        bounds = _bounds(task, query) + task.index % lists.pieces * 8
        piece = Record(Head, first_list(task, query)).end, bounds.load(), (bounds + 8).load()
        task.function.call(None, "rank", *piece, lists.k, *_results(task, self.sort, query))


def _cut_into_pieces(task: Task, query: Value, first: Value, end: Value) -> None:
    """The first rounds of the quicksort."""
    function, bounds, whole = task.function, _bounds(task, query), task.record.pieces * 8
    bounds.store(0)
    (bounds + whole).store(end)
    span = Variable(whole)
    with function.repeat() as leave_if:
        with function.loop(0, whole, span.value) as at:
            low, high = (bounds + at).load(), (bounds + (at + span.value)).load()
            (middle := bounds + (at + span.value // 2)).store(low)
            with function.when(low < high.at_most(task.record.k * CANDIDATE)):
                middle.store(function.call(I64, "partition", first, low, high))
        span.value //= 2
        leave_if(span.value.equals(8))


def _bounds(task: Task, query: Value) -> Value:
    return task.argument(0) + (task.record.bounds + query * (task.record.pieces + 1) * 8)


def _results(task: Task, spec: Sort, query: Value) -> tuple[Value, Value, Value]:
    """A query's values and indices, and an index's size."""
    row, size = query * task.record.k, task.argument(3).to(I64)
    return task.argument(1) + row * spec.scores.size, task.argument(2) + row * size, size


def _write(values: Value, indices: Value, size: Value, rank: Value, *found: Value) -> None:
    score, index = found
    (values + rank * (score.type.bits // 8)).store(score)
    for dtype in (INT32, INT64):
        with size.function.when(size.equals(dtype.size)):
            (indices + rank * dtype.size).store(index.to(element_of(dtype)))


def _generate_ranking(module: Module, spec: Sort) -> None:
    """A quicksort between two offsets, which writes those that rank below `k` to the results."""
    function = Function(module, "rank", None, POINTER, I64, I64, I64, POINTER, POINTER, I64)
    first, start, high, k, values, indices, size = function.arguments
    low = Variable(start)

    def write(rank: Value, found: Value) -> None:
        key = ((found >> 64).to(I64) ^ SIGN).to(element_of(spec.key))
        with function.when(rank < k):
            score = score_of(key, spec.ranked, spec.largest).to(element_of(spec.scores))
            _write(values, indices, size, rank, score, ~found)

    with function.repeat() as leave_if:
        with function.when(low.value >= k * CANDIDATE):
            function.give()
        leave_if(high - low.value <= _FEW * CANDIDATE)
        pivot = function.call(I64, "partition", first, low.value, high)
        function.call(None, "rank", first, low.value, pivot, k, values, indices, size)
        write(pivot // CANDIDATE, (first + pivot).load(PAIR))
        low.value = pivot + CANDIDATE
    with function.loop(low.value, high, CANDIDATE) as at:
        found, rank = (first + at).load(PAIR), Variable(low.value // CANDIDATE)
        with function.loop(low.value, high, CANDIDATE) as other:
            rank.value += ((first + other).load(PAIR) > found).to(I64)
        write(rank.value, found)
