"""Memory on a GPU that is tilemul's own, which holds packed weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..core.dldevice import LEGACY_STREAM
from ..core.formats import Array
from .driver import api, attribute, call, context, new_event

_PER_THREAD_STREAM = 2


class _Heap:
    """A device's allocations. They are freed on a stream of their own, so that no one waits."""

    def __init__(self, index: int) -> None:
        self.context, self.stream = context(index), None
        self.retired: list[int] = []  # to be freed once the device has been waited for
        if attribute(index, "MEMORY_POOLS_SUPPORTED"):
            with self.context:
                flags = int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)
                self.stream = call("cuStreamCreate", flags)

    def synchronise(self) -> None:
        due = []  # taken first: what retires during the wait may have later work
        with suppress(IndexError):
            while True:
                due.append(self.retired.pop())
        call("cuCtxSynchronize")
        for address in due:
            call("cuMemFree", address)

    def allocate(self, size: int) -> int:
        if self.retired:
            self.synchronise()
        if self.stream is None:
            return int(call("cuMemAlloc", size))
        address = int(call("cuMemAllocAsync", size, self.stream))
        call("cuStreamSynchronize", self.stream)  # now any stream may use it
        return address


heap = cache(_Heap)


class Memory(int):
    """The address of memory that is freed with this object.

    Freeing neither waits nor disturbs a capture: it is queued behind each stream's last use.
    """

    heap: _Heap
    uses: dict[int, Any]  # an event for each stream, since a stream may be gone by then
    is_captured = False

    @classmethod
    def new(cls, index: int, size: int) -> "Memory":
        with context(index):
            memory = cls(heap(index).allocate(max(size, 1)))
        memory.heap, memory.uses = heap(index), {}
        return memory

    @classmethod
    def holding(cls, index: int, array: Array) -> "Memory":
        """The bytes of a dense array, in the order that they lie in."""
        memory = cls.new(index, array.nbytes)
        with context(index):
            call("cuMemcpyHtoD", int(memory), array.ctypes.data, array.nbytes)
            memory.heap.synchronise()  # or another stream could run ahead of the copy
        return memory

    def used_on(self, stream: int) -> None:
        """To be told, within the context, after work that reads it has been queued."""
        if call("cuStreamIsCapturing", stream):
            self.is_captured = True
            return
        key = -threading.get_ident() if stream == _PER_THREAD_STREAM else stream
        if key not in self.uses:
            self.uses.setdefault(key, new_event())
        call("cuEventRecord", self.uses[key], stream)

    def __del__(self) -> None:
        with suppress(Exception), self.heap.context, _beside_captures():  # the driver may be gone
            if self.is_captured or self.heap.stream is None:  # no event marks a graph's replay
                self.heap.retired.append(int(self))
            else:
                # A library may be copying it on the default stream, which some captures close.
                with suppress(RuntimeError):
                    self.used_on(LEGACY_STREAM)
                for event in self.uses.values():
                    call("cuStreamWaitEvent", self.heap.stream, event, 0)
                call("cuMemFreeAsync", int(self), self.heap.stream)
            for event in self.uses.values():
                call("cuEventDestroy", event)


@contextmanager
def _beside_captures() -> Iterator[None]:
    """Outside this, freeing on any stream would spoil the capture of another."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)
