"""`tilemul bench`."""

import math
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from rich.console import RenderableType

from ..bench import cases, engines, limits
from ..bench.gains import gains, mean_ratio
from ..bench.race import Result, race
from ..bench.suites import GPU_SUITES, SUITES, Heat, heats, installed, own_shapes
from ..core.extras import require
from ..cpu import describe
from ..cpu.runtime import pool
from ..cuda import discovery
from ..files.checkpoints import check_parent
from ..report import text
from ..report.plot import gains_chart, roofline_plot
from .output import progress, show, show_json

_MOST_ELEMENTS = 1 << 30  # in one tensor; each contender's process holds all three


class Choice(NamedTuple):
    shapes: list[str]
    layer: bool
    suites: list[str]
    types: list[str]
    classes: list[str]
    peers: list[str]
    seed: int | None
    sizes: list[str]
    feed: Path | None


def bench(choice: Choice, turns: int, plot: Path | None, chart: Path | None, as_json: bool) -> None:
    if any(word.lower().endswith(".onnx") for word in choice.shapes):
        return _bench_file(choice, turns, plot or chart, as_json)
    if choice.sizes or choice.feed:
        raise ValueError("--sizes and --feed are for an .onnx file")
    names = [*SUITES, "limits"] if choice.suites == ["all"] else choice.suites
    chosen = _heats(choice, names)
    for option, path in (("--plot", plot), ("--chart", chart)):
        if path:
            _check_picture(option, path)
    if chart and all(len(heat.contenders) < 2 for heat in chosen):
        raise ValueError("--chart compares tilemul with its peers, and this race has none")
    core, results = describe.tensor_core(), list[tuple[Heat, list[Result]]]()
    about = f"{core.name}, {core.architecture}, {pool.get_num_threads()} threads"
    if not as_json:
        show(text.plain(f"{about}. A ratio above 1 is tilemul's win."))
    for heat in chosen:
        results.append((heat, []))
        with progress(f"{heat.suite}, {heat.dtype}", len(heat.cases)) as advance:
            for result in race(heat.cases, heat.contenders, pool.get_num_threads(), turns):
                results[-1][1].append(result)
                advance()
        if not as_json:
            show(_cases(*results[-1]))

    narrowed = choice.suites == ["all"] and (choice.types or choice.classes)
    tables = limits.tables() if "limits" in names and not narrowed else []
    if as_json:
        rows = [_as_dict(heat, result) for heat, each in results for result in each]
        extra = {
            title: [dict(zip(heads.split(","), x, strict=True)) for x in xs]
            for title, heads, xs in tables
        }
        show_json(
            {"device": core.name, "threads": pool.get_num_threads(), "results": rows, **extra}
        )
    else:
        show(*_summaries(results) if names else (), *(text.table(*table) for table in tables))
    if plot:
        flat = [result for _, each in results for result in each]
        peers = [x.seconds[x.fastest_peer] if x.fastest_peer else None for x in flat]
        roofline_plot([x.entry for x in flat], plot, peers)
    if chart:
        if not (bars := gains(results)):
            raise ValueError("--chart has nothing to draw, since no peer could run these cases")
        devices = [
            x.entry.device for heat, each in results for x in each if heat.suite in GPU_SUITES
        ]
        gains_chart(bars, "; ".join(dict.fromkeys([about, *devices])), chart)


def _bench_file(choice: Choice, turns: int, picture: Path | None, as_json: bool) -> None:
    shapes, *others, peers, seed, sizes, feed = choice
    if shapes[1:] or any(others) or picture or seed is not None:
        raise ValueError("an .onnx file is raced alone, with --sizes, --feed, --peers or --turns")
    if unsound := [x for x in sizes if not re.fullmatch(r".+=0*[1-9]\d{0,8}", x, re.ASCII)]:
        raise ValueError(f"--sizes has {unsound[0]!r}; write NAME=SIZE, such as batch=8")
    known = installed(engines.CONTENDERS)
    if unknown := [name for name in peers if name not in ("none", *known)]:
        raise ValueError(f"--peers has {unknown[0]!r}; use none, {', '.join(known[1:])}")
    racing = {x: engines.CONTENDERS[x] for x in known if x in ("tilemul", *(peers or known))}
    lengths = {name: int(size) for name, _, size in (x.rpartition("=") for x in sizes)}
    with progress(Path(shapes[0]).name, 1):
        case = engines.File.of(Path(shapes[0]), lengths, feed)
        (result,) = race([case], racing, pool.get_num_threads(), turns)
    if as_json:
        errors = {name: x if x < math.inf else None for name, x in result.errors.items()}
        found = {"seconds": result.seconds, "errors": errors, "absent": result.absent}
        return show_json({"case": str(case), "threads": pool.get_num_threads(), **found})
    rows: list[list[str]] = [[name, why] for name, why in result.absent.items()]
    for name, seconds in reversed(result.seconds.items()):
        error = f"{result.errors[name]:.0e}" if case.expected else "unknown"
        rows.insert(
            0, [name, text.duration(seconds), error, f"{seconds / result.seconds['tilemul']:.2f}"]
        )
    about = f"{case}, on {pool.get_num_threads()} threads. Errors are against ONNX's reference."
    show(text.plain(about), text.table("", "engine,>time,>error,>time over tilemul's", rows))


def _heats(choice: Choice, names: list[str]) -> list[Heat]:
    known = SUITES | GPU_SUITES
    if unknown := [name for name in names if name not in (*known, "limits")]:
        raise ValueError(f"--suite has {unknown[0]!r}; use {', '.join(known)}, limits or all")
    if GPU_SUITES.keys() & set(names) and not discovery.gpus():
        raise ValueError("that suite needs a GPU and the 'cuda' extra, and none was found")
    if names and choice.shapes:
        raise ValueError("give either shapes or --suite, not both")
    suites, types = {name: known[name] for name in names if name in known}, choice.types
    if not names:
        words = choice.shapes
        if all(word.isdecimal() for word in words):  # M K N, as `explain` takes them
            words = ["x".join(words)] if words else []
        own = [_case(word, "layer" if choice.layer else "yours") for word in words]
        suites, types = own_shapes(own or cases.QUICK), types or ["float32"]
        if not own:
            suites["weights"] = SUITES["weights"]
    found = list(heats(suites, types, choice.classes, choice.peers or None, choice.seed))
    if suites and not found:
        raise ValueError("no case has both one of those --types and one of those --classes")
    return found


def _case(word: str, group: str) -> cases.Case:
    if not re.fullmatch(r"0*[1-9]\d*([x,]0*[1-9]\d*){2,3}", word.lower(), re.ASCII):
        raise ValueError(f"{word!r} is not a shape; write MxKxN, such as 128x768x3072")
    batch, m, k, n = [1, *map(int, re.findall(r"\d+", word))][-4:]
    if batch * max(m * k, k * n, m * n) > _MOST_ELEMENTS:
        raise ValueError(f"{word} is too large to race: a tensor may have 2^30 elements")
    return cases.Case(group, m, k, n, batch)


def _check_picture(option: str, path: Path) -> None:
    """Before the race, so that no long run is lost."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{option} is {str(path)!r}; end it in .png, .svg or .pdf")
    check_parent(path)
    require("matplotlib", "plot")


def _as_dict(heat: Heat, result: Result) -> dict[str, Any]:
    case = {"suite": heat.suite, "type": heat.dtype, "class": result.case.group}
    return {
        **case,
        **{"case": str(result.case), "seconds": result.seconds, "errors": result.errors},
        **{"absent": result.absent, "fastest_peer": result.fastest_peer, "ratio": result.ratio},
        **{"share": result.entry.share, "bound": result.entry.bound},
    }


def _cases(heat: Heat, results: list[Result]) -> RenderableType:
    def row(result: Result) -> list[object]:
        case, seconds, errors, _, entry = result
        cells: list[object] = [case.group, case, text.duration(entry.seconds)]
        cells += [f"{entry.share:.0%}", f"{errors['tilemul']:.0e}"]
        if peer := result.fastest_peer:
            cells += [
                peer,
                text.duration(seconds[peer]),
                f"{errors[peer]:.0e}",
                f"{result.ratio:.2f}",
            ]
            if "tilemul-onnx" in seconds:
                cells.append(f"{seconds[peer] / seconds['tilemul-onnx']:.2f}")
        return cells

    columns = "class,case,>time,>of roofline,>error,fastest peer,>its time,>its error,>ratio"
    columns += ",>from ONNX" * ("tilemul-onnx" in heat.contenders)
    table = text.table(f"{heat.suite}, {heat.dtype}", columns, map(row, results))
    if wrong := {name for x in results for name, why in x.absent.items() if why == "wrong"}:
        table.caption = text.plain(
            f"Left out where its result was wrong: {', '.join(sorted(wrong))}"
        )
        table.caption_justify = "left"
    return table


def _against(peer: str, results: list[Result]) -> str:
    ratios = [x.seconds[peer] / x.seconds["tilemul"] for x in results if peer in x.seconds]
    return f"{geometric_mean(ratios):.2f}" if ratios else ""


def _summaries(results: list[tuple[Heat, list[Result]]]) -> list[RenderableType]:
    tables: list[RenderableType] = []
    for suite in dict.fromkeys(heat.suite for heat, _ in results):
        mine = [(heat, each) for heat, each in results if heat.suite == suite]
        groups, rows = list(dict.fromkeys(case.group for case in mine[0][0].cases)), []
        for heat, each in mine:
            ratios = [[x.ratio for x in each if x.case.group == g and x.ratio] for g in groups]
            if mean := mean_ratio(each):
                cells = [f"{geometric_mean(group):.2f}" if group else "" for group in ratios]
                worst = min(ratio for group in ratios for ratio in group)
                rows.append([heat.dtype, *cells, f"{mean:.2f}", f"{worst:.2f}"])
        if rows:
            columns = ",>".join(["type", *groups, "all", "worst"])
            tables.append(text.table(f"{suite}: ratio by class", columns, rows))
            peers = [name for name in mine[0][0].contenders if name != "tilemul"]
            rows = [[heat.dtype, *(_against(peer, each) for peer in peers)] for heat, each in mine]
            tables.append(text.table(f"{suite}: ratio by peer", ",>".join(["type", *peers]), rows))
    return tables
