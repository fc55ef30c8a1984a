"""Sharded steps and whole train steps, compiled from shapes for any devices.

`test_sharded_counts.py` gives these functions CPU devices, and `check_tpu_sharding.py` TPU chips.
"""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from tests.devices.cases import COLLECTIVE

every_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)

MASTERS = jaxoptim.guard(jaxoptim.master_weights(jaxoptim.adamw()), 1.0)
_GUARDED = jaxoptim.guard(jaxoptim.adamw(), 1.0)
_IF_FINITE = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 5)
OURS_AND_OPTAX = {
    "guard": (_GUARDED, _IF_FINITE),
    "accumulate": (jaxoptim.accumulate(_GUARDED, 4), optax.MultiSteps(_IF_FINITE, 4)),
}
# The number of matrices, the mesh, the matrices' sharding, and the number of all-to-alls.
MUON_CASES = {
    "rows": (8, {"x": 4}, ["x"], 2),
    "columns": (6, {"x": 4}, [None, "x"], 2),
    "both": (8, {"x": 2, "y": 2}, ["x", "y"], 4),
}


def mesh_of(devices, kind, **sizes):
    devices = np.array(devices[: math.prod(sizes.values())]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def _array(shape, dtype, mesh, spec=()):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def _on(device, tree):
    sharding = SingleDeviceSharding(device)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _initial_state(tx, params):
    """The state's shapes, with the shardings that a jitted `init` gives them."""
    shardings = jax.jit(tx.init, keep_unused=True).lower(params).compile().output_shardings
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(tx.init, params),
        shardings,
    )


def _compiled(tx, gradient, params, state, argument):
    def train(params, state, argument):
        return jaxoptim.step(tx, gradient(params, argument), state, params)

    return jax.jit(train, donate_argnums=(0, 1)).lower(params, state, argument).compile()


def collectives(program):
    """Counts each kind of collective.

    The text repeats an asynchronous collective under one channel. The all-to-alls are synchronous,
    and those of a `shard_map` share one channel.
    """
    pattern = rf"(\S+) = .*?{COLLECTIVE}.*?channel_id=(\d+)"
    found = {
        name if op == "all-to-all" else channel: op
        for name, op, channel in re.findall(pattern, program.as_text())
    }
    return collections.Counter(found.values())


def data_parallel_step(tx, mesh, size=2048):
    """A train step of one replicated bfloat16 matrix, and the bytes a parameter on each device.

    It checks that params and state come out with the shardings that they went in with.
    """
    params, rows = {"w": _array((size, size), "bfloat16", mesh)}, 512
    state, batch = _initial_state(tx, params), _array((rows, size), "bfloat16", mesh, ["data"])
    gradient = jax.grad(lambda params, batch: jnp.sum(jnp.tanh(batch @ params["w"])))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = _compiled(tx, gradient, params, state, batch)
    pairs = zip(*map(jax.tree.leaves, ((params, state), program.output_shardings)), strict=True)
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x, sharding in pairs)
    held = program.memory_analysis().argument_size_in_bytes - 2 * rows * size / mesh.shape["data"]
    return program, round(held / size**2, 2)


def _muon_step(tx, count, mesh, spec=()):
    params = [_array((256, 1024), "float32", mesh, spec)] * count
    return _compiled(tx, lambda _, grads: grads, params, _initial_state(tx, params), params)


@functools.cache
def _flops_of_one_matrix(device):
    mesh = mesh_of([device], AxisType.Auto, x=1)
    return _muon_step(jaxoptim.muon(), 1, mesh).cost_analysis()["flops"]


def _assert_works_on(matrices, program, devices):
    """The count has only one of the five iterations, so it overstates the cost of stacking."""
    work = program.cost_analysis()["flops"] / _flops_of_one_matrix(devices[0])
    assert work == pytest.approx(matrices, rel=0.05), work


def check_sharded_muon(devices, kind, case):
    count, sizes, spec, exchanges = MUON_CASES[case]
    program = _muon_step(jaxoptim.muon(), count, mesh_of(devices, kind, **sizes), spec)
    _assert_works_on(math.ceil(count / 4), program, devices)
    assert (found := collectives(program)) == {"all-to-all": exchanges}, found


def check_muon_under_shard_state(devices, kind):
    mesh = mesh_of(devices, kind, data=4)
    program = _muon_step(jaxoptim.shard_state(jaxoptim.muon(), mesh), 4, mesh)
    _assert_works_on(1, program, devices)
    assert (found := collectives(program)) == {"all-to-all": 2, "all-gather": 4}, found


def mlp_memory(tx, device, layers=12, size=4096):
    """The memory analysis of an MLP's train step, and its number of parameters.

    The parameters are float32 and the arithmetic is bfloat16. The batch has only 128 rows, so
    that activations count for little.
    """

    def loss(params, x):
        for weight in params:
            x = jnp.tanh(x @ weight.astype(x.dtype))
        return jnp.sum(x.astype("float32"))

    params = [jax.ShapeDtypeStruct((size, size), "float32")] * layers
    batch = jax.ShapeDtypeStruct((128, size), "bfloat16")
    arguments = _on(device, (params, jax.eval_shape(tx.init, params), batch))
    return _compiled(tx, jax.grad(loss), *arguments).memory_analysis(), layers * size**2
