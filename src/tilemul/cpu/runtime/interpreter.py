"""What generated code needs to know of CPython and NumPy, found and checked at start-up.

Offsets reach that code at run time, so the kernel cache suits any build of either.
"""

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np

from .records import size_of

_METH_FASTCALL = 0x80
_ABI_VERSION, _ARRAY_RETURN, _NEW_FROM_DESCR = 0, 76, 94  # places in NumPy's table of C functions
_NUMPY_2 = 0x02000000
WRITEABLE = 0x400


class ArrayFields(NamedTuple):
    """NumPy's PyArrayObject, after its object header. `ndim` and `flags` have 32 bits."""

    data: int
    ndim: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


class Interpreter(NamedTuple):
    header: int  # an object's, in bytes. Its type is the last word.
    none: int
    float_type: int
    int_type: int
    array_type: int
    new_array: int
    array_or_scalar: int


def inspect() -> Interpreter | None:
    """None if objects do not lie as generated code expects."""
    header, probe = object.__basicsize__, np.zeros((2, 3), np.int16).T
    if np.ndarray.__basicsize__ < header + size_of(ArrayFields):
        return None
    table = _numpy_functions()
    if not table or ctypes.CFUNCTYPE(ctypes.c_uint)(table[_ABI_VERSION])() != _NUMPY_2:
        return None
    fields = ArrayFields(*_words(id(probe) + header, len(ArrayFields._fields)))
    found = fields.data, fields.ndim & 0xFFFFFFFF, fields.dtype, fields.flags & WRITEABLE
    holds = (
        found == (probe.ctypes.data, 2, id(probe.dtype), WRITEABLE)
        and _words(fields.shape, 2) + _words(fields.strides, 2) == [*probe.shape, *probe.strides]
        and all(_words(id(x) + header - 8, 1) == [id(type(x))] for x in (probe, 0.5, 1 << 40))
    )
    objects = id(None), id(float), id(int), id(np.ndarray)
    return (
        Interpreter(header, *objects, table[_NEW_FROM_DESCR], table[_ARRAY_RETURN])
        if holds
        else None
    )


def blind() -> Interpreter:
    """With which generated code recognises no object, and takes each as an int."""
    return Interpreter._make([8, *[id(blind)] * 4, 0, 0])


def as_word(datum: Any) -> int:
    """What generated code makes of an array or a number, if it is not blind."""
    if isinstance(datum, float):
        return int(np.float64(datum).view(np.int64))
    return int(datum.ctypes.data if isinstance(datum, np.ndarray) else datum)


def builtin(name: str, address: int, state: object) -> Any:
    """A Python function for native `f(state, arguments, count)`."""
    text = ctypes.create_string_buffer(name.encode())
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(text), address, _METH_FASTCALL, 0)
    immortal((text, definition))
    make = api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    return make(definition, state, __name__)


def immortal(item: object) -> None:
    """Native threads may still use it while the interpreter clears its modules."""
    api("Py_IncRef", None, ctypes.py_object)(item)


def api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _numpy_functions() -> Any:
    capsule = getattr(sys.modules.get("numpy._core._multiarray_umath"), "_ARRAY_API", None)
    table = ctypes.POINTER(ctypes.c_size_t)
    contents = api("PyCapsule_GetPointer", table, ctypes.py_object, ctypes.c_char_p)
    return capsule and contents(capsule, None)
