"""A lowered graph as one native program, and running that."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..core.formula import Sweep
from ..core.garbage import uncollected
from ..cpu import host
from ..cpu.runtime import pool
from ..cpu.runtime.program import Binding, Program, constant, link, slot, workspace
from ..cpu.runtime.scheduler import FIRST_SLOT
from ..cpu.runtime.splicing import splice
from ..dispatch.call import Call, observers
from ..dispatch.engines import CpuLaunch
from ..dispatch.request import Request
from .executable import Lowered
from .joining import Part, hand_over_quantised, merge_products
from .lowering import Bits, Launch, Scan
from .memory import Arena, Buffer
from .programs import Planned, planned
from .scans import lowered_turn
from .sections import Moves


@dataclass(eq=False)
class _Derived:
    """The home of another form of some weights."""

    weights: Any
    maker: CpuLaunch


def _bindings(
    homes: list[Any], moves: Moves, slots: int, derived: list[tuple[int, CpuLaunch]]
) -> list[Binding]:
    """Among the whole program's slots. Other forms of weights are added to `derived`."""
    bindings = []
    for home in map(moves.get, homes, homes):
        if type(home) is Buffer:
            bindings.append((FIRST_SLOT + slots, home.offset))
        elif type(home) is Bits:
            bindings.append(constant(home.value))
        elif type(home) is _Derived:
            derived.append((moves.get(home.weights, home.weights), home.maker))
            bindings.append(slot(slots + len(derived)))
        else:
            bindings.append(constant(0) if home is None else slot(home))
    return bindings


class Plan:
    """Its slots are the caller's, the arena, and then any other forms of weights. A server has
    many plans, so each keeps only its bytes, and lowers the graph again if it is profiled."""

    @uncollected()
    def __init__(
        self, lower: Callable[[], Lowered], threads: int, openmp_user: str | None = None
    ) -> None:
        self._lower, self._threads, self._isa = lower, threads, host.isa()
        self._openmp_user = openmp_user
        self._derived: list[tuple[int, CpuLaunch]] = []  # the weights' slot, and the form's maker
        lowered, runs, uses, known = lower(), list[Program](), [], {}
        for launches, moves in lowered.sections:
            if id(launches) not in known:
                joined = hand_over_quantised(self._isa, threads, launches)
                parts, homes = self._parts(launches, joined)
                known[id(launches)] = len(runs), homes
                shared = max((x.planned.program.workspace for x in parts), default=0)
                runs.append(Program(merge_products(parts), shared))
            run, homes = known[id(launches)]
            uses.append((run, _bindings(homes, moves, lowered.slots, self._derived)))
        self._program, self._arena = splice(self._isa, runs, uses, openmp_user), lowered.arena

    def _parts(
        self, launches: list[Launch], joined: dict[int, Planned]
    ) -> tuple[list[Part], list[Any]]:
        """One for each launch; and the homes that their slots stand for."""
        parts, homes = [], dict[Any, int]()

        def bound(home: Any, offset: int = 0) -> Binding:
            return FIRST_SLOT + homes.setdefault(home, len(homes)), offset

        for i, (job, tensors) in enumerate(launches):
            program, rows, format = found = joined.get(i) or planned(self._isa, job, self._threads)
            bindings = [*(bound(x.home, x.offset) for x in tensors), *map(constant, rows)]
            if format:
                bindings[0] = workspace()
            if program.derivation:
                first, size = program.derivation
                maker = CpuLaunch(b"", (link(self._isa, first, self._openmp_user), size))
                bindings.append(bound(_Derived(tensors[1].home, maker)))
            parts.append(Part(job, tensors, found, bindings))
        return parts, list(homes)

    def run(self, data: list[Any], weights: Callable[[int], Any]) -> None:
        """`data` has an address or an array for each slot. `weights` gives a slot's `Packed`."""
        arena = Arena.take(self._arena)
        data.append(arena.memory)
        data += [launch.derived(weights(i)) for i, launch in self._derived]
        failed = self._run_observed(data) if observers else pool.launch(self._program, *data)
        arena.give_back()
        if failed:
            raise IndexError("index out of range in self")

    def _run_observed(self, data: list[Any]) -> bool:
        """One launch at a time, each with its own time."""
        lowered, failed, times = self._lower(), False, []
        launches, programs, derived = lowered.launches, [], list[tuple[int, CpuLaunch]]()
        for launch in launches:
            (part,), homes = self._parts([launch], {})
            run = Program(part.steps, part.planned.program.workspace)
            use = 0, _bindings(homes, {}, lowered.slots, derived)
            programs.append(splice(self._isa, [run], [use], self._openmp_user))
        for program in programs:
            start = time.perf_counter()
            failed |= bool(pool.launch(program, *data))
            times.append(time.perf_counter() - start)
        for (job, tensors), seconds in zip(launches, times, strict=True):
            b, calls = tensors[1], 1
            if type(job) is Scan:  # which counts as its first product, once for each turn
                calls, (job, inner) = job.turns * len(job.layouts), lowered_turn(job, 0).launches[0]
                b = tensors[inner[1].home if isinstance(inner[1].home, int) else 0]
            operands = 0, data[b.home if isinstance(b.home, int) else lowered.slots]
            for observe in list(observers) * calls:
                observe(_subject(job, self._threads), operands, seconds / calls)
        return failed


@lru_cache(1024)
def _subject(job: Request | Sweep, threads: int) -> Any:
    return job if type(job) is Sweep else Call(job, threads)  # type: ignore[arg-type]
