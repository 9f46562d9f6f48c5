"""Complex products, and the symmetric `a @ a.T`."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import LAYOUTS, random

import tilemul as tm

sizes, orders = st.sampled_from([1, 2, 7, 33, 700]), st.sampled_from(list(LAYOUTS))


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    assert np.linalg.norm(actual - expected) <= 10 * np.finfo(dtype).eps * np.linalg.norm(
        expected
    ) + 1e-6 * (dtype == "complex64")


@settings(max_examples=25)
@given(
    st.tuples(sizes, sizes, sizes).filter(lambda x: np.prod(x) < 2e7),
    st.sampled_from(["complex64", "complex128"]),
    orders,
    orders,
    st.booleans(),
)
def test_products(isa, shape, dtype, a_order, b_order, packed):
    m, k, n = shape
    a, b, bias = random((m, k), dtype), random((k, n), dtype, 1), random((n,), dtype)
    right = tm.pack(LAYOUTS[b_order](b)) if packed else LAYOUTS[b_order](b)
    out = LAYOUTS[b_order](random((m, n), dtype))
    expected = (2 - 1j) * (a.astype(complex) @ b) + bias + out
    tm.matmul(LAYOUTS[a_order](a), right, scale=2 - 1j, bias=bias, residual=out, out=out)
    assert_close(out.astype(dtype), expected, dtype)


@pytest.mark.parametrize(
    "other", ["float16", "float32", "float64", "int8", "int32", "bool", "complex128"]
)
def test_promotion_is_numpys(isa, other):
    z, x = random((20, 20), "complex64"), random((20, 20), other)
    dtype = np.promote_types("complex64", other)
    assert_close(tm.matmul(z, tm.pack(x)), z.astype(complex) @ x, dtype)
    assert_close(tm.matmul(x, z), x @ z.astype(complex), dtype)


def test_pytorchs_lazy_conjugates(isa):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(random((30, 30), "complex64", seed)) for seed in (0, 1))
    for x, y in ((a.conj(), b), (a, b.mH), (a.mH, b.conj()), (a[0].conj(), b[0]), (a, a.mH)):
        torch.testing.assert_close(
            tm.matmul(x, y, bias=b[0, 0].conj()), x @ y + b[0, 0].conj(), atol=1e-4, rtol=0
        )
    out = torch.empty_like(a).conj()
    torch.testing.assert_close(tm.matmul(a, b, out=out), a @ b, atol=1e-4, rtol=0)
    assert (pickle.loads(pickle.dumps(tm.pack(b.mH))).unpack() == b.numpy().conj().T).all()


def test_a_complex_convolution():
    torch = pytest.importorskip("torch")
    x, w = (torch.from_numpy(random(shape, "complex128")) for shape in ((2, 4, 7, 9), (6, 2, 3, 3)))
    options = {"padding": 1, "groups": 2}
    torch.testing.assert_close(
        tm.conv2d(x, w, **options), torch.nn.functional.conv2d(x, w, **options)
    )


def test_what_complex_numbers_cannot_do():
    z = random((4, 4), "complex64")
    for call in (
        lambda: tm.matmul(z, z, activation="relu"),
        lambda: tm.matmul(z, z, epilogue=lambda y: y),
        lambda: tm.matmul(z, z, out_dtype="float32"),
        lambda: tm.matmul(z, tm.pack(z.real, "int8")),
        lambda: tm.pack(z, "float16"),
        lambda: tm.topk(z, z, 1),
    ):
        with pytest.raises(TypeError, match=r"complex|real"):
            call()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "complex128"])
@pytest.mark.parametrize("shape", [(5, 9), (301, 600), (37, 9000), (1100, 30)])
def test_a_gram_matrix_is_exactly_symmetric(isa, dtype, shape):
    for a in (random(shape, dtype), random(shape, dtype).copy("F")):
        gram = tm.matmul(a, a.T, scale=2)
        assert (gram == gram.T).all()
        assert (gram == tm.matmul(a, a.copy("K").T, scale=2)).all()
