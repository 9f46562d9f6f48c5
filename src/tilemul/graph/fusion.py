"""Passes that join small steps: into a product's epilogue, or else into a formula of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.dtypes import BOOL
from ..core.formula import REDUCTIONS, Formula, Term, widened
from .nodes import ARITHMETIC, ELEMENTWISE, Node, Shape, in_order
from .passes import readers, rewritten

_MOST_STEPS = 48  # of one kernel, which bounds its arguments and the time to compile it


class Fused(NamedTuple):
    """The options of a "formula" node, whose inputs are the sources."""

    formula: Formula
    space: Shape
    reduced: tuple[int, ...]
    indexed: tuple[int, ...]  # how many axes of each source


def fuse_epilogues(outputs: Sequence[Node]) -> list[Node]:
    """Gives each product the longest run of steps after it that only one value leaves."""
    order = in_order(outputs)
    users, places = readers(outputs), {node: i for i, node in enumerate(order)}
    fused: dict[Node, Node] = {}
    taken: set[Node] = set()
    for first in order:
        if first.operation not in ("product", "convolution") or not first.dtype.is_float:
            continue
        chain, length, waiting = [first], 1, set(users[first])
        while None not in waiting and len(chain) < _MOST_STEPS // 3:
            node = min(filter(None, waiting), key=places.__getitem__)
            if node in taken or not _suits_epilogue(node, first):
                break
            chain.append(node)
            waiting.remove(node)
            length = length if waiting or node.dtype == BOOL else len(chain)
            waiting.update(users[node])
        taken.update(chain[:length])
        fused[chain[length - 1]] = _with_epilogue(chain[:length])
    return rewritten(outputs, swaps=fused)


def _suits_epilogue(node: Node, product: Node) -> bool:
    """An epilogue computes in the accumulators' type."""
    values = node.inputs if node.operation == "saturate" else (node, *node.inputs)
    types = {widened(x.dtype) for x in values} - {BOOL, widened(product.dtype)}
    if node.operation == "cast" and node.dtype == BOOL:
        return False
    return node.operation in ARITHMETIC and node.shape == product.shape and not types


def _with_epilogue(chain: list[Node]) -> Node:
    first, last = chain[0], chain[-1]
    steps: list[tuple[Any, ...]] = [("acc",)]
    places, inputs = {first: 0}, list[Node]()
    for node in chain[1:]:
        for x in node.inputs:
            if x not in places:
                places[x] = len(steps)
                steps.append(("input", len(inputs)))
                inputs.append(x)
        operation = "positive" if node.operation in ("cast", "saturate") else node.operation
        places[node] = len(steps)
        steps.append((operation, *(places[x] for x in node.inputs)))
    expression = first.options.expression._replace(steps=tuple(steps), traced=len(steps) > 1)
    options = first.options._replace(expression=expression)
    return replace(first, inputs=(*first.inputs, *inputs), dtype=last.dtype, options=options)


@dataclass(eq=False)
class _Group:
    """Nodes that one kernel computes, from the last."""

    space: Shape
    reduced: tuple[int, ...] | None = None
    members: list[Node] = field(default_factory=list)

    def admit(self, node: Node, reduction: Node | None) -> bool:
        """`reduction` is one that the node comes from, with the same shape, or the node itself."""
        if len(self.members) >= _MOST_STEPS or (node.operation == "cumsum" and self.members):
            return False
        if reduction and (node is reduction or node.shape != self.space):
            (source,), axes = reduction.inputs, reduction.options
            if self.reduced is None and self.space in (source.shape, node.shape):
                self.space, self.reduced = source.shape, axes
            if (self.space, self.reduced) != (source.shape, axes):
                return False
        elif node.shape != self.space:
            return False
        self.members.append(node)
        return True


def fuse_formulas(outputs: Sequence[Node]) -> list[Node]:
    """A node joins the kernel of its readers, if they are all in one, and its shape suits."""
    order = in_order(outputs)
    users, origins = readers(outputs), dict[Node, Node]()
    for node in order:
        if node.operation in REDUCTIONS:
            origins[node] = node
        elif node.operation in ELEMENTWISE:
            alike = (origins[x] for x in node.inputs if x in origins and x.shape == node.shape)
            if origin := next(alike, None):
                origins[node] = origin
    tables = {node.inputs[0] for node in order if node.operation == "gather"}
    groups: dict[Node | None, _Group] = {}
    for node in reversed(order):
        if node.operation not in (*ELEMENTWISE, *REDUCTIONS, "gather"):
            continue
        group, *others = {groups.get(user) for user in users[node]}
        if not group or others or node in tables or not group.admit(node, origins.get(node)):
            (group := _Group(node.shape)).admit(node, origins.get(node))
        groups[node] = group
    return rewritten(outputs, swaps={x.members[0]: _formula(x) for x in set(groups.values())})


def _formula(group: _Group) -> Node:
    terms: list[Term] = []
    places: dict[Node, int] = {}
    sources: list[tuple[Node, int]] = []

    def place(x: Node) -> int:
        if x not in places:
            places[x] = len(terms)
            terms.append(Term("read", x.dtype, (len(sources),)))
            sources.append((x, 0))
        return places[x]

    for node in reversed(group.members):
        if node.operation == "gather":
            table, *indices = node.inputs
            uses = tuple(map(place, indices))
            uses = (len(sources), *uses)
            sources.append((table, len(indices)))
        else:
            uses = tuple(map(place, node.inputs))
        places[node] = len(terms)
        terms.append(Term(node.operation, node.dtype, uses))
    (inputs, indexed), last = zip(*sources, strict=True), group.members[0]
    options = Fused(tuple(terms), group.space, group.reduced or (), indexed)
    return Node("formula", inputs, last.shape, last.dtype, options)
