"""Recording scale, bias, residual, the activation and the user's function as one expression."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..core.dtypes import BOOL, as_dtype
from ..core.expression import Expression, Node
from ..interop.library import Form, Tensor
from ..interop.tensors import read_input, snapshot

ACTIVATIONS = ("relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
MAX_INPUTS = 64
MAX_STEPS = 512

_NUMERIC = {
    *("add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute"),
    *("square", "reciprocal", "sqrt", "exp", "expm1", "log", "tanh", "minimum", "maximum"),
    *("sin", "cos", "log1p", "sign", "floor", "rint", "remainder"),
}
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isnan"}
_LOGIC = {"logical_and", "logical_or", "logical_xor", "logical_not"}
# What these NumPy functions mean when every argument is a bool.
_ON_BOOLS = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), "logical_or"),
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


class Recording(NamedTuple):
    """An expression, and its inputs as `tensors.read` gives them."""

    expression: Expression = Expression()
    names: tuple[str, ...] = ()
    forms: tuple[Form, ...] = ()
    data: tuple[Any, ...] = ()
    owners: tuple[object, ...] = ()

    def corrected(self, terms: Sequence[tuple[str, Any, Any]]) -> "Recording":
        """First takes `x * y` off the accumulators, for each (name, x, y)."""
        if not terms:
            return self
        names = tuple(name for name, *pair in terms for _ in pair)
        read = [read_input(value, name) for name, *pair in terms for value in pair]
        forms, data, owners = zip(*read, strict=True)
        expression = self.expression._replace(corrections=len(terms))
        return Recording(
            expression,
            names + self.names,
            forms + self.forms,
            data + self.data,
            owners + self.owners,
        )

    def reading(
        self, value: Any, name: str, read: Callable[[Any, str], Tensor] = read_input
    ) -> "Recording":
        """With a last input that no step uses."""
        form, data, owner = read(value, name)
        return Recording(
            self.expression,
            (*self.names, name),
            (*self.forms, form),
            (*self.data, data),
            (*self.owners, owner),
        )


_NOTHING = Recording()


def record(
    scale: Any,
    bias: Any,
    residual: Any,
    activation: Any,
    epilogue: Any,
    offset: int | None = None,
    read: Callable[[Any, str], Tensor] = read_input,
) -> Recording:
    if scale is bias is residual is activation is epilogue is offset is None:
        return _NOTHING
    tape = Tape(read)
    if scale is not None:
        tape.combine("multiply", scale, "scale")
    if bias is not None:
        tape.combine("add", bias, "bias")
    if residual is not None:
        tape.combine("add", residual, "residual")
    if activation is not None:
        tape.activate(activation)
    if epilogue is not None:
        tape.trace(epilogue)
    if offset is not None:
        tape.read(offset, "out_zero_point")
    return tape.recording(epilogue is not None, offset is not None)


class Tape:
    """One call's steps so far, and the inputs that they read."""

    def __init__(self, reader: Callable[[Any, str], Tensor]) -> None:
        self.reader = reader
        self.steps: list[Node] = [("acc",)]
        self.inputs: list[Tensor] = []
        self.names: list[str] = []

    def recording(self, is_traced: bool, has_offset: bool = False) -> Recording:
        expression = Expression(tuple(self.steps), is_traced, 0, has_offset)
        inputs = zip(*self.inputs, strict=True) if self.inputs else ()  # Dynamo 2.6 hangs on zip()
        return Recording(expression, tuple(self.names), *inputs)

    def combine(self, operation: str, value: Any, name: str) -> None:
        """Continues with `operation(the result so far, value)`."""
        self.append(operation, len(self.steps) - 1, self.add_input(value, name))

    def activate(self, activation: Any) -> None:
        if not isinstance(activation, str):
            raise TypeError(
                f"activation must be a name, not {type(activation).__name__}; "
                "pass a function as epilogue"
            )
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; use one of {', '.join(ACTIVATIONS)}")
        self.append(activation, len(self.steps) - 1)

    def trace(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise TypeError(f"epilogue must be a function, not {type(function).__name__}")
        result = function(Symbol(self, len(self.steps) - 1))
        if result is None:
            raise TypeError("epilogue must return a value, and returned None")
        step = self.symbol(result).step
        if step != len(self.steps) - 1:
            self.append("positive", step)

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            if value.tape is not self:
                raise TypeError("epilogue uses a symbolic value that belongs to another call")
            return value
        name = "a value in epilogue"
        step = self.add_input(snapshot(value, name), name)  # the function may go on to write it
        dtype = self.inputs[-1][0][1]
        return Symbol(self, step, type(value) not in (float, int) and as_dtype(dtype, name) == BOOL)

    def add_input(self, value: Any, name: str) -> int:
        return self.append("input", self.read(value, name))

    def read(self, value: Any, name: str) -> int:
        if len(self.inputs) == MAX_INPUTS:
            raise ValueError(f"epilogue uses more than {MAX_INPUTS} numbers and arrays")
        self.inputs.append(self.reader(value, name))
        self.names.append(name)
        return len(self.inputs) - 1

    def append(self, *step: Any) -> int:
        if len(self.steps) == MAX_STEPS:
            raise ValueError(f"epilogue has more than {MAX_STEPS} steps")
        self.steps.append(step)
        return len(self.steps) - 1


class Symbol(NDArrayOperatorsMixin):
    """One element of the result, as an epilogue function sees it."""

    __slots__ = ("is_bool", "step", "tape")

    def __init__(self, tape: Tape, step: int, is_bool: bool = False) -> None:
        self.tape, self.step, self.is_bool = tape, step, is_bool

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        if method != "__call__" or options or not isinstance(target, Symbol | None):
            _refuse(f"numpy.{ufunc.__name__} with a method, options or an array as out")
        result = self._apply(ufunc.__name__, *values)
        if target is None:
            return result
        target.step, target.is_bool = result.step, result.is_bool and target.is_bool  # y += 1
        return target

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        if function is np.clip and "out" not in options and len(values) <= 3:
            return _clip(*values, **options)
        if function is np.where and len(values) == 3:
            condition, x, y = map(self.tape.symbol, values)
            step = self.tape.append("where", condition.step, x.step, y.step)
            return Symbol(self.tape, step, x.is_bool and y.is_bool)
        _refuse(f"numpy.{function.__name__}")

    def _apply(self, operation: str, *values: Any) -> "Symbol":
        if operation == "power" and isinstance(values[1], np.integer | np.floating):
            values = (values[0], float(values[1]))  # a kernel has exact ways for a plain number
        symbols = [self.tape.symbol(value) for value in values]
        if all(symbol.is_bool for symbol in symbols):
            operation = _ON_BOOLS.get(operation, operation)
        is_bool = operation in _COMPARISONS or operation in _LOGIC
        if not (is_bool or operation in _NUMERIC):
            _refuse(f"numpy.{operation}")
        return Symbol(self.tape, self.tape.append(operation, *(s.step for s in symbols)), is_bool)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"the attribute {name!r}")

    def __bool__(self) -> NoReturn:
        raise TypeError("epilogue cannot branch on the result's value; use numpy.where")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("the result as an array or a number")

    __float__ = __int__ = __getitem__ = __array__

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        # A tensor's operator turns this TypeError into NotImplemented, and so reaches ours.
        _refuse(f"PyTorch's {function.__name__}")


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, keep in (
        (a_min, np.maximum),
        (min, np.maximum),
        (a_max, np.minimum),
        (max, np.minimum),
    ):
        if bound is not None:
            a = keep(a, bound)
    return a


class _UntraceableError(TypeError, AttributeError):
    """Also an AttributeError, so that other libraries can probe a symbol with hasattr."""


def _refuse(what: str) -> NoReturn:
    raise _UntraceableError(
        f"epilogue cannot use {what}; it may use arithmetic, comparisons and NumPy's "
        "exp, log, sqrt, sin, cos, tanh, abs, sign, floor, rint, minimum, maximum, clip and where"
    )
