"""The rule for `Resize`: along each axis in turn, a weighted sum of a few gathered neighbours."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from ..core.dtypes import FLOAT32, FLOAT64, INT64, DType
from ..graph import compose, nodes
from ..graph.nodes import Node, Size, cast, elementwise
from .model import Operator
from .pointwise import clipped
from .rules import axes_in, check, require, rule, values
from .sizes import same


@rule("Resize Upsample")
def _resize(
    op: Operator,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    axes: list[int] | None = None,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Node:
    if is_old := op.version < 11:  # its second input has the scales
        scales, coordinate_transformation_mode = scales or roi, "asymmetric"
    require(keep_aspect_ratio_policy == "stretch")
    require(not (antialias or exclude_outside))
    require(mode == "nearest" or (mode in ("linear", "cubic") and x.dtype.is_float))
    chosen = axes_in(len(x.shape), axes or range(len(x.shape)))
    lengths, factors = (values(each or ()) for each in (sizes, scales))
    check(sorted([len(lengths), len(factors)]) == [0, len(chosen)], "it needs scales or sizes")
    for axis, given in zip(chosen, lengths or factors, strict=True):
        size = x.shape[axis]
        require(size > 0 and 0 < given < 1 << 40)
        if lengths and same(given, size):
            continue
        # A scale such as 0.7 is a little off in float32. Rounding to float32, as ONNX Runtime does,
        # makes 10 times it 7 again, and keeps the nearest neighbour the one that was meant.
        is_fraction = not lengths and given % 1 != 0
        if lengths:
            length, exact = given, nodes.number(given, FLOAT64)
        else:
            length = math.floor(np.float32(int(size) * given)) if is_fraction else size * int(given)
            exact = nodes.number(size, FLOAT64) * given
        if lengths or given != 1:
            dtype = FLOAT32 if is_fraction and mode == "nearest" else FLOAT64
            places = _places(coordinate_transformation_mode, size, length, exact, dtype)
            rounding = ("ceil" if given < 1 else "floor") if is_old else nearest_mode
            x = _sampled(x, axis, _taps(places, mode, rounding, cubic_coeff_a))
    return x


def _places(mode: str, size: Size, length: Size, exact: Node, dtype: DType) -> Any:
    """Where each element of the result lies in the input. `exact` is its length before rounding."""
    counts = cast(nodes.arange(length), FLOAT64)
    if mode in ("align_corners", "pytorch_half_pixel"):
        require(length > 1)
    if mode == "align_corners":
        return counts * (size - 1) / (length - 1)
    if mode == "asymmetric":
        return cast(counts * size / exact, dtype)
    require(mode in ("half_pixel", "pytorch_half_pixel"))
    return cast((counts + 0.5) * size / exact, dtype) - 0.5


def _taps(places: Node, mode: str, rounding: str, a: float) -> list[tuple[Node, Any]]:
    """Each neighbour's place and weight."""
    if mode == "nearest":
        shifts = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5)}
        require(rounding in (*shifts, "floor", "ceil"))
        operation, shift = shifts.get(rounding, (rounding, 0))
        return [(elementwise(operation, places + shift), None)]
    before, taps = elementwise("floor", places), []
    for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        t = compose.absolute(places - before - offset)
        if mode == "linear":
            weight = elementwise("subtract", 1, t)
        elif offset in (0, 1):
            weight = (t * (a + 2) - (a + 3)) * t * t + 1
        else:
            weight = (((t - 5) * t + 8) * t - 4) * a
        taps.append((before + offset, weight))
    return taps


def _sampled(x: Node, axis: int, taps: list[tuple[Node, Any]]) -> Node:
    terms, after = [], len(x.shape) - 1 - axis
    for place, weight in taps:
        term = compose.look_up(x, {axis: clipped(None, cast(place, INT64), 0, x.shape[axis] - 1)})
        terms.append(term * compose.unsqueezed(cast(weight, x.dtype), after) if weight else term)
    return reduce(operator.add, terms)
