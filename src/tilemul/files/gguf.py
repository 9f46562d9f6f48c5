"""GGUF files. The `gguf` package reads the container; common types keep their codes and scales.

A matrix is N rows of K, in blocks along K. Each function here takes blocks as (count, bytes), and
gives the portable form's arrays as (count, numbers in a block).
"""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import BFLOAT16, FLOAT16
from ..core.extras import require
from ..core.formats import FORMATS, Array, Parts
from ..weights import packed
from .common import Part, Split, Stored, blaming
from .snapshot import Snapshot

_LONGEST_LIST = 4096  # in the metadata that is kept: more than a model has layers


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].copy().view("<f2")


def _spread(data: Array, bits: int, run: int) -> Array:
    """Fields of `bits` bits: each `run` bytes give all their lowest fields, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = (
        data.reshape(len(data), data.shape[1] // run, 1, run) >> shifts & (1 << bits) - 1
    )
    return fields.reshape(len(data), data.shape[1] * 8 // bits)


def _q8_0(blocks: Array) -> Parts:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:] ^ 128}


def _q4_0(blocks: Array) -> Parts:
    return {"scales": _half(blocks, 0), "codes": _spread(blocks[:, -16:], 4, 16)}


def _q4_1(blocks: Array) -> Parts:
    return {**_q4_0(blocks), "offsets": _half(blocks, 2)}


def _q5_0(blocks: Array) -> Parts:
    parts = _q4_0(blocks)
    parts["codes"] |= np.unpackbits(blocks[:, -20:-16], 1, bitorder="little") << 4
    return parts


def _q5_1(blocks: Array) -> Parts:
    return {**_q5_0(blocks), "offsets": _half(blocks, 2)}


def _q4_k(blocks: Array) -> Parts:
    """Twelve bytes hold eight 6-bit factors of the scale, and eight of the minimum."""
    first, second, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return {
        "scales": _half(blocks, 0).repeat(8, 1),
        "scales_factors": np.hstack([first & 63, first >> 6 << 4 | shared & 15]).view(np.int8),
        "offsets": -_half(blocks, 2).repeat(8, 1),
        "offsets_factors": np.hstack([second & 63, second >> 6 << 4 | shared >> 4]).view(np.int8),
        "codes": _spread(blocks[:, -128:], 4, 32),
    }


def _q5_k(blocks: Array) -> Parts:
    parts = _q4_k(blocks)
    parts["codes"] |= _spread(blocks[:, 16:48], 1, 32) << 4
    return parts


def _q6_k(blocks: Array) -> Parts:
    return {
        "scales": _half(blocks, 208).repeat(16, 1),
        "scales_factors": blocks[:, 192:208].view(np.int8),
        "codes": _spread(blocks[:, :128], 4, 64) | _spread(blocks[:, 128:192], 2, 32) << 4,
    }


def mxfp4_scales(exponents: Array) -> Array:
    """From their bytes, for levels that are twice e2m1's."""
    scales: Array = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return scales.astype(BFLOAT16.to_numpy())


def _mxfp4(blocks: Array) -> Parts:
    return {"scales": mxfp4_scales(blocks[:, :1]), "codes": _spread(blocks[:, 1:], 4, 16)}


# By GGUF's name: our format, its group, and how to read a block.
_COMPACT: dict[str, tuple[str, int, Callable[[Array], Parts]]] = {
    "Q8_0": ("int8", 32, _q8_0),
    "Q4_0": ("int4", 32, _q4_0),
    "Q4_1": ("q4_1", 32, _q4_1),
    "Q5_0": ("q5_0", 32, _q5_0),
    "Q5_1": ("q5_1", 32, _q5_1),
    "Q4_K": ("q4_k", 32, _q4_k),
    "Q5_K": ("q5_k", 32, _q5_k),
    "Q6_K": ("q6_k", 16, _q6_k),
    "IQ4_NL": ("iq4_nl", 32, _q4_0),
    "MXFP4": ("mxfp4", 32, _mxfp4),
}


def part(snapshot: Snapshot, path: Path) -> Part:
    gguf, size = require("gguf", "formats"), snapshot.size(path)

    def check_end(end: int) -> None:
        if end > size:
            raise ValueError(f"the file is truncated, at {size} of its {end} bytes")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined,misc]
        """The package's own reads a map, takes a short read for data, and names no tensor."""

        header: bytes | None = b""  # as much as has been needed; None once it has been parsed

        # The map is let go at once, since Windows lets nobody rewrite a file that has one.
        data = property(None, lambda *_: None)

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            dtype = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            end = int(offset) + dtype.itemsize * int(count)
            if self.header is None:  # a tensor's data, of which only the type and shape are used
                check_end(end)
                return np.broadcast_to(np.zeros((), dtype), int(count))
            return np.frombuffer(self._header_to(end), dtype, int(count), int(offset))

        def _header_to(self, end: int) -> bytes:
            assert self.header is not None
            if end > len(self.header):
                check_end(end)
                self.header += snapshot.bytes(path, len(self.header), 2 * end)
            return self.header

        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Steps over a vocabulary, which the package would take seconds to parse."""
            types = gguf.GGUFValueType
            if (
                kind == types.ARRAY
                and (count := int(self._get(start + 4, "u8")[0])) > _LONGEST_LIST
            ):
                item, end = int(self._get(start, "u4")[0]), int(start) + 12
                if item in self.gguf_scalar_to_np:
                    return (
                        12 + self._get(end, self.gguf_scalar_to_np[item], count).nbytes,
                        [],
                        [],
                        [],
                    )
                if item == types.STRING:
                    length = struct.Struct(
                        f"{np.dtype('u8').newbyteorder(self.byte_order).str[0]}Q"
                    )
                    for _ in range(count):
                        end += 8 + length.unpack_from(self._header_to(end + 8), end)[0]
                    return end - int(start), [], [], []
            return super()._get_field_parts(start, kind)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            found, self.header = [], None
            for field in fields:
                with blaming(path, field.name):
                    super()._build_tensors(start, [field])
                    found += self.tensors  # type: ignore[has-type]
            self.tensors = found

    weights: dict[str, Stored] = {}
    with blaming(path):
        reader = Reader(snapshot.open(path))
        split = _split(reader.fields)
    in_order = sorted(reader.tensors, key=lambda tensor: tensor.data_offset)
    ends = [tensor.data_offset for tensor in in_order[1:]] + [size]
    room = {
        tensor.name: end - tensor.data_offset for tensor, end in zip(in_order, ends, strict=False)
    }
    for tensor in reader.tensors:
        with blaming(path, tensor.name, NotImplementedError):
            if tensor.name in weights:
                raise ValueError("it is there twice")
            spare = room[tensor.name] - tensor.n_bytes  # GGUF leaves no gap but for alignment
            if not 0 <= spare < reader.alignment:
                raise ValueError(
                    f"its shape needs {tensor.n_bytes} bytes, and it has {room[tensor.name]}"
                )
            if reader.byte_order == "S" and tensor.data.dtype == np.uint8:
                raise ValueError(
                    f"{tensor.tensor_type.name} in the other byte order is not supported"
                )
            shape = None if tensor.data.ndim in (2, 3) else tuple(map(int, tensor.shape[::-1]))
            place = snapshot, path, tensor
            weights[tensor.name] = Stored(shape, partial(_read, *place), partial(_blocks, *place))
    fields = {name: x for name, x in reader.fields.items() if x.types}
    return Part(path, weights, split=split, fields=fields)


def _split(fields: dict[str, Any]) -> Split | None:
    """Merging the parts leaves these keys, with a count of 0."""
    keys = fields.keys() & {"split.no", "split.count", "split.tensors.count"}
    said = {key: int(fields[key].contents()) for key in keys}
    if said.get("split.count", 0) < 2:
        return None
    return Split(said["split.no"] + 1, said["split.count"], said.get("split.tensors.count"))


class Blocks(NamedTuple):
    """A tensor as the file has it. No block spans two rows, so rows can be moved about."""

    kind: Any  # the package's `GGMLQuantizationType`
    data: Array  # numbers, or each row's bytes

    @property
    def shape(self) -> tuple[int, ...]:
        if self.data.dtype != np.uint8:
            return tuple(self.data.shape)
        length, size = require("gguf", "formats").GGML_QUANT_SIZES[self.kind]
        return *self.data.shape[:-1], self.data.shape[-1] // size * length

    def values(self) -> Array:
        data = self.data
        if self.kind.name == "BF16":
            data = data.view(BFLOAT16.to_numpy())
        elif data.dtype == np.uint8:
            data = require("gguf", "formats").dequantize(data, self.kind)
        return data.astype(data.dtype.newbyteorder("="), copy=False)

    def decoded(self) -> Any:
        """A matrix becomes a `Packed` (K, N), and a tensor of three axes a stack (E, K, N)."""
        if self.data.ndim == 3:
            return packed.stacked(
                len(self.data), lambda i: Blocks(self.kind, self.data[i]).decoded()
            )
        if self.data.ndim != 2:
            return self.values()
        if self.kind.name not in _COMPACT:
            return packed.plain(
                self.values().T, {"F16": FLOAT16, "BF16": BFLOAT16}.get(self.kind.name)
            )
        (n, k), (name, group, read) = self.shape, _COMPACT[self.kind.name]
        length, size = require("gguf", "formats").GGML_QUANT_SIZES[self.kind]

        def columns(run: slice) -> Parts:
            rows = self.data[run]
            parts = read(rows.reshape(-1, size)).items()
            return {key: x.reshape(len(rows), k // length * x.shape[1]).T for key, x in parts}

        return packed.quantised(FORMATS[name], group, (k, n), columns)


def _blocks(snapshot: Snapshot, path: Path, tensor: Any) -> Blocks:
    data = snapshot.array(path, int(tensor.data_offset), tensor.data.dtype, tensor.data.shape)
    return Blocks(tensor.tensor_type, data)


def _read(snapshot: Snapshot, path: Path, tensor: Any) -> Any:
    with blaming(path, tensor.name, NotImplementedError):
        return _blocks(snapshot, path, tensor).decoded()
