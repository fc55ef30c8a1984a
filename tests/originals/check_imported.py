"""Each optimizer that has no copy in `bridges.references`, against its real class."""

import copy
import inspect
import warnings

import numpy as np
import pytest
import torch
from flax import nnx
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from bridges.cli.parity_cases import check
from bridges.formats import read_files
from bridges.formats.files import Files
from bridges.parity.migration import compare_steps
from bridges.parity.trajectories import Problem, run_jax, run_torch
from bridges.references import reference
from bridges.resolve.options import Options
from bridges.resolve.resolution import Resolution
from bridges.sources import kind_of_entry
from jaxoptim.core.registry import OPTIMIZERS
from tests.bridges.api import test_routes
from tests.bridges.lockstep import assert_same_run
from tests.cases import as_numpy, assert_same, error
from tests.optimizers.sessions import IMPORTED, Session, each, label, rich
from tests.originals.without_torchvision import timm

_BOTH = dict(caution=True, corrected_weight_decay=True)
# L2 decay alone drives a parameter with tiny gradients, so that it swings around 0 chaotically.
_CHAOTIC = dict(caution=True, momentum=0.0, centered=True)
# Together with the rich settings, these switch each option on and off.
OPTIONS = {
    "timm.AdamWLegacy": [dict(_BOTH, amsgrad=True, maximize=True, clipping_threshold=0.7)],
    "timm.NAdamW": [dict(_BOTH, maximize=True, clipping_threshold=0.7)],
    "timm.Adan": [dict(caution=True, no_prox=True)],
    "timm.Adopt": [
        dict(_BOTH, decoupled=True, maximize=True),
        dict(clip_exp=None, corrected_weight_decay=True),
    ],
    "timm.Lamb": [
        dict(_BOTH, decoupled_decay=True, trust_clip=True, max_grad_norm=None),
        dict(weight_decay=0.0, always_adapt=True, bias_correction=False, grad_averaging=False),
        dict(weight_decay=0.0),
    ],
    "timm.Lars": [
        dict(trust_clip=True, nesterov=True, dampening=0.0),
        dict(weight_decay=0.0, always_adapt=True, momentum=0.0),
        dict(weight_decay=0.0),
    ],
    "timm.Lion": [dict(_BOTH, maximize=True)],
    "timm.RMSpropTF": [
        dict(_BOTH, decoupled_decay=True),
        dict(caution=True, lr_in_momentum=False, centered=False),
        _CHAOTIC,
    ],
    "timm.SGDW": [
        dict(_BOTH, nesterov=True, dampening=0.0, maximize=True),
        dict(caution=True, momentum=0.0),
    ],
    "schedulefree.AdamWScheduleFree": [
        dict(warmup_steps=0, r=0.0, weight_lr_power=1.5),
        dict(warmup_steps=2.5),
    ],
    "stable_baselines3.RMSpropTFLike": [dict(momentum=0.0, centered=False)],
}
every_case = pytest.mark.parametrize(
    ("entry", "settings"),
    [
        pytest.param(entry, rich(entry) | options, id=f"{label(entry)}-{index}")
        for entry in IMPORTED
        for index, options in enumerate([{}, *OPTIONS.get(label(entry), ())])
    ],
)


def maker(entry, settings):
    def make(params):
        optimizer = reference(entry.source, entry.name)(params, **settings)
        kind_of_entry(entry).prepare(optimizer)
        return optimizer

    return make


def assert_as_accurate_over_many_runs(entry, settings):
    """The float32 bound on the quantiles of 256 runs, for a rule that treats each entry alone.

    Where rounding errors grow chaotically, each side's error in one run is a matter of chance.
    """
    rng = np.random.default_rng(0)
    start = {"w": rng.standard_normal((256, 35)).astype(np.float32)}
    problem, make = Problem(start, {"w": 1e-4}, 1000, 0), maker(entry, settings)
    exact = run_torch(make, problem, np.float64)["w", None]
    moved = np.abs(exact - start["w"]).max((0, 2))
    theirs = run_torch(make, problem, np.float32)["w", None]
    ours = run_jax(entry.build(settings), problem, start, np.float32, False)["w", None]
    theirs, ours = (np.abs(run - exact).max((0, 2)) / moved for run in (theirs, ours))
    theirs, ours = (np.quantile(errors, [0.1, 0.5, 0.9]) for errors in (theirs, ours))
    print(f"Quantiles 0.1, 0.5 and 0.9 of the error: torch {theirs}, jaxoptim {ours}")
    assert theirs[-1] > 30 * theirs[0], "It is not chaotic, so judge it by a single run."
    assert np.all(ours <= 2 * theirs + 1e-6)


def decaying(optimizer):
    return lrs.ExponentialLR(optimizer, 0.95)


def saved(session, path):
    parts = {"model": session.model, "optimizer": session.optimizer, "scheduler": session.scheduler}
    torch.save({key: part.state_dict() for key, part in parts.items() if part is not None}, path)
    return path


def assert_all_routes(make, path, steps=11, **options):
    """Live, from a file, through the check of `migrate`, and back to torch."""
    session = Session(make, decaying).at(steps)
    live, options = session.migrate(), dict(options, model=session.model, names=["c", "a", "b"])
    run = bridges.load(saved(session, path), **options)
    assert (run.recipe, run.step) == (live.recipe, steps)
    assert_same_run(run, live)
    verdict = compare_steps(Resolution(read_files(Files.at(path)), Options(**options)), run)
    assert (verdict.ok, verdict.steps) == (True, 3), verdict

    back = Session(make, decaying, seed=1)
    bridges.to_torch(run, back.model, back.optimizer, back.scheduler)
    back.steps, start = steps, {name: as_numpy(param) for name, param in back.model.items()}
    session.assert_goes_on(run, 1e-9)
    assert error(dict(back.at(30).model), dict(session.model), start) < 1e-9


@each(IMPORTED)
def test_arguments_and_defaults(entry):
    signature = inspect.signature(reference(entry.source, entry.name)).parameters
    for key in signature.keys() - {"params", *entry.ignored, *entry.fixed}:
        assert entry.default(key) == signature[key].default, key
    assert entry.spelling.keys() - signature.keys() <= {"mask", "layout", "max_lr_snapshot"}


@every_case
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_parity(entry, settings, dtype):
    if dtype == "float32" and _CHAOTIC.items() <= settings.items():
        assert_as_accurate_over_many_runs(entry, settings)
        return
    report = bridges.check_parity(maker(entry, settings), entry.build(settings), dtype=dtype)
    assert report.ok, report


@each(IMPORTED)
def test_the_parity_command(entry):
    assert (report := check(entry, "float32", None)).ok, report


@pytest.mark.usefixtures("x64")
@every_case
def test_a_run_continues_by_each_route(entry, settings, tmp_path):
    named = {} if kind_of_entry(entry).signs else {"optimizer": label(entry)}
    assert_all_routes(maker(entry, settings), tmp_path / "run.pt", **named)


@each(IMPORTED)
def test_the_state_comes_back_as_it_was(entry, tmp_path):
    test_routes.test_each_optimizer(entry, tmp_path)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "steps"), [("adamw", 3), ("sgd", 11), ("lamb", 20)])
def test_timms_lookahead(name, steps, tmp_path):
    def make(params):
        return timm.optim.create_optimizer_v2(params, f"lookahead_{name}", 0.02, weight_decay=0.1)

    assert_all_routes(make, tmp_path / "run.pt", steps)


def test_a_lookahead_that_has_not_synced_survives_a_checkpoint(tmp_path):
    session = Session(lambda p: timm.optim.Lookahead(torch.optim.AdamW(p, 0.02))).at(8)
    jaxoptim.save(tmp_path / "run", session.migrate())
    session.assert_goes_on(jaxoptim.restore(tmp_path / "run"), 1e-4)


def test_lamb_goes_back_only_to_one_that_clips_alike():
    run = Session(timm.optim.Lamb).at(2).migrate()
    other = Session(lambda params: timm.optim.Lamb(params, max_grad_norm=2.0))
    with pytest.raises(jaxoptim.MigrationError, match=r"max_grad_norm=2\.0"):
        bridges.to_torch(run, other.model, other.optimizer)


def test_a_file_does_not_show_the_bound_of_a_lamb_whose_groups_differ(tmp_path):
    session = Session(timm.optim.Lamb, max_grad_norm=5.0).at(2)
    with pytest.raises(jaxoptim.MigrationError, match=r"differ in max_grad_norm.*from_torch"):
        bridges.load(saved(session, tmp_path / "run.pt"), names=["c", "a", "b"])
    session.assert_goes_on(session.migrate(), 1e-4)


def test_two_lambs_that_clip_apart_give_a_warning():
    model = torch.nn.Linear(3, 2)
    with pytest.warns(jaxoptim.MigrationWarning, match="share one"):
        bridges.from_torch(model, [timm.optim.Lamb([param]) for param in model.parameters()])


def timms_other_classes():
    infos = map(timm.optim.get_optimizer_info, timm.optim.list_optimizers())
    own = {info.opt_class for info in infos if not isinstance(info.opt_class, str)}
    supported = {entry.name for entry in OPTIMIZERS if entry.source == "timm"}
    others = {kind for kind in own if kind.__module__.startswith("timm.")}
    return sorted((kind for kind in others if kind.__name__ not in supported), key=str)


@pytest.mark.parametrize("kind", timms_other_classes(), ids=lambda kind: kind.__name__)
def test_any_other_class_of_timms_is_refused_by_name(kind):
    model = torch.nn.Linear(3, 2)
    with warnings.catch_warnings(action="ignore"):
        optimizer = kind(model.parameters(), lr=0.01)
    with pytest.raises(jaxoptim.MigrationError, match=kind.__name__):
        bridges.from_torch(model, optimizer)


def test_adaptive_clipping_is_on_torchs_axes(tmp_path):
    class Flax(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(5, 4, rngs=rngs)
            self.conv = nnx.Conv(3, 4, (2, 2), padding="VALID", rngs=rngs)
            self.head = nnx.Linear(4, 4, rngs=rngs)

    torch.manual_seed(0)
    layers = torch.nn.Embedding(5, 4), torch.nn.Conv2d(3, 4, 2), torch.nn.Linear(4, 4)
    model = torch.nn.ModuleDict(zip(("embed", "conv", "head"), layers, strict=True))
    optimizer, like = torch.optim.SGD(model.parameters(), 1.0), Flax(nnx.Rngs(0))
    clip = jaxoptim.AdaptiveClip(0.5, params=["*", "!head.bias"])
    run = bridges.from_torch(model, optimizer, like=like, adaptive_clip=clip)
    assert jaxoptim.Recipe.from_json(run.recipe.to_json()) == run.recipe
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a")
    resolution = Resolution(read_files(Files.at(tmp_path / "a")), Options(adaptive_clip=0.01))
    assert compare_steps(resolution, bridges.load(tmp_path / "a", adaptive_clip=0.01)).ok

    # A second model carries the gradients across, in the same layouts.
    carrier = copy.deepcopy(model)
    for param, other in zip(model.parameters(), carrier.parameters(), strict=True):
        sizes = torch.logspace(-2, 1, len(param)).reshape(-1, *[1] * (param.ndim - 1))
        other.data = torch.randn_like(param) * sizes
        param.grad = other.data.clone()
    grads = bridges.from_torch(carrier, None, like=like).params
    params, _ = jaxoptim.step(run.tx, grads, run.opt_state, run.params)
    timm.utils.adaptive_clip_grad(list(model.parameters())[:-1], 0.5)
    optimizer.step()
    wanted = bridges.from_torch(model, None, like=like).params
    assert_same(params, wanted)
    assert not np.allclose(model["head"].weight.grad, carrier["head"].weight.data)
