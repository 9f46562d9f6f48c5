"""exp, log, sines and powers on vectors of float32 or float64."""

import math
from functools import cache

from ..core.functions import polynomial
from .ir import F64, I32, I64, Type, Value, Variable

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = {32: 0.693359375, 64: 0.6931471803691238}
_LN2_LOW = {32: -2.1219444005469057e-4, 64: 1.9082149292705877e-10}
_FRACTION_BITS = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}
# Minimax fits of 2^x from -0.5 to 0.5, right to 1e-7 and 1e-4.
_POWER = (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
_ROUGH_POWER = (1, 0.693282928, 0.242210969, 0.0550089309)
_LONGEST_PRODUCT = 64  # each factor adds to the error
_PI_BITS = 1200  # enough to find the angle of any float64
_NEAR = 2.0**20  # up to which a count of half turns, times 32 bits of pi, is exact
_PIECE = 26  # bits, whose product with half of a float64 is exact


def rounded(x: Value) -> Value:
    """To the nearest whole number, ties to even."""
    whole_from = 2.0 ** _FRACTION_BITS[x.type.bits]
    size = abs(x)
    return (size < whole_from).select((size + whole_from - whole_from).intrinsic("copysign", x), x)


def floor(x: Value) -> Value:
    whole = rounded(x)
    return (whole > x).select(whole - 1, whole)


def remainder(x: Value, y: Value) -> Value:
    """With the sign of y, as in Python."""
    rest = x % y
    moved = ((rest < 0) ^ (y < 0)).select(rest + y, rest)
    return rest.equals(0).select(y.like(0).intrinsic("copysign", y), moved)


@cache
def _pi() -> int:
    """Times 2^`_PI_BITS`, by Machin's formula."""

    def arccot(x: int) -> int:
        terms = [(1 << _PI_BITS) // (i * x**i) for i in range(1, _PI_BITS // 2, 2)]
        return sum(terms[::2]) - sum(terms[1::2])

    return 16 * arccot(5) - 4 * arccot(239)


def _pieces(number: int, bits: int, count: int, scale: int = 0) -> list[float]:
    """Of a number under 4, which is given as `_pi` is: runs of its bits, times 2^scale."""
    ends = range(_PI_BITS + 2 - bits, 0, -bits)[:count]
    return [math.ldexp(number >> end & (1 << bits) - 1, end - _PI_BITS + scale) for end in ends]


def _same_angle(x: Value, bits: int) -> Value:
    """Between -pi and pi, for a large float64 that had so many bits. Each part of x / 2 pi is an
    exact product, from which whole turns are dropped."""
    scale, turns = 128, x.like(0)  # which keeps the last pieces from underflowing
    x = x * 2.0**-scale
    high = (x.view(I64) & -1 << 53 - _PIECE).view(F64)
    count = (_BIAS[bits] + 64) // _PIECE + 1
    for piece in _pieces((1 << 2 * _PI_BITS - 1) // _pi(), _PIECE, count, scale):
        for half in (high, x - high) if bits == 64 else (x,):
            product = half * piece
            turns = turns + (product - rounded(product))
    return (turns - rounded(turns)) * math.tau


def _whole_power(x: Value, p: Value) -> Value:
    total, square, rest = Variable(x.like(1)), Variable(x), Variable((p < 0).select(-p, p))
    with x.function.repeat() as leave_if:
        total.value = (rest.value & 1).equals(1).select(total.value * square.value, total.value)
        rest.value = rest.value // 2
        leave_if(rest.value.equals(0))
        square.value = square.value * square.value
    return x.function.choose(p < 0, lambda: 1 / total.value, lambda: total.value)


class Elementary:
    """The primitives of `core.functions`, for one float type."""

    def __init__(self, bits: int) -> None:
        self.bits, self.double = bits, bits == 64
        self.real, self.integer = Type("f", bits), Type("i", bits)
        self.fraction, self.bias = _FRACTION_BITS[bits], _BIAS[bits]

    def copysign(self, size: Value, sign: Value) -> Value:
        return size.intrinsic("copysign", sign)

    def exp(self, x: Value) -> Value:
        n, rest = self._reduce(x)
        # Two factors, because 2^n alone may overflow, or be subnormal.
        half = n >> 1
        return (rest + 1) * self._two_to(half) * self._two_to(n - half)

    def weight(self, x: Value, rough: bool = False) -> Value:
        """exp for a softmax: x is not positive, and what would be subnormal is 0. If `rough`, it is
        only as exact as bfloat16."""
        if self.double:
            return self.exp(x)
        x, log2e = x.at_least(-self.bias * math.log(2)), 1 / math.log(2)
        shift = x.like(1.5 * 2.0**self.fraction + self.bias)  # which leaves 2^n's exponent
        shifted = x.times_plus(log2e, shift)
        rest: Value = polynomial(
            x.times_plus(log2e, shift - shifted), _ROUGH_POWER if rough else _POWER
        )
        return rest * (shifted.view(self.integer) << self.fraction).view(self.real)

    def expm1(self, x: Value) -> Value:
        n, rest = self._reduce(x.at_least(-40))
        half = self._two_to(n - 1)
        return (x > (self.bias + 1) * math.log(2)).select(
            math.inf, rest.times_plus(half, half - 0.5) * 2
        )

    def log(self, x: Value) -> Value:
        """x is m 2^n with m near 1, and log m is 2 atanh((m - 1) / (m + 1))."""
        tiny = x < 2.0 ** (1 - self.bias)
        bits = tiny.select(x * 2.0**64, x).view(self.integer)
        n = (bits - x.like(math.sqrt(0.5)).view(self.integer)) >> self.fraction
        m = (bits - (n << self.fraction)).view(self.real)
        s = (m - 1) / (m + 1)
        series = s * polynomial(s * s, [2 / (2 * i + 1) for i in range(11 if self.double else 5)])
        n = n.to(I32).to(self.real)
        n = tiny.select(n - 64, n)
        value = n.times_plus(_LN2_HIGH[self.bits], n.times_plus(_LN2_LOW[self.bits], series))
        special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
        return ((x > 0) & (x < math.inf)).select(value, special)

    def log1p(self, x: Value) -> Value:
        """The quotient undoes the rounding of 1 + x."""
        more = x + 1
        return (more.equals(1) | x.equals(math.inf)).select(x, self.log(more) * (x / (more - 1)))

    def sin(self, x: Value) -> Value:
        return x.equals(0).select(x, self._wave(x, 0))

    def cos(self, x: Value) -> Value:
        return self._wave(x, 0.5)

    def _wave(self, x: Value, phase: float) -> Value:
        """sin(x + phase pi), which is sin(r) or its negative, where the angle is n pi + r."""
        wide, is_far = x.to(F64), abs(x) > _NEAR

        def near() -> Value:
            return is_far.select(_same_angle(wide, self.bits), wide)

        # Only a CPU's vectors can skip the long way.
        r = x.function.choose(is_far.any(), near, lambda: wide) if x.type.lanes else near()
        shift = r.like(1.5 * 2.0**52)
        shifted = r.times_plus(1 / math.pi, phase) + shift
        half_turns = shifted - shift - phase
        for piece in _pieces(_pi(), 32, 4 if self.double else 3):
            r = half_turns.times_plus(-piece, r)
        r = (r.view(I64) ^ shifted.view(I64) << 63).view(F64).to(self.real)
        terms = [(-1) ** i / math.factorial(2 * i + 1) for i in range(11 if self.double else 7)]
        value: Value = r * polynomial(r * r, terms)
        return value.at_least(-1).at_most(1)

    def power(self, x: Value, p: Value, number: Value | None) -> Value:
        """In float64, which float32 then rounds. `number` is the exponent, if that is one scalar:
        whole powers are then products, and 0.5 a square root, so that exact cases stay exact."""
        wide, double = x.to(F64), Elementary(64)
        if number is None:
            return p.equals(2).select(x * x, double.any_power(wide, p.to(F64)).to(self.real))
        function = x.function
        value = function.choose(
            rounded(number).equals(number) & (abs(number) <= _LONGEST_PRODUCT),
            lambda: _whole_power(wide, number.to(I32)),
            lambda: function.choose(
                number.equals(0.5),
                lambda: wide.intrinsic("sqrt"),
                lambda: double.any_power(wide, number.splat(x.type.lanes)),
            ),
        )
        return value.to(self.real)

    def any_power(self, x: Value, p: Value) -> Value:
        """Off by about as many units in the last place as the result's logarithm is large."""
        size = self.exp(p * self.log(abs(x)))
        whole = rounded(p).equals(p)
        odd = whole & rounded(p * 0.5).differs(p * 0.5)
        value = odd.select(self.copysign(size, x), size)
        value = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, value)
        return (p.equals(0) | x.equals(1) | (x.equals(-1) & whole & ~odd)).select(1, value)

    def _reduce(self, x: Value) -> tuple[Value, Value]:
        """n and exp(r) - 1, where x is n ln 2 + r."""
        limit = (self.bias + self.fraction + 3) * math.log(2)  # past it exp is 0 or infinite
        x = x.at_least(-limit).at_most(limit)
        shift = x.like(1.5 * 2.0**self.fraction)  # adding it rounds, and leaves n in the low bits
        shifted = x.times_plus(1 / math.log(2), shift)
        n = shifted - shift
        r = n.times_plus(-_LN2_LOW[self.bits], n.times_plus(-_LN2_HIGH[self.bits], x))
        terms = [1 / math.factorial(i) for i in range(1, 14 if self.double else 8)]
        return shifted.view(self.integer) - shift.view(self.integer), r * polynomial(r, terms)

    def _two_to(self, n: Value) -> Value:
        return ((n + self.bias) << self.fraction).view(self.real)
