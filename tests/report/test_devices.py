"""Devices, the catalogue, `explain` and `profile`."""

import math
import pickle
import sys
import threading

import numpy as np
import pytest
import threadpoolctl
from reference import python, random

import tilemul as tm
from tilemul.core import devices
from tilemul.cpu.runtime import pool

V1, V2, V3, V4, V5 = tm.TensorCoreGeneration
FLOAT8 = {"float8_e4m3fn", "float8_e5m2"}


def test_this_cpu_comes_first_and_is_measured():
    cpu = tm.devices()[0]
    assert (cpu.core_id, cpu.device, cpu.generation) == (0, (1, 0), None)
    assert 1e-3 < cpu.peak("float64") < cpu.peak("float32") <= cpu.peak_tops < 1e3
    assert cpu.peak(np.float32) == cpu.peak("float32")
    assert 0.1 < cpu.memory_bandwidth < 1e4
    assert {"float32", "bfloat16", "int8"} <= cpu.precision_modes
    assert 0 <= cpu.utilization <= 1
    assert pickle.loads(pickle.dumps(cpu)) == cpu == tm.devices()[0]


@pytest.mark.parametrize(("cores_had", "measurements"), [(10**6, 1), (0, 2)], ids=["idle", "busy"])
def test_figures_are_kept_for_other_processes_unless_the_machine_was_busy(
    tmp_path, cores_had, measurements
):
    code = f"import time; time.process_time = lambda: {cores_had} * time.perf_counter()\n"
    code += "import tilemul as tm; print(tm.devices()[0].peak_tops)"
    assert len({python(code, TILEMUL_CACHE_DIR=str(tmp_path)) for _ in range(2)}) == measurements


def test_generations():
    expected = {(7, 0): V1, (7, 2): V1, (7, 5): V2, (8, 0): V3, (8, 7): V3, (8, 9): V4}
    expected |= {(9, 0): V4, (10, 0): V5, (11, 0): V5, (12, 1): V5}
    assert {x: V1.from_compute_capability(*x) for x in expected} == expected
    assert V1.supported_data_types() == {"float16"}
    assert V2.supported_data_types() == {"float16", "int8", "int4"}
    assert V3.supported_data_types() == {"float16", "int8", "int4", "bfloat16", "tf32"}
    assert V4.supported_data_types() == {"float16", "int8", "bfloat16", "tf32", *FLOAT8}
    assert V5.supported_data_types() == V4.supported_data_types() | {"float6", "float4"}
    with pytest.raises(ValueError, match=r"6\.1 has no tensor cores"):
        V1.from_compute_capability(6, 1)


def test_names():
    named = tm.TensorCore.named
    h100 = named("H100 SXM")
    assert (h100.peak("bfloat16"), h100.peak_tops, h100.memory_bandwidth) == (989.4, 1978.9, 3352)
    assert (h100.generation, h100.architecture, h100.utilization) == (V4, "Hopper", 0)
    assert named("h100") == named("NVIDIA H100 80GB HBM3") == h100
    assert named("v100").name == "V100 SXM"
    assert named("A100").memory_bandwidth == 2039
    assert named("NVIDIA A100-SXM4-40GB").memory_bandwidth == 1555
    assert "float64" in named("A100").precision_modes - named("A10").precision_modes
    with pytest.raises(ValueError, match="nearest are RTX 4090"):
        named("RTX 4099")
    with pytest.raises(ValueError, match="no instruction for 'int8'"):
        named("V100").peak("int8")


@pytest.mark.parametrize("card", tm.TensorCore.catalogue(), ids=lambda card: card.name)
def test_each_peak_is_a_power_of_two_for_a_multiprocessor_and_a_cycle(card):
    assert card.generation.supported_data_types() <= card.precision_modes <= set(card.peaks)
    cycles = card.cores * devices._cards()[card.name]["clock"] * 1e6
    for mode, tops in card.peaks.items():
        off = math.log2(tops * 1e12 / cycles)
        faster_clock = mode in ("float32", "float64") and card.capability[0] in (9, 10)
        assert abs(off - round(off)) < (0.12 if faster_clock else 0.03), mode


def test_a_card_that_is_not_listed():
    card = devices.gpu("NVIDIA GeForce RTX 4070", (8, 9), 46, 2475, 504)
    assert (card.generation, card.memory_bandwidth) == (V4, 504)
    assert card.peak("float16") == pytest.approx(58.3, 0.01)
    assert devices.gpu("NVIDIA Future", (14, 0), 200, 2000, 9000).generation == V5
    for name, capability in (("NVIDIA GeForce GTX 1660", (7, 5)), ("Tesla P100", (6, 0))):
        card = devices.gpu(name, capability, 22, 1785, 192)
        assert (card.generation, card.precision_modes) == (None, set())


def test_explain_gives_the_plan():
    a, b = np.empty((1024, 1024), "f"), np.empty((1024, 1024), "f")
    report = tm.explain(a, b, bias=b[0], activation="gelu")
    assert (report.bound, report.threads, report.operations) == ("compute", 2, 2**31)
    assert 0 < report.roofline_seconds <= report.seconds
    assert all(
        f"# {name}" in report.assembly for name in ("Microkernel", "PackKernel", "EpilogueKernel")
    )
    assert report.kernel in str(report)
    assert report.kernel in report._repr_html_()
    assert tm.explain(a[:1], b).bound == "memory"
    assert tm.explain(a[:4, :4], b[:4, :4]).threads == 1
    assert tm.explain(a[:0], b).operations == 0
    store = tm.OutputStoreSpec.view(0, 1, mr=3).wrap(np.empty_like(a))
    assert tm.explain(a, b, out=store).tile[0] == 3


def test_explain_runs_no_product(monkeypatch):
    a, b, out = random((9, 70), "uint8"), tm.pack(random((70, 8), "int8")), np.zeros((9, 8), "i")
    tm.devices()
    with monkeypatch.context() as patch:
        patch.setattr(pool, "launch", None)
        tm.explain(a, b, out=out, a_zero_point=3, b_zero_point=2)
    assert not out.any()
    assert (tm.matmul(a, b, a_zero_point=3) == (a.astype(int) - 3) @ b.unpack()).all()


def test_explain_advises_only_where_much_is_gained():
    a, b = np.empty((1, 8192), "f"), np.zeros((8192, 8192), "f")
    advice = tm.explain(a, b).advice
    assert any("int8" in change and gain > 2 for change, gain in advice)
    assert "int8" in str(tm.explain(a, b))
    assert not tm.explain(a[:, :64], tm.pack(b[:64, :64], "int4"), precision="int8").advice


def test_explain_refuses_what_matmul_does():
    a = np.ones((2, 3))
    for error, message, arguments in (
        (ValueError, "K is 3", {}),
        (TypeError, "'bais'", {"bais": 1}),
        (TypeError, "on must be", {"on": 3}),
    ):
        with pytest.raises(error, match=message):
            tm.explain(a, a, **arguments)


def test_profile_has_an_entry_for_each_call(tmp_path):
    a, codes = random((64, 96)), random((8, 8), "uint8")
    for _ in range(2):
        tm.matmul(a, a.T)  # which then has a shortcut
    with tm.profile() as calls:
        for _ in range(3):
            tm.matmul(a, a.T)
        with tm.profile() as inner:
            tm.matmul(codes, codes, a_zero_point=1, b_zero_point=2)
        tm.matmul(a[:0], a.T)
        thread = threading.Thread(target=tm.matmul, args=(a, a[0]))
        thread.start(), thread.join()
    tm.matmul(a, a.T)
    assert (len(calls), len(inner), len(calls[1:3])) == (6, 1, 2)
    assert (calls[0].shape, calls[0].operations) == ("64 x 96 x 64", 2 * 64 * 96 * 64)
    assert all(0 <= call.share <= 1 and call.seconds > 0 for call in calls)
    assert sorted(group.calls for group in calls.groups()) == [1, 1, 1, 3]
    assert str(calls).count("64 x 96 x 64") == 1
    assert "64 x 96 x 64" in calls._repr_html_()
    calls.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert pool.shortcuts  # once it is off, calls skip Python again


def test_an_empty_profile_and_a_missing_extra(monkeypatch):
    with pytest.raises(KeyError), tm.profile() as calls:
        raise KeyError
    tm.matmul([1.0], [1.0])
    assert "0 calls" in str(calls)
    assert calls.plot().axes
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        calls.plot()


@pytest.mark.parametrize("user_api", [None, "blas"])
def test_threadpoolctl_limits_the_threads(user_api):
    a = np.empty((512, 512), "f")
    with threadpoolctl.threadpool_limits(1, user_api):
        assert tm.get_num_threads() == tm.explain(a, a).threads == 1
    assert tm.get_num_threads() == 2


def test_threadpoolctl_before_the_first_call():
    code = """
        import numpy, threadpoolctl, tilemul
        with threadpoolctl.threadpool_limits(1):
            print(tilemul.get_num_threads())
        print(tilemul.get_num_threads())
    """
    assert python(code, TILEMUL_NUM_THREADS="3").split() == ["1", "3"]
