"""An accelerated model trains as PyTorch's own does."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_models import CAN_EXPORT, LAYERS, NEAR, SIZES, mlp, pair, products, seeded, tiny, twins

from tilemul.torch import accelerate, summary

pytestmark = [
    pytest.mark.usefixtures(seeded.__name__),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters()}


def penalised(model, x):
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    return slope.square().sum()


LOSSES = {
    "plain": lambda model, x: model(x).relu_().square().sum(),
    "twice": penalised,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).square().sum(),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True).square().sum(),
    "decay": lambda model, x: model(x).sum() + sum(w.square().sum() for w in model.parameters()),
    "mapped": lambda model, x: torch.vmap(model)(torch.stack([x, 2 * x])).square().sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["linear", "vector", "conv1d", "same", "reflect", "block", "mlp"])
def test_every_parameter_gets_its_gradient(name, loss):
    make, shape = LAYERS[name]
    if (name, loss) in {("block", "plain"), ("block", "mapped")}:
        make, shape = LAYERS["strided"]  # PyTorch's own Block can do neither
    (fast, plain), x = pair(make()), torch.randn(shape, requires_grad=True)
    for model in (fast, plain):
        LOSSES[loss](model, x).backward()
    assert_close(gradients(fast), gradients(plain), **CLOSE)


@pytest.mark.parametrize("format", [None, "int8"])
def test_function_transforms(format):
    (fast, plain), x = twins(mlp(), format), torch.randn(40)
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        assert_close(transform(fast)(x), transform(plain)(x), **NEAR)

    def by_parameters(model):
        values = {name: w.detach() for name, w in model.named_parameters()}
        return torch.func.grad(lambda w: torch.func.functional_call(model, w, x).sum())(values)

    def tangent(model):
        with (forward := torch.autograd.forward_ad).dual_level():
            return forward.unpack_dual(model(forward.make_dual(x, x))).tangent

    for method in (by_parameters, tangent):
        assert_close(method(fast), method(plain), **NEAR)


OPTIMISERS = {
    "sgd": lambda x: torch.optim.SGD(x, 0.01, momentum=0.9, weight_decay=0.1),
    "foreach": lambda x: torch.optim.AdamW(x, eps=1e-3, foreach=True),
    "fused": lambda x: torch.optim.Adam(x, eps=1e-3, fused=True),
    "lbfgs": lambda x: torch.optim.LBFGS(x, 0.1, max_iter=2),
}


def train(model, optimiser, x):
    def loss():
        optimiser.zero_grad()
        (value := model(x).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        return value

    for _ in range(3):
        torch.manual_seed(1)
        optimiser.step(loss)


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("format", [None, "int4"])
def test_an_optimiser_from_before_accelerate(name, format):
    fast, x = mlp(), torch.randn(5, 40)
    optimiser, plain = OPTIMISERS[name](fast.parameters()), twins(copy.deepcopy(fast), format)[1]
    train(accelerate(fast, format).requires_grad_(), optimiser, x)
    train(plain.train(), OPTIMISERS[name](plain.parameters()), x)
    assert_close(fast.state_dict(), plain.state_dict(), **NEAR)
    assert_close(fast.eval()(x), plain.eval()(x), **NEAR)
    assert products(fast, x) == 2


def test_an_optimiser_whose_weight_had_to_be_replaced_says_so():
    model = mlp()
    optimiser, pending = torch.optim.SGD(model.parameters()), model(torch.ones(40))
    accelerate(model)(torch.ones(40)).sum().backward()
    with pytest.raises(RuntimeError, match="make the optimiser after"):
        optimiser.step()
    assert pending.grad_fn


@pytest.mark.parametrize("format", [None, "bfloat16", "int8"])
def test_only_quantised_weights_are_frozen_and_inference_needs_no_no_grad(format):
    model, x = mlp(), torch.randn(3, 40)
    model[3].requires_grad_(False)
    result = accelerate(model, format)(x)
    for each in (model.double().float(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [w.requires_grad for w in each.parameters()] == [format != "int8", True, False]
        assert products(each, x) == 2
    assert result.requires_grad


def test_hooks_on_weights_and_autocast():
    (_, plain), x, seen = pair(mlp()), torch.randn(3, 40), []
    fast = copy.deepcopy(plain)
    fast[0].weight.register_hook(seen.append)
    accelerate(fast)[3].weight.register_hook(seen.append)
    fast.double().float()
    for model in (fast, plain):
        with torch.autocast("cpu"):
            loss = model(x).sum()
        loss.backward()
    assert_close(seen, [plain[3].weight.grad, plain[0].weight.grad], atol=0.03, rtol=0.03)


@pytest.mark.parametrize("name", ["mlp", "block"])
@pytest.mark.parametrize("how", ["compile", "export"][: 1 + CAN_EXPORT])
def test_a_captured_model_trains(name, how):
    torch.compiler.reset()
    make, shape = LAYERS[name]
    (fast, plain), x = pair(make()), torch.randn(shape)
    if how == "compile":
        captured = torch.compile(fast, backend="aot_eager", fullgraph=True)
    else:
        fast = captured = torch.export.export(fast, (x,)).module()
    for model in (captured, plain):
        train(model, OPTIMISERS["sgd"](model.parameters()), x)
    assert_close(gradients(fast), gradients(plain), **CLOSE)


@pytest.mark.skipif(not CAN_EXPORT, reason="this PyTorch cannot export a tensor subclass")
def test_a_decomposed_program_runs_and_says_that_it_cannot_train():
    (fast, plain), x = pair(mlp()), torch.randn(3, 40, requires_grad=True)
    program = torch.export.export(fast, (x,)).run_decompositions()
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(loaded(x), plain(x), **NEAR)
    with pytest.raises(RuntimeError, match="cannot train"):
        program.module()(x).sum().backward()
    loaded.requires_grad_(False)
    assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (loaded, plain)), **NEAR)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model_with_tied_weights(kind):
    fast, plain = pair(tiny(kind, **SIZES, intermediate_size=48, tie_word_embeddings=True))
    ids = torch.randint(99, (2, 7))
    for model in (fast, plain):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimiser.step()
    assert_close(gradients(fast), gradients(plain), **CLOSE)


@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "prompt"])
@pytest.mark.parametrize("first", ["peft", "accelerate"])
def test_adapters_train_and_merge(method, first):
    import peft

    saved = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    config = {
        "lora": peft.LoraConfig(**saved, init_lora_weights=False),
        "dora": peft.LoraConfig(**saved, init_lora_weights=False, use_dora=True),
        "ia3": peft.IA3Config(**saved, feedforward_modules=["down_proj"], init_ia3_weights=False),
        "prompt": peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32
        ),
    }[method]
    base, ids = tiny("llama", **SIZES, intermediate_size=64), torch.randint(99, (2, 7))
    fast = peft.get_peft_model(accelerate(base, "int4") if first != "peft" else base, config).eval()
    trained = {name: w.clone() for name, w in fast.named_parameters() if w.requires_grad}
    if first == "peft":
        accelerate(fast, "int4")
    plain = peft.get_peft_model(tiny("llama", **SIZES, intermediate_size=64), config).eval()
    plain.load_state_dict(fast.state_dict())
    assert_close(
        {name: fast.get_parameter(name).clone() for name in trained}, trained, atol=0, rtol=0
    )
    for model in (fast, plain):
        model(input_ids=ids, labels=ids).loss.backward()
    assert_close(gradients(fast), gradients(plain), **CLOSE)
    assert "int4" in summary(fast).swapped.values()
    if method != "prompt":
        merged = [model.merge_and_unload() for model in (fast, plain)]
        assert_close(*(model(ids).logits for model in merged), **NEAR)
