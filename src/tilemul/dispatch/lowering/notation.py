"""Reading `numpy.einsum`'s notation."""

import string
from collections import Counter
from typing import Any

from ...core.stores import as_integer

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # as NumPy numbers them
LABELS = len(_LETTERS)
_ELLIPSIS = "."


def subscripts_of(*sublists: Any, count: int = 2) -> str:
    """The text for NumPy's other form, in which each label is a number. The result's may follow
    those of the `count` operands."""

    def letter(label: Any) -> str:
        if label is Ellipsis:
            return "..."
        if not 0 <= as_integer(label, "a label") < LABELS:
            raise ValueError(f"the label {label} is not from 0 to {LABELS - 1}")
        return _LETTERS[int(label)]

    try:
        terms = ["".join(map(letter, iter(labels))) for labels in sublists]
    except TypeError as error:
        raise TypeError(f"einsum takes subscripts and then operands: {error}") from None
    return "->".join([",".join(terms[:count]), *terms[count:]])


def parse(subscripts: str, count: int = 2) -> tuple[str, ...]:
    """The terms of `count` operands and the result, with each ellipsis as one dot."""
    operands, arrow, given = subscripts.partition("->")
    terms = [_term(text, subscripts) for text in operands.split(",")]
    if len(terms) != count:
        raise ValueError(f"{subscripts!r} has {len(terms)} operands, and einsum was given {count}")
    counts = Counter("".join(terms))
    if not arrow:
        once = sorted(x for x, times in counts.items() if times == 1 and x != _ELLIPSIS)
        return *terms, _ELLIPSIS + "".join(once)
    result = _term(given, subscripts)
    for label in result.replace(_ELLIPSIS, ""):
        if label not in counts:
            raise ValueError(f"{subscripts!r}: the result's label {label!r} is in no operand")
        if result.count(label) > 1:
            raise ValueError(f"{subscripts!r}: the result has the label {label!r} twice")
    return *terms, result


def _term(text: str, subscripts: str) -> str:
    before, dots, after = text.partition("...")
    for label in before + after:
        if label not in _LETTERS and label != " ":
            cause = "a term may have one '...'" if label == "." else "labels are letters"
            raise ValueError(f"{subscripts!r} has {label!r} in {text!r}; {cause}")
    return f"{before}{dots[:1]}{after}".replace(" ", "")


def names_of(count: int) -> list[str]:
    """Of so many operands, for messages."""
    return ["a", "b"] if count == 2 else [f"operand {i}" for i in range(count)]


def labels_of(terms: tuple[str, ...], *shapes: tuple[int, ...]) -> list[list[str]]:
    """A label for each axis of the operands and the result. An ellipsis's are numbered from its
    end."""
    spans = []
    for name, term, shape in zip(names_of(len(shapes)), terms, shapes, strict=False):
        named = len(term) - (_ELLIPSIS in term)
        if len(shape) < named or (len(shape) > named and _ELLIPSIS not in term):
            spelt = term.replace(_ELLIPSIS, "...")
            raise ValueError(f"{name} has shape {shape}, and {spelt!r} labels {named} axes")
        spans.append(len(shape) - named)

    def expanded(term: str, span: int) -> list[str]:
        before, dots, after = term.partition(_ELLIPSIS)
        return [*before, *(f"...{-i}" for i in range(span * len(dots), 0, -1)), *after]

    return list(map(expanded, terms, [*spans, max(spans)]))
