"""Slots come back with their own sharding and memory kind."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding

import jaxoptim
from jaxoptim import Run, restore, save
from tests.training.runs import assert_same_run

TX = jaxoptim.adamw(0.1)


def make_mesh(size=2, axis="d"):
    return Mesh(jax.devices()[:size], (axis,))


def saved_run(folder, of_weight, of_slots):
    params = {"w": jnp.arange(24.0).reshape(4, 6)}
    state = jax.tree.map(
        lambda x: jax.device_put(x, of_slots) if x.ndim == 2 else x, TX.init(params)
    )
    save(folder, run := Run(jax.device_put(params, of_weight), {}, TX, state, 0))
    return run


def slot_sharding(run):
    return jaxoptim.slots_by_name(run.opt_state)["w"]["exp_avg"].sharding


@pytest.mark.parametrize("memory_kind", [None, "pinned_host"])
def test_slots_that_are_cut_apart_from_their_weights_stay_so(tmp_path, memory_kind):
    whole = NamedSharding(make_mesh(), jax.P())
    rows = NamedSharding(make_mesh(), jax.P("d"), memory_kind=memory_kind)
    run = saved_run(tmp_path, whole, rows)
    for keywords in ({"shardings": make_mesh()}, {"shardings": whole}, {"like": run.params}):
        restored = restore(tmp_path, tx=TX, **keywords)
        assert_same_run(restored, run)
        assert (restored.params["w"].sharding, slot_sharding(restored)) == (whole, rows)
    wider = restore(tmp_path, tx=TX, shardings=make_mesh(4))
    assert slot_sharding(wider) == rows.update(mesh=make_mesh(4))

    columns = NamedSharding(make_mesh(), jax.P(None, "d"))
    moved = restore(tmp_path, tx=TX, shardings=columns)
    assert slot_sharding(moved) == columns.with_memory_kind(rows.memory_kind)


@pytest.mark.parametrize("mesh", [{"axis": "other"}, {"size": 8}])
def test_slots_follow_their_weights_on_a_mesh_that_cannot_cut_them(tmp_path, mesh):
    saved_run(tmp_path, *(NamedSharding(make_mesh(), spec) for spec in (jax.P(), jax.P("d"))))
    restored = restore(tmp_path, tx=TX, shardings=make_mesh(**mesh))
    assert slot_sharding(restored) == NamedSharding(make_mesh(**mesh), jax.P())
    assert "cannot shard 'adam:exp_avg:w'" in restored.notes[0]


def test_slots_in_host_memory_stay_there_without_a_mesh(tmp_path):
    device = jnp.zeros(1).sharding
    host = device.with_memory_kind("pinned_host")
    run = Run.start({"w": jnp.ones(2)}, TX)
    save(tmp_path, dataclasses.replace(run, opt_state=jax.device_put(run.opt_state, host)))
    restored = restore(tmp_path, tx=TX)
    assert restored.params["w"].sharding == device
    assert {leaf.sharding for leaf in jax.tree.leaves(restored.opt_state)} == {host}
