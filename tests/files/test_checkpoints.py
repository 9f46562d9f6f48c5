"""Checkpoints in several files, and files that change while they are read."""

import json
import os
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from test_files import write_gguf

import tilemul as tm
from tilemul.files import snapshot
from tilemul.files.checkpoints import Recipe, quantise

INDEX = "model.safetensors.index.json"
posix = pytest.mark.skipif(os.name != "posix", reason="replaces open files, or makes links")


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(snapshot, "_PAUSES", (0, 0))


def write(path, value, kind, names="abc", **options):
    tensors = {name: np.full(32, value, "f") for name in names}
    if kind == "gguf":
        write_gguf(path, {name: (x, None) for name, x in tensors.items()}, **options)
    else:
        save_file(tensors, path)


def values(path):
    return {name: set(x.tolist()) for name, x in tm.load(path).items()}


def shards(*files, index=INDEX):
    """Each holds one of a, b, c and so on."""
    for name, file in zip("abcdefghijkl", files, strict=False):
        write(file, 1, "safetensors", name)
    if index:
        places = dict(zip("abcdefghijkl", files, strict=False))
        Path(index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return files


def numbered(count=3, suffix="safetensors"):
    return [f"model-{i:05}-of-{count:05}.{suffix}" for i in range(1, count + 1)]


@pytest.mark.parametrize(
    ("files", "index"),
    [
        (numbered(), INDEX),
        (numbered(), None),
        (numbered(3, "fp16.safetensors"), "model.safetensors.index.fp16.json"),
        ([f"m-{i}-of-11.safetensors" for i in range(1, 12)], None),
        ([f"m-0000{i}-of-00002.safetensors" for i in range(3)], None),
        ([f"m-0000{i}-of-00003.safetensors" for i in range(3)], INDEX),
        ([f"m[1]-0000{i}-of-000002.safetensors" for i in (1, 2)], None),
        (["first.safetensors", "zweite Hälfte"], INDEX),
    ],
)
def test_shards_are_read_whole_from_anywhere(files, index):
    shards(*files, index=index)
    Path(f"._{files[0]}").write_text("macOS")
    for path in (".", *files, index or "."):
        assert "".join(sorted(tm.load(path))) == "abcdefghijkl"[: len(files)]
    Path(files[1]).unlink()
    for path in (".", files[0], index or "."):
        with pytest.raises(ValueError, match="is missing") as error:
            tm.load(path)
        assert f"{files[1]}' is missing" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_an_index_as_windows_saves_it(encoding):
    files = shards("one", "two")
    Path(INDEX).write_text(Path(INDEX).read_text().replace(" ", "\r\n"), encoding)
    assert [len(tm.load(path)) for path in (".", INDEX, *files)] == [2] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"weight_map": {"a": "one", "b": "tw',
            "index.json' cannot be loaded: it is not valid JSON",
        ),
        ('{"weights": {"a": "one"}}', "'weight_map' is missing"),
        ('{"weight_map": {"a": "one", "b": null}}', "places 'b' in None"),
        ('{"weight_map": {"a": "one", "b": "../two"}}', "no file beside it"),
        ('{"weight_map": {"a": "two", "a": "one"}}', "gives 'a' twice"),
        ('{"weight_map": {"a": "two", "b": "one"}}', "'two' lacks the tensor 'a'"),
        ('{"weight_map": {"a": "one", "z": "one"}}', "'one' lacks the tensor 'z'"),
    ],
)
def test_an_index_that_is_wrong_stops_only_its_own_files(text, message):
    shards("one", "two")
    Path(INDEX).write_text(text)
    for path in (".", INDEX, "one"):
        with pytest.raises(ValueError, match=message):
            tm.load(path)
    tm.save("apart.json", {"x": np.ones(1)})
    assert values("apart.json") == {"x": {1}}


def test_an_index_that_forgets_a_shard():
    files = shards(*numbered())
    Path(INDEX).write_text(json.dumps({"weight_map": {"a": files[0]}}))
    assert len(tm.load(".")) == 3


def test_a_folder_with_two_models():
    shards("a1", "a2", index="text.safetensors.index.json")
    shards("b1", "b2", index="text.safetensors.index.fp16.json")
    assert len(tm.load(".")) == 2
    shards("c1", index="image.safetensors.index.json")
    with pytest.raises(ValueError, match="list different tensors"):
        tm.load(".")
    assert len(tm.load("c1")) == 1


@pytest.mark.parametrize("index", [INDEX, None])
def test_a_shard_in_the_place_of_another(index):
    files = shards(*numbered(), index=index)
    Path(files[2]).write_bytes(Path(files[0]).read_bytes())
    with pytest.raises(ValueError, match=f"'a' is in two files, '{files[0]}' and '{files[2]}'"):
        tm.load(files[1])


def test_shards_of_packed_weights():
    for name, file in zip("ab", numbered(2), strict=True):
        tm.save(file, {name: tm.pack(np.ones((4, 4)), "int8")})
    assert len(tm.load(".")) == 2
    places = dict(zip(("a", "b:codes"), numbered(2), strict=True))
    Path(INDEX).write_text(json.dumps({"weight_map": places}))
    assert sorted(tm.load(".")) == ["a", "b"]


@posix
def test_shards_behind_links():
    Path("blobs").mkdir(), Path("model").mkdir()
    for i, file in enumerate([*shards(*numbered()), INDEX]):
        Path(file).rename(f"blobs/{i}")
        Path("model", file).symlink_to(f"../blobs/{i}")
    Path("shard").symlink_to(f"model/{numbered()[1]}"), Path("list").symlink_to(f"model/{INDEX}")
    for path in ("model", f"model/{numbered()[0]}", f"model/{INDEX}", "shard", "list"):
        assert len(tm.load(path)) == 3


@pytest.mark.parametrize("empty_first", [False, True])
def test_a_split_gguf_file_is_read_whole_from_anywhere(empty_first):
    write("model.gguf", 1, "gguf", "abcde", split_max_tensors=2, small_first_shard=empty_first)
    files = numbered(3 + empty_first, "gguf")
    for path in (".", *files):
        assert values(path) == {name: {1} for name in "abcde"}
    Path(files[0]).rename("renamed.gguf")
    with pytest.raises(ValueError, match=f"{files[0]}' is missing"):
        tm.load(files[1])
    with pytest.raises(ValueError, match=r"'renamed\.gguf' is part 1 of"):
        tm.load("renamed.gguf")


@pytest.mark.parametrize(
    ("names", "most", "taken"),
    [
        ("uvwxyz", 2, "other-00003-of-00003.gguf"),  # in another place
        ("wxyz", 2, "other-00002-of-00002.gguf"),  # of another number of parts
        ("vwxyz", 2, "other-00002-of-00003.gguf"),  # of another number of tensors
        ("yz", 0, "other.gguf"),
    ],
)
def test_a_gguf_part_that_does_not_belong(names, most, taken):
    write("model.gguf", 1, "gguf", "abcdef", split_max_tensors=2)
    write("other.gguf", 2, "gguf", names, split_max_tensors=most)
    Path(taken).replace("model-00002-of-00003.gguf")
    with pytest.raises(ValueError, match=r"^'model-00002-of-00003\.gguf' does not belong"):
        tm.load("model-00001-of-00003.gguf")


def test_gguf_parts_with_too_few_tensors():
    write("model.gguf", 1, "gguf", "abcdef", split_max_tensors=3)
    write("other.gguf", 1, "gguf", "abcdef", split_max_tensors=4)
    Path("other-00002-of-00002.gguf").replace("model-00002-of-00002.gguf")
    with pytest.raises(ValueError, match=r"5 tensors, not 6.*00002-of-00002\.gguf' has 2"):
        tm.load("model-00001-of-00002.gguf")


@pytest.fixture(params=["fresh", "old", "stopped clock"])
def meanwhile(request, monkeypatch):
    """Arranges for something to happen once the first tensor has been read."""

    def arrange(event):
        read, events = snapshot.Snapshot.array, [event]

        def array(self, path, offset, dtype, shape):
            data = read(self, path, offset, dtype, shape)
            if data.dtype == "f" and events:
                events.pop()()
            return data

        monkeypatch.setattr(snapshot.Snapshot, "array", array)

    def stopped(descriptor):
        now = os.fstat(descriptor)
        fields = {key: getattr(now, key) for key in ("st_ino", "st_size", "st_nlink")}
        return SimpleNamespace(**fields, st_mtime_ns=1 << 62, st_ctime_ns=1 << 62)

    if request.param == "old":
        monkeypatch.setattr(snapshot, "_TICK", -(1 << 62))
    elif request.param == "stopped clock":  # as if every write fell within one tick
        monkeypatch.setattr(snapshot, "os", SimpleNamespace(fstat=stopped))
    return arrange


def packed(path):
    quantise(Path(path), Path("out"), Recipe("int8"))
    return values("out")


@pytest.mark.parametrize("read", [values, packed])
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
class TestAFileThatChanges:
    @posix
    @pytest.mark.parametrize("how", ["replaced", "put aside", "removed"])
    def test_the_old_version_is_read_to_its_end(self, meanwhile, read, kind, how):
        write("w", 1, kind), write("new", 2, kind, "cba")
        events = {
            "replaced": lambda: os.replace("new", "w"),
            "put aside": lambda: (os.rename("w", "old"), os.rename("new", "w")),
            "removed": lambda: os.remove("w"),
        }
        meanwhile(events[how])
        assert read("w") == {name: {1} for name in "abc"}

    @pytest.mark.parametrize("length", [0, 300, None])
    def test_one_that_is_rewritten_is_an_error(self, meanwhile, read, kind, length):
        write("w", 1, kind), write("new", 2, kind)
        os.utime("w", (0, 0))
        meanwhile(lambda: Path("w").write_bytes(Path("new").read_bytes()[:length]))
        with pytest.raises(ValueError, match=r"^'w' changed while it was read"):
            read("w")
        assert not Path("out").exists()


def test_shards_that_are_replaced_meanwhile(meanwhile):
    def replace():
        for name, file in zip("abc", numbered(), strict=True):
            if name != "a" or os.name == "posix":
                tm.save(file, {name: np.full(32, 2, "f")})

    shards(*numbered())
    meanwhile(replace)
    with pytest.raises(ValueError, match="safetensors' changed while it was read"):
        tm.load(".")


def test_a_writer_that_is_between_two_shards_is_waited_for(monkeypatch):
    first, second = shards(*numbered(2))
    tm.save(first, {"a": np.full(32, 2, "f")})

    def sleep(seconds):
        assert seconds > 0
        write(second, 2, "gguf", "b")

    monkeypatch.setattr(snapshot, "_PAUSES", (0, 1000))
    monkeypatch.setattr(snapshot, "time", SimpleNamespace(time_ns=time.time_ns, sleep=sleep))
    with pytest.raises(ValueError, match=f"{second}' changed"):
        tm.load(".")


@posix
def test_loading_never_fails_or_mixes_while_a_thread_saves():
    def save(value):
        tm.save("w", {str(i): np.full(500 + value % 3, value) for i in range(40)})

    save(0)
    (writer := threading.Thread(target=lambda: [save(i) for i in range(60)])).start()
    found = [set().union(*values("w").values()) for _ in iter(writer.is_alive, False)]
    writer.join()
    assert all(len(each) == 1 for each in found)


def test_a_file_that_appears_while_pack_runs_is_kept():
    write("in", 1, "safetensors")
    with pytest.raises(ValueError, match="'out' exists"):
        quantise(
            *(Path("in"), Path("out"), Recipe("int8")),
            lambda _: nullcontext(lambda: Path("out").write_text("mine")),
        )
    assert Path("out").read_text() == "mine"
