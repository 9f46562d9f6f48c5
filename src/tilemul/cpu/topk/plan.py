"""A search as a program: clear the lists, multiply into them, and sort them.

Its slots are the problem's tensors with the values as the result, then the indices and their size.
"""

import math
from functools import partial

from ...core.counting import ceil_div, round_up
from ...core.dtypes import INT64
from ...core.problem import RESULT, Matrices, Problem
from ..grid import slots_of
from ..quant.plan import planner_for
from ..runtime.program import Program, Step, slot, task_cycles, threads_for, workspace
from ..splitk import program_for
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from ..target.vectors import Access
from .candidates import CANDIDATE, LIST_HEAD, RANGE_SHIFT, Candidates, Clear, Lists
from .lengths import Corpus, Lengths
from .sort import Sort

_MOST_BYTES_FOR_RANGES = 16 << 20


def plan(isa: Isa, problem: Problem, most_threads: int) -> Program:
    assert problem.selection
    k, n, queries = max(problem.selection.k, 1), problem.n, problem.matrices * problem.m
    key, count = problem.tensors[RESULT].dtype, len(problem.tensors)
    state = Matrices(INT64, False, (0,) * len(problem.batch), 0, 0, by_value=True)
    with_state, kind = problem._replace(tensors=(*problem.tensors, state)), planner_for(problem)
    planner = kind(isa, kind.cheapest(isa, with_state), most_threads)
    a, b, values, *inputs = slots_of(problem)
    product = planner.step([a, b, workspace(), *inputs, workspace()], _sink)

    # Where threads share a query, each one's range of the corpus has its own list, which then stays
    # in that core's cache.
    room, grid = min(n + 1, 2 * k + 4) * CANDIDATE, product.record.grid
    sharing = product.threads // (
        grid.items * (1 if planner.strategy.transposed else grid.row_tasks)
    )
    size = queries * (LIST_HEAD + room)
    ranges = max(1, min(sharing, n // (8 * k), _MOST_BYTES_FOR_RANGES // size))
    cycles = queries * k * (20 * ranges + 6 * math.log2(k) + 20)
    threads = threads_for(cycles, min(most_threads, queries))
    each, start = (
        max(1, int(queries * task_cycles(cycles, threads) / cycles)),
        round_up(queries * key.size, CACHE_LINE),
    )
    lists = Lists(k, start, room, ranges, (ranges << RANGE_SHIFT) // n, queries, each)

    line, step = problem.tensors[1].column, problem.tensors[1].row
    corpus = Corpus(
        problem.k, line, step, 2 * planner.block_columns * line * planner.strategy.along_k
    )
    epilogue = product.record.epilogue._replace(sink=[lists, corpus])
    product = product._replace(record=product.record._replace(epilogue=epilogue))
    program = program_for(
        product, partial(planner.summary, product), round_up(start + size * ranges, CACHE_LINE)
    )
    tasks, results = ceil_div(queries, each), [workspace(), values, slot(count), slot(count + 1)]
    clear = Step(Clear(key), lists, [workspace()], tasks, threads_for(20 * queries, threads), 0)
    sort = Step(
        Sort(key, problem.types.result, problem.selection.largest),
        lists,
        results,
        tasks,
        threads,
        cycles,
    )
    return program._replace(steps=[clear, *program.steps, sort])


def _sink(problem: Problem) -> Candidates:
    assert problem.selection
    k, largest, down, is_masked, kind = problem.selection
    b = problem.tensors[0].transposed() if down else problem.tensors[1]
    is_along_k = abs(b.row) < abs(b.column)
    # A stride of 0 is gathered like any other, which leaves zeros in the lanes past the end.
    is_unit = (b.row if is_along_k else b.column) == b.dtype.size
    access = Access(b.dtype, b.byte_swapped, "unit" if is_unit else "any")
    lengths = Lengths(kind == "inverse", is_along_k, access) if kind else None
    return Candidates(k == 1, largest, down, is_masked, lengths)
