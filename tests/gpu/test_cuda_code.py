"""The real code for every generation, compiled without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  # which teaches NumPy the narrow floats' names
import numpy as np
import pytest

import tilemul as tm
from tilemul.core.dldevice import DLDevice
from tilemul.cuda import plan
from tilemul.cuda.codegen.lookup import generate_lookup
from tilemul.cuda.codegen.select import generate_select
from tilemul.cuda.compiler import compiled, has_triton_before
from tilemul.cuda.weights import planes_for
from tilemul.dispatch.lowering.convolution import convolution
from tilemul.dispatch.lowering.product import MATMUL
from tilemul.dispatch.lowering.search import searching
from tilemul.dispatch.statement import stated
from tilemul.dispatch.tracing import record

triton = pytest.importorskip("triton", reason="needs the cuda extra, which is for Linux")
TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


def planned(card, a, b, precision=None, operation=MATMUL, fused=False):
    bias = np.empty(b.shape[0 if len(b.shape) > 2 else 1], "f") if fused else None
    steps = record(None, bias, None, "gelu" if fused else None, None)
    problem = stated(operation, a, b, None, None, precision, steps).problem
    if problem.packing:
        problem = problem._replace(packing=planes_for(DLDevice(2, 0), problem.packing.weights))
    return plan.plan(problem, tm.TensorCore.named(card))


def machine_code(kernel, card, folder):
    """Checks what a launch relies on, and gives the PTX and the machine's own instructions."""
    core = tm.TensorCore.named(card)
    code, cubin = compiled(kernel, core.capability, core.shared_memory), folder / "kernel.cubin"
    declared = re.findall(r"\.param \.[a-z](\d+) [^,)]*kernel_param_\d+", code.ptx)
    ours = ["32" if parameter.type == "i32" else "64" for parameter in kernel.parameters]
    assert declared == ours + ["64"] * code.hidden
    if kernel.family == "wmma":
        (folder / "kernel.ptx").write_text(code.ptx)
        architecture = "-arch=sm_{}{}".format(*core.capability)
        subprocess.run(
            [TOOLS / "ptxas", architecture, folder / "kernel.ptx", "-o", cubin], check=True
        )
    else:
        assert re.search(rf"\.reqntid {32 * kernel.warps}\b", code.ptx)
        cubin.write_bytes(code.image)
    usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", cubin], text=True)
    if (card, " STACK:8 " in usage) == ("RTX 5090", True) and has_triton_before(3, 7):
        # That ptxas passes TMA's fallback an argument on the stack, which is never read back.
        assert "LDL" not in subprocess.check_output([TOOLS / "nvdisasm", cubin], text=True)
    else:
        assert " STACK:0 " in usage, f"it spills: {usage}"
    return code.ptx


INSTRUCTIONS = {
    "V100": {"float16": r"wmma\.mma.*f32", "bfloat16": "fma", "int8": "fma"},
    "T4": {"float16": r"wmma\.mma.*f32", "int8": r"wmma\.mma.*s8", "uint8": r"wmma\.mma.*u8"},
    "A100": {
        "bfloat16": r"mma\.sync.*bf16",
        "int8": r"mma\.sync.*s8",
        "float64": r"mma\.sync.*f64",
        "tf32": r"mma\.sync.*tf32",
    },
    "A10": {
        "float16": r"mma\.sync.*f16",
        "float8_e4m3fn": r"mma\.sync.*f16",
        "float64": "fma",
        "float32": "fma",
    },
    "RTX 4090": {"float8_e4m3fn": r"mma\.sync.*e4m3", "uint8": r"mma\.sync.*s8"},
    "H100": {
        **{"bfloat16": "wgmma.*bf16", "int8": "wgmma.*s8", "float8_e4m3fn": "wgmma.*e4m3"},
        **{"float8_e5m2": "wgmma.*e5m2", "tf32": "wgmma.*tf32", "float64": r"mma\.sync.*f64"},
    },
    "B200": {
        "float16": r"tcgen05\.mma.*f16",
        "int8": r"mma\.sync.*s8" if has_triton_before(3, 8) else r"tcgen05\.mma.*i8",
        "float8_e4m3fn": r"tcgen05\.mma.*f8",
        "tf32": r"tcgen05\.mma.*tf32",
    },
    "RTX 5090": {"bfloat16": r"mma\.sync.*bf16", "float8_e4m3fn": r"mma\.sync.*e4m3"},
}


@pytest.mark.parametrize(
    ("card", "mode"), [(card, mode) for card, modes in INSTRUCTIONS.items() for mode in modes]
)
def test_each_type_gets_its_instruction(card, mode, tmp_path):
    a = np.empty((4096, 4096), "f" if mode == "tf32" else mode)
    precision = mode if mode == "tf32" else "float8_e4m3fn" if "float8" in mode else None
    chosen = planned(card, a, a.T, precision, fused=mode != "int8")
    first, *_ = (machine_code(kernel, card, tmp_path) for kernel in chosen.kernels)
    assert re.search(INSTRUCTIONS[card][mode], first)
    assert ("cp.async.bulk.tensor" in first) == chosen.schedule.tma
    assert tm.explain(a, a.T, on=card, precision=precision).instruction.split()[0] in first
    assert "mma" not in first or INSTRUCTIONS[card][mode] != "fma"


@pytest.mark.parametrize(
    ("m", "dtype", "format", "precision", "instruction"),
    [
        (1, "bfloat16", "int4", None, "mma.*bf16"),
        (512, "float16", "mxfp4", None, "wgmma.*f16"),
        (512, "bfloat16", "int8", "int8", "wgmma.*s8"),
        (16, "float32", "float8_e4m3fn", None, "fma"),
        (512, "float32", None, "bfloat16", "wgmma.*bf16"),
        (512, "float32", None, "int8", "wgmma.*s8"),
        (512, "float32", None, "float8_e4m3fn", "wgmma.*e4m3"),
    ],
)
def test_formats_and_precisions(m, dtype, format, precision, instruction, tmp_path):
    a, b = np.empty((m, 2048), dtype), tm.pack(np.zeros((2048, 2048), "f"), format)
    chosen = planned("H100", a, b, precision)
    assert chosen.kernels[0].grid >= 128
    first, *_ = (machine_code(kernel, "H100", tmp_path) for kernel in chosen.kernels)
    assert re.search(instruction, first)
    assert first in tm.explain(a, b, on="H100", precision=precision).assembly


def test_sines_and_remainders_compile(tmp_path):
    a, steps = np.empty((16, 16), "f"), record(None, None, None, None, lambda y: np.sin(y) % 0.3)
    problem = stated(MATMUL, a, a, None, None, None, steps).problem
    (kernel,) = plan.plan(problem, tm.TensorCore.named("H100")).kernels
    assert ".f64" in machine_code(kernel, "H100", tmp_path)


def test_convolution_and_search(tmp_path):
    for dtype, layout, shape in (
        ("float16", "NHWC", (8, 56, 56, 64)),
        ("uint8", "NCHW", (8, 64, 56, 56)),
    ):
        operation, w = convolution(2, 1, 1, 1, 1, layout, 0, ""), np.zeros((64, 64, 3, 3), dtype)
        chosen = planned("A100", np.empty(shape, dtype), tm.pack_filter(w), None, operation, True)
        assert "mma.sync" in machine_code(chosen.kernels[0], "A100", tmp_path)
    chosen = planned(
        "A100", np.empty((3, 64), "e"), np.empty((64, 9000), "e"), None, searching(5, True)
    )
    index = chosen.problem.tensors[2].dtype
    for how in ((False,), (True,), (True, index)):
        assert "st.global" in machine_code(generate_select(chosen.problem, *how), "A100", tmp_path)


@pytest.mark.parametrize(
    ("dtype", "format"), [("f", "int4"), ("f", "mxfp4"), ("f", "float8_e4m3fn"), ("D", None)]
)
def test_lookup(dtype, format, tmp_path):
    held = tm.pack(np.zeros((256, 40), dtype), format)._weights
    kernel = generate_lookup(planes_for(DLDevice(2, 0), held), 3)
    assert "st.global" in machine_code(kernel, "H100", tmp_path)


def small_kernel():
    return planned("H100", np.empty((16, 64), "e"), np.empty((64, 16), "e")).kernels[0]


def test_another_assembler_does_not_get_this_ones_kernels(tmp_path):
    """Its stand-in says that it is another build, and fails if it is asked to assemble."""
    ptxas = tmp_path / "ptxas"
    ptxas.write_text('#!/bin/sh\necho "release 12.8, V12.8.1"\n[ "$1" = --version ]\n')
    ptxas.chmod(0o700)
    compiled(small_kernel(), (9, 0), 200_000)
    script = "import test_cuda_code as x; x.compiled(x.small_kernel(), (9, 0), 200_000)"
    child = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ
        | {"TMPDIR": str(tmp_path)}
        | {f"TRITON_PTXAS{x}_PATH": str(ptxas) for x in ("", "_BLACKWELL")},
        capture_output=True,
        text=True,
    )
    assert "`ptxas` failed" in child.stderr


def test_an_older_driver_gets_ptx_that_it_can_assemble(tmp_path):
    a = np.empty((4096, 4096), "bfloat16")
    code = compiled(planned("H100", a, a.T, fused=True).kernels[0], (9, 0), 227 << 10)
    code = code._replace(toolkit=(13, 1))  # as from Triton 3.9
    assert code.image_for((13, 0)) == code.image
    ptx = code.image_for((12, 8))
    assert b".version 8.7\n" in ptx
    assert not re.search(rb"\b(add|sub|mul)\.f32", ptx)  # without .rn, a driver may fuse them
    (tmp_path / "kernel.ptx").write_bytes(ptx.removesuffix(b"\0"))
    subprocess.run([TOOLS / "ptxas", "-arch=sm_90a", "kernel.ptx"], cwd=tmp_path, check=True)


def test_the_roofline_of_a_card():
    a = np.empty((8192, 8192), "bfloat16")
    large, one_row = (
        tm.explain(a, a, on="H100"),
        tm.explain(a[:1], a, on=tm.TensorCore.named("H100")),
    )
    assert (large.bound, one_row.bound) == ("compute", "memory")
    assert large.roofline_seconds == pytest.approx(2 * 8192**3 / 989.4e12)
    assert one_row.roofline_seconds == pytest.approx(a.nbytes / 3352e9, 0.01)
    assert any("int4" in advice.change for advice in one_row.advice)
