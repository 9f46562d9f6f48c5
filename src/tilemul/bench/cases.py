"""What is timed: classes of shapes, their data, and the right answers."""

import math
import random
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..core.counting import ceil_div
from ..core.dtypes import DTYPES

Array = np.ndarray[Any, Any]

BEYOND_CACHE = 128 << 20  # bytes
_FORMATS = {"w8a8": "int8", "w4a8": "int4"}  # float32 layers with quantised weights
INTEGER_SCALE = 2.0**-17  # brings a layer's integer sums into GELU's range
_TOLERANCE = {
    "float64": 1e-12,
    "float32": 1e-5,
    "float16": 2e-3,
    "bfloat16": 1.5e-2,
    "w8a8": 0.05,
    "w4a8": 0.12,
}


class Case(NamedTuple):
    group: str
    m: int
    k: int
    n: int
    batch: int = 1
    transposed: str = ""  # the operands that are stored column by column
    dtype: str = "float32"

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        return f"{batch}{self.m}x{self.k}x{self.n}" + "".join(f" {x}.T" for x in self.transposed)

    @property
    def is_layer(self) -> bool:
        """A layer has constant weights, which a contender may pack first, a bias and GELU."""
        return self.group == "layer"

    @property
    def format(self) -> str | None:
        return _FORMATS.get(self.dtype)

    @property
    def copies(self) -> int:
        """How many layers a call goes through: with few rows, a model's weights are never warm."""
        size = self.k * self.n // (2 if self.format == "int4" else 1)
        return min(ceil_div(BEYOND_CACHE, max(size, 1)), 1024) if self.format and self.m <= 8 else 1

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def result_dtype(self) -> str:
        if self.format or (self.is_integer and self.is_layer):
            return "float32"
        return "int32" if self.is_integer else self.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.batch,) * (self.batch > 1) + (self.m, self.n)

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    @lru_cache(1)  # noqa: B019  # the check needs it again
    def data(self) -> tuple[Array, Array, Array]:
        """a and b, each a transposed view where the case says so, and a bias."""
        rng, dtype = np.random.default_rng(0), DTYPES["float32" if self.format else self.dtype]

        def operand(name: str, rows: int, columns: int, size: float) -> Array:
            flip = name in self.transposed
            shape = (self.batch,) * (self.batch > 1) + (
                (columns, rows) if flip else (rows, columns)
            )
            if self.is_integer:
                x = rng.integers(0, 256, shape, np.uint8).view(self.dtype)
            else:
                x = (rng.standard_normal(shape, np.float32) * size).astype(dtype.to_numpy())
            return x.mT if flip else x

        bias = rng.standard_normal(self.n).astype("f" if self.is_integer else dtype.to_numpy())
        return operand("a", self.m, self.k, 1), operand("b", self.k, self.n, self.k**-0.5), bias

    @property
    def tolerance(self) -> float:
        """Integer results must be exact."""
        return _TOLERANCE.get(self.dtype if self.format else self.result_dtype, 0)

    def error(self, result: Array) -> float:
        """Relative and in norm, against float64, on a sample of the rows and columns."""
        a, b, bias = self.data()
        rows = slice(None, None, ceil_div(self.m, 32))
        columns = slice(None, None, ceil_div(self.n, 512))
        expected = a[..., rows, :].astype(float) @ b[..., columns].astype(float)
        if self.is_layer:
            x = expected * (INTEGER_SCALE if self.is_integer else 1) + bias[columns].astype(float)
            expected = x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
        found = result[..., rows, columns].astype(float) - (bias[columns] if self.format else 0)
        return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


STANDARD = (
    *(Case("tiny", size, size, size) for size in (4, 8, 16, 32)),
    Case("odd", 37, 53, 29),
    Case("odd", 127, 129, 131),
    Case("odd", 255, 511, 257),
    Case("odd", 1001, 333, 777),
    Case("skinny", 8192, 64, 64),
    Case("skinny", 16, 2048, 2048),
    Case("skinny", 4096, 1024, 8),
    Case("skinny", 32, 32768, 32),
    Case("skinny", 1024, 16, 1024),
    Case("one-row", 1, 256, 256),
    Case("one-row", 1, 768, 3072),
    Case("one-row", 1, 4096, 4096),
    Case("one-row", 1, 1024, 4096, transposed="b"),
    Case("large", 1024, 1024, 1024),
    Case("large", 2048, 2048, 2048),
    Case("large", 3000, 1500, 2500),
    Case("transposed", 512, 512, 512, transposed="b"),
    Case("transposed", 384, 1024, 512, transposed="a"),
    Case("transposed", 300, 200, 100, transposed="ab"),
    Case("transposed", 8, 2048, 2048, transposed="b"),
    Case("batch", 4, 4, 4, batch=4096),
    Case("batch", 16, 16, 16, batch=1024),
    Case("batch", 40, 24, 56, batch=200),
    Case("batch", 128, 64, 128, batch=48, transposed="b"),
    Case("layer", 1, 768, 3072),
    Case("layer", 16, 768, 3072),
    Case("layer", 128, 384, 1536),
    Case("layer", 512, 1024, 1024),
    Case("layer", 2048, 64, 256),
)
QUANTISED = (
    Case("1 row", 1, 768, 3072),
    Case("1 row", 1, 4096, 4096),
    Case("few rows", 4, 2048, 2048),
    Case("few rows", 8, 1536, 576),
    Case("tens of rows", 16, 768, 3072),
    Case("tens of rows", 64, 4096, 1024),
    Case("many rows", 128, 384, 1536),
    Case("many rows", 256, 2048, 2048),
    Case("many rows", 1024, 1024, 1024),
)


QUICK = tuple(
    STANDARD[STANDARD.index(Case(*case))]
    for case in (
        *(("tiny", 16, 16, 16), ("odd", 127, 129, 131), ("skinny", 16, 2048, 2048)),
        *(("one-row", 1, 4096, 4096), ("large", 1024, 1024, 1024), ("batch", 16, 16, 16, 1024)),
        *(("layer", 1, 768, 3072), ("layer", 128, 384, 1536)),
    )
)


def drawn(case: Case, rng: random.Random) -> Case:
    unit = 32 if case.format else 1  # as the peers need
    k, n = near(case.k, rng, unit), near(case.n, rng, unit)
    return case._replace(m=near(case.m, rng), k=k, n=n, batch=near(case.batch, rng))


def near(size: int, rng: random.Random, unit: int = 1) -> int:
    """A size moved by up to half, to check on shapes that were never tuned to."""
    return size if size == 1 else max(2, round(size * 1.5 ** rng.uniform(-1, 1) / unit) * unit)
