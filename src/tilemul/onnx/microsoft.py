"""The operators of Microsoft's that published files hold most often, as standard ones."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.dtypes import FLOAT32
from ..weights.packed import Packed
from .codes import from_n_bits
from .constants import holding
from .editing import Editor, Step
from .model import Operator, filled
from .recurrent import MOST_INPUTS
from .rules import check


def _gelu(editor: Editor, op: Operator) -> Iterator[Operator]:
    x, bias = filled(op.inputs, 2)
    settings = {"approximate": "tanh"} if op.kind.endswith("FastGelu") else {}
    steps: list[Step] = [("Add", [x, bias], {})] if bias else []
    return editor.chain(op, [*steps, ("Gelu", [] if bias else [x], settings)])


def _quick_gelu(editor: Editor, op: Operator) -> Iterator[Operator]:
    return editor.chain(op, [("Swish", op.inputs, {"alpha": 1.702} | op.attributes)])


def _simplified_norm(editor: Editor, op: Operator) -> Iterator[Operator]:
    return editor.chain(op, [("RMSNormalization", op.inputs, op.attributes)])


def _skip_norm(editor: Editor, op: Operator) -> Iterator[Operator]:
    """Its fourth output is the sum."""
    is_rms = "Simplified" in op.kind
    x, skip, *affine, bias = filled(op.inputs, 5 - is_rms)
    terms = [x, skip, bias] if bias else [x, skip]
    total = editor.step(op, ("Sum", terms, {}), filled(op.outputs, 4)[3])
    yield total
    settings = {"epsilon": 1e-12} | op.attributes
    kind = "RMSNormalization" if is_rms else "LayerNormalization"
    yield from editor.chain(op, [(kind, total.outputs + affine, settings)])


def _fused_product(editor: Editor, op: Operator) -> Iterator[Operator]:
    given = dict(op.attributes)
    if given.pop("transBatchA", 0) | given.pop("transBatchB", 0):
        raise NotImplementedError(f"{op} moves a batch axis")
    check(given.keys() <= {"alpha", "transA", "transB"}, "an attribute is unknown")
    check(len(op.inputs) == 2 and all(op.inputs), "it needs two inputs")
    # No standard operator turns the last two of any number of axes, so MatMul's own rule does.
    (product := editor.step(op, ("Gemm", op.inputs, given), op.outputs[0])).kind = "MatMul"
    yield product


def _quantised_lstm(editor: Editor, op: Operator) -> Iterator[Operator]:
    """Its matrices are (directions, K, N), with a scale for each direction or each column."""
    names = [*op.inputs[1:3], *op.inputs[MOST_INPUTS:]]
    if len(names) != 6 or not all(name in editor.constants for name in names):
        raise NotImplementedError(f"{op} needs constant weights, scales and zero points")
    w, r, *factors = (editor.constants[name] for name in names)
    is_sound = w.ndim == r.ndim == 3 and len(w) == len(r) <= 2
    check(is_sound and w.shape[2] == r.shape[2] == 4 * r.shape[1], "W and R do not fit each other")

    def packed(i: int, codes: Any, *vectors: Any) -> str:
        each = (np.broadcast_to(x.reshape(len(w), -1)[i], w.shape[2:]) for x in vectors)
        return editor.keep(holding(Packed.from_codes(codes[i], "int8", *each), FLOAT32))

    layer = editor.step(op, ("LSTM", op.inputs[:MOST_INPUTS], op.attributes))
    layer.inputs[1:3], layer.outputs, layer.precision = ["", ""], op.outputs, "int8"
    for i in range(len(w)):
        layer.inputs += [packed(i, w, *factors[:2]), packed(i, r, *factors[2:])]
    yield layer


REWRITES: dict[str, Callable[[Editor, Operator], Iterator[Operator]]] = {
    f"com.microsoft.{name}": rewrite
    for name, rewrite in {
        **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu"), _gelu),
        **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
        "QuickGelu": _quick_gelu,
        "FusedMatMul": _fused_product,
        "DynamicQuantizeLSTM": _quantised_lstm,
        "MatMulNBits": from_n_bits,
    }.items()
} | {"SimplifiedLayerNormalization": _simplified_norm}
