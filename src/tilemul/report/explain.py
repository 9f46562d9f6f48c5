"""`explain`: the plan that a call would get, what limits it, and what would be faster."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.console import RenderableType

from ..core.caching import cached_property
from ..core.devices import TensorCore
from ..core.dtypes import FLOAT64
from ..cpu.runtime import pool
from ..dispatch.lowering.product import MATMUL
from ..dispatch.request import Request, read_request
from ..dispatch.statement import state
from ..dispatch.zero_points import read_steps
from ..interop.jax import JAX
from ..interop.library import SCALARS
from ..interop.numpy import NUMPY
from ..ops.matmul import matmul
from ..weights import packed
from ..weights.pack import describe
from . import text
from .analysis import Analysis, analyse

_WORTH_SAYING = 1.25  # a gain that stands clear of the prediction's own error
# What Python adds to a call: by the shortcut, by the general path, for a step, and for JAX.
_SHORTCUT_SECONDS, _CALL_SECONDS, _STEP_SECONDS, _JAX_SECONDS = 0.6e-6, 6e-6, 3e-6, 60e-6


class Advice(NamedTuple):
    change: str
    gain: float  # how many times as fast the call would be


@dataclass(frozen=True, repr=False)
class Report(text.Shown):
    """What `explain` gives. It prints as a table."""

    operation: str
    shape: str
    types: str
    device: str
    kernel: str
    instruction: str
    tile: tuple[int, int]  # rows and columns of the result that are held in registers
    blocks: tuple[int, int, int]  # M, K and N of what one thread works on at a time
    threads: int
    packs: tuple[str, ...]  # what is copied or converted during the call
    operations: int
    bytes: int
    bound: str  # "compute" or "memory"
    roofline_seconds: float  # the least that the hardware allows
    seconds: float  # to expect, once the call is warm
    advice: tuple[Advice, ...]
    _analysis: Analysis = field(compare=False)

    @property
    def share(self) -> float:
        """Of the roofline, from 0 to 1."""
        return self.roofline_seconds / self.seconds

    @cached_property
    def assembly(self) -> str:
        """The generated code: assembly, or PTX. Asking for it compiles the kernels."""
        return self._analysis.outline.assembly()

    def as_dict(self) -> dict[str, Any]:
        """For JSON."""
        public = {name: getattr(self, name) for name in self.__dataclass_fields__ if name[0] != "_"}
        return {**public, "share": self.share, "advice": [x._asdict() for x in self.advice]}

    def __rich__(self) -> RenderableType:
        outline = self._analysis.outline
        limit = f"{text.rate(self.operations / self.seconds)} of {text.rate(outline.peak)}"
        if self.bound == "memory":
            most = text.size(outline.bandwidth(self.bytes))
            limit = (
                f"{text.size(self.bytes)}, at {text.size(self.bytes / self.seconds)}/s of {most}/s"
            )
        rows: dict[str, object] = {
            "device": self.device,
            "kernel": self.kernel,
            "instruction": self.instruction,
            "tile": "{} x {}".format(*self.tile),
            "blocks": "{} x {} x {}".format(*self.blocks),
            "threads": self.threads,
            "packs": "; ".join(self.packs) or "nothing",
            "bound": f"{self.bound}: {limit}",
            "time": f"about {text.duration(self.seconds)}, {self.share:.0%} of the roofline",
        }
        rows |= {f"{x.gain:.2f}x as fast": x.change for x in self.advice}
        return text.facts(f"{self.operation} {self.shape}, {self.types}", rows)


def explain(a: Any, b: Any, on: TensorCore | str | None = None, **as_matmul: Any) -> Report:
    """Says how `matmul(a, b, **as_matmul)` would run. It runs no product, and reads no operand.

    Args:
        on: One of `devices()`, or a card from the catalogue or its name. By default, the device
            that holds the operands.
    """
    try:
        inspect.signature(matmul).bind(a, b, **as_matmul)
    except TypeError as error:
        raise TypeError(f"explain() {error}") from None
    if not isinstance(on, TensorCore | str | None):
        raise TypeError(f"on must be a TensorCore or a card's name, not {type(on).__name__}")
    core = TensorCore.named(on) if isinstance(on, str) else on
    given = [as_matmul.pop(name, None) for name in ("out", "out_dtype", "precision")]
    steps = read_steps(a, b, **as_matmul, multiply=None)
    request = Request(*read_request(MATMUL, a, b, *given, steps)[0])  # type: ignore[call-arg]
    analysis, seconds = _forecast(request, core)
    outline, roofline = analysis.outline, analysis.roofline()
    return Report(
        operation=analysis.operation,
        shape=analysis.shape,
        types=analysis.types,
        device=analysis.core.name,
        kernel=outline.kernel,
        instruction=outline.instruction,
        tile=outline.tile,
        blocks=outline.blocks,
        threads=outline.threads,
        packs=outline.packs,
        operations=analysis.operations,
        bytes=analysis.bytes,
        bound=roofline.bound,
        roofline_seconds=roofline.seconds,
        seconds=seconds,
        advice=tuple(_advice(request, analysis.core, seconds)),
        _analysis=analysis,
    )


def _forecast(request: Request, core: TensorCore | None) -> tuple[Analysis, float]:
    analysis = analyse(request, pool.get_num_threads(), core)
    libraries = {form[0] for _, form in request.forms}
    expression, python = request.expression, _SHORTCUT_SECONDS
    if analysis.core.capability:  # whose kernels run while Python goes on
        python = 0
    elif (
        libraries - {NUMPY, SCALARS}
        or expression.traced
        or expression.corrections
        or expression.offset
    ):
        python = _CALL_SECONDS + _STEP_SECONDS * (len(expression.steps) - 1)
    if request.a[0] is JAX:
        python += _JAX_SECONDS
    return analysis, max(analysis.outline.seconds, analysis.roofline().seconds) + python


def _advice(request: Request, core: TensorCore, seconds: float) -> Iterator[Advice]:
    """From the harmless to the least accurate. Each must beat the best before it."""
    best = 1.0
    for change, other in _alternatives(request, bool(core.capability)):
        gain = seconds / _forecast(other, core)[1]
        if gain >= _WORTH_SAYING * best:
            best = gain
            yield Advice(change, gain)


def _alternatives(request: Request, on_gpu: bool) -> Iterator[tuple[str, Request]]:
    statement = state(request)
    problem, (a, b, *_) = statement.problem, statement.layouts
    if any(b.strides[:-2]) or problem.n <= 1 or not problem.operations:
        return
    held = request.packing and request.packing.weights
    bits = held.bits if held else 8 * b.dtype.size

    def packed_as(format: str | None) -> Request:
        kind = packed.imagined(describe((problem.k, problem.n), b.dtype, format, None))._kind
        return request._replace(b=kind)

    if not held:
        yield "if b is reused, pack it once: tm.pack(b)", packed_as(None)
    if not (a.dtype.is_float and (b.dtype.is_float or (held and held.scheme))):
        return
    rounds = a.dtype != FLOAT64
    if held and held.scheme and rounds:
        yield 'round a as well: precision="int8"', request._replace(precision="int8")
    if on_gpu and a.dtype.size == 4 and not request.precision:
        yield 'on the tensor cores: precision="tf32"', request._replace(precision="tf32")
    if bits > 16:
        yield 'with 16-bit weights: tm.pack(b, "bfloat16")', packed_as("bfloat16")
    for format, width in (("int8", 8), ("int4", 4)):
        if bits > width and rounds:
            change = f'with {format} weights: tm.pack(b, "{format}") and precision="int8"'
            yield change, packed_as(format)._replace(precision="int8")
