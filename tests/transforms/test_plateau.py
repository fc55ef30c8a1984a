import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim.core.names import named_leaves
from tests.cases import error, jit_step, random_tree, set_grads, torch_factory, torch_params

pytestmark = pytest.mark.usefixtures("x64")

METRICS = np.cumsum(np.random.default_rng(0).normal(0, 0.1, 60)) + 0.2
METRICS[7] = np.nan


def in_torch(name, rates, settings, every=1):
    params = torch_params(random_tree(0))
    groups = [{"params": [p], "lr": lr} for p, lr in zip(params.values(), rates, strict=True)]
    optimizer = torch_factory(name)(groups)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings)
    for index, metric in enumerate(METRICS):
        set_grads(params, random_tree(index + 1))
        optimizer.step()
        if index % every == 0:
            scheduler.step(metric)
    assert optimizer.param_groups[0]["lr"] < rates[0]
    return params


def in_jax(tx):
    params, advance = random_tree(0), jit_step(tx)
    state = tx.init(params)
    for index, metric in enumerate(METRICS):
        params, state = advance(random_tree(index + 1), state, params, value=metric)
    return named_leaves(params)


@pytest.mark.parametrize(
    "name", ["AdamW", "Adafactor", "ASGD"]
)  # The last two are not linear in η.
@pytest.mark.parametrize(
    "settings",
    [
        dict(patience=2, factor=0.5, min_lr=0.02),
        dict(mode="max", patience=0, cooldown=3, factor=0.7, threshold=0.3),
        dict(patience=1, threshold_mode="abs", threshold=0.1, factor=0.6, eps=0.01),
        dict(mode="max", patience=1, threshold_mode="abs", eps=0.0),
    ],
)
def test_follows_torch_in_every_tower(name, settings):
    a, b = (jaxoptim.optimizer(name, lr=lr) for lr in (0.5, 0.01))
    tx = jaxoptim.reduce_on_plateau(optax.chain(jaxoptim.towers({"a.*": a}, b)), **settings)
    start = named_leaves(random_tree(0))
    assert error(in_jax(tx), in_torch(name, (0.5, 0.01), settings), start) < 1e-9


def test_around_a_plain_optax_optimizer():
    settings, start = dict(patience=4, factor=0.5), named_leaves(random_tree(0))
    tx = jaxoptim.reduce_on_plateau(
        jaxoptim.towers({"a.*": optax.adam(0.1)}, jaxoptim.adam(0.2)), **settings
    )
    assert error(in_jax(tx), in_torch("Adam", (0.1, 0.2), settings), start) < 1e-9
    with pytest.raises(jaxoptim.ConfigError, match="min_lr needs the learning rate"):
        jaxoptim.reduce_on_plateau(optax.adam(0.1), min_lr=0.01).init(start)


def test_a_metric_reported_between_updates_under_nnx():
    def as_model(tree):
        return nnx.Dict({k: nnx.Dict(w=nnx.Param(v["w"])) for k, v in tree.items()})

    model, settings = as_model(random_tree(0)), dict(patience=1, factor=0.5)
    optimizer = nnx.Optimizer(
        model, jaxoptim.reduce_on_plateau(jaxoptim.sgd(0.1), **settings), wrt=nnx.Param
    )
    advance = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for index, metric in enumerate(METRICS):
        advance(model, optimizer, nnx.state(as_model(random_tree(index + 1))))
        if index % 3 == 0:
            optimizer.opt_state = jaxoptim.report_metric(optimizer.opt_state, metric)
    wanted = in_torch("SGD", (0.1, 0.1), settings, every=3)
    assert error(named_leaves(nnx.state(model)), wanted, named_leaves(random_tree(0))) < 1e-9


def test_no_metric_is_lost_silently():
    state = jaxoptim.reduce_on_plateau(jaxoptim.sgd()).init(jnp.ones(1))
    with pytest.raises(jaxoptim.TreeError, match="not been read"):
        jaxoptim.report_metric(jax.jit(jaxoptim.report_metric)(state, 1.0), 2.0)
    with pytest.raises(jaxoptim.TreeError, match="reduce_on_plateau"):
        jaxoptim.report_metric(state.inner, 1.0)
