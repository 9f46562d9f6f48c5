"""A search as a program: clear the lists, multiply into them, and sort them.

Its slots are the problem's tensors with the values as the result, then the indices and their size.
"""

import math
from collections.abc import Callable
from functools import partial

from ...core.counting import ceil_div, round_up
from ...core.dtypes import FLOAT64, INT64
from ...core.problem import RESULT, Matrices, Problem
from ..grid import slots_of
from ..quant.plan import planner_for
from ..runtime.program import Program, Step, Summary, slot, task_cycles, threads_for, workspace
from ..splitk import program_for
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from ..target.vectors import Access
from . import measure
from .candidates import CANDIDATE, LIST_HEAD, RANGE_SHIFT, Candidates, Clear, Lists
from .lengths import Corpus, Lengths
from .sort import Sort, SortPiece

_MOST_BYTES_FOR_RANGES = 16 << 20


def plan(isa: Isa, problem: Problem, most_threads: int) -> Program:
    assert problem.selection
    k, n, queries = max(problem.selection.k, 1), problem.n, problem.matrices * problem.m
    key, count = problem.tensors[RESULT].dtype, len(problem.tensors)
    state = Matrices(INT64, False, (0,) * len(problem.batch), 0, 0, by_value=True)
    searched = problem._replace(tensors=(*problem.tensors, state))
    a, b, values, *inputs = slots_of(problem)
    tensors = [a, b, workspace(), *inputs, workspace()]
    if problem.selection.metric == "dot":
        kind = planner_for(problem)
        planner = kind(isa, kind.cheapest(isa, searched), most_threads)
        product, down = planner.step(tensors, _sink), planner.strategy.transposed
        summary: Callable[[], Summary] = partial(planner.summary, product)
        ahead = 2 * planner.block_columns * planner.strategy.along_k
    else:  # whose scores are rounded only once they are ranked
        searched = searched._replace(types=problem.types._replace(result=FLOAT64))
        product, summary = measure.step(isa, searched, tensors, _sink(searched), most_threads)
        down, ahead = False, 0

    # Where threads share a query, each one's range of the corpus has its own list, which then stays
    # in that core's cache.
    room, grid = min(n + 1, 2 * k + 4) * CANDIDATE, product.record.grid
    sharing = product.threads // (grid.items * (1 if down else grid.row_tasks))
    size = queries * (LIST_HEAD + room)
    ranges = max(1, min(sharing, n // (8 * k), _MOST_BYTES_FOR_RANGES // size))
    cycles = queries * k * (20 * ranges + 6 * math.log2(k) + 20)
    threads = threads_for(cycles, min(most_threads, queries))
    each = max(1, int(queries * task_cycles(cycles, threads) / cycles))
    start = round_up(queries * key.size, CACHE_LINE)
    # Threads that have no query of their own share the sorting, in several uneven pieces each.
    sorters = threads_for(cycles / 8, most_threads)
    pieces = 1 << (4 * sorters // queries - 1).bit_length() if sorters > queries else 1
    bounds, factor = start + size * ranges, (ranges << RANGE_SHIFT) // n
    lists = Lists(k, start, room, ranges, factor, queries, each, pieces, bounds)

    line, step = problem.tensors[1].column, problem.tensors[1].row
    corpus = Corpus(n, problem.k, line, step, ahead * line)
    epilogue = product.record.epilogue._replace(sink=[lists, corpus])
    product = product._replace(record=product.record._replace(epilogue=epilogue))
    used = bounds + 8 * queries * (pieces + 1) * (pieces > 1)
    program = program_for(product, summary, round_up(used, CACHE_LINE))
    tasks, results = ceil_div(queries, each), [workspace(), values, slot(count), slot(count + 1)]
    clear = Step(Clear(key), lists, [workspace()], tasks, threads_for(20 * queries, threads), 0)
    largest = problem.selection.largest
    sort = Sort(key, searched.types.result, problem.types.result, largest, pieces > 1)
    steps = [clear, *program.steps, Step(sort, lists, results, tasks, threads, cycles)]
    if sort.is_shared:
        steps.append(Step(SortPiece(sort), lists, results, queries * pieces, sorters, 0))
    return program._replace(steps=steps)


def _sink(problem: Problem) -> Candidates:
    assert problem.selection
    k, largest, down, is_masked, kind, *_ = problem.selection
    b = problem.tensors[0].transposed() if down else problem.tensors[1]
    is_along_k = abs(b.row) < abs(b.column)
    walked = (b.transposed(), problem.k) if is_along_k else (b, problem.m if down else problem.n)
    access = Access.along_rows(*walked)
    lengths = Lengths(kind == "inverse", is_along_k, access) if kind else None
    return Candidates(k == 1, largest, down, is_masked, lengths)
