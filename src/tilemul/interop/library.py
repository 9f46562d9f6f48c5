"""What tilemul needs of an array library.

Most calls pass through `read`, so it does the least it can: it returns plain tuples of the
library's own objects. They become a `Layout` only when a call is planned.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np

from ..core.dldevice import CPU, CUDA, LEGACY_STREAM, DLDevice
from ..core.dtypes import INT64, UINT8, DType, as_dtype
from ..core.layout import Layout

# (library, its dtype, shape, its strides): all that planning needs, and hashable.
Form = tuple["Library", Any, tuple[int, ...], tuple[int, ...] | None]
# (form, data, owner). Data is a NumPy array, an address, or a scalar's value; the owner keeps
# the memory alive.
Tensor = tuple[Form, Any, object]


class Library:
    device = CPU
    has_strides = True  # if not, a result is always contiguous

    def read(self, x: Any, name: str, write: bool) -> Tensor:
        raise NotImplementedError

    def layout(self, form: Form, name: str) -> Layout:
        """By default strides count elements, as DLPack's do."""
        dtype, shape, strides = as_dtype(form[1], name), tuple(form[2]), form[3]
        if strides is None:
            return Layout.contiguous(dtype, shape)
        return Layout(dtype, shape, tuple(stride * dtype.size for stride in strides))

    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        """A function that gives a new dense tensor, and its data."""
        raise NotImplementedError

    def deliver(self, result: Any, like: Any) -> Any:
        """What the caller gets for an allocated tensor that now holds the result."""
        return result

    def shortcut(self, result: Layout) -> Callable[[Any], Any] | None:
        """For repeated calls: a function from `out`, or None, to the tensor to write. That gives
        None while the library is in a mode that only `read` can judge."""
        return None

    def native_readers(self) -> dict[type, tuple[int, Callable[[Any], bool]]]:
        """The types that native code can read through DLPack's exchange interface: the address of
        its function, and a test that a tensor must pass first."""
        return {}

    def copy(self, x: Any) -> Any:
        """None if NumPy can make the copy."""

    def ones(self, like: Any, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(True, shape)

    def index_type(self, count: int) -> DType:
        return INT64

    def mark_written(self, out: Any) -> None:
        """Tells the library that `out` is about to change."""

    def openmp_user(self) -> str | None:
        """The path of this library's compiled code, if that runs on OpenMP's threads."""
        return None


class OnGpu(Library):
    """A library on one device."""

    # Whether it orders its own work, and reuses memory, by `stream`. If not, a call is waited for.
    follows_stream = False
    pools_graphs = False  # whether memory that is freed during a capture stays the graph's

    def __init__(self, index: int) -> None:
        self.index, self.device = index, DLDevice(CUDA, index)

    @classmethod
    def at(cls, index: int) -> Self:
        """The same object each time, since plans are found by it."""
        return _instance(cls, index)  # type: ignore[no-any-return]

    def stream(self) -> int:
        """The one that its pending work is on, or is ordered before."""
        return LEGACY_STREAM

    def scratch(self, size: int) -> tuple[object, int] | None:
        """Memory from its own allocator, if it has one, and the address."""
        return self.allocator(Layout.contiguous(UINT8, (size,)))()


_instance: Callable[[type, int], Any] = cache(lambda library, index: library(index))


class Scalars(Library):
    """Python numbers in an epilogue, which reach the kernel by value."""

    def layout(self, form: Form, name: str) -> Layout:
        return Layout(form[1], (), ())


SCALARS = Scalars()


def served(device: DLDevice, name: str) -> DLDevice:
    if not (device.is_host or device.is_cuda):
        raise not_served(device, name)
    return device


def not_served(device: object, name: str) -> ValueError:
    return ValueError(f"{name} is on the device {device}; tensors must be on the CPU or on CUDA")
