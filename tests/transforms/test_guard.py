import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim import LossScale, schedules
from jaxoptim.core.names import named_leaves
from tests.cases import assert_same, error, jit_step, random_tree, set_grads, torch_params

BAD = {3: np.inf, 4: np.nan, 11: -np.inf}


def gradient(index):
    grads = random_tree(index + 1)
    grads["b"]["w"] = grads["b"]["w"].at[0, 0].add(BAD.get(index, 0))
    return grads


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("stock", [False, True])
def test_is_torchs_grad_scaler_loop(stock):
    params = start = random_tree(0)
    theirs = torch_params(params)
    optimizer = torch.optim.AdamW(theirs.values(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3)
    inner = (optax if stock else jaxoptim).adamw(schedules.exponential(0.1, 0.9), weight_decay=0.01)
    tx = jaxoptim.guard(inner, 2.0, clip_value=0.7, loss_scale=LossScale(64.0, 3))
    state, advance = tx.init(params), jit_step(tx)
    for index in range(20):
        scale = jaxoptim.scale_loss(1.0, state)
        assert scale == scaler.scale(torch.ones(())).item()
        set_grads(theirs, grads := optax.tree.scale(scale, gradient(index)))
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 2.0)
        torch.nn.utils.clip_grad_value_(theirs.values(), 0.7)
        scaler.step(optimizer)
        scaler.update()
        params, state = advance(grads, state, params)
        logged = jaxoptim.metrics(state)
        np.testing.assert_allclose(logged["grad_norm"], norm, rtol=1e-6)
        assert stock or logged["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.step()
    assert logged["skipped_steps"] == len(BAD)
    assert error(named_leaves(params), theirs, named_leaves(start)) < 1e-9


@pytest.mark.parametrize(
    "inner",
    [
        jaxoptim.nadam(weight_decay=0.1),
        jaxoptim.lbfgs(max_iter=1),
        optax.adamw(0.1),
        optax.chain(jaxoptim.adafactor(), optax.ema(0.5)),
        jaxoptim.towers({"a.*": optax.lion(0.1)}, jaxoptim.muon()),
        jaxoptim.lookahead(jaxoptim.master_weights(jaxoptim.adam()), k=1),
    ],
)
@pytest.mark.parametrize("method", ["update", "step"])
def test_a_skipped_step_changes_no_bit(inner, method):
    tx = jaxoptim.guard(inner, 1.0)

    @jax.jit
    def advance(params, state, grads):
        if method == "step":
            return jaxoptim.step(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = random_tree(0, jnp.bfloat16)
    good, bad = (optax.tree.cast(gradient(index), jnp.bfloat16) for index in (0, 4))
    params, state = advance(params, tx.init(params), good)
    params["a"]["w"] = params["a"]["w"].at[0].set(-0.0)
    state = advance(params, state, bad)[1]  # Masters take note of the edit.
    after = advance(params, state, bad)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))
    old, new = named_leaves((params, state.inner)), named_leaves((after[0], after[1].inner))
    changed = [name for name in old if old[name].tobytes() != new[name].tobytes()]
    assert all(name.endswith(".count") and f"{name[:-5]}rate" in old for name in changed), changed


def test_frozen_inactive_and_masked_gradients_are_neither_measured_nor_checked():
    params = {name: jnp.zeros(2) for name in ("w", "frozen", "idle", "masked")}
    grads = dict.fromkeys(params, jnp.full(2, np.nan)) | {"w": jnp.array([3.0, 4.0])}
    towers = {"frozen": jaxoptim.frozen(), "masked": optax.set_to_zero()}
    tx = jaxoptim.guard(jaxoptim.towers(towers, jaxoptim.sgd(1.0)), 1.0, mask="!masked")
    moved, state = jaxoptim.step(tx, grads, tx.init(params), params, active="!idle")
    assert_same(moved, params | {"w": jnp.array([-0.6, -0.8])})
    logged = {"learning_rate/default": 1, "grad_norm": 5, "loss_scale": 1, "skipped_steps": 0}
    assert jaxoptim.metrics(state) == logged


def test_unscaled_float16_gradients_do_not_underflow_under_nnx():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(1, jnp.float16)))
    tx = jaxoptim.guard(jaxoptim.sgd(2.0**30), loss_scale=2.0**20)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer):
        def loss(model):
            return jaxoptim.scale_loss(model.w[0].astype(float) * 2.0**-30, optimizer.opt_state)

        optimizer.update(model, nnx.grad(loss)(model))
        return jaxoptim.metrics(optimizer.opt_state)

    assert advance(model, optimizer)["loss_scale"] == 2**20
    assert model.w[0] == -1


def test_the_scale_stays_within_its_bounds():
    tx = jaxoptim.guard(jaxoptim.sgd(), loss_scale=LossScale(2.0, 1, min_scale=1, max_scale=4))
    state, scales, update = tx.init(jnp.ones(())), [], jax.jit(tx.update)
    for grad in (1.0, 1.0, np.inf, np.inf, np.inf):
        _, state = update(jnp.array(grad), state)
        scales.append(state.scale)
    assert scales == [4, 4, 2, 1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda tx: jaxoptim.guard(tx, -1), "max_norm"),
        (lambda tx: jaxoptim.guard(tx, loss_scale="auto"), "'dynamic'"),
        (lambda tx: jaxoptim.guard(tx, loss_scale=0), "greater than 0"),
        (lambda tx: jaxoptim.guard(tx, loss_scale="dynamic", skip_nonfinite=False), "overflows"),
        (lambda tx: jaxoptim.scale_loss(1.0, tx.init(1.0)), "found 0"),
        (lambda tx: jaxoptim.accumulate(tx, 0), "every"),
        (lambda tx: jaxoptim.accumulate(tx, 2, "average"), "'mean' or 'sum'"),
        (lambda tx: jaxoptim.lookahead(tx, 1.5), "alpha"),
    ],
)
def test_bad_wrapper_settings(make, message):
    with pytest.raises(jaxoptim.JaxoptimError, match=message):
        make(jaxoptim.sgd())


def test_a_towers_own_guard_logs_only_its_norm():
    tx = jaxoptim.guard(jaxoptim.towers({"*": jaxoptim.guard(jaxoptim.sgd(), 1.0)}))
    names = {"learning_rate/*", "grad_norm/*", "grad_norm", "loss_scale", "skipped_steps"}
    assert set(jaxoptim.metrics(tx.init({"w": jnp.ones(1)}))) == names


def decay(rate):
    return schedules.exponential(rate, 0.8)


HOLDING = {
    "ours": lambda: jaxoptim.guard(jaxoptim.adam(decay(0.1)), decay(4.0), hold_schedules=True),
    "stock": lambda: jaxoptim.guard(
        optax.chain(
            jaxoptim.clip_grad_norm(decay(4.0)), optax.inject_hyperparams(optax.adam)(decay(0.1))
        ),
        hold_schedules=True,
    ),
    "inner guard": lambda: jaxoptim.guard(
        jaxoptim.guard(optax.adam(decay(0.1)), decay(4.0)), hold_schedules=True
    ),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("kind", "every"), [*((kind, 1) for kind in HOLDING), ("ours", 2)])
def test_held_schedules_match_a_loop_that_checks_for_skipped_steps(kind, every):
    params = start = random_tree(0)
    theirs = torch_params(params)
    optimizer = torch.optim.Adam(theirs.values(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    tx = HOLDING[kind]() if every == 1 else jaxoptim.accumulate(HOLDING[kind](), every)
    state, advance = tx.init(params), jit_step(tx)
    for first in range(0, 16, every):
        window = [gradient(index) for index in range(first, first + every)]
        set_grads(theirs, jax.tree.map(lambda *grads: sum(grads) / every, *window))
        limit = 4.0 * 0.8**scheduler.last_epoch
        if torch.nn.utils.clip_grad_norm_(theirs.values(), limit).isfinite():
            optimizer.step()
            scheduler.step()
        for grads in window:
            params, state = advance(grads, state, params)
    assert error(named_leaves(params), theirs, named_leaves(start)) < 1e-9
    run = jaxoptim.Run(params, {}, tx, state, 16)
    assert (run.updates, run.calls) == (16 // every - len(BAD), 16)


def test_a_recipe_holds_its_schedules_and_refuses_to_where_they_count_calls():
    groups = [jaxoptim.Group("all", "SGD", {"lr": decay(1.0)})]
    recipe = jaxoptim.Recipe(groups, loss_scale=LossScale(), hold_schedules=True)
    tx, params = jaxoptim.Recipe.from_json(recipe.to_json()).build(), random_tree(0)
    _, state = jit_step(tx)(gradient(3), tx.init(params), params)
    assert jaxoptim.Run(params, {}, tx, state, 1).updates == 0
    assert jaxoptim.scale_loss(1.0, state) == 2**15

    by_call = jaxoptim.Accumulation(2, schedule_clock="call")
    for refused in (
        lambda: jaxoptim.Recipe(groups, hold_schedules=True, accumulation=by_call),
        lambda: jaxoptim.guard(by_call.wrap(jaxoptim.sgd()), hold_schedules=True),
        lambda: tx.update(params, state, params, clock=jnp.asarray(3)),
    ):
        with pytest.raises(jaxoptim.ConfigError, match="schedule_clock='update'"):
            refused()
