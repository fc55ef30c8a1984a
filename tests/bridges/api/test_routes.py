"""A file and the live objects that wrote it give the same run, and `to_torch` takes that back."""

import warnings

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

import bridges
from bridges.references import reference
from bridges.sources import kind_of_entry
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES
from tests.bridges.lockstep import assert_same_run, net, quietly, refused, save, train, two_groups
from tests.cases import SCHEDULERS, settings, takes_only_matrices, torch_scheduler
from tests.optimizers.sessions import IMPORTED, each

STEPS = 9


def assert_same_state(ours, theirs):
    """Compares state dicts. A setting that is an object of the source's own counts by its type."""
    if isinstance(theirs, dict):
        keys = theirs.keys() - {"al"}  # L-BFGS's scratch list, which JAX does not keep.
        assert ours.keys() - {"al"} == keys
        for key in keys:
            assert_same_state(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for a, b in zip(ours, theirs, strict=True):
            assert_same_state(a, b)
    elif torch.is_tensor(theirs):
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=0)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-6, abs=1e-12)
    else:
        assert ours == theirs or (type(ours) is type(theirs) and hasattr(theirs, "__dict__"))


def objects_of(entry, seed=0):
    model = net(bias=not takes_only_matrices(entry), seed=seed)
    groups = model.parameters() if entry.name == "LBFGS" else two_groups(model, lr=0.02)
    arguments = settings(entry) | (
        {"momentum": 0.9} if entry.name in ("SGD", "SGDW", "Lars") else {}
    )
    optimizer = reference(entry.source, entry.name)(groups, **arguments)
    kind_of_entry(entry).prepare(optimizer)
    return model, optimizer


# tests/originals/check_imported.py runs this test for the others, with their packages.
@each([entry for entry in OPTIMIZERS if entry not in IMPORTED])
def test_each_optimizer(entry, tmp_path):
    model, optimizer = objects_of(entry)
    train(model, optimizer, steps=range(5))
    live = bridges.from_torch(model, optimizer, step=5)
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    if entry.name == "Lookahead":  # Its file has neither its settings nor its slow weights.
        loaded = bridges.load(path, recipe=live.recipe, step=5)
        assert loaded.recipe == live.recipe
    else:
        loaded = bridges.load(path, optimizer=f"{entry.source}.{entry.name}", step=5)
        assert_same_run(loaded, live)
        assert_same_run(bridges.load(path, model=model, optimizer=optimizer, step=5), live)

    back = bridges.to_torch(loaded, *objects_of(entry, seed=1))
    assert_same_state(back["model"], model.state_dict())
    assert_same_state(back["optimizer"], optimizer.state_dict())


OTHER_SCHEDULERS = [
    ("SWALR", dict(swa_lr=0.02, anneal_epochs=20)),
    ("ReduceLROnPlateau", dict(factor=0.5, patience=2, cooldown=1)),
]


def scheduled(case, name, seed=0):
    model, arguments = net(seed=seed), dict(momentum=0.9) if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)(two_groups(model, lr=0.05), 0.1, **arguments)
    if case[0] == "SWALR":
        return model, optimizer, SWALR(optimizer, **case[1])
    return model, optimizer, torch_scheduler(optimizer, case)


def test_no_scheduler_of_torch_is_left_out():
    cases = {name for name, _ in SCHEDULERS + OTHER_SCHEDULERS}
    assert {entry.name for entry in SCHEDULES if entry.source == "torch"} <= cases
    assert set(lrs.__all__) - {"LRScheduler"} <= cases


@pytest.mark.parametrize("name", ["AdamW", pytest.param("SGD", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", SCHEDULERS + OTHER_SCHEDULERS, ids=lambda case: case[0])
def test_each_scheduler(case, name, tmp_path):
    model, optimizer, scheduler = scheduled(case, name)
    metric = [1.0] if case[0] == "ReduceLROnPlateau" else []
    train(model, optimizer, lambda: scheduler.step(*metric), range(STEPS))
    options = dict(total_steps=60, step=STEPS)
    live = quietly(bridges.from_torch, model, optimizer, scheduler, **options)
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer, scheduler=scheduler)
    if any(map(callable, case[1].values())):  # A file has no functions.
        options["scheduler"] = lambda optimizer: torch_scheduler(optimizer, case)
    assert_same_run(loaded := quietly(bridges.load, path, **options), live)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        back = bridges.to_torch(loaded, *scheduled(case, name, seed=1))
    assert_same_state(back["model"], model.state_dict())
    assert_same_state(back["optimizer"], optimizer.state_dict())
    if not metric:
        assert back["scheduler"]["_last_lr"] == pytest.approx(scheduler.get_last_lr())


def _per_epoch(model, optimizer):
    scheduler = lrs.StepLR(optimizer, 1, 0.5)
    for epoch in range(2):
        train(model, optimizer, steps=range(3 * epoch, 3 * epoch + 3))
        scheduler.step()
    return scheduler


def _stepped(build):
    def prepare(model, optimizer):
        scheduler = build and build(optimizer)
        train(model, optimizer, scheduler and scheduler.step)
        return scheduler

    return prepare


def _changed(**settings):
    def prepare(model, optimizer):
        train(model, optimizer)
        optimizer.param_groups[0].update(settings)

    return prepare


# The optimizer, what happens to it, the options, the words of the cause, and options that work.
REFUSALS = {
    "once an epoch": ("Adam", _per_epoch, {}, ["steps_per_epoch="], dict(steps_per_epoch=3)),
    "wrong epoch": (
        *("Adam", _per_epoch, dict(steps_per_epoch=5)),
        *(["steps_per_epoch"], dict(steps_per_epoch=3)),
    ),
    "past its end": (
        *("Adam", _stepped(lambda optimizer: lrs.StepLR(optimizer, 2)), dict(total_steps=3)),
        *(["total_steps"], dict(total_steps=30)),
    ),
    "negative norm": ("Adam", _stepped(None), dict(max_norm=-1.0), ["max_norm"], dict(max_norm=1)),
    "no window": ("Adam", _stepped(None), dict(accumulate=0), ["accumulate"], dict(accumulate=2)),
    "beta above 1": ("Adam", _changed(betas=(0.9, 1.5)), {}, ["betas"], None),
    "negative eps": ("Adam", _changed(eps=-1.0), {}, ["eps"], None),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_both_routes_refuse_for_the_same_cause(case, tmp_path):
    name, prepare, options, words, remedy = REFUSALS[case]
    optimizer = getattr(torch.optim, name)((model := net()).parameters(), 0.1)
    scheduler = prepare(model, optimizer)
    parts = dict(model=model, optimizer=optimizer) | ({"scheduler": scheduler} if scheduler else {})
    path, runs = save(tmp_path / "run.pt", **parts), []
    for route in (
        lambda **options: bridges.from_torch(model, optimizer, scheduler, **options),
        lambda **options: bridges.load(path, **options),
    ):
        with pytest.raises(ValueError, match="".join(f"(?s:(?=.*{word}))" for word in words)):
            route(**options)
        if remedy:
            runs.append(route(**remedy))
    if remedy:
        assert_same_run(*runs)


def test_both_routes_refuse_a_model_that_does_not_fit(tmp_path):
    train(model := net(), optimizer := torch.optim.Adam(model.parameters()))
    like = {"params": {"0": {"kernel": torch.zeros(3, 4).numpy(), "bias": torch.zeros(4).numpy()}}}
    with refused(r"2\.weight"):
        bridges.from_torch(model, optimizer, like=like)
    with refused(r"2\.weight"):
        bridges.load(save(tmp_path / "run.pt", model=model, optimizer=optimizer), like=like)
