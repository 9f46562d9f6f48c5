"""From a kernel's source to code for a card. It needs no GPU."""

import hashlib
import json
import linecache
import re
import threading
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from .. import system
from ..core.devices import Capability
from ..core.extras import require
from ..jit import cache as disk
from ..jit import compiler as llvm
from .codegen.source import Kernel
from .driver import Version

_lock = threading.RLock()
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Compiled(NamedTuple):
    ptx: str
    image: bytes  # for the driver: a cubin, or PTX that it assembles
    toolkit: Version  # the release of CUDA that it was made for
    shared: int = 0  # bytes, beyond what the code itself declares
    scratch: int = 0  # bytes of global memory for each block, such as for TMA's descriptors
    hidden: int = 0  # addresses that follow the parameters; the first is that scratch's

    def image_for(self, driver: Version) -> bytes:
        """A driver takes no cubin of a later major release. It gets the PTX, marked as of its own
        release, and refuses that only if it lacks one of the instructions."""
        if driver[0] >= self.toolkit[0]:
            return self.image
        nvidia = require("triton.backends.nvidia.compiler", "cuda")
        major, minor = divmod(nvidia.ptx_get_version("{}.{}".format(*driver)), 10)
        return re.sub(r"\.version \S+", f".version {major}.{minor}", self.ptx).encode() + b"\0"


def compiled(kernel: Kernel, capability: Capability, shared_memory: int) -> Compiled:
    """With as many of its stages as the card's shared memory holds."""
    signature = tuple((x.name, x.type, x.divisible) for x in kernel.parameters)
    for stages in range(kernel.stages, 0, -1):
        code = _compiled(kernel.family, kernel.source, signature, kernel.warps, stages, capability)
        if code.shared <= shared_memory:
            return code
    raise RuntimeError(f"a kernel needs {code.shared} bytes of shared memory, of {shared_memory}")


@cache
def _compiled(
    family: str, source: str, signature: Any, warps: int, stages: int, capability: Capability
) -> Compiled:
    if family == "wmma":  # the oldest target that has the instruction serves every later card
        oldest = "sm_70" if "f16" in source else "sm_75"
        ptx = llvm.assembly(source, ("ptx65",), "nvptx64-nvidia-cuda", oldest)
        return Compiled(ptx, ptx.encode() + b"\0", (10, 2))
    triton = require("triton", "cuda")
    target, assembler, toolkit = _tools(capability)
    key = repr((triton.__version__, assembler, source, signature, warps, stages, capability))
    if kept := disk.fetch(key):
        facts, _, image = kept.partition(b"\0")
        ptx, *sizes = json.loads(facts)
        return Compiled(ptx, image, toolkit, *sizes)

    types = {name: type for name, type, _ in signature}
    hints = {(i,): [["tt.divisibility", 16]] for i, (_, _, by_16) in enumerate(signature) if by_16}
    # As on the CPU, only a stated multiply-add is fused. ptxas would rather spill than use all the
    # registers, unless it is told that it may.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False, "maxnreg": 255}
    with _lock:
        function = triton.JITFunction(as_function(source))
        tree = triton.compiler.ASTSource(function, types, attrs=hints)
        result = triton.compile(tree, target, options)
    ptx, cubin = result.asm["ptx"], result.asm["cubin"]
    hidden = len(set(re.findall(r"kernel_param_\d+", ptx))) - len(signature)
    sizes = [result.metadata.shared, result.metadata.global_scratch_size, hidden]
    disk.keep(key, json.dumps([ptx, *sizes]).encode() + b"\0" + cubin)
    return Compiled(ptx, cubin, toolkit, *sizes)


@cache
def _tools(capability: Capability) -> tuple[Any, str, Version]:
    """Triton's target, and the build and release of its ptxas, which the user may have replaced."""
    triton = require("triton", "cuda")
    target = triton.backends.compiler.GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    assembler = triton.compiler.make_backend(target).hash()
    ((major, minor),) = re.findall(r"release (\d+)\.(\d+)", assembler)
    return target, assembler, (int(major), int(minor))


def has_triton_before(major: int, minor: int) -> bool:
    """Without importing it. With no Triton, the newest is assumed."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return tuple(map(int, metadata.version("triton").split(".")[:2])) < (major, minor)
    return False


def as_function(source: str) -> Any:
    """Triton reads a function's source back, so that is put where `inspect` looks."""
    name = f"<tilemul {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names = {"tl": require("triton.language", "cuda"), "__name__": __name__}
    exec(compile(source, name, "exec"), names)
    return names["kernel"]
