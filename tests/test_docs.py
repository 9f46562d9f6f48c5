"""What the docs tell a user to run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def output_of(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/weights.md"])
def test_every_snippet_runs(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert snippets
    exec("\n".join(snippets), {})


def test_the_demonstration():
    assert "error against float64" in output_of("examples/fused_layer.py")


def test_the_benchmark():
    options = "--types", "int8", "--classes", "tiny", "--peers", "numpy", "--extras", "startup"
    printed = output_of("-m", "tilemul.bench", *options)
    assert re.search(r"\| tiny +\| 4x4x4 .*\| numpy ", printed)
    assert "Import and first call" in printed
