"""Timing contenders in turn, each in its own process.

The others are suspended meanwhile, because their idle threads spin. Turns are interleaved, since
a machine's speed drifts, and each contender's best turn counts.
"""

import multiprocessing
import time
import timeit
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import psutil

from .cases import Case
from .contenders import prepare

_TURN_SECONDS = 0.04
_HOPELESS_SECONDS = 0.5  # some peers' plain loops would take minutes on a large case


class Result(NamedTuple):
    case: Case
    seconds: dict[str, float]
    errors: dict[str, float]
    absent: dict[str, str]  # why a contender has no time: "unsupported", "wrong" or "slow"

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.seconds if name != "tilemul"]
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds["tilemul"] if peer else None


def race(cases: Iterable[Case], names: list[str], threads: int, turns: int) -> Iterator[Result]:
    with ExitStack() as stack:
        runners = {name: stack.enter_context(_Runner(name, threads)) for name in names}
        for case in cases:
            answers = {name: runner.ask(case) for name, runner in runners.items()}
            absent = {name: why for name, why in answers.items() if isinstance(why, str)}
            if "tilemul" in absent:
                raise RuntimeError(f"tilemul is {absent['tilemul']} on {case.dtype} {case}")
            errors = {name: error for name, error in answers.items() if name not in absent}
            times = [{name: runners[name].ask("time") for name in errors} for _ in range(turns)]
            seconds = {name: min(turn[name] for turn in times) for name in errors}
            yield Result(case, seconds, errors, absent)


class _Runner:
    def __init__(self, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.child = context.Process(target=_serve, args=(name, threads, theirs))
        self.child.start()
        theirs.close()
        self.process = psutil.Process(self.child.pid)

    def __enter__(self) -> "_Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.join()

    def ask(self, message: Case | str) -> Any:
        self.process.resume()
        self.pipe.send(message)
        answer = self.pipe.recv()
        self.process.suspend()
        return answer


def _serve(name: str, threads: int, pipe: Any) -> None:
    rates: dict[str, float] = {}  # the best so far for each type, on a case of some size
    while True:
        message = pipe.recv()
        if isinstance(message, Case):
            case = message
            if case.operations / rates.get(case.dtype, float("inf")) > _HOPELESS_SECONDS * 4:
                pipe.send("slow")
                continue
            try:
                call, seen = prepare(name, case, threads)
                result = seen(call())
            except Exception:  # each library has its own way to refuse a type
                if name == "tilemul":
                    raise
                pipe.send("unsupported")
                continue
            error = case.error(result)
            pipe.send(error if error <= case.tolerance else "wrong")
        else:
            seconds = _best_time(call) / case.copies
            if case.operations > 1e7:
                rates[case.dtype] = max(rates.get(case.dtype, 0), case.operations / seconds)
            pipe.send(seconds)


def _best_time(call: Any) -> float:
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
