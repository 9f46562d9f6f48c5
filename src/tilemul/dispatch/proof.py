"""Before a family of CUDA kernels serves a call, it must give the CPU's result on a small one.

These kernels have been compiled and interpreted, but never run on a GPU by this project. The small
call has the same schedule, types, epilogue, orders and alignment, so it is often the same kernel.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.dldevice import CUDA, DLDevice
from ..core.dtypes import INT64, DType
from ..core.formats import Array, Weights
from ..core.problem import RESULT, Matrices, Problem
from ..cpu import host, planner
from ..cpu.runtime import pool
from ..cpu.runtime.program import link
from ..cuda import driver
from ..cuda.launching import Launcher, Queue
from ..cuda.memory import Memory
from ..cuda.plan import Plan
from ..cuda.proof import proved, random_parts, refusal
from ..cuda.schedule import Schedule
from ..interop.dlpack import ForeignOnGpu
from ..interop.tensors import read_input
from ..weights import packed
from ..weights.pack import pack, pack_filter
from .lowering.convolution import convolution
from .lowering.operation import Operation
from .lowering.product import Product
from .lowering.search import searching
from .statement import stated
from .tracing import Recording

_BEST = 3  # for a search
_IMAGES = 2, 5, 7


def prove(plan: Plan, aligned: bool, index: int) -> None:
    """Raises RuntimeError if the results differ."""
    problem, schedule = plan.problem, plan.schedule
    schedule = schedule._replace(splits=min(schedule.splits, 2), chunk=min(schedule.chunk, 128))
    held = problem.packing and problem.packing.weights._replace(k=0, n=0, group=0, filter=())
    kinds = tuple(
        (t.dtype, t.by_value, bool(t.row), t.column == t.dtype.size) for t in problem.tensors
    )
    how = bool(problem.window), problem.selection and problem.selection.largest
    family = index, schedule, aligned, kinds, problem.expression, problem.types, held, how
    if family in proved:
        return
    trial = _Trial(problem, schedule, aligned)
    if not trial.agree(trial.on_gpu(index), trial.on_cpu()):
        raise refusal(index, schedule)
    proved.add(family)


class _Trial:
    """Operands are -1, 0 and 1, which every precision holds exactly; or 0 and 200, if unsigned."""

    def __init__(self, real: Problem, schedule: Schedule, aligned: bool) -> None:
        self.real, self.schedule, self.rng = real, schedule, np.random.default_rng(0)
        self.aligned, (a, b) = aligned, real.tensors[:2]

        def edge(size: int) -> int:
            """Past a whole tile: a multiple of 16 only if the real size is."""
            return 16 if aligned and size % 16 == 0 else 13

        self.m = schedule.rows + (13 if a.column == a.dtype.size else edge(real.m))
        self.k = (512 if schedule.chunk else 256) + (edge(real.k) if real.k % 128 else 0)
        self.n = schedule.columns + edge(real.n)
        operation: Operation = (
            searching(_BEST, real.selection.largest) if real.selection else Product("")
        )
        if real.window:
            operation, self.k = convolution(2, 1, 1, 1, 1, "NHWC", 0, ""), 288
            self.a, w = self.values(a.dtype, *_IMAGES, 32), self.values(b.dtype, self.n, 32, 3, 3)
        else:
            self.a, w = self.like(a, self.m, self.k), self.like(b, self.k, self.n)
        self.b = self.packed(real.packing.weights, w) if real.packing else w
        self.inputs = list(map(self.input, real.tensors[RESULT + 1 :]))
        name = "x_zero_point" if real.window and real.window.zero_point else "input"
        read = zip(*(read_input(x, name) for x in self.inputs), strict=True)
        steps = Recording(real.expression, (name,) * len(self.inputs), *read)
        statement = stated(
            operation, self.a, self.b, None, real.types.result, real.precision, steps
        )
        self.problem = statement.problem._replace(types=real.types)
        self.shape = statement.result.shape

    def values(self, dtype: DType, *shape: int) -> Array:
        signs = self.rng.integers(0 if dtype.kind in "ub" else -1, 2, shape)
        return (signs * (200 if dtype.kind == "u" else 1)).astype(dtype.to_numpy())

    def like(self, tensor: Matrices, rows: int, columns: int) -> Array:
        """In the same order, with lines a multiple of 16 bytes apart if the tensor's are."""
        if tensor.column != tensor.dtype.size:
            return self.lines(tensor.dtype, columns, rows, tensor.column).T
        return self.lines(tensor.dtype, rows, columns, tensor.row)

    def lines(self, dtype: DType, count: int, length: int, pitch: int) -> Array:
        padding = -length % 16 if pitch % 16 == 0 else 0
        return self.values(dtype, count, length + padding)[:, :length]

    def input(self, tensor: Matrices) -> Any:
        if tensor.by_value:
            return 0.125 if tensor.dtype.is_float else 2
        columns = self.n if tensor.column else 1
        if self.real.window:
            return self.values(tensor.dtype, *(_IMAGES if tensor.row else ()), columns)
        return self.like(tensor, self.m if tensor.row else 1, columns)

    def packed(self, held: Weights, values: Array) -> packed.Packed:
        if not held.scheme:
            return (pack_filter if self.real.window else pack)(values, held.format)
        format, group = held.scheme.format, self.k if held.group >= held.k else held.group
        if group > self.k:  # one with the same quantisation block
            group = next((size for size in (128, 64, 32, 16) if group % size == 0), 100)
        parts = random_parts(held.scheme, group, self.k, self.n, self.rng)
        matrix = packed.quantised(
            format, group, (self.k, self.n), lambda run: {x: y[:, run] for x, y in parts.items()}
        )
        return packed.as_filter(matrix, values.shape) if self.real.window else matrix

    def results(self) -> list[Array]:
        dtype = self.problem.types.result.to_numpy()
        if self.problem.selection:
            return [np.zeros((self.m, _BEST), kind) for kind in (dtype, np.int64)]
        return [np.zeros(self.shape, dtype)]

    def data(self, results: list[Any], inputs: Iterable[Any]) -> list[Any]:
        """A launch's, from the result on."""
        return [results[0], *inputs, *results[1:], *[INT64.size] * len(results[1:])]

    def on_cpu(self) -> tuple[bool, list[Array]]:
        results = self.results()
        program = link(
            isa := host.isa(), planner.plan(isa, self.problem._replace(precision=None), 1)
        )
        b = self.b._storage if isinstance(self.b, packed.Packed) else self.b
        return bool(pool.launch(program, self.a, b, *self.data(results, self.inputs))), results

    def on_gpu(self, index: int) -> tuple[bool, list[Array]]:
        def moved(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            return Memory.holding(index, x if x.base is None else x.base)

        problem, b, results = self.problem, moved(self.b), self.results()
        if isinstance(b, packed.Packed):
            b = b.to(DLDevice(CUDA, index))
            problem, b = problem._replace(packing=b._kind), b._storage
        memory, queue = list(map(moved, results)), Queue([ForeignOnGpu.at(index)])
        launch = Launcher(problem, queue, lambda *_: None, self.schedule, self.aligned)
        overflowed = launch(moved(self.a), b, *self.data(memory, map(moved, self.inputs)))
        for array, address in zip(results, memory, strict=True):
            array.reshape(-1).view(np.uint8)[:] = driver.download(index, address, array.nbytes)
        return overflowed, results

    def agree(self, found: tuple[bool, list[Array]], expected: tuple[bool, list[Array]]) -> bool:
        """To within the result's last place, or what short float8 sums lose. Rounding may change
        the order of equal scores, or the side that a user's comparison takes."""
        (x, *indices), (y, *their_indices) = found[1], expected[1]
        is_exact = not (self.schedule.rounds or self.schedule.mode.startswith("float8"))
        if found[0] != expected[0] or (is_exact and not np.array_equal(indices, their_indices)):
            return False
        if x.dtype.kind in "iub":
            is_rounded = self.problem.types.steps.is_float and x.dtype != bool
            near = abs(x.astype(float) - y) <= (1 if is_rounded else 0)
        else:
            last_place = {1: 0.26, 2: 0.01}.get(x.itemsize, 0)
            x, y = x.astype(float), y.astype(float)
            largest = abs(y[np.isfinite(y)]).max(initial=0)
            near = np.isclose(x, y, rtol=last_place, atol=2e-3 * largest, equal_nan=True)
        has_edges = self.problem.expression.traced or self.problem.types.result.kind in "iub"
        return bool(near.mean() >= (0.9 if has_edges and not is_exact else 1))
