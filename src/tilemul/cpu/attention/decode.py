"""Attention for a few queries, which waits for memory. Keys and values are read where they lie.

Vectors run along the depth for the two products, and along the keys for the softmax. Long keys are
split among tasks, whose states a second step merges in order.
"""

import math
from typing import NamedTuple

from ...jit.ir import BIT, I32, Module, Value, Variable
from ..grid import Grid
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from ..target.vectors import add_lanes, spans
from .task import AttentionTask, Heads, K, Operands, Q, V, normaliser

BLOCK = 32  # keys


class Decode(NamedTuple):
    grid: Grid  # whose K is the keys from `first_key` on
    heads: Heads
    first_key: int
    # A row's state is its accumulators, a vector of sums of weights, and its greatest score.
    state_row: int
    totals: int
    q_row: int
    # In scratch.
    q: int
    states: int  # unless the keys are split
    scores: int
    weights: int


class DecodeKernel(NamedTuple):
    operands: Operands
    rows: int  # that share each load, in registers
    vectors: int  # of values, at once
    adjoin: bool  # whether each key, and each value, starts where the last one ended

    def generate(self, module: Module, isa: Isa) -> None:
        _Task(module, isa, self).generate()


class MergeKernel(NamedTuple):
    """The second step. Its grid has no splits, and `task_k` is their number."""

    operands: Operands

    def generate(self, module: Module, isa: Isa) -> None:
        task = _Merging(module, isa, self.operands, Decode)
        with task.function.loop(task.first_item, task.end_item) as item:
            task.begin(item)
            task.merge(task.shared_states(item, task.grid.task_k), task.grid.task_k)


class _Merging(AttentionTask):
    def shared_states(self, item: Value, splits: Value) -> Value:
        return self.last_argument + item * splits * self.m * self.record.state_row

    def merge(self, states: Value, splits: Value) -> None:
        function, record, stride = self.function, self.record, self.m * self.record.state_row
        with function.loop(0, self.rows) as row:
            first = states + row * record.state_row
            greatest, total = Variable(self.lowest), Variable(self.zero)
            with function.loop(0, splits * stride, stride) as at:
                peak = (first + (at + record.totals + self.isa.vector)).load(self.real)
                greatest.value = greatest.value.at_least(peak)
            with function.loop(0, splits * stride, stride) as at:  # each maximum becomes a factor
                totals = first + (at + record.totals)
                fade = self.fade((totals + self.isa.vector).load(self.real), greatest.value)
                (totals + self.isa.vector).store(fade)
                total.value = totals.load(self.real).times_plus(fade, total.value)
            factor = normaliser(total.value.folded(Value.__add__))
            for column, count in spans(self.heads.value_depth, self.lanes):
                acc = Variable(self.zero)
                with function.loop(0, splits * stride, stride) as at:
                    fade = (first + (at + record.totals + self.isa.vector)).load(self.real)
                    acc.value = (
                        (first + (at + column * self.size))
                        .load(self.real)
                        .times_plus(fade, acc.value)
                    )
                self.write(self.query(row).pointer("out"), column, acc.value * factor, count)


class _Task(_Merging):
    def __init__(self, module: Module, isa: Isa, spec: DecodeKernel) -> None:
        super().__init__(module, isa, spec.operands, Decode)
        self.spec, self.line = spec, BLOCK * self.size
        self.scores, self.weights = (
            self.scratch + x for x in (self.record.scores, self.record.weights)
        )

    def generate(self) -> None:
        function, record, grid = self.function, self.record, self.grid
        first = record.first_key + self.split * grid.task_k
        end, is_split = (first + grid.task_k).at_most(self.heads.keys), grid.splits > 1
        with function.loop(self.first_item, self.end_item) as item:
            self.begin(item)
            shared = self.shared_states(item, grid.splits) + self.split * self.m * record.state_row
            self.states = is_split.select(shared, self.scratch + record.states)
            with function.loop(0, self.rows) as row:
                self.start_row(row)
            with function.loop(first, end, BLOCK) as start:
                count, _ = self.visible(
                    start.like(0), self.rows, start, (end - start).at_most(BLOCK)
                )
                with function.when(count > 0), function.loop(0, self.rows, self.spec.rows) as row:
                    self.block(row, start, count)
                with function.when(
                    ((start - first) & (256 * BLOCK - 1)).equals(255 * BLOCK), rarely=True
                ):
                    self.leave_if_stopped()
            with function.when(~is_split):
                self.merge(self.states, grid.splits)

    def state(self, row: Value) -> Value:
        return self.states + row.at_most(self.rows - 1) * self.record.state_row

    def q(self, row: Value) -> Value:
        return self.scratch + (self.record.q + row.at_most(self.rows - 1) * self.record.q_row)

    def start_row(self, row: Value) -> None:
        for at, count in spans(self.heads.depth, self.lanes):
            (self.q(row) + at * self.size).store(
                self.read(Q, self.query(row).pointer("q"), at, count)
            )
        with self.function.loop(0, self.record.totals + 1, self.isa.vector) as at:
            (self.state(row) + at).store(self.zero)
        (self.state(row) + (self.record.totals + self.isa.vector)).store(self.lowest)

    def fetch(
        self, tensor: int, first: Value, keys: int, i: Value | int, at: Value, lanes: int
    ) -> None:
        """Keeps memory busy a block ahead, for a loop that takes `lanes` of each of so many keys in
        turn. If keys adjoin, it fetches as much in the order of memory, which is faster."""
        size = self.operands.tensors[tensor].dtype.size
        if not self.spec.adjoin:
            address = self.column_at(tensor, self.key(tensor, first + BLOCK + i), at)
        elif isinstance(i, int) and i * lanes * size % CACHE_LINE:
            return
        else:
            address = self.key(tensor, first + BLOCK) + at * (keys * size) + i * (lanes * size)
        for offset in range(0, lanes * size, CACHE_LINE):
            (address + offset).prefetch(level=2)

    def block(self, first: Value, start: Value, count: Value) -> None:
        function, is_hiding = self.function, Variable(self.function.constant(0, BIT))
        self.multiply_keys(first, start, count)
        with function.loop(0, (self.rows - first).at_most(self.spec.rows)) as i:
            is_hiding.value |= self.softmax(first + i, i * self.line, start, count)
        whole = self.heads.value_depth & -(self.spec.vectors * self.lanes)
        with (
            function.when(~is_hiding.value),
            function.loop(0, whole, self.spec.vectors * self.lanes) as at,
        ):
            self.add_values(first, start, count, at, self.spec.vectors, None)
        with function.loop(
            is_hiding.value.select(0, whole), self.heads.value_depth, self.lanes
        ) as at:
            self.add_values(first, start, count, at, 1, self.heads.value_depth - at)

    def multiply_keys(self, first: Value, start: Value, count: Value) -> None:
        """A tile has as many accumulators as a vector has lanes, so their sums make one vector."""
        rows, together = self.spec.rows, self.lanes // self.spec.rows
        queries = [self.q(first + i) for i in range(rows)]
        with self.function.loop(0, count, together) as key:
            indices = [start + (key + j).at_most(count - 1) for j in range(together)]
            totals = [[Variable(self.zero) for _ in indices] for _ in queries]
            for at, some in spans(self.heads.depth, self.lanes):
                factors = [(q + at * self.size).load(self.real) for q in queries]
                for j, index in enumerate(indices):
                    self.fetch(K, start + key, together, j, at, self.lanes)
                    values = self.read(K, self.key(K, index), at, some)
                    for factor, row in zip(factors, totals, strict=True):
                        row[j].value = factor.times_plus(values, row[j].value)
            products = add_lanes([total.value for row in totals for total in row])
            for i in range(rows):
                (self.scores + (key * self.size + i * self.line)).store(
                    products.shuffle(range(i * together, (i + 1) * together))
                )

    def softmax(self, row: Value, line: Value, start: Value, count: Value) -> Value:
        """Leaves scores and weights on that line. Says whether any key is hidden."""
        function, acc = self.function, self.state(row)
        totals, end = acc + self.record.totals, self.query(row).stop - start
        high, low = (x.at_least(0).at_most(count).to(I32) for x in (end, end - self.heads.window))
        old = (totals + self.isa.vector).load(self.real)
        peak, hiding = Variable(old), Variable(function.constant(0, BIT.vector(self.lanes)))
        with function.loop(0, count, self.lanes) as at:
            place = self.scores + (line + at * self.size)
            keys = function.lane_numbers(self.lanes) + at.to(I32)
            bias = self.bias(row, start + at, count - at) if self.operands.is_masked else None
            score = ((keys >= low) & (keys < high)).select(
                self.score(place.load(self.real), bias), -math.inf
            )
            place.store(score)
            peak.value = peak.value.at_least(score)
            hiding.value |= score.equals(-math.inf) & (keys < count.to(I32))
        new = peak.value.folded(Value.at_least)
        (totals + self.isa.vector).store(new)
        with function.when(new.differs(old).any()):
            fade = self.fade(old, new)
            with function.loop(0, self.record.totals + 1, self.isa.vector) as at:
                (acc + at).store((acc + at).load(self.real) * fade)
        added = Variable(self.zero)
        with function.loop(line, line + count * self.size, self.isa.vector) as at:
            (self.weights + at).store(
                weights := self.elementary.weight((self.scores + at).load(self.real) - new)
            )
            added.value += weights
        totals.store(totals.load(self.real) + added.value)
        return hiding.value.any()

    def add_values(
        self, first: Value, start: Value, count: Value, at: Value, vectors: int, some: Value | None
    ) -> None:
        """With `some` lanes, it also leaves out hidden keys, whose values might be NaN."""
        scalar, last = self.real.vector(0), self.rows - first - 1
        lines = [last.at_most(i) * self.line for i in range(self.spec.rows)]
        totals = [[Variable(self.zero) for _ in range(vectors)] for _ in lines]
        with self.function.loop(0, count) as key:
            self.fetch(V, start, BLOCK, key, at, vectors * self.lanes)
            values = [
                self.read(V, self.key(V, start + key), at + j * self.lanes, some)
                for j in range(vectors)
            ]
            for line, row in zip(lines, totals, strict=True):
                weight = (self.weights + (line + key * self.size)).load(scalar).splat(self.lanes)
                score = (self.scores + (line + key * self.size)).load(scalar).splat(self.lanes)
                for value, total in zip(values, row, strict=True):
                    added = weight.times_plus(value, total.value)
                    total.value = (
                        added
                        if some is None
                        else score.equals(-math.inf).select(total.value, added)
                    )
        for i, row in enumerate(totals):
            with self.function.when(i <= last):
                for j, total in enumerate(row):
                    place = self.state(first + i) + (at + j * self.lanes) * self.size
                    place.store(place.load(self.real) + total.value)
