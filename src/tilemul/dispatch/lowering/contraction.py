"""A contraction as a batch of products, by strides alone."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ...core.axes import Dim
from ...core.dtypes import DType
from ...core.formats import Weights
from ...core.layout import Layout
from ...core.problem import RESULT, Matrices, Problem
from . import notation
from .operation import Lowering, Operation

_LONG_ENOUGH = 128  # rows or columns that repay packing the other operand again
_NARROW = 16  # rows or columns that do not fill a tile's vectors


class Contraction(Operation):
    def __init__(self, subscripts: str, name: str) -> None:
        self.name, self.subscripts, self.terms = name, subscripts, notation.parse(subscripts)
        a, b, result = map(set, self.terms)
        self.has_lone_labels = bool((a ^ b) - result)

    def lower(self, a: Layout, b: Layout, weights: Weights | None, *inputs: Layout) -> Lowering:
        return ContractionLowering(self, a, b, weights)

    def labels(self, a: tuple[int, ...], b: tuple[int, ...]) -> Sequence[Sequence[str]]:
        return notation.labels_of(self.terms, a, b)


contraction = lru_cache(1024)(Contraction)


class ContractionLowering(Lowering):
    """At first each of the result's labels is a batch axis. `completed` then makes rows of some of
    those that only a has, and columns of some that only b has, as the result's strides allow."""

    takes_stores = False

    def __init__(self, options: Contraction, a: Layout, b: Layout, weights: Weights | None) -> None:
        self.subscripts, self.a, self.b = options.subscripts, a, b
        *self.labels, self.result = notation.labels_of(options.terms, a.shape, b.shape)
        self.sizes: dict[str, int] = {}
        # For a and for b, the stride of each label along which it has more than one element.
        self.strides = [
            self._strides("a", a, self.labels[0]),
            self._strides("b", b, self.labels[1]),
        ]
        self.kept = [label for label in self.result if self.sizes[label] != 1]
        self.summed = self._in_order([x for x in self.sizes if x not in self.result])
        self.visible, self.batch = self._shape(self.result), self._shape(self.kept)
        self.m, self.k, self.n = 1, math.prod(self._shape(self.summed)), 1
        self.rows = [x for x in self.kept if x not in self.strides[1]]
        self.columns = [x for x in self.kept if x not in self.strides[0] and x not in self.rows]
        if weights:
            self._check_packed(weights)

    def _strides(self, name: str, layout: Layout, labels: list[str]) -> dict[str, int]:
        strides: dict[str, int] = {}
        own: dict[str, int] = {}
        for label, size, stride in zip(labels, layout.shape, layout.strides, strict=True):
            known = self.sizes.get(label, 1)
            called = "an axis of '...'" if label[1:] else repr(label)
            if own.setdefault(label, size) != size:
                raise ValueError(
                    f"{name} has the label {called} with sizes {own[label]} and {size}"
                )
            if 1 not in (size, known) and size != known:
                raise ValueError(f"{called} has size {known} in a and {size} in b")
            self.sizes[label] = known if size == 1 else size
            if size != 1:  # a repeated label walks the diagonal
                strides[label] = strides.get(label, 0) + stride
        return strides

    def _check_packed(self, weights: Weights) -> None:
        k, n = self.labels[1]
        spread = self._shape([k, n]) != weights[:2] or k not in self.summed or self.k != weights.k
        if weights.filter or spread or n not in self.result or n in self.strides[0]:
            raise TypeError(
                f"b is packed, so {self.subscripts!r} must sum over no label but b's first, "
                "and keep b's second, which a must not have"
            )

    def _shape(self, labels: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in labels)

    def _parts(self, labels: Iterable[str], side: int) -> list[tuple[int, int]]:
        return [(self.sizes[label], self.strides[side].get(label, 0)) for label in labels]

    def _as_in(self, labels: list[str], side: int) -> list[str]:
        return sorted(labels, key=lambda label: -abs(self.strides[side].get(label, math.inf)))

    def _in_order(self, labels: list[str]) -> list[str]:
        """As they lie in the larger operand, so that it is the one to be read in place."""
        return self._as_in(labels, int(self.b.nbytes > self.a.nbytes))

    def __str__(self) -> str:
        m, n = (math.prod(self._shape(labels)) for labels in (self.rows, self.columns))
        count = math.prod(self._shape(x for x in self.kept if x not in self.rows + self.columns))
        many = f"{count} of " * (count != 1)
        return f"{self.subscripts.replace(' ', '')}: {many}{m} x {self.k} x {n}"

    def viewed(self, layout: Layout) -> Layout:
        strides = [x for x, size in zip(layout.strides, self.visible, strict=True) if size != 1]
        return layout._replace(shape=self.full, strides=(*strides, 0, 0))

    def new_result(self, dtype: DType) -> Layout:
        """Contiguous, unless that would break the rows or columns into short runs, or go against
        an operand's own order."""
        plain = super().new_result(dtype)
        stored = [Matrices.of(self.viewed(plain))]

        def is_whole(labels: list[str], side: int) -> bool:
            run = self._run(labels, stored)
            is_long = len(run) == len(labels) or math.prod(self._shape(run)) >= _LONG_ENOUGH
            ends = {*self._as_in(labels, side)[-1:], *set(self.kept[-1:]).intersection(labels)}
            return is_long and ends <= set(run[-1:])

        larger = self.strides[self.b.nbytes > self.a.nbytes]
        reuse = math.prod(self._shape(label for label in self.kept if label not in larger))
        innermost = self._in_order(list(larger))[-1:]
        if reuse < _NARROW and (self.k < _NARROW or set(innermost) <= set(self.kept)):
            return self._laid_out(dtype, self._in_order(self.kept))  # so both pass as streams
        sides = self._as_in(self.rows, 0), self._as_in(self.columns, 1)
        m, n = (math.prod(self._shape(labels)) for labels in sides)
        is_narrow = n < min(m, _NARROW)
        inner = sides[0] if is_narrow else sides[1] + sides[0] * (m >= _NARROW)
        if m * n == 1 or (self.kept[-1] in inner and all(map(is_whole, sides, (0, 1)))):
            return plain
        return self._laid_out(dtype, sides[is_narrow] + sides[not is_narrow])

    def _laid_out(self, dtype: DType, inner: list[str]) -> Layout:
        order = [x for x in self.result if x not in inner] + inner
        return Layout.ordered(dtype, self.visible, [self.result.index(x) for x in order])

    def _run(self, labels: list[str], stored: list[Matrices]) -> list[str]:
        """Labels that one stride walks in all those tensors: the result's innermost, if they fill
        vectors, or else the most elements' worth."""
        steps = dict(zip(self.kept, zip(*(x.batch for x in stored), strict=True), strict=True))
        dims = {label: Dim(self.sizes[label], steps[label]) for label in labels}
        runs: list[list[str]] = [[]]
        for label in sorted(labels, key=lambda x: -abs(steps[x][0])):
            if not (runs[-1] and dims[runs[-1][-1]].continues(dims[label])):
                runs.append([])
            runs[-1].append(label)
        is_wide = math.prod(self._shape(runs[-1])) >= _NARROW
        if is_wide and steps[runs[-1][-1]][0] == stored[0].dtype.size:
            return runs[-1]
        return max(reversed(runs), key=lambda run: math.prod(self._shape(run)))

    def operands(self) -> tuple[Matrices, Matrices]:
        return self._operands(self.kept, [], [])

    def _operands(
        self, batch: list[str], rows: list[str], columns: list[str]
    ) -> tuple[Matrices, Matrices]:
        def operand(layout: Layout, side: int, down: list[str], across: list[str]) -> Matrices:
            steps = tuple(stride for _, stride in self._parts(batch, side))
            parts = self._parts(down, side), self._parts(across, side)
            return Matrices.folding(layout.dtype, layout.byte_swapped, steps, *parts)

        return operand(self.a, 0, rows, self.summed), operand(self.b, 1, self.summed, columns)

    def completed(self, problem: Problem, names: tuple[str, ...]) -> Problem:
        stored = list(problem.tensors[RESULT:])
        rows, columns = self._run(self.rows, stored), self._run(self.columns, stored)
        batch = [label for label in self.kept if label not in rows + columns]

        def placed(tensor: Matrices) -> Matrices:
            steps = dict(zip(self.kept, tensor.batch, strict=True))
            row, column = (steps[labels[-1]] if labels else 0 for labels in (rows, columns))
            return tensor._replace(batch=tuple(steps[x] for x in batch), row=row, column=column)

        return problem._replace(
            batch=self._shape(batch),
            m=math.prod(self._shape(rows)),
            n=math.prod(self._shape(columns)),
            tensors=(*self._operands(batch, rows, columns), *map(placed, stored)),
        )

    def lone_labels(self, side: int) -> list[str]:
        """The summed labels that only this operand has, if summing them first saves much work."""
        lone = [
            x for x in self.summed if x in self.strides[side] and x not in self.strides[1 - side]
        ]
        others = math.prod(
            self._shape(x for x in self.strides[1 - side] if x not in self.strides[side])
        )
        return lone if others > 4 and math.prod(self._shape(lone)) > 1 else []
