"""Transformers' mixtures of experts, against the same models with the same rounded values."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch_models import NEAR, SIZES, pair, seeded, tiny, twins

import tilemul as tm
from tilemul.torch import accelerate, summary

pytestmark = pytest.mark.usefixtures(seeded.__name__)

SHARED = {**SIZES, "num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 2}
KINDS = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 48},
    "qwen3_moe": {"num_experts": 19, "moe_intermediate_size": 40, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 32},  # square, and inputs first
}
EXPERTS = "model.layers.0.mlp.experts"


def mixture(kind):
    model = tiny(kind, **SHARED, **KINDS[kind])
    for x in model.model.layers[0].mlp.parameters():  # so that the experts decide the logits
        x.data.normal_(std=0.2)
    return model


def tokens(batch=2, length=3):
    return torch.randint(4, 99, (batch, length))


def profiled(model, ids):
    with tm.profile() as calls:
        logits = model(ids, use_cache=False).logits
    return logits, [x.types for x in calls if x.operation == "grouped_matmul"]


def holds_no_floats(model):
    return all(x.held.floats is None for x in model.parameters() if hasattr(x, "held"))


@pytest.mark.parametrize(("kind", "format"), list(zip(KINDS, [None, "int8", "mxfp4"], strict=True)))
def test_experts_are_swapped(kind, format):
    (fast, plain), ids = twins(mixture(kind), format), tokens()
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            logits, products = profiled(fast, ids)
            assert_close(logits, plain(ids).logits, **NEAR)
        assert len(products) == 2
        assert holds_no_floats(fast)
    report = summary(fast)
    assert report.swapped[EXPERTS] == (format or "float32")
    left = sum(
        x.numel() for name in report.left for x in fast.get_submodule(name).parameters(False)
    )
    assert report.covered == pytest.approx(1 - left / plain.num_parameters())


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_compiled_mixture_has_no_fallback(kind):
    fast, plain = twins(mixture(kind), {"": "int8", EXPERTS: "mxfp4", "model.embed_tokens": "int8"})
    accelerate(fast, compile=True)
    for ids in (tokens(), tokens(3, 2)):
        logits, products = profiled(fast, ids)
        assert_close(logits, plain(ids).logits, **NEAR)
        assert products == ["float32 x packed mxfp4"] * 2
    assert summary(fast).fallbacks == {}
    assert holds_no_floats(fast)
    for model in (fast, plain):
        model.get_submodule(EXPERTS).down_proj[1] += 0.5
    assert_close(fast(ids, use_cache=False).logits, plain(ids).logits, **NEAR)


@pytest.mark.parametrize(("k", "dim", "largest"), [(3, -1, True), (5, 0, False), (37, 1, True)])
def test_a_compiled_topk_is_a_stable_sort(k, dim, largest):
    x = torch.randint(-4, 4, (6, 37)).float()
    x[2, 3:9], x[3, 4], x[4, 5] = torch.nan, torch.inf, -torch.inf
    top = torch.compile(lambda x: x.topk(k, dim, largest), backend="tilemul")
    with tm.profile() as steps:
        found = top(x)
    assert steps
    for ours, theirs in zip(found, x.sort(stable=True, dim=dim, descending=largest), strict=True):
        assert_close(ours, theirs.narrow(dim, 0, k), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_gradients_and_an_optimisers_steps(kind):
    models, ids = pair(mixture(kind)), tokens()
    optimisers = [torch.optim.SGD(x.train().parameters(), 0.1) for x in models]
    for _ in range(2):
        for model, optimiser in zip(models, optimisers, strict=True):
            optimiser.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimiser.step()
        assert_close(*([x.grad for x in model.parameters()] for model in models), **NEAR)
    assert_close(*(x.eval()(ids).logits for x in models), **NEAR)
    assert summary(models[0]).swapped[EXPERTS] == "float32"


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_writes_state_dicts_and_copies(kind):
    (fast, plain), ids = twins(mixture(kind), "int8"), tokens()
    assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(twin(ids).logits, fast(ids).logits)
        assert summary(twin.double().float()).swapped[EXPERTS] == "int8"
        assert torch.equal(twin(ids).logits, fast(ids).logits)

    for model in (fast, plain):
        model.get_submodule(EXPERTS).down_proj.data[:, 3] += 0.25
    assert_close(fast(ids).logits, plain(ids).logits, **NEAR)
    assert summary(fast).swapped[EXPERTS] == "int8, float32"
    accelerate(fast, {f"{EXPERTS}.down_proj": "int4"}).load_state_dict(mixture(kind).state_dict())
    assert summary(fast).swapped[EXPERTS] == "int8, int4"

    experts, theirs = (x.get_submodule(EXPERTS) for x in (fast, plain))
    plain.load_state_dict(fast.state_dict())
    experts.down_proj.data = theirs.down_proj.data  # which is then read where it lies
    theirs.down_proj.mul_(2)
    for model in (fast, pickle.loads(pickle.dumps(fast))):
        assert_close(model(ids).logits, plain(ids).logits, **NEAR)


@torch.no_grad()
def test_given_stacks_are_used_as_they_are():
    model = mixture("mixtral")
    experts = model.get_submodule(EXPERTS)
    stack = tm.pack(experts.down_proj.mT, "mxfp4")
    with pytest.raises(ValueError, match="shape"):
        accelerate(model, {f"{EXPERTS}.gate_up_proj": stack})
    accelerate(model, {f"{EXPERTS}.down_proj": stack})
    assert experts.down_proj.held.packed is stack
    assert torch.equal(experts.down_proj, torch.from_numpy(stack.unpack()).mT)


@torch.no_grad()
def test_experts_that_are_skipped_or_patched_are_left():
    assert summary(accelerate(mixture("mixtral"), skip=[EXPERTS])).left[EXPERTS] == "skipped"
    model = mixture("mixtral")
    model.get_submodule(EXPERTS).forward = lambda x, *_: x
    assert summary(accelerate(model, "int8")).left[EXPERTS] == "it has its own forward"


@torch.no_grad()
def test_calls_that_only_the_experts_own_code_understands():
    models = twins(mixture("mixtral"), "int8")
    x, shares = torch.randn(3, 32), torch.rand(3, 2)
    for which in ([[0, 1], [3, 3], [2, 0]], [[0, 4], [4, 4], [2, 1]]):  # it skips the index 4
        named = {"top_k_weights": shares, "top_k_index": torch.tensor(which)}
        for model in models:
            model.set_experts_implementation("eager")
        assert_close(*(model.get_submodule(EXPERTS)(x, **named) for model in models), **NEAR)


@torch.no_grad()
def test_dequantised_mxfp4_is_packed_again_without_loss():
    blocks = torch.randint(256, (5, 32, 1, 16), dtype=torch.uint8)
    blocks[0] &= 0x99  # so that some groups have no large code
    blocks[1] &= 0xBB
    scales = torch.randint(115, 130, (5, 32, 1), dtype=torch.uint8)
    values = transformers.integrations.mxfp4.convert_moe_packed_tensors(blocks, scales)
    experts = mixture("gpt_oss").bfloat16().get_submodule(EXPERTS)
    experts.down_proj.copy_(values)
    assert torch.equal(accelerate(experts, "mxfp4").down_proj, values)
    assert experts.down_proj.held.packed.nbytes < 0.3 * values.nbytes
