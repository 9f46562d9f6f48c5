"""The memory that a `DynamicCache` grows in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...core.counting import round_up
from .. import private

_GRAIN = 128  # tokens. Few sizes of room mean few plans.


def can_grow(layer: Any, length: int) -> bool:
    """Whether it is one of Transformers' plain layers, with that many tokens behind it."""
    if (
        type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer)
        or layer.get_seq_length() != length
    ):
        return False
    tensors, window = (layer.keys, layer.values), getattr(layer, "sliding_window", length + 1)
    if not all(type(x) is torch.Tensor and x.ndim == 4 and x.is_cpu for x in tensors):
        return False
    has_window = layer.keys.shape[2] == layer.values.shape[2] >= min(length, window - 1) > 0
    return has_window and not any(x.requires_grad for x in tensors)


class Buffer:
    """One layer's keys, or its values, by position from `offset` on."""

    def __init__(self, layer: Any, name: str, end: int, rounds: bool) -> None:
        self.layer, self.name, self.offset = layer, name, _first_kept(layer)
        self._rounds, self._length = rounds, end - self.offset
        self.form = self._wanted()
        self.view: Any = None  # the latest that the layer was given
        self._stop = 0  # from there on it holds zeros
        self._renew()

    def _wanted(self) -> tuple[Any, ...]:
        x = getattr(self.layer, self.name)
        shape = (*x.shape[:2], self._length, *x.shape[3:])
        return shape, _held_as(x.dtype, self._rounds)

    def _renew(self, values: Any = None) -> None:
        with private.unobserved():  # zeros, since attention that is not fused weighs every place
            tensor = torch.zeros(self.form[0], dtype=self.form[1], device="cpu")
        torch._dynamo.mark_static(tensor, [1, 3])
        if values is not None:
            tensor.copy_(values)
        self._strides = tensor.stride()
        self.tensor, self._count_views = tensor, private.view_counter(tensor)

    def _span(self, first: int, stop: int) -> Any:
        """Far quicker than a slice."""
        (batch, heads, _, depth), strides = self.form[0], self._strides
        start = (first - self.offset) * strides[2]
        return self.tensor.as_strided((batch, heads, stop - first, depth), strides, start)

    def can_take(self) -> bool:
        return self._wanted() == self.form and _first_kept(self.layer) >= self.offset

    def show(self, first: int, stop: int) -> None:
        """Gives the layer a view of those positions, which starts with what it had. Ctrl-C can
        come at any call, so what must change together does so in one assignment."""
        if getattr(self.layer, self.name) is not self.view:
            self._take(getattr(self.layer, self.name))
        vars(self.layer)[self.name] = self.view = self._span(first, stop)
        if self._count_views() > 1:  # another's, which must never change: it keeps that memory
            self._renew(self.tensor)
            vars(self.layer)[self.name] = self.view = self._span(first, stop)
        if stop < self._stop:  # a token that was cropped may have left a NaN
            self._span(stop, self._stop).zero_()
        self._stop = stop

    def _take(self, tensor: Any) -> None:
        """A tensor that has only been cropped is in its place already."""
        span, self.view = (first := _first_kept(self.layer), first + tensor.shape[2]), None
        if not tensor.is_set_to(self._span(*span)):
            if self._count_views():
                self._renew()
            self._span(*span).copy_(tensor)


class Room:
    """Each layer has room up to the position `end`. With `rounds`, float32 is held as bfloat16."""

    def __init__(self, layers: Sequence[Any], stop: int, rounds: bool) -> None:
        longest = max(layer.keys.shape[2] for layer in layers)
        self.end = round_up(stop + max(longest // 4, _GRAIN // 2), _GRAIN)
        self.layers, self.rounds = list(layers), rounds
        self.buffers = [
            Buffer(layer, name, self.end, rounds) for layer in layers for name in ("keys", "values")
        ]

    def is_as_left(self, layers: list[Any]) -> bool:
        return layers == self.layers and all(
            getattr(x.layer, x.name) is x.view for x in self.buffers
        )

    def can_take(self, layers: list[Any]) -> bool:
        return layers == self.layers and all(map(Buffer.can_take, self.buffers))

    def extend(self, length: int, stop: int, write: Callable[[], Any]) -> Any:
        """`write` fills those positions. If it fails, the layers are as they were."""
        sliding = {layer: _first_kept(layer) for layer in self.layers if layer.is_sliding}
        kept = {
            layer: first if layer.record_past else max(first, stop - layer.sliding_window + 1)
            for layer, first in sliding.items()
        }
        try:
            self._show(kept, stop)
            return write()
        except BaseException:
            self._show(sliding, length)
            raise

    def _show(self, firsts: dict[Any, int], stop: int) -> None:
        for buffer in self.buffers:
            buffer.show(firsts.get(buffer.layer, 0), stop)
        for layer in firsts:
            layer.cumulative_length = stop


class Crossed:
    """The keys and values that an encoder gave, which no step changes. A model reads the cache's
    own as they are, so steps get a rounded copy; or with `has_beams`, those of each input once."""

    def __init__(self, layers: Sequence[Any], rounds: bool, has_beams: bool = False) -> None:
        self._seen, self._held, self.beams = list[Any](), list[Any](), 1
        if not (rounds or has_beams):
            return
        with private.unobserved():
            for layer in layers:  # inference mode would hide a write
                layer.keys, layer.values = (
                    x.clone() if x.is_inference() else x for x in (layer.keys, layer.values)
                )
        found = _tensors(layers)
        self._seen, self.beams = [(x, x._version) for x in found], _run(found) if has_beams else 1
        self._held = [x[:: self.beams].to(_held_as(x.dtype, rounds)).contiguous() for x in found]

    def tensors(self, layers: Sequence[Any]) -> list[Any]:
        """Once anything has changed them, they are the cache's own."""
        found = _tensors(layers)
        pairs = zip(found, self._seen, strict=False)
        if len(found) != len(self._seen) or any(
            x is not y or x._version != n for x, (y, n) in pairs
        ):
            self._seen, self._held, self.beams = [], [], 1
        return self._held or found

    def is_unmoved_by(self, layers: Sequence[Any], order: Any) -> bool:
        """Whether each sequence would get the values that it has."""
        inputs = torch.arange(len(self.tensors(layers)[0]) * self.beams) // self.beams
        return bool(torch.equal(order.long() // self.beams, inputs))


def _tensors(layers: Sequence[Any]) -> list[Any]:
    return [x for layer in layers for x in (layer.keys, layer.values)]


def _run(tensors: list[Any]) -> int:
    """The most sequences that the batch can be cut into runs of, so that each run's are equal."""
    run = batch = len(tensors[0])
    for i in range(1, batch):
        if i % run and not all(torch.equal(x[i - 1], x[i]) for x in tensors):
            run = math.gcd(run, i)
    return run


def _first_kept(layer: Any) -> int:
    """The position of a layer's first value. A sliding window has dropped the ones before."""
    return int(layer.cumulative_length - layer.values.shape[2]) if layer.is_sliding else 0


def _held_as(dtype: Any, rounds: bool) -> Any:
    return torch.bfloat16 if rounds and dtype == torch.float32 else dtype
