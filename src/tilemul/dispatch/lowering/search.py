"""`topk` as a product whose rows are searched, and not stored."""

from functools import lru_cache
from typing import Any

from ...core.dtypes import FLOAT64, DType
from ...core.expression import Expression
from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import Problem, Selection
from ...core.promotion import Arithmetic
from .operation import Lowering
from .product import Product, ProductLowering


class Search(Product):
    def __init__(self, selection: Selection, name: str) -> None:
        self.name, self.k, self.selection = name, selection.k, selection

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        super().lower(a, b, weights)
        return _SearchLowering(self, a, b)


@lru_cache(256)
def searching(*fields: Any, name: str = "topk", **others: Any) -> Search:
    """By a `Selection`'s fields."""
    return Search(Selection(*fields, **others), name)


class _SearchLowering(ProductLowering):
    def __init__(self, search: Search, a: Layout, b: Layout) -> None:
        super().__init__(a, b)
        if not self.has_columns:
            raise ValueError(f"b has shape {b.shape}, and topk needs a matrix (K, N)")
        if search.k > self.n:
            raise ValueError(f"k is {search.k}, and b has only {self.n} columns")
        self.search = search

    def __str__(self) -> str:
        chosen = self.search.selection.chosen
        return f"{super().__str__()}, best {self.search.k}{f' of {chosen}' if chosen else ''}"

    def arithmetic(
        self,
        expression: Expression,
        inputs: tuple[DType, ...],
        asked: DType | None,
        formatted: bool,
    ) -> Arithmetic:
        if (metric := self.search.selection.metric) == "dot":
            return super().arithmetic(expression, inputs, asked, formatted)
        # As a function would, a metric makes the scores floats.
        result = (
            super().arithmetic(expression._replace(traced=True), inputs, asked, formatted).result
        )
        if not result.is_float:
            raise TypeError(f"out_dtype is {result.name}, and {metric!r} gives floats")
        return Arithmetic(FLOAT64, FLOAT64, result)

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        if problem.types.result.kind == "c":
            raise TypeError(f"topk cannot rank {problem.types.result.name} scores")
        return problem.selecting(self.search.selection)
