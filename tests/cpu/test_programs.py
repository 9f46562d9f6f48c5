"""The threads' protocol, on programs of many small steps."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from tilemul.cpu import host
from tilemul.cpu.runtime import pool
from tilemul.cpu.runtime.program import Program, Step, constant, link, slot, workspace
from tilemul.cpu.runtime.task import CONDITION, Task
from tilemul.jit.ir import I64


class Count(NamedTuple):
    tasks: int


class AddTheStepBefore(NamedTuple):
    """Task i leaves the sum of all that the step before left, plus i."""

    def generate(self, module, isa):
        task = Task(module, Count)
        place = task.argument(1) + task.index * 8
        place.store(task.index)
        with task.function.loop(0, task.record.tasks) as i:
            place.store((place.load() + (task.argument(0) + i * 8).load()) & 0xFFFFFF)


class Raise(NamedTuple):
    def generate(self, module, isa):
        task = Task(module)
        task.report(task.argument(0).to(I64), CONDITION)


@pytest.mark.parametrize("threads", [1, 2, 5, 40])
def test_each_step_sees_all_of_the_one_before(threads):
    rng, steps, left = np.random.default_rng(threads), [], np.zeros(0, int)
    for i in range(300):
        tasks, places = int(rng.integers(1, 50)), [workspace(400 * (x % 2)) for x in (i, i + 1)]
        places[1] = slot(0) if i == 299 else places[1]
        sharing = int(rng.integers(1, threads + 1))
        steps.append(Step(AddTheStepBefore(), Count(len(left)), places, tasks, sharing, math.inf))
        left = (np.arange(tasks) + left.sum()) & 0xFFFFFF
    program = link(host.isa(), Program(steps, 800))

    def run(_):
        pool.launch(program, found := np.zeros(len(left), np.int64))
        return (found == left).all()

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(run, range(30)))


@pytest.mark.parametrize("raised", [0, 1])
def test_a_step_runs_only_if_its_condition_holds(raised):
    steps = [Step(Raise(), (), [constant(raised)], 1, 1, 0)]
    for i, when in enumerate((False, True, None)):
        steps.append(Step(AddTheStepBefore(), Count(0), [slot(i)] * 2, 9, 2, 0, when=when))
    program, found = link(host.isa(), Program(steps)), np.zeros((3, 9), np.int64)
    assert not pool.launch(program, *found)
    assert found.sum(1).tolist() == [36 * (not raised), 36 * raised, 36]
