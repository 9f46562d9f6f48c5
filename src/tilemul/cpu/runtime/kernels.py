"""Finds a kernel's native code: in this process, on disk, or by generating it."""

from functools import lru_cache

from ... import system
from ...jit import compiler
from ...jit.ir import Module
from ..target.isa import Isa
from .records import Kernel


@lru_cache(None, typed=True)  # kernels of two kinds may be equal as tuples
def address(isa: Isa, kernel: Kernel) -> int:
    name = repr((isa, type(kernel).__module__, kernel))
    return compiler.load(name, isa.features, lambda: _source(isa, kernel), "kernel")[0]


def assembly(isa: Isa, kernel: Kernel, triple: str = "") -> str:
    """Compiles only, so `isa` may be one that this CPU lacks."""
    foreign = "neon" in isa.features and system.architecture() != "aarch64"
    triple = triple or "aarch64-linux-gnu" * foreign
    return compiler.assembly(_source(isa, kernel), isa.features, triple)


def _source(isa: Isa, kernel: Kernel) -> str:
    module = Module(isa.register)
    kernel.generate(module, isa)
    return str(module)
