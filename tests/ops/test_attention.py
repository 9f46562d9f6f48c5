"""`attention`, against float64."""

import tracemalloc

import numpy as np
import pytest
from reference import FLOATS, LAYOUTS, attended, random, wide

import tilemul as tm
from tilemul.cpu.runtime import kernels

MORE_ISAS = ["avx512_bf16"]
TOLERANCES = {"float64": 1e-13, "float32": 3e-6, "bfloat16": 0.02, "float16": 2e-3}
# One query takes one kernel, and many the other.
each_kernel = pytest.mark.parametrize("m", [1, 70])


def operands(m, n, dtype="float32", heads=4, groups=2, depth=24, width=20):
    shapes = (2, heads, m, depth), (2, groups, n, depth), (2, groups, n, width)
    return [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def check(q, k, v, tolerance=None, **options):
    found = tm.attention(q, k, v, **options)
    assert found.dtype.name == q.dtype.name
    options.pop("precision", None)
    np.testing.assert_allclose(
        wide(found), attended(q, k, v, **options), 0, tolerance or TOLERANCES[q.dtype.name]
    )
    return found


@pytest.mark.parametrize("dtype", FLOATS)
@each_kernel
def test_every_type_on_every_instruction_set(isa, dtype, m):
    check(*operands(m, 1201, dtype, depth=33, width=70), causal=True, window=1100)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (2, 5), (9, 4), (64, 96), (130, 300), (300, 130)])
@pytest.mark.parametrize("window", [None, 1, 7, 100])
def test_causal_aligns_the_last_query_with_the_last_key(m, n, window):
    found = check(*operands(m, n), causal=True, window=window)
    assert not found[:, :, : max(0, m - n)].any()


def test_a_window_is_the_same_for_one_token_as_for_a_prompt():
    q, k, v = operands(40, 40)
    prompt = tm.attention(q, k, v, causal=True, window=5)
    alone = tm.attention(q[:, :, -1:], k[:, :, -5:], v[:, :, -5:])
    for last in (prompt[:, :, -1:], tm.attention(q[:, :, -1:], k, v, causal=True, window=5)):
        np.testing.assert_allclose(last, alone, 0, 1e-6)


@each_kernel
def test_heads_share_keys_in_runs(m):
    v = np.broadcast_to(np.float32([0, 1])[:, None, None], (2, 9, 3))
    found = tm.attention(np.ones((4, m, 8), "f"), np.ones((2, 9, 8), "f"), v)
    np.testing.assert_allclose(found.mean((1, 2)), [0, 0, 1, 1], 1e-6)


@each_kernel
@pytest.mark.parametrize("kind", ["bool", "float32"])
@pytest.mark.parametrize("shape", [(700,), (2, 1, 1, 700), (-1, 700), (4, -1, 700)])
def test_hidden_keys_leave_no_trace(m, kind, shape):
    q, k, v = operands(m, 700)
    seen = np.random.default_rng(0).random([m if x < 0 else x for x in shape]) < 0.7
    unused = [3, 100, 101, *range(180, 400), *range(650, 700)]
    seen[..., unused] = False
    mask = seen if kind == "bool" else np.where(seen, random(seen.shape), -np.inf).astype(kind)
    clean = check(q, k, v, mask=mask)
    k[..., unused, :], v[..., unused, ::2], v[..., unused, 1::2] = np.nan, np.nan, np.inf
    np.testing.assert_array_equal(tm.attention(q, k, v, mask=mask), clean)


def test_a_hidden_value_does_not_round_to_infinity(isa):
    q, k, v = operands(70, 41)
    k[..., -1, :], v[..., -1, ::2], v[..., -1, 1::2] = 3.4e38, 3.4e38, -3.4e38
    found = tm.attention(q, k, v, causal=True, precision="bfloat16")
    np.testing.assert_allclose(found[:, :, :-1], attended(q, k, v, causal=True)[:, :, :-1], 0, 0.03)


@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_nan_reaches_just_the_queries_that_see_it(m, precision):
    q, k, v = operands(m, 200)
    k[0, 0, -1, 5], v[1, 1, -2, 7], q[0, 3, 0, 0] = np.nan, np.nan, np.nan
    assert np.isnan(check(q, k, v, 0.03, causal=True, precision=precision)).sum() == 2 * 20 + 4 + 20


@each_kernel
def test_a_query_that_sees_nothing_gives_zeros(m):
    q, k, v = operands(m, 50)
    mask = np.arange(2).reshape(2, 1, 1, 1) > np.zeros((m, 50))
    assert not check(q, k, v, mask=mask)[0].any()
    assert not tm.attention(q, k[:, :, :0], v[:, :, :0]).any()
    assert tm.attention(q[:, :, :0], k, v).shape == (2, 4, 0, 20)


@each_kernel
@pytest.mark.parametrize("mask_type", ["float32", "float64"])
def test_extreme_scores_and_masks(m, mask_type):
    q, k, v = operands(m, 150, depth=4)
    q, k = np.sign(q), np.sign(k)
    for scale in (2500.0, -2500.0, 0.0, 1e30):
        check(q, k, v, scale=scale)
    mask = np.zeros((2, 1, 1, 150), mask_type)
    mask[0], mask[1, ..., :120] = (np.finfo(mask_type).min,) * 2
    check(q, k, v, mask=mask)
    check(q, k, v, scale=30.0, softcap=5.0, mask=random((m, 150), mask_type))


@each_kernel
@pytest.mark.parametrize("layout", ["fortran", "reversed", "unaligned", "big-endian"])
def test_any_layout(m, layout):
    q, k, v, mask = (LAYOUTS[layout](x) for x in (*operands(m, 45), random((m, 45))))
    out = LAYOUTS[layout](np.full((2, 4, m, 20), np.nan, "f"))
    assert tm.attention(q, k, v, mask=mask, out=out) is out
    np.testing.assert_array_equal(out, tm.attention(*operands(m, 45), mask=random((m, 45))))


def test_heads_are_read_and_written_within_their_tokens():
    q, k, v = (x.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3) for x in operands(30, 30))
    assert check(q, k, v).transpose(0, 2, 1, 3).flags.c_contiguous


@pytest.mark.parametrize("which", range(3))
def test_out_may_be_an_input(which):
    for _ in range(3):
        given = operands(200, 200, groups=4, width=24)
        expected = tm.attention(*given)
        np.testing.assert_array_equal(tm.attention(*given, out=given[which]), expected)


def test_batches_broadcast_and_two_axes_are_one_head():
    q, k, v = operands(20, 30)
    assert check(q[0, 0], k[0, 0], v[0, 0]).shape == (20, 20)
    assert check(q, k[0, 0], v[0, 0]).shape == (2, 4, 20, 20)
    assert check(q[:, None], k, v[0]).shape == (2, 2, 4, 20, 20)


@each_kernel
def test_narrower_keys_and_precision(m):
    q, k, v = operands(m, 200)
    check(q, k.astype("bfloat16"), v.astype("float16"))
    check(q, k, v, precision="tf32")
    check(q, k, v, 0.02, precision="int8")


@pytest.mark.parametrize(("m", "n", "heads"), [(1, 9000, 8), (3, 5000, 2), (700, 700, 2)])
def test_threads_do_not_change_the_bits(m, n, heads):
    given, results = operands(m, n, heads=heads, groups=1), set()
    for threads in (1, 2, 7):
        tm.set_num_threads(threads)
        with tm.profile() as calls:
            results.add(check(*given, causal=True).tobytes())
        assert calls[0].operation == "attention"
    assert len(results) == 1


def test_a_growing_cache_compiles_nothing_and_stores_no_scores():
    q, k, v = operands(3000, 3000, heads=1, groups=1)
    for m in (1, 30):
        tm.attention(q[:, :, :m], k[:, :, :40], v[:, :, :40], causal=True)
    before = kernels.address.cache_info().misses
    tracemalloc.start()
    for m, n in [(1, 41), (1, 1000), (1, 3000), (17, 18), (100, 999), (3000, 3000)]:
        tm.attention(q[:, :, :m], k[:, :, :n], v[:, :, :n], causal=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (kernels.address.cache_info().misses, peak < 2 * v.nbytes) == (before, True)


@pytest.fixture
def libraries():
    """Which an emulated machine does without."""
    return pytest.importorskip("torch"), pytest.importorskip("jax.numpy")


def test_a_scale_in_any_form(libraries):
    given, (torch, jnp) = operands(1, 9), libraries
    with pytest.raises(ValueError, match="scale requires grad"):
        tm.attention(*given, scale=torch.tensor(0.5, requires_grad=True))
    for scale in (np.float32(0.5), np.array(0.5), torch.tensor(0.5).bfloat16(), jnp.array(0.5)):
        assert (tm.attention(*given, scale=scale) == tm.attention(*given, scale=0.5)).all()


def test_other_libraries_agree_with_pytorchs_own(libraries):
    torch, jnp = libraries
    q, k, v = given = operands(20, 20)
    tensors = list(map(torch.from_numpy, given))
    own = torch.nn.functional.scaled_dot_product_attention(
        *tensors, is_causal=True, enable_gqa=True
    )
    for _ in range(3):
        torch.testing.assert_close(tm.attention(*tensors, causal=True), own)
    found = tm.attention(jnp.asarray(q), k, v, causal=True)
    assert isinstance(found, jnp.ndarray)
    np.testing.assert_allclose(found, own, 0, 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((2, 3, 5, 24), "f")}, ValueError, "2 heads of keys do not divide 3"),
        ({"k": np.ones((2, 2, 6, 8), "f")}, ValueError, "depth is 24 in q and 8 in k"),
        ({"v": np.ones((2, 2, 7, 8), "f")}, ValueError, "2 heads of 6 keys, and v has 2 of 7"),
        ({"q": np.ones((3, 4, 5, 24), "f")}, ValueError, "batches do not broadcast"),
        ({"q": np.ones(24, "f")}, ValueError, r"q has shape \(24,\)"),
        ({"mask": np.ones((6, 5), bool)}, ValueError, r"\(6, 5\).*\(2, 4, 5, 6\)"),
        ({"mask": np.ones((5, 6), int)}, TypeError, "mask is int64"),
        ({"v": np.ones((2, 2, 6, 8))}, TypeError, "v is float64, which is wider"),
        ({"k": np.ones((2, 2, 6, 24), "i1")}, TypeError, "k is int8"),
        ({"v": None}, TypeError, "v"),
        ({"window": 4}, ValueError, "causal=True"),
        ({"window": 0, "causal": True}, ValueError, "window is 0"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"scale": np.nan}, ValueError, "scale"),
        ({"scale": 1e39}, ValueError, "scale is 1e.39, outside the range of float32"),
        ({"softcap": 1e-60}, ValueError, "softcap is 1e-60"),
        ({"scale": np.complex64(1j)}, TypeError, "scale must be one real number"),
        ({"scale": np.ones(4)}, TypeError, "scale must be one real number"),
        ({"causal": "yes"}, TypeError, "causal"),
        ({"out": np.ones((2, 4, 5, 21), "f")}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        tm.attention(**dict(zip("qkv", operands(5, 6), strict=True)) | change)
