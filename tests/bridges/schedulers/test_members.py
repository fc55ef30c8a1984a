"""The position of a live scheduler."""

import pytest
from torch.optim import lr_scheduler as lrs

import jaxoptim
from bridges.description.notes import Question
from bridges.schedulers import hand_set_rates, position_of
from tests.bridges.schedulers.stepping import EVERY, Ramps, optimizer, stepped


def test_each_torch_scheduler_knows_its_position():
    assert {position_of(stepped(make)) for make in EVERY.values()} == {5}
    assert position_of(stepped(Ramps)) is None


@pytest.mark.parametrize("ahead", [0, 1])
def test_restarts_stepped_by_fractions_continue_as_the_error_says(ahead):
    scheduler = lrs.CosineAnnealingWarmRestarts(optimizer(), 3, 2)
    scheduler.step((6 + ahead) / 4)
    with pytest.raises(Question, match=r"fractions of an epoch.*rate="):
        position_of(scheduler)
    smooth = jaxoptim.schedules.cosine_annealing_warm_restarts(0.1, 3 * 4, 2)
    groups = scheduler.optimizer.param_groups
    rates = hand_set_rates(smooth, groups, updates=7, total_steps=None, notes=[])
    scheduler.step(21 / 4)
    assert [rate(21) for rate in rates] == pytest.approx([group["lr"] for group in groups])
