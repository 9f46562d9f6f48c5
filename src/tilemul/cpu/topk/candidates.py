"""`topk`'s store: a score that could be among its query's best goes into a list of candidates.

Scores become integer keys, the greatest for the best. A candidate is one 128-bit number, its key
above its inverted index, so no two are equal and the result cannot depend on who came first. A full
list is cut back to about its best `k`, whose worst key becomes the query's threshold. Threads read
thresholds without a lock: a stale one merely lets a loser through.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.dtypes import BOOL, DType
from ...jit.convert import element_of
from ...jit.epilogue import key_of
from ...jit.ir import I64, POINTER, U8, U64, Function, Module, Operand, Type, Value, Variable
from ..epilogue import Epilogue, Summed
from ..runtime.records import Record
from ..runtime.task import Task
from ..target.isa import Isa
from ..target.vectors import first_lanes, spans
from .lengths import Corpus, Lengths

CANDIDATE, LIST_HEAD = 16, 32  # bytes
RANGE_SHIFT = 48
_RUN, _WORD = 1024, 64  # keys that are searched together, and that are offered together
PAIR = Type("u", 8 * CANDIDATE)
SIGN = -1 << 63  # flipped in a candidate's key, so that a list of zeros is an empty one


class Head(NamedTuple):
    """What comes before a list's candidates."""

    lock: int
    used: int  # bytes
    low: int  # the two halves of the worst candidate that the last cut kept
    high: int


class Lists(NamedTuple):
    """A search's workspace: each query's threshold, and then the lists."""

    k: int
    start: int  # of the first list
    room: int  # bytes of candidates, at which a list is cut back
    ranges: int  # of the corpus, each with a list for every query
    range_factor: int  # an index times this has its range above the lowest `RANGE_SHIFT` bits
    queries: int
    task_queries: int  # that one task clears or sorts
    pieces: int  # into which a query's candidates are cut, for threads to sort; a power of two
    bounds: int  # where each query has the offsets of its pieces, and of their end


class Candidates(NamedTuple):
    """The epilogue's sink. The result's tensor is the thresholds, and the last input the
    workspace."""

    is_single: bool  # whether k is 1
    largest: bool
    down: bool  # as `Selection` has them
    is_masked: bool
    lengths: Lengths | None

    def cover(self, epilogue: Epilogue, rows: Value, columns: Value, summed: Summed) -> None:
        module = rows.function.module
        generate_partition(module)
        _generate_insert(module, epilogue.result.element)
        if self.lengths:
            corpus = Record(Corpus, Record(Lists, epilogue.record.table("sink")).end)
            self.lengths.find(epilogue, corpus, self.down, rows if self.down else columns)
        band = _Band(self, epilogue, summed, epilogue.lanes)
        (band.down if self.down else band.across)(rows, columns)


class _Band(NamedTuple):
    """Emits the search of a band of accumulators."""

    spec: Candidates
    epilogue: Epilogue
    summed: Summed
    lanes: int

    def down(self, rows: Value, columns: Value) -> None:
        """Each lane is another query's."""
        function, lanes, thresholds = rows.function, self.lanes, self.epilogue.result
        stack, size = function.reserve(thresholds.element, lanes), thresholds.element.bits // 8
        for column, count in spans(columns, lanes):
            with function.loop(0, rows) as row:
                keys = self.keys(row, column, count)
                passing = keys >= thresholds.stored(row, column, lanes, count)
                passing = passing if count is None else passing & first_lanes(count, lanes)
                with function.when(passing.any(), rarely=True):
                    passing = self.allowed(passing, row, column, count)
                    stack.store(keys)
                    with function.when(passing.any()), function.set_bits(_bits(passing)) as lane:
                        place, index = thresholds.at(row, column + lane), self.epilogue.first[0]
                        self.insert(place, stack + lane * size, 1, index + row)

    def across(self, rows: Value, columns: Value) -> None:
        """Each row is a query's. A run of its keys waits on the stack, while each lane finds its
        best. Any k of those are a threshold, which spares the list nearly all that it would cut."""
        function, key, lanes = rows.function, self.epilogue.result.element, self.lanes
        stack, size = function.reserve(key, _RUN, self.epilogue.isa.vector), key.bits // 8
        least = function.constant(-1 << key.bits - 1, key.vector(lanes))
        with function.loop(0, rows) as row, function.loop(0, columns, _RUN) as first:
            width, best = (columns - first).at_most(_RUN), Variable(least)
            for at, count in spans(width, lanes):
                (stack + at * size).store(keys := self.keys(row, first + at, count))
                counted = self.allowed(keys.equals(keys), row, first + at, count)
                best.value = counted.select(keys, least).intrinsic("smax", best.value)
            place = self.epilogue.result.at(row, first)
            with function.when((best.value >= (known := place.load(key))).any(), rarely=True):
                place.store(threshold := self.raised(known, best.value))
                with function.loop(0, width, _WORD) as at:
                    passing = (stack + at * size).load(key.vector(_WORD)) >= threshold
                    passing = self.allowed(passing, row, first + at, width - at)
                    with function.when(passing.any()):
                        index = self.epilogue.first[1] + first + at
                        self.insert(place, stack + at * size, _bits(passing), index)

    def raised(self, threshold: Value, best: Value) -> Value:
        """To the k-th greatest lane of `best`, if that is higher."""
        if self.spec.is_single:
            return best.reduce("smax")
        function, k = best.function, Record(Lists, self.epilogue.record.table("sink")).k

        def kth() -> Value:
            ahead = sum((best.lane(i) >= best).to(best.type) for i in range(self.lanes))
            return (k.to(best.type) <= ahead).select(best, threshold).reduce("smax")

        enough = _bits(best > threshold).intrinsic("ctpop") >= k
        return function.choose(enough, kth, lambda: threshold)

    def keys(self, row: Value, column: Value, count: Value | None) -> Value:
        epilogue, total = self.epilogue, self.summed(row, column, self.lanes, count)
        scores, key = epilogue.finished(total, row, column, count, None), epilogue.result.element
        return key_of(scores, epilogue.spec.types.result, key, self.spec.largest)

    def allowed(self, among: Value, row: Value, column: Value, count: Value | None) -> Value:
        """Those lanes that count, and that no mask excludes."""
        lanes = among.type.lanes
        among = among if count is None else among & first_lanes(count, lanes)
        if not self.spec.is_masked:
            return among
        mask = self.epilogue.inputs[-2]
        flags = None if mask.access.columns == "value" else mask.stored(row, column, lanes, count)
        return among & mask.converted(flags, lanes, BOOL).differs(0)

    def insert(self, *offer: Operand) -> None:
        state = self.epilogue.inputs[-1].number, self.epilogue.record.table("sink")
        self.epilogue.function.call(None, "insert", *offer, *state)


def _bits(mask: Value) -> Value:
    return mask.view(Type("u", mask.type.lanes)).lane(0).to(I64)


class Clear(NamedTuple):
    """A task that leaves some queries with empty lists, and thresholds that any score passes."""

    key: DType

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, Lists)
        function, lists = task.function, task.record
        with queries_of(task) as (query, first):
            least = function.constant(self.key.limits[0], element_of(self.key))
            (task.argument(0) + query * self.key.size).store(least)
            with function.loop(0, lists.ranges) as i:
                (first + i * (LIST_HEAD + lists.room)).store(
                    function.constant(0, U8.vector(LIST_HEAD))
                )


@contextmanager
def queries_of(task: Task) -> Iterator[tuple[Value, Value]]:
    """A loop over a task's queries, with each one's first list. Its first argument is the
    workspace."""
    lists, start = task.record, task.index * task.record.task_queries
    with task.function.loop(start, (start + lists.task_queries).at_most(lists.queries)) as query:
        yield query, first_list(task, query)


def first_list(task: Task, query: Value) -> Value:
    lists = task.record
    return task.argument(0) + (lists.start + query * lists.ranges * (LIST_HEAD + lists.room))


def _generate_insert(module: Module, key_type: Type) -> None:
    """Offers the keys that a mask names, for one query and the indices from `index` on."""
    function = Function(module, "insert", None, POINTER, POINTER, *[I64] * 3, POINTER)
    threshold, keys, mask, index, thresholds, address = function.arguments
    lists, size = Record(Lists, address), key_type.bits // 8
    query = (threshold.to(I64) - thresholds) // size
    which = query * lists.ranges + (index * lists.range_factor >> RANGE_SHIFT)
    head = Record(Head, thresholds.to(POINTER) + (lists.start + which * (LIST_HEAD + lists.room)))
    lock, first, room = head.at("lock"), head.end, lists.room

    def candidate(lane: Value) -> Value:
        return _pair((keys + lane * size).load(key_type).to(I64) ^ SIGN, ~(index + lane))

    def cutoff() -> Value:
        """Read in the other order than it is written, so a torn one turns no winner away."""
        key = head.at("high").acquire()
        return _pair(key, head.at("low").acquire())

    winners, least = Variable(mask.like(0)), cutoff()
    with function.set_bits(mask) as lane:
        winners.value |= (candidate(lane) > least).to(I64) << lane
    with function.when(winners.value.equals(0)):  # so that ties take no lock
        function.give()
    with function.repeat() as leave_if, function.when(lock.acquire().equals(0)):
        leave_if(lock.replace(0, 1))
    used, bar = Variable(head.used), Variable(cutoff())
    with function.set_bits(winners.value) as lane:
        (first + used.value).store(found := candidate(lane))
        used.value += (found > bar.value).to(I64) * CANDIDATE
        with function.when(used.value.equals(room), rarely=True):
            worst = _cut(first, room, lists.k * CANDIDATE)
            used.value, bar.value = worst + CANDIDATE, (first + worst).load(PAIR)
            head.at("low").release(bar.value.to(I64))
            head.at("high").release(key := (bar.value >> 64).to(I64))
            threshold.store((key ^ SIGN).to(key_type).at_least(threshold.load(key_type)))
    head.at("used").store(used.value)
    lock.release(0)


def _pair(key: Value, index: Value) -> Value:
    return key.to(U64).to(PAIR) << 64 | index.to(U64).to(PAIR)


def _cut(first: Value, room: Value, wanted: Value) -> Value:
    """Moves at least `wanted` bytes of the best to the front, and gives the worst one's offset."""
    function, low, high = first.function, Variable(room.like(0)), Variable(room)
    pivot = Variable(room)
    with function.repeat() as leave_if:
        pivot.value = function.call(I64, "partition", first, low.value, high.value)
        kept = pivot.value + CANDIDATE
        leave_if((kept >= wanted) & (kept <= wanted + (room - wanted) // 4))
        low.value = (kept < wanted).select(kept, low.value)
        high.value = (kept < wanted).select(high.value, pivot.value)
    return pivot.value


def generate_partition(module: Module) -> None:
    """Between two offsets, puts what beats a pivot before it, and gives the pivot's offset.

    A hash picks three to be pivot, so that no order of scores is slow. The loop has no branch to
    guess.
    """
    function = Function(module, "partition", I64, POINTER, I64, I64)
    first, low, high = function.arguments
    last, length = first + (high - CANDIDATE), (high - low).to(U64)
    scattered = (last.load(U64) + length) * 0x9E3779B97F4A7C15
    x, y, z = (
        first + (low + (((scattered << shift >> 44) * length >> 20).to(I64) & -CANDIDATE))
        for shift in (0, 20, 40)
    )
    x_y, y_z, x_z = (p.load(PAIR) > q.load(PAIR) for p, q in ((x, y), (y, z), (x, z)))
    chosen = x_y.equals(y_z).select(y, x_y.equals(x_z).select(z, x))  # the median
    pivot, end, whole = chosen.load(PAIR), Variable(low), I64.vector(2)  # which moves in one piece
    chosen.store(last.load(PAIR))
    with function.loop(low, high - CANDIDATE, CANDIDATE) as at:
        wins, found = (first + at).load(PAIR) > pivot, (first + at).pinned().load(whole)
        (first + at).store((first + end.value).load(whole))
        (first + end.value).store(found)
        end.value += wins.to(I64) * CANDIDATE
    last.store((first + end.value).load(PAIR))
    (first + end.value).store(pivot)
    function.give(end.value)
