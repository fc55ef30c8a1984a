"""A `Run` under `shard_state`: how it gets there, changes, and goes through a checkpoint."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

import bridges
import jaxoptim
from jaxoptim import Group, Recipe, Run, restore, save, shard_state
from jaxoptim.core.names import named_leaves
from tests.cases import assert_same
from tests.devices.test_shard_state import (
    assert_sharded_alike,
    by_step,
    every_mesh,
    make_mesh,
    on,
    shares,
    tree,
)

pytestmark = pytest.mark.slow
RECIPE = Recipe([Group("all", "AdamW", {"lr": 0.1})], max_norm=1.0)


def slot_shares(run):
    slots = jaxoptim.slots_by_name(run.opt_state)
    return {name: shares(own["exp_avg"]) for name, own in slots.items()}


def stepped(run):
    return jax.jit(by_step(run.tx))(run.params, run.opt_state, run.params)


@every_mesh
def test_a_migrated_run_is_sharded_and_keeps_its_recipe(mode):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    plain = bridges.from_torch(model, optimizer)
    run = plain.with_optimizer(shard_state(plain.tx, make_mesh(mode)))
    assert (run.recipe, run.notes) == (plain.recipe, plain.notes)
    assert slot_shares(run) == {"weight": 4, "bias": 4}
    assert_same(stepped(run), stepped(plain))

    for changed in (run.with_rate(0.2), run.with_optimizer(run.recipe), run.packed()):
        assert slot_shares(changed) == slot_shares(run)
        assert shares(stepped(changed)[0]["weight"]) == 1
    assert slot_shares(run.with_optimizer(plain.tx)) == {"weight": 1, "bias": 1}

    bridges.to_torch(run, model, again := torch.optim.AdamW(model.parameters(), 0.1))
    assert_same(again.state[model.weight], optimizer.state[model.weight])


@every_mesh
def test_a_checkpoint_comes_back_sharded_on_any_mesh(mode, tmp_path):
    mesh, other = make_mesh(mode), make_mesh(mode, (2, 4))
    start = Run.start(on(mesh, tree(0, "abf")), shard_state(RECIPE.build(), mesh))
    params, state = stepped(start)
    run = Run(params, {}, start.tx, state, 1, start.recipe)
    with jaxoptim.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(run)
        checkpoints.wait()
        same = checkpoints.restore(like=params)
    assert slot_shares(same) == {"a": 4, "b": 8, "f": 1}

    for keywords in ({"shardings": other}, {"tx": shard_state(RECIPE.build(), other)}):
        moved = restore(tmp_path, **keywords)
        assert (moved.recipe, moved.notes) == (RECIPE, ())
        assert slot_shares(moved) == {"a": 2, "b": 8, "f": 1}
        assert shares(moved.params["b"]) == 4
        assert_same(moved.opt_state, state, 0, 0)
    assert_same(stepped(moved), stepped(run))

    unsharded = restore(tmp_path, tx=RECIPE, shardings=mesh)
    assert slot_shares(unsharded) == {"a": 1, "b": 2, "f": 1}
    assert "restored without it" in unsharded.notes[0]
    assert_same(restore(tmp_path).opt_state, state, 0, 0)
    with pytest.raises(jaxoptim.TreeError, match="Give it the mesh"):
        restore(tmp_path, tx=run.tx, shardings=other)


def test_a_checkpoint_from_one_device_is_restored_into_shares(tmp_path):
    save(tmp_path, Run.start(tree(0, "ag"), RECIPE))
    run = restore(tmp_path, tx=jaxoptim.packed(shard_state(RECIPE.build(), make_mesh("auto"))))
    assert run.params["a"].sharding.spec == P()
    assert {shares(x) for x in jax.tree.leaves(run.opt_state) if x.ndim == 3} == {4}


def assert_identical(actual, expected):
    """Only the logged norm may differ, because the devices sum it in another order."""
    actual, expected = (
        {name: np.asarray(x, float) for name, x in named_leaves(tree).items()}
        for tree in (actual, expected)
    )
    for name in [name for name in expected if name.endswith("grad_norm")]:
        assert actual.pop(name) == pytest.approx(expected.pop(name), rel=1e-6)
    assert_same(actual, expected, 0, 0)


# Four devices divide the rows, only the columns, and no dimension. Two divide all three.
SHAPES = {"rows": (8, 32), "columns": (6, 32), "neither": (6, 34), "sgd": (8,), "frozen": (8,)}


def half_precision_tree(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(jnp.bfloat16) for name, shape in SHAPES.items()}


def wrapped(storage, shard=lambda tx: tx, shard_first=False):
    own = {"sgd": jaxoptim.sgd(0.1, 0.9), "frozen": jaxoptim.frozen()}
    tx = jaxoptim.master_weights(jaxoptim.towers(own, jaxoptim.adamw(0.1)))
    tx = jaxoptim.accumulate(jaxoptim.guard(tx, 1e3), 2)  # No clipping, so no sum's order matters.
    if storage == "masters":
        return shard(tx)
    if shard_first:
        return jaxoptim.compact(shard(tx), storage)
    return shard(jaxoptim.compact(tx, storage))


def after_calls(run, seeds):
    """The window of the seeds 3 and 4 has a NaN, so the guard skips it."""
    advance, carry = jax.jit(by_step(run.tx)), (run.params, run.opt_state)
    for seed in seeds:
        grads = half_precision_tree(seed)
        if seed == 3:
            grads["rows"][-1, -1] = np.nan
        carry = advance(*carry, grads)
    step = run.step + len(seeds)
    return dataclasses.replace(run, params=carry[0], opt_state=carry[1], step=step)


@functools.cache
def on_one_device(storage):
    run = after_calls(Run.start(half_precision_tree(0), wrapped(storage)), range(1, 7))
    assert jaxoptim.metrics(run.opt_state)["skipped_steps"] == 1
    return run.params, run.opt_state


@every_mesh
@pytest.mark.parametrize(
    ("storage", "shard_first"),
    [("masters", False), *itertools.product(["bfloat16", "int8"], [False, True])],
)
def test_all_wrappers_and_a_restart_on_another_mesh_give_one_devices_bits(
    storage, shard_first, mode, tmp_path
):
    def tx_on(mesh):
        return wrapped(storage, lambda tx: shard_state(tx, mesh), shard_first)

    def state_shares(run):
        leaves = jax.tree.leaves(run.opt_state)
        names = "rows", "columns", "neither"
        return [{shares(x) for x in leaves if x.shape == SHAPES[name]} for name in names]

    mesh, other = make_mesh(mode), make_mesh(mode, (2, 1))
    params = jax.device_put(half_precision_tree(0), jax.NamedSharding(mesh, P()))
    start = Run.start(params, tx_on(mesh))
    run = after_calls(start, range(1, 6))  # It stops inside a window.
    assert_sharded_alike((run.params, run.opt_state), (params, start.opt_state))
    assert state_shares(run) == [{4}, {4}, {1}]

    save(tmp_path, run)
    restored = restore(tmp_path, tx=tx_on(other))
    run = after_calls(restored, [6])
    assert_sharded_alike((run.params, run.opt_state), (restored.params, restored.opt_state))
    assert state_shares(run) == [{2}, {2}, {2}]
    assert {shares(x) for x in run.params.values()} == {1}
    assert_identical((run.params, run.opt_state), on_one_device(storage))


@every_mesh
def test_a_sharded_run_is_made_compact_and_back(mode, tmp_path):
    mesh, recipe = make_mesh(mode), dataclasses.replace(RECIPE, compact="int8")
    params = {"rows": jnp.asarray(half_precision_tree(0)["rows"])}
    run = Run.start(params, RECIPE)
    run = run.with_optimizer(shard_state(run.tx, mesh)).with_optimizer(recipe)
    params, state = stepped(run)
    save(tmp_path, dataclasses.replace(run, params=params, opt_state=state, step=1))
    run = restore(tmp_path, shardings=make_mesh(mode, (2, 1)))
    assert run.recipe == recipe
    assert_identical(run.opt_state, state)
    for each, dtype in (run, "int8"), (run.with_optimizer(RECIPE), "float32"):
        full_size = [x for x in jax.tree.leaves(stepped(each)[1]) if x.shape == (8, 32)]
        assert {(x.dtype.name, shares(x)) for x in full_size} == {(dtype, 2)}
