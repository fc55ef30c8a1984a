import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim import multitask_step
from jaxoptim.training.reach import reached
from tests.training.towers import WEIGHTS, Towers, loss_fn, make_batches


def both(p):
    return jax.nn.relu(p["a"] * p["trunk"]), jax.nn.relu(p["b"] * p["trunk"])


def scanned(p):
    return jax.lax.scan(lambda carry, _: (carry, both(p)), 0, length=2)[1]


@pytest.mark.parametrize(
    ("loss", "names"),
    [
        (lambda p: both(p)[0], {"trunk", "a"}),
        (lambda p: jax.jit(both)(p)[0], {"trunk", "a"}),
        (lambda p: jax.checkpoint(both)(p)[0], {"trunk", "a"}),
        (lambda p: scanned(p)[0].sum(), {"trunk", "a"}),
        (lambda p: p["a"] * jax.lax.stop_gradient(p["trunk"]), {"a"}),
        (lambda p: p["a"] * (p["b"] > 0), {"a"}),
        (lambda p: 0 * p["b"], {"b"}),
        (lambda p: jnp.float32(1), set()),
    ],
)
def test_a_loss_reaches_what_torchs_backward_pass_would(loss, names):
    assert reached(loss, dict.fromkeys(["trunk", "a", "b"], jnp.ones(()))) == names


@pytest.mark.parametrize("tx", [jaxoptim.adamw(0.1), optax.adamw(0.1)])
def test_an_absent_tower_is_not_updated_and_each_kind_of_batch_compiles_once(tx):
    model, traces = Towers(), []
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = multitask_step(lambda *given: traces.append(1) or loss_fn(*given), WEIGHTS)
    with_b, only_a, neither = make_batches("ab a -")
    running = step(model, optimizer, with_b)
    before, donated = np.array(model.b[...]), model.a[...]
    running = step(model, optimizer, only_a, running)
    running = step(model, optimizer, neither, running)
    np.testing.assert_array_equal(model.b[...], before)
    assert donated.is_deleted()
    assert running.examples == {"a": 16, "b": 8}

    traces.clear()
    step(model, optimizer, with_b, running, flush=True)
    torch_batch = jax.tree.map(torch.from_numpy, only_a)
    assert list(step(model, optimizer, torch_batch).means()) == ["loss", "loss/a"]
    assert not traces
    assert optimizer.step[...] == 5


def test_float16_follows_torchs_grad_scaler():
    batches, model = make_batches("ab " * 16), Towers()
    params = [
        torch.tensor(np.array(x[...])).requires_grad_() for x in (model.trunk, model.a, model.b)
    ]
    sgd = torch.optim.SGD(params, lr=0.01)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    tx = jaxoptim.guard(jaxoptim.sgd(0.01), loss_scale=jaxoptim.LossScale(growth_interval=3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = multitask_step(loss_fn, WEIGHTS, compute_dtype=jnp.float16)
    for batch in batches:
        step(model, optimizer, batch)
        half = {key: torch.from_numpy(value).half() for key, value in batch.items()}
        trunk, *heads = (param.half() for param in params)
        hidden = torch.relu(half["x"] @ trunk)
        errors = {t: (hidden @ head - half[t]) ** 2 for t, head in zip(WEIGHTS, heads, strict=True)}
        scaler.scale(sum(WEIGHTS[t] * x.float().mean() for t, x in errors.items())).backward()
        scaler.step(sgd)
        scaler.update()
        sgd.zero_grad()
        assert jaxoptim.metrics(optimizer.opt_state)["loss_scale"] == scaler.get_scale()
    assert 0 < jaxoptim.metrics(optimizer.opt_state)["skipped_steps"] < 10
    assert model.trunk[...].dtype == model.mean[...].dtype == jnp.float32
    np.testing.assert_allclose(model.trunk[...], params[0].detach(), atol=1e-3)


def test_a_complex_parameter_descends_and_only_wrt_is_trained():
    class Phase(nnx.Param):
        pass

    model = nnx.Dict(z=Phase(jnp.asarray(1 + 2j)), fixed=nnx.Param(jnp.ones(())))
    optimizer, start = nnx.Optimizer(model, jaxoptim.sgd(0.25), wrt=Phase), model.z[...]
    step = multitask_step(lambda m, _: {"a": abs(m.z[...] * m.fixed[...]) ** 2}, "a", donate=False)
    step(model, optimizer, None)
    np.testing.assert_allclose(model.z[...], start / 2, rtol=1e-6)
    assert model.fixed[...] == 1
