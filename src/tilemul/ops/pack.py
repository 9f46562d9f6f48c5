"""`pack`: weights laid out once for the kernels."""

from typing import Any, NoReturn

import numpy as np

from ..core import tensors
from ..core.dtypes import BFLOAT16, DTYPES, FLOAT16, DType, as_dtype
from ..cpu import weights

_FORMATS = (BFLOAT16, FLOAT16)


class Packed:
    """An immutable snapshot of a (K, N) matrix, to pass to `matmul` as `b`. `pack` makes one."""

    __slots__ = ("_kind", "_storage")
    _kind: weights.Panels
    _storage: np.ndarray[Any, Any]

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("a Packed is made by tilemul.pack")

    @property
    def shape(self) -> tuple[int, int]:
        return self._kind.k, self._kind.n

    @property
    def format(self) -> str | None:
        """As given to `pack`."""
        return self.dtype if self._kind.formatted else None

    @property
    def dtype(self) -> str:
        """The type that the values are held in."""
        return self._kind.source.dtype.name

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def unpack(self, columns: Any = None) -> np.ndarray[Any, Any]:
        """The values that `matmul` uses, as a new (K, N) array, or just those `columns`.

        They are float32 if there is a format, and otherwise of the type that was packed.
        """
        chosen = np.arange(self._kind.n)
        if columns is not None:
            try:
                chosen = np.atleast_1d(
                    chosen[columns if isinstance(columns, slice) else _indices(columns)]
                )
            except IndexError as error:
                raise ValueError(f"columns: {error}") from None
            if chosen.ndim > 1:
                raise ValueError(f"columns must have one axis, not {chosen.ndim}")
        bits, dtype = weights.unpack(self._kind, self._storage, chosen), self._kind.source.dtype
        if self.format == "bfloat16":
            return (bits.astype(np.uint32) << 16).view(np.float32)
        values: np.ndarray[Any, Any] = bits.view(dtype.to_numpy())
        return values.astype(np.float32) if self.format else values

    def __reduce__(self) -> tuple[Any, ...]:
        # The plain matrix, because the panels suit only this machine's instruction set.
        bits = weights.unpack(self._kind, self._storage, np.arange(self._kind.n))
        return _from_bits, (bits, self.dtype, self._kind.formatted)

    def __deepcopy__(self, _: object = None) -> "Packed":
        return self

    __copy__ = __deepcopy__

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Packed is immutable")

    __delattr__ = __setattr__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Packed can only be matmul's b; unpack() gives its values")

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype!r}, format={self.format!r})"


def pack(b: Any, format: Any = None, *, group: int | None = None) -> Packed:
    """Copies the (K, N) matrix `b` into the layout that the kernels read fastest.

    Pass a linear layer's weight as `weight.T`. `format` is None, to keep the values as they are,
    or "bfloat16" or "float16", to round them to half the memory. No gradient reaches `b`.
    """
    dtype = None if format is None else _format(format)
    if group is not None:
        raise ValueError(f"group is for formats with scales, and {format!r} has none")
    form, data, _owner = tensors.read(tensors.detached(b), "b")
    layout = tensors.layout_of(form, "b")
    if len(layout.shape) != 2:
        raise ValueError(f"b must be a matrix (K, N), and has shape {layout.shape}")
    try:
        return _packed(layout, data, dtype or layout.dtype, dtype is not None)
    except OverflowError:
        raise ValueError(f"b has a value too large for the format {format!r}") from None


def _format(format: Any) -> DType:
    try:
        if (dtype := as_dtype(format, "format")) in _FORMATS:
            return dtype
    except TypeError:
        pass
    raise ValueError(f"format is {format!r}; use None, 'bfloat16' or 'float16'")


def _indices(columns: Any) -> np.ndarray[Any, Any]:
    indices = np.asarray(columns)
    return indices if indices.size else indices.astype(np.intp)  # [] is float64 to NumPy


def _packed(layout: Any, data: Any, dtype: DType, formatted: bool) -> Packed:
    packed = object.__new__(Packed)
    for name, value in zip(
        Packed.__slots__, weights.pack(layout, data, dtype, formatted), strict=True
    ):
        object.__setattr__(packed, name, value)
    return packed


def _from_bits(bits: np.ndarray[Any, Any], name: str, formatted: bool) -> Packed:
    """Pickles name this function, so its name and arguments are a stored format."""
    form, data, _ = tensors.read(bits, "bits")
    layout, dtype = tensors.layout_of(form, "bits"), DTYPES[name]
    if len(layout.shape) != 2 or layout.dtype.size != dtype.size:
        raise ValueError(f"a pickled Packed holds {layout.dtype.name} {layout.shape}, not {name}")
    return _packed(layout._replace(dtype=dtype), data, dtype, formatted)
