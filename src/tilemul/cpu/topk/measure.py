"""Squared distances and cosines of pairs of vectors, summed in float64, so that nothing cancels.

A pair's score has the same bits wherever its vectors lie, so equal vectors always tie.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...core.counting import ceil_div, even_share
from ...core.dtypes import FLOAT64
from ...core.problem import Problem
from ...jit.ir import F64, Module, Value, Variable
from ..epilogue import EpilogueKernel, EpilogueRecord, Sink
from ..grid import Grid, GridTask, Partition, grid_step, plain_summary
from ..runtime.program import Binding, Scratch, Step, Summary, constant, task_cycles, threads_for
from ..target.caches import padded
from ..target.isa import Isa
from ..target.vectors import Access, add_lanes, read, spans

_BLOCK_BYTES = 1 << 17  # of b, which stay in the cache for all of a task's rows
_BAND = 1024  # scores that wait for the epilogue
_AHEAD = 8192  # bytes, at least


class Pairs(NamedTuple):
    grid: Grid  # whose columns are the chosen ones, if each row has its own
    epilogue: EpilogueRecord
    band_rows: int
    a_row: int  # strides
    a_step: int
    b_step: int
    b_column: int
    ahead: int  # bytes to what is fetched meanwhile


class Measure(NamedTuple):
    is_cosine: bool
    a: Access
    b: Access
    together: int  # columns
    chosen_by: int  # the tensor with each row's columns, of which a negative one is none; or 0

    def generate(self, module: Module, isa: Isa) -> None:
        task = GridTask(module, Pairs)
        function, pairs, end = task.function, task.record, task.row + task.rows
        with (
            function.loop(task.first_item, task.end_item) as item,
            function.loop(task.row, end, pairs.band_rows) as top,
        ):
            task.bases, rows = task.locate(item), (end - top).at_most(pairs.band_rows)
            with function.loop(0, rows) as row:
                self._row(isa, task, top + row, task.scratch + row * task.epilogue.acc_row)
            if not self.chosen_by:
                where = top, task.column, rows, task.columns
                task.call_epilogue(task.bases, task.scratch, task.scratch, *where)

    def _row(self, isa: Isa, task: GridTask, row: Value, acc: Value) -> None:
        function, pairs = task.function, task.record

        def column(at: Value) -> Value:
            if not self.chosen_by:
                return task.column + at
            return (task.base(self.chosen_by) + (row * task.grid.n + task.column + at) * 8).load()

        with function.loop(0, task.columns, self.together) as at:
            columns = (column((at + i).at_most(task.columns - 1)) for i in range(self.together))
            lines = [task.base(1) + x.at_least(0) * pairs.b_column for x in columns]
            (acc + at * 8).store(self._scores(isa, task, task.base(0) + row * pairs.a_row, lines))
        if self.chosen_by:
            with function.loop(0, task.columns) as at, function.when((found := column(at)) >= 0):
                task.call_epilogue(task.bases, acc + at * 8, acc, row, found, 1, 1)

    def _scores(self, isa: Isa, task: GridTask, a: Value, lines: list[Value]) -> Value:
        pairs, lanes = task.record, isa.lanes(FLOAT64)
        zeros = task.function.constant(0, F64.vector(lanes))
        own, sums, theirs = ([Variable(zeros) for _ in x] for x in ([a], lines, lines))

        def add(total: Variable, x: Value, y: Value) -> None:
            total.value = x.times_plus(y, total.value)

        for at, count in spans(task.grid.k, lanes):
            x = read(isa, self.a, a + at * pairs.a_step, pairs.a_step, lanes, count, FLOAT64)
            add(own[0], x, x)
            for line, total, squares in zip(lines, sums, theirs, strict=True):
                place = line + at * (
                    self.b.dtype.size if self.b.columns == "unit" else pairs.b_step
                )
                if self.b.columns == "unit" and not self.chosen_by:
                    (place + pairs.ahead).prefetch(level=2)
                y = read(isa, self.b, place, pairs.b_step, lanes, count, FLOAT64)
                add(total, *((x, y) if self.is_cosine else (x - y,) * 2))
                add(squares, y, y)  # LLVM drops the lengths that a distance does not use
        first, ours, others = (add_lanes([x.value for x in each]) for each in (sums, own, theirs))
        if not self.is_cosine:
            return first
        lengths = ours.lane(0).intrinsic("sqrt") * others.intrinsic("sqrt")
        return lengths.equals(0).select(0, (first / lengths).at_least(-1).at_most(1))


def pair_cycles(isa: Isa, depth: int, is_gathered: bool) -> float:
    return 3 + depth * (0.8 if is_gathered else 1.3 / isa.lanes(FLOAT64))


def step(
    isa: Isa, problem: Problem, tensors: Sequence[Binding], sink: Sink, most_threads: int
) -> tuple[Step, Callable[[], Summary]]:
    """Of a search, whose last tensor is its workspace."""
    assert problem.selection
    m, k, chosen, (a, b, *_) = problem.m, problem.k, problem.selection.chosen, problem.tensors
    accesses, n = [Access.along_rows(x, k) for x in (a, b.transposed())], chosen or problem.n
    each = pair_cycles(isa, k, accesses[1].columns != "unit") + 60 * bool(chosen)
    cycles = problem.matrices * m * (n * each + 60)
    threads, together = threads_for(cycles, most_threads), even_share(n, isa.lanes(FLOAT64), 1)
    pairs = max(1, int(problem.matrices * m * n * task_cycles(cycles, threads) / cycles))
    columns = even_share(n, min(pairs, _BAND, _BLOCK_BYTES // max(1, k * b.dtype.size)), together)
    rows = even_share(m, pairs // columns, 1)
    tasks = Partition(threads, max(1, pairs // (m * n)), rows, columns, max(k, 1), cycles)

    band, line, scratch = ceil_div(_BAND, columns), padded(8 * columns + isa.vector), Scratch()
    scratch.reserve(band * line)
    epilogue = EpilogueRecord.of(EpilogueKernel.of(problem, FLOAT64, sink=sink), problem, line, 8)
    grid, ahead = Grid.of(tasks, (problem.matrices, m, k, n), problem), together * b.column
    record = Pairs(grid, epilogue, band, a.row, a.column, b.row, b.column, max(ahead, _AHEAD))
    is_cosine, chosen_by = problem.selection.metric == "cosine", len(tensors) - 2 if chosen else 0
    kernel = Measure(is_cosine, accesses[0], accesses[1], together, chosen_by)
    found = grid_step(kernel, record, [constant(m), *tensors], tasks, scratch)
    return found, partial(plain_summary, isa, "pair by pair", FLOAT64, (1, together), tasks, found)
