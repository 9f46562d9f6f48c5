"""From IR to code that this process can call, through LLVM and the cache on disk."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from ..system import NO_FORK, WINDOWS
from . import cache as disk

MAX_MODULES = 16_384  # each takes a few maps, of the 65,530 that Linux allows a process
_names = count()
_libraries: list[object] = []  # never unloaded: plans and sleeping threads hold bare addresses


def host_features() -> frozenset[str]:
    """What this CPU has and its operating system has turned on, by LLVM's names."""
    with NO_FORK:
        try:
            features = _llvm().get_host_cpu_features()
        except RuntimeError:  # LLVM cannot tell on every platform; baseline code always runs
            return frozenset()
        return frozenset(name for name, present in features.items() if present)


def host_name() -> str:
    """LLVM's name for this CPU's design."""
    with NO_FORK:
        return str(_llvm().get_host_cpu_name())


def load(
    description: str, features: tuple[str, ...], generate: Callable[[], str], *exports: str
) -> list[int]:
    """The addresses of a module's functions. `description` must determine what is generated."""
    with NO_FORK:
        if len(_libraries) >= MAX_MODULES:
            raise MemoryError(
                f"this process has loaded {MAX_MODULES} different kernels, which is the limit; "
                "an epilogue whose steps differ in each call needs a new one each time"
            )
        key = "\n".join((toolchain(), ",".join(features), description))
        code = disk.fetch(key)
        if code is None:
            with _optimised(generate(), _machine(features)) as (machine, module):
                code = machine.emit_object(module)
            disk.keep(key, code)
        builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        library = builder.link(_engine(), f"tilemul{next(_names)}")
        _libraries.append(library)
        return [library[name] for name in exports]


def assembly(source: str, features: tuple[str, ...], triple: str = "", cpu: str = "") -> str:
    """For this machine, or for another architecture."""
    with NO_FORK, _optimised(source, _machine(features, triple, cpu)) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _optimised(source: str, machine: Any) -> Iterator[tuple[Any, Any]]:
    llvm = _llvm()
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The generators unroll and vectorise for themselves, so a clean-up is all that is needed.
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
        yield machine, module


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm


@cache
def _machine(features: tuple[str, ...], triple: str = "", cpu: str = "") -> Any:
    # No CPU model is named: a model implies features that a virtual machine may have hidden.
    if triple:
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    target = _llvm().Target.from_triple(triple or _llvm().get_process_triple())
    # Windows has only LLVM's older linker, which may put a module's code and its constants any
    # distance apart. "jitdefault" allows for that, in the ELF objects that it links best.
    reloc, model = ("static", "jitdefault") if WINDOWS and not triple else ("pic", "small")
    flags = ",".join(f"+{name}" for name in features)
    return target.create_target_machine(cpu, flags, reloc=reloc, codemodel=model, jit=True)


@cache
def _engine() -> Any:
    return _llvm().create_lljit_compiler(_machine(()), use_jit_link=not WINDOWS)


@cache
def toolchain() -> str:
    """Names all that could change the code for one description: our source, LLVM and Python's
    ABI."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    python = sys.implementation.cache_tag, object.__basicsize__
    return repr(
        (digest.hexdigest(), _llvm().llvm_version_info, _llvm().get_process_triple(), python)
    )
