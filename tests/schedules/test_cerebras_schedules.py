import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoptim
from jaxoptim.core.data import decode, encode
from jaxoptim.core.registry import SCHEDULES

DATA = pathlib.Path(__file__).parents[1] / "data"
CASES = json.loads((DATA / "cerebras_schedules.json").read_text())["cases"]
COMPOSED = json.loads((DATA / "cerebras_compositions.json").read_text())["cases"]
every_case = pytest.mark.parametrize("case", CASES + COMPOSED, ids=lambda case: case["name"])
DECAY_SPELLING = {
    "initial_learning_rate": "initial_val",
    "end_learning_rate": "end_val",
    "learning_rate": "val",
    "learning_rates": "vals",
    "base_lr": "base_val",
    "max_lr": "max_val",
}


def cerebras(name, **arguments):
    return jaxoptim.schedule(name, source="cerebras", **arguments)


def build(case):
    arguments = dict(case["kwargs"])
    if "schedulers" in arguments:
        arguments["schedulers"] = [build(part) for part in arguments["schedulers"]]
    if "scheduler" in arguments:
        arguments["scheduler"] = build(arguments["scheduler"])
    return cerebras(case["name"], **arguments)


@every_case
def test_matches_the_recording(case):
    schedule, recorded = build(case), np.array(case["lr"])
    steps, bound = np.arange(len(recorded)), 1e-6 * recorded.max()
    np.testing.assert_allclose(schedule(steps), recorded, rtol=0, atol=bound)
    assert decode(json.loads(json.dumps(encode(schedule)))) == schedule

    steps = np.concatenate([steps, [1000, 2**24 + 1, 10**9 + 7, 2**31 - 1]])
    exact = schedule(steps)
    np.testing.assert_allclose(jax.jit(schedule)(jnp.asarray(steps)), exact, rtol=1e-6, atol=bound)


def test_every_scheduler_has_a_recording():
    names = {e.name for e in SCHEDULES if e.source == "cerebras" and not e.name.endswith("WD")}
    assert names == {case["name"] for case in CASES + COMPOSED}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_weight_decay_variant_is_the_same_schedule(case):
    arguments = {DECAY_SPELLING.get(key, key): value for key, value in case["kwargs"].items()}
    assert cerebras(case["name"].removesuffix("LR") + "WD", **arguments) == build(case)


def test_a_warm_up_starts_at_exactly_zero_and_keeps_its_digits():
    warm_up = cerebras("LinearLR", initial_learning_rate=0, end_learning_rate=1, total_iters=56888)
    np.testing.assert_allclose(jax.jit(warm_up)(jnp.arange(3)), np.arange(3) / 56888, rtol=1e-6)


def test_scale_per_param_takes_the_groups_factor():
    assert cerebras("ScalePerParamLR", scheduler=0.5, adjust_learning_rate=0.25)(7) == 0.125


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Linear", {}, "Did you mean 'Linear"),
        ("StepLR", dict(initial_learning_rate=1, step_size=2), "needs the argument 'gamma'"),
        ("ConstantWD", dict(val=-1), "ConstantWD: val should be greater"),
        ("CosineAnnealingWarmRestarts", dict(initial_learning_rate=1, T_0=2, T_mult=2), "T_mult"),
        ("PiecewiseConstantLR", dict(learning_rates=[1, 2], milestones=[1, 2]), "milestones"),
        ("ChainedLR", dict(schedulers=[0.1, 0.2]), r"schedulers\[1\] should have an initial"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        cerebras(name, **arguments)
