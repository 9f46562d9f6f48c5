"""A request that has been checked and planned, and can be run on any data of its form."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..core.layout import Layout, share_memory
from ..core.problem import RESULT, Matrices, Problem
from ..core.tensors import address_of
from ..cpu import isa, plan, runtime
from ..cpu.specs import SHORTCUT_TENSORS
from .statement import Request, state

_MAX_PLANS = 4096


class Call:
    """Its methods take `data` in the problem's order: a, b, the result, the epilogue's inputs."""

    def __init__(self, request: Request, threads: int) -> None:
        self.request, self.threads, self.library = request, threads, request.a[0]
        self.problem, self.result, self.layouts = state(request)
        self.placed = self.layouts[RESULT]
        self.record = None if 0 in self.placed.shape else self._planned(self.problem)
        if request.out is None:
            self.allocate = self.library.allocator(self.result)

    def run(self, *data: Any) -> None:
        if self.record and runtime.launch(self.record, *data):
            raise self._overflow()

    def run_into(self, a: Any, b: Any, out: Any, *inputs: Any) -> None:
        """Writes the caller's own tensor, by way of a new one if that overlaps an input."""
        target = address_of(out) + (self.request.store[1] if self.request.store else 0)
        if not self._overlaps(target, (a, b, out, *inputs)):
            self.run(a, b, target, *inputs)
            return
        temporary = np.empty(self.placed.shape, f"V{self.placed.dtype.size}")
        if runtime.launch(self._record_for_temporary, a, b, temporary, *inputs):
            raise self._overflow()
        np.copyto(self.placed.raw(target), temporary)

    def offer_shortcut(self, *arguments: Any) -> None:
        """Lets `runtime.repeat` serve these arguments from now on, if it can read them."""
        if not self.record or self.problem.types.checked:
            return
        key = runtime.signature(*arguments)
        if key is None or key in runtime.shortcuts:
            return
        reaches = iter(self._reaches)
        facts: list[int] = []
        for i, argument in enumerate(arguments[:SHORTCUT_TENSORS]):
            facts += next(reaches) if argument is not None or i == RESULT else (0, 0, 0)
        facts += [len(self.result.shape), *self.result.shape]
        # The key holds these objects' addresses, which nothing else may come to have.
        named = [x.dtype if type(x) is np.ndarray else x for x in arguments]
        if len(runtime.shortcuts) >= _MAX_PLANS:
            runtime.shortcuts.clear()
        dtype = self.result.dtype.to_numpy()
        runtime.shortcuts[key] = (self.record, dtype, runtime.words(facts), *named)
        if self.threads != runtime.get_num_threads():  # changed during the call
            runtime.shortcuts.pop(key, None)

    def _planned(self, problem: Problem) -> bytes:
        chosen = plan.plan(isa.host(), problem, self.threads)
        return plan.load(chosen, self.library.openmp_user())

    @cached_property
    def _record_for_temporary(self) -> bytes:
        tensors, (dtype, shape, _, swapped) = list(self.problem.tensors), self.placed
        tensors[RESULT] = Matrices.of(Layout.contiguous(dtype, shape, swapped))
        return self._planned(self.problem._replace(tensors=tuple(tensors)))

    @cached_property
    def _reaches(self) -> list[tuple[int, int, bool]]:
        """Each tensor's extent, and whether it may be the result's very memory.

        An input that lies as the result does is read, element for element, before it is written.
        """
        lying = self.placed.dtype.size, self.placed.strides
        reaches = []
        for i, (tensor, layout) in enumerate(zip(self.problem.tensors, self.layouts, strict=True)):
            private = tensor.by_value or (i == 1 and self.problem.packing)
            same = i >= RESULT and (layout.dtype.size, layout.strides) == lying
            reaches.append((0, 0, False) if private else (*layout.extent, same))
        return reaches

    def _overlaps(self, target: int, data: tuple[Any, ...]) -> bool:
        first, end, _ = self._reaches[RESULT]
        for i, (low, high, may_be_it) in enumerate(self._reaches):
            if i == RESULT or low == high:
                continue
            address = address_of(data[i])
            apart = address + low >= target + end or target + first >= address + high
            if apart or (may_be_it and address == target):
                continue
            if share_memory(self.layouts[i].raw(address), self.placed.raw(target)):
                return True
        return False

    def _overflow(self) -> OverflowError:
        name = self.result.dtype.name
        return OverflowError(f"the result does not fit in {name}; choose a wider out_dtype")


@lru_cache(_MAX_PLANS)
def planned(threads: int, *request: Any) -> Call:
    """The call for a `Request`'s fields."""
    return Call(Request(*request), threads)


runtime.on_thread_change.append(planned.cache_clear)
