"""`tilemul info` and `tilemul explain`."""

from importlib.util import find_spec
from typing import Any

import numpy as np
from rich.console import RenderableType

from .. import __version__
from ..core.devices import TensorCore
from ..core.dtypes import as_dtype
from ..core.layout import Layout
from ..cpu.peak import limits as peak
from ..jit import cache
from ..report import text
from ..report.devices import devices
from ..report.explain import explain
from ..weights import packed
from ..weights.pack import describe
from .output import show, show_json

_CARD_MODES = ("float64", "float32", "tf32", "float16", "float8_e4m3fn", "int8")
_MOST_BYTES = 1 << 60


def info(cards: bool, measure: bool, as_json: bool) -> None:
    if measure:
        peak.limits(again=True)
    cores = TensorCore.catalogue() if cards else devices()
    if as_json:
        about = {"version": __version__, "cache": str(cache.folder())}
        show_json({**about, "devices": [_as_dict(core) for core in cores]})
    elif cards:
        show(_catalogue(cores))
    else:
        notes = {"version": __version__, "kernel cache": cache.folder()}
        if len(cores) == 1:
            notes["GPUs"] = "none found" if find_spec("pynvml") else "need the 'cuda' extra"
        show(*map(_device, cores), text.facts("tilemul", dict(notes)))


def _as_dict(core: TensorCore) -> dict[str, Any]:
    names = ["core_id", "name", "architecture", "cores", "capability"]
    names += ["peak_tops", "memory_bandwidth", "utilization", "source"]
    return {
        **{name: getattr(core, name) for name in names},
        "device": core.device and str(core.device),
        "generation": core.generation and core.generation.name,
        "precision_modes": sorted(core.precision_modes),
        "peaks": dict(core.peaks),
    }


def _device(core: TensorCore) -> RenderableType:
    by_peak: dict[float, list[str]] = {}
    for mode, tops in core.peaks.items():
        by_peak.setdefault(tops, []).append(mode)
    rows: dict[str, object] = {"architecture": core.architecture}
    if core.generation:
        rows["tensor cores"] = core.generation.name
    rows["multiprocessors" if core.capability else "threads"] = core.cores
    rows |= {", ".join(modes): text.rate(tops * 1e12) for tops, modes in by_peak.items()}
    rows["memory"] = f"{core.memory_bandwidth:.0f} GB/s"
    rows |= {"busy now": f"{core.utilization:.0%}", "figures": core.source}
    return text.facts(f"{core.device}  {core.name}", rows)


def _catalogue(cards: list[TensorCore]) -> RenderableType:
    def row(card: TensorCore) -> list[object]:
        peaks = [f"{card.peaks[mode]:g}" if mode in card.peaks else "" for mode in _CARD_MODES]
        return [card.name, card.architecture, *peaks, f"{card.memory_bandwidth:g}"]

    columns = ",>".join(["card,architecture", *(x.partition("_")[0] for x in _CARD_MODES), "GB/s"])
    return text.table("Dense peaks, in TOP/s", columns, map(row, cards))


def imagine(
    sizes: tuple[int, int, int, int],
    dtype: str,
    format: str | None,
    group: int | None,
    is_packed: bool,
    has_bias: bool,
) -> tuple[Any, Any, Any]:
    """a, b and a bias with no memory behind them, which is all that `explain` needs."""
    (batch, m, k, n), element = sizes, as_dtype(dtype, "--dtype")
    if batch * max(m * k, k * n, m * n) * 8 > _MOST_BYTES:
        raise ValueError(f"no machine could hold a product of {batch} x {m} x {k} x {n}")

    def tensor(*shape: int) -> Any:
        strides = Layout.contiguous(element, shape).strides
        raw = np.empty(1, f"V{element.size}")  # `as_strided` cannot name float8_e5m2
        return np.lib.stride_tricks.as_strided(raw, shape, strides).view(element.to_numpy())

    items = (batch,) if batch > 1 else ()
    weights = describe((k, n), element, format, group)
    b = packed.imagined(weights) if format or is_packed else tensor(*items, k, n)
    return tensor(*items, m, k), b, tensor(n) if has_bias else None


def explain_product(
    a: Any,
    b: Any,
    bias: Any,
    on: str | None,
    precision: str | None,
    activation: str | None,
    assembly: bool,
    as_json: bool,
) -> None:
    core: TensorCore | str | None = on
    if on and on.lower().partition(":")[0] in ("cpu", "cuda"):
        present = {str(core.device): core for core in devices()}
        if not (core := present.get(on.lower() if ":" in on else f"{on.lower()}:0")):
            raise ValueError(f"--on is {on!r}, and this machine has {', '.join(present)}")
    report = explain(a, b, core, bias=bias, precision=precision, activation=activation)
    if as_json:
        show_json(report.as_dict() | ({"assembly": report.assembly} if assembly else {}))
        return
    show(report)
    if assembly:
        print(report.assembly)
