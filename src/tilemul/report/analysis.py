"""A request's plan, held against its device's limits."""

import math
from typing import NamedTuple

from ..core.devices import TensorCore
from ..core.dldevice import CUDA, DLDevice
from ..core.formula import REDUCTIONS, Sweep
from ..core.outline import Outline, Roofline
from ..cpu import describe, host, planner
from ..cpu.peak.limits import limits
from ..cuda import discovery
from ..cuda import plan as gpu
from ..dispatch.request import Request
from ..dispatch.statement import state
from ..weights.packed import layout_for


class Entry(NamedTuple):
    """One timed call, or a group of calls of one shape. Time and work are totals."""

    operation: str
    shape: str
    types: str
    device: str
    kernel: str
    instruction: str
    peak: float  # operations a second
    bandwidths: tuple[float, float]  # bytes a second from memory, and from the nearest cache
    bound: str
    calls: int
    seconds: float  # in the kernels, so without planning, compiling and Python
    operations: int
    bytes: int
    roofline_seconds: float

    @property
    def share(self) -> float:
        """Of the roofline, from 0 to 1."""
        return min(1.0, self.roofline_seconds / self.seconds) if self.seconds else 0.0

    def after(self, earlier: "Entry") -> "Entry":
        totals = "calls", "seconds", "operations", "bytes", "roofline_seconds"
        return self._replace(**{x: getattr(self, x) + getattr(earlier, x) for x in totals})


class Analysis(NamedTuple):
    operation: str
    shape: str
    types: str
    core: TensorCore
    operations: int
    bytes: int
    outline: Outline
    turnover: int = 0  # bytes of a stack, all of which pass before a matrix is used again

    def roofline(self, reach: float = 0) -> Roofline:
        """`reach` is the bytes that pass between two uses of the data, if that is more."""
        bandwidth = self.outline.bandwidth(max(self.bytes, reach, self.turnover))
        return Roofline(self.operations / self.outline.peak, self.bytes / bandwidth)

    def entry(self, seconds: float, reach: float) -> Entry:
        outline, roofline = self.outline, self.roofline(reach)
        return Entry(
            operation=self.operation,
            shape=self.shape,
            types=self.types,
            device=self.core.name,
            kernel=outline.kernel,
            instruction=outline.instruction,
            peak=outline.peak,
            bandwidths=(outline.bandwidth(math.inf), outline.bandwidth(0)),
            bound=roofline.bound,
            calls=1,
            seconds=seconds,
            operations=self.operations,
            bytes=self.bytes,
            roofline_seconds=roofline.seconds,
        )


def analyse(request: Request, threads: int, on: TensorCore | None = None) -> Analysis:
    if on:
        core, device = on, on.device or DLDevice(CUDA, 0)  # a card from the catalogue has none
    else:
        device = request.device
        core = describe.tensor_core() if device.is_host else discovery.gpu(device.device_id)
    if request.packing and request.packing.device != device:  # as that device would lay it out
        request = request._replace(b=layout_for(device, request.packing.weights))
    statement = state(request)
    problem, traffic = statement.problem, statement.traffic
    if 0 in statement.lowering.full:
        outline = _idle(core)
    elif core.capability:
        outline = gpu.outline(gpu.plan(problem, core), core, traffic)
    else:
        program = planner.plan(isa := host.isa(), problem, threads)
        outline = describe.outline(isa, program, problem.operations, traffic)
    a, b = (tensor.dtype.name for tensor in problem.tensors[:2])
    if problem.packing:
        b = f"packed {problem.packing.weights.format or b}"
    types = f"{a} x {b}" if a != b else a
    if (result := problem.types.result.name) != a:
        types += f" to {result}"
    if request.precision:
        types += f", precision {request.precision}"
    name, shape = request.operation.name, str(statement.lowering)
    turnover = problem.routing.matrices * abs(problem.routing.stride) if problem.routing else 0
    return Analysis(name, shape, types, core, problem.operations, sum(traffic), outline, turnover)


def analyse_sweep(sweep: Sweep) -> Analysis:
    """Of a compiled model's step on the row kernel."""
    core, operations = describe.tensor_core(), [term.operation for term in sweep.formula]
    named = [x for x in dict.fromkeys(operations) if x in (*REDUCTIONS, "gather")]
    name = ", ".join(named) or ("copy" if len(operations) == 1 else "element-wise")
    outline = _idle(core)._replace(
        kernel=f"{host.isa().name} row kernel",
        instruction="vector arithmetic",
        peak=core.peaks["float32"] * 1e12 / 2,  # few steps are a multiply and an add at once
        bandwidth=limits().bandwidth,
    )
    shape, types = " x ".join(map(str, sweep.space)), sweep.result.dtype.name
    return Analysis(name, shape, types, core, sweep.operations, sweep.traffic, outline)


def _idle(core: TensorCore) -> Outline:
    return Outline(
        kernel="none: the result is empty",
        instruction="none",
        tile=(0, 0),
        blocks=(0, 0, 0),
        threads=0,
        packs=(),
        seconds=0.0,
        peak=core.peak_tops * 1e12,
        bandwidth=lambda _: core.memory_bandwidth * 1e9,
        assembly=lambda: "",
    )
