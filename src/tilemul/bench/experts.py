"""A mixture of experts' product: one token, whose experts come from memory, and prompts."""

import random
from typing import Any, NamedTuple

import numpy as np

from ..ops.grouped import grouped_matmul
from ..weights.pack import pack
from ..weights.packed import stacked
from .cases import Array, Case, near
from .libraries import from_torch, in_torch
from .race import Contenders, Prepared


class Mixture(NamedTuple):
    group: str
    tokens: int
    chosen: int
    experts: int
    k: int
    n: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.tokens}x{self.k}x{self.n}, {self.chosen} of {self.experts}"

    @property
    def layer(self) -> Case:
        """One expert's."""
        return Case(self.group, self.tokens, self.k, self.n, dtype=self.dtype)

    @property
    def copies(self) -> int:
        """Tokens take turns to go through all the experts, so that none stays in the cache."""
        return self.experts // self.chosen if self.tokens == 1 else 1

    @property
    def operations(self) -> int:
        return self.chosen * self.layer.operations

    @property
    def tolerance(self) -> float:
        return self.layer.tolerance

    def routings(self) -> list[Array]:
        order = np.random.default_rng(0).random((self.tokens, self.experts)).argsort()
        return [order[:, i * self.chosen :][:, : self.chosen].copy() for i in range(self.copies)]

    def error(self, result: Array) -> float:
        """Of the last token. Expert i is one matrix whose columns are moved round by i."""
        a, b, _ = self.layer.data()
        row = a[-1].astype(float) @ b.astype(float)
        exact = np.stack([np.roll(row, i) for i in self.routings()[-1][-1]])
        return float(np.linalg.norm(result[-1].astype(float) - exact) / np.linalg.norm(exact))


# Those of Qwen3-30B and OLMoE, and Mixtral's at half of each size.
_SHAPES = (8, 128, 2048, 1536), (8, 64, 1024, 2048), (2, 8, 2048, 14336)
CASES = [Mixture(name, m, *x) for name, m in (("token", 1), ("prompt", 512)) for x in _SHAPES]


def drawn(case: Mixture, rng: random.Random) -> Mixture:
    k, n = near(case.k, rng, 32), near(case.n, rng, 32)
    return case._replace(tokens=near(case.tokens, rng), k=k, n=n)


def tilemul(case: Mixture, threads: int) -> Prepared:
    (a, b, _), format, routings = case.layer.data(), case.layer.format, case.routings()
    stack = stacked(case.experts, lambda i: pack(np.roll(b, i, 1), format))
    precision = "int8" if format else None
    return (
        lambda: [grouped_matmul(a, stack, x, precision=precision) for x in routings][-1],
        np.asarray,
    )


def torch(case: Mixture, threads: int) -> Prepared:
    """Sorted rows and its grouped product, as Transformers runs experts. It has none quantised."""
    if case.layer.format:
        raise NotImplementedError
    torch, a, b, _ = in_torch(case.layer, threads)
    stack = torch.stack([b.T.roll(i, 0) for i in range(case.experts)]).mT
    routings = [torch.from_numpy(x).flatten() for x in case.routings()]

    def product(which: Any) -> Any:
        ends, order = which.bincount(minlength=case.experts).cumsum(0).int(), which.argsort()
        rows = torch.nn.functional.grouped_mm(a[order // case.chosen], stack, offs=ends)
        return rows[order.argsort()].view(case.tokens, case.chosen, -1)

    return lambda: [product(x) for x in routings][-1], from_torch


CONTENDERS: Contenders = {set_up.__name__: set_up for set_up in (tilemul, torch)}
