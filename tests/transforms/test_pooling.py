"""Many towers share their state's arrays, and still act as `optax.multi_transform` does."""

import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx, serialization

import bridges
import jaxoptim
from jaxoptim import schedules
from jaxoptim.core import compat
from jaxoptim.core.names import is_masked, named_leaves
from tests.cases import assert_same, jit_step

TOWERS = sys.modules["jaxoptim.transforms.towers"]


@pytest.fixture
def few_are_many(monkeypatch):
    monkeypatch.setattr(TOWERS, "MAX_UNPOOLED", 0)


def layers(count, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w": (3, 2), "bias": (2,)}
    return {
        f"l{i}": {name: jnp.array(rng.random(shape, np.float32)) for name, shape in shapes.items()}
        for i in range(count)
    }


def adamw(i):
    rate = schedules.cosine_annealing(0.1 * (i + 1), 5) if i % 2 else 0.1 / (i + 1)
    return jaxoptim.adamw(rate, weight_decay=0.1 * i, mask="!*.bias" if i % 2 else None)


def by_layer(make, count=3):
    return jaxoptim.towers({f"l{i}.*": make(i) for i in range(count)}, default=jaxoptim.adam())


def assert_identical(tree, other):
    assert jax.tree.structure(tree) == jax.tree.structure(other)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), tree, other)


def wrapped(i):
    tx = jaxoptim.guard(jaxoptim.lookahead(adamw(i), k=2), 0.5, skip_nonfinite=False)
    return jaxoptim.reduce_on_plateau(tx, patience=i)


def masked_by_function(i):
    return jaxoptim.sgd(0.1, weight_decay=0.1, mask=lambda p: {f"l{i}": "w" in p[f"l{i}"]})


CASES = {
    "held": lambda: jaxoptim.accumulate(jaxoptim.guard(by_layer(adamw), hold_schedules=True), 2),
    "mixed": lambda: jaxoptim.guard(
        optax.chain(by_layer([jaxoptim.nadam(), optax.adam(0.1), jaxoptim.frozen()].__getitem__))
    ),
    "wrapped": lambda: jaxoptim.guard(by_layer(wrapped)),
    "function": lambda: jaxoptim.guard(by_layer(masked_by_function)),
    "compact": lambda: jaxoptim.guard(jaxoptim.compact(by_layer(adamw))),
    "packed": lambda: jaxoptim.guard(
        jaxoptim.packed(jaxoptim.towers({"l1.w": adamw(2), "l[02].*": adamw(1)}, adamw(0)))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_pooled_towers_give_the_same_bits_and_checkpoints(case, monkeypatch, tmp_path):
    tx, runs = CASES[case](), []
    step = jax.jit(lambda *args, **extra: jaxoptim.step(tx, *args, **extra))
    for limit in 8, 0:
        monkeypatch.setattr(TOWERS, "MAX_UNPOOLED", limit)
        params, state = layers(3), tx.init(layers(3))
        for i in range(6):
            grads = jax.tree.map(lambda g, i=i: g * (np.inf if i == 2 else 1), layers(3, i))
            active = {"l0": i != 1, "l1": {"w": True, "bias": i > 3}, "l2": True}
            params, state = step(grads, state, params, active=active, value=float(i))
        runs.append(jaxoptim.Run(params, {}, tx, state, 6))
    apart, pooled = runs
    assert jax.tree.structure(apart.opt_state) != jax.tree.structure(pooled.opt_state)
    assert_identical(pooled.params, apart.params)
    for read in jaxoptim.metrics, jaxoptim.slots_by_name:
        assert_identical(read(pooled.opt_state), read(apart.opt_state))
    for index, run in enumerate(runs):
        jaxoptim.save(tmp_path / str(index), run)
        restored = jaxoptim.restore(tmp_path / str(index), tx=tx)
        assert_identical(restored.opt_state, pooled.opt_state)


def test_a_towers_state_reads_and_writes_as_in_optax(monkeypatch):
    tx, params = by_layer(adamw), layers(3)
    step = jit_step(tx)
    _, apart = step(params, tx.init(params), params)
    monkeypatch.setattr(TOWERS, "MAX_UNPOOLED", 0)
    fresh = tx.init(params)
    _, state = step(params, fresh, params)
    assert type(state) is optax.MultiTransformState
    assert_identical(dict(state.inner_states), apart.inner_states)
    assert_identical(serialization.from_bytes(fresh, serialization.to_bytes(apart)), state)
    assert serialization.to_bytes(state) == serialization.to_bytes(apart)

    for each in state, apart:  # The towers' counts then differ.
        each.inner_states["l1.*"] = fresh.inner_states["l1.*"]
    (moved, state), (expected, apart) = (step(params, each, params) for each in (state, apart))
    assert_identical((moved, dict(state.inner_states)), (expected, apart.inner_states))
    assert jax.tree.structure(state) == jax.tree.structure(fresh)


def test_the_state_of_another_optimizer_is_refused_with_a_way_out(few_are_many):
    params, tx = layers(3), by_layer(adamw)
    state = by_layer(lambda i: adamw(i) if i else jaxoptim.frozen()).init(params)
    thawed = {"l0.*": tx.init(params).inner_states["l0.*"]}
    with pytest.raises(jaxoptim.TreeError, match="separate the towers"):
        state.inner_states.update(thawed)
    state = state._replace(inner_states=state.inner_states | thawed)
    jax.eval_shape(tx.update, params, state, params)


def separate(state):
    """Runs the manual's own function for a state that was saved without pools."""
    page = (Path(__file__).parents[2] / "docs/towers-and-wrappers.md").read_text(encoding="utf-8")
    names = {"jax": jax, "optax": optax}
    exec(re.search(r"^def separate\(.*?(?=^```)", page, re.DOTALL | re.MULTILINE)[0], names)
    return names["separate"](state)


@pytest.mark.slow
def test_a_state_from_before_pools_is_reset_and_goes_to_nnx(few_are_many):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    groups = [jaxoptim.Group(name, "Adam", params=[name]) for name in ("kernel", "bias")]
    tx, params = jaxoptim.Recipe(groups, reset_on_rate_change=True).build(), nnx.state(model)
    pooled, apart = (
        jit_step(tx)(params, form(tx.init(params)), params)[1] for form in (lambda x: x, separate)
    )
    optimizer = jaxoptim.Run(params, {}, tx, apart, 1).nnx_optimizer(model)
    assert_identical(named_leaves(optimizer.opt_state), named_leaves(pooled))


@pytest.mark.slow
def test_plain_orbax_reads_a_state_from_before_pools(monkeypatch, tmp_path):
    tx, params = jaxoptim.guard(by_layer(adamw)), layers(3)
    step = jit_step(tx)
    _, apart = step(params, tx.init(params), params)
    monkeypatch.setattr(TOWERS, "MAX_UNPOOLED", 0)
    _, pooled = step(params, tx.init(params), params)
    with ocp.StandardCheckpointer() as orbax:
        for name, state, like in (
            ("apart", apart, separate(tx.init(params))),
            ("pooled", pooled, tx.init(params)),
        ):
            orbax.save(tmp_path / name, state)
            orbax.wait_until_finished()
            restored = orbax.restore(tmp_path / name, like)
            assert_identical(step(params, restored, params)[0], step(params, apart, params)[0])


def test_towers_without_parameters_are_restored(few_are_many, tmp_path):
    tx = jaxoptim.towers({"*": adamw(1)})
    jaxoptim.save(tmp_path, run := jaxoptim.Run.start({}, tx))
    assert_identical(jaxoptim.restore(tmp_path, tx=tx).opt_state, run.opt_state)


def test_optax_maps_over_the_slots_of_a_pool(few_are_many):
    tx, params = by_layer(wrapped), layers(3)
    state = optax.tree_map_params(
        tx, lambda x, p: x if is_masked(x) else p, tx.init(params), params, is_leaf=is_masked
    )
    slots = jaxoptim.slots_by_name(state)
    assert_identical({name: slots[name]["exp_avg"] for name in slots}, named_leaves(params))
    state = optax.tree_utils.tree_set(jaxoptim.report_metric(state, 0.5), count=jnp.int32(3))
    plateau = state.inner_states["l2.*"].inner_state
    assert (plateau.metric, plateau.inner.inner.inner.count) == (0.5, 3)


def test_a_mask_is_checked_against_all_towers(few_are_many):
    with pytest.raises(jaxoptim.TreeError, match=r"'\*.bais' matches no parameter"):
        by_layer(lambda _: jaxoptim.adamw(mask="*.bais")).init(layers(3))
    by_layer(lambda _: jaxoptim.adamw(mask="l0.bias")).init(layers(3))


def test_towers_inside_a_tower_and_a_lookahead_over_frozen_parameters(few_are_many):
    plain = optax.masked(optax.sgd(1.0), {"l0": {"w": True, "bias": True}, "l1": False})
    inner = jaxoptim.towers({"*.w": plain}, default=jaxoptim.sgd(1.0))
    held = jaxoptim.lookahead(jaxoptim.frozen(), starts_at_sync=True)
    tx, params = jaxoptim.towers({"l0.*": inner, "l1.*": held}), layers(2)
    moved, _ = jit_step(tx)(params, tx.init(params), params)
    assert_identical(moved, params | {"l0": jax.tree.map(jnp.zeros_like, params["l0"])})


def test_under_nnx_optimizer_with_sharded_parameters(few_are_many):
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
    tx = jaxoptim.towers({"*.kernel": adamw(1)}, default=adamw(2))
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        model = nnx.Sequential(nnx.Linear(2, 4, kernel_init=init, rngs=nnx.Rngs(0)))
        # Only a later Flax than 0.11 places a variable by its annotation.
        kernel = model.layers[0].kernel
        compat.set_value(kernel, jax.device_put(kernel[...], jax.P(None, "x")))
        params, optimizer = nnx.state(nnx.clone(model)), nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda m, o, g: o.update(m, g))(model, optimizer, params)
        assert_same(nnx.state(model), jit_step(tx)(params, tx.init(params), params)[0])
    slot = jaxoptim.slots_by_name(optimizer.opt_state)["layers.0.kernel"]["exp_avg"]
    assert slot.sharding.spec == jax.P(None, "x")
    assert jaxoptim.metrics(optimizer.opt_state)["learning_rate/*.kernel"] == np.float32(0.2)
    assert optimizer.opt_state.inner_states["default"].inner_state.count[...] == 1


def test_a_group_for_each_parameter_continues_as_in_torch():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(6)))
    groups = [
        {"params": [p], "lr": 0.01 * (i + 1), "weight_decay": 0.1 * i}
        for i, p in enumerate(model.parameters())
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for skipped in 0, 1, None:  # The parameters' step counts then differ.
        if skipped is None:
            run = bridges.from_torch(model, optimizer, scheduler)
            rates = scheduler.get_last_lr()
        for i, p in enumerate(model.parameters()):
            p.grad = None if skipped is not None and i % 3 == skipped else p.detach().clone()
        optimizer.step()
        scheduler.step()
    params, state = jit_step(run.tx)(run.params, run.opt_state, run.params)
    assert_same(params, dict(model.named_parameters()))
    found = [jaxoptim.metrics(state)[f"learning_rate/{g.name}"] for g in run.recipe.groups]
    np.testing.assert_allclose(found, rates, rtol=1e-6)
    assert len(jax.tree.leaves(state)) == 2 * len(groups) + 3


@pytest.mark.parametrize("nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_state_and_the_tracing_grow_linearly(nested):
    def cost(count):
        params = layers(count) if nested else named_leaves(layers(count))
        tx, calls = by_layer(lambda _: jaxoptim.sgd(0.1, 0.9, mask="!*.bias"), count), []
        sys.setprofile(
            lambda frame, *_: calls.append("jaxoptim" in frame.f_globals.get("__name__", ""))
        )
        try:
            _, state = jax.eval_shape(lambda p: jaxoptim.step(tx, p, tx.init(p), p), params)
        finally:
            sys.setprofile(None)
        return np.array([sum(calls), jax.tree.structure(state).num_nodes])

    assert (cost(30) < 3.1 * cost(10)).all()
