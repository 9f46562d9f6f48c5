"""Checking a matmul's arguments against each other, and stating them as a problem."""

import math
from itertools import zip_longest
from typing import NamedTuple

from ..core import stores
from ..core.dtypes import DType
from ..core.epilogue import Program
from ..core.layout import Layout
from ..core.problem import Matrices, Problem
from ..core.promotion import arithmetic
from ..core.tensors import SCALARS, Form, layout_of
from ..cpu.weights import Panels

_MAX_BYTES = 1 << 62


class Request(NamedTuple):
    """All of a call that planning depends on. Equal requests share a plan."""

    a: Form
    b: Form | Panels
    out: Form | None
    store: tuple[stores.OutputStoreSpec, int] | None  # and its byte offset
    out_dtype: DType | None
    precision: str | None
    program: Program
    inputs: tuple[Form, ...]
    names: tuple[str, ...]  # of the inputs, for messages


class Statement(NamedTuple):
    problem: Problem
    result: Layout  # in the shape that the caller sees
    layouts: tuple[Layout, ...]  # of the problem's tensors, as (*batch, rows, columns)


def state(request: Request) -> Statement:
    a, b, packing = layout_of(request.a, "a"), request.b, None
    if isinstance(b, Panels):
        right, packing = Layout(b.source.dtype, (b.k, b.n), (0, 0)), b
    else:
        right = layout_of(b, "b")
    shape = _Shape.of(a.shape, right.shape)
    inputs = [layout_of(*named) for named in zip(request.inputs, request.names, strict=True)]
    out = request.out and layout_of(request.out, "out")
    if out and request.out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {request.out_dtype.name}, but out is {out.dtype.name}")

    types = arithmetic(
        *(a.dtype, right.dtype, shape.k, request.program, tuple(x.dtype for x in inputs)),
        asked=out.dtype if out else request.out_dtype,
        formatted=packing is not None and packing.formatted,
    )
    if request.program.offset and (types.result.kind not in "iu" or types.result.size > 4):
        raise TypeError(
            f"out_zero_point needs an integer out_dtype of up to 32 bits, not {types.result.name}"
        )
    result = out or Layout.contiguous(types.result, shape.visible)
    if request.store:
        placed = stores.place(*request.store, result, shape.full)
    elif result.shape == shape.visible:
        placed = shape.restored(result)
    else:
        raise ValueError(f"out has shape {result.shape}, and the result has {shape.visible}")
    placed = placed.broadcast_to(shape.full) or placed  # no stride on an axis of size 1
    if out and placed.repeats_elements():
        raise ValueError("out would have an element written twice: its strides overlap")
    if math.prod(size or 1 for size in shape.full) * types.result.size > _MAX_BYTES:
        raise MemoryError(f"no memory for a result of shape {shape.visible}")

    layouts = [shape.operand(a, 0), shape.operand(right, 1), placed]
    for layout, name in zip(inputs, request.names, strict=True):
        if not (spread := layout.broadcast_to(shape.visible)):
            raise ValueError(
                f"{name} has shape {layout.shape}, which does not broadcast "
                f"to the result's {shape.visible}"
            )
        layouts.append(shape.restored(spread))
    by_value = [False] * 3 + [form[0] is SCALARS for form in request.inputs]
    tensors = tuple(map(Matrices.of, layouts, by_value))
    spec = request.store and request.store[0]
    tile = (spec.mr, spec.nr) if spec else (None, None)
    problem = Problem(*shape[:4], tensors, request.program, types, packing, tile, request.precision)
    return Statement(problem, result, tuple(layouts))


class _Shape(NamedTuple):
    """NumPy's rules: a vector gets an axis of size 1, which the result then lacks."""

    batch: tuple[int, ...]
    m: int
    k: int
    n: int
    has_rows: bool
    has_columns: bool

    @classmethod
    def of(cls, a: tuple[int, ...], b: tuple[int, ...]) -> "_Shape":
        for name, shape in (("a", a), ("b", b)):
            if not shape:
                raise ValueError(f"{name} is a scalar, and needs at least one axis")
        m, k = a[-2:] if len(a) > 1 else (1, *a)
        rows, n = b[-2:] if len(b) > 1 else (*b, 1)
        if k != rows:
            raise ValueError(f"a has shape {a} and b has shape {b}: K is {k} in a and {rows} in b")
        pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
        if any(x != y and 1 not in (x, y) for x, y in pairs):
            raise ValueError(f"a has shape {a} and b has shape {b}: their batches do not broadcast")
        return cls(tuple(y if x == 1 else x for x, y in pairs), m, k, n, len(a) > 1, len(b) > 1)

    @property
    def full(self) -> tuple[int, ...]:
        return (*self.batch, self.m, self.n)

    @property
    def visible(self) -> tuple[int, ...]:
        return (*self.batch, *[self.m] * self.has_rows, *[self.n] * self.has_columns)

    def restored(self, layout: Layout) -> Layout:
        """From the visible shape to the full one."""
        strides = list(layout.strides)
        if not self.has_rows:
            strides.insert(len(self.batch), 0)
        if not self.has_columns:
            strides.append(0)
        return layout._replace(shape=self.full, strides=tuple(strides))

    def operand(self, layout: Layout, side: int) -> Layout:
        """a (side 0) or b (side 1), as a matrix for each item of the batch."""
        matrix = ((self.m, self.k), (self.k, self.n))[side]
        if len(layout.shape) == 1:
            strides = ((0, *layout.strides), (*layout.strides, 0))[side]
            layout = layout._replace(shape=matrix, strides=strides)
        spread = layout.broadcast_to((*self.batch, *matrix))
        assert spread
        return spread
