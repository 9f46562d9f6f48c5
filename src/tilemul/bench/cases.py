"""What is timed: classes of shapes, their data, and the right answers."""

import math
import random
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DTYPES

Array = np.ndarray[Any, Any]

TYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8")
INTEGER_SCALE = 2.0**-17  # brings a layer's integer sums into GELU's range
_TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}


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
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def result_dtype(self) -> str:
        return self.dtype if not self.is_integer else "float32" if self.is_layer else "int32"

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    def data(self) -> tuple[Array, Array, Array]:
        """a and b, each a transposed view where the case says so, and a bias."""
        rng, dtype = np.random.default_rng(0), DTYPES[self.dtype]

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

    def is_right(self, result: Array) -> bool:
        """Judged on a sample of the rows and columns. Integer results must be exact."""
        a, b, bias = self.data()
        rows, columns = slice(None, None, -(-self.m // 32)), slice(None, None, -(-self.n // 64))
        expected = a[..., rows, :].astype(float) @ b[..., columns].astype(float)
        if self.is_layer:
            x = expected * (INTEGER_SCALE if self.is_integer else 1) + bias[columns].astype(float)
            expected = x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
        error = np.linalg.norm(result[..., rows, columns].astype(float) - expected)
        return bool(error <= _TOLERANCE.get(self.result_dtype, 0) * np.linalg.norm(expected))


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


def drawn(seed: int) -> list[Case]:
    """The standard cases with each size moved by up to half, to check on shapes never tuned to."""
    rng = random.Random(seed)

    def near(size: int) -> int:
        return size if size == 1 else max(2, round(size * 1.5 ** rng.uniform(-1, 1)))

    return [
        x._replace(m=near(x.m), k=near(x.k), n=near(x.n), batch=near(x.batch)) for x in STANDARD
    ]
