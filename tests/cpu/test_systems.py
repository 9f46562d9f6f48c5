"""Reading each system's account of its processor, from answers such as real machines give."""

import os
import struct
import sys
import threading

import numpy as np
import psutil
import pytest
from reference import python
from test_kernels import SETS, planned

import tilemul as tm
from tilemul import system
from tilemul.cpu.gemm import partition
from tilemul.cpu.target import isa as isas
from tilemul.system import processor
from tilemul.system.processor import Caches, Processor

K, M = 1 << 10, 1 << 20


def level(number, name, cores, level1, level2, sharing):
    answers = {"physicalcpu": cores, "l1dcachesize": level1, "l2cachesize": level2}
    answers |= {"cpusperl2": sharing} | ({"name": name} if name else {})
    return {f"hw.perflevel{number}.{key}": value for key, value in answers.items()}


# As `sysctl hw` prints them. The M1's and the M2's are from macOS 12, whose levels have no names.
M1 = {
    **{
        "hw.nperflevels": 2,
        "hw.physicalcpu": 8,
        "hw.l1dcachesize": 64 * K,
        "hw.l2cachesize": 4 * M,
    },
    **level(0, "", 4, 128 * K, 12 * M, 4),
    **level(1, "", 4, 64 * K, 4 * M, 4),
    **{"hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_I8MM": 0},
}
M2 = {**M1, "hw.perflevel0.l2cachesize": 16 * M, "hw.optional.arm.FEAT_I8MM": 1}
M3_PRO = {
    "hw.nperflevels": 2,
    **level(0, "Performance", 5, 128 * K, 16 * M, 5),
    **level(1, "Efficiency", 6, 64 * K, 4 * M, 6),
}
M5_MAX = {
    "hw.nperflevels": 2,
    **level(0, "Super", 6, 128 * K, 16 * M, 6),
    **level(1, "Performance", 12, 64 * K, 8 * M, 6),
}


def sysctl(answers):
    def ask(name):
        answer = answers.get(name, b"")
        if isinstance(answer, str):
            return answer.encode() + b"\0"
        return struct.pack("<i", answer) if isinstance(answer, int) else answer

    return ask


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (M1, (4, False, Caches(128 * K, 3 * M))),
        (M2, (4, False, Caches(128 * K, 4 * M))),
        (M3_PRO, (5, False, Caches(128 * K, 16 * M // 5))),
        (M5_MAX, (18, True, Caches(128 * K, 16 * M // 6))),
        ({"hw.physicalcpu": 6, "hw.l2cachesize": 256 * K}, (6, False, Caches(level2=256 * K))),
        ({}, (1, False, Caches())),
    ],
)
def test_a_macs_fast_cores_and_their_caches(answers, expected):
    assert processor.on_macos(sysctl(answers)) == expected


@pytest.mark.parametrize(("answers", "best"), [(M1, "neon_dot"), (M2, "neon_i8mm"), ({}, "neon")])
def test_a_macs_instruction_set(monkeypatch, answers, best):
    with monkeypatch.context() as patch:
        patch.setattr(processor, "_sysctl", sysctl(answers))
        patch.setattr(processor.platform, "machine", lambda: "arm64")
        patch.setattr(sys, "platform", "darwin")
        features = system.arm_features()
    assert isas.usable(features)[0].name == best


def on_linux(root, files, allowed):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return processor.on_linux(root, allowed)


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{i}/{name}": x for i, x in enumerate(values)}


SIBLINGS = "topology/thread_siblings_list"
FOUR_BY_TWO = each_cpu(SIBLINGS, ["0,4", "1,5", "2,6", "3,7"] * 2)
HYBRID = each_cpu(SIBLINGS, ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7])
CLOCKS = "cpufreq/cpuinfo_max_freq"


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (FOUR_BY_TWO, range(8), (4, False)),
        (FOUR_BY_TWO, [0, 4, 5], (2, False)),
        (FOUR_BY_TWO | each_cpu(CLOCKS, [4_700_000, 4_400_000] * 4), range(8), (4, False)),
        (HYBRID | each_cpu(CLOCKS, [4_700_000] * 4 + [3_500_000] * 4), range(8), (6, True)),
        (HYBRID | {f"sys/devices/cpu_{x}/cpus": 0 for x in ("core", "atom")}, range(8), (6, True)),
        (each_cpu("cpu_capacity", [414] * 4 + [1024] * 4), range(8), (8, True)),
        (each_cpu("cpu_capacity", [414] * 4 + [1024] * 4), range(4, 8), (4, False)),
        ({}, range(64), (64, False)),
    ],
)
def test_physical_cores_on_linux(tmp_path, files, allowed, expected):
    assert on_linux(tmp_path, files, allowed) == (*expected, Caches())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "150000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "600000 100000"}, 4),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_a_containers_quota(tmp_path, files, expected):
    assert on_linux(tmp_path, FOUR_BY_TWO | files, range(8)).cores == expected


def test_caches_on_linux(tmp_path):
    rows = (
        (1, "Data", "48K"),
        (1, "Instruction", "32K"),
        (2, "Unified", "1280K"),
        (3, "Unified", ""),
    )
    files = {
        f"sys/devices/system/cpu/cpu0/cache/index{i}/{name}": value
        for i, row in enumerate(rows)
        for name, value in zip(("level", "type", "size"), row, strict=True)
    }
    assert on_linux(tmp_path, files, [0]).caches == Caches(48 * K, 1280 * K, 0)


def test_cores_and_caches_on_windows():
    def core(efficiency_class, mask, group=0):
        return struct.pack("<IIBB20xHQH6x", 0, 48, 0, efficiency_class, 1, mask, group)

    def cache(level, size, kind):
        return struct.pack("<IIBBHII36x", 2, 56, level, 8, 64, size, kind)

    package = struct.pack("<II40x", 3, 48)
    fast = cache(1, 32 * K, 1) + cache(1, 48 * K, 2) + cache(2, 2 * M, 0) + cache(3, 12 * M, 0)
    slow = core(0, 16) + cache(1, 32 * K, 2) + cache(2, 4 * M, 0) + core(0, 1, group=1)
    records, caches = (
        package + core(1, 3) + fast + core(1, 12) + slow,
        Caches(48 * K, 2 * M, 12 * M),
    )
    assert processor.on_windows(records, None) == (4, True, caches)
    assert processor.on_windows(records, 0b111) == (2, False, caches)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_this_machines_cores():
    assert 1 <= system.usable_cores() <= os.cpu_count()
    code = f"""
        import psutil
        psutil.Process().cpu_affinity({psutil.Process().cpu_affinity()[-1:]})
        import tilemul as tm
        print(tm.get_num_threads())
    """
    assert python(code, TILEMUL_NUM_THREADS="", OMP_NUM_THREADS="") == "1"


@pytest.mark.parametrize("shape", [(1000, 1024, 1024), (1, 4096, 4096), (128, 768, 3072)])
def test_beside_slow_cores_each_thread_has_several_tasks(monkeypatch, request, shape):
    """So the fast ones take those that a slow one has not begun."""
    hybrid = Processor(6, True, Caches(48 * K, 1280 * K))
    monkeypatch.setattr(processor, "_at_first", lambda: hybrid)
    partition._cuts.cache_clear(), request.addfinalizer(partition._cuts.cache_clear)
    step = planned(SETS["avx2"], *shape, "float32", "CF", threads=6).steps[0]
    assert step.threads == 6
    assert step.tasks >= 3 * step.threads


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace a file that is open")
def test_saving_over_a_file_that_is_open(tmp_path, monkeypatch):
    tm.save(path := tmp_path / "w", {"x": np.ones(3)})
    with path.open("rb") as file:
        with monkeypatch.context() as patch:
            patch.setattr(system, "_PATIENCE", 0)
            with pytest.raises(PermissionError, match="may be open"):
                tm.save(path, {"x": np.zeros(3)})
        assert (os.listdir(tmp_path), tm.load(path)["x"].sum()) == (["w"], 3)
        monkeypatch.setattr(system, "_PATIENCE", 60)
        threading.Timer(0.2, file.close).start()
        tm.save(path, {"x": np.zeros(3)})
    assert tm.load(path)["x"].sum() == 0


@pytest.mark.skipif(
    (sys.platform, system.architecture()) != ("linux", "aarch64"), reason="needs Linux on Arm"
)
def test_code_for_apple_silicon_links_and_runs():
    """LLVM links Mach-O anywhere, and our calls are the same on both systems. Names gain a "_"."""
    code = """
        import ctypes, re, numpy as np, tilemul as tm
        from tilemul.cpu import host, trial
        from tilemul.jit import compiler
        def load(_, features, generate, *exports):
            target = compiler._machine(features, "arm64-apple-macosx12.0")
            with compiler._optimised(source := generate(), target) as (_, module):
                code = target.emit_object(module)
            assert code.startswith(bytes.fromhex("cffaedfe"))
            builder = compiler._llvm().JITLibraryBuilder().add_object_img(code)
            declared = re.findall(r"declare .* @(\\w+)\\(", source)
            for name in ("memcpy", "memset", "bzero", *declared):
                address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
                builder.import_symbol(f"_{name}", address)
            for name in exports:
                builder.export_symbol(f"_{name}")
            compiler._libraries.append(builder.link(compiler._engine(), f"{next(compiler._names)}"))
            return [compiler._libraries[-1][f"_{name}"] for name in exports]
        compiler.load, host._passes_trial = load, lambda _: True
        tm.set_num_threads(2)
        x = np.ones((200, 200), "f")
        for _ in range(3):
            assert (tm.matmul(x, x, bias=1.0, activation="gelu") == 201).all()
        trial.run(host.isa().name)
    """
    assert python(code, timeout=900).split() == ["began", "passed"]
