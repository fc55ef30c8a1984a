"""accumulate, lookahead and master_weights, alone and nested, against torch loops."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim import schedules
from jaxoptim.core.names import named_leaves, with_leaves
from tests.cases import assert_same, error, jit_step, random_tree, set_grads, torch_params, train


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("reduction", "clock"), [("mean", "update"), ("sum", "call")])
def test_accumulation_is_torchs_with_idle_towers_a_bad_batch_and_a_last_partial_window(
    reduction, clock
):
    params = start = random_tree(0)
    theirs = torch_params(params)
    optimizer = torch.optim.AdamW(theirs.values(), 0.1, eps=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    inner = jaxoptim.guard(jaxoptim.adamw(schedules.exponential(0.1, 0.9), eps=0.1))
    tx = jaxoptim.accumulate(inner, 3, reduction, total_steps=14, schedule_clock=clock)
    state, advance = tx.init(params), jit_step(tx)
    for index in range(14):
        grads, active = random_tree(index + 1), {"a": True, "b": index in (0, 7, 8, 13)}
        grads["a"]["w"] *= np.nan if index == 4 else 1
        params, state = advance(grads, state, params, active=active)
        size = (2 if index >= 12 else 3) if reduction == "mean" else 1
        for name, param in theirs.items():
            if active[name[0]]:
                param.backward(torch.tensor(np.array(grads[name[0]]["w"])) / size)
        if closes := index % 3 == 2 or index == 13:
            if index != 5:
                optimizer.step()
            optimizer.zero_grad()
        if closes or clock == "call":
            scheduler.step()
    assert error(named_leaves(params), theirs, named_leaves(start)) < 1e-9
    assert jaxoptim.metrics(state)["skipped_steps"] == 1


def test_flush_rows_and_extra_arguments():
    tx = jaxoptim.accumulate(jaxoptim.reduce_on_plateau(jaxoptim.sgd(1.0)), 5, "sum")
    table, rows = jnp.zeros(3), jaxoptim.Rows(jnp.array([2, 2]), jnp.ones(2))
    state, advance = tx.init(table), jit_step(tx)
    table, state = advance(rows, state, table, flush=False, value=9.0)
    assert table.tolist() == [0, 0, 0]
    table, state = advance(rows, state, table, flush=True, value=7.0)
    assert (table.tolist(), state.inner.patience.best) == ([0, 0, -4], 7)


@pytest.mark.usefixtures("x64")
def test_lookahead_is_optaxs_on_plain_params():
    params, grads = random_tree(0), [random_tree(seed) for seed in range(1, 12)]
    pair = optax.LookaheadParams.init_synced(params)
    wanted, _ = train(optax.lookahead(optax.adam(0.1), 3, 0.3), pair, grads)
    moved, state = train(jaxoptim.lookahead(optax.adam(0.1), 0.3, 3), params, grads)
    assert_same((moved, state.slow), (wanted.fast, wanted.slow), 1e-12, 1e-14)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_params_are_torchs_float32_run_rounded(dtype):
    params = random_tree(0, dtype) | {"wide": jnp.ones(2)}
    grads = [random_tree(seed, dtype) | {"wide": jnp.ones(2)} for seed in range(1, 40)]
    theirs = torch_params(optax.tree.cast(params, jnp.float32))
    optimizer, tx = (
        torch.optim.AdamW(theirs.values(), 1e-3),
        jaxoptim.master_weights(jaxoptim.adamw(1e-3)),
    )
    updated, state = train(tx, params, grads)
    stepped_state, advance = tx.init(params), jit_step(tx)
    for grad in grads:
        set_grads(theirs, optax.tree.cast(grad, jnp.float32))
        optimizer.step()
        params, stepped_state = advance(grad, stepped_state, params)
    for moved, masters in (updated, state.masters), (params, stepped_state.masters):
        assert list(named_leaves(masters)) == ["a.w", "b.w"]
        assert_same(with_leaves(moved, named_leaves(masters)), theirs)
        chex.assert_trees_all_equal(moved["a"], optax.tree.cast(masters["a"], dtype))


def test_masters_follow_a_lookahead_outside_them():
    tx = jaxoptim.lookahead(jaxoptim.master_weights(jaxoptim.sgd(1.0)), 0.5, 2)
    one = jnp.ones((), jnp.bfloat16)
    assert train(tx, 8 * one, [one] * 3)[0] == 6


def test_lookahead_counts_only_the_steps_that_get_through():
    tx = jaxoptim.lookahead(jaxoptim.accumulate(jaxoptim.guard(jaxoptim.sgd(1.0)), 2), 0.5, 2)
    grads = list(jnp.array([1, 1, 1, np.nan, 1, 1]))
    assert [train(tx, jnp.zeros(()), grads[:n])[0] for n in (2, 4, 6)] == [-1, -1, -1]


WRAPPERS = {
    "guard": lambda tx: jaxoptim.guard(tx, 1e3, loss_scale=1.0),
    "accumulate": lambda tx: jaxoptim.accumulate(tx, 2),
    "lookahead": lambda tx: jaxoptim.lookahead(tx, 1.0, 2),
    "masters": jaxoptim.master_weights,
}


@pytest.mark.parametrize("order", list(itertools.permutations(WRAPPERS, 2)), ids="(".join)
def test_any_two_nest_under_nnx_with_a_frozen_and_an_idle_tower(order):
    def model_of(value):
        return nnx.Dict(
            {k: nnx.Param(jnp.full(2, value, jnp.bfloat16)) for k in ("w", "idle", "frozen")}
        )

    tx = jaxoptim.towers({"frozen": jaxoptim.frozen()}, jaxoptim.sgd(0.25))
    for name in reversed(order):
        tx = WRAPPERS[name](tx)
    model = model_of(4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    layout = jax.eval_shape(lambda: nnx.state(optimizer))
    advance = nnx.jit(lambda m, o, g: o.update(m, g, active="!idle"))
    for _ in range(4):
        advance(model, optimizer, nnx.state(model_of(1)))
    chex.assert_trees_all_equal_shapes_and_dtypes(nnx.state(optimizer), layout)
    assert [model[k][0] for k in ("w", "idle", "frozen")] == [
        3.5 if "accumulate" in order else 3,
        4,
        4,
    ]
    assert jaxoptim.metrics(optimizer.opt_state)["learning_rate/default"] == 0.25


def test_all_of_them_donate_and_pass_tree_map_params():
    tx, params = jaxoptim.adam(), random_tree(0) | {"half": jnp.ones(2, jnp.bfloat16)}
    for wrap in WRAPPERS.values():
        tx = wrap(tx)
    state = tx.init(params)
    marked = optax.tree_map_params(tx, lambda _: "param", state)
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked)) == 3 * 4 + 1
    advance = jax.jit(lambda p, s: jaxoptim.step(tx, p, s, p), donate_argnums=(0, 1))
    assert jax.tree.structure(advance(params, state)[1]) == jax.tree.structure(state)
