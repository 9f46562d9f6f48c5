"""Linking a long program in which runs of steps recur, each time on other slots."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..target.isa import Isa
from . import kernels
from .program import Binding, Program, constant, head_of, workspace
from .records import encode
from .scheduler import StepHead


def splice(
    isa: Isa,
    runs: Sequence[Program],
    uses: Sequence[tuple[int, list[Binding]]],
    openmp_user: str | None = None,
) -> bytes:
    """As `link`, for steps with no condition. Each use names a run, and has a binding for each of
    its slots. The uses share the runs' records, and NumPy does the rest for all steps at once."""
    address = partial(kernels.address, isa)
    steps: list[Any] = [x for run in runs for x in run.steps]
    records, places, rows, words = bytearray(), dict[int, int](), [], list[int]()
    for task, record, arguments, tasks, threads, *_ in steps:
        if id(record) not in places:
            places[id(record)] = len(records)
            records += record if type(record) is array else encode(record, address)
        # The number of its arguments comes before them, and is bound as a constant is.
        words += (*constant(len(arguments)), *chain.from_iterable(arguments))
        kernel = task if type(task) is int else address(task)
        rows.append((kernel, tasks, threads, places[id(record)], 1 + len(arguments)))

    sizes, chosen = np.array([len(x.steps) for x in runs]), np.array([run for run, _ in uses])
    order = _ranges(_starts(sizes)[chosen], sizes[chosen])
    table = np.array(rows, np.int64).reshape(-1, 5)
    *columns, record, counts = table[order].T
    arguments = _pairs(words)[_ranges(_starts(table[:, -1])[order], counts)]
    slots = [(constant(0), workspace(), *bindings) for _, bindings in uses]
    bases = _starts(np.array(list(map(len, slots)))).repeat(sizes[chosen]).repeat(counts)
    bound = _pairs(chain.from_iterable(chain.from_iterable(slots)))[bases + arguments[:, 0]]
    bound[:, 1] += arguments[:, 1]

    # After the heads come the bindings, and then the records. A field holds its table's distance.
    left, field = len(StepHead._fields) * np.arange(len(order), 0, -1), StepHead._fields.index
    to_bindings = 8 * (left - field("bindings") + 2 * _starts(counts) + 1)
    to_record = 8 * (left - field("record") + bound.size) + record
    always = np.zeros_like(order)
    heads = np.array(StepHead._make((*columns, always, always, to_bindings, to_record))).T
    whole = Program([steps[i] for i in order.tolist()], max(x.workspace for x in runs))
    head = encode(head_of(whole, openmp_user), address)
    return b"".join((head, heads.tobytes(), bound.tobytes(), records))


def _pairs(words: Any) -> Any:
    return np.array(array("q", words), np.int64).reshape(-1, 2)


def _starts(lengths: Any) -> Any:
    return lengths.cumsum() - lengths


def _ranges(starts: Any, lengths: Any) -> Any:
    """Joined end to end."""
    return (starts - _starts(lengths)).repeat(lengths) + np.arange(lengths.sum())
