"""The kernel cache on disk."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from reference import python

from tilemul import system
from tilemul.jit import cache, compiler

# Prints the product, and whether anything had to be generated.
CALL = """
    import numpy as np, tilemul as tm
    from tilemul.jit import cache
    kept, keep = [], cache.keep
    cache.keep = lambda *entry: kept.append(keep(*entry))
    result = tm.matmul(np.ones((9, 9), "f"), np.ones((9, 9), "f"), bias=1.0)
    print(result.sum(), "compiled" if kept else "cached")
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMUL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_eight_writers_then_a_warm_start(folder):
    with ThreadPoolExecutor(8) as pool:
        assert {output.split()[0] for output in pool.map(python, [CALL] * 8)} == {"810.0"}
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}
    assert python(CALL) == "810.0 cached"
    assert python(CALL, TILEMUL_ISA="generic").startswith("810.0")


def test_damaged_entries_are_compiled_again(folder):
    python(CALL)
    first, second, *rest = sorted(folder.iterdir())
    first.write_bytes(second.read_bytes())  # sound, but another kernel's
    second.write_bytes(second.read_bytes()[:-3])
    for path in rest:
        code = bytearray(path.read_bytes())
        code[-1] ^= 0xFF
        path.write_bytes(code)
    assert python(CALL) == "810.0 compiled"
    assert python(CALL) == "810.0 cached"


def test_an_entry_that_is_being_read_stops_no_writer(folder, monkeypatch):
    """Windows would neither replace it nor remove it."""
    cache.keep("key", b"code")
    with next(folder.iterdir()).open("rb"):
        cache.keep("key", b"code")
        assert cache.fetch("key") == b"code"
        monkeypatch.setattr(cache, "MAX_BYTES", 1)
        cache.keep("other", b"more")
    assert cache.fetch("other") == b"more"
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}


def test_a_cache_that_cannot_be_written(folder):
    folder.write_text("a file where the folder should be")
    assert python(CALL) == "810.0 compiled"


def test_each_cpu_and_version_has_its_own_entries(folder, monkeypatch):
    def entries_after_loading(*features):
        compiler.load("nothing", features, lambda: "define void @f() { ret void }", "f")
        return len(list(folder.iterdir()))

    assert [entries_after_loading() for _ in range(2)] == [1, 1]
    assert entries_after_loading(min(compiler.host_features() | system.arm_features())) == 2
    monkeypatch.setattr(compiler, "toolchain", lambda: "another version")
    assert entries_after_loading() == 3


@posix
def test_what_others_could_write_is_not_used(folder, monkeypatch):
    cache.keep("key", b"code")
    (entry,) = folder.iterdir()
    for path, private in ((entry, 0o600), (folder, 0o700)):
        path.chmod(private | 0o022)
        assert cache.fetch("key") is None
        path.chmod(private)
    assert cache.fetch("key") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.fetch("key") is None


def test_the_folder_may_start_at_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TILEMUL_CACHE_DIR", "~/kernels")
    assert cache.folder() == tmp_path / "kernels"
