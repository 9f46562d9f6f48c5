"""All that depends on the operating system. Each question has a portable answer."""

import ctypes
import mmap
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from .processor import architecture as architecture
from .processor import arm_features as arm_features
from .processor import caches as caches
from .processor import has_slow_cores as has_slow_cores
from .processor import text_of
from .processor import usable_cores as usable_cores

WINDOWS = sys.platform == "win32"
# C functions that generated code calls: give up the core, and read C11's clock.
YIELD_FUNCTION = "SwitchToThread" if WINDOWS else "sched_yield"
CLOCK_FUNCTION = "_timespec64_get" if WINDOWS else "timespec_get"
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_PATIENCE = 2.0  # seconds


def cpu_busy() -> float:
    """How busy the cores that this process may use are, over the next twentieth of a second."""
    with NO_FORK:
        import psutil

    loads = psutil.cpu_percent(0.05, percpu=True)
    if sys.platform == "linux":
        mine = os.sched_getaffinity(0)
        loads = [load for core, load in enumerate(loads) if core in mine] or loads
    return float(sum(loads) / len(loads) / 100)


def machine() -> str:
    """Tells this machine from others that share a cache folder."""
    return f"{platform.node()} {os.cpu_count()}"


def is_file_backed(address: int) -> bool:
    """Whether this memory is a private map of a file, which a copy can stand for."""
    for line in text_of(Path("/proc/self/maps")).splitlines():
        span, access, _, _, inode, *_ = line.split()
        if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
            return inode != "0" and access.endswith("p")
    return False


def ask_for_huge_pages(address: int, size: int) -> None:
    """For memory not yet touched. Faulting in small pages can take longer than filling them."""
    if sys.platform == "linux":
        start = ctypes.c_void_p(address + -address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)


def release_free_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, until it is asked."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def permit_amx() -> bool:
    """Asks Linux to let this process use AMX's registers."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if sys.platform != "linux":
        return False
    arguments = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def is_private(status: os.stat_result) -> bool:
    """Whether this user alone may write a file or folder."""
    if sys.platform == "win32":  # no owner in a stat; the profile's access list guards the cache
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def replace(draft: Path, target: Path) -> None:
    """Windows refuses while either is open, as when it is being loaded or scanned for viruses."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return os.replace(draft, target)
        except PermissionError as error:
            if not WINDOWS:
                raise
            if time.monotonic() >= deadline:
                message = "The file cannot be replaced, and may be open in a program"
                raise PermissionError(error.errno, message, str(target)) from None
        time.sleep(0.005)


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


# A fork waits for this. It is held around LLVM, and around each import that is put off until a call
# needs it: a child would wait for ever for work that another thread had half done.
NO_FORK = threading.RLock()
at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release)


def openmp_functions(user: str) -> tuple[int, ...] | None:
    """Where the OpenMP runtime behind a shared library has its functions to run a team, to give
    a thread's number, and to give a team's size. None if it has none, or they would hang: a team
    does not survive a fork."""
    if sys.platform != "linux":
        return None
    try:
        flags = int(text_of(Path("/proc/self/stat")).rpartition(")")[2].split()[6])
        library = ctypes.CDLL(user)
        functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_max_threads
    except (OSError, AttributeError, IndexError):
        return None
    addresses = tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return None if flags & _FORKED_WITHOUT_EXEC else addresses
