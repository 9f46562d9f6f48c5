"""Files that are damaged, or were made to do harm."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import model, normal, session

from tilemul.onnx import InferenceSession, reading

LAYER = "(float[n, 40] x) => (float[n, 8] y) { y = MatMul(x, w) }"
FEED = {"x": normal(2, 40)}


def opened(proto):
    return InferenceSession(proto.SerializeToString())


@pytest.fixture
def split(tmp_path):
    """Saves a model whose weights are in w.bin, with some of what it says about them changed."""
    (folder := tmp_path / "model").mkdir()
    for place in (folder, tmp_path):
        (place / "w.bin").write_bytes(normal(40, 8).tobytes())

    def save(**entries):
        w = onnx.TensorProto(dims=[40, 8], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
        for key, value in ({"location": "w.bin"} | entries).items():
            w.external_data.add(key=key, value=str(value))
        (folder / "m.onnx").write_bytes(model(LAYER, w=w).SerializeToString())
        return folder / "m.onnx"

    return save


def test_external_data_is_read_from_the_models_folder(split, tmp_path):
    (expected,), path = session(LAYER, w=normal(40, 8)).run(None, FEED), split()
    (links := tmp_path / "snapshot").mkdir()  # as in Hugging Face's cache
    for name in ("m.onnx", "w.bin"):
        (links / name).symlink_to(path.with_name(name))
    for source in (path, str(path), links / "m.onnx"):
        np.testing.assert_array_equal(InferenceSession(source).run(None, FEED)[0], expected)
    with pytest.raises(ValueError, match="opened by its path"):
        InferenceSession(path.read_bytes())


def test_external_data_stays_within_its_folder_and_its_file(split, tmp_path):
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "w.bin")
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    outside = ["../w.bin", tmp_path / "w.bin", "link.bin", "up/w.bin", "", "absent.bin", "a\0"]
    ranges = [
        {"offset": -1},
        {"offset": 4},
        {"offset": 10**30},
        {"length": 10**12},
        {"length": "x"},
    ]
    for entries in (*({"location": x} for x in outside), *ranges):
        with pytest.raises(ValueError, match=r"m\.onnx.*the tensor 'w'"):
            InferenceSession(split(**entries))


def test_tensors_may_share_external_data_only_so_often(split, monkeypatch):
    monkeypatch.setattr(reading, "_SPARE_BYTES", 0)
    proto = onnx.load(path := split(), load_external_data=False)
    for i in range(4):
        InferenceSession(path)
        proto.graph.initializer.append(proto.graph.initializer[0])
        proto.graph.initializer[-1].name = f"w{i}"
        path.write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match=r"m\.onnx.*over 4 times"):
        InferenceSession(path)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    proto = model(LAYER, w=normal(40, 8))
    del proto.opset_import[1:]
    whole, path = proto.SerializeToString(), tmp_path / "cut.onnx"
    for length in (*range(0, len(whole), 37), *range(len(whole) - 12, len(whole))):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut\.onnx"):
            InferenceSession(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        InferenceSession(tmp_path / "absent.onnx")


@pytest.mark.parametrize("dims", [[40, 9], [-1, 8], [1 << 40, 1 << 40]])
def test_a_tensors_shape_must_fit_its_bytes(dims):
    proto = model(LAYER, w=normal(40, 8))
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match="the tensor 'w'"):
        opened(proto)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = Frobnicate(x)", NotImplementedError, "'Frobnicate'"),
        ("y = com.microsoft.MoE(x, x)", NotImplementedError, "'com.microsoft.MoE'"),
        (
            "y = If(x) <then_branch = a () => (float t) { t = Frobnicate(x) },"
            " else_branch = b () => (float e) { e = Neg(x) }>",
            NotImplementedError,
            "'Frobnicate'",
        ),
        ("z, y = com.microsoft.Gelu(x)", NotImplementedError, "the output 'y'"),
        ("y = Neg(z)", ValueError, "nothing gives the value 'z'"),
        ("z = Neg(y) y = Neg(z)", ValueError, "its own result"),
        ("y = Neg(x) y = Abs(x)", ValueError, "two values have the name 'y'"),
        ("y = Add(x)", ValueError, "number of inputs"),
        ('y = Add(x, "")', ValueError, "lacks its input B"),
        ("y = Cast(x)", ValueError, "lacks its attribute 'to'"),
        ("y = Softmax<axis=1.5>(x)", ValueError, "attribute as 'axis'"),
    ],
)
def test_an_unsound_graph_is_refused_when_it_is_opened(body, error, message):
    with pytest.raises(error, match=message):
        session(f"(float[2] x) => (float[2] y) {{ {body} }}")


def test_nodes_may_come_in_any_order():
    ours = session("(float[1] x) => (float[1] y) { y = Neg(z) z = Abs(x) }")
    assert ours.run(None, {"x": [-2]})[0] == [-2]


@pytest.mark.parametrize(
    ("body", "c"),
    [
        ("Reshape(x, c)", [5, -1]),
        ("Reshape(x, c)", [-1, -1]),
        ("Expand(x, c)", [1 << 40, 1 << 40, 2, 4]),
        ("Expand(x, c)", [3, 4]),
        ("Tile(x, c)", [-1, 1]),
        ("Unsqueeze(x, c)", [*range(40)]),
        ("Squeeze(x, c)", [0]),
        ("Transpose<perm=[0, 0]>(x)", 0),
        ("Concat<axis=0>(x, c)", normal(2, 5)),
        ("Concat<axis=1>(x, c)", normal(2)),
        ("Add(x, c)", np.float64(1)),
        ("Gather(x, c)", 2),
        ("Gather(x, c)", [0, 1 << 40]),
        ("GatherElements(x, c)", [[0] * 5]),
        ("GatherND(x, c)", [[0, 0, 0]]),
        ("MatMul(x, c)", normal(5, 2)),
        ("Conv(x, c)", normal(1, 4, 1)),
        ("LayerNormalization(x, c)", normal(5)),
        ("Pad(x, c)", [1, 1]),
        ("Slice(x, c, c, c, c)", [0]),
        ("ScatterND(x, c, x)", [[0], [2]]),
    ],
)
def test_shapes_and_indices_are_checked(body, c):
    ours = session(f"(float[2, 4] x) => (float[?, ?] y) {{ y = {body} }}", c=c)
    with pytest.raises((ValueError, IndexError), match="'y'"):
        ours.run(None, {"x": normal(2, 4)})


def test_an_integer_divided_by_zero_does_not_stop_the_process():
    ours = session("(int64[2] x, int64[2] d) => (int64[2] y) { y = Div(x, d) }")
    with contextlib.suppress(ValueError):
        ours.run(None, {"x": [1, -(2**63)], "d": [0, -1]})
    assert ours.run(None, {"x": [7, -7], "d": [2, 2]})[0].tolist() == [3, -3]


def calling(count, calls):
    """Functions that each call the next so many times. The last calls the first if `calls` is 0."""
    text = "(float[2] x) => (float[2] y) { y = own.F0(x) }"
    for i in range(count):
        inner = f"own.F{(i + 1) % count}" if i + 1 < count or not calls else "Neg"
        body = " ".join(f"v{j + 1} = {inner}(v{j})" for j in range(calls or 1))
        header = '<domain: "own", opset_import: ["": 21, "own": 1]>'
        text += f"\n{header} F{i}(v0) => (v{calls or 1}) {{ {body} }}"
    return model(text)


@pytest.mark.parametrize(
    ("count", "calls", "message"), [(20, 10, "nodes"), (2, 0, "nest"), (40, 1, "nest")]
)
def test_functions_are_counted_before_they_are_expanded(count, calls, message):
    assert opened(calling(3, 3)).run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
    with pytest.raises(ValueError, match=message):
        opened(calling(count, calls))


@pytest.mark.parametrize("is_passed", [False, True])
def test_functions_are_weighed_before_they_are_expanded(is_passed):
    proto, large = calling(6, 6), onnx.numpy_helper.from_array(np.zeros(1 << 20, "f"))
    if is_passed:
        proto.graph.node[0].attribute.append(helper.make_attribute("value", large))
    else:
        proto.functions[-1].node.append(helper.make_node("Constant", [], ["c"], value=large))
    with pytest.raises(ValueError, match="expand to 2 GB"):
        opened(proto)


def test_a_graph_may_be_long_but_has_a_limit(monkeypatch):
    proto = model("(float[2] v0) => (float[2] v3000) { }")
    proto.graph.node.extend(
        helper.make_node("Add", [f"v{i}", "v0"], [f"v{i + 1}"]) for i in range(3000)
    )
    assert opened(proto).run(None, {"v0": [1, 2]})[0].tolist() == [3001, 6002]
    monkeypatch.setattr(reading, "MOST_NODES", 2999)
    with pytest.raises(ValueError, match="over 2,999 nodes"):
        opened(proto)


def test_a_name_stays_text():
    proto = model(LAYER, w=normal(40, 8))
    proto.graph.node[0].name = "[red]\x1b[2J"
    assert "[red]\\x1b[2J" in str(opened(proto).summary())


def test_damaged_bytes_give_a_result_or_a_plain_error():
    text = """(float[1, 2, 6] x) => (float[?, ?] y) {
        found = Conv<pads=[1, 1], strides=[2], dilations=[1]>(x, w)
        pooled = MaxPool<kernel_shape=[2]>(found)
        flat = Reshape(pooled, shape)
        rows = Gather<axis=1>(flat, places)
        y = Softmax<axis=1>(rows)
    }"""
    proto = model(text, w=normal(2, 2, 1), shape=[2, -1], places=[1, 0])
    whole, rng, ran = proto.SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 3, 7, 100, 255])
        with contextlib.suppress(ValueError, TypeError, IndexError, NotImplementedError):
            ran += len(InferenceSession(bytes(damaged)).run(None, {"x": normal(1, 2, 6)}))
    assert 20 < ran < 380
