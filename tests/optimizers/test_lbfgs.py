import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim.core import compat
from tests.cases import error, torch_params

pytestmark = pytest.mark.usefixtures("x64")


def rosenbrock(params, stiffness=100.0):
    x, y = params["x"], params["y"]
    return (stiffness * (y - x**2) ** 2 + (1 - x) ** 2).sum()


def bumpy(params):
    xp = torch if torch.is_tensor(params["x"]) else jnp
    return (xp.sin(3 * params["x"]) * params["y"] + 0.1 * params["x"] ** 4 + params["y"] ** 2).sum()


def in_torch(loss_fn, start, steps, frozen=(), **arguments):
    params = torch_params(start)
    for name in frozen:
        params[name].requires_grad_(False)
    optimizer = torch.optim.LBFGS(params.values(), **arguments)

    def closure():
        optimizer.zero_grad()
        loss = loss_fn(params)
        loss.backward()
        return loss.detach()

    for _ in range(steps):
        optimizer.step(closure)
    return params, optimizer.state[params["x"]]


def stepper(tx, loss_fn, **extra):
    @jax.jit
    def advance(params, state):
        value, grads = jax.value_and_grad(loss_fn)(params)
        return jaxoptim.step(
            tx, grads, state, params, value=value, grad=grads, value_fn=loss_fn, **extra
        )

    return advance


def in_jax(advance, tx, params, steps):
    state = tx.init(params)
    for _ in range(steps):
        params, state = advance(params, state)
    return params, state


def start(seed=0):
    x, y = np.random.default_rng(seed).uniform(-2, 2, (2, 2))
    return {"x": jnp.asarray(x), "y": jnp.asarray(y)}


def test_maximize():
    def gain(params):
        return -rosenbrock(params)

    arguments = dict(max_iter=3, history_size=4, line_search_fn="strong_wolfe")
    if torch.__version__ >= "2.14":
        theirs, _ = in_torch(gain, start(), 3, maximize=True, **arguments)
    else:
        theirs, _ = in_torch(rosenbrock, start(), 3, **arguments)
    tx = jaxoptim.optimizer("LBFGS", maximize=True, **arguments)
    assert error(in_jax(stepper(tx, gain), tx, start(), 3)[0], theirs, start()) < 1e-6


@pytest.mark.skipif(
    not compat.is_at_least("torch", "2.10"), reason="this torch's line search ignores max_eval"
)
@pytest.mark.parametrize(
    ("loss_fn", "arguments"),
    [
        (rosenbrock, dict(max_iter=3, max_eval=25, history_size=4)),
        (rosenbrock, dict(max_iter=1)),  # Its line search has a budget of no further evaluation.
        (rosenbrock, dict(max_iter=4, lr=30.0)),
        (bumpy, dict(max_iter=2, max_eval=12, lr=0.05)),
        (bumpy, dict(max_iter=20, lr=8.0, tolerance_change=1e-5)),
    ],
)
def test_strong_wolfe_tries_the_points_that_torch_tries(loss_fn, arguments):
    arguments = arguments | {"line_search_fn": "strong_wolfe"}
    tx = jaxoptim.optimizer("LBFGS", **arguments)
    advance = stepper(tx, loss_fn)
    for seed in range(12):
        theirs, their_state = in_torch(loss_fn, start(seed), 5, **arguments)
        params, state = in_jax(advance, tx, start(seed), 5)
        assert error(params, theirs, start(seed)) < 1e-6
        for counter in ("n_iter", "func_evals"):
            assert state.shared[counter] == their_state[counter]


@pytest.mark.parametrize("how", ["tower", "active"])
def test_with_a_frozen_parameter(how):
    tx = jaxoptim.lbfgs(max_iter=3, line_search_fn="strong_wolfe")
    tx = jaxoptim.towers({"y": jaxoptim.frozen()}, tx) if how == "tower" else tx
    extra = {"active": "x"} if how == "active" else {}
    theirs, _ = in_torch(rosenbrock, start(), 3, ["y"], max_iter=3, line_search_fn="strong_wolfe")
    params, _ = in_jax(stepper(tx, rosenbrock, **extra), tx, start(), 3)
    assert error(params, theirs, start()) < 1e-6


def test_through_nnx_with_keywords_for_the_loss_and_no_value():
    model = nnx.Dict({name: nnx.Param(value) for name, value in start().items()})
    optimizer = nnx.Optimizer(model, jaxoptim.lbfgs(line_search_fn="strong_wolfe"), wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer):
        grads = nnx.grad(lambda model: rosenbrock(nnx.as_pure(nnx.state(model)), 3.0))(model)
        optimizer.update(model, grads, value_fn=rosenbrock, stiffness=3.0, unrelated=1)

    advance(model, optimizer)
    theirs, _ = in_torch(lambda p: rosenbrock(p, 3.0), start(), 1, line_search_fn="strong_wolfe")
    assert error(nnx.as_pure(nnx.state(model)), theirs, start()) < 1e-6


def test_a_missing_argument_is_named():
    tx, params = jaxoptim.lbfgs(), start()
    with pytest.raises(jaxoptim.ConfigError, match="value_fn="):
        tx.update(params, tx.init(params), params)
    with pytest.raises(jaxoptim.TreeError, match="reads the parameters"):
        tx.update(params, tx.init(params), value_fn=rosenbrock)
