"""A `Packed` as a tensor of bytes and a string, which is what PyTorch's graphs can hold."""

import json
import warnings
import weakref
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from .. import __version__
from ..core.dldevice import DLDevice
from ..core.dtypes import DTYPES
from ..core.formats import FORMATS, Scheme, Weights
from ..cpu import host
from ..weights import packed as packing
from ..weights.packed import Packed

BYTE = torch.float8_e5m2  # an exported parameter that requires grad must have a float type
_by_address: "weakref.WeakValueDictionary[int, Packed]" = weakref.WeakValueDictionary()


def to_bytes(packed: Packed) -> Any:
    """Over the same memory, which it keeps alive."""
    if packed.device.is_host:
        with warnings.catch_warnings(action="ignore"):  # that it is read-only
            tensor = torch.from_numpy(packed._storage.reshape(-1))
    else:
        facts = {"shape": (packed.nbytes,), "typestr": "|u1", "version": 2}
        lent = {"__cuda_array_interface__": {**facts, "data": (int(packed._storage), False)}}
        tensor = torch.as_tensor(SimpleNamespace(**lent, owner=packed), device=str(packed.device))
    tensor = tensor.view(BYTE)
    _by_address[tensor.data_ptr()] = tensor.packed = packed
    return tensor


def describe(packed: Packed) -> str:
    held = packed._weights
    scheme = held.scheme and [held.format, [(name, x.name) for name, x in held.scheme.fields]]
    fields = {**held._asdict(), "dtype": held.dtype.name, "scheme": scheme}
    return json.dumps([_layout(packed.device), *fields.values()])


@lru_cache(4096)
def weights_of(description: str) -> Weights:
    _, k, n, dtype, formatted, scheme, group, shape, reduced, stack = json.loads(description)
    scheme = scheme and Scheme(FORMATS[scheme[0]], tuple((x, DTYPES[y]) for x, y in scheme[1]))
    return Weights(
        k, n, DTYPES[dtype], formatted, scheme, group, tuple(shape), reduced, tuple(stack)
    )


def from_bytes(data: Any, description: str) -> Packed:
    """The bytes may come from an exported program, so they are checked against this machine."""
    held, known = weights_of(description), _by_address.get(data.data_ptr())
    if known and known.shape == held.shape:  # a graph may be older than the weight's format
        return known
    device = DLDevice.named(data.device)
    if (written := json.loads(description)[0]) != _layout(device):
        raise ValueError(
            f"these weights were laid out for {written}, and this is {_layout(device)}; "
            "accelerate the model here, and export it again"
        )
    kind = packing.layout_for(device, held)
    if (data.dtype, data.shape, data.is_contiguous()) != (BYTE, (kind.nbytes,), True):
        raise ValueError(
            f"these weights need {kind.nbytes} contiguous bytes, not {tuple(data.shape)}"
        )
    if not device.is_host:
        return packing.made(kind, data.data_ptr())
    array = data.detach().view(torch.uint8).numpy()
    return packing.made(kind, array.reshape(kind.rows, -1))  # type: ignore[attr-defined]


def _layout(device: DLDevice) -> str:
    return f"tilemul {__version__} on {host.isa().name if device.is_host else 'cuda'}"
