"""`profile`: the calls that a piece of code makes, each against its roofline."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from rich.console import RenderableType

from ..core.formula import Sweep
from ..cpu.runtime import pool
from ..dispatch.call import Call, observers
from ..interop.tensors import address_of
from . import text
from .analysis import Analysis, Entry, analyse, analyse_sweep
from .plot import roofline_plot


class Profile(text.Shown, Sequence[Entry]):
    """Records every thread's calls inside a `with` block. It prints as a table."""

    def __init__(self) -> None:
        # Each call, its seconds, and the bytes that had passed since its b was last used.
        self._records: list[tuple[Call | Sweep, float, int | None]] = []
        self._passed = 0
        self._last_used: dict[int, int] = {}
        self._helping: dict[int, float] = {}  # by thread, the time of products that serve a call
        self._lock = threading.RLock()
        self._analysis = cache(_analysis)
        self._traffic = cache(_kept_bytes)

    def __enter__(self) -> "Profile":
        observers.append(self._observe)
        pool.shortcuts.clear()  # they run no Python; so being off costs a call nothing
        return self

    def __exit__(self, *_: object) -> None:
        observers.remove(self._observe)

    def _observe(self, call: Call | Sweep, data: tuple[Any, ...], seconds: float) -> None:
        with self._lock:
            if isinstance(call, Sweep):  # it reads what the step before has just written
                self._records.append((call, seconds, 0))
                return
            seconds += self._helping.pop(threading.get_ident(), 0)
            if not call.request.operation.name:
                self._helping[threading.get_ident()] = seconds
                return
            b = address_of(data[1])
            last, self._last_used[b] = self._last_used.get(b), self._passed
            self._records.append((call, seconds, None if last is None else self._passed - last))
            self._passed += self._traffic(call)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._entry(*record) for record in self._records[index]]
        return self._entry(*self._records[index])

    def _entry(self, call: Call | Sweep, seconds: float, reach: int | None) -> Entry:
        """Weights come from the cache that could have kept them since their last use."""
        return self._analysis(call).entry(seconds, self._passed if reach is None else reach)

    def groups(self) -> list[Entry]:
        """An entry for each shape and type, the most costly first."""
        found: dict[tuple[object, ...], Entry] = {}
        for entry in self:
            key = entry.operation, entry.shape, entry.types, entry.device
            found[key] = entry.after(found[key]) if key in found else entry
        return sorted(found.values(), key=lambda group: -group.seconds)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the groups under the roofline, saves that to `path` if given, and returns the
        Matplotlib figure. Needs the `plot` extra."""
        return roofline_plot(self.groups(), path)

    def __rich__(self) -> RenderableType:
        groups = self.groups()
        total = sum(group.seconds for group in groups)

        def row(x: Entry) -> list[object]:
            times = text.duration(x.seconds), text.duration(x.seconds / x.calls)
            return [x.operation, x.shape, x.types, x.calls, *times, x.bound, f"{x.share:.0%}"]

        title = f"{len(self)} call{'s' * (len(self) != 1)}, {text.duration(total)} in kernels"
        columns = "call,shape,types,>calls,>time,>each,bound,>of roofline"
        return text.table(title, columns, map(row, groups))


def _analysis(call: Call | Sweep) -> Analysis:
    return analyse_sweep(call) if isinstance(call, Sweep) else analyse(call.request, call.threads)


def _kept_bytes(call: Call) -> int:
    """Of what a model holds between calls: weights, or attention's keys and values."""
    _, b, _, *inputs = call.statement.traffic
    return b + (inputs[0] if call.statement.problem.attention else 0)


def profile() -> Profile:
    """`with tilemul.profile() as calls:` records an entry for each call made inside."""
    return Profile()
