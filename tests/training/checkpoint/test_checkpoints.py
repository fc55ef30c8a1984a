"""`Checkpoints`, and a `Run` in the user's own `CheckpointManager`."""

import asyncio
import dataclasses
import errno
import shutil
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxoptim import (
    CheckpointError,
    Checkpoints,
    ConfigError,
    Group,
    Recipe,
    Run,
    restore,
    restore_args,
    save_args,
)
from jaxoptim.training.checkpoint import checksums
from tests.training.checkpoint.doomed_saves import run_at
from tests.training.checkpoint.test_folder import FORMAT_1, ROOT, names
from tests.training.runs import advance, assert_same_run, small_params


def save_all(checkpoints, steps):
    for step in steps:
        checkpoints.save(run_at(step), position={"batch": step})
    checkpoints.wait()


@pytest.mark.parametrize(("keep", "kept"), [(2, [9, 10]), (None, [8, 9, 10])])
def test_the_last_saves_are_kept_beside_other_files(tmp_path, keep, kept):
    (tmp_path / "config.yaml").write_text("mine")
    with Checkpoints(tmp_path, keep=keep) as checkpoints:
        assert checkpoints.steps == []
        save_all(checkpoints, [8, 9, 10])
    later = Checkpoints(tmp_path)
    assert later.steps == kept
    assert len(names(tmp_path)) == len(kept) + 1
    assert_same_run(later.restore(9), run_at(9))
    assert_same_run(later.restore(like=run_at(0).params), run_at(10))
    assert restore(tmp_path).step == 10
    assert (later.position(9), later.position()) == ({"batch": 9}, {"batch": 10})
    with pytest.raises(CheckpointError, match=r"no save of step 5. Choose from .*9, 10"):
        later.restore(5)


def test_a_step_may_be_saved_again_and_a_run_may_go_back(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save_all(checkpoints, [1, 5])
    checkpoints.save(dataclasses.replace(run_at(5), notes=("Again.",)))
    assert checkpoints.restore(5).notes == ("Again.",)
    assert len(names(tmp_path)) == 2
    with pytest.warns(UserWarning, match="last saved at step 5.*only at step 3"):
        save_all(checkpoints, [3])
    assert (checkpoints.steps, checkpoints.restore().step) == ([1, 3, 5], 3)


def test_a_checkpoint_of_format_1_is_the_first_save(tmp_path):
    checkpoints = Checkpoints(shutil.copytree(FORMAT_1, tmp_path / "run"), keep=2)
    save_all(checkpoints, [10])
    assert checkpoints.steps == [9, 10]
    assert checkpoints.restore(9).notes == ("Written by jaxoptim 0.1.0.",)
    save_all(checkpoints, [11])
    assert checkpoints.steps == [10, 11]
    assert len(names(tmp_path / "run")) == 2


def test_training_continues_during_a_save_and_may_use_up_the_arrays(tmp_path, monkeypatch):
    may_finish, seal = threading.Event(), checksums.seal
    monkeypatch.setattr(checksums, "seal", lambda *a: may_finish.wait(60) and seal(*a))
    run = dataclasses.replace(run_at(1), buffers={"host": np.ones(2**20, np.float32)})
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(run)
        run.buffers["host"][:] = 2
        jax.block_until_ready(jax.jit(lambda w: w + 1, donate_argnums=0)(run.params["w"]))
        assert checkpoints.steps == []
        may_finish.set()
    assert checkpoints.steps == [1]
    expected = dataclasses.replace(run_at(1), buffers={"host": jnp.ones(2**20)})
    assert_same_run(checkpoints.restore(), expected)


def test_a_failure_in_the_background_is_raised_once_and_loses_nothing(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    checkpoints = Checkpoints(tmp_path, keep=1)
    save_all(checkpoints, [1])
    monkeypatch.setattr(checksums, "seal", fail)
    with pytest.raises(CheckpointError, match=r"save step 2 .*Input/output"), checkpoints:
        checkpoints.save(run_at(2))
    assert checkpoints.restore().step == 1
    monkeypatch.undo()
    save_all(checkpoints, [3])
    assert len(names(tmp_path)) == 1


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ConfigError, match="keep"):
        Checkpoints(tmp_path, keep=0)
    with pytest.raises(ConfigError, match="position cannot be stored"):
        Checkpoints(tmp_path).save(run_at(1), position={"key": jnp.ones(2)})
    with pytest.raises(CheckpointError, match="holds no jaxoptim checkpoint"):
        Checkpoints(tmp_path).restore()
    with pytest.raises(CheckpointError, match="is a file"):
        Checkpoints(f"{__file__}/run")
    assert names(tmp_path) == []


def test_sigterm_reaches_a_single_process_and_its_own_handler(tmp_path):
    received = []
    before = signal.signal(signal.SIGTERM, own := lambda *_: received.append(True))
    try:
        with Checkpoints(tmp_path) as checkpoints:
            assert not checkpoints.preempted()
            signal.raise_signal(signal.SIGTERM)
            assert [checkpoints.preempted(), checkpoints.preempted(), *received] == [True] * 3
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code"),
    [("", 0), ("c.preempted(); signal.raise_signal(signal.SIGTERM); c.close()", -signal.SIGTERM)],
)
def test_a_program_finishes_its_save_before_it_ends(tmp_path, ending, code):
    program = (
        "import signal, sys; from tests.training.checkpoint.doomed_saves import run_at; "
        "from jaxoptim import Checkpoints; "
        f"c = Checkpoints(sys.argv[1]); c.save(run_at(4)); {ending}"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, timeout=300)
    assert ended.returncode == code
    assert_same_run(restore(tmp_path), run_at(4))


@pytest.mark.parametrize("in_background", [True, False])
def test_a_run_goes_into_the_users_own_manager(tmp_path, in_background):
    run = advance(Run.start(small_params(), Recipe([Group("all", "Adam", {"lr": 0.1})])), 1)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=in_background)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2):
            data = ocp.args.JsonSave({"epoch": step})
            manager.save(step, args=ocp.args.Composite(run=save_args(run), data=data))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [2]
        asked = manager.restore(2, args=ocp.args.Composite(run=restore_args(like=run.params)))
    with ocp.CheckpointManager(tmp_path) as manager:
        unasked = manager.restore(2)
    assert unasked["data"] == {"epoch": 2}
    for restored in (asked["run"], unasked["run"], restore(tmp_path / "2/run")):
        assert_same_run(restored, run)
        assert restored.recipe == run.recipe


def test_saves_work_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        save_all(checkpoints := Checkpoints(tmp_path), [1])
        return checkpoints.restore()

    assert_same_run(asyncio.run(cell()), run_at(1))
