"""Running a model's steps: through Dynamo the first time on each cache, and then as replays."""

import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit
from transformers import DynamicLayer

from ..compiler.backend import modes
from ..compiler.stages import Outdated
from ..layers import SwappedLayer
from . import static, stock
from .replay import Replay, Run, Snapshot
from .room import Crossed, Room, can_grow
from .steps import Step, cache_name, crossed_layers, step_of

_log = logging.getLogger("tilemul")
_runs: ContextVar[list[Run]] = ContextVar("runs")
_SCALARS = int, float, str, type(None)


@dataclass
class _Kept:
    """With each cache."""

    room: Room
    replays: dict[Any, Replay] = field(default_factory=dict)


class Decoder:
    def __init__(self, module: Any, compiled: Callable[..., Any]) -> None:
        self._module, self._compiled = module, compiled(static.step, _recording, fullgraph=True)
        self._kept: WeakKeyDictionary[Any, _Kept] = WeakKeyDictionary()
        self._crossed: WeakKeyDictionary[Any, Crossed] = WeakKeyDictionary()
        self._refusals: dict[Any, Any] = {}  # the model's outline, for each kind of step

    def __call__(self, arguments: Any, named: dict[str, Any], whole: Callable[[], Any]) -> Any:
        """`whole` makes the call as any other. A step that cannot be replayed runs layer by layer,
        since a plan for each length would take far longer than the step."""
        if not (name := cache_name(named)):
            return whole()
        step = step_of(self._module, arguments, named, name)
        by_layers = partial(type(self._module).forward, self._module, *arguments, **named)
        if not step or self._is_refused(step) or not (kept := self._keep(step)):
            self._kept.pop(named[name], None)
            return by_layers() if step else whole()
        try:
            output_type, fields = kept.room.extend(
                step.length, step.stop, partial(self._run, step, kept)
            )
        except (RuntimeError, FailOnRecompileLimitHit):  # Dynamo's errors have no other base
            _log.debug("a model's steps have to run layer by layer", exc_info=True)
        else:
            return output_type(**{k: step.cache if x is None else x for k, x in fields.items()})
        output = by_layers()  # which raises too, if the arguments were at fault
        self._refusals[_kind(step)] = stock.outline(self._module)
        return output

    def _is_refused(self, step: Step) -> bool:
        """A capture that fails takes seconds, so it is not tried again for each small change."""
        if not self._module._can_compile_fullgraph:  # so says a model that takes no static cache
            return True
        if not (self._refusals and (kind := _kind(step)) in self._refusals):
            return False
        if self._refusals.get(kind) == stock.outline(self._module):
            return True
        self._refusals.pop(kind, None)
        return False

    def _keep(self, step: Step) -> _Kept | None:
        kept = self._kept.get(step.cache)
        if kept and kept.room.is_as_left(step.layers) and step.stop <= kept.room.end:
            return kept
        if not all(can_grow(layer, step.length) for layer in step.layers):
            return None
        if kept and kept.room.can_take(step.layers) and step.stop <= kept.room.end:
            return kept
        self._kept[step.cache] = kept = _Kept(Room(step.layers, step.stop, self._rounds()))
        return kept

    def _rounds(self) -> bool:
        layers = (x for x in self._module.modules() if isinstance(x, SwappedLayer))
        precisions = {x.tilemul_precision for x in layers}
        return bool(precisions) and precisions.isdisjoint((None, "tf32"))

    def _crossed_of(self, cache: Any, has_beams: bool = False) -> Crossed:
        if cache not in self._crossed:
            layers = crossed_layers(cache)
            self._crossed[cache] = Crossed(layers, bool(layers) and self._rounds(), has_beams)
        return self._crossed[cache]

    def moving_part(self, cache: Any, order: Any) -> Any:
        """What has to be reordered when beams are. An input's beams share its encoder's keys."""
        layers = crossed_layers(cache)
        is_plain = layers and all(type(x) is DynamicLayer and x.keys.is_cpu for x in layers)
        if is_plain and self._crossed_of(cache, True).is_unmoved_by(layers, order):
            return cache.self_attention_cache
        return cache

    def _run(self, step: Step, kept: _Kept) -> tuple[type, dict[str, Any]]:
        room, named = kept.room, step.named
        if (mask := named.get(step.names.mask)) is not None:
            named[step.names.mask] = torch.constant_pad_nd(mask, (0, room.end - step.stop))
        length = torch.scalar_tensor(step.length, dtype=torch.int64, device="cpu")
        encoded = self._crossed_of(step.cache)
        buffers, crossed = [x.tensor for x in room.buffers], encoded.tensors(step.crossed)
        tensors = [*filter(torch.is_tensor, named.values()), *crossed, length, *buffers]
        signature = *named, *map(_form, (*named.values(), *crossed)), modes()
        if (replay := kept.replays.get(signature)) and replay.holds():
            with suppress(Outdated):
                return replay(tensors)
        offsets = [x.offset if x.layer.is_sliding else None for x in room.buffers[::2]]
        dtype = step.crossed[0].keys.dtype if crossed else None
        held = static.Held(length, buffers, offsets, crossed, dtype, encoded.beams, room.rounds)
        token = _runs.set(runs := list[Run]())
        try:
            kind, fields = self._compiled(self._module, named, step.names, held)
        finally:
            _runs.reset(token)
        others = [x for x in named.values() if not isinstance(x, (*_SCALARS, torch.Tensor))]
        replay = Replay(runs[0], tensors, kind, fields, Snapshot(self._module, *others))
        if replay.is_sound:
            kept.replays[signature] = replay
        return kind, fields


def _kind(step: Step) -> Any:
    flags = (x if isinstance(x, bool | None) else type(x) for x in step.named.values())
    return *step.named, *flags, step.stop - step.length > 1, modes()


def _form(x: Any) -> Any:
    """A replay's snapshot keeps any other object, so that nothing else can get its identity."""
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.requires_grad, type(x)
    return (x, type(x)) if isinstance(x, _SCALARS) else id(x)


def _recording(backend: Callable[..., Any], graph: Any, inputs: list[Any], **options: Any) -> Any:
    """A user's code, such as a hook, may count on the cache's true length, or do what a replay
    would leave out."""
    for code in torch._guards.TracingContext.get_traced_code():
        if not stock.is_stock(code):
            raise NotImplementedError(f"it runs {code.co_name} of {code.co_filename}")
    run = backend(graph, inputs, **options)

    def recorded(*arguments: Any) -> Any:
        results = run(*arguments)
        _runs.get().append(Run(getattr(run, "native", run), arguments, results))
        return results

    return recorded
