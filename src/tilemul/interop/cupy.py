"""CuPy's arrays."""

import sys
from collections.abc import Callable
from typing import Any

from ..core.layout import Layout
from .library import Library, OnGpu, Tensor
from .numpy import NumPy


class CuPy(Library):
    def read(self, x: Any, name: str, write: bool) -> Tensor:
        return (CuPyOnGpu.at(x.device.id), x.dtype, x.shape, x.strides), x.data.ptr, x

    def copy(self, x: Any) -> Any:
        return x.copy()


class CuPyOnGpu(OnGpu):
    follows_stream = True
    layout = NumPy.layout

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.index).ptr)

    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        cupy, order, dtype = sys.modules["cupy"], result.order, result.dtype.to_numpy()
        shape, back = [result.shape[i] for i in order], sorted(order, key=order.__getitem__)

        def allocate() -> tuple[Any, Any]:
            with cupy.cuda.Device(self.index):
                array = cupy.empty(shape, dtype).transpose(back)
            return array, array.data.ptr

        return allocate

    def ones(self, like: Any, shape: tuple[int, ...]) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.index):
            return cupy.broadcast_to(cupy.ones((), bool), shape)
