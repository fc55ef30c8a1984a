"""timm's flags. tests/originals/check_timm_runs.py compares the results with timm's own."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxoptim import ConfigError, Recipe, UnusedKeyWarning, read_config, step

CONFIG = {"opt": "adamw", "lr": 0.1, "sched": "cosine"}


def test_only_matrices_decay_also_after_json():
    recipe = read_config(CONFIG | {"sched": "none", "weight_decay": 0.5})
    params = {"w": jnp.ones((1, 1)), "b": jnp.ones(1), "pos_embed": jnp.ones((1, 1))}
    tx = Recipe.from_json(recipe.to_json()).build()
    params, _ = step(tx, {name: 0 * p for name, p in params.items()}, tx.init(params), params)
    np.testing.assert_allclose([params[n].item() for n in ("w", "b", "pos_embed")], [0.95, 1, 1])


@pytest.mark.parametrize(("opt", "lr"), [("sgd", 0.4), ("adamw", 0.2)])
def test_the_rate_follows_the_whole_batch(opt, lr):
    config = {"opt": opt, "sched": "none", "batch_size": 128, "grad_accum_steps": 2}
    assert read_config(config, world_size=4).rate("w", 0) == pytest.approx(lr)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lr": None}, "world_size="),
        ({"layer_decay": 0.75}, "layers="),
        ({"lr_noise": [0.4, 0.9]}, "lr_noise"),
        ({"sched": "plateau"}, "Plateau"),
        ({"opt": "kron"}, "'kron'.*not supported"),
        ({"warmup_epoch": 3}, "Did you mean 'warmup_epochs'"),
        ({"sched": "wsd", "decay_epochs": 900}, "sched"),
    ],
)
def test_errors_name_the_flag(flags, message):
    with pytest.raises(ConfigError, match=message):
        read_config(CONFIG | flags, steps_per_epoch=10)


def test_a_forks_own_setting_is_not_dropped_in_silence():
    with pytest.warns(UnusedKeyWarning, match="head_lr"):
        read_config(CONFIG | {"head_lr": 1.0}, steps_per_epoch=10)


@pytest.mark.parametrize("key", ["opt_args", "opt_kwargs"])
def test_further_arguments_of_the_optimizer_under_either_key(key):
    config = {"opt": "lamb", "sched": "none", "lr": 0.1, key: {"trust_clip": True}}
    assert read_config(config).groups[0].arguments["trust_clip"]
