"""Records: how sizes, strides and kernels' addresses reach generated code, as 64-bit words.

A record's layout is a NamedTuple. `encode` writes one, and generated code reads it through
`Record`, by the same names. A field is an int, a kernel, a list, or another record.
"""

import struct
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Protocol, cast

from ...jit.ir import I64, POINTER, Function, Module, Operand, Value
from ..target.isa import Isa


class Kernel(Protocol):
    """A NamedTuple that determines the code of one function, which is named "kernel".

    It holds types and classes of layout but no size, so that a few kernels serve every shape.
    """

    def generate(self, module: Module, isa: Isa) -> None: ...


Table = list[Any]  # of ints, kernels or records, which lie after the record that names them


def encode(record: Iterable[Any], address_of: Callable[[Kernel], int]) -> bytes:
    """A kernel becomes its address, and a table its distance from the field. None and an empty
    table become 0."""
    words: list[int] = []
    tables: list[tuple[int, Table]] = []
    last_kernel, address, put = None, 0, words.append  # hashing a kernel takes a microsecond

    def add(fields: Iterable[Any]) -> None:
        nonlocal last_kernel, address
        for field in fields:
            if (kind := type(field)) is int or kind is bool:
                put(field)
            elif field is None or kind is list:
                if field:
                    tables.append((len(words), field))
                put(0)
            elif kind is array:  # a record that has been encoded already
                words.extend(field)
            elif field is last_kernel:
                put(address)
            elif _is_kernel(kind):
                last_kernel, address = field, address_of(field)
                put(address)
            else:
                add(field)

    add(record)
    for at, table in tables:  # which grows, as tables hold records
        words[at] = 8 * (len(words) - at)
        add(table)
    return struct.pack(f"{len(words)}q", *words)


_is_kernel: Callable[[type], bool] = cache(lambda kind: hasattr(kind, "generate"))


class Record:
    """`record.name` loads a word, or is the record that lies there."""

    def __init__(self, layout: Any, address: Value) -> None:
        assert not layout or {"address", *vars(Record)}.isdisjoint(layout._fields)
        self._layout, self.address = layout, address

    def __getattr__(self, name: str) -> "_Field":
        kind, at = self._layout.__annotations__[name], self.at(name)
        return cast("_Field", Record(kind, at) if _is_record(kind) else at.load())

    def at(self, name: str) -> Value:
        kinds = list(self._layout.__annotations__.values())
        return self.address + sum(map(size_of, kinds[: self._layout._fields.index(name)]))

    def pointer(self, name: str) -> Value:
        return self.at(name).load(POINTER)

    def table(self, name: str) -> Value:
        return self.at(name) + self.at(name).load()

    @property
    def end(self) -> Value:
        return self.address + size_of(self._layout)

    @classmethod
    def on_stack(cls, function: Function, layout: Any, **values: Operand) -> "Record":
        """With these words, and 0 in the rest."""
        record = cls(layout, function.reserve(I64, len(layout._fields)))
        for name in layout._fields:
            record.at(name).store(values.get(name, 0))
        return record


class _Field(Value, Record):
    """For the type checker, which cannot tell the two kinds apart."""


def size_of(kind: Any) -> int:
    return sum(map(size_of, kind.__annotations__.values())) if _is_record(kind) else 8


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")
