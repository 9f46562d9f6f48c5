"""Runs the benchmark for docs/performance.md, prints its tables, and draws the README's chart.

    python tests/support/figures.py FOLDER [SUITE ...]

Each suite runs on the CPU as it is, and then with all beyond AVX2 hidden from every library, which
needs Linux and a C compiler. Results are kept in the folder, and those already there are not run
again. llama.cpp is built for one instruction set, so put its AVX2 build in FOLDER/avx2-packages.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tilemul.bench.gains import label, mean_by_class
from tilemul.bench.suites import SUITES
from tilemul.report.plot import gains_chart

DRAW = 2027  # take a new one for each release, so that no shape has been tuned to
COLUMNS = "native", "avx2"
CHARTED = (
    *("Matrix products, float32", "Matrix products, bfloat16", "Matrix products, int8"),
    *("Top-k search, float32", "Top-k search, int8"),
    *(f"{x}, {y}" for x in ("PyTorch models", "ONNX files") for y in ("float32", "int8")),
    *(f"{x}, {y}" for x in ("Reading a prompt", "Writing tokens") for y in ("int8", "int4")),
    *("Transcribing speech, float32", "Transcribing speech, int8"),
)


def only_avx2(folder):
    library, source = folder / "only_avx2.so", Path(__file__).with_name("only_avx2.c")
    subprocess.check_call(["cc", "-O2", "-shared", "-fPIC", source, "-o", library])
    return {"LD_PRELOAD": library, "TILEMUL_ISA": "avx2", "PYTHONPATH": folder / "avx2-packages"}


def run(folder, suite, column):
    if not (path := folder / f"{suite}-{column}.json").exists():
        command = "bench", "--suite", suite, "--draw", str(DRAW), "--turns", "2", "--json"
        if suite == "models":  # where torch.compile would take longer than all the others together
            peers = SUITES[suite].contenders.keys() - {"tilemul", "torch-compile"}
            command += "--peers", ",".join(peers)
        settings = os.environ | (only_avx2(folder) if column == "avx2" else {})
        output = subprocess.check_output([sys.executable, "-m", "tilemul", *command], env=settings)
        path.write_bytes(output)


def works(result):
    """Each row of the table that a result counts in, with the name that tilemul raced under."""
    suite, dtype = result["suite"], result["type"]
    if suite == "models":
        return {f"PyTorch models, {dtype}": "tilemul", f"ONNX files, {dtype}": "tilemul-onnx"}
    if suite == "decoders":
        work = "Reading a prompt" if "prompt" in result["case"] else "Writing tokens"
        work += " for a batch" * ("at once" in result["case"])  # which llama.cpp does not run here
        return {f"{work}, {dtype}": "tilemul"}
    return {label(suite, dtype): "tilemul"}


def ratios(folder, column):
    """For each row of the table, its cases' classes, ratios and results."""
    rows = {}
    for path in filter(Path.exists, (folder / f"{suite}-{column}.json" for suite in SUITES)):
        for x in json.loads(path.read_bytes())["results"]:
            for work, ours in works(x).items() if x["fastest_peer"] else ():
                ratio = x["seconds"][x["fastest_peer"]] / x["seconds"][ours]
                rows.setdefault(work, []).append((x["class"], ratio, x))
    return rows


def mean(cases):
    return mean_by_class(x[:2] for x in cases)


def cell(cases):
    return f"{mean(cases):.2f} ({min(x[1] for x in cases):.2f})"


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    for suite in sys.argv[2:] or [*SUITES, "limits"]:
        for column in COLUMNS:
            run(folder, suite, column)
    columns = [ratios(folder, column) for column in COLUMNS]
    for work in columns[0]:
        print("|", work, *(f"| {cell(x[work])}" if work in x else "|" for x in columns), "|")
    for column, rows in zip(COLUMNS, columns, strict=True):
        for work, cases in rows.items():
            for _, ratio, x in (case for case in cases if case[1] < 0.9):
                print(f"{column}: {work}: {x['case']}: {ratio:.2f} of {x['fastest_peer']}")
    if bars := [(work, mean(columns[0][work])) for work in CHARTED if work in columns[0]]:
        about = json.loads(next(folder.glob("*-native.json")).read_bytes())
        gains_chart(bars, f"{about['device']}, {about['threads']} threads", folder / "gains.png")
