"""The command line, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from reference import BFLOAT16, python, random
from safetensors.numpy import save_file

import tilemul as tm
from tilemul.cli.main import main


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
    assert report["packs"] == ["a, rounded to int8"]
    assert "tile_00" in report["assembly"]
    assert run("explain 4096 4096 4096 --dtype bfloat16 --on h100 --json")["bound"] == "compute"


def test_bench(run, tmp_path):
    (result,) = run("bench 3x20x30x40 --types int8 --peers numpy --plot a.svg --json")["results"]
    assert (result["case"], result["fastest_peer"]) == ("3 of 20x30x40", "numpy")
    assert result["errors"]["tilemul"] == 0
    assert "3 of 20 x 30 x 40" in (tmp_path / "a.svg").read_text()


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
    weight, writer = random((16, 64)), gguf.GGUFWriter("in.gguf", "llama")
    writer.add_tensor("half", weight.astype("e"))
    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_1):
        writer.add_tensor(kind.name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    run("pack in.gguf out --format int4")
    loaded = tm.load("out")
    assert {name: x.format for name, x in loaded.items()} == {
        **{"half": "int4", "Q8_0": "int4", "Q4_1": "q4_1"}
    }
    assert all(abs(x.unpack() - weight.T).max() < 0.5 for x in loaded.values())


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
