"""NumPy's arrays, and whatever `numpy.asarray` takes without losing its meaning."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.dtypes import as_dtype
from ..core.layout import Layout
from .library import Form, Library, Tensor

_MAX_DEPTH = 64  # of lists in lists, as of NumPy's axes
_NUMBERS = {bool, int, float, complex}
_MEANINGS = {
    "mask": "a masked array, whose mask would be lost; fill it first",
    "unit": "a quantity, whose unit would be lost; pass its values",
    "units": "a quantity, whose units would be lost; pass its values",
}


class NumPy(Library):
    def read(self, x: Any, name: str, write: bool) -> Tensor:
        array = x if type(x) is np.ndarray else _as_array(x, name, write)
        if write and not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
        return (self, array.dtype, array.shape, array.strides), array, x

    def layout(self, form: Form, name: str) -> Layout:
        _, dtype, shape, strides = form
        assert strides is not None
        return Layout(as_dtype(dtype, name), shape, strides, not dtype.isnative)

    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        """A function that gives a new dense tensor, and its data."""
        shape, dtype = result.shape, result.dtype.to_numpy()
        strides = None if result.is_contiguous else result.strides

        def allocate() -> tuple[Any, Any]:
            array = np.ndarray(shape, dtype, strides=strides)
            return array, array

        return allocate

    def deliver(self, result: Any, like: Any) -> Any:
        return result if result.ndim else result[()]


NUMPY = NumPy()


def is_lazy(x: Any) -> bool:
    """Whether it is a Dask array."""
    return _is_dask(type(x))  # type: ignore[arg-type]


@lru_cache(256)  # a missing attribute takes as long as a small product
def _is_dask(kind: type) -> bool:
    return all(hasattr(kind, name) for name in ("__dask_graph__", "chunks", "rechunk"))


def _as_array(x: Any, name: str, write: bool) -> Any:
    if write and not isinstance(x, np.ndarray):
        raise TypeError(f"{name} must be a writable tensor, not {type(x).__name__}")
    return np.asarray(_converted(_uncovered(x, name), name))


def _converted(x: Any, name: str) -> Any:
    try:
        return np.asanyarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as a tensor: {error}") from error


def _uncovered(x: Any, name: str, depth: int = 0) -> Any:
    """`x` with plain arrays for all that wraps one. `asarray` would unwrap them itself, and drop
    what the array behind the wrapper means."""
    if isinstance(x, list | tuple):
        is_plain = depth > _MAX_DEPTH or _NUMBERS.issuperset(map(type, x))
        return x if is_plain else [_uncovered(item, name, depth + 1) for item in x]
    if type(x).__module__.startswith(("scipy.sparse", "sparse.")):
        raise TypeError(f"{name} is a sparse matrix ({type(x).__name__}), and must be dense")
    if hasattr(type(x), "units"):
        raise TypeError(f"{name} is {_MEANINGS['units']}")
    if is_lazy(x) or (hasattr(type(x), "dims") and hasattr(type(x), "data")):  # xarray's too
        return _uncovered(x.compute() if is_lazy(x) else x.data, name, depth)
    if not hasattr(type(x), "__array__"):
        return x
    if type(array := _converted(x, name)) is not np.ndarray:
        for attribute, meaning in _MEANINGS.items():
            if hasattr(array, attribute):
                raise TypeError(f"{name} is {meaning}")
    return array
