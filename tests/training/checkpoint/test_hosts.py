"""Checkpoints of a job with two processes: what one of them meets, both must report."""

import dataclasses
import errno
import os
import pathlib
import signal
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

from jaxoptim import Accumulation, CheckpointError, Group, Recipe, Run, learn, restore, save
from jaxoptim.schedules import tabulate
from jaxoptim.training import devices
from jaxoptim.training.checkpoint import Checkpoints, checksums, hosts, restore_args, save_args
from tests.training.buckets import BUCKET, with_bucket
from tests.training.clusters import in_two_processes
from tests.training.on_devices import on_host
from tests.training.runs import advance, assert_same
from tests.training.towers import WEIGHTS, Towers, loss_fn, make_batches

ADAM = Recipe([Group("all", "Adam", {"lr": tabulate(lambda _: 0.1, 1000)})])  # Stored as an array.


def make_mesh():
    return jax.make_mesh((4,), ("data",), (AxisType.Auto,))


def sharded_run():
    weight = np.arange(4096, dtype=np.float32).reshape(8, -1)
    params = {"w": devices.put(weight, NamedSharding(make_mesh(), jax.P("data")))}
    buffers = {"nan": jnp.float32("nan"), "weak": jnp.asarray(0.5), "key": jax.random.key(1)}
    return advance(Run.start(params, ADAM, buffers=buffers), 1)


def meet():
    hosts.Hosts().share(None)


def on_process(index, patch):
    return patch if jax.process_index() == index else mock.patch.dict({})


def check_each_process_checksums_its_own_files(folder, run):
    with mock.patch.object(checksums, "_fingerprint", wraps=checksums._fingerprint) as spy:
        save(folder, run)
        with mock.patch.object(multihost_utils, "process_allgather", side_effect=AssertionError):
            restored = restore(folder, shardings=make_mesh())
    paths = [str(call.args[0]) for call in spy.call_args_list]
    assert any(f"ocdbt.process_{jax.process_index()}" in path for path in paths)
    assert not any(f"ocdbt.process_{1 - jax.process_index()}" in path for path in paths)
    assert restored.params["w"].sharding == run.params["w"].sharding
    assert jax.typeof(restored.buffers["weak"]).weak_type
    assert restored.recipe == ADAM
    assert_same(on_host(restored), on_host(run))


def check_a_failure_on_one_process(folder, run):
    full = OSError(errno.ENOSPC, "No space left on device")
    commit = ocp.path.atomicity.CommitFileTemporaryPath
    for index, *target in [(1, checksums, "seal"), (0, commit, "create"), (0, commit, "finalize")]:
        failing = on_process(index, mock.patch.object(*target, side_effect=full))
        with failing, pytest.raises(CheckpointError, match="No space left"):
            save(folder, dataclasses.replace(run, step=7), overwrite=True)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        save(folder, run)
    with pytest.raises(CheckpointError, match=r"different steps.*\[1, 2\]"):
        save(folder, dataclasses.replace(run, step=1 + jax.process_index()), overwrite=True)
    failing = mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", side_effect=OSError("EIO"))
    with on_process(1, failing), pytest.raises(CheckpointError, match="EIO"):
        restore(folder, shardings=make_mesh())
    assert restore(folder).step == 1


def check_a_damaged_file(folder):
    (path,) = folder.iterdir()
    meet()
    if jax.process_index() == 1:
        (path / "ocdbt.process_1/manifest.ocdbt").write_text("damaged")
    meet()
    with pytest.raises(CheckpointError, match=r"process_1/manifest.ocdbt has changed"):
        restore(folder, shardings=make_mesh())


def check_disks_that_are_not_shared(root, run):
    """A folder for each process stands for one path on two disks."""
    own = root / f"disk-{jax.process_index()}"
    with mock.patch.object(hosts, "_CACHE_SECONDS", 0.1):
        with pytest.raises(CheckpointError, match="not on a disk that they share"):
            save(own, run)
        assert not list(own.glob("*"))
        meet()
        save(root / "disk-0", run)
        for use in (restore, Checkpoints):
            with pytest.raises(CheckpointError, match="not on a disk that they share"):
                use(own)


def check_the_users_own_manager(folder, run):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=save_args(run))
        manager.wait_until_finished()
        restored = manager.restore(1, args=restore_args(shardings=make_mesh()))
    assert_same(on_host(restored)[0], on_host(run)[0])


def check_nothing_is_gathered_to_be_placed():
    mesh, rows = make_mesh(), np.full((8, 2), np.nan)
    rows[:, 0] = range(8)
    with mock.patch.object(multihost_utils, "process_allgather", side_effect=AssertionError):
        batch = devices.place_batch({"x": rows, "y": jnp.ones(4), "odd": rows[:3], "n": 3}, mesh)
        devices.replicated(jax.random.key(0), mesh)
        assert jax.typeof(devices.replicated(0.0, mesh)).weak_type
    assert batch["x"].dtype == jnp.float32
    for shard in batch["x"].addressable_shards:
        np.testing.assert_array_equal(shard.data, rows[shard.index])
        assert shard.data.shape == (2, 2)
    assert batch["odd"].is_fully_replicated


def check_a_plain_loop_stops_on_sigterm(folder, run):
    with Checkpoints(folder) as checkpoints:
        for _ in range(2000):
            run = advance(run, 1)
            if run.step == 3 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if checkpoints.preempted():
                checkpoints.save(run)
                break
            time.sleep(0.02)
    assert hosts.Hosts().share(checkpoints.steps) == [[run.step]] * 2
    assert_same(on_host(checkpoints.restore(shardings=make_mesh()))[0], on_host(run)[0])


def check_on_a_disk(root):
    root, run = pathlib.Path(root), sharded_run()
    check_each_process_checksums_its_own_files(root / "[a]", run)
    check_a_failure_on_one_process(root / "[a]", run)
    check_a_damaged_file(root / "[a]")
    check_disks_that_are_not_shared(root, run)
    check_the_users_own_manager(root / "managed", run)
    check_nothing_is_gathered_to_be_placed()
    check_a_plain_loop_stops_on_sigterm(root / "loop", run)


@pytest.mark.slow
def test_two_processes_on_a_disk(tmp_path):
    in_two_processes(check_on_a_disk, tmp_path)
    alone = restore(tmp_path / "disk-0")
    assert (alone.step, alone.params["w"].shape) == (1, (8, 512))


def with_outputs(model, batch):
    losses = loss_fn(model, batch)
    return losses, losses


def score(outputs):
    return {f"worst/{task}": errors.max() for task, errors in outputs.items()}


def check_learn_stops_on_sigterm_and_goes_on(folder):
    batches = make_batches("a b ab")
    recipe = dataclasses.replace(ADAM, accumulation=Accumulation(2))

    def preempting(epoch):
        if epoch == 1 and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)  # The notice needs a moment to reach both processes.
        return batches

    def train(batches, logs, **keywords):
        keywords |= dict(epochs=12, mesh=make_mesh(), progress=False, log_every=2)
        keywords |= dict(score=score, best={"loss": "min"}, callback=logs.__setitem__)
        return learn(Towers(), recipe, with_outputs, batches, WEIGHTS, **keywords)

    saving, logs, unbroken_logs = dict(checkpoint=folder, checkpoint_every=1000), {}, {}
    with pytest.warns(UserWarning, match="SIGTERM"):
        stopped = train(preempting, logs, **saving)
    assert 0 < stopped.step < 36
    assert hosts.Hosts().share(Checkpoints(folder).steps) == [[stopped.step]] * 2
    resumed = train(lambda epoch: batches, logs, resume=True, **saving)
    assert Checkpoints(folder).steps[-1] == 36
    assert_same(on_host(resumed), on_host(train(lambda epoch: batches, unbroken_logs)))
    assert logs == unbroken_logs


def check_learn_with_hosts_that_disagree(folder):
    def train(**keywords):
        keywords |= dict(epochs=4, mesh=make_mesh(), progress=False)
        return learn(Towers(), ADAM, loss_fn, make_batches("a"), WEIGHTS, **keywords)

    index, logged = jax.process_index(), {}
    scores = iter([[1, 2, 0], [3, 2, 4]][index])
    run = train(
        evaluate=lambda model: {"accuracy": next(scores)},
        best={"accuracy": "max"},
        on_log=lambda run, figures: index == 1 and run.step == 3,
        checkpoint=folder,
    )
    assert (run.step, Checkpoints(folder).steps) == (2, [3])
    assert train(callback=None if index else logged.__setitem__).step == 4
    assert list(logged) == ([] if index else [1, 2, 3, 4])


def check_learn(root):
    check_learn_stops_on_sigterm_and_goes_on(f"{root}/preempted")
    check_learn_with_hosts_that_disagree(f"{root}/disagreeing")


@pytest.mark.slow
def test_learn_in_two_processes_stops_together_and_continues_as_if_unbroken(tmp_path):
    in_two_processes(check_learn, tmp_path, timeout=300)


def check_in_a_bucket():
    folder, run = epath.Path(BUCKET) / "run", sharded_run()
    check_each_process_checksums_its_own_files(folder, run)
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(advance(run, 1))
    assert checkpoints.steps == [2]
    check_a_damaged_file(folder)


def start_in_a_bucket():
    in_two_processes(check_in_a_bucket)


@pytest.mark.slow
def test_two_processes_in_a_bucket():
    with_bucket(start_in_a_bucket)
