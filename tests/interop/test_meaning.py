"""What a tensor means, beyond its values, is kept or refused."""

import array

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from reference import random

import tilemul as tm

ONES, MASKED = np.ones((2, 2)), np.ma.array([[1.0, 1e20], [2.0, 3.0]], mask=[[0, 1], [0, 0]])
CALLS = {
    "a": lambda x: tm.einsum("ij,jk", x, ONES),
    "b": lambda x: tm.einsum("ij,jk", ONES, x),
    "bias": lambda x: tm.matmul(ONES, ONES, bias=x),
    "epilogue": lambda x: tm.matmul(ONES, ONES, epilogue=lambda y: y + x),
    "search": lambda x: tm.topk(ONES, ONES, 1, residual=x),
    "pack": tm.pack,
}


class Wrapper:
    def __init__(self, held):
        self.held = held

    def __array__(self, dtype=None, copy=None):
        return self.held


class Metres(np.ndarray):
    unit = "m"


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("hidden", "word"),
    [
        (da.from_array(MASKED, 1), "mask"),
        (da.from_array(ONES).map_blocks(lambda _: MASKED, meta=ONES), "mask"),
        (Wrapper(MASKED), "mask"),
        ([Wrapper(row) for row in MASKED], "mask"),
        ([[1.0, np.ma.masked], [2.0, 3.0]], "mask"),
        (ONES.view(Metres), "unit"),
        (scipy.sparse.csr_array(ONES), "csr_array"),
        (scipy.sparse.coo_matrix(ONES), "coo_matrix"),
    ],
)
def test_what_an_array_would_drop_is_refused(call, hidden, word):
    with pytest.raises(TypeError, match=word):
        call(hidden)


def test_wrappers_of_plain_arrays_are_read():
    for x in (Wrapper(ONES), [Wrapper(ONES[0]), (1, 1)], da.ones((2, 2)), pd.DataFrame(ONES)):
        assert (CALLS["bias"](x) == 3).all()


FRAME = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], index=["p", "q"], columns=["x", "y"])
BYTES = FRAME.astype("int8")


@pytest.mark.parametrize(
    "call",
    [
        lambda: tm.matmul(FRAME, pd.Series({"y": 10.0, "x": 1.0})),
        lambda: tm.matmul(FRAME, pd.Series({"y": 10.0, "z": 1.0})),
        lambda: tm.matmul(FRAME, FRAME.T.iloc[::-1]),
        lambda: tm.topk(FRAME, FRAME.T.iloc[::-1], 1),
        lambda: tm.einsum("ij,ij->i", FRAME, FRAME.iloc[::-1]),
        lambda: tm.matmul(ONES, FRAME, bias=pd.Series({"y": 10.0, "x": 1.0})),
        lambda: tm.matmul(FRAME, ONES, residual=FRAME.iloc[::-1]),
        lambda: tm.matmul(ONES, ONES, scale=FRAME, epilogue=lambda y: y + FRAME[["y", "x"]]),
        lambda: tm.matmul(BYTES.T, BYTES, b_zero_point=pd.Series({"y": 2, "x": 1})),
    ],
)
def test_labels_that_do_not_line_up_are_refused(call):
    with pytest.raises(ValueError, match="labels do not line up"):
        call()


def test_labels_that_agree_or_are_unrelated_go_by_position():
    assert tm.matmul(FRAME, pd.Series({"x": 1.0, "y": 10.0})).tolist() == [21, 43]
    assert tm.matmul(FRAME, pd.Series([1.0, 10.0])).tolist() == [21, 43]
    np.testing.assert_array_equal(tm.matmul(FRAME, FRAME.iloc[::-1].T), FRAME @ FRAME.iloc[::-1].T)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(3),
        lambda: np.ones(()),
        lambda: np.ones((2, 3)),
        lambda: torch.ones(3),
        lambda: pd.Series([1.0] * 3),
    ],
)
def test_an_epilogue_sees_a_buffer_as_it_was_at_each_use(make):
    def epilogue(y):
        factor = make()
        first = y * factor
        factor *= 2
        second = y * factor
        factor *= 50
        return first + second

    for _ in range(3):
        assert (tm.matmul(np.ones((2, 1)), np.ones((1, 3)), epilogue=epilogue) == 3).all()


def test_an_epilogue_may_write_through_another_view():
    memory = array.array("d", [1, 2, 3])

    def epilogue(y):
        y = y * np.broadcast_to(np.frombuffer(memory), (2, 3))
        memory[1] = 0
        return y + memory

    assert (
        tm.matmul(np.ones((2, 1)), np.ones((1, 3)), epilogue=epilogue).tolist() == [[2, 2, 6]] * 2
    )


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("fill", [1e3, 1e9, -1e30, np.inf, np.nan])
def test_winograd_keeps_a_fill_value_to_the_outputs_that_read_it(layout, fill):
    x, w = random((2, 19, 30, 33)), random((37, 19, 3, 3)) / 10
    x[0, :, 9, 9] = x[0, 4, 0, 0] = x[0, 18, 29, 32] = x[0, :, 16:23, 20:] = fill
    x[0, :, 20:, :9] = 0
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3)
    )
    with np.errstate(invalid="ignore"):
        exact, size = (np.einsum("ncyxhw,ochw->noyx", f(windows), f(w)) for f in (np.float64, abs))

    def convolved(x):
        x = x if layout == "NCHW" else np.moveaxis(x, 1, 3).copy()
        with tm.profile() as calls:
            y = tm.conv2d(x, tm.pack_filter(w), padding=1, layout=layout, precision="tf32")
        assert "Winograd" in calls[0].kernel
        return y if layout == "NCHW" else np.moveaxis(y, 3, 1)

    found, finite = convolved(x), np.isfinite(exact)
    assert (abs(found[finite] - exact[finite]) <= 1e-4 * size[finite]).all()
    np.testing.assert_array_equal(found[~finite], exact[~finite])
    tm.set_num_threads(1)
    np.testing.assert_array_equal(convolved(x[1:]), found[1:])
    np.testing.assert_array_equal(convolved(x), found)


def test_einsum_sums_over_an_ellipsis():
    x, y = random((3, 4, 5)), random((4, 1))
    np.testing.assert_allclose(tm.einsum("b...,b...->b", x, x), (x * x).sum((1, 2)), 1e-5)
    np.testing.assert_allclose(tm.einsum("b...,...->b", x, y), (x * y).sum((1, 2)), 1e-5)
    np.testing.assert_allclose(tm.einsum("...i,jk->ij", x, y), np.outer(x.sum((0, 1)), y), 1e-5)
