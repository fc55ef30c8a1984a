"""Every step lowers for a TPU and for CUDA. This needs neither device nor its compiler."""

import re

import jax
import pytest

import jaxoptim
from tests.cases import build, every_optimizer
from tests.devices.cases import RECIPES, SCHEDULE_CASES, WRAPPERS, model_shapes

pytestmark = pytest.mark.slow
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def assert_lowers(function, *arguments):
    """It needs neither float64 nor the host. Returns the types of the results."""
    exported = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments)
    assert not re.findall(r"[x<]f64>|callback|outfeed", exported.mlir_module())
    return jax.eval_shape(function, *arguments)


def assert_step_lowers(tx, dtype, **extra):
    def advance(params, state, grads):
        return jaxoptim.step(tx, grads, state, params, **extra)

    params = model_shapes(dtype)
    state = jax.eval_shape(tx.init, params)
    after = assert_lowers(advance, params, state, params)
    # With the same types, weak ones included, the second call needs no new trace.
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, (params, state))


@every_optimizer
@both_dtypes
def test_every_optimizer(entry, dtype):
    assert_step_lowers(build(entry), dtype)


@pytest.mark.parametrize("name", SCHEDULE_CASES)
def test_every_schedule(name):
    assert_lowers(SCHEDULE_CASES[name], jax.ShapeDtypeStruct((), "int32"))


@pytest.mark.parametrize("name", WRAPPERS)
@both_dtypes
def test_every_wrapper(name, dtype):
    assert_step_lowers(WRAPPERS[name](jaxoptim.adamw()), dtype, value=1.0)


@pytest.mark.parametrize("source", RECIPES)
@both_dtypes
def test_a_recipe_of_each_dialect(source, dtype):
    assert_step_lowers(RECIPES[source].build(), dtype)
