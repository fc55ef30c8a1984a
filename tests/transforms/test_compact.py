import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from jaxoptim import ConfigError, TreeError, extend
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.transforms.expansion import expanded
from tests.cases import build, set_grads, torch_params, train

both_storages = pytest.mark.parametrize("slots", ["bfloat16", "int8"])
SHAPES = {"a": (16, 64), "b": (64,)}


def tree(seed, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}


def stepper(tx):
    return jax.jit(lambda params, state, grads: jaxoptim.step(tx, grads, state, params))


def steps(tx, params, grads):
    advance, state = stepper(tx), tx.init(params)
    for grad in grads:
        params, state = advance(params, state, grad)
    return params, state


def repeated(tx, params, grad, count, state=None):
    def advance(_, pair):
        return jaxoptim.step(tx, grad, pair[1], pair[0])

    return jax.lax.fori_loop(0, count, advance, (params, state or tx.init(params)))


def bits(tree):
    return {name: (x.dtype, np.asarray(x).tobytes()) for name, x in named_leaves(tree).items()}


def distance(actual, reference, start):
    """The distance from the reference, as a share of the way that it has moved."""
    flat = [np.concatenate([np.float64(x[n]).ravel() for n in start]) for x in (actual, reference)]
    origin = np.concatenate([np.float64(x).ravel() for x in start.values()])
    return np.linalg.norm(flat[0] - flat[1]) / np.linalg.norm(flat[1] - origin)


def weights(params, state):
    return params | named_leaves(optax.tree.get(expanded(state, params), "masters"))


def held(tx, dtype, shape=(512, 2048)):
    params = {"w": jax.ShapeDtypeStruct(shape, dtype)}
    leaves = jax.tree.leaves((params, jax.eval_shape(tx.init, params)))
    return round(sum(x.size * x.dtype.itemsize for x in leaves) / np.prod(shape), 2)


@pytest.mark.parametrize(("slots", "bound"), [("bfloat16", 0.005), ("int8", 0.05)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_adamw_stays_near_torchs_float32_run(slots, bound, dtype):
    start, grads = tree(0, dtype), [tree(seed, dtype) for seed in range(1, 31)]
    wide = functools.partial(jax.tree.map, np.float32)
    theirs = torch_params(wide(start))
    optimizer = torch.optim.AdamW(theirs.values(), 3e-3)
    for grad in grads:
        set_grads(theirs, wide(grad))
        optimizer.step()
    theirs = {name: x.detach().numpy() for name, x in theirs.items()}
    params, state = steps(jaxoptim.compact(jaxoptim.adamw(3e-3), slots), start, grads)
    assert params["a"].dtype == dtype
    assert distance(weights(params, state), theirs, start) < bound


RULES = [entry for entry in OPTIMIZERS if entry.name != "LBFGS"]


@pytest.mark.slow
@pytest.mark.parametrize("entry", RULES, ids=lambda e: f"{e.source}.{e.name}")
def test_every_rule_stays_near_its_float32_run_and_can_skip_a_step(entry):
    # One leaf gets int8, and the other, whose rows are short, bfloat16.
    shapes = {"a": (16, 64), "b": (64, 8)}
    start, *grads = (tree(seed, shapes=shapes) for seed in range(21))
    tx = jaxoptim.guard(jaxoptim.compact(build(entry), "int8"))
    advance, (params, state) = stepper(tx), (start, tx.init(start))
    for grad in grads:
        params, state = advance(params, state, grad)
    exact, _ = steps(build(entry), start, grads)
    # Lion's sign flips wherever its momentum is near zero.
    slack = 4 if entry.name == "Lion" else 1
    for name, bound in ("a", 0.05), ("b", 0.02):
        assert distance(params, exact, {name: start[name]}) < slack * bound
    after, skipped = advance(params, state, jax.tree.map(lambda x: x * jnp.nan, start))
    assert bits((after, learned(skipped))) == bits((params, learned(state)))


def learned(state):
    """All of a guarded state but the guard's figures and the schedules' clock."""
    kept = named_leaves(state.inner)
    return {name: x for name, x in kept.items() if not name.endswith(("count", "rate"))}


@both_storages
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("guard_outside", [True, False])
def test_a_skipped_step_changes_no_bit_and_no_later_step(slots, dtype, guard_outside):
    small, guard = functools.partial(jaxoptim.compact, slots=slots), jaxoptim.guard
    tx = guard(small(jaxoptim.adamw())) if guard_outside else small(guard(jaxoptim.adamw()))
    advance, start = stepper(tx), tree(0, dtype)
    params, state = advance(*advance(start, tx.init(start), tree(1, dtype)), tree(2, dtype))
    # Weights that were set from outside keep remainders which no split would give them.
    params["b"] = params["b"].at[:4].set(jnp.array([0.0, -0.0, 1.0, -2.0], dtype))
    after, skipped = advance(params, state, jax.tree.map(lambda x: x * jnp.inf, start))
    assert bits((after, learned(skipped))) == bits((params, learned(state)))
    (one, first), (other, second) = (advance(params, s, tree(3, dtype)) for s in (state, skipped))
    assert bits((one, learned(first))) == bits((other, learned(second)))


def test_an_inactive_parameter_keeps_every_bit():
    tx = jaxoptim.compact(jaxoptim.adamw(), "int8")
    params, state = steps(tx, tree(0, "bfloat16"), [tree(1, "bfloat16")])
    step = jax.jit(lambda on: jaxoptim.step(tx, params, state, params, active={"a": on, "b": True}))
    after, new = step(False)
    old, new = (bits((p, s.remainders, s.inner.slots)) for p, s in ((params, state), (after, new)))
    assert {name[-1] for name in old if old[name] != new[name]} == {"b"}


@both_storages
def test_a_slow_average_decays(slots):
    tx, params = jaxoptim.compact(jaxoptim.adam(0.0), slots), tree(0)
    _, state = steps(tx, params, [tree(1)])
    before = jaxoptim.slots_by_name(state)["a"]["exp_avg_sq"]
    _, state = repeated(tx, params, jax.tree.map(jnp.zeros_like, params), 1000, state)
    after = jaxoptim.slots_by_name(state)["a"]["exp_avg_sq"]
    assert np.mean(np.float32(after) / np.float32(before)) == pytest.approx(0.999**1000, rel=0.01)


@pytest.mark.parametrize("rate", [1e-3, 4e-6])  # The second is a fifth of a remainder's unit.
def test_updates_too_small_for_the_parameter_add_up(rate):
    ones = {"w": jnp.ones((32, 32), jnp.bfloat16)}
    params, state = repeated(jaxoptim.compact(jaxoptim.sgd(rate)), ones, ones, 2000)
    assert 1 - np.mean(weights(params, state)["w"]) == pytest.approx(2000 * rate, rel=0.01)


def test_bytes_held():
    adamw, masters = jaxoptim.adamw(), jaxoptim.master_weights
    assert held(jaxoptim.compact(adamw), "float32") == 8
    assert held(jaxoptim.compact(adamw), "bfloat16") == 7
    assert held(jaxoptim.compact(adamw, "int8"), "bfloat16") == 5
    assert held(jaxoptim.compact(adamw, "int8"), "bfloat16", (32768, 32)) == 5.25
    assert held(jaxoptim.compact(adamw, "int8"), "bfloat16", (512, 256, 3, 3)) == 5
    assert held(jaxoptim.compact(adamw, "int8"), "bfloat16", (65536, 16)) == 7
    assert held(jaxoptim.compact(jaxoptim.guard(masters(adamw))), "bfloat16") == 7
    assert held(jaxoptim.compact(jaxoptim.towers({"w": masters(adamw)})), "bfloat16") == 7
    assert held(masters(jaxoptim.compact(adamw)), "bfloat16") == 10
    assert held(jaxoptim.compact(jaxoptim.compact(adamw), "int8"), "bfloat16") == 5
    assert held(jaxoptim.compact(optax.chain(optax.clip(1.0), adamw)), "bfloat16") == 7
    assert held(jaxoptim.compact(jaxoptim.frozen()), "bfloat16") == 2
    assert held(jaxoptim.compact(jaxoptim.asgd(), "int8"), "float32") == 8
    assert held(adamw, "float32") == 12  # No request is left behind.


def test_init_makes_no_float32_copy():
    tx = jaxoptim.compact(jaxoptim.adamw(), "int8")
    assert "f32[16,64]" not in str(jax.make_jaxpr(tx.init)(tree(0, "bfloat16")))


WRAPPERS = {
    "accumulate": lambda tx: jaxoptim.accumulate(tx, 2),
    "average": jaxoptim.average_weights,
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(9.0), tx, optax.scale(0.5)),
    "lookahead": lambda tx: jaxoptim.lookahead(tx, k=2),
    "per_layer": lambda tx: jaxoptim.per_layer(tx, "c"),
    "towers": lambda tx: jaxoptim.towers({"b": jaxoptim.frozen()}, tx),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_around_a_wrapper_update_and_step_agree_and_stay_near_master_weights(name):
    shapes = SHAPES | {"c": (2, 4, 32)}
    start, *grads = (tree(seed, "bfloat16", shapes) for seed in range(9))
    inner = WRAPPERS[name](jaxoptim.adamw(0.1))
    tx = jaxoptim.compact(inner, "int8")
    params, _ = steps(tx, start, grads)
    assert distance(train(tx, start, grads)[0], params, start) < 0.002
    assert distance(params, steps(jaxoptim.master_weights(inner), start, grads)[0], start) < 0.04


def test_packing_and_towers_change_no_bit():
    shapes = dict.fromkeys("abc", (64,))
    start, *grads = (tree(seed, "bfloat16", shapes) for seed in range(4))
    adamw = jaxoptim.adamw(0.01)
    results = [
        steps(jaxoptim.compact(tx), start, grads)
        for tx in (adamw, jaxoptim.packed(adamw), jaxoptim.towers({"b": adamw}, adamw))
    ]
    first, *others = (bits((params, jaxoptim.slots_by_name(state))) for params, state in results)
    assert others == [first, first]


@both_storages
def test_rows_move_only_their_rows(slots):
    table, values = {"t": tree(0)["a"]}, tree(1)["a"][:3]
    grads = [{"t": jaxoptim.Rows(jnp.array(rows), values)} for rows in ([1, 5, 1], [5, 2, 99])]
    params, state = steps(jaxoptim.compact(jaxoptim.sparse_adam(0.1), slots), table, grads)
    assert distance(params, steps(jaxoptim.sparse_adam(0.1), table, grads)[0], table) < 0.02
    moments = jaxoptim.slots_by_name(state)["t"]["exp_avg_sq"]
    for moved in (params["t"] != table["t"], moments != 0):
        assert np.flatnonzero(np.any(moved, axis=1)).tolist() == [1, 2, 5]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tethered(extend.Rule):
    name = "tethered"

    def slots(self):
        return {"scale": 3.0, "anchor": 0.0}

    def wide_slots(self):
        return ("anchor",)

    def step(self, leaf, k):
        scale = leaf.store("scale", 0.9 * leaf.slots["scale"] + 0.1 * abs(leaf.grad))
        anchor = leaf.store("anchor", (leaf.slots["anchor"] + leaf.param) / 2)
        return self.learning_rate * (anchor - leaf.param - leaf.grad / scale)


@both_storages
def test_a_rule_of_your_own(slots):
    start, *grads = map(tree, range(9))
    tx = extend.lift(Tethered(learning_rate=0.1))
    params, state = steps(jaxoptim.compact(tx, slots), start, grads)
    assert distance(params, steps(tx, start, grads)[0], start) < 0.02
    stored = state.inner.full_size
    assert (stored["scale"]["a"].dtype, stored["anchor"]["a"].dtype) == (slots, "float32")


def test_a_slot_cannot_have_the_name_of_another_slots_scales():
    class Clashing(Tethered):
        def slots(self):
            return {"m": 0.0, "m_scale": 1.0}

    with pytest.raises(ConfigError, match=r"'m_scale'.*Rename"):
        jaxoptim.compact(extend.lift(Clashing(learning_rate=0.1)), "int8").init(tree(0))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_result_does_not_depend_on_the_sharding(kind):
    tx = jaxoptim.compact(jaxoptim.adamw(0.01), "int8")
    trees = [tree(seed, "bfloat16") for seed in range(4)]
    expected = steps(tx, trees[0], trees[1:])
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(kind,) * 2)
    shardings = {"a": NamedSharding(mesh, P("x", "y")), "b": NamedSharding(mesh, P("y"))}
    start, *grads = (jax.device_put(each, shardings) for each in trees)
    with jax.set_mesh(mesh):
        params, state = steps(tx, start, grads)
    assert bits((params, state)) == bits(expected)
    for array in params["a"], state.remainders["a"], state.inner.full_size["exp_avg"]["a"]:
        assert array.sharding.is_equivalent_to(shardings["a"], 2)


def test_an_nnx_model_with_sharded_parameters():
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("x", "y"))
    x = jnp.ones((2, 8), jnp.bfloat16)

    @nnx.jit
    def advance(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean(m(x).astype(float) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    with jax.set_mesh(mesh):
        model = nnx.Linear(8, 32, param_dtype=jnp.bfloat16, kernel_init=init, rngs=nnx.Rngs(0))
        tx = jaxoptim.compact(jaxoptim.adamw(0.01), "int8")
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        losses = [advance(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    assert model.kernel[...].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, "mu_dtype") for name in ("adam", "adamw", "adamax", "nadam", "radam")),
        *((name, "mu_dtype") for name in ("lamb", "lion", "muon")),
        ("sgd", "accumulator_dtype"),
    ],
)
def test_mu_dtype_narrows_the_first_moment_only(name, key):
    factory = functools.partial(getattr(jaxoptim, name), 0.1)
    factory = functools.partial(factory, momentum=0.9) if name == "sgd" else factory
    plain = held(factory(), "float32")
    for dtype in jnp.bfloat16, "float16":
        assert held(factory(**{key: dtype}), "float32") == plain - 2
    assert held(factory(**{key: jnp.float32}), "float32") == plain


def test_mu_dtype_gives_optaxs_result_up_to_rounding_and_wins_over_compact():
    start, *grads = map(tree, range(9))
    ours, theirs = (each.adam(0.1, mu_dtype=jnp.bfloat16) for each in (jaxoptim, optax))
    assert distance(train(ours, start, grads)[0], train(theirs, start, grads)[0], start) < 0.01
    assert held(jaxoptim.compact(ours, "int8"), "float32") == 4 + 2 + 1


def test_bad_input():
    adamw, params = jaxoptim.adamw(), tree(0, "bfloat16")
    with pytest.raises(ConfigError, match=r"slots.*'bfloat16' or 'int8'"):
        jaxoptim.compact(adamw, "int4")
    for other in optax.adam(0.1), jaxoptim.lbfgs():
        with pytest.raises(ConfigError, match=r"'b'.*around the other towers"):
            jaxoptim.compact(jaxoptim.towers({"b": other}, adamw)).init(params)
        jaxoptim.towers({"b": other}, jaxoptim.compact(adamw)).init(params)
    with pytest.raises(ConfigError, match="Remove the inner one"):
        jaxoptim.compact(optax.chain(jaxoptim.master_weights(adamw))).init(params)
    tx = jaxoptim.compact(adamw)
    with pytest.raises(TreeError, match="Pass them to update"):
        tx.update(params, tx.init(params))
    with pytest.raises(TreeError, match="another dtype"):
        tx.update(tree(1), tx.init(params), tree(0))
    with pytest.raises(TreeError, match="Use what init gave"):
        tx.update(params, adamw.init(params), params)


def test_amsgrads_maximum_does_not_collect_the_noise_of_int8():
    sizes = np.logspace(-1, 0, 256, dtype=np.float32)

    def distance(tx):
        def advance(carry, key):
            grads = sizes * (0.3 + jax.random.normal(key, (8, 256)))
            return jaxoptim.step(tx, grads, carry[1], carry[0]), None

        start, keys = jnp.zeros((8, 256)), jax.random.split(jax.random.key(0), 5000)
        return float(jax.lax.scan(advance, (start, tx.init(start)), keys)[0][0].mean())

    tx = jaxoptim.adam(amsgrad=True)
    assert distance(jaxoptim.compact(tx, "int8")) == pytest.approx(distance(tx), rel=0.01)
