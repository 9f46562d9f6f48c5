"""The cores that this process may use, their caches, and Arm's features, as each system tells
them."""

import ctypes
import math
import os
import platform
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_SLOW = 0.8  # of the fastest core's speed. Cores of one design differ by less.
_CORE, _CACHE, _EVERY_RELATION = 0, 2, 0xFFFF  # Windows' kinds of record
_INSTRUCTION_CACHE = 1


class Caches(NamedTuple):
    """Bytes of data cache that one core can count on."""

    level1: int = 32 << 10
    level2: int = 512 << 10
    level3: int = 0  # which it shares

    @classmethod
    def of(cls, sizes: Iterable[tuple[int, int]]) -> "Caches":
        """From levels and their sizes. One that is unknown, or 0, keeps its default."""
        return cls(**{f"level{x}": max(size, 16 << 10) for x, size in sizes if size and 0 < x < 4})


class Processor(NamedTuple):
    cores: int  # physical ones: a second thread on a core would only share its matrix unit
    has_slow_cores: bool  # among those
    caches: Caches


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def present() -> Processor:
    if sys.platform == "linux":
        return on_linux(Path("/"), os.sched_getaffinity(0))
    if sys.platform == "darwin":
        return on_macos(_sysctl)
    if sys.platform == "win32":
        return on_windows(*_ask_windows())
    return Processor(os.cpu_count() or 1, False, Caches())


_at_first = cache(present)


def usable_cores() -> int:
    """The physical cores that this process's affinity and cgroup quota allow."""
    return present().cores


def has_slow_cores() -> bool:
    return _at_first().has_slow_cores


def caches() -> Caches:
    return _at_first().caches


def on_linux(root: Path, allowed: Iterable[int]) -> Processor:
    folder, speeds = root / "sys/devices/system/cpu", {}
    for cpu in allowed:
        siblings = text_of(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        if siblings not in speeds:
            # A capacity counts the design too, but some kernels give all of x86's cores the same.
            names = "cpu_capacity", "cpufreq/cpuinfo_max_freq"
            speeds[siblings] = [_number(folder / f"cpu{cpu}" / name) for name in names]
    is_uneven = any(0 < min(x) < _SLOW * max(x) for x in zip(*speeds.values(), strict=True))
    is_uneven |= all((root / "sys/devices" / x).exists() for x in ("cpu_core", "cpu_atom"))
    sizes = (
        (_number(index / "level"), _number(index / "size") << 10)
        for index in (folder / "cpu0/cache").glob("index*")
        if text_of(index / "type") != "Instruction"
    )
    return Processor(min([len(speeds), *_quotas(root)]), is_uneven, Caches.of(sizes))


def _quotas(root: Path) -> Iterator[int]:
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for limiting in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / limiting
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(text_of(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    yield max(1, math.ceil(int(quota) / int(period)))


def on_macos(sysctl: Callable[[str], bytes]) -> Processor:
    """Efficiency cores are left out. Before macOS 13 levels have no names, and the second is
    they."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(f"hw.{name}"), "little")

    slower = (f"perflevel{level}." for level in range(1, number("nperflevels")))
    names = {x: sysctl(f"hw.{x}name").rstrip(b"\0") for x in slower}
    first = "perflevel0." * (number("nperflevels") > 0)  # without it, caches are the slow cores'
    levels = [first, *(x for x, name in names.items() if name not in (b"", b"Efficiency"))]
    level2 = number(f"{first}l2cachesize") // (number(f"{first}cpusperl2") or 1)
    sizes = enumerate((number(f"{first}l1dcachesize"), level2, number(f"{first}l3cachesize")), 1)
    cores = sum(number(f"{x}physicalcpu") for x in levels)
    return Processor(cores or 1, len(levels) > 1, Caches.of(sizes))


def _sysctl(name: str) -> bytes:
    """Nothing, if there is no such name."""
    answer, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ask = ctypes.CDLL(None).sysctlbyname
    failed = ask(name.encode(), answer, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else answer.raw[: size.value]


def on_windows(records: bytes, affinity: int | None) -> Processor:
    """From SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records. An affinity is within one group."""
    sizes: dict[int, int] = {}
    classes, at = [], 0
    while at < len(records):
        relation, length = struct.unpack_from("<II", records, at)
        if relation == _CORE:
            efficiency_class, mask, group = struct.unpack_from("<xB22xQH", records, at + 8)
            if affinity is None or (mask & affinity and not group):
                classes.append(efficiency_class)
        elif relation == _CACHE:
            level, size, kind = struct.unpack_from("<B3xII", records, at + 8)
            if kind != _INSTRUCTION_CACHE:
                sizes.setdefault(level, size)  # the first core's
        at += length
    return Processor(len(classes) or 1, len(set(classes)) > 1, Caches.of(sizes.items()))


if sys.platform == "win32":

    def _ask_windows() -> tuple[bytes, int | None]:
        kernel, size = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.c_uint32()
        kernel.GetLogicalProcessorInformationEx(_EVERY_RELATION, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if not kernel.GetLogicalProcessorInformationEx(
            _EVERY_RELATION, records, ctypes.byref(size)
        ):
            raise ctypes.WinError(ctypes.get_last_error())
        own, every, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        kernel.GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(every))
        return records.raw[: size.value], own.value if own.value != every.value else None


def arm_features() -> frozenset[str]:
    """By LLVM's names, from the system itself: LLVM misses some on Linux, and all on macOS."""
    if architecture() != "aarch64":
        return frozenset()
    found = {"neon": True}
    if sys.platform == "linux":
        ask = ctypes.CDLL(None).getauxval
        ask.restype = ctypes.c_ulong
        found |= {"dotprod": ask(16) >> 20 & 1, "i8mm": ask(26) >> 13 & 1}  # AT_HWCAP, AT_HWCAP2
    elif sys.platform == "darwin":
        found |= {x.lower(): any(_sysctl(f"hw.optional.arm.FEAT_{x}")) for x in ("DotProd", "I8MM")}
    return frozenset(name for name, is_present in found.items() if is_present)


def _number(path: Path) -> int:
    text = text_of(path).removesuffix("K")
    return int(text) if text.isdecimal() else 0


def text_of(path: Path) -> str:
    """Nothing, if the system has no such file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
