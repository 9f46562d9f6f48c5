"""`tilemul pack`."""

from functools import partial
from pathlib import Path

from ..files.checkpoints import Outcome, Recipe, quantise
from ..report import text
from .output import progress, show, show_json


def pack(source: Path, target: Path, recipe: Recipe, as_json: bool) -> None:
    bar, format = partial(progress, "Packing"), recipe.format
    if (source / "config.json").is_file() and not (
        target.suffix == ".safetensors" or target.is_file()
    ):
        from ..transformers import folders

        outcomes = folders.quantise(source, target, recipe, bar)
        after = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    else:
        outcomes, after = quantise(source, target, recipe, bar), target.stat().st_size
    before = sum(x.bytes_before for x in outcomes)
    if as_json:
        totals = {"bytes_before": before, "bytes_after": after}
        tensors = [x._asdict() for x in outcomes]
        show_json({"output": str(target), "format": format, **totals, "tensors": tensors})
        return

    # Vectors are many, small and never packed, so they are only counted.
    listed = [x for x in outcomes if len(x.shape) > 1]
    packed = [x for x in listed if x.format]
    summary: dict[str, object] = {
        "tensors": f"{len(packed)} packed as {format}, {len(outcomes) - len(packed)} kept",
        "size": f"{text.size(before)} to {text.size(after)}",
    }
    if worst := max(packed, key=lambda x: x.error, default=None):
        summary["worst error"] = f"{worst.error:.4f}, in {worst.name}"
    table = text.table("", f"tensor,K x N,was,>size,>as {format},>error", map(_row, listed))
    show(table, text.facts(f"Wrote {target}", summary))


def _row(x: Outcome) -> list[str]:
    after = [text.size(x.bytes_after), f"{x.error:.4f}"] if x.format else ["kept", ""]
    return [x.name, " x ".join(map(str, x.shape)), x.source, text.size(x.bytes_before), *after]
