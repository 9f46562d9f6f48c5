"""`out`, and output stores."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from reference import assert_product, random

import tilemul as tm
from tilemul.core.dtypes import INT16
from tilemul.core.layout import Layout

Spec = tm.OutputStoreSpec


@pytest.mark.parametrize("size", [5, 600])
@pytest.mark.parametrize("overlap", ["a", "b", "bias", "residual", "transposed residual"])
def test_out_may_overlap_any_input(size, overlap):
    given = {name: random((size, size), seed=i) for i, name in enumerate(("a", "b", "residual"))}
    out = given.get(overlap, random((size, size)))
    given["bias"] = out[0] if overlap == "bias" else random((size,))
    if overlap == "transposed residual":
        given["residual"] = out.T
    for _ in range(2):  # a shortcut that was made without the overlap must notice it
        tm.matmul(**given, out=np.empty_like(out))
    before = {name: x.copy() for name, x in given.items()}
    assert tm.matmul(**given, out=out) is out
    assert_product(out, **before)


def test_out_may_be_what_an_epilogue_reads():
    a, b, out = random((40, 700)), random((700, 40)), random((40, 40))
    before = out.copy()
    tm.matmul(a, b, out=out, epilogue=lambda y: y + out)
    assert_product(out, a, b, residual=before)


@pytest.mark.parametrize(("m_axis", "n_axis"), list(itertools.permutations(range(4), 2)))
def test_a_view_on_any_two_axes(m_axis, n_axis):
    a, b = random((2, 3, 7, 9)), random((9, 20))
    tensor = np.moveaxis(np.zeros((2, 3, 7, 20), "f"), (2, 3), (m_axis, n_axis)).copy()
    assert tm.matmul(a, b, out=Spec.view(m_axis - 4, n_axis).wrap(tensor)) is tensor
    assert_product(np.moveaxis(tensor, (m_axis, n_axis), (2, 3)), a, b)


@pytest.mark.parametrize(
    ("rows", "columns", "offset"), [(100, 4, 8), (4, 28, 0), (-80, -4, 796), (8, 28, 4)]
)
def test_strides_write_their_elements_and_no_others(isa, rows, columns, offset):
    a, b, tensor = random((7, 9)), random((9, 20)), np.full(200, 99, "f")
    tm.matmul(a, b, out=Spec.strides(rows, columns).wrap(tensor, byte_offset=offset))
    written = as_strided(tensor[offset // 4 :], (7, 20), (rows, columns))
    assert_product(written, a, b)
    written[:] = 99
    np.testing.assert_array_equal(tensor, 99)


def test_a_store_may_overlap_an_operand():
    a, b = random((6, 6)), random((6, 6))
    before = a.copy()
    tm.matmul(a, b, out=Spec.strides(-24, 4).wrap(a, 120))
    assert_product(a[::-1], before, b)


@pytest.mark.parametrize(("mr", "nr"), [(1, 1), (3, 24), (1000, 1000), (2, None)])
def test_any_tile_may_be_asked_for(isa, mr, nr):
    a, b, out = random((12, 9)), random((9, 48)), np.empty((12, 48), "f")
    assert_product(tm.matmul(a, b, out=Spec.view(0, 1, mr, nr).wrap(out)), a, b)


def test_specs_are_hashable_values():
    assert len({Spec.view(0, 1), Spec.view(0, 1), Spec.strides(0, 1), Spec.view(0, 1, mr=4)}) == 3


def test_repeated_elements_are_found_exactly():
    for strides in itertools.product((-6, 0, 1, 2, 4, 6, 10, 14), repeat=3):
        starts = sorted(np.dot(index, strides) for index in np.ndindex(2, 3, 2))
        assert Layout(INT16, (2, 3, 2), strides).repeats_elements() == (min(np.diff(starts)) < 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda t: Spec.strides(16, 4).wrap(t, 56), "outside its tensor"),
        (lambda t: Spec.strides(-16, 4).wrap(t), "outside its tensor"),
        (lambda t: Spec.strides(2**70, 4).wrap(t), "outside its tensor"),
        (lambda t: Spec.strides(8, 4).wrap(t), "written twice"),
        (lambda t: Spec.strides(0, 4).wrap(t), "written twice"),
        (lambda t: Spec.strides(18, 4).wrap(t), "multiples of 4"),
        (lambda t: Spec.strides(16, 4).wrap(t[:, ::2]), "C-contiguous"),
        (lambda t: Spec.view(0, 1).wrap(t), "does not hold"),
        (lambda t: Spec.view(0, 2).wrap(t), "n_axis is 2"),
        (lambda t: Spec.view(0, -2).wrap(t), "both axis 0"),
        (lambda t: Spec.view(1, 1), "must differ"),
        (lambda t: Spec.view(0, 1, mr=0), "mr must be"),
        (lambda t: Spec.view(0, 1).wrap(t, 4), "byte_offset"),
        (lambda t: t, "out has shape"),
        (lambda t: np.broadcast_to(t[0, :4], (3, 4)), "out is read-only"),
        (lambda t: as_strided(t, (3, 4), (0, 4)), "written twice"),
    ],
)
def test_a_bad_out_is_refused_untouched(make, message):
    tensor = np.zeros((4, 6), "f")
    with pytest.raises(ValueError, match=message):
        tm.matmul(np.ones((3, 2), "f"), np.ones((2, 4), "f"), out=make(tensor))
    assert not tensor.any()


def test_a_repeated_call_notices_that_out_became_read_only():
    a, out = np.ones((2, 2)), np.zeros((2, 2))
    for _ in range(2):
        tm.matmul(a, a, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        tm.matmul(a, a, out=out)


def test_a_strides_store_holds_no_batch():
    with pytest.raises(ValueError, match="one matrix"):
        tm.matmul(np.ones((2, 1, 1)), np.ones((1, 1)), out=Spec.strides(8, 8).wrap(np.ones(9)))
