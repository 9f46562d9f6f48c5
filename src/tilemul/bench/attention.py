"""Attention: encoders, causal prompts and single queries."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core.counting import ceil_div
from ..core.dtypes import DTYPES
from ..core.problem import Attention
from ..ops.attention import attention
from .cases import BEYOND_CACHE, Array, near
from .libraries import from_torch, import_openvino, in_torch, openvino_request
from .race import Contenders, Prepared


class Heads(NamedTuple):
    group: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    dtype: str = "float32"

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.key_heads}" * (self.heads != self.key_heads)
        return f"{self.batch} of {heads} heads, {self.queries} x {self.keys}, depth {self.depth}"

    @property
    def causal(self) -> bool:
        return self.group == "causal"

    @property
    def copies(self) -> int:
        """A model's layers each have a cache, so one query finds its own in memory."""
        size = 2 * self.batch * self.key_heads * self.keys * self.depth * DTYPES[self.dtype].size
        return min(ceil_div(BEYOND_CACHE, size), 64) if self.queries == 1 else 1

    @property
    def operations(self) -> int:
        pairs = Attention(self.keys, self.causal, 0, 1, 0).pairs(self.queries)
        return 4 * self.batch * self.heads * pairs * self.depth

    @property
    def result_dtype(self) -> str:
        return self.dtype

    @property
    def tolerance(self) -> float:
        return 1e-5 if self.dtype == "float32" else 2e-2

    def data(self) -> list[Array]:
        """q, k and v, for each copy."""
        rng, dtype = np.random.default_rng(0), DTYPES[self.dtype].to_numpy()
        sizes = (self.heads, self.queries), *[(self.key_heads, self.keys)] * 2
        once = [rng.standard_normal((self.batch, *x, self.depth), np.float32) for x in sizes]
        return [x.astype(dtype) for _ in range(self.copies) for x in once]

    def error(self, result: Array) -> float:
        """Of the last head's last query, which sees every key."""
        q, k, v = (x[-1, -1].astype(float) for x in self.data()[:3])
        weights = np.exp(k @ q[-1] / self.depth**0.5)
        exact = weights @ v / weights.sum()
        return float(np.linalg.norm(result[-1, -1, -1] - exact) / np.linalg.norm(exact))


CASES = [
    *(Heads("short", 1, 12, 12, 20, 20, 32), Heads("short", 12, 12, 12, 85, 85, 32)),
    *(Heads("short", 8, 12, 12, 128, 128, 64), Heads("short", 1, 12, 12, 197, 197, 64)),
    *(Heads("long", 2, 12, 12, 512, 512, 64), Heads("long", 1, 8, 8, 1500, 1500, 64)),
    *(Heads("long", 1, 4, 4, 2048, 2048, 128), Heads("causal", 1, 9, 3, 128, 128, 64)),
    *(Heads("causal", 1, 9, 3, 1024, 1024, 64), Heads("causal", 1, 8, 2, 2048, 2048, 128)),
    *(Heads("1 query", 1, 12, 12, 1, 256, 64), Heads("1 query", 1, 9, 3, 1, 4000, 64)),
    *(Heads("1 query", 1, 32, 8, 1, 4000, 128), Heads("1 query", 8, 16, 16, 1, 1000, 32)),
]


def drawn(case: Heads, rng: random.Random) -> Heads:
    keys = near(case.keys, rng)
    return case._replace(keys=keys, queries=keys if case.queries > 1 else 1)


def _each(attend: Callable[..., Any], tensors: list[Any]) -> Callable[[], Any]:
    layers = [tensors[i : i + 3] for i in range(0, len(tensors), 3)]
    return lambda: [attend(*layer) for layer in layers][-1]


def tilemul(case: Heads, threads: int) -> Prepared:
    return _each(partial(attention, causal=case.causal), case.data()), np.asarray


def torch(case: Heads, threads: int) -> Prepared:
    torch, *tensors = in_torch(case, threads)
    options = {"is_causal": case.causal, "enable_gqa": case.heads != case.key_heads}
    attend = partial(torch.nn.functional.scaled_dot_product_attention, **options)
    return _each(attend, tensors), from_torch


def openvino(case: Heads, threads: int) -> Prepared:
    """Heads that share keys are a batch axis, along which the keys broadcast."""
    library, opset = import_openvino()
    hint = {"float32": "f32", "bfloat16": "bf16"}[case.dtype]
    given = case.data()
    if case.heads != case.key_heads:
        given = [x.reshape(case.batch * case.key_heads, -1, *x.shape[2:]) for x in given]
    inputs = [opset.parameter(x.shape, getattr(library.Type, hint)) for x in given]
    results = [
        opset.scaled_dot_product_attention(*inputs[i : i + 3], causal=case.causal)
        for i in range(0, len(inputs), 3)
    ]
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
    return openvino_request(results, inputs, given, case, settings)


CONTENDERS: Contenders = {set_up.__name__: set_up for set_up in (tilemul, torch, openvino)}
