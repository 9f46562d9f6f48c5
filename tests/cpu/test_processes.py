"""Threads, forks, signals and settings, each in a process of its own."""

import importlib.util
import os
import platform
import sys

import numpy as np
import pytest
from reference import python

import tilemul as tm
from tilemul import system
from tilemul.cpu import host
from tilemul.cpu.runtime import pool
from tilemul.cpu.target import isa as isas
from tilemul.dispatch import shortcuts
from tilemul.dispatch.call import perform
from tilemul.jit import compiler

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")
SETUP = """
        import os, signal, sys, threading, time, warnings, numpy as np, tilemul as tm
        warnings.simplefilter("ignore", DeprecationWarning)
        tm.set_num_threads(2)
        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)
        def check(m=200, k=200, n=200, dtype="float32"):
            assert (tm.matmul(np.ones((m, k), dtype), np.ones((k, n), dtype)) == k).all()
"""


@posix
def test_a_child_computes_with_threads_after_any_fork(tmp_path):
    code = """
        import psutil
        def busy():
            for size in range(1, 10**9):  # new shapes, so some forks come during a compilation
                check(size % 90 + 1, 300, size % 70 + 1, "float16"), check()
        threading.Thread(target=busy, daemon=True).start()
        for _ in range(8):
            time.sleep(0.1)
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                check(), check(), check(9, 9, 9, "int8")
                os._exit(psutil.Process().num_threads())
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), end="")
    """
    assert python(SETUP + code, TILEMUL_CACHE_DIR=str(tmp_path)) == "2" * 8


@posix
@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("tilemul.dispatch.call", "check()"),
        ("llvmlite.binding", "check()"),
        ("tilemul.cpu.attention.plan", "tm.attention(ones(4, 8), ones(4, 8), ones(4, 8))"),
        ("ml_dtypes", "tm.matmul(ones(4, 8), ones(8, 4), out_dtype='bfloat16')"),
    ],
)
def test_a_fork_while_another_thread_imports_what_a_call_needs(module, call):
    code = f"""
        importing = threading.Event()
        def linger(event, arguments):
            if event == "import" and arguments[0] == "{module}" and not importing.is_set():
                importing.set(), time.sleep(0.3)
        sys.addaudithook(linger)
        threading.Thread(target=lambda: {call}).start()
        assert importing.wait(60)
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            {call}
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert python(SETUP + code) == "0"


@posix
@pytest.mark.parametrize("first", ["import tilemul as tm; check()", "pass"])
def test_pytorchs_threads_are_shared_but_never_after_a_fork(first):
    code = f"""
        import os, signal, numpy as np, torch
        torch.set_num_threads(2)
        x = torch.ones(300, 300)
        (x @ x).exp()
        def check():
            assert (tm.matmul(x, x, bias=1.0).numpy() == 301).all()
        {first}
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            import tilemul as tm
            check()
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert python(code, TILEMUL_NUM_THREADS="2") == "0"


def test_many_callers_at_once_from_the_first_compilation(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def caller(seed):
            rng = np.random.default_rng(seed)
            for _ in range(60):
                m, k, n = rng.choice([4, 96, 200], 3)
                a, b = (rng.integers(-9, 9, s).astype("float16") for s in ((m, k), (k, n)))
                assert (tm.matmul(a, b, out_dtype="f") == a.astype("f") @ b.astype("f")).all()
                tm.set_num_threads(int(rng.integers(1, 5)))
            return True
        print(sum(ThreadPoolExecutor(8).map(caller, range(8))))
    """
    assert python(SETUP + code, TILEMUL_CACHE_DIR=str(tmp_path), OPENBLAS_NUM_THREADS="1") == "8"


@pytest.mark.parametrize(
    "call",
    [
        "matmul(ones(2000, 10**7), ones(10**7, 2000))",
        "matmul(ones(10**12), ones(10**12))",
        "matmul(ones(10**5, 1, 10**7), ones(10**5, 10**7, 1))",
        "attention(ones(300, 64), ones(10**10, 64), ones(10**10, 64))",
        "attention(ones(1, 64), ones(10**12, 64), ones(10**12, 64))",
        "topk(ones(2000, 1000), ones(1000, 10**9), 5)",
        "einsum('aij,jib', ones(2000, 3000, 3000), ones(3000, 3000, 2000))",
        "conv2d(ones(64, 1000, 1000), tm.pack_filter(ones(16, 64, 31, 31)))",
        "conv2d(ones(1, 4000, 4000), ones(1, 1, 500, 500))",
        "einsum('abi,bai->ab', ones(2000, 2000, 10**5), ones(2000, 2000, 10**5))",
    ],
)
def test_ctrl_c_ends_a_long_call(call):
    """The signal comes from a Python thread, which can only run if the GIL was released."""
    code = f"""
        from tilemul.dispatch.engines import CpuLaunch
        def interrupt():
            global sent
            main = threading.main_thread().ident
            while sys._current_frames()[main].f_code is not CpuLaunch.__call__.__code__:
                time.sleep(0.05)
            time.sleep(0.2)
            sent = time.monotonic()
            signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        check()
        threading.Thread(target=interrupt).start()
        try:
            tm.{call}
        except KeyboardInterrupt:
            print(time.monotonic() - sent < 1)
        check()
    """
    assert python(SETUP + code, timeout=30) == "True"


@posix
def test_a_signal_handler_may_multiply_during_a_call():
    code = """
        seen = []
        signal.signal(signal.SIGALRM, lambda *_: seen.append(check(dtype="float16")))
        a, b = ones(600, 300_000), ones(300_000, 600)
        check(dtype="float16"), tm.matmul(a[:, :9000], b[:9000])
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        result = tm.matmul(a, b)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(bool(seen), (result == 300_000).all())
    """
    assert python(SETUP + code) == "True True"


@posix
def test_a_child_forked_by_a_handler_abandons_the_call_that_it_interrupted():
    code = """
        def fork(*_):
            if pid := os.fork():
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                sys.exit()
        signal.signal(signal.SIGALRM, fork)
        a, b = ones(2000, 10**7), ones(10**7, 2000)
        tm.matmul(a[:, :1024], b[:1024])
        signal.alarm(2)
        try:
            tm.matmul(a, b)
        except InterruptedError:
            check()
            os._exit(7)
    """
    assert python(SETUP + code) == "7"


def test_a_plan_made_during_a_call_does_not_outlive_a_new_thread_count(monkeypatch):
    def then_fewer_threads(*arguments):
        done = perform(*arguments)
        tm.set_num_threads(1)
        return done

    monkeypatch.setattr(shortcuts, "perform", then_fewer_threads)
    for _ in range(3):
        tm.set_num_threads(2)
        tm.matmul(np.ones((300, 300), "f"), np.ones((300, 300), "f"))
        assert not pool.shortcuts


def test_exit_while_another_thread_is_in_a_call():
    code = """
        check()
        operands = ones(2000, 10**7), ones(10**7, 2000)
        threading.stack_size(64 << 20)  # so that an ended thread's stack is unmapped at once
        for _ in range(2):
            threading.Thread(target=tm.matmul, args=operands, daemon=True).start()
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.6)
        last = SlowExit()
        time.sleep(1)
        print("done")
    """
    assert python(SETUP + code, timeout=30) == "done"


def test_idle_workers_sleep():
    code = """
        check(), time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before < 0.05)
    """
    assert python(SETUP + code, OPENBLAS_NUM_THREADS="1") == "True"


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="uses glibc's x86 constants"
)
def test_the_callers_float_mode_neither_counts_nor_changes():
    code = """
        import ctypes
        libm, a = ctypes.CDLL("libm.so.6"), np.random.default_rng(0).random((300, 300), "f")
        tiny = a * np.float32(1e-21)
        expected = tm.matmul(a, a).tobytes(), tm.matmul(tiny, tiny).tobytes()
        mode = (ctypes.c_uint32 * 8)()
        libm.fegetenv(mode)
        mode[7] = wanted = 0x1F80 | 0x4000 | 0x8040  # MXCSR: round up, flush to zero
        libm.fesetenv(mode)
        same = (tm.matmul(a, a).tobytes(), tm.matmul(tiny, tiny).tobytes()) == expected
        libm.fegetenv(mode)
        print(same, mode[7] & ~0x3F == wanted)
    """
    assert python(SETUP + code) == "True True"


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [("3", "5", 3), ("", "5,2", 5), ("", "many", system.usable_cores()), ("zero", "", "refused")],
)
def test_threads_from_the_environment(ours, theirs, expected):
    code = """
        import tilemul as tm
        try:
            print(tm.get_num_threads())
        except ValueError as error:
            print("refused" * ("TILEMUL_NUM_THREADS" in str(error)))
    """
    assert python(code, TILEMUL_NUM_THREADS=ours, OMP_NUM_THREADS=theirs) == str(expected)


@pytest.mark.parametrize("cap", ["generic", "avx2", "amx", "neon"])
def test_the_cap_on_the_instruction_set(cap):
    code = """
        from tilemul.cpu import host
        check()
        print(host.isa().name)
    """
    usable = [
        isa.name for isa in isas.usable(compiler.host_features() | system.arm_features(), cap)
    ]
    assert python(SETUP + code, TILEMUL_ISA=cap) in usable[: 1 + (usable[0] == "amx")]


def test_only_what_is_usable():
    def best(features, cap=""):
        return isas.usable(features, cap)[0].name

    everything = frozenset(name for isa in isas.ISAS[:7] for name in isa.features)
    assert (best(everything), best(everything, "avx512")) == ("amx", "avx512")
    assert best(everything - {"avx512bw"}) == "avx_vnni"
    assert best(everything - {"fma"}, "avx2") == best(everything, "neon") == "generic"
    assert best(frozenset({"neon", "dotprod"})) == "neon_dot"
    with pytest.raises(ValueError, match="TILEMUL_ISA is 'sse9'"):
        best(everything, "sse9")


@pytest.mark.parametrize(("permitted", "expected"), [(True, "amx"), (False, "avx512_bf16")])
def test_amx_needs_the_kernels_permission(monkeypatch, permitted, expected):
    everything = frozenset(name for isa in isas.ISAS[:7] for name in isa.features)
    monkeypatch.delenv("TILEMUL_ISA", raising=False)
    monkeypatch.setattr(compiler, "host_features", lambda: everything)
    monkeypatch.setattr(system, "arm_features", frozenset)
    monkeypatch.setattr(system, "permit_amx", lambda: permitted)
    monkeypatch.setattr(host, "_passes_trial", lambda _: True)
    assert host.isa.__wrapped__().name == expected


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs the cuda extra")
def test_tritons_llvm_may_come_second(tmp_path):
    """It comes first in the tests of CUDA. The empty cache makes ours compile on both sides."""
    code = """
        check(1, 1, 1)
        from triton._C.libtriton import llvm
        llvm.init_targets()
        check(1, 1, 1, "float64")
    """
    python(SETUP + code, TILEMUL_CACHE_DIR=str(tmp_path))
