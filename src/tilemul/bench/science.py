"""Contractions, complex and symmetric products, and products of Dask arrays."""

import math
import random
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..ops.einsum import einsum
from ..ops.matmul import matmul
from .cases import Array, near
from .libraries import in_torch
from .race import Contenders, Prepared

_PRODUCT = "mk,kn->mn"
_CHUNK = 512


class Sum(NamedTuple):
    group: str
    subscripts: str
    sizes: tuple[int, ...]  # of the labels, as they first appear
    dtype: str = "float32"
    copies: int = 1

    def __str__(self) -> str:
        return f"{self.subscripts} {'x'.join(map(str, self.sizes))}"

    @property
    def operations(self) -> int:
        if self.subscripts.count(",") == 1:
            return 2 * math.prod(self.sizes)
        from opt_einsum import contract_path

        return int(contract_path(self.subscripts, *self._shapes, shapes=True)[1].opt_cost)

    @property
    def _shapes(self) -> list[list[int]]:
        terms = self.subscripts.partition("->")[0].split(",")
        sizes = dict(zip(dict.fromkeys("".join(terms)), self.sizes, strict=True))
        return [[sizes[label] for label in term] for term in terms]

    @property
    def tolerance(self) -> float:
        return 3e-3 if self.dtype == "float16" else 1e-5

    def data(self) -> tuple[Array, ...]:
        rng = np.random.default_rng(0)
        a, b, *rest = (rng.standard_normal(shape, np.float32) for shape in self._shapes)
        if self.dtype.startswith("complex"):
            a, b = a + 1j * a[::-1], b - 1j * b[::-1]
        a, b = ((x * (30 if self.dtype == "int8" else 1)).astype(self.dtype) for x in (a, b))
        return (a, a.T) if self.group == "gram" else (a, b, *rest)

    def error(self, result: Array) -> float:
        operands = (x.astype(np.promote_types(x.dtype, float)) for x in self.data())
        expected = np.einsum(self.subscripts, *operands, optimize=True)
        return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


CONTRACTIONS = [
    Sum("attention", "bhqd,bhkd->bhqk", (8, 12, 128, 64, 128)),
    Sum("attention", "bqhd,bkhd->bhqk", (4, 256, 8, 64, 256)),
    Sum("attention", "bhqk,bkhd->bqhd", (4, 8, 256, 256, 64)),
    Sum("attention", "bqhd,bkhd->bhqk", (16, 1, 12, 64, 512)),
    Sum("attention", "bqd,hde->bhqe", (8, 128, 512, 8, 64)),
    Sum("attention", "bhqd,hde->bqe", (8, 8, 128, 64, 512)),
    Sum("network", "abcd,bedf->acef", (24,) * 6),
    Sum("network", "apb,bqc->aqpc", (128, 4, 128, 4, 128)),
    Sum("network", "awpb,wvqp->avqb", (128, 5, 4, 128, 5, 4)),
    Sum("network", "ijab,kjcb->ikac", (16, 16, 48, 48, 16, 48)),
    Sum("network", "abcde,fdgb->afcge", (16,) * 7),
    Sum("network", "ijk,jr->irk", (128, 128, 128, 16)),
    Sum("network", "abcdefghij,xycg->abxdefyhij", (4,) * 12),
]
CHAINS = [
    Sum("chain", "ab,bc,cd->ad", (512,) * 4),
    Sum("chain", "ab,bc,cd,de->ae", (32,) * 5),
    Sum("chain", "bi,oij,bj->bo", (256, 64, 64, 64)),
    Sum("chain", "abc,ad,be,cf->def", (128, 128, 128, 32, 32, 32)),
    Sum("chain", "pi,qj,ijkl,rk,sl->pqrs", (32,) * 8),
    Sum("chain", "apb,aqc,bpd,cqe,drf,erg->fg", (48, 4, 48, 4, 48, 48, 48, 4, 48, 48)),
]
_SHAPES = (
    (16, 16, 16),
    (127, 129, 131),
    (1, 2048, 2048),
    (2048, 2048, 1),
    (16, 1024, 1024),
    (1024, 1024, 1024),
)
COMPLEX = [Sum("product", _PRODUCT, shape) for shape in _SHAPES]
GRAM = [
    Sum("gram", _PRODUCT, (m, k, m))
    for m, k in ((64, 64), (256, 256), (100, 20_000), (2000, 100), (1500, 1500))
]
CHUNKED = [
    Sum("chunked", _PRODUCT, shape)
    for shape in ((1024, 1024, 1024), (4096, 512, 512), (256, 8192, 256))
]


def drawn(case: Sum, rng: random.Random) -> Sum:
    sizes = [size if len(case.sizes) > 8 else near(size, rng) for size in case.sizes]
    return case._replace(sizes=(*sizes[:-1], sizes[0 if case.group == "gram" else -1]))


def _function(case: Sum, product: Any, contract: Any) -> Any:
    return product if case.subscripts == _PRODUCT else partial(contract, case.subscripts)


def tilemul(case: Sum, threads: int) -> Prepared:
    return partial(_function(case, matmul, einsum), *case.data()), np.asarray


def numpy(case: Sum, threads: int) -> Prepared:
    return partial(
        _function(case, np.matmul, partial(np.einsum, optimize=True)), *case.data()
    ), np.asarray


def torch(case: Sum, threads: int) -> Prepared:
    torch, a, b = in_torch(case, threads)
    return partial(_function(case, torch.matmul, torch.einsum), a, b), np.asarray


def _lazily(case: Sum, threads: int, ours: bool) -> Prepared:
    import dask.array as da

    a, b = (da.from_array(x, _CHUNK).persist() for x in case.data())
    if not ours and case.dtype == "int8":  # or its sums would wrap
        a, b = a.astype("int32"), b.astype("int32")
    return lambda: (matmul if ours else da.matmul)(a, b).compute(num_workers=threads), np.asarray


CONTENDERS: Contenders = {set_up.__name__: set_up for set_up in (tilemul, numpy, torch)}
LAZY: Contenders = {"tilemul": partial(_lazily, ours=True), "dask": partial(_lazily, ours=False)}
ORDERED: Contenders = {name: CONTENDERS[name] for name in ("tilemul", "numpy")}
