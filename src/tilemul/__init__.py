"""tilemul: the matrix unit of any machine, from Python."""

from .core.dlpack import DLDevice
from .core.stores import OutputStore, OutputStoreSpec
from .core.tensors import device_of
from .cpu.runtime import get_num_threads, set_num_threads
from .files.load import load
from .files.safetensors import save
from .ops.matmul import matmul
from .ops.pack import pack
from .ops.packed import Packed

__version__ = "0.1.0"
__all__ = [
    "DLDevice",
    "OutputStore",
    "OutputStoreSpec",
    "Packed",
    "device_of",
    "get_num_threads",
    "load",
    "matmul",
    "pack",
    "save",
    "set_num_threads",
]
