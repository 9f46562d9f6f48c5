"""Copying between a GPU and the host, for the few functions that say that they do."""

from typing import Any

import numpy as np

from ..core.dldevice import CPU, CUDA, DLDevice
from ..core.formats import Array
from ..interop import tensors
from ..interop.dlpack import device_of


def home_of(x: Any) -> DLDevice:
    """The CPU, or the CUDA device that holds a tensor."""
    device = device_of(x)
    return DLDevice(CUDA, device.device_id) if device.is_cuda else CPU


def on_host(x: Any, name: str) -> tuple[Array, DLDevice]:
    """The values of a tensor, which may require grad, and the device that it is on."""
    if hasattr(x, "_tilemul_values"):  # a swapped module's weight has no memory to read
        x = x._tilemul_values()
    x = tensors.detached(x)
    form, address, _owner = tensors.read(x, name)
    layout, device = tensors.layout_of(form, name), form[0].device
    if device.is_host:
        return tensors.as_numpy(x, name), device
    from ..cuda import driver

    if layout.dtype.is_conjugated:
        return on_host(x.resolve_conj(), name)
    first, end = layout.extent
    memory = driver.download(device.device_id, address + first, end - first)
    return np.ndarray(layout.shape, layout.dtype.to_numpy(), memory, -first, layout.strides), device
