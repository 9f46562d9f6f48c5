"""The table of what became of a model's weights, whichever front end read the model."""

from rich.console import RenderableType

from . import text


class Coverage(text.Shown):
    part: str  # what the model is made of
    runner: str  # of its fallbacks
    swapped: dict[str, str]
    left: dict[str, str]
    fallbacks: dict[str, int]
    covered: float

    def __rich__(self) -> RenderableType:
        rows = [(name, format, "") for name, format in self.swapped.items()]
        rows += [(name, "left alone", reason) for name, reason in self.left.items()]
        rows += [
            (name, "fallback", f"{self.runner} runs {n}") for name, n in self.fallbacks.items()
        ]
        counts = f"{len(self.swapped)} swapped, {len(self.left)} left alone"
        return text.table(f"{counts}: {self.covered:.1%} covered", f"{self.part},weights,why", rows)
