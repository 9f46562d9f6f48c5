"""Microkernels that run the epilogue themselves, where K is short."""

import numpy as np
import pytest
from reference import assert_product, random, wide

import tilemul as tm
from tilemul.cpu.gemm.plan import GemmPlanner

M, K, N = 1001, 24, 107


@pytest.fixture(autouse=True)
def _must_fuse(monkeypatch):
    tables, fused = [], GemmPlanner.fused
    monkeypatch.setattr(GemmPlanner, "fused", lambda *x: tables.append(fused(*x)) or tables[-1])
    yield
    assert any(tables)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_floats(isa, dtype):
    a, b = random((2, M, K), dtype), random((2, K, N), dtype)
    steps = {"scale": random((M, 1)), "bias": random((N,)), "residual": random((2, M, N), dtype)}
    steps["activation"] = "relu"
    assert_product(tm.matmul(a, b, **steps), a, b, **steps)


def test_the_residual_may_be_the_result(isa):
    a, b, residual = random((M, K)), random((K, N)), random((M, N))
    out = residual.copy()
    assert_product(tm.matmul(a, b, residual=out, out=out), a, b, residual=residual)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_zero_points_and_requantisation(isa, dtype):
    a, b = random((4 * M, K), dtype), random((K, N), "int8")
    exact = (wide(a) - 5) @ wide(b)
    np.testing.assert_array_equal(tm.matmul(a, b, a_zero_point=5), exact)
    result = tm.matmul(a, b, a_zero_point=5, scale=2.0**-7, out_dtype="uint8")
    np.testing.assert_array_equal(result, np.rint(exact / 128).clip(0, 255))


@pytest.mark.parametrize(("format", "precision"), [(None, None), ("int8", "int8")])
def test_a_rows_bits_are_those_of_a_separate_epilogue(isa, format, precision):
    a, weights = random((M, K)), tm.pack(random((K, N)), format)
    options = {"scale": 0.3, "bias": random((N,)), "precision": precision}
    together = tm.matmul(a, weights, **options)
    assert tm.matmul(a[:3], weights, **options).tobytes() == together[:3].tobytes()
