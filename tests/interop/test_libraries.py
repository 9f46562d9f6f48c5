"""Tensors of PyTorch, JAX and other DLPack producers."""

import ctypes
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from reference import MAIN_TYPES, assert_product, python, random

import tilemul as tm
from tilemul.interop import dlpack


def to_torch(x):
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))


def from_torch(x):
    return x.view(torch.uint8).numpy().view(str(x.dtype).removeprefix("torch."))


class Producer:
    """Speaks DLPack and nothing else. `edit` may change the exported description."""

    def __init__(self, array, versioned=True, edit=None, device=(1, 0)):
        self.array, self.versioned, self.edit, self.device = array, versioned, edit, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        if options and not self.versioned:
            raise TypeError("no keywords")
        capsule = self.array.__dlpack__(**options)
        if self.edit:
            self.edit(dlpack.DLTensor.from_address(dlpack._contents(capsule, b"dltensor")))
        return capsule


@pytest.mark.parametrize("dtype", MAIN_TYPES)
def test_torch_in_and_out(dtype):
    a, b = random((2, 9, 30), dtype), random((20, 60), dtype)
    result = tm.matmul(to_torch(a), to_torch(b)[1:, ::2].T)
    assert isinstance(result, torch.Tensor)
    assert_product(from_torch(result), a, b[1:, ::2].T)


@pytest.mark.parametrize("dtype", MAIN_TYPES[1:])
def test_jax_in_and_out(dtype):
    a, b = random((2, 9, 30), dtype), random((30, 20), dtype)
    result = tm.matmul(jnp.asarray(a), jnp.asarray(b))
    assert isinstance(result, jax.Array)
    assert_product(result, a, b)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_of_each_library(dtype):
    a = random((9, 9), dtype)
    for given in (to_torch(a), jnp.asarray(a), Producer(jnp.asarray(a))):
        assert_product(tm.matmul(given, given), a, a)
    assert tm.matmul(to_torch(a), a, out_dtype=dtype).dtype == getattr(torch, dtype)


def test_quantised_weights_and_zero_points_from_torch():
    weight = torch.nn.Linear(64, 8, dtype=torch.bfloat16).weight
    expected = tm.pack(weight.detach().float().numpy().T, "int4").unpack()
    np.testing.assert_array_equal(tm.pack(weight.T, torch.int8).unpack([]).shape, (64, 0))
    np.testing.assert_array_equal(tm.pack(weight.T, "int4").unpack(), expected)
    x = torch.full((2, 3), 5, dtype=torch.uint8)
    assert tm.matmul(x, x.T, a_zero_point=x[:, :1] - 1, b_zero_point=3).tolist() == [[6, 6]] * 2


def test_libraries_mix_and_the_result_follows_a():
    a, b, bias = random((9, 30)), random((30, 20)), random((20,))
    result = tm.matmul(a, to_torch(b), bias=jnp.asarray(bias), out_dtype=torch.float64)
    assert (type(result), result.dtype) == (np.ndarray, np.float64)
    assert_product(result, a, b, bias=bias)
    assert tm.matmul(to_torch(a), b, out_dtype=jnp.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize("make", [torch.tensor, jnp.asarray])
def test_vectors_and_empty_results(make):
    assert tm.matmul(make([1.0, 2.0]), make([3.0, 4.0])).tolist() == 11
    assert tm.matmul(make(np.ones((0, 2), "f")), make(np.ones((2, 3), "f"))).shape == (0, 3)


@pytest.mark.parametrize("make", [torch.tensor, jnp.asarray])
def test_an_epilogue_closes_over_their_tensors(make):
    gate = make([2.0, 3.0])
    result = tm.matmul(make([1.0]), make([[1.0, 2.0]]), epilogue=lambda y: gate * y - y / gate[0])
    assert result.tolist() == [1.5, 5]


@pytest.mark.parametrize("team", [1, 2, 5])
@pytest.mark.parametrize("shape", [(200, 300, 200), (8, 9000, 8)])
def test_the_same_bits_on_torchs_threads(team, shape):
    (m, k, n), before = shape, torch.get_num_threads()
    a, b = random((m, k)), random((k, n))
    torch.set_num_threads(team)
    result = tm.matmul(to_torch(a), to_torch(b))
    torch.set_num_threads(before)
    np.testing.assert_array_equal(result.numpy(), tm.matmul(a, b))


def test_torchs_negation_bit():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert tm.matmul(negated, torch.ones(1)) == -2
    assert tm.pack(negated[None]).unpack() == -2
    with pytest.raises(ValueError, match="out is a lazily negated"):
        tm.matmul(torch.ones(1, 1), torch.ones(1), out=negated)


def test_a_gradient_is_never_cut_silently():
    layer, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    with pytest.raises(ValueError, match="b requires grad"):
        tm.matmul(x, layer.weight.T)
    weights = tm.pack(layer.weight.T)
    with pytest.raises(ValueError, match="bias requires grad"):
        tm.matmul(x, weights, bias=layer.bias)
    with torch.no_grad():
        torch.testing.assert_close(tm.matmul(x, weights, bias=layer.bias), layer(x))


@pytest.mark.filterwarnings("ignore")
def test_nor_is_a_tangent_or_a_trace():
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(2, 2)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="a has a tangent"):
        tm.matmul(forward_ad.make_dual(x, x), x)
    with pytest.raises(TypeError, match="a is traced by PyTorch"):
        torch.jit.trace(lambda x: tm.matmul(x, x), x)
    with pytest.raises(TypeError, match="a is not a dense tensor"):
        torch.vmap(lambda row: tm.matmul(row, x))(x)
    for transform in (torch.func.functionalize, torch.func.grad, make_fx):
        with pytest.raises(TypeError, match="a is traced by PyTorch"):
            transform(lambda y: (y + tm.matmul(x, x)).sum())(x.clone())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tm.matmul(x + 1, x, activation="relu"),
        lambda x: tm.matmul(x, tm.pack(x, "int8"), precision="int8"),
        lambda x: tm.topk(x, x, 2, metric="l2")[0],
        lambda x: tm.einsum("ij,jk,kl", x, x, x),
        lambda x: tm.attention(x, x, x, causal=True),
        lambda x: tm.conv1d(x[None], x[None]),
        lambda x: tm.grouped_matmul(x, x[None], torch.zeros(3, dtype=torch.long)),
    ],
)
def test_inside_torch_compile(call):
    compiled = torch.compile(call, backend="eager")
    for start in (1.0, 2.0):
        x = torch.arange(start, start + 9).view(3, 3)
        assert torch.equal(compiled(x), call(x))


def test_writing_a_saved_tensor_moves_its_version():
    saved = torch.ones(2, 2)
    loss = (saved * torch.ones(2, 2, requires_grad=True)).sum()
    assert tm.matmul(torch.ones(2, 2), torch.ones(2, 2), out=saved) is saved
    assert saved.tolist() == [[2, 2], [2, 2]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed():
    tensor = torch.ones(5000, 2)[-2:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: torch.eye(2).to_sparse(), TypeError),
        (lambda: torch.eye(2).to_mkldnn(), TypeError),
        (lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8), TypeError),
        (lambda: torch.nested.nested_tensor([torch.eye(2)], layout=torch.jagged), TypeError),
        (lambda: torch.masked.masked_tensor(torch.eye(2), torch.eye(2) > 0), TypeError),
        (lambda: torch.eye(2, device="meta"), ValueError),
        (freed, TypeError),
    ],
)
def test_torch_tensors_without_plain_memory_are_refused(make, error):
    tensor = make()
    with pytest.raises(error, match=r"^b\b"):
        tm.matmul(torch.eye(2), tensor)


def test_jax_never_narrows():
    a = jnp.full((1, 4), 30_000, jnp.int16)
    with pytest.raises(TypeError, match="JAX would narrow the int64"):
        tm.matmul(a, a.T)
    with jax.enable_x64():
        assert tm.matmul(a, a.T).item() == 3_600_000_000


def test_jax_arrays_are_not_written_traced_or_used_after_deletion():
    x = jnp.ones((2, 2))
    with pytest.raises(TypeError, match="out is a JAX array"):
        tm.matmul(x, x, out=x)
    assert (x == 1).all()
    with pytest.raises(TypeError, match="a is traced by JAX"):
        jax.grad(lambda x: tm.matmul(x, x).sum())(x)
    x.delete()
    with pytest.raises(ValueError, match="a has been deleted"):
        tm.matmul(x, x)


def use_an_offset_and_no_strides(tensor):
    tensor.data, tensor.byte_offset = tensor.data - 40, 40
    tensor.strides = ctypes.POINTER(ctypes.c_int64)()


@pytest.mark.parametrize(
    "options",
    [{}, {"versioned": False}, {"versioned": False, "edit": use_an_offset_and_no_strides}],
)
def test_any_dlpack_producer(options):
    a, b = random((9, 30)), random((30, 20))
    references = sys.getrefcount(a)
    result = tm.matmul(Producer(a, **options), Producer(np.asfortranarray(b)))
    assert sys.getrefcount(a) == references  # so the deleter ran, once
    assert type(result) is np.ndarray
    assert_product(result, a, b)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="unversioned DLPack")
def test_dlpack_is_written_only_where_it_says_that_it_may_be():
    a, out = np.ones((2, 2)), np.zeros((2, 2))
    for refused in (Producer(out, versioned=False), Producer(np.broadcast_to(out, (2, 2)))):
        with pytest.raises(ValueError, match="out is read-only"):
            tm.matmul(a, a, out=refused)
    tm.matmul(a, a, out=Producer(out))
    np.testing.assert_array_equal(out, 2)


def test_devices():
    assert tm.device_of(np.ones(1)) == tm.device_of(torch.ones(1)) == tm.DLDevice(1, 0) == (1, 0)
    assert tm.device_of(jnp.ones(1)) == tm.device_of([1]) == tm.device_of(tm.pack([[1.0]]))
    elsewhere = Producer(np.eye(2), device=(2, 1))
    assert tm.device_of(elsewhere).device_id == 1
    with pytest.raises(ValueError, match="b is on the device cuda:1"):
        tm.matmul(np.eye(2), elsewhere)


def test_a_memory_map(tmp_path):
    a, b = random((9, 30)), random((30, 20))
    np.save(tmp_path / "b.npy", b)
    assert_product(tm.matmul(a, np.load(tmp_path / "b.npy", mmap_mode="r")), a, b)


def test_beside_other_llvms_whichever_comes_first():
    code = """
        import sys, numpy as np, tilemul as tm
        first = tm.matmul(np.ones(3), np.ones(3))
        assert not {"torch", "jax", "ml_dtypes"} & set(sys.modules)
        import jax, torch
        second = jax.jit(lambda x: x @ x)(np.ones(3))
        print(first, second, tm.matmul(torch.ones(3), np.ones(3)).item())
    """
    assert python(code) == "3.0 3.0 3.0"
