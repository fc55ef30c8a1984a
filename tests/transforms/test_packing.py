"""Packing changes how slots are held, and nothing else. Unpacked rules answer to their sources."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxoptim
from jaxoptim.core.state import RuleState, find_states, unpacked
from jaxoptim.transforms.restarts import resetting
from tests.cases import assert_same, build, every_optimizer, train

SHAPES = {"a": (3, 4), "b": (3, 4), "c": (3, 4), "d": (4, 2), "e": (4, 2), "lone": (5, 2)}


def tree(seed):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.standard_normal(s), jnp.float32) for name, s in SHAPES.items()}


def groups(state):
    return [names for node in find_states(state, RuleState) for names in node.groups]


def assert_packing_changes_nothing(tx, params, grads, **extra):
    plain = train(tx, params, grads, **extra)
    packed = train(jaxoptim.packed(tx), params, grads, **extra)
    assert_same((packed[0], unpacked(packed[1])), plain)
    return packed[1]


@every_optimizer
def test_each_optimizer_keeps_its_masks_counts_and_norms(entry):
    decay = {"weight_decay": 0.1, "mask": ["a", "d", "e"]}
    tx = build(entry, **(decay if decay.keys() <= entry.spelling.keys() else {}))
    active = {name: jnp.asarray(name != "b") for name in SHAPES}
    state = assert_packing_changes_nothing(tx, tree(0), [tree(1), tree(2)], active=active)
    assert groups(state) or entry.name in ("Adafactor", "LBFGS", "RowWiseAdagrad")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: jaxoptim.guard(tx, 0.5, mask=["!b"]),
        lambda tx: jaxoptim.guard(tx, 0.5, norm_type="inf", loss_scale=4.0),
        lambda tx: jaxoptim.accumulate(jaxoptim.guard(tx, 0.5), 2),
        lambda tx: jaxoptim.master_weights(jaxoptim.lookahead(tx, k=2)),
        lambda tx: optax.chain(optax.clip(0.1), tx),
        lambda tx: jaxoptim.towers({"a": jaxoptim.frozen(), "d": optax.sgd(0.1)}, default=tx),
        lambda tx: resetting(jaxoptim.towers({"*": tx}), lambda step: step // 2),
    ],
)
def test_it_works_beneath_wrappers_and_through_a_bad_step(wrap):
    grads = [tree(1), tree(2), tree(3), tree(4) | {"c": jnp.full((3, 4), jnp.nan)}, tree(5)]
    assert groups(assert_packing_changes_nothing(wrap(jaxoptim.adamw(0.1)), tree(0), grads))


@pytest.mark.parametrize(
    "odd",
    [None, jaxoptim.Rows(jnp.array([0, 0]), jnp.ones((2, 4))), jnp.ones((3, 4), jnp.bfloat16)],
)
def test_a_gradient_that_cannot_be_stacked_takes_the_unpacked_path(odd):
    tx = jaxoptim.guard(jaxoptim.adagrad(0.1), 1.0)
    state = assert_packing_changes_nothing(tx, tree(0), [tree(1) | {"b": odd}] * 2)
    assert groups(state) == [["a", "b", "c"], ["d", "e"]]


def test_kernels_of_one_shape_keep_their_own_axes():
    params, *grads = (
        {"kernel": tree(seed)["a"], "embedding": tree(seed)["b"]} for seed in range(3)
    )
    assert groups(assert_packing_changes_nothing(jaxoptim.muon(0.1), params, grads))


def test_only_small_leaves_are_packed_and_the_state_shrinks():
    params = {f"w{index}": jnp.ones(4) for index in range(50)} | {
        "x": jnp.ones(9),
        "y": jnp.ones(9),
    }
    state = jaxoptim.packed(jaxoptim.adam(), max_size=8).init(params)
    assert groups(state) == [sorted(params.keys() - {"x", "y"})]
    assert len(jax.tree.leaves(state)) == 3 + 2 * 3
    assert jaxoptim.slots_by_name(state)["w7"]["exp_avg"].shape == (4,)


def test_a_checkpoint_is_the_same_with_and_without_packing(tmp_path):
    recipe = jaxoptim.Recipe([jaxoptim.Group("all", "AdamW", {"lr": 0.1})], max_norm=1.0)
    params, state = train(recipe.build(), tree(0), [tree(1)])
    plain = jaxoptim.Run(params, {}, recipe.build(), state, 1, recipe)
    packed = plain.packed()
    for name, run in ("plain", plain), ("packed", packed):
        jaxoptim.save(tmp_path / name, run)
    first, second = (json.loads(p.read_text()) for p in tmp_path.glob("*/*/jaxoptim.json"))
    assert first["checkpoint"]["leaves"] == second["checkpoint"]["leaves"]
    assert_same(jaxoptim.restore(tmp_path / "packed").opt_state, state, 0, 0)
    assert_same(
        jaxoptim.restore(tmp_path / "plain", tx=packed.tx).opt_state, packed.opt_state, 0, 0
    )


def test_nnx_trains_and_snapshots_a_packed_optimizer():
    def trained(tx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=rngs) for _ in range(3)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        gradient = nnx.grad(lambda model: model(jnp.ones(3)).sum())
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))
        step(model, optimizer)
        step(model, jaxoptim.Run.from_nnx(model, optimizer).nnx_optimizer(model))
        return nnx.state(model)

    tx = jaxoptim.guard(jaxoptim.adamw(0.1), 1.0)
    assert_same(trained(jaxoptim.packed(tx)), trained(tx))


def test_a_state_for_other_shapes_is_refused():
    tx = jaxoptim.packed(jaxoptim.adam())
    state, other = tx.init({"a": jnp.ones(2), "b": jnp.ones(2)}), {n: jnp.ones(3) for n in "ab"}
    with pytest.raises(jaxoptim.TreeError, match="its slot 'exp_avg' has"):
        tx.update(other, state, other)
