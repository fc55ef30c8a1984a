"""Classes without a copy in `bridges.references`, on a machine that lacks their packages."""

import sys

import pytest

import bridges
import jaxoptim
from bridges.formats import read_files
from bridges.formats.files import Files
from bridges.parity.migration import compare_steps
from bridges.references import reference
from bridges.resolve.options import Options
from bridges.resolve.resolution import Resolution
from tests.bridges.corpus import find, write


@pytest.fixture(autouse=True)
def _without_the_packages(monkeypatch):
    for package in "timm", "timm.optim", "schedulefree", "stable_baselines3":
        monkeypatch.setitem(sys.modules, package, None)


def test_the_class_is_asked_for_with_a_remedy():
    with pytest.raises(jaxoptim.MigrationError, match=r"timm\.optim\.Lamb.*Install its package"):
        reference("timm", "Lamb")


@pytest.mark.parametrize("name", ["timm.Lamb", "timm.Lookahead", "schedulefree.AdamWScheduleFree"])
def test_a_file_loads_and_no_steps_are_compared(name, tmp_path):
    path = write(find(name), tmp_path / "run.pt")
    verdict = compare_steps(Resolution(read_files(Files.at(path)), Options()), bridges.load(path))
    assert (verdict.ok, verdict.steps) == (True, 0)


@pytest.mark.parametrize(
    ("writer", "by", "given"),
    [
        ("stable_baselines3.RMSpropTFLike", "", "stable_baselines3.RMSpropTFLike"),
        ("torch.SGD", "1.13.1", "timm.SGDW"),  # timm 0.9 wrote just these keys.
    ],
)
def test_a_class_whose_file_looks_like_torchs_is_taken_when_named(writer, by, given, tmp_path):
    path = write(find(writer, by), tmp_path / "run.pt")
    unnamed, named = (bridges.load(path, optimizer=each, step=9) for each in (None, given))
    assert unnamed.recipe.groups[0].source == "torch"
    assert any(f"If {given} trained" in note for note in unnamed.notes)
    assert named.recipe.groups[0].source == given.partition(".")[0]


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("timm.Lookahead", ("SGD", {"lr": 0.01}, None), "under Lookahead"),
        ("timm.Lamb", ("Lamb", {"max_grad_norm": None}, None, "timm"), "max_grad_norm=None"),
    ],
)
def test_a_recipe_may_not_drop_what_the_file_has(name, arguments, complaint, tmp_path):
    entry = find(name, "lambw" if name == "timm.Lamb" else "")
    path = write(entry, tmp_path / "run.pt")
    optimizer, own, *rest = arguments
    saved = bridges.load(path).recipe.groups[0].arguments
    recipe = jaxoptim.Recipe([jaxoptim.Group("all", optimizer, {**saved, **own}, *rest)])
    with pytest.raises(jaxoptim.MigrationError, match=complaint):
        bridges.load(path, recipe=recipe)


def test_corrected_decay_under_a_schedule_needs_its_peak_rate():
    settings = dict(lr=jaxoptim.schedules.exponential(0.1, 0.9), corrected_weight_decay=True)
    with pytest.raises(jaxoptim.ConfigError, match="max_lr_snapshot"):
        jaxoptim.optimizer("Lion", "timm", **settings)
    jaxoptim.optimizer("Lion", "timm", **settings, max_lr_snapshot=0.1)
