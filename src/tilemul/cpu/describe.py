"""This CPU as a `TensorCore`, and a plan as an `Outline`, with the time to expect."""

from types import MappingProxyType

from .. import system
from ..core.counting import ceil_div
from ..core.devices import TensorCore
from ..core.dldevice import CPU
from ..core.dtypes import DTYPES
from ..core.outline import Outline
from ..jit import compiler
from .peak import limits as peak
from .peak.limits import Limits
from .runtime import kernels
from .runtime.program import Program, Summary
from .runtime.records import Kernel, encode
from .target.isa import Isa

_MODES = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8")
_JOIN_SECONDS = 1.5e-6  # to hand a program to other threads, and hear that they are done


def tensor_core() -> TensorCore:
    """A narrow float is widened to float32, and has its rate. int4 is with int8 activations."""
    limits = peak.limits()
    isa = limits.isa
    rows = {mode: isa.instruction_for(DTYPES[mode]) for mode in _MODES}
    rows["int4"] = isa.instruction_for_levels(8)
    return TensorCore(
        name=f"CPU ({compiler.host_name()})",
        architecture=f"{system.architecture()} {isa.name}",
        precision_modes=frozenset(rows),
        peaks=MappingProxyType({mode: limits.rate(row) / 1e12 for mode, row in rows.items()}),
        memory_bandwidth=limits.bandwidths[-1] / 1e9,
        source="measured",
        device=CPU,
        cores=limits.threads,
        busy=system.cpu_busy,
    )


def outline(isa: Isa, program: Program, operations: int, traffic: list[int]) -> Outline:
    """`traffic` is the bytes of each of the problem's tensors."""
    assert program.summary
    summary, measured = program.summary(), peak.limits()
    row, splits = summary.instruction, summary.step.record.grid.splits

    def assembly() -> str:
        found: list[Kernel] = []
        encode((summary.step.task, summary.step.record), lambda x: found.append(x) or 0)  # type: ignore[func-returns-value]
        ordered = sorted(dict.fromkeys(found), key=lambda x: "Micro" not in type(x).__name__)
        return "\n".join(f"# {type(x).__name__}\n{kernels.assembly(isa, x)}" for x in ordered)

    return Outline(
        kernel=f"{isa.name} {summary.kernel}" + f", split-K in {splits}" * (splits > 1),
        instruction=f"{row.mnemonic or 'multiply and add'} "
        f"on {isa.lanes(row.operand)} x {row.operand.name}",
        tile=summary.tile,
        blocks=summary.blocks,
        threads=summary.step.threads,
        packs=summary.packs,
        seconds=_seconds(summary, operations / summary.gain, sum(traffic), measured),
        peak=measured.rate(row) * summary.gain,
        bandwidth=measured.bandwidth,
        assembly=assembly,
    )


def _seconds(summary: Summary, operations: float, traffic: int, limits: Limits) -> float:
    isa, threads, count = limits.isa, min(summary.step.threads, limits.threads), summary.step.tasks
    # The planner assumes the table's rate for the instruction; here the measured one replaces it.
    row = summary.instruction
    assumed = operations / ((8 if row.acc.kind == "c" else 2) * isa.lanes(row.operand) * row.rate)
    multiplying = operations * limits.threads / limits.rate(row)
    alone = multiplying + max(0, summary.cycles - assumed) / limits.clock
    compute = alone * ceil_div(count, threads) / count
    share = threads / limits.threads
    memory = traffic / (limits.bandwidth(traffic / share) * share)
    # Each hides most of the other, unless they are nearly level.
    return float((compute**2 + memory**2) ** 0.5) + _JOIN_SECONDS * (threads > 1)
