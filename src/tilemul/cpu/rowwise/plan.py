"""Planning a formula: which axis its vectors run along, and how its rows are shared out."""

import math

from ...core.axes import Dim, merge
from ...core.counting import ceil_div, round_up
from ...core.dtypes import FLOAT32
from ...core.formula import MEMORY, NUMBER, REDUCTIONS, Source, Sweep
from ...core.layout import Layout
from ..runtime.program import Program, Step, slot, task_cycles, threads_for
from ..runtime.records import Table
from ..target.isa import Isa
from ..target.vectors import Access
from .kernel import Reach, RowKernel, Rows

_FEW_COLUMNS = 5  # below which a longer axis is better, though its lanes lie apart
_LONG_SUM = 4096  # terms in one lane, from which float32 would lose more than PyTorch's does
_ROW_CYCLES = 20


def plan(isa: Isa, sweep: Sweep, most_threads: int) -> Program:
    """For a result that is not empty. Its slots are the result, and then the sources."""
    formula, space, reduced, result, sources = sweep
    scatters = formula[-1].operation == "scatter"
    sources = (Source(MEMORY, result, scatters), *sources)
    layouts = [_in_space(x, space) for x in sources]
    # Axes are walked in the order of the result, or else of the largest tensor that is read.
    tensors = [x for x, source in zip(layouts, sources, strict=True) if source.kind == MEMORY]
    lead = layouts.index(max(tensors, key=lambda x: x.nbytes // x.dtype.size))
    dims = [Dim(size, tuple(x.strides[i] for x in layouts)) for i, size in enumerate(space)]

    def pace(dim: Dim) -> tuple[bool, float]:
        return dim.size < _FEW_COLUMNS, abs(dim.strides[lead]) or math.inf

    order = sorted(range(len(space)), key=lambda i: (pace(dims[i])[1], -i))
    swept = merge(dims[i] for i in order if i in reduced)
    outer = merge(dims[i] for i in order if i not in reduced)
    unit, is_scan = Dim(1, (0,) * len(sources)), formula[-1].operation == "cumsum"
    lined_up = [x for x in outer if x.strides[0] or not scatters]  # a vector has one index
    columns = min([*lined_up, *swept * (not is_scan)], key=pace, default=unit)
    sweeps_columns = not any(x is columns for x in (unit, *outer))
    is_swept = [any(x.strides[i] for x in swept) for i in range(len(sources))]
    swept, outer = ([x for x in dims if x is not columns] for dims in (swept, outer))

    reaches = tuple(
        Reach(x.kind, Access(x.layout.dtype, False, _walk(x, stride)), swept, x.indexed)
        for x, stride, swept in zip(sources, columns.strides, is_swept, strict=True)
    )
    is_scattered = any(x.kind == MEMORY and x.access.columns == "any" for x in reaches)
    lanes = isa.lanes(FLOAT32) * (1 if is_scattered or any(x.indexed for x in sources[1:]) else 2)
    depth, rows = (math.prod(x.size for x in dims) for dims in (swept, outer))
    vectors = ceil_div(columns.size, lanes)
    is_long = is_scan or depth * (vectors if sweeps_columns else 1) > _LONG_SUM
    kernel = RowKernel(formula, reaches, lanes, len(swept), sweeps_columns, is_long)

    sweeps = 1 + sum(term.operation in REDUCTIONS for term in formula)
    each = len(formula) + 2 * sweeps + lanes * is_scattered
    cycles = rows * (depth * vectors * each + _ROW_CYCLES * sweeps)
    threads = threads_for(cycles, most_threads)
    wanted = round(cycles / task_cycles(cycles, threads))
    pieces = 1 if sweeps_columns else ceil_div(wanted, rows)
    task_rows = ceil_div(rows, wanted)
    task_columns = round_up(ceil_div(columns.size, pieces), lanes)
    column_tasks = ceil_div(columns.size, task_columns) if task_columns else 1
    indexed = [
        number
        for _, layout, count in sources
        for axis in range(-count, 0)
        for number in (layout.shape[axis], layout.strides[axis])
    ]
    outer = outer or [unit]
    tables = _table(outer), _table([columns, *swept]), indexed
    record = Rows(rows, task_rows, task_columns, column_tasks, len(outer), *tables)
    tasks, slots = ceil_div(rows, task_rows) * column_tasks, list(map(slot, range(len(sources))))
    return Program([Step(kernel, record, slots, tasks, min(threads, tasks), cycles)])


def _in_space(source: Source, space: tuple[int, ...]) -> Layout:
    _, (dtype, shape, strides, _), indexed = source
    kept = len(shape) - indexed
    spread = Layout(dtype, shape[:kept], strides[:kept]).broadcast_to(space)
    assert spread, f"{shape} does not broadcast to {space}"
    return spread


def _walk(source: Source, stride: int) -> str:
    if source.kind == NUMBER or not stride:
        return "zero"
    return "unit" if source.kind == MEMORY and stride == source.layout.dtype.size else "any"


def _table(dims: list[Dim]) -> Table:
    return [number for size, strides in dims for number in (size, *strides)]
