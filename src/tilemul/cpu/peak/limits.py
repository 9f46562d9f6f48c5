"""This CPU's limits, measured by generated loops on every thread."""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ... import system
from ...core.dtypes import FLOAT32
from ...jit import cache as disk
from ...jit import compiler
from .. import host
from ..runtime import pool
from ..runtime.program import Program, Step, link, slot
from ..target.isa import Instruction, Isa
from .kernels import PeakKernel, ReadKernel

_CHAINS = 12  # more than any core's latency times its rate
_TURNS = 20_000
_TASKS_A_THREAD = 20
_SECONDS = 0.04  # for each figure
_FAIR_SHARE = 0.8  # of the cores' time. With less the machine was busy, and figures are not kept.
# Several streams are faster than one. Memory serves long ones best; a cache holds short ones.
_FAR, _NEAR = (ReadKernel(streams=8, length=(size << 10) - 64) for size in (256, 16))


class Limits(NamedTuple):
    isa: Isa
    threads: int
    rates: list[float]  # operations a second, for each of the set's instructions
    sizes: list[float]  # bytes
    bandwidths: list[float]  # bytes a second, reading so many again and again

    def rate(self, instruction: Instruction) -> float:
        if instruction.acc.kind == "c":
            instruction = self.isa.instruction_for(instruction.acc.part)
        return self.rates[self.isa.instructions.index(instruction)]

    def bandwidth(self, size: float) -> float:
        costs = [1 / bandwidth for bandwidth in self.bandwidths]
        return 1 / float(np.interp(math.log(max(size, 1)), np.log(self.sizes), costs))

    @property
    def clock(self) -> float:
        """Cycles a second, as the planner counts them."""
        fma = self.isa.instruction_for(FLOAT32)
        return self.rate(fma) / (2 * self.isa.lanes(FLOAT32) * fma.rate * self.threads)


_known: dict[tuple[Isa, int], Limits] = {}


def limits(again: bool = False) -> Limits:
    """For the threads that a call may use. Measured once, and kept in the kernel cache."""
    isa, threads = host.isa(), min(pool.get_num_threads(), system.usable_cores())
    if again or (isa, threads) not in _known:
        kept = None if again else disk.fetch(_key(isa, threads))
        _known[isa, threads] = Limits(isa, threads, *json.loads(kept or _measure(isa, threads)))
    return _known[isa, threads]


def _key(isa: Isa, threads: int) -> str:
    return repr((compiler.toolchain(), system.machine(), system.caches(), isa, threads))


def _measure(isa: Isa, threads: int) -> bytes:
    level2, level3 = system.caches().level2 * threads, system.caches().level3
    far = min(max(256 << 20, 4 * level3, 16 * level2), 1 << 30)
    memory = np.ones(far, np.uint8)
    sizes = [level2 // 2, *(level2 << i for i in range(1, 7) if level2 << i < far // 2), far]
    jobs = [_arithmetic(isa, row, threads) for row in isa.instructions]
    jobs += [_reader(isa, memory[:size], threads) for size in sizes]
    start, used = time.perf_counter(), time.process_time()
    # In turns, so that a busy moment spoils no figure.
    turns = [[amount / _best(job, _SECONDS / 4) for job, amount in jobs] for _ in range(4)]
    best, count = list(map(max, *turns)), len(isa.instructions)
    figures = json.dumps([best[:count], sizes, best[count:]]).encode()
    if time.process_time() - used > _FAIR_SHARE * threads * (time.perf_counter() - start):
        disk.keep(_key(isa, threads), figures)
    return figures


def _best(job: Callable[[], object], seconds: float) -> float:
    best, end = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or best == math.inf:
        job()
        best = min(best, time.perf_counter() - start)
    return best


def _arithmetic(isa: Isa, row: Instruction, threads: int) -> tuple[Callable[[], object], int]:
    """A job of that instruction alone, and its operations. A multiply and an add are two."""
    chains, tasks = _CHAINS // row.registers, _TASKS_A_THREAD * threads
    program = link(
        isa, Program([Step(PeakKernel(row, chains, _TURNS), (), [], tasks, threads, math.inf)])
    )
    operations = (4 if row.height == 2 else 2) * isa.lanes(row.operand) * chains * _TURNS * tasks
    return partial(pool.launch, program), operations


def _reader(isa: Isa, memory: "np.ndarray", threads: int) -> tuple[Callable[[], object], int]:
    """A job that reads the memory, and its bytes. A small one is read many times over."""
    spec = _FAR if memory.size >= 8 * threads * _FAR.streams * _FAR.length else _NEAR
    piece = spec.streams * spec.length
    times = 32 if memory.size < system.caches().level2 * threads else 1
    tasks = max(1, memory.size // piece) * times
    if memory.size < piece:
        memory = np.ones(piece, np.uint8)
    program = link(isa, Program([Step(spec, (), [slot(0), slot(1)], tasks, threads, math.inf)]))
    return partial(pool.launch, program, memory, times), tasks * piece


def memory_reader(size: int) -> Callable[[], object]:
    """A function that reads about `size` bytes once, as fast as memory gives them."""
    return _reader(host.isa(), np.ones(size, np.uint8), pool.get_num_threads())[0]
