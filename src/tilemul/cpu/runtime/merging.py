"""One step that does the work of several, which differ only in their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from ...jit.ir import Module
from ..target.isa import Isa
from .program import Step
from .records import Kernel, Table
from .task import Task


class _Merged(NamedTuple):
    kernel: Kernel
    its_record: Table
    steps: int
    arguments: int  # of each


class _MergedTask(NamedTuple):
    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, _Merged)
        record = task.record
        # The steps take turns, so that a thread comes to the same rows of each in a row.
        step, index = task.index % record.steps, task.index // record.steps
        arguments = task.context.pointer("arguments") + step * record.arguments * 8
        task.delegate(record.kernel, record.table("its_record"), arguments, index)


def merged(steps: Sequence[Step]) -> Step:
    """None of them may read what another writes. No thread then waits between them."""
    first, count = steps[0], len(steps)
    return first._replace(
        task=_MergedTask(),
        record=_Merged(first.task, [first.record], count, len(first.arguments)),
        arguments=[x for step in steps for x in step.arguments],
        tasks=first.tasks * count,
        cycles=first.cycles * count,
    )
