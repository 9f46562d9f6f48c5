"""A stage: the native program between two operators that PyTorch has to run."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, NamedTuple

import sympy
import torch

from ...core.dtypes import DTYPES, DType
from ...core.layout import Layout
from ...cpu import host
from ...graph.executable import Executable
from ...graph.nodes import Node, Shape
from ...graph.plan import Plan
from ...interop.torch import TORCH
from .. import operators

_MOST_PLANS = 512
TYPES: dict[Any, DType] = {
    getattr(torch, name): DTYPES[name]
    for name in "float64 float32 bfloat16 float16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
}
_address = torch.Tensor.data_ptr
# A caller sets this, to a dictionary of its own, while no weight and no tensor's form can change.
unchanged: ContextVar[dict[Any, Any] | None] = ContextVar("unchanged", default=None)


class Outdated(Exception):
    """A tensor is not as it was captured. Dynamo does not look at every parameter on each call."""


class Result(NamedTuple):
    node: Node
    strides: Shape | None  # PyTorch's; or None if only another stage reads it


@lru_cache(4096, typed=True)
def evaluated(expression: Any, symbols: tuple[Any, ...], *numbers: Any) -> Any:
    value = expression.xreplace(dict(zip(symbols, map(sympy.sympify, numbers), strict=True)))
    return int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)


class Stage:
    """Is called with a number for each symbol, its plain tensors, and its packed weights."""

    __name__ = "stage"

    def __init__(
        self,
        symbols: tuple[Any, ...],
        inputs: Sequence[Node],
        results: Sequence[Result],
        writes: Sequence[Node],
    ) -> None:
        self.symbols, self.results = symbols, results
        self.executable = Executable(inputs, [*(x.node for x in results), *writes])
        self.prepared = lru_cache(_MOST_PLANS)(self._prepare)

    def __call__(self, numbers: tuple[Any, ...], tensors: list[Any], weights: list[Any]) -> Any:
        memo = unchanged.get()
        if memo is None or not (bound := memo.get((self, numbers))):
            bound = self._bind(numbers, tensors, weights)
            if memo is not None:
                memo[self, numbers] = bound
        plan, makers, packed, storages = bound
        results = [make() for make in makers]
        data = [*map(_address, tensors), *storages, *map(_address, results)]
        plan.run(data, lambda slot: packed[slot - len(tensors)])
        return results

    def _bind(self, numbers: tuple[Any, ...], tensors: list[Any], weights: list[Any]) -> Any:
        try:
            packed = [x.held.settle() for x in weights]
            kinds, storages = _Kinds([x._kind for x in packed]), [x._storage for x in packed]
        except AttributeError:
            raise Outdated from None
        forms = tuple([(x.shape, x.stride(), x.dtype, x.is_cpu) for x in tensors])
        prepared = self.prepared(
            numbers, forms, kinds, operators.threads(), host.isa().name, os.getpid()
        )
        return *prepared, packed, storages

    def _prepare(
        self, numbers: tuple[Any, ...], forms: Any, kinds: "_Kinds", threads: int, *_: Any
    ) -> tuple[Plan, list[Any]]:
        def value_of(size: Any) -> Any:
            return size if type(size) is int else evaluated(size, self.symbols, *numbers)

        layouts = [_layout(*form) for form in forms]
        found: list[Any] = [(x.shape, x.dtype) for x in layouts]
        found += [(x.weights.shape, None) for x in kinds.each]
        for node, (shape, dtype) in zip(self.executable.inputs, found, strict=True):
            if tuple(map(value_of, node.shape)) != shape or dtype not in (None, node.dtype):
                raise Outdated
        if not all(x.device.is_host for x in kinds.each):
            raise Outdated
        outputs, makers = [], []
        for node, strides in self.results:
            shape, dtype = tuple(map(value_of, node.shape)), getattr(torch, node.dtype.name)
            steps = (
                Layout.contiguous(DTYPES["uint8"], shape).strides if strides is None else strides
            )
            steps = tuple(map(value_of, steps))
            outputs.append(_layout(shape, steps, dtype, True))
            makers.append(partial(torch.empty_strided, shape, steps, dtype=dtype, device="cpu"))
        lower = partial(self.executable.lowered, value_of, [*layouts, *kinds.each], outputs)
        return Plan(lower, threads, TORCH.openmp_user()), makers


class _Kinds:
    """How some weights are packed. It compares them by identity, which is far quicker."""

    def __init__(self, each: list[Any]) -> None:
        self.each, self._key = each, tuple(map(id, each))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return bool(self._key == other._key)


@lru_cache(4096)
def _layout(shape: Any, strides: tuple[int, ...], dtype: Any, is_cpu: bool) -> Layout:
    if not is_cpu or dtype not in TYPES:
        raise Outdated
    return Layout(TYPES[dtype], tuple(shape), tuple(step * dtype.itemsize for step in strides))
