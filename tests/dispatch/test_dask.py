"""Dask arrays, on threads and on a cluster of processes."""

import os
import signal

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.sparse
import torch
from edges import PRODUCTS, Calls, Sums, check_quantised
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import LAYOUTS, assert_product, random
from test_topk import assert_best, small

import tilemul as tm

chunks = st.sampled_from([-1, 4, 7])
shapes = [
    ((9, 20), (20, 11)),
    ((20,), (2, 20, 11)),
    ((3, 1, 9, 20), (2, 20, 11)),
    ((9, 20), (20,)),
    ((20,), (20,)),
]


@settings(max_examples=40)
@given(
    st.sampled_from(shapes),
    chunks,
    chunks,
    chunks,
    st.sampled_from(["float16", "float32", "int8"]),
    st.integers(0, 2),
)
def test_any_chunking(shape, a_chunks, b_chunks, c_chunks, dtype, which):
    a, b = (random(x, dtype) for x in shape)
    residual = random(np.shape(a @ b), dtype)
    left = a if which == 1 else da.from_array(a, a_chunks)
    right = b if which == 2 else da.from_array(b, b_chunks)
    options = {"scale": 3, "activation": "relu", "bias": residual[(0,) * (residual.ndim - 1)]}
    lazy = tm.matmul(left, right, residual=da.from_array(residual, c_chunks), **options)
    eager = tm.matmul(a, b, residual=residual, **options)
    assert (type(lazy), lazy.dtype, lazy.shape) == (da.Array, eager.dtype, eager.shape)
    assert_product(lazy.compute(), a, b, residual=residual, **options)


def test_nothing_runs_until_it_is_computed():
    def broken(block):
        raise KeyError

    a = da.ones((4, 4), chunks=2).map_blocks(broken, meta=np.ones((0, 0)))
    results = tm.matmul(a, a, bias=a[0], epilogue=lambda y: y * a), *tm.topk(a, a, 2)
    for result in results:
        with pytest.raises(KeyError):
            result.compute()
    with pytest.raises(ValueError, match="K is 4"):
        tm.matmul(a, np.ones((3, 3)))
    with pytest.raises(TypeError, match="lazy"):
        tm.matmul(a, a, out=np.ones((4, 4)))


def lazily(function, a, b, *rest, **options):
    """With K in several chunks, so that partial sums pass between tasks."""
    a = da.from_array(a, (-1, max(1, a.shape[1] // 2)))
    b = b if type(b) is tm.Packed else da.from_array(b, (-1, 10))
    return dask.compute(function(a, b, *rest, **options), scheduler="sync")[0]


def lazy(name):
    return PRODUCTS[name]._replace(call=lazily, lacks=(*PRODUCTS[name].lacks, "out"))


class TestEdges(Sums, Calls):
    @pytest.fixture(params=["rows", "packed-rows", "topk"])
    def product(self, request):
        return lazy(request.param)

    def test_unaligned_big_endian_and_record_fields(self, product):
        a, b = random((product.m, 14)), random((14, product.n))
        for layout in (LAYOUTS[name] for name in ("unaligned", "big-endian", "field")):
            assert_product(product(layout(a), layout(b)), a, b)


@pytest.mark.parametrize("name", ["packed-rows", "packed-topk"])
def test_quantised_weights(name):
    check_quantised(lazy(name), "int4")


@pytest.mark.parametrize("function", [tm.matmul, lambda a, b: tm.topk(a, b, 2)[0]])
def test_no_mask_or_gradient_is_dropped(function):
    x = np.eye(2, dtype="f")
    plain, masked = da.from_array(x, 1), np.ma.array(x, mask=x)
    for b, error, message in (
        (masked, TypeError, "masked array"),
        (da.from_array(masked, 1, asarray=False), TypeError, "masked array"),
        (torch.tensor(x, requires_grad=True), ValueError, "requires grad"),
    ):
        with pytest.raises(error, match=message):
            function(plain, b).compute()
    assert (function(plain, (torch.ones(2, 2) * 1j).conj().imag).compute() == -1).all()


def hidden(x, wrap):
    """Only one chunk is of another kind, and the meta does not show it."""

    def change(block, block_id=None):
        return wrap(block) if block_id == (1,) * x.ndim else block

    return da.from_array(x, 2).map_blocks(change, meta=x[(slice(0),) * x.ndim])


@pytest.mark.parametrize("wrap", [lambda x: np.ma.array(x, mask=x > 0), scipy.sparse.csr_matrix])
@pytest.mark.parametrize("function", [tm.matmul, lambda a, b, **x: tm.topk(a, b, 2, **x)[0]])
def test_a_mask_or_a_sparse_matrix_in_one_chunk_is_refused(wrap, function):
    x = random((4, 4))
    bad, plain = hidden(x, wrap), da.from_array(x, 3)
    codes, zeros = da.ones((4, 4), dtype="i1"), hidden(np.ones((4, 3), "i1"), wrap)
    for name, call in (
        *(("a", lambda b=b: function(bad, b)) for b in (x, plain, tm.pack(x))),
        ("b", lambda: function(plain, bad)),
        ("scale", lambda: function(plain, x, scale=bad)),
        ("residual", lambda: function(plain, tm.pack(x), residual=bad)),
        ("(an )?.*epilogue", lambda: function(plain, plain, epilogue=lambda y: y * bad)),
        ("a_zero_point", lambda: function(codes, codes, a_zero_point=zeros)),
    ):
        with pytest.raises(TypeError, match=rf"^{name}\b"):
            call().compute(scheduler="sync")


# Cut into fours, it leaves chunks of 3, 0, 1 and 2.
KEEP = np.array([1, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 1, 1], bool)


def unknown(x, axes, chunk=4):
    """`x`, which has a size of 6 on those axes, as what is left by a filter on each."""
    for axis in axes:
        x = x.take(KEEP.cumsum() - 1, axis)
    lazy = da.from_array(x, chunk)
    for axis in axes:
        lazy = da.compress(da.from_array(KEEP, chunk), lazy, axis)
    return lazy


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("in_a", "in_b", "in_residual", "chunk"),
    [
        ([1], [], [1], 4),  # rows
        ([1], [], [], 4),
        ([1], [], [1], 7),
        ([], [], [1], 4),
        ([2], [1], [], 4),  # K
        ([2], [1], [], 7),
        ([2], [], [], 4),
        ([], [1], [], 4),
        ([], [2], [2], 4),  # columns
        ([], [2], [], 4),
        ([0], [0], [0], 4),  # the batch
        ([0], [], [], 4),
        ([1], [2], [], 4),
    ],
)
def test_chunks_of_unknown_size(dtype, in_a, in_b, in_residual, chunk):
    a, b, residual = (small((6, 6, 6), dtype, seed) for seed in range(3))
    left, right = unknown(a, in_a), unknown(b, in_b, chunk)
    for extra, lazy in ((None, None), (residual, unknown(residual, in_residual, chunk))):
        options = {"activation": "relu", "scale": 2}
        eager = tm.matmul(a, b, residual=extra, **options)
        product = tm.matmul(left, right, residual=lazy, **options)
        assert all(np.isnan(size) or size == 6 for size in product.shape)
        np.testing.assert_array_equal(product.compute(scheduler="sync"), eager, strict=True)
        found = tm.topk(left, right, 4, residual=lazy, **options)
        assert_best(da.compute(*found, scheduler="sync"), eager, 4)


def test_unknown_rows_stay_lazy_and_in_their_chunks():
    a, b = small((6, 9), "int8"), small((9, 5), "int8", 1)
    rows, exact = unknown(a, [0]), a.astype(int) @ b
    for right in (b, tm.pack(b), da.from_array(b, 4)):
        product = tm.matmul(rows, right, bias=b[0], a_zero_point=1)
        assert product.numblocks[0] == 4
        assert (product.compute() == exact - b.sum(0) + b[0]).all()
        assert_best(da.compute(*tm.topk(rows, right, 2)), exact, 2)
    assert (tm.matmul(rows, b[:, 0]).compute() == exact[:, 0]).all()
    assert (tm.matmul(rows.T, rows).compute() == a.T.astype(int) @ a).all()
    assert tm.matmul(rows[:, 0], rows[:, 1]).compute() == a[:, 0].astype(int) @ a[:, 1]
    assert (tm.matmul(rows.T, tm.pack(a)).compute() == a.T.astype(int) @ a).all()
    zeros = unknown(a[:, :1], [0])
    assert (
        tm.matmul(rows, b, a_zero_point=zeros).compute() == (a - a[:, :1]) @ b.astype(int)
    ).all()
    nothing = da.from_array(a, 4)[da.zeros(6, dtype=bool, chunks=4)]
    assert tm.matmul(nothing, b).compute().shape == (0, 5)
    assert tm.topk(nothing, b, 2)[1].compute().shape == (0, 2)
    assert not tm.matmul(nothing.T, nothing).compute().any()


def test_empty_chunks_of_known_size():
    x = small((4, 3), "f")
    row, none = da.from_array(x[:1], ((0, 1), 3)), da.from_array(x[:0], ((0, 0), 2))
    assert (tm.matmul(da.from_array(x, 3), x[:3], bias=row).compute() == x @ x[:3] + x[0]).all()
    assert tm.topk(none, x.T, 2)[1].compute().shape == (0, 2)


def test_a_filtered_corpus_in_many_chunks():
    queries, corpus = small((3, 8), "f"), small((400, 8), "f", 1)
    lazy = da.from_array(corpus, (5, -1))
    found = tm.topk(queries, lazy[lazy[:, 0] > 0].T, 9)
    assert_best(da.compute(*found), queries @ corpus[corpus[:, 0] > 0].T, 9)


def test_sums_over_an_unknown_k_do_not_wrap():
    x = da.full((140_000, 1), -128, dtype="i1", chunks=50_000)
    x = x[x[:, 0] < 0]
    assert tm.matmul(x.T, x, out_dtype="int64").compute() == 140_000 * 128**2
    with pytest.raises(OverflowError):
        tm.matmul(x.T, x).compute()


def test_unknown_sizes_that_turn_out_not_to_fit():
    x = da.ones((8, 3), chunks=4)
    rows, few = x[da.ones(8, dtype=bool, chunks=4)], x[da.arange(8, chunks=4) % 4 == 0]
    for result, message in (
        (tm.matmul(rows, np.eye(3), residual=few), r"sizes \[1, 4\]"),
        (tm.matmul(rows.T, few), r"sizes \[1, 4\]"),
        (tm.matmul(rows, np.eye(3), residual=np.ones((4, 3))), "does not broadcast"),
        (tm.matmul(x[:1], np.eye(3), residual=few), "does not broadcast"),
        (tm.matmul(few.T, np.ones((1, 3))), "K is 2 in a and 1 in b"),
        (tm.topk(x, few.T, 3)[0], "k is 3, and b has only 2"),
    ):
        with pytest.raises(ValueError, match=message):
            result.compute()


def test_zero_points_packed_weights_and_closures():
    a, b, zeros, gate = (
        random((9, 20), "uint8"),
        random((20, 11), "int8"),
        random((11,), "int8"),
        random((11,)),
    )
    options = {
        "a_zero_point": a[:, :1],
        "b_zero_point": zeros,
        "epilogue": lambda y: y * gate / 300,
    }
    options |= {"out_dtype": "int8", "out_zero_point": 3}
    for right in (da.from_array(b, 6), tm.pack(b)):
        assert (
            tm.matmul(da.from_array(a, 4), right, **options).compute() == tm.matmul(a, b, **options)
        ).all()
    z = random((9, 9), "complex64")
    np.testing.assert_allclose(tm.matmul(da.from_array(z, 4), z, scale=1j), 1j * z @ z, atol=1e-5)


@pytest.mark.parametrize("chunking", [(-1, 3), (5, 40), -1])
@pytest.mark.parametrize("largest", [True, False])
def test_topk(chunking, largest):
    a, b, bias = small((6, 12), "e"), small((12, 100), "e", 1), small((100,), "f")
    for queries in (a, a[0], da.from_array(a, 4)):
        found = tm.topk(queries, da.from_array(b, chunking), 7, bias=bias, largest=largest)
        scores = np.asarray(queries, float) @ b + bias
        assert (found[0].shape, found[0].dtype) == ((*scores.shape[:-1], 7), "float32")
        assert_best(da.compute(*found), scores, 7, largest)
    assert_best(da.compute(*tm.topk(da.from_array(a, 4), tm.pack(b), 3)), a.astype(float) @ b, 3)


@pytest.mark.skipif(os.name == "nt", reason="kills a worker with a signal")
def test_a_cluster_survives_a_killed_worker(tmp_path):
    def dying_once(block, block_id=None):
        if block_id == (1, 2) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    a, b = random((90, 200), "int8"), random((200, 120), "int8")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        lazy = da.from_array(a, (30, 50)).map_blocks(dying_once, meta=a[:0, :0])
        product = tm.matmul(lazy, da.from_array(b, 60), activation="relu").compute()
        found = da.compute(*tm.topk(da.from_array(a, 30), tm.pack(b), 5))
        assert set(client.run(tm.get_num_threads).values()) == {1}
    assert (tmp_path / "died").exists()
    assert (product == np.maximum(a.astype(int) @ b, 0)).all()
    assert_best(found, a.astype(int) @ b, 5)
