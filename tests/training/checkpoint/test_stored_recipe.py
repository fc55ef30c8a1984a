"""A schedule's long table is an array in the checkpoint, not a list in its manifest."""

import dataclasses
import json
import math

import numpy as np
import pytest

import jaxoptim
from jaxoptim import Group, Recipe, Run, schedules
from jaxoptim.core import data
from jaxoptim.training.checkpoint import manifest
from jaxoptim.training.checkpoint.comparing import first_difference
from tests.training.runs import advance, assert_same_run, small_params


def table(steps, phase=0):
    return schedules.tabulate(lambda step: 0.1 * math.cos(step + phase) ** 2, steps)


def run_with(rate, decay=0.0):
    arguments = {"lr": rate, "weight_decay": decay}
    groups = [Group("a", "SGD", arguments, ["a.*"]), Group("b", "SGD", {"lr": rate})]
    return Run.start(small_params(), Recipe(groups))


def manifest_in(folder):
    (path,) = folder.glob("*/jaxoptim.json")
    return json.loads(path.read_text())["checkpoint"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    run = advance(run_with(table(50_000), schedules.per_epoch(table(1000, phase=1), 2)), 2)
    jaxoptim.save(folder, run)
    return folder, run


def test_each_long_table_is_stored_once_and_the_run_continues(saved):
    folder, run = saved
    body, restored = manifest_in(folder), jaxoptim.restore(folder)
    assert len(json.dumps(body)) < 10_000
    assert [each["shape"] for each in body["leaves"]["tables"].values()] == [[50_001], [1001]]
    assert restored.recipe == run.recipe == Recipe.from_json(restored.recipe.to_json())
    assert_same_run(advance(restored, 2), advance(run, 2))


def test_a_saved_table_is_compared_with_the_runs(saved):
    folder, run = saved
    assert first_difference(folder, run) is None
    other = run_with(table(50_000, phase=2), run.recipe.groups[0].arguments["weight_decay"])
    assert "recipe" in first_difference(folder, dataclasses.replace(other, step=run.step))


def test_a_reader_that_does_not_know_tables_asks_for_an_upgrade(saved, monkeypatch):
    monkeypatch.setattr(manifest, "_FEATURES", frozenset())
    with pytest.raises(jaxoptim.CheckpointError, match=r"uses 'tables'.*Upgrade"):
        jaxoptim.restore(saved[0])


def test_a_recipe_copied_out_of_the_manifest_says_where_its_tables_are(saved):
    with pytest.raises(jaxoptim.ConfigError, match=r"restore\(directory\).recipe.to_json"):
        Recipe.from_json(json.dumps(manifest_in(saved[0])["recipe"]))


@pytest.mark.parametrize(
    ("steps", "longest"), [(999, 1000), (5000, math.inf)], ids=["short", "old"]
)
def test_a_table_that_is_listed_in_the_manifest_opens(tmp_path, monkeypatch, steps, longest):
    run = run_with(table(steps))
    with monkeypatch.context() as patch:
        patch.setattr(data, "_LONGEST_LIST", longest)
        jaxoptim.save(tmp_path, run)
    body = manifest_in(tmp_path)
    assert "requires" not in body
    assert body["recipe"] == json.loads(run.recipe.to_json())
    assert jaxoptim.restore(tmp_path).recipe == run.recipe


@pytest.mark.parametrize("kind", [float, int, np.float32, np.int8, np.array])
def test_a_table_holds_a_tuple_of_floats(kind):
    rate = schedules.tabulate(kind, 2)
    assert (rate.values, set(map(type, rate.values))) == ((0, 1, 2), {float})
    assert hash(rate) == hash(schedules.tabulate(float, 2))


@pytest.mark.parametrize("bad", [math.nan, math.inf, True, "0.1", None, [0.1], 10**400])
def test_a_bad_value_is_refused(bad):
    with pytest.raises(jaxoptim.ConfigError, match="values"):
        schedules.tabulate(lambda step: bad if step else 0.1, 2)


def test_a_table_over_the_limit_is_refused_at_once_and_the_remedies_work():
    total, n = 10**9, 10**6
    with pytest.raises(jaxoptim.ConfigError, match=r"at most 10,000,000 steps.*per_epoch"):
        schedules.lambda_lr(1.0, lambda t: min(1, t / total), total_steps=total)
    closed = schedules.lambda_lr(1.0, lambda t: np.minimum(1, t / total), total_steps=total)
    coarse = schedules.per_epoch(schedules.tabulate(lambda i: i * n / total, total // n), n)
    assert closed(total // 2) == coarse(total // 2) == 0.5
