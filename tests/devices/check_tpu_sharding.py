"""The TPU compiler's counts for sharded steps and for peak memory. Start it with `run_tpu`."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from tests.devices.cases import COLLECTIVE
from tests.devices.check_tpu import devices, placed, stepper

every_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(kind, **sizes):
    chips = np.array(devices("v5e:2x2")).reshape(*sizes.values())
    return Mesh(chips, tuple(sizes), axis_types=(kind,) * len(sizes))


def array(shape, dtype, mesh, spec=()):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def initial_state(tx, params):
    """The state's shapes, with the shardings that a jitted `init` gives them."""
    shardings = jax.jit(tx.init, keep_unused=True).lower(params).compile().output_shardings
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(tx.init, params),
        shardings,
    )


def collectives(program):
    """Counts the (operation, dtype) pairs.

    The text repeats an asynchronous collective under one channel. The all-to-alls are synchronous,
    and those of a `shard_map` share one channel.
    """
    pattern = rf"(\S+) = \(*(\w+)\[.*?{COLLECTIVE}.*?channel_id=(\d+)"
    found = {
        name if op == "all-to-all" else channel: (op, dtype)
        for name, dtype, op, channel in re.findall(pattern, program.as_text())
    }
    return collections.Counter(found.values())


def bytes_on_a_chip(tree):
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


MASTERS = jaxoptim.master_weights(jaxoptim.adamw())


@every_mesh
def test_a_chip_holds_its_share_of_the_state(kind):
    mesh, size = make_mesh(kind, data=4), 2048
    tx = jaxoptim.shard_state(jaxoptim.guard(MASTERS, 1.0), mesh)
    params = {"w": array((size, size), "bfloat16", mesh)}
    state, batch = initial_state(tx, params), array((512, size), "bfloat16", mesh, ["data"])

    def train(params, state, batch):
        grads = jax.grad(lambda params: jnp.sum(jnp.tanh(batch @ params["w"])))(params)
        return jaxoptim.step(tx, grads, state, params)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = jax.jit(train, donate_argnums=(0, 1)).lower(params, state, batch).compile()
    held = program.memory_analysis().argument_size_in_bytes - bytes_on_a_chip(batch)
    assert round(held / size**2, 2) == 2 + 12 / 4
    pairs = zip(*map(jax.tree.leaves, ((params, state), program.output_shardings)), strict=True)
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x, sharding in pairs)
    # The gradient is reduce-scattered, which the text shows as an all-reduce inside a fusion.
    assert "%all-reduce-scatter" in program.as_text()
    norm, gradient, parameter = (
        ("all-reduce", "f32"),
        ("all-reduce", "bf16"),
        ("all-gather", "bf16"),
    )
    found = collectives(program)
    del found["collective-permute", "bf16"]  # A padded reduce-scatter passes a few rows on.
    assert found == {norm: 1, gradient: 1, parameter: 1}


def muon_program(count, mesh=None, spec=(), tx=None):
    tx, shape = tx or jaxoptim.muon(), (256, 1024)
    if mesh is None:
        params = placed([jax.ShapeDtypeStruct(shape, "float32")] * count)
        state = placed(jax.eval_shape(tx.init, params))
    else:
        params = [array(shape, "float32", mesh, spec)] * count
        state = initial_state(tx, params)
    return stepper(tx).lower(params, state, params).compile()


@pytest.fixture(scope="module")
def matrices_a_chip():
    """A program's flops, in units of the flops for one matrix on one chip."""
    unit = muon_program(1).cost_analysis()["flops"]
    return lambda program: round(program.cost_analysis()["flops"] / unit, 1)


@every_mesh
@pytest.mark.parametrize(
    ("count", "sizes", "spec", "exchanges"),
    [(8, {"x": 4}, ["x"], 2), (6, {"x": 4}, [None, "x"], 2), (8, {"x": 2, "y": 2}, ["x", "y"], 4)],
)
def test_muon_divides_its_work_with_all_to_alls(
    count, sizes, spec, exchanges, kind, matrices_a_chip
):
    program = muon_program(count, make_mesh(kind, **sizes), spec)
    assert matrices_a_chip(program) == 2
    assert collectives(program) == {("all-to-all", "bf16"): exchanges}


@every_mesh
def test_muon_under_shard_state_gathers_only_the_parameters(kind, matrices_a_chip):
    mesh = make_mesh(kind, data=4)
    program = muon_program(4, mesh, tx=jaxoptim.shard_state(jaxoptim.muon(), mesh))
    assert matrices_a_chip(program) == 1
    assert collectives(program) == {("all-to-all", "bf16"): 2, ("all-gather", "f32"): 4}


def peak_bytes_a_parameter(tx, layers=12, size=4096):
    """The peak of an MLP's train step. It has 128 inputs, so that activations count for little."""

    def loss(params, x):
        for weight in params:
            x = jnp.tanh(x @ weight.astype(x.dtype))
        return jnp.sum(x.astype("float32"))

    def train(params, state, x):
        return jaxoptim.step(tx, jax.grad(loss)(params, x), state, params)

    params = [jax.ShapeDtypeStruct((size, size), "float32")] * layers
    batch = jax.ShapeDtypeStruct((128, size), "bfloat16")
    arguments = placed((params, jax.eval_shape(tx.init, params), batch))
    program = jax.jit(train, donate_argnums=(0, 1)).lower(*arguments).compile()
    return round(program.memory_analysis().peak_memory_in_bytes / (layers * size**2), 1)


GUARDED = jaxoptim.guard(jaxoptim.adamw(), 1.0)
IF_FINITE = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 5)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        pytest.param(GUARDED, 14.0, id="guard"),
        pytest.param(jaxoptim.accumulate(GUARDED, 4), 16.7, id="accumulate"),
        pytest.param(IF_FINITE, 20.0, id="optax.apply_if_finite"),
        pytest.param(optax.MultiSteps(IF_FINITE, 4), 29.6, id="optax.MultiSteps"),
    ],
)
def test_the_peak_memory_of_a_train_step(tx, expected):
    assert peak_bytes_a_parameter(tx) == expected
