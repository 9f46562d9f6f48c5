"""An operation, and the lowering that it gives for one call's operands."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ...core.dtypes import DType
from ...core.expression import Expression
from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import Matrices, Problem
from ...core.promotion import Arithmetic, arithmetic
from ..tracing import record


class Lowering(ABC):
    """How one call's tensors map onto a batch of (M, K) by (K, N) products."""

    batch: tuple[int, ...]
    m: int
    k: int
    n: int
    a: Layout  # over the memory that is read; by default as (*batch, rows, columns)
    b: Layout
    visible: tuple[int, ...]  # the result's shape, as the caller sees it
    takes_stores = True
    has_epilogue = True  # whether each input is read only at the place that is being written

    def __str__(self) -> str:
        count = math.prod(self.batch)
        return f"{f'{count} of ' if count != 1 else ''}{self.m} x {self.k} x {self.n}"

    @property
    def full(self) -> tuple[int, ...]:
        return (*self.batch, self.m, self.n)

    @abstractmethod
    def viewed(self, layout: Layout) -> Layout:
        """From the visible shape to the full one."""

    def contiguous_result(self, dtype: DType) -> Layout:
        return Layout.contiguous(dtype, self.visible)

    def new_result(self, dtype: DType) -> Layout:
        return self.contiguous_result(dtype)

    def spread(self, layout: Layout, name: str) -> Layout | None:
        """One of the epilogue's inputs in the visible shape, if it can have that."""
        return layout.broadcast_to(self.visible)

    def placed(self, layout: Layout, name: str) -> Layout:
        """An input as (*batch, rows, columns)."""
        if not (spread := self.spread(layout, name)):
            raise ValueError(
                f"{name} has shape {layout.shape}, which does not broadcast "
                f"to the result's {self.visible}"
            )
        return self.viewed(spread)

    def arithmetic(
        self,
        expression: Expression,
        inputs: tuple[DType, ...],
        asked: DType | None,
        formatted: bool,
    ) -> Arithmetic:
        return arithmetic(self.a.dtype, self.b.dtype, self.k, expression, inputs, asked, formatted)

    def operands(self) -> tuple[Matrices, Matrices]:
        return Matrices.of(self.a), Matrices.of(self.b)

    def check(self, data: Sequence[Any]) -> None:
        """Raises the error for values that a launch has refused, unless that was an overflow."""
        return

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        """With whatever this operation adds to a plain product. `names` are the inputs'."""
        return problem


class Operation(ABC):
    """A public function with its own options. Equal ones should be one object, to share plans."""

    name: str  # empty for a product that only serves another call
    operands = ("a", "b")
    takes_stacks = False
    record = staticmethod(record)  # its inputs, from `scale`, `bias`, `residual` and so on

    @abstractmethod
    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        """Raises ValueError if the operands do not fit. `weights` describe `b`, if it is packed."""

    @abstractmethod
    def labels(self, a: tuple[int, ...], b: tuple[int, ...]) -> Sequence[Sequence[str]]:
        """For a, b and the result, a label for each axis. Axes that meet have the same one."""

    def input_labels(self, name: str, ndim: int, result: Sequence[str]) -> Sequence[str]:
        return result[len(result) - ndim :]
