"""The command line, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from onnx_models import model, normal
from reference import BFLOAT16, python, random
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from test_files import blocks, digest, write_gguf

import tilemul as tm
from tilemul.cli.main import main

links = pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def tilemul(line, status=0):
        monkeypatch.setattr(sys, "argv", ["tilemul", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        out, error = capsys.readouterr()
        assert bool(ending.value.code) == bool(status), error
        if status:
            assert len(error.splitlines()) == 1
        return error if status else json.loads(out) if "--json" in line else out

    return tilemul


def test_help_imports_no_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "tilemul", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("info", "bench", "explain", "pack"))
    assert "numpy" not in done.stderr


def test_info_and_explain(run):
    assert "GB/s" in run("info")
    assert run("info --json")["devices"][0]["device"] == "cpu:0"
    assert "H100 SXM" in run("info --cards")
    assert "memory" in run("explain 1 100000 100000")
    assert "float8_e5m2" in run("explain 8 8 8 --dtype float8_e5m2")
    report = run("explain 64 512 512 --format int4 --precision int8 --bias --assembly --json")
    assert report["packs"] == ["a, quantised to int8"]
    assert report["assembly"].startswith("# DynamicMicrokernel\n")
    assert run("explain 4096 4096 4096 --dtype bfloat16 --on h100 --json")["bound"] == "compute"


def test_bench(run, tmp_path):
    report = run("bench 3x20x30x40 --types int8 --peers numpy --plot a.svg --chart b.svg --json")
    (result,) = report["results"]
    assert (result["case"], result["fastest_peer"]) == ("3 of 20x30x40", "numpy")
    assert result["errors"]["tilemul"] == 0
    assert "3 of 20 x 30 x 40" in (tmp_path / "a.svg").read_text()
    chart = (tmp_path / "b.svg").read_text()
    for words in ("Matrix products, int8", f"{result['ratio']:.2f}", report["device"]):
        assert words in chart


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("explain 1 2", "'N'"),
        ("explain 1 2 0", "'N'"),
        ("explain 1 2 3 --dtype float31", "float31"),
        ("explain 1 2 3 --on H1000", "H100 SXM"),
        ("explain 1 2 3 --on cuda:99", "cpu:0"),
        ("explain 1 2 3 --group 4", "group"),
        ("explain 1099511627776 1099511627776 1", "no machine"),
        ("bench 3x4", "MxKxN"),
        ("bench --peers blas", "numpy"),
        ("bench --plot a.txt", ".png"),
        ("bench a.onnx --chart a.png", "raced alone"),
        ("bench --chart a.txt", "--chart is"),
        ("bench --chart a.png --peers none", "has none"),
        ("pack missing out", "'missing'"),
        ("pack . out", "no .safetensors"),
        ("pack a b --format int3", "int3"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_bad_argument_gets_one_line(run, line, cause):
    assert cause in run(line, 1)


def test_pack_a_folder_of_shards(run, tmp_path):
    first = {"up.weight": random((96, 64), BFLOAT16), "up.bias": random((96,))}
    second = {"[bold]\x1b[2J.weight": random((8, 40)), "ids": np.arange(6).reshape(2, 3)}
    second |= {"keep.weight": random((4, 4)), "up.weight_scale": random((3, 2))}
    save_file(first, tmp_path / "1.safetensors"), save_file(second, tmp_path / "2.safetensors")
    printed = run("pack . .out --skip keep*")
    assert "[bold]\\x1b[2J.weight" in printed
    assert "2 packed as int8, 4 kept" in printed

    save_file(first, tmp_path / "consolidated.safetensors")
    assert "two files" in run("pack . .out", 1)
    index = {"weight_map": {"up.weight": "1.safetensors", "ids": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    reported = {x["name"]: x for x in run("pack . .out --format int4 --json")["tensors"]}
    loaded, exact = tm.load(".out"), first["up.weight"].T.astype(float)
    assert (loaded["up.weight"].unpack() == tm.pack(exact, "int4").unpack()).all()
    error = np.linalg.norm(loaded["up.weight"].unpack() - exact) / np.linalg.norm(exact)
    assert reported["up.weight"]["error"] == pytest.approx(error)
    assert all((loaded[x] == {**first, **second}[x]).all() for x in ("up.bias", "ids"))


def test_pack_into_its_own_folder_again(run):
    save_file({"a": random((8, 8))}, "model.safetensors")
    for line in ("small.safetensors", "small.safetensors --format int4", "other.safetensors"):
        assert [x["source"] for x in run(f"pack . {line} --json")["tensors"]] == ["float32"]
    assert tm.load("small.safetensors")["a"].format == "int4"
    tm.save("shard.safetensors", {"b": tm.pack(random((8, 8)), "int8")})  # whose only copy it is
    assert "never overwritten" in run("pack . shard.safetensors", 1)


def test_pack_knows_gpt2s_order(run):
    shapes = {"mlp.c_proj": (32, 8), "attn.c_proj": (8, 8), "head": (8, 8)}
    tensors = {f"{name}.weight": random(shape) for name, shape in shapes.items()}
    save_file(tensors | {f"{name}.bias": random((8,)) for name in shapes}, "in")
    run("pack in out")
    for name, weight in tensors.items():
        if name == "head.weight":  # which could lie either way
            np.testing.assert_array_equal(tm.load("out")[name], weight)
        else:
            np.testing.assert_allclose(tm.load("out")[name].unpack(), weight, atol=0.03)


def test_pack_gguf(run):
    weight, kinds = random((16, 64)), gguf.GGMLQuantizationType
    tensors = {name: (gguf.quantize(weight, kinds[name]), name) for name in ("Q8_0", "Q4_1")}
    write_gguf("in.gguf", {"half": (weight.astype("e"), None), **tensors})
    run("pack in.gguf out --format int4")
    loaded = tm.load("out")
    assert {name: x.format for name, x in loaded.items()} == {
        **{"half": "int4", "Q8_0": "int4", "Q4_1": "q4_1"}
    }
    assert all(abs(x.unpack() - weight.T).max() < 0.5 for x in loaded.values())


def test_what_pack_keeps_of_a_gguf_file_is_what_load_gives(run):
    x = random((32, 32))
    tensors = {str(t): (x.astype(t), None) for t in ("float32", "float16", "float64", "int8")}
    tensors |= {"bf16": (gguf.quantize(x, gguf.GGMLQuantizationType.BF16), "BF16")}
    tensors |= {"rare": (blocks("Q2_K", 256, 3, (80, 82)), "Q2_K"), "vector": (x[0], None)}
    tensors |= {"q4": (blocks("Q4_0", 32, 32), "Q4_0"), "stack": (x.reshape(2, 16, 32), None)}
    write_gguf("in.gguf", tensors, split_max_tensors=4)
    run("pack in-00002-of-00003.gguf out.safetensors --skip *")
    assert digest(tm.load("out.safetensors")) == digest(tm.load("in-00001-of-00003.gguf"))
    assert (tm.load("out.safetensors")["float32"].unpack() == x.T).all()
    run("pack . out.safetensors")
    assert [tm.load("out.safetensors")[name].dtype for name in ("rare", "int8")] == [
        "float32",
        "int8",
    ]


def test_pack_knows_flaxs_order(run):
    save_file({"dense/kernel": (kernel := random((8, 8)))}, "in")
    run("pack in out")
    np.testing.assert_allclose(tm.load("out")["dense/kernel"].unpack(), kernel, atol=0.03)


MULTIPLIED = """
    mixer.in_proj.weight mixer.x_proj.weight lm_head.weight model.embed_tokens.weight wte.weight
    embeddings.word_embeddings.weight shared.weight token_embd.weight blk.0.ssm_out.weight 0.weight
    attn.in_proj_weight lstm.weight_hh_l0 h.0.q.lora_A.default.weight post_proj.weight
    norm1.linear.weight embed_out.weight backbone.embeddings.weight ff.layers.1.weight
"""
USED_OTHERWISE = """
    mixer.A_log mixer.D blk.0.ssm_a blk.0.ssm_conv1d.weight s4.Lambda_re attention.time_faaaa
    blk.0.time_mix_first.weight wpe.weight embeddings.position_embeddings.weight pos_embed
    decoder.embed_positions.weight position_embd.weight PositionEmbedding.weight posemb.weight
    embeddings.token_type_embeddings.weight token_types.weight pos_encoder.embedding.weight
    relative_attention_bias.weight blk.0.attn_rel_b.weight attn.rel_pos_h q_norm.weight
    embeddings.LayerNorm.weight ln_1.weight rotary_emb.cos_cached quantizer.codebook.weight
    speaker_embedding.weight fc.weight_g fc.weight_scale_inv fc.scales anchors whatever.else
    iou_token.weight
"""


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_pack_rounds_only_what_a_layer_multiplies_by(run, kind):
    x, names = random((8, 32)), (MULTIPLIED + USED_OTHERWISE).split()
    if kind == "gguf":
        write_gguf("in", dict.fromkeys(names, (x, None)))
    else:
        save_file(dict.fromkeys(names, x), "in")

    def packed(options):
        return {x["name"] for x in run(f"pack in out --json {options}")["tensors"] if x["format"]}

    assert packed("") == set(MULTIPLIED.split())
    before, after = ({x: tm.load(f)[x] for x in USED_OTHERWISE.split()} for f in ("in", "out"))
    assert digest(after) == digest(before)
    assert packed("--include *.else --include anchors --skip anchors") == {
        *MULTIPLIED.split(),
        "whatever.else",
    }
    assert "--include 'else' matches no" in run("pack in out --include else", 1)


def test_pack_a_file_whose_names_are_no_layers(run):
    save_file(dict.fromkeys(("w1", "A_log", "pos_table", "ssm.A"), random((8, 8))), "in")
    assert [x["name"] for x in run("pack in out --json")["tensors"] if x["format"]] == ["w1"]


def test_pack_needs_every_shard(run):
    for i in (1, 3):
        save_file({f"{i}.weight": random((8, 8))}, f"m-0000{i}-of-00003.safetensors")
    for source in (".", "m-00003-of-00003.safetensors"):
        assert "m-00002-of-00003.safetensors' is missing" in run(f"pack {source} out", 1)
    assert not Path("out").exists()
    save_file({"2.weight": random((8, 8))}, "m-00002-of-00003.safetensors")
    run("pack m-00003-of-00003.safetensors out")
    assert len(tm.load("out")) == 3
    line = "pack m-00003-of-00003.safetensors m-00001-of-00003.safetensors"
    assert "never overwritten" in run(line, 1)
    assert "like a shard" in run("pack . small-00001-of-00003.safetensors", 1)


@links
def test_pack_replaces_only_what_the_same_input_gave(run, tmp_path):
    tm.save("original", {"fc.weight": random((32, 32))})
    tm.save("other", {"fc.weight": random((32, 32), seed=1)})
    tm.save("by-hand", {"fc.weight": tm.pack(random((32, 32)), "int8")})
    run("pack original int8"), run("pack int8 int4 --format int4")
    tm.save("saved-again", tm.load("int8"))
    with safe_open("int8", "np") as file:
        save_file(load_file("int8") | {"note": np.ones(1)}, "edited", file.metadata())
    Path("link").symlink_to("other"), Path("twin").hardlink_to("original")

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for line in ("int8 original", "int4 int8", "other int8", "int8 twin", "original link"):
        assert "did not write it from this input" in run(f"pack {line}", 1)
    for target in ("by-hand", "saved-again", "edited", "int4"):
        assert "did not write it from this input" in run(f"pack original {target}", 1)
    assert "never overwritten" in run("pack original twin", 1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    Path("empty").touch(), Path("latest").symlink_to("int8")
    run("pack twin latest --format mxfp4"), run("pack original empty")
    assert tm.load("int8")["fc.weight"].format == "mxfp4"
    assert Path("empty").read_bytes() == before[tmp_path / "int8"]


@links
def test_pack_loses_nothing(run, tmp_path):
    save_file({"a": random((8, 8)), "b": np.full((8, 8), np.nan)}, "in.safetensors")
    before = (tmp_path / "in.safetensors").read_bytes()
    (tmp_path / "link").symlink_to("in.safetensors")
    for line in ("in.safetensors in.safetensors", "in.safetensors link", ". in.safetensors"):
        assert "never overwritten" in run(f"pack {line}", 1)
    assert "'b' cannot be quantised" in run("pack in.safetensors out", 1)
    assert not (tmp_path / "out").exists()
    run("pack in.safetensors out --skip b")
    assert "did not write" in run("pack out in.safetensors", 1)
    Path("model.bin").write_text("a pickle")
    assert "did not write" in run("pack in.safetensors model.bin", 1)
    (tmp_path / "cut").write_bytes(before[:-9])
    assert "truncated" in run("pack cut out", 1)
    assert (tmp_path / "in.safetensors").read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak memory")
def test_pack_holds_one_tensor_at_a_time(tmp_path):
    save_file(dict.fromkeys("abcdefghijklmnop", random((2048, 2048))), tmp_path / "in")  # 268 MB
    code = f"""
        import re, pathlib
        from tilemul.files.checkpoints import Recipe, quantise
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        folder = pathlib.Path({str(tmp_path)!r})
        before = peak()
        quantise(folder / "in", folder / "out", Recipe("int4"))
        print(peak() - before)
    """
    assert int(python(code)) < 130


def test_bench_races_the_engines_on_an_onnx_file(run):
    text = "(float[batch, 64] x) => (float[batch, 8] y) { y = MatMul(x, w) }"
    Path("m.onnx").write_bytes(model(text, w=normal(64, 8)).SerializeToString())
    found = run("bench m.onnx --sizes batch=3 --peers onnxruntime --turns 1 --json")
    assert found["case"] == "m.onnx: x 3x64"
    assert list(found["seconds"]) == ["tilemul", "onnxruntime"]
    assert all(0 <= error < 1e-5 for error in found["errors"].values())
    np.savez("wrong.npz", x=normal(3, 5))
    assert "'x' has shape (3, 5)" in run("bench m.onnx --feed wrong.npz", 1)
    assert "'tokens'" in run("bench m.onnx --sizes tokens=3", 1)
    assert "raced alone" in run("bench m.onnx 8x8x8", 1)
    assert "absent.onnx" in run("bench absent.onnx", 1)
