"""`numpy.matmul`'s rules for shapes."""

from collections.abc import Sequence
from itertools import zip_longest

from ...core.formats import Weights
from ...core.layout import Layout
from . import notation
from .operation import Lowering, Operation


class Product(Operation):
    def __init__(self, name: str) -> None:
        self.name = name

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        if weights and weights.filter and self.name:
            raise TypeError("b is a packed filter, which is for conv1d or conv2d")
        return ProductLowering(a, b)

    def labels(self, a: tuple[int, ...], b: tuple[int, ...]) -> Sequence[Sequence[str]]:
        m, n = "m" * (len(a) > 1), "n" * (len(b) > 1)
        return notation.labels_of((f".{m}k", f".k{n}", f".{m}{n}"), a, b)


class ProductLowering(Lowering):
    """A vector gets an axis of size 1, which the result then lacks."""

    def __init__(self, a: Layout, b: Layout) -> None:
        for name, operand in (("a", a), ("b", b)):
            if not operand.shape:
                raise ValueError(f"{name} is a scalar, and needs at least one axis")
        self.has_rows, self.has_columns = len(a.shape) > 1, len(b.shape) > 1
        self.m, self.k = a.shape[-2:] if self.has_rows else (1, *a.shape)
        rows, self.n = b.shape[-2:] if self.has_columns else (*b.shape, 1)
        both = f"a has shape {a.shape} and b has shape {b.shape}"
        if self.k != rows:
            raise ValueError(f"{both}: K is {self.k} in a and {rows} in b")
        pairs = list(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
        if any(x != y and 1 not in (x, y) for x, y in pairs):
            raise ValueError(f"{both}: their batches do not broadcast")
        self.batch = tuple(y if x == 1 else x for x, y in pairs)
        self.visible = (*self.batch, *[self.m] * self.has_rows, *[self.n] * self.has_columns)
        self.a, self.b = self._operand(a, 0), self._operand(b, 1)

    def viewed(self, layout: Layout) -> Layout:
        strides = list(layout.strides)
        if not self.has_rows:
            strides.insert(len(self.batch), 0)
        if not self.has_columns:
            strides.append(0)
        return layout._replace(shape=self.full, strides=tuple(strides))

    def _operand(self, layout: Layout, side: int) -> Layout:
        matrix = ((self.m, self.k), (self.k, self.n))[side]
        if len(layout.shape) == 1:
            strides = ((0, *layout.strides), (*layout.strides, 0))[side]
            layout = layout._replace(shape=matrix, strides=strides)
        spread = layout.broadcast_to((*self.batch, *matrix))
        assert spread
        return spread


MATMUL, HELPER = Product("matmul"), Product("")
