"""Cases that have broken other libraries, and one product stated as each operation.

A subclass of `Sums` or `Calls` supplies the fixture `product`, and so runs them on its back end.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from reference import LAYOUTS, assert_product, random, wide

import tilemul as tm


def directly(function, *arguments, **options):
    return function(*arguments, **options)


def viewed(options, view):
    return options | {"out": view(options["out"])} if "out" in options else options


# Each gives a @ b, through views where it can. `weights` packs its operand, or leaves it as it is.


def as_matmul(call, a, b, weights, **options):
    return call(tm.matmul, a, weights(b), **options)


def as_search(call, a, b, weights, **options):
    values, indices = call(tm.topk, a, weights(b), b.shape[1], **options)
    return np.take_along_axis(values, indices.argsort(), -1)


def as_folded(call, a, b, _, **options):
    """An even K is in two halves that no one stride walks."""
    (m, k), n, parts = a.shape, b.shape[1], 2 - len(b) % 2
    a, b = a.reshape(m, parts, k // parts)[:, ::-1], b.reshape(parts, k // parts, n)[::-1]
    return call(tm.einsum, "mij,ijn->mn", a, b, **options)


def as_dots(call, a, b, _, **options):
    rows, columns = np.repeat(a[:, None], b.shape[1], 1), np.repeat(b.T[None], len(a), 0)
    return call(tm.einsum, "mnk,mnk->mn", rows, columns, **options)


def as_pointwise(call, a, b, weights, **options):
    options = viewed(options, lambda out: out[None])
    return call(tm.conv2d, a[None], weights(b.T[..., None, None]), layout="NHWC", **options)[0]


def as_taps(call, a, b, weights, **options):
    options = viewed(options, lambda out: out.T[:, None])
    return call(tm.conv2d, a.T[None], weights(b.T[:, None, :, None]), **options)[:, 0].T


def as_planar(call, a, b, weights, **options):
    options, n = viewed(options, lambda out: out.T[:, None]), b.shape[1]
    x = np.broadcast_to(a.T, (n, *a.T.shape))
    return call(tm.conv2d, x, weights(b.T[:, None, :, None]), groups=n, **options)[:, 0].T


def as_channelwise(call, a, b, weights, **options):
    options, n = viewed(options, lambda out: out[None]), b.shape[1]
    x, w = np.repeat(a.T[..., None], n, -1), weights(b.T[:, None, :, None])
    return call(tm.conv2d, x, w, groups=n, layout="NHWC", **options)[0]


class Product(NamedTuple):
    stated: Callable
    packed: bool = False
    lacks: tuple[str, ...] = ()
    m: int = 17
    n: int = 19  # neither fills a whole number of tiles or vectors
    call: Callable = directly

    def __call__(self, a, b, format=None, **options):
        def weights(x):
            pack = tm.pack if len(x.shape) == 2 else tm.pack_filter
            return pack(x, format) if self.packed else x

        return self.stated(self.call, a, b, weights, **options)

    def dot(self, row, column, **options):
        """In every element of the result."""
        return self(np.tile(row, (self.m, 1)), np.tile(column[:, None], self.n), **options)

    def each(self, values, **options):
        """The values, as the first columns of the result."""
        b = np.zeros((14, self.n), "f")
        b[0, : len(values)] = values
        return self(np.ones((self.m, 14), "f"), b, **options)[:, : len(values)]

    def needs(self, feature):
        if feature in self.lacks:
            pytest.skip(f"needs {feature}, which this path lacks")


PRODUCTS = {
    "row": Product(as_matmul, m=1),
    "rows": Product(as_matmul),
    "packed-row": Product(as_matmul, True, m=1),
    "packed-rows": Product(as_matmul, True),
    "topk": Product(as_search, lacks=("out", "narrow results"), m=1),
    "packed-topk": Product(as_search, True, ("out", "narrow results")),
    "folded": Product(as_folded),
    "dots": Product(as_dots),
    "pointwise": Product(as_pointwise, True),
    "taps": Product(as_taps, lacks=("empty axes",)),
    "planar": Product(as_planar, lacks=("empty axes",)),
    "channelwise": Product(as_channelwise, True, ("empty axes",)),
}


def assert_rows(actual, expected, dtype):
    assert actual.dtype == dtype
    np.testing.assert_array_equal(wide(actual), np.broadcast_to(expected, actual.shape))


class Sums:
    """What depends on the multiply instruction, and on how a kernel orders its sums."""

    def test_extreme_bytes_do_not_saturate(self, product):
        assert_rows(product.dot(np.full(2, 255, "u1"), np.full(2, 127, "i1")), 64770, "int32")
        assert_rows(product.dot(*np.full((2, 64), -128, "i1")), 1048576, "int32")

    def test_a_sum_past_int32(self, product):
        product.needs("speed")
        full = np.full(40_000, 255, "u1")
        with pytest.raises(OverflowError, match="out_dtype"):
            product.dot(full, full)
        assert_rows(product.dot(full, full, out_dtype="int64"), 2601000000, "int64")

    def test_sixteen_bit_operands_sum_in_float32(self, product):
        """A 16-bit sum would stick at its first term, or pass 65504 before it cancels."""
        for dtype, row, total in (
            ("bfloat16", [256] + [1] * 256, 512),
            ("float16", [2048] + [1] * 256, 2304),
            ("float16", [60_000] * 128 + [-60_000] * 128 + [3], 3),
        ):
            assert (product.dot(np.array(row, dtype), np.ones(257, dtype)) == total).all()

    def test_a_long_sum_does_not_stick(self, product):
        """The first term stands for 2**24 ones, to which one running sum would add no more."""
        product.needs("speed")
        row = np.ones(2**15, "f")
        row[0] = 2**24
        assert (product.dot(row, np.ones_like(row)) > 2**24 + 3 * 2**13).all()


class Calls:
    """What depends on how an operation reads its operands, and finishes and stores its sums."""

    def test_only_requantisation_saturates(self, product):
        with pytest.raises(OverflowError):
            product.dot(np.int8([100, 100]), np.int8([1, 1]), out_dtype="int8")

    def test_requantising_and_float8_saturate(self, product):
        product.needs("narrow results")
        found = product.each([0.5, 1.5, 2.5, -0.5, 3e9, -3e9], out_dtype="int8", out_zero_point=1)
        assert_rows(found, [1, 3, 3, 1, 127, -128], "int8")
        found = product.each([500, -500], out_dtype="float8_e4m3fn")
        assert_rows(found, [448, -448], "float8_e4m3fn")

    def test_a_float16_query_against_int8(self, product):
        assert_rows(product.dot(np.full(8, 100, "e"), np.full(8, 100, "i1")), 80_000, "float32")

    def test_special_values(self, product):
        found = product.dot(np.zeros(14, "f"), np.full(14, np.inf, "f"), activation="relu")
        assert_rows(found, np.nan, "float32")
        for name in ("gelu", "silu"):
            found = product.each([1e30, -1e30], activation=name)
            assert_rows(found, np.float32([1e30, 0]), "float32")
        assert_rows(product.each([1 + 2**-20]), 1 + 2**-20, "float32")

    def test_empty_axes(self, product):
        product.needs("empty axes")
        found = product.dot(np.ones(0, "f"), np.ones(0, "f"), bias=2.0)
        assert_rows(found, np.full((product.m, product.n), 2), "float32")
        assert product(np.ones((product.m, 4), "f"), np.ones((4, 0), "f")).shape == (product.m, 0)

    def test_nan_in_out_or_past_a_row_leaves_no_trace(self, product):
        m, n, padded = product.m, product.n, LAYOUTS["padded"]
        a, b = padded(random((m, 14))), padded(random((14, n)))
        options = {} if "out" in product.lacks else {"out": padded(np.full((m, n), np.nan, "f"))}
        assert_product(product(a, b, **options), a, b)

    def test_negative_zero_and_unused_strides(self, product):
        a, b = random((product.m, 14)), random((14, product.n))
        column = np.ndarray((product.m, 1), "f", a, strides=(56, 2**50))
        row = np.ndarray((1, product.n), "f", b, strides=(-(2**50) - 3, 4))
        for left, right in (
            (a[::-1, ::-1], b[::-1, ::-1]),
            (np.broadcast_to(a[0], a.shape), np.broadcast_to(b[0], b.shape)),
            (column, row),
        ):
            assert_product(product(left, right), left, right)


def check_quantised(product, format):
    """Zeros, an outlier, NaN and infinity in `a`; zeros and any magnitude in `b`. The outlier's
    weights are zero, so the error is that of the groups without it."""
    sizes = np.resize(np.float32([1e-9, 1e6]), product.n)
    a, b = random((product.m, 200)), random((200, product.n)) * sizes
    a[:, 3] *= 100
    a[1:2], a[2:3, 150], a[3:4, 7], b[:128], b[:, -1] = 0, np.nan, np.inf, 0, 0
    found, sound = product(a, b, format, precision="int8"), np.isfinite(a).all(1)
    assert not np.isfinite(found[~sound]).any()
    assert not found[1:2].any()
    assert not found[sound, -1].any()
    for values, bound in ((tm.pack(b, format).unpack(), 0.015), (b, 0.15)):
        expected = wide(a[sound]) @ values / sizes
        assert np.linalg.norm(found[sound] / sizes - expected) < bound * np.linalg.norm(expected)
    for b[-1, -1] in (np.nan, np.inf):
        with pytest.raises(ValueError, match="cannot be quantised"):
            product(a, b, format)
