"""Squared distances and cosines of pairs of vectors, summed in float64, so that nothing cancels.

Its slots are a (M, K), b (K, N), the float64 scores (M, W), and maybe int64 columns (M, W).
"""

import operator
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.dtypes import FLOAT64
from ...core.layout import Layout
from ...jit.ir import F64, Module, Value, Variable
from ..runtime.program import Program, Step, slot, task_cycles, threads_for
from ..runtime.task import Task
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from ..target.vectors import Access, read, spans

_BLOCK_BYTES = 1 << 17  # of b, which stay in the cache for all of a task's rows
_AHEAD = 8192  # bytes


class Pairs(NamedTuple):
    rows: int
    width: int
    depth: int
    task_rows: int
    task_width: int
    across: int  # tasks
    a_row: int  # strides
    a_step: int
    b_step: int
    b_column: int


class Measure(NamedTuple):
    is_cosine: bool
    a: Access
    b: Access
    is_chosen: bool  # whether each row names its columns; a negative one reads the first

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, Pairs)
        function, pairs = task.function, task.record
        a, b, scores = map(task.argument, range(3))
        top = task.index // pairs.across * pairs.task_rows
        left = task.index % pairs.across * pairs.task_width
        with (
            function.loop(top, (top + pairs.task_rows).at_most(pairs.rows)) as row,
            function.loop(left, (left + pairs.task_width).at_most(pairs.width)) as column,
        ):
            place = (row * pairs.width + column) * 8
            if self.is_chosen:
                column = (task.argument(3) + place).load().at_least(0)
            score = self._score(isa, task, a + row * pairs.a_row, b + column * pairs.b_column)
            (scores + place).store(score)

    def _score(self, isa: Isa, task: Task, a: Value, b: Value) -> Value:
        pairs, lanes = task.record, 2 * isa.lanes(FLOAT64)
        zeros = task.function.constant(0, F64.vector(lanes))
        sums = [Variable(zeros) for _ in range(3 if self.is_cosine else 1)]
        streams = self.b.columns == "unit" and not self.is_chosen
        for at, count in spans(pairs.depth, lanes):
            for offset in range(0, lanes * self.b.dtype.size * streams, CACHE_LINE):
                (b + (at * pairs.b_step + (_AHEAD + offset))).prefetch(level=2)
            x = read(isa, self.a, a + at * pairs.a_step, pairs.a_step, lanes, count, FLOAT64)
            y = read(isa, self.b, b + at * pairs.b_step, pairs.b_step, lanes, count, FLOAT64)
            factors = [(x, y), (x, x), (y, y)] if self.is_cosine else [(x - y,) * 2]
            for total, (u, v) in zip(sums, factors, strict=True):
                total.value = u.times_plus(v, total.value)
        first, *squares = (total.value.folded(operator.add).lane(0) for total in sums)
        if not self.is_cosine:
            return first
        lengths = squares[0].intrinsic("sqrt") * squares[1].intrinsic("sqrt")
        return lengths.equals(0).select(0, (first / lengths).at_least(-1).at_most(1))


def plan(
    a: Layout, b: Layout, width: int, is_cosine: bool, is_chosen: bool, most_threads: int
) -> Program:
    """For scores that are not empty."""
    (rows, depth), each = a.shape, 10 + a.shape[1] // 4
    cycles = rows * width * each
    threads = threads_for(cycles, most_threads)
    count = max(1, int(task_cycles(cycles, threads) / each))
    task_width = min(width, count, ceil_div(_BLOCK_BYTES, max(1, depth * b.dtype.size)))
    task_rows, across = count // task_width, ceil_div(width, task_width)
    pairs = Pairs(rows, width, depth, task_rows, task_width, across, *a.strides, *b.strides)
    kernel = Measure(is_cosine, _along(a, 1), _along(b, 0), is_chosen)
    slots, tasks = list(map(slot, range(3 + is_chosen))), ceil_div(rows, task_rows) * across
    return Program([Step(kernel, pairs, slots, tasks, min(threads, tasks), cycles)])


def _along(x: Layout, axis: int) -> Access:
    return Access(x.dtype, x.byte_swapped, "unit" if x.strides[axis] == x.dtype.size else "any")
