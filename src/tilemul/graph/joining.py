"""Passes over neighbouring launches, once their programs are known."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.formula import Sweep
from ..cpu.quant.handover import Quantised
from ..cpu.runtime.merging import merged
from ..cpu.runtime.program import Binding, Program, Step, workspace
from ..cpu.runtime.scheduler import FIRST_SLOT, MAX_ARGUMENTS
from .lowering import Tensor
from .programs import Planned

_A, _RESULT = 0, 2  # among a product's tensors


class Part(NamedTuple):
    """A launch, with the whole program's binding for each of its own slots."""

    job: Any
    tensors: tuple[Tensor, ...]
    planned: Planned
    bindings: list[Binding]

    @property
    def steps(self) -> list[Step]:
        def bound(index: int, offset: int) -> Binding:
            index, start = self.bindings[index - FIRST_SLOT] if index >= FIRST_SLOT else (index, 0)
            return index, start + offset

        return [
            Step(step.task, step.record, [bound(*x) for x in step.arguments], *step[3:])
            for step in self.planned.program.steps
        ]


def hand_over_quantised(
    parts: list[Part], quantising: Callable[[Sweep, Quantised], Program | None]
) -> list[Part]:
    """A norm quantises its result once, for the int8 products that come straight after it."""
    joined: list[Part] = []
    producer, format = -1, None  # while the workspace holds, or could hold, its result
    for part in parts:
        job, tensors, (_, rows, quantised), bindings = part
        if quantised and producer >= 0 and tensors[_A] == (made := joined[producer]).tensors[0]:
            if not format and (writer := quantising(made.job, quantised[1])):
                joined[producer], format = made._replace(planned=Planned(writer)), quantised[1]
            if format == quantised[1]:
                reader = Planned(quantised[0], rows)
                joined.append(Part(job, tensors, reader, [workspace(), *bindings[1:]]))
                continue
        producer, format = len(joined) if isinstance(job, Sweep) else -1, None
        joined.append(part)
    return joined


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
    are_apart = all(x is None or (type(x) is int and x not in results) for x in others)
    return are_apart and len(run) * len(program.steps[0].arguments) <= MAX_ARGUMENTS
