"""The stated limits, the trial of an unproven instruction set, and many cores."""

import os
import subprocess
import time

import numpy as np
import pytest
import torch

import tilemul as tm
from tilemul import system
from tilemul.cpu import host, planner
from tilemul.cpu.target import isa as isas
from tilemul.dispatch.lowering.contraction import contraction
from tilemul.dispatch.lowering.convolution import convolution
from tilemul.dispatch.lowering.product import MATMUL
from tilemul.dispatch.lowering.search import searching
from tilemul.dispatch.statement import stated
from tilemul.dispatch.tracing import Recording
from tilemul.jit import cache, compiler

BY_NAME = {isa.name: isa for isa in isas.ISAS}


def test_axes():
    a = np.ones((2, *[1] * 61, 2, 2))
    assert (tm.matmul(a, a, out=a) == 2).all()
    assert (tm.einsum("...ij,jk", a, a[(0,) * 62], out=a) == 8).all()
    with pytest.raises(ValueError, match="65 axes, and the limit is 64"):
        tm.matmul(torch.ones([1] * 65), torch.ones(1))


def test_kernels_in_memory(monkeypatch):
    a = np.ones((2, 2), "f")
    tm.matmul(a, a)
    monkeypatch.setattr(compiler, "MAX_MODULES", 1)
    with pytest.raises(MemoryError, match="limit"):
        tm.matmul(a, a, epilogue=lambda y: abs(abs(abs(abs(y)))))
    assert (tm.matmul(a, a) == 2).all()


def test_the_cache_on_disk_keeps_its_newest_entries_and_others_files(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEMUL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    (tmp_path / "mine.kernel").write_bytes(bytes(2 << 20))
    for i in range(300):
        cache.keep(str(i), bytes(20_000))
        os.utime(cache._path(str(i)), (time.time(), i))
    assert (tmp_path / "mine.kernel").exists()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3 << 20
    assert (cache.fetch("0"), cache.fetch("299")) == (None, bytes(20_000))


def test_a_set_that_crashes_in_its_trial_gives_way(monkeypatch, tmp_path):
    """This CPU is said to have what it lacks, as a faulty virtual machine might say."""
    if system.architecture() != "x86_64":
        pytest.skip("needs a CPU without NEON")
    monkeypatch.setenv("TILEMUL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEMUL_ISA", "neon")
    monkeypatch.setattr(compiler, "host_features", lambda: frozenset(BY_NAME["neon"].features))
    with pytest.warns(RuntimeWarning, match="neon kernels failed"):
        assert host.isa.__wrapped__().name == "generic"
    monkeypatch.setattr(subprocess, "run", None)  # the verdict is remembered
    assert host.isa.__wrapped__().name == "generic"


def test_a_sound_set_passes_its_trial():
    assert host._passes_trial(isas.usable(compiler.host_features())[-1])
    assert host._passes_trial(host.isa())


def tensor(*shape):
    return np.lib.stride_tricks.as_strided(
        np.empty(1, "f"), shape, np.cumprod([4, *shape[:0:-1]])[::-1]
    )


def conv(groups=1, layout="NHWC"):
    return convolution(2, 1, 1, 1, groups, layout, 0, "")


LARGE = {
    "square": (MATMUL, (4096, 4096), (4096, 4096)),
    "layer": (MATMUL, (512, 1024), (1024, 4096)),
    "one row": (MATMUL, (1, 8192), (8192, 32768)),
    "tall": (MATMUL, (10**6, 64), (64, 16)),
    "long": (MATMUL, (32, 10**7), (10**7, 32)),
    "batch": (MATMUL, (384, 128, 64), (384, 64, 128)),
    "search": (searching(10, True), (1, 384), (384, 10**6)),
    "network": (contraction("abcd,bedf->acef", ""), (40,) * 4, (40,) * 4),
    "convolution": (conv(), (8, 56, 56, 128), (128, 128, 3, 3)),
    "winograd": (conv(), (32, 56, 56, 128), (128, 128, 3, 3)),
    "depthwise": (conv(96), (8, 112, 112, 96), (96, 1, 3, 3)),
    "planar": (conv(1, "NCHW"), (1, 1, 4000, 4000), (1, 1, 5, 5)),
}


@pytest.mark.parametrize("threads", [8, 64, 192])
@pytest.mark.parametrize("name", LARGE)
def test_the_planner_keeps_many_cores_busy(name, threads):
    """Simulates threads that each take the next task, whose time follows its size."""
    operation, a, b = LARGE[name]
    precision = "tf32" if name == "winograd" else None
    problem = stated(operation, tensor(*a), tensor(*b), None, None, precision, Recording()).problem
    for isa in (BY_NAME["avx2"], BY_NAME["avx512"]):
        step = planner.plan(isa, problem, threads).summary().step
        grid, (_, m), sizes = step.record.grid, step.arguments[0], np.ones(1)
        cuts = (grid.items, grid.task_items), (grid.k, grid.task_k or grid.k)
        for total, each in (*cuts, (m, grid.row_unit), (grid.n, grid.task_columns)):
            sizes = np.outer(sizes, np.minimum(each, total - np.arange(0, total, each))).ravel()
        busy = np.zeros(step.threads)
        for size in sizes:
            busy[busy.argmin()] += size
        assert sizes.sum() / (busy.max() * threads) > 0.7
