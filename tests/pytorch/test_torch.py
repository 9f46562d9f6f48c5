"""`tilemul.torch.accelerate`: the same results, and the same habits."""

import copy
import functools
import io
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_models import CAN_EXPORT, LAYERS, NEAR, SIZES, Block, mlp, pair, products, seeded, tiny

import tilemul as tm
from tilemul.files.checkpoints import Recipe, quantise
from tilemul.torch import accelerate, summary

pytestmark = pytest.mark.usefixtures(seeded.__name__)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name):
    make, shape = LAYERS[name]
    (fast, model), x = pair(make()), torch.randn(shape, requires_grad=True)
    with torch.inference_mode(), tm.profile() as calls:
        assert_close(fast(x), model(x), **NEAR)
    assert len(calls) == len(summary(fast).swapped) > 0
    gradients = [torch.autograd.grad(each(x).square().sum(), x) for each in (fast, model)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_hooks_and_later_changes_are_followed():
    (fast, model), x = pair(Block()), torch.randn(2, 8, 5, 5)
    assert_close(fast.first(x), model.first(x), **NEAR)
    seen = []
    hooks = [
        each.first.register_forward_hook(lambda *call: seen.append(call[2].clone()))
        for each in (fast, model)
    ]
    assert_close(fast(x), model(x), **NEAR)
    assert_close(*seen, **NEAR)
    for hook in hooks:
        hook.remove()
    for change in (
        lambda m: m.norm.running_var.data.mul_(3),
        lambda m: m.train(),
        lambda m: setattr(m.eval(), "shortcut", nn.Tanh()),
        lambda m: setattr(m, "relu", nn.Sigmoid()),
    ):
        change(fast), change(model)
        assert_close(fast(x), model(x), **NEAR)


def test_what_is_not_certain_is_not_swapped():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.relu = nn.Linear(4, 4), nn.ReLU()

        def forward(self, x):
            y = self.layer(x)
            return self.relu(y) * y

    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    class Plain(nn.Linear):
        pass

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(Twice(), Own(4, 4), Plain(4, 4), normed, nn.Linear(4, 4), nn.Linear(4, 4))
    model[5].weight = model[4].weight
    (fast, model), x = pair(model, skip=["5"]), torch.randn(2, 4)
    assert_close(fast(x), model(x), **NEAR)
    report = summary(fast)
    assert set(report.swapped) == {"0.layer", "2"}
    assert set(report.left) == {*"1345", "3.parametrizations.weight"}
    assert "its own forward" in str(report)
    assert isinstance(fast[2], Plain)


@pytest.mark.parametrize("format", [None, "int4"])
@torch.no_grad()
def test_weights_keep_their_habits(format):
    original, x = mlp().eval(), torch.randn(3, 40)
    freed = weakref.ref((model := copy.deepcopy(original))[0].weight.untyped_storage())
    expected = accelerate(model, format)(x)
    assert freed() is None
    assert [name for name, _ in model.named_parameters()] == list(original.state_dict())
    assert (model[0].weight.shape, model[0].weight.dtype, model[0].weight.requires_grad) == (
        (64, 40),
        torch.float32,
        format is None,
    )
    assert isinstance(model[0].weight, nn.Parameter)
    assert_close(F.linear(x, model[0].weight, model[0].bias), model[0](x), **NEAR)
    assert model[0].weight.detach().cpu().numpy().shape == (64, 40)

    torch.save(model.state_dict(), file := io.BytesIO())
    original.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(original(x), expected, **NEAR)
    model.load_state_dict(original.state_dict())
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert torch.equal(model(x), expected)

    model[3].weight.data[2:].zero_()
    assert not model(x)[:, 2:].any()
    assert all(torch.equal(twin(x), expected) and products(twin, x) == 2 for twin in twins)
    model.load_state_dict(original.state_dict())
    assert_close(model(x), expected, atol=0.05 if format else 0, rtol=0)
    model[3].weight = nn.Parameter(torch.zeros(8, 64))
    assert not model(x).any()


@pytest.mark.parametrize("format", [None, "int8"])
@torch.no_grad()
def test_to_and_autocast(format):
    (fast, _), x = pair(mlp(), weights=format), torch.randn(3, 40)
    expected = fast(x)
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
    assert_close(fast.double()(x.double()), expected.double(), **NEAR)
    assert_close(fast.to(torch.bfloat16)(x.bfloat16()), expected.bfloat16(), atol=0.02, rtol=0)
    assert (fast[0].weight.dtype, len(summary(fast).swapped)) == (torch.bfloat16, 2)
    assert fast.to("meta")(x.bfloat16().to("meta")).shape == (3, 8)


def test_an_error_leaves_the_model_as_it_was():
    model = mlp()
    model[3].weight.data[0, 0] = torch.nan
    for options, message in (
        ({"skip": ["4"]}, "skip names '4'"),
        ({"weights": {"0.wieght": "int8"}}, "nearest are '0.weight'"),
        ({"weights": "int3"}, "int3"),
        ({"precision": "half"}, "half"),
        ({"weights": "int8"}, "the weight of '3' cannot be quantised"),
        ({"weights": {"0": tm.pack(model[0].weight)}}, r"shape \(40, 64\)"),
    ):
        with pytest.raises(ValueError, match=message):
            accelerate(model, **options)
        assert (type(model[0]), type(model[0].weight), "forward" in vars(model)) == (
            nn.Linear,
            nn.Parameter,
            False,
        )


@pytest.mark.parametrize("name", ["mlp", "block"])
def test_compile_and_export(name):
    make, shape = LAYERS[name]
    (fast, model), x = pair(make()), torch.randn(shape)
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(x), model(x), **NEAR)
        if not CAN_EXPORT:
            pytest.skip("this PyTorch cannot export a tensor subclass")
        program = torch.export.export(fast, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert str(program.graph).count("tilemul.layer") == 2
    assert_close(program.module()(x[:1]), model(x[:1]), **NEAR)
    torch.export.save(program, file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x), **NEAR)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, model)), **NEAR)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@torch.no_grad()
def test_data_loader_workers():
    model, x = accelerate(nn.Linear(300, 300)), torch.randn(4, 100, 300)
    expected = model(x)
    loader = torch.utils.data.DataLoader(x, None, num_workers=2, collate_fn=model, timeout=60)
    assert torch.equal(torch.stack(list(loader)), expected)


@torch.no_grad()
def test_bert_and_resnet():
    (fast, model), ids = (
        pair(tiny("bert", **SIZES, intermediate_size=48)),
        torch.randint(99, (2, 7)),
    )
    assert_close(fast(ids).last_hidden_state, model(ids).last_hidden_state, **NEAR)
    assert products(fast, ids) == 7
    fast, model = pair(tiny("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1]))
    images = torch.randn(2, 3, 32, 32)
    assert_close(fast(images).last_hidden_state, model(images).last_hidden_state, **NEAR)
    assert products(fast, images) == len(summary(fast).swapped)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_generation_tied_weights_and_packed_checkpoints(kind, tmp_path):
    sizes = {
        "intermediate_size": 48,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (fast, model), ids = pair(tiny(kind, **SIZES, **sizes)), torch.randint(2, 99, (1, 7))
    assert fast.lm_head.weight is fast.get_input_embeddings().weight
    assert all(fast.get_submodule(x).weight.ndim == 1 or "wpe" in x for x in summary(fast).left)
    assert torch.equal(
        *(each.generate(ids, max_new_tokens=4, pad_token_id=0) for each in (fast, model))
    )
    assert fast.double().lm_head.weight is fast.get_input_embeddings().weight

    fast.float().save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    skip = ["*wpe*"] * (kind == "gpt2")
    quantise(tmp_path, tmp_path / "packed", Recipe("int4", skip=skip))
    loaded = accelerate(tiny(kind, **SIZES, **sizes), tm.load(tmp_path / "packed"))
    assert torch.equal(loaded(ids).logits, accelerate(model, "int4")(ids).logits)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["mlp", "block"])
@torch.no_grad()
def test_on_a_gpu(name):
    make, shape = LAYERS[name]
    (fast, model), x = pair(make()), torch.randn(shape)
    for each in (fast.cuda(), accelerate(copy.deepcopy(model).cuda())):
        assert_close(each(x.cuda()).cpu(), model(x), **NEAR)
    assert_close(fast.cpu()(x), model(x), **NEAR)


@torch.no_grad()
def test_settings_and_patches_are_followed(monkeypatch):
    x, (fast, plain) = torch.randn(2, 8, 7, 7), pair(Block())
    models = [plain, fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]

    def check():
        for model in models[1:]:
            assert_close(model(x), plain(x), **NEAR)

    for model in models:
        model.first.dilation, model.first.padding, model.shortcut = 2, [2, 2], nn.Tanh()
    check()
    for owner, name in (Block, "forward"), (nn.Conv2d, "_conv_forward"), (nn.Conv2d, "forward"):
        with monkeypatch.context() as patch:
            stock = getattr(owner, name)
            patch.setattr(owner, name, functools.wraps(stock)(lambda *x, f=stock: 1 + f(*x)))
            check()
            assert_close(pair(plain)[0](x), plain(x), **NEAR)
    assert products(fast, x) == 2


def test_no_write_or_derivative_is_silently_lost():
    x, (fast, plain) = torch.randn(4, 40), pair(mlp())
    vector = torch.randn(nn.utils.parameters_to_vector(plain.parameters()).shape) / 8
    for model in (fast, plain):
        nn.utils.vector_to_parameters(vector, model.parameters())
    assert_close(fast(x), plain(x), **NEAR)
    pending = fast(x.clone().requires_grad_()).sum()
    fast.load_state_dict(mlp().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        pending.backward()
    fast.load_state_dict(plain.state_dict())
    for model in (fast, plain):
        model.requires_grad_()(x).sum().backward()
    assert_close(fast[0].weight.grad, plain[0].weight.grad, **NEAR)


@pytest.mark.filterwarnings("ignore")
def test_nothing_reads_a_weights_missing_memory():
    x, (fast, plain) = torch.randn(4, 40), pair(mlp())
    assert_close(torch.from_dlpack(fast[0].weight.detach()), plain[0].weight)
    assert_close(fast.share_memory()(x), plain(x), **NEAR)
    torch.jit.save(torch.jit.trace(fast, x), io.BytesIO())


def test_a_swapped_weight_can_be_packed():
    linear, conv = (accelerate(x, "int8") for x in (nn.Linear(40, 8), nn.Conv2d(4, 8, 3)))
    assert (tm.pack(linear.weight.T).unpack() == linear.weight.T.numpy()).all()
    assert (tm.pack_filter(conv.weight).unpack() == conv.weight.numpy()).all()


def test_square_matrices_are_never_packed_the_wrong_way_round(tmp_path):
    from safetensors.torch import save_file
    from transformers.pytorch_utils import Conv1D

    plain = nn.Sequential(*map(nn.Sequential, (Conv1D(64, 32), nn.Linear(64, 64), Conv1D(64, 64))))
    save_file(plain.state_dict(), tmp_path / "in")
    quantise(tmp_path / "in", tmp_path / "out", Recipe("int8"))
    x, (fast, plain) = torch.randn(4, 32), pair(plain, weights=tm.load(tmp_path / "out"))
    assert (fast(x) - plain(x)).norm() < 0.02 * plain(x).norm()


def test_a_second_call_keeps_the_precision_and_tied_weights_are_saved_once():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight, x = model[0].weight, torch.randn(4, 32)
    expected = accelerate(model, "int8", "int8")(x)
    assert torch.equal(accelerate(model)(x), expected)
    state = model.state_dict()
    assert state["0.weight"] is state["1.weight"] is not model.state_dict()["0.weight"]
    model.register_buffer("stretched", torch.zeros(1).expand(3))
    with pytest.raises(RuntimeError):
        accelerate(model, {"0.bias": torch.zeros(32), "stretched": torch.ones(3)})
    assert torch.equal(model(x), expected)
