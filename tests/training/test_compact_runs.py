"""A `Run` with compact state: converting it, saving it, and moving it to torch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridges
import jaxoptim
from jaxoptim import Group, Recipe, Run
from tests.transforms.test_compact import bits, both_storages, distance, stepper, tree

SHAPES = {"weight": (16, 64), "bias": (16,)}


def train(run, count):
    params, state, advance = run.params, run.opt_state, stepper(run.tx)
    for step in range(run.step, run.step + count):
        shapes = {name: x.shape for name, x in sorted(params.items())}
        params, state = advance(params, state, tree(step, jax.tree.leaves(params)[0].dtype, shapes))
    return replace(run, params=params, opt_state=state, step=run.step + count)


def train_in_torch(model, optimizer, steps):
    for step in steps:
        for name, grad in tree(step, shapes=dict(sorted(SHAPES.items()))).items():
            model.get_parameter(name).grad = torch.tensor(np.asarray(grad))
        optimizer.step()
    return {name: x.numpy().copy() for name, x in model.state_dict().items()}


def in_torch():
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 16)
    return model, torch.optim.AdamW(model.parameters(), 3e-3)


def stored_as(run, compact):
    return run.with_optimizer(replace(run.recipe, compact=compact))


def started(dtype, shapes=SHAPES, **fields):
    groups = [Group(name, "AdamW", {"lr": 0.01}, [name]) for name in shapes]
    return Run.start(tree(99, dtype, shapes), Recipe(groups, max_norm=1.0, **fields))


@pytest.mark.parametrize(("slots", "bound"), [("bfloat16", 0.005), ("int8", 0.05)])
def test_a_migrated_run_goes_compact_and_back_to_torch(slots, bound):
    model, optimizer = in_torch()
    start = train_in_torch(model, optimizer, range(5))
    run = train(stored_as(bridges.from_torch(model, optimizer), slots), 5)
    assert jnp.dtype(slots) in {x.dtype for x in jax.tree.leaves(run.opt_state)}
    assert not [note for note in run.notes if "state" in note]
    expected = train_in_torch(model, optimizer, range(5, 15))

    assert distance(train(stored_as(run, None), 5).params, expected, start) < bound
    model, optimizer = in_torch()
    bridges.to_torch(run, model, optimizer)
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float32
    assert distance(train_in_torch(model, optimizer, range(10, 15)), expected, start) < bound


@both_storages
def test_expanding_and_compacting_again_keeps_the_slots_and_the_remainders(slots):
    run = train(started("bfloat16", compact=slots), 3)
    full = run.with_optimizer(replace(run.recipe, compact=None, master_weights=True))
    assert min(x.dtype.itemsize for x in jax.tree.leaves(full.opt_state) if x.ndim == 2) == 4
    old, new = run.opt_state.inner, stored_as(full, slots).opt_state.inner
    assert bits(new.inner) == bits(old.inner)
    for name, rest in old.remainders.items():
        np.testing.assert_allclose(np.int32(new.remainders[name]), np.int32(rest), atol=1)


@both_storages
@pytest.mark.parametrize("towers", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_a_resume_is_bit_exact(slots, towers, tmp_path):
    shapes = {f"w{index}": (4, 32) for index in range(towers)}
    run = train(started("bfloat16", shapes, compact=slots), 3)
    jaxoptim.save(tmp_path, run)
    restored = jaxoptim.restore(tmp_path)
    assert restored.recipe == run.recipe
    one, other = train(run, 2), train(restored, 2)
    assert bits((one.params, one.opt_state)) == bits((other.params, other.opt_state))


def test_a_restore_says_that_a_slot_keeps_its_saved_dtype(tmp_path):
    narrow, wide = jaxoptim.adam(mu_dtype=jnp.bfloat16), jaxoptim.adam()
    jaxoptim.save(tmp_path, train(Run.start(tree(0), narrow), 1))
    assert not jaxoptim.restore(tmp_path, tx=narrow).notes
    run = jaxoptim.restore(tmp_path, tx=wide)
    assert "'adam:exp_avg:a'" in run.notes[0]
    assert "run.with_optimizer" in run.notes[0]
    assert jaxoptim.slots_by_name(run.with_optimizer(wide).opt_state)["a"]["exp_avg"].dtype == "f4"
