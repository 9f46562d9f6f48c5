"""The function that a step's threads call: `kernel(context, index, scratch)`."""

from typing import Any, NamedTuple

from ...jit.ir import I64, POINTER, Function, Module, Operand, Value
from .records import Record

# Bits of a run's status. A task raises the first two; a signal's exception raises the last.
OVERFLOWED, CONDITION, STOPPED = 1, 2, 4


class Context(NamedTuple):
    """One thread's view of the step that it is in."""

    record: int
    arguments: int  # the address of the step's bindings, resolved
    status: int  # its address
    should_stop: int  # i64 should_stop(run, is_caller)
    run: int
    is_caller: int


class Task:
    """Begins a task's function. `record` is its step's, which has that layout."""

    def __init__(self, module: Module, layout: Any = None) -> None:
        self.function = Function(module, "kernel", None, POINTER, I64, POINTER)
        context, self.index, self.scratch = self.function.arguments
        self.context = Record(Context, context)
        self.record = Record(layout, self.context.pointer("record"))

    def argument(self, index: int) -> Value:
        return (self.context.pointer("arguments") + 8 * index).load(POINTER)

    def report(self, flag: Value, bit: int = OVERFLOWED) -> None:
        with self.function.when(flag.differs(0), rarely=True):
            self.context.pointer("status").update("or", bit)

    def leave_if_stopped(self) -> None:
        """For a task that is long: signals are otherwise looked for only between tasks."""
        context = self.context
        stop = self.function.call(I64, context.should_stop, context.run, context.is_caller)
        with self.function.when(stop.differs(0), rarely=True):
            self.function.give()

    def run_within(self, kernel: Value, record: Value, tasks: Value, *arguments: Operand) -> None:
        """Runs all the tasks of another step on this thread, in the start of its scratch."""
        function, table = self.function, self.function.reserve(I64, len(arguments))
        for i, argument in enumerate(arguments):
            (table + 8 * i).store(argument)
        with function.loop(0, tasks) as index:
            self.delegate(kernel, record, table, index)

    def delegate(self, kernel: Value, record: Value, arguments: Value, index: Value) -> None:
        """Runs one task of another step."""
        same = {name: getattr(self.context, name) for name in Context._fields[2:]}
        context = Record.on_stack(
            self.function, Context, record=record, arguments=arguments, **same
        )
        self.function.call(None, kernel, context.address, index, self.scratch)
