"""Choosing a convolution's kernel, with the steps that prepare its filter."""

from ...core.formats import Weights
from ...core.problem import Matrices, Problem
from ...core.window import Window
from ..gemm.panels import packing_step, panels_for
from ..grid import slots_of
from ..runtime.program import Binding, Program, slot, workspace
from ..target.isa import Isa
from . import channelwise, direct, planar, winograd
from .depthwise import arithmetic_of


def plan(isa: Isa, problem: Problem, window: Window, threads: int) -> Program:
    tensors, steps, used, is_packed = slots_of(problem), [], 0, bool(problem.packing)
    x, w, *others = problem.tensors
    panels = problem.packing or panels_for(
        isa, Weights(problem.k, window.groups * window.filters, w.dtype, False)
    )
    problem = problem._replace(
        tensors=(x, Matrices(w.dtype, False, w.batch, 0, 0), *others), packing=panels
    )
    if not is_packed and panels.nbytes:  # it is packed for each call
        steps.append(packing_step(isa, panels, w, threads, tensors[1], workspace()))
        tensors[1], used = workspace(), panels.nbytes

    derivation = None
    if not winograd.suits(problem, window, is_packed):
        program = _without_transforms(isa, problem, window, threads, tensors)
    elif is_packed:
        step, size = winograd.transforming(isa, panels, window, threads, slot(0), slot(1))
        program = winograd.plan(isa, problem, window, threads, [*tensors, slot(len(tensors))])
        derivation = Program([step]), size
    else:
        step, size = winograd.transforming(
            isa, panels, window, threads, workspace(), workspace(used)
        )
        program = winograd.plan(isa, problem, window, threads, [*tensors, workspace(used)])
        steps, used = [*steps, step], used + size
    return Program([*steps, *program.steps], used, program.summary, derivation)


def _without_transforms(
    isa: Isa, problem: Problem, window: Window, threads: int, tensors: list[Binding]
) -> Program:
    arguments, dtype = (isa, problem, window, threads, tensors), arithmetic_of(problem)
    if window.filters <= planar.MOST_FILTERS and problem.k and dtype:
        if channelwise.suits(isa, problem, window, dtype):
            return channelwise.plan(*arguments, dtype)
        if window.height.outputs * window.width.outputs >= isa.lanes(dtype):
            return planar.plan(*arguments, dtype)
    return direct.plan(*arguments)
