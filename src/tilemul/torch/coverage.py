"""`summary`: what became of each of a model's parameters."""

from typing import Any

from torch import nn

from ..report.coverage import Coverage
from .compiling import fallbacks_of
from .layers import Swapped, format_of, kind_of, weight_names
from .survey import Survey


def was_skipped(module: Any) -> bool:
    return "skipped_by_tilemul" in vars(module) and not format_of(module)


def _held_names(module: Any) -> list[str]:
    return ["bias", *(x + end for x in weight_names(module) for end in ("", "_bias"))]


class Summary(Coverage):
    """Each module that has parameters is in `swapped`, with its format, or in `left`, with the
    reason. `covered` is the share of the parameters' values that are the swapped modules'.
    `fallbacks` counts the operators that PyTorch still runs in the graphs captured so far."""

    part, runner = "module", "PyTorch"

    def __init__(self, model: nn.Module) -> None:
        survey = Survey(model, [x for x in model.modules() if was_skipped(x)])
        self.swapped: dict[str, str] = {}
        self.left: dict[str, str] = {}
        held = set()
        for name, module in survey.modules.items():
            if format := format_of(module):
                self.swapped[name] = format
                held |= {id(module._parameters.get(x)) for x in _held_names(module)}
            elif kind_of(type(module)):
                was_swapped = isinstance(module, Swapped)
                usual = "its weight was replaced or shared" if was_swapped else "not accelerated"
                self.left[name] = survey.reasons.get(name, usual)
            elif id(module._parameters.get("weight")) in survey.tables:
                self.left[name] = "an embedding is packed only if weights names it"
            elif any(x is not None for x in module._parameters.values()):
                self.left[name] = f"tilemul has no {type(module).__name__}"
        self.fallbacks: dict[str, int] = dict(fallbacks_of(model))
        sizes = {id(x): x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x)}
        self.covered: float = sum(sizes.get(x, 0) for x in held) / max(1, sum(sizes.values()))


def summary(model: Any) -> Summary:
    """Which modules were swapped and which were not. It prints as a table."""
    return Summary(model)
