"""A run says when one of its parts has fallen behind the others."""

import dataclasses

import jax.numpy as jnp
import pytest

import jaxoptim
from jaxoptim import Run

PARAMS = {"w": jnp.ones(2)}


def test_a_step_that_was_not_brought_up_to_date_gets_a_warning(tmp_path):
    run = Run.start(PARAMS, jaxoptim.adam())
    params, state = jaxoptim.step(run.tx, PARAMS, run.opt_state, run.params)
    run = dataclasses.replace(run, params=params, opt_state=state)
    with pytest.warns(UserWarning, match=r"run\.step is 0, but its optimizer has made 1"):
        jaxoptim.save(tmp_path, run)
    with pytest.warns(UserWarning, match=r"run\.step is 0"):
        run.train_state(None)


def test_batch_statistics_that_were_left_behind_get_a_warning():
    run = Run.start(PARAMS, jaxoptim.adam(), buffers={"batch_stats": {"mean": jnp.zeros(2)}})
    state = run.train_state(None).apply_gradients(grads=PARAMS)
    with pytest.warns(UserWarning, match="batch_stats of step 0"):
        Run.from_train_state(state, continues=run)
