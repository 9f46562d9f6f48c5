"""A race in one figure for each suite and type, named in words that need no manual."""

from collections.abc import Iterable
from statistics import geometric_mean

from .race import Result
from .suites import Heat

WORK = {
    "matmul": "Matrix products",
    "weights": "Quantised layers",
    "conv": "Convolution",
    "winograd": "3 x 3 convolution",
    "search": "Top-k search",
    "index": "Nearest neighbours",
    "attention": "Attention",
    "experts": "Mixtures of experts",
    "einsum": "einsum of two tensors",
    "chains": "einsum of several tensors",
    "complex": "Complex products",
    "gram": "a @ a.T",
    "dask": "Dask arrays",
    "corners": "Random calls",
    "models": "Whole models",
    "decoders": "Generating text",
    "speech": "Transcribing speech",
    "cuda": "Products on a GPU",
    "cuda8": "Products on a GPU",
}
_TYPES = {"w8a8": "int8 weights", "w4a8": "int4 weights", "tf32": "Winograd's method"}


def mean_by_class(ratios: Iterable[tuple[str, float | None]]) -> float | None:
    """Geometric. Each class weighs the same, however many cases it has. None if no peer ran."""
    classes: dict[str, list[float]] = {}
    for group, ratio in ratios:
        if ratio:
            classes.setdefault(group, []).append(ratio)
    return geometric_mean(map(geometric_mean, classes.values())) if classes else None


def mean_ratio(results: list[Result]) -> float | None:
    return mean_by_class((x.case.group, x.ratio) for x in results)


def label(suite: str, dtype: str) -> str:
    return f"{WORK[suite]}, {_TYPES.get(dtype, dtype)}"


def gains(results: Iterable[tuple[Heat, list[Result]]]) -> list[tuple[str, float]]:
    return [
        (label(heat.suite, heat.dtype), ratio)
        for heat, each in results
        if (ratio := mean_ratio(each))
    ]
