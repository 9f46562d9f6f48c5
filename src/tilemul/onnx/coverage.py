"""`summary`: what became of each of a model's weights."""

import math
from collections.abc import Mapping

import numpy as np

from ..report.coverage import Coverage
from .model import Model


class Summary(Coverage):
    """`swapped` has each packed layer's format, and `left` each other node that reads a matrix of
    the file's. `covered` is the share of the file's values that are packed. `fallbacks` counts the
    operators that ONNX's reference runs, of those that have been met."""

    part, runner = "node", "ONNX's reference"

    def __init__(self, model: Model, formats: dict[str, str], fallbacks: Mapping[str, int]) -> None:
        self.swapped, self.left, self.fallbacks = dict(formats), {}, dict(fallbacks)
        plain = {name: x for name, x in model.constants.items() if type(x) is np.ndarray}
        for op in model.operators:
            if any(name in plain and plain[name].squeeze().ndim > 1 for name in op.reads):
                self.left[op.proto.name or op.outputs[0]] = f"{op.kind} reads it as it is"
        total = sum(math.prod(x.shape) for x in model.constants.values())
        self.covered = (total - sum(x.size for x in plain.values())) / max(total, 1)
