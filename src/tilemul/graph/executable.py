"""A graph that is ready to run: fused once, and lowered for each set of sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core.formula import MEMORY, PACKED
from ..core.layout import Layout
from . import fusion, heads, passes, sections
from .lowering import Launch, Lowering, Tensor
from .memory import place
from .nodes import Node, Size, in_order
from .sections import Moves

PASSES = (
    passes.fold_constants,
    passes.avoid_copies,
    passes.find_gelu,
    passes.find_attention,
    heads.read_keys_in_place,
    heads.find_causality,
    passes.expand_softmax,
    passes.share_repeats,
    fusion.fuse_epilogues,
    fusion.fuse_formulas,
)


class Lowered(NamedTuple):
    sections: list[tuple[list[Launch], Moves]]  # alike ones share their list
    arena: int  # bytes
    slots: int  # that the caller fills: the inputs, and then the outputs

    @property
    def launches(self) -> list[Launch]:
        return [
            Launch(job, tuple(x._replace(home=moves.get(x.home, x.home)) for x in tensors))
            for launches, moves in self.sections
            for job, tensors in launches
        ]


class Executable:
    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        for rewrite in PASSES:
            outputs = rewrite(outputs)
        self.inputs, self.outputs = inputs, outputs
        self.order = [x for x in in_order(outputs) if x.operation != "input"]
        self._sections = sections.cut(self.order, outputs)

    def lowered(
        self, value_of: Callable[[Size], Any], inputs: Sequence[Any], outputs: Sequence[Layout]
    ) -> Lowered:
        """Each input has a `Layout`, or the `Packing` of its weights. Scatters in place are the
        last outputs, and have no layout of their own."""
        places = [
            Tensor(MEMORY if type(x) is Layout else PACKED, x, i)
            for i, x in enumerate((*inputs, *outputs))
        ]
        lowering = Lowering(value_of, dict(zip(self.inputs, places, strict=False)))
        results = list(zip(self.outputs, places[len(inputs) :], strict=False))
        found = sections.lower(lowering, self._sections, dict(results))
        start = len(lowering.launches)
        for node, target in results:
            if lowering.tensors[node] != target:
                lowering.copy(lowering.tensors[node], target)
        found.append((lowering.launches[start:], {}))
        for buffer in lowering.buffers:
            if buffer.last == buffer.first:  # unread, but its launch may be merged with later ones
                buffer.last = len(lowering.launches)
        return Lowered(found, place(lowering.buffers), len(places))
