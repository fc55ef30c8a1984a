"""The cases that the registry drives, and what tests need to run them on both sides."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import jaxoptim
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import OPTIMIZERS

# Settings under which an optimizer has all of its slots, and each of them matters.
RICH = {
    "SGD": dict(lr=0.01, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "Adam": dict(lr=0.01, amsgrad=True, weight_decay=0.1, betas=(0.9, 0.9)),
    "RMSprop": dict(centered=True, momentum=0.5, weight_decay=0.1),
    "Adagrad": dict(lr_decay=0.1, initial_accumulator_value=0.2),
    "ASGD": dict(t0=4, lambd=0.05),
    "LBFGS": dict(lr=0.1, max_iter=1, history_size=3),
}
TORCH_NAMES = [entry.name for entry in OPTIMIZERS if entry.source == "torch"]
every_torch_optimizer = pytest.mark.parametrize("name", TORCH_NAMES)
# L-BFGS takes one group and a closure, so it often has a test of its own.
every_torch_optimizer_but_lbfgs = pytest.mark.parametrize(
    "name", [name for name in TORCH_NAMES if name != "LBFGS"]
)
every_optimizer = pytest.mark.parametrize(
    "entry", list(OPTIMIZERS), ids=lambda e: f"{e.source}.{e.name}"
)


def rich(name):
    return RICH.get(name, {})


def settings(entry):
    if entry.source == "torch":
        return rich(entry.name)
    return {"lr": 0.01, **taking_a_rate(entry)} if "lr" in entry.spelling else {}


def taking_a_rate(entry):
    """What an optimizer needs beside `lr`, if it sets its own rate by default."""
    return {"relative_step": False} if entry.own_rate else {}


def build(entry, **extra):
    return entry.build(settings(entry) | extra)


def takes_only_matrices(entry):
    try:
        jax.eval_shape(build(entry).init, {"w": np.zeros(2, np.float32)})
    except jaxoptim.TreeError:
        return True
    return False


def torch_factory(name, **arguments):
    return lambda params: getattr(torch.optim, name)(params, **arguments)


def random_tree(seed, dtype=None):
    """Two towers of matrices, which every optimizer takes."""
    rng = np.random.default_rng(seed)
    shapes = {"a": (3, 4), "b": (4, 2)}
    return {k: {"w": jnp.asarray(rng.standard_normal(s), dtype)} for k, s in shapes.items()}


def train(tx, params, grads, **extra):
    """Jitted steps through the plain optax contract."""

    @jax.jit
    def advance(params, state, grad):
        updates, state = tx.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for grad in grads:
        params, state = advance(params, state, grad)
    return params, state


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Compares two trees of any kind by name."""
    actual, expected = named_leaves(actual), named_leaves(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        a, b = (
            x.detach().numpy() if hasattr(x, "detach") else x
            for x in (actual[name], expected[name])
        )
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=name)


def error(actual, reference, start):
    """max|θ − θ_ref| / max|θ_ref − θ₀| over flat dicts."""

    def largest(a, b):
        return max(np.abs(as_numpy(a[n]) - as_numpy(b[n])).max(initial=0) for n in reference)

    return largest(actual, reference) / largest(reference, start)


def as_numpy(value):
    return value.detach().numpy().copy() if hasattr(value, "detach") else np.asarray(value)


def torch_params(tree):
    return {n: torch.nn.Parameter(torch.tensor(np.array(x))) for n, x in named_leaves(tree).items()}


def set_grads(params, grads, sparse=False):
    for name, param in params.items():
        grad = named_leaves(grads).get(name)
        grad = None if grad is None else torch.tensor(np.array(grad))
        param.grad = grad.to_sparse(1) if sparse and grad is not None else grad


def jit_step(tx):
    return jax.jit(lambda *args, **extra: jaxoptim.step(tx, *args, **extra))


def _halving(step):
    return 0.5 ** (step / 7)


# (torch's name, arguments), for an optimizer whose rate is 0.1.
SCHEDULERS = [
    ("StepLR", dict(step_size=7, gamma=0.5)),
    ("MultiStepLR", dict(milestones=[0, 20, 5, 20, 33], gamma=0.5)),
    ("ExponentialLR", dict(gamma=0.97)),
    ("ConstantLR", dict(factor=0.3, total_iters=17)),
    ("LinearLR", dict(start_factor=0.1, end_factor=0.7, total_iters=23)),
    ("PolynomialLR", dict(total_iters=35, power=2.5)),
    ("PolynomialLR", dict(total_iters=35, power=0.5)),
    ("CosineAnnealingLR", dict(T_max=17, eta_min=0.01)),
    ("CosineAnnealingWarmRestarts", dict(T_0=9, eta_min=0.01)),
    ("CosineAnnealingWarmRestarts", dict(T_0=3, T_mult=2)),
    ("OneCycleLR", dict(max_lr=0.1, total_steps=61)),
    ("OneCycleLR", dict(max_lr=0.1, epochs=6, steps_per_epoch=10, anneal_strategy="linear")),
    ("OneCycleLR", dict(max_lr=0.1, total_steps=63, three_phase=True, pct_start=0.25)),
    ("CyclicLR", dict(base_lr=0.01, max_lr=0.1, step_size_up=4, step_size_down=7)),
    ("CyclicLR", dict(base_lr=0.01, max_lr=0.1, step_size_up=3.7, mode="triangular2")),
    ("CyclicLR", dict(base_lr=0.01, max_lr=0.1, step_size_up=5, mode="exp_range", gamma=0.98)),
    ("CyclicLR", dict(base_lr=0.01, max_lr=0.1, step_size_up=5, scale_fn=lambda cycle: 1 / cycle)),
    ("LambdaLR", dict(lr_lambda=_halving)),
    ("LambdaLR", dict(lr_lambda=lambda t: 0.1 + np.cos(t // 3) ** 2 / (1 + t % 5))),
    ("MultiplicativeLR", dict(lr_lambda=lambda t: 0.96)),
    ("MultiplicativeLR", dict(lr_lambda=lambda t: 1 - 1 / (t + 5))),
    (
        "SequentialLR",
        dict(
            schedulers=[
                ("LinearLR", dict(start_factor=0.1, total_iters=8)),
                ("CosineAnnealingLR", dict(T_max=20)),
                ("ExponentialLR", dict(gamma=0.9)),
            ],
            milestones=[8, 25],
        ),
    ),
    (
        "ChainedScheduler",
        dict(
            schedulers=[
                ("ConstantLR", dict(factor=0.2, total_iters=15)),
                ("ExponentialLR", dict(gamma=0.95)),
                ("StepLR", dict(step_size=11)),
            ]
        ),
    ),
]
every_scheduler = pytest.mark.parametrize("case", SCHEDULERS, ids=lambda case: case[0])


def torch_scheduler(optimizer, case):
    name, arguments = case
    if "schedulers" in arguments:
        parts = [torch_scheduler(optimizer, part) for part in arguments["schedulers"]]
        return getattr(lrs, name)(optimizer=optimizer, **arguments | {"schedulers": parts})
    return getattr(lrs, name)(optimizer, **arguments)


def our_schedule(case, **extra):
    name, arguments = case
    if "schedulers" in arguments:
        arguments = arguments | {"schedulers": [our_schedule(p) for p in arguments["schedulers"]]}
    return jaxoptim.schedule(name, lr=0.1, **arguments, **extra)


def torch_values(case, steps, key="lr"):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = torch_scheduler(optimizer, case)
    values = [optimizer.param_groups[0][key]]
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
        values.append(optimizer.param_groups[0][key])
    return np.array(values)
