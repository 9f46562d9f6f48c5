"""Inputs and surgery that work on a model still work after `accelerate`."""

import copy
import io
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_models import NEAR, SIZES, Block, mlp, pair, products, seeded, tiny, twins

import tilemul as tm
from tilemul.torch import accelerate, summary

pytestmark = [pytest.mark.usefixtures(seeded.__name__), pytest.mark.filterwarnings("ignore")]


def in_every_order(*shape):
    for order in itertools.permutations(range(len(shape))):
        yield torch.randn([shape[i] for i in order]).permute(*map(order.index, range(len(shape))))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.Linear(4, 5), [(3, 4), (2, 3, 4)]),
        (lambda: nn.Conv1d(4, 6, 3), [(2, 4, 5), (4, 5)]),
        (lambda: nn.Conv2d(3, 4, 3), [(2, 3, 5, 6), (1, 3, 5, 6), (3, 5, 6), (2, 3, 3, 3)]),
        (lambda: nn.Conv2d(1, 4, 1), [(2, 1, 5, 6)]),
        (lambda: nn.Conv2d(4, 4, 2, padding="same", groups=4), [(2, 4, 5, 6)]),
        (lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), [(2, 3, 5, 6)]),
    ],
)
@torch.no_grad()
def test_a_result_has_pytorchs_strides(make, shapes):
    fast, plain = pair(make())
    for shape in shapes:
        rows = (x.unsqueeze(0) for x in in_every_order(*shape[1:]) if shape[0] == 1)
        for x in (*in_every_order(*shape), *rows, torch.randn(*shape, 2)[..., 0]):
            assert_close(fast(x), plain(x), check_stride=True, **NEAR)
            assert products(fast, x) == 1


@torch.no_grad()
def test_conversions_keep_the_format():
    (fast, plain), x = twins(nn.Conv2d(4, 8, 3), "int8"), torch.randn(2, 4, 5, 5)
    with torch.inference_mode():
        for model in (fast, plain):
            model.to(memory_format=torch.channels_last)
    assert_close(fast(x), plain(x), check_stride=True, **NEAR)
    assert summary(fast.bfloat16().float().cpu()).swapped == {"": "int8"}
    assert fast.to("meta").to_empty(device="cpu").weight.shape == (8, 4, 3, 3)


class Tagged(torch.Tensor):
    pass


def ragged(layout):
    return torch.nested.nested_tensor([torch.randn(n, 40) for n in (2, 5)], layout=layout)


INPUTS = {
    "jagged": lambda: ragged(torch.jagged),
    "nested": lambda: ragged(torch.strided),
    "sparse": lambda: torch.randn(3, 40).relu().to_sparse(),
    "compressed": lambda: torch.randn(3, 40).relu().to_sparse_csr(),
    "subclass": lambda: torch.randn(3, 40).as_subclass(Tagged),
    "empty": lambda: torch.randn(2, 0, 40),
    "broadcast": lambda: torch.randn(40).expand(2, 3, 40),
    "many axes": lambda: torch.randn([2] * 9 + [40]).permute(*range(8, -1, -1), 9),
    "negated": lambda: torch.randn(3, 40, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_any_input(name, mode):
    fast, plain = pair(nn.Linear(40, 8))
    with mode():
        x = INPUTS[name]()
        got, expected = fast(x), plain(x)
        assert type(got) is type(expected)
        assert_close(got.unbind(), expected.unbind(), **NEAR)
        if got.requires_grad:
            for y in (got, expected):
                sum(part.sum() for part in y.unbind()).backward()
            assert_close(fast.weight.grad, plain.weight.grad, atol=1e-3, rtol=1e-4)


def test_operations_are_counted():
    model = accelerate(nn.Linear(4, 5))
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 4))
    assert counter.get_total_flops() == 2 * 3 * 4 * 5


def test_a_bad_input_gets_pytorchs_error():
    linear, conv = accelerate(nn.Linear(4, 4)), accelerate(nn.Conv2d(3, 4, 3))
    for layer, x in (
        (linear, torch.ones(2, 5)),
        (linear, torch.ones(2, 4).long()),
        (linear, torch.tensor(1.0)),
        (conv, torch.ones(1, 2, 5, 5)),
        (conv, torch.ones(1, 3, 2, 2)),
        (conv, torch.ones(5, 5)),
    ):
        with pytest.raises(RuntimeError):
            layer(x)


@pytest.mark.parametrize("skip", [[], ["layers.0"], ["layers.1"], ["layers.0.linear1"]])
@torch.no_grad()
def test_an_encoder_that_nests_its_batch(skip):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    results = [model(x, src_key_padding_mask=padding) for model in pair(encoder, skip=skip)]
    assert_close(*(y[~padding] for y in results), **NEAR)


SURGERY = {
    "pruned bias": lambda m: prune.l1_unstructured(m, "bias", 0.5),
    "pruned weight": lambda m: prune.random_unstructured(m, "weight", 0.5),
    "pruned for good": lambda m: prune.remove(
        prune.random_unstructured(m, "weight", 0.5), "weight"
    ),
    "computed bias": lambda m: parametrize.register_parametrization(m, "bias", nn.Tanh()),
    "computed for good": lambda m: parametrize.remove_parametrizations(
        parametrize.register_parametrization(m, "weight", nn.Tanh()), "weight"
    ),
    "weight norm": parametrizations.weight_norm,
    "old weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "no bias": lambda m: setattr(m, "bias", None) or m,
    "one bias": lambda m: setattr(m, "bias", nn.Parameter(torch.ones(1))) or m,
    "row of biases": lambda m: setattr(m, "bias", nn.Parameter(torch.randn(1, 8))) or m,
    "fewer rows": lambda m: [setattr(w, "data", w.data[:3]) for w in m.parameters()] and m,
    "another of its class": lambda m: type(m)(32, 4),
    "averaged": lambda m: torch.optim.swa_utils.AveragedModel(m),
    "fx": lambda m: torch.fx.symbolic_trace(nn.Sequential(m)),
    "script": lambda m: torch.jit.script(nn.Sequential(m)),
    "trace": lambda m: reloaded(torch.jit.trace(m, torch.ones(2, 32))),
}


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", SURGERY)
@pytest.mark.parametrize("format", [None, "int8"])
def test_surgery(name, format):
    x, results = torch.randn(3, 32, requires_grad=True), []
    for layer in twins(nn.Linear(32, 8), format):
        torch.manual_seed(1)
        y = SURGERY[name](layer)(x)
        results.append((y, torch.autograd.grad(y.square().sum(), x)))
    assert_close(*results, **NEAR)


@torch.no_grad()
def test_folding_a_batch_norm():
    x, models = torch.randn(2, 8, 5, 5), twins(Block(), "int8")
    folded = [nn.utils.fuse_conv_bn_eval(model.first, model.norm)(x) for model in models]
    assert_close(*folded, **NEAR)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("format", [None, "int8"])
@torch.no_grad()
def test_a_vocabulary_is_resized(kind, tied, format):
    models = twins(tiny(kind, **SIZES, intermediate_size=48, tie_word_embeddings=tied), format)
    for size in (104, 50):
        for model in models:
            torch.manual_seed(1)
            model.resize_token_embeddings(size)
            assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
        assert_close(*(model(torch.tensor([[3, size - 1]])).logits for model in models), **NEAR)
    for index in (50, -1):
        with pytest.raises(IndexError):
            models[0](torch.tensor([[index]]))


@torch.no_grad()
def test_weights_that_are_tied_by_their_memory_stay_so():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 4))
    model[1].weight = nn.Parameter(model[0].weight.T)
    accelerate(model)[0].weight.zero_()
    assert not model[1].weight.any()
    assert list(summary(model).swapped) == ["2"]


def test_the_summary_accounts_for_every_parameter():
    parts = {"table": nn.Embedding(10, 8), "head": nn.Linear(8, 10), "memory": nn.GRU(2, 2)}
    model = nn.ModuleDict({**parts, "other": nn.Linear(2, 2), "relu": nn.ReLU()})
    model.head.weight, model.experts = model.table.weight, nn.Parameter(torch.ones(2, 4, 4))
    assert summary(model).covered == 0
    report = summary(accelerate(model, "int8", skip=["other"]))
    assert report.swapped == {"table": "int8", "head": "int8"}
    assert (set(report.left), report.left["other"]) == ({"", "memory", "other"}, "skipped")
    assert report.covered == 90 / (90 + 36 + 6 + 32)
    assert "3 left alone" in str(report)
    assert summary(nn.ReLU()).covered == 0


def test_a_name_that_can_have_no_effect_is_an_error():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8))
    model.extend([nn.Sequential(nn.Embedding(8, 8)), nn.MultiheadAttention(8, 2)])
    model[1].weight = model[0].weight
    for weights, skip, message in (
        ({"3": "int8"}, [], "'3', where nothing can be swapped"),
        ({"4": "int8"}, [], "no linear or convolution layer"),
        ({"5": "int8"}, [], "its parent uses its weight"),
        ({"2": "int8"}, ["2"], "skipped"),
        ({"2.bias": "int8"}, [], "only a weight"),
        ({"2": "int8", "2.weight": "int4"}, [], "two formats"),
        ({"0": "int8", "1": "int4"}, [], "two formats"),
        ({"2": "int8", "2.weight": tm.pack(torch.ones(8, 8))}, [], "two formats"),
        ({"0.weight": torch.ones(8, 8), "1.weight": torch.zeros(8, 8)}, [], "tied"),
    ):
        with pytest.raises(ValueError, match=message):
            accelerate(model, weights, skip=skip)
        assert not summary(model).swapped
    formats = summary(accelerate(model, {"": "int4", "1": "int8"})).swapped
    assert formats == {"0": "int8", "1": "int8", "2": "int4"}


def test_attributes_of_a_weight_are_kept():
    model = mlp()
    model[0].weight.no_decay = True
    assert copy.deepcopy(accelerate(model))[0].weight.no_decay


WITHOUT = """
import importlib, pkgutil, re, pathlib, torch
from tilemul.torch import accelerate, private

def without(missing):
    def find(name, stock=pkgutil.resolve_name):
        return stock(name + "_gone" * (name == f"torch:{missing}"))
    return find

names = re.findall(r'_find\\("(.*?)"', pathlib.Path(private.__file__).read_text())
for name, find in [(name, without(name)) for name in names]:
    pkgutil.resolve_name = find
    importlib.reload(private)
    layer, x = accelerate(torch.nn.Linear(32, 4, bias=False)), torch.ones(32)
    layer(x).sum().backward()
    assert (layer.weight.grad == 1).all(), name
    for value in (1, 2):
        layer.state_dict()["weight"].fill_(value)
        assert (layer(x) == 32 * value).all(), name
print(len(names))
"""


def test_each_private_function_of_pytorch_may_be_missing():
    assert int(subprocess.check_output([sys.executable, "-c", WITHOUT])) > 10
