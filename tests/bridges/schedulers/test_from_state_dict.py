"""Saved schedulers are detected or given, and always checked against the saved rate."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as lrs

import jaxoptim
from bridges.description.notes import Level, Question
from bridges.schedulers import assign_to_optimizers
from tests.bridges.schedulers.stepping import (
    EVERY,
    SAVED_WHOLE,
    Ramps,
    add_group,
    advance,
    assert_goes_on,
    optimizer,
    rebuild,
    saved_groups,
    stepped,
    translate,
)


def warm_cosine(o):
    return lrs.LambdaLR(o, lambda t: t / 8 if t < 8 else math.cos((t - 8) / 20))


@pytest.mark.parametrize("name", SAVED_WHOLE)
def test_each_torch_scheduler_is_detected_from_its_keys(name):
    rebuilt = rebuild(scheduler := stepped(EVERY[name]), notes=(notes := []))
    assert f"to be {name}." in notes[0].text
    assert translate(rebuilt, horizon=30) == translate(scheduler, horizon=30)
    assert_goes_on(translate(rebuilt, horizon=30), scheduler)


@pytest.mark.parametrize("states", [None, {}], ids=["saved", "not saved"])
@pytest.mark.parametrize("live", [False, True], ids=["function", "live"])
@pytest.mark.parametrize("name", EVERY)
def test_each_torch_scheduler_may_be_given(name, live, states):
    scheduler, given = stepped(EVERY[name]), stepped(EVERY[name], 2) if live else EVERY[name]
    assert_goes_on(translate(rebuild(scheduler, given, states), horizon=30), scheduler)
    assert (
        not live
        or given.optimizer.param_groups[0]["lr"]
        == (stepped(EVERY[name], 2).optimizer.param_groups[0]["lr"])
    )


@pytest.mark.parametrize("name", SAVED_WHOLE)
def test_a_rate_changed_by_hand_loads_as_the_error_says(name):
    scheduler = stepped(EVERY[name])
    scheduler.optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(Question, match=f"by hand, pass scheduler='{name}'") as refusal:
        rebuild(scheduler)
    rebuilt = rebuild(scheduler, refusal.value.values["scheduler"])
    assert_goes_on(translate(rebuilt, horizon=30), scheduler)


@pytest.mark.parametrize("name", EVERY)
def test_a_group_added_late_is_the_same_from_a_file(name):
    scheduler = add_group(stepped(EVERY[name]))
    live = translate(scheduler, horizon=30)
    for given in [EVERY[name], None] if name in SAVED_WHOLE else [EVERY[name]]:
        assert translate(rebuild(scheduler, given), horizon=30) == live


def test_a_scheduler_with_more_groups_is_from_another_run():
    other = add_group(Ramps(optimizer())).optimizer
    states = {"scheduler": lrs.StepLR(other, 3).state_dict()}
    with pytest.raises(Question, match=r"different runs.*scheduler=False"):
        rebuild(stepped(EVERY["StepLR"]), states=states)


def test_groups_that_share_one_tensor_as_their_rate():
    def make(o):
        return lrs.OneCycleLR(o, [0.1, 0.3], 40)

    scheduler = stepped(make, lr=torch.tensor(0.1), second=None)
    assert_goes_on(translate(rebuild(scheduler), horizon=30), scheduler, rtol=1e-5)


def test_a_third_party_state_is_refused_by_its_key_with_remedies_that_work():
    scheduler = stepped(Ramps)
    with pytest.raises(Question, match=r"'lr_scheduler' has the keys \['max_lr'") as refusal:
        rebuild(scheduler)
    assert refusal.value.arguments == ["scheduler", "rate", "recipe"]
    assert rebuild(scheduler, False) == []
    assert_goes_on(translate(rebuild(scheduler, Ramps), horizon=30), scheduler)


def test_a_third_party_class_that_loads_its_state_needs_no_count():
    class Loading(Ramps):
        def load_state_dict(self, state):
            self.done = state["num_steps"]

    rebuilt = rebuild(scheduler := stepped(Loading), Loading, position=None)
    assert_goes_on(translate(rebuilt, horizon=30), scheduler)


def test_a_type_from_the_folders_settings_is_an_assumption():
    scheduler, notes = stepped(warm_cosine), []
    default = {"name": "linear", "num_warmup_steps": 8}, "the folder's settings"
    rebuild(scheduler, default=default, total_steps=30, notes=notes)
    assert [(note.level, note.arguments) for note in notes] == [(Level.ASSUMPTION, ["scheduler"])]
    rebuilt = rebuild(scheduler, warm_cosine, default=default)
    assert_goes_on(translate(rebuilt, horizon=30), scheduler)


def test_a_schedule_is_used_unchanged_as_the_rate_of_the_first_group():
    scheduler, given = stepped(EVERY["LambdaLR"]), jaxoptim.schedules.exponential(0.1, 0.9)
    arguments = translate(rebuild(scheduler, given))
    assert arguments[0]["lr"] == given
    assert_goes_on(arguments, scheduler)


@pytest.mark.parametrize("states", [None, {}], ids=["saved", "not saved"])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "linear", "num_warmup_steps": 2, "num_training_steps": 50}, "the saved rate is"),
        ({"name": "StepLR", "step_size": 2}, "at its step 5, where the saved rate is"),
        (jaxoptim.schedules.exponential(0.1, 0.9), "the saved rate is"),
        ({"name": "linear", "num_warmup_steps": 2}, "needs the argument 'num_training_steps'"),
        ({"name": "StepLR", "size": 2}, "cannot be built"),
        ("cosin", "Did you mean 'cosine'"),
        (lambda o: 0.1, "not a scheduler"),
        (lambda t: 0.9**t, "cannot be built.*rate="),
        (lambda o: lrs.OneCycleLR(o, 0.1, 3), "on its way to its step 5"),
    ],
)
def test_a_wrong_scheduler_is_refused(given, message, states):
    with pytest.raises(Question, match=message):
        rebuild(stepped(warm_cosine), given, states)


def test_two_saved_schedulers_keep_the_order_in_which_they_step():
    o = optimizer()
    pair = [lrs.CosineAnnealingWarmRestarts(o, 7), lrs.ExponentialLR(o, 0.9)]
    both = advance(lrs.ChainedScheduler(pair), 5)
    states = {"a": pair[1].state_dict(), "b": pair[0].state_dict()}
    assert_goes_on(translate(rebuild(both, states=states), horizon=30), both)


def test_each_optimizer_gets_the_scheduler_that_set_its_rates():
    one, other = stepped(EVERY["StepLR"]), add_group(stepped(EVERY["LinearLR"]))
    states = {"a": other.state_dict(), "b": one.state_dict()}
    shares = assign_to_optimizers(states, [saved_groups(one), saved_groups(other)], [])
    assert [list(share) for share in shares] == [["b"], ["a"]]
    with pytest.raises(Question, match="which 0 optimizers have"):
        assign_to_optimizers(states, [saved_groups(one), saved_groups(one)], [])


def test_a_running_product_is_checked_from_its_start():
    def make(delay):
        return lambda o: lrs.MultiplicativeLR(o, lambda t: 1 - 1 / (t + delay))

    scheduler = stepped(make(9))
    with pytest.raises(Question, match="where the saved rate is"):
        rebuild(scheduler, make(3))
    assert_goes_on(translate(rebuild(scheduler, make(9)), horizon=30), scheduler)
