"""Running a model: native stages, with a fallback or a look at some value between them.

A *junction* is where a stage begins. A stage is translated when a call first comes to it, since
only then are the shapes known, and a junction keeps one for each way that its guards have gone.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.garbage import uncollected
from ..cpu import host
from ..graph.nodes import Node, Shape
from .constants import OPAQUE, constant, type_of
from .fallback import Fallback
from .model import Model, Operator
from .rules import RULES
from .sizes import Call
from .stages import Held, Planned, Stage
from .translation import Form, Translation, numbers_in

_MOST_PLANS = 512  # at one junction
_MOST_STAGES = 32
_MOST_GUESSES = 8  # earlier arrivals, whose sizes a later one may share

_Numbers = tuple[int, ...]


class Runner:
    def __init__(self, model: Model) -> None:
        self.model, self.fallbacks = model, dict[Operator, Fallback]()
        self.constants = {
            name: x if type(x) is Node else constant(x) for name, x in model.constants.items()
        }
        self.last_reads = {name: i for i, op in enumerate(model.operators) for name in op.reads}
        self.last_reads |= {x.name: len(model.operators) for x in model.outputs}
        for op in model.operators:
            if op.kind not in RULES and op.kind != "If":
                self.fallback(op)
        fixed = {
            x.name: [tuple(size if type(size) is int else None for size in x.shape or ())]
            for x in model.inputs
        }
        self._start = _Junction(self, 0, {}, fixed)

    def fallback(self, op: Operator) -> Fallback:
        if op not in self.fallbacks:
            self.fallbacks[op] = Fallback(op, self.model.opsets, Runner)
        return self.fallbacks[op]

    def run(self, arrivals: list[Any], threads: int) -> list[Any]:
        """From the feeds to the outputs, each in the graph's order."""
        junction: _Junction | None = self._start
        numbers: _Numbers = ()
        held, setting = Held(), (threads, host.isa().name, os.getpid())
        while junction:
            planned, junction = junction.entered(numbers, arrivals, held, setting)
            numbers, (held, arrivals) = planned.numbers, planned.run(held, arrivals)
        return arrivals


_Way = tuple[Stage, "_Junction | None"]  # and what follows it


class _Junction:
    def __init__(
        self, runner: Runner, place: int, named: dict[str, Node], arriving: dict[str, list[Shape]]
    ) -> None:
        """`named` has what earlier stages leave. `arriving` has each value that comes from outside
        them, with the shapes that it is likely to share sizes with."""
        self._runner, self._place, self._named, self._arriving = runner, place, named, arriving
        self._places = {name: i for i, name in enumerate(arriving)}
        self._ways: list[_Way] = []
        self._reads: tuple[str, ...] = ()  # of any of its stages
        self._plans: dict[Any, tuple[Planned, _Junction | None]] = {}

    def entered(
        self, numbers: _Numbers, arrivals: list[Any], held: Held, setting: tuple[Any, ...]
    ) -> "tuple[Planned, _Junction | None]":
        """The stage for this call. Threads may each make one, and then either serves."""

        def array(name: str) -> Any:
            return arrivals[self._places[name]] if name in self._places else held[self._named[name]]

        def read(name: str) -> Any:
            return array(name).tobytes() if type(array(name)) is np.ndarray else None

        forms = [(x.dtype, x.shape) if type(x) is np.ndarray else None for x in arrivals]
        reads = self._reads
        key = numbers, setting, reads, *forms, *map(read, reads)
        if found := self._plans.get(key):
            return found
        with uncollected():
            way = self._known(numbers, arrivals, array)
            (stage, following), call = way or self._translated(numbers, arrivals, held)
            found = Planned(stage, call, setting), following
        if reads := tuple(dict.fromkeys((*reads, *stage.reads)))[len(reads) :]:
            self._reads = (*self._reads, *reads)
            return found
        if len(self._plans) >= _MOST_PLANS:  # the older half goes
            self._plans = dict(list(self._plans.items())[_MOST_PLANS // 2 :])
        self._plans[key] = found
        return found

    def _known(
        self, numbers: _Numbers, arrivals: list[Any], array: Callable[[str], Any]
    ) -> tuple[_Way, Call] | None:
        forms = list(map(_form, arrivals))
        numbers += tuple(size for x in forms for size in x.shape)
        kinds = [(x.dtype, len(x.shape)) for x in forms]
        for stage, following in self._ways:
            if kinds == [(x.dtype, len(x.shape)) for x in stage.arrivals]:
                values = (x for name in stage.reads for x in numbers_in(array(name)))
                if (call := Call((*numbers, *values))).meets(stage.guards):
                    return (stage, following), call
        return None

    def _translated(self, numbers: _Numbers, arrivals: list[Any], held: Held) -> tuple[_Way, Call]:
        runner, operators = self._runner, self._runner.model.operators
        translation = Translation(call := Call(numbers), self._named, runner.constants)
        arrived = translation.arrivals
        with call.translating():
            for (name, likely), x in zip(self._arriving.items(), arrivals, strict=True):
                earlier = (y.shape for y in arrived[:_MOST_GUESSES])
                varying = [tuple(None if type(n) is int else n for n in y) for y in earlier]
                translation.arrives(name, _form(x), likely + varying)
            at_hand = held | dict(zip(arrived, arrivals, strict=True))
            place, wanted = translation.run(operators, self._place, at_hand.get)
            if place == len(operators):
                outputs = [translation[x.name] for x in runner.model.outputs]
                way: _Way = Stage(translation, outputs), None
            else:
                way = self._cut(translation, place, wanted)
        self._ways = [way, *self._ways[: _MOST_STAGES - 1]]
        return way, call

    def _cut(self, translation: Translation, place: int, wanted: Node | None) -> _Way:
        """Before an operator that falls back, or that wants a value."""
        runner, named = self._runner, translation.named
        fallback = None if wanted else runner.fallback(runner.model.operators[place])
        arguments = [translation[name] for name in fallback.reads] if fallback else []
        likely = [x.shape for x in arguments]
        arriving = dict.fromkeys(fallback.outputs if fallback else (), likely)
        place += bool(fallback)
        live = {name: x for name, x in named.items() if runner.last_reads.get(name, -1) >= place}
        stage = Stage(translation, arguments, fallback, live, wanted)
        return stage, _Junction(runner, place, stage.live, arriving)


def _form(x: Any) -> Form:
    return Form(dtype := type_of(x), () if dtype == OPAQUE else x.shape)
