"""Sessions: sizes that change, shapes that depend on data, fallbacks, feeds and options."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import agreeing, model, normal, peer, session, steps
from reference import python

from tilemul.graph import executable
from tilemul.onnx import InferenceSession, SessionOptions, running, stages


@pytest.fixture
def translations(monkeypatch):
    made, stage = [], running.Stage
    monkeypatch.setattr(running, "Stage", lambda *x: made.append(1) or stage(*x))
    return made


def layers(**options):
    text = """(int64[batch, tokens] ids) => (float[batch, tokens, 8] y) {
        x = Gather(table, ids)
        ["/first/MatMul"] h = MatMul(x, w)
        g = Relu(h)
        turned = Transpose(v)
        ["/second/MatMul"] y = MatMul(g, turned)
    }"""
    proto = model(text, table=normal(10, 64), w=normal(64, 32), v=normal(8, 32))
    return InferenceSession(proto.SerializeToString(), **options)


def test_one_translation_serves_every_size(translations):
    text = """(float[batch, tokens, 12] x) => (float[batch, 3, n] y) {
        lead = Shape<end=2>(x)
        split = Concat<axis=0>(lead, heads)
        by_head = Reshape(x, split)
        tokens = Gather(lead, one)
        places = Range(zero, tokens, one)
        real = Cast<to=1>(places)
        turned = Transpose<perm=[0, 2, 3, 1]>(by_head)
        moved = Add(turned, real)
        y = Reshape(moved, flat)
    }"""
    proto = model(text, heads=[-1, 4], zero=0, one=1, flat=[0, 3, -1])
    sizes = [(1, 5), (2, 2), (1, 1), (7, 40), (3, 1)]
    assert not agreeing(proto, [{"x": normal(*x, 12)} for x in sizes]).summary().fallbacks
    assert len(translations) == 1


def test_a_stage_is_planned_again_only_for_sizes_that_it_uses(monkeypatch):
    text = """(float[n] x) => (float[1, ?] y) {
        places = NonZero(x)
        y = Cast<to=1>(places)
    }"""
    made, plan = [], stages.Plan
    monkeypatch.setattr(stages, "Plan", lambda *x: made.append(1) or plan(*x))
    signals = [0, 1, 1], [1, 0, 0, 1], [1, 1, 1, 0], [1, 1, 0, 0, 0]
    agreeing(model(text), [{"x": np.float32(x)} for x in signals])
    assert len(made) == 2


def test_sizes_may_pass_through_int32_and_into_a_fallback(translations):
    text = """(float[n] x) => (float[?, 2] y, int32 bits) {
        shape = Shape(x)
        narrow = Cast<to=6>(shape)
        half = Div(narrow, two)
        bits = ReduceProd<keepdims=0>(half)
        both = Concat<axis=0>(half, two)
        sizes = Cast<to=7>(both)
        y = Reshape(x, sizes)
    }"""
    agreeing(model(text, two=np.int32([2])), [{"x": normal(n)} for n in (6, 2, 10)])
    assert len(translations) == 2


def test_sizes_that_were_equal_or_one_may_stop_being_so():
    proto = model("(float[a, b] x, float[c, d] y) => (float[e, f] z) { z = Sub(x, y) }")
    pairs = [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1), (2, 2)]
    feeds = [
        {"x": normal(a, b), "y": normal(c, d, seed=1)}
        for (a, c), (b, d) in itertools.product(pairs, repeat=2)
    ]
    ours = agreeing(proto, feeds)
    with pytest.raises(ValueError, match=r"'Sub'.*'x' \(2, 3\), 'y' \(3, 3\).*broadcast"):
        ours.run(None, {"x": normal(2, 3), "y": normal(3, 3)})


def test_slices_follow_their_bounds_and_their_tensor():
    text = """(int64[n] x, int64[1] start, int64[1] end, int64[1] step) => (int64[m] y) {
        y = Slice(x, start, end, axes, step)
    }"""
    ends = [-(2**63), -9, -2, 0, 1, 3, 9, 2**62]
    feeds = [
        {"x": np.arange(n), "start": np.array([a]), "end": np.array([b]), "step": np.array([c])}
        for c, n, a, b in itertools.product([1, -2], [1, 4], ends, ends)
    ]
    agreeing(model(text, axes=[0]), feeds)


@pytest.mark.parametrize("kind", [7, 1])  # int64 and float32
def test_a_length_that_is_computed_from_data(kind, translations):
    text = f"""(float[n] x) => (float[m] y) {{
        total = ReduceSum<keepdims=0>(x)
        whole = Ceil(total)
        length = Cast<to={kind}>(whole)
        places = Range(zero, length, one)
        real = Cast<to=1>(places)
        y = Mul(real, total)
    }}"""
    zero, one = np.array([0, 1], "i8" if kind == 7 else "f4")
    feeds = [{"x": np.float32(x)} for x in ([1.5, 2], [7, 2], [1, 1, 30], [1.5, 2])]
    assert not agreeing(model(text, zero=zero, one=one), feeds).summary().fallbacks
    assert len(translations) == 2


def test_fallbacks_lie_between_native_stages_and_are_named():
    text = """(float[n, 4] x) => (float[n, 4] y, float[m] found) {
        doubled = Add(x, x)
        is_large = Greater(doubled, one)
        places = NonZero(is_large)
        points = Transpose(places)
        found = GatherND(doubled, points)
        roots = Sqrt(found)
        y = ScatterND(x, points, roots)
    }"""
    proto = model(text, one=np.float32(1))
    feeds = [
        {"x": x} for x in (normal(4, 4), normal(4, 4, seed=1), -abs(normal(2, 4)), normal(9, 4))
    ]
    summary = agreeing(proto, feeds).summary()
    assert summary.fallbacks == {"NonZero": 1}
    assert "NonZero" in str(summary)


@pytest.mark.parametrize("condition", ['""', "yes"])
def test_a_loop_reads_outer_values_and_stacks_its_rows(condition):
    text = f"""(float[2, 3] x, int64 turns) => (float[2, 3] last, float[n, 2, 3] rows) {{
        half = Sigmoid(x)
        last, rows = Loop(turns, {condition}, x) <
            body = turn (int64 i, bool going, float[2, 3] sum) => (
                bool again, float[2, 3] next, float[2, 3] row
            ) {{
                again = Identity(going)
                next = Add(sum, half)
                row = Neg(next)
            }}
        >
    }}"""
    feeds = [{"x": normal(2, 3), "turns": np.array(n)} for n in (3, 1, 0)]
    assert agreeing(model(text, yes=True), feeds).summary().fallbacks == {"Loop": 1}


def test_a_functions_body_runs_natively():
    text = """(float[n] x) => (float[n] y) { y = own.Leak<slope=0.25>(x) }
    <domain: "own", opset_import: ["": 21]>
    Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    assert not agreeing(model(text), [{"x": normal(5)}]).summary().fallbacks


def test_outputs_belong_to_the_caller():
    text = """(float[3] x) => (float[3] same, float[3] fixed, float[3] y, float[3] again) {
        same = Identity(x)
        fixed = Identity(c)
        y = Neg(x)
        again = Identity(y)
    }"""
    ours, x = session(text, c=np.float32([1, 2, 3])), normal(3)
    results = [x, *ours.run(None, {"x": x}), *ours.run(None, {"x": x})]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(results, 2))
    assert all(x.flags.writeable for x in results)
    assert ours.run(["y", "fixed"], {"x": x})[1].tolist() == [1, 2, 3]


def test_any_layout_of_a_feed_gives_the_same_result():
    ours, ids = layers(), np.arange(12).reshape(3, 4) % 10
    (expected,) = ours.run(None, {"ids": ids})
    crooked = np.frombuffer(b"\0" + ids.tobytes(), "i8", offset=1).reshape(3, 4)
    backwards = ids[::-1].copy()[::-1]
    for same in (np.asfortranarray(ids), ids.astype(">i8"), crooked, backwards, ids.tolist()):
        np.testing.assert_array_equal(ours.run(None, {"ids": same})[0], expected)
    assert ours.run(None, {"ids": ids[:0]})[0].shape == (0, 4, 8)


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (None, {}, ValueError, "lacks the input 'ids'"),
        (None, {"ids": [[1]], "mask": [1]}, ValueError, "no input 'mask'"),
        (["z"], {"ids": [[1]]}, ValueError, "no output 'z'"),
        (None, {"ids": np.ones((1, 1), "i4")}, TypeError, "'ids' is int32.*int64"),
        (None, {"ids": [[1.5]]}, TypeError, "'ids' is float64"),
        (None, {"ids": [[1], [1, 2]]}, ValueError, "'ids'"),
        (None, {"ids": None}, TypeError, "'ids'"),
        (None, {"ids": np.ma.masked_equal([[1, 2]], 2)}, TypeError, "ids"),
        (None, {"ids": [1]}, ValueError, r"'ids' has shape \(1,\)"),
        (None, {"ids": [[10]]}, IndexError, "'ids' is out of range"),
        (None, {"ids": [[-11]]}, IndexError, "'ids' is out of range"),
        (None, {"ids": [[-(2**63)]]}, IndexError, "'ids' is out of range"),
    ],
)
def test_a_wrong_feed_is_named_and_the_next_call_works(names, feed, error, message):
    ours = layers()
    with pytest.raises(error, match=message):
        ours.run(names, feed)
    last, first = ours.run(None, {"ids": [[9, -1]]})[0][0]
    np.testing.assert_array_equal(first, last)


def test_it_describes_itself_as_onnx_runtime_does():
    proto = model("(float[n, 3, ?] x, seq(int64[2]) s) => (float[n, 3, ?] y) { y = Neg(x) }")
    proto.metadata_props.add(key="rate", value="22050")
    ours, theirs = (kind(proto.SerializeToString()) for kind in (InferenceSession, peer))
    for x, y in zip(ours.get_inputs(), theirs.get_inputs(), strict=True):
        assert (x.name, x.type, x.shape or []) == (y.name, y.type, y.shape)
    assert [x.name for x in ours.get_outputs()] == ["y"]
    assert ours.get_modelmeta().custom_metadata_map == {"rate": "22050"}


def test_weights_are_quantised_as_they_load():
    feed = {"ids": np.arange(10)[None]}
    (exact,) = layers().run(None, feed)
    ours = layers(weights="int8", precision="int8", sess_options=SessionOptions(1))
    assert 1e-4 < np.linalg.norm(ours.run(None, feed)[0] - exact) / np.linalg.norm(exact) < 0.03
    assert ours.summary().swapped == {"/first/MatMul": "int8", "/second/MatMul": "int8"}
    assert list(ours.summary().left) == ["x"]
    assert ours.summary().covered == pytest.approx(2304 / 2944)
    for options in ({"weights": {"/second": "int4"}}, {"weights": "int4", "skip": ["/first"]}):
        assert list(layers(**options).summary().swapped.values()) == ["float32", "int4"]
    with pytest.raises(ValueError, match="skip names '/fir'"):
        layers(skip=["/fir"])
    with pytest.raises(ValueError, match="int3"):
        layers(weights="int3")


def test_threads_share_a_session():
    def total(session, n):
        return session.run(None, {"ids": np.arange(2 * n).reshape(2, n) % 10})[0].sum()

    shared, alone, sizes = layers(), layers(), [*range(1, 4)] * 8
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(total, [shared] * len(sizes), sizes))
    assert found == [total(alone, n) for n in sizes]


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ("strides=[4], pads=[2, 2]", (4, 3, 8)),
        ("strides=[3], pads=[4, 0], output_padding=[2], dilations=[2], group=2", (4, 3, 3)),
        ("strides=[3], group=4", (4, 1, 2)),
        ("strides=[2, 3], pads=[1, 0, 0, 2], group=2", (4, 2, 3, 4)),
        ('strides=[2, 2], auto_pad="SAME_LOWER"', (4, 2, 3, 3)),
    ],
)
def test_transposed_convolution(settings, filters, is_constant):
    axes = ", ".join("?" * len(filters))
    inputs = f"float[{axes}] x" + ("" if is_constant else f", float[{axes}] w")
    text = f"({inputs}) => (float[{axes}] y) {{ y = ConvTranspose<{settings}>(x, w, b) }}"
    groups, w = int(settings.partition("group=")[2] or 1), {"w": normal(*filters)}
    proto = model(text, b=normal(groups * filters[1]), **(w if is_constant else {}))
    shapes = [(batch, 4, *[side] * (len(filters) - 2)) for batch, side in ((1, 5), (2, 2))]
    feeds = [{"x": normal(*shape), **({} if is_constant else w)} for shape in shapes]
    summary = agreeing(proto, feeds).summary()
    assert (summary.fallbacks, len(summary.swapped)) == ({}, is_constant)


def test_windows_and_resizing_follow_each_size():
    text = """(float[1, 2, h, w] x) => (float[1, 2, ?, ?] y) {
        padded = Pad(x, pads)
        found = Conv<strides=[2, 1], auto_pad="SAME_UPPER">(padded, filters)
        pooled = AveragePool<kernel_shape=[2, 3], strides=[2, 2], pads=[1, 1, 0, 1], ceil_mode=1>(
            found
        )
        y = Resize<mode="linear">(pooled, "", scales)
    }"""
    pads, scales = [0, 0, 1, 0, 0, 0, 2, 1], np.float32([1, 1, 2, 1.5])
    proto = model(text, pads=pads, filters=normal(2, 2, 3, 3), scales=scales)
    feeds = [{"x": normal(1, 2, h, w)} for h, w in ((6, 6), (7, 6), (8, 11), (3, 2), (9, 9))]
    ours = agreeing(proto, feeds)
    assert not ours.summary().fallbacks
    assert "conv2d" in [x.operation for x in steps(ours, feeds[0])]


@pytest.mark.parametrize("places", ["asymmetric", "half_pixel"])
def test_a_scale_that_float32_rounds_resizes_as_was_meant(places):
    text = f"""(float[n] x, float[1] scales) => (float[?] y) {{
        y = Resize<coordinate_transformation_mode="{places}", nearest_mode="floor">(x, "", scales)
    }}"""
    x = np.arange(30, dtype="f")
    agreeing(model(text), [{"x": x, "scales": np.float32([s])} for s in (0.7, 1.1, 1.3, 1 / 3)])


@pytest.mark.parametrize(
    "step",
    [
        *("Softmax(x)", "LogSoftmax<axis=0>(x)", "Hardmax<axis=-2>(x)"),
        "BatchNormalization(x, each, each, each, each)",
        "Slice(x, before, before, images, back)",
        "ConvTranspose<group=2>(x, filters, each)",
        'MaxPool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)',
        "AveragePool<kernel_shape=[3, 2], strides=[3, 1], pads=[0, 0, 0, 1], ceil_mode=1>(x)",
        "RoiAlign<output_height=2, output_width=2>(x, boxes, images)",
    ],
)
@pytest.mark.parametrize("opset", [11, 16])
def test_what_the_reference_gets_wrong_is_mended_within_a_loop_too(step, opset):
    text = f"""(bool test, float[2, 4, 4, 6] x) => (float[1, ?, ?, ?, ?] y) {{
        y = Loop(once, test) <body = a (int64 i, bool go) => (bool on, float[?, ?, ?, ?] t) {{
            on = Identity(go)
            t = {step}
        }}>
    }}"""
    constants = {"each": abs(normal(4)), "filters": normal(4, 2, 2, 2), "images": [1]}
    constants |= {"before": [-9], "back": [-1], "once": 1}
    proto = model(text, opset, boxes=np.float32([[0.5, 1, 4, 3]]), **constants)
    agreeing(proto, [{"test": np.array(True), "x": normal(2, 4, 4, 6)}])


def test_branches_run_natively_and_only_if_they_are_taken(translations):
    """Both have a `t`, the inner test depends on a size, and one branch suits only some sizes."""
    text = """(bool[1] test, float[n, 8] x) => (float[?, ?] y, float[?, ?] z) {
        y, same = If(test) <
            then_branch = a () => (float[?, ?] t, float[?, ?] u) { t = MatMul(x, w) u = Neg(w) },
            else_branch = b () => (float[?, ?] t, float[?, ?] u) <int64 count = {16}> {
                size = Size(x)
                fits = Equal(size, count)
                u = Tan(x)
                t = If(fits) <
                    then_branch = c () => (float[?, ?] v) { v = Reshape(u, square) },
                    else_branch = d () => (float[?, ?] v) { v = Neg(u) }>
            }>
        z = Abs(same)
    }"""
    proto = model(text, w=normal(8, 40), square=[4, 4])
    cases = [(True, 3), (False, 3), (False, 2)]
    feeds = [{"test": np.array([test]), "x": normal(n, 8)} for test, n in cases]
    ours, made = agreeing(proto, feeds + feeds[::-1]), len(translations)
    assert (ours.summary().fallbacks, ours.summary().swapped) == ({"Tan": 1}, {"t": "float32"})
    for test in (True, False):
        ours.run(None, {"test": np.array([test]), "x": normal(9, 8)})
    assert len(translations) == made


def test_a_branch_may_depend_on_the_data():
    text = """(float[3] x) => (float[3] y) {
        total = ReduceSum<keepdims=0>(x)
        test = Less(total, zero)
        y = If(test) <then_branch = a () => (float[3] t) { t = Neg(x) },
            else_branch = b () => (float[3] t) { t = Exp(x) }>
    }"""
    feeds = [{"x": np.float32([1, 2, last])} for last in (3, -9, 0, -4)]
    assert not agreeing(model(text, zero=np.float32(0)), feeds).summary().fallbacks


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_scattering_checks_each_index(depth):
    text = "(float[3, 4, 5] x, int64[n, 1, k] at, float[] new) => (float[3, 4, 5] y) {"
    proto = model(text + "y = ScatterND(x, at, new) }")
    at = np.int64([[[0, -1, 2]], [[-1, 0, -5]], [[1, 3, 4]]])[..., :depth]
    x, new = normal(3, 4, 5), normal(3, 1, *(3, 4, 5)[depth:], seed=1)
    ours = agreeing(proto, [{"x": x, "at": at[:n], "new": new[:n]} for n in (3, 1, 0)], 0)
    assert not ours.summary().fallbacks
    at[0, 0, -1] = 2 + depth
    with pytest.raises(IndexError, match="'at'"):
        ours.run(None, {"x": x, "at": at, "new": new})


@pytest.mark.parametrize(("axes", "onesided"), [((2, 50), 1), ((2, 50, 1), 0)])
def test_a_short_time_fourier_transform(axes, onesided):
    text = f"""(float{list(axes)} x) => (float[2, ?, ?, 2] y) {{
        y = STFT<onesided={onesided}>(x, step, window, length)
    }}"""
    proto = model(text, step=3, window=normal(20), length=20)
    assert not agreeing(proto, [{"x": normal(*axes)}]).summary().fallbacks


def test_a_quiet_bin_of_a_fourier_transform_has_a_phase():
    text = "(float[n, 20] x) => (float[n, 1, 11, 2] y) { y = STFT(x, step, window) }"
    ours = session(text, step=5, window=np.hanning(21)[:20].astype("f"))
    x = normal(2000, 1) + np.linspace(0, 1e-3, 2000, dtype="f")[:, None] * np.arange(20, dtype="f")
    for signal in (x, x[:, :1].repeat(20, 1)):
        assert ours.run(None, {"x": signal})[0].any(-1).all()


@pytest.mark.parametrize("labels", ["int64s=[7, 8, 9]", 'strings=["a", "b", "c"]'])
def test_a_classifier_of_scikit_learns(labels):
    text = f"""(float[n, 3] x) => (int64[?, ?] best, float[] odds) {{
        scaled = ai.onnx.ml.Scaler<offset=[1.0, 2.0, 3.0], scale=[2.0, 1.0, 0.5]>(x)
        place = ArgMax<axis=1>(scaled)
        best = ai.onnx.ml.ArrayFeatureExtractor(classes, place)
        odds = ai.onnx.ml.ZipMap<classlabels_{labels}>(scaled)
    }}"""
    proto = model(text, classes=[7, 8, 9])
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    proto.graph.output[1].ClearField("type")
    source, feed = proto.SerializeToString(), {"x": normal(5, 3) * 4}
    (best, odds), expected = InferenceSession(source).run(None, feed), peer(source).run(None, feed)
    assert (best.tolist(), odds) == (expected[0].tolist(), expected[1])


@pytest.mark.parametrize(
    "step",
    [
        *("Gelu(x)", "FastGelu(x)", "FastGelu(x, b)", "BiasGelu(x, b)", "QuickGelu(x)"),
        *("FusedMatMul<transA=1, alpha=0.5>(x, x)", "FusedMatMul<transB=1>(x, w)"),
        "SkipLayerNormalization(x, z, g)",
        "SkipLayerNormalization<epsilon=0.1>(x, z, g, b, g)",
        "SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, g, b)",
        "SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
    ],
)
def test_microsofts_operators(step):
    outputs = 'y, "", "", z2' if step.startswith("Skip") else "z2 = Neg(z) y"
    domain = "com.microsoft." * (not step.startswith("Simplified"))
    text = f"""(float[2, 3, 8] x, float[2, 3, 8] z) => (float[?, ?, ?] y, float[2, 3, 8] z2) {{
        {outputs} = {domain}{step}
    }}"""
    proto = model(text, g=normal(8), b=normal(8, seed=1), w=normal(5, 8))
    feed = {"x": normal(2, 3, 8), "z": normal(2, 3, 8, seed=1)}
    assert not agreeing(proto, [feed]).summary().fallbacks


def test_a_transposed_matrix_times_a_vector():
    """Against NumPy, since ONNX Runtime gets this wrong."""
    text = """(float[4, 3] a, float[4] b) => (float[3] y) {
        y = com.microsoft.FusedMatMul<transA=1, transB=1>(a, b)
    }"""
    a, b = normal(4, 3), normal(4)
    np.testing.assert_allclose(session(text).run(None, {"a": a, "b": b})[0], a.T @ b, atol=1e-5)


def test_a_product_that_nothing_reads_shares_no_memory_with_its_neighbour(monkeypatch):
    """The two run as one step, so their threads would race."""
    text = """(float[3, 8] x) => (float[3, 8] y) {
        unread = MatMul(x, v)
        read = MatMul(x, w)
        nothing = Slice(unread, zero, zero, one)
        both = Concat<axis=1>(nothing, read)
        y = Relu(both)
    }"""
    buffers, place = [], executable.place
    monkeypatch.setattr(executable, "place", lambda x: buffers.extend(x) or place(x))
    proto = model(text, v=normal(8, 8), w=normal(8, 8, seed=1), zero=[0], one=[1])
    agreeing(proto, [{"x": normal(3, 8)}])
    unread, read, *_ = buffers
    assert abs(read.offset - unread.offset) >= unread.size


@pytest.mark.parametrize(
    ("step", "opset", "scale"), [("Resize", 10, 0.6), ('Upsample<mode="linear">', 9, 1.5)]
)
def test_old_opsets_resize_too(step, opset, scale):
    text = f"(float[2, 10] x) => (float[2, ?] y) {{ y = {step}(x, scales) }}"
    agreeing(model(text, opset, scales=np.float32([1, scale])), [{"x": normal(2, 10)}])


def test_a_log_probability_near_zero_keeps_its_digits():
    x = np.float32([[0, -18, -18], [5, 5, 1], [2, -np.inf, -30]])
    ours = session("(float[3, 3] x) => (float[3, 3] y) { y = LogSoftmax(x) }")
    shifted = x.astype(float) - x.max(1, keepdims=True)
    expected = shifted - np.logaddexp.reduce(shifted, 1, keepdims=True)
    np.testing.assert_allclose(ours.run(None, {"x": x})[0], expected, rtol=1e-5)


def test_squeezing_an_empty_list_of_axes_drops_every_one_of_size_1():
    proto = model("(float[1, 3] x) => (float[?] y) { y = Squeeze(x, none) }", none=np.int64([]))
    agreeing(proto, [{"x": normal(1, 3)}])


@pytest.mark.parametrize("masked", ["Add(scores, bias)", "Where(seen, scores, lowest)"])
def test_attention_that_zeroes_nan_gives_zeros_to_a_query_that_sees_no_key(masked):
    text = f"""(float[1, 2, 5, 8] x) => (float[1, 2, 5, 8] y) {{
        keys = Transpose<perm=[0, 1, 3, 2]>(x)  scores = MatMul(x, keys)  masked = {masked}
        p = Softmax(masked)  is_nan = IsNaN(p)  kept = Where(is_nan, zero, p)  y = MatMul(kept, x)
    }}"""
    seen, zero, lowest = np.tri(5, k=-1, dtype=bool), np.float32(0), np.float32(-np.inf)
    proto = model(text, seen=seen, bias=np.where(seen, zero, lowest), zero=zero, lowest=lowest)
    ours = agreeing(proto, [feed := {"x": normal(1, 2, 5, 8)}])
    assert "attention" in [x.operation for x in steps(ours, feed)]


def test_it_needs_neither_pytorch_nor_onnx_runtime(tmp_path):
    proto = model("(float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype="f"))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    code = f"""
import sys
from tilemul.onnx import InferenceSession
print(InferenceSession({str(tmp_path / "m.onnx")!r}).run(None, {{"x": [[1, 2]]}})[0].tolist())
assert not sys.modules.keys() & {{"torch", "onnxruntime", "sympy", "onnx.reference", "rich"}}
"""
    assert python(code).strip() == "[[1.0, 2.0]]"
