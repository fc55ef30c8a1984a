"""`Run.updates` and `Run.calls` on any state, and the unit of `Run.step`."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx

import bridges
import jaxoptim
from jaxoptim import Run, accumulate, guard

PARAMS = {"w": jnp.ones(2), "v": jnp.ones(2)}
ADAM = jaxoptim.adam()

# The updates after 7 calls, of which the second has a NaN.
CASES = {
    "ours": (ADAM, 7),
    "skipped": (guard(ADAM), 7),
    "accumulated": (jaxoptim.packed(accumulate(guard(ADAM), 3)), 2),
    "micro-batch skipped": (guard(accumulate(ADAM, 1)), 6),
    "clip outside": (optax.chain(jaxoptim.clip_grad_norm(1), accumulate(optax.adam(1), 3)), 2),
    "stock": (optax.adam(0.1), 7),
    "stock, if finite": (optax.apply_if_finite(optax.adam(0.1), 3), 6),
    "stock, no count": (optax.sgd(0.1), 7),
    "MultiSteps": (optax.MultiSteps(optax.sgd(0.1), 3).gradient_transformation(), 2),
    "accumulated, no count": (accumulate(optax.sgd(0.1), 3), 2),
    "frozen": (jaxoptim.frozen(), 7),
}


@pytest.mark.parametrize(("tx", "updates"), CASES.values(), ids=CASES)
def test_updates_and_calls_are_read_from_any_state(tx, updates):
    run = Run.start(PARAMS, tx)
    assert (run.updates, run.calls) == (0, 0)
    state, update = run.opt_state, jax.jit(tx.update)
    for call in range(7):
        _, state = update(
            PARAMS | {"w": PARAMS["w"] * jnp.nan} if call == 1 else PARAMS, state, PARAMS
        )
    run = dataclasses.replace(run, opt_state=state, step=7)
    assert (run.updates, run.calls) == (updates, 7)


def test_a_donated_run_gives_a_clear_error():
    run = Run.start(PARAMS, ADAM)
    run.opt_state.count.delete()
    with pytest.raises(jaxoptim.TreeError, match="donated"):
        _ = run.updates


def through_nnx(run, model, calls):
    optimizer, update = run.nnx_optimizer(model), nnx.jit(nnx.Optimizer.update)
    for _ in range(calls):
        update(optimizer, model, nnx.state(model, nnx.Param))
    return Run.from_nnx(model, optimizer, recipe=run.recipe)


def through_linen(run, model, calls):
    state, update = run.train_state(None), jax.jit(lambda s: s.apply_gradients(grads=s.params))
    for _ in range(calls):
        state = update(state)
    return Run.from_train_state(state, continues=run)


@pytest.mark.parametrize("through", [through_nnx, through_linen])
def test_step_keeps_its_unit_through_flax_and_a_checkpoint(through, tmp_path):
    original, model = torch.nn.Linear(2, 3), nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = torch.optim.Adam(original.parameters())
    for _ in range(10):
        original(torch.ones(2)).sum().backward()
        optimizer.step()
    run = bridges.from_torch(original, optimizer, like=model, accumulate=4)
    assert (run.step, run.updates, run.calls) == (10, 10, 40)
    jaxoptim.save(tmp_path, through(run, model, 6))
    run = jaxoptim.restore(tmp_path)
    assert (run.step, run.updates, run.calls) == (11, 11, 46)
    run = through(run, model, 2)
    assert (run.step, run.updates, run.calls) == (12, 12, 48)

    fresh = through(Run.start(run.params, run.recipe), model, 6)
    assert (fresh.step, fresh.updates, fresh.calls) == (6, 1, 6)
