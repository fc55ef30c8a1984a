"""Small runs, and their comparison bit for bit."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxoptim


def small_params():
    weight = jnp.arange(8.0).reshape(4, 2) / 8
    return {"a": {"weight": weight, "bias": jnp.asarray([0.5, -1.0])}, "b": jnp.ones(3)}


@functools.partial(jax.jit, static_argnums=0)
def _step(tx, params, state, **extra):
    return jaxoptim.step(tx, jax.tree.map(lambda x: x - 0.3, params), state, params, **extra)


def advance(run, steps, **extra):
    params, state = run.params, run.opt_state
    for _ in range(steps):
        params, state = _step(run.tx, params, state, **extra)
    return dataclasses.replace(run, params=params, opt_state=state, step=run.step + steps)


def _bits(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf.dtype, _bits(jax.random.key_data(leaf))
    array = np.asarray(leaf)
    return array.dtype, array.shape, array.tobytes()


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), other in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert _bits(leaf) == _bits(other), (jax.tree_util.keystr(path), leaf, other)


def assert_same_run(actual, expected):
    assert actual.step == expected.step
    for field in ("params", "buffers", "opt_state"):
        assert_same(getattr(actual, field), getattr(expected, field))
