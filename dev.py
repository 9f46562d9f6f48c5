"""Sets up .venv, then runs the demonstration, the checks or the benchmark. Needs only Python.

`oldest` runs a part of the tests on the oldest releases that pyproject.toml allows, in an
environment that it then throws away.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"  # the release that tests and figures refer to
CPU_BUILDS = os.environ.get("TORCH_INDEX_URL", "https://download.pytorch.org/whl/cpu")

# What to install, and the commands to run then.
Stage = tuple[list[str], list[str]]
TASKS: dict[str, Stage] = {
    "demo": (["."], ["python examples/fused_layer.py"]),
    "minilm": ([".[examples]", TORCH], ["python examples/sentence_embeddings.py"]),
    "bench": ([".[bench]", TORCH], ["tilemul bench --suite all"]),
    "test": (
        [".[dev]", TORCH],
        ["ruff check", "ruff format --check", "mypy", "lint-imports", "pytest -q -n auto"],
    ),
}


class Environment:
    def __init__(self, folder: Path) -> None:
        self.scripts = folder / ("Scripts" if os.name == "nt" else "bin")
        if not any(self.scripts.glob("pip*")):
            venv.create(folder, with_pip=True)
        self.pip = [self.scripts / "python", "-m", "pip", "install", "--quiet"]

    def perform(self, stage: Stage, arguments: list[str]) -> int:
        """The arguments go to the last command. Gives the status of the first that fails, or 0."""
        requirements, commands = stage
        for torch in (name for name in requirements if name.startswith("torch==")):
            self.prefer_cpu_build(torch)
        lines = [[self.scripts / program, *rest] for program, *rest in map(shlex.split, commands)]
        lines[-1] += arguments
        for line in ([*self.pip, "--editable", *requirements], *lines):
            if status := subprocess.call(line, cwd=ROOT):
                return status
        return 0

    def prefer_cpu_build(self, torch: str) -> None:
        """On Linux, the ordinary one brings gigabytes of CUDA. A build that is at hand is kept."""
        if sys.platform != "linux":
            return
        remote = [["--index-url", CPU_BUILDS, "--retries=1", "--timeout=20"]] if CPU_BUILDS else []
        for source in (["--no-index"], *remote):
            line = [*self.pip, "--no-deps", *source, torch]
            if subprocess.call(line, stderr=subprocess.DEVNULL) == 0:
                return
        print(f"Found no CPU build of {torch}. The ordinary one takes about 3 GB.", flush=True)


def oldest() -> list[Stage]:
    """Triton comes second, since the oldest PyTorch would install an older one."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]

    def floors(*lists: list[str]) -> list[str]:
        return [name.replace(">=", "==") for names in lists for name in names]

    most = floors(project["dependencies"], *map(extras.get, ("formats", "dask", "plot", "torch")))
    tools = [name for name in extras["dev"] if not name.startswith("tilemul")]
    modules = ["cache", "cli", "dask", "devices", "files", "libraries", "pack", "torch", "types"]
    paths = (path for name in modules for path in sorted(ROOT.glob(f"tests/*/test_{name}*.py")))
    tests = " ".join(path.relative_to(ROOT).as_posix() for path in paths)
    stages = [([".", *most, *tools], [f"pytest -q -n auto --isas generic {tests}"])]
    if sys.platform == "linux":
        tests = (
            "tests/gpu/test_cuda_code.py tests/gpu/test_cuda.py -k 'not (Edges or Sums or packed)'"
        )
        stages.append(([".", *floors(extras["cuda"])], [f"pytest -q -n auto {tests}"]))
    return stages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "oldest"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the task's program")
    options = parser.parse_args()
    if options.task in TASKS:
        return Environment(ROOT / ".venv").perform(TASKS[options.task], options.arguments)
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder))
        return max((environment.perform(stage, options.arguments) for stage in oldest()), key=abs)


if __name__ == "__main__":
    sys.exit(main())
