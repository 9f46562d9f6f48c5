"""Stacks of packed matrices, and their files."""

import pickle
from pathlib import Path

import dask.array as da
import gguf
import numpy as np
import pytest
from reference import random
from test_files import COMPACT, Kind, blocks, write_gguf

import tilemul as tm


@pytest.mark.parametrize("format", [None, "bfloat16", "int8", "int4", "mxfp4", "float8_e4m3fn"])
def test_a_stack_is_its_matrices(isa, tmp_path, format):
    b = random((3, 70, 21))
    stack, each = tm.pack(b, format), [tm.pack(x, format) for x in b]
    assert (stack.shape, stack.format, stack.nbytes) == (b.shape, format, 3 * each[0].nbytes)
    tm.save(tmp_path / "w", {"w": stack})
    for twin in (stack, pickle.loads(pickle.dumps(stack)), tm.load(tmp_path / "w")["w"]):
        assert twin._kind == stack._kind
        np.testing.assert_array_equal(twin.unpack(), [x.unpack() for x in each])
        assert twin[-1]._kind == each[2]._kind
        np.testing.assert_array_equal(twin[-1].unpack(), each[2].unpack())
    np.testing.assert_array_equal(stack.unpack([20, 1]), stack.unpack()[..., [20, 1]])


def test_only_some_matrices_have_a_reduced_range(isa):
    b, a = random((3, 64, 20), "int8"), np.full((3, 64), 255, "uint8")
    b[0] //= 2
    b[2] //= 2
    found = tm.grouped_matmul(a, tm.pack(b), [0, 1, 2])
    np.testing.assert_array_equal(found, 255 * b.sum(1, int))


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("format", [None, "int4"])
def test_empty_matrices(shape, format):
    stack = pickle.loads(pickle.dumps(tm.pack(np.ones(shape, "f"), format)))
    assert (stack.unpack().shape, stack[1].shape) == (shape, shape[1:])
    found = tm.grouped_matmul(np.ones((1, shape[1]), "f"), stack, [1])
    np.testing.assert_array_equal(found, np.zeros((1, shape[2]), "f"), strict=True)


STACK, A = tm.pack(np.ones((2, 4, 4), "f")), np.ones((4, 4), "f")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: STACK[2], IndexError, "out of range for a stack of 2"),
        (lambda: STACK[:1], TypeError, "must be an integer"),
        (lambda: STACK[0][0], TypeError, "only a stack"),
        (lambda: STACK.to("cuda:0"), ValueError, "only on the CPU"),
        (lambda: tm.pack(np.ones((0, 2, 2))), ValueError, "at least one matrix"),
        (lambda: tm.pack(np.full((2, 2, 2), np.nan), "int8"), ValueError, "b cannot be quantised"),
        (lambda: tm.matmul(A, STACK), TypeError, "b is a stack"),
        (lambda: tm.matmul(da.from_array(A), STACK), TypeError, "b is a stack"),
        (lambda: tm.einsum("mk,ekn->emn", A, STACK), TypeError, "is a stack"),
        (lambda: tm.tensordot(A, STACK, (1, 1)), TypeError, "is a stack"),
        (lambda: tm.topk(A, STACK, 1, metric="l2"), TypeError, "b is a stack"),
        (lambda: tm.topk(A, [STACK], 1), (TypeError, ValueError), "stack|matri"),
        (lambda: tm.conv1d(A[None], STACK), TypeError, "w is a stack"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_arrays_that_are_not_the_stacks_are_refused():
    make, (description, arrays) = tm.pack(random((3, 64, 8)), "int4").__reduce__()
    for shape, parts in (
        ([4, 64, 8], arrays),
        ([3, 64, 9], arrays),
        ([3, 64, 8], {**arrays, "scales": arrays["scales"][:2]}),
    ):
        with pytest.raises(ValueError, match="its arrays have the shapes"):
            make({**description, "shape": shape}, parts)


@pytest.mark.parametrize("name", COMPACT)
def test_gguf_experts_stay_compact(tmp_path, name):
    data = blocks(name, 256, 3 * 16).reshape(3, 16, -1)
    stack = tm.load(write_gguf(tmp_path / "m.gguf", {"w": (data, name)}))["w"]
    np.testing.assert_array_equal(stack.unpack(), gguf.dequantize(data, Kind[name]).mT, strict=True)
    assert stack.nbytes <= 1.25 * data.nbytes


def test_version_3_stacks_still_open():
    """That file is never written again: it stands for what users have saved."""
    loaded = tm.load(Path(__file__).parent.parent / "data" / "version3-stacks.safetensors")
    levels = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = levels[np.arange(360) * 7 % 15].reshape(3, 40, 3) * [[[1]], [[2]], [[4]]]
    assert [x.format for x in loaded.values()] == ["int8", "mxfp4", None]
    assert (loaded["plain"].unpack() == values).all()
    assert (loaded["mxfp4"].unpack() == values).all()
    np.testing.assert_allclose(loaded["int8"].unpack(), values, atol=0.2)
