"""Embeddings whose table is packed."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_models import seeded

import tilemul as tm
from tilemul.torch import accelerate, summary

pytestmark = pytest.mark.usefixtures(seeded.__name__)


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.head = nn.Embedding(37, width), nn.Linear(width, 37, bias=False)
        self.head.weight = self.table.weight

    def forward(self, indices):
        rows = self.table(indices)
        return rows, self.table(torch.arange(3))


@torch.no_grad()
def test_a_compiled_look_up_gives_the_exact_values(isa):
    model = accelerate(Tied(1101), compile=True)
    indices = torch.randint(37, (9, 5)).T
    for format in (None, "bfloat16", "int8", "int4"):
        accelerate(model, format, "int8")
        expected = model.table.weight.clone()
        with tm.profile() as steps:
            rows, first = model(indices)
        assert torch.equal(rows, expected[indices])
        assert torch.equal(first, expected[:3])
        assert [step.operation for step in steps].count("gather") == 2
    assert summary(model).fallbacks == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@torch.no_grad()
def test_a_compiled_look_up_checks_its_indices(dtype):
    model = accelerate(Tied(40).to(dtype), compile=True)
    for format in (None, "mxfp4", "float8_e4m3fn"):
        accelerate(model, format)
        for bad in (-1, 37):
            with pytest.raises(IndexError):
                model(torch.tensor([3, bad], dtype=torch.int32))
        indices = torch.tensor([36, 0], dtype=torch.int32)
        assert torch.equal(model(indices)[0], model.table.weight.clone()[indices])
    assert summary(model).fallbacks == {}


class Scaled(nn.Embedding):
    def forward(self, indices):
        return super().forward(indices) * 2


@pytest.mark.parametrize("compile", [False, True])
@torch.no_grad()
def test_an_untied_table_is_quantised_if_it_is_named(compile):
    model = nn.Sequential(Scaled(37, 64), nn.Linear(64, 5))
    expected = torch.from_numpy(tm.pack(model[0].weight.T, "int4").unpack()).T
    assert list(summary(accelerate(model, "int8")).swapped) == ["1"]
    report = summary(accelerate(model, {"0": "int4"}, compile=compile))
    assert (report.swapped, report.covered) == ({"0": "int4", "1": "int8"}, 1)
    indices = torch.randint(37, (3, 4))
    assert_close(model(indices), model[1](2 * expected[indices]))
    assert model[0].weight.held.floats is None
    assert summary(model).fallbacks == {}
    assert torch.equal(copy.deepcopy(model).state_dict()["0.weight"], expected)


def test_a_table_that_is_given_packed_stays_so():
    model = nn.ModuleList([nn.Embedding(9, 32), nn.Embedding(9, 32, max_norm=1)])
    packed = tm.pack(torch.randn(32, 9), "int8")
    accelerate(model, {"0.weight": packed, "1.weight": packed})
    assert summary(model).swapped == {"0": "int8"}
    assert torch.equal(model[0](torch.arange(9)), model[1].weight)
    with pytest.raises(ValueError, match="nothing can be swapped"):
        accelerate(model, {"1": "int8"})  # it writes to its table
