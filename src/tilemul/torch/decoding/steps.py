"""Which calls are steps on a cache."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache, EncoderDecoderCache

_MOST_TOKENS = 32  # More repay a plan of their own, and one copy of the cache.


class Names(NamedTuple):
    """Of a model's arguments."""

    cache: str
    tokens: str
    mask: str
    positions: str


class Step(NamedTuple):
    """A call with a few tokens, on a `DynamicCache` that has some already."""

    named: dict[str, Any]  # its arguments, but for the cache
    names: Names
    cache: Any
    layers: list[Any]
    crossed: list[Any]  # the layers of an encoder's keys and values
    length: int
    stop: int


def cache_name(named: dict[str, Any]) -> str | None:
    return next((name for name, x in named.items() if isinstance(x, Cache)), None)


def crossed_layers(cache: Any) -> list[Any]:
    """Those of an encoder's keys and values, if the cache has them all."""
    layers = cache.cross_attention_cache.layers if type(cache) is EncoderDecoderCache else []
    return layers if all(cache.is_updated.get(i) for i in range(len(layers))) else []


def step_of(module: Any, arguments: Any, named: dict[str, Any], name: str) -> Step | None:
    whole = own = (named := dict(named)).pop(name)
    if arguments:
        first = _first_parameter(type(module).forward)
        if arguments[1:] or first != "input_ids" or first in named:
            return None
        named["input_ids"] = arguments[0]
    if crossed := crossed_layers(whole):
        own = whole.self_attention_cache
    if type(own) is not DynamicCache or own.offloading or named.get("use_cache") is False:
        return None
    if named.get("output_attentions") or module.config.output_attentions:  # they are as long as it
        return None
    prefix = "decoder_" * any(name.startswith("decoder_input") for name in named)
    ids = prefix + "input_ids"
    tokens = ids if named.get(ids) is not None else prefix + "inputs_embeds"
    names = Names(name, tokens, prefix + "attention_mask", prefix + "position_ids")
    length, mask = own.get_seq_length(), named.get(names.mask)
    if not (length and torch.is_tensor(named.get(tokens)) and named[tokens].ndim > 1):
        return None
    stop = length + named[tokens].shape[1]
    if mask is not None and getattr(mask, "shape", ())[1:] != (stop,):
        return None
    if not length < stop <= length + _MOST_TOKENS:
        return None
    if stop > length + 1 and not crossed and _has_other_tensors(named, names):
        return None
    if torch.is_grad_enabled() and _needs_gradients([named, *map(vars, own.layers + crossed)]):
        return None
    return Step(named, names, whole, own.layers, crossed, length, stop)


def _has_other_tensors(named: dict[str, Any], names: Names) -> bool:
    """Such as a picture, or the types of tokens, which may let a token see later ones."""
    return any(torch.is_tensor(x) for name, x in named.items() if name not in names)


def _needs_gradients(tree: Any) -> bool:
    return any(torch.is_tensor(x) and x.requires_grad for x in tree_leaves(tree))


@cache
def _first_parameter(forward: Any) -> str:
    return list(inspect.signature(forward).parameters)[1]
