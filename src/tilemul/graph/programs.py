"""Each launch's own program, over its own slots. A model's layers are alike, so they are cached."""

from array import array
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from ..core.formula import PACKED, Sweep
from ..cpu import host, planner
from ..cpu.quant import handover, lookup
from ..cpu.quant.handover import Quantised
from ..cpu.rowwise import plan as rowwise
from ..cpu.runtime import kernels
from ..cpu.runtime.program import Program
from ..cpu.runtime.records import encode
from ..cpu.target.isa import Isa
from ..dispatch.call import MANY_OPERATIONS
from ..dispatch.ladder import ladder_for
from ..dispatch.request import Request
from ..dispatch.statement import state
from . import scans
from .lowering import Scan


class Planned(NamedTuple):
    program: Program
    rows: tuple[int, ...] = ()  # their number, if that is an argument
    format: Quantised | None = None  # of a, if it takes that quantised already


_Plan = TypeVar("_Plan", Planned, Planned | None)


def planned(isa: Isa, job: Any, threads: int) -> Planned:
    if isinstance(job, Scan):  # which may have steps for every turn, too many to keep
        return Planned(_encoded(isa, scans.plan(job, threads, partial(_planned, isa))))
    return _planned(isa, job, threads)


@lru_cache(4096)
def _planned(isa: Isa, job: Any, threads: int) -> Planned:
    if isinstance(job, Sweep):
        plan = lookup.plan if job.sources[-1].kind == PACKED else rowwise.plan
        return Planned(_encoded(isa, plan(isa, job, threads)))
    return _on_ladder(job, threads, _contraction)


@lru_cache(1024)
def reading(isa: Isa, threads: int, job: Any) -> Planned | None:
    """For an int8 product whose a has been quantised, if it can take that."""
    is_int8 = type(job) is Request and job.precision == "int8" and job.operation.name == "matmul"
    return _on_ladder(job, threads, _reading) if is_int8 else None


def _on_ladder(job: Request, threads: int, plan: Callable[[Request, int, bool], _Plan]) -> _Plan:
    if job.packing and (found := ladder_for(job, threads, plan)):
        return found[0] and found[0]._replace(rows=found[1:])
    return plan(job, threads, False)


@lru_cache(1024)
def quantising(isa: Isa, threads: int, sweep: Sweep, format: Quantised) -> Program | None:
    """For a sweep that also writes its result in that format, if it makes whole rows in order."""
    if not sweep.reduced:
        return None
    (step,), result = rowwise.plan(isa, sweep, threads).steps, sweep.result
    by_rows = sweep.reduced == (len(sweep.space) - 1,) and step.task.sweeps_columns  # type: ignore[attr-defined]
    if not (by_rows and result.shape == sweep.space and result.is_contiguous):
        return None
    return _encoded(isa, handover.writing(step, format))


def _contraction(request: Request, threads: int, rows_vary: bool) -> Planned:
    problem, isa = state(request).problem._replace(rows_vary=rows_vary), host.isa()
    is_plain = not (problem.packing or problem.window or problem.attention)
    general = is_plain and problem.operations < MANY_OPERATIONS
    return Planned(_encoded(isa, planner.plan(isa, problem, threads, general, halves=False)))


def _reading(request: Request, threads: int, rows_vary: bool) -> Planned | None:
    problem, isa = state(request).problem._replace(rows_vary=rows_vary), host.isa()
    found = handover.reading(isa, problem, threads)
    return found and Planned(_encoded(isa, found[0]), (), found[1])


def _encoded(isa: Isa, program: Program) -> Program:
    """With its kernels compiled and its records as plain words, which are quick to link."""
    address = partial(kernels.address, isa)
    steps = [
        step
        if type(step.record) is array  # as a scan's are already
        else step._replace(task=address(step.task), record=array("q", encode(step.record, address)))  # type: ignore[arg-type]
        for step in program.steps
    ]
    return Program(steps, program.workspace, None, program.derivation)
