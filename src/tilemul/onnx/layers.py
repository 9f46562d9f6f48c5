"""Packing a model's weights as it loads."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..core.formats import Array
from ..graph.nodes import Node
from ..weights.codes import format_name
from ..weights.pack import PACK_FORMATS, pack, pack_filter
from . import microsoft, recurrent
from .codes import Dequantised, on_integers, packed_codes
from .constants import constant, evaluated, holding, type_of
from .editing import Editor
from .model import Model, Operator, filled
from .products import phases
from .quantised import LONGEST_SUM
from .windows import for_each

# Where each kind of layer has its weights.
_OF_FLOATS = dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose"), 1)
_PLACES = _OF_FLOATS | {"MatMulInteger": 1, "ConvInteger": 1, "QLinearMatMul": 3, "QLinearConv": 3}
_ON_CODES = "MatMul", "Gemm", "Conv"
_REWRITES = microsoft.REWRITES | dict.fromkeys(_ON_CODES, on_integers)
_MOST_GROWTH = 64  # of a transposed convolution's filter, by its strides and dilations


def pack_layers(model: Model, weights: Any, precision: str | None, skip: Iterable[str]) -> None:
    formats = dict(weights) if isinstance(weights, Mapping) else {"": weights}
    formats = {
        name: x if x is None else format_name(x, PACK_FORMATS) for name, x in formats.items()
    }
    skipped = {skip} if isinstance(skip, str) else set(skip)
    for argument, names in (("weights", formats), ("skip", skipped)):
        for name in filter(None, names):
            if not any(_is_within(op, name) for op in model.operators):
                raise ValueError(f"{argument} names {name!r}, and no node has that name")

    editor, known, operators = Editor(model), dict[Any, str](), []
    for op in model.operators:
        scope = max((name for name in formats if _is_within(op, name)), key=len, default=None)
        is_skipped = any(_is_within(op, name) for name in skipped)
        format, op.precision = (None, None) if is_skipped else (formats.get(scope), precision)
        try:
            if editor.folds(op):
                continue
            for part in _REWRITES[op.kind](editor, op) if op.kind in _REWRITES else [op]:
                if part.kind in _PLACES:
                    _pack(editor, part, format, known)
                elif part.kind in recurrent.GATES:
                    _pack_recurrent(editor, part, format)
                editor.makers |= dict.fromkeys(part.outputs, part)
                operators.append(part)
            if lacking := [x for x in op.outputs if editor.is_read(x) and x not in editor.makers]:
                raise NotImplementedError(f"the output {lacking[0]!r} of {op} cannot be computed")
        except (ValueError, TypeError) as error:
            raise ValueError(f"{model.name}: the weights of {op} cannot be used: {error}") from None
    model.operators = operators
    model.prune()


def _is_within(op: Operator, scope: str) -> bool:
    """Exporters name nodes as paths."""
    return not scope or f"{op.name}/".startswith(f"{scope}/")


def _pack(editor: Editor, op: Operator, format: str | None, known: dict[Any, str]) -> None:
    """`known` has the weights that are packed already, since layers may share them."""
    name, settings, is_filter = op.inputs[_PLACES[op.kind]], op.attributes, "Conv" in op.kind
    source = Dequantised.of(editor, name) if op.kind in _ON_CODES else None
    w: Any = source.codes if source else editor.constants.get(name)
    if w is None or type(w) is Node or not w.size or w.ndim not in ((3, 4) if is_filter else (2,)):
        return
    if "broadcast" in settings:  # an old Gemm, which falls back
        return
    turned = is_filter or bool(settings.get("transB"))
    key = name, turned, format, repr(settings) if op.kind == "ConvTranspose" else None
    if key not in known:
        held = packed_codes(source, turned) if source else _packed(op, w, turned, format)
        if not held:
            return
        known[key] = editor.keep(held)
    op.inputs[_PLACES[op.kind]] = known[key]
    settings.pop("transB", None)
    if op.kind == "ConvTranspose":
        settings["kernel_shape"] = list(w.shape[2:])
    editor.release(name)


def _pack_recurrent(editor: Editor, op: Operator, format: str | None) -> None:
    names = op.inputs[1:3]
    arrays: list[Any] = [editor.constants.get(name) for name in names]
    w, r = arrays
    if not all(type_of(x).is_float and x.size for x in arrays) or w.dtype != r.dtype:
        return
    op.inputs = filled([op.inputs[0], "", "", *op.inputs[3:]], recurrent.MOST_INPUTS)
    for x in recurrent.matrices(op, constant(w), constant(r)):
        op.inputs.append(editor.keep(holding(pack(evaluated(x), format), x.dtype)))
    for name in names:
        editor.release(name)


def _packed(op: Operator, w: Array, turned: bool, format: str | None) -> Node | None:
    dtype, groups = type_of(w), op.attributes.get("group", 1)
    if op.kind not in _OF_FLOATS:
        if dtype.size != 1 or w.size // w.shape[0 if turned else 1] > LONGEST_SUM:
            return None
        format = None
    elif not dtype.is_float:
        return None
    if w.ndim == 2:
        return holding(pack(w.T if turned else w, format), dtype)
    if op.kind == "ConvTranspose":
        steps = [for_each(w.ndim - 2, op.attributes.get(x), x, 1) for x in ("strides", "dilations")]
        if math.prod(steps[0] + steps[1]) > _MOST_GROWTH * w[0, 0].size:
            return None
        w = evaluated(phases(constant(w), groups, *steps))
    is_depthwise = groups > 1 and w.shape[1] == 1  # whose few weights are not worth rounding
    return holding(pack_filter(w, None if is_depthwise else format, groups=groups), dtype)
