"""`grouped_matmul` as a batch of M products of T rows, whose last input names each row's matrix."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...core.dtypes import DType
from ...core.expression import Expression
from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import Problem, Routing
from ...core.promotion import Arithmetic
from ...interop.tensors import address_of
from .operation import Lowering, Operation


class Grouping(Operation):
    operands, takes_stacks = ("a", "stack"), True

    def __init__(self, name: str, axes: int) -> None:
        """`axes` are those of the indices."""
        self.name, self.axes = name, axes

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        if len(b.shape) != 3:
            shape = weights.shape if weights else b.shape
            kind = "is a packed filter" if weights and weights.filter else f"has shape {shape}"
            raise ValueError(f"stack {kind}, and must be matrices (E, K, N)")
        return _GroupedLowering(a, b, inputs[-1])

    def labels(self, a: tuple[int, ...], b: tuple[int, ...]) -> Sequence[Sequence[str]]:
        return "mtk" if len(a) == 3 else "mk", "ekn", "mtn" if self.axes == 2 else "mn"

    def input_labels(self, name: str, ndim: int, result: Sequence[str]) -> Sequence[str]:
        return result[:ndim] if name == "which" else super().input_labels(name, ndim, result)


grouping = lru_cache(16)(Grouping)


class _GroupedLowering(Lowering):
    takes_stores = False

    def __init__(self, a: Layout, b: Layout, which: Layout) -> None:
        if which.dtype.kind not in "iu":
            raise TypeError(f"which must be integers, not {which.dtype.name}")
        if len(which.shape) not in (1, 2):
            raise ValueError(f"which has shape {which.shape}, and must be (M,) or (M, T)")
        if a.shape[:-1] not in (which.shape, which.shape[:1]):
            raise ValueError(
                f"a has shape {a.shape} and which has shape {which.shape}: "
                "a must be (M, K), or (M, T, K) with a row for each index"
            )
        self.b, self.which, (self.count, self.k, self.n) = b, which, b.shape
        if a.shape[-1] != self.k:
            raise ValueError(
                f"a has shape {a.shape} and stack has shape {b.shape}: "
                f"K is {a.shape[-1]} in a and {self.k} in stack"
            )
        self.batch, self.m = which.shape[:1], (*which.shape, 1)[1]
        self.a, self.visible = self.viewed(a), (*which.shape, self.n)

    def __str__(self) -> str:
        return f"{self.batch[0]} x {self.k} x {self.n}, {self.m} of {self.count} matrices"

    def viewed(self, layout: Layout) -> Layout:
        item, row, column = (
            layout.strides if layout.shape[2:] else (layout.strides[0], 0, layout.strides[1])
        )
        shape = *self.batch, self.m, layout.shape[-1]
        return layout._replace(shape=shape, strides=(item, row, column))

    def placed(self, layout: Layout, name: str) -> Layout:
        if name == "which":
            layout = layout._replace(shape=(*layout.shape, 1), strides=(*layout.strides, 0))
        return super().placed(layout, name)

    def arithmetic(
        self,
        expression: Expression,
        inputs: tuple[DType, ...],
        asked: DType | None,
        formatted: bool,
    ) -> Arithmetic:
        return super().arithmetic(expression, inputs[:-1], asked, formatted)

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        stride = problem.packing.nbytes // self.count if problem.packing else self.b.strides[0]
        return problem._replace(routing=Routing(self.count, stride))

    def check(self, data: Sequence[Any]) -> None:
        dtype = self.which.dtype.to_numpy().newbyteorder("S" if self.which.byte_swapped else "=")
        which = self.which.raw(address_of(data[-1])).view(dtype)
        for place in np.argwhere((which < 0) | (which >= self.count))[:1].tolist():
            raise IndexError(
                f"which{place} is {which[*place]}, and the stack has {self.count} matrices"
            )
