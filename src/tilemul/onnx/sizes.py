"""Sizes that change between calls, so that one translation of a graph serves them all.

A size is an int, or a polynomial in the numbers that a call brings, such as its feeds' lengths.
A question about one is answered for the call at hand, and noted as a *guard*: the translation
holds for any other call that would give the same answers.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from ..graph.nodes import Size

# Each term's factors, in a fixed order, and its coefficient. A factor is the place of one of the
# call's numbers, or a pair of sizes that stands for their quotient.
_Terms = dict[tuple[Any, ...], int]
Guards = dict[tuple["Symbolic", bool], bool]  # whether a size is 0, or else whether it is negative

_MOST_FACTORS = 64  # in a product; a longer one is worked out for the call at hand


class Symbolic:
    """Equal polynomials are one object, so `==` asks whether two are alike in every call. `same`
    asks about this call, as `<` does."""

    __slots__ = ("__weakref__", "terms")
    terms: _Terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        total = Counter(self.terms)
        total.update(_terms(other))
        return _size(total)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        total: Counter[Any] = Counter()
        for factors, count in self.terms.items():
            for more, times in _terms(other).items():
                total[tuple(sorted(factors + more, key=hash))] += count * times
        return _size(total) if sum(map(len, total)) <= _MOST_FACTORS else int(self) * int(other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return _size({factors: -count for factors, count in self.terms.items()})

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __lt__(self, other: Size) -> bool:
        return _ask(self - other, False)

    def __gt__(self, other: Size) -> bool:
        return _ask(other - self, False)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __index__(self) -> int:
        """Ties the translation to this value."""
        same(self, value := at_hand(self))
        return value


_interned: WeakValueDictionary[frozenset[Any], Symbolic] = WeakValueDictionary()


def _terms(size: Size) -> _Terms:
    return size.terms if type(size) is Symbolic else {(): size}


def _size(terms: _Terms) -> Size:
    (size := Symbolic()).terms = {factors: count for factors, count in terms.items() if count}
    if not any(size.terms):
        return size.terms.get((), 0)
    return _interned.setdefault(frozenset(size.terms.items()), size)


def symbol(place: int) -> Size:
    return _size({(place,): 1})


def _quotient(x: Size, y: Size) -> Size:
    """Rounded down. A single term that divides each of x's does so as algebra."""
    if same(y, 0):
        raise ValueError("a size is divided by zero")
    (divisors, unit), *others = _terms(y).items()
    terms: _Terms = {}
    for factors, count in _terms(x).items():
        left = Counter(factors)
        left.subtract(divisors)
        if others or min(left.values(), default=0) < 0 or (factors and count % unit):
            return _size({((x, y),): 1})
        terms[tuple(left.elements())] = count // unit
    return _size(terms)


class Call:
    """One call's numbers, and the questions that have been asked about them."""

    def __init__(self, numbers: tuple[int, ...]) -> None:
        self.numbers, self.guards = list(numbers), Guards()
        self._values: dict[Symbolic, int] = {}

    def brings(self, number: int) -> Size:
        self.numbers.append(number)
        return symbol(len(self.numbers) - 1)

    def value(self, size: Any) -> Any:
        if type(size) is not Symbolic:
            return size
        if (total := self._values.get(size)) is None:
            total = 0
            for factors, term in size.terms.items():
                for x in factors:
                    term *= (
                        self.numbers[x] if type(x) is int else self.value(x[0]) // self.value(x[1])
                    )
                total += term
            self._values[size] = total
        return total

    def answer(self, size: Size, is_equality: bool) -> bool:
        return bool(self.value(size) == 0 if is_equality else self.value(size) < 0)

    def meets(self, guards: Guards) -> bool:
        """In the order in which they were asked, since an early one may rule out a divisor of 0."""
        return all(self.answer(*question) == answer for question, answer in guards.items())

    @contextmanager
    def translating(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Call] = ContextVar("call")


def _ask(size: Size, is_equality: bool) -> bool:
    if type(size) is not Symbolic:
        return bool(size == 0 if is_equality else size < 0)
    call = _current.get()
    return call.guards.setdefault((size, is_equality), call.answer(size, is_equality))


def same(x: Size, y: Size) -> bool:
    return x is y or _ask(x - y, True)


def at_hand(size: Size) -> int:
    """Its value in this call, with no guard: for a message, or a guess."""
    return int(_current.get().value(size) if type(size) is Symbolic else size)
