"""What a matrix unit can do: its types, peaks and bandwidth, here or from the catalogue."""

import difflib
import enum
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from .dldevice import DLDevice
from .dtypes import as_dtype
from .stores import as_integer

Capability = tuple[int, int]


class _Chip(NamedTuple):
    generation: int
    architecture: str
    modes: frozenset[str]
    shared_memory: int  # the most KB that one block may have


_FLOAT8 = {"float8_e4m3fn", "float8_e5m2"}
_AMPERE = frozenset({"float16", "int8", "int4", "bfloat16", "tf32"})
_HOPPER = _AMPERE - {"int4"} | _FLOAT8
_BLACKWELL = _HOPPER | {"float6", "float4"}
# A capability that is not listed counts as the last one before it.
_CHIPS = {
    (7, 0): _Chip(1, "Volta", frozenset({"float16"}), 96),
    (7, 5): _Chip(2, "Turing", frozenset({"float16", "int8", "int4"}), 64),
    (8, 0): _Chip(3, "Ampere", _AMPERE | {"float64"}, 163),
    (8, 6): _Chip(3, "Ampere", _AMPERE, 99),
    (8, 9): _Chip(4, "Ada Lovelace", _AMPERE | _FLOAT8, 99),
    (9, 0): _Chip(4, "Hopper", _HOPPER | {"float64"}, 227),
    (10, 0): _Chip(5, "Blackwell", _BLACKWELL | {"float64"}, 227),
    (10, 3): _Chip(5, "Blackwell", _BLACKWELL, 227),
    (12, 0): _Chip(5, "Blackwell", _BLACKWELL, 99),
}
_SAME_RATE = {"bfloat16": "float16", **dict.fromkeys(_FLOAT8, "float8")}
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|MX\s?\d|\bT(400|5[05]0|600|1000|1200|2000)\b")


def _chip(capability: Capability) -> _Chip:
    if capability < min(_CHIPS):
        raise ValueError(
            f"compute capability {capability[0]}.{capability[1]} has no tensor cores; "
            "they begin with 7.0"
        )
    return _CHIPS[max(known for known in _CHIPS if known <= capability)]


class TensorCoreGeneration(enum.IntEnum):
    """NVIDIA's tensor cores, from Volta's (V1) to Blackwell's (V5)."""

    V1 = 1
    V2 = 2
    V3 = 3
    V4 = 4
    V5 = 5

    @classmethod
    def from_compute_capability(cls, major: int, minor: int = 0) -> "TensorCoreGeneration":
        return cls(_chip((as_integer(major, "major"), as_integer(minor, "minor"))).generation)

    def supported_data_types(self) -> frozenset[str]:
        """What every card of this generation multiplies on its tensor cores."""
        return frozenset.intersection(*(c.modes for c in _CHIPS.values() if c.generation == self))


@dataclass(frozen=True)
class TensorCore:
    """A device's matrix unit. `tilemul.devices` and `TensorCore.named` give them."""

    name: str
    architecture: str
    precision_modes: frozenset[str]  # the types that its multiply instructions take
    peaks: Mapping[str, float] = field(hash=False)  # by type, in 10^12 operations a second
    memory_bandwidth: float  # GB/s
    source: str  # of those figures
    core_id: int = 0  # its place in `tilemul.devices()`
    device: DLDevice | None = None  # None for a card from the catalogue
    generation: TensorCoreGeneration | None = None
    capability: Capability | None = None
    cores: int = 1  # a CPU's threads, or a GPU's multiprocessors
    shared_memory: int = 0  # the most bytes for one block of a GPU's threads
    busy: Callable[[], float] = field(default=float, compare=False, repr=False)

    @staticmethod
    def named(name: str) -> "TensorCore":
        """A card from the catalogue. Case, spaces and NVIDIA's own prefixes do not count."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if card := _listed(name):
            return card
        near = difflib.get_close_matches(_key(name), _names(), 6, cutoff=0)
        nearest = list(dict.fromkeys(_names()[key] for key in near))[:3]
        raise ValueError(f"no card is named {name!r}; the nearest are {', '.join(nearest)}")

    @staticmethod
    def catalogue() -> list["TensorCore"]:
        return [_catalogued(name) for name in _cards()]

    @property
    def peak_tops(self) -> float:
        return max(self.peaks.values())

    @property
    def utilization(self) -> float:
        """How busy the device is now, from 0 to 1. A card from the catalogue is idle."""
        return self.busy()

    def peak(self, dtype: Any) -> float:
        """The most that it does with this type, in 10^12 operations a second."""
        name = dtype if isinstance(dtype, str) else as_dtype(dtype, "dtype").name
        if name not in self.peaks:
            raise ValueError(
                f"{self.name} has no instruction for {name!r}; it has {', '.join(self.peaks)}"
            )
        return self.peaks[name]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "peaks": dict(self.peaks)}

    def __repr__(self) -> str:
        place = f" at {self.device}" if self.device else ""
        return (
            f"<TensorCore {self.name}{place}: {self.architecture}, "
            f"{self.peak_tops:.4g} TOP/s, {self.memory_bandwidth:.4g} GB/s>"
        )


def gpu(
    name: str, capability: Capability, multiprocessors: int, clock: float, bandwidth: float
) -> TensorCore:
    """A card that is present. If the catalogue lacks it, its peaks are those of the most similar
    card, scaled by multiprocessors and clock."""
    listed = _listed(name)
    if listed and listed.cores == multiprocessors:  # a partition of one has fewer
        return listed

    def distance(other: str) -> tuple[int, int, bool]:
        major, minor = _cards()[other]["capability"]
        halved = ("GeForce" in name) != other.startswith("RTX")
        return abs(major - capability[0]), abs(minor - capability[1]), halved

    like = min(_cards(), key=distance)
    card = _cards()[like]
    share = multiprocessors * clock / (card["multiprocessors"] * card["clock"])
    peaks = {mode: peak * share for mode, peak in card["peaks"].items()}
    source = f"estimated from the {like}"
    core = _card(name, max(capability, min(_CHIPS)), multiprocessors, peaks, bandwidth, source)
    if capability >= min(_CHIPS) and not _WITHOUT_TENSOR_CORES.search(name):
        return core
    plain = {mode: peaks[mode] for mode in ("float64", "float32")}
    return replace(
        core,
        architecture=core.architecture if capability >= min(_CHIPS) else "before Volta",
        precision_modes=frozenset(),
        peaks=MappingProxyType(plain),
        generation=None,
        capability=capability,
    )


def _card(
    name: str,
    capability: Capability,
    multiprocessors: int,
    rates: dict[str, float],
    bandwidth: float,
    source: str,
) -> TensorCore:
    chip = _chip(capability)
    modes = sorted(chip.modes | {"float32", "float64"})
    peaks = {mode: float(rates.get(_SAME_RATE.get(mode, mode), rates["float16"])) for mode in modes}
    return TensorCore(
        *(name, chip.architecture, chip.modes),
        MappingProxyType(dict(sorted(peaks.items(), key=lambda item: item[1]))),
        *(float(bandwidth), source),
        generation=TensorCoreGeneration(chip.generation),
        capability=capability,
        cores=multiprocessors,
        shared_memory=chip.shared_memory << 10,
    )


@cache
def _catalogued(name: str) -> TensorCore:
    card = _cards()[name]
    facts = (card[key] for key in ("multiprocessors", "peaks", "bandwidth", "source"))
    return _card(name, tuple(card["capability"]), *facts)


def _listed(name: str) -> TensorCore | None:
    return _catalogued(_names()[_key(name)]) if _key(name) in _names() else None


@cache
def _cards() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("cards.toml").read_text("utf-8"))


@cache
def _names() -> dict[str, str]:
    cards = _cards().items()
    return {_key(x): name for name, card in cards for x in (name, *card.get("aliases", ()))}


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\W_]", "", name.lower())
