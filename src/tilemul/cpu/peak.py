"""This CPU's measured peak for a type: its multiply instruction, alone in a loop on each thread."""

import time

from ..core.dtypes import DType
from . import isa as isas
from . import kernels, runtime
from .specs import PeakSpec, Work

_CHAINS = 12  # more than any core's latency times its rate
_TURNS = 100_000
_TASKS_A_THREAD = 50


def operations_a_second(dtype: DType, seconds: float = 0.2) -> float:
    """The best rate seen over about `seconds`; a multiply and an add are two operations."""
    isa, threads = isas.host(), runtime.get_num_threads()
    instruction = isa.instruction_for(dtype)
    task = kernels.address(isa, PeakSpec(instruction, _CHAINS, _TURNS))
    tasks = _TASKS_A_THREAD * threads
    record = runtime.words(Work(task, 0, tasks, threads, 0, True))
    runtime.start(threads)
    best, end = float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        runtime.launch(record)
        best = min(best, time.perf_counter() - start)
    return 2 * isa.lanes(instruction.operand) * _CHAINS * _TURNS * tasks / best
