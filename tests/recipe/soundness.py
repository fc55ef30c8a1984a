"""Checks that every accepted recipe must pass."""

import math

import jax
import jax.numpy as jnp

from jaxoptim import Recipe


def assert_sound(recipe):
    """It builds and survives JSON, and its rates are numbers and can be traced."""
    recipe.build()
    assert Recipe.from_json(recipe.to_json()) == recipe
    for group in recipe.groups:
        assert not any(math.isnan(group.rate(step)) for step in (0, 1, 7)), "A rate is NaN."
        assert jax.eval_shape(group.rate, jnp.int32(0)).shape == ()
