"""Running a model: native programs, with a fallback or a look at some value between them.

A *junction* is where a stage begins. Stages are translated when a call first comes to them, since
only then are the shapes known, and a junction keeps one for each way that its guards have gone.
"""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..core.layout import Layout
from ..cpu import host
from ..graph import nodes
from ..graph.executable import Executable
from ..graph.nodes import VIEWS, Node, Shape, in_order
from ..graph.plan import Plan
from .constants import OPAQUE, constant, evaluated, is_known, is_open, type_of
from .fallback import Fallback
from .model import Model, Operator
from .products import is_packed
from .rules import RULES
from .sizes import Call, Guards
from .translation import Form, Stop, Translation, numbers_in

_MOST_PLANS = 512
_MOST_STAGES = 32  # at one junction
_MOST_VIEWS = 8  # in a row, that a later stage takes again

_Held = dict[Node, Any]  # the arrays that a call has at hand


class Runner:
    def __init__(self, model: Model) -> None:
        self.model, self.fallbacks = model, dict[Operator, Fallback]()
        self.constants = {
            name: x if type(x) is Node else constant(x) for name, x in model.constants.items()
        }
        self.last_reads = {name: i for i, op in enumerate(model.operators) for name in op.reads}
        self.last_reads |= {x.name: len(model.operators) for x in model.outputs}
        for op in model.operators:
            if op.kind not in RULES:
                self.fallback(op)
        declared = [
            tuple(n if type(n) is int else None for n in x.shape or ()) for x in model.inputs
        ]
        self._start = _Junction(
            self, 0, {}, [(x.name, [y]) for x, y in zip(model.inputs, declared, strict=True)]
        )

    def fallback(self, op: Operator) -> Fallback:
        return self.fallbacks.get(op) or self.fallbacks.setdefault(
            op, Fallback(op, self.model.opsets)
        )

    def run(self, arrivals: list[Any], threads: int) -> list[Any]:
        """From the feeds to the outputs, each in the graph's order."""
        junction: _Junction | None = self._start
        held: _Held = {}
        numbers, setting = (), (threads, host.isa().name, os.getpid())
        while junction:
            ready = junction.entered(numbers, arrivals, held, setting)
            held, arrivals = ready.run(held, arrivals)
            junction, numbers = ready.stage.next, ready.numbers
        return arrivals


@dataclass(eq=False)
class _Stage:
    kinds: list[Any]  # the type and rank of what arrives
    arrivals: list[Node]
    reads: list[str]
    guards: Guards
    executable: Executable
    results: list[Node]  # where later steps find the executable's outputs
    kept: list[Node]  # what the next stage may need
    fallback: Fallback | None
    leaving: list[Node]  # the fallback's arguments, or the graph's outputs
    next: "_Junction | None"
    suspects: str  # what an index out of range may have come from


class _Junction:
    def __init__(
        self,
        runner: Runner,
        place: int,
        named: dict[str, Node],
        arriving: list[tuple[str, list[Shape]]],
    ) -> None:
        """`arriving` has the name of each value from outside, and the shapes that it is likely to
        share sizes with."""
        self._runner, self._place, self._named, self._arriving = runner, place, named, arriving
        self._places = {name: i for i, (name, _) in enumerate(arriving)}
        self._stages: list[_Stage] = []
        self._reads: tuple[str, ...] = ()  # of any stage
        self._ready: dict[Any, _Ready] = {}

    def entered(
        self, numbers: tuple[int, ...], arrivals: list[Any], held: _Held, setting: Any
    ) -> "_Ready":
        def array(name: str) -> Any:
            return arrivals[self._places[name]] if name in self._places else held[self._named[name]]

        forms = tuple([(x.dtype, x.shape) if type(x) is np.ndarray else None for x in arrivals])
        reads = self._reads
        key = numbers, forms, setting, reads, *[array(name).tobytes() for name in reads]
        if ready := self._ready.get(key):
            return ready
        stage, call = self._found(numbers, arrivals, array) or self._translated(
            numbers, arrivals, held
        )
        ready = _Ready(stage, call, setting[0])
        if set(stage.reads) <= set(reads):
            if len(self._ready) >= _MOST_PLANS:  # the older half goes
                self._ready = dict(list(self._ready.items())[_MOST_PLANS // 2 :])
            self._ready[key] = ready
        else:
            self._reads = tuple(dict.fromkeys((*reads, *stage.reads)))
        return ready

    def _found(self, numbers: tuple[int, ...], arrivals: list[Any], array: Any) -> Any:
        forms = list(map(_form, arrivals))
        numbers += tuple(size for x in forms for size in x.shape)
        for stage in self._stages:
            if stage.kinds == [(x.dtype, len(x.shape)) for x in forms]:
                call = Call(
                    (*numbers, *(x for name in stage.reads for x in numbers_in(array(name))))
                )
                if call.meets(stage.guards):
                    return stage, call
        return None

    def _translated(self, numbers: tuple[int, ...], arrivals: list[Any], held: _Held) -> Any:
        runner, forms, arrived = self._runner, list(map(_form, arrivals)), list[Node]()
        translation = Translation(call := Call(numbers), self._named, runner.constants)
        with call.translating():
            for (name, likely), form in zip(self._arriving, forms, strict=True):
                varying = [
                    tuple(None if type(n) is int else n for n in x.shape) for x in arrived[:8]
                ]
                arrived.append(translation.arrives(name, form, likely + varying))
            at_hand = held | dict(zip(arrived, arrivals, strict=True))
            stop = translation.run(runner.model.operators, self._place, at_hand.get)
        kinds = [(x.dtype, len(x.shape)) for x in forms]
        stage = _Stage(
            kinds, arrived, translation.reads, call.guards, *_ending(runner, translation, stop)
        )
        self._stages = [stage, *self._stages[: _MOST_STAGES - 1]]
        return stage, call


def _form(x: Any) -> Form:
    return Form(dtype := type_of(x), () if dtype == OPAQUE else x.shape)


def _ending(runner: Runner, translation: Translation, stop: Stop) -> tuple[Any, ...]:
    """The rest of a `_Stage`. What later steps read is stored, unless it is only a view."""
    operators, stored = runner.model.operators, list[tuple[Node, Node]]()

    def store(x: Node) -> Node:
        stored.append((x, nodes.given(x.shape, x.dtype)))
        return stored[-1][1]

    fallback = following = None
    named: dict[str, Node] = {}
    if stop.place == len(operators):  # each output is the caller's own
        outputs = (translation[x.name] for x in runner.model.outputs)
        leaving = [x if x.dtype == OPAQUE else store(x) for x in outputs]
    else:
        fallback = None if stop.wanted else runner.fallback(operators[stop.place])
        arguments = [translation[name] for name in fallback.reads] if fallback else []
        whole = [
            x for x in (stop.wanted, *arguments) if x and x.operation != "input" and not is_known(x)
        ]
        place = stop.place + bool(fallback)
        live = {
            name: x
            for name, x in translation.named.items()
            if runner.last_reads.get(name, 0) >= place
        }
        swaps = {x: store(x) for x in dict.fromkeys([*whole, *filter(_is_computed, live.values())])}
        named = {name: swaps.get(x, x) for name, x in live.items()}
        leaving = [swaps.get(x, x) for x in arguments]
        arriving = [
            (name, [x.shape for x in arguments]) for name in (fallback.outputs if fallback else ())
        ]
        following = _Junction(runner, place, named, arriving)
    order = in_order([x for x, _ in stored])
    executable = Executable([x for x in order if x.operation == "input"], [x for x, _ in stored])
    kept = [x for x in in_order(named.values()) if is_open(x)]
    return (
        executable,
        [x for _, x in stored],
        kept,
        fallback,
        leaving,
        following,
        _suspects(translation, order),
    )


def _is_computed(x: Node) -> bool:
    for _ in range(_MOST_VIEWS):
        x = x.inputs[0] if x.operation in VIEWS else x
    return bool(x.inputs)


def _suspects(translation: Translation, order: list[Node]) -> str:
    """The gathers, and the feeds and other values that their indices come from."""
    gathers = {x for x in order if x.operation == "gather"}
    sources = {
        x for x in in_order(i for x in gathers for i in x.inputs[1:]) if x.operation == "input"
    }
    named = translation.named.items()
    names = [name for name, x in named if x in sources and is_open(x)]
    return " or ".join(map(repr, (names or [name for name, x in named if x in gathers])[:8]))


class _Ready:
    """A stage, planned for one call's numbers."""

    def __init__(self, stage: _Stage, call: Call, threads: int) -> None:
        def layout(x: Node) -> Layout:
            return Layout.contiguous(x.dtype, tuple(map(call.value, x.shape)))

        def fixed(x: Node) -> Any:
            if x.dtype == OPAQUE or is_open(x):
                return x.options
            if is_packed(x):
                return x.options._storage
            array = x.options if x.operation == "input" else evaluated(x)
            if array.dtype == object:
                array = np.reshape([call.value(size) for size in array.flat], array.shape)
            return np.asarray(array, x.dtype.to_numpy(), order="C")

        self.stage, self.numbers, inputs = stage, tuple(call.numbers), stage.executable.inputs
        self._data, self._leaving = list(map(fixed, inputs)), list(map(fixed, stage.leaving))
        self._open = [(i, x) for i, x in enumerate(inputs) if is_open(x)]
        outputs = list(map(layout, stage.results))
        self._results = [(x.shape, x.dtype.to_numpy()) for x in outputs]
        layouts = [x.options._kind if is_packed(x) else layout(x) for x in inputs]
        lower = partial(stage.executable.lowered, call.value, layouts, outputs)
        self._plan = Plan(lower, threads) if any(0 not in x.shape for x in outputs) else None

    def run(self, held: _Held, arrivals: list[Any]) -> tuple[_Held, list[Any]]:
        """What the next stage has at hand, and what arrives there or else leaves the graph."""
        stage, data = self.stage, self._data.copy()
        held.update(zip(stage.arrivals, arrivals, strict=True))
        results = [np.empty(*x) for x in self._results]
        if self._plan:
            for i, node in self._open:
                data[i] = held[node]
            try:
                self._plan.run(data + results, lambda slot: stage.executable.inputs[slot].options)
            except IndexError:
                raise IndexError(f"an index from {stage.suspects} is out of range") from None
        held.update(zip(stage.results, results, strict=True))
        leaving = [
            held.get(x, fixed) for x, fixed in zip(stage.leaving, self._leaving, strict=True)
        ]
        return {x: held[x] for x in stage.kept}, stage.fallback(
            leaving
        ) if stage.fallback else leaving
