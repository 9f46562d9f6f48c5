"""Any library that speaks DLPack."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.dldevice import CPU, LEGACY_STREAM, DLDevice
from ..core.layout import Layout
from .library import Library, OnGpu, Tensor, served
from .numpy import NumPy

_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY_OR_COPIED = 0b11


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("older_table_and_owning_functions", ctypes.c_void_p * 4),
        ("describe", ctypes.c_size_t),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    """A producer's memory, valid while `capsule` lives. The capsule calls the deleter itself."""

    capsule: object
    device: DLDevice
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None is row-major
    writable: bool


def borrow(producer: Any, options: dict[str, int]) -> Borrowed:
    """Raises BufferError, or whatever the producer raises, if the tensor cannot be had."""
    try:
        capsule = producer.__dlpack__(max_version=(1, 3), **options)
    except TypeError:  # a producer from before DLPack 1.0 knows no such keyword
        capsule = producer.__dlpack__(**options)

    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.version[0] != 1:
            raise BufferError(f"it has DLPack version {managed.version[0]}, and 1 was asked for")
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY_OR_COPIED
    elif _is_named(capsule, b"dltensor"):
        # This form has no flags, so nothing says that writing is allowed.
        tensor, writable = DLTensor.from_address(_contents(capsule, b"dltensor")), False
    else:
        raise BufferError("its __dlpack__ returned no unused DLPack capsule")

    if tensor.code in _BYTE_NAMES and (tensor.bits, tensor.lanes) == (8, 1):
        dtype = _BYTE_NAMES[tensor.code]
    elif tensor.code in _TYPE_NAMES and tensor.lanes == 1:
        dtype = f"{_TYPE_NAMES[tensor.code]}{tensor.bits}"
    else:
        dtype = f"DLPack code {tensor.code} with {tensor.lanes} x {tensor.bits} bits"
    return Borrowed(
        capsule,
        DLDevice(*tensor.device),
        tensor.data + tensor.byte_offset,
        dtype,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        writable,
    )


class Foreign(NumPy):
    """Any other producer of DLPack. Its results are NumPy's."""

    layout = Library.layout

    def read(self, x: Any, name: str, write: bool) -> Tensor:
        device = served(device_of(x), name)
        try:
            lent = borrow(x, {} if device.is_host else {"stream": LEGACY_STREAM})
            if not device.is_host and lent.device != device:
                raise BufferError(f"its capsule is for {lent.device}")
        except (BufferError, RuntimeError) as error:
            if device.is_host:
                raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
            raise ValueError(
                f"{name} is on the device {device}, and cannot be read: {error}"
            ) from error
        library = self if served(lent.device, name).is_host else ForeignOnGpu.at(lent.device[1])
        if write and not lent.writable:
            raise ValueError(f"{name} is read-only, or its DLPack capsule does not say otherwise")
        return (library, lent.dtype, lent.shape, lent.strides), lent.address, lent.capsule


class ForeignOnGpu(OnGpu):
    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        raise TypeError(
            f"the result would be on {self.device}, and only PyTorch, CuPy and JAX can be asked "
            "for a tensor there; give out"
        )

    def scratch(self, size: int) -> None:
        return None


FOREIGN = Foreign()


def device_of(tensor: Any) -> DLDevice:
    """The device that holds `tensor`. Lists and other plain Python data are on the CPU."""
    if not hasattr(tensor, "__dlpack_device__"):
        return CPU
    device_type, device_id = tensor.__dlpack_device__()
    return DLDevice(int(device_type), int(device_id))


def exchange_function(kind: type) -> int:
    """The address of the C function that describes a tensor of this type in place, or 0.

    It is `dltensor_from_py_object_no_sync`, of DLPack 1's exchange interface.
    """
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not _is_named(capsule, b"dlpack_exchange_api"):
        return 0
    table = _Exchange.from_address(_contents(capsule, b"dlpack_exchange_api"))
    return int(table.describe) if table.version[0] == 1 else 0
