"""`topk`, against sorting the whole product."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import random

import tilemul as tm


def assert_best(found, scores, k, largest=True):
    order = np.argsort(-scores if largest else scores, -1, kind="stable")[..., :k]
    np.testing.assert_array_equal(found[1], order)
    np.testing.assert_array_equal(found[0], np.take_along_axis(scores, order, -1))


def small(shape, dtype, seed=0):
    """Whose products are exact, and often tie."""
    return (random(shape, "uint8", seed) % 5 - (0 if dtype == "uint8" else 2.0)).astype(dtype)


@settings(max_examples=40)
@given(
    st.sampled_from([(), (1,), (3,), (40,), (2, 3)]),
    st.sampled_from([0, 5, 64, 3000]),
    st.sampled_from([1, 9, 2500]),
    st.sampled_from(["float32", "float16", "int8", "float64"]),
    st.sampled_from(["rows", "columns", "packed"]),
    st.tuples(st.floats(0, 1), st.booleans()),
)
def test_the_best_come_first_and_ties_go_to_the_lower_index(
    isa, queries, depth, n, dtype, kind, wanted
):
    a, b, k = (
        small((*queries, depth), dtype),
        small((depth, n), dtype, 1),
        round(n * wanted[0] ** 3),
    )
    right = {"rows": b.copy("F"), "columns": b, "packed": tm.pack(b)}[kind]
    found = tm.topk(a, right, k, largest=wanted[1])
    assert (found[0].dtype, found[1].dtype) == (
        {"float16": "float32", "int8": "int32"}.get(dtype, dtype),
        "int64",
    )
    assert_best(found, a.astype(float) @ b, k, wanted[1])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("k", [1, 7, 3000])
def test_any_order_of_scores_on_threads_that_share_a_query(order, k):
    rising = np.arange(200_000, dtype="f")
    corpus = np.array([rising, -rising, rising * 0, rising % 1000, rising // 5000], order=order)
    tm.set_num_threads(5)
    for queries in (np.eye(5, dtype="f"), *np.eye(5, dtype="f")):
        assert_best(tm.topk(queries, corpus, k), queries @ corpus, k)


@pytest.mark.parametrize("allowed", [0, 3, 7000, 9000])
def test_threads_share_the_sorting_of_few_queries(allowed):
    a, b, where = small((2, 6), "f"), small((6, 9000), "f", 1), np.arange(9000) < allowed
    tm.set_num_threads(5)
    values, indices = tm.topk(a, b, 8000, where=where)
    assert_best((values[:, :allowed], indices[:, :allowed]), a @ b[:, :allowed], 8000)
    assert (indices[:, allowed:] == -1).all()


@pytest.mark.parametrize("k", [1, 2, 8, 16, 17])
def test_a_threshold_from_the_lanes_drops_no_winner(k):
    """The best share one lane, tie, or are outdone by scores that are masked or NaN."""
    places = np.arange(2100)
    scores = np.array([places % 16 == 3, places % 16, -places, places % 7, places], "f")
    scores[3, ::2], where = np.nan, places % 5 > 0
    a, b = np.ones((5, 1), "f"), np.zeros((1, 2100), "f")
    found = tm.topk(a, b, k, bias=scores, where=where)
    assert_best(found, np.where(where, scores, np.nan), k)


@pytest.mark.parametrize("largest", [True, False])
def test_nan_ranks_last_and_zeros_tie(isa, largest):
    scores = np.array([np.nan, -np.inf, 0.0, np.inf, -0.0, -np.nan, 0.0, 1e-45, -1], "f")
    assert_best(
        tm.topk(np.ones(1, "f"), np.ones((1, 9), "f"), 9, scale=scores, largest=largest),
        scores,
        9,
        largest,
    )


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_the_ends_of_an_integers_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    b = np.array([[1, high, low, high - 1]], dtype)
    values, indices = tm.topk(np.ones(1, dtype), b, 4)
    assert (list(values), list(indices)) == ([high, high - 1, 1, low], [1, 3, 0, 2])


def test_euclidean_search_with_a_mask_and_a_batch():
    queries, corpus = small((2, 5, 16), "f"), small((2, 300, 16), "f", 1)
    bias = -(corpus**2).sum(-1)[:, None] + np.where(np.arange(300) % 3, 0, -np.inf).astype("f")
    assert_best(
        tm.topk(queries, corpus.mT, 7, scale=2.0, bias=bias), 2 * queries @ corpus.mT + bias, 7
    )


def test_mixed_and_quantised_corpora():
    query, corpus = np.full(384, 100, "e"), random((500, 384), "int8")
    assert_best(tm.topk(query, corpus.T, 5), corpus.astype(float) @ query, 5)
    queries, packed = random((6, 384)), tm.pack(corpus.T.astype("f"), "int4")
    options = {"precision": "int8"}
    assert_best(tm.topk(queries, packed, 5, **options), tm.matmul(queries, packed, **options), 5)
    codes = corpus.view("u1")
    assert_best(tm.topk(codes[:3], codes.T, 4, a_zero_point=9), (codes[:3] - 9.0) @ codes.T, 4)


def test_other_libraries():
    torch = pytest.importorskip("torch")
    jax = pytest.importorskip("jax")
    a, b = small((3, 8), "f"), small((8, 50), "f", 1)
    for convert, kind in ((torch.from_numpy, torch.Tensor), (jax.numpy.asarray, jax.Array)):
        found = tm.topk(convert(a), convert(b), 4)
        assert all(isinstance(x, kind) for x in found)
        assert_best(found, a @ b, 4)


def test_a_memory_map_is_read_in_place(tmp_path):
    corpus = np.memmap(tmp_path / "corpus", "i1", "w+", shape=(2_000_000, 16))
    corpus[1_999_999], queries = 3, np.ones((50, 16), "i1")
    tm.topk(queries, corpus.T, 2)
    with tm.profile() as calls:
        tracemalloc.start()
        values, indices = tm.topk(queries, corpus.T, 2)
    assert tracemalloc.get_traced_memory()[1] < 200_000
    tracemalloc.stop()
    assert (values == [48, 0]).all()
    assert (indices == [1_999_999, 0]).all()
    assert (calls[0].operation, calls[0].shape) == ("topk", "50 x 16 x 2000000, best 2")


def test_bad_arguments():
    a = np.ones((2, 3))
    for k, message in ((3, "only 2 columns"), (-1, "negative"), (1.5, "integer")):
        with pytest.raises((ValueError, TypeError), match=message):
            tm.topk(a, a.T, k)
