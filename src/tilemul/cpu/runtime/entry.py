"""The functions that Python calls, as C-API built-ins: a tenth of the cost of a ctypes call.

Each is `f(state, arguments, count)`, where `state` is a bytearray that holds a `State`.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.problem import RESULT
from ...interop.dlpack import DLTensor
from ...jit.ir import F64, I32, I64, POINTER, U8, Function, Module, Operand, Value, Variable
from .interpreter import WRITEABLE, ArrayFields, Interpreter
from .records import Record
from .scheduler import FIRST_SLOT, Pool
from .task import STOPPED

# The arguments of `signature` and `repeat` start with so many tensors, numbers or Nones, of which
# the third is the result. Options follow, and count by identity.
TENSORS = 9
_MAX_AXES = 8  # of a tensor that takes a shortcut
_MAX_OPTIONS = 16


class State(NamedTuple):
    pool: Pool
    python: Interpreter
    find_shortcut: int  # a function from a signature to its `Shortcut`, or None
    readers: int  # a dict, as `Library.native_readers` gives


class Shortcut(NamedTuple):
    """All that a repeated call needs."""

    program: bytes
    # For each tensor its extent, and whether it may be the result's very memory. Then a last slot
    # for the program, and the result's number of axes, shape and strides.
    facts: bytes
    dtype: object  # of a new NumPy array
    target: Callable[[Any], Any] | None  # for another library's result; see `Library.shortcut`
    kept: object  # whatever the signature holds the address of, which nothing else may come to have


def generate_entries(module: Module) -> None:
    _generate_launch(module)
    builtin = _Builtin(module, "signature")
    builtin.function.give(_Signature(builtin).key())
    _generate_repeat(module)


class _Builtin:
    def __init__(self, module: Module, name: str) -> None:
        self.function = Function(module, name, POINTER, POINTER, POINTER, I64)
        holder, self.arguments, self.count = self.function.arguments
        self.state = Record(State, self.api("PyByteArray_AsString", holder))
        self.python, self.null = self.state.python, self.function.constant(0, POINTER)
        self.none = self.python.pointer("none")

    def api(self, name: str | Value, *arguments: Operand) -> Value:
        return self.function.call(POINTER, name, *arguments)

    def argument(self, index: Value | int) -> Value:
        return (self.arguments + index * 8).load(POINTER)

    def type_of(self, item: Value) -> Value:
        return (item + (self.python.header - 8)).load(POINTER)

    def has_type(self, item: Value, name: str) -> Value:
        return self.type_of(item).equals(self.python.pointer(name))

    def array(self, item: Value) -> Record:
        return Record(ArrayFields, item + self.python.header)

    def bits(self, number: Value) -> Value:
        return self.function.call(F64, "PyFloat_AsDouble", number).view(I64)

    def run(self, program: Value, slots: Value) -> Value:
        words = self.api("PyBytes_AsString", program)
        return self.function.call(I64, "run", self.state.pool.address, words, slots)

    def give_if(self, condition: Value, result: Value, *owned: Value) -> None:
        """Returns a new reference to `result`, or null to raise, and lets go of `owned`."""
        with self.function.when(condition, rarely=True):
            self.function.call(None, "Py_IncRef", result)
            for item in owned:
                self.function.call(None, "Py_DecRef", item)
            self.function.give(result)

    def reader_of(self, item: Value, *owned: Value) -> Value:
        """Returns None if its type has none."""
        reader = self.api("PyDict_GetItem", self.state.pointer("readers"), self.type_of(item))
        self.give_if(reader.equals(0), self.none, *owned)
        return reader

    def described(self, reader: Value, item: Value, *owned: Value) -> Value:
        """The address of a DLTensor. Returns None if there is none, or it has no memory."""
        function, tensor = self.function, self.function.reserve(U8, ctypes.sizeof(DLTensor))
        describe = self.api("PyLong_AsVoidPtr", self.api("PyTuple_GetItem", reader, 0))
        failed = function.call(I32, describe, item, tensor).differs(0)
        with function.when(failed, rarely=True):
            function.call(None, "PyErr_Clear")  # the general path says what is wrong
        self.give_if(failed, self.none, *owned)
        self.give_if((tensor + DLTensor.data.offset).load().equals(0), self.none, *owned)
        return tensor


def _data_of(tensor: Value) -> Value:
    return (tensor + DLTensor.data.offset).load() + (tensor + DLTensor.byte_offset.offset).load()


def _generate_launch(module: Module) -> None:
    """`launch(program, *data)` takes arrays, floats and ints, and says whether it overflowed."""
    builtin = _Builtin(module, "launch")
    function = builtin.function
    slots = function.emit(POINTER, f"alloca i64, {builtin.count + FIRST_SLOT}")
    with function.loop(1, builtin.count) as i:
        item = builtin.argument(i)
        value = function.choose(
            builtin.has_type(item, "array_type"),
            lambda: builtin.array(item).data,
            lambda: function.choose(
                builtin.has_type(item, "float_type"),
                lambda: builtin.bits(item),
                lambda: function.call(I64, "PyLong_AsUnsignedLongLongMask", item),
            ),
        )
        (slots + (i + (FIRST_SLOT - 1)) * 8).store(value)
    status = builtin.run(builtin.argument(0), slots)
    builtin.give_if(status >= STOPPED, builtin.null)
    function.give(builtin.api("PyLong_FromLongLong", status))


class _Signature:
    """Reads a call's arguments: into words that settle its plan, and `values` for its slots.

    Returns None unless each tensor is a plain array, a float, an int or a type that has a reader.
    """

    def __init__(self, builtin: _Builtin) -> None:
        self.builtin, function = builtin, builtin.function
        self.words = function.reserve(I64, TENSORS * (5 + 2 * _MAX_AXES) + 2 * _MAX_OPTIONS)
        self.values, self.size = function.reserve(I64, TENSORS), Variable(function.constant(0))
        with function.loop(0, builtin.count) as i:
            item = builtin.argument(i)
            with function.when(item.differs(builtin.none)):
                with function.when(i >= TENSORS):
                    self.put(i, item)
                with function.when(i < TENSORS):
                    (self.values + i * 8).store(self.tensor(i, item))

    def put(self, *words: Value) -> None:
        for word in words:
            (self.words + self.size.value).store(word)
            self.size.value += 8

    def tensor(self, place: Value, item: Value) -> Value:
        builtin, choose = self.builtin, self.builtin.function.choose

        def array() -> Value:
            fields = builtin.array(item)
            writeable = fields.at("flags").load(I32).to(I64) & WRITEABLE
            self.put(place | writeable, builtin.type_of(item), fields.dtype)
            self.axes(fields.at("ndim"), fields.pointer("shape"), fields.pointer("strides"))
            return fields.at("data").load()

        def real() -> Value:
            self.put(place, builtin.type_of(item))
            return builtin.bits(item)

        def integer() -> Value:
            """Its value counts, since that decides its type and whether it is in range."""
            overflow = item.function.reserve(I32)
            value = item.function.call(I64, "PyLong_AsLongLongAndOverflow", item, overflow)
            builtin.give_if(overflow.load(I32).differs(0), builtin.none)
            self.put(place, builtin.type_of(item), value)
            return value

        def foreign() -> Value:
            reader = builtin.reader_of(item)
            tensor = builtin.described(reader, item)
            verdict = builtin.api(
                "PyObject_CallOneArg", builtin.api("PyTuple_GetItem", reader, 1), item
            )
            builtin.give_if(verdict.equals(0), builtin.null)
            refused = item.function.call(I32, "PyObject_Not", verdict).differs(0)
            item.function.call(None, "Py_DecRef", verdict)
            shape, strides = (
                (tensor + x.offset).load(POINTER) for x in (DLTensor.shape, DLTensor.strides)
            )
            ndim = tensor + DLTensor.ndim.offset  # with its type in the same word
            builtin.give_if(refused | (strides.equals(0) & ndim.load(I32).differs(0)), builtin.none)
            self.put(place, reader, (tensor + DLTensor.device.offset).load(), ndim.load())
            self.axes(ndim, shape, strides)
            return _data_of(tensor)

        return choose(
            builtin.has_type(item, "array_type"),
            array,
            lambda: choose(
                builtin.has_type(item, "float_type"),
                real,
                lambda: choose(builtin.has_type(item, "int_type"), integer, foreign),
            ),
        )

    def axes(self, count: Value, shape: Value, strides: Value) -> None:
        ndim = count.load(I32).to(I64)
        self.builtin.give_if(ndim > _MAX_AXES, self.builtin.none)
        self.put(ndim)
        with ndim.function.loop(0, ndim * 8, 8) as axis:
            self.put((shape + axis).load(), (strides + axis).load())

    def key(self) -> Value:
        key = self.builtin.api("PyBytes_FromStringAndSize", self.words, self.size.value)
        self.builtin.give_if(key.equals(0), self.builtin.null)
        return key


def _generate_repeat(module: Module) -> None:
    """`repeat(a, b, out, ...)` does a whole call whose signature is known, or gives None."""
    builtin = _Builtin(module, "repeat")
    function, python, none, null = builtin.function, builtin.python, builtin.none, builtin.null
    signature = _Signature(builtin)
    key = signature.key()
    shortcut = builtin.api("PyObject_CallOneArg", builtin.state.pointer("find_shortcut"), key)
    function.call(None, "Py_DecRef", key)
    builtin.give_if(shortcut.equals(0) | shortcut.equals(none), shortcut, shortcut)
    program, facts, dtype, target = (builtin.api("PyTuple_GetItem", shortcut, i) for i in range(4))
    facts, out = builtin.api("PyBytes_AsString", facts), builtin.argument(RESULT)
    last_slot, ndim = facts + 24 * TENSORS, facts + (24 * TENSORS + 8)

    def new_array() -> Value:
        function.call(None, "Py_IncRef", dtype)
        described = python.pointer("array_type"), dtype, ndim.load(I32), ndim + 8
        strides, flags = ndim + (ndim.load() + 1) * 8, function.constant(0, I32)
        return builtin.api(python.new_array, *described, strides, null, flags, null)

    def given() -> Value:
        function.call(None, "Py_IncRef", out)
        return out

    is_numpy = target.equals(none)
    result = function.choose(
        is_numpy,
        lambda: function.choose(out.equals(none), new_array, given),
        lambda: builtin.api("PyObject_CallOneArg", target, out),
    )
    owned = shortcut, result
    builtin.give_if(result.equals(0) | result.equals(none), result, *owned)
    address = function.choose(
        is_numpy,
        lambda: builtin.array(result).data,
        lambda: _data_of(builtin.described(builtin.reader_of(result, *owned), result, *owned)),
    )
    (signature.values + 8 * RESULT).store(address)

    def extent(index: Value | int, slot: Value) -> tuple[Value, Value]:
        return slot + (facts + index * 24).load(), slot + (facts + index * 24 + 8).load()

    first, end = extent(RESULT, address)
    slots = function.reserve(I64, FIRST_SLOT + TENSORS + 1)
    free = Variable(slots + 8 * FIRST_SLOT)
    with (
        function.loop(0, TENSORS) as i,
        function.when(i.equals(RESULT) | builtin.argument(i).differs(none)),
    ):
        free.value.store(slot := (signature.values + i * 8).load())
        free.value += 8
        low, high = extent(i, slot)
        allowed = (facts + i * 24 + 16).load().differs(0) & slot.equals(address)
        builtin.give_if((low < end) & (first < high) & (low < high) & ~allowed, none, *owned)
    free.value.store(last_slot.load())

    builtin.give_if(builtin.run(program, slots) >= STOPPED, null, *owned)
    function.call(None, "Py_DecRef", shortcut)
    with function.when(is_numpy & out.equals(none)):
        function.give(builtin.api(python.array_or_scalar, result))
    function.give(result)
