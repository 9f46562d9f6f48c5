"""What Dynamo captures of a step: a function of tensors alone, which changes only the buffers."""

from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin
from transformers.masking_utils import create_masks_for_generate

from .steps import Names


class _Layer(CacheLayerMixin):
    """As Transformers' static layer. The mask hides places that are empty, or past a window."""

    is_compileable = True

    def __init__(self, keys: Any, values: Any, length: Any, offset: Any, rounds: bool) -> None:
        """Only a sliding layer has an offset."""
        self.keys, self.values, self.length, self.rounds = keys, values, length, rounds
        self.is_initialized, self.is_sliding = True, offset is not None
        self.offset = 0 if offset is None else offset
        self.added: list[int] = []

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        places = torch.arange(keys.shape[2]) + (self.length - self.offset)
        self.length = self.length + keys.shape[2]
        self.added.append(keys.shape[2])
        for held, new in ((self.keys, keys), (self.values, values)):
            assert held.dtype == new.dtype or (self.rounds and new.dtype == torch.float32)
            held.index_copy_(2, places, new.to(held.dtype))
        return self.keys.to(keys.dtype), self.values.to(values.dtype)

    def get_mask_sizes(self, _: int) -> tuple[int, int]:
        return self.keys.shape[2], self.offset

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return int(self.keys.shape[2])


class Held(NamedTuple):
    """A cache's tensors. The lists have each layer's keys, and then its values."""

    length: Any
    buffers: list[Any]
    offsets: list[int | None]
    crossed: list[Any]
    crossed_type: Any  # before they were rounded
    beams: int  # sequences for each of their rows
    rounds: bool


def _is_causal(config: Any, named: dict[str, Any]) -> bool:
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    flags = named.get("is_causal"), getattr(config, "is_causal", None)
    return not is_bidirectional and False not in flags


def step(
    module: Any, named: dict[str, Any], names: Names, held: Held
) -> tuple[type, dict[str, Any]]:
    """Gives the output's class and fields, with None for the cache."""
    if not torch.compiler.is_dynamo_compiling():
        raise NotImplementedError("Dynamo is switched off")
    if not _is_causal(getattr(module.config, "text_config", module.config), named):
        raise NotImplementedError("only a causal mask hides the places that are empty")
    layers = [
        _Layer(held.buffers[2 * i], held.buffers[2 * i + 1], held.length, offset, held.rounds)
        for i, offset in enumerate(held.offsets)
    ]
    cache = Cache(layers)
    if held.crossed:
        crossed, others = [x.to(held.crossed_type) for x in held.crossed], []
        if held.beams > 1:
            crossed = [x[:, None].expand(-1, held.beams, -1, -1, -1).flatten(0, 1) for x in crossed]
        for keys, values in zip(crossed[::2], crossed[1::2], strict=True):
            others.append(layer := DynamicLayer())
            layer.keys, layer.values, layer.is_initialized = keys, values, True
        cache = EncoderDecoderCache(cache, Cache(others))
    named, (batch, tokens) = {**named, names.cache: cache}, named[names.tokens].shape[:2]
    if named.get(names.mask) is not None or any(layer.is_sliding for layer in layers):
        # As `generate` does for a static cache.
        create_masks = getattr(module, "create_masks_for_generate", create_masks_for_generate)
        named[names.mask] = create_masks(
            config=module.config,
            inputs_embeds=torch.empty(batch, tokens, 0, dtype=module.dtype),
            attention_mask=named.get(names.mask),
            cache=cache,
            position_ids=named.get(names.positions),
        )
    output = type(module).forward(module, **named)
    assert all(layer.added == [tokens] for layer in layers)
    return type(output), {name: None if x is cache else x for name, x in output.items()}
