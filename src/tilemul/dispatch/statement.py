"""Checking a call's arguments against each other, and stating them as a problem."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, cast

from ..core import stores
from ..core.layout import Layout
from ..core.problem import RESULT, Matrices, Problem
from ..interop.library import SCALARS, Form
from ..interop.tensors import layout_of
from .lowering.operation import Lowering, Operation
from .request import Request, read_request

MAX_AXES = 64  # as in NumPy
_MAX_BYTES = 1 << 62


class Statement(NamedTuple):
    problem: Problem
    plain: Problem  # before the lowering completed it, with the tensors as `layouts` has them
    lowering: Lowering
    result: Layout  # as the caller sees it
    layouts: tuple[Layout, ...]  # of the problem's tensors, as (*batch, rows, columns)

    @property
    def traffic(self) -> list[int]:
        """The bytes of each tensor, which must be read or written at least once."""
        sizes = [layout.nbytes for layout in self.layouts]
        if self.problem.packing:
            sizes[1] = self.problem.packing.nbytes
        if routing := self.problem.routing:
            reached = routing.reached(self.problem.matrices, self.problem.m)
            sizes[1] = round(sizes[1] * reached / (routing.matrices or 1))
        if selection := self.problem.selection:
            sizes[RESULT], read = 0, selection.chosen * self.problem.m
            sizes[1] = sizes[1] * read // self.problem.n if 0 < read < self.problem.n else sizes[1]
        return sizes


def state(request: Request) -> Statement:
    (a_name, b_name), packing = request.operation.operands, request.packing
    a, weights = layout_of(request.a, a_name), packing.weights if packing else None
    if weights and weights.stack and not request.operation.takes_stacks:
        raise TypeError(
            f"{b_name} is a stack, for grouped_matmul; {b_name}[i] is one of its matrices"
        )
    if weights:
        shape = *weights.stack, weights.k, weights.n
        b = Layout(weights.dtype, shape, (0,) * len(shape))
    else:
        b = layout_of(cast(Form, request.b), b_name)
    if (axes := max(len(a.shape), len(b.shape))) > MAX_AXES:
        raise ValueError(f"an operand has {axes} axes, and the limit is {MAX_AXES}")
    inputs = [layout_of(*named) for named in zip(request.inputs, request.names, strict=True)]
    lowering = request.operation.lower(a, b, weights, *inputs)
    if len(lowering.visible) > MAX_AXES:
        raise ValueError(
            f"the result has {len(lowering.visible)} axes, and the limit is {MAX_AXES}"
        )
    out = request.out and layout_of(request.out, "out")
    if out and request.out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {request.out_dtype.name}, but out is {out.dtype.name}")

    asked, formatted = out.dtype if out else request.out_dtype, bool(weights and weights.formatted)
    types = lowering.arithmetic(
        request.expression, tuple(x.dtype for x in inputs), asked, formatted
    )
    if request.expression.offset and (types.result.kind not in "iu" or types.result.size > 4):
        raise TypeError(
            f"out_zero_point needs an integer out_dtype of up to 32 bits, not {types.result.name}"
        )
    new = lowering.new_result if request.a[0].has_strides else lowering.contiguous_result
    result, full = out or new(types.result), lowering.full
    if request.store and not lowering.takes_stores:
        raise TypeError(f"out is an OutputStore, and {request.operation.name} takes a plain tensor")
    if request.store:
        placed = stores.place(*request.store, result, full)
    elif result.shape == lowering.visible:
        placed = lowering.viewed(result)
    else:
        raise ValueError(f"out has shape {result.shape}, and the result has {lowering.visible}")
    placed = placed.broadcast_to(full) or placed  # no stride on an axis of size 1
    if out and placed.repeats_elements():
        raise ValueError("out would have an element written twice: its strides overlap")
    if math.prod(filter(None, full)) * types.result.size > _MAX_BYTES:
        raise MemoryError(f"no memory for a result of shape {lowering.visible}")

    layouts = [lowering.a, lowering.b, placed, *map(lowering.placed, inputs, request.names)]
    by_value = [False] + [form[0] is SCALARS for form in request.inputs]
    tensors = (*lowering.operands(), *map(Matrices.of, layouts[RESULT:], by_value))
    spec = request.store and request.store[0]
    sizes = (lowering.batch, lowering.m, lowering.k, lowering.n)
    tile = spec[3:] if spec else (None, None)
    problem = Problem(*sizes, tensors, request.expression, types, packing, tile, request.precision)
    return Statement(
        lowering.completed(problem, request.names), problem, lowering, result, tuple(layouts)
    )


def stated(operation: Operation, *arguments: Any) -> Statement:
    """Checks a call, by `perform`'s arguments, and plans nothing."""
    return _stated(*read_request(operation, *arguments)[0])


@lru_cache(256)
def _stated(*request: Any) -> Statement:
    return state(Request(*request))
