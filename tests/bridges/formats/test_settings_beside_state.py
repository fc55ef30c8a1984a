"""Settings that a loop saves beside its state are not mistaken for state that would be lost."""

import argparse

import numpy as np
import pytest
import torch

import bridges
import jaxoptim

pytestmark = pytest.mark.filterwarnings("error::jaxoptim.MigrationWarning")


def saved(path, entries, scheduled=False, around=lambda state: state):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9) if scheduled else None
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    if scheduled:
        scheduler.step()
        entries = {**entries, "lr_scheduler": scheduler.state_dict()}
    states = {"model": model.state_dict(), "optimizer": around(optimizer.state_dict())}
    torch.save(states | entries, path / "run.pt")
    return path / "run.pt"


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    "entries",
    [
        {"config": {"decay_lr": False, "warmup_iters": 2000, "lr_decay_iters": 600000}},
        {"epsilon_schedule": {"start": 1.0, "end": 0.1}},
        {"lr_schedule": [0.01] * 9},
        {"kl_scheduler": {"step": 5}},
        {"scheduler_options": {"gamma": 0.5}},
        {"optimizer_settings": {"lr": 0.01}},
        {"optimizer_defaults": {"lr": 0.01}},
        {"optimization": {"lr": 0.01}},
    ],
    ids=lambda entries: next(iter(entries)),
)
def test_settings_beside_the_state_load_without_a_warning(entries, scheduled, tmp_path):
    assert bridges.load(saved(tmp_path, entries, scheduled)).step == 1


@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_a_schedulers_config_warns_only_where_no_state_is_saved(kind, tmp_path):
    entries = {"scheduler": kind(name="cosine", T_max=9)}
    assert bridges.load(saved(tmp_path, entries, scheduled=True)).step == 1
    with pytest.warns(jaxoptim.MigrationWarning, match="'scheduler' suggests a schedule"):
        bridges.load(path := saved(tmp_path, entries))
    assert bridges.load(path, scheduler=False).step == 1


def test_an_optimizer_name_and_config_are_not_mistaken_for_wrapper_state(tmp_path):
    def around(state):
        return {"name": "adamw", "config": {"lr": 0.01}, "scheduler": None, "state_dict": state}

    assert bridges.load(saved(tmp_path, {}, around=around)).step == 1


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_saved_table_of_rates_is_not_dropped_silently(kind, tmp_path):
    rates = [0.01, 0.005, 0.002, 0.001]
    path = saved(tmp_path, {"lr_schedule": kind(rates)})
    with pytest.warns(jaxoptim.MigrationWarning, match="'lr_schedule' suggests a schedule"):
        bridges.load(path)
    run = bridges.load(path, rate=lambda n: rates[min(n, 3)], total_steps=4)
    assert run.recipe.rate("weight", 2) == pytest.approx(rates[2])
