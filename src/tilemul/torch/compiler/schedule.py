"""The function that replaces a captured graph: stages, with PyTorch's own operators between."""

import operator
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ...graph import nodes
from ...graph.nodes import VIEWS, Node, Shape
from ...graph.passes import rewritten
from .stages import Result, Stage, evaluated

_FREE = (*VIEWS, "number", "arange")  # each stage makes these for itself


@dataclass
class _Draft:
    call: Any  # in the function; it gets its stage and arguments at the end
    symbols: dict[Any, Any]  # that are known by then
    results: list[Result] = field(default_factory=list)
    handed_on: dict[Node, Any] = field(default_factory=dict)
    writes: list[Node] = field(default_factory=list)  # to inputs, in place


class Schedule:
    """A node belongs to the stage that was open when it was made."""

    def __init__(self) -> None:
        self.function = fx.Graph()
        self.symbols: dict[Any, Any] = {}  # each size's symbol, and where the function has it
        self._sources: dict[Node, tuple[Any, bool]] = {}
        self._drafts: list[_Draft] = []
        self._firsts: list[int] = []  # each stage's least serial number

    @property
    def stage(self) -> int:
        return len(self._drafts) - 1

    def open_stage(self) -> None:
        self._drafts.append(_Draft(self.function.call_function(tuple), dict(self.symbols)))
        self._firsts.append(nodes.arange(0).serial)

    def given(self, node: Node, held: Any, is_packed: bool = False) -> Node:
        """Says where the function has an input of the stages."""
        self._sources[node] = held, is_packed
        return node

    def size(self, expression: Any) -> Any:
        symbols = tuple(expression.free_symbols)

        def size(*numbers: Any) -> Any:
            return evaluated(expression, symbols, *numbers)

        return self.function.call_function(size, tuple(self.symbols[x] for x in symbols))

    def result(self, stage: int, node: Node, strides: Shape | None) -> Any:
        """A new tensor with the node's values."""
        draft = self._drafts[stage]
        with self.function.inserting_after(draft.call):
            held = self.function.call_function(operator.getitem, (draft.call, len(draft.results)))
        draft.results.append(Result(node, strides))
        draft.handed_on.setdefault(node, held)
        return held

    def write(self, node: Node, held: Any) -> None:
        """The open stage scatters into an input, which then has the node's values."""
        self._drafts[-1].writes.append(node)
        self._drafts[-1].handed_on[node] = held

    def finish(self, outputs: Any) -> Callable[..., Any]:
        self.function.output(outputs)
        for stage in reversed(range(len(self._drafts))):  # each may add to earlier ones' results
            self._finish(stage)
        return fx.GraphModule({}, self.function).forward  # type: ignore[no-any-return]

    def _finish(self, stage: int) -> None:
        draft, first = self._drafts[stage], self._firsts[stage]
        if not (draft.results or draft.writes):
            self.function.erase_node(draft.call)
            return
        plain: dict[Node, Any] = {}
        packed: dict[Node, Any] = {}

        def is_foreign(node: Node) -> bool:
            return node in self._sources or (node.serial < first and node.operation not in _FREE)

        def rule(node: Node) -> Node:
            if not is_foreign(node):
                return node
            held, is_packed = self._sources.get(node) or (self._handed_on(node), False)
            (packed if is_packed else plain)[new := nodes.given(node.shape, node.dtype)] = held
            return new

        outputs = rewritten([*(x.node for x in draft.results), *draft.writes], rule, is_foreign)
        results = [x._replace(node=node) for x, node in zip(draft.results, outputs, strict=False)]
        # A number that nothing uses would get a plan for each of its values.
        sizes = [*nodes.parameters_of(nodes.in_order(outputs))]
        sizes += [stride for x in results for stride in x.strides or ()]
        used = {symbol for x in sizes for symbol in getattr(x, "free_symbols", ())}
        symbols = {name: held for name, held in draft.symbols.items() if name in used}
        draft.call.target = Stage(
            tuple(symbols), [*plain, *packed], results, outputs[len(results) :]
        )
        draft.call.args = tuple(symbols.values()), [*plain.values()], [*packed.values()]

    def _handed_on(self, node: Node) -> Any:
        stage = bisect(self._firsts, node.serial) - 1
        return self._drafts[stage].handed_on.get(node) or self.result(stage, node, None)
