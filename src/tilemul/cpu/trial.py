"""Each kind of kernel once, on an instruction set that has never run on this project's hardware.

`host.py` runs this in a child process. Values are small whole numbers, so results are exact.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from .. import system
from ..core.dtypes import FLOAT32, UINT8, as_dtype
from ..core.expression import Expression
from ..core.formats import FORMATS, Array, Scheme, Weights
from ..core.problem import RESULT, Attention, Matrices, Problem, Selection
from ..core.promotion import arithmetic
from ..core.window import Axis, Window
from ..interop.tensors import array_layout
from .planner import plan
from .quant import layout as quantised
from .runtime import pool
from .runtime.program import link
from .target.isa import ISAS, Isa

_BIAS_AND_RELU = Expression((("acc",), ("input", 0), ("add", 0, 1), ("relu", 2)))


def run(name: str) -> None:
    (isa,) = (isa for isa in ISAS if isa.name == name)
    if "amx-tile" in isa.features and not system.permit_amx():
        return
    pool.set_num_threads(1)
    print("began", flush=True)
    rng = np.random.default_rng(0)
    pairs = chain(_products(isa, rng), _convolutions(isa, rng), _attentions(isa, rng))
    if all(abs(found - expected).max() < 0.1 for found, expected in pairs):
        print("passed", flush=True)


def _problem(a: Array, b: Array, *inputs: Array) -> tuple[Problem, Array]:
    """`a @ b` on arrays with the same number of axes, and its result. An input is a bias."""
    expression = _BIAS_AND_RELU if inputs else Expression()
    kinds = [as_dtype(x.dtype, "") for x in (a, b)]
    types = arithmetic(kinds[0], kinds[1], a.shape[-1], expression, (FLOAT32,) * len(inputs), None)
    result = np.empty((*a.shape[:-1], b.shape[-1]), types.result.name)
    tensors = tuple(Matrices.of(array_layout(x, "")) for x in (a, b, result, *inputs))
    *batch, m, k = a.shape
    return Problem(tuple(batch), m, k, b.shape[-1], tensors, expression, types), result


def _launch(isa: Isa, problem: Problem, *data: Any) -> Any:
    program = link(isa, plan(isa, problem, 1))
    pool.launch(program, *data)
    return data[RESULT]


def _products(isa: Isa, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    def product(a: Array, b: Array, *inputs: Array, packed: Any = None, **options: Any) -> Any:
        problem, result = _problem(a, b, *inputs)
        packing, data = packed or (None, b)
        return _launch(isa, problem._replace(packing=packing, **options), a, data, result, *inputs)

    a, b = rng.integers(0, 128, (32, 150)), rng.integers(-8, 8, (150, 45))
    a[:, ::16] = 127  # so that quantising to int8 changes nothing
    x, w, exact = a.astype("f"), b.astype("f"), np.einsum("mk,kn->mn", a, b)
    yield product(x, w, precision="bfloat16"), exact
    yield (
        product(x.astype("e"), w.copy("F"), np.broadcast_to(w[0], exact.shape)),
        np.maximum(exact + b[0], 0),
    )
    for left, right in (("d", "d"), ("u1", "i1"), ("i1", "i1")):
        yield product(a.astype(left), b.astype(right)), exact
    yield product(a[:1].astype("i1"), b.astype("i1", order="F")), exact[:1]
    yield product(x[:, None], w.T[:32, :, None]).ravel(), exact.diagonal()
    for format in (FORMATS["int4"], FORMATS["int8"]):
        parts = {"codes": (b + format.middle).astype("u1"), "scales": np.ones((1, 45), "f")}
        held = Weights(150, 45, UINT8, True, Scheme.of(format, parts), 150)
        packed = quantised.pack(isa, held, lambda _, parts=parts: parts)  # type: ignore[misc]
        yield product(x, w, packed=packed, precision="int8"), exact
        yield product(x[:1], w, packed=packed), exact[:1]
    best = x, w, np.empty((32, 3), "f"), np.empty((32, 3), np.int64), 8
    search = _problem(x, w)[0].selecting(Selection(3, True))
    yield _launch(isa, search, *best), np.sort(exact)[:, :-4:-1]


def _convolutions(isa: Isa, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """Directly, by Winograd's method, and depthwise along rows and along channels."""

    def convolution(x: Array, w: Array, precision: str | None = None) -> Any:
        """Of an image (row, column, channel), with a filter (across, down, channel, filter)."""
        axis = Axis(58, 3, 1, 1, 0, 56)
        groups = 19 // w.shape[2]
        matrix = w.reshape(1, 1, 1, -1, 19)
        problem, result = _problem(np.empty((1, 1, 56, 56, matrix.shape[3]), "f"), matrix)
        window = Window(axis, axis, groups, w.shape[2], 19 // groups, 19)
        tensors = Matrices.of(array_layout(x[None, None], "")), *problem.tensors[1:]
        problem = problem._replace(tensors=tensors, window=window, precision=precision)
        return _launch(isa, problem, x, w, result)[0, 0]

    x, w = (rng.integers(-4, 4, shape).astype("f") for shape in ((58, 58, 19), (3, 3, 19, 19)))
    patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
    for precision in (None, "tf32"):
        yield convolution(x, w, precision), np.einsum("yxihw,whio->yxo", patches, w)
    for image in (x, np.moveaxis(np.moveaxis(x, 2, 0).copy(), 0, 2)):
        yield (
            convolution(image, w[:, :, :1].copy()),
            np.einsum("yxohw,who->yxo", patches, w[:, :, 0]),
        )


def _attentions(isa: Isa, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """For one query, and for many with bfloat16's instruction. Each query matches one key so much
    better than the others that it gets that key's value."""
    k, v = (rng.choice([-1, 1], (1, 110, depth)).astype("f") for depth in (70, 24))
    for q in (k[:, -1:], k[:, -64:]):
        result = np.empty((*q.shape[:-1], 24), "f")
        data = q, k.mT, result, v
        problem = _problem(q, k.mT)[0]._replace(
            n=24,
            tensors=tuple(Matrices.of(array_layout(x, "")) for x in data),
            precision="bfloat16",
            attention=Attention(110, True, 0, 1.0, 0.0),
        )
        yield _launch(isa, problem, *data), v[:, -q.shape[1] :]
