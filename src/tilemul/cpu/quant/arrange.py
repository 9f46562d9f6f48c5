"""A kernel that moves codes from their portable form into quantisation blocks.

Its slots are the codes, whose rows are contiguous and of whole panels, and those panels' storage.
"""

import operator
from functools import reduce
from typing import NamedTuple

from ...core.counting import ceil_div
from ...core.formats import Array, code_rows
from ...jit.ir import I16, U8, U32, Module, Value, Variable
from ..gemm.panels import Panels
from ..runtime import pool
from ..runtime.program import Program, Step, link, slot, threads_for
from ..runtime.task import Task
from ..target.isa import Isa
from .block import QuantBlock


class _Codes(NamedTuple):
    k: int
    row: int  # bytes from one to the next
    panels: int
    panel: int
    high_bits: int  # the row at which squeezed codes' first plane starts
    plane: int  # rows


class _Arrange(NamedTuple):
    """A task fills one block of each panel. It overflows if a limited pair's sum is too large."""

    qblock: QuantBlock
    is_squeezed: bool

    def generate(self, module: Module, isa: Isa) -> None:
        task, qblock = Task(module, _Codes), self.qblock
        function, record, width = task.function, task.record, qblock.width
        top, start = task.index * qblock.length, task.index * qblock.size
        end = (top + qblock.length).at_most(record.k)
        # The last block may be cut short.
        room = (record.panel - start - qblock.offset("codes")) // (
            qblock.scheme.format.bits * width
        )
        zeros = function.constant(0, U32.vector(width))
        outside = Variable(zeros)
        with function.loop(0, record.panels) as panel:
            block = task.argument(1) + (panel * record.panel + start)
            words, sums, high = block + qblock.offset("codes"), Variable(zeros), Variable(zeros)
            with function.loop(0, room.at_most(qblock.pairs)) as pair:
                rows = [top + pair * 8 + i for i in range(8)]
                source = task.argument(0) + panel * width
                codes = [self._code(task, source, row.at_most(end - 1)) for row in rows]
                if qblock.scheme.limits_pairs:
                    middle = zeros.like(128)
                    whole = [(r < end).select(x, middle) for r, x in zip(rows, codes, strict=True)]
                    for x, y in zip(whole[0::2], whole[1::2], strict=True):
                        outside.value |= (x + y - 128 > 256).to(U32)
                    codes = [x ^ 128 * qblock.signed for x in codes]
                codes = [(r < end).select(x, zeros) for r, x in zip(rows, codes, strict=True)]
                sums.value += reduce(operator.add, ((x ^ 128) - 128 for x in codes))
                self._store(words, pair, codes, high)
            if qblock.scheme.limits_pairs:  # unused unless signed, but they keep the codes aligned
                (block + qblock.offset("sums")).store(sums.value.to(I16))
            if 4 < qblock.scheme.format.bits < 8:
                (words + qblock.pairs * 4 * width).store(high.value)
        task.report(outside.value.any())

    def _code(self, task: Task, source: Value, row: Value) -> Value:
        record, bits = task.record, self.qblock.scheme.format.bits

        def read(row: Value) -> Value:
            return (source + row * record.row).load(U8.vector(self.qblock.width)).to(U32)

        if bits == 8 or not self.is_squeezed:
            return read(row)
        code = read(row // 2) >> (row % 2 * 4).to(U32) & 15
        for i in range(bits - 4):
            plane = read(record.high_bits + i * record.plane + row // 8)
            code |= (plane >> (row % 8).to(U32) & 1) << 4 + i
        return code

    def _store(self, words: Value, pair: Value, codes: list[Value], high: Variable) -> None:
        """Eight steps along K."""
        format, width = self.qblock.scheme.format, self.qblock.width
        if format.is_float:
            for i, code in enumerate(codes):
                (words + (pair * 8 + i) * width).store(code.to(U8))
            return
        first, second = (
            reduce(operator.or_, (x << 8 * i for i, x in enumerate(four)))
            for four in (codes[:4], codes[4:])
        )
        if format.bits == 8:
            (words + pair * 8 * width).store(first)
            (words + (pair * 8 + 4) * width).store(second)
            return
        (words + pair * 4 * width).store(first & 0x0F0F0F0F | (second & 0x0F0F0F0F) << 4)
        for i, word in enumerate((first, second) if format.bits > 4 else ()):
            high.value |= (word >> 4 & 0x0F0F0F0F) << ((pair * 2 + i) * (format.bits - 4)).to(U32)


def arrange(
    isa: Isa, panels: Panels, codes: Array, is_squeezed: bool, storage: Array, most_threads: int
) -> bool:
    """Says whether no two neighbouring levels add up to over 128 in size, if the scheme asks."""
    qblock, k = panels.layout.qblock, panels.weights.k
    rows = code_rows(qblock.scheme.format.bits, k) if is_squeezed else k
    assert codes.shape == (rows, len(storage) * qblock.width)
    assert codes.strides[1] == 1
    record = _Codes(k, codes.strides[0], len(storage), panels.panel, (k + 1) // 2, (k + 7) // 8)
    tasks, cycles = ceil_div(k, qblock.length), k * codes.shape[1] / 2
    threads = min(tasks, threads_for(cycles, most_threads))
    step = Step(_Arrange(qblock, is_squeezed), record, [slot(0), slot(1)], tasks, threads, cycles)
    program = link(isa, Program([step]))
    return not pool.launch(program, codes, storage)
