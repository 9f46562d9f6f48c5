"""`topk`'s filters, metrics and lists of parts, against float64."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from reference import LAYOUTS, random

import tilemul as tm
from tilemul.dispatch import metrics, pieces, search
from tilemul.dispatch.metrics import Metric

HOLDERS = {
    "rows": lambda b: b.copy("F"),
    "columns": lambda b: b.copy("C"),
    "packed": tm.pack,
    "list": lambda b: [b[:, :3], tm.pack(b[:, 3:200]), b[:, :0], b[:, 200:]],
    "dask": lambda b: da.from_array(b, (-1, 130)),
}


@pytest.fixture(autouse=True, params=["small", "large"])
def size_class(request, monkeypatch):
    """Each test runs again in the ways that only a large search would take."""
    if request.param == "large":
        monkeypatch.setattr(search, "_LEAST_TO_GATHER", 0)
        monkeypatch.setattr(metrics, "_SIEVE_CYCLES", -np.inf)
    return request.param


def scores_of(metric, a, b):
    a, b = np.asarray(a).astype(float), b.astype(float)
    if metric == "l2":
        return ((a[..., None] - (b[..., None, :, :] if a.ndim > 1 else b)) ** 2).sum(-2)
    if metric == "cosine":
        a, b = (
            x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-300)
            for x, axis in ((a, -1), (b, -2))
        )
    return a @ b


def assert_found(found, scores, k, largest, where=True):
    """Near ties may come in either order, but only those that float64 cannot tell apart."""
    values, indices = map(np.asarray, found)
    allowed = np.broadcast_to(where, scores.shape)
    order = np.lexsort((-scores if largest else scores, ~allowed))[..., :k]
    is_filled, best = (np.take_along_axis(x, order, -1) for x in (allowed, scores))
    np.testing.assert_array_equal(indices >= 0, is_filled)
    assert np.take_along_axis(allowed, indices, -1)[is_filled].all()
    theirs = np.take_along_axis(scores, indices, -1)
    np.testing.assert_allclose(theirs[is_filled], best[is_filled], 1e-14, 1e-15)
    np.testing.assert_allclose(values[is_filled], best[is_filled], 1e-7, 1e-15)
    assert (indices[~is_filled] == -1).all()
    if values.dtype.kind == "f":
        assert (values[~is_filled] == (-np.inf if largest else np.inf)).all()


def whole(shape, dtype="f", seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_an_excluded_column_never_comes_out(metric, holder):
    a, b, chance = whole((9, 20)), whole((20, 500), seed=1), np.random.default_rng(0).random
    scores, corpus = scores_of(metric, a, b), HOLDERS[holder](b)
    masks = chance(500) < 0.01, chance((9, 500)) < 0.02, chance(500) < 0.9, chance((9, 1)) < 0.5
    for where in (*masks, np.zeros(500, bool), False):
        for k, largest in ((1, True), (8, False)):
            found = tm.topk(a, corpus, k, metric=metric, where=where, largest=largest)
            assert_found(found, scores, k, largest, where)


def test_a_filter_on_every_instruction_set_and_with_any_scores(isa):
    scale, where = np.array([np.nan, -np.inf, 1, np.inf], "f"), np.array([True, True, True, False])
    values, indices = tm.topk(np.ones(1, "f"), np.ones((1, 4), "f"), 4, scale=scale, where=where)
    np.testing.assert_array_equal(values, [1, -np.inf, np.nan, -np.inf])
    assert list(indices) == [2, 1, 0, -1]
    assert_found(
        tm.topk(scale[2:3], [[3.0, 1, 2, 1]], 2, metric="l2"), np.array([4, 0, 1, 0]), 2, False
    )


@pytest.mark.parametrize("largest", [True, False])
def test_places_left_over_have_an_integers_worst_value(largest):
    a, b = whole((2, 8), "i1"), whole((8, 300), "i1")
    for corpus in (b, b.copy("F"), [b[:, :100], b[:, 100:]]):
        values, indices = tm.topk(a, corpus, 2, where=np.arange(300) == 150, largest=largest)
        assert (indices == [150, -1]).all()
        assert (values[:, 1] == (-(2**31) if largest else 2**31 - 1)).all()


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize(("dtype", "far"), [("float32", 1e4), ("float64", 1e11)])
def test_clusters_far_from_the_origin_and_from_each_other(metric, holder, dtype, far):
    b = (random((3, 600), dtype) + np.repeat(far * random((3, 4), dtype, 1), 150, 1)).astype(dtype)
    a = b.T[::20]
    found = tm.topk(a, HOLDERS[holder](b), 4, metric=metric)
    assert found[0].dtype == dtype
    assert_found(found, scores_of(metric, a, b), 4, metric == "cosine")


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8", "int32", "bool", "int4"])
def test_metrics_on_any_type(metric, dtype):
    b = random((37, 300), "float32" if dtype == "int4" else dtype)
    corpus = tm.pack(b, "int4") if dtype == "int4" else LAYOUTS["stepped"](b)
    b = corpus.unpack() if dtype == "int4" else b
    a = b.T[:6].copy()
    assert_found(tm.topk(a, corpus, 5, metric=metric), scores_of(metric, a, b), 5, metric != "l2")


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("size", [1, 1e-30, 1e18])
def test_zero_vectors_ties_and_extreme_lengths(metric, size):
    b = np.tile(whole((4, 25)), 20) * np.float32(size)
    b[:, 7] = 0
    a, scores = b.T[:12], scores_of(metric, b.T[:12], b)
    found = tm.topk(a, b, 3, metric=metric, out_dtype="float64")
    assert_found(found, scores, 3, metric == "cosine")
    assert list(found[1][0]) == [0, 25, 50]
    assert list(found[1][7]) == [0, 1, 2] if metric == "cosine" else found[1][7, 0] == 7


@pytest.mark.parametrize("metric", ["dot", "l2"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (2, 5, 90)),
        ((2, 6, 5), (5, 90)),
        ((3, 1, 6, 5), (2, 5, 90)),
        ((0, 5), (5, 90)),
        ((6, 0), (0, 90)),
    ],
)
def test_batches_and_steps(metric, shapes):
    a, b = whole(shapes[0]), whole(shapes[1], seed=1).mT.copy().mT
    scores = scores_of(metric, a, b)
    bias, where = whole(scores.shape, seed=2), np.arange(90) % 30 == 0
    assert_found(tm.topk(a, b, 4, metric=metric, largest=True), scores, 4, True)
    found = tm.topk(a, b, 4, metric=metric, where=where, scale=2, bias=bias, largest=False)
    assert_found(found, 2 * scores + bias, 4, False, where)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize(
    ("m", "k", "order"), [(2, 300, "F"), (9, 37, "F"), (32, 37, "F"), (9, 5, "C")]
)
def test_lengths_that_the_search_finds(metric, m, k, order):
    b = (random((k, 2001), "float32") * np.geomspace(0.5, 2, 2001, dtype="f")).copy(order)
    a, b[:, 1234] = random((m, k), "float32", 1), 0
    scores = scores_of(metric, a, b)
    for corpus in (b, b.astype(">f4")):
        assert_found(tm.topk(a, corpus, 3, metric=metric), scores, 3, metric == "cosine")
    assert_found(tm.topk(a, b[:, ::-1], 3, metric=metric, largest=False), scores[:, ::-1], 3, False)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("depth", [1, 5])
def test_a_corpus_with_no_stride_along_k(metric, depth):
    b, a = np.broadcast_to(random((1, 300), "float32"), (depth, 300)), random((9, depth), "float32")
    bias = random((300,), "float32", 1)
    found = tm.topk(a, b, 3, metric=metric, bias=bias, largest=False)
    assert_found(found, scores_of(metric, a, b) + bias, 3, False)


@pytest.mark.parametrize("holder", ["rows", "packed"])
@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("size", [1, 1e6, 1e-44, 1e60])
def test_a_metric_with_scale_and_bias(monkeypatch, size_class, holder, metric, size):
    a, b = random((7, 12), "float32"), random((12, 400), "float32", 1)
    scale, bias = size * random((400,), "float64", 2), size * random((7, 400), "float64", 3)
    scores, corpus = scores_of(metric, a, b), HOLDERS[holder](b)
    if size == 1 and size_class == "large":  # then no query is measured against every column
        monkeypatch.delattr(Metric, "_scanned")
    for largest in (True, False):
        options = {"metric": metric, "largest": largest, "out_dtype": "float64"}
        for found, expected in (
            (tm.topk(a, corpus, 4, scale=scale, bias=bias, **options), scores * scale + bias),
            (tm.topk(a, corpus, 4, scale=-3, residual=size, **options), scores * -3 + size),
        ):
            assert_found((found[0] / size, found[1]), expected / size, 4, largest)


@pytest.mark.parametrize("format", [None, "bfloat16", "int8", "int4", "mxfp4", "float8_e4m3fn"])
def test_a_filter_reads_only_its_columns_of_a_packed(monkeypatch, format):
    a, b = random((3, 70), "float32"), tm.pack(random((70, 2000), "float32", 1), format)
    where = np.arange(2000) % 700 == 13
    scores, distances = tm.matmul(a, b, out_dtype="float32"), scores_of("l2", a, b.unpack())
    widths, real = [], search.perform_search
    monkeypatch.setattr(
        search, "perform_search", lambda *x: widths.append(x[2].shape[1]) or real(*x)
    )
    assert_found(tm.topk(a, b, 4, where=where), scores, 4, True, where)
    assert widths == [3]
    assert_found(tm.topk(a, b, 2, where=where, metric="l2"), distances, 2, False, where)


def test_a_list_counts_as_its_concatenation():
    a, b = whole((4, 8), "i1"), whole((8, 300), "i1", 1)
    options = {"bias": whole(300, "i4"), "a_zero_point": 2, "b_zero_point": whole(300, "i1", 2)}
    for parts in (HOLDERS["list"](b), [b[:, :9], da.from_array(b[:, 9:], 100)]):
        found, expected = tm.topk(a, parts, 250, **options), tm.topk(a, b, 250, **options)
        np.testing.assert_array_equal(np.array(found), np.array(expected))
    assert list(tm.topk([1, 1], [[1, 5], [2, 5]], 2)[0]) == [10, 3]


def test_many_parts_are_sorted_only_a_few_times(monkeypatch):
    a, b, sorted_sizes, real = whole((4, 3)), whole((3, 20_000), seed=1), [], pieces.best_first
    monkeypatch.setattr(pieces, "best_first", lambda *x: sorted_sizes.append(x[0].size) or real(*x))
    found, scores = tm.topk(a, np.split(b, 100, 1), 3000), a @ b
    np.testing.assert_array_equal(found[1], np.argsort(-scores, kind="stable")[:, :3000])
    assert sum(sorted_sizes) < 2 * scores.size


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("n", [5, 1100])
def test_many_queries_on_few_centres(isa, metric, n):
    points, centres = random((300, 11), "float32"), random((n, 11), "float32", 1).T
    found = tm.topk(points, centres, 1, metric=metric)
    assert_found(found, scores_of(metric, points, centres), 1, metric == "cosine")


def test_a_profile_has_every_pair_that_is_measured():
    a, b = random((1, 40), "float32"), random((40, 30), "float32", 1)
    with tm.profile() as calls:
        tm.topk(a, b, 25, metric="l2")
    assert [(x.shape, x.operations) for x in calls] == [("1 x 40 x 30, best 25", 2400)]


def test_results_belong_to_the_queries_library():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    a, b, where = whole((5, 8)), whole((8, 50), seed=1), np.arange(50) < 3
    for convert, kind in ((torch.from_numpy, torch.Tensor), (jax.numpy.asarray, jax.Array)):
        found = tm.topk(convert(a), [convert(b)], 4, metric="l2", where=convert(where))
        assert all(isinstance(x, kind) for x in found)
        assert_found(found, scores_of("l2", a, b), 4, False, where)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_a_memory_map_is_not_copied(tmp_path, metric):
    corpus = np.memmap(tmp_path / "corpus", "f", "w+", shape=(600_000, 32))
    corpus[:, 0], corpus[:, 1] = 1e5, np.arange(600_000)
    queries = np.array(corpus[::100_000])
    tracemalloc.start()
    indices = tm.topk(queries, corpus.T, 1, metric=metric)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.nbytes / 4
    assert list(indices[:, 0]) == list(range(0, 600_000, 100_000))


@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": np.ones(2, bool)}, "bias is bool.*where"),
        ({"where": np.ones(2)}, "where must be bool"),
        ({"where": np.ones(3, bool)}, "where has shape"),
        ({"metric": "l1"}, "metric is 'l1'"),
        ({"metric": "l2", "out_dtype": "int32"}, "out_dtype is int32"),
        ({"metric": "l2", "a_zero_point": 1}, "a_zero_point"),
        ({"b": [np.ones((3, 2)), np.ones((4, 2))]}, r"b\[1\] has shape"),
        ({"b": [np.ones((3, 1))] * 2, "k": 3}, "only 2 columns"),
        ({"b": np.ones((3, 2), complex), "metric": "cosine"}, "complex"),
    ],
)
def test_bad_arguments(convert, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tm.topk(convert(np.ones((2, 3))), **{"b": np.ones((3, 2)), "k": 1, **options})
