"""A scan: a small graph that runs once for each place in a sequence, as a recurrent layer does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..core.counting import round_up
from ..cpu.runtime.program import Binding, Program, constant, workspace
from ..cpu.runtime.repeating import Moving, repeated
from ..cpu.runtime.scheduler import FIRST_SLOT
from ..cpu.target.caches import CACHE_LINE
from . import nodes
from .executable import Executable, Lowered
from .lowering import Scan, Tensor
from .memory import Buffer
from .nodes import Node

_SHARED_CYCLES = 100_000  # of one turn, from which threads gain by sharing each of its steps


def scan(
    turn: Callable[..., list[Node]], starts: Sequence[Node], lanes: Sequence[Sequence[Node]]
) -> Node:
    """The states before and after every turn, as (states, lanes, 1 + turns, rows, width).

    Each start is (lanes, rows, width), and lanes know nothing of each other. `turn` takes a lane's
    states and then its inputs, and gives the next states. Of an input with three axes, as the first
    is, it gets one matrix in each turn. Only the turns and the rows may be symbolic.
    """
    (count, *matrix), turns = starts[0].shape, lanes[0][0].shape[0]
    given = [nodes.given(x.shape[-2:], x.dtype) for x in (*starts, *lanes[0])]
    inputs = (
        *(nodes.reshape(x, (1, count, 1, *matrix)) for x in starts),
        *sum(map(tuple, lanes), ()),
    )
    shape = len(starts), count, 1 + turns, *matrix
    return Node("scan", inputs, shape, starts[0].dtype, Executable(given, turn(*given)))


def lowered_turn(job: Scan, lane: int) -> Lowered:
    layouts, given = job.layouts[lane], len(job.body.inputs)
    body: Executable = job.body
    return body.lowered(lambda _: layouts[0].shape[0], layouts[:given], layouts[given:])


def plan(job: Scan, threads: int, planned: Callable[[Any, int], Any]) -> Program:
    """`planned` plans a launch for so many threads."""
    size = 0

    def moving(lane: int, threads: int) -> Iterator[Moving]:
        """The lane's own arena, and its steps' workspace, lie in the workspace."""
        nonlocal size
        turn, arena, paces = lowered_turn(job, lane), size, job.paces[lane]
        size = start = arena + round_up(turn.arena, CACHE_LINE)

        def bound(x: Tensor) -> tuple[Binding, int]:
            if isinstance(x.home, Buffer):
                return workspace(arena + x.home.offset + x.offset), 0
            if not isinstance(x.home, int):
                return constant(x.offset if x.home is None else x.home.value), 0
            return (FIRST_SLOT + lane * len(paces) + x.home, x.offset), paces[x.home]

        for inner, tensors in turn.launches:
            program, rows, *_ = planned(inner, threads)
            size = max(size, start + round_up(program.workspace, CACHE_LINE))
            places = [(constant(0), 0), (workspace(start), 0), *map(bound, tensors)]
            places += [(constant(x), 0) for x in rows]
            for step in program.steps:
                arguments = [(places[i][0][0], places[i][0][1] + at) for i, at in step.arguments]
                moves = [places[i][1] for i, _ in step.arguments]
                yield Moving(step._replace(arguments=arguments), moves)

    lanes = [list(moving(i, 1)) for i in range(len(job.layouts))]
    if threads <= len(lanes) or sum(x.step.cycles for x in lanes[0]) < _SHARED_CYCLES:
        return Program([repeated(lanes, job.turns, threads)], size)
    size = 0
    lanes = [list(moving(i, threads)) for i in range(len(lanes))]
    return Program([x.at(i) for lane in lanes for i in range(job.turns) for x in lane], size)
