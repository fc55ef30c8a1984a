"""`ReduceLROnPlateau`, to JAX and back."""

import jax.numpy as jnp
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import jaxoptim
from bridges.schedulers import is_plateau, plateau_memory, read_plateau, restore_plateau
from jaxoptim import MigrationError
from tests.bridges.schedulers.stepping import add_group, optimizer, rebuild

METRICS = [3.0, 2.0, 2.0, 2.5, 2.0, 2.0, 2.0, 2.0]
SETTINGS = dict(factor=0.5, patience=1, cooldown=1, min_lr=0.015)


def after(metrics, **settings):
    scheduler = ReduceLROnPlateau(optimizer(), **SETTINGS | settings)
    for metric in metrics:
        scheduler.step(metric)
    return scheduler


@pytest.mark.parametrize("absent", [[], ["default_min_lr", "_last_lr"]], ids=["new", "old"])
def test_a_saved_one_keeps_its_settings_and_memory_for_a_late_group_too(absent):
    scheduler = add_group(after(METRICS[:3]))
    state = {key: value for key, value in scheduler.state_dict().items() if key not in absent}
    (rebuilt,) = rebuild(scheduler, states={"scheduler": state})
    assert is_plateau(rebuilt) == is_plateau(state) is True
    assert plateau_memory(rebuilt) == {"best": 2.0, "num_bad_epochs": 1, "cooldown_counter": 0}
    assert [read_plateau(rebuilt, i) for i in range(3)] == [jaxoptim.Plateau(**SETTINGS)] * 3


def test_what_jaxoptim_cannot_follow_is_refused():
    class Own(ReduceLROnPlateau):
        def step(self, metrics):
            pass

    for scheduler, index, message in [
        (Own(optimizer()), 0, "overrides ReduceLROnPlateau's step"),
        (add_group(after([], min_lr=[0, 0])), 2, "has no min_lr"),
        (ReduceLROnPlateau(optimizer(torch.tensor(0.1), None)), 0, "share one tensor"),
    ]:
        with pytest.raises(MigrationError, match=message):
            read_plateau(scheduler, index)


@pytest.mark.parametrize("steps", [3, 4, 8])
def test_it_comes_back_as_torch_would_have_it(steps):
    tx, params = jaxoptim.reduce_on_plateau(jaxoptim.sgd(0.1), **SETTINGS), jnp.ones(1)
    state = tx.init(params)
    for metric in METRICS[:steps]:
        state = jaxoptim.report_metric(tx.update(params, state, params)[1], metric)
    ours, theirs = ReduceLROnPlateau(optimizer()), after(METRICS[:steps])
    for index, group in enumerate(ours.optimizer.param_groups):
        restore_plateau([ours], index, group, jaxoptim.Plateau(**SETTINGS), state, [])
    assert plateau_memory(ours) == plateau_memory(theirs)
    assert [group["lr"] for group in ours.optimizer.param_groups] == theirs._last_lr
    assert read_plateau(ours, 1) == read_plateau(theirs, 1)
