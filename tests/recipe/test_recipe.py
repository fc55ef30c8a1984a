import dataclasses
import json
import math

import numpy as np
import optax
import pytest
import torch

import jaxoptim
from jaxoptim import Group, Recipe, schedules
from tests.cases import (
    assert_same,
    every_optimizer,
    random_tree,
    set_grads,
    settings,
    torch_params,
    train,
)

RATE = schedules.one_cycle(0.1, 20)
RECIPE = Recipe(
    [
        Group("a", "AdamW", {"lr": RATE, "betas": [RATE.momentum, 0.99]}, ["a.*"]),
        Group("b", "SGD", params=["b.*"], plateau=jaxoptim.Plateau(patience=3)),
        Group("rest", None),
    ],
    max_norm=0.5,
    norm_type=math.inf,
)


def test_is_frozen_comparable_and_strict_json_both_ways():
    text = RECIPE.to_json()
    json.loads(text, parse_constant=pytest.fail)
    assert Recipe.from_json(text) == RECIPE != dataclasses.replace(RECIPE, max_norm=1.0)
    assert hash(Recipe.from_json(text)) == hash(RECIPE)
    with pytest.raises(dataclasses.FrozenInstanceError):
        RECIPE.max_norm = 2.0


@every_optimizer
def test_every_optimizer_with_all_its_arguments_survives_json(entry):
    arguments = {key: entry.default(key) for key in entry.spelling} | settings(entry)
    recipe = Recipe([Group("all", entry.name, arguments, source=entry.source)])
    assert Recipe.from_json(recipe.to_json()) == recipe


def test_rate():
    assert [RECIPE.rate(name, 3) for name in ("a.w", "b.w", "c")] == [RATE(3), 1e-3, 0]


def test_builds_what_torch_does_with_frozen_gradients_out_of_the_norm():
    params = random_tree(0) | {"c": np.ones(2, np.float32)}
    grads = [random_tree(seed) | {"c": np.full(2, 1e3, np.float32)} for seed in (1, 2, 3)]
    p = torch_params(params)
    adamw, sgd = torch.optim.AdamW([p["a.w"]], betas=(0.9, 0.99)), torch.optim.SGD([p["b.w"]])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(adamw, 0.1, 20)
    for grad in grads:
        set_grads(p, grad | {"c": None})
        torch.nn.utils.clip_grad_norm_(p.values(), 0.5, math.inf)
        for stepper in (adamw, sgd, scheduler):
            stepper.step()
    assert_same(train(RECIPE.build(), params, grads)[0], p)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 99', "Upgrade"),
        ('"format": 1,', "", "not what Recipe.to_json writes"),
        ("}", "", "not what Recipe.to_json writes"),
        ('"one_cycle"', '"os.system"', "Unknown @type"),
        ('"max_lr"', '"peak"', "Bad 'one_cycle'"),
        ("0.99", "1.5", r"Group 'a': AdamW: betas\[1\]"),
        ('"name": "b"', '"name": "a"', "name of its own"),
    ],
)
def test_bad_json(old, new, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        Recipe.from_json(RECIPE.to_json().replace(old, new, 1))


def test_a_function_cannot_be_stored():
    with pytest.raises(jaxoptim.ConfigError, match="not plain data"):
        Recipe([Group("all", "SGD", {"lr": lambda step: 0.1})]).to_json()


def test_groups_may_intersect_globs_and_match_nothing():
    recipe = Recipe(
        [
            Group("decayed", "SGD", params=["enc.*", "dec.*"], within=[["!*.bias"]], optional=True),
            Group("biases", "SGD", params=["*.bias"]),
        ],
        unclaimed="Give the head a rate.",
    )
    assert [recipe.group_of(name).name for name in ("enc.w", "enc.bias")] == ["decayed", "biases"]
    state = recipe.build().init({"enc": {"w": 1.0, "bias": 1.0}})
    assert list(jaxoptim.slots_by_name(state)) == ["enc.bias", "enc.w"]
    with pytest.raises(jaxoptim.TreeError, match=r"'head\.w'\. Give the head a rate"):
        recipe.build().init({"head.w": 1.0, "head.bias": 1.0})


def test_slot_resets_a_count_offset_and_clipping_by_group_match_torch():
    rate = schedules.step(0.1, 3, 0.5)
    groups = [
        Group(k, "Adam", {"lr": rate, "eps": 0.1}, [f"{k}.*"], max_norm=0.5, initial_step=1)
        for k in "ab"
    ]
    recipe = Recipe(groups, reset_on_rate_change=True)
    assert Recipe.from_json(recipe.to_json()) == recipe
    p, grads = torch_params(random_tree(0)), [random_tree(seed) for seed in range(1, 9)]
    for index, grad in enumerate(grads):
        if index % 3 == 0:
            optimizer = torch.optim.Adam(p.values(), rate(index), eps=0.1)
            set_grads(p, optax.tree.zeros_like(grad))
            optimizer.step()
        set_grads(p, grad)
        for param in p.values():
            torch.nn.utils.clip_grad_norm_(param, 0.5)
        optimizer.step()
    assert_same(train(recipe.build(), random_tree(0), grads)[0], p)


def test_a_users_own_transformation_stands_in_for_a_group():
    recipe = Recipe([Group("all", "Adam")], accumulation=jaxoptim.Accumulation(2, "sum"))
    assert train(recipe.build({"all": optax.sgd(1.0)}), np.zeros(()), [np.ones(())] * 3)[0] == -2
    with pytest.raises(jaxoptim.ConfigError, match="Did you mean 'all'"):
        recipe.build({"al": optax.sgd(1.0)})
