"""Checks on four CPU devices, in one process or shared between two.

python -m tests.training.on_devices FOLDER shardings|Auto|Explicit [ADDRESS PROCESS]
"""

import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

import jaxoptim
from jaxoptim import Group, Recipe, Run, learn
from tests.training.runs import advance, assert_same, small_params
from tests.training.towers import WEIGHTS, Towers, loss_fn, make_batches

RECIPE = Recipe([Group("all", "Adam", {"lr": 0.1})], accumulation=jaxoptim.Accumulation(2))


def on_host(run):
    def fetch(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if leaf.is_fully_addressable:
            return np.asarray(leaf)
        return multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(fetch, (run.params, run.buffers, run.opt_state))


def check_shardings(folder, mesh):
    rows = NamedSharding(mesh, jax.P("data"))
    run = advance(Run.start(small_params(), RECIPE), 3)
    jaxoptim.save(folder / "whole", run)
    cut = jaxoptim.restore(folder / "whole", shardings={"a": {"weight": rows}})
    jaxoptim.save(folder / "cut", cut)
    as_saved = jaxoptim.restore(folder / "cut", shardings=mesh)
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), cut.params
    )
    for restored in (cut, as_saved, jaxoptim.restore(folder / "whole", like=like)):
        assert_same(on_host(restored), on_host(run))
        for leaf in jax.tree.leaves((restored.params, restored.opt_state)):
            assert len(leaf.sharding.device_set) == 4
            assert leaf.sharding == rows if leaf.shape == (4, 2) else leaf.is_fully_replicated
    assert_same(on_host(advance(as_saved, 1)), on_host(advance(run, 1)))
    assert_same(on_host(jaxoptim.restore(folder / "cut")), on_host(run))
    with pytest.raises(jaxoptim.TreeError, match=r"'a.bias' has shape \(2,\).*does not fit"):
        jaxoptim.restore(folder / "cut", shardings=rows)


def sharded_towers(mesh):
    model, trunk = Towers(), np.asarray(Towers().trunk[...])
    # On explicit axes, a model with a cut trunk would have to say how to contract it.
    spec = (None, None if mesh.explicit_axes else "model")
    with jax.set_mesh(mesh):
        model.trunk = nnx.Param(jnp.asarray(trunk), out_sharding=spec)
    return model


def check_learning(folder, mesh):
    batches = make_batches("a b ab", masks=True)
    batches.append(jax.tree.map(lambda x: x[:3], batches[2]))  # The devices do not divide it.

    recipe = dataclasses.replace(RECIPE, plateau=jaxoptim.Plateau())

    def train(epochs, mesh=None, **keywords):
        model = Towers() if mesh is None else sharded_towers(mesh)
        keywords |= dict(epochs=epochs, mesh=mesh, progress=False, metric=lambda figures: 1.0)
        return learn(model, recipe, loss_fn, batches, WEIGHTS, **keywords)

    train(1, jax.make_mesh((4, 1), mesh.axis_names, mesh.axis_types), checkpoint=folder)
    run = train(2, mesh, checkpoint=folder, resume=True)
    assert all(len(leaf.sharding.device_set) == 4 for leaf in jax.tree.leaves(run.opt_state))
    if not mesh.explicit_axes:
        assert run.params["trunk"][...].sharding.shard_shape((3, 4)) == (3, 2)
    for ours, alone in zip(*(jax.tree.leaves(on_host(r)) for r in (run, train(2))), strict=True):
        np.testing.assert_allclose(ours, alone, rtol=1e-4, atol=1e-6)

    model = sharded_towers(mesh)
    wanted = model.trunk[...].sharding
    moved = Run.from_nnx(model, jaxoptim.restore(folder).nnx_optimizer(model))
    assert_same(on_host(moved), on_host(run))
    assert model.trunk[...].sharding == wanted
    assert jaxoptim.slots_by_name(moved.opt_state)["trunk"]["exp_avg"].sharding == wanted


if __name__ == "__main__":
    assert not {"torch", "orbax.checkpoint"} & set(sys.modules)
    folder, part, *cluster = Path(sys.argv[1]), *sys.argv[2:]
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        address, index = cluster
        jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    if part == "shardings":
        check_shardings(folder, jax.make_mesh((4,), ("data",), (AxisType.Auto,)))
    else:
        check_learning(folder, jax.make_mesh((2, 2), ("data", "model"), (AxisType[part],) * 2))
    assert "torch" not in sys.modules
