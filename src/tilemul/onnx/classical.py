"""Rules for the operators that scikit-learn's exporter puts around a model."""

import math

import numpy as np

from ..core.dtypes import FLOAT32
from ..graph import compose
from ..graph.nodes import Node, reshape
from .constants import constant
from .model import Operator
from .rules import check, fitted, require, rule


@rule("ai.onnx.ml.Scaler")
def _scaler(_: Operator, x: Node, offset: list[float], scale: list[float]) -> Node:
    require(x.dtype == FLOAT32)
    shift, factor = (
        fitted(constant(np.array(each, np.float32)), x.shape) for each in (offset, scale)
    )
    return (x - shift) * factor


@rule("ai.onnx.ml.ArrayFeatureExtractor", as_given=True)
def _features(_: Operator, x: Node, indices: Node) -> Node:
    check(x.shape, "the input is a scalar")
    x = x if x.shape[1:] else reshape(x, (1, *x.shape))
    return compose.look_up(x, {len(x.shape) - 1: reshape(indices, [math.prod(indices.shape)])})
