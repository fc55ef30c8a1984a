"""Live schedulers become closed forms or tables, or are refused with a remedy that works."""

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Level, Question
from bridges.schedulers import hand_set_rates
from tests.bridges.schedulers.stepping import (
    EVERY,
    Ramps,
    add_group,
    advance,
    assert_goes_on,
    optimizer,
    read,
    stepped,
    translate,
)

SKIP_LATE_GROUPS = ("LambdaLR", "MultiplicativeLR", "CosineAnnealingWarmRestarts", "CyclicLR")


@pytest.mark.parametrize("name", EVERY)
def test_each_torch_scheduler_continues_and_is_left_untouched(name):
    scheduler = stepped(EVERY[name])
    before = repr(scheduler.state_dict()), repr(scheduler.optimizer.param_groups)
    arguments = translate(scheduler, horizon=30 if name == "SWALR" else None)
    assert (repr(scheduler.state_dict()), repr(scheduler.optimizer.param_groups)) == before
    assert_goes_on(arguments, scheduler)


@pytest.mark.parametrize("name", [name for name in EVERY if name not in SKIP_LATE_GROUPS])
def test_a_group_added_late_follows_a_scheduler_that_drives_it(name):
    scheduler = advance(add_group(stepped(EVERY[name], 3)), 2)
    assert_goes_on(translate(scheduler, horizon=30), scheduler)


@pytest.mark.parametrize("name", SKIP_LATE_GROUPS)
def test_a_group_added_late_keeps_its_rate_under_any_other(name):
    *arguments, late = translate(add_group(stepped(EVERY[name])), notes=(notes := []))
    assert late["lr"](29) == 0.03
    assert [note.level for note in notes if "added after" in note.text] == [Level.ASSUMPTION]
    assert_goes_on(arguments, stepped(EVERY[name]))


def test_a_late_group_that_torch_cannot_step_is_named():
    scheduler = stepped(EVERY["OneCycleLR"])
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)]})
    with pytest.raises(Question, match=r"Group 2 was added after it was built.*rate="):
        translate(scheduler)


@pytest.mark.parametrize(
    "make",
    [
        EVERY["ExponentialLR"],
        lambda o: lrs.LambdaLR(o, [lambda t: 0.9**t, lambda t: 0.8**t]),
        lambda o: lrs.OneCycleLR(o, [0.1, 0.3], 40),
    ],
)
def test_groups_that_share_one_tensor_as_their_rate(make):
    scheduler = stepped(make, lr=torch.tensor(0.1), second=None)
    assert_goes_on(translate(scheduler, horizon=30), scheduler, rtol=1e-5)


def test_a_third_party_scheduler_becomes_a_table():
    scheduler = stepped(Ramps)
    with pytest.raises(Question, match=r"Ramps has no closed form.*total_steps="):
        translate(scheduler)
    assert_goes_on(translate(scheduler, horizon=30), scheduler)


def test_a_wrapper_that_steps_the_optimizer_does_not_step_the_real_one():
    class Wrapper(Ramps):
        def step(self):
            super().step()
            self.optimizer.step()

    lrs.StepLR(real := optimizer(), 1)  # It puts a step() of its own on the instance.
    (param := real.param_groups[0]["params"][0]).grad = torch.ones(1)
    translate(Wrapper(real), 0, 9)
    assert param.item() == 0


class ToldTheEpoch(Ramps):
    def step(self, epoch):
        for group in self.optimizer.param_groups:
            group["lr"] = 0.1 / (1 + epoch)


@pytest.mark.parametrize("horizon", [None, 30])
def test_a_scheduler_whose_step_takes_the_epoch_points_to_the_rate_argument(horizon):
    (scheduler := ToldTheEpoch(optimizer())).step(5)
    with pytest.raises(Question, match="takes no arguments") as refusal:
        translate(scheduler, horizon=horizon)
    assert refusal.value.arguments == ["rate"]
    groups = scheduler.optimizer.param_groups
    rates = hand_set_rates(lambda t: 0.1 / (1 + t), groups, updates=5, total_steps=None, notes=[])
    scheduler.step(20)
    assert [rate(20) for rate in rates] == pytest.approx([read(group)["lr"] for group in groups])


def test_a_step_that_changes_nothing_is_noted():
    class Idle(Ramps):
        def step(self):
            pass

    translate(stepped(Idle), horizon=9, notes=(notes := []))
    assert [note.arguments for note in notes if note.level == Level.ASSUMPTION] == [["rate"]]


def test_a_table_that_outlasts_its_scheduler_asks_for_a_shorter_run():
    scheduler = stepped(lambda o: lrs.LambdaLR(o, lambda t: (1, 0.5, 0.2)[t // 10]))
    with pytest.raises(Question, match=r"IndexError.*after 24 further steps.*lower total_steps="):
        translate(scheduler, horizon=40)
    assert_goes_on(translate(scheduler, horizon=29), scheduler, end=29)
