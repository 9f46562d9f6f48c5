"""`torch.compile(backend="tilemul")` on functions, against PyTorch."""

import math
from collections import Counter
from functools import partial

import pytest
import random_graphs
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_models import NEAR, seeded

import tilemul as tm
from tilemul.graph.plan import Plan
from tilemul.torch import summary
from tilemul.torch.compiler.backend import backend

pytestmark = pytest.mark.usefixtures(seeded.__name__)


def compiled(function, **options):
    torch.compiler.reset()
    report = Counter()
    return torch.compile(function, backend=partial(backend, report=report), **options), report


def same(function, *inputs, fallbacks=(), near=NEAR, **options):
    """Gives the names of the steps."""
    fast, report = compiled(function, **options)
    with tm.profile() as calls:
        found = fast(*inputs)
    assert_close(found, function(*inputs), equal_nan=True, check_stride=True, **near)
    assert sorted(report) == sorted(fallbacks)
    return [call.operation for call in calls]


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_graphs(isa, first):
    for seed in range(first, first + 4):
        random_graphs.check(seed + 100 * len(isa.name))


def test_the_entry_point_needs_no_import_and_reports_fallbacks():
    class Sorted(nn.Linear):
        def forward(self, x):
            return super().forward(x).sort().values.exp()

    model, x = Sorted(4, 6).requires_grad_(False), torch.randn(3, 4)
    fast = torch.compile(model, backend="tilemul")
    assert_close(fast(x), model(x), **NEAR)
    assert summary(model).fallbacks == {"sort": 1}
    assert "sort" in str(summary(model))


SPECIAL = [0.0, -0.0, 1e-30, -1e-6, 0.3, -0.7, 2.5, 3.5, -40.0, 1e30, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_functions_of_special_values(dtype):
    names = "abs neg exp expm1 log log1p sqrt rsqrt tanh sigmoid erf sin cos floor ceil round isnan"
    names += " relu reciprocal square"
    x = torch.tensor(SPECIAL).to(dtype)
    near = {"atol": 0, "rtol": max(4 * torch.finfo(dtype).eps, 2e-6 * (dtype == torch.float32))}
    fast, report = compiled(lambda x: {name: getattr(x, name)() for name in names.split()})
    for name, found in fast(x).items():
        assert_close(found, getattr(x.double(), name)().to(found.dtype), equal_nan=True, **near)
    assert not report


def test_integers_and_bools():
    def function(x, y):
        quotients = x // 3, x % 3, x.div(3, rounding_mode="trunc"), x.fmod(3), x / 2
        logic = (x > y) & ~(x == 2), (x < 0.5) | y.bool(), x ^ y, (x > 0) + (y > 0), x.sign()
        casts = (x * 40).to(torch.uint8), (x * 0.7).long(), x.bool().float(), x.abs().int() * 2**30
        return *quotients, *logic, *casts, x.argmax(), (x > 3).any(), y.bool().all(), y.cumsum(0)

    same(function, torch.arange(-9, 10), torch.arange(19, dtype=torch.int8) % 4)


def test_dividing_by_a_tensor_of_integers_raises_as_usual():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x: 5 // x)[0](torch.arange(3))


def test_dividing_by_a_size_that_wraps_to_0_raises_as_usual():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x: x // len(x), dynamic=True)[0](torch.ones(256, dtype=torch.int8))


def test_sizes_that_are_found_equal_are_captured():
    inputs = torch.randn(3, 4), torch.randn(4, 3), torch.randn(3, 3)
    fast, report = compiled(lambda a, b, c: a @ b + c.cumsum(0), dynamic=True)
    for a, b, c in (inputs, (inputs[0], torch.randn(4, 4), inputs[0] + 1)):
        assert_close(fast(a, b, c), a @ b + c.cumsum(0), **NEAR)
    assert not report


def test_norms_of_large_values():
    x = torch.arange(40000.0, 40004)
    (found,) = compiled(lambda x: [F.layer_norm(x, [4])])[0](x)
    assert_close(found, torch.tensor([-1.342, -0.447, 0.447, 1.342]), atol=1e-3, rtol=0)
    halves = (1000 + torch.randn(3, 64)).half()
    same(lambda x: F.rms_norm(x, [64], eps=1e-6), halves, near={"atol": 2e-3, "rtol": 0})


def test_a_long_sum_loses_nothing():
    ones = torch.ones(1, 40).expand(2**24 + 2**20, 40)
    assert compiled(lambda x: x[:, :8].sum(0))[0](ones).tolist() == [len(ones)] * 8


def test_reductions_keep_nan_and_take_empty_axes():
    x = torch.randn(5, 40)
    x[1, 7] = x[1, 30] = math.nan
    same(lambda x: (x.amax(1), x.amin(0), *x.max(1), x.argmin(0), x.softmax(1)), x)
    same(lambda x: (x.sum(1), x.mean(1), x + 1, x @ x.T), torch.empty(3, 0))


@pytest.mark.parametrize("rounds_up", [False, True])
def test_pooling(rounds_up):
    def function(x):
        averages = [F.avg_pool2d(x, (3, 2), 2, 1, rounds_up, each) for each in (False, True)]
        largest = F.max_pool2d(x, 3, (2, 3), 1, (1, 2), rounds_up)
        return *averages, largest, F.adaptive_avg_pool2d(x, 1), F.group_norm(x, 2)

    same(function, torch.randn(2, 6, 10, 9))


def test_indexing():
    def function(x, i):
        picked = x[i], x[:, i, i], x[i, :, -i], x.gather(1, i.expand(2, 3, 4))
        return *picked, F.embedding(i.int(), x[0]), x.roll(2, 1), x.repeat(2, 1, 1), x.tril()

    same(function, torch.randn(4, 5, 6), torch.tensor([3, 0, 1, 1]))


@pytest.mark.parametrize("wrong", [10, -11, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "look_up", [lambda x, i: F.embedding(i, x), lambda x, i: x[i] * 2, lambda x, i: x[:, 0][i]]
)
def test_an_index_out_of_range(look_up, wrong):
    fast, table = compiled(look_up)[0], torch.randn(10, 4)
    with pytest.raises(IndexError):
        fast(table, torch.tensor([1, wrong, 2]))
    assert_close(fast(table, torch.tensor([9, 0, 2])), look_up(table, torch.tensor([9, 0, 2])))


def test_spelled_out_attention():
    def attend(q, k, mask, axis=-1):
        weights = (q @ k.mT * 0.3 + mask).softmax(axis)
        return weights @ k, weights

    inputs = torch.randn(2, 3, 9, 8), torch.randn(2, 1, 9, 8), torch.randn(2, 1, 1, 9)
    assert same(lambda *x: attend(*x)[0], *inputs) == ["attention"]
    assert "attention" not in same(attend, *inputs)
    assert "attention" not in same(lambda *x: attend(*x, -2)[0], *inputs)


def test_a_fill_replaces_an_earlier_mask():
    def attend(q, k, later, padding):
        least = torch.finfo(q.dtype).min
        return (q @ k.mT + padding * least).masked_fill(later, least).softmax(-1) @ k

    masks = torch.ones(5, 5).triu(1).bool(), torch.arange(5) < 2
    same(attend, *torch.randn(2, 3, 5, 8), *masks)


def test_a_finite_fill_hides_nan():
    def function(q, k, v):
        scores = (q @ k.mT).masked_fill(torch.arange(5) == 2, torch.finfo().min)
        return scores.softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 5, 8)
    k[:, 2] = math.nan
    assert_close(compiled(function)[0](q, k, v), function(q, k, v), **NEAR)


def test_causal_attention_aligns_the_first_query_as_pytorch_does():
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    same(lambda q, k: attend(q, k, k), torch.randn(1, 4, 3, 8), torch.randn(1, 2, 7, 8))


def test_a_product_with_its_own_transpose_leaves_later_ones_alone():
    x, y = torch.randn(2, 300, 300) / 17
    same(lambda x, y: (x @ x.T + 1) @ (x @ y.T), x, y)


def test_results_alias_as_in_pytorch():
    def function(x):
        y = x * 2
        return y, y[0], y.clone(), x.T, x.clone(), torch.tensor([1.0, 2.0])

    x, fast = torch.ones(2, 3), compiled(function)[0]
    for _ in range(2):
        y, row, twin, view, copy, constant = fast(x)
        y += 1
        constant += 1
        assert (row.sum(), twin.sum(), constant.sum()) == (9, 12, 5)
        assert view.data_ptr() == x.data_ptr() != copy.data_ptr()


def test_writes_in_place():
    def function(x):
        y = x.clone()
        before, view = y * 1, y.view(-1)[2:]
        y[0] = 5
        y.unsafe_chunk(2, 1)[1].neg_()
        y.T[1].mul_(view[:3])
        y.unsqueeze_(0).masked_fill_(y < 0, 9)
        return before, view + 0, y

    same(function, torch.randn(3, 4))


def _fill(x, y, i):
    return x.index_copy_(0, i, y).sum(0)


WRITES = {
    "add": lambda x, y, i: x.add_(1) * 2,
    "swap": lambda x, y, i: (t := x[:2].clone(), x[:2].copy_(y), y.copy_(t))[1],
    "fill": _fill,
    "fill across": lambda x, y, i: x.index_copy_(1, i, y.T) * 1,
    "read, then fill": lambda x, y, i: (x * 2, _fill(x, y, i)),
    "fill twice": lambda x, y, i: (_fill(x, y, i), _fill(x, y * 3, i - 1)),
    "fill from itself": lambda x, y, i: _fill(x, x[:2] + y, i),
    "fill for a fallback": lambda x, y, i: (x.index_copy_(0, i, y).cumprod(0), x + 1),
    "put": lambda x, y, i: (x.index_put_((i - 4,), y[0]), x.index_put((i[:1],), y[0, 0])),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_an_input_is_kept(name):
    inputs, (fast, report) = (
        (torch.randn(4, 4), torch.randn(2, 4), torch.tensor([3, 1])),
        compiled(WRITES[name]),
    )
    twins = [x.clone() for x in inputs]
    for _ in range(2):
        assert_close((fast(*inputs), inputs), (WRITES[name](*twins), twins), **NEAR)
    assert set(report) <= {"cumprod"}
    assert inputs[0]._version


def test_a_number_is_put_where_a_mask_says():
    def function(x, mask):
        y, z = x * 2, x + 1
        y[mask], z[mask[:, 0]] = 0.5, x.max()
        return y, z

    same(function, torch.randn(3, 4, 5), torch.arange(12).view(3, 4) % 8 == 0)


def test_a_number_that_is_only_checked_needs_no_plan(monkeypatch):
    def function(x, length):
        torch.ones(length.item())
        return x * 2

    fast, _ = compiled(function, fullgraph=True)
    fast(torch.ones(3), torch.tensor(5))
    monkeypatch.setattr(Plan, "__init__", None)
    assert fast(torch.ones(3), torch.tensor(6)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_uneven_adaptive_pools_take_few_steps(dynamic):
    def function(x):
        return F.adaptive_avg_pool2d(x, (3, 7)), F.adaptive_avg_pool1d(x[0], 4)

    (x := torch.randn(2, 3, 101, 5))[0, 0, 34, 0] = math.inf
    assert sum("gather" in step for step in same(function, x, dynamic=dynamic)) <= 4


def test_a_write_shows_in_an_input_that_shares_its_memory():
    fast, _ = compiled(lambda x, y: (x.add_(1), y * 1)[1])
    assert fast(torch.zeros(3), torch.zeros(3)).tolist() == [0, 0, 0]
    x = torch.zeros(3)
    assert fast(x, x.view(3)).tolist() == [1, 1, 1]
    array = torch.zeros(4).numpy()
    assert fast(*map(torch.from_numpy, (array[:3], array[1:]))).tolist() == [1, 1, 0]


@pytest.mark.parametrize("index", [-1, 4])
def test_nothing_is_filled_out_of_range(index):
    whole, (fast, _) = torch.zeros(6, 4), compiled(_fill)
    with pytest.raises(IndexError):
        fast(whole[1:5], torch.ones(1, 4), torch.tensor([index]))
    assert not whole.any()


@pytest.mark.parametrize("norm", [partial(F.batch_norm, training=True), F.instance_norm])
def test_a_norm_in_training_writes_its_statistics(norm):
    def function(x):
        mean, variance = torch.zeros(4), torch.ones(4)
        return norm(x, mean, variance), mean + 1

    x = torch.randn(3, 4, 5) + 2
    assert_close(compiled(function)[0](x), function(x))


def test_operators_without_a_kernel_run_between_programs():
    def function(x, i):
        y = (x * 2).exp()
        z = torch.fft.rfft(y.T).abs().T
        return (
            y.topk(2).values + y[:, :1],
            z[0] + y[0],
            y.index_put((i,), y[0] + 1, True)[: x.shape[0] - 1],
        )

    names = "fft_rfft", "abs", "topk", "index_put"
    fast, report = compiled(function, dynamic=True)
    for rows in (5, 8):
        inputs = torch.randn(rows, 4), torch.tensor([1])
        assert_close(fast(*inputs), function(*inputs), **NEAR)
    assert len(report) == len(names)


def test_random_numbers_come_in_pytorchs_order():
    def function(x):
        torch.rand(2)
        return F.dropout(x + torch.randn(50), 0.5) * torch.rand(50)

    x, results = torch.ones(50), []
    for each in (function, compiled(function)[0]):
        torch.manual_seed(1)
        results.append(each(x))
    assert_close(*results)


def test_a_number_may_change_between_calls():
    fast = compiled(lambda x, scale, n: x * scale + n, dynamic=True)[0]
    for scale, n in ((0.5, 2), (1.5, 3), (-2.0, 70)):
        assert fast(torch.ones(2), scale, n).tolist() == [scale + n] * 2


def test_modes_inside_a_graph():
    def function(x, w):
        with torch.no_grad(), torch.autocast("cpu"):
            return F.linear(x, w)

    inputs = torch.randn(3, 8), torch.randn(4, 8, requires_grad=True)
    same(function, *inputs, near={"atol": 0.03, "rtol": 0.02})
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_a_graph_that_is_given_up_leaves_no_mode_on():
    def cleared(x):
        (y := x * 2).diagonal().zero_()
        return y + torch.tensor([1.0, 2, 3])

    def function(x):
        with torch.autocast("cpu"), torch.inference_mode():
            x = cleared(x)
        return torch.vmap(cleared)(x)

    x, (fast, report) = torch.randn(3, 3, 3), compiled(function)
    assert_close(fast(x), function(x))
    assert "zero_" in report
    assert not torch.is_inference_mode_enabled()
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_gradients_are_pytorchs():
    model, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    fast = compiled(model)[0]
    assert not fast(x).requires_grad
    model.requires_grad_()
    fast(x).sum().backward()
    assert_close(model.weight.grad, x.sum(0).expand(3, 4))
