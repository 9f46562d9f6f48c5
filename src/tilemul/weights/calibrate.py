"""Quantising weights to suit their inputs, in the same formats.

For inputs x, weights that are off by e make the product off by x @ e, whose square is e.T @ H @ e
with H = x.T @ x. So each group's scale is chosen to suit the rows that H says matter. Then rows are
rounded one at a time, and those still to come make up for the error so far, as far as their inputs
go together (Frantar and others' GPTQ, in the form that needs no inverse).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.counting import ceil_div
from ..core.formats import Array, Format, Parts, Scheme, values
from ..cpu.quant.layout import chunks_of
from .quantise import LEAST_SCALE, ROUNDINGS, quantise

_RIDGE = 1e-3  # of a channel's mean square: inputs with about that in a direction have none in it
_FEWEST = 16  # directions, without which the weights are rounded as if there were no inputs
# Added to H's diagonal, since later inputs will differ: a share of each channel's own mean square,
# and of the median one's, for channels that happened to be silent.
_DAMPING, _FLOOR = 0.05, 0.01
_MOST_ROWS = 1 << 18  # that are counted; more would hardly change the damping
_ROWS = 128, 16  # errors go to later rows a block at a time, and within it a part at a time
# What a group's usual scale may be multiplied by. int4 has a level more on one side of 0.
_FACTORS = {
    "int4": (0.7, 0.78, 0.86, 0.91, 0.95, 0.975, 1.025, 1.05, 1.09, 1.14, -1, -1.07, -1.14),
    "mxfp4": (0.5, 2),
}


class Calibration(NamedTuple):
    """H, as `feedback @ diag(costs) @ feedback.T` in the order that rows are rounded."""

    order: Array
    feedback: Array  # upper triangular, with ones on its diagonal
    costs: Array  # of each row's squared error, once later rows have made up for what they can


class Inputs:
    """What is kept of a weight's inputs: x.T @ x, and a number by which to tell each row."""

    def __init__(self, k: int) -> None:
        self.gram, self._marks = np.zeros((k, k), np.float32), np.empty(0, np.float32)
        self._mixer = np.random.default_rng(0).standard_normal(k, np.float32)

    @classmethod
    def of(cls, x: Array) -> "Inputs":
        """Raises ValueError unless x is finite."""
        inputs, rows = cls(k := x.shape[-1]), x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        runs = list(chunks_of(k, len(rows), 16))
        with np.errstate(all="ignore"):
            largest = np.max([0, *(abs(rows[run].astype(float)).max(initial=0) for run in runs)])
            if not np.isfinite(largest):
                raise ValueError("activations must be finite, and holds NaN or infinity")
            for run in runs if largest else ():
                part = np.ascontiguousarray(rows[run].astype(float) / largest, np.float32)
                inputs.add(part, part.T @ part)
        return inputs

    def add(self, rows: Array, gram: Array) -> None:
        with np.errstate(all="ignore"):
            self.gram += gram
            if len(self._marks) < _MOST_ROWS:
                self._marks = np.union1d(self._marks, np.einsum("mk,k->m", rows, self._mixer))

    @np.errstate(all="ignore")
    def calibration(self) -> Calibration | None:
        """None if they say too little to go by."""
        k, squares = len(self.gram), self.gram.diagonal().astype(np.float64)
        if not (np.isfinite(self.gram).all() and squares.any()):
            return None
        order, diagonal = np.argsort(-squares, kind="stable"), np.diag_indices(k)
        h = self.gram[np.ix_(order[::-1], order[::-1])] / np.median(squares[squares > 0])
        own = h[diagonal]
        seen, count = _directions(h), len(self._marks)
        if min(seen, count) < min(_FEWEST, k):
            return None
        # By chance alone, each correlation's square is about 1 / count. As in Ledoit and Wolf's
        # estimate, only the rest is believed.
        inverses = 1 / np.where(own > 0, own, np.inf)
        found = np.einsum("ij,ij,j->i", h, h, inverses) @ inverses - np.count_nonzero(own)
        h *= max(0, 1 - k * (k - 1) / count / max(found, 1e-9))
        # The fewer the rows, or their directions, the more other inputs are taken to be noise.
        h[diagonal] = own * (1 + _DAMPING + k / count) + _FLOOR + (k / seen - 1)
        upper = np.linalg.cholesky(h)[::-1, ::-1]
        pivots = upper.diagonal().astype(np.float32)
        return Calibration(order, upper.astype(np.float32) / pivots, pivots**2)


def _directions(h: Array) -> int:
    """About its rank. A pivot is what a channel has that those before it lack."""
    ridge = _RIDGE * np.maximum(h.diagonal(), _RIDGE)
    try:
        return int((np.linalg.cholesky(h + np.diag(ridge)).diagonal() ** 2 > 4 * ridge).sum())
    except np.linalg.LinAlgError:  # its rounding errors outweigh the ridge
        return 0


def calibrated(
    scheme: Scheme,
    group: int,
    shape: tuple[int, int],
    columns: Callable[[slice], Array],
    calibration: Calibration,
) -> Parts:
    """The portable form of the matrix whose values `columns` gives."""
    k, n = shape
    scales = np.empty((ceil_div(k, group), n), scheme.fields[0][1].to_numpy())
    result = {"codes": np.empty(shape, np.uint8), "scales": scales}
    for run in chunks_of(k, n, 16):  # wide, since Python takes a step for each row
        with np.errstate(all="ignore"):
            for name, x in _columns(scheme, group, columns(run), calibration).items():
                result[name][:, run] = x
    return result


def _columns(scheme: Scheme, group: int, weights: Array, calibration: Calibration) -> Parts:
    format, (order, feedback, costs) = scheme.format, calibration
    weights = np.ascontiguousarray(weights, np.float32)
    plain = quantise(format, group, weights)
    scales, importance = plain["scales"].copy(), costs[np.argsort(order)]
    for run in chunks_of(*weights.shape) if format.name in _FACTORS else ():
        scales[:, run] = _searched(format, group, weights[:, run], scales[:, run], importance)
    codes, residuals = _rounded(scheme, group, weights, scales.astype(np.float32), calibration)

    # A column that would be no better keeps its plain rounding, as one that overflowed does.
    usual = feedback.T @ (weights - values(format, group, plain))[order]
    unit = 1 / abs(weights).max(0)  # or squares would underflow
    is_better = costs @ np.square(residuals * unit) < costs @ np.square(usual * unit)
    is_better &= abs(scales.astype(np.float32)).max(0) < 2.0**119  # or a kernel might overflow
    return {x: np.where(is_better, y, plain[x]) for x, y in (("codes", codes), ("scales", scales))}


def _searched(format: Format, group: int, weights: Array, usual: Array, importance: Array) -> Array:
    """The scales with which rounding to the nearest level costs least."""
    padding, nearest = -len(weights) % group, ROUNDINGS[format.name].nearest
    first = usual.astype(np.float32)[:, None]
    x = np.pad(weights, ((0, padding), (0, 0))).reshape(len(usual), group, -1) / first
    importance = np.pad(importance, (0, padding)).reshape(-1, 1, group)
    best, least = np.ones_like(first), np.full_like(first, np.inf)
    for factor in (1, *_FACTORS[format.name]):
        scaled = x * np.float32(1 / factor)
        scaled -= nearest(scaled)
        cost = importance @ np.square(scaled, out=scaled) * np.float32(factor**2)
        best, least = np.where(cost < least, np.float32(factor), best), np.minimum(cost, least)
    scales = (first * best)[:, 0]
    return np.where(abs(scales) < LEAST_SCALE, usual, scales.astype(usual.dtype))


def _rounded(
    scheme: Scheme, group: int, weights: Array, scales: Array, calibration: Calibration
) -> tuple[Array, Array]:
    """The codes; and, in the order of rounding, how far each row is from what was wanted of it."""
    order, feedback, _ = calibration
    rounding, k, inverses = ROUNDINGS[scheme.format.name], len(weights), 1 / scales
    wanted = weights[order]
    errors = weights[order]
    levels = np.zeros((k + 1, weights.shape[1]), np.float32)
    for i, row in enumerate(order.tolist()):
        start = 0
        for size in _ROWS:
            if i % size == 0 and start < i:
                wanted[i : i + size] += feedback[start:i, i : i + size].T @ errors[start:i]
            start = i - i % size
        wanted[i] += feedback[start:i, i] @ errors[start:i]
        level = rounding.nearest(wanted[i] * inverses[row // group])
        if scheme.limits_pairs:
            other = levels[row ^ 1]  # which is 0 until it has been rounded
            level = np.clip(level, -128 - other, 128 - other)
        levels[row] = level
        level *= scales[row // group]
        errors[i] -= level
        wanted[i] -= level
    return rounding.codes(levels[:k]), wanted
