"""The epilogue and the store, for a band of accumulators that has just been left in the cache.

`kernel(record, bases, acc, zeros, row, column, rows, columns)` gives 1 if an integer did not fit
the result. `bases` has each tensor's address for this matrix of the batch, and `zeros` the
accumulators of a shifted row of zeros.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, Protocol

from .. import system
from ..core.dtypes import DType
from ..core.expression import Expression
from ..core.problem import RESULT, Problem
from ..core.promotion import Arithmetic
from ..jit.convert import convert, element_of
from ..jit.epilogue import apply_epilogue
from ..jit.ir import BIT, F64, I64, POINTER, Function, Module, Operand, Type, Value, Variable
from .runtime.records import Kernel, Record, Table
from .target import vectors
from .target.caches import CACHE_LINE, FAR
from .target.isa import Isa
from .target.vectors import Access, first_lanes, load, transpose

_TRANSPOSED_ROWS = 256
# Longer functions are bound by their arithmetic, and gain nothing in a microkernel.
_QUICK = ("acc", "input", "add", "subtract", "multiply", "minimum", "maximum", "relu", "relu6")
_MOST_FUSED_STEPS = 10
# Short rows share their masks and their bias in groups. Long ones are better stored one by one.
_SHORT_ROW_BYTES, _HELD_ROWS = 768, 8

# Accumulators, from a row, a column, the lanes, and how many of them count.
Summed = Callable[[Value, Value, int, Value | None], Value]


class Sink(Protocol):
    """Takes the values in place of the result's tensor. It is hashable, as a kernel is."""

    def cover(self, epilogue: "Epilogue", rows: Value, columns: Value, summed: Summed) -> None:
        """In place of `Epilogue.cover`."""


class EpilogueKernel(NamedTuple):
    expression: Expression
    types: Arithmetic  # whose `acc` is as it was stored
    tensors: tuple[Access, ...]  # the result, then the expression's inputs
    split: bool  # whether K was split, so that several accumulators are to be added first
    shifted: bool  # whether a was shifted, so that those of a row of zeros are to be taken off
    transposed: bool  # whether vectors run down the columns, as the result's elements do
    sink: Sink | None
    streams: bool  # whether to fetch the next band's rows, while its microkernels multiply

    @classmethod
    def of(
        cls,
        problem: Problem,
        acc: DType,
        split: bool = False,
        shifted: bool = False,
        sink: Sink | None = None,
    ) -> "EpilogueKernel":
        transposed, stored = is_column_major(problem), problem.tensors[RESULT:]
        result, *inputs = [x.transposed() for x in stored] if transposed else stored
        n, types = problem.m if transposed else problem.n, problem.types
        accesses = Access.of(result, n), *[Access.of(x, n, not x.row) for x in inputs]
        size = problem.matrices * problem.m * problem.n * result.dtype.size
        streams = not sink and size > FAR // 2 * system.caches().level2
        types = types if acc is types.acc else types._replace(acc=acc)
        return cls(problem.expression, types, accesses, split, shifted, transposed, sink, streams)

    @property
    def can_hold_acc(self) -> bool:
        """Whether the result could take the accumulators as a microkernel stores them."""
        lies_so = self.tensors[0] == (self.types.acc, False, "unit", False)
        return lies_so and not (self.split or self.shifted or self.transposed or self.sink)

    @property
    def is_needless(self) -> bool:
        """Whether they would then be the result."""
        return self.can_hold_acc and self.expression.is_empty and not self.types.checked

    @property
    def can_fuse(self) -> bool:
        """Whether a microkernel could have a copy of it for each accumulator."""
        steps, types = self.expression.steps, self.types
        is_short = len(steps) <= _MOST_FUSED_STEPS and all(x[0] in _QUICK for x in steps)
        is_plain = self.tensors[0].columns == "unit" and all(
            x.columns != "any" for x in self.tensors
        )
        is_plain &= types.acc.size == types.steps.size == 4 and not types.checked
        return is_short and is_plain and not (self.split or self.transposed or self.sink)

    def generate(self, module: Module, isa: Isa) -> None:
        _generate(module, isa, self)


class EpilogueRecord(NamedTuple):
    kernel: Kernel | None
    acc_row: int  # bytes
    acc_size: int
    splits: int
    split_stride: int
    strides: Table  # of the rows and the columns, for each tensor from the result on
    sink: Table  # its own record

    @classmethod
    def of(
        cls, kernel: Kernel | None, placed: Problem, row: int, size: int, *splits: int
    ) -> "EpilogueRecord":
        strides = [x for tensor in placed.tensors[RESULT:] for x in (tensor.row, tensor.column)]
        count, stride = splits or (1, 0)
        return cls(kernel, row, size, count, stride, strides, [])


def is_column_major(problem: Problem) -> bool:
    """Whether the result's neighbours lie down its columns, and enough to fill vectors."""
    result = problem.tensors[RESULT]
    return (
        result.row == result.dtype.size != result.column
        and not problem.selection
        and min(problem.m, problem.n + 2) > 3
    )


def _generate(module: Module, isa: Isa, spec: EpilogueKernel) -> None:
    function = Function(module, "kernel", I64, *[POINTER] * 4, *[I64] * 4)
    address, bases, acc, zeros, first_row, first_column, rows, columns = function.arguments
    record, dtype = Record(EpilogueRecord, address), spec.types.acc
    splits, split_stride, acc_row = record.splits, record.split_stride, record.acc_row

    def added_up(start: Value, column: Value, lanes: int, count: Value | None) -> Value:
        address, type = start + column * dtype.size, element_of(dtype).vector(lanes)
        total = Variable(load(isa, address, type, count))
        if spec.split:
            with function.loop(1, splits) as split:
                total.value += load(isa, address + split * split_stride, type, count)
        return total.value

    def summed(row: Value, column: Value, lanes: int, count: Value | None) -> Value:
        total = added_up(acc + row * acc_row, column, lanes, count)
        return total - added_up(zeros, column, lanes, count) if spec.shifted else total

    if not spec.transposed:
        epilogue = Epilogue(isa, spec, record, bases, first_row, first_column)
        if spec.sink:
            spec.sink.cover(epilogue, rows, columns, summed)
        else:
            epilogue.cover(rows, columns, summed)
        function.give(epilogue.overflowed.value.to(I64))
        return

    # A few columns at a time are transposed on the stack, and taken from there as rows.
    epilogue = Epilogue(isa, spec, record, bases, first_column, first_row)
    side, line = max(2, min(isa.vector, 32) // dtype.size), _TRANSPOSED_ROWS * dtype.size
    stack = function.reserve(element_of(dtype), side * _TRANSPOSED_ROWS, isa.vector)
    with function.loop(0, columns, side) as column, function.loop(0, rows, _TRANSPOSED_ROWS) as top:
        height = (rows - top).at_most(_TRANSPOSED_ROWS)
        with function.loop(0, height, side) as row:
            # Accumulators are in scratch, which has room for a vector past each row's end.
            square = [
                summed(top + (row + i).at_most(height - 1), column, side, None) for i in range(side)
            ]
            for i, vector in enumerate(transpose(square)):
                (stack + (row * dtype.size + i * line)).store(vector)

        def transposed(row: Value, at: Value, lanes: int, _: Value | None) -> Value:
            return (stack + (row * line + at * dtype.size)).load(element_of(dtype).vector(lanes))

        epilogue.cover((columns - column).at_most(side), height, transposed, column, top)
    function.give(epilogue.overflowed.value.to(I64))


class Epilogue:
    """Emits the epilogue and the store, for vectors at places counted from a first element."""

    def __init__(
        self,
        isa: Isa,
        spec: EpilogueKernel,
        record: Record,
        bases: Value,
        row: Value,
        column: Value,
    ) -> None:
        self.isa, self.spec, self.function = isa, spec, bases.function
        self.record, self.bases, self.first = record, bases, (row, column)
        self.lanes = max(2, isa.lanes(spec.types.steps))
        self.overflowed = Variable(self.function.constant(0, BIT))
        self.result, *self.inputs = (
            _Strided(
                isa,
                access,
                bases + 8 * (RESULT + i),
                record.table("strides") + 16 * i,
                spec.transposed,
                row,
                column,
            )
            for i, access in enumerate(spec.tensors)
        )
        self.repeated = [x for x in self.inputs if x.access.repeats and x.access.columns != "value"]

    def cover(
        self,
        rows: Value,
        columns: Value,
        summed: Summed,
        top: Operand = 0,
        left: Operand = 0,
    ) -> None:
        """Several vectors at once, so that the long chains of an activation overlap."""
        function, lanes = self.function, self.lanes
        wide, is_short = 2 * lanes, columns * self.result.access.dtype.size <= _SHORT_ROW_BYTES
        height = is_short.select(_HELD_ROWS, 1)

        def down(first: Value, column: Value, lanes: int, count: Value | None) -> None:
            held = self.hold(first, column + left, lanes, count)
            with function.loop(first, (first + height).at_most(rows)) as row:
                for tensor in (self.result, *self.inputs) if self.spec.streams else ():
                    tensor.prefetch(row + top + rows, column + left, lanes)
                total = summed(row, column, lanes, count)
                self.apply(total, row + top, column + left, count, held)

        with function.loop(0, rows, height) as first:
            with function.loop(0, columns & -wide, wide) as column:
                down(first, column, wide, None)
            with function.loop(columns & -wide, columns, lanes) as column:
                down(first, column, lanes, columns - column)

    def hold(self, row: Value, column: Value, lanes: int, count: Value | None) -> "_Held":
        """What is the same for every row."""
        stored = {x: x.stored(row, column, lanes, count) for x in self.repeated}
        factors, acc = self.inputs[: 2 * self.spec.expression.corrections], self.spec.types.acc
        if not factors or not all(x in stored or x.access.columns == "value" for x in factors):
            return _Held(stored, None)
        values = [x.converted(stored.get(x), lanes, acc) for x in factors]
        return _Held(stored, reduce(operator.add, map(operator.mul, values[::2], values[1::2])))

    def apply(
        self,
        total: Value,
        row: Value,
        column: Value,
        count: Value | None,
        held: "_Held | None" = None,
    ) -> None:
        self.result.write(row, column, self.finished(total, row, column, count, held), count)

    def finished(
        self, total: Value, row: Value, column: Value, count: Value | None, held: "_Held | None"
    ) -> Value:
        (expression, types, *_), inputs, lanes = self.spec, self.inputs, total.type.lanes
        if held and held.correction is not None:
            total, inputs = total - held.correction, inputs[2 * expression.corrections :]
            expression = expression._replace(corrections=0)

        def read(tensor: _Strided, dtype: DType) -> Value:
            stored = held.stored.get(tensor) if held else None
            if stored is None and tensor.access.columns != "value":
                stored = tensor.stored(row, column, lanes, count)
            return tensor.converted(stored, lanes, dtype)

        numbers = [x.number.to(F64) if x.access.columns == "value" else None for x in inputs]
        readers = [partial(read, x) for x in inputs]
        value, outside = apply_epilogue(self.isa, expression, types, total, readers, numbers)
        if outside is not None:
            outside = outside if count is None else outside & first_lanes(count, lanes)
            self.overflowed.value |= outside.any()
        return value


class _Held(NamedTuple):
    stored: "dict[_Strided, Value]"
    correction: Value | None  # the zero points' terms, if all of them are


class _Strided:
    """The result or one of the inputs, from a first element on."""

    def __init__(
        self,
        isa: Isa,
        access: Access,
        slot: Value,
        strides: Value,
        transposed: bool,
        row: Value,
        column: Value,
    ) -> None:
        self.isa, self.access, self.element = isa, access, element_of(access.dtype)
        self.row_stride = (strides + 8 * transposed).load()
        self.column_stride = (strides + 8 * (not transposed)).load()
        if access.columns != "any":
            self.column_stride = row.like(access.dtype.size if access.columns == "unit" else 0)
        self.start = slot.load(POINTER) + (row * self.row_stride + column * self.column_stride)
        # A Python number arrives as a float64 or an int64.
        self.number = slot.load(Type(access.dtype.kind.replace("b", "u"), 64))

    def stored(self, row: Value, column: Value, lanes: int, count: Value | None) -> Value:
        address, access = self.at(row, column), self.access
        return vectors.read(
            self.isa, access, address, self.column_stride, lanes, count, access.dtype
        )

    def converted(self, stored: Value | None, lanes: int, dtype: DType) -> Value:
        """A number has nothing stored."""
        if stored is None:
            return self.number.splat(lanes).to(element_of(dtype))
        return convert(self.isa, stored, self.access.dtype, dtype)

    def write(self, row: Value, column: Value, vector: Value, count: Value | None) -> None:
        vectors.write(
            self.isa, self.access, self.at(row, column), self.column_stride, vector, count
        )

    def prefetch(self, row: Value, column: Value, lanes: int) -> None:
        if self.access.columns == "unit" and not self.access.repeats:
            for offset in range(0, lanes * self.access.dtype.size, CACHE_LINE):
                (self.at(row, column) + offset).prefetch()

    def at(self, row: Value, column: Value) -> Value:
        return self.start + row * self.row_stride + column * self.column_stride
