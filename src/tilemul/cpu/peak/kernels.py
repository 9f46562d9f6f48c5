"""Tasks that find the hardware's limits: one for arithmetic, and one for memory."""

from typing import NamedTuple

from ...jit.convert import element_of
from ...jit.ir import I64, Module, Variable
from ..gemm.amx import repeat_on_registers
from ..runtime.task import Task
from ..target.caches import CACHE_LINE
from ..target.instructions import multiply_add, multiply_add_square, settled, zero_acc
from ..target.isa import Instruction, Isa


class PeakKernel(NamedTuple):
    """A task that repeats one instruction on registers alone, to measure its rate."""

    instruction: Instruction
    chains: int
    turns: int

    def generate(self, module: Module, isa: Isa) -> None:
        function, instruction = Task(module).function, self.instruction
        if instruction.has_tile_registers:
            return repeat_on_registers(function, instruction, self.chains * self.turns)
        operand = element_of(instruction.operand).vector(isa.lanes(instruction.operand))
        factor = Variable(function.constant(0, operand))
        multiply = multiply_add if instruction.height == 1 else multiply_add_square
        totals = [Variable(zero_acc(isa, instruction, function)) for _ in range(self.chains)]
        with function.loop(0, self.turns):
            for total in totals:
                factor.value = factor.value.pinned()  # or one product would serve every chain
                total.value = multiply(instruction, total.value, factor.value, factor.value)
        for total in totals:
            settled(instruction, total.value).pinned()


class ReadKernel(NamedTuple):
    """A task that only reads its share of the first tensor, to measure the memory's bandwidth."""

    streams: int
    length: int  # bytes of each

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module)  # its arguments are the memory, and how often to read each piece
        start = task.argument(0) + task.index // task.argument(1).to(I64) * (
            self.streams * self.length
        )
        with task.function.loop(0, self.length, CACHE_LINE) as offset:
            for stream in range(self.streams):
                (start + (offset + stream * self.length)).load().assembled("")
