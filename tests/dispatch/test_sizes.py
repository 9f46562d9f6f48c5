"""Sizes that keep changing: few kernels, and the bits of a plan made for that size alone."""

import numpy as np
import pytest
import torch
from reference import LAYOUTS, assert_product, random

import tilemul as tm
from tilemul.cpu.runtime import kernels
from tilemul.dispatch import call


def compiled():
    return kernels.address.cache_info().misses


@pytest.mark.parametrize(
    ("dtype", "format", "precision"),
    [("float32", None, None), ("int8", None, None), ("float32", "int4", "int8")],
)
def test_any_number_of_rows_on_packed_weights(dtype, format, precision):
    x, w = random((2100, 96), dtype), tm.pack(random((96, 64), dtype), format)
    bias, residual = random((64,)), random((2100, 64))

    def layer(m, **options):
        given = {"bias": bias, "residual": residual[:m], "precision": precision}
        return tm.matmul(x[:m], w, **given | options)

    whole = layer(2100)
    for m in range(1, 5):
        layer(m)
    before = compiled()
    for m in [*range(1, 140), 255, 257, 1000, 2048, 2099]:
        np.testing.assert_array_equal(layer(m), whole[:m])
    assert compiled() == before
    for m in (5, 5, 5, 77, 77, 77):  # which then have shortcuts
        np.testing.assert_array_equal(layer(m), whole[:m])


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_varying_rows_in_batches_and_into_out(library):
    x, b, w = random((7, 30, 32)), random((32, 32)), tm.pack(random((32, 32)))
    for m in range(1, 31):
        for a in (x[:, :m].copy(), x[:, :m], x[0, :m], x[:1, :m]):
            assert_product(tm.matmul(library(a), w, bias=library(b[:1])), a, b, bias=b[:1])
        memory = np.full((m + 2, 40), np.nan, "f")
        for _ in range(3):
            tm.matmul(library(x[0, :m]), w, out=library(memory[1:-1, :32]))
        assert_product(memory[1:-1, :32], x[0, :m], b)
        assert np.isnan(memory).sum() == memory.size - 32 * m
        same = library(x[:2, :m].copy())
        assert_product(tm.matmul(same, w, out=same), x[:2, :m], b)
    with pytest.raises(ValueError, match=r"bias has shape \(31, 32\)"):
        tm.matmul(x[0], w, bias=b[:31])
    with pytest.raises(ValueError, match=r"out has shape \(1, 32\)"):
        tm.matmul(x[0], w, out=b[:1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex64"])
def test_a_new_shape_on_the_general_microkernel_has_the_same_bits(isa, monkeypatch, dtype):
    monkeypatch.setattr(call, "FEW_PLANS", 0)
    for (m, k, n), layout in [((13, 700, 37), "contiguous"), ((13, 700, 2), "transposed")]:
        a, b = random((m, k), dtype), LAYOUTS[layout](random((k, n), dtype))
        first, second = (tm.matmul(a, b) for _ in range(2))
        assert first.tobytes() == second.tobytes()
        np.testing.assert_allclose(
            first.astype(complex), a.astype(complex) @ b.astype(complex), 0.01, 0.01
        )


def test_new_shapes_stop_compiling(monkeypatch):
    monkeypatch.setattr(call, "FEW_PLANS", 0)
    rng, ones, counts = np.random.default_rng(0), np.ones(300 * 300, "f"), [compiled()]
    for _ in range(2):
        for m, k, n in rng.integers(1, 300, (500, 3)):
            result = tm.matmul(ones[: m * k].reshape(m, k), ones[: k * n].reshape(k, n))
            assert (result == k).all()
        counts.append(compiled())
    assert counts[1] - counts[0] < 30
    assert counts[2] - counts[1] < 4
