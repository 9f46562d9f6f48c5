"""`grouped_matmul`. The fuzzer covers its types, layouts and epilogues."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from reference import assert_product, random

import tilemul as tm
from tilemul.cpu import planner
from tilemul.jit import compiler


def routed(shape, count, seed=0):
    return np.random.default_rng(seed).integers(count, size=shape)


@pytest.mark.parametrize(("format", "precision"), [("int4", "int8"), ("mxfp4", None), (None, None)])
def test_a_row_has_the_bits_that_matmul_gives_it(isa, format, precision):
    a, stack = random((300, 600)), tm.pack(random((12, 600, 200)), format)
    # One matrix has more rows than a chunk, some have none, and the others have a few each.
    which = np.minimum(routed((300, 2), 200) // 3, routed((300, 2), 9, 1) + 2)
    which[:, 1][5:] = 11
    each = np.stack([tm.matmul(a, stack[i], precision=precision) for i in range(12)], 1)
    for threads in (1, 3):
        tm.set_num_threads(threads)
        found = tm.grouped_matmul(a, stack, which, precision=precision)
        np.testing.assert_array_equal(found, np.take_along_axis(each, which[..., None], 1))


@pytest.mark.parametrize("inputs_first", [False, True])
def test_a_plain_stack_does_not_depend_on_the_threads(inputs_first):
    a, which = random((6, 2, 1100)), routed((6, 2), 3)
    stack = random((3, 1100, 300)) if inputs_first else random((3, 300, 1100)).mT
    bias, results = random((3, 300))[which], []
    for threads in (1, 4):
        tm.set_num_threads(threads)
        results.append(tm.grouped_matmul(a, stack, which, bias=bias, activation="silu"))
    np.testing.assert_array_equal(*results)
    rows, bias = a[..., None, :], bias[..., None, :]
    assert_product(results[0][..., None, :], rows, stack[which], bias=bias, activation="silu")


def test_a_new_routing_plans_and_compiles_nothing(monkeypatch):
    a, b = random((40, 64)), random((7, 64, 50))
    stack = tm.pack(b)
    tm.grouped_matmul(a, stack, np.zeros(40, int))
    kernels = len(compiler._libraries)
    monkeypatch.setattr(planner, "plan", None)
    for seed in range(20):
        which = routed(40, seed % 7 + 1, seed)
        assert_product(tm.grouped_matmul(a, stack, which)[:, None], a[:, None], b[which])
    assert len(compiler._libraries) == kernels


@pytest.mark.parametrize(
    ("bad", "dtype"), [(3, "i8"), (-1, "i1"), (1 << 32, "i8"), (1 << 63, "u8"), (256, ">i2")]
)
def test_a_bad_index_writes_nothing(bad, dtype):
    a, stack, out = random((4, 8)), tm.pack(random((3, 8, 5))), np.zeros((4, 2, 5), "f")
    which = np.ones((4, 2), dtype)
    tm.grouped_matmul(a, stack, which, out=out.copy())
    which[3, 1] = bad
    with pytest.raises(IndexError, match=rf"which\[3, 1\] is {bad}, and the stack has 3"):
        tm.grouped_matmul(a, stack, which, out=out)
    assert not out.any()
    for empty in ((0, 8, 5), (3, 8, 0)):
        with pytest.raises(IndexError):
            tm.grouped_matmul(a, np.ones(empty, "f"), which)


def test_an_overflow_is_no_bad_index():
    a, stack = np.full((2, 8), 100, "i1"), np.full((2, 8, 3), 100, "i1")
    with pytest.raises(OverflowError):
        tm.grouped_matmul(a, stack, [0, 1], out_dtype="int16")


def test_a_matrix_that_no_row_names_has_no_effect():
    stack = np.stack([np.full((8, 3), np.nan), np.ones((8, 3))])
    assert (tm.grouped_matmul(np.ones((2, 8)), stack, [1, 1]) == 8).all()


def test_out_may_be_any_of_the_inputs():
    stack, which = random((3, 40, 40)), routed(40, 3)
    for place in ("a", "residual", "stack"):
        given = {"a": random((40, 40)), "residual": random((40, 40), seed=1), "stack": stack.copy()}
        expected = tm.grouped_matmul(which=which, **given)
        out = given[place][1] if place == "stack" else given[place]
        np.testing.assert_array_equal(tm.grouped_matmul(which=which, out=out, **given), expected)


@pytest.mark.parametrize("convert", [torch.from_numpy, jnp.asarray])
def test_other_libraries(convert):
    given = random((4, 8)), random((3, 8, 5)), routed((4, 2), 3).astype("i4")
    found = tm.grouped_matmul(*map(convert, given))
    assert type(found) is type(convert(given[0]))
    np.testing.assert_array_equal(np.asarray(found), tm.grouped_matmul(*given))


A, STACK = np.ones((2, 8), "f"), np.ones((3, 8, 5), "f")


@pytest.mark.parametrize(
    ("a", "stack", "which", "error", "message"),
    [
        (A, STACK, [0.0, 1.0], TypeError, "which must be integers"),
        (A, STACK, [True, False], TypeError, "which must be integers"),
        (A, STACK, 1, ValueError, r"which has shape \(\)"),
        (A, STACK, [0, 1, 2], ValueError, r"a has shape \(2, 8\) and which"),
        (A[0], STACK, [0], ValueError, "a has shape"),
        (A[:, :7], STACK, [0, 1], ValueError, "K is 7 in a and 8 in stack"),
        (A, STACK[0], [0, 1], ValueError, r"stack has shape \(8, 5\)"),
        (A, tm.pack(STACK[0]), [0, 1], ValueError, r"stack has shape \(8, 5\)"),
        (A, tm.pack_filter(STACK), [0, 1], ValueError, "stack is a packed filter"),
        (pd.DataFrame(A), STACK, pd.Series([0, 1], [1, 0]), ValueError, "do not line up"),
    ],
)
def test_bad_arguments(a, stack, which, error, message):
    with pytest.raises(error, match=message):
        tm.grouped_matmul(a, stack, which)


def test_the_profile_counts_only_the_matrices_that_are_read():
    stack = tm.pack(random((16, 256, 64)), "int8")
    with tm.profile() as calls:
        tm.grouped_matmul(random((1, 256)), stack, [[3, 9]], precision="int8")
    (entry,) = calls
    assert (entry.operation, entry.shape) == ("grouped_matmul", "1 x 256 x 64, 2 of 16 matrices")
    assert entry.operations == 2 * 2 * 256 * 64
    assert entry.bytes == 2 * stack[0].nbytes + 4 * 256 + 4 * 2 * 64 + 8 * 2
