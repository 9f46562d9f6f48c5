"""This CPU's limits, measured by generated loops on every thread."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.dtypes import DType
from . import isa as isas
from . import kernels, runtime
from .specs import PeakSpec, ReadSpec, Work

_CHAINS = 12  # more than any core's latency times its rate
_TURNS = 100_000
_TASKS_A_THREAD = 50
_READ = ReadSpec(streams=8, length=(256 << 10) - 64)  # several streams are faster than one


def operations_a_second(dtype: DType, seconds: float = 0.2) -> float:
    """The best rate of the type's instruction, alone in a loop. A multiply and an add are two."""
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


def memory_reader(size: int) -> Callable[[], object]:
    """A function that reads about `size` bytes once, as fast as memory gives them."""
    threads, tasks = runtime.get_num_threads(), round(size / (_READ.streams * _READ.length))
    work = Work(kernels.address(isas.host(), _READ), 0, tasks, threads, 0, True)
    runtime.start(threads)
    memory = np.ones(tasks * _READ.streams * _READ.length, np.uint8)
    return partial(runtime.launch, runtime.words(work), memory)
