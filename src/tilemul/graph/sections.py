"""A model's layers are alike, so for each set of sizes only the first of each kind is lowered.

The graph is cut into *sections*. One that has the nodes of an earlier one, on tensors that lie as
that one's do, takes over its launches, with other homes for their tensors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .lowering import Launch, Lowering, Tensor
from .memory import Buffer
from .nodes import Node

Moves = dict[Any, Any]  # from the homes that some launches name to those that are meant


class Section(NamedTuple):
    kind: int  # shared by those whose nodes are alike
    inputs: list[Node]
    nodes: list[Node]
    results: list[Node]  # that later sections read, or the caller


def cut(order: list[Node], outputs: Sequence[Node]) -> list[Section]:
    """Before each norm, where no launch would have joined the one before. Numbers come first, since
    a quantised model's layers differ in theirs."""
    runs = [[x for x in order if x.operation == "number"], []]
    for node in (x for x in order if x.operation != "number"):
        if node.operation == "formula" and node.options.reduced:
            runs.append([])
        runs[-1].append(node)
    needed, kinds, sections = set(outputs), dict[Any, int](), []
    for run in reversed(runs):
        places = {x: i for i, x in enumerate(run)}
        inputs = list(dict.fromkeys(x for node in run for x in node.inputs if x not in places))
        places |= {x: ~i for i, x in enumerate(inputs)}
        form = tuple((x.work, x in needed, *map(places.get, x.inputs)) for x in run)
        results = [x for x in run if x in needed]
        sections.append(Section(kinds.setdefault(form, len(kinds)), inputs, run, results))
        needed.update(inputs)
    return sections[::-1]


class _First(NamedTuple):
    """What lowering a section did."""

    launches: list[Launch]
    start: int  # the place of the first of them
    homes: list[Any]  # that it was given
    buffers: list[Buffer]  # its own
    lasts: list[tuple[Buffer, int]]  # of every buffer that it uses
    results: list[Tensor]


def lower(
    lowering: Lowering, sections: list[Section], targets: dict[Node, Tensor]
) -> list[tuple[list[Launch], Moves]]:
    tensors, firsts, found = lowering.tensors, dict[Any, _First](), []
    for kind, inputs, nodes, results in sections:
        given = [tensors[x] for x in inputs] + [targets.get(x, _NO_TARGET) for x in results]
        homes: dict[Any, int] = {}  # which of them share one matters too
        forms = [(k, x, at, type(h), homes.setdefault(h, len(homes))) for k, x, h, at in given]
        start, count = len(lowering.launches), len(lowering.buffers)
        if first := firsts.get(key := (kind, *forms)):
            moves = _repeat(lowering, first, dict(zip(first.homes, homes, strict=True)))
            for node, (k, layout, home, offset) in zip(results, first.results, strict=True):
                tensors[node] = Tensor(k, layout, moves.get(home, home), offset)
        else:
            for node in nodes:
                lowering.add(node, targets.get(node))
            moves, own = {}, lowering.buffers[count:]
            lasts = [(x, x.last) for x in (*homes, *own) if type(x) is Buffer and x.last >= start]
            made = [tensors[x] for x in results]
            first = _First(lowering.launches[start:], start, list(homes), own, lasts, made)
            firsts[key] = first
        found.append((first.launches, moves))
    return found


_NO_TARGET = Tensor("", None)


def _repeat(lowering: Lowering, first: _First, moves: Moves) -> Moves:
    later = len(lowering.launches) - first.start
    lowering.launches += first.launches  # which only counts them
    for old in first.buffers:
        over = tuple(moves[x] for x in old.over) if old.over else ()
        lowering.buffers.append(new := Buffer(old.size, old.first + later, over=over))
        moves[old] = new
    for old, last in first.lasts:
        moves[old].last = last + later
    return moves
