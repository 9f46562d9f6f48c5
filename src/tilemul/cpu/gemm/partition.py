"""Cutting a strategy's work into tasks, and choosing how many threads take them."""

from functools import lru_cache

from ... import system
from ...core.counting import ceil_div, even_share, round_up
from ..epilogue import is_column_major
from ..grid import Partition
from ..runtime.program import task_cycles, threads_for
from ..splitk import split_length
from ..target.caches import BYTES_A_CYCLE, CACHE_LINE, PAGE
from .strategies import Strategy

_TASK_CYCLES = 300  # to claim and set up a task
_PIECE_CYCLES = 60  # for prefetching to pick up after a jump
_MAPPED_PAGES = 1024  # half of what a second-level TLB holds
_MAX_ACC = 1 << 20  # elements in a task, which bounds its scratch
_MAX_PACKED_A = 4 << 20  # bytes
_COLUMN_MAJOR_ROWS = 240  # whose accumulators wait in the cache, to be stored down the columns
_LEAST_IM2COL_ROWS = 96  # to repay fetching the whole filter
_MAX_SPLIT_RESULT = 1 << 15
# One thread adds the splits up, so only long ones are worth having many of.
_SPLITS, _MAX_SPLITS, _LONG_SPLIT_CYCLES = 32, 512, 500_000
_MAX_SPLITS_BYTES = 8 << 20


def partition(strategy: Strategy, most_threads: int, quickly: bool = False) -> Partition:
    """`quickly` gives a small result one task for each thread, without a search."""
    problem = strategy.problem
    m, k, n, count = problem.m, problem.k, problem.n, problem.matrices
    a, b, result = (tensor.dtype.size for tensor in problem.tensors[:3])
    traffic = count * (m * k * a + k * n * b + m * n * result) / BYTES_A_CYCLE
    cycles = max(strategy.total_cycles, traffic)
    threads = threads_for(cycles, most_threads)

    if (split := _split_of_k(strategy, cycles)) < k:
        splits = ceil_div(k, split)
        columns = even_share(n, ceil_div(n, ceil_div(threads, splits)), strategy.tile_columns)
        return Partition(threads, 1, m, columns, split, cycles)
    if not quickly or m > _most_rows(strategy) or max(m, 64) * n > _MAX_ACC:
        rows, columns = _rectangle(strategy, threads, cycles / strategy.total_cycles)
    elif m >= n:
        rows, columns = round_up(ceil_div(m, threads), strategy.tile_rows), n
    else:
        rows, columns = m, round_up(ceil_div(n, threads), strategy.column_unit)
    if problem.triangle:  # the grid pairs a long task with a short one
        pieces = round_up(
            ceil_div(m, min(rows, _most_rows(strategy))), 2 * threads if threads > 1 else 1
        )
        rows = even_share(m, ceil_div(m, pieces), strategy.tile_rows)
        columns = even_share(n, _MAX_ACC // max(rows, 64), strategy.column_unit)
    items = 1
    if rows >= m and columns >= n:
        items = max(1, int(count * task_cycles(cycles, threads) / cycles))
    return Partition(threads, items, rows, columns, max(k, 1), cycles)


def _split_of_k(strategy: Strategy, cycles: float) -> int:
    problem, a, b = strategy.problem, strategy.a, strategy.b
    m, k, n = problem.m, problem.k, problem.n
    # Rows of b that stream from memory are best left whole; otherwise K must be the long side.
    streams = b.layout.order == "lines" and not b.packed and m <= strategy.tile_rows
    least = 128 * m if streams else max(1024 if strategy.along_k else 256, 8 * max(m, n))
    if k < 2 * least or m * n > _MAX_SPLIT_RESULT or m > _most_rows(strategy):
        return k
    fit = _MAX_SPLITS_BYTES // (8 * n * (m + strategy.shifted * strategy.tile_rows))
    most = min(max(_SPLITS, int(cycles // _LONG_SPLIT_CYCLES)), _MAX_SPLITS, fit, k // least)
    in_runs = a.layout.folded or b.layout.folded or strategy.instruction.has_tile_registers
    return split_length(problem, k, cycles, most, 64 if in_runs else 16, halving=True)


def _most_rows(strategy: Strategy) -> int:
    problem = strategy.problem
    most = _COLUMN_MAJOR_ROWS if is_column_major(problem) else 2048
    if problem.window:  # im2col's rows overlap, and should stay in the level-2 cache
        row = problem.k * strategy.a.dtype.size // problem.window.width.taps + 1
        most = min(most, max(_LEAST_IM2COL_ROWS, system.caches().level2 // 4 // row))
    length = problem.k if problem.window else strategy.block_k
    return max(1, min(most, _MAX_PACKED_A // max(1, length * strategy.a.dtype.size)))


def _rectangle(strategy: Strategy, threads: int, slowdown: float) -> tuple[int, int]:
    """The rows and columns of a task that end the step soonest.

    Cutting the rows repeats the packing of b, and cutting the columns that of a.
    """
    problem, level2 = strategy.problem, system.caches().level2
    m, k, n, result = problem.m, problem.k, problem.n, problem.tensors[2]
    element = strategy.cycles * slowdown / (m * n)
    a_line = strategy.a.cycles + k * problem.tensors[0].dtype.size / BYTES_A_CYCLE / 2
    b_line = strategy.b.cycles + k * problem.tensors[1].dtype.size / BYTES_A_CYCLE / 2
    if strategy.b.layout.qblock:  # a model's weights come from memory, best to one core each
        b_line += k / BYTES_A_CYCLE
    cached_rows = level2 // 4 // (strategy.block_k * strategy.a.dtype.size)
    # Threads never run quite level, and the last task's end is waited for. A slow core takes about
    # twice as long over it.
    lag = 0 if threads == 1 else 1 if system.has_slow_cores() else 0.05

    def cycles(size: tuple[int, int]) -> float:
        rows, columns = size
        tasks = problem.matrices * ceil_div(m, rows) * ceil_div(n, columns)
        spills = strategy.a.packed and rows > cached_rows
        each = rows * columns * element + rows * a_line * (1 + spills) + columns * b_line
        if columns < n:  # each row of the result, and of a b that lies in rows, is then in pieces
            each += _PIECE_CYCLES * (rows + k * (strategy.b.layout.order == "lines"))
        if rows < m and 0 < abs(result.row) < CACHE_LINE and threads > 1:  # to the same lines
            each += _PIECE_CYCLES * min(columns, ceil_div(columns * abs(result.column), CACHE_LINE))
        return (ceil_div(tasks, threads) + lag) * (each + _TASK_CYCLES)

    # Each block of b walks all the task's rows of a and of the result, so their pages must fit.
    pages = sum(min(1, abs(tensor.row) / PAGE) for tensor in (problem.tensors[0], result))
    heights = _cuts(
        m,
        min(_most_rows(strategy), int(_MAPPED_PAGES / max(pages, 0.5))),
        strategy.tile_rows,
        threads,
    )
    if strategy.a.packed and m > cached_rows:
        heights += _cuts(m, max(cached_rows - strategy.tile_rows, 1), strategy.tile_rows, threads)
    unit = strategy.column_unit
    widest = (min(n, _MAX_ACC // max(rows, 64)) for rows in heights)
    pairs = zip(heights, widest, strict=True)
    return min(((r, c) for r, most in pairs for c in _cuts(n, most, unit, threads)), key=cycles)


@lru_cache(1024)
def _cuts(total: int, most: int, unit: int, threads: int) -> tuple[int, ...]:
    """Sizes of piece worth trying: the largest, and those that share out evenly."""
    fewest = ceil_div(total, most)
    counts = {fewest}
    if threads > 1:
        level = round_up(fewest, threads)
        counts |= {level << i for i in range(3 + system.has_slow_cores())}
        counts |= {fewest << i for i in range(1, threads.bit_length())}
    return tuple(sorted({even_share(total, ceil_div(total, count), unit) for count in counts}))
