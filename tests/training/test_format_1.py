"""A checkpoint of format 1, which every later release must open and continue from.

Never write it again: a change that breaks this test needs a new format, and a reader for this one.
format-1.json has what the release that wrote it held at the save, and eight steps later.
"""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxoptim
from jaxoptim.core.names import named_leaves
from tests.training.runs import advance

FIXTURE = pathlib.Path(__file__).with_name("format-1")
RECORDED = FIXTURE.with_suffix(".json")


def as_lists(tree):
    return {name: np.asarray(x, np.float32).tolist() for name, x in named_leaves(tree).items()}


@pytest.mark.every_version
def test_format_1_opens_and_continues():
    run, recorded = jaxoptim.restore(FIXTURE), json.loads(RECORDED.read_text())
    assert (run.step, run.notes) == (9, ("Written by jaxoptim 0.1.0.",))
    assert run.origins == {"dense.kernel": ("fc.weight", "linear")}
    assert run.recipe.accumulation.every == 2
    assert isinstance(run.params, nnx.State)
    assert type(run.params["half"]) is nnx.Param
    assert run.params["half"].dtype == jnp.bfloat16
    assert as_lists(run.params) == recorded["params"]
    assert as_lists(jaxoptim.slots_by_name(run.opt_state)) == recorded["slots"]
    assert run.buffers["mean"].tolist() == [0.25, 0.5]
    assert jax.random.key_data(run.buffers["key"]).tolist() == [0, 7]

    later = advance(run, 8, value=1.0)
    # L-BFGS divides by small differences, which magnifies another processor's rounding.
    for name, values in as_lists(later.params).items():
        np.testing.assert_allclose(values, recorded["later"][name], rtol=1e-3, err_msg=name)
