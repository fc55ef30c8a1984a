"""Skipped parameters, row gradients, layouts and scheduled momentum, checked against torch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import bridges
import jaxoptim
from jaxoptim import Rows
from jaxoptim.core.names import named_leaves
from tests.cases import (
    assert_same,
    error,
    every_torch_optimizer_but_lbfgs,
    jit_step,
    random_tree,
    rich,
    set_grads,
    torch_factory,
    torch_params,
)

pytestmark = pytest.mark.usefixtures("x64")


@every_torch_optimizer_but_lbfgs
def test_an_inactive_parameter_is_one_whose_grad_is_none(name):
    params = start = random_tree(0)
    theirs = torch_params(params)
    optimizer = torch_factory(name, **rich(name))(theirs.values())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rate = jaxoptim.schedules.exponential(optimizer.defaults["lr"], 0.9)
    tx = jaxoptim.optimizer(name, **rich(name) | {"lr": rate})
    state, advance = tx.init(params), jit_step(tx)
    for index in range(20):
        grads, active = random_tree(index + 1), {"a": index % 3 != 1, "b": index in (4, 5, 11)}
        set_grads(theirs, {k: v for k, v in grads.items() if active[k]}, name == "SparseAdam")
        optimizer.step()
        scheduler.step()
        poisoned = {k: v if active[k] else {"w": v["w"] * np.nan} for k, v in grads.items()}
        params, state = advance(poisoned, state, params, active=active)
    bound = 1e-3 if name == "Muon" else 1e-9
    assert error(named_leaves(params), theirs, named_leaves(start)) < bound
    for param, slots in jaxoptim.slots_by_name(state).items():
        wanted = optimizer.state[theirs[param]]
        assert_same({slot: slots[slot] for slot in wanted}, dict(wanted), rtol=1e-9, atol=1e-12)


ROW_CASES = [
    ("SparseAdam", dict(lr=0.1)),
    ("SparseAdam", dict(lr=0.1, maximize=True)),
    ("SGD", dict(lr=0.1)),
    ("SGD", dict(lr=0.1, momentum=0.9, dampening=0.2)),
    ("SGD", dict(lr=0.1, momentum=0.9, nesterov=True)),
    ("Adagrad", dict(lr=0.1, lr_decay=0.1, initial_accumulator_value=0.3)),
]


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("name", "arguments"), ROW_CASES)
def test_rows_are_torchs_sparse_gradients(name, arguments):
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.standard_normal((12, 3)))
    theirs = torch.nn.Parameter(torch.tensor(np.array(table)))
    optimizer, tx = (
        torch_factory(name, **arguments)([theirs]),
        jaxoptim.optimizer(name, **arguments),
    )
    state, advance, update = tx.init(table), jit_step(tx), jax.jit(tx.update)
    for index in range(15):
        indices, values = rng.integers(0, 12, (2, 3)), rng.standard_normal((2, 3, 3))
        values[0, 0] = 0  # A row that is looked up and gets no gradient still counts as present.
        active = index % 4 != 2
        theirs.grad = None
        if active:
            rows = torch.nn.functional.embedding(torch.tensor(indices), theirs, sparse=True)
            rows.backward(torch.tensor(values))
        optimizer.step()
        grad = Rows(jnp.asarray(indices), jnp.asarray(values))
        updates, plain_state = update(grad, state, table, active=active)
        plain = optax.apply_updates(table, updates)
        table, state = advance(grad, state, table, active=active)
        assert_same((table, state), (plain, plain_state), rtol=1e-14, atol=1e-15)
    assert_same(table, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
@pytest.mark.parametrize("how", ["auto", "flax", "axes"])
def test_a_flax_layout_gives_torchs_numbers(name, how):
    shapes = [(6, 3), (4, 9), (5, 5)] + [(4, 3, 2, 5), (3, 2, 4)] * (name == "Adafactor")
    rng, leaf = np.random.default_rng(0), "kernel" if how == "auto" else "w"

    def draw():
        return {f"{i}.{leaf}": rng.standard_normal(shape) for i, shape in enumerate(shapes)}

    def to_flax(tree):
        return {n: jnp.asarray(x.transpose(*range(2, x.ndim), 1, 0)) for n, x in tree.items()}

    axes = {f"{i}.*": (len(s) - 1, len(s) - 2, *range(len(s) - 2)) for i, s in enumerate(shapes)}
    tx = jaxoptim.optimizer(name, layout=axes if how == "axes" else how)
    start = draw()
    theirs, params = torch_params(start), to_flax(start)
    optimizer, state, advance = torch_factory(name)(theirs.values()), tx.init(params), jit_step(tx)
    for _ in range(30):
        set_grads(theirs, grads := draw())
        optimizer.step()
        params, state = advance(to_flax(grads), state, params)
    wanted = to_flax({n: p.detach().numpy() for n, p in theirs.items()})
    assert error(params, wanted, to_flax(start)) < (1e-3 if name == "Muon" else 1e-9)


@pytest.mark.parametrize(
    ("name", "extra"),
    [("SGD", {"dampening": 0.5}), ("RMSprop", {}), ("Muon", {}), ("Adam", {}), ("NAdam", {})],
)
def test_a_momentum_that_cycles_and_touches_zero(name, extra):
    cycle = dict(base_lr=1e-3, max_lr=1e-2, step_size_up=4, base_momentum=0.9, max_momentum=0.0)
    if name == "RMSprop":  # torch's raises if its momentum starts at 0.
        cycle |= dict(base_momentum=0.0, max_momentum=0.9)

    def make(params):
        optimizer = torch_factory(name, **extra)(params)
        return optimizer, torch.optim.lr_scheduler.CyclicLR(optimizer, **cycle)

    rate = jaxoptim.schedule("CyclicLR", **cycle)
    momentum = {"betas": (rate.momentum, 0.999)} if "Adam" in name else {"momentum": rate.momentum}
    report = bridges.check_parity(make, jaxoptim.optimizer(name, lr=rate, **momentum, **extra))
    assert report.ok, report


def test_asgds_average():
    params = random_tree(0)
    theirs, tx = torch_params(params), jaxoptim.towers({"a.*": jaxoptim.asgd(t0=2)}, jaxoptim.sgd())
    optimizer, state = torch.optim.ASGD([theirs["a.w"]], t0=2), tx.init(params)
    assert_same(jaxoptim.averaged_params(state, params), params)
    advance = jit_step(tx)
    for index in range(10):
        set_grads(theirs, grads := random_tree(index + 1))
        optimizer.step()
        params, state = advance(grads, state, params)
    wanted = {"a.w": optimizer.state[theirs["a.w"]]["ax"], "b.w": params["b"]["w"]}
    assert_same(jaxoptim.averaged_params(state, params), wanted, rtol=1e-12, atol=0)
    with pytest.raises(jaxoptim.TreeError, match="no average"):
        jaxoptim.averaged_params(jaxoptim.sgd().init(params), params)


def test_adafactor_takes_scalar_leaves():
    params = {"scalar": np.array(0.5), "vector": np.ones(3)}
    assert bridges.check_parity(torch.optim.Adafactor, jaxoptim.adafactor(), params).ok
