"""Random chains of PyTorch's operators, compiled, against the same in float64.

`python random_graphs.py CASES [SEED]` runs more of them than the tests do.
"""

import random
import sys
from collections import Counter
from functools import partial

import torch
from fuzz import arena
from torch.nn import functional as F

from tilemul.torch.compiler.backend import backend


def _overwritten(x, y, d):
    x = x.clone()
    x.transpose(0, d)[1::2] += y.transpose(0, d)[1::2]
    return x.relu_()


def _attended(x, y, d):
    scores = (x @ y.mT / 4).masked_fill(torch.arange(y.shape[-2]) % 3 == 1, -torch.inf)
    return scores.softmax(-1) @ y


def _counted(x, y, d):
    steps = (torch.arange(x.shape[d]) * 7 - 9) // 2 % x.shape[d]
    return x.index_select(d, steps) + (steps.cumsum(0) % 3).amax()


# Each takes two tensors of one shape, with three axes, and an axis; and gives that shape.
STEPS = [
    lambda x, y, d: x + y,
    lambda x, y, d: x * y.tanh() - 0.5,
    lambda x, y, d: F.gelu(x) + F.silu(y),
    lambda x, y, d: F.hardswish(x) / (1 + y.abs()),
    lambda x, y, d: x.erf() + y.sin(),
    lambda x, y, d: torch.maximum(x, y).clamp(-1, 2),
    lambda x, y, d: torch.where(torch.arange(x.shape[-1]) < 2, x, -y),
    lambda x, y, d: x - y.mean(d, keepdim=True),
    lambda x, y, d: x - y.amax((0, d) if d else 0, keepdim=True),
    lambda x, y, d: x * (y.square().mean(d, keepdim=True) + 1).rsqrt(),
    lambda x, y, d: x + y.var(d, correction=0).unsqueeze(d).sigmoid(),
    lambda x, y, d: x.softmax(d) + y.log_softmax(-1).exp(),
    lambda x, y, d: F.layer_norm(x, x.shape[d:], eps=0.1),
    lambda x, y, d: x.cumsum(d) / x.shape[d],
    lambda x, y, d: x.flip(d) + y.select(d, -1).unsqueeze(d),
    lambda x, y, d: torch.cat([x, y], d).narrow(d, 1, x.shape[d]),
    lambda x, y, d: x.transpose(0, d).reshape(x.shape) + y,
    lambda x, y, d: x.transpose(d, -1).contiguous().transpose(d, -1),
    lambda x, y, d: F.pad(x, (2, 0, 0, 1), value=1)[:, 1:, :-2],
    lambda x, y, d: F.max_pool2d(x, 3, 1, 1) - F.avg_pool2d(y, 3, 1, 1, count_include_pad=False),
    lambda x, y, d: (x @ y.mT).tanh() @ y / y.shape[-2] + x,
    lambda x, y, d: F.linear(x, y[0].mT @ y[0] / y[0].numel(), y[0, 0]).relu(),
    lambda x, y, d: F.scaled_dot_product_attention(x, y, y, is_causal=True),
    lambda x, y, d: F.scaled_dot_product_attention(x, y, x, y[..., 0].unsqueeze(1)),
    lambda x, y, d: F.conv1d(x, y[0, :, :1].expand(-1, 3)[:, None], padding=1, groups=x.shape[1]),
    _overwritten,
    _attended,
    _counted,
]
_SIZES = 1, 2, 3, 7, 16, 17, 33, 70


def _tensor(rng, number, shape, dtype):
    """With its axes in any order, against a page that faults."""
    order = rng.sample(range(3), 3) if rng.random() < 0.4 else [0, 1, 2]
    values = torch.randn([shape[i] for i in order]).to(dtype)
    room = arena(number)[: values.nbytes] if rng.random() < 0.3 else arena(number)[-values.nbytes :]
    placed = torch.from_numpy(room).view(dtype).view(values.shape).copy_(values)
    return placed.detach().permute([order.index(i) for i in range(3)])


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    chain = [
        (rng.choice(STEPS), rng.randrange(i + 2), rng.randrange(3))
        for i in range(rng.randint(1, 5))
    ]
    kept, dtype = rng.randrange(len(chain) + 2), rng.choice([torch.float32] * 3 + [torch.float64])

    def function(*values):
        values = list(values)
        for step, other, axis in chain:
            values.append(step(values[-1], values[other], axis))
        return values[-1], values[kept]

    torch.compiler.reset()
    report = Counter()
    compiled = torch.compile(
        function,
        backend=partial(backend, report=report),
        fullgraph=True,
        dynamic=rng.random() < 0.4,
    )
    shape = [rng.choice(_SIZES) for _ in range(3)]
    inputs = [_tensor(rng, i, shape, dtype) for i in range(2)]
    tolerance = 2e-4 if dtype == torch.float32 else 1e-10
    for found, exact in zip(
        compiled(*inputs), function(*(x.double() for x in inputs)), strict=True
    ):
        assert found.dtype == dtype
        torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance)
    assert not report, report


if __name__ == "__main__":
    first = int(sys.argv[2]) if sys.argv[2:] else 0
    for seed in range(first, first + int(sys.argv[1])):
        print(seed, end="\r", flush=True)
        check(seed)
