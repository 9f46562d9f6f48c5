"""Calls whose sizes, layouts, library and threads are drawn at random, to find the slow ones.

Every contender takes and gives tensors of the call's library, which costs a peer of another library
two conversions that copy nothing where they can.
"""

import math
import random
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from ..core.counting import ceil_div
from ..core.dtypes import DTYPES
from ..interop.tensors import as_numpy
from ..ops.conv import conv2d
from ..ops.einsum import einsum
from ..ops.matmul import matmul
from ..ops.topk import topk
from .cases import Array
from .libraries import import_torch, to_torch
from .race import Contenders, Prepared

TYPES = ("float32", "float64", "float16", "bfloat16", "int8", "complex64")
_MOST_ELEMENTS = 1 << 26  # in one tensor
_MOST_PRODUCTS = 1.2e11  # ten times the other suites' largest
_PLAIN_LOOP = 1e7  # operations, past which NumPy is left out of types that BLAS lacks


class Corner(NamedTuple):
    group: str  # the function
    dtype: str = "float32"
    shapes: tuple[tuple[int, ...], ...] = ()
    orders: tuple[str, ...] = ()  # "C", "F", "padded" to a power of two, or channels "last"
    option: Any = None  # subscripts, k, or (stride, padding, groups)
    products: int = 0
    library: str = "numpy"
    alone: bool = False  # on one thread
    copies: int = 1
    patience: float = 4

    def __str__(self) -> str:
        tensors = zip(self.shapes, self.orders, strict=True)
        words = ["x".join(map(str, shape)) + f" {order}" for shape, order in tensors]
        words += [str(self.option)] * (self.option is not None)
        return ", ".join([*words, self.library, *["1 thread"] * self.alone])

    @property
    def operations(self) -> int:
        return 2 * self.products

    @property
    def tolerance(self) -> float:
        return {"float16": 5e-3, "bfloat16": 4e-2}.get(self.dtype, 1e-4)

    def error(self, result: Any) -> float:
        """Relative and in norm, against float64, on a corner of the result."""
        a, b = _data(self)
        found = as_numpy(result, "the result")
        if self.group == "conv2d":
            (stride, padding, _), taps = self.option, b.shape[2:]
            image = np.pad(_wide(a[0, : b.shape[1]]), [(0, 0), *((x, x) for x in padding)])
            patches = np.lib.stride_tricks.sliding_window_view(image, taps, (1, 2))
            patches = patches[:, ::stride, ::stride][:, :8, :8]
            expected, found = np.einsum("cyxhw,chw->yx", patches, _wide(b[0])), found[0, 0, :8, :8]
        elif self.group == "topk":
            expected, found = np.sort(_wide(a[0]) @ _wide(b))[: -self.option - 1 : -1], found[0]
        else:
            subscripts = self.option or "zmk,zkn->zmn".replace("z", "z" * (a.ndim - 2))
            terms = subscripts.replace("->", ",").split(",")
            a, b, found = (
                x[tuple(slice(3 if label in terms[2] else None) for label in term)]
                for x, term in zip((a, b, found), terms, strict=True)
            )
            expected = np.einsum(subscripts, _wide(a), _wide(b), optimize=True)
        return float(np.linalg.norm(_wide(found) - expected) / (np.linalg.norm(expected) or 1))


def _wide(x: Array) -> Array:
    return x.astype(complex if x.dtype.kind == "c" else float)


@lru_cache(1)
def _data(case: Corner) -> tuple[Array, ...]:
    rng, dtype = np.random.default_rng(0), DTYPES[case.dtype].to_numpy()

    def tensor(shape: tuple[int, ...], order: str) -> Array:
        axes = list(range(len(shape)))
        if order in ("F", "last"):
            axes.append(axes.pop(-2 if order == "F" else 1))
        *outer, length = (shape[axis] for axis in axes)
        stored = *outer, 1 << (length - 1).bit_length() if order == "padded" else length
        codes = rng.integers(-127, 128, stored, np.int8)
        values = codes if case.dtype == "int8" else (codes / np.float32(512)).astype(dtype)
        return values[..., :length].transpose(np.argsort(axes))

    return tuple(map(tensor, case.shapes, case.orders))


# Drawing. Each function gives shapes, an option, the products, and the result's elements.

_Drawn = tuple[tuple[tuple[int, ...], ...], Any, int, int]


def _size(rng: random.Random, most: float) -> int:
    """As likely in one decade as in another, and often a power of two."""
    exponent = rng.uniform(0, math.log2(most))
    return round(2.0 ** (round(exponent) if rng.random() < 0.3 else exponent))


def _matmul(rng: random.Random) -> _Drawn:
    m, k, n = (_size(rng, 1 << 14) for _ in "mkn")
    if rng.random() < 0.1:
        m, k, n = _size(rng, 16), _size(rng, 1 << 24), _size(rng, 16)
    batch = (_size(rng, 1 << 14),) * (rng.random() < 0.25)
    results = math.prod(batch) * m * n
    return ((*batch, m, k), (*batch, k, n)), None, results * k, results


def _einsum(rng: random.Random) -> _Drawn:
    sizes = {label: 1 + _size(rng, 256) for label in "abcdef"[: rng.randint(3, 6)]}
    roles = {label: rng.choice(["ab", "ab", "ar", "ar", "br", "abr"]) for label in sizes}
    terms = [[label for label in sizes if tensor in roles[label]] for tensor in "abr"]
    a, b, result = ("".join(rng.sample(term, len(term))) for term in terms)
    *shapes, kept = (tuple(sizes[label] for label in term) for term in (a, b, result))
    return tuple(shapes), f"{a},{b}->{result}", math.prod(sizes.values()), math.prod(kept)


def _topk(rng: random.Random) -> _Drawn:
    m, depth, n = _size(rng, 2048), 4 * _size(rng, 256), 100 * _size(rng, 100_000)
    return ((m, depth), (depth, n)), min(n, _size(rng, 4096)), m * depth * n, m * n // 4


def _conv2d(rng: random.Random) -> _Drawn:
    channels, filters, groups = _size(rng, 512), _size(rng, 512), 1
    if rng.random() < 0.35:
        most = rng.choice([1, 1, 16])
        channels, filters, groups = _size(rng, most), _size(rng, most), _size(rng, 512 / most)
    height = rng.choice([1, 3 * _size(rng, 128)])
    width = 8 * _size(rng, 512) if height == 1 else round(height * 2 ** rng.uniform(-1, 1))
    across, stride, images = rng.choice([1, 3, 3, 5, 7]), rng.choice([1, 1, 2]), _size(rng, 32)
    taps = 1 if height == 1 else across, across
    x, w = (images, groups * channels, height, width), (groups * filters, channels, *taps)
    pixels = images * ceil_div(height, stride) * ceil_div(width, stride)
    option = stride, (taps[0] // 2, across // 2), groups
    return (x, w), option, pixels * math.prod(w), pixels * w[0]


_DRAWS = {"matmul": _matmul, "einsum": _einsum, "topk": _topk, "conv2d": _conv2d}
CORNERS = [Corner(group) for group in ["matmul", *_DRAWS] for _ in range(12)]


def drawn(case: Corner, rng: random.Random) -> Corner:
    rng = random.Random(f"{rng.random()} {case.dtype}")
    group = "matmul" if (case.group, case.dtype) == ("topk", "complex64") else case.group
    while True:
        shapes, option, products, results = _DRAWS[group](rng)
        fits = max(results, *map(math.prod, shapes)) <= _MOST_ELEMENTS
        if fits and products <= _MOST_PRODUCTS and all(shapes):
            break
    library = rng.choice(["numpy", "numpy", "torch", "torch", "jax"])
    choices = ["C", "C", "last"] if group == "conv2d" else ["C", "C", "F", "padded"]
    orders = [rng.choice(choices) if shape[1:] and library != "jax" else "C" for shape in shapes]
    alone = library != "jax" and rng.random() < 0.3  # JAX fixes its threads when it starts
    return Corner(group, case.dtype, shapes, tuple(orders), option, products, library, alone)


# The contenders.


def _converter(library: str) -> Callable[[Any], Any]:
    if library == "numpy":
        return lambda x: as_numpy(x, "x")
    if library == "torch":
        import_torch()
        return lambda x: to_torch(as_numpy(x, "x"))
    import jax

    jax.config.update("jax_enable_x64", True)
    return lambda x: jax.device_put(as_numpy(x, "x")).block_until_ready()


def _prepared(case: Corner, threads: int, function: Any, library: str | None = None) -> Prepared:
    """`function` takes and gives the tensors of `library`, or of any."""
    to_theirs, to_own = _converter(case.library), _converter(library or case.library)
    a, b = map(to_theirs, _data(case))
    threadpoolctl.threadpool_limits(1 if case.alone else threads)
    if "torch" in (library, case.library):
        import_torch().set_num_threads(1 if case.alone else threads)
    if library in (None, case.library):
        return partial(function, a, b), lambda result: result
    return lambda: to_theirs(function(to_own(a), to_own(b))), lambda result: result


def tilemul(case: Corner, threads: int) -> Prepared:
    functions: dict[str, Any] = {
        "matmul": matmul,
        "einsum": partial(einsum, case.option),
        "topk": lambda a, b: topk(a, b, case.option)[0],
    }
    if case.group == "conv2d":
        stride, padding, groups = case.option
        functions["conv2d"] = partial(conv2d, stride=stride, padding=padding, groups=groups)
    return _prepared(case, threads, functions[case.group])


def numpy(case: Corner, threads: int) -> Prepared:
    if case.dtype in ("float16", "bfloat16", "int8") and case.operations > _PLAIN_LOOP:
        raise NotImplementedError
    wide: Any = {"dtype": np.int32} if case.dtype == "int8" else {}

    def best(a: Array, b: Array) -> Array:
        scores = np.matmul(a, b, **wide)
        chosen = np.argpartition(scores, -case.option)[:, -case.option :]
        values = np.take_along_axis(scores, chosen, 1)
        return np.take_along_axis(values, values.argsort()[:, ::-1], 1)

    functions = {
        "matmul": partial(np.matmul, **wide),
        "einsum": partial(np.einsum, case.option, optimize=not wide, **wide),
        "topk": best,
    }
    return _prepared(case, threads, functions[case.group], "numpy")


def torch(case: Corner, threads: int) -> Prepared:
    torch = import_torch()
    multiply = torch._int_mm if case.dtype == "int8" else torch.matmul

    def convolve(x: Any, w: Any) -> Any:
        stride, padding, groups = case.option
        return torch.conv2d(x, w, None, stride, padding, 1, groups)

    functions = {
        "matmul": multiply,
        "einsum": partial(torch.einsum, case.option),
        "topk": lambda a, b: multiply(a, b).topk(case.option)[0],
        "conv2d": convolve,
    }
    if case.dtype == "int8" and case.group in ("einsum", "conv2d"):  # whose sums would wrap
        raise NotImplementedError
    return _prepared(case, threads, functions[case.group], "torch")


def jax(case: Corner, threads: int) -> Prepared:
    import jax

    if case.alone:
        raise NotImplementedError
    wide = {"preferred_element_type": "int32" if case.dtype == "int8" else None}

    def convolve(x: Any, w: Any) -> Any:
        stride, padding, groups = case.option
        geometry = (stride, stride), [(x, x) for x in padding]
        return jax.lax.conv_general_dilated(x, w, *geometry, feature_group_count=groups, **wide)

    functions = {
        "matmul": partial(jax.numpy.matmul, **wide),
        "einsum": partial(jax.numpy.einsum, case.option, **wide),
        "topk": lambda a, b: jax.lax.top_k(jax.numpy.matmul(a, b, **wide), case.option)[0],
        "conv2d": convolve,
    }
    compiled = jax.jit(functions[case.group])
    return _prepared(case, threads, lambda a, b: compiled(a, b).block_until_ready(), "jax")


CONTENDERS: Contenders = {set_up.__name__: set_up for set_up in (tilemul, numpy, torch, jax)}
