"""Planning a grouped product, for any routing: a plain product for each size that a chunk can have.

No strategy depends on the threads, and packed weights fix the order of summation, so a row has the
bits that `matmul` gives it on its own matrix.
"""

from functools import lru_cache, partial
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from ...core.counting import ceil_div, even_share
from ...core.problem import RESULT, Matrices, Problem, Routing
from ..gemm.macrokernel import Macrokernel
from ..gemm.plan import GemmPlanner
from ..gemm.register_tile import MAX_SIDE, rung_of
from ..gemm.strategies import Strategy
from ..grid import Partition, slots_of
from ..quant.plan import planner_for
from ..runtime.program import Program, Scratch, Step, Summary, threads_for, workspace
from ..runtime.records import size_of
from ..target.caches import BYTES_A_CYCLE, padded
from ..target.isa import Isa
from ..target.vectors import Access
from .routing import Chunk, Routes, RoutingTask
from .task import Grouped, GroupedTask, Move, Place, Rung

_MOST_ROWS = 256  # of a chunk, which repay reading a matrix many times over
_MOST_BYTES = 6 << 20  # of a chunk's rows of a
_MOST_RESULTS = 1 << 17  # of a task, which stay in the level-2 cache until they are scattered
_TASKS = 4  # for each thread: chunks differ in size, and the last is waited for
_ROUTING_CYCLES = 10  # for a row or a matrix


class _Planned(NamedTuple):
    rung: Rung
    planner: GemmPlanner
    step: Step
    scratch: int


def plan(isa: Isa, problem: Problem, routing: Routing, most_threads: int) -> Program:
    """The problem has one batch axis, of items. An item's rows seldom name one matrix twice, so no
    chunk is planned to have more rows than there are items."""
    (items,), item_rows, (*tensors, which) = problem.batch, problem.m, problem.tensors
    rows, moves = items * item_rows, _moves(problem, tensors)
    fit = _MOST_BYTES // max(1, problem.k * tensors[0].dtype.size)
    tallest = rung_of(max(1, min(items, _MOST_ROWS, fit)))
    plain = problem._replace(batch=(), m=0, tensors=tuple(tensors), routing=None)

    reached = max(1, routing.reached(items, item_rows))
    usual = min(tallest, rung_of(round(rows / reached) or 1))
    cycles = _cycles(_strategy(isa, plain, moves, usual)) * max(reached, rows / usual)
    threads = threads_for(cycles, most_threads)
    each = cycles / (_TASKS * threads) if threads > 1 else cycles
    rungs = {}
    for height in sorted(set(map(rung_of, range(1, tallest + 1)))):
        pieces = max(1, round(_cycles(_strategy(isa, plain, moves, height)) / each))
        rungs[height] = _rung(isa, plain, moves, height, pieces)

    chunks, space = min(rows, routing.matrices + rows // tallest), Scratch()
    space.reserve(8)
    sizes = size_of(Chunk) * chunks, 8 * rows, 8 * rows, 8 * routing.matrices
    strides, places = (*which.batch, which.row), map(space.reserve, sizes)
    routes = Routes(items, item_rows, routing.matrices, tallest, *strides, *places)
    *slots, indices = slots_of(problem)
    sorting = _ROUTING_CYCLES * (rows + routing.matrices)
    first = Step(RoutingTask(Access.of(which, 1)), routes, [workspace(), indices], 1, 1, sorting)

    column_tasks = max(x.step.tasks for x in rungs.values())
    table = [x.rung for x in rungs.values()]
    record = Grouped(
        Macrokernel(), item_rows, column_tasks, routing.stride, routes.chunks, routes.order, table
    )
    tasks, scratch = chunks * column_tasks, max(x.scratch for x in rungs.values())
    step = Step(
        GroupedTask(moves),
        record,
        [workspace(), *slots],
        tasks,
        min(threads, tasks),
        cycles,
        scratch,
    )
    return Program([first, step], space.size, partial(_summary, rungs[usual], step))


def _moves(problem: Problem, tensors: list[Matrices]) -> tuple[Move | None, ...]:
    def move(i: int, tensor: Matrices) -> Move | None:
        columns = Access.of(tensor, problem.n if i else problem.k).columns
        if i in (0, RESULT):
            return Move(tensor.dtype.size, "unit" if columns == "unit" else "any")
        return Move(tensor.dtype.size, columns) if i > 1 and any(tensor.strides[:-1]) else None

    return tuple(move(*pair) for pair in enumerate(tensors))


def _gathered(plain: Problem, moves: tuple[Move | None, ...], rows: int, columns: int) -> Problem:
    """The product of a chunk, whose rows in scratch have room for so many columns."""
    tensors = [x._replace(batch=()) for x in plain.tensors]
    for i, move in enumerate(moves):
        if move:
            step = move.size * (move.columns != "zero")
            pitch = padded((columns if i else plain.k) * step or move.size)
            tensors[i] = tensors[i]._replace(row=pitch, column=step)
    return plain._replace(m=rows, tensors=tuple(tensors), rows_vary=rows > MAX_SIDE)


@lru_cache(1024)
def _strategy(isa: Isa, plain: Problem, moves: tuple[Move | None, ...], rows: int) -> Strategy:
    ways = planner_for(plain).strategies.all(isa, _gathered(plain, moves, rows, plain.n), True)
    return min(takewhile(lambda x: not x.transposed, ways), key=attrgetter("total_cycles"))


def _cycles(strategy: Strategy) -> float:
    """Each chunk fetches its matrix from afar."""
    problem = strategy.problem
    bits = problem.packing.weights.bits if problem.packing else 8 * problem.tensors[1].dtype.size
    return max(strategy.total_cycles, problem.k * problem.n * bits / 8 / BYTES_A_CYCLE)


@lru_cache(1024)
def _rung(
    isa: Isa, plain: Problem, moves: tuple[Move | None, ...], rows: int, pieces: int
) -> _Planned:
    strategy = _strategy(isa, plain, moves, rows)
    widest = min(ceil_div(plain.n, pieces), _MOST_RESULTS // rows)
    columns = even_share(plain.n, widest, strategy.column_unit)
    problem = _gathered(plain, moves, rows, columns)
    tasks = Partition(1, 1, rows, columns, max(plain.k, 1), 0)
    planner = planner_for(plain)(isa, strategy._replace(problem=problem), 1, tasks=tasks)
    step, places = planner.step(slots_of(problem)), []
    for own, gathered, move in zip(plain.tensors, problem.tensors, moves, strict=True):
        start = planner.scratch.reserve(rows * gathered.row if move else 0)
        places.append(Place(own.batch[0], own.row, own.column, start, gathered.row))
    return _Planned(Rung(rows, [step.record], places), planner, step, planner.scratch.size)


def _summary(usual: _Planned, step: Step) -> Summary:
    summary = usual.planner.summary(usual.step._replace(tasks=step.tasks, threads=step.threads))
    return summary._replace(
        kernel=f"{summary.kernel}, on rows sorted by matrix", cycles=step.cycles
    )
