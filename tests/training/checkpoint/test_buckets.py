"""Checkpoints under gs://, against an emulator."""

import json

import pytest
from etils import epath

from jaxoptim import CheckpointError, Group, JsonLinesWriter, Recipe, Run, learn, restore, save
from jaxoptim.training.checkpoint import Checkpoints, paths, restore_args, save_args
from jaxoptim.training.checkpoint.comparing import first_difference
from tests.training.buckets import BUCKET, ROOT, with_bucket
from tests.training.checkpoint.doomed_saves import run_at
from tests.training.runs import advance, assert_same_run, small_params
from tests.training.towers import WEIGHTS, Towers, loss_fn, make_batches


def check_save_and_restore(run):
    folder = epath.Path(f"{BUCKET}/a b/lr=0.1,é%20+&")
    save(f"{folder}/", run_at(1))
    with pytest.raises(CheckpointError, match="overwrite=True"):
        save(folder, run)
    (folder / "log.txt").write_text("mine")
    save(folder, run, overwrite=True)
    assert_same_run(restore(str(folder)), run)
    assert first_difference(folder, run) is None
    log, name = paths.names_in(folder)
    assert log == "log.txt"

    data = next(file for file in paths.files_under(folder / name) if "/d/" in file)
    (folder / name / data).write_bytes(b"damaged")
    with pytest.raises(CheckpointError, match=f"{data} has changed"):
        restore(folder)
    (folder / name / data).unlink()
    with pytest.raises(CheckpointError, match=f"{data} is missing"):
        restore(folder)


def check_refusals():
    (epath.Path(BUCKET) / "theirs/thesis.tex").write_text("mine")
    for folder, message in [
        (f"{BUCKET}/theirs", "never replaced"),
        (f"{BUCKET}/theirs/thesis.tex", "is a file"),
        ("gs://absent/run", "bucket gs://absent does not exist"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            save(folder, run_at(1), overwrite=True)
    with pytest.raises(CheckpointError, match="There is no folder"):
        restore(f"{BUCKET}/absent")


def check_a_long_job():
    folder, old = epath.Path(f"{BUCKET}/job"), epath.Path(ROOT / "tests/training/format-1")
    for name in paths.files_under(old):
        (old / name).copy(folder / name)
    (folder / "save-000001-step-99-0123abcd/_METADATA").write_text("A killed save left this.")
    with Checkpoints(folder, keep=2) as checkpoints:
        assert checkpoints.restore().step == 9
        for step in (10, 11, 12):
            checkpoints.save(run_at(step))
    assert checkpoints.steps == [11, 12]
    assert len(paths.names_in(folder)) == 2
    assert_same_run(checkpoints.restore(11), run_at(11))


def check_the_users_own_manager(run):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(f"{BUCKET}/managed") as manager:
        manager.save(2, args=save_args(run))
        manager.wait_until_finished()
        assert_same_run(manager.restore(2, args=restore_args()), run)


def check_learn(recipe):
    def train(epochs, **keywords):
        keywords |= dict(epochs=epochs, progress=False, best={"loss": "min"})
        return learn(Towers(), recipe, loss_fn, make_batches("a b"), WEIGHTS, **keywords)

    train(1, checkpoint=f"{BUCKET}/learn")
    assert_same_run(train(2, checkpoint=f"{BUCKET}/learn", resume=True), train(2))
    assert restore(f"{BUCKET}/learn").step == 4
    assert Checkpoints(f"{BUCKET}/learn/best/loss").steps


def check_a_log_keeps_its_earlier_lines():
    path = epath.Path(f"{BUCKET}/logs/log.jsonl")
    for step in (1, 2, 3):
        JsonLinesWriter(path).log({"loss": 0.5}, step=step)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [1, 2, 3]


def check_all():
    run = advance(Run.start(small_params(), Recipe([Group("all", "Adam", {"lr": 0.1})])), 2)
    check_save_and_restore(run)
    check_refusals()
    check_a_long_job()
    check_learn(run.recipe)
    check_a_log_keeps_its_earlier_lines()
    check_the_users_own_manager(run)


@pytest.mark.slow
def test_checkpoints_in_a_bucket():
    with_bucket(check_all)
