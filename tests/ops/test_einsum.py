"""`einsum`, against NumPy's own loops."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import LAYOUTS, random

import tilemul as tm
from tilemul.cpu.loops import plan as loops
from tilemul.dispatch.call import forget_plans


@st.composite
def contractions(draw):
    sizes = {label: draw(st.sampled_from([1, 2, 3, 8, 17])) for label in "abcdE"}
    terms = [draw(st.text("abcdE", max_size=4)) for _ in range(2)]
    kept = draw(st.permutations(sorted(set("".join(terms)))))[: draw(st.integers(0, 4))]
    shapes = [tuple(sizes[label] for label in term) for term in terms]
    if dots := "..." * draw(st.booleans()):
        shapes = [(2, 1, *shapes[0]), (*shapes[1], 3)]
    result = f"->{dots}{''.join(kept)}" * draw(st.booleans())
    return f"{dots}{terms[0]}, {terms[1]}{dots}{result}", *shapes


@settings(max_examples=120)
@given(
    contractions(),
    st.sampled_from(["float32", "int8"]),
    st.sampled_from(["contiguous", "fortran", "stepped"]),
    st.booleans(),
)
def test_any_notation(isa, contraction, dtype, order, into_out):
    subscripts, *shapes = contraction
    a, b = (random(shape, dtype, i) for i, shape in enumerate(shapes))
    expected = np.einsum(subscripts, a.astype(float), b.astype(float))
    out = np.zeros(np.shape(expected), "f" if dtype == "float32" else "i8") if into_out else None
    wide = {} if into_out or dtype == "float32" else {"out_dtype": "int64"}
    result = tm.einsum(subscripts, LAYOUTS[order](a), b, out=out, **wide)
    size = np.einsum(subscripts, abs(a.astype(float)), abs(b.astype(float)))
    assert np.shape(result) == np.shape(expected)
    assert np.all(abs(result - expected) <= 1e-6 * size * (dtype == "float32"))


@pytest.mark.parametrize(
    ("subscripts", "sizes", "dtype"),
    [
        ("abc,cab->b", (19, 37, 5), "float32"),
        ("abcd,ab->dc", (3, 21, 9, 10), "int8"),
        ("abc,c->bac", (6, 70, 11), "float16"),
        ("abcd,cadb->a", (3, 40, 33, 9), "complex64"),
        ("ab,b->", (300, 500), "float64"),
    ],
)
def test_every_way_of_plain_loops(isa, monkeypatch, subscripts, sizes, dtype):
    terms, size = subscripts.partition("->")[0].split(","), dict(zip("abcd", sizes, strict=False))
    a, b = ((random([size[x] for x in term], "int8") // 32).astype(dtype) for term in terms)
    a, wide = LAYOUTS["stepped"](a) if a.ndim == 2 else a, np.promote_types(dtype, float)
    expected, index, ways = np.einsum(subscripts, a.astype(wide), b.astype(wide)), 0, [None]

    def chosen(isa, problem, _):
        ways[:] = loops.ways(isa, problem)
        return ways[index]

    monkeypatch.setattr(loops, "cheapest", chosen)
    while index < len(ways):
        forget_plans()
        np.testing.assert_array_equal(tm.einsum(subscripts, a, b, out_dtype=wide), expected)
        index += 1
    forget_plans()
    assert index > 1


def test_plain_loops_sum_long_axes_accurately_on_any_threads():
    a, b = random((2000, 1000, 2)), random((1000, 2, 2000), seed=1)
    with tm.profile() as calls:
        found = tm.einsum("abc,bca->c", abs(a), abs(b))
    tm.set_num_threads(1)
    assert "split-K" in calls[0].kernel
    assert "plain loops" in calls[0].kernel
    assert (found == tm.einsum("abc,bca->c", abs(a), abs(b))).all()
    np.testing.assert_allclose(found, np.einsum("abc,bca->c", abs(a), abs(b), dtype=float), 2e-6)


@settings(max_examples=300)
@given(
    st.text("ab.,-> 1é", max_size=11)
    | st.lists(st.sampled_from(["a", "b", "...", ",", "->", " "])).map("".join)
)
def test_any_text_is_read_as_numpy_reads_it(subscripts):
    a = random((2, 2), "float64")
    try:
        expected = np.einsum(subscripts, a, a)
    except (ValueError, UnicodeError):
        with pytest.raises(ValueError, match=r"\w"):
            tm.einsum(subscripts, a, a)
    else:
        np.testing.assert_allclose(tm.einsum(subscripts, a, a), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128", "uint8"])
@pytest.mark.parametrize(
    ("subscripts", "size"),
    [
        ("abcd,bedf->acef", 16),
        ("abcd,dbef->feca", 11),
        ("abcde,ecb->ad", 32),
        ("abcdefg,gcxayez->xbdyfz", 3),
    ],
)
def test_networks(isa, subscripts, size, dtype):
    shapes = [
        (size,) * len(term) if size < 32 else (2, *[size] * 3, size)[-len(term) :]
        for term in subscripts.split("->")[0].split(",")
    ]
    a, b = (random(shape, dtype) for shape in shapes)
    exact = complex if dtype == "complex128" else float
    expected = np.einsum(subscripts, a.astype(exact), b.astype(exact), optimize=True)
    tolerance = {"float16": 1e-3, "float32": 1e-5}.get(dtype, 1e-12)
    assert abs(tm.einsum(subscripts, a, b) - expected).max() <= tolerance * abs(expected).max()


def test_transposes_cost_no_copy():
    q, k = random((2, 256, 8, 64)), random((2, 256, 8, 64), seed=1)
    for subscripts in ("bqhd,bkhd->bhqk", "bqhd,bkhd->kq"):
        out = tm.einsum(subscripts, q, k)
        assert out.flags.c_contiguous
        tm.einsum(subscripts, q, k, out=out.copy(), scale=0.125)  # compiling takes memory too
        tracemalloc.start()
        tm.einsum(subscripts, q, k, out=out, scale=0.125)
        assert tracemalloc.get_traced_memory()[1] < q.nbytes / 4
        tracemalloc.stop()
        np.testing.assert_allclose(out, np.einsum(subscripts, q, k, optimize=True) / 8, atol=1e-3)


def test_matmuls_keywords():
    torch = pytest.importorskip("torch")
    a, b, bias = random((3, 4, 5)), random((5, 6)), random((4, 3))
    expected = np.maximum(np.einsum("ijk,kl->lji", a, b) + bias, 0)
    for right in (b, tm.pack(b)):
        result = tm.einsum("ijk,kl->lji", torch.from_numpy(a), right, bias=bias, activation="relu")
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(
        tm.einsum(a, [..., 0], b, [0, 30], [30, ...]), (a @ b).transpose(2, 0, 1), atol=1e-5
    )
    x, y = random((3, 4, 5), "uint8"), random((5, 3), "int8")
    shifted = np.einsum("ijk,ki->j", x.astype(int) - 7, y.astype(int) + 2)
    assert (tm.einsum("ijk,ki->j", x, y, a_zero_point=7, b_zero_point=-2) == shifted).all()
    square = random((6, 6, 6))
    expected = np.einsum("abc,cd->bda", square, square[0])
    np.testing.assert_allclose(
        tm.einsum("abc,cd->bda", square, square[0], out=square), expected, atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["float16", "uint8", "complex64", "int64"])
@pytest.mark.parametrize(
    ("subscripts", "length"), [("ijk,ijk->ji", 3), ("ijk,kj->ij", 16), ("ijk,ijk->ijk", 5)]
)
def test_short_sums_over_a_long_batch(dtype, subscripts, length):
    a = random((7, 70, length), dtype)
    b = a[::-1] if subscripts[4] == "i" else a[0].T
    exact = {"float16": float, "complex64": complex}.get(dtype, int)
    expected = np.einsum(subscripts, a.astype(exact), b.astype(exact)) + 1
    np.testing.assert_allclose(
        tm.einsum(subscripts, a, b, bias=1), expected, 1e-3 * (exact is not int), 1e-5
    )


def test_an_empty_sum():
    assert (
        tm.einsum("ab,cbde->aec", np.ones((9, 0)), np.ones((8, 0, 1, 9))[..., :8], bias=2) == 2
    ).all()


def test_a_label_of_one_operand_is_summed_first():
    a = np.ones((2000, 2000), "f")
    assert tm.einsum("ij,kl->", a, a) == np.float32(2000.0**4)
    flags = random((30, 40), "bool")
    assert (tm.einsum("ij,kl->ik", flags, flags) == np.einsum("ij,kl->ik", flags, flags)).all()
    with pytest.raises(OverflowError):
        tm.einsum("ij,kl->", a.astype("i1"), a.astype("i1"))
    with pytest.raises(OverflowError):
        tm.einsum("i,k->", *[np.full(2**17, -32768, "i2")] * 2)
    options = {"a_zero_point": 3, "b_zero_point": 5, "out_dtype": "int64"}
    assert tm.einsum("ij,kl->", a.astype("u1"), a.astype("u1"), **options) == 8 * 2000**4


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij,jk->ik", "'j' has size 3 in a and 2 in b"),
        ("ij,kj->iz", "'z' is in no operand"),
        ("ij,kj->ii", "'i' twice"),
        ("ii,kj", "'i' with sizes 2 and 3"),
        ("i,kj", "'i' labels 1 axes"),
        ("i$,kj", r"'\$'"),
        ("ij,kj,k", "3 operands"),
    ],
)
def test_bad_notation_names_the_label(subscripts, message):
    with pytest.raises(ValueError, match=message):
        tm.einsum(subscripts, np.ones((2, 3)), np.ones((2, 3)))


@pytest.mark.parametrize("dtype", ["float32", "int8", "complex64"])
@pytest.mark.parametrize("subscripts", ["abc,c->abc", "abc,c->cba", "abc,dc->dabc"])
def test_scaling_along_the_last_axis(subscripts, dtype):
    a = np.arange(330).reshape(3, 10, 11).astype(dtype)
    b = a[0, 1:5] if "d" in subscripts else a[0, 1]
    expected = np.einsum(subscripts, a.astype(complex), b)
    np.testing.assert_array_equal(tm.einsum(subscripts, a, b, bias=1), expected + 1)
