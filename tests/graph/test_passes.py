"""Each pass alone, on graphs that no framework has built."""

import math
import random
from functools import partial

import numpy as np
import pytest

import tilemul as tm
from tilemul.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from tilemul.core.layout import Layout
from tilemul.cpu.runtime.program import workspace
from tilemul.graph import compose, fusion, heads, joining, nodes, passes, sections
from tilemul.graph.executable import Executable
from tilemul.graph.memory import Buffer, place
from tilemul.graph.nodes import elementwise, given, in_order, product, reduce
from tilemul.graph.plan import Plan
from tilemul.graph.views import following, viewed


def floats(*shape):
    return given(shape, FLOAT32)


def steps(outputs):
    free = ("input", "number", "arange", *nodes.VIEWS)
    return [x.operation for x in in_order(outputs) if x.operation not in free]


def test_a_padding_mask_stays_one_row():
    keys = given(("batch", 1, "n"), BOOL)
    queries = nodes.reshape(nodes.arange("n") + 0, ("n", 1))
    mask = elementwise("logical_and", elementwise("greater_equal", queries, 0), keys)
    (folded,) = passes.fold_constants([mask])
    assert (folded.operation, folded.shape, folded.inputs) == ("expand", mask.shape, (keys,))


def test_adding_a_float_zero_is_kept_for_its_sign():
    assert steps(passes.fold_constants([floats(3) * 1 + 0.0])) == ["add"]


def test_repeats_are_shared_and_zeros_keep_their_signs():
    x = floats(3)
    first, second, third = passes.share_repeats([x * 0.0, x * 0.0, x * -0.0])
    assert first is second is not third


def spelled(change=lambda scores: scores, axis=-1):
    q, k, v = floats(2, 4, 5, 8), floats(2, 4, 5, 8), floats(2, 4, 5, 8)
    scores = change(product(q, nodes.transpose(k)))
    weights = reduce("softmax", scores, [axis])
    return product(weights, v), scores, weights


def hidden(scores, fill=-math.inf):
    return elementwise("where", given((5, 5), BOOL), fill, scores)


@pytest.mark.parametrize(
    ("change", "scale"),
    [
        (lambda x: x, 1),
        (lambda x: x / 4 + floats(2, 1, 1, 5), 0.25),
        (lambda x: floats(4, 5, 5) + hidden(x * 3) + floats(5), 3),
    ],
)
def test_attention_is_found(change, scale):
    (found,) = passes.find_attention([spelled(change)[0]])
    assert (found.operation, found.options.settings) == ("attention", (False, 0, scale))


def test_what_only_looks_like_attention_is_left():
    for outputs in (
        spelled()[:2],
        spelled()[::2],
        spelled(axis=-2)[:1],
        spelled(lambda x: (x + floats(5)) * 2)[:1],
        spelled(lambda x: hidden(x, -5.0))[:1],
        spelled(lambda x: elementwise("divide", 2, x))[:1],
    ):
        assert "attention" not in steps(passes.find_attention(outputs))


@pytest.mark.parametrize(
    ("first_query", "window", "settings"),
    [(4, 0, (True, 0)), (4, 3, (True, 3)), (3, 0, (False, 0)), (5, 3, (False, 0))],
)
def test_a_mask_is_causal_only_if_the_last_query_meets_the_last_key(first_query, window, settings):
    keys, queries = nodes.arange(9), nodes.reshape(nodes.arange(5) + first_query, (5, 1))
    mask = elementwise(
        "logical_and", elementwise("less_equal", keys, queries), padding := given((9,), BOOL)
    )
    if window:
        mask = elementwise("logical_and", elementwise("greater", keys, queries - window), mask)
    (found,) = heads.find_causality(
        [nodes.attention(floats(5, 8), floats(9, 8), floats(9, 8), mask, False, 1, None)]
    )
    assert found.options.settings[:2] == settings
    assert found.inputs[3] is (padding if settings[0] else mask)


@pytest.mark.parametrize(("spaced", "is_found"), [((2, 1, 9, 8), True), ((1, 3, 9, 8), False)])
def test_heads_are_shared_only_where_each_is_repeated_in_a_row(spaced, is_found):
    own = given((math.prod(spaced[:2]), 9, 8), FLOAT16)
    keys = nodes.reshape(
        nodes.expand(nodes.reshape(nodes.cast(own, FLOAT32), spaced), (2, 3, 9, 8)), (6, 9, 8)
    )
    (found,) = heads.read_keys_in_place(
        [nodes.attention(floats(6, 1, 8), keys, keys, None, False, 1, None)]
    )
    assert found.inputs[1:] == (own if is_found else keys,) * 2


def test_an_epilogue_ends_where_a_second_value_leaves():
    y = product(floats(3, 4), floats(4, 5)) + floats(5)
    gated = y * elementwise("sigmoid", y) + floats(3, 5)
    assert steps(fusion.fuse_epilogues([gated])) == ["product"]
    assert steps(fusion.fuse_epilogues([gated, y])) == ["product", "sigmoid", "multiply", "add"]
    wider = nodes.cast(y, FLOAT64)
    assert steps(fusion.fuse_epilogues([wider * wider])) == ["product", "cast", "multiply"]


def test_two_products_that_meet_share_no_step():
    x = floats(3, 4)
    total = elementwise("relu", product(x, floats(4, 5)) + product(x, floats(4, 5)))
    assert steps(fusion.fuse_epilogues([total])) == ["product", "product"]


def test_a_norm_is_one_kernel_however_it_is_spelled():
    x = floats(6, 9)
    centred = x - reduce("sum", x, [1]) / 9
    by_moments = reduce("sum", x * x, [1]) / 9 - reduce("max", x, [1])
    for spread in (reduce("sum", centred * centred, [1]), by_moments):
        y = centred / elementwise("sqrt", spread + 1e-5) * floats(9)
        assert steps(fusion.fuse_formulas([y])) == ["formula"]
    crossed = x - reduce("sum", x, [0]) - reduce("sum", x, [1])
    assert steps(fusion.fuse_formulas([crossed])) == ["formula", "formula"]


def test_a_long_chain_is_cut():
    x = floats(4)
    for i in range(3000):
        x = x + i
    fused = in_order(fusion.fuse_formulas([x]))
    assert max(len(node.inputs) for node in fused) < 100


def test_live_buffers_never_meet_and_dead_ones_are_used_again():
    rng = random.Random(0)
    buffers = [Buffer(rng.randrange(1, 5000), i, i + rng.randrange(4)) for i in range(200)]
    assert place(buffers) < 8 * 5000
    for i, x in enumerate(buffers):
        for y in buffers[i + 1 : x.last + 1]:
            assert x.offset + x.size <= y.offset or y.offset + y.size <= x.offset


def test_a_reshape_is_a_view_where_numpy_has_one():
    rng = random.Random(0)
    for _ in range(300):
        x = np.arange(720, dtype="f").reshape(rng.sample([1, 2, 3, 4, 5, 6], 6))
        x = x.transpose(rng.sample(range(6), 6) if rng.random() < 0.5 else range(6))
        shape = rng.choice([(720,), (*x.shape[:2], -1), (-1, 2, 1, 3), (-1, x.shape[-1])])
        expected = x.reshape(shape)
        found = viewed("reshape", Layout(FLOAT32, x.shape, x.strides), expected.shape, None)
        assert bool(found) == np.shares_memory(x, expected)
        if found:
            same = np.lib.stride_tricks.as_strided(x, *found[0][1:3])
            assert (same == expected).all()


def test_a_result_follows_its_largest_input():
    last = Layout.ordered(FLOAT32, (2, 3, 4, 5), (0, 2, 3, 1))
    assert following(FLOAT32, last.shape, Layout.contiguous(FLOAT32, (3, 1, 1)), last) == last


def encoder_parts(rows, chained=False, hands_over=False):
    """A norm and three int8 products of it, with what is needed to join their launches."""
    rng = np.random.default_rng(0)
    packed = [tm.pack(rng.standard_normal((300, 300), "f"), "int8") for _ in range(3)]
    x, weights, outputs = floats(rows, 300), [floats(300, 300) for _ in packed], []
    normed = x - reduce("max", x, [1])
    for w in weights:
        y = product(normed, w, "int8")
        outputs.append(y + outputs[-1] if chained and outputs else y)
    values = rng.standard_normal((rows, 300), "f")
    layout = Layout.contiguous(FLOAT32, values.shape)
    inputs = [layout, *(w._kind for w in packed)]
    lower = partial(Executable([x, *weights], outputs).lowered, int, inputs, [layout] * 3)
    plan, results = Plan(lower, 2), np.empty((3, rows, 300), "f")
    plan.run([values, *(w._storage for w in packed), *results], None)
    alone = [tm.matmul(values - values.max(1)[:, None], w, precision="int8") for w in packed]
    np.testing.assert_array_equal(results, np.cumsum(alone, 0) if chained else alone)
    launches = lower().launches
    joined = joining.hand_over_quantised(plan._isa, 2, launches) if hands_over else {}
    return plan._parts(launches, joined)[0]


@pytest.mark.parametrize("rows", [1, 5, 23, 301])
def test_a_norm_quantises_once_and_changes_no_bit(isa, rows):
    parts = encoder_parts(rows, hands_over=True)
    assert [part.steps[0].arguments.count(workspace()) for part in parts] == [1] * 4


def test_products_of_one_input_are_one_step_unless_one_needs_another():
    assert len(joining.merge_products(encoder_parts(40))) == 2
    assert len(joining.merge_products(encoder_parts(40, chained=True))) == 4


@pytest.mark.parametrize("seed", range(6))
def test_layers_that_are_alike_are_lowered_once_to_the_same_launches(seed, monkeypatch):
    """Their numbers differ, some share weights, and some results leave or are read much later."""
    rng, x = random.Random(seed), floats(5, 16)
    weights, states = [floats(16, 16) for _ in range(3)], [x]
    for _ in range(24):
        normed = states[-1] - reduce("max", states[-1], [1]) * rng.choice([0.0, 0.25, 0.5])
        hidden = elementwise("tanh", product(normed, rng.choice(weights)))
        skipped = rng.choice([states[-1]] * 4 + states[-3:])
        states.append(product(hidden, rng.choice(weights)) * rng.choice([0.25, 0.5]) + skipped)
    outputs, inputs = [*rng.sample(states[1:-1], 2), states[-1]], [x, *weights]
    values = [np.random.default_rng(i).standard_normal(y.shape, "f") for i, y in enumerate(inputs)]
    layouts = [Layout.contiguous(FLOAT32, y.shape) for y in inputs]

    def outcome():
        lower = partial(Executable(inputs, outputs).lowered, int, layouts, layouts[:1] * 3)
        Plan(lower, 2).run([*values, *(results := np.empty((3, 5, 16), "f"))], None)
        homes = [y.home for launch in lower().launches for y in launch.tensors]
        buffers = [(y.first, y.last, y.offset) if type(y) is Buffer else y for y in homes]
        return results.tobytes(), buffers, sum(bool(moves) for _, moves in lower().sections)

    *shared, repeats = outcome()
    monkeypatch.setattr(sections, "cut", lambda order, _: [sections.Section(0, [], order, [])])
    assert repeats > 5
    assert outcome() == (*shared, 0)


def test_a_graph_runs_on_numpy_with_sizes_of_its_own():
    table, ids = floats(10, 4), given(("n", 1), INT64)
    rows = nodes.gather(nodes.transpose(table), ids)
    executable = Executable([table, ids], [reduce("softmax", rows, [1])])
    values = np.random.default_rng(0).standard_normal((10, 4), "f")
    for n in (3, 50):
        chosen, result = np.arange(n)[:, None] % 10, np.empty((n, 4), "f")
        layouts = [Layout(x.dtype, y.shape, y.strides) for x, y in ((table, values), (ids, chosen))]
        out = Layout.contiguous(FLOAT32, result.shape)
        plan = Plan(partial(executable.lowered, {"n": n}.get, layouts, [out]), 2)
        plan.run([values, chosen, result], None)
        weights = np.exp(values[chosen[:, 0]])
        np.testing.assert_allclose(result, weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_attention_is_found_as_exporters_spell_it():
    q, k, v = floats(2, 4, 5, 8), floats(2, 4, 5, 8), floats(2, 4, 5, 8)
    keys = nodes.reshape(nodes.transpose(nodes.reshape(k, (8, 5, 8))), (2, 4, 8, 5))
    weights = reduce("softmax", product(q * 0.5, keys * 0.25), [-1])
    guarded = elementwise("where", elementwise("not_equal", weights, weights), 0, weights)
    (found,) = passes.find_attention(passes.avoid_copies([product(guarded, v)]))
    assert (found.inputs, found.options.settings[-1]) == ((q, k, v), 0.125)
    assert "attention" not in steps(passes.find_attention([product(guarded, v), weights]))


@pytest.mark.parametrize(
    ("root", "half", "dtype", "is_found"),
    [
        (2**0.5, 0.5, FLOAT32, True),
        (1.4142, 0.5, FLOAT32, False),
        (2**0.5, 0.25, FLOAT32, False),
        (float(np.float32(2**0.5)), 0.5, FLOAT64, False),
    ],
)
def test_gelu_is_found_in_any_order(root, half, dtype, is_found):
    step = elementwise("erf", (x := given((3,), dtype)) / root) + 1
    for spelling in (x * step * half, x * half * step, x * (step * half)):
        assert (steps(passes.find_gelu([spelling])) == ["gelu"]) == is_found
    assert "gelu" not in steps(passes.find_gelu([given((3,), dtype) * step * half]))


@pytest.mark.parametrize(
    ("axis", "fill", "sides"), [(2, 0, (2, 3)), (2, 1, (1, 1)), (0, 0, (1, 1))]
)
def test_a_convolution_takes_over_only_zeros_around_its_pixels(axis, fill, sides):
    x = compose.padded(floats(1, 2, 6), {axis: (1, 2)}, nodes.number(fill, FLOAT32))
    shape = x.shape[0], 2, x.shape[2]
    y = nodes.convolution(x, floats(2, 2, 3), shape, None, (1,), ((1, 1),), (1,), 1)
    (found,) = passes.avoid_copies([y])
    assert (found.options.settings[1], found.inputs[0] is x) == ((sides,), sides == (1, 1))
