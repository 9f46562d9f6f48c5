"""Figures that are held against the hardware or against NumPy, not against a field of peers."""

import random
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..cpu.peak import limits as peak
from ..ops.matmul import matmul
from ..report.explain import explain
from ..report.text import duration
from ..weights.pack import pack
from .cases import BEYOND_CACHE, STANDARD, drawn
from .overheads import figures
from .race import best_time

_SIZE = 4096
FORMATS = (None, "bfloat16", "float16", "float8_e4m3fn", "int8", "int4", "mxfp4")


def _best(*calls: Callable[[], Any], turns: int = 9) -> list[float]:
    runs = [[timeit.timeit(call, number=1) for call in calls] for _ in range(turns)]
    return list(map(min, zip(*runs, strict=True)))


def streaming() -> Iterator[tuple[str, ...]]:
    """For each format and precision: packing's speed, one row's share of the bandwidth measured in
    the same turns, and what four rows cost against one."""
    rng = np.random.default_rng(0)
    b = rng.standard_normal((_SIZE, _SIZE), np.float32)
    a = rng.standard_normal((4, _SIZE), np.float32)
    read = peak.memory_reader(2 * BEYOND_CACHE)
    for format in FORMATS:
        (packing,) = _best(partial(pack, b, format), turns=3)
        copies = [pack(b, format) for _ in range(2 * BEYOND_CACHE // pack(b, format).nbytes)]
        for precision in (None, "int8")[: 1 + (format in FORMATS[4:])]:

            def run(rows: Any, copies: Any = copies, precision: Any = precision) -> None:
                for weights in copies:
                    matmul(rows, weights, precision=precision)

            memory, one, four = _best(read, partial(run, a[:1]), partial(run, a))
            rate, limit = len(copies) * copies[0].nbytes / one, 2 * BEYOND_CACHE / memory
            yield (
                *(format or "float32", precision or "", f"{b.nbytes / packing / 1e6:.0f}"),
                *(f"{rate / 1e9:.1f}", f"{rate / limit:.0%}", f"{four / one:.2f}"),
            )


def wide_integers() -> Iterator[tuple[str, ...]]:
    """1,000 x 1,000 products, in milliseconds, beside NumPy's."""
    for dtype in ("int16", "int32", "int64"):
        x = np.random.default_rng(0).integers(-100, 100, (1000, 1000)).astype(dtype)
        (ours,), (theirs,) = _best(partial(matmul, x, x)), _best(partial(np.matmul, x, x), turns=2)
        yield dtype, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.0f}"


def forecasts() -> Iterator[tuple[str, ...]]:
    """How far off `explain`'s time is for products of drawn shapes: the median, and the 90th
    percentile."""
    rng = random.Random(0)
    for dtype in ("float32", "bfloat16", "int8"):
        errors = []
        for case in STANDARD * 2:  # two draws of each
            a, b, _ = drawn(case._replace(dtype=dtype), rng).data()
            matmul(a, b)  # which may compile
            errors.append(abs(explain(a, b).seconds / best_time(partial(matmul, a, b)) - 1))
        yield dtype, *(f"{x:.0%}" for x in np.percentile(errors, [50, 90]))


def tables() -> list[tuple[str, str, Sequence[tuple[str, ...]]]]:
    """Each one's title, columns and rows."""
    overheads = [(what, duration(seconds)) for what, seconds in figures()]
    columns = "format,precision,packing MB/s,1 row GB/s,of bandwidth,4 rows over 1"
    return [
        ("Weights from memory", columns, list(streaming())),
        ("Wide integers", "type,ms,NumPy ms,ratio", list(wide_integers())),
        ("Errors of forecasts", "type,median,90th percentile", list(forecasts())),
        ("Overheads", "what,time", overheads),
    ]
