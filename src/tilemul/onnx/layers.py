"""Packing a model's weights as it loads, and putting its quantised layers on integer kernels."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto

from ..core.counting import ceil_div
from ..core.dtypes import DType
from ..core.formats import Array
from ..graph.nodes import Node
from ..weights.codes import format_name
from ..weights.pack import PACK_FORMATS, pack, pack_filter
from ..weights.packed import Packed, as_filter
from .constants import constant, evaluated, type_of
from .model import N_BITS, Model, Operator, made
from .products import phases
from .quantised import LONGEST_SUM
from .rules import check
from .windows import for_each

# Where each kind of layer has its weights.
_WEIGHTS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "ConvTranspose": 1}
_WEIGHTS |= {"MatMulInteger": 1, "ConvInteger": 1, "QLinearMatMul": 3, "QLinearConv": 3}
_CODES = {"int8": np.int8, "uint8": np.uint8, "int4": np.int8, "uint4": np.uint8}
_MOST_GROWTH = 64  # of a transposed convolution's filter, by its strides and dilations


class Layers:
    """Rewrites the model. `formats` then has each packed layer's, by the name of its node."""

    def __init__(
        self, model: Model, weights: Any, precision: str | None, skip: Iterable[str]
    ) -> None:
        self.model, self._constants, self._precision = model, model.constants, precision
        self.formats: dict[str, str] = {}
        self.skipped: list[str] = []
        self._makers: dict[str, Operator] = {}
        self._packed: dict[Any, str] = {}
        self._asked = self._read_choices(weights, [skip] if isinstance(skip, str) else list(skip))
        self._readers = Counter(name for op in model.operators for name in op.reads)
        self._readers.update(x.name for x in model.outputs)
        taken = {*self._readers, *(name for op in model.operators for name in op.outputs)}
        self._names = (name for i in count() if (name := f"tilemul {i}") not in taken)
        operators, model.operators = model.operators, []
        for op in operators:
            try:
                self._add(op)
            except (ValueError, KeyError, IndexError) as error:
                raise ValueError(
                    f"{model.name}: the weights of {op} cannot be used: {error}"
                ) from None
        model.prune()

    def _read_choices(self, weights: Any, skip: list[str]) -> dict[str, Any]:
        asked = dict(weights) if isinstance(weights, Mapping) else {"": weights}
        asked = {name: x and format_name(x, PACK_FORMATS) for name, x in asked.items()}
        known = (
            {x for op in self.model.operators for x in self._scopes(op)}
            if skip or set(asked) - {""}
            else {""}
        )
        for argument, names in (("weights", asked), ("skip", skip)):
            if unknown := [name for name in names if name not in known and name]:
                raise ValueError(f"{argument} names {unknown[0]!r}, and no node has that name")
        return asked | dict.fromkeys(skip, "skip")

    @staticmethod
    def _scopes(op: Operator) -> list[str]:
        """Its name, and then the folders that an exporter has put it in."""
        parts = (op.proto.name or op.outputs[0]).split("/")
        return ["/".join(parts[:i]) for i in range(len(parts), -1, -1)]

    def _add(self, op: Operator) -> None:
        scopes = self._scopes(op) if len(self._asked) > 1 or "" not in self._asked else [""]
        choices = [self._asked[x] for x in scopes if x in self._asked]
        is_skipped = "skip" in choices
        op.precision = None if is_skipped else self._precision
        if op.kind in ("Identity", "Transpose", "Cast") and self._folds(op):
            return
        if op.kind == ".".join(N_BITS):
            return self._add_n_bits(op)
        if op.kind in ("MatMul", "Gemm", "Conv") and self._adds_on_integers(op):
            return
        if op.kind in _WEIGHTS:
            self._pack(op, None if is_skipped else next(iter(choices), None))
        self._append(op)

    def _append(self, op: Operator) -> None:
        self._makers |= dict.fromkeys(op.outputs, op)
        self.model.operators.append(op)

    def _keep(self, value: Any) -> str:
        self._constants[name := next(self._names)] = value
        self._readers[name] = 1
        return name

    def _release(self, name: str) -> None:
        """So that the file's weights and the packed ones are never all held at once."""
        self._readers[name] -= 1
        if not self._readers[name]:
            self._constants.pop(name, None)

    def _folds(self, op: Operator) -> bool:
        """Exporters leave these between a layer and its weights."""
        x = self._constants.get(op.inputs[0])
        if x is None or x.ndim < 2 or type_of(x).kind not in "fiu":
            return False
        if op.kind == "Cast":
            if op.attributes["to"] != TensorProto.FLOAT or not type_of(x).is_float:
                return False
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, copy=False)
        elif op.kind == "Transpose":
            x = x.transpose(op.attributes.get("perm"))
        self._constants[op.outputs[0]] = x
        self._release(op.inputs[0])
        return True

    def _pack(self, op: Operator, format: str | None) -> None:
        place, settings = _WEIGHTS[op.kind], op.attributes
        name, is_filter = op.inputs[place], "Conv" in op.kind
        source = self._dequantising(name) if op.kind != "ConvTranspose" else None
        w = self._constants.get(source.inputs[0] if source else name)
        if w is None or not w.size or w.ndim not in ((3, 4) if is_filter else (2,)):
            return
        turned, dtype = is_filter or bool(settings.get("transB")), type_of(w)
        if op.kind == "ConvTranspose":
            key: Any = op
        else:
            key = name, turned, format, settings.get("group")
        if key not in self._packed:
            if source:
                held, dtype = self._from_codes(source, w, turned)
            else:
                held = self._from_values(op, w, turned, format)
            if not held:
                return
            self._packed[key] = self._keep(Node("input", (), held.shape, dtype, held))
        op.inputs[place] = self._packed[key]
        settings.pop("transB", None)
        held = self._constants[op.inputs[place]].options
        self.formats[self._scopes(op)[0]] = held.format or held.dtype
        self._release(name)

    @staticmethod
    def _from_values(op: Operator, w: Array, turned: bool, format: str | None) -> Packed | None:
        settings, groups = op.attributes, op.attributes.get("group", 1)
        if "Integer" in op.kind or "QLinear" in op.kind:
            if type_of(w).size != 1 or w.size // w.shape[0 if turned else 1] > LONGEST_SUM:
                return None
            format = None
        elif not type_of(w).is_float or (op.kind == "Gemm" and "broadcast" in settings):
            return None
        if w.ndim == 2:
            return pack(w.T if turned else w, format)
        if op.kind == "ConvTranspose":
            steps = [for_each(w.ndim - 2, settings.get(x), x, 1) for x in ("strides", "dilations")]
            if math.prod(steps[0] + steps[1]) > _MOST_GROWTH * w[0, 0].size:
                return None
            settings["kernel_shape"] = list(w.shape[2:])
            w = evaluated(phases(constant(w), groups, *steps))
        return pack_filter(w, format if groups == 1 or w.shape[1] > 1 else None, groups=groups)

    def _dequantising(self, name: str) -> Operator | None:
        """The operator that makes this value from codes, if its scales and zero points are
        fixed."""
        op = self._makers.get(name)
        is_fixed = op and all(x in self._constants for x in op.inputs[1:] if x)
        return op if op and op.kind == "DequantizeLinear" and is_fixed else None

    def _factors(self, op: Operator) -> tuple[Array, Array | None]:
        _, scale, zero = (self._constants.get(x) for x in (*op.inputs, "")[:3])
        return scale, zero  # type: ignore[return-value]

    def _from_codes(self, source: Operator, codes: Array, turned: bool) -> tuple[Any, DType]:
        """Weights that the file keeps quantised, for inputs that it does not."""
        (scale, zero), block = self._factors(source), source.attributes.get("block_size", 0)
        is_on_columns = source.attributes.get("axis", 1) % codes.ndim == (not turned)
        suits = codes.ndim == 2 and not is_on_columns if block else scale.size == 1 or is_on_columns
        dtype, kind = type_of(scale), _CODES.get(codes.dtype.name)
        if not (suits and kind and dtype.is_float) or source.attributes.get("output_dtype"):
            return None, dtype

        def matrix(x: Any) -> Any:
            return x.T.reshape(-1, len(x)) if turned and x.ndim > 1 else x

        format, zero = (
            codes.dtype.name.lstrip("u"),
            zero if zero is None else matrix(zero.astype(kind)),
        )
        held = Packed.from_codes(
            matrix(codes.astype(kind)), format, matrix(scale), zero, group=block or None
        )
        return as_filter(held, codes.shape) if codes.ndim > 2 else held, dtype

    def _adds_on_integers(self, op: Operator) -> bool:
        """A layer between two dequantised operands multiplies their codes, and scales the sums."""
        first, second = (self._dequantising(name) for name in op.inputs[:2])
        if (
            not (first and second)
            or op.attributes.get("transA")
            or op.attributes.get("beta", 1) != 1
        ):
            return False
        (x_scale, x_zero), (w_scale, w_zero) = self._factors(first), self._factors(second)
        w, turned = (
            self._constants.get(second.inputs[0]),
            op.kind == "Conv" or bool(op.attributes.get("transB")),
        )
        samples = x_zero, w_zero if w is None else w
        are_bytes = all(x is not None and x.dtype in (np.int8, np.uint8) for x in samples)
        are_plain = all(
            set(x.attributes) <= {"axis"}
            or not any(v for k, v in x.attributes.items() if k != "axis")
            for x in (first, second)
        )
        if not (
            are_bytes
            and are_plain
            and x_scale.size == 1
            and x_scale.dtype == w_scale.dtype == np.float32
        ):
            return False
        if w is None:
            if op.kind != "MatMul" or w_scale.size != 1:
                return False
        elif w.ndim not in ((3, 4) if op.kind == "Conv" else (2,)) or (
            w_scale.size != 1 and second.attributes.get("axis", 1) % w.ndim != (not turned)
        ):
            return False
        x, x_zero_name, (codes, _, w_zero_name) = (
            first.inputs[0],
            first.inputs[2],
            (*second.inputs, "")[:3],
        )
        ones = [1] * (w.ndim - 2 if w is not None else 0)
        factor = (
            x_scale.reshape(()) * w_scale * np.float32(op.attributes.get("alpha", 1))
        ).reshape(-1, *ones)
        if w is not None:
            codes = self._keep(w.T if turned and w.ndim == 2 else w)
        kind, settings = ("ConvInteger", op.attributes) if ones else ("MatMulInteger", {})
        steps: list[Any] = [
            (kind, [x, codes, x_zero_name, w_zero_name], settings),
            ("Cast", [], {"to": TensorProto.FLOAT}),
        ]
        steps.append(("Mul", [self._keep(factor if factor.size > 1 else factor.reshape(()))], {}))
        if bias := (*op.inputs, "")[2]:
            steps.append(("Add", [self._bias(op, bias, ones)], {}))
        self._chain(op, steps)
        return True

    def _bias(self, op: Operator, name: str, ones: list[int]) -> str:
        if ones:
            shape = self._keep(np.array([-1, *ones], np.int64))
            self._append(made("Reshape", [name, shape], name := next(self._names), op))
        return name

    def _chain(self, op: Operator, steps: list[Any]) -> None:
        """Each step but the first takes the one before as its first input."""
        before: list[str] = []
        for i, (kind, inputs, settings) in enumerate(steps):
            output = op.outputs[0] if i == len(steps) - 1 else next(self._names)
            step = made(kind, before + inputs, output, op, **settings)
            step.precision, before = op.precision, [output]
            if kind in _WEIGHTS and type(self._constants.get(inputs[1])) is np.ndarray:
                self._pack(step, None)
            self._append(step)

    def _add_n_bits(self, op: Operator) -> None:
        """Each column is a row of blocks, and each byte has its first code in its low bits."""
        x, *names, order, bias = (*op.inputs, *[""] * 6)[:6]
        k, n, block = (op.attributes[name] for name in ("K", "N", "block_size"))
        bits = op.attributes.get("bits", 4)
        check(
            all(type(x) is int and x > 0 for x in (k, n, block)) and len(op.outputs) == 1,
            "its sizes are unsound",
        )
        if order or bits not in (2, 4, 8) or not all(x in self._constants for x in names if x):
            raise NotImplementedError(f"{op} needs fixed weights of 2, 4 or 8 bits, with no g_idx")
        codes, scales, zeros = (
            self._constants[x] if x or i < 2 else None for i, x in enumerate(names)
        )
        blocks = ceil_div(k, block)

        def unpacked(x: Array, length: int) -> Array:
            check(
                x.dtype == np.uint8 and x.size == n * ceil_div(length * bits, 8),
                "its shapes do not fit K and N",
            )
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            return (x.reshape(n, -1, 1) >> shifts & (1 << bits) - 1).reshape(n, -1)[:, :length].T

        check(
            type_of(scales).is_float and scales.size == n * blocks, "its scales do not fit K and N"
        )
        if zeros is None:
            zeros = np.array(1 << bits - 1)
        else:
            zeros = (
                unpacked(zeros, blocks) if zeros.dtype == np.uint8 else zeros.reshape(n, blocks).T
            )
        format, matrix = "int8" if bits == 8 else "int4", unpacked(codes, blocks * block)[:k]
        held = Packed.from_codes(matrix, format, scales.reshape(n, blocks).T, zeros, group=block)
        if op.attributes.get("accuracy_level") == 4:  # the file permits int8 inputs
            op.precision = "int8"
        weights = self._keep(Node("input", (), held.shape, type_of(scales), held))
        self._chain(op, [("MatMul", [x, weights], {}), *[("Add", [bias], {})] * bool(bias)])
        self.formats[self._scopes(op)[0]] = format
        self._release(names[0])
