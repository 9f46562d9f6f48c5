"""Embeddings whose table is packed."""

import pytest
import torch
from torch import nn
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
        return rows, self.head(rows), self.table(torch.arange(3))


@torch.no_grad()
def test_a_compiled_look_up_gives_the_exact_values(isa):
    model = accelerate(Tied(1101), compile=True)
    indices = torch.randint(37, (9, 5)).T
    for format in (None, "bfloat16", "int8", "int4", "float8_e4m3fn"):
        accelerate(model, format, "int8")
        expected = model.table.weight.clone()
        with tm.profile() as steps:
            rows, _, first = model(indices)
        assert torch.equal(rows, expected[indices])
        assert torch.equal(first, expected[:3])
        assert [step.operation for step in steps].count("gather") == 2
    assert summary(model).fallbacks == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@torch.no_grad()
def test_a_compiled_look_up_checks_its_indices(dtype):
    model = accelerate(Tied(40).to(dtype), compile=True)
    for format in (None, "mxfp4"):
        accelerate(model, format)
        for bad in (-1, 37):
            with pytest.raises(IndexError):
                model(torch.tensor([3, bad], dtype=torch.int32))
        indices = torch.tensor([36, 0], dtype=torch.int32)
        assert torch.equal(model(indices)[0], model.table.weight.clone()[indices])
    assert summary(model).fallbacks == {}
