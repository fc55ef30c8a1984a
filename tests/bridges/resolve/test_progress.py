"""Schedulers that are driven in unusual ways, through `from_torch`."""

import pytest
from torch import optim
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from jaxoptim import MigrationError
from tests.bridges.torch_runs import assert_continues, small, train


def test_a_scheduler_far_ahead_of_its_optimizer_is_refused():
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.ExponentialLR(optimizer, 0.95)
    train(model, optimizer, [scheduler] * 4)
    with pytest.raises(
        MigrationError, match=r"5 updates, but the scheduler 20.*steps_per_update=4"
    ):
        bridges.from_torch(model, optimizer, scheduler)
    assert_continues(
        bridges.from_torch(model, optimizer, scheduler, step=20), model, optimizer, scheduler
    )


def test_the_error_for_a_scheduler_far_behind_gives_the_ratio():
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.ExponentialLR(optimizer, 0.95)
    train(model, optimizer, [])
    scheduler.step()
    with pytest.raises(MigrationError, match=r"one step for every 5 updates.*steps_per_epoch="):
        bridges.from_torch(model, optimizer, scheduler)


def test_a_few_skipped_updates_pass():
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.ExponentialLR(optimizer, 0.95)
    train(model, optimizer, scheduler)
    train(model, [], scheduler, range(2))
    assert bridges.from_torch(model, optimizer, scheduler).step == 7


@pytest.mark.parametrize("updates", [5, 7])
def test_restarts_stepped_by_fractions_of_an_epoch_are_not_made_a_staircase(updates):
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.CosineAnnealingWarmRestarts(optimizer, 3)
    for step in range(updates):
        train(model, optimizer, steps=[step])
        scheduler.step(step / 4)
    with pytest.raises(jaxoptim.MigrationError, match="fractions of an epoch"):
        bridges.from_torch(model, optimizer, scheduler, steps_per_epoch=4)


class Counting:
    calls = 0

    def __call__(self, step):
        self.calls += 1
        return 0.9**self.calls


def test_a_lambda_that_keeps_state_is_left_as_it_is():
    model, function = small(), Counting()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.LambdaLR(optimizer, function)
    train(model, optimizer, scheduler)
    run = bridges.from_torch(model, optimizer, scheduler, total_steps=20)
    assert function.calls == 6
    assert_continues(run, model, optimizer, scheduler)


@pytest.mark.parametrize(
    ("make", "total_steps"),
    [
        (lambda o: lrs.StepLR(o, 2, 0.5), None),
        (lambda o: lrs.CosineAnnealingLR(o, 30), 20),
        (lambda o: lrs.SequentialLR(o, [lrs.ConstantLR(o), lrs.StepLR(o, 2, 0.5)], [2]), 20),
    ],
)
def test_a_group_that_was_added_after_the_scheduler_follows_it(make, total_steps):
    model = small()
    optimizer = optim.Adam([model.weight], 0.1)
    scheduler = make(optimizer)
    train(model, optimizer, scheduler, range(3))
    optimizer.add_param_group({"params": [model.bias], "lr": 0.03})
    train(model, optimizer, scheduler, range(3, 5))
    run = bridges.from_torch(model, optimizer, scheduler, total_steps=total_steps)
    assert_continues(run, model, optimizer, scheduler)


def test_an_epochs_last_scheduler_step_that_is_still_due_is_named():
    model = small()
    optimizer = optim.Adam(model.parameters())
    scheduler = lrs.StepLR(optimizer, 1)
    train(model, optimizer, steps=range(4))
    with pytest.raises(MigrationError, match="not been called yet"):
        bridges.from_torch(model, optimizer, scheduler, steps_per_epoch=4)
