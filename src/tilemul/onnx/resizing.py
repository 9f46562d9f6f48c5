"""The rule for `Resize`: along each axis in turn, a weighted sum of a few gathered neighbours."""

import math
import operator
from functools import reduce
from typing import Any

from ..core.dtypes import FLOAT64, INT64
from ..graph import compose, nodes
from ..graph.nodes import Node, Size, cast, elementwise
from .model import Operator
from .pointwise import clipped
from .rules import axes_in, check, covers, rule, values
from .sizes import same


@rule("Resize")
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
    covers(op.version >= 11 and keep_aspect_ratio_policy == "stretch")
    covers(not (antialias or exclude_outside))
    covers(mode == "nearest" or (mode in ("linear", "cubic") and x.dtype.is_float))
    chosen = axes_in(len(x.shape), axes or range(len(x.shape)))
    lengths, factors = (values(each or ()) for each in (sizes, scales))
    check(sorted([len(lengths), len(factors)]) == [0, len(chosen)], "it needs scales or sizes")
    for axis, given in zip(chosen, lengths or factors, strict=True):
        size = x.shape[axis]
        covers(size > 0 and 0 < given < 1 << 40)
        if lengths and same(given, size):
            continue
        if lengths:
            length, exact = given, nodes.number(given, FLOAT64)
        else:
            length = size * int(given) if given % 1 == 0 else math.floor(int(size) * given)
            exact = nodes.number(size, FLOAT64) * given
        if lengths or given != 1:
            places = _places(coordinate_transformation_mode, size, length, exact)
            x = _sampled(x, axis, _taps(places, mode, nearest_mode, cubic_coeff_a))
    return x


def _places(mode: str, size: Size, length: Size, exact: Node) -> Any:
    """Where each element of the result lies in the input. `exact` is its length before rounding."""
    counts = cast(nodes.arange(length), FLOAT64)
    if mode in ("align_corners", "pytorch_half_pixel"):
        covers(length > 1)
    if mode == "align_corners":
        return counts * (size - 1) / (length - 1)
    if mode == "asymmetric":
        return counts * size / exact
    covers(mode in ("half_pixel", "pytorch_half_pixel"))
    return (counts + 0.5) * size / exact - 0.5


def _taps(places: Node, mode: str, rounding: str, a: float) -> list[tuple[Node, Any]]:
    """Each neighbour's place and weight."""
    if mode == "nearest":
        shifts = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5)}
        covers(rounding in (*shifts, "floor", "ceil"))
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
