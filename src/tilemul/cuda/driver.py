"""CUDA's driver, through `cuda.bindings`: contexts, events, modules and launches."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ..core.extras import require
from ..core.formats import Array

Version = tuple[int, int]  # a release of CUDA


@cache
def api() -> Any:
    return require("cuda.bindings.driver", "cuda")


def call(name: str, *arguments: Any) -> Any:
    """Gives the function's one result, if it has one, and raises if it fails."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"CUDA's {name} failed: {status.name}")
    return results[0] if results else None


def count() -> int:
    try:
        call("cuInit", 0)
    except Exception:  # the bindings have their own kind of error for a missing driver
        return 0
    return int(call("cuDeviceGetCount"))


def version() -> Version:
    """The latest release of CUDA that the driver is for."""
    major, rest = divmod(int(call("cuDriverGetVersion")), 1000)
    return major, rest // 10


def attribute(index: int, name: str) -> int:
    code = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", code, call("cuDeviceGet", index)))


class Context:
    """A device's primary context, which is the one that every library uses."""

    def __init__(self, index: int) -> None:
        api()  # a missing extra is named first
        if index >= (found := count()):
            raise ValueError(f"there is no device cuda:{index}; CUDA finds {found}")
        self.handle = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.handle)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")


context = cache(Context)


def new_event() -> Any:
    return call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))


def download(index: int, address: int, size: int) -> Array:
    """Bytes, once all of the device's work is done."""
    array = np.empty(size, np.uint8)
    with context(index):
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH", array.ctypes.data, int(address), size)
    return array


@contextmanager
def ordered(stream: int, others: Sequence[int]) -> Iterator[None]:
    """Work on `stream` inside follows the others' pending work, and precedes their next."""

    def wait(waiting: int, awaited: int) -> None:
        event = new_event()
        call("cuEventRecord", event, awaited)
        call("cuStreamWaitEvent", waiting, event, 0)
        call("cuEventDestroy", event)

    for other in others:
        wait(stream, other)
    yield
    for other in others:
        wait(other, stream)


@cache
def function(index: int, image: bytes, shared: int) -> Any:
    """The kernel in a cubin, or in PTX that ends with a null."""
    with context(index):
        handle = call("cuModuleGetFunction", call("cuModuleLoadData", image), b"kernel")
        name = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", handle, name, shared)
    return handle


class Arguments:
    """A kernel's parameters, each in a word of its own, and the table of their addresses."""

    def __init__(self, values: Sequence[int]) -> None:
        self.words = (ctypes.c_int64 * len(values))(*values)
        start = ctypes.addressof(self.words)
        self._table = (ctypes.c_size_t * len(values))(*range(start, start + 8 * len(values), 8))
        self.address = ctypes.addressof(self._table)
        self.lock = threading.Lock()  # a launch releases the GIL while it reads the words
