"""Which calls are steps on a cache, and running those."""

import inspect
import logging
import os
import sys
from contextlib import suppress
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from ..compiler.backend import modes
from ..compiler.stages import Outdated
from ..layers import SwappedLayer
from . import static
from .replay import Replay, Run, Snapshot
from .room import Crossed, Room

_MOST_TOKENS = 32  # in one step. More repay a plan of their own, and one copy of the cache.
_LIBRARIES = "torch", "transformers", "huggingface_hub", "kernels", "peft", "tilemul"
_log = logging.getLogger("tilemul")
_runs: ContextVar[list[Run]] = ContextVar("runs")


class Unsuited(Exception):
    """The model cannot be shown a static cache."""


@dataclass
class _Kept:
    """With each cache."""

    room: Room
    crossed: Crossed
    replays: dict[Any, tuple[Snapshot, type, Replay]] = field(default_factory=dict)


_kept: WeakKeyDictionary[Any, _Kept] = WeakKeyDictionary()


class Step(NamedTuple):
    """A call with a few tokens, on a `DynamicCache` that has some already."""

    named: dict[str, Any]  # its arguments, but for the cache
    names: tuple[str, str, str]  # as `static.step` takes them
    cache: Any
    layers: list[Any]
    crossed: list[Any]  # the layers of an encoder's keys
    length: int
    stop: int

    @classmethod
    def of(cls, module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> "Step | None":
        name = next((name for name, x in named.items() if isinstance(x, Cache)), None)
        if name is None:
            return None
        step = cls._of(module, arguments, dict(named), name)
        if not step:  # the call will move the cache, or has no use for its room
            _kept.pop(named[name], None)
        return step

    @classmethod
    def _of(cls, module: Any, arguments: Any, named: dict[str, Any], name: str) -> "Step | None":
        whole = own = named.pop(name)
        if arguments:
            if (
                arguments[1:]
                or "input_ids" in named
                or _first_parameter(type(module)) != "input_ids"
            ):
                return None
            named["input_ids"] = arguments[0]
        crossed = []
        if type(whole) is EncoderDecoderCache:
            own, crossed = whole.self_attention_cache, whole.cross_attention_cache.layers
            if not (crossed and all(whole.is_updated.get(i) for i in range(len(crossed)))):
                return None
        if type(own) is not DynamicCache or own.offloading or named.get("use_cache") is False:
            return None
        prefix = "decoder_" * any(name.startswith("decoder_input") for name in named)
        kinds = prefix + "input_ids", prefix + "inputs_embeds"
        tokens = next((x for x in kinds if torch.is_tensor(named.get(x))), None)
        length = own.get_seq_length()
        if not (tokens and length and named[tokens].ndim > 1):
            return None
        count, mask = named[tokens].shape[1], named.get(prefix + "attention_mask")
        if mask is not None and getattr(mask, "shape", ())[1:] != (length + count,):
            return None
        if not 0 < count <= _MOST_TOKENS or named.get(
            "output_attentions", module.config.output_attentions
        ):
            return None
        return cls(
            named, (name, tokens, prefix), whole, own.layers, crossed, length, length + count
        )


@cache
def _first_parameter(kind: Any) -> str:
    return list(inspect.signature(kind.forward).parameters)[1]


class Decoder:
    """Runs one module's steps."""

    def __init__(self, module: Any, compiled: Callable[..., Any]) -> None:
        self._module, self._compiled = module, compiled(static.step, _recording, fullgraph=True)
        self._refusals: dict[Any, Snapshot] = {}

    def __call__(self, step: Step, otherwise: Callable[[], Any]) -> Any:
        kind = step.names, *step.named
        if (refusal := self._refusals.get(kind)) and refusal.holds():
            return otherwise()
        if not (kept := self._keep(step)):
            return otherwise()
        try:
            with kept.room.extended(step.length, step.stop):
                output_type, fields = self._run(step, kept)
        except (
            Unsuited,
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ):
            _log.debug("a model's steps copy their cache", exc_info=True)
        else:
            return output_type(
                **{name: step.cache if x is None else x for name, x in fields.items()}
            )
        output = otherwise()  # which raises again, if the arguments were at fault
        self._refusals[kind] = Snapshot(self._module)
        return output

    def _keep(self, step: Step) -> _Kept | None:
        kept = _kept.get(step.cache)
        if (
            kept
            and kept.room.fits(step.layers, step.stop)
            and step.layers[-1].get_seq_length() == step.length
        ):
            return kept
        if not all(_can_grow(layer, step.length) for layer in step.layers):
            return None
        precisions = {
            x.tilemul_precision for x in self._module.modules() if isinstance(x, SwappedLayer)
        }
        rounds = bool(precisions) and precisions.isdisjoint((None, "tf32"))
        crossed = kept.crossed if kept else Crossed(rounds)
        _kept[step.cache] = kept = _Kept(Room(step.layers, step.stop, rounds), crossed)
        return kept

    def _run(self, step: Step, kept: _Kept) -> tuple[type, dict[str, Any]]:
        room, named = kept.room, dict(step.named)
        if (mask := named.get(name := step.names[2] + "attention_mask")) is not None:
            named[name] = torch.constant_pad_nd(mask, (0, room.end - step.stop))
        length, crossed = (
            torch.scalar_tensor(step.length, dtype=torch.int64, device="cpu"),
            kept.crossed.tensors(step.crossed),
        )
        buffers = [x.tensor for x in room.buffers]
        given = [*filter(torch.is_tensor, named.values()), *crossed]
        others = [x for x in named.values() if not isinstance(x, _SIMPLE)]
        signature = (
            self,
            *[
                (name, x if isinstance(x, _SCALARS) else id(x))
                for name, x in named.items()
                if not torch.is_tensor(x)
            ],
            *named,
            *[(x.shape, x.stride(), x.dtype) for x in given],
            modes(),
        )
        tensors = [*given, length, *buffers]
        if (found := kept.replays.get(signature)) and found[0].holds():
            with suppress(Outdated):
                return found[1], found[2](tensors)
        offsets = [x.offset if x.layer.is_sliding else None for x in room.buffers[::2]]
        crossed_type = step.crossed[0].keys.dtype if crossed else None
        token = _runs.set(runs := [])
        try:
            output_type, fields = self._compiled(
                self._module,
                named,
                step.names,
                length,
                buffers,
                offsets,
                crossed,
                crossed_type,
                room.rounds,
            )
        finally:
            _runs.reset(token)
        if len(runs) == 1 and (replay := Replay(runs[0], tensors, fields)).is_sound:
            kept.replays[signature] = Snapshot(self._module, *others), output_type, replay
        return output_type, fields


_SCALARS = int, float, str, type(None)
_SIMPLE = (*_SCALARS, torch.Tensor)


def _can_grow(layer: Any, length: int) -> bool:
    if (
        type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer)
        or layer.get_seq_length() != length
    ):
        return False
    tensors = layer.keys, layer.values
    is_plain = all(
        type(x) is torch.Tensor and x.ndim == 4 and x.is_cpu and not x.requires_grad
        for x in tensors
    )
    return (
        is_plain
        and layer.keys.shape[2] == layer.values.shape[2]
        and getattr(layer, "sliding_window", 2) > 1
    )


def _recording(backend: Callable[..., Any], graph: Any, inputs: list[Any], **options: Any) -> Any:
    """Code that is not the libraries' own, such as a hook, may count on the cache's true length, or
    do what a replay would leave out."""
    for code in torch._guards.TracingContext.get_traced_code():
        if not _is_stock(code):
            raise Unsuited(f"it runs {code.co_name} of {code.co_filename}")
    run = backend(graph, inputs, **options)

    def recorded(*arguments: Any) -> Any:
        results = run(*arguments)
        _runs.get().append(Run(getattr(run, "native", run), arguments, results))
        return results

    return recorded


def _is_stock(code: CodeType) -> bool:
    """Whether it is Python's own, or one of the libraries'."""
    filename, standard = code.co_filename, Path(os.__file__).parent
    if filename == "<string>":  # what makes a dataclass or a named tuple, unless it is a script
        return code.co_name == "__init__" or code.co_varnames[:1] == ("_cls",)
    folders = (x.__path__[0] + os.sep for x in map(sys.modules.get, _LIBRARIES) if x)
    is_standard = Path(filename).parent in (standard, standard / "collections")
    return is_standard or filename.startswith(("<frozen ", *folders))
