"""Reaching the words of a record, by the names that its NamedTuple gives them."""

from typing import Any, NamedTuple

from ...jit.ir import POINTER, Value
from ..specs import Work

FLAGGED, STOPPED = 1, 2


class Job(NamedTuple):
    """One run of a record, on the caller's stack."""

    record: int
    pool: int
    slots: int  # for each tensor its address, or a scalar's value
    shared: int  # the caller's scratch, where the parts of a split sum meet
    should_stop: int  # i64 should_stop(job, caller)
    counters: int
    status: int  # FLAGGED by a kernel that met an overflow; STOPPED by a signal's exception
    thread_state: int  # the caller's, while it has released the GIL
    polled: int  # when signals were last looked for, in microseconds; 0 if they never are


class Record:
    """`record.name` loads a word; `record.at("name")` is its address."""

    def __init__(self, layout: Any, address: Value) -> None:
        self._fields: tuple[str, ...] = layout._fields
        self.address = address

    def __getattr__(self, name: str) -> Value:
        return self.at(name).load()

    def at(self, name: str) -> Value:
        return self.address + 8 * self._fields.index(name)

    def fill(self, **values: Value) -> None:
        """Stores these words, and 0 in the rest."""
        for name in self._fields:
            self.at(name).store(values.get(name, 0))

    def pointer(self, name: str) -> Value:
        return self.at(name).load(POINTER)

    @property
    def end(self) -> Value:
        return self.address + 8 * len(self._fields)


def body_of(job: Value, layout: Any) -> Record:
    """The part of a job's record that follows its `Work`."""
    return Record(layout, Record(Work, Record(Job, job).pointer("record")).end)
