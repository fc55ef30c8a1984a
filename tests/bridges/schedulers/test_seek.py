"""Moving live schedulers to a run's step."""

import pytest

from bridges.description.notes import Question
from bridges.schedulers import rebase, seek
from jaxoptim import schedules
from tests.bridges.schedulers.stepping import EVERY, Ramps, add_group, advance, read, stepped


def future(scheduler):
    return [[read(g) for g in advance(scheduler, 1).optimizer.param_groups] for _ in range(20)]


@pytest.mark.parametrize("late", [False, True], ids=["same groups", "a group added"])
@pytest.mark.parametrize("start", [0, 4, 21])
@pytest.mark.parametrize("name", EVERY)
def test_a_scheduler_arrives_with_the_bits_that_torch_gives(name, start, late):
    scheduler = stepped(EVERY[name], start)
    groups = (add_group(scheduler) if late else scheduler).optimizer.param_groups
    assert not (late and rebase([scheduler], 2, groups[2], schedules.step(0.5, 3)))
    seek(scheduler.optimizer, [scheduler], 9, 0, restart=False)
    if late:
        assert groups.pop()["lr"] == 0.03
    assert future(scheduler) == future(stepped(EVERY[name], 9))


def test_a_scheduler_takes_the_runs_base_rate():
    scheduler = stepped(EVERY["StepLR"])
    assert rebase([scheduler], 0, scheduler.optimizer.param_groups[0], schedules.step(0.7, 3, 0.5))
    seek(scheduler.optimizer, [scheduler], 9, 0, restart=True)
    assert future(scheduler) == future(stepped(EVERY["StepLR"], 9, lr=0.7))


def test_a_third_party_scheduler_goes_forward_but_not_back():
    scheduler = stepped(Ramps)
    seek(scheduler.optimizer, [scheduler], 9, 5, restart=False)
    assert scheduler.done == 9
    with pytest.raises(Question, match="Pass a fresh one"):
        seek(scheduler.optimizer, [scheduler], 3, 9, restart=False)
