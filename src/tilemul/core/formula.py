"""A chain of element-wise steps, gathers and reductions, and the tensors that it runs over.

A layer norm, a softmax, a pooling and a copy are all formulas. Like an epilogue's expression, a
formula holds no size and no value.
"""

import math
from typing import Any, NamedTuple

from .dtypes import FLOAT32, DType
from .layout import Layout

REDUCTIONS = "sum", "max", "min", "cumsum"
# What a source is: a tensor, one number, or a tensor whose elements are their own addresses.
MEMORY, NUMBER, POSITION = "memory", "number", "position"
PACKED = "packed"  # or weights, whose columns a formula can gather if it does nothing else


class Term(NamedTuple):
    """`uses` are earlier terms. A "read" names a source, and a "gather" a source and then the terms
    that index its last axes. A "scatter" is the last term: it stores its second use where its
    first indexes the result's last axis."""

    operation: str
    dtype: DType
    uses: tuple[int, ...]


Formula = tuple[Term, ...]  # the last is the result


class Source(NamedTuple):
    kind: str
    layout: Any  # which broadcasts against the space, but for its indexed axes; or a `Packing`
    indexed: int = 0  # how many of its last axes a gather indexes


class Sweep(NamedTuple):
    """A formula at every place of a space. The result may have size 1 on the reduced axes."""

    formula: Formula
    space: tuple[int, ...]
    reduced: tuple[int, ...]  # the axes of every reduction
    result: Layout
    sources: tuple[Source, ...]

    @property
    def operations(self) -> int:
        return math.prod(self.space) * sum(term.operation != "read" for term in self.formula)

    @property
    def traffic(self) -> int:
        """Bytes. A gather reads no more of its table than it gives."""
        tensors = (x.layout for x in self.sources if x.kind == MEMORY)
        places = math.prod(self.space)
        return sum(min(x.nbytes, places * x.dtype.size) for x in (self.result, *tensors))


def widened(dtype: DType) -> DType:
    """The type that a term of this type computes in."""
    return FLOAT32 if dtype.is_float and dtype.size < 4 else dtype
