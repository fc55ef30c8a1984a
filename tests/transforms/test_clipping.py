import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxoptim
from jaxoptim.core.names import named_leaves
from tests.cases import assert_same, random_tree, set_grads, torch_params


def clipped(tx, grads, params=None, **extra):
    return jax.jit(tx.update)(grads, tx.init(params or grads), params, **extra)[0]


def in_torch(clip, grads, *arguments):
    params = torch_params(grads)
    set_grads(params, grads)
    clip(params.values(), *arguments)
    return {name: param.grad for name, param in params.items()}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("order", [2.0, 1, 0.5, 3.5, 0, math.inf, "inf", -math.inf])
@pytest.mark.parametrize(("scale", "max_norm"), [(1, 0.01), (1e-6, 1e-6), (1, 1e3), (0, 0)])
def test_by_norm(order, scale, max_norm):
    grads = jax.tree.map(lambda g: g * scale, random_tree(0) | {"z": jnp.array([1 + 2j])})
    wanted = in_torch(torch.nn.utils.clip_grad_norm_, grads, max_norm, order)
    assert_same(clipped(jaxoptim.clip_grad_norm(max_norm, order), grads), wanted, 1e-12, 0)


def test_by_value():
    wanted = in_torch(torch.nn.utils.clip_grad_value_, random_tree(0), 0.3)
    assert_same(clipped(jaxoptim.clip_grad_value(0.3), random_tree(0)), wanted, 0, 0)


def test_half_precision_squares_do_not_overflow_and_empty_leaves_count_for_nothing():
    grads = {"w": jnp.array([300, 400], jnp.float16), "empty": jnp.zeros(0)}
    assert clipped(jaxoptim.clip_grad_norm(5.0), grads)["w"].tolist() == [3, 4]
    assert clipped(jaxoptim.clip_grad_norm(4.0, math.inf), grads)["w"].tolist() == [3, 4]


@pytest.mark.parametrize("how", ["mask", "active"])
def test_frozen_and_inactive_parameters_stay_out_of_the_norm(how):
    grads = random_tree(0) | {"b": {"w": jnp.full(2, np.nan)}}
    tx = jaxoptim.clip_grad_norm(0.5, mask="a.*" if how == "mask" else None)
    result = clipped(tx, grads, active={"a": True, "b": how == "mask"})
    wanted = in_torch(torch.nn.utils.clip_grad_norm_, {"a": grads["a"]}, 0.5)
    assert_same(named_leaves(result)["a.w"], wanted["a.w"])


@pytest.mark.parametrize("clip", [jaxoptim.clip_grad_norm, jaxoptim.clip_grad_value])
def test_repeated_rows_are_summed_first(clip):
    rows, table = jaxoptim.Rows(jnp.array([1, 1, 3]), jnp.ones((3, 2))), {"t": jnp.zeros((4, 2))}
    result = clipped(clip(1.5), {"t": rows}, table)["t"].to_dense(4)
    wanted = in_torch(getattr(torch.nn.utils, f"{clip.__name__}_"), {"t": rows.to_dense(4)}, 1.5)
    assert_same(result, wanted["t"])


def test_a_scheduled_limit_and_a_bad_one():
    tx, grads = jaxoptim.clip_grad_value(lambda step: step + 1.0), jnp.full(1, 9.0)
    _, state = tx.update(grads, tx.init(grads))
    assert tx.update(grads, state)[0] == 2
    with pytest.raises(jaxoptim.ConfigError, match="max_norm should be greater"):
        jaxoptim.clip_grad_norm(-1.0)
