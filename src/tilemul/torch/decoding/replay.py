"""Running a captured graph again without Dynamo, whose guards cost half as much as a small step."""

import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks"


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
            if isinstance(x, dict | list) and (x or name in _HOOKS)
        ]
        hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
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
    """Gives the same fields from other tensors of the same forms."""

    def __init__(self, run: Run, tensors: list[Any], fields: dict[str, Any]) -> None:
        inputs, results = ({id(x): i for i, x in enumerate(xs)} for xs in (tensors, run.results))
        self._function = run.function
        self._arguments = [None if id(x) in inputs else x for x in run.arguments]
        self._places = [(i, inputs[id(x)]) for i, x in enumerate(run.arguments) if id(x) in inputs]
        self._fields = {name: None if id(x) in results else x for name, x in fields.items()}
        self._sources = [(name, results[id(x)]) for name, x in fields.items() if id(x) in results]
        # Dynamo takes a tensor that is given twice as one, and builds tuples outside the graph.
        self.is_sound = len(inputs) == len(tensors) and not any(
            id(x) in inputs or not (x is None or torch.is_tensor(x)) for x in self._fields.values()
        )

    def __call__(self, tensors: list[Any]) -> dict[str, Any]:
        arguments = self._arguments.copy()
        for place, i in self._places:
            arguments[place] = tensors[i]
        results = self._function(*arguments)
        return self._fields | {name: results[i] for name, i in self._sources}
