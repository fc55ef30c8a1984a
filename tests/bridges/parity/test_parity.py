import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import bridges
import jaxoptim


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_optaxs_rmsprop_is_not_torchs(dtype):
    report = bridges.check_parity(torch.optim.RMSprop, optax.rmsprop(0.01), dtype=dtype)
    assert (report.ok, bool(report), report.step) == (False, False, 1)
    assert f"FAILS: parameter {report.parameter!r} first differs from torch at step 1" in str(
        report
    )


def test_a_plain_optax_optimizer_that_matches_passes():
    report = bridges.check_parity(torch.optim.Adam, optax.adam(1e-3))
    assert report.ok
    assert 0 < report.error < report.bound == 1e-9


@pytest.mark.parametrize(
    ("theirs", "ours", "step", "slot"),
    [
        (torch.optim.Adam, jaxoptim.adam(b2=0.99), 1, "exp_avg_sq"),
        (torch.optim.Adam, jaxoptim.adam(eps=1e-9), 1, None),
        (torch.optim.SGD, jaxoptim.sgd(jaxoptim.schedules.step(1e-3, 50)), 51, None),
        (torch.optim.SGD, optax.scale(np.nan), 1, None),
        (torch.optim.ASGD, jaxoptim.asgd(t0=30), 32, "mu"),
        (torch.optim.LBFGS, optax.lbfgs(), 1, None),
    ],
)
def test_the_report_says_where_they_first_differ(theirs, ours, step, slot):
    report = bridges.check_parity(theirs, ours)
    assert (report.step, report.slot) == (step, slot)


def test_names_the_parameter_in_the_users_own_tree():
    def make(params):
        return torch.optim.SGD([{"params": params[:1], "lr": 0.5}, {"params": params[1:]}])

    params = {"z": jnp.ones(3), "a": jnp.ones(2)}
    assert bridges.check_parity(
        make, jaxoptim.towers({"z": optax.sgd(0.5)}, jaxoptim.sgd()), params
    )
    assert bridges.check_parity(make, jaxoptim.sgd(0.5), params).parameter == "a"


def test_leaves_global_settings_alone_and_refuses_bad_input():
    seed = torch.get_rng_state()
    bridges.check_parity(torch.optim.SGD, jaxoptim.sgd(), steps=2)
    assert (torch.get_default_dtype(), jnp.ones(1).dtype) == (torch.float32, "float32")
    assert torch.equal(seed, torch.get_rng_state())
    with pytest.raises(jaxoptim.ConfigError, match="needs a function"):
        bridges.check_parity(torch.optim.SGD([torch.ones(1)]), jaxoptim.sgd())
