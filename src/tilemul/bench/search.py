"""The best of a million vectors: by each metric, under a filter, and for a large k."""

import random
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..ops.topk import topk
from .cases import Array, near
from .libraries import in_torch
from .race import Contenders, Prepared

_MOST_SCORES = 1 << 26  # that PyTorch is asked to hold at once


class Search(NamedTuple):
    group: str
    queries: int
    size: int = 1_000_000
    depth: int = 128
    dtype: str = "float32"
    metric: str = "dot"
    k: int = 10
    every: int = 1  # a filter allows one column in so many
    copies: int = 1
    tolerance: float = 2e-3
    patience: float = 40  # seconds, for a peer's call

    def __str__(self) -> str:
        return f"{self.queries} in {self.size} x {self.depth}"

    @property
    def operations(self) -> int:
        return 2 * self.queries * self.size * self.depth

    def data(self) -> tuple[Array, Array]:
        corpus = _vectors(self.size, self.depth, self.dtype)
        return corpus[: self.queries, ::-1].copy(), corpus

    @property
    def where(self) -> Array | None:
        return np.arange(self.size) % self.every == 0 if self.every > 1 else None

    def error(self, scores: Array) -> float:
        """Of the first query's scores."""
        queries, corpus = self.data()
        exact = [
            self._scores(x.astype("f"), queries[0].astype("f")) for x in np.array_split(corpus, 64)
        ]
        best = np.sort(np.concatenate(exact)[:: self.every])[:: 1 if self.metric == "l2" else -1][
            : self.k
        ]
        return float(np.linalg.norm(scores[0] - best) / np.linalg.norm(best))

    def _scores(self, corpus: Array, query: Array) -> Any:
        if self.metric == "l2":
            return np.square(corpus - query).sum(1)
        return _unit(corpus) @ _unit(query) if self.metric == "cosine" else corpus @ query


def _unit(x: Array) -> Any:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@lru_cache(1)
def _vectors(size: int, depth: int, dtype: str) -> Array:
    codes = np.random.default_rng(0).integers(-127, 128, (size, depth), np.int8)
    return codes if dtype == "int8" else (codes / np.float32(128)).astype(dtype)


SEARCHES = [
    Search(f"{count} queries".replace("1 queries", "1 query"), count)
    for count in (1, 10, 100, 1000)
]
INDEXES = [
    *(Search(metric, x.queries, metric=metric) for metric in ("l2", "cosine") for x in SEARCHES),
    *(Search("filter", count, every=1000) for count in (1, 100)),
    *(Search("large_k", count, k=100_000) for count in (1, 10)),
]


def drawn(search: Search, rng: random.Random) -> Search:
    return search._replace(queries=near(search.queries, rng), depth=near(search.depth, rng))


def tilemul(search: Search, threads: int) -> Prepared:
    queries, corpus = search.data()
    return partial(
        topk, queries, corpus.T, search.k, metric=search.metric, where=search.where
    ), lambda found: found[0]


def faiss(search: Search, threads: int) -> Prepared:
    """A flat index of the corpus's own type."""
    import faiss

    faiss.omp_set_num_threads(threads)
    queries, corpus = search.data()
    kinds = {"float32": "Flat", "float16": "SQfp16", "int8": "SQ8_direct_signed"}
    metric = faiss.METRIC_L2 if search.metric == "l2" else faiss.METRIC_INNER_PRODUCT
    index = faiss.index_factory(search.depth, kinds[search.dtype], metric)
    queries, corpus = (
        _unit(x) if search.metric == "cosine" else x.astype("f") for x in (queries, corpus)
    )
    index.add(corpus)
    options = {}
    if (where := search.where) is not None:
        library: Any = faiss  # whose stubs lack these forms
        selector = library.IDSelectorBitmap(np.packbits(where, bitorder="little"))
        options["params"] = library.SearchParameters(sel=selector)
    return partial(index.search, queries, search.k, **options), lambda found: found[0]


def sklearn(search: Search, threads: int) -> Prepared:
    from sklearn.neighbors import NearestNeighbors

    (queries, corpus), is_cosine = search.data(), search.metric == "cosine"
    metric = {"l2": "sqeuclidean", "cosine": "cosine"}[search.metric]
    index = NearestNeighbors(n_neighbors=search.k, algorithm="brute", metric=metric).fit(corpus)
    return partial(index.kneighbors, queries), lambda x: 1 - x[0] if is_cosine else x[0]


def numpy(search: Search, threads: int) -> Prepared:
    """Partitions the whole product, and sorts the best."""
    if search.k < search.size // 1000:
        raise NotImplementedError("it is raced only for a large k")
    queries, corpus = search.data()

    def run() -> tuple[Array, Array]:
        scores = queries @ corpus.T
        indices = np.argpartition(scores, -search.k)[:, -search.k :]
        values = np.take_along_axis(scores, indices, -1)
        order = np.argsort(values)[:, ::-1]
        return np.take_along_axis(values, order, -1), np.take_along_axis(indices, order, -1)

    return run, lambda found: found[0]


def torch(search: Search, threads: int) -> Prepared:
    torch, queries, corpus = in_torch(search, threads)
    multiply = torch._int_mm if search.dtype == "int8" else torch.matmul
    parts = queries.split(max(1, _MOST_SCORES // search.size))
    return lambda: [
        multiply(x, corpus.T).topk(search.k) for x in parts
    ], lambda found: found[0][0].float().numpy()


CONTENDERS: Contenders = {set_up.__name__: set_up for set_up in (tilemul, faiss, torch)}
INDEXERS: Contenders = {x.__name__: x for x in (tilemul, faiss, sklearn, numpy)}
