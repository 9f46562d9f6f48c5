"""Choosing the family of kernels that plans a problem."""

from ..core.problem import Problem
from .conv import plan as conv
from .gemm import syrk
from .loops import plan as loops
from .quant.plan import planner_for
from .runtime.program import Program
from .target.isa import Isa
from .topk import plan as topk

_OPTIMISM = 1.3  # how much longer than reckoned microkernels take, on shapes that loops could take


def plan(isa: Isa, problem: Problem, threads: int, general: bool = False) -> Program:
    """For a result that is not empty. Compiles nothing.

    With `general`, a plain product takes a microkernel that suits any shape, for the same bits.
    """
    if problem.window:
        return conv.plan(isa, problem, problem.window, threads)
    if problem.selection:
        return topk.plan(isa, problem, threads)
    planner = planner_for(problem)
    strategy, plain = planner.cheapest(isa, problem), loops.cheapest(isa, problem)
    if plain and plain.cycles < _OPTIMISM * strategy.total_cycles:
        program = loops.plan(isa, problem, plain, threads)
    else:
        program = planner(isa, strategy, threads, general).program()
    return (
        syrk.halved(isa, problem, program, threads) if syrk.may_be_symmetric(problem) else program
    )
