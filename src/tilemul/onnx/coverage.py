"""`summary`: what became of each of a model's weights."""

import math
from collections import Counter

from ..graph.nodes import Node
from ..report.coverage import Coverage
from .running import Runner


class Summary(Coverage):
    """`swapped` has each packed layer's format, and `left` each other node that reads a matrix of
    the file's. `covered` is the share of the constants' values that are packed. `fallbacks` counts
    the operators that ONNX's reference runs, of those that are known so far."""

    part, runner = "node", "ONNX's reference"

    def __init__(self, runner: Runner) -> None:
        constants, self.swapped, self.left = runner.model.constants, {}, {}
        for op in runner.model.operators:
            for x in (constants[name] for name in op.reads if name in constants):
                if type(x) is Node:
                    self.swapped[op.name] = x.options.format or x.options.dtype
                elif x.squeeze().ndim > 1:
                    self.left[op.name] = f"{op.kind} reads it as it is"
        self.fallbacks = dict(Counter(op.kind for op in list(runner.fallbacks)))
        sizes = [(math.prod(x.shape), type(x) is Node) for x in constants.values()]
        self.covered = sum(n for n, packed in sizes if packed) / max(sum(n for n, _ in sizes), 1)
