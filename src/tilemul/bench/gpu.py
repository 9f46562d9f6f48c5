"""Products on a GPU, against cuBLASLt through PyTorch, `torch.compile` and `torch._scaled_mm`.

A call replays a CUDA graph of several products and waits for it, so Python's time does not count;
the class "host" has no graph, and so measures just that.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..ops.matmul import matmul
from ..weights.pack import pack
from .cases import near
from .race import Contenders, Prepared


class Product(NamedTuple):
    group: str
    m: int
    k: int
    n: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.m}x{self.k}x{self.n}"

    @property
    def operations(self) -> int:
        return 2 * self.m * self.k * self.n

    @property
    def copies(self) -> int:
        """With few rows, enough weights that no cache holds them."""
        return {"int4": 24, "host": 200}.get(self.group, 4)

    @property
    def tolerance(self) -> float:
        return 0.12 if self.group == "int4" else 0.01

    def data(self) -> tuple[Any, ...]:
        """a; b, with K contiguous; a bias; and a residual."""
        import torch

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        shapes = (self.m, self.k), (self.n, self.k), (self.n,), (self.m, self.n)
        a, b, *rest = (torch.randn(shape, device="cuda") for shape in shapes)
        size, dtype = 30 if self.dtype == "int8" else 1, getattr(torch, self.dtype)
        return (a * size).to(dtype), (b * size).to(dtype).T, *(x.bfloat16() for x in rest)

    def error(self, result: Any) -> float:
        a, b, bias, residual = (x.double() for x in self.data())
        expected = _layer(a, b, bias, residual) if self.group == "layer" else a @ b
        return float((result.double() - expected).norm() / expected.norm())


PRODUCTS = [
    *(Product("large", *shape) for shape in ((4096,) * 3, (8192,) * 3, (2048, 8192, 14336))),
    *(
        Product("layer", *shape)
        for shape in ((512, 1024, 4096), (4096, 768, 3072), (8192, 4096, 4096))
    ),
    *(Product("int4", *shape) for shape in ((1, 4096, 4096), (4, 4096, 14336), (16, 8192, 8192))),
    Product("host", 16, 64, 64),
]
LARGE = [product for product in PRODUCTS if product.group == "large"]


def drawn(product: Product, rng: random.Random) -> Product:
    m = product.m if product.m <= 16 else near(product.m, rng, 16)
    return product._replace(m=m, k=near(product.k, rng, 32), n=near(product.n, rng, 32))


def _layer(a: Any, b: Any, bias: Any, residual: Any) -> Any:
    import torch

    return torch.nn.functional.gelu(torch.addmm(bias, a, b) + residual)


def _timed(product: Product, calls: list[Callable[[], Any]]) -> Prepared:
    import torch

    def run() -> Any:
        return [call() for call in calls * (product.copies // len(calls))][-1]

    result, graph = run(), torch.cuda.CUDAGraph()
    if product.group != "host":
        with torch.cuda.graph(graph):
            result = run()

    def call(plainly: bool = product.group == "host") -> Any:
        run() if plainly else graph.replay()
        torch.cuda.synchronize()
        return result

    call.profiled = partial(call, True)  # type: ignore[attr-defined]
    return call, lambda result: result


def tilemul(product: Product, threads: int) -> Prepared:
    a, b, bias, residual = product.data()
    if product.group == "int4":
        weights = pack(b, "int4").to("cpu")
        return _timed(
            product, [partial(matmul, a, weights.to("cuda")) for _ in range(product.copies)]
        )
    options: dict[str, Any] = {}
    if product.group == "layer":
        options = {"bias": bias, "residual": residual, "activation": "gelu"}
    elif "float8" in product.dtype:
        options = {"precision": product.dtype, "out_dtype": "bfloat16"}
    return _timed(product, [partial(matmul, a, b, **options)])


def torch(product: Product, threads: int, compiled: bool = False) -> Prepared:
    import torch

    a, b, bias, residual = product.data()
    one, rest = torch.ones((), device="cuda"), (bias, residual) * (product.group == "layer")
    function = {
        "int8": torch._int_mm,
        "float8_e4m3fn": partial(
            torch._scaled_mm,
            scale_a=one,
            scale_b=one,
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        ),
    }.get(product.dtype, _layer if rest else torch.matmul)
    if compiled and not rest:
        raise NotImplementedError
    function = torch.compile(function, dynamic=False) if compiled else function
    copies = [b.clone() for _ in range(product.copies if product.group == "int4" else 1)]
    return _timed(product, [partial(function, a, copy, *rest) for copy in copies])


CONTENDERS: Contenders = {
    "tilemul": tilemul,
    "torch": torch,
    "torch-compiled": partial(torch, compiled=True),
}
