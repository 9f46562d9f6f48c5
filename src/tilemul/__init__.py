"""tilemul: the matrix unit of any machine, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import pickles as pickles
from . import system
from . import threadpools as threadpools

if TYPE_CHECKING:
    from .core.devices import TensorCore as TensorCore
    from .core.devices import TensorCoreGeneration as TensorCoreGeneration
    from .core.dldevice import DLDevice as DLDevice
    from .core.stores import OutputStore as OutputStore
    from .core.stores import OutputStoreSpec as OutputStoreSpec
    from .cpu.runtime.pool import get_num_threads as get_num_threads
    from .cpu.runtime.pool import set_num_threads as set_num_threads
    from .dispatch.lowering.reordering import TensorReordering as TensorReordering
    from .files.load import load as load
    from .files.safetensors import save as save
    from .interop.dlpack import device_of as device_of
    from .ops.attention import attention as attention
    from .ops.conv import conv1d as conv1d
    from .ops.conv import conv2d as conv2d
    from .ops.einsum import einsum as einsum
    from .ops.einsum import tensordot as tensordot
    from .ops.grouped import grouped_matmul as grouped_matmul
    from .ops.matmul import matmul as matmul
    from .ops.topk import topk as topk
    from .report.devices import devices as devices
    from .report.explain import explain as explain
    from .report.profile import profile as profile
    from .weights.pack import pack as pack
    from .weights.pack import pack_filter as pack_filter
    from .weights.packed import Packed as Packed

__version__ = "0.3.0"

# A name is imported when it is first used, so that `tilemul --help` need not wait for NumPy, nor a
# product for Rich.
_NAMES = {
    "core.devices": ("TensorCore", "TensorCoreGeneration"),
    "core.dldevice": ("DLDevice",),
    "core.stores": ("OutputStore", "OutputStoreSpec"),
    "interop.dlpack": ("device_of",),
    "cpu.runtime.pool": ("get_num_threads", "set_num_threads"),
    "files.load": ("load",),
    "files.safetensors": ("save",),
    "ops.attention": ("attention",),
    "ops.conv": ("conv1d", "conv2d"),
    "ops.einsum": ("einsum", "tensordot"),
    "ops.grouped": ("grouped_matmul",),
    "ops.matmul": ("matmul",),
    "weights.pack": ("pack", "pack_filter"),
    "weights.packed": ("Packed",),
    "dispatch.lowering.reordering": ("TensorReordering",),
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
        with system.NO_FORK:
            value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__():
        return [*__all__, "__version__"]
