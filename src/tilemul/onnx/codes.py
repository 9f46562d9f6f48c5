"""Layers that the file has quantised already, on its own codes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ..core.counting import ceil_div
from ..core.formats import Array
from ..graph.nodes import Node
from ..weights.packed import Packed, as_filter
from .constants import holding, type_of
from .editing import Editor, Step
from .model import Operator, filled
from .rules import check

_BYTES = {"int8": np.int8, "uint8": np.uint8, "int4": np.int8, "uint4": np.uint8}


class Dequantised(NamedTuple):
    """What a `DequantizeLinear` reads, if its scales and zero points are constants."""

    names: list[str]  # of the codes, the scales and the zero points
    codes: Any  # or None, if they are no constant
    scales: Array
    zeros: Any  # or None
    axis: int
    block: int

    @classmethod
    def of(cls, editor: Editor, name: str) -> "Dequantised | None":
        op = editor.makers.get(name)
        if not op or op.kind != "DequantizeLinear" or op.attributes.get("output_dtype"):
            return None
        names, settings = filled(op.inputs, 3), op.attributes
        codes, scales, zeros = map(editor.constants.get, names)
        if scales is None or not type_of(scales).is_float or (names[2] and zeros is None):
            return None
        if zeros is not None and codes is not None and zeros.dtype != codes.dtype:
            return None
        return cls(
            names, codes, scales, zeros, settings.get("axis", 1), settings.get("block_size", 0)
        )

    @property
    def has_bytes(self) -> bool:
        sample = self.zeros if self.codes is None else self.codes
        return sample is not None and sample.dtype in (np.int8, np.uint8)

    @property
    def has_one_scale(self) -> bool:
        return self.scales.size == 1 and not self.block

    def is_along(self, axis: int) -> bool:
        return self.codes is not None and self.axis in (axis, axis - self.codes.ndim)

    def is_by_column(self, turned: bool) -> bool:
        """Whether no scale changes along K. Turned weights have a column's codes in each row."""
        return self.has_one_scale or (self.is_along(not turned) and not self.block)


def packed_codes(source: Dequantised, turned: bool) -> Node | None:
    """For a layer whose input is not quantised."""
    codes, kind = source.codes, _BYTES.get(source.codes.dtype.name)
    is_in_blocks = source.block > 0 and codes.ndim == 2 and source.is_along(turned)
    if not (kind and (is_in_blocks or source.is_by_column(turned))):
        return None

    def matrix(x: Array) -> Array:
        return x.T.reshape(-1, len(x)) if turned and x.ndim > 1 else x

    zeros = None if source.zeros is None else matrix(source.zeros.astype(kind))
    parts = matrix(codes.astype(kind)), codes.dtype.name.lstrip("u"), matrix(source.scales), zeros
    held = Packed.from_codes(*parts, group=source.block or None)
    return holding(as_filter(held, codes.shape) if codes.ndim > 2 else held, type_of(source.scales))


def on_integers(editor: Editor, op: Operator) -> Iterator[Operator]:
    """A layer between two dequantised operands multiplies their codes, and scales the sums."""
    x, w = (Dequantised.of(editor, name) for name in op.inputs[:2])
    is_filter, settings = op.kind == "Conv", op.attributes
    turned = is_filter or bool(settings.get("transB"))
    if not (x and w and _suits_integers(op, x, w, turned)):
        yield op
        return
    ones = [1] * (w.codes.ndim - 2 if is_filter else 0)
    scales = x.scales.reshape(()) * w.scales * np.float32(settings.get("alpha", 1))
    codes = w.names[0] if w.codes is None or is_filter or not turned else editor.keep(w.codes.T)
    operands = [x.names[0], codes, x.names[2], w.names[2]]
    steps: list[Step] = [
        ("ConvInteger", operands, settings) if is_filter else ("MatMulInteger", operands, {}),
        ("Cast", [], {"to": TensorProto.FLOAT}),
        (
            "Mul",
            [editor.keep(np.asarray(scales).reshape((-1, *ones) if scales.size > 1 else ()))],
            {},
        ),
    ]
    if bias := filled(op.inputs, 3)[2]:
        if is_filter:
            shape = editor.keep(np.array([-1, *ones], np.int64))
            yield (reshaped := editor.step(op, ("Reshape", [bias, shape], {})))
        steps.append(("Add", reshaped.outputs if is_filter else [bias], {}))
    yield from editor.chain(op, steps)


def _suits_integers(op: Operator, x: Dequantised, w: Dequantised, turned: bool) -> bool:
    if not all(each.has_bytes and each.scales.dtype == np.float32 for each in (x, w)):
        return False
    if op.attributes.get("transA") or op.attributes.get("beta", 1) != 1 or not x.has_one_scale:
        return False
    if w.codes is None:
        return op.kind == "MatMul" and w.has_one_scale
    return w.codes.ndim in ((3, 4) if op.kind == "Conv" else (2,)) and w.is_by_column(turned)


def from_n_bits(editor: Editor, op: Operator) -> Iterator[Operator]:
    """`MatMulNBits` has a row of blocks for each column, and a byte's first code in its low
    bits."""
    x, *names, order, bias = filled(op.inputs, 6)
    k, n, block = sizes = [op.attributes.get(name, 0) for name in ("K", "N", "block_size")]
    check(all(type(size) is int and size > 0 for size in sizes), "K, N or block_size is unsound")
    check(x and names[0] and names[1] and len(op.outputs) == 1, "it lacks an input or its output")
    bits, blocks = op.attributes.get("bits", 4), ceil_div(k, block)
    if order or bits not in (2, 4, 8) or not all(y in editor.constants for y in names if y):
        raise NotImplementedError(f"{op} needs constant weights of 2, 4 or 8 bits, with no g_idx")
    codes, scales, zeros = (editor.constants.get(name, np.array(1 << bits - 1)) for name in names)

    def unpacked(y: Any, length: int) -> Any:
        check(y.dtype == np.uint8 and y.size == n * ceil_div(length * bits, 8), "a size is wrong")
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return (y.reshape(n, -1, 1) >> shifts & (1 << bits) - 1).reshape(n, -1)[:, :length].T

    check(type_of(scales).is_float and scales.size == n * blocks, "its scales do not fit K and N")
    if names[2]:
        zeros = unpacked(zeros, blocks) if zeros.dtype == np.uint8 else zeros.reshape(n, blocks).T
    matrix, format = unpacked(codes, blocks * block)[:k], "int8" if bits == 8 else "int4"
    held = Packed.from_codes(matrix, format, scales.reshape(n, blocks).T, zeros, group=block)
    editor.release(names[0])
    if op.attributes.get("accuracy_level") == 4:  # the file itself permits int8 inputs
        op.precision = "int8"
    product: Step = "MatMul", [x, editor.keep(holding(held, type_of(scales)))], {}
    return editor.chain(op, [product, ("Add", [bias], {})] if bias else [product])
