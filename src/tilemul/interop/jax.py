"""JAX's arrays, on the CPU and on CUDA."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.dtypes import INT32, INT64, DType
from ..core.layout import Layout, aligned_empty
from .dlpack import FOREIGN
from .library import Library, OnGpu, Tensor
from .numpy import NumPy


class Jax(NumPy):
    has_strides = False

    def read(self, x: Any, name: str, write: bool) -> Tensor:
        if write:
            raise TypeError(f"{name} is a JAX array, and those are immutable")
        if isinstance(x, sys.modules["jax"].core.Tracer):
            raise TypeError(f"{name} is traced by JAX; call tilemul outside jit, grad and vmap")
        if x.is_deleted():
            raise ValueError(f"{name} has been deleted or donated")
        if next(iter(x.devices())).platform == "cpu":
            return super().read(np.asarray(x), name, write)  # a view
        if len(x.devices()) > 1:
            raise ValueError(f"{name} is split over {len(x.devices())} devices")
        (library, *form), address, capsule = FOREIGN.read(x.block_until_ready(), name, write)
        return (JaxOnGpu.at(library.device.device_id), *form), address, capsule  # type: ignore[return-value]

    def copy(self, x: Any) -> Any:
        return x  # which is immutable

    def check_width(self, dtype: DType) -> None:
        if dtype.part.size == 8 and not sys.modules["jax"].config.jax_enable_x64:
            raise TypeError(
                f"a is a JAX array, and JAX would narrow the {dtype.name} result; "
                "choose an out_dtype, or turn on jax_enable_x64"
            )

    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        dtype = result.dtype.to_numpy()

        def allocate() -> tuple[Any, Any]:
            self.check_width(result.dtype)
            array = aligned_empty(result.shape, dtype)  # or JAX would copy it
            return array, array

        return allocate

    def index_type(self, count: int) -> DType:
        return INT64 if sys.modules["jax"].config.jax_enable_x64 or count > 1 << 31 else INT32

    def deliver(self, result: Any, like: Any) -> Any:
        return _adopter(result.shape, result.dtype, like.sharding)(result)


class JaxOnGpu(OnGpu, Jax):
    """JAX shows no stream. A result is a new array of zeros, written before JAX sees it."""

    layout = Library.layout

    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        def allocate() -> tuple[Any, Any]:
            self.check_width(result.dtype)
            array = self._filled(result.shape, 0, result.dtype.to_numpy()).block_until_ready()
            return array, array.unsafe_buffer_pointer()

        return allocate

    def deliver(self, result: Any, like: Any) -> Any:
        return result

    def ones(self, like: Any, shape: tuple[int, ...]) -> Any:
        return self._filled(shape, True, bool)

    def _filled(self, shape: tuple[int, ...], value: int, dtype: Any) -> Any:
        jax = sys.modules["jax"]
        (device,) = (
            x for x in jax.local_devices(backend="gpu") if x.local_hardware_id == self.index
        )
        return jax.numpy.full(shape, value, dtype, device=device)


JAX = Jax()


@lru_cache(256)
def _adopter(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Callable[[Any], Any]:
    """A function that makes a JAX array of a NumPy array's memory, on the first device."""
    jax, device = sys.modules["jax"], min(sharding.device_set, key=lambda x: x.id)
    form = jax.core.ShapedArray(shape, dtype), jax.sharding.SingleDeviceSharding(device)

    def adopt(array: Any) -> Any:
        try:  # where `device_put` ends up, in a twentieth of its time; but JAX may move it
            return sys.modules["jaxlib.xla_client"].batched_device_put(*form, [array], [device])
        except (KeyError, AttributeError, TypeError):
            return jax.device_put(array, device)

    return adopt
