"""The activations and other derived functions, written once over a few primitives.

A back end supplies `Real`: its own value type, with Python's operators, and the methods below.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

Real: TypeAlias = Any  # has arithmetic, comparisons, select, at_least, at_most and times_plus


class Primitives(Protocol):
    double: bool  # whether values are float64

    def exp(self, x: Real) -> Real: ...
    def expm1(self, x: Real) -> Real: ...
    def copysign(self, size: Real, sign: Real) -> Real: ...


# Q(t), the normal distribution's upper tail. For float32 it is this polynomial to the 8th power,
# a minimax fit that keeps t Q(t) within 2e-7 up to t = 5.6, and needs no exp and no division.
_TAIL_ROOT = (
    *(0.917004108, -0.0914609358, -0.03190336, -0.000737599679),
    *(0.00158838276, -2.28880017e-05, -3.91633112e-05, 3.51629478e-06),
)
# For float64, a Chebyshev fit of Q(t) (t + 4) exp(t^2 / 2) in (t - 4) / (t + 4), up to t = 40.
_SCALED_TAIL = (
    *(0.7552851304157515, -0.6078966419718909, 0.3871374007422045, -0.1865218579597869),
    *(0.0603965748913666, -0.007540188962745412, -0.003479692374093425, 0.0016308184012054894),
    *(0.00013334435888957092, -0.00023109449502025509, -1.908383391891129e-06),
    *(3.514262282776373e-05, 7.164693602343691e-07, -5.914153207769086e-06),
    *(-6.273715787514704e-07, 1.0106593524647588e-06, 2.648837433367094e-07),
    *(-1.4340795532318193e-07, -7.503821538179396e-08, 7.351899004014276e-09),
    *(1.1627945885955583e-08, 2.137304001281681e-09),
)
_TWICE_ROOT_TWO_OVER_PI = 1.5957691216057308


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def relu(x: Real, _: Primitives) -> Real:
    return x.at_least(0)


def relu6(x: Real, _: Primitives) -> Real:
    return x.at_least(0).at_most(6)


def _tail(t: Real, on: Primitives) -> Real:
    """Q(t), where it is not negligible."""
    if on.double:
        inverse = 1 / (t + 4)
        return polynomial((t - 4) * inverse, _SCALED_TAIL) * inverse * on.exp(t * t * -0.5)
    tail = polynomial(t, _TAIL_ROOT)
    for _ in range(3):
        tail = tail * tail
    return tail


def gelu(x: Real, on: Primitives) -> Real:
    """x (1 - Q(x)), as relu(x) - |x| Q(|x|), which cancels nowhere."""
    t = abs(x)
    tail = _tail(t, on)
    return x.at_least(0) - (t < (40 if on.double else 5.6)).select(t * tail, 0)


def erf(x: Real, on: Primitives) -> Real:
    """1 - 2 Q(x sqrt 2), or near 0, where that would cancel, its series."""
    t = (abs(x) * math.sqrt(2)).at_most(40 if on.double else 5.6)
    terms = [(-1) ** i / math.factorial(i) / (i + 0.5) / math.sqrt(math.pi) for i in range(12)]
    series = x * polynomial(x * x, terms if on.double else terms[:6])
    return (abs(x) < 0.5).select(series, on.copysign(1 - 2 * _tail(t, on), x))


def sigmoid(x: Real, on: Primitives) -> Real:
    return 1 / (1 + on.exp(-x))


def silu(x: Real, on: Primitives) -> Real:
    return x / (1 + on.exp(-x))


def gelu_tanh(x: Real, on: Primitives) -> Real:
    """x (1 + tanh(u)) / 2, as x sigmoid(2 u)."""
    scale = -_TWICE_ROOT_TWO_OVER_PI
    return x / (1 + on.exp(x * polynomial(x * x, (scale, scale * 0.044715))))


def tanh(x: Real, on: Primitives) -> Real:
    grown = on.expm1(2 * abs(x).at_most(20))
    return on.copysign(grown / (grown + 2), x)


DERIVED: dict[str, Callable[[Real, Primitives], Real]] = {
    function.__name__: function for function in (relu, relu6, gelu, gelu_tanh, silu, sigmoid, tanh)
}
