"""Saving and loading: tilemul's own files, checkpoints and GGUF."""

import hashlib
import json
import os
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from reference import LAYOUTS, assert_product, python, random, wide

import tilemul as tm
from tilemul.files import snapshot

Kind = gguf.GGMLQuantizationType
# The compact types, and where each has float16 numbers in a block.
COMPACT = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q6_K": (208,),
    "MXFP4": (),
}
VERSION_1 = Path(__file__).parent.parent / "data" / "version1.safetensors"


def blocks(name, k, n, halves=None):
    """Random bytes are valid blocks, once their scales are sane."""
    length, size = gguf.GGML_QUANT_SIZES[Kind[name]]
    data = random((n * k // length, size), "uint8")
    for at in COMPACT[name] if halves is None else halves:
        data[:, at : at + 2] = random((len(data), 1), "float16", at).view(np.uint8)
    if name == "MXFP4":
        data[:, 0] = data[:, 0] % 8 + 120
    return data.reshape(n, -1)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and Kind[kind])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def digest(weights):
    """Of every name, format, shape and value."""
    total = hashlib.sha256()
    for name, x in sorted(weights.items()):
        values = x.unpack() if isinstance(x, tm.Packed) else x
        described = name, getattr(x, "format", "plain"), values.dtype.name, values.shape
        total.update(repr(described).encode() + (wide(values) + 0.0).tobytes())
    return total.hexdigest()


def every_kind(folder):
    b = random((70, 5))
    formats = None, "bfloat16", "float16", "int8", "int4", "mxfp4", "float8_e4m3fn"
    from_gguf = {name: (blocks(name, 256, 2), name) for name in COMPACT}
    return {
        **{str(format): tm.pack(b, format) for format in formats},
        **tm.load(write_gguf(folder / "every.gguf", from_gguf)),
        "odd group": tm.pack(b, "int4", group=7),
        "codes": tm.Packed.from_codes(random((70, 5), "uint8"), "int8", b[0], np.arange(5) + 0.5),
        "bytes": tm.pack(random((70, 5), "int8")),
        "empty": tm.pack(b[:0], "int4"),
        "bias": b[0],
    }


def test_every_kind_survives_and_opens_on_another_instruction_set(tmp_path):
    weights = every_kind(tmp_path)
    tm.save(tmp_path / "w", weights)
    assert digest(tm.load(tmp_path / "w")) == digest(weights)
    code = (
        f"import tilemul as tm; tm.save({str(tmp_path / 'x')!r}, tm.load({str(tmp_path / 'w')!r}))"
    )
    python(code, TILEMUL_ISA="generic")
    assert (tmp_path / "x").read_bytes() == (tmp_path / "w").read_bytes()


def test_a_version_1_file_opens_whole(isa):
    """Never rewrite that file: it stands for what users have saved."""
    assert (
        digest(tm.load(VERSION_1))
        == "81d5a57bd257e60fac8a7ce66b57384087abcf9fd1b8a7f2023360da738b8f8b"
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plain_arrays_of_any_layout_type_and_name(tmp_path, layout):
    types = "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int16", "bool"
    arrays = {f'{t}: "\x1b[2J" ../ü': random((3, 4), t) for t in types} | {"": random(())}
    given = {
        name: LAYOUTS[layout](x) if x.ndim and x.itemsize > 1 else x for name, x in arrays.items()
    }
    tm.save(tmp_path / "w", given)
    assert digest(tm.load(str(tmp_path / "w"))) == digest(arrays)


def test_save_takes_every_type_that_load_gives(tmp_path):
    narrow = [f"float8_{x}" for x in ("e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz")]
    whole = [f"{kind}{8 * size}" for kind in ("int", "uint") for size in (1, 2, 4, 8)]
    types = *narrow, *whole, "bfloat16", "float16", "float32", "float64", "complex64", "bool"
    shapes = (), (0, 2), (2, 3)
    arrays = {f"{t} {shape}": np.full(shape, 2).astype(t) for t in types for shape in shapes}
    safetensors.numpy.save_file(arrays, tmp_path / "theirs")
    tm.save(tmp_path / "ours", tm.load(tmp_path / "theirs"))
    loaded = tm.load(tmp_path / "ours")
    for name, x in arrays.items():
        np.testing.assert_array_equal(loaded[name], x, strict=True)

    types = "float64", "int8", "int16", "int32", "int64"
    tensors = {f"{t} {n}": (random((2,) * n, t), None) for t in types for n in (1, 2, 3)}
    loaded = tm.load(write_gguf(tmp_path / "m.gguf", tensors))
    tm.save(tmp_path / "ours", loaded)
    assert digest(tm.load(tmp_path / "ours")) == digest(loaded)


def test_a_checkpoint_needs_no_other_library_to_be_imported(tmp_path):
    safetensors.numpy.save_file(
        {"w": np.full(2, 1.5, "bfloat16")}, tmp_path / "c", {"format": "pt"}
    )
    code = f"import tilemul as tm; w = tm.load({str(tmp_path / 'c')!r})['w']; print(w.dtype, w[1])"
    assert python(code) == "bfloat16 1.5"


def test_a_failed_save_leaves_the_good_file_and_nothing_else(tmp_path, monkeypatch):
    tm.save(tmp_path / "w", {"x": np.ones(3)})

    def half_written(arrays, path, metadata):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", half_written)
    with pytest.raises(KeyboardInterrupt):
        tm.save(tmp_path / "w", {"x": np.zeros(3)})
    assert os.listdir(tmp_path) == ["w"]
    assert tm.load(tmp_path / "w")["x"].tolist() == [1, 1, 1]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and permissions")
def test_saving_over_a_file_keeps_its_link_its_mode_and_what_was_loaded(tmp_path):
    tm.save(tmp_path / "w", {"x": np.ones(3)})
    (tmp_path / "w").chmod(0o640), (tmp_path / "link").symlink_to("w")
    loaded = tm.load(tmp_path / "link")
    tm.save(tmp_path / "link", {"x": loaded["x"] * 2})
    assert (tmp_path / "w").stat().st_mode & 0o777 == 0o640
    assert (tm.load(tmp_path / "w")["x"].sum(), loaded["x"].sum()) == (6, 3)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([1.0], TypeError, "^weights must map"),
        ({1: np.ones(1)}, TypeError, "^weights: 1 cannot be"),
        ({"x": "text"}, TypeError, r"^weights\['x'\]"),
        ({"x": np.array(["text"])}, TypeError, r"^weights\['x'\]"),
        ({"x": np.ones(1, complex)}, TypeError, r"^weights\['x'\] is complex128"),
        ({"x": np.ma.array([1.0], mask=True)}, TypeError, "masked"),
        ({"w": tm.pack([[1.0]], "int8"), "w:codes": [1]}, ValueError, "'w:codes' is also"),
    ],
)
def test_bad_weights_write_nothing(tmp_path, weights, error, message):
    with pytest.raises(error, match=message):
        tm.save(tmp_path / "w", weights)
    assert not os.listdir(tmp_path)


def test_awkward_places_to_save(tmp_path):
    tm.save(tmp_path / ("模" * 82), {})
    assert tm.load(tmp_path / ("模" * 82)) == {}
    with pytest.raises(FileNotFoundError, match="mine"):
        tm.save(tmp_path / "nowhere" / "mine", {})
    with pytest.raises(ValueError, match="not a regular file"):
        tm.save(tmp_path, {})


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match="'formats' extra"):
        tm.save(tmp_path / "w", {})


@pytest.mark.parametrize("name", COMPACT)
def test_gguf_types_stay_compact_and_keep_their_values(isa, tmp_path, name):
    data = blocks(name, 768, 48)
    weights = tm.load(write_gguf(tmp_path / "m.gguf", {"w": (data, name)}))["w"]
    expected = gguf.dequantize(data, Kind[name]).T
    np.testing.assert_array_equal(weights.unpack(), expected, strict=True)
    assert weights.nbytes <= 1.25 * data.nbytes
    for a in (random((1, 768)), random((48, 768))):
        assert_product(tm.matmul(a, weights), a, expected)
    # Whole numbers with 127 in each run of 16 are rounded to themselves; some rows are extreme.
    a = random((6, 768), "int8").clip(-127).astype("f")
    a[:, ::16], a[0], a[1] = 127, 127, -127
    assert_product(tm.matmul(a, weights, precision="int8"), a, expected)


def test_other_gguf_tensors(tmp_path):
    x, rare = random((4, 32)), blocks("Q2_K", 256, 3, (80, 82))
    tensors = {
        "f32": (x, None),
        "f16": (x.astype("float16"), None),
        "bf16": (gguf.quantize(x, Kind.BF16), "BF16"),
        "rare": (rare, "Q2_K"),
        "norm": (x[0], None),
        "experts": (blocks("Q8_0", 32, 6).reshape(2, 3, -1), "Q8_0"),
    }
    weights = tm.load(write_gguf(tmp_path / "m.gguf", tensors))
    for name, (data, kind) in tensors.items():
        expected, found = gguf.dequantize(data, Kind[kind]) if kind else data, weights[name]
        np.testing.assert_array_equal(found.unpack().mT if data.ndim > 1 else found, expected)
    assert [weights[name].format for name in ("f32", "f16", "bf16")] == [
        None,
        "float16",
        "bfloat16",
    ]


def test_gguf_in_the_other_byte_order(tmp_path):
    x, order = random((4, 32)), gguf.GGUFEndian.BIG
    weights = tm.load(
        write_gguf(tmp_path / "a", {"w": (x, None), "v": (x[0], None)}, endianess=order)
    )
    np.testing.assert_array_equal(weights["w"].unpack(), x.T)
    np.testing.assert_array_equal(weights["v"], x[0], strict=True)
    with pytest.raises(ValueError, match="other byte order"):
        tm.load(write_gguf(tmp_path / "b", {"w": (blocks("Q8_0", 32, 2), "Q8_0")}, endianess=order))


def small_file(path, kind):
    if kind == "gguf":
        return write_gguf(path, {name: (blocks("Q4_0", 64, 8), "Q4_0") for name in ("w", "last")})
    tm.save(path, {"last": tm.pack(random((64, 8)), "int4")})
    return path


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_file_cut_anywhere_is_named(tmp_path, kind):
    whole = small_file(tmp_path / "cut", kind).read_bytes()
    for size in range(0, len(whole), 3):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(
            ValueError, match="cut'.*" + "last.*truncated" * (size > len(whole) - 200)
        ):
            tm.load(tmp_path / "cut")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_damaged_header_gives_an_error_or_usable_weights(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(snapshot, "_PAUSES", (0, 0))
    whole, rng = small_file(tmp_path / "bad", kind).read_bytes(), np.random.default_rng(0)
    messages = []
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole) - 288 * (1 + (kind == "gguf")))] = rng.choice(
            list(b'\0\1\xff19"-[x')
        )
        (tmp_path / "bad").write_bytes(damaged)
        try:
            weights = tm.load(tmp_path / "bad")
        except ValueError as error:
            messages.append(str(error))
            continue
        for w in (x for x in weights.values() if isinstance(x, tm.Packed)):
            assert tm.matmul(np.ones(w.shape[0], "f"), w).shape == w.shape[1:]
    assert len(messages) > 100
    assert all("bad'" in message and message.isprintable() for message in messages)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"shape": [64, 8]}, {"shape": [640, 8]}, "tensor 'last'.*should have"),
        ({"group": 32}, {"group": 16}, "tensor 'last'.*should have"),
        ({"group": 32}, {"group": 0}, "tensor 'last'.*group of 0"),
        ({"format": "int4"}, {"format": "int8"}, "tensor 'last'.*should have"),
        ({"format": "int4"}, {"format": "int3"}, "tensor 'last'.*unknown"),
        ({"version": 2}, {"version": 4}, "format version 4"),
    ],
)
def test_a_description_that_disagrees_with_the_bytes(tmp_path, old, new, message):
    path = small_file(tmp_path / "w", "safetensors")
    with safetensors.safe_open(path, "np") as file:
        text = file.metadata()["tilemul"].replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), tmp_path / "bad", {"tilemul": text}
    )
    with pytest.raises(ValueError, match=f"bad'.*{message}"):
        tm.load(tmp_path / "bad")


@pytest.mark.parametrize(
    ("kind", "old", "new", "name"),
    [
        ("safetensors", b"[32,8]", b"[32,9]", "last:codes"),
        ("gguf", b"w\2\0\0\0\x40", b"w\2\0\0\0\x80", "w"),
        ("gguf", b"w\2\0\0\0\x40", b"w\2\0\0\0\x20", "w"),
    ],
)
def test_a_shape_that_disagrees_with_the_bytes(tmp_path, kind, old, new, name):
    path = small_file(tmp_path / "bad", kind)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=f"bad', tensor '{name}'.*its shape"):
        tm.load(path)


def test_bytes_that_belong_to_two_tensors_or_to_none(tmp_path):
    tm.save(tmp_path / "w", {"a": np.ones(2, "u1"), "b": np.zeros(2, "u1")})
    whole = (tmp_path / "w").read_bytes()
    for damaged, message in (
        (whole.replace(b"[2,4]", b"[1,3]"), "tensor 'b'.*should start"),
        (whole.replace(b'"b":', b'"a":'), "tensor 'a'.*should start"),
        (whole + b"more", "last 4 bytes"),
    ):
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(ValueError, match=f"bad'.*{message}"):
            tm.load(tmp_path / "bad")


def test_version_2_files_still_open():
    """That file is never written again: it stands for what users have saved."""
    loaded = tm.load(Path(__file__).parent.parent / "data" / "version2.safetensors")
    values = (np.arange(180) % 17 - 8).reshape(6, 5, 3, 2) / 4
    assert (loaded["plain"].unpack() == loaded["values"]).all()
    assert (loaded["values"] == values).all()
    assert (loaded["one axis"].unpack() == values[:, :, 0]).all()
    np.testing.assert_allclose(loaded["int8"].unpack(), values, atol=0.008)
    np.testing.assert_allclose(loaded["matrix"].unpack(), values.reshape(6, -1), atol=0.25)
