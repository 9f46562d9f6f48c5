"""Running a captured graph again without Dynamo, whose guards cost half as much as a small step."""

import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compiler.stages import unchanged
from .stock import HOOKS, global_hooks, sealed

# Each module has a dozen tables, as a rule empty, that `forward` never reads.
_IDLE = {name for name in vars(nn.Module()) if "hook" in name and name not in HOOKS}


class Snapshot:
    """All that a model's modules, their classes and its settings refer to, in one flat list."""

    def __init__(self, model: nn.Module, *others: Any) -> None:
        modules = list(model.modules())
        configs = {id(x): x for x in (vars(module).get("config") for module in modules) if x}
        owners = [*modules, *configs.values()]
        kinds = {kind for x in set(map(type, owners)) for kind in x.__mro__}
        spaces = [vars(sys.modules[name]) for name in {kind.__module__ for kind in kinds}]
        tables = [
            x
            for owner in owners
            for name, x in vars(owner).items()
            if isinstance(x, dict | list | set) and name not in _IDLE
        ]
        hooks = global_hooks()
        classes = gc.get_referents(*map(vars, kinds))
        self._watched = (*owners, *map(vars, owners), *tables, *hooks, *classes, *spaces, *others)
        self._found = gc.get_referents(*self._watched)

    def holds(self) -> bool:
        try:
            return gc.get_referents(*self._watched) == self._found
        except (RuntimeError, ValueError):  # two tensors or arrays were compared
            return False


class Run(NamedTuple):
    """One call of a captured graph."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: tuple[Any, ...]


class Replay:
    """Gives a step's output again, from other tensors of the same forms."""

    def __init__(
        self, run: Run, tensors: list[Any], kind: type, fields: dict[str, Any], snapshot: Snapshot
    ) -> None:
        inputs, results = ({id(x): i for i, x in enumerate(xs)} for xs in (tensors, run.results))
        self._function, self._kind, self._snapshot = run.function, kind, snapshot
        self._arguments = [None if id(x) in inputs else x for x in run.arguments]
        self._places = [(i, inputs[id(x)]) for i, x in enumerate(run.arguments) if id(x) in inputs]
        self._fields = {name: None if id(x) in results else x for name, x in fields.items()}
        self._sources = [(name, results[id(x)]) for name, x in fields.items() if id(x) in results]
        self._seal: object = None  # under which it was last found to hold
        self._memo: dict[Any, Any] = {}  # of its stages, since then
        # Dynamo takes a tensor that is given twice as one, and builds tuples outside the graph.
        self.is_sound = len(inputs) == len(tensors) and not any(
            id(x) in inputs or not (x is None or torch.is_tensor(x)) for x in self._fields.values()
        )

    def holds(self) -> bool:
        if (seal := sealed.get()) and seal is self._seal:
            return True
        holds, self._memo = self._snapshot.holds(), {}
        self._seal = seal if holds else None
        return holds

    def __call__(self, tensors: list[Any]) -> tuple[type, dict[str, Any]]:
        arguments = self._arguments.copy()
        for place, i in self._places:
            arguments[place] = tensors[i]
        token = unchanged.set(self._memo)
        try:
            results = self._function(*arguments)
        finally:
            unchanged.reset(token)
        return self._kind, self._fields | {name: results[i] for name, i in self._sources}
