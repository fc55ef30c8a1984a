"""Plain optax stages inside jaxoptim's wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoptim
from tests.cases import assert_same, jit_step, train

ONES = {"a": jnp.ones(3), "b": jnp.ones(3)}
BAD_B = ONES | {"b": jnp.full(3, np.nan)}


@pytest.mark.parametrize(
    ("inner", "extra"),
    [
        (
            optax.multi_transform({0: jaxoptim.sgd(0.1), 1: optax.adamw(0.1)}, {"a": 0, "b": 1}),
            {"active": "a"},
        ),
        (optax.chain(optax.clip_by_global_norm(9.0), jaxoptim.sgd(0.1)), {"active": "a"}),
        (
            optax.chain(
                optax.clip_by_global_norm(9.0),
                jaxoptim.towers({"b": jaxoptim.frozen()}, optax.sgd(0.1)),
            ),
            {},
        ),
    ],
)
def test_an_unchecked_gradient_reaches_no_plain_stage(inner, extra):
    moved, state = train(jaxoptim.guard(inner), ONES, [BAD_B], **extra)
    assert_same(moved, ONES | {"a": jnp.full(3, 0.9)})
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("sgd", [jaxoptim.sgd, optax.sgd, optax.inject_hyperparams(optax.sgd)])
@pytest.mark.parametrize("why", ["non-finite", "inactive"])
def test_schedules_move_on_through_an_idle_step(sgd, why):
    tx, params = jaxoptim.guard(sgd(lambda t: 0.1 * (t + 1))), ONES
    state, advance = tx.init(params), jit_step(tx)
    for idle in (False, True, False):
        grads, active = BAD_B if idle else ONES, not idle or why == "non-finite"
        params, state = advance(grads, state, params, active=active)
    np.testing.assert_allclose(params["a"], 0.6, rtol=1e-6)


@pytest.mark.parametrize(
    "wrap", [jaxoptim.guard, lambda tx: jaxoptim.accumulate(tx, 1), jaxoptim.reduce_on_plateau]
)
def test_optaxs_lbfgs_gets_its_own_arguments_and_no_others(wrap):
    def loss(params):
        return optax.tree.norm(params, squared=True)

    value, grad = jax.value_and_grad(loss)(ONES)
    extra = dict(value=value, grad=grad, value_fn=loss)
    assert_same(
        *(train(tx, ONES, [grad], **extra)[0] for tx in (wrap(optax.lbfgs()), optax.lbfgs()))
    )


def test_a_plain_state_keeps_its_dtypes_under_unscaled_gradients():
    tx, params = (
        jaxoptim.guard(optax.adam(0.1), loss_scale=4.0, skip_nonfinite=False),
        jnp.ones(2, "bfloat16"),
    )
    chex.assert_trees_all_equal_dtypes(train(tx, params, [params])[1], tx.init(params))


def test_our_wrapper_inside_a_plain_chain_handles_inactive_parameters_itself():
    tx = jaxoptim.guard(optax.chain(jaxoptim.accumulate(optax.sgd(1.0), 2, "sum")))
    params, state, advance = ONES, tx.init(ONES), jit_step(tx)
    for b in (True, False, False, True):
        params, state = advance(ONES, state, params, active={"a": True, "b": b})
    assert (params["a"][0], params["b"][0]) == (-3, -1)


@pytest.mark.parametrize(
    "wrap",
    [
        jaxoptim.guard,
        jaxoptim.lookahead,
        jaxoptim.master_weights,
        jaxoptim.reduce_on_plateau,
        lambda tx: jaxoptim.accumulate(tx, 2),
        lambda tx: jaxoptim.towers({"*": tx}),
    ],
)
def test_a_wrapper_refuses_the_state_of_what_it_wraps(wrap):
    with pytest.raises(jaxoptim.TreeError, match="Use what init gave"):
        jaxoptim.step(wrap(jaxoptim.sgd()), ONES, jaxoptim.sgd().init(ONES), ONES)
