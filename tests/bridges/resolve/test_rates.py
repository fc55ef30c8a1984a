"""A saved scheduler is detected from its keys or given, and checked against the saved rate."""

import math

import numpy as np
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from jaxoptim import MigrationError
from tests.bridges.torch_runs import assert_continues, noted, save, small, train

SCHEDULERS = {
    "StepLR": lambda o: lrs.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [2, 7, 7]),
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.9),
    "ConstantLR": lambda o: lrs.ConstantLR(o, 0.5, 8),
    "LinearLR": lambda o: lrs.LinearLR(o, 0.1, total_iters=9),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, 30, 2),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, 11, 0.001),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 3, 2),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 0.3, 25),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "SequentialLR": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o), lrs.CosineAnnealingLR(o, 20)], [8]
    ),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler(
        [lrs.ConstantLR(o), lrs.ExponentialLR(o, 0.9)]
    ),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.01),
}


def warm_cosine(optimizer):
    return lrs.LambdaLR(optimizer, lambda t: t / 3 if t < 3 else math.cos((t - 3) / 20))


def saved_run(tmp_path, make, steps=5, every=1, keep=True, kind=optim.Adam, **more):
    model = small()
    optimizer = kind([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}], lr=0.1)
    scheduler = make(optimizer)
    train(model, optimizer, scheduler, range(steps), every=every)
    path = save(tmp_path / "run.pt", model, optimizer, scheduler if keep else None, **more)
    return path, model, optimizer, scheduler


def assert_same_rates(run, optimizer, scheduler, steps=15):
    for step in range(run.step, run.step + steps):
        rates = [run.recipe.rate(name, step) for name in ("weight", "bias")]
        np.testing.assert_allclose(rates, [g["lr"] for g in optimizer.param_groups], 1e-9, 1e-15)
        scheduler.step()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_torch_scheduler_is_detected_from_its_keys(tmp_path, name):
    path, model, optimizer, scheduler = saved_run(tmp_path, SCHEDULERS[name])
    run = bridges.load(path, total_steps=24)
    assert noted(run, f"to be {name}.")
    assert run.recipe == bridges.from_torch(model, optimizer, scheduler, total_steps=24).recipe
    assert_same_rates(run, optimizer, scheduler)


def test_a_plateau_keeps_its_patience(tmp_path):
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.ReduceLROnPlateau(optimizer, patience=1)
    for step in range(4):
        train(model, optimizer, steps=[step])
        scheduler.step(1.0)
    run = bridges.load(save(tmp_path / "run.pt", model, optimizer, scheduler))
    scheduler.step(1.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    _, state = run.tx.update(run.params, jaxoptim.report_metric(run.opt_state, 1.0), run.params)
    assert jaxoptim.metrics(state)["learning_rate/group0"] == pytest.approx(0.001)


@pytest.mark.parametrize("keep", [True, False], ids=["saved", "not saved"])
@pytest.mark.parametrize("form", ["function", "live"])
def test_a_lambda_has_to_be_given(tmp_path, keep, form):
    path, _, optimizer, scheduler = saved_run(tmp_path, warm_cosine, keep=keep)
    if keep:
        with pytest.raises(MigrationError, match=r"LambdaLR.*not saved.*scheduler="):
            bridges.load(path)
    else:
        assert noted(bridges.load(path), "has had a scheduler")
    fresh = saved_run(tmp_path, warm_cosine, steps=5, keep=keep)[3] if form == "live" else None
    run = bridges.load(path, scheduler=fresh or warm_cosine, total_steps=30)
    assert fresh is None or fresh.last_epoch == 5
    assert_same_rates(run, optimizer, scheduler)


@pytest.mark.parametrize("keep", [True, False], ids=["saved", "not saved"])
@pytest.mark.parametrize(
    "given",
    [
        {"name": "linear", "num_warmup_steps": 2, "num_training_steps": 50},
        {"name": "StepLR", "step_size": 2},
        lambda optimizer: lrs.LambdaLR(optimizer, lambda t: 0.9**t),
        jaxoptim.schedules.exponential(0.1, 0.9),
    ],
    ids=["trainer's", "torch's", "function", "schedule"],
)
def test_a_scheduler_that_misses_the_saved_rate_is_refused(tmp_path, given, keep):
    path, *_ = saved_run(tmp_path, warm_cosine, keep=keep)
    with pytest.raises(MigrationError, match=r"at its step 5, where the saved rate is 0\.0995"):
        bridges.load(path, scheduler=given)


def test_a_scheduler_that_was_not_saved_is_advanced_to_the_saved_step(tmp_path):
    given = {"name": "OneCycleLR", "max_lr": 0.3, "total_steps": 25}
    path, model, optimizer, scheduler = saved_run(tmp_path, SCHEDULERS["OneCycleLR"], keep=False)
    assert_continues(bridges.load(path, scheduler=given), model, optimizer, scheduler)


def test_a_schedule_serves_as_the_first_groups_rate(tmp_path):
    path, _, optimizer, scheduler = saved_run(tmp_path, lambda o: lrs.LambdaLR(o, lambda t: 0.9**t))
    run = bridges.load(path, scheduler=jaxoptim.schedules.exponential(0.1, 0.9))
    assert_same_rates(run, optimizer, scheduler)
    assert bridges.load(path, scheduler=False).recipe.rate("weight", 99) == 0.1 * 0.9**5


def test_a_rate_that_left_the_formula_needs_confirmation(tmp_path):
    path, model, optimizer, scheduler = saved_run(tmp_path, SCHEDULERS["StepLR"])
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(MigrationError, match=r"saved rate is 0\.025\. .*scheduler='StepLR'"):
        bridges.load(save(path, model, optimizer, scheduler))
    assert_same_rates(bridges.load(path, scheduler="StepLR"), optimizer, scheduler)


def test_two_schedulers_are_confirmed_as_the_error_says(tmp_path):
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    first, second = lrs.StepLR(optimizer, 3, 0.5), lrs.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, [first, second])
    optimizer.param_groups[0]["lr"] /= 2
    path = save(tmp_path / "run.pt", model, optimizer, first, second=second.state_dict())
    with pytest.raises(MigrationError, match="pass scheduler='ExponentialLR'"):
        bridges.load(path)
    run = bridges.load(path, scheduler="ExponentialLR")
    assert_continues(run, model, optimizer, [first, second])


@pytest.mark.parametrize("mode", ["cycle", "iterations"])
def test_a_cyclic_schedulers_function_is_not_ignored(tmp_path, mode):
    def build(optimizer):
        return lrs.CyclicLR(
            optimizer, 0.01, 0.1, 3, scale_fn=lambda x: 1 / max(x, 1), scale_mode=mode
        )

    path, _, optimizer, scheduler = saved_run(tmp_path, build)
    if mode == "cycle":
        assert noted(bridges.load(path), "does not save a scale_fn")
    else:
        with pytest.raises(MigrationError, match="CyclicLR with a scale_fn"):
            bridges.load(path)
    assert_same_rates(bridges.load(path, scheduler=build, total_steps=30), optimizer, scheduler)


class Warm(lrs.ExponentialLR):
    def __init__(self, optimizer):
        self.warmup = 8
        super().__init__(optimizer, 0.9)

    def get_lr(self):
        return [lr * min(1, (self.last_epoch + 1) / self.warmup) for lr in self.base_lrs]


def test_a_user_defined_class_is_not_mistaken_for_its_base_class(tmp_path):
    path, _, optimizer, scheduler = saved_run(tmp_path, Warm)
    with pytest.raises(MigrationError, match=r"\['gamma', 'warmup'\], which none of torch's"):
        bridges.load(path)
    assert_same_rates(bridges.load(path, scheduler=Warm, total_steps=30), optimizer, scheduler)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_the_step_unit_is_asked_for(tmp_path, kind):
    make = SCHEDULERS["ExponentialLR"]
    path, *live = saved_run(tmp_path, make, steps=7, every=3, kind=kind, global_step=7)
    with pytest.raises(MigrationError, match="steps_per_epoch="):
        bridges.load(path, names=["weight", "bias"])
    assert_continues(
        bridges.load(path, names=["weight", "bias"], steps_per_epoch=3), *live, every=3
    )


def test_an_old_one_cycle_pickles_its_method(tmp_path):
    make = lambda o: lrs.OneCycleLR(o, 0.3, 25, anneal_strategy="linear")  # noqa: E731
    path, _, optimizer, scheduler = saved_run(tmp_path, make)
    content = torch.load(path)
    del content["scheduler"]["_anneal_func_type"]
    content["scheduler"] |= {"anneal_func": Method(None, "_annealing_linear"), "verbose": False}
    torch.save(content, path)
    assert_same_rates(bridges.load(path), optimizer, scheduler)


class Method:
    """Pickles as a bound method does."""

    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments
