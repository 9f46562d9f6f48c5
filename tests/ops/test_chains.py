"""`einsum` of one operand or many, and `tensordot`, against NumPy in float64."""

import numpy as np
import opt_einsum
import pytest
from reference import random

import tilemul as tm

SIZES = dict(zip("abcdefg", (5, 6, 7, 3, 4, 2, 9), strict=True))
CHAINS = [
    *("ab", "ab->ba", "aa", "aa->a", "abc->b", "...a->...", "->", "abca->cb"),
    *("ab,bc,cd", "a,ab,b", "ab,cd,bc->da", "ab,ab,ab->a", "...a,ab,...b->...", "aa,,b,cc->b"),
    *("abc,ad,be,cf->def", "ab,bc,cd,de,ef,fa"),
]


def operands_of(subscripts, dtype="float64"):
    terms = subscripts.partition("->")[0].replace("...", "fg").split(",")
    return [
        np.asarray(random(tuple(SIZES[x] for x in term), dtype, i)) for i, term in enumerate(terms)
    ]


@pytest.mark.parametrize("subscripts", CHAINS)
def test_any_number_of_operands_in_any_order(subscripts):
    operands = operands_of(subscripts)
    expected, path = np.einsum(subscripts, *operands), np.einsum_path(subscripts, *operands)[0]
    for optimize in (True, False, "greedy", path):
        np.testing.assert_allclose(tm.einsum(subscripts, *operands, optimize=optimize), expected)
    np.testing.assert_allclose(
        opt_einsum.contract(subscripts, *operands, backend="tilemul"), expected
    )


@pytest.mark.parametrize(
    ("types", "result", "tolerance"),
    [
        (["float16"], "float16", 0),
        (["float16"] * 3, "float16", 5e-4),
        (["float32", "float32", "float64"], "float64", 1e-14),
        (["int8", "int8", "float32"], "float32", 1e-6),
        (["float32", "float32", "complex64"], "complex64", 1e-6),
        (["complex64", "float32", "float64"], "complex128", 1e-14),
        (["int16"] * 3, "int64", 0),
    ],
)
def test_nothing_is_rounded_on_the_way(types, result, tolerance):
    operands = [random((20, 20), dtype, i) for i, dtype in enumerate(types)]
    subscripts = "ab,bc,cd" if types[1:] else "ba"
    found = tm.einsum(subscripts, *operands, optimize=False)
    expected = np.einsum(subscripts, *(x.astype(complex) for x in operands))
    assert found.dtype == result
    assert abs(found - expected).max() <= tolerance * abs(expected).max()


def test_bools_are_counted_only_if_the_result_is_a_number():
    x = random((9, 9), "bool")
    counts = np.einsum("ab,bc,cd", *[x.astype(int)] * 3)
    assert tm.einsum("ab,bc,cd", x, x, x).tolist() == (counts > 0).tolist()
    assert tm.einsum("ab,bc,cd", x, x, x, out_dtype="int32").tolist() == counts.tolist()
    assert tm.einsum("ab,bc,cd", x, x, x, out_dtype=bool).tolist() == (counts > 0).tolist()


def test_the_keywords_apply_once_and_the_result_is_the_first_operands():
    torch = pytest.importorskip("torch")
    a, b, c = operands_of("ab,bc,cd")
    expected, options = np.maximum(2 * a @ b @ c + 1, 0), {"bias": 1, "activation": "relu"}
    found = tm.einsum(torch.from_numpy(a), [0, 1], b, [1, 2], c, [2, 3], scale=2, **options)
    np.testing.assert_allclose(found.numpy(), expected)
    assert tm.einsum("ab,bc,cd", a, b, c, out=expected) is expected
    np.testing.assert_allclose(expected, a @ b @ c)


@pytest.mark.parametrize("axes", [0, 1, (0, 2), ([-1, 0], [0, 2]), ((), ())])
def test_tensordot(axes):
    a, b = random((3, 4, 5), "float64"), random((5, 6, 3), "float64")
    np.testing.assert_allclose(tm.tensordot(a, b, axes, bias=1), np.tensordot(a, b, axes) + 1)
    np.testing.assert_allclose(tm.tensordot(a[0], tm.pack(a[0].T), 1), a[0] @ a[0].T)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tm.einsum("ab"), "at least one operand"),
        (lambda: tm.einsum("ab,cb", X, X, X), "2 operands, and einsum was given 3"),
        (lambda: tm.einsum("ab,cb,bd", X, X, X), "'b' has size 2 in operand 2"),
        (lambda: tm.einsum("ab,cb,b", X, X, X), "operand 2 has shape"),
        (lambda: tm.einsum("ab,ab,ab", X, X, tm.pack(X)), "Packed"),
        (lambda: tm.einsum("ab", X, a_zero_point=1), "two operands"),
        (lambda: tm.einsum("ab,ab,ab", X, X, X, optimize="best"), "optimize is 'best'"),
        (lambda: tm.einsum("ab,ab,ab", X, X, X, optimize=[(0, 1)]), "leaves 2"),
        (lambda: tm.einsum("ab,ab,ab", X, X, X, optimize=[(0, 3)]), "optimize has the step"),
        (lambda: tm.tensordot(X, X, 3), "axes is 3"),
        (lambda: tm.tensordot(X, X[:1], 1), "do not match"),
        (lambda: tm.tensordot(X, X, ([0, 0], [0, 1])), "not distinct"),
        (lambda: tm.tensordot(X, X, 1.5), "axes must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(("dtype", "asked"), [("int32", "int32"), ("float64", "float32")])
@pytest.mark.parametrize("subscripts", ["ij,jk,kl->li", "ij,jk,ki->"])
def test_jax_need_not_hold_the_wide_products_on_the_way(dtype, asked, subscripts):
    jax = pytest.importorskip("jax")
    x = np.arange(9, dtype=dtype).reshape(3, 3)
    operands = jax.numpy.asarray(x.astype(asked)), x, x
    result = tm.einsum(subscripts, *operands, optimize=False, out_dtype=asked)
    assert isinstance(result, jax.Array)
    assert result.dtype == asked
    np.testing.assert_array_equal(result, np.einsum(subscripts, x, x, x))
    with pytest.raises(TypeError, match="choose an out_dtype"):
        tm.einsum(subscripts, *operands)
