"""A formula's task: some rows of its space, with vectors along their columns.

A row's reduced axes are *swept*, once for each reduction and once more to store the result. Terms
are computed again in each sweep, from values that the first has left in the cache. The columns are
either swept too, and their lanes combined after, or else each lane reduces by itself.

The step's arguments are the result, then the sources.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

from ...core.dtypes import DType
from ...core.formula import MEMORY, NUMBER, POSITION, REDUCTIONS, Formula
from ...jit.convert import element_of
from ...jit.ir import F64, I64, POINTER, Module, Operand, Value, Variable
from ..grid import runs, take
from ..runtime.records import Table
from ..runtime.task import Task
from ..target import vectors
from ..target.isa import Isa
from ..target.vectors import Access, first_lanes
from . import terms

_RESULT = 0


class Reach(NamedTuple):
    """How the kernel reaches the result or a source."""

    kind: str
    access: Access
    is_swept: bool  # whether it differs along a reduced axis
    indexed: int


class Rows(NamedTuple):
    """An axis in a table is its size, and then each tensor's stride."""

    rows: int
    task_rows: int
    task_columns: int
    column_tasks: int
    outer_axes: int
    outer: Table  # from the innermost; there is at least one
    inner: Table  # the columns, and then the other swept axes
    indexed: Table  # the size and stride of each axis that a gather indexes


class RowKernel(NamedTuple):
    formula: Formula
    tensors: tuple[Reach, ...]
    lanes: int
    swept_axes: int  # beside the columns
    sweeps_columns: bool
    sums_in_float64: bool

    def generate(self, module: Module, isa: Isa) -> None:
        task = Task(module, Rows)
        function, record, count = task.function, task.record, len(self.tensors)
        row, index = _Row(self, isa, task), Variable(task.index)
        column = take(index, record.column_tasks) * record.task_columns
        row.columns = (row.inner[0].size - column).at_most(record.task_columns)
        first, table = index.value * record.task_rows, record.table("outer")
        rows, innermost = (record.rows - first).at_most(record.task_rows), _Axis.at(table, count)
        starts = [task.argument(i).to(I64) + column * row.inner[0].strides[i] for i in range(count)]
        for i, tensor in enumerate(self.tensors):
            if tensor.kind == NUMBER:
                starts[i] = task.argument(i).to(I64)

        with runs(first, rows, innermost.size) as (start, length):
            rest, places = Variable(start), [Variable(x) for x in starts]
            with function.loop(0, record.outer_axes) as number:
                axis = _Axis.at(table + number * 8 * (count + 1), count)
                moved = row.moved([x.value for x in places], axis, take(rest, axis.size))
                for place, value in zip(places, moved, strict=True):
                    place.value = value
            bases = [x.value for x in places]
            with function.loop(0, length) as step:
                row.run(row.moved(bases, innermost, step))


class _Axis(NamedTuple):
    size: Value
    strides: list[Value]

    @classmethod
    def at(cls, address: Value, tensors: int) -> "_Axis":
        size, *strides = ((address + 8 * i).load() for i in range(tensors + 1))
        return cls(size, strides)


class _Place(NamedTuple):
    """Where a vector is, and the terms that have been computed for it."""

    addresses: list[Value]
    live: Value | None  # how many of its lanes are inside the space, unless all are
    known: ChainMap[int, Value]


class _Row:
    columns: Value

    def __init__(self, spec: RowKernel, isa: Isa, task: Task) -> None:
        self.spec, self.isa, self.task, self.function = spec, isa, task, task.function
        count, table = len(spec.tensors), task.record.table("inner")
        self.inner = [
            _Axis.at(table + 8 * (count + 1) * i, count) for i in range(spec.swept_axes + 1)
        ]
        table, self.indexed = task.record.table("indexed"), []
        for tensor in spec.tensors:
            self.indexed.append([_Axis.at(table + 16 * i, 1) for i in range(tensor.indexed)])
            table += 16 * tensor.indexed
        self.is_swept = cache(self._is_swept)

    def moved(self, addresses: list[Value], axis: _Axis, steps: Operand) -> list[Value]:
        return [
            address if tensor.kind == NUMBER else address + stride * steps
            for address, stride, tensor in zip(
                addresses, axis.strides, self.spec.tensors, strict=True
            )
        ]

    def run(self, addresses: list[Value]) -> None:
        row, last = _Place(addresses, None, ChainMap()), len(self.spec.formula) - 1
        for place in [row] if self.spec.sweeps_columns else self._across(row):
            if self.spec.formula[last].operation == "cumsum":
                self._reduce(last, place)
            elif self.spec.tensors[_RESULT].indexed:
                self._scatter(last, place)
            elif self.spec.tensors[_RESULT].is_swept:
                for within in self._sweep(place, last):
                    self._store(self.value(last, within), within)
            else:
                self._store(self.value(last, place), place)

    def _across(self, place: _Place) -> Iterator[_Place]:
        strides = [
            {"unit": self.function.constant(x.access.dtype.size), "zero": stride.like(0)}.get(
                x.access.columns, stride
            )
            for x, stride in zip(self.spec.tensors, self.inner[0].strides, strict=True)
        ]
        for column, count in vectors.spans(self.columns, self.spec.lanes):
            addresses = self.moved(place.addresses, _Axis(self.columns, strides), column)
            yield _Place(addresses, count, place.known.new_child())

    def _sweep(self, place: _Place, wanted: int) -> Iterator[_Place]:
        """Loops over the swept axes, after computing what `wanted` needs that is the same in
        all."""
        pending, seen = [wanted], set()
        while pending:
            if (term := pending.pop()) not in seen:
                seen.add(term)
                if self.is_swept(term):
                    pending += self._uses(term)
                else:
                    self.value(term, place)
        with ExitStack() as loops:
            for axis in self.inner[:0:-1]:
                step = loops.enter_context(self.function.loop(0, axis.size))
                place = place._replace(addresses=self.moved(place.addresses, axis, step))
            place = place._replace(known=place.known.new_child())
            yield from self._across(place) if self.spec.sweeps_columns else [place]

    def _uses(self, term: int) -> tuple[int, ...]:
        operation, _, uses = self.spec.formula[term]
        return uses[1:] if operation in ("read", "gather") else uses

    def _is_swept(self, term: int) -> bool:
        operation, _, uses = self.spec.formula[term]
        if operation in ("read", "gather") and self.spec.tensors[1 + uses[0]].is_swept:
            return True
        return operation not in REDUCTIONS and any(map(self.is_swept, self._uses(term)))

    def value(self, term: int, place: _Place) -> Value:
        """A scalar, if all lanes would be the same."""
        if term not in place.known:
            operation, dtype, uses = self.spec.formula[term]
            if operation in REDUCTIONS:
                value = self._reduce(term, place)
            else:
                values = [self.value(use, place) for use in self._uses(term)]
                if operation in ("read", "gather"):
                    value = self._read(1 + uses[0], values, place)
                else:
                    value = terms.compute(self.isa, operation, dtype, values)
            place.known[term] = value
        return place.known[term]

    def _reduce(self, term: int, place: _Place) -> Value:
        operation, dtype, (use,) = self.spec.formula[term]
        held, neutral = terms.held_as(dtype), terms.identity(operation, dtype)
        is_wide = dtype.is_float and self.spec.sums_in_float64 and "sum" in operation
        element, combine = F64 if is_wide else held, partial(terms.combine, operation)
        total = Variable(self.function.constant(neutral, element.vector(self.spec.lanes)))
        for within in self._sweep(place, use):
            x = self._spread(self.value(use, within).to(element))
            if self.spec.sweeps_columns and within.live is not None:
                x = first_lanes(within.live, self.spec.lanes).select(x, neutral)
            total.value = combine(total.value, x)
            if operation == "cumsum":
                self._store(total.value.to(held), within)
        if self.spec.sweeps_columns:
            return total.value.folded(combine).lane(0).to(held)
        return total.value.to(held)

    def _spread(self, x: Value) -> Value:
        return x if x.type.lanes else x.splat(self.spec.lanes)

    def _read(self, tensor: int, indices: list[Value], place: _Place) -> Value:
        (kind, access, *_), lanes = self.spec.tensors[tensor], self.spec.lanes
        address, stride = place.addresses[tensor], self.inner[0].strides[tensor]
        dtype, steps = access.dtype, self.function.lane_numbers(lanes).to(I64) * stride
        if kind == NUMBER:
            return (address.view(F64) if dtype.is_float else address).to(terms.held_as(dtype))
        if kind == POSITION:
            return address if access.columns == "zero" else steps + address
        assert kind == MEMORY
        offset, element = self._offset(tensor, indices, place), element_of(dtype)
        if offset.type.lanes:
            offset = offset + steps
            if place.live is not None:
                offset = first_lanes(place.live, lanes).select(offset, 0)
            places = (address + offset).to(POINTER)
            bits = self.function.vector([places.lane(i).load(element) for i in range(lanes)])
        elif access.columns == "zero":
            bits = (address + offset).to(POINTER).load(element)
        else:
            start = (address + offset).to(POINTER)
            bits = vectors.read(self.isa, access, start, stride, lanes, place.live, dtype)
        return terms.loaded(self.isa, bits, dtype)

    def _offset(self, tensor: int, indices: list[Value], place: _Place) -> Value:
        """Of a gather's element. An index out of range is reported, and reads the first."""
        offset = self.function.constant(0)
        for index, (size, (stride,)) in zip(indices, self.indexed[tensor], strict=True):
            index = index.to(I64)
            outside = (index < 0) | (index >= size)
            offset = offset + outside.select(0, index) * stride
            if index.type.lanes and place.live is not None:
                outside &= first_lanes(place.live, self.spec.lanes)
            self.task.report(outside.any() if index.type.lanes else outside)
        return offset

    def _scatter(self, term: int, place: _Place) -> None:
        index, value = (self.value(use, place) for use in self._uses(term))
        first, *others = place.addresses
        address = first + self._offset(_RESULT, [index], place)
        with self.function.when((index >= 0) & (index < self.indexed[_RESULT][0].size)):
            self._store(value, place._replace(addresses=[address, *others]))

    def _store(self, value: Value, place: _Place) -> None:
        access, address = self.spec.tensors[_RESULT].access, place.addresses[_RESULT].to(POINTER)
        dtype: DType = access.dtype
        if access.columns == "zero":
            first = value.lane(0) if value.type.lanes else value
            address.store(terms.stored(self.isa, first, dtype))
        else:
            vector, stride = self._spread(value), self.inner[0].strides[_RESULT]
            vector = terms.stored(self.isa, vector, dtype)
            vectors.write(self.isa, access, address, stride, vector, place.live)
