"""Choosing the family of kernels that plans a problem."""

from ..core.problem import Problem
from ..system import NO_FORK
from .gemm import syrk
from .loops import plan as loops
from .quant.plan import planner_for
from .runtime.program import Program
from .target.isa import Isa

_OPTIMISM = 1.3  # how much longer than reckoned microkernels take, on shapes that loops could take


def plan(
    isa: Isa, problem: Problem, threads: int, general: bool = False, halves: bool = True
) -> Program:
    """For a result that is not empty. Compiles nothing. A family is imported when it is first used.

    With `general`, a plain product takes kernels that suit any shape, for the same bits. With
    `halves`, the program looks for `a @ a.T`, which sets a condition for the rest of its run.
    """
    if problem.window:
        with NO_FORK:
            from .conv import plan as conv

        return conv.plan(isa, problem, problem.window, threads)
    if problem.attention:
        with NO_FORK:
            from .attention import plan as attention

        return attention.plan(isa, problem, threads)
    if problem.selection:
        with NO_FORK:
            from .topk import plan as topk

        return topk.plan(isa, problem, threads)
    if problem.routing:
        with NO_FORK:
            from .grouped import plan as grouped

        return grouped.plan(isa, problem, problem.routing, threads)
    planner = planner_for(problem)
    strategy = planner.cheapest(isa, problem)
    if plain := loops.cheapest(isa, problem, _OPTIMISM * strategy.total_cycles):
        program = loops.plan(isa, problem, plain, threads, general)
    else:
        program = planner(isa, strategy, threads, general).program()
    halves = halves and syrk.may_be_symmetric(problem)
    return syrk.halved(isa, problem, program, threads) if halves else program
