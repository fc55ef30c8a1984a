"""`shard_state` on 8 CPU devices gives one device's results, with a share of the state on each."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from jaxoptim import shard_state
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import OPTIMIZERS
from tests.cases import assert_same, build
from tests.devices.cases import WRAPPERS

slow = pytest.mark.slow
every_mesh = pytest.mark.parametrize("mode", ["auto", "explicit"])

# The shape, the parameter's sharding, and the number of shares that its slots should be in.
LEAVES = {
    "a": ((16, 24), P(), 4),
    "b": ((16, 24), P("model"), 8),
    "c": ((16, 24), P(None, "model"), 8),
    "d": ((16, 24), P(None, "data"), 4),
    "e": ((7, 12), P(), 4),
    "f": ((7, 3), P(), 1),
    "g": ((16, 24), P(), 4),
}


def make_mesh(mode, shape=(4, 2)):
    kinds = {"auto": [AxisType.Auto] * 2, "explicit": [AxisType.Explicit] * 2}
    kinds |= {"auto data": [AxisType.Auto, AxisType.Explicit]}
    kinds |= {"explicit data": [AxisType.Explicit, AxisType.Auto]}
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), tuple(kinds[mode]), devices=devices)


def tree(seed, names=LEAVES, dtype="float32"):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(LEAVES[name][0]).astype(jnp.dtype(dtype)) for name in names}


def on(mesh, values):
    return {n: jax.device_put(x, NamedSharding(mesh, LEAVES[n][1])) for n, x in values.items()}


def shares(x):
    return x.size // x.addressable_shards[0].data.size


def assert_sharded_alike(actual, expected):
    for (name, a), b in zip(named_leaves(actual).items(), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), name


def assert_state_is_sharded(state):
    """Each leaf with a parameter's name and shape is in the expected number of shares."""
    for path, leaf in named_leaves(state).items():
        shape, _, count = LEAVES.get(path.rpartition(".")[2], (None,) * 3)
        assert leaf.shape != shape or shares(leaf) == count, path


def by_step(tx, **extra):
    return lambda params, state, grads: jaxoptim.step(tx, grads, state, params, **extra)


def by_update(tx, **extra):
    def advance(params, state, grads):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return advance


def twice(advance, params, state, grads):
    return advance(*advance(params, state, grads), grads)


def check(tx, mode, names=LEAVES, way=by_step, jit_init=False, dtype="float32", **extra):
    """Compares two steps with one device's, and returns the sharded state."""
    params, grads, mesh = tree(0, names, dtype), tree(1, names, dtype), make_mesh(mode)
    expected = twice(jax.jit(way(tx, **extra)), params, tx.init(params), grads)
    tx, params, grads = shard_state(tx, mesh), on(mesh, params), on(mesh, grads)
    state = (jax.jit(tx.init) if jit_init else tx.init)(params)
    result = twice(jax.jit(way(tx, **extra)), params, state, grads)
    assert_same(*jax.tree.map(lambda x: np.asarray(x, float), (result, expected)), atol=1e-5)
    assert_sharded_alike(result, (params, state))
    assert_state_is_sharded(state)
    return state


@every_mesh
def test_params_keep_their_sharding_and_the_state_is_sharded(mode):
    tx = jaxoptim.guard(jaxoptim.master_weights(jaxoptim.adamw(0.1)), 1e3)
    state = check(tx, mode, jit_init=True, dtype="bfloat16")
    assert shares(state.inner.masters["a"]) == 4


@slow
@every_mesh
def test_update_and_apply_updates_under_set_mesh(mode):
    with jax.set_mesh(make_mesh(mode)):
        check(jaxoptim.adamw(0.1), mode, way=by_update)


@slow
@pytest.mark.parametrize("mode", ["auto data", "explicit data"])
def test_a_mesh_with_both_types_of_axis(mode):
    check(jaxoptim.adamw(0.1), mode, "ac")


REDUCING = ("Adafactor", "Lamb", "RowWiseAdagrad")
ONE_OF_EACH = {e.name: e for e in OPTIMIZERS if e.name in REDUCING}


@slow
@every_mesh
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_rules_that_are_not_element_wise(name, mode):
    check(jaxoptim.accumulate(build(ONE_OF_EACH[name]), 2), mode, "b")


MORE = {
    "average": jaxoptim.average_weights,
    "optax": lambda _: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
    "optax.MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
}


@slow
@every_mesh
@pytest.mark.parametrize("name", ["lookahead", "packed", "reduce_on_plateau", *MORE])
def test_around_other_wrappers(name, mode):
    tx = optax.with_extra_args_support((WRAPPERS | MORE)[name](jaxoptim.adamw(0.1)))
    state = check(tx, mode, "ag" if name == "packed" else "b", jit_init=True, value=1.0)
    if name == "packed":
        assert all(shares(slot) == 4 for slot in state.stacks[0].slots.values())


@slow
@every_mesh
def test_inside_other_wrappers(mode):
    def wrapped(tx):
        tx = jaxoptim.packed(jaxoptim.towers({"e": jaxoptim.sgd(0.1)}, tx))
        return jaxoptim.accumulate(jaxoptim.guard(tx, 1.0), 2)

    mesh, names, tx = make_mesh(mode), "aeg", wrapped(jaxoptim.adamw(0.1))
    params, grads = tree(0, names), tree(1, names)
    expected, _ = twice(jax.jit(by_step(tx)), params, tx.init(params), grads)
    tx, params = wrapped(shard_state(jaxoptim.adamw(0.1), mesh)), on(mesh, params)
    result, state = twice(jax.jit(by_step(tx)), params, tx.init(params), on(mesh, grads))
    assert_same(result, expected)
    assert_sharded_alike(result, params)
    assert shares(jaxoptim.slots_by_name(state)["a"]["exp_avg"]) == 4


@slow
@every_mesh
@pytest.mark.parametrize("inner", [jaxoptim.lamb(0.1), optax.adam(0.1)])
def test_the_layer_axis_of_per_layer_is_not_the_sharded_one(inner, mode):
    tx, mesh = jaxoptim.per_layer(inner, "w"), make_mesh(mode)
    params, grads = ({"w": tree(seed)["a"].reshape(4, 4, 24)} for seed in (0, 1))
    expected = jax.jit(by_step(tx))(params, tx.init(params), grads)
    tx, params = shard_state(tx, mesh), jax.device_put(params, NamedSharding(mesh, P()))
    result = jax.jit(by_step(tx))(params, jax.jit(tx.init)(params), grads)
    assert_same(result, expected)
    assert {shares(x) for x in jax.tree.leaves(result[1]) if x.ndim == 2} == {4}
    assert shares(result[0]["w"]) == 1


@slow
def test_per_layer_on_a_layer_axis_that_an_explicit_mesh_shards():
    tx, mesh = jaxoptim.per_layer(jaxoptim.sgd(0.1, 0.9), "w"), make_mesh("explicit")
    params = {"w": tree(0)["a"].reshape(2, 8, 24)}
    expected = jax.jit(by_step(tx))(params, tx.init(params), params)
    tx, params = shard_state(tx, mesh), jax.device_put(params, NamedSharding(mesh, P("model")))
    result = jax.jit(by_step(tx))(params, tx.init(params), params)
    assert_same(result, expected)
    assert_sharded_alike(result[0], params)


def test_the_slots_of_an_empty_parameter_can_be_read():
    mesh = make_mesh("explicit")
    tx = shard_state(jaxoptim.sgd(0.1, 0.9), mesh)
    params = jax.device_put({"w": np.ones((0, 8), np.float32)}, NamedSharding(mesh, P()))
    _, state = jax.jit(by_step(tx))(params, tx.init(params), params)
    assert np.asarray(state.full_size["momentum_buffer"]["w"]).shape == (0, 8)


@slow
@every_mesh
def test_a_line_search_sees_whole_parameters(mode):
    inputs, mesh = tree(1)["a"], make_mesh(mode)

    def loss(params):  # On an explicit mesh, this product is refused if both sides are sharded.
        return jnp.mean((params["a"].T @ params["a"] - inputs.T @ inputs) ** 2)

    def advanced(tx, params):
        advance = by_step(tx, value_fn=loss)
        return jax.jit(lambda p, s: advance(p, s, jax.grad(loss)(p)))(params, tx.init(params))

    tx = jaxoptim.lbfgs(memory_size=2, max_iter=2, line_search_fn="strong_wolfe")
    params, state = advanced(shard_state(tx, mesh), on(mesh, tree(0, "a")))
    assert_same(params, advanced(tx, tree(0, "a"))[0], atol=1e-5)
    assert {shares(ring) for ring in state.local["a"].values()} == {4}


@every_mesh
def test_without_jit_and_from_one_device(mode):
    tx, params, grads = jaxoptim.sgd(0.1, 0.9), tree(0, "a"), tree(1, "a")
    state = tx.init(params)
    result = jaxoptim.step(
        shard_state(tx, make_mesh(mode), ("data", "model")), grads, state, params
    )
    assert_same(result, jaxoptim.step(tx, grads, state, params))
    assert (shares(result[0]["a"]), shares(result[1].full_size["momentum_buffer"]["a"])) == (1, 8)


def test_the_sharding_does_not_spread_to_params_that_have_none_of_their_own():
    tx = shard_state(jaxoptim.sgd(0.1, 0.9), mesh := make_mesh("auto"))

    @jax.jit
    def train():
        def body(carry, _):
            return by_update(tx)(*carry, jax.tree.map(jnp.sin, carry[0])), None

        params = {"a": jnp.cos(jnp.arange(384.0)).reshape(16, 24)}
        return jax.lax.scan(body, (params, tx.init(params)), length=3)[0]

    with jax.set_mesh(mesh):
        params, state = train()
    assert (shares(params["a"]), shares(state.full_size["momentum_buffer"]["a"])) == (1, 4)


def gathered_shapes(advance, *arguments):
    text = jax.jit(advance).lower(*arguments).compile().as_text()
    return re.findall(r"= f32\[([\d,]+)\]\S* all-gather", text)


@slow
@every_mesh
def test_only_a_parameter_with_state_is_gathered(mode):
    tx = jaxoptim.towers({"a": jaxoptim.frozen(), "g": jaxoptim.sgd(0.1)}, jaxoptim.adamw())
    tx, params = shard_state(tx, make_mesh(mode)), on(make_mesh(mode), tree(0, "aeg"))
    assert gathered_shapes(by_step(tx), params, tx.init(params), params) == ["7,12"]


@slow
@every_mesh
@pytest.mark.parametrize(
    ("tx", "gathers"),
    [
        (jaxoptim.guard(jaxoptim.sparse_adam(0.1), 1.0), False),
        (jaxoptim.sgd(0.1, 0.9), True),
        (jaxoptim.accumulate(jaxoptim.adagrad(0.1), 2), True),
    ],
)
def test_a_table_is_not_gathered_if_only_some_rows_move(tx, gathers, mode):
    params, mesh = tree(0, "a"), make_mesh(mode)
    grads = {"a": jaxoptim.Rows(np.array([1, 9, 9, -1, 99], np.int32), tree(1)["a"][:5])}
    expected = twice(jax.jit(by_step(tx)), params, tx.init(params), grads)
    tx, params = shard_state(tx, mesh), on(mesh, params)
    result = twice(jax.jit(by_step(tx)), params, tx.init(params), grads)
    assert_same(result, expected)
    assert_sharded_alike(result[0], params)
    assert_state_is_sharded(result[1])
    assert ("16,24" in gathered_shapes(by_step(tx), *result, grads)) == gathers


@slow
@every_mesh
@pytest.mark.parametrize("inner", [jaxoptim.adamw(0.1), optax.adam(0.1)])
def test_an_nnx_optimizer_of_an_annotated_model(inner, mode):
    def model_of(values):
        annotations = {"a": (None, None), "b": ("model", None)}
        return nnx.Dict({n: nnx.Param(x, out_sharding=annotations[n]) for n, x in values.items()})

    params, grads, mesh = tree(0, "ab"), tree(1, "ab"), make_mesh(mode)
    expected, _ = jaxoptim.step(inner, grads, inner.init(params), params)
    tx = shard_state(inner, mesh)
    with jax.set_mesh(mesh):
        model, grads = model_of(on(mesh, params)), nnx.state(model_of(on(mesh, grads)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        assert_state_is_sharded(optimizer.opt_state)
        boxed = nnx.state(model)
        assert_same(jax.jit(by_update(tx))(boxed, tx.init(boxed), grads)[0], expected)
        nnx.jit(lambda m, o, g: o.update(m, g))(model, optimizer, grads)
    assert_same(nnx.state(model), expected)
    assert_sharded_alike(nnx.state(model), on(mesh, params))
    assert_state_is_sharded(optimizer.opt_state)


def test_flaxs_step_counter_is_on_the_mesh_so_that_a_step_compiles_once():
    model, mesh = nnx.Dict({"w": nnx.Param(jnp.ones(4))}), make_mesh("auto")
    run = jaxoptim.Run.start(nnx.state(model), jaxoptim.sgd(0.1))
    run = run.with_optimizer(shard_state(run.tx, mesh))
    for step in run.train_state(None).step, run.nnx_optimizer(model).step[...]:
        assert step.sharding == NamedSharding(mesh, P())


@pytest.mark.parametrize(
    ("mesh", "axis", "message"),
    [
        (None, "data", "needs a mesh of devices"),
        (make_mesh("auto").abstract_mesh, "data", "needs a mesh of devices"),
        (make_mesh("auto"), "date", "no axis 'date'. Did you mean 'data'"),
        (make_mesh("auto"), (), "at least one axis"),
        (make_mesh("auto"), ("data", "data"), "none twice"),
        (make_mesh("auto data"), ("data", "model"), "all automatic or all explicit"),
    ],
)
def test_bad_arguments(mesh, axis, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        shard_state(jaxoptim.adam(), mesh, axis)


def test_bad_trees():
    tx = shard_state(jaxoptim.adam(), mesh := make_mesh("auto"))
    params = on(mesh, tree(0, "a"))
    state = jax.eval_shape(tx.init, params)
    for init in (tx.init, jax.jit(tx.init)):
        with pytest.raises(jaxoptim.TreeError, match=r"'a' is on .*Give it the mesh"):
            init(on(make_mesh("auto", (2, 4)), tree(0, "a")))
    with pytest.raises(jaxoptim.TreeError, match="outside shard_map"):
        jax.eval_shape(jax.shard_map(tx.init, mesh=mesh, in_specs=P(), out_specs=P()), params)
    with pytest.raises(jaxoptim.TreeError, match="its gradient has"):
        jax.eval_shape(tx.update, {"a": jnp.ones(3)}, state, params)
    with pytest.raises(jaxoptim.TreeError, match="state that init gave"):
        jax.eval_shape(tx.update, {"a": jnp.ones(4)}, state, {"a": jnp.ones(4)})
    with pytest.raises(jaxoptim.TreeError, match="Use what init gave"):
        jax.eval_shape(tx.update, params, optax.adam(0.1).init(params), params)
    with pytest.raises(jaxoptim.TreeError, match="'name' is a str"):
        tx.init({"name": "text"})
