"""From a fused graph and one call's sizes to a list of launches, with a place for every tensor."""

import math
import operator
import struct
from collections.abc import Callable
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import FLOAT64, INT64, DType
from ..core.formula import MEMORY, NUMBER, PACKED, POSITION, Source, Sweep, Term
from ..core.layout import Layout
from ..dispatch.lowering.attention import attending
from ..dispatch.lowering.convolution import convolution
from ..dispatch.lowering.grouped import grouping
from ..dispatch.lowering.operation import Operation
from ..dispatch.lowering.product import MATMUL
from ..dispatch.request import Request
from ..interop.library import SCALARS
from ..interop.numpy import NUMPY
from .memory import Buffer
from .nodes import VIEWS, Node, Size, resized
from .views import following, viewed


class Bits(NamedTuple):
    """The home of a number, which is passed as it is."""

    value: int


class Tensor(NamedTuple):
    kind: str  # as a formula's source has
    layout: Any  # or a `Packing`
    home: Buffer | Bits | int | None = None  # or the caller's slot
    offset: int = 0  # from there, in bytes


class Scan(NamedTuple):
    """Each lane has a slot for each of the body's inputs and outputs, as they lie in turn 0."""

    body: Any  # an `Executable`
    turns: int
    layouts: tuple[tuple[Any, ...], ...]
    paces: tuple[tuple[int, ...], ...]  # bytes, from one turn to the next


class Launch(NamedTuple):
    job: Any  # a `Request`, a `Sweep` or a `Scan`
    tensors: tuple[Tensor, ...]  # for its program's slots


class Lowering:
    def __init__(self, value_of: Callable[[Size], Any], tensors: dict[Node, Tensor]) -> None:
        """`tensors` has the inputs."""
        self.tensors, self.value_of = tensors, value_of
        self.launches: list[Launch] = []
        self.buffers: list[Buffer] = []
        self._known: dict[Any, Any] = {}

    def known(self, x: Any) -> Any:
        """With a value for each size in it."""
        if type(x) is not tuple:
            return x if x is None or isinstance(x, int | float) else self.value_of(x)
        if (found := self._known.get(x)) is None:
            found = self._known[x] = tuple(map(self.known, x))
        return found

    def add(self, node: Node, target: Tensor | None) -> None:
        """A node that computes something writes to `target`, if there is one."""
        operation, shape = node.operation, self.known(node.shape)
        inputs = [self.tensors[x] for x in node.inputs]
        if operation in VIEWS:
            tensor = self._view(operation, inputs[0], shape, self.known(node.options))
        elif operation == "number":
            tensor = _number(self.known(node.options), node.dtype)
        elif operation == "arange":
            tensor = Tensor(POSITION, Layout(INT64, shape, (1,)))
        elif 0 in shape:
            tensor = _number(0, node.dtype)._replace(layout=Layout.contiguous(node.dtype, shape))
        elif operation == "formula":
            tensor = self._formula(node, shape, inputs, target)
        elif operation == "scatter":
            tensor = self._scatter(node, inputs, target)
        elif operation == "look_up":
            tensor = self._look_up(inputs[0], inputs[1], target or self._new(node.dtype, shape))
        elif operation == "scan":
            tensor = self._scan(node.options, inputs, target or self._new(node.dtype, shape))
        elif operation == "assemble":
            tensor = target or self._new(node.dtype, shape, *inputs)
            for piece, places in zip(inputs, self.known(node.options), strict=True):
                self.copy(piece, self._part(tensor, piece.layout.shape, places))
        else:
            tensor = self._contraction(node, shape, inputs, target)
        self.tensors[node] = tensor

    def _new(self, dtype: DType, shape: tuple[int, ...], *like: Tensor) -> Tensor:
        return self._buffer(following(dtype, shape, *(x.layout for x in like if x.kind == MEMORY)))

    def _buffer(self, layout: Layout) -> Tensor:
        size = math.prod(layout.shape) * layout.dtype.size
        self.buffers.append(buffer := Buffer(size, len(self.launches)))
        return Tensor(MEMORY, layout, buffer)

    def _launch(self, job: Request | Sweep | Scan, *tensors: Tensor) -> None:
        for tensor in tensors:
            if type(tensor.home) is Buffer:
                tensor.home.last = len(self.launches)
        self.launches.append(Launch(job, tensors))

    @staticmethod
    def _permit_overwriting(result: Tensor, others: list[Tensor], *read_anywhere: Tensor) -> None:
        """A kernel reads an input that lies as its result does before it writes that place."""
        if type(result.home) is Buffer:
            alike = [x for x in others if x.layout == result.layout and not x.offset]
            barred = [
                x.home for x in (*others, *read_anywhere) if x not in alike or x in read_anywhere
            ]
            homes = (x.home for x in alike if x.home not in barred)
            result.home.over = tuple(x for x in homes if type(x) is Buffer)

    def _view(self, operation: str, x: Tensor, shape: tuple[int, ...], options: Any) -> Tensor:
        if not (found := viewed(operation, x.layout, shape, options)):
            return self._view(operation, self._dense(x), shape, options)
        return Tensor(x.kind, found[0], x.home, x.offset + found[1] * (x.kind != NUMBER))

    def _part(self, whole: Tensor, shape: tuple[int, ...], places: Any) -> Tensor:
        for axis, start, step in places:
            sizes = resized(whole.layout.shape, axis, shape[axis])
            whole = self._view("slice", whole, sizes, (axis, start, step))
        return whole

    def _dense(self, x: Tensor) -> Tensor:
        self.copy(x, dense := self._new(x.layout.dtype, x.layout.shape))
        return dense

    def _stored(self, x: Tensor) -> Tensor:
        return x if x.kind in (MEMORY, PACKED) else self._dense(x)

    def copy(self, x: Tensor, target: Tensor) -> None:
        if 0 not in (shape := target.layout.shape):
            formula, source = (Term("read", x.layout.dtype, (0,)),), Source(x.kind, x.layout)
            self._launch(Sweep(formula, shape, (), target.layout, (source,)), target, x)

    def _scatter(self, node: Node, inputs: list[Tensor], target: Tensor | None) -> Tensor:
        (whole, indices, values), (axis, in_place) = inputs, node.options
        if not in_place:
            copied = target or self._new(whole.layout.dtype, whole.layout.shape, whole)
            self.copy(whole, copied)
            whole = copied
        dtype, shape, strides, _ = whole.layout
        if 0 not in values.layout.shape:
            formula = (
                Term("read", INT64, (0,)),
                Term("read", dtype, (1,)),
                Term("scatter", dtype, (0, 1)),
            )
            indexed = Layout(
                dtype, (*resized(shape, axis, 1), shape[axis]), (*strides, strides[axis])
            )
            sources = tuple(Source(x.kind, x.layout) for x in (indices, values))
            self._launch(
                Sweep(formula, values.layout.shape, (), indexed, sources), whole, indices, values
            )
        return whole

    def _formula(
        self, node: Node, shape: tuple[int, ...], inputs: list[Tensor], target: Tensor | None
    ) -> Tensor:
        formula, space, reduced, indexed = node.options
        for i, (x, count) in enumerate(zip(inputs, indexed, strict=True)):
            if count and 0 in x.layout.shape and 0 not in self.known(space):
                raise IndexError("an index is out of range: its tensor is empty")
            if 0 in x.layout.shape:  # it has no address, and is only reduced away
                x = x._replace(kind=NUMBER, home=Bits(0), offset=0)
            inputs[i] = self._stored(x) if count else x
        plain = [x for x, count in zip(inputs, indexed, strict=True) if not count]
        result = target or self._new(node.dtype, shape, *plain)
        self._permit_overwriting(result, plain, *compress(inputs, indexed))
        sources = tuple(Source(x.kind, x.layout, n) for x, n in zip(inputs, indexed, strict=True))
        sweep = Sweep(formula, self.known(space), reduced, result.layout, sources)
        self._launch(sweep, result, *inputs)
        return result

    def _look_up(self, table: Tensor, indices: Tensor, result: Tensor) -> Tensor:
        indices, (dtype, shape, *_) = self._stored(indices), result.layout
        formula = Term("read", indices.layout.dtype, (0,)), Term("gather", dtype, (1, 0))
        sources = Source(MEMORY, indices.layout), Source(PACKED, table.layout, 1)
        self._launch(Sweep(formula, shape, (), result.layout, sources), result, indices, table)
        return result

    def _scan(self, body: Any, inputs: list[Tensor], history: Tensor) -> Tensor:
        states, count, length, *_ = history.layout.shape
        for i, start in enumerate(inputs[:states]):
            self.copy(start, self._part(history, start.layout.shape, [(0, i, 1), (2, 0, 1)]))
        if length == 1:
            return history
        others, each = [self._stored(x) for x in inputs[states:]], len(body.inputs) - states
        lanes = [
            [
                *(_at(history, i, lane, 0) for i in range(states)),
                *(
                    _at(x, 0) if x.kind == MEMORY and x.layout.shape[2:] else (x, 0)
                    for x in others[lane * each :][:each]
                ),
                *(_at(history, i, lane, 1) for i in range(states)),
            ]
            for lane in range(count)
        ]
        layouts = tuple(tuple(x.layout for x, _ in lane) for lane in lanes)
        paces = tuple(tuple(pace for _, pace in lane) for lane in lanes)
        self._launch(
            Scan(body, length - 1, layouts, paces), *(x for lane in lanes for x, _ in lane)
        )
        return history

    def _contraction(
        self, node: Node, shape: tuple[int, ...], inputs: list[Tensor], target: Tensor | None
    ) -> Tensor:
        settings, precision, expression = node.options
        settings, kind = tuple(map(self.known, settings)), node.operation
        # Attention's and a grouped product's further inputs are operands, and no epilogue's.
        names = {"attention": ("v", "mask"), "grouped": ("which",)}.get(kind, ())[: len(inputs) - 2]
        a, b, *rest = [
            x if x.kind == NUMBER and i > 1 and not names else self._stored(x)
            for i, x in enumerate(inputs)
        ]
        operation: Operation = MATMUL
        order = tuple(range(len(shape)))
        if kind == "attention":
            operation = attending(*settings, 0.0)
            target = target or self._new(node.dtype, shape, a)
        elif kind == "grouped":
            operation = grouping("grouped_matmul", len(rest[0].layout.shape))
        elif kind == "convolution":  # whose kernels are fastest with channels last
            axes, order = len(shape) - 2, (0, *order[2:], 1)
            operation = convolution(axes, *settings, ("NCW", "NCHW")[axes - 1], 0, f"conv{axes}d")
        result = target or self._buffer(_ordered(node.dtype, shape, order))
        self._permit_overwriting(result, [] if names else rest, a, b)
        forms = [_form(x.kind, x.layout) for x in (a, b, result, *rest)]
        options = (
            None,
            None,
            precision,
            expression,
            tuple(forms[3:]),
            names or ("input",) * len(rest),
        )
        self._launch(Request(operation, *forms[:3], *options), a, b, result, *rest)  # type: ignore[call-arg]
        return result


def _at(x: Tensor, *indices: int) -> tuple[Tensor, int]:
    """With its first axes indexed; and the stride of the last of those."""
    (dtype, shape, strides, _), n = x.layout, len(indices)
    offset = x.offset + sum(map(operator.mul, indices, strides))
    return Tensor(x.kind, Layout(dtype, shape[n:], strides[n:]), x.home, offset), strides[n - 1]


_ordered = lru_cache(4096)(Layout.ordered)


def _number(value: Any, dtype: DType) -> Tensor:
    """Rounded to its type, and then passed as a float64 or an int64."""
    return Tensor(NUMBER, Layout(dtype, (), ()), Bits(_bits(repr(value), value, dtype)))


@lru_cache(1024)
def _bits(_: str, value: Any, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        rounded = np.array(value).astype(dtype.to_numpy())
    if dtype.is_float:
        return int(struct.unpack("q", struct.pack("d", float(rounded)))[0])
    return int(rounded.astype(np.int64))


@lru_cache(4096)
def _form(kind: str, layout: Any) -> Any:
    if kind == PACKED:
        return layout
    if kind == NUMBER:
        return SCALARS, FLOAT64 if layout.dtype.is_float else INT64, (), ()
    return NUMPY, layout.dtype.to_numpy(), layout.shape, layout.strides
