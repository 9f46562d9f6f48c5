"""A repeated call is the first call again, whichever path it takes."""

import numpy as np
import pytest
import torch
from reference import assert_product, python, random
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tilemul as tm
from tilemul.dispatch import shortcuts

FORMS = [
    int,
    np.uint8,
    np.int64,
    lambda x: np.array(x, "u1"),
    lambda x: np.array([x]),
    torch.tensor,
]
X, W = np.full((2, 8), 130, "u1"), np.full((8, 3), 5, "i1")
PACKED, FILTER = tm.pack(W), tm.pack_filter(W.T[..., None])
CALLS = {
    "matmul": lambda **x: tm.matmul(X, W, **x),
    "packed": lambda **x: tm.matmul(X, PACKED, **x),
    "einsum": lambda **x: tm.einsum("ij,jk", X, W, **x),
    "conv": lambda a_zero_point=None, **x: tm.conv1d(X.T, FILTER, x_zero_point=a_zero_point, **x),
}


@pytest.fixture
def general_calls(monkeypatch):
    seen, perform = [], shortcuts.perform
    monkeypatch.setattr(shortcuts, "perform", lambda *x: seen.append(x) or perform(*x))
    return seen


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("form", FORMS)
def test_zero_points_in_every_form(call, form):
    for zero in (100, 100, 100, 7, 7):
        assert (call(scale=2**-8, out_dtype="uint8", out_zero_point=form(zero)) == 20 + zero).all()
        assert (call(a_zero_point=form(zero)) == 40 * (130 - zero)).all()
    with pytest.raises(ValueError, match="out_zero_point"):
        call(scale=0.5, out_dtype="int8", out_zero_point=form(200))


def test_small_arguments_changed_in_place():
    zero, zeros, stride, packed = np.array(0, "u1"), np.zeros(3, "i1"), torch.tensor(1), tm.pack(W)
    for turn in range(4):
        assert (tm.matmul(X, packed, a_zero_point=zero) == 40 * (130 - turn)).all()
        assert (tm.matmul(X, W, b_zero_point=zeros) == 1040 * (5 - turn)).all()
        assert tm.conv1d(np.ones((1, 12)), np.ones((1, 1, 1)), stride=stride).size == 12 // (
            turn + 1
        )
        for x in (zero, zeros, stride):
            x += 1


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_repeats_run_no_general_path(general_calls, library):
    a, b, bias, out = (library(random(shape)) for shape in ((5, 7), (7, 3), (3,), (5, 3)))
    packed, image = tm.pack(b), library(random((1, 7, 5)))
    filters = tm.pack_filter(random((3, 7, 2)))
    for _ in range(4):
        a += 1
        assert_product(tm.matmul(a, b, bias=bias, scale=2), a, b, bias=bias, scale=2)
        assert tm.matmul(a, packed, out=out) is out
        assert_product(out, a, b)
        assert_product(tm.einsum("ij,jk", a, b), a, b)
        assert type(tm.conv1d(image, filters)) is type(a)
    assert len(general_calls) == 4


def test_a_repeat_still_sees_all_that_a_pytorch_tensor_means(general_calls):
    a, b, out = torch.ones(4, 8)[:, ::2], torch.ones(4, 4), torch.ones(4, 4)
    for _ in range(2):
        tm.matmul(a, b), tm.matmul(a, b, out=out)
    assert len(general_calls) == 2
    negated = torch.full((4, 4), 1j).conj().imag
    assert negated.stride() == a.stride()
    assert (tm.matmul(negated, b) == -4).all()
    with pytest.raises(ValueError, match="requires grad"):
        tm.matmul(a, torch.nn.Parameter(b))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="tangent"):
        tm.matmul(a, forward_ad.make_dual(b, b))
    for transform in (make_fx, torch.func.functionalize):
        with pytest.raises(TypeError):
            transform(lambda x: tm.matmul(a, x))(b)
    freed = torch.ones(8, 4)[4:]
    freed.untyped_storage().resize_(0)
    for odd in (freed, b.to_sparse(), b.to("meta")):
        with pytest.raises((TypeError, ValueError), match="b is"):
            tm.matmul(a, odd)
    version = out._version
    tm.matmul(a, b, out=out)
    assert out._version > version
    assert (tm.matmul(a, out, out=out) == 16).all()
    z = torch.full((2, 2), 1j)
    assert [tm.matmul(z, x)[0, 0] for x in (z, z, z.conj())] == [-2, -2, 2]


def test_objects_that_lie_otherwise_take_the_general_path():
    code = """
        import numpy as np, tilemul as tm
        from tilemul.cpu.runtime import interpreter, pool
        assert interpreter.inspect()
        interpreter.WRITEABLE = 1 << 29  # as if NumPy had moved a flag
        assert not interpreter.inspect()
        a = np.ones((300, 300), "f")
        print({tm.matmul(a, a, scale=-0.5, bias=-3)[7, 7].item() for _ in range(3)}, pool.shortcuts)
        print(tm.topk(a, tm.pack(a), 1)[0].sum())
    """
    assert python(code).split() == ["{-153.0}", "{}", "90000.0"]


def test_pytorch_without_its_private_functions():
    code = """
        import torch, tilemul as tm
        torch.ones(1).sum()
        del torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active
        del torch.Tensor.__dlpack_c_exchange_api__
        print({tm.matmul(torch.ones(2, 3), torch.ones(3, 2)).sum().item() for _ in range(3)})
    """
    assert python(code) == "{12.0}"
