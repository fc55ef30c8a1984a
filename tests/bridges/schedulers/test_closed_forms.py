"""A closed form must hold for the whole run, however far ahead its boundaries are."""

import random

import pytest
from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Question
from jaxoptim.schedules.table import Table
from tests.bridges.schedulers.stepping import advance, assert_goes_on, optimizer, stepped, translate


def chain(*makers):
    return lambda o: lrs.ChainedScheduler([make(o) for make in makers])


def restarts(o):
    return lrs.CosineAnnealingWarmRestarts(o, 700)


def far_cut(o):
    return lrs.MultiStepLR(o, [1500], 0.1)


def used_twice(o):
    part = lrs.CosineAnnealingWarmRestarts(o, 1000)
    return lrs.SequentialLR(o, [part, lrs.ConstantLR(o), part], [1200, 1300])


def joined_late(o):
    return lrs.ChainedScheduler([lrs.StepLR(o, 2000), advance(far_cut(o), 3)])


def extended(o):
    scheduler = lrs.OneCycleLR(o, 0.1, 4000, pct_start=0.32)
    scheduler.total_steps = 5000
    return scheduler


NOT_CLOSED = {
    "restarts overwrite a cut": chain(restarts, far_cut),
    "a function overwrites a cut": chain(lambda o: lrs.LambdaLR(o, lambda t: 0.999**t), far_cut),
    "cycles overwrite a cut": chain(lambda o: lrs.CyclicLR(o, 0.01, 0.1), far_cut),
    "cycles with a cosine": chain(
        lambda o: lrs.CyclicLR(o, 0.01, 0.1), lambda o: lrs.CosineAnnealingLR(o, 2000)
    ),
    "a cosine rebounds": chain(lambda o: lrs.CosineAnnealingLR(o, 1550), far_cut),
    "nested": chain(chain(restarts), chain(far_cut)),
    "a part is used twice": used_twice,
    "a part is ahead": joined_late,
    "one cycle was extended": extended,
}


@pytest.mark.parametrize("make", NOT_CLOSED.values(), ids=NOT_CLOSED)
def test_what_leaves_its_formula_far_ahead_becomes_a_table(make):
    scheduler = stepped(make)
    with pytest.raises(Question, match=r"no closed form.*total_steps="):
        translate(scheduler)
    with pytest.raises(Question, match=r"at most 10,000,000 steps.*rate="):
        translate(scheduler, horizon=10**8)
    arguments = translate(scheduler, horizon=1600)
    assert isinstance(arguments[0]["lr"], Table)
    assert_goes_on(arguments, scheduler, end=1600)


def test_a_chain_whose_other_parts_are_idle_has_a_closed_form():
    scheduler = stepped(chain(restarts, lambda o: lrs.LinearLR(o, total_iters=4)))
    assert_goes_on(translate(scheduler), scheduler, end=1500)
    scheduler = stepped(chain(restarts, far_cut))
    arguments = translate(scheduler, horizon=1499)
    assert not isinstance(arguments[0]["lr"], Table)
    assert_goes_on(arguments, scheduler, end=1499)


def draw(rng, o, depth=0):
    n = rng.choice([3, 40, 260, 330])
    makers = [
        lambda: lrs.StepLR(o, n, 0.9),
        lambda: lrs.MultiStepLR(o, [n, 2 * n], 0.5),
        lambda: lrs.ExponentialLR(o, 0.999),
        lambda: lrs.ConstantLR(o, 0.5, n),
        lambda: lrs.LinearLR(o, 0.2, rng.choice([1, 0.5]), n),
        lambda: lrs.PolynomialLR(o, 3 * n),
        lambda: lrs.CosineAnnealingLR(o, n, rng.choice([0, 0.001])),
        lambda: lrs.CosineAnnealingWarmRestarts(o, n, rng.choice([1, 2])),
        lambda: lrs.LambdaLR(o, lambda t: 1 / (1 + t / n)),
        lambda: lrs.CyclicLR(o, 0.01, 0.1, n),
    ]
    if depth > 1 or (depth and rng.random() < 0.85):
        return rng.choice(makers)()
    parts = [draw(rng, o, depth + 1) for _ in range(rng.choice([2, 2, 3]))]
    if rng.random() < 0.5:
        return lrs.ChainedScheduler(parts)
    return lrs.SequentialLR(o, parts, sorted(rng.sample([0, 2, 30, 250, 400], len(parts) - 1)))


def test_any_composition_that_gets_a_closed_form_follows_torch():
    closed, seeds = 0, range(60)
    for seed in seeds:
        rng = random.Random(seed)
        position = rng.choice([0, 5, 35])
        try:
            scheduler = advance(draw(rng, optimizer()), position)
        except (TypeError, NotImplementedError, AttributeError):  # torch cannot nest everything.
            continue
        try:
            arguments = translate(scheduler, position)
        except Question:
            continue
        closed += 1
        assert_goes_on(arguments, scheduler, position, 800, rtol=1e-7)
    assert closed > len(seeds) / 4
