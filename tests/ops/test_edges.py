"""What has broken other libraries, through every operation on the CPU."""

import contextlib
import ctypes
import gc
import platform
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from edges import PRODUCTS, Calls, Sums, check_quantised
from reference import LAYOUTS, assert_product, random
from test_libraries import Producer, use_an_offset_and_no_strides
from test_memory import fenced, linux

import tilemul as tm

PACKED = [name for name, x in PRODUCTS.items() if x.packed]


@pytest.fixture(params=PRODUCTS)
def product(request):
    return PRODUCTS[request.param]


def only(*names):
    return pytest.mark.parametrize("product", names, indirect=True)


class TestCalls(Calls):
    pass


@only("topk", "folded", "dots")
class TestSums(Sums):
    """These use `matmul`'s kernels, which the tests of integers and floats run on each set."""


def test_unaligned_big_endian_and_record_fields(product):
    a, b = random((product.m, 14)), random((14, product.n))
    for layout in (LAYOUTS[name] for name in ("unaligned", "big-endian", "field")):
        assert_product(product(layout(a), layout(b)), a, b)


@only("folded", "pointwise", "taps", "planar")
@pytest.mark.parametrize("overlap", ["a", "b", "bias"])
def test_out_may_overlap_any_input(product, overlap):
    a, b, bias = (random((150, 150), seed=seed) for seed in range(3))
    given, out = {"a": a, "b": b, "bias": bias[0]}, {"a": a, "b": b, "bias": bias}[overlap]
    before = {name: x.copy() for name, x in given.items()}
    product(**given, out=out)
    assert_product(out, **before)


@only(*PACKED)
@pytest.mark.parametrize("format", ["int4", "int8", "float8_e4m3fn"])
def test_quantised(product, format):
    check_quantised(product, format)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="uses glibc's x86 constants"
)
def test_the_callers_float_mode_neither_counts_nor_changes(product):
    a, b = (random(x) * np.float32(1e-20) for x in ((product.m, 14), (14, product.n)))
    expected, libm = product(a, b), ctypes.CDLL("libm.so.6")
    usual, mode = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual), libm.fegetenv(mode)
    mode[7] = wanted = 0x1F80 | 0x4000 | 0x8040  # MXCSR: round up, flush to zero
    try:
        libm.fesetenv(mode)
        found = product(a, b)
        libm.fegetenv(mode)
    finally:
        libm.fesetenv(usual)
    assert (found.tobytes(), mode[7] & ~0x3F) == (expected.tobytes(), wanted)


# Each takes two tensors (2, 2, 2), and is given with its meaning.
OPERATIONS = {
    "conv": (tm.conv1d, lambda x, w: np.einsum("nck,ock->no", x, w)[..., None]),
    "einsum": (lambda *x, **y: tm.einsum("bij,bjk->bik", *x, **y), np.matmul),
    "topk": (lambda *x, **y: tm.topk(*x, 1, **y)[0], lambda a, b: (a @ b).max(-1, keepdims=True)),
}
operations = pytest.mark.parametrize(("operation", "meaning"), OPERATIONS.values(), ids=OPERATIONS)
CUBE = np.arange(8, dtype="f").reshape(2, 2, 2)


@operations
def test_other_libraries_are_read_rightly(operation, meaning):
    odd = Producer(CUBE, versioned=False, edit=use_an_offset_and_no_strides)
    np.testing.assert_array_equal(operation(odd, odd), meaning(CUBE, CUBE))
    plain, negated = torch.from_numpy(CUBE), (torch.from_numpy(CUBE) * 1j).conj().imag
    np.testing.assert_array_equal(operation(negated, plain), meaning(-CUBE, CUBE))
    np.testing.assert_array_equal(operation(plain, negated), meaning(CUBE, -CUBE))


@operations
def test_no_mask_gradient_or_high_bit_is_dropped(operation, meaning):
    for bad, error, message in (
        (np.ma.array(CUBE), TypeError, "is a masked array"),
        (torch.tensor(CUBE, requires_grad=True), ValueError, "requires grad"),
    ):
        for call in ((bad, CUBE, None), (CUBE, bad, None), (CUBE, CUBE, bad[0, 0])):
            with pytest.raises(error, match=message):
                operation(*call[:2], bias=call[2])
    with pytest.raises(TypeError, match="JAX would narrow the int64"):
        operation(*[jnp.asarray(CUBE, jnp.int16)] * 2)


@pytest.mark.parametrize("name", ["conv", "einsum"])
def test_out_is_refused_untouched_or_its_version_moves(name):
    operation, meaning = OPERATIONS[name]
    out = np.zeros_like(meaning(CUBE, CUBE))
    for bad, message in (
        (np.broadcast_to(out, out.shape), "read-only"),
        (np.ndarray(out.shape, "f", out, strides=(0, 0, 4)), "written twice"),
        (jnp.asarray(out), "a JAX array"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            operation(CUBE, CUBE, out=bad)
        assert not bad.any()
    saved = torch.from_numpy(out)
    loss = (saved * torch.ones(1, requires_grad=True)).sum()
    operation(CUBE, CUBE, out=saved)
    np.testing.assert_array_equal(out, meaning(CUBE, CUBE))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_calls_and_errors_leak_nothing():
    def calls(count):
        for operation, _ in [*OPERATIONS.values()] * count:
            operation(CUBE, CUBE), operation(Producer(CUBE), CUBE)
            with contextlib.suppress(ValueError):
                operation(CUBE, CUBE[:, :1], bias=CUBE.ravel())

    calls(2)
    references = sys.getrefcount(CUBE)
    tracemalloc.start()
    calls(400)
    gc.collect()  # which empties Python's free lists
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 50_000
    assert sys.getrefcount(CUBE) == references


@only("topk", "folded", "taps", "planar")
def test_a_result_too_large_for_memory(product):
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(MemoryError):
        product(column, column.T)
    assert (product.each([3]) == 3).all()


@pytest.mark.usefixtures("isa")
@only("taps", "planar", "channelwise")
class TestSumsOfConvolutions(Sums):
    """They have loops of their own."""


@linux
@only("topk", "folded", "taps", "planar", "channelwise")
def test_no_access_past_either_end(isa, product):
    """The copies that state the product are fenced too."""
    a, b = random((product.m, 14)), random((14, product.n))
    for at_end in (True, False):

        def call(function, *arguments, at_end=at_end, **options):
            arguments = [fenced(x, "C", at_end) if type(x) is np.ndarray else x for x in arguments]
            result = function(*arguments, **options)
            if "out" in product.lacks:
                return result
            return function(*arguments, **options, out=fenced(0 * result, "C", at_end))

        assert_product(product._replace(call=call)(a, b), a, b)


@only("packed-topk", "pointwise", "channelwise")
def test_a_rows_bits_depend_on_neither_other_rows_nor_threads(isa, product):
    a, b = random((257, 1000)), random((1000, product.n))
    together = product(a, b)
    tm.set_num_threads(1)
    assert product(a[100:101], b).tobytes() == together[100].tobytes()
    assert product(a, b).tobytes() == together.tobytes()
