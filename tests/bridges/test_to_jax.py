"""The state that a migration fills, where the recipe stores it differently from torch."""

import dataclasses

import jax
import numpy as np
import pytest
import torch

import bridges
from bridges.references.apex import FP16_Optimizer, FusedAdam
from tests.bridges.lockstep import save
from tests.training.runs import assert_same


def stepped(half):
    torch.manual_seed(0)
    model = torch.nn.Linear(40, 3)
    if half:
        optimizer = FP16_Optimizer(FusedAdam(model.half().parameters(), lr=0.01))
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(("slots", "half"), [("int8", False), ("bfloat16", True)])
def test_a_compact_recipe_gives_the_state_that_a_later_change_gives(slots, half, tmp_path):
    model, optimizer = stepped(half)
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    wide = bridges.load(path, model=model)
    recipe = dataclasses.replace(wide.recipe, compact=slots)
    direct = bridges.load(path, model=model, recipe=recipe)
    assert_same(direct.opt_state, wide.with_optimizer(recipe).opt_state)
    # With half precision, the int8 arrays are the remainders of torch's master weights.
    coded = [leaf for leaf in jax.tree.leaves(direct.opt_state) if leaf.dtype == np.int8]
    assert [bool(leaf.any()) for leaf in coded] == [True, True]
