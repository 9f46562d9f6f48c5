"""A problem's plan on a card: its schedule, its kernels and their workspace."""

from typing import NamedTuple

from ..core.counting import round_up
from ..core.devices import TensorCore
from ..core.outline import Outline
from ..core.problem import RESULT, Problem
from . import schedule as schedules
from .codegen.product import accumulator, generate_product
from .codegen.source import Kernel
from .codegen.store import block_of, generate_epilogue
from .codegen.wmma import SIDE, generate_wmma
from .compiler import compiled, has_triton_before
from .schedule import Schedule, Sizes

# For the forecast alone: what tuned libraries reach of a data sheet's figures, and a launch.
_SHARE_OF_PEAK, _SHARE_OF_BANDWIDTH, _KERNEL_SECONDS = 0.7, 0.85, 3e-6


class Plan(NamedTuple):
    problem: Problem
    schedule: Schedule
    kernels: tuple[Kernel, ...]  # in the order that they run
    workspace: int  # bytes


def plan(
    problem: Problem, core: TensorCore, aligned: bool = True, schedule: Schedule | None = None
) -> Plan:
    """Compiles nothing."""
    schedules.check(problem, core)
    if (planes := problem.packing) and not planes.weights.scheme:  # just a matrix, [column][k]
        a, b, *others = problem.tensors
        b = b._replace(row=b.dtype.size, column=planes.cell * b.dtype.size)
        problem = problem._replace(tensors=(a, b, *others))
    problem = problem if problem.window else problem.simplified()
    schedule = schedule or schedules.choose(problem, core, aligned)
    batch, m, _, n = Sizes.of(problem)
    if schedule.family == "wmma":
        acc, padding = accumulator(problem, schedule), SIDE
        first = generate_wmma(problem, schedule)
    else:
        acc, padding = problem.types.acc, 1
        first = generate_product(problem, schedule, aligned, core.cores)
    if problem.selection:
        keys = batch * m * block_of(problem) * problem.tensors[RESULT].dtype.size
        return Plan(problem, schedule, (first,), keys)
    if schedule.family == "triton" and schedule.splits == 1:
        return Plan(problem, schedule, (first,), 0)
    epilogue = generate_epilogue(problem, aligned, acc, schedule.splits, padding)
    elements = batch * round_up(m, padding) * round_up(n, padding)
    return Plan(problem, schedule, (first, epilogue), schedule.splits * elements * acc.size)


def outline(chosen: Plan, core: TensorCore, traffic: list[int]) -> Outline:
    schedule, sizes, capability = chosen.schedule, Sizes.of(chosen.problem), core.capability
    assert capability
    peak, bandwidth = core.peak(schedule.mode) * 1e12, core.memory_bandwidth * 1e9
    tiles = sizes.tiles(schedule.rows, schedule.columns) * schedule.splits
    work = round_up(tiles, core.cores) * 2 * schedule.rows * schedule.columns * sizes.k
    compute = work / schedule.splits / (peak * _SHARE_OF_PEAK)
    memory = (sum(traffic) + 2 * chosen.workspace) / (bandwidth * _SHARE_OF_BANDWIDTH)
    notes = {
        "implicit GEMM": chosen.problem.window,
        "TMA, persistent": schedule.tma,
        f"{schedule.stages} stages": schedule.stages > 1,
        f"split-K in {schedule.splits}": schedule.splits > 1,
    }
    packs = [
        f"{name}, as {schedule.mode} in registers"
        for name, tensor in zip("ab", chosen.problem.tensors, strict=False)
        if tensor.dtype.name != schedule.mode
    ]
    return Outline(
        kernel=", ".join([schedule.family, *(note for note, holds in notes.items() if holds)]),
        instruction=f"{_instruction(schedule, core)} on {schedule.mode}",
        tile=(schedule.rows, schedule.columns),
        blocks=(schedule.rows, schedule.depth, schedule.columns),
        threads=chosen.kernels[0].grid * 32 * schedule.warps,
        packs=tuple(packs),
        seconds=max(compute, memory) + _KERNEL_SECONDS * len(chosen.kernels),
        peak=peak,
        bandwidth=lambda _: bandwidth,
        assembly=lambda: "\n".join(
            compiled(x, capability, core.shared_memory).ptx for x in chosen.kernels
        ),
    )


def _instruction(schedule: Schedule, core: TensorCore) -> str:
    assert core.capability
    if schedule.family == "wmma":
        return "wmma"
    if schedule.mode not in core.precision_modes:
        return "fma"
    if schedule.mode == "float64" or schedule.rows < 64:
        return "mma"
    if schedule.mode == "int8" and core.capability[0] > 9 and has_triton_before(3, 8):
        return "mma"
    return {9: "wgmma", 10: "tcgen05", 11: "tcgen05"}.get(core.capability[0], "mma")
