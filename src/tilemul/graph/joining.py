"""Passes over neighbouring launches, once their programs are known."""

from typing import Any, NamedTuple

from ..core.formula import Sweep
from ..cpu.runtime.merging import merged
from ..cpu.runtime.program import Binding, Step, constant, workspace
from ..cpu.runtime.scheduler import MAX_ARGUMENTS
from ..cpu.target.isa import Isa
from .lowering import Launch, Tensor
from .memory import Buffer
from .programs import Planned, quantising, reading

_A, _RESULT = 0, 2  # among a product's tensors


class Part(NamedTuple):
    """A launch, with its section's binding for each of its own slots."""

    job: Any
    tensors: tuple[Tensor, ...]
    planned: Planned
    bindings: list[Binding]

    @property
    def steps(self) -> list[Step]:
        indices, starts = zip(constant(0), workspace(), *self.bindings, strict=True)
        return [
            Step(x.task, x.record, [(indices[i], starts[i] + at) for i, at in x.arguments], *x[3:])
            for x in self.planned.program.steps
        ]


def hand_over_quantised(isa: Isa, threads: int, launches: list[Launch]) -> dict[int, Planned]:
    """A norm quantises its result once, for the int8 products that come straight after it. Gives
    the programs of those launches, by their places."""
    found: dict[int, Planned] = {}
    producer, format = -1, None  # while the workspace holds, or could hold, its result
    for i, (job, tensors) in enumerate(launches):
        follows = producer >= 0 and tensors[_A] == launches[producer].tensors[0]
        if follows and (reader := reading(isa, threads, job)):
            if not format and (
                writer := quantising(isa, threads, launches[producer].job, reader.format)
            ):
                found[producer], format = Planned(writer), reader.format
            if format == reader.format:
                found[i] = reader
                continue
        producer, format = i if isinstance(job, Sweep) else -1, None
    return found


def merge_products(parts: list[Part]) -> list[Step]:
    """Like products of one input, as Q, K and V are, become one step. Their weights stay apart."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and _can_merge([*runs[-1], part]):
            runs[-1].append(part)
        else:
            runs.append([part])
    steps: list[Step] = []
    for run in runs:
        steps += [merged([x.steps[0] for x in run])] if run[1:] else run[0].steps
    return steps


def _can_merge(run: list[Part]) -> bool:
    first, last = run[0], run[-1]
    program = first.planned.program
    if last.planned.program is not program or isinstance(first.job, Sweep):
        return False
    if last.tensors[_A] != first.tensors[_A] or program.workspace or program.steps[1:]:
        return False
    # Other inputs in the arena could end, and so lend their place to a result, part of the way.
    results = [part.tensors[_RESULT].home for part in run]
    others = [x.home for part in run for x in (part.tensors[1], *part.tensors[_RESULT + 1 :])]
    are_apart = not any(type(x) is Buffer or x in results for x in others)
    return are_apart and len(run) * len(program.steps[0].arguments) <= MAX_ARGUMENTS
