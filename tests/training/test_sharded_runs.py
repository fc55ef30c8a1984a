"""A `Run` under `shard_state`: how it gets there, changes, and goes through a checkpoint."""

import jax
import pytest
import torch
from jax.sharding import PartitionSpec as P

import bridges
import jaxoptim
from jaxoptim import Group, Recipe, Run, restore, save, shard_state
from tests.cases import assert_same
from tests.devices.test_shard_state import by_step, every_mesh, make_mesh, on, shares, tree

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
