"""`accelerate(compile=True)`: the uncompiled model's results and habits."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch_models import LAYERS, NEAR, SIZES, Block, mlp, pair, seeded, tiny

import tilemul as tm
from tilemul.jit import compiler
from tilemul.torch import accelerate, summary

pytestmark = pytest.mark.usefixtures(seeded.__name__)

TEXT = {**SIZES, "intermediate_size": 48}
SOUND = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
MODELS = {
    **dict.fromkeys(["bert", "roberta", "mpnet"], TEXT),
    "vit": {**TEXT, "image_size": 32, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.25},
    "wav2vec2": {**TEXT, **SOUND, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def text(batch, length):
    mask = torch.arange(length) < torch.arange(length, length - batch, -1)[:, None]
    return {"input_ids": torch.randint(4, 99, (batch, length)), "attention_mask": mask.long()}


def steps(model, *inputs, **named):
    with tm.profile() as calls:
        model(*inputs, **named)
    return [call.operation for call in calls]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((x, "float32") for x in MODELS),
        *((x, "bfloat16") for x in ("mpnet", "resnet", "wav2vec2")),
    ],
)
def test_models_have_no_fallback(kind, dtype):
    fast, model = pair(tiny(kind, **MODELS[kind]).to(getattr(torch, dtype)), compile=True)
    noise = torch.randn((2, 400) if kind == "wav2vec2" else (2, 3, 32, 32)).to(model.dtype)
    inputs = text(2, 7) if MODELS[kind] is TEXT else {model.main_input_name: noise}
    found, expected = fast(**inputs)[0], model(**inputs)[0]
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert (found - expected).norm() < expected.norm() * (1e-5 if dtype == "float32" else 0.03)
    assert summary(fast).fallbacks == {}
    assert any("sum" in name for name in steps(fast, **inputs))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape = LAYERS[name]
    (fast, model), x = pair(nn.Sequential(make()), compile=True), torch.randn(shape)
    assert_close(fast(x), model(x), **NEAR)


@pytest.mark.parametrize(
    ("weights", "precision"), [("int8", "int8"), ("int4", None), (None, "tf32")]
)
def test_formats_give_the_uncompiled_results(weights, precision):
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Linear(40, 24), nn.GELU()
    plain, x = (
        accelerate(nn.Sequential(*layers).eval(), weights, precision),
        torch.randn(2, 32, 40, 40),
    )
    assert_close(accelerate(copy.deepcopy(plain), compile=True)(x), plain(x), **NEAR)


def test_pytorchs_own_encoder_is_native():
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    fast, model = pair(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False), compile=True)
    x, named = torch.randn(2, 5, 16), {"src_key_padding_mask": text(2, 5)["attention_mask"] == 0}
    assert_close(fast(x, **named), model(x, **named), **NEAR)
    assert summary(fast).fallbacks == {}


def test_a_block_is_two_kernels_and_its_norms_numbers():
    fast, _ = pair(Block(), compile=True)
    assert sorted(steps(fast, torch.randn(2, 8, 5, 5))) == ["conv2d"] * 2 + ["element-wise"] * 2


@pytest.fixture(scope="module")
def berts():
    return pair(tiny("bert", **TEXT), compile=True)


def test_new_sizes_are_neither_captured_nor_compiled(berts):
    fast, model = berts
    for batch, length in ((2, 9), (3, 20), (5, 70), (4, 11), (7, 40), (2, 150)):
        fast(**text(batch, length))
    graphs, kernels = counters["stats"]["unique_graphs"], len(compiler._libraries)
    for batch, length in ((2, 5), (6, 33), (9, 100), (3, 3), (11, 47)):
        inputs = text(batch, length)
        assert_close(fast(**inputs).to_tuple(), model(**inputs).to_tuple(), **NEAR)
    assert (counters["stats"]["unique_graphs"], len(compiler._libraries)) == (graphs, kernels)


def test_results_are_the_callers_on_any_thread(berts):
    fast, model = berts
    batches = [text(2 + i % 3, 5 + i % 11) for i in range(60)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(torch.no_grad()(lambda x: fast(**x)[0]), batches))
    assert_close(found, [model(**x)[0] for x in batches], **NEAR)


def test_a_token_out_of_range(berts):
    (fast, model), inputs = berts, text(2, 6)
    with pytest.raises(IndexError):
        fast(**{**inputs, "input_ids": inputs["input_ids"] + 99})
    assert_close(fast(**inputs)[0], model(**inputs)[0], **NEAR)


def test_forward_may_be_called_itself_and_keeps_its_signature(berts):
    assert "attention" in steps(berts[0].forward, **text(2, 6))
    signatures = [inspect.signature(each.forward) for each in berts]
    assert signatures[0] == signatures[1]


class Twice(nn.ReLU):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "flag": lambda m: setattr(m.norm, "eps", 0.5),
    "hook": lambda m: m.first.register_forward_hook(lambda *call: call[2] + 1),
    "earlier hook": lambda m: m.relu.register_forward_pre_hook(
        lambda _, x, y: ((-x[0],), y), with_kwargs=True
    ),
    "class": lambda m: setattr(m.relu, "__class__", Twice),
    "module": lambda m: setattr(m, "shortcut", nn.Tanh()),
    "buffer": lambda m: m.norm.running_var.numpy().fill(9),
    "new buffer": lambda m: setattr(m.norm.running_mean, "data", torch.arange(16.0)[::2]),
    "weight": lambda m: m.first.weight.data.mul_(3),
    "new weight": lambda m: setattr(m.second.weight, "data", torch.ones(8, 8, 1, 1)),
    "stride": lambda m: (setattr(m.first, "dilation", (2, 2)), setattr(m.first, "padding", (2, 2))),
    "type": lambda m: m.double(),
    "order": lambda m: m.to(memory_format=torch.channels_last),
    "training": lambda m: m.train(),
    "one layer's training": lambda m: m.norm.train(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_capture_is_followed(name):
    (fast, model), x = pair(Block(), compile=True), torch.randn(2, 8, 5, 5)
    for _ in range(3):
        fast(x)
    CHANGES[name](fast), CHANGES[name](model)
    x = x.to(model.first.bias.dtype)
    assert_close(fast(x), model(x), **NEAR, check_stride=True)
    assert_close(fast.norm.running_mean, model.norm.running_mean, **NEAR)


def test_a_parameter_that_shrinks_is_not_read_past():
    fast, x = accelerate(nn.Sequential(nn.LayerNorm(64)).eval(), compile=True), torch.ones(2, 64)
    fast(x), fast(x)
    fast[0].weight.data = torch.ones(3)
    with pytest.raises(RuntimeError):
        fast(x)


def test_a_new_format_is_followed():
    (fast, model), x = pair(mlp(), compile=True), torch.randn(3, 40)
    fast(x)
    accelerate(fast, "int4"), accelerate(model, "int4")
    assert_close(fast(x), model(x), **NEAR)
    assert steps(fast, x) == ["matmul"] * 2


@pytest.mark.parametrize("weights", [None, "int8"])
def test_gradients(weights):
    plain = accelerate(mlp().eval(), weights).requires_grad_(not weights)
    fast, x = accelerate(copy.deepcopy(plain), compile=True), torch.randn(3, 40, requires_grad=True)
    fast(x)
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (fast, plain)))


def test_copies_stay_compiled_and_apart():
    (fast, model), x = pair(Block(), compile=True), torch.randn(2, 8, 5, 5)
    fast(x)
    twins = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    fast.first.bias.zero_()
    for twin in twins:
        assert_close(twin(x), model(x), **NEAR)
        assert "element-wise" in steps(twin, x)


def test_a_shallow_copy_can_be_compiled_for_itself():
    fast, x = accelerate(nn.LeakyReLU(0.5), compile=True), -torch.ones(2)
    twin = accelerate(copy.copy(fast), compile=True)
    twin.negative_slope = 2.0
    assert (fast(x)[0], twin(x)[0]) == (-0.5, -2)


def test_fx_traces_through_it():
    (fast, model), x = pair(mlp(), compile=True), torch.randn(3, 40)
    assert_close(torch.fx.symbolic_trace(nn.Sequential(fast))(x), model(x), **NEAR)


def test_a_packed_weight_is_read_after_a_graph_break():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRU(8, 8), nn.Linear(8, 9)

        def forward(self, x):
            return self.cell(x)[0] @ self.head.weight.T

    (fast, model), x = pair(Recurrent(), compile=True), torch.randn(3, 8)
    assert_close(fast(x), model(x), **NEAR)


def test_a_model_that_is_dropped_is_freed():
    fast = accelerate(mlp().eval(), compile=True)
    fast(torch.ones(2, 40))
    packed = weakref.ref(fast[0].weight.held.packed)
    del fast
    gc.collect(), gc.collect()
    assert packed() is None


def test_a_cross_encoder_in_a_pipeline():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    tokenizer = transformers.BertTokenizer(vocab={x: i for i, x in enumerate(tokens)})
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT))
    pairs = [{"text": "a b c", "text_pair": "d"}, {"text": "f", "text_pair": "e e a b"}]
    fast, _ = models = pair(model, compile=True)
    pipelines = [
        transformers.pipeline("text-classification", x, tokenizer=tokenizer) for x in models
    ]
    assert_close(*([x["score"] for x in each(pairs, batch_size=2)] for each in pipelines), **NEAR)
    assert summary(fast).fallbacks == {}
    assert "attention" in steps(pipelines[0], pairs, batch_size=2)
