"""Which generator writes which code."""

from collections.abc import Callable
from typing import Any

from ...jit.ir import Module
from ..isa import Isa
from ..specs import DotSpec, FinishSpec, KernelSpec, PackSpec, PeakSpec, TileSpec
from .entry import generate_entries
from .finish import generate_finish
from .nest import generate_nest
from .pack import generate_pack
from .threads import generate_threads
from .tile import generate_dot, generate_peak, generate_tile

_GENERATORS: dict[type, Callable[[Module, Isa, Any], None]] = {
    TileSpec: generate_tile,
    DotSpec: generate_dot,
    PackSpec: generate_pack,
    FinishSpec: generate_finish,
    PeakSpec: generate_peak,
}


def kernel_source(isa: Isa, spec: KernelSpec) -> str:
    module = Module(isa.register)
    _GENERATORS[type(spec)](module, isa, spec)
    return str(module)


def frame_source() -> str:
    module = Module()
    generate_nest(module)
    generate_threads(module)
    generate_entries(module)
    return str(module)
