"""Rules for element-wise operators, and for those that make a tensor from nothing."""

import operator
from functools import partial, reduce
from typing import Any

import torch

from ...core.dtypes import BOOL, FLOAT64, INT64, DType, as_dtype
from ...core.formula import widened
from ...graph import compose, nodes
from ...graph.nodes import Node, elementwise
from .rules import Like, require, rule, typed

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}


def _operand(x: Any, out: Like) -> Node:
    """Beside narrow floats, a number keeps float32's precision."""
    return typed(x, out.dtype if type(x) is Node and x.shape else widened(out.dtype))


def _apply(operation: str, out: Like, *inputs: Any) -> Node:
    if out.dtype == BOOL:
        same = {"add": "logical_or", "maximum": "logical_or"}
        same |= {"multiply": "logical_and", "minimum": "logical_and"}
        operation = same.get(operation, operation)
        require(operation in nodes.LOGIC)
    return elementwise(operation, *(_operand(x, out) for x in inputs), dtype=out.dtype)


for _names, _operation in {
    **{x: x for x in ("sqrt", "exp", "expm1", "log", "tanh", "sigmoid", "silu", "relu")},
    **{x: x for x in ("erf", "log1p", "sin", "cos", "minimum", "maximum")},
    **{f"bitwise_{x}": f"logical_{x}" for x in ("and", "or", "xor", "not")},
    "neg": "negative",
    "mul": "multiply",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "div.Tensor div.Scalar": "divide",
}.items():
    rule(_names)(partial(_apply, _operation))


def _logic(operation: str, _: Like, *inputs: Node) -> Node:
    return elementwise(operation, *(nodes.cast(x, BOOL) for x in inputs))


def _whole(operation: str, out: Like, x: Node) -> Node:
    return elementwise(operation, x) if out.dtype.is_float else x


def _compare(operation: str, _: Like, x: Any, y: Any) -> Node:
    dtype = _common(x, y)
    return elementwise(operation, typed(x, dtype), typed(y, dtype))


for _operation in nodes.LOGIC:
    rule(_operation)(partial(_logic, _operation))
for _names, _operation in {"floor": "floor", "ceil": "ceil", "round": "rint"}.items():
    rule(_names)(partial(_whole, _operation))
for _names, _operation in zip(("lt", "le", "gt", "ge", "eq", "ne"), nodes.COMPARISONS, strict=True):
    rule(_names)(partial(_compare, _operation))


def _common(*operands: Any) -> DType:
    """PyTorch's promotion. A number yields to a tensor of its kind, and so does a lone element to a
    tensor with axes."""

    def ranked(x: Any) -> tuple[tuple[int, int], Any]:
        if type(x) is Node:
            return (_KINDS[x.dtype.kind], 1 + bool(x.shape)), getattr(torch, x.dtype.name)
        if isinstance(x, int) or (not isinstance(x, float) and getattr(x, "is_integer", False)):
            return ((0, 0), torch.bool) if type(x) is bool else ((1, 0), torch.int64)
        return (2, 0), torch.get_default_dtype()

    (first, x), (second, y) = sorted(map(ranked, operands), key=lambda x: x[0])
    return as_dtype(torch.promote_types(x, y) if first == second else y, "")


def _scaled(out: Like, x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else _apply("multiply", out, x, alpha)


@rule("add")
def _add(out: Like, x: Any, y: Any, alpha: Any = 1) -> Node:
    return _apply("add", out, x, _scaled(out, y, alpha))


@rule("sub")
def _subtract(out: Like, x: Any, y: Any, alpha: Any = 1) -> Node:
    return _apply("subtract", out, x, _scaled(out, y, alpha))


@rule("rsub")
def _subtract_from(out: Like, x: Any, y: Any, alpha: Any = 1) -> Node:
    return _subtract(out, y, x, alpha)


@rule("div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(out: Like, x: Any, y: Any, rounding_mode: str | None = "floor") -> Node:
    if rounding_mode is None:
        return _apply("divide", out, x, y)
    # Any other divisor might be 0, or wrap to it, for which PyTorch raises an error.
    is_size = out.dtype == INT64 and getattr(y, "is_positive", False)
    require(
        not out.dtype.is_float and (0 < y <= out.dtype.limits[1] if type(y) is int else is_size)
    )
    if rounding_mode == "floor":
        return _apply("floor_divide", out, x, y)
    return compose.truncated_quotient(typed(x, out.dtype), typed(y, out.dtype))


def _remainder(mode: str, out: Like, x: Any, y: Any) -> Node:
    return typed(x, out.dtype) - _apply("multiply", out, _divide(out, x, y, mode), y)


rule("remainder")(partial(_remainder, "floor"))
rule("fmod")(partial(_remainder, "trunc"))


@rule("abs")
def _absolute(_: Like, x: Node) -> Node:
    return compose.absolute(x)


@rule("sign")
def _sign(out: Like, x: Node) -> Node:
    require(out.dtype != BOOL)
    return compose.sign(x)


@rule("isnan")
def _is_nan(_: Like, x: Node) -> Node:
    return elementwise("not_equal", x, x)


@rule("reciprocal")
def _reciprocal(out: Like, x: Node) -> Node:
    return _apply("divide", out, 1, x)


@rule("rsqrt")
def _reciprocal_root(out: Like, x: Node) -> Node:
    return _reciprocal(out, _apply("sqrt", out, x))


@rule("pow")
def _power(out: Like, x: Any, exponent: Any) -> Node:
    if type(exponent) in (int, float) and exponent in (1, 2, 3):
        return reduce(operator.mul, [typed(x, out.dtype)] * int(exponent))
    require(out.dtype.is_float)
    if type(exponent) in (int, float) and exponent in (0.5, -0.5, -1):
        root = x if exponent == -1 else _apply("sqrt", out, x)
        return root if exponent > 0 else _reciprocal(out, root)
    return _apply("power", out, x, exponent)


@rule("gelu")
def _gelu(out: Like, x: Node, approximate: str) -> Node:
    return _apply("gelu" if approximate == "none" else "gelu_tanh", out, x)


@rule("clamp hardtanh")
def _clamp(out: Like, x: Node, low: Any, high: Any) -> Node:
    x = x if low is None else _apply("maximum", out, x, low)
    return x if high is None else _apply("minimum", out, x, high)


@rule("where.self")
def _where(out: Like, test: Node, x: Any, y: Any) -> Node:
    return elementwise("where", nodes.cast(test, BOOL), typed(x, out.dtype), typed(y, out.dtype))


@rule("masked_fill")
def _masked_fill(out: Like, x: Node, mask: Node, value: Any) -> Node:
    return _where(out, mask, value, x)


@rule("_to_copy clone lift_fresh_copy scalar_tensor prims.convert_element_type")
def _converted(out: Like, x: Any, *_: Any) -> Node:
    return nodes.expand(typed(x, out.dtype), out.shape)


@rule("copy fill full full_like")
def _filled(out: Like, _: Any, value: Any, *__: Any) -> Node:
    return _converted(out, value)


@rule("new_full")
def _new_full(out: Like, _: Node, size: Any, value: Any) -> Node:
    return _converted(out, value)


@rule("zero zeros zeros_like new_zeros empty empty_like new_empty")
def _zeros(out: Like, *_: Any) -> Node:
    return _converted(out, 0)


@rule("ones ones_like new_ones")
def _ones(out: Like, *_: Any) -> Node:
    return _converted(out, 1)


@rule("arange")
def _arange(out: Like, *bounds: Any) -> Node:
    start, _, step = (*(0, *bounds)[len(bounds) > 1 :], 1)[:3]
    require(out.dtype.is_float or float not in (type(start), type(step)))
    counts = nodes.cast(nodes.arange(out.shape[0]), FLOAT64 if out.dtype.is_float else INT64)
    return nodes.cast(counts * step + start, out.dtype)
