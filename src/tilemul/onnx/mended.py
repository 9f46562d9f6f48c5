"""Operators that stand in for the reference's own, where those are wrong or very slow."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference.op_run import OpRun
from onnx.reference.ops import (
    op_batch_normalization,
    op_conv_transpose,
    op_hardmax,
    op_log_softmax,
    op_loop,
    op_roi_align,
    op_scatternd,
    op_slice,
    op_softmax,
)

from .model import Model, NodeArg, Operator
from .rules import check


def _opset(op: OpRun) -> int:
    return int(op.run_params["opsets"][""])


class Loop(op_loop.Loop):
    """The reference's joins what it collects on the wrong axis, and needs a condition."""

    op_domain = ""

    def _run(self, most: Any = None, goes_on: Any = None, *carried: Any, **options: Any) -> Any:
        rows, outer = [], options["context"] or {}
        is_conditional = goes_on is not None
        goes_on = np.array(True) if goes_on is None else goes_on
        for turn in count() if most is None else range(most.item()):
            if is_conditional and not goes_on:
                break
            inner = zip(
                self.body.input_names, (np.array(turn, np.int64), goes_on, *carried), strict=True
            )
            goes_on, *results = self._run_body(
                outer | dict(inner), attributes=options.get("attributes")
            )
            carried = tuple(results[: len(carried)])
            rows.append(results[len(carried) :])
        if rows:
            return *carried, *map(np.stack, zip(*rows, strict=True))
        return *carried, *map(_none_of, self.body.output_types[1 + len(carried) :])


def _none_of(described: Any) -> Any:
    tensor = described.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return np.empty((0, *(x.dim_value for x in tensor.shape.dim)), dtype)


class Optional(OpRun):
    """The reference's puts its value in a list, where no other operator looks for it."""

    op_domain = ""

    def run(self, x: Any = None, **_: Any) -> Any:
        return (x,)

    _run = run


class ScatterND(op_scatternd.ScatterND):
    """The reference's takes one index at a time."""

    op_domain = ""

    def _run(self, data: Any, indices: Any, updates: Any, reduction: Any = None) -> Any:
        if reduction not in (None, "none"):
            return super()._run(data, indices, updates, reduction)
        result = data.copy()
        result[*np.moveaxis(indices, -1, 0)] = updates
        return (result,)


class Slice(op_slice.Slice_10):
    """Going backwards from before an axis, the reference's misses the first element."""

    op_domain = ""

    def _run(self, data: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
        if steps is not None:
            sizes = np.array(data.shape, np.int64)[range(np.size(starts)) if axes is None else axes]
            starts = np.maximum(starts, -sizes)
        return super()._run(data, starts, ends, axes, steps)


class _OverLaterAxes(OpRun):
    """Before opset 13 it took `axis` and all later axes together. The reference's never does."""

    op_domain = ""

    def run(self, x: Any) -> Any:
        if _opset(self) >= 13:
            return super().run(x)
        first, self.axis = next((each.i for each in self.onnx_node.attribute), 1), -1
        (y,) = super().run(x.reshape(*x.shape[:first], math.prod(x.shape[first:])))
        return (y.reshape(x.shape),)


class Hardmax(_OverLaterAxes, op_hardmax.Hardmax): ...


class LogSoftmax(_OverLaterAxes, op_log_softmax.LogSoftmax): ...


class Softmax(_OverLaterAxes, op_softmax.Softmax): ...


class ZipMap(OpRun):
    """The reference has none, and scikit-learn's classifiers end in it."""

    op_domain = "ai.onnx.ml"

    def run(self, x: Any) -> Any:
        labels = self.classlabels_strings or np.ravel(self.classlabels_int64s).tolist()
        return ([dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()],)

    _run = run


class BatchNormalization(op_batch_normalization.BatchNormalization_14):
    """Before opset 14, the reference's always mixes in the batch's own statistics."""

    op_domain = ""

    def _run(self, *inputs: Any, spatial: int = 1, is_test: int = 1, **options: Any) -> Any:
        is_plain = _opset(self) >= 14 or (spatial and is_test and not any(self.output[1:]))
        check(is_plain, "before opset 14 it runs only for inference, by channel")
        return super()._run(*inputs, **options)


class ConvTranspose(op_conv_transpose.ConvTranspose):
    """The reference's gives a group the wrong filters and bias."""

    op_domain = ""

    def _run(self, x: Any, w: Any, bias: Any = None, group: int = 1, **options: Any) -> Any:
        parts = [np.split(x, group, 1), np.split(w, group)]
        parts += [] if bias is None else [np.split(bias, group)]
        run = partial(super()._run, group=1, **options)
        return (np.concatenate([y for (y,) in map(run, *parts)], 1),)


class RoiAlign(op_roi_align.RoiAlign):
    """The reference's shifts by half a pixel, as it should only from opset 16."""

    op_domain = ""

    def _run(self, *inputs: Any, **options: Any) -> Any:
        if _opset(self) < 16:
            options["coordinate_transformation_mode"] = "output_half_pixel"
        return super()._run(*inputs, **options)


MENDED = [
    *(BatchNormalization, ConvTranspose, Hardmax, LogSoftmax, Loop),
    *(Optional, RoiAlign, ScatterND, Slice, Softmax, ZipMap),
]


class _ByRule(OpRun):
    """As a model of its own."""

    op_domain = ""
    runner_of: Callable[[Model], Any]

    def __init__(self, node: Any, settings: dict[str, Any]) -> None:
        super().__init__(node, settings)
        op = Operator.of(node, opsets := settings["opsets"])
        inputs, outputs = (
            [NodeArg(name, "", None, None) for name in dict.fromkeys(names) if name]
            for names in (op.inputs, op.outputs)
        )
        self._places = [op.inputs.index(x.name) for x in inputs]
        self._runner = self.runner_of(Model(op.name, inputs, outputs, [op], {}, opsets, None))

    def _run(self, *inputs: Any, **_: Any) -> Any:
        results = iter(
            self._runner.run([np.asarray(inputs[i], order="C") for i in self._places], 1)
        )
        return tuple(next(results) if name else np.empty(0) for name in self.output)


def by_rule(runner_of: Callable[[Model], Any]) -> list[type]:
    """For branches and loops. The reference gets these wrong for some attributes."""
    kinds = "AveragePool", "MaxPool", "Resize", "RNN", "GRU", "LSTM"
    return [type(kind, (_ByRule,), {"runner_of": staticmethod(runner_of)}) for kind in kinds]
