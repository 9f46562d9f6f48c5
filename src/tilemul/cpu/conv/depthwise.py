"""What the two depthwise kernels share. They serve groups with too few filters to fill a vector."""

from typing import NamedTuple

from ...core.counting import ceil_div, round_up
from ...core.dtypes import FLOAT32, INT32, DType
from ...core.problem import Problem
from ...jit.ir import I64, Value
from ..gemm.operands import OperandLayout
from ..grid import GridTask
from ..quant.plan import planner_for
from ..runtime.program import Scratch
from ..runtime.records import Kernel
from ..target.isa import Isa

_EXACT_IN_FLOAT32 = (1 << 24) // (255 * 255)  # products of bytes


def arithmetic_of(problem: Problem) -> DType | None:
    """Bytes are multiplied as floats where that is exact, since that is one instruction."""
    acc, sizes = problem.types.acc, {tensor.dtype.size for tensor in problem.tensors[:2]}
    if acc.kind in "fc":
        return acc
    if sizes != {1} or acc != INT32:
        return None
    return FLOAT32 if problem.k <= _EXACT_IN_FLOAT32 else INT32


def cycles_of(problem: Problem, lanes: int) -> float:
    return problem.operations / 2 / lanes * (0.7 + 4 / problem.k)


class Filter(NamedTuple):
    """A task converts some panels at a time to the start of its scratch, unless they are plain."""

    pack: Kernel | None
    block_k: int
    block: int
    line: int
    shift: int
    vector: int  # from one plain panel to the next

    @classmethod
    def of(
        cls, isa: Isa, problem: Problem, dtype: DType, columns: int, scratch: Scratch
    ) -> "Filter":
        panels, lanes, pack = problem.packing, isa.lanes(dtype), None
        layout, vector = panels.layout, panels.panel
        if layout != OperandLayout(dtype, "panels", False, lanes) or panels.blocks > 1:
            pack = planner_for(problem).b_packer(layout, dtype, lanes, 1)
            vector = problem.k * isa.vector
            scratch.reserve(vector * ceil_div(round_up(columns, layout.width), lanes))
        return cls(
            pack, panels.block_k, panels.block, panels.panel, layout.width.bit_length() - 1, vector
        )

    def packs(self, dtype: DType) -> tuple[str, ...]:
        return (f"b, as {dtype.name}",) if self.pack else ()


def filter_panels(task: GridTask, isa: Isa, first: Value, count: Value) -> Value:
    """Those filters as [panel][tap][filter]. `first` must start one of the packed panels."""
    function, taps, w = task.function, task.grid.k, task.record.filter
    stored = task.base(1) + (first >> w.shift) * w.line

    def converted() -> Value:
        with function.loop(0, taps, w.block_k) as k:
            block, depth = stored + k // w.block_k * w.block, (taps - k).at_most(w.block_k)
            function.call(
                I64, w.pack, block, task.scratch + k * isa.vector, count, depth, w.line, 0, w.vector
            )
        return task.scratch

    return function.choose(w.pack.differs(0), converted, lambda: stored)
