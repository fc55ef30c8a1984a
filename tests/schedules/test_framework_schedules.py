"""The closed forms of recap, consistency, Emmental and SLM-Lab keep their digits in float32."""

import jax
import numpy as np
import pytest

import jaxoptim
from jaxoptim.schedules.stretch import Strided
from jaxoptim.schedules.warmups import WarmedUp

LONG = 2**30 + 1
STEPS = np.array([0, 1, 2**24 + 1, LONG - 1, LONG, LONG + 1, LONG + 50, LONG + 101, 2**31 - 1])
LINEAR = jaxoptim.schedule("linear", "emmental", lr=1.0, total_steps=LONG + 100, warmup_steps=LONG)


def recap(kind, **arguments):
    return jaxoptim.schedule(kind, "recap", learning_rate=1.0, num_ramp_steps=LONG, **arguments)


@pytest.mark.parametrize(
    ("schedule", "at_long_plus_50"),
    [
        (recap("linear_ramp_to_constant"), 1),
        (recap("linear_ramp_to_cosine", final_learning_rate=0, final_num_steps=LONG + 100), 0.5),
        (jaxoptim.schedule("warmup_linear_flat", "consistency", lr=1.0, total_steps=LONG), 1),
        (jaxoptim.schedule("LinearToMin", "slm_lab", lr=1.0, frame=LONG, min_factor=0.25), 0.25),
        (WarmedUp(LINEAR, 1.0, LONG, min_lr=0.1), 0.5),
        (Strided(jaxoptim.schedules.multi_step(1.0, [LONG], 0.5), stride=64, start=1), 0.5),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_late_steps(schedule, at_long_plus_50):
    assert schedule(LONG + 50) == pytest.approx(at_long_plus_50, abs=1e-12)
    np.testing.assert_allclose(jax.jit(schedule)(STEPS), schedule(STEPS), rtol=0, atol=1e-6)
