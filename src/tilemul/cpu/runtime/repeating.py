"""Steps that run many times over, with arguments that move on at each turn."""

from collections.abc import Sequence
from typing import NamedTuple

from ...jit.ir import I64, Module
from ..target.isa import Isa
from .program import Step, threads_for
from .records import Kernel, Record, Table, size_of
from .scheduler import MAX_ARGUMENTS
from .task import Task


class Moving(NamedTuple):
    step: Step  # at the first turn
    paces: list[int]  # what each turn adds to each of its arguments

    def at(self, turn: int) -> Step:
        pairs = zip(self.step.arguments, self.paces, strict=True)
        return self.step._replace(arguments=[(i, start + turn * by) for (i, start), by in pairs])


class _Inner(NamedTuple):
    kernel: Kernel
    its_record: Table
    tasks: int
    arguments: int
    bindings: Table  # each argument's slot, offset and pace


class _Repeated(NamedTuple):
    turns: int
    lanes: Table  # for each task, its number of steps and their table


class _Lane(NamedTuple):
    steps: int
    inner: Table


class _RepeatedTask(NamedTuple):
    """Its arguments are the slots themselves."""

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, _Repeated)
        function, slots = task.function, task.context.pointer("arguments")
        lane = Record(_Lane, task.record.table("lanes") + task.index * size_of(_Lane))
        arguments = function.reserve(I64, MAX_ARGUMENTS)
        with function.loop(0, task.record.turns) as turn:
            task.leave_if_stopped()
            with function.loop(0, lane.steps) as number:
                step = Record(_Inner, lane.table("inner") + number * size_of(_Inner))
                with function.loop(0, step.arguments) as i:
                    binding = step.table("bindings") + i * 24
                    slot, offset, pace = ((binding + at).load() for at in (0, 8, 16))
                    (arguments + i * 8).store((slots + slot * 8).load() + offset + turn * pace)
                with function.loop(0, step.tasks) as index:
                    task.delegate(step.kernel, step.table("its_record"), arguments, index)


def repeated(lanes: Sequence[Sequence[Moving]], turns: int, most_threads: int) -> Step:
    """Each lane stays on one thread, so its weights stay in one cache, and no turn waits."""

    def inner(step: Step, paces: list[int]) -> _Inner:
        words = [n for x, pace in zip(step.arguments, paces, strict=True) for n in (*x, pace)]
        return _Inner(step.task, [step.record], step.tasks, len(paces), words)

    steps = [x.step for lane in lanes for x in lane]
    record = _Repeated(turns, [_Lane(len(lane), [inner(*x) for x in lane]) for lane in lanes])
    slots = [(i, 0) for i in range(1 + max(i for x in steps for i, _ in x.arguments))]
    cycles, scratch = turns * sum(x.cycles for x in steps), max(x.scratch for x in steps)
    threads = threads_for(cycles, min(most_threads, len(lanes)))
    return Step(_RepeatedTask(), record, slots, len(lanes), threads, cycles, scratch)
