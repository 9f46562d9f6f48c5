"""tilemul: the matrix unit of any machine, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import pickles as pickles
from . import threadpools as threadpools

if TYPE_CHECKING:
    from .core.devices import TensorCore as TensorCore
    from .core.devices import TensorCoreGeneration as TensorCoreGeneration
    from .core.dlpack import DLDevice as DLDevice
    from .core.libraries import device_of as device_of
    from .core.stores import OutputStore as OutputStore
    from .core.stores import OutputStoreSpec as OutputStoreSpec
    from .cpu.runtime import get_num_threads as get_num_threads
    from .cpu.runtime import set_num_threads as set_num_threads
    from .files.load import load as load
    from .files.safetensors import save as save
    from .ops.conv import conv1d as conv1d
    from .ops.conv import conv2d as conv2d
    from .ops.einsum import einsum as einsum
    from .ops.matmul import matmul as matmul
    from .ops.pack import pack as pack
    from .ops.pack import pack_filter as pack_filter
    from .ops.packed import Packed as Packed
    from .ops.reordering import TensorReordering as TensorReordering
    from .ops.topk import topk as topk
    from .report.devices import devices as devices
    from .report.explain import explain as explain
    from .report.profile import profile as profile

__version__ = "0.2.0"

# A name is imported when it is first used, so that `tilemul --help` need not wait for NumPy, nor a
# product for Rich.
_NAMES = {
    "core.devices": ("TensorCore", "TensorCoreGeneration"),
    "core.dlpack": ("DLDevice",),
    "core.stores": ("OutputStore", "OutputStoreSpec"),
    "core.libraries": ("device_of",),
    "cpu.runtime": ("get_num_threads", "set_num_threads"),
    "files.load": ("load",),
    "files.safetensors": ("save",),
    "ops.conv": ("conv1d", "conv2d"),
    "ops.einsum": ("einsum",),
    "ops.matmul": ("matmul",),
    "ops.pack": ("pack", "pack_filter"),
    "ops.packed": ("Packed",),
    "ops.reordering": ("TensorReordering",),
    "ops.topk": ("topk",),
    "report.devices": ("devices",),
    "report.explain": ("explain",),
    "report.profile": ("profile",),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'tilemul' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__():
        return [*__all__, "__version__"]
