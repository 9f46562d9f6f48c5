"""Attention for many queries, on `gemm`'s microkernels, with vectors along the queries.

Scores are computed transposed, as `k @ q.T`, and the result as `v.T @ p`. So the softmax needs no
reduction across lanes, keys and values need no transposing, and only q and the result do, once. A
*panel* is as many queries as a register tile is wide. Each block of keys is converted once, for all
of a task's panels.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from ...jit.ir import BIT, I32, POINTER, U32, Module, Operand, Value, Variable
from ..gemm.microkernel import Strides
from ..grid import Grid
from ..runtime.records import Kernel, Record, Table, size_of
from ..target.caches import CACHE_LINE
from ..target.isa import Instruction, Isa
from ..target.vectors import spans, transpose
from .task import MASK, AttentionTask, Heads, K, Operands, Q, V, normaliser

BLOCK = 96  # keys: whole tiles of any usual height, whose scores stay in the level-1 cache
_MOST_BFLOAT16 = float.fromhex("0x1.fep127")


class Width(NamedTuple):
    """The microkernels for a panel of so many vectors."""

    rows: int
    kernel: Kernel
    edge: Kernel | None  # for the last of v's columns
    scores: Strides
    values: Strides


class Prefill(NamedTuple):
    grid: Grid
    heads: Heads
    widths: Table
    key_row: int  # bytes, once converted; values lie in steps, as the instruction takes them
    value_row: int
    q_panel: int
    acc_panel: int
    # In scratch.
    q: int
    acc: int
    state: int  # for each vector of queries, the greatest score and the sum of weights
    keys: int
    values: int
    scores: int
    biases: int


class PrefillKernel(NamedTuple):
    operands: Operands
    instruction: Instruction
    vectors: int  # in a panel

    def generate(self, module: Module, isa: Isa) -> None:
        _Task(module, isa, self).generate()


class _Task(AttentionTask):
    def __init__(self, module: Module, isa: Isa, spec: PrefillKernel) -> None:
        super().__init__(module, isa, spec.operands, Prefill)
        self.operand, self.depth = spec.instruction.operand, spec.instruction.depth
        self.panel, self.pitch = spec.vectors * self.lanes, spec.vectors * isa.vector
        self.scores, self.biases = (
            self.scratch + x for x in (self.record.scores, self.record.biases)
        )

    def generate(self) -> None:
        function, heads = self.function, self.heads
        with function.loop(self.first_item, self.end_item) as item:
            self.begin(item)
            with function.loop(0, self.rows, self.lanes) as row:
                self.start_vector(row)
            first = (self.query(0).stop - heads.window).at_least(0) // BLOCK * BLOCK
            end = self.query(self.rows).stop
            following = self.locate(item + 1)
            with function.loop(first, end, BLOCK) as start:
                self.ahead = [
                    (start + BLOCK < end).select(
                        self.key(x, start + BLOCK), (following + 8 * x).load(POINTER)
                    )
                    for x in (K, V)
                ]
                self.block(start, (end - start).at_most(BLOCK))
                with function.when(start + BLOCK < end):
                    self.leave_if_stopped()
            with function.loop(0, self.rows, self.lanes) as row:
                self.store_vector(row)

    def in_panels(self, start: Value, panel: Value, row: Value) -> Value:
        return self.scratch + (start + row // self.panel * panel + row % self.panel * self.size)

    def acc(self, row: Value) -> Value:
        return self.in_panels(self.record.acc, self.record.acc_panel, row)

    def state(self, row: Value) -> tuple[Value, Value]:
        place = self.scratch + (self.record.state + row * (2 * self.size))
        return place, place + self.isa.vector

    def start_vector(self, row: Value) -> None:
        target = self.in_panels(self.record.q, self.record.q_panel, row)
        span = self.lanes * self.depth
        queries = [self.query(row + i).pointer("q") for i in range(self.lanes)]
        with self.function.loop(0, self.heads.depth, span) as at:
            count, start = self.heads.depth - at, target + at // self.depth * self.pitch
            lines = [
                self.read(Q, q, at, count, self.operand, span).view(self.real) for q in queries
            ]
            for i, step in enumerate(transpose(lines)):
                (start + i * self.pitch).store(step)
        acc, (greatest, total) = self.acc(row), self.state(row)
        with self.function.loop(0, self.heads.value_depth) as column:
            (acc + column * self.pitch).store(self.zero)
        greatest.store(self.lowest)
        total.store(self.zero)

    def store_vector(self, row: Value) -> None:
        acc, factor = self.acc(row), normaliser(self.state(row)[1].load(self.real))
        with self.function.loop(0, self.heads.value_depth, self.lanes) as at:
            columns = [
                (acc + (at + i) * self.pitch).load(self.real) * factor for i in range(self.lanes)
            ]
            for i, values in reversed(
                list(enumerate(transpose(columns)))
            ):  # spare ones are overwritten
                self.write(
                    self.query(row + i).pointer("out"), at, values, self.heads.value_depth - at
                )

    def block(self, start: Value, length: Value) -> None:
        function, heads, record = self.function, self.heads, self.record
        is_ready, is_finite = (Variable(function.constant(x, BIT)) for x in (0, 1))
        with function.loop(0, self.rows, self.panel) as first:
            rows = (self.rows - first).at_most(self.panel)
            earliest, latest = (self.query(x).stop - start for x in (first, first + rows - 1))
            count = (earliest - heads.window < length).select(latest.at_most(length).at_least(0), 0)
            count, is_biased = self.visible(first, rows, start, count)
            with function.when(count > 0):
                with function.when(~is_ready.value):
                    is_ready.value = is_ready.value.like(1)
                    is_finite.value = self.convert_block(start, length)
                width = Record(
                    Width, record.table("widths") + (rows - 1) // self.lanes * size_of(Width)
                )
                q = self.in_panels(record.q, record.q_panel, first)
                strips = (count - 1) // width.rows + 1
                self.multiply(
                    width.kernel, width.scores, record.keys, q, self.scores, heads.depth, strips, 0
                )
                is_cut = (earliest < count) | (latest > heads.window)
                with function.loop(first, first + rows, self.lanes) as row:
                    self.softmax(row, start, count, is_cut, is_biased, is_finite.value)
                whole, acc = heads.value_depth // width.rows, self.acc(first)
                self.multiply(
                    width.kernel, width.values, record.values, self.scores, acc, count, whole, 1
                )
                with function.when(width.edge.differs(0)):
                    rest = (
                        record.values + whole * width.values.a_strip,
                        self.scores,
                        acc + whole * width.rows * self.pitch,
                    )
                    self.multiply(width.edge, width.values, *rest, count, 1, 1)

    def multiply(
        self,
        kernel: Value,
        strides: Record,
        a: Value,
        b: Value,
        acc: Value,
        k: Value,
        strips: Operand,
        continued: int,
    ) -> None:
        places = strides.address, self.scratch + a, b, acc, b
        self.function.call(None, kernel, *places, k, strips, 1, 0, 0, continued, 0)

    def convert_block(self, start: Value, length: Value) -> Value:
        """Copies keys and values. Says whether all values were finite; others become zeros, since a
        weight of 0 would not hide them."""
        function = self.function
        heads = self.heads
        record = self.record
        span = self.lanes * self.depth
        with function.loop(0, length) as i:
            key, target = self.key(K, start + i), self.scratch + (record.keys + i * record.key_row)
            for at, count in spans(heads.depth, span):
                (target + at * self.operand.size).store(
                    self.read(K, key, at, count, self.operand, span)
                )
        finite = Variable(function.constant(1, BIT.vector(self.lanes)))
        is_exact = self.depth == 1 or self.operands.tensors[V].dtype == self.operand
        with function.loop(0, length, self.depth) as i:
            target = self.scratch + (record.values + i // self.depth * record.value_row)
            rows = [self.key(V, start + (i + j).at_most(length - 1)) for j in range(self.depth)]
            for at, count in spans(heads.value_depth, self.lanes):
                kept = []
                for values in (self.read(V, row, at, count) for row in rows):
                    finite.value &= (is_finite := abs(values) < math.inf)
                    if not is_exact:  # rounding must not make them infinite either
                        values = values.at_least(-_MOST_BFLOAT16).at_most(_MOST_BFLOAT16)
                    kept.append(is_finite.select(values, 0))
                (target + at * self.size).store(self.as_step(kept, is_exact))
        return ~(~finite.value).any()

    def as_step(self, rows: list[Value], is_exact: bool = False) -> Value:
        """For bfloat16's instruction, two rows become one of pairs, rounded to the nearest."""
        if self.depth == 1:
            return rows[0]
        low, high = (x.view(U32) + (0 if is_exact else 0x8000) for x in rows)
        return low >> 16 | high & 0xFFFF0000

    def softmax(
        self,
        row: Value,
        start: Value,
        count: Value,
        is_cut: Value,
        is_biased: Value,
        is_finite: Value,
    ) -> None:
        """Turns one vector of queries' products into weights, in place."""
        function = self.function
        scores = self.scores + row % self.panel * self.size
        greatest, total = self.state(row)
        old, acc = greatest.load(self.real), self.acc(row)
        peaks = [Variable(old), Variable(old)]

        def scan(score: Callable[[Value, Value], Value]) -> None:
            with function.loop(0, count) as key:
                place = scores + key * self.pitch
                place.store(found := score(place.load(self.real), key))
                # Two chains, in turn, hide the latency.
                peaks[0].value, peaks[1].value = peaks[1].value, peaks[0].value.at_least(found)

        with function.when(~(is_cut | is_biased)):
            scan(lambda product, _: self.score(product))
        with function.when(is_cut | is_biased):
            ends = function.vector([self.query(row + i).stop - start for i in range(self.lanes)])
            high, low = (
                x.at_least(0).at_most(BLOCK).to(I32) for x in (ends, ends - self.heads.window)
            )

            def cut(score: Value, key: Value) -> Value:
                return ((key.to(I32) >= low) & (key.to(I32) < high)).select(score, -math.inf)

            with function.when(~is_biased):
                scan(lambda product, key: cut(self.score(product), key))
            with function.when(is_biased):
                if self.operands.is_masked:
                    bias = self.biases_of(row, start, count)
                    scan(lambda product, key: cut(self.score(product, bias(key)), key))

        greatest.store(new := peaks[0].value.at_least(peaks[1].value))
        fade, earlier = self.fade(old, new), total.load(self.real)
        with (
            function.when((fade.differs(1) & earlier.differs(0)).any()),
            function.loop(0, self.heads.value_depth) as column,
        ):
            (acc + column * self.pitch).store((acc + column * self.pitch).load(self.real) * fade)
        with function.when(~is_finite, rarely=True):
            self.add_infinities(scores, acc, start, count)

        (scores + count * self.pitch).store(self.zero.like(-math.inf))  # to complete a pair
        added, (ahead, stride) = Variable(self.zero), self.share_to_fetch(row)
        with function.loop(0, count, 2) as key:
            for i, line in product((0, 1), (0, 1)):
                (ahead + ((key + i) * stride + line * CACHE_LINE)).prefetch(level=2)
            pair = ((scores + (key + i) * self.pitch).load(self.real) for i in (0, 1))
            weights = [self.elementary.weight(score - new, self.depth > 1) for score in pair]
            added.value += weights[0] + weights[1]
            for i in range(0, 2, self.depth):
                (scores + (key // self.depth + i) * self.pitch).store(
                    self.as_step(weights[i:][: self.depth])
                )
        total.store(earlier.times_plus(fade, added.value))

    def share_to_fetch(self, row: Value) -> tuple[Value, Value]:
        """While it weighs this block, each vector of queries fetches two cache lines of each key,
        or of each value, in the next. Gives the first one's address, and the stride."""
        turn = row // self.lanes
        is_key, offset = (turn & 1).equals(0), turn // 2 * (2 * CACHE_LINE)
        sizes = (
            x * self.operands.tensors[i].dtype.size
            for x, i in ((self.heads.depth, K), (self.heads.value_depth, V))
        )
        is_due = offset < is_key.select(*sizes)
        start = is_key.select(*self.ahead)
        stride = is_key.select(self.heads.k.row, self.heads.v.row)
        return is_due.select(start + offset, self.scores), is_due.select(stride, 0)

    def biases_of(self, row: Value, start: Value, count: Value) -> Callable[[Value], Value]:
        """A function that gives the mask of a key, along this vector of queries."""
        is_shared = self.operands.tensors[MASK].repeats
        with self.function.loop(0, count, self.lanes) as at:
            lines = [
                self.bias(row + i, start + at, count - at)
                for i in range(1 if is_shared else self.lanes)
            ]
            for i, biases in enumerate(lines if is_shared else transpose(lines)):
                (self.biases + (at * self.size if is_shared else (at + i) * self.isa.vector)).store(
                    biases
                )
        if is_shared:
            return lambda key: (
                (self.biases + key * self.size).load(self.real.vector(0)).splat(self.lanes)
            )
        return lambda key: (self.biases + key * self.isa.vector).load(self.real)

    def add_infinities(self, scores: Value, acc: Value, start: Value, count: Value) -> None:
        """Gives the values that `convert_block` left out to the queries that see them."""
        function = self.function
        with function.loop(0, count) as key, function.loop(0, self.heads.value_depth) as column:
            value = self.read(V, self.key(V, start + key), column, None, lanes=1).lane(0)
            with function.when(~(abs(value) < math.inf)):
                old = (acc + column * self.pitch).load(self.real)
                is_hidden = (scores + key * self.pitch).load(self.real).equals(-math.inf)
                (acc + column * self.pitch).store(is_hidden.select(old, old + value))
