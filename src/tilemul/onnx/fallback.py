"""Operators that have no rule, through the onnx package's own reference."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from ..system import NO_FORK
from .model import Model, Operator, graphs_in


class Fallback:
    def __init__(
        self, op: Operator, opsets: dict[str, int], runner_of: Callable[[Model], Any] | None = None
    ) -> None:
        """`runner_of` runs some of the operators in its own graphs."""
        self.op, self.reads = op, list(dict.fromkeys(op.reads))
        self.outputs = list(filter(None, op.outputs))
        if op.kind == "DequantizeLinear" and op.version < 19:  # the reference begins there
            opsets = {"": 19}
        versions = [helper.make_opsetid(*x) for x in opsets.items()]
        alone = helper.make_function("", "", self.reads, self.outputs, [op.proto], versions)
        alone.node[0].domain = op.kind.rpartition(".")[0]
        with NO_FORK:
            from onnx.reference import ReferenceEvaluator  # slow to import

            from .mended import MENDED, by_rule

            inner = by_rule(runner_of) if runner_of and any(graphs_in(op.proto)) else []
            try:
                self._evaluator = ReferenceEvaluator(alone, new_ops=MENDED + inner)
            except Exception as error:
                raise NotImplementedError(f"ONNX's reference has no way to run {op}") from error

    def __call__(self, arguments: list[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                feed = dict(zip(self.reads, arguments, strict=True))
                results = self._evaluator.run(None, feed, attributes={})
        except MemoryError:
            raise
        except Exception as error:
            kind = IndexError if isinstance(error, IndexError) else ValueError
            raise kind(f"{self.op} failed: {error.__cause__ or error}") from error
        return [plain(x) if isinstance(x, np.ndarray | np.generic) else x for x in results]


def plain(x: Any) -> Any:
    """Dense and in this machine's byte order, as a stage reads it."""
    return np.asarray(x, None if x.dtype.isnative else x.dtype.newbyteorder("="), order="C")
