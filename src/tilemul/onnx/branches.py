"""Bringing the branches of each `If` into the graph around it, so that they run natively."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from .model import graphs_in


def own_names(graph: Any) -> set[str]:
    names = {x.name for x in (*graph.input, *graph.initializer)}
    return names.union(*(node.output for node in graph.node)) - {""}


class Names:
    """Two branches may each have a value of one name, which in one graph they cannot."""

    def __init__(self, taken: set[str]) -> None:
        self.taken, self._numbers = taken, count()

    def keep_apart(self, graph: Any) -> None:
        names = own_names(graph)
        clashes = sorted(names & self.taken)
        self.taken |= names
        if clashes:
            inner = set().union(*map(own_names, _within(graph)))
            changes = {name: self._unused(name, inner) for name in clashes}
            for each in _within(graph):
                for x in (*each.input, *each.output, *each.initializer):
                    x.name = changes.get(x.name, x.name)
                for names_of in (y for node in each.node for y in (node.input, node.output)):
                    names_of[:] = [changes.get(name, name) for name in names_of]

    def _unused(self, name: str, others: set[str]) -> str:
        while (new := f"{name} {next(self._numbers)}") in self.taken or new in others:
            pass
        self.taken.add(new)
        return new


def _within(graph: Any) -> Iterator[Any]:
    """The graph, and all that it holds."""
    yield graph
    for node in graph.node:
        for inner in graphs_in(node):
            yield from _within(inner)
