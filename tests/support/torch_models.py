"""Small models for the tests of `tilemul.torch`. A pickle in data/ names `torch_models.Block`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilemul as tm
from tilemul.torch import accelerate

NEAR = {"atol": 2e-5, "rtol": 1e-4}


CAN_EXPORT = torch.__version__ >= "2.7"  # before, a parameter could be no tensor subclass


def pair(model, **options):
    """An accelerated copy, and the model itself."""
    return accelerate(copy.deepcopy(model.eval()), **options), model


def mlp():
    return nn.Sequential(nn.Linear(40, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 8, bias=False))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.norm, self.relu, self.shortcut = nn.BatchNorm2d(8), nn.ReLU(inplace=True), None
        (
            self.norm.running_mean.normal_(),
            self.norm.running_var.uniform_(1, 2),
            nn.init.normal_(self.norm.bias),
        )

    def forward(self, x):
        y = self.second(self.relu(self.norm(self.first(x))))
        y += x if self.shortcut is None else self.shortcut(x)
        return F.relu(y)


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (2, 3, 6)),
    "vector": (lambda: nn.Linear(6, 5), (6,)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 3, 2, 2), (2, 4, 12)),
    "same": (lambda: nn.Conv2d(4, 4, (2, 3), padding="same", groups=4), (4, 7, 9)),
    "strided": (lambda: nn.Conv2d(3, 8, 3, (3, 2), (0, 2)), (2, 3, 8, 9)),
    "reflect": (lambda: nn.Conv2d(3, 8, 3, padding=(1, 2), padding_mode="reflect"), (2, 3, 8, 9)),
    "block": (Block, (2, 8, 5, 5)),
    "mlp": (mlp, (3, 40)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
    "norm of another axis": (lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), (2, 3, 6)),
}


_DECODERS = "llama", "gpt2", "mixtral", "qwen3_moe", "gpt_oss"


def tiny(kind, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    auto = transformers.AutoModelForCausalLM if kind in _DECODERS else transformers.AutoModel
    return auto.from_config(config).eval()


SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def twins(model, format):
    """An accelerated copy, and the model itself with the same rounded values."""
    fast, plain = pair(model, weights=format)
    plain.load_state_dict(fast.state_dict())
    return fast, plain


def products(model, *inputs):
    """How many of tilemul's kernels one call runs."""
    with tm.profile() as calls:
        model(*inputs)
    return len(calls)
