"""`average_weights` against torch's `AveragedModel`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import swa_utils

import jaxoptim
from jaxoptim import Average, Group, Recipe, Run, average_weights, averaged_params
from tests.cases import jit_step

PARAMS = {"w": jnp.array([1.0, -2.0])}
GRADS = [{"w": jnp.array([np.sin(step), 1.0])} for step in range(12)]


def trained(tx, grads=GRADS, params=PARAMS, state=None):
    advance, state = jit_step(tx), tx.init(params) if state is None else state
    for each in grads:
        params, state = advance(each, state, params)
    return params, state


@pytest.mark.parametrize(
    ("decay", "settings", "first"),
    [
        (0.9, {}, -1),
        (0.9, {"copy_first": True}, 0),
        (0.9, {"start": 3, "every": 2}, 4),
        (None, {"start": 5}, 5),
    ],
)
def test_equals_torchs_averaged_model(decay, settings, first):
    model = torch.nn.ParameterDict({"w": torch.tensor([1.0, -2.0])})
    theirs = swa_utils.AveragedModel(model, avg_fn=decay and swa_utils.get_ema_avg_fn(decay))
    for step in range(-1, len(GRADS)):
        if step >= 0:
            model["w"].data -= 0.1 * torch.tensor(np.array(GRADS[step]["w"]))
        if step in range(first, len(GRADS), settings.get("every", 1)):
            theirs.update_parameters(model)
    params, state = trained(average_weights(jaxoptim.sgd(0.1), decay, **settings))
    np.testing.assert_allclose(params["w"], model["w"].detach(), rtol=1e-6)
    np.testing.assert_allclose(averaged_params(state, params)["w"], theirs.module["w"].data, 1e-6)
    assert int(state.samples) == int(theirs.n_averaged)


def test_an_accumulating_call_is_not_an_update_inside_or_outside_the_accumulator():
    params, state = trained(average_weights(optax.sgd(0.1), 0.5), GRADS[:3])
    wanted, twice = averaged_params(state, params)["w"], [g for g in GRADS[:3] for _ in range(2)]
    for tx in (
        average_weights(jaxoptim.accumulate(optax.sgd(0.1), 2), 0.5),
        average_weights(optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(), 0.5),
        jaxoptim.accumulate(average_weights(optax.sgd(0.1), 0.5), 2),
        optax.chain(average_weights(jaxoptim.accumulate(optax.sgd(0.1), 2), 0.5)),
    ):
        params, state = trained(tx, twice)
        np.testing.assert_allclose(averaged_params(state, params)["w"], wanted, rtol=1e-6)


def test_half_precision_is_averaged_in_float32():
    params = {"w": jnp.ones(2, jnp.bfloat16)}
    params, state = trained(average_weights(jaxoptim.sgd(0.5), 0.9999), [params], params)
    np.testing.assert_allclose(state.average["w"], 1 - 0.5e-4, rtol=1e-7)
    assert averaged_params(state, params)["w"].dtype == jnp.bfloat16


def test_a_recipes_average_survives_a_checkpoint_and_leaves_frozen_parameters_alone(tmp_path):
    groups = [Group("ice", None, params=["ice"]), Group("all", "SGD", {"lr": 0.1})]
    run = Run.start(PARAMS | {"ice": jnp.ones(1)}, Recipe(groups, average=Average(0.9, start=1)))
    grads = [each | {"ice": jnp.ones(1)} for each in GRADS]
    params, state = trained(run.tx, grads[:5], run.params)
    jaxoptim.save(
        tmp_path / "run", dataclasses.replace(run, params=params, opt_state=state, step=5)
    )
    again = jaxoptim.restore(tmp_path / "run")
    params, state = trained(again.tx, grads[5:], again.params, again.opt_state)
    _, unbroken = trained(run.tx, grads, run.params)
    np.testing.assert_array_equal(averaged_params(state, params)["w"], unbroken.average["w"])
    assert again.recipe == run.recipe
    assert isinstance(state.average["ice"], optax.MaskedNode)


def test_under_nnx():
    model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, average_weights(jaxoptim.sgd(1.0), 0.75), wrt=nnx.Param)
    before = model.kernel[...]
    optimizer.update(model, nnx.grad(lambda model: model.kernel[...].sum())(model))
    nnx.update(model, averaged_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
    np.testing.assert_allclose(model.kernel[...], before - 0.25, rtol=1e-6)


def test_bad_input_is_named():
    with pytest.raises(jaxoptim.ConfigError, match="decay"):
        average_weights(jaxoptim.sgd(), 1.5)
    tx = average_weights(jaxoptim.sgd())
    with pytest.raises(jaxoptim.TreeError, match="reads the parameters"):
        tx.update(PARAMS, tx.init(PARAMS))
