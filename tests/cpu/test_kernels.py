"""The real code of every x86 instruction set, whether or not this CPU could run it."""

import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import MAIN_TYPES

import tilemul as tm
from tilemul import system
from tilemul.core.dtypes import DTYPES
from tilemul.core.expression import Expression
from tilemul.core.formats import Weights
from tilemul.cpu import host, planner
from tilemul.cpu.gemm.panels import panels_for
from tilemul.cpu.runtime import kernels
from tilemul.cpu.runtime.records import encode
from tilemul.cpu.runtime.scheduler import SCRATCH_BYTES
from tilemul.cpu.target import isa as isas
from tilemul.dispatch.lowering.product import MATMUL
from tilemul.dispatch.request import Request
from tilemul.dispatch.statement import state
from tilemul.dispatch.tracing import record
from tilemul.interop.numpy import NUMPY

x86 = pytest.mark.skipif(system.architecture() != "x86_64", reason="reads x86 assembly")
SETS = {isa.name: isa for isa in isas.ISAS}


def each_of(*names):
    return pytest.mark.parametrize("target", [SETS[name] for name in names], ids=names)


each_avx = each_of("avx2", "avx_vnni", "avx512", "avx512_vnni")


def kernels_of(program):
    found = []
    encode([step.record for step in program.steps], lambda kernel: found.append(kernel) or 0)
    return list(dict.fromkeys(found))


def without_probes(text):
    """Windows wants a large frame's pages touched in order, by a function of its own."""
    return re.sub(r"__chkstk, %r11\n\tcallq\t\*%r11", "", text)


def full_microkernel(program):
    return program.steps[0].record.blocking.microkernels[-2]


def planned(target, m, k, n, dtype, orders="CC", threads=2, fused=False):
    def form(rows, columns, order):
        size = np.dtype(dtype).itemsize
        strides = (columns * size, size) if order == "C" else (size, rows * size)
        return NUMPY, np.dtype(dtype), (rows, columns), strides

    bias, activation = (np.ones(1, dtype), "gelu") if fused else (None, None)
    program, names, forms, _, _ = record(None, bias, None, activation, None)
    operands = form(m, k, orders[0]), form(k, n, orders[1])
    problem = state(
        Request(MATMUL, *operands, None, None, None, None, program, forms, names)
    ).problem
    return planner.plan(target, problem, threads)


@x86
@each_avx
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8"])
def test_the_inner_loop_is_the_instruction_and_does_not_spill(target, dtype):
    tile = full_microkernel(planned(target, 1024, 1024, 1024, dtype))
    assert tile.instruction == target.instruction_for(DTYPES[dtype])
    assert tile.rows * tile.vectors >= 0.75 * target.registers
    text = kernels.assembly(target, tile)
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\tj\w+\t\1$", text, re.M | re.S)
    inner = max((body for _, body in loops), key=len)
    register = {32: "ymm", 64: "zmm"}[target.vector]
    products = re.findall(rf"{tile.instruction.mnemonic}.*%{register}", inner)
    assert len(products) == 4 * tile.rows * tile.vectors
    assert not re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm", inner)


@x86
@pytest.mark.parametrize(
    ("name", "dtype", "instruction", "count"),
    [
        ("avx512_bf16", "bfloat16", r"vdpbf16ps.*zmm", 96),
        *(
            ("amx", "bfloat16", "tdpbf16ps", 4),
            ("amx", "int8", "tdpbssd", 4),
            ("amx", "uint8", "tdpbuud", 4),
        ),
        *(("neon", "float32", r"fmla\tv\d+\.4s", 96), ("neon", "float64", r"fmla\tv\d+\.2d", 96)),
        *(("neon_dot", "int8", "sdot", 96), ("neon_dot", "uint8", "udot", 96)),
        *(("neon_i8mm", "int8", "smmla", 48), ("neon_i8mm", "uint8", "ummla", 48)),
    ],
)
def test_other_sets_have_their_instruction_and_do_not_spill(name, dtype, instruction, count):
    text = kernels.assembly(
        SETS[name], full_microkernel(planned(SETS[name], 1024, 1024, 1024, dtype))
    )
    loops = re.findall(
        r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\t(?:j|b\.|cb)\w+\t[^\n]*\1$", text, re.M | re.S
    )
    inner = max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))
    assert len(re.findall(instruction, inner)) >= count
    assert not re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm|\bq\d+, \[sp", inner)
    assert ("tilerelease" in text) == (name == "amx")


APPLE = "arm64-apple-macosx12.0"


@pytest.mark.parametrize(
    ("name", "dtype", "instruction", "count"),
    [
        ("neon_dot", "float32", r"fmla\.4s", 96),
        ("neon_dot", "int8", "sdot", 96),
        ("neon_i8mm", "int8", "smmla", 48),
    ],
)
def test_apple_silicons_code(name, dtype, instruction, count):
    target = SETS[name]
    tile = full_microkernel(planned(target, 1000, 1024, 1024, dtype))
    loops = re.findall(
        r"^(LBB\w+):((?:(?!^LBB).)*?)\t(?:b\.|cb)\w+\t[^\n]*\1$",
        kernels.assembly(target, tile, APPLE),
        re.M | re.S,
    )
    inner = max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))
    assert len(re.findall(instruction, inner)) >= count
    assert not re.search(r"\bq\d+, \[sp", inner)
    for spec in kernels_of(planned(target, 50, 777, 333, dtype, "FF", fused=True)):
        text = kernels.assembly(target, spec, APPLE)
        assert "_kernel:" in text
        assert not re.search(r"\b[xw]18\b|\tbl\t(?!_mem(cpy|set))", text)  # x18 is the system's


def test_bfloat16_precision_takes_the_bfloat16_instruction():
    a = NUMPY, np.dtype("f"), (512, 512), (2048, 4)
    for precision, name, mnemonic in (
        (None, "amx", "vfmadd"),
        ("bfloat16", "amx", "tdpbf16ps"),
        ("bfloat16", "avx512_bf16", "vdpbf16ps"),
    ):
        problem = state(
            Request(MATMUL, a, a, None, None, None, precision, Expression(), (), ())
        ).problem
        assert planner.plan(SETS[name], problem, 1).summary().instruction.mnemonic == mnemonic


@x86
@each_of("avx2", "avx512_vnni", "amx")
@pytest.mark.parametrize("dtype", MAIN_TYPES)
def test_every_kernel_compiles_stands_alone_and_ends_clean(target, dtype):
    shapes = [(50, 77, 333, "CC"), (50, 777, 333, "FF"), (1, 999, 2001, "CC"), (2, 999, 77, "CF")]
    plans = [planned(target, m, k, n, dtype, orders, fused=True) for m, k, n, orders in shapes]
    for spec in {spec for each in plans for spec in kernels_of(each)}:
        text = without_probes(kernels.assembly(target, spec))
        assert not re.search(r"call\w*\t(?!mem(cpy|set))", text)
        assert "vzeroupper" in text or not re.search(r"%[yz]mm([0-9]|1[0-5])\b", text)


@x86
@each_avx
@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4", "float8_e4m3fn"])
def test_quantised_kernels_compile_to_their_instructions(monkeypatch, target, format):
    monkeypatch.setattr(host, "isa", lambda: target)
    weights = tm.pack(np.ones((256, 70), "f"), format)  # which runs no kernel
    for m, precision in ((1, None), (50, None), (50, "int8")):
        a = NUMPY, np.dtype("f"), (m, 256), (1024, 4)
        request = Request(
            MATMUL, a, weights._kind, None, None, None, precision, Expression(), (), ()
        )
        chosen = planner.plan(target, state(request).problem, 1)
        summary = chosen.summary()
        assert ("int8" in summary.kernel) == (precision == "int8" and "float" not in format)
        for spec in kernels_of(chosen):
            text = without_probes(kernels.assembly(target, spec))
            assert "\tcall" not in text
            assert summary.instruction.mnemonic in text or "Microkernel" not in type(spec).__name__


sizes = st.integers(0, 26).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@settings(max_examples=500)
@example(SETS["avx512_vnni"], (1, 40_000, 32_000), "uint8", "CC", False)
@given(
    st.sampled_from(isas.ISAS),
    st.tuples(sizes, sizes, sizes),
    st.sampled_from([*MAIN_TYPES, "int16"]),
    st.sampled_from(["CC", "CF", "FC", "FF"]),
    st.booleans(),
)
def test_scratch_is_bounded_and_threads_never_change_the_order(target, shape, dtype, orders, fused):
    plans = [planned(target, *shape, dtype, orders, threads, fused) for threads in (1, 2, 192)]
    assert all(each.steps[0].scratch + each.workspace <= SCRATCH_BYTES for each in plans)
    orders = {
        (x.kernel, x.instruction, x.tile, x.blocks[1], x.step.record.grid.task_k)
        for x in (each.summary() for each in plans)
    }
    assert len(orders) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_one_float_row_reads_packed_weights_in_place(dtype):
    """Their panels are deeper than float32's instruction."""
    target, held = SETS["avx512_bf16"], Weights(4096, 4096, DTYPES[dtype], False)
    a = NUMPY, np.dtype("f"), (1, 4096), (16384, 4)
    request = Request(
        MATMUL, a, panels_for(target, held), None, None, None, None, Expression(), (), ()
    )
    assert not planner.plan(target, state(request).problem, 1).steps[0].record.b.pack
