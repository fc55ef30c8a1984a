"""transformers' optimizers against its own classes: live, from a file and back to torch."""

import inspect

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from tests.cases import as_numpy, error
from tests.optimizers.sessions import Session

MANUAL = dict(lr=0.02, relative_step=False)
ADAFACTORS = [
    dict(warmup_init=True, scale_parameter=False, weight_decay=30.0),
    MANUAL | dict(beta1=0.9, clip_threshold=0.5, decay_rate=-0.6, eps=(1e-4, 1.0)),
    {},
    dict(beta1=0.0, weight_decay=0.3),
    MANUAL | dict(scale_parameter=False, weight_decay=0.3),
]


@pytest.fixture(scope="module")
def optimization():
    from transformers import optimization

    return optimization


def load(session, folder, **options):
    parts = {"model": session.model, "optimizer": session.optimizer, "scheduler": session.scheduler}
    torch.save({k: part.state_dict() for k, part in parts.items() if part}, folder / "run.pt")
    named = {param: name for name, param in session.model.items()}
    names = [named[param] for group in session.optimizer.param_groups for param in group["params"]]
    return bridges.load(folder / "run.pt", model=session.model, names=names, **options)


def assert_goes_back(run, session, fresh):
    bridges.to_torch(run, fresh.model, fresh.optimizer, fresh.scheduler)
    fresh.steps, start = session.steps, {k: as_numpy(p) for k, p in session.model.items()}
    assert error(dict(fresh.at(8).model), dict(session.at(8).model), start) < 1e-9


def assert_every_route(make, scheduler, name, folder):
    """Exports a run that was loaded from a file, and continues a live run in JAX."""
    session = Session(make, scheduler).at(11)
    loaded = load(session, folder)
    assert {(g.source, g.optimizer) for g in loaded.recipe.groups} == {("transformers", name)}
    assert loaded.recipe == session.migrate().recipe
    assert_goes_back(loaded, session, Session(make, scheduler, seed=1))
    session.assert_goes_on(session.migrate(), 1e-9)


def assert_same_defaults(kind):
    entry = jaxoptim.core.registry.OPTIMIZERS.find(kind.__name__, "transformers")
    theirs = {key: p.default for key, p in inspect.signature(kind).parameters.items()}
    del theirs["params"]
    entry.build(theirs)
    assert all(entry.default(k) == v for k, v in theirs.items() if k not in entry.ignored)


@pytest.mark.slow
def test_adafactors_defaults(optimization):
    assert_same_defaults(optimization.Adafactor)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("arguments", ADAFACTORS, ids=str)
def test_adafactor_by_every_route(optimization, arguments, tmp_path):
    def scheduler(optimizer):
        if "lr" in arguments:
            return lrs.ExponentialLR(optimizer, 0.95)
        return optimization.AdafactorSchedule(optimizer)

    def make(groups):
        (c, a), (b,) = (group["params"] for group in groups)
        # AdafactorSchedule needs a gradient for the first parameter of each group.
        return optimization.Adafactor(groups if "lr" in arguments else [a, b, c], **arguments)

    assert_every_route(make, scheduler, "Adafactor", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ADAFACTORS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_adafactors_parity(optimization, arguments, dtype):
    tx = jaxoptim.optimizer("Adafactor", "transformers", **arguments)
    report = bridges.check_parity(lambda p: optimization.Adafactor(p, **arguments), tx, dtype=dtype)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("warmup_init", [False, True])
def test_a_recipe_shows_the_relative_rate(optimization, warmup_init):
    group = jaxoptim.Group("all", "Adafactor", {"warmup_init": warmup_init}, source="transformers")
    settings = dict(lr=None, relative_step=True, warmup_init=warmup_init, scale_parameter=False)
    steps = np.array([0, 99, 9_999, 40_000])
    rates = [optimization.Adafactor._get_lr(settings, {"step": step + 1}) for step in steps]
    np.testing.assert_allclose(group.rate(steps), rates, rtol=1e-14)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(lr=0.1), "lr cannot be used with relative steps"),
        (dict(relative_step=False), "lr should be"),
        (MANUAL | dict(warmup_init=True), "warmup_init needs relative_step"),
        (dict(beta1=1.0), "beta1"),
    ],
)
def test_adafactors_bad_arguments(arguments, message):
    with pytest.raises(jaxoptim.ConfigError, match=message):
        jaxoptim.optimizer("Adafactor", "transformers", **arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_adafactor_may_still_be_taken_for_cerebras_port(optimization, tmp_path):
    def start(seed=0):
        return Session(lambda p: optimization.Adafactor(p, **MANUAL), seed=seed)

    session = start().at(11)
    run = load(session, tmp_path, optimizer="cerebras.Adafactor")
    assert {group.source for group in run.recipe.groups} == {"cerebras"}
    assert load(session, tmp_path, recipe=run.recipe).recipe == run.recipe
    assert load(session, tmp_path, recipe=run.recipe, optimizer=session.optimizer).step == 11
    assert_goes_back(run, session, start(seed=1))
