"""Saves that are really killed, or really refused by the system, each in a process of its own.

    python -m tests.training.checkpoint.doomed_saves FOLDER STRIDE

FOLDER/old holds a checkpoint. Each save goes to a copy of it, but for those named "first-...".
"""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import jax.numpy as jnp
import orbax.checkpoint  # noqa: F401  Once, for all the forks.

import jaxoptim

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "open")


def run_at(step):
    recipe = jaxoptim.Recipe([jaxoptim.Group("all", None)])
    run = jaxoptim.Run.start({"w": jnp.full(100_000, step, jnp.int32)}, recipe)
    return jaxoptim.Run(run.params, {}, run.tx, run.opt_state, step, recipe)


def killed_save(folder, moment):
    """Dies just before the save's file operation number `moment`."""
    run, moments = run_at(2), itertools.count()

    def hook(event, arguments):
        reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in CHANGES and not reads and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    jaxoptim.save(folder, run, overwrite=True)


def save_without_room(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    try:
        jaxoptim.save(folder, run_at(2), overwrite=True)
    except jaxoptim.MigrationError as error:
        (folder.parent / f"{folder.name}.txt").write_text(str(error))


def in_fork(function, *arguments):
    if (child := os.fork()) == 0:
        try:
            function(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(errno.EIO)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code


if __name__ == "__main__":
    root, stride = Path(sys.argv[1]), int(sys.argv[2])
    sys.dont_write_bytecode = True
    in_fork(save_without_room, shutil.copytree(root / "old", root / "full"))
    in_fork(save_without_room, root / "first-full")
    in_fork(killed_save, root / "first-killed", 6)
    for moment in itertools.count(stride - 1, stride):
        if not in_fork(killed_save, shutil.copytree(root / "old", root / f"kill-{moment}"), moment):
            break
