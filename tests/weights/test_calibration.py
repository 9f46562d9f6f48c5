"""Weights that are quantised to suit their inputs, judged on other inputs of the same kind."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tilemul as tm
from tilemul.torch import accelerate, calibrating, summary

K, N = 150, 40
RNG = np.random.default_rng(0)
B = RNG.standard_normal((K, N), "f")
# Channels of unlike sizes that go together, as a model's do.
MIXING = RNG.standard_normal((K, K)) * 0.9 ** np.arange(K)[:, None] + 0.1 * np.eye(K)
MIXING *= np.exp(RNG.standard_normal(K))


def rows(count, seed=1):
    return (np.random.default_rng(seed).standard_normal((count, K)) @ MIXING).astype("f")


def loss(w, x=None, b=B):
    x = rows(2000, 2) if x is None else x
    return np.linalg.norm(x @ (w.unpack().astype(float) - b)) / np.linalg.norm(x @ b.astype(float))


@pytest.mark.parametrize(
    ("format", "group"),
    [
        ("int4", None),
        ("int4", 7),
        ("int4", K),
        ("int8", None),
        ("int8", K),
        ("mxfp4", None),
        ("float8_e4m3fn", None),
    ],
)
def test_the_product_is_nearer_in_the_same_format(format, group):
    plain, w = (tm.pack(B, format, group=group, activations=x) for x in (None, rows(2000)))
    assert w._kind == plain._kind  # and so the same kernels, with int8's limit on pairs
    assert loss(w) < 0.4 * loss(plain)
    np.testing.assert_allclose(tm.matmul(rows(3), w), rows(3) @ w.unpack(), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    "x",
    [
        rows(0),
        rows(1),
        rows(8),
        rows(500) * 0,
        rows(1).repeat(3000, 0),
        np.tile(rows(4), (500, 1)),
        np.eye(K)[:1].repeat(500, 0),
    ],
)
def test_inputs_that_say_too_little_change_nothing(x):
    np.testing.assert_array_equal(
        tm.pack(B, "int4", activations=x).unpack(), tm.pack(B, "int4").unpack()
    )


@pytest.mark.parametrize("count", [20, 40, 100, 160])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_few_inputs_do_no_harm(count, format):
    plain, noise = tm.pack(B, format), np.random.default_rng(3).standard_normal((2000, K))
    assert loss(tm.pack(B, format, activations=rows(count))) < loss(plain)
    # Noise has nothing to teach, and all that is learnt from it is chance.
    assert loss(tm.pack(B, format, activations=noise[:count]), noise[500:]) < 1.02 * loss(
        plain, noise[500:]
    )


@pytest.mark.parametrize(("of_b", "of_x"), [(1e-30, 1), (1e30, 1), (1, 1e-30), (1, 1e30)])
def test_sizes_do_not_matter(of_b, of_x):
    b = B * np.float32(of_b)
    b[:, 0], b[:32, 1] = 0, 0
    w = tm.pack(b, "int4", activations=rows(1000) * np.float32(of_x))
    assert loss(w, b=b) < 0.4 * loss(tm.pack(b, "int4"), b=b)
    assert not w.unpack(0).any()


def test_any_tensor_serves_and_a_stack_shares_it():
    x = torch.tensor(rows(600)).requires_grad_()
    wanted = tm.pack(B, "int4", activations=rows(600)).unpack()
    stack = tm.pack(np.stack([B, B]), "int4", activations=x.T.contiguous().T.reshape(2, -1, K))
    np.testing.assert_array_equal(stack[1].unpack(), wanted)


@pytest.mark.parametrize(
    ("b", "format", "x", "message"),
    [
        (B, None, rows(9), "activations is for formats with scales"),
        (B, "bfloat16", rows(9), "activations is for formats with scales"),
        (B, "int4", rows(9).T, r"activations must have the shape \(rows, 150\)"),
        (B, "int4", rows(9) * np.inf, "activations must be finite"),
        (B * np.nan, "int4", rows(500), "b cannot be quantised"),
    ],
)
def test_bad_arguments(b, format, x, message):
    with pytest.raises(ValueError, match=message):
        tm.pack(b, format, activations=x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.unused = (nn.Linear(K, N) for _ in range(4))
        self.norm = nn.BatchNorm1d(N)

    def forward(self, x):
        return self.norm(self.a(x) + self.b(input=x)) + self.c(x.flip(1))


def values(layer):
    return layer.weight.detach().numpy()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_model_is_calibrated_as_its_layers_would_be(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(calibrating, "_LEAST_BUDGET", 0)
    plain, x, calls = Branches(), torch.tensor(rows(1000)), []
    buffer = torch.empty(250, K)

    def run(model):
        calls.append(model(torch.full((2, K), torch.nan)))
        for batch in x.split(250):
            model(buffer.copy_(batch))

    model = accelerate(copy.deepcopy(plain), "int4", calibrate=run)
    assert len(calls) == 1 + is_large
    for name, given in (("a", x), ("b", x), ("c", x.flip(1)), ("unused", None)):
        wanted = tm.pack(getattr(plain, name).weight.T, "int4", activations=given).unpack()
        assert (wanted == values(getattr(model, name)).T).mean() > 0.95  # sums round differently
    assert model.training
    assert not model.norm.running_mean.any()
    assert not any(x._forward_pre_hooks for x in model.modules())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(8, 16, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2)),
        lambda: nn.Conv1d(8, 16, 6, padding="same", padding_mode="reflect"),
    ],
)
@torch.no_grad()
def test_convolutions(make):
    torch.manual_seed(0)
    plain = make()
    x = torch.randn(60, 8, *[14] * len(plain.stride)).cumsum(-1) * torch.randn(8).exp().view(
        8, *[1] * len(plain.stride)
    )
    fast = [
        accelerate(copy.deepcopy(plain), "int4", calibrate=y) for y in (None, lambda m: m(x[:50]))
    ]
    rounded, calibrated = ((model(x[50:]) - plain(x[50:])).norm() for model in fast)
    assert calibrated < rounded
    patches = torch.cat(list(calibrating._rows(plain, x, 48)))
    product = (
        patches @ plain.weight.permute(*range(x.ndim - 1, -1, -1)).reshape(48, 16) + plain.bias
    )
    torch.testing.assert_close(
        product, plain(x).movedim(1, -1).reshape(-1, 16), atol=1e-4, rtol=1e-4
    )


def test_errors_leave_the_model_as_it_was(monkeypatch):
    model, batches = Branches(), iter([torch.tensor(rows(300))])
    monkeypatch.setattr(calibrating, "_LEAST_BUDGET", 0)
    for weights, run, kind, message in [
        ("int4", [], TypeError, "calibrate must be a function"),
        ("int4", lambda _: 1 / 0, ZeroDivisionError, "zero"),
        ("int4", lambda m: list(map(m, batches)), ValueError, "not an iterator"),
        ("int4", lambda m: map(m, batches), TypeError, "has not run the model"),
        ("bfloat16", print, ValueError, "no effect"),
        ({"a": tm.pack(B, "int4")}, print, ValueError, "only formats"),
    ]:
        with pytest.raises(kind, match=message):
            accelerate(model, weights, calibrate=run)
        assert not summary(model).swapped
        assert all(x.training and not x._forward_pre_hooks for x in model.modules())
