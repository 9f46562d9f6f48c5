"""The roofline plot, and the chart of gains over other libraries."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.extras import require
from . import text
from .analysis import Entry

_MOST_NAMED = 10


def roofline_plot(
    entries: Sequence[Entry],
    path: str | os.PathLike[str] | None = None,
    peers: Sequence[float | None] = (),
) -> Any:
    """Each entry's rate against its operations for a byte. `peers` are rivals' seconds."""
    figure = require("matplotlib.figure", "plot").Figure((10, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    axes.set(xlabel="operations for each byte of operands and result", ylabel="GOP/s")
    axes.grid(alpha=0.25)
    if timed := [entry for entry in entries if entry.operations]:
        _draw_roofs(axes, timed)
        _draw_points(axes, timed, dict(zip(entries, peers, strict=False)))
        figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    if path is not None:
        figure.savefig(path)
    return figure


def _draw_roofs(axes: Any, entries: list[Entry]) -> None:
    intensities = [x.operations / x.bytes for x in entries]
    span = np.geomspace(min(*intensities, 1) / 2, max(*intensities, 50) * 2, 400)
    devices = {x.device: x.bandwidths for x in entries}
    axes.set(title=", ".join(devices), xlim=span[[0, -1]])
    for device, (memory, cache) in devices.items():
        peaks = {x.peak: x.instruction for x in entries if x.device == device}
        slopes = {cache: ("level-2 cache", ":"), memory: ("memory", "-")}
        for bandwidth, (level, style) in slopes.items():
            roof = np.minimum(span * bandwidth, max(peaks)) / 1e9
            axes.plot(span, roof, style, color="0.3", label=f"{level}, {text.size(bandwidth)}/s")
        for peak, instruction in peaks.items():
            axes.hlines(peak / 1e9, peak / memory, span[-1], color="0.3")
            words = f"{instruction}: {text.rate(peak)} "
            axes.annotate(words, (span[-1], peak / 1e9), ha="right", va="bottom", fontsize=8)
    axes.margins(y=0.1)


def _draw_points(axes: Any, entries: list[Entry], peers: dict[Entry, float | None]) -> None:
    rivals = []
    for i, x in enumerate(entries):
        intensity, work = x.operations / x.bytes, x.operations / 1e9
        label, color = (f"{x.shape}, {x.types}", f"C{i}") if i < _MOST_NAMED else (None, "0.6")
        axes.plot(intensity, work / x.seconds, "o", color=color, label=label, zorder=3)
        if seconds := peers.get(x):
            axes.vlines(intensity, work / x.seconds, work / seconds, color=color, linewidth=0.8)
            rivals.append((intensity, work / seconds))
    if rivals:
        axes.plot(*zip(*rivals, strict=True), "x", color="0.4", label="the fastest peer")


def gains_chart(
    gains: Sequence[tuple[str, float]], machine: str, path: str | os.PathLike[str] | None = None
) -> Any:
    """A bar for each label and ratio, from the top down. A ratio above 1 is tilemul's win."""
    labels, ratios = zip(*gains, strict=True)
    size = 8, 1.1 + 0.27 * len(gains)
    figure = require("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    figure.suptitle(machine, fontsize=10)
    axes = figure.add_subplot(xlabel="times as fast as the fastest other library (geometric mean)")
    colors = ["C0" if ratio >= 1 else "0.6" for ratio in ratios]
    bars = axes.barh(range(len(gains)), ratios, 0.7, color=colors, tick_label=labels)
    behind = {"facecolor": "white", "linewidth": 0, "pad": 1}  # a loss's figure may cross the line
    axes.bar_label(bars, fmt="{:.2f}", padding=4, fontsize=9, bbox=behind)
    axes.axvline(1, color="0.2", linewidth=1)
    axes.set(xlim=(0, 1.12 * max(1, *ratios)), ylim=(len(gains) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        figure.savefig(path)
    return figure
