"""`topk` as a product whose rows are searched, and not stored."""

from functools import lru_cache

from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import Problem, Selection
from .operation import Lowering
from .product import Product, ProductLowering


class Search(Product):
    def __init__(self, k: int, largest: bool, is_masked: bool = False, lengths: str = "") -> None:
        self.name, self.k = "topk", k
        self.selection = Selection(k, largest, is_masked=is_masked, lengths=lengths)

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        super().lower(a, b, weights)
        return _SearchLowering(self, a, b)


searching = lru_cache(256)(Search)


class _SearchLowering(ProductLowering):
    def __init__(self, search: Search, a: Layout, b: Layout) -> None:
        super().__init__(a, b)
        if not self.has_columns:
            raise ValueError(f"b has shape {b.shape}, and topk needs a matrix (K, N)")
        if search.k > self.n:
            raise ValueError(f"k is {search.k}, and b has only {self.n} columns")
        self.search = search

    def __str__(self) -> str:
        return f"{super().__str__()}, best {self.search.k}"

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        if problem.types.result.kind == "c":
            raise TypeError(f"topk cannot rank {problem.types.result.name} scores")
        return problem.selecting(self.search.selection)
