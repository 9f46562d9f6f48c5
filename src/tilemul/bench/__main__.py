"""Races tilemul against each installed peer, and prints its ratio to the fastest on each case."""

import argparse
import json
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table

from ..core.dtypes import DTYPES, INT8
from ..cpu import isa, peak
from ..cpu.runtime import get_num_threads
from . import cases, limits
from .contenders import CONTENDERS
from .race import Result, race
from .startup import first_call_seconds

_GROUPS = list(dict.fromkeys(case.group for case in (*cases.STANDARD, *cases.QUANTISED)))
_EXTRAS = ("startup", "streaming", "integers")
_console = Console(width=130)


def main() -> None:
    peers = [name for name, (module, *_) in CONTENDERS.items() if find_spec(module)][1:]
    parser = argparse.ArgumentParser("python -m tilemul.bench", description=__doc__)
    parser.add_argument("--types", nargs="*", choices=cases.TYPES, default=cases.TYPES)
    parser.add_argument("--classes", nargs="+", choices=_GROUPS, default=_GROUPS)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--extras", nargs="*", choices=_EXTRAS, default=_EXTRAS)
    parser.add_argument("--turns", type=int, default=3, help="how often each contender is timed")
    parser.add_argument("--draw", type=int, metavar="SEED", help="use freshly drawn shapes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the races there")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")

    threads = get_num_threads()
    _console.print(f"{isa.host().name}, {threads} threads; a ratio above 1 is tilemul's win")
    results: dict[str, list[Result]] = {}
    for dtype in options.types:
        chosen = [x for x in cases.for_type(dtype, options.draw) if x.group in options.classes]
        before = peak.operations_a_second(DTYPES.get(dtype, INT8))
        with _console.status(dtype, refresh_per_second=1):
            results[dtype] = list(race(chosen, ["tilemul", *options.peers], threads, options.turns))
        _show_cases(
            dtype, results[dtype], max(before, peak.operations_a_second(DTYPES.get(dtype, INT8)))
        )
    for kind in (cases.STANDARD, cases.QUANTISED):
        _show_summary(results, list(dict.fromkeys(case.group for case in kind)))
    _show_extras(options.extras)
    if options.json:
        rows = [
            {**r._asdict(), "case": r.case._asdict()} for each in results.values() for r in each
        ]
        options.json.write_text(json.dumps(rows, indent=1))


def _show(title: str, columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*columns, title=title, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    if table.row_count:
        _console.print(table)


def _show_cases(dtype: str, results: list[Result], rate: float) -> None:
    def row(result: Result) -> list[str]:
        case, seconds, errors, absent = result
        ours, peer = seconds["tilemul"], result.fastest_peer
        cells = [case.group, str(case), f"{ours * 1e6:.1f}", f"{errors['tilemul']:.1e}"]
        cells.append(f"{case.operations / ours / rate:.0%}")
        if peer:
            cells += [
                peer,
                f"{seconds[peer] * 1e6:.1f}",
                f"{errors[peer]:.1e}",
                f"{result.ratio:.2f}",
            ]
            cells.append(" ".join(name for name, why in absent.items() if why == "wrong"))
        return cells

    columns = "class,M x K x N,us,error,of peak,fastest peer,its us,its error,ratio,wrong"
    _show(f"{dtype}: measured peak {rate / 1e9:.0f} GOP/s", columns.split(","), map(row, results))


def _show_summary(results: dict[str, list[Result]], groups: list[str]) -> None:
    """Geometric means. Each class weighs the same, however many cases it has."""
    rows = []
    for dtype, by_type in results.items():
        ratios = [[r.ratio for r in by_type if r.case.group == g and r.ratio] for g in groups]
        if means := [geometric_mean(group) for group in ratios if group]:
            cells = [f"{geometric_mean(group):.2f}" if group else "" for group in ratios]
            worst = min(ratio for group in ratios for ratio in group)
            rows.append([dtype, *cells, f"{geometric_mean(means):.2f}", f"{worst:.2f}"])
    _show("Ratio by class", ["type", *groups, "all", "worst"], rows)


def _show_extras(extras: list[str]) -> None:
    if "streaming" in extras:
        columns = "format,precision,packing MB/s,1 row GB/s,of bandwidth,4 rows over 1"
        _show("Weights from memory", columns.split(","), limits.streaming())
    if "integers" in extras:
        _show("Wide integers", ("type", "ms", "NumPy ms", "ratio"), limits.wide_integers())
    if "startup" in extras:
        first = first_call_seconds()
        _console.print(
            f"Import and first call: {first['cold'] * 1e3:.0f} ms with an empty kernel cache, "
            f"{first['warm'] * 1e3:.0f} ms with a warm one"
        )


if __name__ == "__main__":
    main()
