"""Planning attention. No kernel depends on the number of keys."""

import struct
from functools import lru_cache, partial

from ...core.counting import ceil_div, even_share, round_up
from ...core.dtypes import BFLOAT16
from ...core.problem import Problem
from ..gemm.microkernel import Microkernel, Strides
from ..gemm.operands import OperandLayout
from ..gemm.register_tile import MAX_SIDE
from ..grid import Grid, Partition, grid_step, plain_summary, slots_of
from ..runtime.program import (
    Program,
    Scratch,
    Step,
    Summary,
    constant,
    task_cycles,
    threads_for,
    workspace,
)
from ..runtime.records import Table, size_of
from ..target.caches import BYTES_A_CYCLE, padded
from ..target.isa import Instruction, Isa
from ..target.vectors import Access
from . import decode, prefill
from .task import MASK, Heads, K, Operands, Q, Row, V, Walk

_MOST_DECODED_ROWS = 64  # of single queries' heads; of longer ones, half a vector
_MOST_ROWS = 512  # of a task, whose queries and accumulators stay in the level-2 cache
_SPLIT_TASKS, _LEAST_SPLIT = 64, 512  # what a few items are split into; keys that repay merging
_MOST_SCRATCH = 4 << 20
_ROW_BYTES = size_of(Row)


def plan(isa: Isa, problem: Problem, most_threads: int) -> Program:
    *outer, group = problem.batch
    items = problem._replace(
        batch=tuple(outer), tensors=tuple(x._replace(batch=x.batch[:-1]) for x in problem.tensors)
    )
    rows, lanes = problem.m * group, isa.lanes(problem.types.acc)
    is_few = rows <= (_MOST_DECODED_ROWS if problem.m == 1 else lanes // 2)
    return (_plan_decode if is_few else _plan_prefill)(isa, problem, items, rows, most_threads)


def _heads(problem: Problem, scratch: Scratch, rows: int) -> tuple[Heads, Operands]:
    assert problem.attention
    keys, causal, window, scale, softcap = problem.attention
    q, k, *others = problem.tensors
    tensors, group = (q, k.transposed(), *others), problem.batch[-1]
    walks = [Walk(x.batch[-1], x.row, x.column) for x in tensors] + [Walk(0, 0, 0)]
    lengths = problem.k, problem.k, problem.n, problem.n, keys
    accesses = tuple(map(Access.along_rows, tensors, lengths))
    if accesses[MASK:] and not (walks[MASK].row or walks[MASK].head):
        accesses = (*accesses[:MASK], accesses[MASK]._replace(repeats=True))
    sizes = (
        group,
        keys,
        problem.k,
        problem.n,
        keys - (problem.m - 1) * causal,
        causal,
        min(window or keys, keys),
    )
    numbers = struct.unpack("2q", struct.pack("2d", scale, softcap))
    heads = Heads._make([*walks[: MASK + 1], *sizes, *numbers, scratch.reserve(rows * _ROW_BYTES)])
    return heads, Operands(accesses, problem.types.acc, bool(softcap))


def _plan_prefill(
    isa: Isa, problem: Problem, items: Problem, rows: int, most_threads: int
) -> Program:
    assert problem.attention
    acc, count, scratch = problem.types.acc, items.matrices, Scratch()
    rounds = problem.precision not in (None, "tf32") or all(
        problem.tensors[i].dtype == BFLOAT16 for i in (Q, K, V)
    )
    operand = BFLOAT16 if rounds else acc
    instruction, lanes = isa.instruction(operand, operand, acc), isa.lanes(acc)
    depth, size = instruction.depth, instruction.operand.size
    key_row = padded(round_up(problem.k * size + 1, isa.vector))
    value_row = padded(round_up(problem.n * acc.size, isa.vector))
    widths = _widths(isa, instruction, problem.n, key_row, value_row)
    panel, pitch = len(widths) * lanes, len(widths) * isa.vector
    q_panel = round_up(ceil_div(problem.k, depth), lanes) * pitch
    acc_panel = round_up(problem.n, lanes) * pitch

    keys = problem.attention.pairs(problem.m) / problem.m
    cycles = (
        count
        * round_up(rows, lanes)
        / lanes
        * ((problem.k + problem.n) * (keys / 2 / depth + 4) + 6 * keys + 100)
    )
    threads = threads_for(cycles, most_threads)
    share = task_cycles(cycles, threads) / cycles * count  # of an item, for each task
    tallest = min(
        _MOST_ROWS,
        _MOST_SCRATCH // (q_panel + acc_panel) * panel,
        ceil_div(rows * count, 4 * threads) if threads > 1 else rows,
    )
    height = even_share(rows, max(tallest, panel), panel)
    tasks = Partition(threads, max(1, int(share)) if height >= rows else 1, height, 1, 1, cycles)
    heads, operands = _heads(problem, scratch, height)
    spare = prefill.BLOCK + MAX_SIDE
    sizes = height // panel * q_panel, height // panel * acc_panel, 2 * height * acc.size
    sizes += spare * key_row, spare * value_row, spare * pitch, spare * isa.vector  # type: ignore[assignment]
    grid = Grid.of(tasks, (count, rows, 1, 1), items._replace(triangle=problem.attention.causal))
    record = prefill.Prefill(
        grid, heads, widths, key_row, value_row, q_panel, acc_panel, *map(scratch.reserve, sizes)
    )
    kernel = prefill.PrefillKernel(operands, instruction, len(widths))
    step = grid_step(kernel, record, [constant(rows), *slots_of(problem)], tasks, scratch)
    about = (
        "attention on microkernels",
        instruction,
        (panel, widths[-1].rows),
        (height, problem.k, prefill.BLOCK),
    )
    return Program([step], 0, lambda: Summary(*about, ("q", "k", "v"), step, cycles))


@lru_cache(256)
def _widths(
    isa: Isa, instruction: Instruction, columns: int, key_row: int, value_row: int
) -> Table:
    """For each number of vectors in a panel."""
    operand, unit = instruction.operand, instruction.acc.size
    widest = isa.registers // 8  # lengths are often powers of two
    b = OperandLayout(
        operand, "panels", False, widest * isa.lanes(instruction.acc), instruction.depth
    )
    widths, rest = [], (isa.vector, 0, 0, 0, 0, widest * isa.vector, 0)
    for vectors in range(1, widest + 1):
        rows = max(
            x
            for x in (8, 6, 4, 3, 2, 1)
            if x * vectors + min(x, vectors) + 2 - instruction.accumulates <= isa.registers
        )
        whole = Microkernel(
            instruction, rows, vectors, operand, None, b, operand, instruction.acc, False, 0
        )
        edge = whole._replace(rows=columns % rows) if columns % rows else None
        strides = (
            Strides(rows * key_row, key_row, unit, *rest),
            Strides(rows * unit, unit, value_row, *rest),
        )
        widths.append(prefill.Width(rows, whole, edge, *strides))
    return widths


def _plan_decode(
    isa: Isa, problem: Problem, items: Problem, rows: int, most_threads: int
) -> Program:
    acc, count, scratch = problem.types.acc, items.matrices, Scratch()
    (heads, operands), lanes = _heads(problem, scratch, rows), isa.lanes(acc)
    first = max(0, heads.first_stop - heads.window)
    keys, depths = heads.keys - first, problem.k + problem.n
    line = depths * max(problem.tensors[i].dtype.size for i in (K, V)) / BYTES_A_CYCLE
    cycles = count * (keys * max(line, rows * (depths / lanes / 2 + 3)) + 300 * rows)
    splits = max(1, min(_SPLIT_TASKS // count, keys // _LEAST_SPLIT))
    threads = threads_for(cycles, most_threads)
    length = even_share(keys, ceil_div(keys, splits), decode.BLOCK)
    tasks = Partition(
        threads, max(1, int(count * task_cycles(cycles, threads) / cycles)), rows, 1, length, cycles
    )
    totals, q_row = (round_up(size * acc.size, isa.vector) for size in (problem.n, problem.k))
    state_row, together = totals + 2 * isa.vector, min(4, lanes, 1 << (rows - 1).bit_length())
    sizes = rows * q_row, rows * state_row, *[together * decode.BLOCK * acc.size] * 2
    grid = Grid.of(tasks, (count, rows, keys, 1), items)
    record = decode.Decode(
        grid, heads, first, state_row, totals, q_row, *map(scratch.reserve, sizes)
    )
    vectors = next(
        x
        for x in (8, 4, 2, 1)
        if x * together <= isa.registers // 2 and (x == 1 or problem.n % (x * lanes) == 0)
    )
    arguments = [constant(rows), *slots_of(problem), workspace()]
    k, v = (operands.tensors[i].dtype.size for i in (K, V))
    adjoin = (heads.k.row, heads.v.row) == (problem.k * k, problem.n * v)
    kernel = decode.DecodeKernel(operands, together, vectors, adjoin)
    step = grid_step(kernel, record, arguments, tasks, scratch)
    summary = partial(
        plain_summary,
        isa,
        "attention for few queries",
        acc,
        (together, vectors * lanes),
        tasks,
        step,
    )
    # The merge is linked even where it has no task, so that a growing cache compiles nothing.
    merging = record._replace(grid=grid._replace(task_items=count, task_k=grid.splits, splits=1))
    merge = Step(
        decode.MergeKernel(operands), merging, arguments, int(grid.splits > 1), 1, 0, scratch.size
    )
    return Program(
        [step, merge], count * grid.splits * rows * state_row * (grid.splits > 1), summary
    )
