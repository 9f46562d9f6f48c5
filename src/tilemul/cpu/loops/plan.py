"""Planning plain loops, for contractions such as "bi,bi->b" or "abc,cab->b".

Every axis counts by itself here, whether the product had it in its batch, rows or columns. Vectors
run along one that is kept, or along one that is summed, which has only a's and b's strides.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from ... import system
from ...core.axes import Digits, Dim, merge
from ...core.counting import ceil_div, even_share
from ...core.problem import RESULT, Matrices, Problem
from ..epilogue import EpilogueKernel, EpilogueRecord
from ..grid import Grid, Partition, grid_step, plain_summary, slots_of
from ..runtime.program import Program, Scratch, constant, task_cycles, threads_for
from ..splitk import program_for, split_length
from ..target.caches import CACHE_LINE, STREAMS, padded
from ..target.isa import Isa
from ..target.vectors import Access
from .kernel import LoopsKernel, LoopsRecord

_MOST_REUSE = 8  # past this, a microkernel is surely faster
_MOST_SUMMED_AXES = 8
_LONGEST_RUN, _LONGEST_SUM = 2048, 1 << 22  # that stay accurate, and answer signals
_TASK_ACC = 4096  # that wait in the level-1 cache for the epilogue
_TRANSPOSED_SIDE = 64
_MOST_SPLIT_ACC, _MOST_SPLITS = 256, 64
_STEP_CYCLES = 2.8  # for a vector of products, at least
_MOST_GENERAL_CYCLES = 20_000  # for which gathering every lane is quicker than compiling
_FAR = 8 << 20  # bytes


class Loops(NamedTuple):
    batch: list[Dim]  # from the outermost, as `summed` is
    rows: Dim
    columns: Dim
    summed: list[Dim]
    along_k: bool = False
    streams: bool = False
    cycles: float = 0

    @property
    def along(self) -> Dim:
        """The axis that vectors lie on."""
        return self.summed[-1] if self.along_k else self.columns


def cheapest(isa: Isa, problem: Problem, bar: float) -> Loops | None:
    """If it takes fewer cycles than `bar`."""
    if _STEP_CYCLES * problem.matrices * problem.m * problem.k * problem.n > bar * isa.lanes(
        problem.types.acc
    ):
        return None
    best = min(ways(isa, problem), key=lambda loops: loops.cycles, default=None)
    return best if best and best.cycles < bar else None


def ways(isa: Isa, problem: Problem) -> Iterable[Loops]:
    """There are none where loops may not be used, or cannot win."""
    if problem.packing or problem.selection or problem.triangle or problem.tile != (None, None):
        return ()
    if problem.precision == "bfloat16":  # whether operands are rounded must not depend on M
        return ()
    is_thin = 0 < min(problem.m, problem.k, problem.n) <= _MOST_REUSE
    if not is_thin or problem.k > _LONGEST_SUM or isa.lanes(problem.types.acc) < 2:
        return ()
    kept, summed = _axes(problem)
    return _Ways(isa, problem, kept, summed).all() if len(summed) <= _MOST_SUMMED_AXES else ()


def _axes(problem: Problem) -> tuple[list[Dim], list[Dim]]:
    """Those that are kept, and those that are summed."""

    def digits(tensor: Matrices, side: int, size: int) -> Digits:
        return tensor.folds[side] if tensor.folds else ((size, tensor.strides[side - 2]),)

    m, k, n, (a, b, *stored) = problem.m, problem.k, problem.n, problem.tensors
    batch = zip(problem.batch, zip(*(x.batch for x in problem.tensors), strict=True), strict=True)
    rows = _refined(digits(a, 0, m), ((m, 0),), *(digits(x, 0, m) for x in stored))
    columns = _refined(((n, 0),), digits(b, 1, n), *(digits(x, 1, n) for x in stored))
    kept = _merged([*(Dim(*axis) for axis in batch), *rows, *columns])
    return kept, _merged(_refined(digits(a, 1, k), digits(b, 0, k)))


def _refined(*ways: Digits) -> Iterator[Dim]:
    """One axis that each tensor folds in its own way, as parts that each walks by one stride."""
    stacks = [list(digits) for digits in ways]
    while all(stacks):
        size = min(stack[-1][0] for stack in stacks)
        yield Dim(size, tuple(stack[-1][1] for stack in stacks))
        for stack in stacks:
            whole, stride = stack.pop()
            stack += [(whole // size, stride * size)] * (whole > size)


def _merged(axes: Iterable[Dim]) -> list[Dim]:
    return merge(sorted(axes, key=lambda axis: max(map(abs, axis.strides))), any_order=True)


def _outermost_first(axes: Iterable[Dim], tensor: int) -> list[Dim]:
    return sorted(axes, key=lambda axis: -abs(axis.strides[tensor] or math.inf))


class _Ways:
    def __init__(self, isa: Isa, problem: Problem, kept: list[Dim], summed: list[Dim]) -> None:
        self.problem, self.kept, self.summed = problem, kept, summed
        self.lanes, self.results = isa.lanes(problem.types.acc), math.prod(x.size for x in kept)
        self.sizes = [tensor.dtype.size for tensor in problem.tensors[:3]]
        self.has_masks = isa.masked_stores and min(self.sizes[:2]) >= isa.masked_from
        self.bytes = [
            size * math.prod(x.size for x in kept + summed * (i < RESULT) if x.strides[i])
            for i, size in enumerate(self.sizes)
        ]
        self.larger = int(self.bytes[1] > self.bytes[0])
        self.none = Dim(1, (0,) * len(problem.tensors))

    def all(self) -> Iterator[Loops]:
        """The axes worth trying are those that lie innermost in some tensor, and the longest."""

        def worthy(axes: list[Dim], tensors: int) -> list[Dim]:
            inner = (x for i in range(tensors) for x in _outermost_first(axes, i)[-1:])
            return list(dict.fromkeys([*inner, *sorted(axes)[-1:]]))

        lengthwise = worthy(self.summed, 2)
        for columns in worthy(self.kept, 3) or [self.none]:
            rest = [axis for axis in self.kept if axis is not columns]
            for rows in worthy(rest, 3) or [self.none]:
                batch = _outermost_first((x for x in rest if x is not rows), self.larger)
                across = Loops(batch, rows, columns, self.in_order(columns))
                ways = [
                    across,
                    *(across._replace(summed=self.in_order(x), along_k=True) for x in lengthwise),
                ]
                ways += [across._replace(streams=True)] * (self.problem.k > 2 * STREAMS)
                for way in filter(self.is_accurate, ways):
                    cycles = self.cycles(way) + self.fetching(way, 0) + self.fetching(way, 1)
                    yield way._replace(cycles=cycles)

    def is_accurate(self, loops: Loops) -> bool:
        """Whether no one running sum is too long."""
        terms = [axis.size for axis in loops.summed] or [1]
        terms[-1] = ceil_div(
            terms[-1], self.lanes if loops.along_k else STREAMS if loops.streams else 1
        )
        return (math.prod(terms) if loops.streams else max(terms)) <= _LONGEST_RUN

    def in_order(self, along: Dim) -> list[Dim]:
        """The summed axes, so that an operand whose lanes lie apart uses up its cache lines."""
        apart = [abs(along.strides[i]) > self.sizes[i] for i in (0, 1)]
        leader = self.larger if apart[0] == apart[1] else apart.index(True)
        return sorted(_outermost_first(self.summed, leader), key=lambda axis: axis is along)

    def cycles(self, loops: Loops) -> float:
        """The constants are fitted to timings of some 3,000 random contractions' plans."""
        rows, columns, along = loops.rows, loops.columns, loops.along
        passes = self.problem.k / min(loops.summed[-1].size, STREAMS) if loops.streams else 1
        lanes, runs = self.lanes, self.results * self.problem.k / along.size
        gathers = sum(along.strides[i] not in (0, self.sizes[i]) for i in (0, 1))
        step = _STEP_CYCLES + 0.7 * lanes * gathers + 2.2 * (self.problem.types.acc.kind == "c")
        step += 1.2 * loops.along_k
        # A short row has no loop of its own, and its mask is made once.
        is_cheap = self.has_masks and along.size < lanes and not (loops.along_k or gathers)
        tail, row = (0, 3) if is_cheap else (3 * (along.size % lanes > 0), 11)
        cycles = runs * (ceil_div(along.size, lanes) * step + tail)
        cycles += 7 * runs if loops.along_k else 2 * passes * self.results / lanes
        cycles += self.results / columns.size * (row * passes + 35 / rows.size)
        if columns.strides[RESULT] != self.sizes[RESULT] and columns.size > 1:
            transposed = rows.strides[RESULT] == self.sizes[RESULT] and rows.size > 3
            cycles += self.results * (0.8 + 12 / rows.size if transposed else 3.5)
        return cycles

    def fetching(self, loops: Loops, operand: int) -> float:
        """Cycles for cache lines that are only partly used, and for jumps in far memory."""
        batch, rows, columns, summed = loops.batch, loops.rows, loops.columns, loops.summed[::-1]
        size, caches, k = self.bytes[operand], system.caches(), self.problem.k
        if size <= caches.level1:
            return 0
        passes = math.prod(axis.size for axis in (*batch, rows) if not axis.strides[operand])
        total, used = size * (passes if size > caches.level2 else 1), self.sizes[operand]
        is_short = loops.streams or k <= 2 * STREAMS
        near = [columns, *summed[: 2 - loops.streams], *[rows] * (is_short or k <= 64)]
        for axis in reversed(_outermost_first(near, operand)):
            used *= axis.size if 0 < abs(axis.strides[operand]) <= used else 1
        lines = total / min(used, CACHE_LINE)
        if loops.along_k:
            walk = [*summed, columns, rows]
        elif is_short:
            walk = [columns, rows, *batch[::-1]]
        else:
            walk = [columns._replace(size=min(columns.size, 4 * self.lanes)), *summed, columns]
        run = self.sizes[operand]
        for axis in walk:
            if abs(axis.strides[operand]) > max(run, 2 * CACHE_LINE):
                break
            run = max(run, axis.size * abs(axis.strides[operand]))
        return lines - total / CACHE_LINE + 4.7 * min(total / run, lines) * (size > _FAR)


def plan(isa: Isa, problem: Problem, loops: Loops, most_threads: int, general: bool) -> Program:
    batch, rows, columns = loops.batch, loops.rows, loops.columns
    if general := general and loops.cycles < _MOST_GENERAL_CYCLES:
        loops = loops._replace(summed=loops.summed or [Dim(1, (0, 0))])
    placing = problem._replace(
        batch=tuple(axis.size for axis in batch),
        m=rows.size,
        n=columns.size,
        tensors=tuple(
            x._replace(
                batch=tuple(axis.strides[i] for axis in batch),
                row=rows.strides[i],
                column=columns.strides[i],
                folds=None,
            )
            for i, x in enumerate(problem.tensors)
        ),
    )
    acc = problem.types.acc
    lanes = isa.lanes(problem.types.acc)
    k = loops.summed[0].size if loops.summed else 1
    most = _MOST_SPLITS if rows.size * columns.size <= _MOST_SPLIT_ACC else 1
    depth = split_length(placing, k, loops.cycles / 4, most)
    epilogue = EpilogueKernel.of(placing, acc, split=depth < k)
    direct, scratch = epilogue.is_needless, Scratch()
    tasks = _partition(placing, loops, lanes, epilogue.transposed, direct, most_threads)._replace(
        k=depth
    )
    if depth < k:
        tasks = tasks._replace(rows=rows.size, columns=columns.size)
    grid = Grid.of(tasks, (placing.matrices, rows.size, k, columns.size), placing)
    row = rows.strides[RESULT] if direct else padded((tasks.columns + lanes) * acc.size)
    scratch.reserve(0 if direct else row * tasks.rows)
    stored = EpilogueRecord.of(
        None if direct else epilogue, placing, row, acc.size, grid.splits, row * tasks.rows
    )
    axes = [x for axis in loops.summed for x in (axis.size, *axis.strides)]
    record = LoopsRecord._make([grid, stored, *rows.strides[:2], *columns.strides[:2], axes])

    along = loops.along
    a, b = (
        Access.of(problem.tensors[i]._replace(column=along.strides[i]), along.size) for i in (0, 1)
    )
    if general:
        a, b = (x._replace(columns="any") for x in (a, b))
    is_short = along.size < lanes and not general
    vectors = 1 if is_short or loops.along_k or "any" in (a.columns, b.columns) else 4
    kernel = LoopsKernel(
        a, b, acc, len(loops.summed), loops.along_k, vectors, loops.streams, is_short
    )
    step = grid_step(kernel, record, [constant(rows.size), *slots_of(problem)], tasks, scratch)
    tile = 1, 1 if loops.along_k else vectors * lanes
    return program_for(step, partial(plain_summary, isa, "plain loops", acc, tile, tasks, step))


def _partition(
    problem: Problem, loops: Loops, lanes: int, transposed: bool, direct: bool, most_threads: int
) -> Partition:
    m, n, threads = problem.m, problem.n, threads_for(loops.cycles, most_threads)
    results = int(task_cycles(loops.cycles, threads) / loops.cycles * problem.matrices * m * n)
    most = results if direct and not loops.streams else min(results, _TASK_ACC)
    widest = most // min(m, _TRANSPOSED_SIDE) if transposed else most
    columns = even_share(n, widest, 1 if loops.along_k else lanes)
    rows = even_share(m, most // min(n, columns), 1)
    return Partition(threads, max(1, results // (m * n)), rows, columns, problem.k, loops.cycles)
