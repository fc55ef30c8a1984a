import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import jaxoptim
from jaxoptim import Rows
from tests.cases import assert_same, jit_step, random_tree, train

PARAMS, GRADS = random_tree(0), random_tree(1)


def test_importing_loads_no_torch():
    code = "import sys, jaxoptim, bridges; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_implementation_options_change_nothing_and_names_ignore_case():
    options = dict(foreach=True, fused=True, capturable=True, differentiable=False)
    tx = jaxoptim.optimizer("adamw", lr=torch.tensor(0.5), betas=[np.float64(0.8), 0.9], **options)
    wanted = train(jaxoptim.adamw(0.5, 0.8, 0.9), PARAMS, [GRADS] * 2)
    assert_same(train(tx, PARAMS, [GRADS] * 2), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxoptim.optimizer("rms_prop", "SLM-Lab"), "leave source= out"),
        (lambda: jaxoptim.optimizer("AdamV"), "Did you mean 'Adam"),
        (lambda: jaxoptim.optimizer("Adam", source="troch"), "Did you mean 'torch'"),
        (lambda: jaxoptim.optimizer("Adam", learning_rate=1.0), "Did you mean 'lr'"),
        (lambda: jaxoptim.optimizer("Adam", betas=0.9), "betas should be 2 values"),
        (lambda: jaxoptim.optimizer("Adam", betas=(0.9, 1)), r"betas\[1\] should be less than 1"),
        (lambda: jaxoptim.optimizer("AdamW", decoupled_weight_decay=False), "can only be True"),
        (lambda: jaxoptim.adam(float("nan")), "learning_rate should be a number"),
        (lambda: jaxoptim.adam("1e-3"), "learning_rate should be a number"),
        (lambda: jaxoptim.adam(jnp.array(-1.0)), "learning_rate should be greater"),
        (lambda: jaxoptim.adam(amsgrad="no"), "amsgrad should be a valid boolean"),
        (lambda: jaxoptim.sgd(nesterov=True), "needs a momentum"),
        (lambda: jaxoptim.muon(ns_steps=100), "ns_steps should be less than 100"),
        (lambda: jaxoptim.muon(layout="jax"), "'flax'"),
        (lambda: jaxoptim.lbfgs(line_search_fn="wolfe"), "'strong_wolfe'"),
        (lambda: train(jaxoptim.sgd(lambda t: 1 if t else 2), PARAMS, [GRADS]), "tabulate"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("tx", "leaf", "message"),
    [
        (jaxoptim.adam(), jnp.arange(3), "frozen"),
        (jaxoptim.muon(), jnp.ones(3), "only 2-D"),
        (jaxoptim.muon(), jnp.ones((2, 2), complex), "complex"),
        (jaxoptim.adafactor(), jnp.ones(2, complex), "complex"),
        (jaxoptim.sparse_adam(), jnp.ones(2, complex), "complex"),
        (jaxoptim.adafactor(layout={"odd": (0, 0)}), jnp.ones((2, 2)), "not a permutation"),
    ],
)
def test_a_parameter_that_cannot_be_trained_is_named(tx, leaf, message):
    with pytest.raises(jaxoptim.TreeError, match=message) as raised:
        tx.init({"odd": leaf})
    assert "'odd'" in str(raised.value)


ROWS = Rows(jnp.array([0]), jnp.ones((1, 4)))


@pytest.mark.parametrize(
    ("tx", "grads", "params", "message"),
    [
        (jaxoptim.adamw(), GRADS, None, "reads the parameters"),
        (jaxoptim.adam(), {"a": GRADS["a"]}, PARAMS, "no gradient for 'b.w'"),
        (jaxoptim.adam(), GRADS | {"c": 1.0}, PARAMS, "gradients for 'c'"),
        (jaxoptim.adam(), GRADS | {"a": GRADS["b"]}, PARAMS, r"'a.w' has shape \(3, 4\)"),
        (jaxoptim.adam(), {"a": GRADS["a"]}, None, "differ in 'b.w'"),
        (jaxoptim.adam(), GRADS | {"a": GRADS["b"]}, None, "its slot 'exp_avg'"),
        (jaxoptim.adam(), GRADS | {"a": {"w": ROWS}}, PARAMS, "only sparse_adam"),
        (jaxoptim.sgd(weight_decay=0.1), GRADS | {"a": {"w": ROWS}}, PARAMS, "weight decay"),
        (jaxoptim.sgd(), GRADS | {"b": {"w": ROWS}}, PARAMS, r"table\[indices\]"),
        (jaxoptim.sgd(), GRADS | {"a": {"w": ROWS}}, None, "needs params"),
        (
            optax.chain(optax.scale(0.5), jaxoptim.sgd()),
            GRADS | {"a": {"w": ROWS}},
            PARAMS,
            "integers",
        ),
    ],
)
def test_trees_that_do_not_fit(tx, grads, params, message):
    with pytest.raises(jaxoptim.TreeError, match=message):
        tx.update(grads, tx.init(PARAMS), params)


def test_another_optimizers_state_is_refused():
    with pytest.raises(jaxoptim.TreeError, match="got the state of 'adam'"):
        jaxoptim.radam().update(GRADS, jaxoptim.adam().init(PARAMS), PARAMS)


@pytest.mark.parametrize("tx", [jaxoptim.adamw(), optax.adamw(0.1, weight_decay=0.1)])
def test_none_false_and_zero_gradients_skip_a_parameter_bit_for_bit(tx):
    params = PARAMS | {"b": {"w": PARAMS["b"]["w"].at[0].set(-0.0)}}
    _, state = jaxoptim.step(tx, GRADS, tx.init(params), params)
    zeros = GRADS | {"b": optax.tree.zeros_like(GRADS["b"])}
    for grads, extra in [
        (GRADS | {"b": None}, {}),
        (GRADS, {"active": {"a": True, "b": False}}),
        (zeros, {"active": jaxoptim.has_gradient(zeros)}),
    ]:
        moved, new = jit_step(tx)(grads, state, params, **extra)
        assert moved["b"]["w"].tobytes() == params["b"]["w"].tobytes()
        assert not np.allclose(moved["a"]["w"], params["a"]["w"])
        old, new = (
            optax.tree.get(s, "b", filtering=lambda p, _: "mu" in str(p) or "'exp_avg'" in str(p))
            for s in (state, new)
        )
        assert_same(new, old, rtol=0, atol=0)


def test_hyperparameters_may_be_traced_differentiated_and_injected():
    def loss(rate):
        tx = jaxoptim.adam(rate)
        return jaxoptim.step(tx, jnp.ones(()), tx.init(jnp.ones(())), jnp.ones(()))[0]

    np.testing.assert_allclose(jax.vmap(jax.grad(loss))(jnp.array([0.1, 0.2])), -1, rtol=1e-6)
    injected = optax.inject_hyperparams(jaxoptim.sgd)(learning_rate=0.5)
    assert_same(
        train(injected, PARAMS, [GRADS] * 2)[0], train(optax.sgd(0.5), PARAMS, [GRADS] * 2)[0]
    )


def test_per_step_scalars_are_computed_once_however_many_leaves():
    def transcendentals(leaves):
        tx = jaxoptim.adamw(jaxoptim.schedules.cosine_annealing(0.1, 100))
        params = [jnp.ones(64 + index) for index in range(leaves)]
        program = jit_step(tx).lower(params, tx.init(params), params).compile().as_text()
        return [program.count(f" {op}(") for op in ("sine", "exponential-minus-one")]

    few, many = transcendentals(2), transcendentals(12)
    assert few == many
    assert min(few) > 0


def test_apply_if_finite_takes_half_precision():
    params = random_tree(0, jnp.bfloat16)
    moved, _ = train(optax.apply_if_finite(jaxoptim.sgd(0.5), 3), params, [params])
    assert_same(moved, jax.tree.map(lambda p: p / 2, params), rtol=0, atol=0)


def test_negative_indices_wrap_and_those_outside_are_padding():
    rows, table = (
        Rows(jnp.array([-1, 3, 4, 99, -9, 0]), jnp.ones(6).at[2:5].set(np.nan)),
        jnp.zeros(4),
    )
    tx = optax.chain(jaxoptim.clip_grad_norm(100.0), jaxoptim.sgd(1.0))
    assert jaxoptim.step(tx, rows, tx.init(table), table)[0].tolist() == [-1, 0, 0, -2]
    assert rows.to_dense(4).tolist() == [1, 0, 0, 2]
    nothing = Rows(jnp.zeros(0, int), jnp.zeros(0))
    assert jaxoptim.step(tx, nothing, tx.init(table), table)[0].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
@pytest.mark.parametrize("clip", [False, True])
def test_a_step_on_rows_does_no_work_on_the_rest_of_the_table(name, clip):
    tx = jaxoptim.towers({"table": jaxoptim.optimizer(name)}, default=jaxoptim.adam())
    tx = optax.chain(jaxoptim.clip_grad_norm(1.0), tx) if clip else tx
    grads = {"table": Rows(jnp.arange(8), jnp.ones((8, 16))), "w": jnp.ones(3)}

    def cost(height):
        params = {"table": jax.ShapeDtypeStruct((height, 16), "float32"), "w": jnp.ones(3)}
        advance = jax.jit(lambda p, s, g: jaxoptim.step(tx, g, s, p), donate_argnums=(0, 1))
        compiled = advance.lower(params, jax.eval_shape(tx.init, params), grads).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]

    assert cost(10**4) == cost(10**6)
