"""Each schedule against torch's scheduler."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import jaxoptim
from jaxoptim import schedules
from jaxoptim.core.data import decode, encode
from jaxoptim.core.registry import SCHEDULES
from tests.cases import SCHEDULERS, every_scheduler, our_schedule, torch_scheduler, torch_values

STEPS = 60


def traced(rate, steps):
    return np.asarray(jax.jit(jax.vmap(rate))(jnp.asarray(steps, jnp.int32)), np.float64)


def test_the_cases_cover_the_registry_and_the_registry_covers_torch():
    ours = {entry.name for entry in SCHEDULES if entry.source == "torch"}
    assert ours == {name for name, _ in SCHEDULERS}
    assert ours == set(lrs.__all__) - {"LRScheduler", "ReduceLROnPlateau"}


@every_scheduler
def test_equals_torch_on_the_host_and_traced_in_both_precisions(case):
    rate, steps = our_schedule(case), np.arange(STEPS + 1)
    pairs = [(rate, torch_values(case, STEPS))]
    if case[0] in ("OneCycleLR", "CyclicLR"):
        pairs.append((rate.momentum, torch_values(case, STEPS, "momentum")))
    for schedule, wanted in pairs:
        peak = wanted.max()
        assert np.abs([schedule(int(t)) for t in steps] - wanted).max() < 1e-12 * peak
        assert np.abs(traced(schedule, steps) - wanted).max() < 1e-6 * peak
        with jax.enable_x64(True):
            assert np.abs(traced(schedule, steps) - wanted).max() < 1e-12 * peak


@every_scheduler
def test_is_plain_data(case):
    rate = our_schedule(case)
    assert decode(encode(rate)) == rate
    assert hash(our_schedule(case)) == hash(rate)


LAST = 2**31 - 1
FAR = [
    ("StepLR", dict(step_size=10**8, gamma=0.7)),
    ("MultiStepLR", dict(milestones=[10**8, 2**31 - 1, 2**40])),
    ("ExponentialLR", dict(gamma=1 - 1e-9)),
    ("ExponentialLR", dict(gamma=0.9999)),
    ("ExponentialLR", dict(gamma=0.0)),
    ("ConstantLR", dict(total_iters=10**8)),
    ("LinearLR", dict(total_iters=2 * 10**9)),
    ("LinearLR", dict(total_iters=10**10)),
    ("PolynomialLR", dict(total_iters=10**8 + 1, power=0.1)),
    ("PolynomialLR", dict(total_iters=2 * 10**9, power=40.0)),
    ("CosineAnnealingLR", dict(T_max=1000)),
    ("CosineAnnealingLR", dict(T_max=1_500_000_001)),
    ("CosineAnnealingWarmRestarts", dict(T_0=1000)),
    ("CosineAnnealingWarmRestarts", dict(T_0=7, T_mult=3)),
    ("OneCycleLR", dict(max_lr=0.1, total_steps=LAST)),
    ("OneCycleLR", dict(max_lr=0.1, total_steps=LAST, three_phase=True, anneal_strategy="linear")),
    ("CyclicLR", dict(base_lr=0.0, max_lr=0.1, step_size_up=3000, step_size_down=5001)),
    ("CyclicLR", dict(base_lr=0.0, max_lr=0.1, step_size_up=1234.567)),
    ("LambdaLR", dict(lr_lambda=lambda t: 0.9999**t)),
    ("LambdaLR", dict(lr_lambda=lambda t: 0.5 ** (t // 10**8) * (1 + t % 3) / 3)),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", FAR, ids=lambda case: case[0])
def test_far_steps_and_exact_boundaries_in_float32(case):
    steps = [0, 10**4, 2**24 + 1, 2**25 + 3, 10**8 - 1, 10**8, 10**8 + 1, LAST - 1, LAST]
    steps += np.random.default_rng(0).integers(0, LAST, 40).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, wanted = torch_scheduler(optimizer, case), []
    for step in steps:
        scheduler.step(step)  # Given the step, torch uses its own closed form.
        wanted.append(optimizer.param_groups[0]["lr"])
    assert np.abs(traced(our_schedule(case), steps) - wanted).max() < 1e-6 * 0.1


def test_a_sequence_switches_on_its_exact_step_and_takes_optax_schedules_and_numbers():
    rate = schedules.sequential([1.0, optax.linear_schedule(2.0, 4.0, 2), 7.0], [10**8, 10**8 + 5])
    steps = 10**8 + np.array([-1, 0, 1, 4, 5])
    assert traced(rate, steps).tolist() == rate(steps).tolist() == [1, 2, 3, 4, 7]


def test_the_cosines_tail_keeps_its_digits():
    rate, step = schedules.cosine_annealing(1.0, 10**5), 10**5 - 1
    assert traced(rate, [step]) == pytest.approx(
        (1 + math.cos(math.pi * step / 1e5)) / 2, rel=1e-5, abs=0
    )


def test_one_cycle_holds_its_final_rate():
    rate = schedules.one_cycle(1.0, 10, anneal_strategy="linear")
    assert rate(11) == rate(1000) == pytest.approx(1 / 25 / 1e4)


def test_scaled_product_and_per_epoch():
    decay = schedules.exponential(8.0, 0.5)
    rate = schedules.per_epoch(schedules.product(schedules.scaled(decay, 3), lambda t: t + 1), 2)
    np.testing.assert_allclose(traced(rate, range(6)), [24, 24, 24, 24, 18, 18], rtol=1e-6)


@pytest.mark.parametrize("flip_sign", [False, True])
def test_as_a_transformation(flip_sign):
    tx = optax.chain(schedules.step(0.5, 1, 0.5).transform(flip_sign=flip_sign))
    state, grads = tx.init(None), {"w": jnp.ones(1, jnp.bfloat16)}
    for wanted in (0.5, 0.25):
        updates, state = tx.update(grads, state, None, active=True)
        assert updates["w"].dtype == jnp.bfloat16
        assert updates["w"] == (-wanted if flip_sign else wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t / 5 if t < 5 else 1.0,
        lambda t: min(1.0, (t + 1) / 5),
        lambda t: math.cos(t / 50),
        lambda t: 0.5 if t in (2, 3) else 1.0,
        lambda t: 0.5 if isinstance(t, int) else 0.25 * float(t),
    ],
)
@pytest.mark.parametrize("name", ["LambdaLR", "MultiplicativeLR"])
def test_a_function_without_a_closed_form_needs_total_steps(name, function):
    case = (name, dict(lr_lambda=function))
    with pytest.raises(jaxoptim.ConfigError, match="total_steps"):
        our_schedule(case)
    rate = our_schedule(case, total_steps=20)
    np.testing.assert_allclose(traced(rate, range(21)), torch_values(case, 20), rtol=1e-6)


def test_a_jax_function_traces_but_cannot_be_stored():
    rate = schedules.lambda_lr(2.0, lambda t: jnp.where(t < 2, 0.5, 1.0))
    assert traced(rate, range(3)).tolist() == [1, 1, 2]
    with pytest.raises(jaxoptim.ConfigError, match="tabulate"):
        encode(rate)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("CosineAnealingLR", {}, "Did you mean 'CosineAnnealingLR'"),
        ("CosineAnnealingLR", dict(lr=0.1), "needs the argument 'T_max'"),
        ("CosineAnnealingLR", dict(lr=0.1, t_max=5), "Did you mean 'T_max'"),
        ("CosineAnnealingLR", dict(lr=0.1, T_max=0), "T_max should be greater than 0"),
        ("StepLR", dict(lr=math.nan, step_size=1), "lr should be a number"),
        ("StepLR", dict(lr=0.1, step_size=1.5), "step_size should be a valid integer"),
        ("StepLR", dict(lr=0.1, step_size=1, last_epoch=3), "from_torch"),
        ("LinearLR", dict(lr=0.1, start_factor=0), "start_factor"),
        ("OneCycleLR", dict(max_lr=0.1), "total_steps is needed"),
        ("CyclicLR", dict(base_lr=0, max_lr=1, mode="square"), "'triangular'"),
        ("LambdaLR", dict(lr=0.1, lr_lambda=3), "lr_lambda should be callable"),
        ("SequentialLR", dict(schedulers=[1.0, 2.0], milestones=[]), "1 rising steps"),
        (
            "ChainedScheduler",
            dict(schedulers=[1.0, schedules.cosine_annealing(1, 5, 0.1)]),
            "not a product",
        ),
        ("ReduceLROnPlateau", {}, "reduce_on_plateau"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        jaxoptim.schedule(name, **arguments)
