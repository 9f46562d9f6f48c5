"""Split-K: a small result over a long K is summed in splits, which a second step adds in order.

The shape alone sets their number, so the number of threads cannot change the bits.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..core.counting import ceil_div, round_up
from ..core.problem import Problem
from ..jit.ir import Module
from .epilogue import EpilogueRecord
from .grid import Grid, GridTask
from .runtime.program import Program, Step, Summary, workspace
from .target.isa import Isa

_LEAST_CYCLES = 6_000  # of a split


def split_length(
    problem: Problem, k: int, cycles: float, most: int, unit: int = 1, halving: bool = False
) -> int:
    """Of up to `most` splits, or `k` for none. With `halving` they are a power of two."""
    splits = min(most, int(cycles // _LEAST_CYCLES))
    if splits < 2 or problem.matrices > 1 or problem.packing:  # packed weights have one order
        return k
    return round_up(ceil_div(k, 1 << splits.bit_length() - 1 if halving else splits), unit)


class _Reduction(NamedTuple):
    """The epilogue over all the splits, as one task. Its arguments are a grid's."""

    def generate(self, module: Module, isa: Isa) -> None:
        task = GridTask(module, _Record)
        acc = task.last_argument
        zeros = acc + task.m * task.epilogue.acc_row
        task.call_epilogue(task.bases, acc, zeros, 0, 0, task.m, task.grid.n)


class _Record(NamedTuple):
    grid: Grid
    epilogue: EpilogueRecord


def program_for(step: Step, summary: Callable[[], Summary], used: int = 0) -> Program:
    """Of a step on a grid, and its reduction if K is split. `used` bytes of workspace are taken."""
    grid, epilogue = step.record.grid, step.record.epilogue
    if grid.splits == 1:
        return Program([step], used, summary)
    arguments = [*step.arguments, workspace(used)]
    whole = grid._replace(task_columns=grid.n, row_tasks=1, column_tasks=1, splits=1)
    reduction = Step(_Reduction(), _Record(whole, epilogue), arguments, 1, 1, 0)
    steps = [step._replace(arguments=arguments), reduction]
    return Program(steps, used + grid.splits * epilogue.split_stride, summary)
