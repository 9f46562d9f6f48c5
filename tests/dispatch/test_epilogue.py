"""Scale, bias, residual, activations and traced functions."""

import math

import numpy as np
import pytest
from reference import ACTIVATIONS, LAYOUTS, assert_product, random, wide

import tilemul as tm
from tilemul.cpu.runtime import kernels

NAMES = [name for name in ACTIVATIONS if name]


def applied(values, **options):
    return tm.matmul(np.ones((1, 1), values.dtype), values[None], **options)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("float64", 2e-15)])
def test_activations_over_their_whole_range(isa, name, dtype, bound):
    sizes = np.concatenate([np.linspace(0, 12, 4001), np.geomspace(1e-30, 1e30, 601)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    expected = ACTIVATIONS[name](wide(x))
    np.testing.assert_allclose(applied(x, activation=name), expected, rtol=2 * bound, atol=bound)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_of_special_values(isa, name, dtype):
    x = np.array([np.nan, 1e30, -1e30, np.inf], dtype)
    limits = {"sigmoid": [1, 0, 1], "tanh": [1, -1, 1], "relu6": [6, 0, 6]}.get(
        name, [x[1], 0, np.inf]
    )
    np.testing.assert_array_equal(applied(x, activation=name), [np.nan, *limits])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_numpys_functions_over_their_whole_range(isa, dtype):
    limits = np.finfo(dtype)
    sizes = [np.arange(0, 12, 1 / 64), np.geomspace(limits.tiny, limits.max / 2, 999), [np.inf]]
    x = np.concatenate([*sizes, *(-np.array(x) for x in sizes), [np.nan]]).astype(dtype)
    y, eps = np.random.default_rng(0).permutation(x), float(limits.eps)
    with np.errstate(all="ignore"):
        for function in (np.sign, np.floor, np.rint, lambda x: x % y):
            np.testing.assert_array_equal(applied(x, epilogue=function), function(x))
        np.testing.assert_allclose(applied(x, epilogue=np.log1p), np.log1p(wide(x)), 4 * eps)
        for function in (np.sin, np.cos):
            found, expected, near = applied(x, epilogue=function), function(wide(x)), abs(x) < 1e6
            np.testing.assert_allclose(found[near], expected[near], 4 * eps)
            np.testing.assert_allclose(found, expected, 4 * eps, 5e-15)


@pytest.mark.parametrize("shape", [(), (19,), (13, 1), (13, 19), (2, 1, 1), (2, 13, 19)])
def test_scale_bias_and_residual_broadcast(isa, shape):
    a, b = random((2, 13, 30)), random((30, 19))
    steps = {name: random(shape, seed=i) for i, name in enumerate(("scale", "bias", "residual"))}
    assert_product(tm.matmul(a, b, activation="relu", **steps), a, b, activation="relu", **steps)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float64", "float16", "int16"])
def test_inputs_of_any_type_and_layout(layout, dtype):
    a, b, residual = random((13, 30)), random((30, 19)), LAYOUTS[layout](random((13, 19), dtype))
    assert_product(tm.matmul(a, b, residual=residual), a, b, residual=residual)


def in_place(y):
    y += 1
    y *= y
    return y


GATE, MASK = random((3, 40), seed=5), random((40,), "bool")
FUNCTIONS = {
    "clip": lambda y: np.clip(y, -1, 2) * GATE + y.clip(min=0),
    "reflected": lambda y: 1 - GATE / (2 + abs(y)) - np.float32(3) * -y,
    "elementary": lambda y: np.log(1 + np.exp(y)) + np.sqrt(np.abs(y)) * np.tanh(y),
    "where": lambda y: np.where((y > 0) & ~(y >= 2) | MASK, y, 0.1 * y),
    "bools": lambda y: ((y > 0) + (y > 1)) * 2.0 + (y != y) + ((y < 1) ^ (y <= GATE)),
    "extremes": lambda y: np.maximum(np.minimum(y, GATE), -0.5),
    "powers": lambda y: y**2 + (y + 20) ** -3 + abs(y) ** 1.5 + 2**y,
    "waves": lambda y: np.sin(y) + np.cos(3 * y) + np.log1p(abs(y)),
    "steps": lambda y: np.sign(y) + np.floor(y) + np.rint(y) + y % 1.5 + 2 % (y + 20),
    "in place": in_place,
    "an earlier value": lambda y: [y + 1, y + 2][0],
    "no use of the result": lambda y: GATE,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_traced_functions_do_as_numpy_does(isa, name):
    a, b = random((3, 4)), random((4, 40))
    expected = FUNCTIONS[name](wide(tm.matmul(a, b, bias=0.25)))
    result = tm.matmul(a, b, bias=0.25, epilogue=FUNCTIONS[name])
    np.testing.assert_allclose(result, expected, rtol=3e-6, atol=3e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        *(np.exp, np.expm1, np.log, np.sqrt, np.tanh, np.isnan),
        *(lambda y: np.minimum(0, y), lambda y: np.maximum(y, math.nan), lambda y: y**3),
    ],
)
def test_elementary_functions_to_the_last_places(isa, function, dtype):
    info = np.finfo(dtype)
    sizes = np.exp(np.linspace(math.log(info.smallest_subnormal), math.log(info.max) - 1e-3, 999))
    edge = np.linspace(0, 1.2 * math.log(info.max), 3001)
    x = np.concatenate([sizes, edge, -edge[1:], -sizes, [np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = function(wide(x)).astype(dtype)
    bounds = {"rtol": 4 * info.eps, "atol": 2 * info.smallest_subnormal}
    np.testing.assert_allclose(applied(x, epilogue=function), expected, **bounds)


def test_power_of_special_values():
    values = np.array([0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan])
    x, p = (grid.ravel() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(applied(x, epilogue=lambda y: y**p), x**p, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_powers_are_exact(dtype):
    x = np.arange(1, 100, dtype=dtype)
    np.testing.assert_array_equal(applied(x, epilogue=lambda y: y**3.0), x * x * x)
    np.testing.assert_array_equal(applied(x * x, epilogue=lambda y: y ** np.float32(0.5)), x)
    near_one = np.array([1.0001], dtype)
    result = applied(near_one, epilogue=lambda y: y**100_000)
    np.testing.assert_allclose(result, wide(near_one) ** 100_000, rtol=20 * np.finfo(dtype).eps)


def test_closed_over_values_count_and_compile_nothing():
    a, b, gate = random((3, 4)), random((4, 5)), np.ones(5, "f")
    compiled = set()
    for factor, power in ((2.5, 2), (-1.0, 3), (0.0, 1)):
        gate += 1
        result = tm.matmul(a, b, epilogue=lambda y: y**power * factor * gate)  # noqa: B023
        np.testing.assert_allclose(result, (a @ b) ** power * factor * gate, rtol=1e-4)
        compiled.add(kernels.address.cache_info().misses)
    assert len(compiled) == 1


def test_a_repeated_call_sees_each_new_scalar():
    a = np.eye(2, dtype="f")
    assert [tm.matmul(a, a, scale=s)[0, 0] for s in (2.0, 3.0, 4, 5, True)] == [2, 3, 4, 5, 1]


def test_a_comparison_can_be_stored_as_bool():
    a, b = random((3, 4)), random((4, 5))
    result = tm.matmul(a, b, epilogue=lambda y: y > 0, out_dtype=bool)
    np.testing.assert_array_equal(result, a @ b > 0, strict=True)


def endless(y):
    while True:
        y = -y


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda y: y if y > 0 else 0, TypeError, "branch"),
        (lambda y: max(y, 0), TypeError, "branch"),
        (lambda y: math.exp(y), TypeError, "as an array or a number"),
        (lambda y: y[0], TypeError, "as an array or a number"),
        (lambda y: y.sum(), TypeError, "attribute 'sum'"),
        (lambda y: np.clip(y, 0, 1, out=y), TypeError, "numpy.clip"),
        (np.tan, TypeError, "numpy.tan"),
        (np.sum, TypeError, "numpy.sum"),
        (np.add.reduce, TypeError, "numpy.add"),
        (lambda y: y & y, TypeError, "bitwise_and"),
        (lambda y: y * 1j, TypeError, "complex"),
        (lambda y: None, TypeError, "returned None"),
        (lambda y: y + np.ones(7), ValueError, "does not broadcast"),
        (lambda y: sum([y] + [1.0] * 100), ValueError, "more than 64"),
        (endless, ValueError, "more than 512"),
        ("relu", TypeError, "must be a function"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, error, message):
    with pytest.raises(error, match=f"epilogue.*{message}"):
        tm.matmul(np.ones((2, 2)), np.ones((2, 2)), epilogue=function)


def test_a_symbol_kept_from_another_call_is_refused():
    kept, a = [], np.ones((2, 2))
    tm.matmul(a, a, epilogue=lambda y: kept.append(y) or y)
    with pytest.raises(TypeError, match="another call"):
        tm.matmul(a, a, epilogue=lambda y: y + kept[0])
