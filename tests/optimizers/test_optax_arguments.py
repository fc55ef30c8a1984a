"""A script that was written for optax, with our factory swapped in."""

import functools
import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import bridges
import jaxoptim
from jaxoptim import ConfigError
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES
from tests.cases import assert_same, random_tree, train
from tests.devices.cases import required_arguments
from tests.optimizers.sessions import each
from tests.registries import isolate

THEIRS = {
    name: getattr(package, name)
    for package in (optax.contrib, optax)
    for name in jaxoptim.__all__
    if callable(getattr(package, name, None)) and name.islower()
}
REQUIRED = {"learning_rate": 0.1, "sync_period": 3, "slow_step_size": 0.5}
REQUIRED |= {"fast_optimizer": optax.sgd(0.1)}
GRADS = [random_tree(seed) for seed in range(1, 6)]


def builds_or_explains(factory, *values, **named):
    try:
        return hasattr(factory(*values, **named), "update")
    except ConfigError as error:
        return len(str(error)) > 20 and "has no argument" not in str(error)


@pytest.mark.parametrize("name", THEIRS)
def test_no_argument_of_optax_ends_in_a_bare_type_error(name):
    ours, parameters = getattr(jaxoptim, name), inspect.signature(THEIRS[name]).parameters
    defaults = {key: REQUIRED.get(key, p.default) for key, p in parameters.items()}
    required = {key: defaults[key] for key in defaults if key in REQUIRED}
    for key, default in defaults.items():
        for value in default, None, True, 0.5, jnp.bfloat16, jnp.ones(2):
            assert builds_or_explains(ours, **required | {key: value}), key
    by_place = [defaults[key] for key, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    for count in range(len(by_place) + 1):
        assert builds_or_explains(ours, *by_place[:count])
    assert pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("adam", (0.1,), dict(nesterov=True)),
        ("adam", (0.1, 0.8, 0.9, 1e-3, 0.05), {}),
        (
            "adamw",
            (0.1, 0.8, 0.9, 1e-3, 0.05, None, 0.3, {"a": True, "b": False}),
            dict(nesterov=True),
        ),
        ("sgd", (0.1, None, False, None), {}),
        ("rmsprop", (0.1, 0.9, 1e-3, 0.0, False, True, None), {}),
        ("adadelta", (0.1, 0.9, 1e-3, 0.3), dict(weight_decay_mask={"a": True, "b": False})),
    ],
)
def test_optaxs_arguments_give_optaxs_result(name, values, named):
    ours, theirs = (getattr(each, name)(*values, **named) for each in (jaxoptim, optax))
    start, grads = random_tree(0, float), [random_tree(seed, float) for seed in range(1, 6)]
    assert_same(train(ours, start, grads)[0], train(theirs, start, grads)[0], 1e-12, 1e-12)


def test_inject_hyperparams_takes_optaxs_arguments():
    def trained(package):
        inject = optax.inject_hyperparams(package.adamw, static_args=["mu_dtype"])
        tx = inject(0.1, weight_decay=0.1, mu_dtype=jnp.float32, eps_root=0.1)
        return train(tx, random_tree(0), GRADS[:2])[0]

    assert_same(trained(jaxoptim), trained(optax), atol=1e-5)


def test_optaxs_arguments_are_no_settings_of_a_class_that_reuses_a_factory(monkeypatch):
    isolate(monkeypatch)
    factory = functools.partial(jaxoptim.adam, eps=1e-6)
    jaxoptim.extend.register("Mine", source="my_lab", spelling={"betas": ("b1", "b2")})(factory)
    assert OPTIMIZERS.find("Mine", "my_lab").spelling == OPTIMIZERS.find("Adam", "torch").spelling


def test_a_refusal_shows_the_way():
    with pytest.raises(ConfigError, match=r"mu_dtype.*bfloat16.*compact"):
        jaxoptim.adam(0.1, mu_dtype=jnp.int8)
    with pytest.raises(TypeError, match="Did you mean 'nesterov'"):
        jaxoptim.adam(0.1, nesterow=True)
    with pytest.raises(ConfigError, match="no argument 'nesterov'"):
        jaxoptim.optimizer("Adam", nesterov=True)  # It is no argument of torch's.


def test_a_nesterov_run_does_not_go_back_to_torchs_adam():
    model, tx = torch.nn.Linear(2, 2), jaxoptim.adam(nesterov=True)
    params = bridges.from_torch(model, None).params
    run = jaxoptim.Run(params=params, buffers={}, opt_state=tx.init(params), tx=tx, step=0)
    with pytest.raises(jaxoptim.MigrationError, match="optax_adam"):
        bridges.to_torch(run, model, torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize("key", ["learning_rate", "lr", "weight_decay"])
def test_update_refuses_a_hyperparameter(key):
    tx, params = jaxoptim.guard(optax.chain(jaxoptim.adam()), 1.0), random_tree(0)
    with pytest.raises(ConfigError, match=f"update does not take {key}="):
        tx.update(params, tx.init(params), params, **{key: 0.1})


def test_the_ways_to_set_the_rate_at_each_update():
    tx, params = jaxoptim.sgd(1.0), {"w": jnp.ones(2)}
    updates, _ = tx.update(params, tx.init(params), params, adjust_rate=lambda _: 0.25)
    assert_same(updates, {"w": jnp.full(2, -0.25)})
    tx = optax.inject_hyperparams(jaxoptim.sgd)(learning_rate=1.0)
    state = tx.init(params)
    state.hyperparams["learning_rate"] = jnp.array(0.25)
    assert_same(tx.update(params, state, params)[0], updates)


RATES = {"lr", "end", "max_lr", "base_lr", "eta_min", "value", "values", "learning_rate"}
RATES |= {"final_learning_rate", "learning_rate_values"}
RATES |= {"lr_min", "warmup_lr_init", "lr_scale", "lr_end", "min_lr", "min_lr_ratio"}
RATES |= {"warmup_lr_rate"}
SWEPT = [e for e in SCHEDULES if RATES & {*e.spelling.values()} and not e.name.endswith("WD")]


@each(SWEPT, fast=["torch.OneCycleLR", "torch.CosineAnnealingLR", "transformers.polynomial"])
def test_the_rates_of_each_schedule_may_be_traced(entry):
    arguments = required_arguments(entry) | (
        {"total_steps": 50}
        if "max_lr" in entry.spelling and "total_steps" in entry.spelling
        else {}
    )
    arguments |= {"lr_lambda": lambda step: 1 / (1 + step)} if "lr_lambda" in arguments else {}
    arguments |= {k: 5 for k in ("num_warmup_steps", "warmup_t") if k in entry.spelling}
    # Floors and starts differ from the peak, so that each of them shows.
    lows = [key for key in entry.spelling if re.search("min|end$|warmup_lr", key) and key in RATES]
    arguments |= {key: 0.1 ** (3 + index) for index, key in enumerate(lows)}
    steps = np.array([0, 3, 20, 200, 999, 1200])

    def rates(scale, steps=steps):
        given = {k: arguments.get(k, 0.01) for k, ours in entry.spelling.items() if ours in RATES}
        return entry.build(arguments | jax.tree.map(lambda rate: scale * rate, given))(steps)

    swept = jax.jit(jax.vmap(rates), compiler_options={"xla_backend_optimization_level": 0})
    expected = [rates(0.5), rates(2.0)]
    np.testing.assert_allclose(swept(jnp.array([0.5, 2.0])), expected, rtol=1e-5, atol=1e-8)


@pytest.mark.slow
def test_vmap_sweeps_the_peak_of_a_run():
    def trained(peak):
        rate = jaxoptim.schedules.sequential([peak, jaxoptim.schedules.one_cycle(peak, 5)], [1])
        return train(jaxoptim.adamw(rate), random_tree(0), GRADS[:3])[0]

    swept = jax.vmap(trained)(jnp.array([0.01, 0.1]))
    assert_same(jax.tree.map(lambda x: x[1], swept), trained(0.1))
