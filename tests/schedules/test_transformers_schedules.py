"""Hugging Face's schedules, by name and from live schedulers, against transformers itself."""

import jax
import numpy as np
import pytest

import jaxoptim
from jaxoptim.core.registry import SCHEDULES

CASES = [
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("linear", {}),
    ("cosine", {"num_cycles": 1.5}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("cosine_with_min_lr", {"min_lr": 0.01}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2}),
    ("cosine_warmup_with_min_lr", {"min_lr": 0.01, "warmup_lr_rate": 0.1}),
    ("polynomial", {"power": 0.5, "lr_end": 0.01}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 5}),
    ("warmup_stable_decay", {"num_decay_steps": 9, "min_lr_ratio": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 38.5, "decay_type": "1-sqrt"}),
    ("warmup_stable_decay", {"num_decay_steps": 9, "warmup_type": "cosine"}),
    ("warmup_stable_decay", dict(num_decay_steps=9, warmup_type="1-sqrt", decay_type="linear")),
]


def assert_accurate(name, rate, wanted):
    """Checks the error relative to the highest rate. With -s it prints docs/parity.md's figures."""
    steps = np.arange(len(wanted))
    ours = rate(steps), np.asarray(jax.jit(rate)(steps), np.float64)
    wide, narrow = (np.abs(each - wanted).max() / max(wanted) for each in ours)
    print(f"\n{name}: {wide:.1e} in float64, {narrow:.1e} in float32")
    assert wide < 1e-12
    assert narrow < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("warmup", [0, 1, 7, 4.3])
@pytest.mark.parametrize(("name", "extra"), CASES)
def test_each_equals_transformers(name, extra, warmup):
    import transformers

    from tests.bridges.schedulers.stepping import assert_goes_on, stepped, translate

    scheduler = stepped(lambda o: transformers.get_scheduler(name, o, warmup, 40, dict(extra)))
    steps = {"num_warmup_steps": warmup, "num_training_steps": 40}
    steps = {k: v for k, v in steps.items() if k in SCHEDULES.find(name, "transformers").spelling}
    rate = jaxoptim.schedule(name, source="transformers", lr=0.1, **steps, **extra)
    wanted = [0.1 * scheduler.lr_lambdas[0](step) for step in range(60)]
    assert_accurate(name, rate, wanted)
    assert_goes_on(translate(scheduler), scheduler, end=60)  # It needs no length.


@pytest.mark.slow
def test_the_cases_cover_the_registry_and_the_registry_covers_the_trainer():
    import transformers

    ours = {entry.name for entry in SCHEDULES if entry.source == "transformers"}
    assert ours == {name for name, _ in CASES}
    with_metric = {"reduce_lr_on_plateau", "greedy"}
    assert ours == {kind.value for kind in transformers.SchedulerType} - with_metric


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("linear", {}, "needs the argument 'num_training_steps'"),
        ("linear", {"num_training_steps": -1}, "num_training_steps should be greater"),
        ("cosine", {"num_training_steps": 9, "min_lr": 0.1, "min_lr_rate": 0.1}, "only one"),
        ("warmup_stable_decay", {"num_decay_steps": 2}, "or num_stable_steps"),
        ("warmup_stable_decay", {"num_decay_steps": 2, "decay_type": "cos"}, "'cosine'"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        jaxoptim.schedule(name, source="transformers", lr=0.1, num_warmup_steps=2, **arguments)
