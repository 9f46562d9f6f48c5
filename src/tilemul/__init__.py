"""tilemul: the matrix unit of any machine, from Python."""

from .core.dlpack import DLDevice
from .core.stores import OutputStore, OutputStoreSpec
from .core.tensors import device_of
from .cpu.runtime import get_num_threads, set_num_threads
from .ops.matmul import matmul
from .ops.pack import Packed, pack

__version__ = "0.1.0"
__all__ = [
    "DLDevice",
    "OutputStore",
    "OutputStoreSpec",
    "Packed",
    "device_of",
    "get_num_threads",
    "matmul",
    "pack",
    "set_num_threads",
]
