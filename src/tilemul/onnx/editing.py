"""Rewriting a model one operator at a time, as it loads."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from onnx import TensorProto, helper

from .constants import MOST_FOLDED, OPAQUE, constant, evaluated, type_of
from .model import Model, Operator
from .translation import translated

Step = tuple[str, list[str], dict[str, Any]]  # an operator's kind, inputs and attributes
_MOVES = "Identity", "Transpose", "Slice", "Concat", "Reshape", "Squeeze", "Unsqueeze"
_OPSETS = {"": 24}  # of the operators that are added


class Editor:
    def __init__(self, model: Model) -> None:
        self.constants, self.makers = model.constants, dict[str, Operator]()
        self._readers = Counter(name for op in model.operators for name in op.reads)
        self._readers.update(x.name for x in model.outputs)
        taken = {*self._readers, *(x.name for x in model.inputs)}
        taken.update(name for op in model.operators for name in op.outputs)
        self._names = (name for i in count() if (name := f"tilemul {i}") not in taken)

    def keep(self, value: Any) -> str:
        """Adds a constant."""
        self.constants[name := next(self._names)] = value
        self._readers[name] = 1
        return name

    def is_read(self, name: str) -> bool:
        return self._readers[name] > 0

    def release(self, name: str) -> None:
        """One of its readers has gone. The file's weights and the packed ones are thus never all
        held at once."""
        self._readers[name] -= 1
        if not self._readers[name]:
            self.constants.pop(name, None)

    def step(self, op: Operator, step: Step, output: str = "") -> Operator:
        """An operator that does part of another's work."""
        kind, inputs, attributes = step
        node = helper.make_node(kind, inputs, [output or next(self._names)], op.name, **attributes)
        made = Operator.of(node, _OPSETS)
        made.precision, made.when = op.precision, op.when
        return made

    def chain(self, op: Operator, steps: list[Step]) -> Iterator[Operator]:
        """In place of an operator. Each step's result is the first input of the next."""
        before: list[str] = []
        for i, (kind, inputs, attributes) in enumerate(steps, 1):
            output = op.outputs[0] if i == len(steps) else ""
            yield (made := self.step(op, (kind, before + inputs, attributes), output))
            before = made.outputs

    def folds(self, op: Operator) -> bool:
        """Whether it was one of those that exporters leave between a layer and its weights, and
        has become a constant."""
        is_widening = op.kind == "Cast" and op.attributes["to"] == TensorProto.FLOAT
        arrays: list[Any] = [self.constants.get(name) for name in op.inputs if name]
        if not (is_widening or op.kind in _MOVES) or OPAQUE in map(type_of, arrays):
            return False
        if sum(x.size for x in arrays) <= MOST_FOLDED and arrays[0].ndim < 2:
            return False
        if is_widening and not type_of(arrays[0]).is_float:
            return False
        try:
            (y,) = translated(op, [name and constant(self.constants[name]) for name in op.inputs])
        except (NotImplementedError, ValueError):  # which a call raises, if it comes this way
            return False
        self.constants[op.outputs[0]] = evaluated(y)
        for name in filter(None, op.inputs):
            self.release(name)
        return True
