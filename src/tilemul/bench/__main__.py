"""Races tilemul against each installed peer, and prints its ratio to the fastest on each case."""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table

from ..core.dtypes import DTYPES
from ..cpu import isa, peak
from ..cpu.runtime import get_num_threads
from . import cases
from .contenders import CONTENDERS
from .race import Result, race
from .startup import first_call_seconds

_GROUPS = list(dict.fromkeys(case.group for case in cases.STANDARD))


def main() -> None:
    installed = [name for name, (module, _) in CONTENDERS.items() if find_spec(module)]
    parser = argparse.ArgumentParser("python -m tilemul.bench", description=__doc__)
    parser.add_argument("--types", nargs="+", choices=cases.TYPES, default=cases.TYPES)
    parser.add_argument("--classes", nargs="+", choices=_GROUPS, default=_GROUPS)
    parser.add_argument("--peers", nargs="*", choices=installed[1:], default=installed[1:])
    parser.add_argument("--turns", type=int, default=3, help="how often each contender is timed")
    parser.add_argument("--draw", type=int, metavar="SEED", help="use freshly drawn shapes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time there")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")

    console, threads = Console(width=110), get_num_threads()
    shapes = cases.STANDARD if options.draw is None else cases.drawn(options.draw)
    console.print(f"{isa.host().name}, {threads} threads; ratios above 1 are tilemul's")
    results: dict[str, list[Result]] = {}
    for dtype in options.types:
        chosen = [x._replace(dtype=dtype) for x in shapes if x.group in options.classes]
        before = peak.operations_a_second(DTYPES[dtype])
        with console.status(dtype, refresh_per_second=1):
            results[dtype] = list(race(chosen, ["tilemul", *options.peers], threads, options.turns))
        rate = max(before, peak.operations_a_second(DTYPES[dtype]))
        console.print(_cases_table(dtype, results[dtype], rate))
    console.print(_summary_table(results))
    first = first_call_seconds()
    console.print(
        f"Import and first call: {first['cold'] * 1e3:.0f} ms with an empty kernel cache, "
        f"{first['warm'] * 1e3:.0f} ms with a warm one"
    )
    if options.json:
        rows = [
            {**result.case._asdict(), "seconds": result.seconds, "absent": result.absent}
            for by_type in results.values()
            for result in by_type
        ]
        options.json.write_text(json.dumps({"first_call_seconds": first, "cases": rows}, indent=1))


def _cases_table(dtype: str, results: list[Result], rate: float) -> Table:
    columns = "class", "M x K x N", "tilemul us", "of peak", "fastest peer", "peer us", "ratio"
    title = f"{dtype}: measured peak {rate / 1e9:.0f} GOP/s"
    table = Table(*columns, "wrong", title=title, box=box.MARKDOWN)
    for result in results:
        ours, peer = result.seconds["tilemul"], result.fastest_peer
        table.add_row(
            *(result.case.group, str(result.case), f"{ours * 1e6:.1f}"),
            f"{result.case.operations / ours / rate:.0%}",
            *(
                (peer, f"{result.seconds[peer] * 1e6:.1f}", f"{result.ratio:.2f}")
                if peer
                else [""] * 3
            ),
            " ".join(name for name, why in result.absent.items() if why == "wrong"),
        )
    return table


def _summary_table(results: dict[str, list[Result]]) -> Table:
    """Geometric means. Each class weighs the same, however many cases it has."""
    table = Table("type", *_GROUPS, "all", "worst", title="Ratio by class", box=box.MARKDOWN)
    for dtype, by_type in results.items():
        ratios = [[r.ratio for r in by_type if r.case.group == g and r.ratio] for g in _GROUPS]
        if means := [geometric_mean(group) for group in ratios if group]:
            cells = [f"{geometric_mean(group):.2f}" if group else "" for group in ratios]
            worst = min(ratio for group in ratios for ratio in group)
            table.add_row(dtype, *cells, f"{geometric_mean(means):.2f}", f"{worst:.2f}")
    return table


if __name__ == "__main__":
    main()
