"""A graph that is ready to run: fused once, and lowered for each set of sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core.formula import MEMORY, PACKED
from ..core.layout import Layout
from . import fusion, heads, passes
from .lowering import Launch, Lowering, Tensor
from .memory import place
from .nodes import Node, Size, in_order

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
    launches: list[Launch]
    arena: int  # bytes
    slots: int  # that the caller fills: the inputs, and then the outputs


class Executable:
    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        for rewrite in PASSES:
            outputs = rewrite(outputs)
        self.inputs, self.outputs = inputs, outputs
        self.order = [x for x in in_order(outputs) if x.operation != "input"]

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
        targets = dict(results)
        for node in self.order:
            lowering.add(node, targets.get(node))
        for node, target in results:
            if lowering.tensors[node] is not target:
                lowering.copy(lowering.tensors[node], target)
        return Lowered(lowering.launches, place(lowering.buffers), len(places))
