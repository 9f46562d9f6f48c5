"""The process's native state: worker threads, scratch memory, and the way in from Python."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ... import system
from ...core.layout import aligned_empty
from ...core.stores import as_integer
from ...jit import compiler
from ...jit.ir import Module
from . import interpreter
from .entry import Shortcut, State, generate_entries
from .interpreter import api, as_word, builtin, immortal
from .records import size_of
from .scheduler import MAILBOX_BYTES, SCRATCH_BYTES, Mailbox, Pool, generate_scheduler

MAX_THREADS = 1024
_HUGE_PAGE = 2 << 20  # NumPy asks for these; a packed block in one has no cache conflicts

shortcuts: dict[bytes, Shortcut] = {}  # by signature
readers: dict[type, tuple[int, Callable[[Any], bool]]] = {}


def _not_started(*_: Any) -> Any:
    raise AssertionError("the runtime has not been started")


# Generated built-ins, from `start` on; see entry.py.
launch = _not_started
signature: Callable[..., bytes | None] = lambda *_: None  # noqa: E731
repeat: Callable[..., Any] = lambda *_: None  # noqa: E731

_threads: int | None = None
_lock = threading.RLock()
_state = bytearray(size_of(State))
_seats = 0
_scratches: list[np.ndarray[Any, Any]] = []
_mailboxes = aligned_empty((MAX_THREADS, MAILBOX_BYTES // 8), np.dtype(np.int64), MAILBOX_BYTES)


def get_num_threads() -> int:
    """The most threads that one call may use."""
    global _threads
    if _threads is None:
        _threads = min(_threads_from_environment() or system.usable_cores(), MAX_THREADS)
    return _threads


def set_num_threads(n: int) -> None:
    """Limits each later call, on any thread, to `n` threads. Results do not depend on it."""
    global _threads
    n = as_integer(n, "n")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS} threads, not {n}")
    _threads = n
    shortcuts.clear()


def _threads_from_environment() -> int:
    if ours := os.environ.get("TILEMUL_NUM_THREADS", "").strip():
        if not ours.isdecimal() or int(ours) < 1:
            raise ValueError(f"TILEMUL_NUM_THREADS must be a positive integer, not {ours!r}")
        return int(ours)
    # OpenMP's may be a list, and its runtimes ignore nonsense.
    theirs = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(theirs) if theirs.isdecimal() else 0


def start(threads: int) -> None:
    """Makes sure that the built-ins exist, and that `threads` threads can share a program."""
    global _seats
    if threads <= _seats:
        return
    native = _native()
    with _lock:
        if launch is _not_started:
            _make_builtins(native)
        for seat in range(_seats, threads):
            mailbox = _new_mailbox(seat)
            # Counted first: a mailbox without a worker is harmless, and one with two is not.
            _seats = seat + 1
            _publish(seats=_seats)
            if seat:  # a thread that the interpreter knows nothing of, so exit never waits for it
                begin = api("PyThread_start_new_thread", ctypes.c_long, *[ctypes.c_void_p] * 2)
                begin(native["worker"], mailbox)


@cache
def _native() -> dict[str, int]:
    def source() -> str:
        generate_scheduler(module := Module())
        generate_entries(module)
        return str(module)

    names = "worker", "launch", "signature", "repeat"
    return dict(zip(names, compiler.load("runtime", (), source, *names), strict=True))


def _make_builtins(native: dict[str, int]) -> None:
    global launch, signature, repeat
    python, find = interpreter.inspect(), shortcuts.get
    main = threading.main_thread().ident or 0
    threads = Pool(0, 0, main, _mailboxes.ctypes.data, id(InterruptedError))
    _state[:] = array(
        "q", [*threads, *(python or interpreter.blind()), id(find), id(readers)]
    ).tobytes()
    immortal((find, readers, _mailboxes, _scratches))
    run = builtin("launch", native["launch"], _state)
    if python:
        signature, repeat = (builtin(x, native[x], _state) for x in ("signature", "repeat"))
    launch = run if python else lambda program, *data: run(program, *map(as_word, data))


openmp = cache(system.openmp_functions)


def _publish(**fields: int) -> None:
    for name, value in fields.items():
        memoryview(_state).cast("q")[Pool._fields.index(name)] = value


def _new_mailbox(seat: int) -> int:
    if seat == len(_scratches):  # the child of a fork has its parent's
        _scratches.append(aligned_empty((SCRATCH_BYTES,), np.dtype(np.uint8), _HUGE_PAGE))
    lock = api("PyThread_allocate_lock", ctypes.c_void_p)()
    api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    _mailboxes[seat, : len(Mailbox._fields)] = Mailbox(0, lock, _scratches[seat].ctypes.data, seat)
    return int(_mailboxes[seat].ctypes.data)


def _after_fork() -> None:
    global _lock, _seats
    _mailboxes[:_seats] = 0
    _lock, _seats = threading.RLock(), 0
    forks = array("q", _state)[Pool._fields.index("forks")]
    _publish(seats=0, forks=forks + 1, main_thread=threading.get_ident())
    openmp.cache_clear()
    shortcuts.clear()


system.at_fork(after_in_child=_after_fork)
