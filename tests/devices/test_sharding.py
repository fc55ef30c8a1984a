"""Steps on 8 CPU devices: automatic and explicit meshes, and `shard_map`."""

import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxoptim
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import OPTIMIZERS
from tests.cases import assert_same, build
from tests.devices.cases import COLLECTIVE, WRAPPERS

SPECS = {"a": P("x", "y"), "b": P("y", "x"), "c": P(), "d": P()}
every_mode = pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
every_mesh = pytest.mark.parametrize("mode", ["auto", "explicit"])


def tree(seed):
    rng = np.random.default_rng(seed)
    shapes = {"a": (64, 16), "b": (16, 32), "c": (8, 8), "d": (8, 8)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def mesh_for(mode):
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    return jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"), axis_types=(kind, kind)))


def collectives(tx, mode, grads=None, grad_specs=SPECS, specs=SPECS):
    """Checks two sharded steps against one device's, and lists the collectives of one."""

    def advance(params, state, grads):
        return jaxoptim.step(tx, grads, state, params)

    grads, plain = grads or tree(1), jax.jit(advance)
    expected = plain(*plain(tree(0), tx.init(tree(0)), grads), grads)
    with mesh_for(mode):
        params, grads = jax.device_put(tree(0), specs), jax.device_put(grads, grad_specs)
        state = jax.jit(tx.init)(params)
        if mode == "shard_map":
            in_specs = jax.tree.map(lambda x: x.sharding.spec, (params, state, grads))
            advance = jax.shard_map(advance, in_specs=in_specs, out_specs=in_specs[:2])
        program = jax.jit(advance).lower(params, state, grads).compile()
        result = program(*program(params, state, grads), grads)
    assert_same(result, expected, atol=1e-5)
    for path, leaf in named_leaves(result).items():
        if leaf.shape == params["a"].shape:
            assert leaf.sharding.is_equivalent_to(params["a"].sharding, 2), path
    text = program.as_text()
    gathered = re.findall(r"= f32\[(64,16|16,32)\]\S* all-gather", text)
    return re.findall(COLLECTIVE, text) + ["gathers a parameter"] * len(gathered)


QUICK = {"AdamW", "Lamb"}
REDUCING = {"Adafactor", "Lamb", "Lars", "LBFGS", "Muon", "RowWiseAdagrad", "SparseAdam"}


@every_mode
@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(
            e, id=f"{e.source}.{e.name}", marks=() if e.name in QUICK else pytest.mark.slow
        )
        for e in OPTIMIZERS
    ],
)
def test_every_optimizer(entry, mode):
    if mode == "shard_map" and entry.name in ("Adafactor", "Muon", "RowWiseAdagrad"):
        with pytest.raises(jaxoptim.TreeError, match="outside shard_map"):
            collectives(build(entry), mode)
        return
    found = set(collectives(build(entry), mode))
    if entry.name not in REDUCING and entry.source != "pretrained_bert":
        assert found == set()
    elif entry.name != "Muon":
        assert found <= {"all-reduce"}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if name == "guard" else pytest.mark.slow)
        for name in WRAPPERS
        for mode in ("auto", "explicit", "shard_map")
        if not (name.startswith("compact") and mode == "shard_map")  # The next test has those.
    ],
)
def test_wrappers_need_no_collective_but_one_for_a_norm_or_a_rows_scale(name, mode):
    # An automatic mesh hides layouts from the program, and reduces over each mesh axis apart.
    specs = SPECS | {"a": P("x"), "b": P(None, "x")} if mode == "auto" else SPECS
    found = collectives(WRAPPERS[name](jaxoptim.adamw(0.1)), mode, None, specs, specs)
    assert found == (["all-reduce"] if name in ("guard", "clip_grad_norm", "compact_int8") else [])


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "gap"), [("bfloat16", 2**-7), ("int8", 4 / 127)])
def test_compact_in_shard_map_rounds_the_same_values_with_other_noise(slots, gap):
    """`gap` is the distance between two stored values, relative to the largest entry."""
    tx = jaxoptim.compact(jaxoptim.adamw(0.1), slots)

    def advance(params, state, grads):
        return jaxoptim.step(tx, grads, state, params)

    expected = jax.jit(advance)(tree(0), tx.init(tree(0)), tree(1))
    with mesh_for("shard_map"):
        params, grads = jax.device_put((tree(0), tree(1)), (SPECS, SPECS))
        arguments = params, jax.jit(tx.init)(params), grads
        specs = jax.tree.map(lambda x: x.sharding.spec, arguments)
        result = jax.jit(jax.shard_map(advance, in_specs=specs, out_specs=specs[:2]))(*arguments)
        ours = named_leaves(jaxoptim.slots_by_name(result[1]))
    assert_same((result[0], result[1].inner.local), (expected[0], expected[1].inner.local))
    for name, slot in named_leaves(jaxoptim.slots_by_name(expected[1])).items():
        actual, wanted = np.asarray(ours[name], float), np.asarray(slot, float)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=gap * abs(wanted).max())


@every_mesh
@pytest.mark.parametrize(
    "tx",
    [
        jaxoptim.guard(jaxoptim.sparse_adam(0.1), 1.0),
        jaxoptim.accumulate(jaxoptim.adagrad(0.1), 2),
        optax.chain(jaxoptim.sgd(0.1)),
        jaxoptim.sgd(0.1, 0.9),
    ],
)
def test_a_row_sharded_table_is_never_gathered(tx, mode):
    rows = jaxoptim.Rows(np.array([1, 60, 60, 33, 5, -1, 99, 8], np.int32), tree(2)["a"][:8])
    specs = SPECS | {"a": P("x"), "b": P()}
    by_batch = specs | {"a": jaxoptim.Rows(P("x"), P("x"))}
    found = collectives(tx, mode, tree(1) | {"a": rows}, by_batch, specs)
    assert "gathers a parameter" not in found


@every_mesh
def test_a_sharded_nnx_optimizer(mode):
    def model_of(values):
        def param(name):
            # Only a later Flax than 0.11 places a variable by its annotation.
            placed = jax.device_put(values[name], SPECS[name])
            return nnx.Param(placed, out_sharding=tuple(SPECS[name]))

        return nnx.Dict({name: param(name) for name in values})

    tx = jaxoptim.guard(jaxoptim.towers({"a": jaxoptim.nadam(0.1)}, jaxoptim.adafactor()), 1.0)
    expected, _ = jaxoptim.step(tx, tree(1), tx.init(tree(0)), tree(0))
    with mesh_for(mode):
        model, grads = model_of(tree(0)), model_of(tree(1))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda m, o, g: o.update(m, g))(model, optimizer, nnx.state(grads))
        slot = jaxoptim.slots_by_name(optimizer.opt_state)["a"]["exp_avg"]
    assert_same(nnx.state(model), expected)
    assert slot.sharding.spec == model.a[...].sharding.spec == SPECS["a"]
