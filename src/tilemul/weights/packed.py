"""`Packed`: weights laid out once for the kernels, and their portable form."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .. import pickles
from ..core import formats
from ..core.counting import ceil_div
from ..core.dldevice import CPU, DLDevice
from ..core.dtypes import BFLOAT16, FLOAT16, INT8, INT64, UINT8, DType, as_dtype
from ..core.formats import FORMATS, Array, Format, Packing, Parts, Scheme, Weights
from ..core.layout import aligned_empty
from ..core.problem import Matrices
from ..core.stores import as_integer
from ..cpu import host
from ..cpu.gemm import panels
from ..cpu.quant import layout as quant
from ..cuda import weights as planes
from ..interop import tensors
from .codes import portable
from .transfer import home_of

PLAIN_FORMATS = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16)}


class Packed:
    """An immutable snapshot of a (K, N) matrix, to pass to `matmul` as `b`; or of a stack of them
    (E, K, N), for `grouped_matmul`.

    `pack`, `pack_filter`, `Packed.from_codes` and `load` make them.
    """

    __slots__ = ("__weakref__", "_derived", "_kind", "_storage")
    _kind: Any  # the CPU's `Panels`, or a GPU's `Planes`
    _storage: Any  # an array, or a GPU's `Memory`
    _derived: dict[str, Any]  # what calls have worked out from the values

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("a Packed is made by tilemul.pack")

    @staticmethod
    def from_codes(
        codes: Any, format: Any, scales: Any, zero_points: Any = None, *, group: int | None = None
    ) -> "Packed":
        """Weights that were quantised elsewhere: each is `(code - zero_point) * scale`.

        `codes` are integers (K, N) in the range of `format`, "int8" or "int4"; in an unsigned array
        they may use the unsigned range. `scales` and `zero_points` have the shape (N,), or
        (ceil(K / group), N).
        """
        return quantised(*portable(codes, format, scales, zero_points, group)).to(home_of(codes))

    @property
    def _weights(self) -> Weights:
        held: Weights = self._kind.weights
        return held

    @property
    def shape(self) -> tuple[int, ...]:
        """(K, N), (E, K, N), or a filter's own shape."""
        return self._weights.shape

    @property
    def format(self) -> str | None:
        return self._weights.format

    @property
    def group(self) -> int | None:
        """How many values along K share a scale, if there are scales."""
        return self._weights.group or None

    @property
    def dtype(self) -> str:
        """The type of the values that `unpack` gives."""
        return "float32" if self._weights.formatted else self._weights.dtype.name

    @property
    def nbytes(self) -> int:
        return int(self._kind.nbytes)

    @property
    def device(self) -> DLDevice:
        place: DLDevice = self._kind.device
        return place

    def to(self, device: Any) -> "Packed":
        """The same weights on "cpu", "cuda:0" or so; a `DLDevice` or `TensorCore` names one too."""
        if (place := DLDevice.named(device)) == self.device:
            return self
        if self._weights.stack:
            raise ValueError(f"a stack cannot go to {place}: grouped_matmul runs only on the CPU")
        description, arrays = to_portable(self)
        if place.is_host:
            return from_portable(description, arrays)
        from ..cuda.memory import Memory

        layout = planes.planes_for(place, self._weights)
        return made(layout, Memory.holding(place.device_id, planes.laid_out(layout, arrays)))

    def __getitem__(self, index: int) -> "Packed":
        """One matrix of a stack, over the same memory."""
        if not self._weights.stack:
            raise TypeError("only a stack can be indexed; unpack(columns) gives a matrix's values")
        (count,), index = self._weights.stack, as_integer(index, "a stack's index")
        if not -count <= index < count:
            raise IndexError(f"the index {index} is out of range for a stack of {count}")
        kind = layout_for(CPU, self._weights._replace(stack=()))
        return made(kind, self._storage[index % count * kind.rows :][: kind.rows])  # type: ignore[attr-defined]

    def __dlpack_device__(self) -> DLDevice:
        return self.device

    def unpack(self, columns: Any = None) -> Array:
        """The values that `matmul` uses, as a new (K, N) array, or just those `columns`.

        A filter comes in its own shape, and `columns` chooses among its output channels. A stack
        gives those columns of each matrix.
        """
        chosen = _chosen(self._weights.n, columns)
        if self._weights.stack:
            result = np.empty((*self.shape[:-1], len(chosen)), as_dtype(self.dtype, "").to_numpy())
            for i, matrix in enumerate(result):
                matrix[...] = self[i]._values(chosen)
            return result
        values = (self.to(CPU) if columns is None else self)._values(chosen)
        if shape := self._weights.filter:
            return np.ascontiguousarray(values.reshape(*shape[:0:-1], values.shape[1]).T)
        return values

    def _values(self, chosen: Array) -> Array:
        if not self.device.is_host:
            from ..cuda import lookup
            from ..cuda.proof import prove_lookup

            prove_lookup(self._kind)
            return lookup.fetched(self._kind, self._storage, chosen).T.astype(self.dtype, "C")
        layout = self._kind.layout.qblock
        if layout is None:
            return self._plain(chosen).astype(self.dtype, copy=False)
        result = np.empty((self._weights.k, len(chosen)), np.float32)
        for chunk in quant.chunks_of(*result.shape):
            parts = quant.unpack(self._kind, self._storage, chosen[chunk])
            with np.errstate(all="ignore"):
                result[:, chunk] = formats.values(layout.scheme.format, self._weights.group, parts)
        return result

    def _look_up(self, columns: Any) -> Any:
        """Those columns as rows, with no wait and no copy to the host, for weights on a GPU.

        `columns` is a tensor there, whose range the caller checks; the result is of its library.
        """
        from ..cuda import lookup
        from ..cuda.launching import Queue
        from ..cuda.proof import prove_lookup

        form, indices, _owner = tensors.read(columns, "columns")
        library: Any = form[0]
        layout = tensors.layout_of(form, "columns")
        count = math.prod(layout.shape)
        is_dense = count < 2 or layout.strides == (INT64.size,)
        if (library.device, layout.dtype) != (self.device, INT64) or not is_dense:
            raise ValueError(f"columns must be contiguous int64 on {self.device}, with one axis")
        prove_lookup(self._kind)
        result, rows = library.allocator(lookup.rows_of(self._kind, count))()
        lookup.launch(Queue([library]), self._kind, count, indices, self._storage, rows)
        return result

    def _plain(self, columns: Array) -> Array:
        bits = panels.unpack(self._kind, self._storage, columns)
        values: Array = bits.view(self._weights.dtype.to_numpy())
        return values

    def _kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._derived:
            self._derived.setdefault(name, compute())
        return self._derived[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.packed, to_portable(self)

    def __deepcopy__(self, _: object = None) -> "Packed":
        return self

    __copy__ = __deepcopy__

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Packed is immutable")

    __delattr__ = __setattr__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Packed can only be matmul's b; unpack() gives its values")

    def __repr__(self) -> str:
        group = f", group={self.group}" if self.group else ""
        place = "" if self.device.is_host else f", device='{self.device}'"
        kind = f"dtype={self.dtype!r}, format={self.format!r}"
        return f"Packed(shape={self.shape}, {kind}{group}{place})"


def _chosen(n: int, columns: Any) -> Array:
    every = np.arange(n)
    if columns is None or isinstance(columns, slice):
        return every[columns or slice(None)]
    indices = tensors.as_numpy(columns, "columns")
    try:  # [] is float64 to NumPy
        chosen = np.atleast_1d(every[indices if indices.size else indices.astype(np.intp)])
    except IndexError as error:
        raise ValueError(f"columns: {error}") from None
    if chosen.ndim > 1:
        raise ValueError(f"columns must have one axis, not {chosen.ndim}")
    return chosen


def made(kind: Packing, storage: Any) -> Packed:
    packed = object.__new__(Packed)
    object.__setattr__(packed, "_kind", kind)
    object.__setattr__(packed, "_storage", storage)
    object.__setattr__(packed, "_derived", {})
    return packed


def plain(matrix: Array, format: DType | None) -> Packed:
    """Raises OverflowError if a finite value is too large for the format."""
    b = Matrices.of(tensors.array_layout(matrix, "b"))
    k, n = matrix.shape
    return from_memory(Weights(k, n, format or b.dtype, format is not None), b, matrix)


def from_memory(held: Weights, b: Matrices, data: Array) -> Packed:
    if held.dtype == INT8 and data.size:
        held = held._replace(reduced_range=bool(data.min() >= -64 and data.max() <= 64))
    return made(*panels.pack(host.isa(), held, b, data))


def as_filter(matrix: Packed, shape: tuple[int, ...]) -> Packed:
    if (
        len(shape) not in (3, 4)
        or min(shape) < 0
        or (math.prod(shape[1:]), shape[0]) != matrix.shape
    ):
        raise ValueError(f"a filter of shape {shape} is no matrix of shape {matrix.shape}")
    return made(layout_for(CPU, matrix._weights._replace(filter=shape)), matrix._storage)


def quantised(
    format: Format,
    group: int,
    shape: tuple[int, int],
    columns: Callable[[slice], Parts],
    is_squeezed: bool = False,
) -> Packed:
    """From a function that gives the portable form of a run of columns."""

    def checked(chunk: slice) -> Parts:
        parts = columns(chunk)
        formats.check_scales(format, parts)
        return parts

    scheme = Scheme.of(format, columns(slice(0, 0)))
    held = Weights(*shape, UINT8, True, scheme, group)
    return made(*quant.pack(host.isa(), held, checked, is_squeezed))


def stacked(count: int, matrix: Callable[[int], Packed]) -> Packed:
    """Of matrices of one shape and format, which are made and let go one at a time."""
    if count < 1:
        raise ValueError("a stack needs at least one matrix")
    first = _in_full_range(matrix(0))
    held = first._weights._replace(stack=(count,))
    storage = aligned_empty((count, *first._storage.shape), np.dtype(np.uint8))
    for i in range(count if storage.size else 0):
        each = _in_full_range(matrix(i)) if i else first
        if each._weights._replace(reduced_range=held.reduced_range, stack=(count,)) != held:
            raise ValueError(f"a stack cannot hold both {first} and {each}")
        held = held._replace(reduced_range=held.reduced_range and each._weights.reduced_range)
        storage[i] = each._storage
    storage.flags.writeable = False
    return made(layout_for(CPU, held), storage.reshape(count * storage.shape[1], storage.shape[2]))


def _in_full_range(matrix: Packed) -> Packed:
    """Plain bytes of a reduced range have a layout of their own, which others could not share."""
    if (held := matrix._weights).scheme or not held.reduced_range:
        return matrix
    b = Matrices.of(tensors.array_layout(values := matrix.unpack(), "b"))
    return made(*panels.pack(host.isa(), held._replace(reduced_range=False), b, values))


def columns_of(packed: Packed, chosen: Array) -> Packed:
    """Those columns of a matrix on the CPU, with their codes and scales as they are."""
    held = packed._weights._replace(n=len(chosen))
    if not held.scheme:
        values = packed._plain(chosen)
        return from_memory(held, Matrices.of(tensors.array_layout(values, "b")), values)
    kind, storage = packed._kind, packed._storage
    return made(*quant.pack(host.isa(), held, lambda x: quant.unpack(kind, storage, chosen[x])))


def layout_for(device: DLDevice, held: Weights) -> Packing:
    if not device.is_host:
        return planes.planes_for(device, held)
    return (quant.panels_for if held.scheme else panels.panels_for)(host.isa(), held)


def imagined(held: Weights) -> Packed:
    """Such weights without their values, for a call that is only explained."""
    return made(layout_for(CPU, held), np.empty(0, np.uint8))


def to_portable(packed: Packed) -> tuple[dict[str, Any], Parts]:
    """A description for JSON, and arrays: what is saved or pickled, the same on every machine."""
    kind, k, n = packed._kind, packed._weights.k, packed._weights.n
    stack = packed._weights.stack
    description = {"format": packed.format, "shape": [*stack, k, n], "group": packed.group}
    if stack:
        return description, _portable_stack(packed)
    if shape := packed._weights.filter:
        description["filter"] = list(shape)
    if not packed.device.is_host:
        from ..cuda.driver import download

        stored = download(packed.device.device_id, packed._storage, kind.nbytes)
        return description, planes.portable(kind, stored)
    if not (layout := kind.layout.qblock):
        return description, {"values": packed._plain(np.arange(n))}
    bits, arrays = layout.scheme.format.bits, _empty_arrays(kind.weights)
    for chunk in quant.chunks_of(k, n):
        parts = quant.unpack(kind, packed._storage, np.arange(chunk.start, chunk.stop))
        parts["codes"] = formats.squeeze(parts["codes"], bits)
        for name, part in parts.items():
            arrays[name][:, chunk] = part
    return description, arrays


def _empty_arrays(held: Weights) -> Parts:
    rows = {"values": (held.k, held.dtype)}
    if held.scheme:
        rows = {name: (ceil_div(held.k, held.group), dtype) for name, dtype in held.scheme.fields}
        rows["codes"] = formats.code_rows(held.bits, held.k), UINT8
    return {
        name: np.empty((*held.stack, count, held.n), dtype.to_numpy())
        for name, (count, dtype) in rows.items()
    }


def _portable_stack(stack: Packed) -> Parts:
    arrays = _empty_arrays(stack._weights)
    for i in range(stack.shape[0]):
        for name, part in to_portable(stack[i])[1].items():
            arrays[name][i] = part
    return arrays


def from_portable(description: dict[str, Any], arrays: Parts) -> Packed:
    """Trusts nothing."""
    if len(description["shape"]) == 3 and "filter" not in description:
        return _stack_from(description, arrays)
    matrix = _matrix_from(description, arrays)
    if "filter" not in description:
        return matrix
    shape = tuple(as_integer(size, "its filter") for size in description["filter"])
    return as_filter(matrix, shape)


def _stack_from(description: dict[str, Any], arrays: Parts) -> Packed:
    count, *shape = (as_integer(size, "its shape") for size in description["shape"])
    if {x.shape[:-2] for x in arrays.values()} != {(count,)}:
        shapes = {name: x.shape for name, x in arrays.items()}
        raise ValueError(f"its arrays have the shapes {shapes}, and it is a stack of {count}")
    each = {**description, "shape": shape}
    return stacked(count, lambda i: _matrix_from(each, {name: x[i] for name, x in arrays.items()}))


def _matrix_from(description: dict[str, Any], arrays: Parts) -> Packed:
    name = description["format"]
    k, n = (as_integer(size, "its shape") for size in description["shape"])
    if name is None or name in PLAIN_FORMATS:
        _expect(arrays, {"values": (k, n)})
        if name not in (None, as_dtype(arrays["values"].dtype, "values").name):
            raise ValueError(f"its format is {name}, and its values are {arrays['values'].dtype}")
        return plain(arrays["values"], PLAIN_FORMATS.get(name))

    if name not in FORMATS:
        raise ValueError(f"its format {name!r} is unknown")
    format, group = FORMATS[name], as_integer(description["group"], "its group")
    if min(k, n) < 0 or not 1 <= group <= max(k, 32) or format.group not in (None, group):
        raise ValueError(f"{name} cannot have the shape {(k, n)} and a group of {group}")
    shapes = {field: (ceil_div(k, group), n) for field, _ in Scheme.of(format, arrays).fields}
    _expect(arrays, {**shapes, "codes": (formats.code_rows(format.bits, k), n)})
    if arrays["codes"].dtype != np.uint8:
        raise ValueError(f"its codes are {arrays['codes'].dtype}, not uint8")
    if format.is_float and ((arrays["codes"] & 0x7F) == 0x7F).any():
        raise ValueError("its codes hold NaN")

    def columns(chunk: slice) -> Parts:
        return {field: array[:, chunk] for field, array in arrays.items()}

    return quantised(format, group, (k, n), columns, is_squeezed=True)


def _expect(arrays: Parts, shapes: dict[str, tuple[int, int]]) -> None:
    if (found := {name: array.shape for name, array in arrays.items()}) != shapes:
        raise ValueError(f"its arrays have the shapes {found}, and should have {shapes}")
