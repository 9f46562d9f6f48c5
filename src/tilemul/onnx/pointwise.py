"""Rules for element-wise operators."""

import math
import operator
from functools import partial, reduce
from typing import Any

from ..core.dtypes import BOOL, FLOAT64
from ..graph import compose, nodes
from ..graph.compose import is_negative
from ..graph.nodes import Node, cast, elementwise
from .constants import is_known
from .model import Operator
from .rules import alike, fitted, named_type, require, rule, scalar, value, values


def _apply(operation: str, _: Operator, *inputs: Node) -> Node:
    return elementwise(operation, *alike(*inputs))


def _on_floats(operation: str, _: Operator, x: Node) -> Node:
    require(x.dtype.is_float)
    return elementwise(operation, x)


for _names, _operation in {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negative", "Where": "where"},
    **{"Less": "less", "LessOrEqual": "less_equal", "Equal": "equal"},
    **{"Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{f"{x} Bitwise{x}": f"logical_{x.lower()}" for x in ("And", "Or", "Xor", "Not")},
}.items():
    rule(_names)(partial(_apply, _operation))
for _names in "Sqrt Exp Expm1 Log Log1p Tanh Sigmoid Erf Sin Cos Floor Ceil".split():  # noqa: SIM905
    rule(_names)(partial(_on_floats, _names.lower()))
rule("Round")(partial(_on_floats, "rint"))


def _chain(operation: str, _: Operator, *inputs: Node) -> Node:
    return reduce(partial(elementwise, operation), alike(*inputs))


for _names, _operation in {"Min": "minimum", "Max": "maximum", "Sum": "add"}.items():
    rule(_names)(partial(_chain, _operation))


@rule("Mean")
def _mean(op: Operator, *inputs: Node) -> Node:
    return _chain("add", op, *inputs) / len(inputs)


def _is_positive(x: Node) -> bool:
    """Any other divisor might stop the process."""
    return is_known(x) and math.prod(x.shape) <= 256 and all(each > 0 for each in values(x))


@rule("Div")
def _divide(_: Operator, x: Node, y: Node) -> Node:
    require(x.dtype.is_float or _is_positive(y))
    return (operator.truediv if x.dtype.is_float else compose.truncated_quotient)(*alike(x, y))


@rule("Mod")
def _remainder(_: Operator, x: Node, y: Node, fmod: int = 0) -> Node:
    require(not x.dtype.is_float and _is_positive(y))
    x, y = alike(x, y)
    return x - y * (compose.truncated_quotient(x, y) if fmod else elementwise("floor_divide", x, y))


@rule("Pow")
def _power(_: Operator, x: Node, exponent: Node) -> Node:
    x, exponent = alike(x, exponent)
    if is_known(exponent) and math.prod(exponent.shape) == 1 and value(exponent) in (1, 2, 3):
        power = reduce(operator.mul, [x] * int(value(exponent)))
        return nodes.expand(power, nodes.broadcast(x.shape, exponent.shape))
    require(x.dtype.is_float)
    wide = compose.wide(x)
    return cast(elementwise("power", wide, cast(exponent, wide.dtype)), x.dtype)


@rule("Identity", as_given=True)
def _identity(_: Operator, x: Node) -> Node:
    return x


@rule("Dropout", as_given=True)
def _dropout(_: Operator, x: Node, ratio: Any = None, training: Any = None, seed: int = 0) -> Any:
    require(not (training and value(training)))
    return x, nodes.expand(nodes.number(True, BOOL), x.shape)


@rule("Cast", as_given=True)
def _cast(_: Operator, x: Node, to: int, saturate: int = 1, round_mode: str = "") -> Node:
    return cast(x, named_type(to))


@rule("CastLike", as_given=True)
def _cast_like(_: Operator, x: Node, like: Node, saturate: int = 1, round_mode: str = "") -> Node:
    return cast(x, like.dtype)


@rule("Abs")
def _absolute(_: Operator, x: Node) -> Node:
    return compose.absolute(x)


@rule("Sign")
def _sign(_: Operator, x: Node) -> Node:
    return elementwise("where", elementwise("equal", x, x), compose.sign(x), x)


@rule("Reciprocal")
def _reciprocal(_: Operator, x: Node) -> Node:
    return elementwise("divide", 1, x)


@rule("IsNaN")
def _is_nan(_: Operator, x: Node) -> Node:
    return elementwise("not_equal", x, x)


@rule("IsInf")
def _is_infinite(_: Operator, x: Node, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    ends = (-math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan)
    return elementwise("logical_or", *(elementwise("equal", x, end) for end in ends))


@rule("Clip")
def clipped(_: Operator | None, x: Node, min: Any = None, max: Any = None) -> Node:
    for operation, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = elementwise(operation, x, scalar(bound) if type(bound) is Node else bound)
    return x


@rule("Relu")
def _relu(_: Operator, x: Node) -> Node:
    return elementwise("relu", x) if x.dtype.is_float else elementwise("maximum", x, 0)


@rule("Gelu")
def _gelu(_: Operator, x: Node, approximate: str = "none") -> Node:
    require(approximate in ("none", "tanh"))
    return elementwise("gelu" if approximate == "none" else "gelu_tanh", x)


@rule("LeakyRelu")
def _leaky_relu(_: Operator, x: Node, alpha: Any = 0.01) -> Node:
    return elementwise("where", is_negative(x), x * alpha, x)


@rule("PRelu")
def _parametric_relu(op: Operator, x: Node, slope: Node) -> Node:
    require(op.version >= 7)
    return _leaky_relu(op, x, fitted(slope, x.shape))


@rule("ThresholdedRelu")
def _thresholded_relu(_: Operator, x: Node, alpha: float = 1.0) -> Node:
    return elementwise("where", elementwise("greater", x, alpha), x, 0)


@rule("Elu")
def _elu(_: Operator, x: Node, alpha: float = 1.0) -> Node:
    return elementwise("where", is_negative(x), elementwise("expm1", x) * alpha, x)


@rule("Selu")
def _selu(op: Operator, x: Node, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Node:
    return _elu(op, x, alpha) * gamma


@rule("HardSigmoid")
def _hard_sigmoid(op: Operator, x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return clipped(op, x * alpha + beta, 0, 1)


@rule("HardSwish")
def _hard_swish(op: Operator, x: Node) -> Node:
    return x * _hard_sigmoid(op, x, 1 / 6)


@rule("Softplus")
def _softplus(_: Operator, x: Node) -> Node:
    tail = elementwise("exp", elementwise("negative", compose.absolute(x)))
    return elementwise("relu", x) + elementwise("log1p", tail)


@rule("Softsign")
def _softsign(_: Operator, x: Node) -> Node:
    return x / (compose.absolute(x) + 1)


@rule("Mish")
def _mish(op: Operator, x: Node) -> Node:
    return x * elementwise("tanh", _softplus(op, x))


@rule("Swish")
def _swish(_: Operator, x: Node, alpha: float = 1.0) -> Node:
    return x * elementwise("sigmoid", x * alpha)


@rule("Range", as_given=True)
def _range(_: Operator, start: Node, limit: Node, delta: Node, stash_type: int = 1) -> Node:
    require(start.dtype.size >= 4 or not start.dtype.is_float)
    bounds = map(value, (start, limit, delta))
    first, end, step = (int(x) if type(x) is float and x.is_integer() else x for x in bounds)
    if float in map(type, (first, end, step)):
        first, end, step = (x if type(x) is float else int(x) for x in (first, end, step))
        counts = cast(nodes.arange(max(math.ceil((end - first) / step), 0)), FLOAT64)
    else:
        counts = nodes.arange(max(-((first - end) // step), 0))
    return cast(counts * step + first, start.dtype)
