"""Before a family of CUDA kernels serves a call, it must give the CPU's result on a small one.

These kernels have been compiled and interpreted, but never run on a GPU by this project. The small
call has the same schedule, types, epilogue, orders and alignment, so it is often the same kernel.
"""

from typing import Any

import numpy as np

from ..core import formats, gpu_tensors
from ..core.counting import ceil_div
from ..core.dlpack import CUDA, DLDevice
from ..core.dtypes import INT64, DType
from ..core.epilogue import Recording
from ..core.formats import Array, Parts, Scheme, Weights
from ..core.problem import RESULT, Matrices, Problem
from ..core.tensors import read_input
from ..cpu import launching
from ..cuda import discovery, driver, lookup
from ..cuda.launching import Launcher, Queue
from ..cuda.memory import Memory
from ..cuda.plan import Plan
from ..cuda.schedule import Schedule
from ..cuda.weights import Planes, laid_out, planes_for
from . import packed
from .call import stated
from .geometry import convolution
from .pack import pack, pack_filter
from .product import Product
from .request import Operation
from .topk import searching

_BEST = 3  # for a search
_IMAGES = 2, 5, 7
_proved: set[object] = set()


def prove(plan: Plan, aligned: bool, index: int) -> None:
    """Raises RuntimeError if the results differ."""
    problem, schedule = plan.problem, plan.schedule
    schedule = schedule._replace(parts=min(schedule.parts, 2), chunk=min(schedule.chunk, 128))
    held = problem.packing and problem.packing.weights._replace(k=0, n=0, group=0, filter=())
    kinds = tuple(
        (t.dtype, t.by_value, bool(t.row), t.column == t.dtype.size) for t in problem.tensors
    )
    how = bool(problem.window), problem.selection and problem.selection.largest
    family = index, schedule, aligned, kinds, problem.program, problem.types, held, how
    if family in _proved:
        return
    trial = _Trial(problem, schedule, aligned)
    if not trial.agree(trial.on_gpu(index), trial.on_cpu()):
        raise _refusal(index, schedule)
    _proved.add(family)


def prove_lookup(planes: Planes) -> None:
    """As `prove`, on a few columns of the same height. They must agree in every bit."""
    held, index = planes.weights._replace(n=3, filter=()), planes.device.device_id
    if (index, held) in _proved:
        return
    rng, columns = np.random.default_rng(0), np.array([2, 0, -2, 0])
    if held.scheme:
        parts = _random_parts(held.scheme, held.group, held.k, held.n, rng)
        values = formats.values(held.scheme.format, held.group, parts)
        parts["codes"] = formats.squeeze(parts["codes"], held.bits)
    else:
        values = rng.integers(0, 100, (held.k, held.n)).astype(held.dtype.to_numpy())
        parts = {"values": values}
    small = planes_for(planes.device, held)
    rows = lookup.fetched(small, Memory.holding(index, laid_out(small, parts)), columns)
    if rows.tobytes() != values.T[columns].tobytes():
        raise _refusal(index, f"the lookup of {held.format or held.dtype.name} columns")
    _proved.add((index, held))


def _refusal(index: int, what: object) -> RuntimeError:
    return RuntimeError(
        f"a CUDA kernel gave wrong results in its first check on {discovery.gpu(index).name}, "
        f"so it was not used: {what}"
    )


def _random_parts(scheme: Scheme, group: int, k: int, n: int, rng: np.random.Generator) -> Parts:
    parts = {"codes": rng.integers(0, min(2**scheme.format.bits, 80), (k, n), np.uint8)}
    for name, dtype in scheme.fields:
        parts[name] = rng.integers(1, 3, (ceil_div(k, group), n)).astype(dtype.to_numpy())
    return parts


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
        steps = Recording(real.program, (name,) * len(self.inputs), *read)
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
        if group > self.k:  # one with the same cell
            group = next((size for size in (128, 64, 32, 16) if group % size == 0), 100)
        parts = _random_parts(held.scheme, group, self.k, self.n, self.rng)
        matrix = packed.quantised(
            format, group, (self.k, self.n), lambda run: {x: y[:, run] for x, y in parts.items()}
        )
        return packed.as_filter(matrix, values.shape) if self.real.window else matrix

    def results(self) -> list[Array]:
        dtype = self.problem.types.result.to_numpy()
        if self.problem.selection:
            return [np.zeros((self.m, _BEST), kind) for kind in (dtype, np.int64)]
        return [np.zeros(self.shape, dtype)]

    def target(self, results: list[Any]) -> Any:
        return (*results, INT64) if self.problem.selection else results[0]

    def on_cpu(self) -> tuple[bool, list[Array]]:
        results = self.results()
        launch = launching.prepare(self.problem._replace(precision=None), 1, None)
        b = self.b._storage if isinstance(self.b, packed.Packed) else self.b
        return bool(launch(self.a, b, self.target(results), *self.inputs)), results

    def on_gpu(self, index: int) -> tuple[bool, list[Array]]:
        def moved(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            return Memory.holding(index, x if x.base is None else x.base)

        problem, b, results = self.problem, moved(self.b), self.results()
        if isinstance(b, packed.Packed):
            b = b.to(DLDevice(CUDA, index))
            problem, b = problem._replace(packing=b._kind), b._storage
        memory, queue = list(map(moved, results)), Queue([gpu_tensors.library("dlpack", index)])
        launch = Launcher(problem, queue, lambda *_: None, self.schedule, self.aligned)
        overflowed = launch(moved(self.a), b, self.target(memory), *map(moved, self.inputs))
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
        has_edges = self.problem.program.traced or self.problem.types.result.kind in "iub"
        return bool(near.mean() >= (0.9 if has_edges and not is_exact else 1))
