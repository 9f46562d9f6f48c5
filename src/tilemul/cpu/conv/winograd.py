"""Planning Winograd's F(4 x 4, 3 x 3), which winograd_kernels.py describes."""

from collections.abc import Sequence

from ... import system
from ...core.counting import ceil_div, even_share, round_up
from ...core.dtypes import FLOAT32
from ...core.expression import Expression
from ...core.formats import Weights
from ...core.problem import Matrices, Problem
from ...core.promotion import Arithmetic
from ...core.window import Axis, Window
from ..epilogue import EpilogueKernel, EpilogueRecord
from ..gemm.panels import Panels, panels_for
from ..gemm.plan import GemmPlanner
from ..grid import Grid, Partition, grid_step, slots_of
from ..runtime.program import Binding, Program, Scratch, Step, Summary, constant, threads_for
from ..target.caches import CACHE_LINE, padded
from ..target.isa import Isa
from .im2col import plan_im2col
from .image import placing_by_pixel
from .winograd_kernels import FilterKernel, FilterTransform, Inner, Winograd, WinogradKernel

_LEAST_CHANNELS = 16  # with fewer, the transforms cost more than is saved
_MOST_CHANNELS = 4096
_MOST_COLUMNS = 256  # of a task
_LEAST_PIXELS_UNPACKED = 3_000  # to repay transforming a filter for one call
_FLOATS = Arithmetic(FLOAT32, FLOAT32, FLOAT32)


def suits(problem: Problem, window: Window, is_packed: bool) -> bool:
    """For a packed filter one image decides, so that the batch cannot change its bits."""
    down, across = window[:2]
    permitted = problem.precision and problem.types.acc == FLOAT32
    if not permitted or problem.types.result.kind != "f" or problem.packing.weights.scheme:
        return False
    shaped = window.groups == 1 and all(
        (x.taps, x.stride, x.dilation) == (3, 1, 1) for x in (down, across)
    )
    pixels = down.outputs * across.outputs
    patches = _patches(down).outputs * _patches(across).outputs
    repaid = is_packed or problem.batch[0] * pixels >= _LEAST_PIXELS_UNPACKED
    wide = (
        min(window.channels, window.filters) >= _LEAST_CHANNELS
        and window.channels <= _MOST_CHANNELS
    )
    return shaped and wide and repaid and 36 * patches <= 4 * pixels


def _patches(axis: Axis) -> Axis:
    return axis._replace(taps=6, stride=4, outputs=ceil_div(axis.outputs, 4))


def plan(
    isa: Isa, problem: Problem, window: Window, most_threads: int, tensors: list[Binding]
) -> Program:
    """The last of `tensors` is the transformed filter."""
    patches = window._replace(height=_patches(window.height), width=_patches(window.width))
    m = problem.batch[0] * patches.height.outputs * patches.width.outputs
    k, n, panels, lanes = window.channels, window.filters, _panels(isa, window), isa.lanes(FLOAT32)
    cycles = 36 * m * (k * n / (2 * lanes) + (k + n) * 3 / lanes)
    threads = threads_for(cycles, most_threads)
    rows, columns = _task(m, k, n, lanes, threads)

    a_row, c_row = (round_up(size * 4, CACHE_LINE) for size in (k, columns))
    a_part, c_part = padded(rows * a_row), padded(rows * c_row)
    strides = (a_part, a_row, 4), (panels.nbytes, 0, 0), (c_part, c_row, 4)
    planner, products = _product(isa, (36, rows, k, columns), strides, panels)
    strides = (0, 36 * k, 4), (0, 0, 0), (0, c_row, 4)
    _, direct = _product(isa, (1, 16, 9 * k, columns), strides, problem.packing, general=True)

    placing, scratch = placing_by_pixel(problem), Scratch()
    im2col, image, pixels = plan_im2col(isa, problem, patches, placing, FLOAT32, False, rows)
    tasks = Partition(threads, 1, rows, columns, k, cycles)
    scratch.reserve(max(products.scratch, direct.scratch))
    sizes = 36 * a_part, 36 * c_part, max(pixels, 16 * rows * c_row + 64), 8 * rows, 8 * rows
    record = Winograd(
        Grid.of(tasks, (1, m, k, n), placing),
        EpilogueRecord.of(EpilogueKernel.of(placing, FLOAT32), placing, c_row, 4),
        *(image, im2col, window.height.outputs, window.width.outputs, round_up(n, lanes) - columns),
        Inner(products.task, products.tasks, products.record),
        Inner(direct.task, direct.tasks, direct.record),
        *(a_row, a_part, c_row, c_part),
        *map(scratch.reserve, (*sizes, 36 * 4 * k + 64, 16 * 36 * k + 64, 16 * c_row)),
    )
    step = grid_step(WinogradKernel(), record, [constant(m), *tensors], tasks, scratch)

    def summary() -> Summary:
        plain = planner.summary(products)
        name = f"{plain.kernel} in Winograd's F(4 x 4, 3 x 3)"
        return plain._replace(kernel=name, step=step, cycles=cycles, gain=4)

    return Program([step], 0, summary)


def _panels(isa: Isa, window: Window) -> Panels:
    return panels_for(isa, Weights(window.channels, window.filters, FLOAT32, False))


def _product(
    isa: Isa,
    sizes: tuple[int, ...],
    strides: Sequence[Sequence[int]],
    b: Panels,
    general: bool = False,
) -> tuple[GemmPlanner, Step]:
    """One that a task runs by itself. `sizes` and each tensor's `strides` start with the
    batch's."""
    (count, m, k, n), types = sizes, (FLOAT32, b.weights.dtype, FLOAT32)
    tensors = tuple(
        Matrices(t, False, (x[0],), x[1], x[2]) for t, x in zip(types, strides, strict=True)
    )
    problem = Problem((count,), m, k, n, tensors, Expression(), _FLOATS, b)
    planner = GemmPlanner(isa, GemmPlanner.cheapest(isa, problem), 1, general)
    return planner, planner.step(slots_of(problem))


def _task(m: int, k: int, n: int, lanes: int, threads: int) -> tuple[int, int]:
    """Patches enough to repay reading the filter, and few enough to stay near the level-2 cache."""
    columns = even_share(n, _MOST_COLUMNS, 2 * lanes)
    level2 = system.caches().level2
    fit = level2 * 3 // 4 // (36 * 4 * (k + columns))
    least = 12 if 36 * 4 * k * n <= 2 * level2 else 24 if 36 * 4 * k * n <= 24 * level2 else 48
    count = ceil_div(m, max(least, min(fit, 96)) // 6 * 6)
    across = ceil_div(n, columns)
    if count * across % threads and count >= threads:
        count = round_up(count, threads)
    elif count * across % threads:
        columns = even_share(n, ceil_div(n, round_up(across, threads)), lanes)
    return even_share(m, ceil_div(m, count), 1), min(columns, round_up(n, lanes))


def transforming(
    isa: Isa, filters: Panels, window: Window, most_threads: int, source: Binding, target: Binding
) -> tuple[Step, int]:
    """The step from a packed filter to the 36 matrices' panels, and their size."""
    panels, tasks = _panels(isa, window), ceil_div(window.filters, isa.lanes(FLOAT32))
    layouts = [x for p in (filters, panels) for x in (p.block_k, p.block, p.panel)]
    record = FilterTransform._make([window.channels, *layouts, panels.nbytes])
    cycles = 300 * tasks * window.channels
    threads = threads_for(cycles, min(most_threads, tasks))
    step = Step(FilterKernel(filters.layout), record, [source, target], tasks, threads, cycles)
    return step, 36 * panels.nbytes
