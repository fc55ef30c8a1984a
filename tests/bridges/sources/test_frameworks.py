"""Checkpoints in the formats of five frameworks, and `recipe=`."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from bridges.formats import read_files
from bridges.formats.files import Files
from bridges.parity.migration import compare_steps
from bridges.references import apex, reference
from bridges.resolve.options import Options
from bridges.resolve.resolution import Resolution
from jaxoptim import Group, MigrationError, Recipe
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.state import slots_by_name
from tests.bridges.torch_runs import Net, assert_continues, gradients, noted, save, small, train
from tests.cases import takes_only_matrices
from tests.optimizers.sessions import FOREIGN

OTHERS = [(e.source, e.name) for e in FOREIGN if e.name != "Lookahead"]
AMBIGUOUS = {("cerebras", "RAdam"), ("emmental", "BertAdam")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def small_for(source, name):
    model = small()
    if takes_only_matrices(OPTIMIZERS.find(name, source)):
        model.bias = None
    return model


def assert_verifies(path, **options):
    resolution = Resolution(read_files(Files.at(path)), Options(**options))
    verdict = compare_steps(resolution, bridges.load(path, **options))
    assert verdict.steps == 3
    assert verdict.ok, verdict


@pytest.mark.parametrize(("source", "name"), OTHERS)
def test_each_class_is_detected_from_its_layout_or_asked_for(path, source, name):
    model, kind = small_for(source, name), reference(source, name)
    decay = {"weight_decay": 0.1} if "weight_decay" in kind.ARGUMENTS else {}
    warmup = {"warmup": 0.3, "t_total": 20} if source == "pretrained_bert" else {}
    optimizer = kind(model.parameters(), lr=0.05, **decay, **warmup)
    train(model, optimizer)
    save(path, model, optimizer, global_step=5)
    given = f"{source}.{name}" if (source, name) in AMBIGUOUS else None
    if given:
        with pytest.raises(MigrationError, match=f"ambiguous.*{given}"):
            bridges.load(path)
    run = bridges.load(path, optimizer=given)
    assert (run.recipe.groups[0].optimizer, run.step) == (name, 5)
    assert_continues(run, model, optimizer, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "name"), OTHERS)
def test_each_class_passes_the_check_of_migrate(path, source, name):
    model = small_for(source, name)
    train(model, optimizer := reference(source, name)(model.parameters(), lr=0.05))
    assert_verifies(save(path, model, optimizer, global_step=5), optimizer=f"{source}.{name}")


def test_cerebras_powers_give_the_count_and_a_recipe_the_schedule(path):
    model, rate = small(), jaxoptim.schedules.exponential(0.1, 0.9)
    optimizer = reference("cerebras", "AdamW")(model.parameters(), lr=0.1, weight_decay=0.1)
    scheduler = lrs.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, scheduler)
    theirs = {"initial_val": 0.1, "decay_rate": 0.9, "last_epoch": 5, "_last_value": [rate(5)]}
    save(path, model, optimizer, lr_scheduler=theirs)
    with pytest.raises(MigrationError, match="recipe="):
        bridges.load(path)
    recipe = Recipe([Group("all", "AdamW", {"lr": rate, "weight_decay": 0.1}, source="cerebras")])
    run = bridges.load(path, recipe=recipe)
    assert (run.step, run.recipe) == (5, recipe)
    assert_verifies(path, recipe=recipe)
    assert_continues(run, model, optimizer, scheduler)


@pytest.mark.parametrize(
    ("group", "complaint"),
    [
        (Group("all", "AdamW", {"lr": 0.2}), "lr=0.2, but the checkpoint has 0.1"),
        (Group("all", "AdamW", {"lr": 0.1, "betas": (0.9, 0.95)}), "betas="),
        (Group("all", "Adam", {"lr": 0.1}), "with Adam, but the checkpoint with AdamW"),
        (Group("all", "AdamW", {"lr": 0.1}, ["weight"]), "does not train 'bias'"),
    ],
)
def test_a_recipe_must_agree_with_the_file(path, group, complaint):
    model = small()
    train(model, optimizer := optim.AdamW(model.parameters(), 0.1))
    with pytest.raises(MigrationError, match=complaint):
        bridges.load(save(path, model, optimizer), recipe=Recipe([group]))


@pytest.mark.parametrize("params", [None, ["*"]])
def test_under_a_recipe_what_was_frozen_stays_so(path, params):
    model = Net()
    model.embed.requires_grad_(False)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)
    train(model, optimizer, max_norm=1.0)
    recipe = Recipe([Group("all", "AdamW", {"lr": 0.1}, params)], max_norm=1.0)
    run = bridges.load(save(path, model, optimizer), recipe=recipe)
    assert_continues(run, model, optimizer, steps=2, max_norm=1.0)


def test_a_recipes_plateau_gets_its_cuts_and_its_patience(path):
    model = small()
    optimizer = optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    for step in range(6):
        train(model, optimizer, steps=[step])
        scheduler.step(1.0)
    recipe = Recipe(
        [Group("all", "Adam", {"lr": 0.1})], plateau=jaxoptim.Plateau(factor=0.5, patience=1)
    )
    run = bridges.load(save(path, model, optimizer, scheduler), recipe=recipe)
    scheduler.step(1.0)
    run = dataclasses.replace(run, opt_state=jaxoptim.report_metric(run.opt_state, 1.0))
    assert optimizer.param_groups[0]["lr"] == 0.0125
    assert_continues(run, model, optimizer, steps=2)


def test_torchrecs_state_is_keyed_by_name_and_one_count_ahead(path):
    model = Net()
    dense = {n: p for n, p in model.named_parameters() if not n.startswith("embed")}
    optimizers = optim.Adam(dense.values(), 0.02, eps=1e-7), optim.SGD([model.embed.weight], 0.3)
    for param in dense.values():
        param.grad = torch.zeros_like(param)
    optimizers[0].step()  # torchrec's init_state.
    train(model, optimizers)
    state = {name: optimizers[0].state[dense[name]] for name in sorted(dense)}
    torch.save({"model": model.state_dict(), "optimizer": {"state": state}}, path)
    with pytest.raises(MigrationError, match=r"no settings.*recipe="):
        bridges.load(path)
    backbone = Group("backbone", "Adam", {"lr": 0.02, "eps": 1e-7}, initial_step=1)
    recipe = Recipe([Group("tables", "SGD", {"lr": 0.3}, ["embed.*"]), backbone])
    run = bridges.load(path, recipe=recipe)
    assert (run.step, run.recipe) == (5, recipe)
    assert slots_by_name(run.opt_state)["a.weight"]["step"] == 6
    assert_verifies(path, recipe=recipe)
    assert_continues(run, model, optimizers, steps=2)


def test_emmentals_files_find_each_other(tmp_path):
    model = nn.ModuleDict({"module_pool": nn.ModuleDict({"head": small()})})
    optimizer = reference("emmental", "BertAdam")(
        model.parameters(), lr=0.1, eps=1e-8, weight_decay=0
    )
    scheduler = lrs.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, scheduler)
    pool = {name: module.state_dict() for name, module in model["module_pool"].items()}
    parts = {
        "model": {"model": {"name": "m", "module_pool": pool}, "iteration": 1, "metric_dict": {}},
        "optimizer": {"optimizer": optimizer.state_dict()},
        "scheduler": {"lr_scheduler": scheduler.state_dict()},
    }
    for part, content in parts.items():
        torch.save(content, tmp_path / f"checkpoint_1.{part}.pth")
    run = bridges.load(tmp_path / "checkpoint_1.optimizer.pth", optimizer="BertAdam")
    assert run.recipe == bridges.load(tmp_path, optimizer="emmental.BertAdam").recipe
    assert_continues(run, model, optimizer, scheduler, steps=2)


def test_lookahead_needs_its_settings_from_a_recipe(path):
    model = small()
    optimizer = reference("slm_lab", "Lookahead")(model.parameters(), alpha=0.3, k=3, lr=0.05)
    train(model, optimizer, steps=range(6))
    with pytest.raises(MigrationError, match="neither alpha nor k"):
        bridges.load(save(path, model, optimizer))
    group = Group(
        "all", "RAdam", {"lr": 0.05}, source="slm_lab", lookahead=jaxoptim.Lookahead(0.3, 3)
    )
    run = bridges.load(path, recipe=Recipe([group]))
    assert noted(run, "At this step that is exact")
    assert_verifies(path, recipe=Recipe([group]))
    assert_continues(run, model, optimizer)


@pytest.mark.parametrize("with_recipe", [False, True])
def test_flat_groups_are_cut_where_the_masters_match_the_weights(path, with_recipe):
    model = Net().half()
    params = dict(reversed(list(model.named_parameters())))
    groups = [
        {"params": [p for n, p in params.items() if ("bias" in n) == b]} for b in (False, True)
    ]
    settings = dict(lr=0.01, bias_correction=False, max_grad_norm=1.0)
    optimizer = apex.FP16_Optimizer(apex.FusedAdam(groups, **settings), dynamic_loss_scale=True)
    for step in range(8):  # The first steps overflow.
        for name, grad in gradients(model, step).items():
            params[name].grad = torch.tensor(grad * optimizer.cur_scale).half()
        optimizer.step()
    globs = {"decay": ["!*bias"], "exempt": ["*bias"]}
    recipe = Recipe([Group(name, "FusedAdam", settings, globs[name], "apex") for name in globs])
    run = bridges.load(save(path, model, optimizer), recipe=recipe if with_recipe else None)
    assert jaxoptim.metrics(run.opt_state)["loss_scale"] == optimizer.cur_scale < 2**16
    flat = optimizer.optimizer.state[optimizer.fp32_groups_flat[1]]["exp_avg"]
    np.testing.assert_array_equal(slots_by_name(run.opt_state)["b.bias"]["exp_avg"], flat[3:])
    assert run.step == 8
    assert_verifies(path, recipe=recipe if with_recipe else None)


def test_a_config_whose_schedule_counts_micro_batches(path):
    config = {
        "optimizer_config": {"optimizer": "adamw", "lr": 0.1, "gradient_accumulation_steps": 2},
        "lr_scheduler_config": {"lr_scheduler": "exponential", "warmup_steps": 3},
        "n_epochs": 2,
    }
    recipe = jaxoptim.read_config({"learner_config": config}, steps_per_epoch=10)
    model = small()
    optimizer = optim.AdamW(model.parameters(), weight_decay=0)

    def set_rate(batch):
        optimizer.param_groups[0]["lr"] = 0.1 * min(batch / 3, 0.9 ** max(batch - 3, 0))

    for update in range(3):
        set_rate(2 * update + 1)
        train(model, optimizer, steps=[update])
    run = bridges.load(save(path, model, optimizer), recipe=recipe)
    assert (run.step, run.recipe) == (6, recipe)
    assert_verifies(path, recipe=recipe)
    params, state = run.params, run.opt_state
    halves = {name: grad / 2 for name, grad in gradients(model, 3).items()}
    for _ in range(2):
        params, state = jaxoptim.step(run.tx, halves, state, params)
    set_rate(7)
    train(model, optimizer, steps=[3])
    np.testing.assert_allclose(params["weight"], model.weight.detach(), atol=1e-6)
