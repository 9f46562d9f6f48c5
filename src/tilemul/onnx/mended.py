"""Operators that stand in for the reference's own, where those are wrong or very slow."""

from itertools import count
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop, op_scatternd


class Loop(op_loop.Loop):
    """The reference's joins what it collects on the wrong axis, and needs a condition."""

    op_domain = ""

    def _run(self, most: Any = None, goes_on: Any = None, *carried: Any, **options: Any) -> Any:
        rows, outer = [], options["context"] or {}
        is_conditional, goes_on = (
            goes_on is not None,
            np.array(True) if goes_on is None else goes_on,
        )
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


MENDED = [Loop, Optional, ScatterND]
