"""`generate` on compiled models: the uncompiled model's tokens, from a cache that grows in
place."""

import copy
import gc
import pickle
import re
import sys
import weakref
from contextlib import ExitStack
from functools import lru_cache
from itertools import count

import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.testing import assert_close
from transformers import DynamicCache

import tilemul as tm
from tilemul.graph.plan import Plan
from tilemul.torch import accelerate, summary
from tilemul.torch.decoding import room
from tilemul.torch.decoding.decoder import Decoder
from tilemul.torch.decoding.replay import Replay, Snapshot
from tilemul.torch.decoding.steps import step_of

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


@pytest.fixture(autouse=True, scope="module")
def _all_models_first():
    """Each new class of model outdates Dynamo's captures of the others."""
    for kind in SETTINGS:
        pair(kind)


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


@pytest.mark.parametrize("rows", [[0, 1], [0, 0, 1]])
def test_beams_share_their_encoders_keys(rows, monkeypatch):
    inputs = {name: x[rows] for name, x in PADDED.items()}
    with tm.profile() as steps:
        caches = [x.cache.cross_attention_cache for x in same("t5", inputs, 4, num_beams=3)]
    assert_close(*map(tensors, caches), **NEAR)
    assert any(x.shape.startswith(f"{8 * len(rows)} of 3 x 9,") for x in steps)
    moves = calls(monkeypatch, transformers.DynamicLayer, "reorder_cache")
    pair("t5")[0].generate(**inputs, max_new_tokens=4, num_beams=3)
    assert len(moves) == 4  # of the decoder's own keys


@pytest.mark.parametrize("change", ["write", "cross over"])
def test_beams_that_come_to_differ_share_no_more(change):
    encoded, logits = pair("t5")[1].encoder(IDS[[0, 0, 1, 1]]), []
    for model in pair("t5"):
        named = {"encoder_outputs": encoded, "decoder_input_ids": IDS[0, :4, None].clone()}
        cache = pair("t5")[1](**named).cache
        reorder = getattr(model, "_reorder_cache", type(cache).reorder_cache)
        reorder(cache, torch.tensor([1, 0, 2, 2]))
        if change == "write":
            cache.cross_attention_cache.layers[0].values[1] *= 2
        reorder(cache, torch.tensor([1, 0, 3, 2] if change == "write" else [2, 0, 3, 1]))
        logits.append(model(**named, cache=cache).logits)
    assert_close(*logits, **NEAR)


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
        ("gemma3_text", {"cache_implementation": "static"}),
    ],
)
def test_options(kind, options):
    same(kind, **options)


def test_guesses_are_cropped_away():
    repeats = {"input_ids": IDS[:1, :4].repeat(1, 3)}
    same("gemma3_text", repeats, 25, prompt_lookup_num_tokens=3)
    same("gemma3_text", repeats, assistant_model=pair("llama")[0])


def started(kind, steps=2):
    """Each model of the pair, with a cache that it has stepped on."""
    found = []
    for model in pair(kind):
        pair(kind)[1](IDS, cache=(cache := DynamicCache(config=model.config)))
        for i in range(steps):
            model(IDS[:, i : i + 1].clone(), cache=cache)
        found.append((model, cache))
    return found


def go_on(both, tokens=IDS[:, :1], **named):
    assert_close(*(x(tokens.clone(), cache=cache, **named).logits for x, cache in both), **NEAR)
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


def test_a_token_that_is_cropped_leaves_no_nan_in_the_room():
    """Attention that is not fused weighs the empty places too, by zero."""
    fast, cache = started("llama", 3)[0]
    cache.layers[0].values[:, :, -2:] = torch.nan
    cache.crop(-2)
    fast(IDS[:, :1].clone(), cache=cache)
    assert torch.empty(0).set_(cache.layers[0].values.untyped_storage()).isfinite().all()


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


@pytest.mark.parametrize("holds", [False, True])
def test_ctrl_c_may_come_at_any_call(holds):
    (fast, _), (_, before) = started("gemma3_text")
    before = copy.deepcopy(before)

    def interrupt(frame, event, _):
        is_call = event in ("call", "c_return") and frame.f_code.co_filename == room.__file__
        if is_call and next(moments) == 0:
            raise KeyboardInterrupt

    for last in count():
        moments, cache = count(-last), copy.deepcopy(before)
        fast(IDS[:, :1].clone(), cache=cache)
        held, expected = tensors(cache) * holds, copy.deepcopy(tensors(cache))
        try:
            sys.setprofile(interrupt)
            fast(IDS[:, 1:2].clone(), cache=cache)
            break
        except KeyboardInterrupt:
            assert all(map(torch.equal, tensors(cache) + held, expected * 2))
            assert [x.get_seq_length() for x in cache.layers] == [12, 12]
        finally:
            sys.setprofile(None)
    assert last > 20


def test_a_cache_that_is_dropped_is_freed():
    cache = started("llama")[0][1]
    memory = weakref.ref(cache.layers[0].keys.untyped_storage())
    del cache
    gc.collect()
    assert memory() is None


def test_a_callback_may_change_the_model_between_tokens(monkeypatch):
    def generate(model, undo):
        layer, norm = model.model.layers[0], model.model.norm
        monkeypatch.setattr(layer, "lengths", torch.tensor(0), raising=False)

        def hook(module, _, named, output):
            module.lengths = module.lengths + named["cache"].layers[0].keys.shape[2]
            return output / 2

        def processor(ids, scores):
            if ids.shape[1] == 11:
                undo.callback(layer.mlp.up_proj.weight.mul_(2).div_, 2)
            elif ids.shape[1] == 12:
                monkeypatch.setattr(norm.weight, "data", norm.weight * 2)
            elif ids.shape[1] == 13:
                monkeypatch.setattr(layer.self_attn, "scaling", 2.0)
            elif ids.shape[1] == 15:
                undo.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            return scores

        options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
        logits = model.generate(**PADDED, logits_processor=[processor], **options).logits
        assert layer.lengths == sum(range(16, 21))  # the hook saw the cache's true lengths
        return logits

    tries = calls(monkeypatch, Decoder, "_run")
    with ExitStack() as undo:
        assert_close(*(generate(model, undo) for model in pair("llama")), **NEAR)
    assert len(tries) == 8  # with the hook, only one of the model and one of its base
    monkeypatch.undo()
    assert not same("llama")[0].cache.layers[0].keys.is_contiguous()


def test_an_adapter_may_be_merged_between_tokens():
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(copy.deepcopy(pair("llama")[1]), settings).eval()
    models = accelerate(copy.deepcopy(plain), compile=True), plain
    both = [(x.get_base_model(), started("llama", 0)[1][1]) for x in models]
    go_on(both)
    for model in models:
        model.merge_adapter()
    go_on(both)


def test_attention_that_is_not_causal_sees_no_empty_place():
    go_on(started("llama"), is_causal=False)


def test_tokens_whose_types_may_change_the_mask_are_no_step():
    model, cache = started("llama", 0)[0]
    assert step_of(model, (IDS,), {"cache": cache}, "cache")
    assert not step_of(model, (IDS,), {"cache": cache, "token_type_ids": IDS}, "cache")


def test_dynamo_may_be_switched_off():
    both = started("llama")
    with torch.compiler.set_stance("force_eager"):
        go_on(both, use_cache=True)


def test_a_gradient_passes_through_the_cache():
    gradients = []
    for model in (copy.deepcopy(x).requires_grad_(False) for x in pair("llama")):
        cache, embeddings = started("llama", 0)[1][1], torch.ones(2, 1, 32, requires_grad=True)
        with torch.enable_grad():
            model(IDS[:, :1].clone(), cache=cache)
            model(inputs_embeds=embeddings, cache=cache)
            model(IDS[:, :1].clone(), cache=cache).logits.sum().backward()
        gradients.append(embeddings.grad)
    assert_close(*gradients, **NEAR)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_precision_holds_keys_in_16_bits(kind):
    (fast, plain), named, tokens = pair(kind, "bfloat16"), {}, "input_ids"
    with torch.inference_mode():
        if kind == "t5":
            named, tokens = {"encoder_outputs": plain.encoder(IDS)}, "decoder_input_ids"
        caches = [plain(**named, **{tokens: IDS}).cache for _ in range(2)]
        for i in range(2):
            named[tokens] = IDS[:, i : i + 1].clone()
            found, expected = fast(**named, cache=caches[0]), plain(**named, cache=caches[1])
    own = getattr(found.cache, "self_attention_cache", found.cache)
    assert own.layers[0].keys.dtype == torch.bfloat16
    assert (found.logits - expected.logits).norm() < 0.08 * expected.logits.norm()


def test_a_padded_prompt_makes_nothing_square():
    kind, ids, mask = "gemma3_text", IDS.repeat(1, 40), PADDED["attention_mask"].repeat(1, 40)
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
    twin = pickle.loads(pickle.dumps(pair("t5")[0]))
    assert twin.generate.module is twin.forward.module is twin._reorder_cache.module is twin


def test_a_compiled_model_is_calibrated_by_generating():
    """Dynamo is switched off meanwhile."""
    models = [copy.deepcopy(x) for x in pair("llama")]
    for model in models:
        accelerate(model, "int4", calibrate=lambda m: m.generate(**PADDED, max_new_tokens=12))
    assert_close(*(x.lm_head.weight.data for x in models))
