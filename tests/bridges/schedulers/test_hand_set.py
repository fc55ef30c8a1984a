"""`rate=`, for loops that set the rate by hand."""

import math

import numpy as np
import optax
import pytest

import jaxoptim
from bridges.description.notes import Level, Question
from bridges.schedulers import hand_set_rates


def warm_cosine(update):
    """Branches, `math` and an assertion, as such functions have."""
    if update < 4:
        return 0.1 * update / 4
    done = (update - 4) / 25
    assert 0 <= done <= 1
    return 0.01 + 0.045 * (1 + math.cos(math.pi * done))


def annealed(update):
    return (1 - update // 4 / 10) * 0.1


def rates(rate, saved, updates=7, total_steps=30, notes=None):
    groups = [each if isinstance(each, dict) else {"lr": each} for each in saved]
    notes = [] if notes is None else notes
    return hand_set_rates(rate, groups, updates=updates, total_steps=total_steps, notes=notes)


@pytest.mark.parametrize("behind", [0, 1], ids=["set, then saved", "saved, then set"])
@pytest.mark.parametrize(
    ("function", "total_steps"),
    [
        (warm_cosine, 30),
        (annealed, None),
        (jaxoptim.schedules.exponential(0.1, 0.9), None),
        (optax.cosine_decay_schedule(0.1, 40), None),
    ],
)
def test_it_continues_with_the_next_updates_rate(function, total_steps, behind):
    saved = float(function(8 - behind))
    first, second = rates(function, [saved, saved / 4], 8, total_steps)
    wanted = np.array([function(update) for update in range(8, 30)])
    np.testing.assert_allclose(first(np.arange(8, 30)), wanted, 1e-12 if total_steps else 1e-6)
    np.testing.assert_allclose(second(np.arange(8, 30)), first(np.arange(8, 30)) / 4, 1e-12)


def test_only_a_table_needs_the_length():
    with pytest.raises(Question, match=r"no closed form.*total_steps="):
        rates(warm_cosine, [warm_cosine(7)], total_steps=None)


def test_a_function_that_gives_neither_saved_rate_is_refused():
    with pytest.raises(Question, match=r"saved rate is 0\.025.*number 6.*rate="):
        rates(warm_cosine, [warm_cosine(1)], total_steps=None)


def test_before_the_first_update_the_saved_rate_is_the_constructors():
    first, second = rates(warm_cosine, [0.5, 0.25], updates=0)
    assert (first(2), second(2)) == (0.05, 0.025)


@pytest.mark.parametrize(
    ("keys", "ratio", "level"),
    [
        ([{"initial_lr": 0.1}, {"initial_lr": 0.05}], 0.5, Level.INFO),
        ([{"lr_scale": 0.5}, {"lr_scale": 1.0}], 2, Level.INFO),
        ([{}, {}], 1, Level.ASSUMPTION),
    ],
)
def test_the_ratio_where_the_saved_rates_are_zero(keys, ratio, level):
    _, second = rates(warm_cosine, [{"lr": 0.0} | each for each in keys], 1, notes=(notes := []))
    assert second(2) == 0.05 * ratio
    assert min(note.level for note in notes) == level


def test_a_later_group_with_a_rate_warns_if_the_first_has_none():
    first, second = rates(warm_cosine, [0.0, 0.3], 1, notes=(notes := []))
    assert (first(2), second, min(note.level for note in notes)) == (0.05, 0.3, Level.WARNING)


def test_a_number():
    assert rates(0.5, [0.1, 0.05]) == [0.5, 0.25]


@pytest.mark.parametrize(
    "rate", ["0.1", -1, True, math.nan, lambda t: None, lambda: 0.1, lambda t: [t, t]]
)
def test_a_value_that_is_not_a_rate_is_refused(rate):
    with pytest.raises(Question, match="rate="):
        rates(rate, [0.1])


def test_a_function_that_fails_within_the_run_is_named():
    with pytest.raises(Question, match=r"AssertionError.*at update 30.*total_steps="):
        rates(warm_cosine, [warm_cosine(7)], total_steps=40)


def test_a_table_over_the_limit_is_refused():
    with pytest.raises(Question, match=r"at most 10,000,000 steps.*rate=.*total_steps="):
        rates(warm_cosine, [warm_cosine(7)], total_steps=10**8)
