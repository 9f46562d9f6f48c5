"""Whatever writes to an accelerated model's weight has the effect that it has in PyTorch."""

import contextlib
import copy
import ctypes
import gc
import io
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_models import NEAR, mlp, pair, products, seeded, twins

import tilemul as tm
from tilemul.torch import accelerate, summary

pytestmark = pytest.mark.usefixtures(seeded.__name__)
formats = pytest.mark.parametrize("format", [None, "int4"])

WRITES = {
    "in place": lambda m: m.weight.add_(1e-3),
    "item": lambda m: m.weight.__setitem__((1, 2), 3.0),
    "mask": lambda m: m.weight.__setitem__(m.weight > 0, 0.01),
    "out": lambda m: torch.mul(m.weight, 1.01, out=m.weight),
    "foreach": lambda m: torch._foreach_add_([m.weight, m.bias], 1e-3),
    "init": lambda m: nn.init.orthogonal_(m.weight),
    "reset": lambda m: m.reset_parameters(),
    "apply": lambda m: m.weight.detach().apply_(lambda x: x + 1e-3),
    "chunks": lambda m: m.weight.chunk(2)[1].T.diagonal().zero_(),
    "data": lambda m: setattr(m.weight, "data", m.weight.data + 1e-3),
    "transposed data": lambda m: setattr(m.weight, "data", torch.randn(32, 8).T),
    "assigned": lambda m: m.load_state_dict(nn.Linear(32, 8).state_dict(), assign=True),
    "storage": lambda m: m.weight.untyped_storage().fill_(0),
    "address": lambda m: ctypes.memset(m.weight.data_ptr(), 0, 40),
    "not a number": lambda m: m.weight[0].fill_(torch.nan),
}

ALIASES = {
    "data": lambda m: m.weight.data,
    "detached": lambda m: m.weight.detach(),
    "view": lambda m: m.weight.view(-1)[3:50],
    "state": lambda m: m.state_dict()["weight"],
    "state's data": lambda m: m.state_dict()["weight"].data,
    "state's array": lambda m: m.state_dict()["weight"].numpy(),
    "array": lambda m: np.asarray(m.weight.detach()),
    "dlpack": lambda m: torch.from_dlpack(m.weight.detach()),
    "capsule": lambda m: torch.from_dlpack(torch.utils.dlpack.to_dlpack(m.weight.detach())),
    "parameter": lambda m: nn.Parameter(m.weight),
    "given": lambda m: (setattr(m.weight, "data", x := m.weight.clone()), x)[1],
    "given array": lambda m: (
        setattr(m.weight, "data", torch.from_numpy(x := m.weight.detach().numpy().copy())),
        x,
    )[1],
}


def assert_same(fast, plain):
    x = torch.randn(3, plain.weight.shape[1], dtype=plain.weight.dtype)
    assert_close(fast(x), plain(x), equal_nan=True, **NEAR)
    assert_close(fast.weight.clone(), plain.weight.clone(), atol=0, rtol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_kept_exactly(name, format, mode):
    fast, plain = twins(nn.Linear(32, 8), format)
    with mode():
        for layer in (fast, plain):
            layer(torch.ones(32))
            torch.manual_seed(1)
            WRITES[name](layer)
    written = fast.weight.detach(), fast.state_dict()["weight"]
    with mode():
        assert_close(written, (plain.weight.data,) * 2, atol=0, rtol=0, equal_nan=True)
        del written
        assert_same(copy.deepcopy(fast), plain)
        assert_same(fast, plain)


@formats
@pytest.mark.parametrize("name", ALIASES)
@torch.no_grad()
def test_an_alias_stays_one_and_costs_nothing_once_it_is_gone(name, format):
    fast, plain = twins(nn.Linear(32, 8), format)
    aliases = [ALIASES[name](layer) for layer in (fast, plain)]
    for _ in range(2):
        assert_same(fast, plain)
        for alias in aliases:
            alias += 1e-3
        assert_same(fast, plain)
        fast.weight.neg_(), plain.weight.neg_()
        assert aliases[0].tolist() == aliases[1].tolist()
    del aliases, alias
    if name == "given array":  # nothing tells when NumPy has let go of it
        assert summary(fast).left == {"": "its weight was replaced or shared"}
        accelerate(fast)
    assert products(fast, torch.ones(32)) == 1
    assert fast.weight.held.floats is None
    assert_same(fast, plain)


@pytest.mark.parametrize("name", [name for name in ALIASES if "given" not in name])
@torch.no_grad()
def test_reading_changes_neither_format_nor_bits(name):
    layer, x = accelerate(nn.Linear(64, 8), "int4", "int8"), torch.randn(3, 64)
    expected, alias = layer(x), ALIASES[name](layer)
    alias *= 1
    assert torch.equal(layer(x), expected)
    assert summary(layer).swapped == {"": "int4"}


@formats
@torch.no_grad()
def test_data_is_put_aside_and_back_or_takes_another_form(format):
    fast, plain = twins(nn.Linear(32, 8, bias=False), format)
    for backup in (lambda w: w.data, lambda w: w.detach()):
        kept = backup(fast.weight)
        fast.weight.data = torch.zeros(8, 32)
        assert not fast(torch.ones(32)).any()
        fast.weight.data = kept
        assert summary(fast).swapped == {"": format or "float32"}
        assert_same(fast, plain)
    for new in (torch.randn(5, 7), torch.randn(5, 7).double(), torch.ones(7).expand(2, 7)):
        fast.weight.data = plain.weight.data = new
        assert_same(fast, plain)
    fast.weight.data = torch.empty(0)  # as offloading does
    fast.weight.data = plain.weight.data = torch.randn(8, 32)
    assert_same(fast, plain)
    with pytest.raises(RuntimeError, match=r"assign to its \.data"):
        fast.weight.t_()


@formats
@torch.no_grad()
def test_a_plain_layer_takes_an_accelerated_ones_values(format):
    fast, _ = twins(nn.Linear(32, 8, bias=False), format)
    for source in (
        fast.weight.data,
        fast.state_dict()["weight"],
        fast.weight.detach(),
        fast.weight,
    ):
        other = nn.Linear(32, 8, bias=False)
        other.weight.data = source
        assert_same(fast, other)
    other.weight.add_(1)
    assert_same(fast, other)


def test_no_capsule_has_a_null_pointer():
    fast, plain = twins(nn.Linear(32, 8), None)
    with contextlib.suppress(RuntimeError):  # it depends on PyTorch's version
        for layer in (fast, plain):
            torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight)).detach().zero_()
    assert_same(fast, plain)


@torch.no_grad()
def test_loading_keeps_a_format_where_it_can():
    (fast, _), new, x = twins(mlp(), "int4"), mlp().eval(), torch.randn(3, 40)
    state = fast.state_dict()
    fast.load_state_dict(new.state_dict())
    assert torch.equal(fast(x), pair(new, weights="int4")[0](x))
    assert torch.equal(state["0.weight"], fast[0].weight)
    new[0].weight[0, 0] = torch.inf
    fast.load_state_dict(new.state_dict())
    assert summary(fast).swapped == {"0": "float32", "3": "int4"}
    assert torch.equal(fast[0].weight, new[0].weight)

    codes = tm.Packed.from_codes(np.ones((32, 8), "i1"), "int8", np.ones(8, "f"), np.ones(8, "i1"))
    layer = accelerate(nn.Linear(32, 8), {"": codes})
    layer.weight.add_(1e-3)
    assert (layer.weight == torch.tensor(1e-3)).all()


@formats
def test_every_way_of_saving_gets_the_values(format):
    from safetensors.torch import load, save

    fast, plain = twins(mlp(), format)
    detached = {name: x.detach() for name, x in fast.named_parameters()}
    for state in (fast.state_dict(), detached, dict(fast.named_parameters())):
        assert_close(load(save(state)), plain.state_dict(), atol=0, rtol=0)
    torch.save(detached, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def test_a_state_dict_that_is_kept_after_saving_is_compared_once(monkeypatch):
    (fast, plain), compared, equal = twins(nn.Linear(32, 8), "int8"), [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda *x: compared.append(1) or equal(*x))
    states = [layer.state_dict() for layer in (fast, plain)]
    for write in (lambda w: None, torch.neg_, lambda w: w.data.neg_(), lambda w: w.numpy().fill(2)):
        torch.save(states[0], io.BytesIO()), compared.clear()
        gc.collect()  # PyTorch 2.6's pickler holds the storage in a cycle
        for state in states:
            write(state["weight"])
        for _ in range(3):
            assert_close(fast(torch.ones(32)), plain(torch.ones(32)), **NEAR)
        assert len(compared) <= 1
    for export in (np.asarray, lambda w: torch.from_dlpack(w).numpy()):
        kept = export(states[0]["weight"])
        for value in (3, 4):
            kept.fill(value)
            assert_close(fast(torch.ones(32)), plain.bias + 32 * value, **NEAR)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@formats
@torch.no_grad()
def test_a_write_by_another_process(format):
    layer = accelerate(nn.Linear(32, 8, bias=False), format).share_memory()
    assert layer(torch.ones(32)).any()
    (child := multiprocessing.get_context("fork").Process(target=layer.weight.zero_)).start()
    child.join(60)
    assert not layer(torch.ones(32)).any()


@torch.no_grad()
def test_a_loop_over_rows_unpacks_at_most_twice(monkeypatch):
    fast, plain = twins(nn.Linear(32, 50), "int8")
    counted, unpack = [], tm.Packed.unpack
    monkeypatch.setattr(tm.Packed, "unpack", lambda *x: counted.append(1) or unpack(*x))
    for rows in (
        lambda w: [row.sum() for row in w],
        lambda w: [w[i].sum() for i in range(50)],
        lambda w: [w[[i]].sum() for i in range(50)],
        lambda w: [w.data[i].mul_(2).sum() for i in range(50)],
    ):
        fast(torch.ones(32)), counted.clear()
        assert rows(fast.weight) == rows(plain.weight)
        assert len(counted) <= 2


@formats
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch.no_grad()
def test_a_compiled_model_follows_writes(format, backend):
    torch.compiler.reset()
    (fast, plain), x = twins(nn.Sequential(nn.Linear(32, 8)), format), torch.randn(3, 32)
    compiled = torch.compile(fast, backend=backend, fullgraph=True)
    for _ in range(3):
        assert_close(compiled(x), plain(x), **NEAR)
        for model in (fast, plain):
            model.state_dict()["0.weight"].add_(0.01)
    fast[0].weight.data = plain[0].weight.data
    for _ in range(2):
        assert_close(compiled(x), plain(x), **NEAR)
        plain[0].weight.neg_()


@pytest.mark.parametrize("name", ["in place", "item", "chunks", "data"])
@torch.no_grad()
def test_a_write_inside_a_compiled_function_is_kept_or_refused(name):
    torch.compiler.reset()
    fast, plain = twins(nn.Linear(32, 8), None)
    try:
        torch.compile(WRITES[name], backend="aot_eager")(fast)
    except RuntimeError:
        pass
    else:
        WRITES[name](plain)
    assert_same(fast, plain)
