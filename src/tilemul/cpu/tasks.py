"""Cutting a method's work into tasks, and choosing how many threads take them."""

from typing import NamedTuple

from .. import system
from .methods import Method, TUNE
from .sizes import ceil_div, even_share, round_up

_THREAD_CYCLES = 8_000  # the least work that repays bringing in one more thread
_TASK_CYCLES = 300  # to claim and set up a task
_PIECE_CYCLES = 60  # for prefetching to pick up after a jump
_LONGEST_BATCH_CYCLES = 3_000_000  # signals are looked for between tasks
_BYTES_PER_CYCLE = 24  # that a core reads from the shared cache
_MAX_SUMS = 1 << 20  # elements in a task, which bounds its scratch
_MAX_PACKED_A = 4 << 20  # bytes
_MAX_SPLIT_RESULT = 1 << 14
_MAX_PARTS = 32


class Tasks(NamedTuple):
    threads: int
    items: int  # matrices of the batch in one task
    rows: int
    columns: int
    k: int
    cycles: float  # to expect of the whole job on one thread


def divide(method: Method, most_threads: int) -> Tasks:
    problem = method.problem
    m, k, n, count = problem.m, problem.k, problem.n, problem.count
    a, b, result = (tensor.dtype.size for tensor in problem.tensors[:3])
    traffic = count * (m * k * a + k * n * b + m * n * result) / _BYTES_PER_CYCLE
    cycles = max(method.total_cycles, traffic)
    threads = max(1, min(most_threads, int(cycles // _THREAD_CYCLES)))

    if (part := _part_of_k(method, cycles)) < k:
        parts = ceil_div(k, part)
        columns = even_share(n, ceil_div(n, ceil_div(threads, parts)), method.tile_columns)
        return Tasks(min(threads, parts * ceil_div(n, columns)), 1, m, columns, part, cycles)
    rows, columns = _rectangle(method, threads, cycles / method.total_cycles)
    if "task" in TUNE: rows, columns = even_share(m, ceil_div(m, TUNE["task"][0]), method.tile_rows), even_share(n, ceil_div(n, TUNE["task"][1]), method.tile_columns)
    items = 1
    if rows >= m and columns >= n:
        share = min(cycles / (threads * 4 if threads > 1 else 1), _LONGEST_BATCH_CYCLES)
        items = max(1, int(count * share / cycles))
    tasks = ceil_div(count, items) * ceil_div(m, rows) * ceil_div(n, columns)
    return Tasks(min(threads, tasks), items, rows, columns, max(k, 1), cycles)


def _part_of_k(method: Method, cycles: float) -> int:
    """A small result over a long K is summed in parts, whose number follows from the shape alone."""
    problem = method.problem
    m, k, n = problem.m, problem.k, problem.n
    if "parts" in TUNE: return round_up(ceil_div(k, TUNE["parts"]), 64)
    if problem.packing or problem.count > 1 or m * n > _MAX_SPLIT_RESULT or m > _most_rows(method):
        return k
    parts = min(_MAX_PARTS, k // max(256, 2 * min(m, n), max(m, n)), int(cycles // _THREAD_CYCLES))
    if parts < 2:
        return k
    return round_up(ceil_div(k, 1 << parts.bit_length() - 1), 64)


def _most_rows(method: Method) -> int:
    return min(2048, _MAX_PACKED_A // (method.block_k * method.a.dtype.size))


def _rectangle(method: Method, threads: int, slowdown: float) -> tuple[int, int]:
    """The rows and columns of a task that end the job soonest.

    Cutting the rows repeats the packing of b, and cutting the columns that of a.
    """
    problem, level2 = method.problem, system.caches().level2
    m, k, n = problem.m, problem.k, problem.n
    element = method.cycles * slowdown / (m * n)
    a_line = method.a.cycles + k * problem.tensors[0].dtype.size / _BYTES_PER_CYCLE / 2
    b_line = method.b.cycles + k * problem.tensors[1].dtype.size / _BYTES_PER_CYCLE / 2
    cached_rows = level2 // 4 // (method.block_k * method.a.dtype.size)

    def cycles(size: tuple[int, int]) -> float:
        rows, columns = size
        tasks = problem.count * ceil_div(m, rows) * ceil_div(n, columns)
        spills = method.a.packed and rows > cached_rows
        each = rows * columns * element + rows * a_line * (1 + spills) + columns * b_line
        if columns < n:  # each row of the result, and of a b that lies in rows, is then in pieces
            each += _PIECE_CYCLES * (rows + k * (method.b.source.order == "lines"))
        # Threads never run quite level, and the last task's end is waited for.
        return (ceil_div(tasks, threads) + 0.05 * (threads > 1)) * (each + _TASK_CYCLES)

    def cuts(total: int, most: int, unit: int) -> set[int]:
        fewest = ceil_div(total, most)
        counts = {fewest}
        if threads > 1:
            level = round_up(fewest, threads)
            counts |= {level, 2 * level, 4 * level, 8 * level}
            counts |= {fewest << i for i in range(1, threads.bit_length())}
        return {even_share(total, ceil_div(total, count), unit) for count in counts}

    heights = cuts(m, _most_rows(method), method.tile_rows)
    if method.a.packed:
        heights |= cuts(m, max(cached_rows - method.tile_rows, 1), method.tile_rows)
    unit = method.tile_columns * (2 if method.tile_columns % method.b.source.width else 1)
    return min(
        ((r, c) for r in sorted(heights) for c in sorted(cuts(n, _MAX_SUMS // max(r, 64), unit))),
        key=cycles,
    )
