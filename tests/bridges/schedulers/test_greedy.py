"""transformers' `GreedyLR` against the real class: built by hand, live, from files and back."""

import copy
import dataclasses
import itertools

import numpy as np
import optax
import pytest
import torch

import bridges
import jaxoptim
from jaxoptim import ConfigError, Greedy, MigrationError
from tests.cases import as_numpy, error, jit_step, set_grads

pytestmark = pytest.mark.slow

# Each run of good metrics is followed by a longer run of bad ones, down to the floor.
_RNG, _STEPS = np.random.default_rng(0), np.arange(160)
METRICS = 5 - 0.1 * _STEPS * (_STEPS % 55 < 14) + _RNG.normal(0, 0.01, 160)
GRADS = [{name: _RNG.standard_normal(2) for name in "ab"} for _ in _STEPS]
QUICK = dict(factor=0.7, patience=1, min_lr=0.02, max_lr=0.25, reset_start=3)
SETTINGS = [
    QUICK,
    QUICK | dict(smooth=True, window_size=4, cooldown=1, warmup=2, threshold_mode="rel"),
    QUICK | dict(mode="max", patience=0, eps=0.01, min_lr=0.07),
]


class Loop:
    """A torch run in two groups with different rates."""

    def __init__(self, settings, steps=0):
        from transformers import GreedyLR

        self.model = torch.nn.ParameterDict({name: torch.ones(2) for name in "ab"})
        groups = [{"params": [self.model["a"]]}, {"params": [self.model["b"]], "lr": 0.05}]
        self.optimizer = torch.optim.Adam(groups, 0.1)
        self.scheduler = GreedyLR(self.optimizer, **settings)
        self.objects = self.model, self.optimizer, self.scheduler
        self.go(0, steps)

    def go(self, start, end):
        for grads, metric in zip(GRADS[start:end], METRICS[start:end], strict=True):
            set_grads(
                self.model, {k: g.astype(as_numpy(self.model[k]).dtype) for k, g in grads.items()}
            )
            self.optimizer.step()
            self.scheduler.step(metric)
        return self

    def save(self, path, **changes):
        states = [each.state_dict() for each in self.objects]
        torch.save(
            {"model": states[0], "optimizer": states[1], "scheduler": states[2] | changes}, path
        )
        return path


def advanced(run, start, end):
    params, state, advance = run.params, run.opt_state, jit_step(run.tx)
    for grads, metric in zip(GRADS[start:end], METRICS[start:end], strict=True):
        params, state = advance(grads, state, params)
        state = jaxoptim.report_metric(state, metric)
    return dataclasses.replace(run, params=params, opt_state=state, step=end)


def recipe_for(settings):
    groups = [jaxoptim.Group(n, "Adam", {"lr": lr}, [n]) for n, lr in (("a", 0.1), ("b", 0.05))]
    return jaxoptim.Recipe(groups, plateau=Greedy(**settings))


def assert_same_scheduler(ours, theirs, rtol):
    ours, theirs = (copy.deepcopy(each.scheduler.state_dict()) for each in (ours, theirs))
    for state in ours, theirs:
        state |= state.pop("_streaming_avg", {}) | {"last_epoch": 0}  # That only labels its logs.
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        is_exact = isinstance(value, str | bool)
        assert ours[key] == (value if is_exact else pytest.approx(value, rel=rtol)), key


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("settings", SETTINGS, ids=["plain", "smooth", "max"])
def test_by_each_route_and_back(settings, tmp_path):
    early, late = Loop(settings, 31), Loop(settings, 160)
    path, recipe = early.save(tmp_path / "run.pt"), recipe_for(settings)
    start = {name: np.ones(2) for name in "ab"}
    towers = jaxoptim.towers({"a": jaxoptim.adam(0.1)}, jaxoptim.adam(0.05))
    runs = [
        advanced(jaxoptim.Run.start(start, Greedy(**settings).wrap(towers)), 0, 31),
        bridges.from_torch(*early.objects),
        bridges.load(path, names=["a", "b"], recipe=recipe),
    ]
    for given in None, early.scheduler:
        loaded = bridges.load(path, names=["a", "b"], scheduler=given)
        assert loaded.recipe == runs[1].recipe
    jaxoptim.save(tmp_path / "run", loaded)
    for run in runs[0], jaxoptim.restore(tmp_path / "run"), *runs[1:]:
        run = advanced(run, 31, 160)
        assert error(run.params, dict(late.model), start) < 1e-9
        back = Loop(settings if run.recipe is None else {})
        bridges.to_torch(run, *back.objects)
        assert_same_scheduler(back, late, 1e-12)


def test_the_metrics_reach_the_ceiling_the_floor_and_the_reset():
    loop, rates = Loop(QUICK), []
    for step in _STEPS:
        rates.append(tuple(loop.go(step, step + 1).scheduler.get_last_lr()))
    assert (0.25, 0.25) in rates
    assert ((0.02, 0.02), (0.1, 0.05)) in itertools.pairwise(rates)


def test_a_floor_for_each_group_in_float32():
    settings = QUICK | dict(min_lr=[0.03, 0.004], max_lr=[0.2, 0.3])
    run = advanced(bridges.from_torch(*Loop(settings, 9).objects), 9, 45)
    bridges.to_torch(run, *(back := Loop(settings)).objects)
    assert_same_scheduler(back.go(45, 160), Loop(settings, 160), 1e-5)


def test_a_new_rate_is_a_new_start():
    run = bridges.from_torch(*Loop(QUICK, 31).objects).with_rate(0.2)
    bridges.to_torch(run, *(back := Loop(QUICK)).objects)
    assert back.scheduler.get_last_lr() == back.scheduler._init_lrs == [0.2, 0.1]
    assert jaxoptim.metrics(advanced(run, 0, 1).opt_state)["learning_rate/group0"] == 0.2


def test_what_it_cannot_follow_is_refused(tmp_path):
    for tx in optax.adam(0.1), jaxoptim.adam(jaxoptim.schedules.linear(0.1)):
        with pytest.raises(ConfigError, match="each with a number"):
            Greedy().wrap(tx)
    loop = Loop(QUICK, 3)
    other = torch.optim.lr_scheduler.ReduceLROnPlateau(loop.optimizer)
    with pytest.raises(MigrationError, match="Pass GreedyLR"):
        bridges.to_torch(bridges.from_torch(*loop.objects), loop.model, loop.optimizer, other)
    for changes in {"max_lrs": [1.0]}, {"best": "low"}, {"_streaming_avg": 3}:
        with pytest.raises(MigrationError, match=next(iter(changes))):
            bridges.load(loop.save(tmp_path / "run.pt", **changes), names=["a", "b"])
    loop.scheduler.__class__ = type("Own", (type(loop.scheduler),), {"_reset": lambda self: None})
    with pytest.raises(MigrationError, match="overrides GreedyLR's _reset"):
        bridges.from_torch(*loop.objects)


def test_the_trainers_folder_and_back(tmp_path):
    import transformers

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.ones(2))

        def forward(self, x, labels):
            return {"loss": (self.w - 0.7).square().sum()}

    def trainer(folder):
        settings = dict(lr_scheduler_type="greedy", lr_scheduler_kwargs=QUICK, learning_rate=0.1)
        settings |= dict(eval_strategy="steps", eval_steps=1, save_steps=6, max_steps=18)
        settings |= dict(use_cpu=True, disable_tqdm=True, report_to=[], weight_decay=0.1)
        data = [{"x": 0.0, "labels": 0.0}] * 8
        arguments = transformers.TrainingArguments(tmp_path / folder, **settings)
        return transformers.Trainer(Net(), arguments, train_dataset=data, eval_dataset=data)

    (whole := trainer("whole")).train()
    folder = tmp_path / "whole" / "checkpoint-6"
    for recipe in None, jaxoptim.read_config(folder / "training_args.bin"):
        run = bridges.load(folder, recipe=recipe)
        params, state, advance = run.params, run.opt_state, jit_step(run.tx)
        for _ in range(6):
            params, state = advance({"w": 2 * (params["w"] - 0.7)}, state, params)
            state = jaxoptim.report_metric(state, ((params["w"] - 0.7) ** 2).sum())
        run = dataclasses.replace(run, params=params, opt_state=state, step=12)
        rest = trainer(f"rest-{recipe is None}")
        rest.train(resume_from_checkpoint=str(bridges.to_trainer(run, rest)))
        assert rest.lr_scheduler.get_last_lr() == pytest.approx(whole.lr_scheduler.get_last_lr())
        torch.testing.assert_close(rest.model.w, whole.model.w)
    assert whole.lr_scheduler.get_last_lr()[0] != 0.1


def test_many_groups_with_compact_state():
    groups = [jaxoptim.Group(f"w{i}", "SGD", {"lr": i / 64}, [f"w{i}"]) for i in range(12)]
    recipe = jaxoptim.Recipe(groups, plateau=Greedy(factor=0.5, patience=0), compact="bfloat16")
    tx, params = recipe.build(), {group.name: np.ones(2, np.float32) for group in groups}
    state = jaxoptim.report_metric(tx.init(params), 1.0)
    moved, _ = jit_step(tx)(params, state, params)
    assert [1 - moved[f"w{i}"][0] for i in range(12)] == [i / 32 for i in range(12)]
