import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim.core.names import named_leaves, with_leaves
from tests.cases import assert_same, jit_step, set_grads, torch_params, train


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(5, 3, rngs=rngs)
        self.trunk = nnx.Linear(3, 3, rngs=rngs, bias_init=nnx.initializers.ones)
        self.heads = nnx.Dict(click=nnx.Linear(3, 1, rngs=rngs, bias_init=nnx.initializers.ones))


def tree(seed):
    return nnx.to_pure_dict(nnx.state(Model(seed)))


def three_towers():
    towers = {"heads.click.*": optax.sgd(0.5), "embed.*": jaxoptim.frozen()}
    return jaxoptim.towers(towers, default=jaxoptim.adamw(0.1, mask="!*.bias"))


def in_torch():
    p = torch_params(tree(0))
    trunk = [{"params": [p["trunk.kernel"]]}, {"params": [p["trunk.bias"]], "weight_decay": 0}]
    head = [p["heads.click.kernel"], p["heads.click.bias"]]
    optimizers = torch.optim.AdamW(trunk, lr=0.1), torch.optim.SGD(head, lr=0.5)
    for seed in (1, 2):
        set_grads(p, tree(seed))
        for optimizer in optimizers:
            optimizer.step()
    return p


@pytest.mark.parametrize(
    "kind", [dict, flax.core.freeze, lambda t: with_leaves(nnx.state(Model(0)), named_leaves(t))]
)
def test_towers_are_torchs_groups_by_update_and_by_step(kind):
    tx, params, grads = three_towers(), kind(tree(0)), [kind(tree(1)), kind(tree(2))]
    updated, state = train(tx, params, grads)
    assert isinstance(state, optax.MultiTransformState)
    assert_same(updated, in_torch())
    state = tx.init(params)
    for grad in grads:
        params, state = jit_step(tx)(grad, state, params)
    assert_same(params, updated)


def test_under_nnx_optimizer():
    model = Model(0)
    optimizer = nnx.Optimizer(model, three_towers(), wrt=nnx.Param)
    for seed in (1, 2):
        nnx.jit(lambda m, o, g: o.update(m, g))(model, optimizer, nnx.state(Model(seed)))
    assert_same(nnx.state(model), in_torch())


def test_frozen_parameters_ignore_nan_and_may_be_integers():
    params = {"ids": jnp.arange(3), "table": jnp.array([-0.0, 1.0]), "w": jnp.ones(2)}
    tx = jaxoptim.towers({("ids", "table"): jaxoptim.frozen()}, default=jaxoptim.adamw())
    grads = params | {"ids": None, "table": jnp.full(2, np.nan)}
    moved, state = train(tx, params, [grads])
    assert moved["table"].tobytes() == params["table"].tobytes()
    assert moved["ids"].tolist() == [0, 1, 2]
    assert list(jaxoptim.slots_by_name(state)) == ["w"]


def test_active_and_rows_reach_a_plain_tower():
    params = {"a": jnp.zeros((3, 1)), "b": jnp.zeros(1), "c": jnp.zeros(1)}
    tx = jaxoptim.towers({"c": jaxoptim.sgd(1.0)}, default=optax.sgd(1.0, momentum=0.5))
    grads = {
        "a": jaxoptim.Rows(jnp.array([2]), jnp.ones((1, 1))),
        "b": jnp.ones(1),
        "c": jnp.ones(1),
    }
    active = {"a": True, "b": False, "c": False}
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params, active=active)
    assert_same(updates, params | {"a": jnp.array([[0.0], [0.0], [-1.0]])})


def test_nested_towers_an_empty_default_and_tree_map_params():
    inner = jaxoptim.towers({"*.bias": jaxoptim.frozen()}, default=jaxoptim.sgd(1.0, 0.5))
    tx = jaxoptim.towers({"trunk.*": inner, "!trunk.*": jaxoptim.frozen()}, default=jaxoptim.adam())
    moved, state = train(tx, tree(0), [tree(0)])
    assert_same(moved, with_leaves(tree(0), {"trunk.kernel": jnp.zeros((3, 3))}))
    marked = optax.tree_map_params(tx, lambda _: "param", state)
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked)) == 1


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (
            ["head.click.*", "*"],
            r"'head.click.\*' matches no parameter. Did you mean 'heads.click.\*'",
        ),
        (["embed"], r"Did you mean 'embed.\*'"),
        (["trunk.*", "*.bias"], r"'trunk.\*' and '\*.bias' both claim 'trunk.bias'"),
        (["trunk.*", "heads.*"], "No tower claims 'embed.embedding'"),
    ],
)
def test_bad_patterns(patterns, message):
    with pytest.raises(jaxoptim.TreeError, match=message):
        jaxoptim.towers(dict.fromkeys(patterns, jaxoptim.sgd())).init(tree(0))


def test_a_factory_in_place_of_a_transformation():
    with pytest.raises(jaxoptim.ConfigError, match="Expected an optax transformation"):
        jaxoptim.towers({"*": jaxoptim.frozen})


def test_print_towers_sees_through_wrappers(capsys):
    tx = optax.MultiSteps(optax.chain(jaxoptim.clip_grad_norm(1.0), three_towers()), 2)
    for _ in range(2):
        jaxoptim.print_towers(tx, tree(0))
        assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
            ["embed.*:", "15", "values"],
            ["embed.embedding", "frozen", "(5,", "3)"],
            ["heads.click.*:", "4", "values"],
            ["heads.click.bias", "optax", "(1,)"],
            ["heads.click.kernel", "optax", "(3,", "1)"],
            ["default:", "12", "values"],
            ["trunk.bias", "adam", "(3,)"],
            ["trunk.kernel", "adam", "(3,", "3)"],
        ]
