"""`generate` on compiled models: the uncompiled model's tokens, from a cache that grows in
place."""

import copy
import gc
import pickle
import re
import weakref
from functools import lru_cache

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.testing import assert_close
from transformers import DynamicCache

import tilemul as tm
from tilemul.graph.plan import Plan
from tilemul.torch import accelerate, summary
from tilemul.torch.decoding.replay import Replay, Snapshot

COMMON = {"vocab_size": 99, "eos_token_id": None, "bos_token_id": 1, "pad_token_id": 0}
DECODER = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3},
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HALVES = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
SETTINGS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gemma3_text": {**DECODER, **WINDOWS, "num_hidden_layers": 2},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 40, "initializer_range": 0.3},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
    "whisper": {
        **{f"{side}coder_{name}": x for side in ("en", "de") for name, x in HALVES.items()},
        **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.3},
        **{"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    },
}
NEAR = {"atol": 2e-4, "rtol": 1e-4}
IDS = torch.randint(2, 99, (2, 9), generator=torch.Generator().manual_seed(0))
PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(9) >= torch.tensor([[3], [0]])).long()}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@lru_cache
def pair(kind, precision=None):
    """Compiled, and not."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON, **SETTINGS[kind])
    auto = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}.get(kind, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    return accelerate(copy.deepcopy(model), precision=precision, compile=True), model


def calls(monkeypatch, owner, name):
    found, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: found.append(None) or real(*x))
    return found


def same(kind, inputs=PADDED, tokens=12, **options):
    outputs, options = [], options | {"return_dict_in_generate": True, "output_logits": True}
    for model in pair(kind):
        torch.manual_seed(1)
        outputs.append(model.generate(**inputs, max_new_tokens=tokens, **options))
    assert_close(*((x.sequences, x.logits) for x in outputs), **NEAR)
    assert summary(pair(kind)[0]).fallbacks == {}
    return outputs


def tensors(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_family_replays_its_steps_with_no_fallback(kind, monkeypatch):
    replays = calls(monkeypatch, Replay, "__call__")
    sound = {"input_features": torch.randn(2, 8, 20, generator=torch.Generator().manual_seed(0))}
    same(kind, sound if kind == "whisper" else PADDED)
    assert len(replays) == 10
    same(kind, sound if kind == "whisper" else PADDED, num_beams=2)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_token_costs_no_plan_capture_or_copy(kind, monkeypatch):
    same(kind, tokens=135)
    graphs, plans = counters["stats"]["unique_graphs"], calls(monkeypatch, Plan, "__init__")
    checks, copies = (
        calls(monkeypatch, Snapshot, "holds"),
        calls(monkeypatch, torch.Tensor, "copy_"),
    )
    found, expected = same(kind, tokens=134)
    assert (counters["stats"]["unique_graphs"], len(plans)) == (graphs, 0)
    assert (len(checks), len(copies)) == (2, 2 * len(tensors(found.cache)))  # for each room
    for ours, theirs in zip(tensors(found.cache), tensors(expected.cache), strict=True):
        assert_close(ours[1], theirs[1], **NEAR)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3}),
        ("llama", {"stopping_criteria": [transformers.EosTokenCriteria(list(range(20)))]}),
        ("llama", {"cache_implementation": "static"}),
        ("gemma3_text", {"cache_implementation": "static"}),
    ],
)
def test_options(kind, options):
    same(kind, **options)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_guesses_are_cropped_away(kind):
    repeats = {"input_ids": IDS[:1, :4].repeat(1, 3)}
    same(kind, repeats, 25, prompt_lookup_num_tokens=3)
    if kind == "llama":
        same(kind, repeats, assistant_model=pair("qwen3")[0])


def started(kind, steps=2):
    """Each model of the pair, with a cache that it has stepped on."""
    found = []
    for model in pair(kind):
        model(IDS, cache=(cache := DynamicCache(config=model.config)))
        for i in range(steps):
            model(IDS[:, i : i + 1].clone(), cache=cache)
        found.append((model, cache))
    return found


def go_on(both, tokens=IDS[:, :1]):
    assert_close(*(model(tokens.clone(), cache=cache).logits for model, cache in both), **NEAR)
    assert_close(*(tensors(cache) for _, cache in both), **NEAR)


CHANGES = {
    "crop": lambda cache: cache.crop(-3),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
    "write": lambda cache: cache.layers[0].values.mul_(2),
    "replace": lambda cache: setattr(cache.layers[0], "keys", cache.layers[0].keys.flip(2)),
    "drop the oldest": lambda cache: vars(x := cache.layers[0]).update(
        keys=x.keys[:, :, 2:], values=x.values[:, :, 2:]
    ),
    "update": lambda cache: cache.update(*torch.ones(2, 2, 2, 3, 8), 0),
}


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_the_cache_may_be_changed_and_what_was_taken_from_it_is_not(name, holds):
    both = started("llama")
    taken = tensors(both[0][1]) * holds
    taken, before = [*taken[:1], *(x[1].numpy() for x in taken[1:])], copy.deepcopy(taken)
    if name == "write" and holds:  # a write to the very tensor would show in any cache
        go_on(both)
    for _, cache in both:
        CHANGES[name](cache)
    go_on(both), go_on(both, IDS[:, 5:6])
    if holds:
        assert torch.equal(taken[0], before[0])
        assert (taken[1] == before[1][1].numpy()).all()


def test_copies_of_a_cache_go_their_own_ways():
    both = started("llama")
    for duplicate in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        others = [(model, duplicate(cache)) for model, cache in both]
        go_on(others, IDS[:, 3:4]), go_on(both), go_on(others)
    go_on(both, IDS.repeat(1, 5)), go_on(both)
    assert type(both[0][1].layers[0]) is transformers.DynamicLayer


def test_a_step_that_fails_leaves_the_cache_as_it_was(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fast, cache = (both := started("gemma3_text"))[0]
    with pytest.raises(IndexError):
        fast(torch.tensor([[5], [99]]), cache=cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Plan, "run", interrupt)
        fast(IDS[:, :1].clone(), cache=cache)
    go_on(both)


def test_a_cache_that_is_dropped_is_freed():
    cache = started("llama")[0][1]
    memory = weakref.ref(cache.layers[0].keys.untyped_storage())
    del cache
    gc.collect()
    assert memory() is None


def halve(module, _, output):
    return output / 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.model.norm.register_forward_hook(halve),
        lambda x: x.model.layers[0].mlp.up_proj.weight.mul_(2),
        lambda x: setattr(x.model.norm.weight, "data", x.model.norm.weight * 2),
        lambda x: setattr(x.model.layers[0].self_attn, "scaling", 2.0),
    ],
)
def test_a_callback_may_change_the_model_between_tokens(change):
    outputs = []
    for model in map(copy.deepcopy, pair("llama")):

        def processor(ids, scores, model=model):
            if ids.shape[1] == 13:
                change(model)
            return scores

        options = {"max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}
        outputs.append(model.generate(**PADDED, logits_processor=[processor], **options).logits)
    assert_close(*outputs, **NEAR)


def test_a_hook_runs_for_each_token_and_sees_the_true_length():
    fast, lengths = copy.deepcopy(pair("llama")[0]), []
    fast.model.layers[0].register_forward_hook(
        lambda _, __, named, ___: lengths.append(named["cache"].layers[0].keys[0, 0, :, 0]),
        with_kwargs=True,
    )
    fast.generate(**PADDED, max_new_tokens=4)
    assert list(map(len, lengths)) == [9, 10, 11, 12]


def test_precision_holds_keys_in_16_bits():
    for kind in ("llama", "t5"):
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        with torch.inference_mode():
            found, expected = (x.generate(**PADDED, **options) for x in pair(kind, "bfloat16"))
        own = getattr(found.cache, "self_attention_cache", found.cache)
        assert own.layers[0].keys.dtype == torch.bfloat16
        assert (found.logits[2] - expected.logits[2]).norm() < 0.08 * expected.logits[2].norm()


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_padded_prompt_makes_nothing_square(kind):
    ids, mask = IDS.repeat(1, 40), PADDED["attention_mask"].repeat(1, 40)
    with tm.profile() as steps:
        caches = [x.cache for x in same(kind, {"input_ids": ids, "attention_mask": mask}, 1)]
        more = [
            x(ids, mask.repeat(1, 2), cache=y).logits
            for x, y in zip(pair(kind), caches, strict=True)
        ]
    assert_close(*more, **NEAR)
    squares = [x for x in steps if re.search(r"360 x (36.|720)", x.shape)]
    assert squares
    assert all(x.operation == "attention" and "causal" in x.shape for x in squares)


def test_a_pickled_model_generates_for_itself():
    twin = pickle.loads(pickle.dumps(pair("llama")[0]))
    assert twin.generate.module is twin.forward.module is twin


def test_a_compiled_model_is_calibrated_by_generating():
    """Dynamo is switched off meanwhile."""
    models = [copy.deepcopy(x) for x in pair("llama")]
    for model in models:
        accelerate(model, "int4", calibrate=lambda m: m.generate(**PADDED, max_new_tokens=12))
    assert_close(*(x.lm_head.weight.data for x in models))
