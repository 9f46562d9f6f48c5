"""What can be raced, and choosing among it."""

import random
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from . import attention, cases, corners, decoders, experts, gpu, layers, models, science, search
from .contenders import PLAIN
from .quantised import QUANTISED
from .race import Contenders, Timed

_MODULES = {"onednn": "torch"}  # where a contender's name is not its module's
_PLAIN_TYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8")


class Suite(NamedTuple):
    types: tuple[str, ...]
    cases: Sequence[Any]  # NamedTuples that are `Timed`
    drawn: Callable[[Any, random.Random], Any]  # gives a case of about the same size
    contenders: Contenders
    seed: int | None = None  # if its cases are always drawn


SUITES = {
    "matmul": Suite(_PLAIN_TYPES, cases.STANDARD, cases.drawn, PLAIN),
    "weights": Suite(("w8a8", "w4a8"), cases.QUANTISED, cases.drawn, QUANTISED),
    "conv": Suite(("float32", "int8"), layers.LAYERS, layers.drawn, layers.CONTENDERS),
    "winograd": Suite(("tf32",), layers.THREE_BY_THREE, layers.drawn, layers.CONTENDERS),
    "search": Suite(
        ("float32", "float16", "int8"), search.SEARCHES, search.drawn, search.CONTENDERS
    ),
    "index": Suite(("float32",), search.INDEXES, search.drawn, search.INDEXERS),
    "attention": Suite(
        ("float32", "bfloat16"), attention.CASES, attention.drawn, attention.CONTENDERS
    ),
    "experts": Suite(
        ("bfloat16", "w8a8", "w4a8"), experts.CASES, experts.drawn, experts.CONTENDERS
    ),
    "einsum": Suite(("float32",), science.CONTRACTIONS, science.drawn, science.CONTENDERS),
    "chains": Suite(("float32",), science.CHAINS, science.drawn, science.ORDERED),
    "complex": Suite(
        ("complex64", "complex128"), science.COMPLEX, science.drawn, science.CONTENDERS
    ),
    "gram": Suite(("float32", "float64"), science.GRAM, science.drawn, science.CONTENDERS),
    "dask": Suite(("float32", "float16", "int8"), science.CHUNKED, science.drawn, science.LAZY),
    "corners": Suite(corners.TYPES, corners.CORNERS, corners.drawn, corners.CONTENDERS, seed=0),
    "models": Suite(("float32", "int8"), models.RUNS, models.drawn, models.CONTENDERS),
    "decoders": Suite(("int8", "int4"), decoders.TEXTS, decoders.drawn, decoders.CONTENDERS),
    "speech": Suite(
        ("float32", "int8"), decoders.SPEECHES, decoders.drawn_speech, decoders.TRANSCRIBERS
    ),
}
GPU_SUITES = {
    "cuda": Suite(("bfloat16",), gpu.PRODUCTS, gpu.drawn, gpu.CONTENDERS),
    "cuda8": Suite(("int8", "float8_e4m3fn"), gpu.LARGE, gpu.drawn, gpu.CONTENDERS),
}


class Heat(NamedTuple):
    """One type's cases of a suite, and those who run them."""

    suite: str
    dtype: str
    cases: list[Timed]
    contenders: Contenders


def own_shapes(shapes: Sequence[cases.Case]) -> dict[str, Suite]:
    return {name: SUITES[name]._replace(cases=shapes) for name in ("matmul", "weights")}


def installed(contenders: Contenders) -> list[str]:
    return [name for name in contenders if find_spec(_MODULES.get(name, name).partition("-")[0])]


def heats(
    suites: dict[str, Suite],
    types: Sequence[str],
    classes: Sequence[str],
    peers: Sequence[str] | None,
    seed: int | None,
) -> Iterator[Heat]:
    """No `types` or `classes` means all. Raises ValueError for a name that no suite has."""
    present = {name for suite in suites.values() for name in installed(suite.contenders)}
    for option, chosen, known in (
        ("--types", types, [dtype for suite in suites.values() for dtype in suite.types]),
        ("--classes", classes, [x.group for suite in suites.values() for x in suite.cases]),
        ("--peers", peers or (), ["none", *sorted(present - {"tilemul"})]),
    ):
        if unknown := [name for name in chosen if name not in known]:
            raise ValueError(f"{option} has {unknown[0]!r}; use {', '.join(dict.fromkeys(known))}")
    racing = {"tilemul", *(present if peers is None else peers)}
    for name, suite in suites.items():
        contenders = {who: set_up for who, set_up in suite.contenders.items() if who in racing}
        for dtype in (dtype for dtype in suite.types if dtype in types or not types):
            typed = [case._replace(dtype=dtype) for case in suite.cases]
            if (start := suite.seed if seed is None else seed) is not None:
                rng = random.Random(start)
                typed = [suite.drawn(case, rng) for case in typed]
            if chosen_cases := [x for x in typed if x.group in classes or not classes]:
                yield Heat(name, dtype, chosen_cases, contenders)
