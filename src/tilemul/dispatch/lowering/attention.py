"""Checking attention's heads, depths and mask, and stating them as a problem."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from ...core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from ...core.expression import Expression
from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import Attention, Problem
from ...core.promotion import Arithmetic
from ...interop.tensors import read
from ..tracing import Recording
from . import notation
from .operation import Lowering, Operation

_TYPES = FLOAT64, FLOAT32, BFLOAT16, FLOAT16


class Attending(Operation):
    name, operands = "attention", ("q", "k")

    def __init__(self, causal: bool, window: int, scale: float | None, softcap: float) -> None:
        self.causal, self.window, self.scale, self.softcap = causal, window, scale, softcap

    @staticmethod
    def record(v: Any, mask: Any, *_: Any) -> Recording:
        names = ("v", "mask")[: 1 + (mask is not None)]
        return Recording(Expression(), names, *zip(*map(read, (v, mask), names), strict=True))

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        if weights:
            raise TypeError("k is packed, and attention takes plain tensors")
        return _AttentionLowering(self, a, b, inputs[0])

    def labels(self, a: tuple[int, ...], b: tuple[int, ...]) -> Sequence[Sequence[str]]:
        return notation.labels_of((".md", ".nd", ".me"), a, b)

    def input_labels(self, name: str, ndim: int, result: Sequence[str]) -> Sequence[str]:
        return [*result[:-2], *("ne" if name == "v" else "mn")][len(result) - ndim :]


attending = lru_cache(256)(Attending)


class _AttentionLowering(Lowering):
    takes_stores = has_epilogue = False

    def __init__(self, options: Attending, q: Layout, k: Layout, v: Layout) -> None:
        for name, x in (("q", q), ("k", k), ("v", v)):
            if len(x.shape) < 2:
                raise ValueError(
                    f"{name} has shape {x.shape}, and needs an axis of tokens and one of depth"
                )
            if x.dtype not in _TYPES:
                raise TypeError(
                    f"{name} is {x.dtype.name}; use {', '.join(x.name for x in _TYPES)}"
                )
            if x.dtype.size > q.dtype.size:
                raise TypeError(f"{name} is {x.dtype.name}, which is wider than q's {q.dtype.name}")
        (heads, self.m, self.k), (groups, self.keys, depth), (*rest, self.n) = (
            (1, *x.shape)[-3:] for x in (q, k, v)
        )
        leads, axes = [x.shape[:-3] for x in (q, k, v)], max(len(x.shape) for x in (q, k, v))
        cause = ""
        if depth != self.k:
            cause = f"the depth is {self.k} in q and {depth} in k"
        elif rest != [groups, self.keys]:
            cause = f"k has {groups} heads of {self.keys} keys, and v has {rest[0]} of {rest[1]}"
        elif heads % groups if groups else heads:
            cause = f"{groups} heads of keys do not divide {heads} of queries"
        elif any(
            len(set(sizes) - {1}) > 1
            for sizes in zip_longest(*(x[::-1] for x in leads), fillvalue=1)
        ):
            cause = "their batches do not broadcast"
        if cause:
            raise ValueError(
                f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}: {cause}"
            )
        self.options = options
        self.lead = leads[0] if leads[0] == leads[1] == leads[2] else np.broadcast_shapes(*leads)
        self.batch = (*self.lead, groups, heads // (groups or 1))
        self.visible = (*self.lead, heads, self.m, self.n)[-axes:]
        self.a = self._by_head(q, heads, self.m, self.k)
        *batch, row, column = (b := self._by_head(k, groups, self.keys, depth)).strides
        self.b = Layout(
            b.dtype, (*self.batch, depth, self.keys), (*batch, column, row), b.byte_swapped
        )

    def __str__(self) -> str:
        count, group = math.prod(self.batch), self.batch[-1]
        notes = f", {group} heads to a key" * (group > 1) + ", causal" * self.options.causal
        return f"{f'{count} of ' * (count != 1)}{self.m} x {self.keys}, depth {self.k}{notes}"

    def _by_head(self, x: Layout, heads: int, rows: int, columns: int) -> Layout:
        """With an axis for the heads of keys, and one for the heads of queries that share each."""
        spread = x.broadcast_to((*self.lead, heads, rows, columns))
        assert spread
        (*outer, head, row, column), (groups, group) = spread.strides, self.batch[-2:]
        split = (head, 0) if heads == groups else (head * group, head)
        return Layout(
            x.dtype, (*self.batch, rows, columns), (*outer, *split, row, column), x.byte_swapped
        )

    def viewed(self, layout: Layout) -> Layout:
        return self._by_head(layout, math.prod(self.batch[-2:]), self.m, self.n)

    def new_result(self, dtype: DType) -> Layout:
        """As in PyTorch, queries whose heads lie within their tokens give such a result."""
        head, axes = self.a.strides[-4] or self.a.strides[-3], list(range(len(self.visible)))
        if 0 < head < self.a.strides[-2]:
            axes[-3:-1] = axes[-2], axes[-3]
        return Layout.ordered(dtype, self.visible, axes)

    def placed(self, layout: Layout, name: str) -> Layout:
        if name == "v":
            return self._by_head(layout, self.batch[-2], self.keys, self.n)
        if layout.dtype not in (BOOL, *_TYPES):
            raise TypeError(f"mask is {layout.dtype.name}; use bool to hide keys, or floats to add")
        if not layout.broadcast_to(scores := (*self.visible[:-1], self.keys)):
            raise ValueError(
                f"mask has shape {layout.shape}, which does not broadcast to the scores' {scores}"
            )
        return self._by_head(layout, math.prod(self.batch[-2:]), self.m, self.keys)

    def arithmetic(
        self,
        expression: Expression,
        inputs: tuple[DType, ...],
        asked: DType | None,
        formatted: bool,
    ) -> Arithmetic:
        if asked not in (None, *_TYPES):
            raise TypeError(f"out is {asked.name}; use {', '.join(x.name for x in _TYPES)}")
        acc = FLOAT64 if self.a.dtype == FLOAT64 else FLOAT32
        return Arithmetic(acc, acc, asked or self.a.dtype)

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        options = self.options
        scale = max(self.k, 1) ** -0.5 if options.scale is None else options.scale
        limits = np.finfo(problem.types.acc.name)
        for name, value, least in (("scale", scale, 0), ("softcap", options.softcap, limits.tiny)):
            if value and not float(least) <= abs(value) <= float(limits.max):
                raise ValueError(f"{name} is {value}, outside the range of {limits.dtype} scores")
        return problem._replace(
            attention=Attention(self.keys, options.causal, options.window, scale, options.softcap)
        )
