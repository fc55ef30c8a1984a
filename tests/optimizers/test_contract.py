"""Every registered optimizer works with JAX, optax and Flax as their users expect."""

import re

import chex
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxoptim
from jaxoptim.core.names import named_leaves, with_leaves
from jaxoptim.core.registry import OPTIMIZERS
from tests import cases
from tests.cases import assert_same, random_tree, train
from tests.optimizers.sessions import each, label, rich

GRADS = [random_tree(seed) for seed in (1, 2, 3)]
_TORCH = [label(entry) for entry in OPTIMIZERS if entry.source == "torch"]
# The other sources' remaining optimizers are rules of torch's with an option.
_OWN_RULES = ["cerebras.Adafactor", "cerebras.Lamb", "cerebras.Lion", "pretrained_bert.BertAdam"]
every_optimizer = each(list(OPTIMIZERS), fast=_TORCH)
every_rule = each(list(OPTIMIZERS), fast=_TORCH + _OWN_RULES)


def settings(entry):
    if entry.source == "torch":
        return cases.rich(entry.name)
    # Some tests make a single step, which must move the parameters.
    return rich(entry) | ({"warmup": 0} if "warmup" in entry.spelling else {})


def build(entry, **extra):
    return entry.build(settings(entry) | extra)


def first_move(entry):
    """The first step at which the parameters move."""
    return 2 if entry.name == "Adopt" else 1


@pytest.fixture(scope="module")
def expected():
    """Three plain jitted steps of an entry, from `random_tree(0)`."""
    known = {}

    def result(entry):
        if entry not in known:
            known[entry] = train(build(entry), random_tree(0), GRADS)[0]
        return known[entry]

    return result


def stacked(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def scan(tx, params, grads):
    def advance(carry, grad):
        return jaxoptim.step(tx, grad, carry[1], carry[0]), None

    return jax.lax.scan(advance, (params, tx.init(params)), grads)[0][0]


class Tower(nnx.Module):
    def __init__(self, value):
        self.w = nnx.Param(value)


class Model(nnx.Module):
    def __init__(self, tree):
        self.a, self.b = Tower(tree["a"]["w"]), Tower(tree["b"]["w"])


@every_rule
def test_scan_and_vmap(entry, expected):
    tx = build(entry)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    starts, grads = stacked([random_tree(9), random_tree(0)]), stacked(GRADS)
    batch = jax.jit(jax.vmap(lambda params: scan(tx, params, grads)))(starts)
    assert_same(jax.tree.map(lambda x: x[1], batch), expected(entry))


@every_optimizer
def test_inside_chain_multi_transform_and_multi_steps(entry, expected):
    labels = {"model": "ours", "other": "stock"}
    tx = optax.multi_transform({"ours": build(entry), "stock": optax.sgd(1.0)}, labels)
    tx = optax.MultiSteps(optax.chain(optax.scale(0.5), tx), 2, use_grad_mean=False)
    twice = [{"model": grad, "other": jnp.ones(2)} for grad in GRADS for _ in range(2)]
    params, _ = train(tx, {"model": random_tree(0), "other": jnp.zeros(2)}, twice)
    assert_same(params, {"model": expected(entry), "other": jnp.full(2, -3.0)})


@every_optimizer
def test_linen_train_state_with_boxed_frozen_params(entry, expected):
    def boxed(tree):
        return flax.core.freeze(jax.tree.map(lambda x: nn.Partitioned(x, (None, "model")), tree))

    state = TrainState.create(apply_fn=None, params=boxed(random_tree(0)), tx=build(entry))
    advance = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    for grad in GRADS:
        state = advance(state, boxed(grad))
        state = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert_same(state.params, expected(entry))


@every_optimizer
def test_nnx_optimizer(entry, expected):
    model = Model(random_tree(0))
    optimizer = nnx.Optimizer(model, build(entry), wrt=nnx.Param)
    flags = {"a": True, "b": {"w": True}}
    advance = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads, active=flags))
    for grad in GRADS:
        advance(model, optimizer, nnx.state(Model(grad)))
    assert_same(nnx.state(model), expected(entry))


@every_optimizer
def test_lists_and_nnx_states_keep_the_states_layout_in_one_trace(entry, expected):
    def mixed(tree):
        return [nnx.state(Tower(tree["a"]["w"])), (tree["b"]["w"],)]

    tx, traces = build(entry), []

    def advance(params, state, grad):
        traces.append(None)
        return jaxoptim.step(tx, grad, state, params)

    params, advance = mixed(random_tree(0)), jax.jit(advance, donate_argnums=(0, 1))
    state = tx.init(params)
    layout = jax.eval_shape(lambda: state)
    for grad in GRADS:
        params, state = advance(params, state, mixed(grad))
        chex.assert_trees_all_equal_shapes_and_dtypes(state, layout)
    assert len(traces) == 1
    assert_same(jax.tree.leaves(params), jax.tree.leaves(expected(entry)))


@every_optimizer
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_params_get_float32_arithmetic_and_slots(entry, dtype):
    # The squares of these gradients are below what float16 holds.
    half = random_tree(0, dtype), jax.tree.map(lambda g: g * 1e-4, random_tree(1, dtype))
    tx = build(entry)
    update = jax.jit(lambda params, grads: tx.update(grads, tx.init(params), params))
    updates, state = update(*half)
    wide_updates, wide_state = update(*optax.tree.cast(half, jnp.float32))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, wide_state)
    chex.assert_trees_all_close(state, wide_state, rtol=1e-6)
    chex.assert_trees_all_equal(updates, optax.tree.cast(wide_updates, dtype))


@every_optimizer
def test_tree_map_params_reaches_exactly_the_full_size_slots(entry):
    tx, params = build(entry), random_tree(0)
    state = tx.init(params)
    marked = optax.tree_map_params(tx, lambda _: "param", state)
    found = {name for name, leaf in named_leaves(marked).items() if isinstance(leaf, str)}
    full_size = r"(inner\.)?slots\.|slow\."
    assert found == {name for name in named_leaves(state) if re.match(full_size, name)}


@every_rule
@pytest.mark.parametrize("extra", [{}, {"active": True}], ids=["all", "traced active"])
def test_a_donated_step_copies_neither_params_nor_state(entry, extra):
    tx, params = build(entry), {"w": jnp.ones((128, 96))}
    state = tx.init(params)
    advance = jax.jit(
        lambda params, state, grads, extra: jaxoptim.step(tx, grads, state, params, **extra),
        donate_argnums=(0, 1),
    )
    compiled = advance.lower(params, state, params, extra).compile()
    donated = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    assert compiled.memory_analysis().alias_size_in_bytes == donated
    # L-BFGS's loop needs working vectors, but its history, which is most of it, stays in place.
    large = r"3,128,96" if entry.name == "LBFGS" else r"128,96"
    program = compiled.as_text()
    assert not re.findall(rf"\[{large}\]\S* copy\(", program[program.index("ENTRY") :])


@every_optimizer
def test_every_real_argument_may_be_a_schedule(entry, expected):
    def scheduled(value):
        if isinstance(value, tuple):
            return tuple(map(scheduled, value))
        return (lambda count: value + 0.0 * count) if isinstance(value, float) else value

    arguments = {key: entry.default(key) for key in entry.spelling} | settings(entry)
    constant = {"Lookahead": "alpha", "FusedAdam": "max_grad_norm"}.get(entry.name)
    tx = entry.build({k: v if k == constant else scheduled(v) for k, v in arguments.items()})
    assert_same(train(tx, random_tree(0), GRADS)[0], expected(entry), rtol=1e-4, atol=1e-5)


@every_optimizer
def test_empty_leaves_and_trees(entry):
    tx, params = build(entry), {"empty": jnp.zeros((3, 0)), "w": jnp.ones((2, 2))}
    moved, _ = train(tx, params, [params] * first_move(entry))
    assert moved["empty"].shape == (3, 0)
    assert np.all(moved["w"] > 1 if settings(entry).get("maximize") else moved["w"] < 1)
    assert tx.update({}, tx.init({}), {})[0] == {}


@each([entry for entry in OPTIMIZERS if "mask" in entry.spelling], fast=_TORCH)
def test_weight_decay_masks(entry):
    def updates(params, **arguments):
        tx = build(entry, **arguments)
        grads = with_leaves(params, named_leaves(GRADS[0]))
        state = tx.init(params)
        for _ in range(first_move(entry)):
            changes, state = jax.jit(tx.update)(grads, state, params)
        return named_leaves(changes)

    plain, state = random_tree(0), nnx.state(Model(random_tree(0)))
    decayed, exempt = updates(plain, weight_decay=30.0), updates(plain, weight_decay=0.0)
    assert not np.allclose(decayed["a.w"], exempt["a.w"])
    wanted = {"a.w": decayed["a.w"], "b.w": exempt["b.w"]}
    assert_same(updates(state, weight_decay=30.0, mask={"a": {"w": True}, "b": False}), wanted)
    assert_same(updates(flax.core.freeze(plain), weight_decay=30.0, mask="a.*"), wanted)
