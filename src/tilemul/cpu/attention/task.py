"""What both attention kernels share.

An item is one head of keys. Its rows are the queries of all the heads that read it, by position and
then by head, so that they share each load of a key, and neighbours see nearly the same keys.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from ...core.dtypes import BOOL, DType
from ...core.functions import tanh
from ...jit.convert import convert, element_of
from ...jit.elementary import Elementary
from ...jit.ir import BIT, F64, I32, I64, Module, Operand, Value, Variable
from ..grid import GridTask
from ..runtime.records import Record, size_of
from ..target import vectors
from ..target.isa import Isa
from ..target.vectors import Access, first_lanes, spans

Q, K, OUT, V, MASK = range(5)  # the problem's tensors


class Walk(NamedTuple):
    """A tensor's strides. Keys and values have their keys as rows."""

    head: int
    row: int
    column: int


class Heads(NamedTuple):
    q: Walk
    k: Walk
    out: Walk
    v: Walk
    mask: Walk
    group: int  # heads of queries
    keys: int
    depth: int
    value_depth: int
    first_stop: int  # past the last key that the first query sees
    causal: int
    window: int  # the most keys that a query sees
    scale: int  # these two are a float64's bits
    softcap: int
    rows_scratch: int


class Row(NamedTuple):
    """One query, in a task's table."""

    q: int
    out: int
    mask: int
    stop: int  # past the last key that it sees


class Operands(NamedTuple):
    """What a kernel is compiled for."""

    tensors: tuple[Access, ...]
    acc: DType
    capped: bool

    @property
    def is_masked(self) -> bool:
        return len(self.tensors) > MASK


class AttentionTask(GridTask):
    """Its record has `heads` too."""

    def __init__(self, module: Module, isa: Isa, operands: Operands, layout: Any) -> None:
        super().__init__(module, layout)
        self.isa, self.operands, self.heads = isa, operands, self.record.heads
        self.lanes, self.size = isa.lanes(operands.acc), operands.acc.size
        self.real = element_of(operands.acc).vector(self.lanes)
        self.elementary = Elementary(self.real.bits)
        self.zero, self.lowest = (
            self.function.constant(x, self.real)
            for x in (0, float(np.finfo(operands.acc.name).min))
        )
        self.scale, self.cap = (
            x.view(F64).to(self.real).splat(self.lanes)
            for x in (self.heads.scale, self.heads.softcap)
        )

    def begin(self, item: Value) -> None:
        """Turns to one item, and tabulates the task's rows."""
        function, heads, self.bases = self.function, self.heads, self.locate(item)
        position, head = Variable(self.row // heads.group), Variable(self.row % heads.group)
        with function.loop(0, self.rows) as i:
            for name, tensor in (("q", Q), ("out", OUT), ("mask", MASK))[
                : 2 + self.operands.is_masked
            ]:
                walk = getattr(heads, name)
                self.query(i).at(name).store(
                    self.base(tensor) + (position.value * walk.row + head.value * walk.head)
                )
            self.query(i).at("stop").store(heads.first_stop + position.value * heads.causal)
            wraps = (head.value + 1).equals(heads.group)
            position.value = position.value + wraps.to(I64)
            head.value = wraps.select(0, head.value + 1)

    def query(self, row: Operand) -> Record:
        """Past the task's last row, that one again."""
        place = (self.rows - 1).at_most(row) * size_of(Row)
        return Record(Row, self.scratch + (self.heads.rows_scratch + place))

    def key(self, tensor: int, index: Value) -> Value:
        return self.base(tensor) + index * self.walk(tensor).row

    def walk(self, tensor: int) -> Record:
        return cast(Record, getattr(self.heads, Heads._fields[tensor]))

    def column_at(self, tensor: int, row: Value, at: Value) -> Value:
        access = self.operands.tensors[tensor]
        return row + at * (
            access.dtype.size if access.columns == "unit" else self.walk(tensor).column
        )

    def read(
        self,
        tensor: int,
        row: Value,
        at: Value,
        count: Value | None,
        dtype: DType | None = None,
        lanes: int = 0,
    ) -> Value:
        """Lanes past the count are zeros."""
        access, address = self.operands.tensors[tensor], self.column_at(tensor, row, at)
        how = lanes or self.lanes, count, dtype or self.operands.acc
        return vectors.read(self.isa, access, address, self.walk(tensor).column, *how)

    def write(self, row: Value, at: Value, values: Value, count: Value | None) -> None:
        access, address = self.operands.tensors[OUT], self.column_at(OUT, row, at)
        values = convert(self.isa, values, self.operands.acc, access.dtype)
        vectors.write(self.isa, access, address, self.heads.out.column, values, count)

    def bias(self, row: Operand, at: Value, count: Value | None) -> Value:
        """The mask along the keys, as what is added. Lanes past the count are hidden."""
        dtype, mask = self.operands.tensors[MASK].dtype, self.query(row).pointer("mask")
        if dtype == BOOL:
            bias = self.read(MASK, mask, at, count, BOOL).differs(0).select(self.zero, -math.inf)
        elif dtype.size > self.size:  # what is finite must stay so
            wide, most = self.read(MASK, mask, at, count, dtype), float(np.finfo(np.float32).max)
            bias = (
                (abs(wide) < math.inf)
                .select(wide.at_least(-most).at_most(most), wide)
                .to(self.real)
            )
        else:
            bias = self.read(MASK, mask, at, count)
        return bias if count is None else first_lanes(count, self.lanes).select(bias, -math.inf)

    def visible(self, first: Value, rows: Value, start: Value, count: Value) -> tuple[Value, Value]:
        """Of so many keys, how many it takes to reach the last that the mask shows to any of those
        rows; and whether the mask changes the score of any before that."""
        function = self.function
        if not self.operands.is_masked:
            return count, function.constant(0, BIT)
        shown, plain = Variable(count.like(0)), Variable(count)
        rows = rows.like(1) if self.operands.tensors[MASK].repeats else rows
        for at, some in spans(count, self.lanes):
            seen, changed = (Variable(function.constant(0, BIT.vector(self.lanes))) for _ in "12")
            with function.loop(first, first + rows) as row:
                bias = self.bias(row, start + at, some)
                seen.value |= bias.differs(-math.inf)
                changed.value |= bias.differs(0)
            numbers = function.lane_numbers(self.lanes) + at.to(I32)
            last = seen.value.select(numbers + 1, 0)
            earliest = changed.value.select(numbers, 1 << 30)
            shown.value = shown.value.at_least(last.reduce("smax").to(I64))
            plain.value = plain.value.at_most(earliest.reduce("smin").to(I64))
        return shown.value, plain.value < shown.value

    def score(self, product: Value, bias: Value | None = None) -> Value:
        score = product * self.scale
        if self.operands.capped:
            score = tanh(score / self.cap, self.elementary) * self.cap
        return score if bias is None else bias.equals(-math.inf).select(bias, score + bias)

    def fade(self, old: Value, new: Value) -> Value:
        """What sums that were relative to an old maximum are multiplied by."""
        return self.elementary.weight(old - new)


def normaliser(total: Value) -> Value:
    """A query that sees nothing gives zeros."""
    return total.equals(0).select(total, 1 / total)
