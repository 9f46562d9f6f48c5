"""Timing contenders in turn, each in its own process.

The others are suspended meanwhile, because their idle threads spin. Turns are interleaved, since
a machine's speed drifts, and each contender's best turn counts.
"""

import math
import multiprocessing
import signal
import time
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import product
from typing import Any, NamedTuple, Protocol

import psutil

from ..report.analysis import Entry
from ..report.profile import profile

_TURN_SECONDS = 0.04
_HOPELESS_SECONDS = 0.5  # some peers' plain loops would take minutes on a large case

# The call to time, and a way to see its result as NumPy. A contender that cannot run raises.
Prepared = tuple[Callable[[], Any], Callable[[Any], Any]]
# By name, how each contender sets a case up, for so many threads.
Contenders = Mapping[str, Callable[[Any, int], Prepared]]


class Timed(Protocol):
    """What a race needs of a case."""

    @property
    def group(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def operations(self) -> int: ...
    @property
    def copies(self) -> int:
        """How many times one call does the work."""

    @property
    def tolerance(self) -> float: ...
    def error(self, result: Any) -> float: ...


class Result(NamedTuple):
    case: Timed
    seconds: dict[str, float]
    errors: dict[str, float]
    absent: dict[str, str]  # why a contender has no time: unsupported, wrong, slow or crashed
    entry: Entry  # tilemul's kernels, with the whole call's time

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.seconds if not name.startswith("tilemul")]
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds["tilemul"] if peer else None


def race(
    cases: Iterable[Timed], contenders: Contenders, threads: int, turns: int
) -> Iterator[Result]:
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(_Runner(name, set_up, threads))
            for name, set_up in contenders.items()
        }
        for case in cases:
            errors = {
                name: runner.ask(case, _limit(name, case)) for name, runner in runners.items()
            }
            absent = {name: why for name, why in errors.items() if isinstance(why, str)}
            seconds = {name: math.inf for name in errors if name not in absent}
            for _, name in product(range(turns), list(seconds)):
                if name in absent:
                    continue
                if isinstance(answer := runners[name].ask("time"), str):
                    absent[name] = answer
                    del seconds[name]
                else:
                    seconds[name] = min(seconds[name], answer)
            if "tilemul" in absent:
                raise RuntimeError(f"tilemul failed on {case.dtype} {case}: {absent['tilemul']}")
            errors = {name: errors[name] for name in seconds}
            entry = runners["tilemul"].ask("profile")._replace(seconds=seconds["tilemul"])
            yield Result(case, seconds, errors, absent, entry)


def _limit(name: str, case: Timed) -> float | None:
    """The seconds in which a peer must set a case up and run it once, if the case has a limit."""
    patience = getattr(case, "patience", None)
    return 3 * patience if patience and name != "tilemul" else None


class _Runner:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.child = context.Process(target=_serve, args=(*self.arguments, theirs))
        self.child.start()
        theirs.close()
        self.process = psutil.Process(self.child.pid)

    def __enter__(self) -> "_Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.join()

    def ask(self, message: Timed | str, seconds: float | None = None) -> Any:
        """A process that dies, or takes longer than that, is replaced."""
        why = "crashed"
        with suppress(EOFError, OSError, psutil.Error):
            self.process.resume()
            self.pipe.send(message)
            if self.pipe.poll(seconds):
                answer = self.pipe.recv()
                self.process.suspend()
                return answer
            why = "slow"
        self.__exit__()
        self.start()
        return why


def _serve(name: str, set_up: Callable[[Any, int], Prepared], threads: int, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it, and ends this process
    rates: dict[str, float] = {}  # the best so far for each type, on a case of some size
    while True:
        message = pipe.recv()
        if not isinstance(message, str):
            case, call, seen = message, None, None  # the last case's memory goes first
            expected = case.operations / rates.get(case.dtype, float("inf"))
            if expected > getattr(case, "patience", 4 * _HOPELESS_SECONDS) and name != "tilemul":
                pipe.send("slow")
                continue
            try:
                call, seen = set_up(case, threads)
                error = case.error(seen(call()))
            except Exception as refusal:  # each library has its own way to refuse a type
                pipe.send(repr(refusal) if name == "tilemul" else "unsupported")
                continue
            pipe.send(error if error <= case.tolerance else "wrong")
        elif message == "time":
            seconds = best_time(call) / case.copies
            if case.operations > 1e7:
                rates[case.dtype] = max(rates.get(case.dtype, 0), case.operations / seconds)
            pipe.send(seconds)
        else:
            pipe.send(_profiled(call, case.copies))


def _profiled(call: Any, copies: int) -> Entry:
    """The work and roofline of one copy, with the costliest call's description."""
    with profile() as calls:
        getattr(call, "profiled", call)()  # a graph's replay makes no calls
    *others, total = reversed(calls.groups())
    for other in others:
        total = total.after(other)
    return total._replace(
        calls=1,
        operations=total.operations // copies,
        bytes=total.bytes // copies,
        roofline_seconds=total.roofline_seconds / copies,
    )


def best_time(call: Any) -> float:
    """The mean over the best of some runs of a few milliseconds; the first ones warm up."""
    timer, number, best = timeit.Timer(call), 1, float("inf")
    start, runs = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < _TURN_SECONDS or (
        runs < 3 and spent < _HOPELESS_SECONDS
    ):
        seconds = timer.timeit(number)
        if seconds < _TURN_SECONDS / 16:
            number *= 2
        else:
            best, runs = min(best, seconds / number), runs + 1
    return best
