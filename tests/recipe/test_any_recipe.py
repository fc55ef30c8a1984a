"""Random recipes survive JSON and a checkpoint, and mangled JSON is refused."""

import dataclasses
import functools
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoptim
from jaxoptim import ConfigError, Recipe, Run
from jaxoptim.core.registry import SCHEDULES
from tests.cases import every_optimizer, jit_step
from tests.mangling import WIDTH, damaged, mangled
from tests.recipe.drawing import draw_recipe, draw_schedule
from tests.recipe.soundness import assert_sound
from tests.training.runs import assert_same, assert_same_run

STEPS = np.arange(12)


def tree(seed, half=False):
    rng = np.random.default_rng(seed)

    def leaf(dtype=jnp.float32):
        return jnp.asarray(rng.standard_normal((2, 3)), dtype)

    return {
        "a": {"w": leaf()},
        "b": {"w": leaf(jnp.bfloat16 if half else None), "v": leaf()},
        "c": {"w": leaf()},
    }


@pytest.mark.parametrize("entry", list(SCHEDULES), ids=lambda entry: f"{entry.source}.{entry.name}")
def test_every_schedule_gives_the_same_rates_after_json(entry):
    for seed in range(2 * WIDTH):
        rng = random.Random(f"{entry.name}{seed}")
        recipe = draw_recipe(rng, rate=draw_schedule(rng, entry))
        again = Recipe.from_json(recipe.to_json())
        assert (again, hash(again), again.to_json()) == (recipe, hash(recipe), recipe.to_json())
        np.testing.assert_array_equal(again.rate("a.w", STEPS), recipe.rate("a.w", STEPS))


def goes_on_the_same(recipe, folder):
    """Saves at step 3, in the middle of any window, and compares 4 more steps to the bit."""
    draw = functools.partial(tree, half=recipe.master_weights)

    def go_on(run, advance, steps):
        params, state = run.params, run.opt_state
        for step in range(run.step, run.step + steps):
            params, state = advance(draw(step + 1), state, params, value=1.0 + step % 3)
        return dataclasses.replace(run, params=params, opt_state=state, step=run.step + steps)

    start = Run.start(draw(0), recipe)
    run = go_on(start, advance := jit_step(start.tx), 3)
    jaxoptim.save(folder, run)
    restored = jaxoptim.restore(folder)
    assert restored.recipe == recipe
    assert_same_run(restored, run)
    end = go_on(run, advance, 4)
    assert_same_run(go_on(restored, jit_step(restored.tx), 4), end)
    assert_same(jax.tree.map(jnp.shape, end.opt_state), jax.tree.map(jnp.shape, start.opt_state))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(end.params))
    assert (end.params["a"]["w"] != start.params["a"]["w"]).any()


@pytest.mark.parametrize("seed", range(3 * WIDTH))
def test_a_recipe_continues_identically_after_a_checkpoint(seed, tmp_path):
    goes_on_the_same(draw_recipe(random.Random(seed)), tmp_path)


@pytest.mark.slow
@every_optimizer
def test_every_optimizer_continues_identically_in_a_random_recipe(entry, tmp_path):
    goes_on_the_same(draw_recipe(random.Random(entry.source + entry.name), entry), tmp_path)


@pytest.mark.parametrize("seed", range(10 * WIDTH))
def test_mangled_json_is_refused_or_gives_a_valid_recipe(seed):
    rng = random.Random(seed)
    text = draw_recipe(rng).to_json()
    for _ in range(10):
        harm, document = mangled(rng, json.loads(text))
        for what, changed in ((harm, json.dumps(document)), damaged(rng, text.encode())):
            print(what)
            try:
                recipe = Recipe.from_json(changed)
            except ConfigError:
                continue
            assert_sound(recipe)
