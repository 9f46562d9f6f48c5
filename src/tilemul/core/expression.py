"""The epilogue: what happens to an accumulator before it is stored, for every back end.

An expression holds no values. Numbers and tensors are its inputs, so changing them compiles
nothing.
"""

from typing import Any, NamedTuple

# An operation and the earlier steps that it uses; ("input", i) reads input i past the corrections.
Node = tuple[Any, ...]


class Expression(NamedTuple):
    """Steps in order, from the accumulators to the result."""

    steps: tuple[Node, ...] = (("acc",),)
    traced: bool = False  # whether the user gave a function, which makes the arithmetic float
    corrections: int = 0  # so many pairs of inputs lead; their products are subtracted first
    offset: bool = False  # whether the last input is added after rounding to an integer

    @property
    def is_empty(self) -> bool:
        return len(self.steps) == 1 and not (self.corrections or self.offset)
