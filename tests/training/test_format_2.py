"""A checkpoint of format 2, which every later release must open and continue from.

Never write it again. It holds the run of format-1/ with a few more buffers, so format-1.json has
its values too.
"""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxoptim
from tests.training.runs import advance, assert_same
from tests.training.test_format_1 import FIXTURE, RECORDED, as_lists


@pytest.mark.every_version
def test_format_2_opens_and_continues():
    checkpoints = jaxoptim.Checkpoints(FIXTURE.with_name("format-2"))
    assert (checkpoints.steps, checkpoints.position()) == ([9], {"epoch": 2})
    run, old = checkpoints.restore(), jaxoptim.restore(FIXTURE)
    assert (run.recipe, run.notes, run.origins) == (old.recipe, old.notes, old.origins)
    assert_same((run.params, run.opt_state), (old.params, old.opt_state))
    extra = {
        "codes": jnp.asarray([[-128, 127]], jnp.int8),
        "remainders": jnp.asarray([0, 255], jnp.uint8),
        "empty": jnp.zeros((0, 2)),
        "seen": 2**40,
    }
    assert_same(run.buffers, old.buffers | extra)

    later = json.loads(RECORDED.read_text())["later"]
    for name, values in as_lists(advance(run, 8, value=1.0).params).items():
        np.testing.assert_allclose(values, later[name], rtol=1e-3, err_msg=name)
