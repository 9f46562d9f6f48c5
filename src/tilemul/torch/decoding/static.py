"""What Dynamo captures of a step: a function of tensors alone, which changes only the buffers."""

from typing import Any

import torch
from transformers import Cache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin
from transformers.masking_utils import create_masks_for_generate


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


def step(
    module: Any,
    named: dict[str, Any],
    names: tuple[str, str, str],
    length: Any,
    buffers: list[Any],
    offsets: list[int | None],
    crossed: list[Any],
    crossed_type: Any,
    rounds: bool,
) -> tuple[type, dict[str, Any]]:
    """Gives the output's class and fields, with None for the cache. `names` are those of the cache,
    the tokens and the decoder's prefix."""
    cache_name, tokens_name, prefix = names
    layers = [
        _Layer(buffers[2 * i], buffers[2 * i + 1], length, offset, rounds)
        for i, offset in enumerate(offsets)
    ]
    cache = Cache(layers)
    if crossed:
        others = [DynamicLayer() for _ in crossed[::2]]
        for i, layer in enumerate(others):
            layer.keys, layer.values = (x.to(crossed_type) for x in crossed[2 * i : 2 * i + 2])
            layer.is_initialized = True
        cache = EncoderDecoderCache(cache, Cache(others))
    named, (batch, tokens) = {**named, cache_name: cache}, named[tokens_name].shape[:2]
    mask = named.get(prefix + "attention_mask")
    if mask is not None or any(layer.is_sliding for layer in layers):  # as `generate` would do
        named[prefix + "attention_mask"] = getattr(
            module, "create_masks_for_generate", create_masks_for_generate
        )(
            config=module.config,
            inputs_embeds=torch.empty(batch, tokens, 0, dtype=module.dtype),
            attention_mask=mask,
            cache=cache,
            position_ids=named.get(prefix + "position_ids"),
        )
    output = type(module).forward(module, **named)
    assert all(layer.added == [tokens] for layer in layers)
    return type(output), {name: None if x is cache else x for name, x in output.items()}
