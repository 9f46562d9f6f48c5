"""Reading a tensor of any library, on any device."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.dldevice import CPU
from ..core.dtypes import BOOL, FLOAT64, INT32, INT64, DType, as_dtype
from ..core.layout import Layout
from ..system import NO_FORK
from . import labels
from .cupy import CuPy
from .dlpack import FOREIGN, device_of
from .jax import JAX
from .library import SCALARS, Form, Library, Tensor
from .numpy import NUMPY, is_lazy


def read(x: Any, name: str, write: bool = False) -> Tensor:
    return _library_of(type(x)).read(x, name, write)


def read_input(x: Any, name: str) -> Tensor:
    """As `read`, for what may also be a Python number."""
    dtype: DType
    if type(x) is float:
        dtype = FLOAT64
    elif type(x) is int:
        if not INT64.holds(x, x):
            raise ValueError(f"{name} is an integer that does not fit in 64 bits")
        dtype = INT32 if INT32.holds(x, x) else INT64
    elif type(x) is bool:
        dtype, x = BOOL, int(x)
    elif isinstance(x, np.generic) and x.dtype.kind in "fiub":  # which then suits any device
        dtype, x = as_dtype(x.dtype, name), float(x) if x.dtype.kind == "f" else int(x)
    else:
        return read(x, name)
    return (SCALARS, dtype, (), ()), x, None


def as_numpy(x: Any, name: str) -> np.ndarray[Any, Any]:
    """A tensor of any library as a NumPy array over the same memory."""
    form, data, owner = read(x.resolve_conj() if _is_torch(type(x)) else x, name)
    layout = layout_of(form, name)
    if form[0].device != CPU:
        raise ValueError(f"{name} is on the device {form[0].device}, and is needed on the CPU")
    if type(data) is not int:
        return data  # type: ignore[no-any-return]
    if 0 in layout.shape:  # whose address may be null
        return np.empty(layout.shape, layout.dtype.to_numpy())
    return layout.raw(data, owner).view(layout.dtype.to_numpy())


def snapshot(x: Any, name: str) -> Any:
    """The present values of a tensor that may yet be written. What is repeated stays so."""
    if isinstance(x, int | float | np.generic):
        return x
    if is_lazy(x) or labels.has_labels(x):
        return x.copy()
    if (copy := _library_of(type(x)).copy(x)) is not None:
        return copy
    if not device_of(x).is_host:  # an unknown library's, whose allocator we lack
        return x
    array = as_numpy(x, name)
    return np.broadcast_to(distinct(array).copy("K"), array.shape)


def distinct(x: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """With one element on each axis along which it repeats."""
    return x[(*(slice(None if stride else 1) for stride in x.strides), ...)]


def as_indexable(x: Any) -> Any:
    """`x`, or a NumPy array over its memory if it has no `reshape` of its own."""
    return x if hasattr(x, "reshape") else as_numpy(x, "the tensor")


def ones(like: Any, shape: tuple[int, ...]) -> Any:
    """Bools that are all true, where `like` lies."""
    return read(like, "the tensor")[0][0].ones(like, shape)


def transposed(x: Any, order: tuple[int, ...]) -> Any:
    return x.permute(order) if _is_torch(type(x)) else x.transpose(order)


def detached(x: Any) -> Any:
    """`x` without its autograd history, if it has one."""
    return x.detach() if _is_torch(type(x)) else x


def layout_of(form: Form, name: str) -> Layout:
    return form[0].layout(form, name)


def array_layout(x: np.ndarray[Any, Any], name: str) -> Layout:
    return layout_of(read(x, name)[0], name)


def address_of(data: Any) -> int:
    return data if isinstance(data, int) else data.ctypes.data


def _find_library(kind: type) -> Library:
    package = kind.__module__.partition(".")[0]
    if issubclass(kind, np.ndarray):
        return NUMPY
    if _is_torch(kind):
        with NO_FORK:
            from .torch import TORCH

        return TORCH
    if package in ("jax", "jaxlib"):
        return JAX if hasattr(kind, "devices") else NUMPY
    if package == "cupy":
        return CuPy()
    return FOREIGN if hasattr(kind, "__dlpack__") else NUMPY


def is_jax(x: Any) -> bool:
    return _library_of(type(x)) is JAX


def _is_torch(kind: type) -> bool:
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor)


_library_of: Callable[[type], Library] = lru_cache(256)(_find_library)
