"""`topk`'s store: a score that could be among its query's best goes into a list of candidates.

Scores become integer keys, the greatest for the best. A candidate is one 128-bit number, its key
above its inverted index, so no two are equal and the result cannot depend on who came first. A full
list is cut back to about its best `k`, whose worst key becomes the query's threshold. Threads read
thresholds without a lock: a stale one merely lets a loser through.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ...core.dtypes import BOOL, DType
from ...jit.convert import element_of
from ...jit.epilogue import key_of
from ...jit.ir import I64, POINTER, U8, U64, Function, Module, Type, Value, Variable
from ..epilogue import Epilogue
from ..runtime.records import Record
from ..runtime.task import Task
from ..target.isa import Isa
from ..target.vectors import first_lanes
from .lengths import Corpus, Lengths

CANDIDATE, LIST_HEAD = 16, 32  # bytes
RANGE_SHIFT = 48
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


class Candidates(NamedTuple):
    """The epilogue's sink. The result's tensor is the thresholds, and the last input the
    workspace."""

    is_single: bool  # whether k is 1
    largest: bool
    down: bool  # as `Selection` has them
    is_masked: bool
    lengths: Lengths | None

    def prepare(self, epilogue: Epilogue, rows: Value, columns: Value) -> None:
        if self.lengths:
            corpus = Record(Corpus, Record(Lists, epilogue.record.table("sink")).end)
            self.lengths.find(epilogue, corpus, self.down, rows if self.down else columns)

    def take(self, epilogue: Epilogue, values: Value, *where: Any) -> None:
        (row, column, count), function, tensor = where, values.function, epilogue.result
        lanes, key, place = values.type.lanes, tensor.element, tensor.at(row, column)
        if "insert" not in function.module.functions:
            generate_partition(function.module)
            _generate_insert(function.module, key)
        keys = key_of(values, epilogue.spec.types.result, key, self.largest)
        thresholds = tensor.stored(row, column, lanes, count)
        passing = keys >= thresholds
        passing = passing if count is None else passing & first_lanes(count, lanes)
        with ExitStack() as branches:
            branches.enter_context(function.when(passing.any(), rarely=True))
            if self.is_masked:  # which is then read only beside a winner
                allowed = epilogue.inputs[-2]
                is_number = allowed.access.columns == "value"
                flags = None if is_number else allowed.stored(row, column, lanes, count)
                passing &= allowed.converted(flags, lanes, BOOL).differs(0)
                branches.enter_context(function.when(passing.any()))
            if self.is_single and not self.down:  # the vector's best beats the rest
                best = passing.select(keys, thresholds).reduce("smax")
                passing &= keys.equals(best)
                place.store(best)
            stack, mask = (
                function.reserve(keys.type),
                passing.view(Type("u", lanes)).lane(0).to(I64),
            )
            stack.store(keys)
            index = epilogue.first[0] + row if self.down else epilogue.first[1] + column
            state = index, epilogue.inputs[-1].number, epilogue.record.table("sink")
            if not self.down:
                function.call(None, "insert", place, stack, mask, *state)
                return
            with function.set_bits(mask) as lane:  # each is another query's
                at = place + lane * tensor.column_stride, stack + lane * (key.bits // 8)
                function.call(None, "insert", *at, 1, *state)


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
        yield (
            query,
            task.argument(0) + (lists.start + query * lists.ranges * (LIST_HEAD + lists.room)),
        )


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
