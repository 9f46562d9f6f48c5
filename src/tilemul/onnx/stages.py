"""A stage: one native program, and then any operator that the reference has to run."""

from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..core.layout import Layout
from ..graph import nodes
from ..graph.executable import Executable
from ..graph.nodes import VIEWS, Node, in_order, parameters_of
from ..graph.plan import Plan
from .constants import OPAQUE, evaluated, is_known, is_open, is_packed
from .fallback import Fallback
from .sizes import Call, Symbolic
from .translation import Translation

_MOST_VIEWS = 8  # in a row, that a later stage takes again

Held = dict[Node, Any]  # the arrays that a call has at hand


class Stage:
    def __init__(
        self,
        translation: Translation,
        leaving: list[Node],
        fallback: Fallback | None = None,
        live: dict[str, Node] | None = None,
        wanted: Node | None = None,
    ) -> None:
        """`leaving` are the fallback's arguments, or else the graph's outputs. Later stages read
        the `live` values, and the next one looks at the `wanted` one."""
        self.arrivals, self.reads = translation.arrivals, translation.reads
        self.guards, self.fallback = translation.call.guards, fallback
        if live is None:  # each output is the caller's own, even if it is a constant or a repeat
            stored = [(x, _like(x)) for x in leaving]
            self.leaving = [x if x.dtype == OPAQUE else new for x, new in stored]
            stored, self.live = [x for x in stored if x[0].dtype != OPAQUE], {}
        else:
            whole = [x for x in leaving if x.operation != "input" and not is_known(x)]
            needed = *whole, *filter(None, [wanted]), *filter(_is_computed, live.values())
            stored = list((swaps := {x: _like(x) for x in needed}).items())
            self.leaving = [swaps.get(x, x) for x in leaving]
            self.live = {name: swaps.get(x, x) for name, x in live.items()}
        order = in_order(outputs := [x for x, _ in stored])
        self.executable = Executable([x for x in order if x.operation == "input"], outputs)
        self.results = [x for _, x in stored]
        self.kept = list(filter(is_open, in_order(self.live.values())))
        self.suspects = _suspects(translation, order)
        # Calls that differ only in what this stage never uses, as a voice's text, share a plan.
        self.sizes = {x for x in parameters_of(order) if type(x) is Symbolic}
        self.plans: WeakValueDictionary[Any, Plan] = WeakValueDictionary()


def _like(x: Node) -> Node:
    return nodes.given(x.shape, x.dtype)


def _is_computed(x: Node) -> bool:
    """Anything else costs a later stage nothing to make again."""
    for _ in range(_MOST_VIEWS):
        x = x.inputs[0] if x.operation in VIEWS else x
    return bool(x.inputs)


def _suspects(translation: Translation, order: list[Node]) -> str:
    """The feeds and other values that indices come from, or else the gathers themselves."""
    gathers = {x for x in order if x.operation in ("gather", "scatter")}
    indices = (y for x in gathers for y in x.inputs[1 : 2 if x.operation == "scatter" else None])
    sources = set(filter(is_open, in_order(indices)))
    reshaped = (x for x in order if x.operation == "reshape" and x.inputs[0] in gathers)
    sources = sources or gathers.union(reshaped)
    names = [name for name, x in translation.named.items() if x in sources]
    return " or ".join(map(repr, names[:8])) or "the model"


class Planned:
    """A stage, for one call's numbers."""

    def __init__(self, stage: Stage, call: Call, setting: tuple[Any, ...]) -> None:
        """`setting` begins with the number of threads."""

        def layout(x: Node) -> Layout:
            return _contiguous(x.dtype, tuple(map(call.value, x.shape)))

        self._stage, self.numbers, inputs = stage, tuple(call.numbers), stage.executable.inputs
        self._data, self._leaving = (
            [_fixed(x, call) for x in xs] for xs in (inputs, stage.leaving)
        )
        self._open = [i for i, x in enumerate(inputs) if is_open(x)]
        outputs = list(map(layout, stage.results))
        self._results = [(x.shape, x.dtype.to_numpy()) for x in outputs]
        self._plan = stage.plans.get(key := (setting, *map(call.value, stage.sizes)))
        if not self._plan and any(0 not in x.shape for x in outputs):
            layouts = [x.options._kind if is_packed(x) else layout(x) for x in inputs]
            lower = partial(stage.executable.lowered, call.value, layouts, outputs)
            self._plan = stage.plans[key] = Plan(lower, setting[0])

    def run(self, held: Held, arrivals: list[Any]) -> tuple[Held, list[Any]]:
        """What the next stage has at hand, and what arrives there or else leaves the graph."""
        stage, data, inputs = self._stage, self._data.copy(), self._stage.executable.inputs
        held.update(zip(stage.arrivals, arrivals, strict=True))
        results = [np.empty(*x) for x in self._results]
        if self._plan:
            for i in self._open:
                data[i] = held[inputs[i]]
            try:
                self._plan.run(data + results, lambda slot: inputs[slot].options)
            except IndexError:
                raise IndexError(f"an index from {stage.suspects} is out of range") from None
        held.update(zip(stage.results, results, strict=True))
        leaving = list(map(held.get, stage.leaving, self._leaving))
        held = {x: held[x] for x in stage.kept}
        return held, stage.fallback(leaving) if stage.fallback else leaving


_contiguous = lru_cache(4096)(Layout.contiguous)


def _fixed(x: Node, call: Call) -> Any:
    """The data of a node that is known before the call."""
    if is_open(x):
        return None
    if x.dtype == OPAQUE:
        return x.options
    if is_packed(x):
        return x.options._storage
    array = x.options if x.operation == "input" else evaluated(x)
    if array.dtype == object:
        array = np.array([call.value(size) for size in array.flat], object).reshape(array.shape)
    return np.asarray(array, x.dtype.to_numpy(), order="C")
