"""A checked product, stated without its data: what a back end is asked to plan."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from .axes import Digits, Dim, digits_of, merge
from .dtypes import FLOAT32, INT32, INT64, DType
from .expression import Expression
from .layout import Layout
from .promotion import Arithmetic
from .window import Window

RESULT = 2  # its place among a problem's tensors


class Matrices(NamedTuple):
    """One tensor of a problem, by its strides in bytes. A stride of 0 broadcasts."""

    dtype: DType
    byte_swapped: bool
    batch: tuple[int, ...]
    row: int
    column: int
    by_value: bool = False  # a scalar that is passed itself, and has no address
    # An operand's rows and columns, if either has several parts; the strides are the innermost's.
    folds: tuple[Digits, Digits] | None = None

    @classmethod
    def folding(
        cls,
        dtype: DType,
        byte_swapped: bool,
        batch: tuple[int, ...],
        rows: Iterable[tuple[int, int]],
        columns: Iterable[tuple[int, int]],
    ) -> "Matrices":
        down, across = digits_of(rows), digits_of(columns)
        folds = (down, across) if (down[1:] or across[1:]) and down[0][0] and across[0][0] else None
        return cls(dtype, byte_swapped, batch, down[-1][1], across[-1][1], False, folds)

    @classmethod
    def of(cls, layout: Layout, by_value: bool = False) -> "Matrices":
        *batch, row, column = layout.strides
        return cls(layout.dtype, layout.byte_swapped, tuple(batch), row, column, by_value)

    @classmethod
    def of_filter(cls, w: Layout) -> "Matrices":
        """A filter (O, I, H, W) or (O, I, W) as the (K, O) matrix that a `Window` describes."""
        filters, *rest = zip(w.shape, w.strides, strict=True)
        return cls.folding(w.dtype, w.byte_swapped, (), rest[::-1], [filters])

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch, self.row, self.column)

    def transposed(self) -> "Matrices":
        dtype, byte_swapped, batch, row, column, by_value, folds = self
        return Matrices(dtype, byte_swapped, batch, column, row, by_value, folds and folds[::-1])


class Selection(NamedTuple):
    """Of the best `k` in each row, in place of storing it."""

    k: int
    largest: bool
    down: bool = False  # whether the product was transposed, so that it is of each column
    is_masked: bool = False  # whether the last input says which columns a row may have
    lengths: str = ""  # "squared" or "inverse", if those of b's columns are to fill the first input
    metric: str = "dot"  # or "l2" or "cosine", which take the product's place, in float64
    chosen: int = 0  # if not all columns are measured, how many the last input names for each row


class Attention(NamedTuple):
    """A problem with this is `softmax(a @ b) @ v`. Its inputs are v, and then any mask.

    The batch's last axis is the heads that share their keys. K is the depth of a and b, and N that
    of v and the result.
    """

    keys: int
    causal: bool
    window: int  # or 0
    scale: float
    softcap: float  # or 0

    def pairs(self, queries: int) -> int:
        """Of a query and a key, that `causal` and `window` leave."""

        def triangle(side: int) -> int:
            return max(side, 0) * (max(side, 0) + 1) // 2

        if not self.causal:
            return queries * self.keys
        hidden = self.keys - (self.window or self.keys)
        seen = triangle(self.keys) - triangle(self.keys - queries)
        return seen - triangle(hidden) + triangle(hidden - queries)


class Routing(NamedTuple):
    """In a problem with this, b is a stack, and the last tensor names a matrix for each row."""

    matrices: int
    stride: int  # from one to the next

    def reached(self, items: int, rows: int) -> float:
        """How many matrices to expect in use, if each item's rows name different ones by chance."""
        missed = max(0, 1 - rows / (self.matrices or 1))
        return self.matrices * (1 - missed**items)


class Problem(NamedTuple):
    batch: tuple[int, ...]
    m: int
    k: int
    n: int
    tensors: tuple[Matrices, ...]  # a, b, the result, then the expression's inputs
    expression: Expression
    types: Arithmetic
    packing: Any = None  # the back end's own `Packing` of b, if that is packed
    tile: tuple[int | None, int | None] = (None, None)  # the register tile asked for
    precision: str | None = None  # what the operands may be rounded to
    window: Window | None = None  # a convolution's
    selection: Selection | None = None
    attention: Attention | None = None
    routing: Routing | None = None
    triangle: bool = False  # whether what lies above the diagonal may be left out
    rows_vary: bool = False  # whether `m` is only the most rows, and each launch says how many

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def operations(self) -> int:
        """A real multiply and an add are two."""
        if self.attention:
            return 2 * self.matrices * self.attention.pairs(self.m) * (self.k + self.n)
        n = (self.selection and self.selection.chosen) or self.n
        return (8 if self.types.acc.kind == "c" else 2) * self.matrices * self.m * self.k * n

    def transposed(self) -> "Problem":
        """The same product as `b.T @ a.T`; so `a` and `b` change places."""
        a, b, *others = [tensor.transposed() for tensor in self.tensors]
        selection = self.selection and self.selection._replace(down=not self.selection.down)
        tensors, tile = (b, a, *others), self.tile[::-1]
        return self._replace(m=self.n, n=self.m, tensors=tensors, tile=tile, selection=selection)

    def simplified(self) -> "Problem":
        """The same work on as few batch axes as the strides allow."""
        if not self.batch:
            return self
        each = zip(*(tensor.batch for tensor in self.tensors), strict=True)
        batch = merge(list(map(Dim, self.batch, each))[::-1])
        # The rows are one more axis, along which b does not move: a batch that shares b and
        # continues the rows' strides merges into them.
        rows = Dim(self.m, tuple(0 if i == 1 else x.row for i, x in enumerate(self.tensors)))
        if batch and not self.tensors[0].folds and not batch[0].strides[1]:
            rows, *rest = merge([rows, batch[0]])
            batch[:1] = rest
        tensors = tuple(
            tensor._replace(
                batch=tuple(dim.strides[i] for dim in reversed(batch)),
                row=tensor.row if i == 1 else rows.strides[i],
            )
            for i, tensor in enumerate(self.tensors)
        )
        sizes = tuple(dim.size for dim in reversed(batch))
        return self._replace(batch=sizes, m=rows.size, tensors=tensors)

    def selecting(self, selection: Selection) -> "Problem":
        """The result's tensor becomes each row's threshold: the key of its worst so far."""
        scores = self.types.result
        scores = FLOAT32 if scores.is_float and scores.size < 4 else scores
        is_narrow = scores.size < 4 or scores in (FLOAT32, INT32)
        key = INT32 if is_narrow and selection.metric == "dot" else INT64
        shape = (*self.batch, self.m, 1)
        thresholds = Layout.contiguous(key, shape).broadcast_to(shape)
        assert thresholds
        a, b, _, *inputs = self.tensors
        return self._replace(
            tensors=(a, b, Matrices.of(thresholds), *inputs),
            types=self.types._replace(result=scores),
            selection=selection,
        )
