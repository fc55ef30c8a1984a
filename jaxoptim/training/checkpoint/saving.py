"""A `Run` to its folder."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from jaxoptim.core.errors import CheckpointError
from jaxoptim.training.checkpoint import paths
from jaxoptim.training.checkpoint.contents import Contents, contents_of
from jaxoptim.training.checkpoint.folder import (
    COMMIT_FILE,
    check_writable,
    new_save,
    remove_old_saves,
    reporting,
)
from jaxoptim.training.checkpoint.hosts import Hosts
from jaxoptim.training.checkpoint.paths import Directory, as_folder
from jaxoptim.training.run import Run

_NO_TIMEOUT = 7 * 24 * 3600  # Orbax would give up on a slow save after some minutes.
_under_way: set[futures.Future[None]] = set()


def save(directory: Directory, run: Run, *, overwrite: bool = False) -> None:
    """Writes the run's params, buffers, optimizer state, step, recipe and notes, with Orbax.

    A save that fails or is killed leaves the folder's earlier checkpoint whole. With several
    processes, all of them call it with a folder that they share. `Checkpoints` saves in the
    background, and keeps several steps.

    Args:
        directory: A new or empty folder, or one that holds a checkpoint. It may be under gs://.
        run: What to save. `Run.from_nnx` and `Run.from_train_state` make one from Flax's objects.
        overwrite: Whether to replace the saves in the folder. No other file is ever removed.

    Raises:
        jaxoptim.CheckpointError: If the folder is in use or cannot be written.
    """
    folder = as_folder(directory)
    start_save(
        folder,
        contents_of(run),
        check=lambda: check_writable(folder, overwrite),
        keep=1 if overwrite else None,  # Without a lock, another job may have saved meanwhile.
        in_background=False,
    ).result()


def start_save(
    folder: epath.Path,
    contents: Contents,
    *,
    check: Callable[[], None],
    keep: int | None,
    in_background: bool,
) -> futures.Future[None]:
    """Starts a save, and returns a future for its end.

    Args:
        folder: Where the save gets its subfolder.
        contents: What to save.
        check: Raises if the folder may not be used. Only process 0 calls it.
        keep: How many saves stay once this one is committed, or None for all.
        in_background: Whether the caller may change or donate the arrays before the end.
    """
    stack = contextlib.ExitStack()
    stack.enter_context(_saving(folder, contents, check, keep, in_background))
    # A thread of its own ends every save, so that Ctrl-C cannot start a clean-up during a commit.
    pool = ThreadPoolExecutor(1, "jaxoptim-save")
    end = pool.submit(stack.close)
    pool.shutdown(wait=False)
    _under_way.add(end)
    end.add_done_callback(_under_way.discard)
    return end


@contextlib.contextmanager
def _saving(
    folder: epath.Path,
    contents: Contents,
    check: Callable[[], None],
    keep: int | None,
    in_background: bool,
) -> Iterator[None]:
    """Entering takes the arrays. Leaving waits for the commit, and then removes old saves."""
    from jaxoptim.training.checkpoint.handler import RunSave

    hosts, step = Hosts(), contents.fields["step"]
    way_out = (
        "An earlier checkpoint there is still whole. Check the free space and the permissions, "
        "and save again."
    )
    with (
        contextlib.ExitStack() as held,
        hosts.together(),
        reporting(f"Could not save step {step} to {folder}", way_out),
    ):
        name = held.enter_context(_taking_turn(folder, step, check)) if hosts.leads else None
        names, steps = zip(*hosts.share([name, step]), strict=True)
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"The processes save different steps to {folder}: {sorted(set(steps))}. All of "
                "them must save the same run at the same step."
            )
        path, checkpointer = folder / names[0], _checkpointer(hosts)
        # `force` only keeps the other processes from objecting to the folder that process 0 makes.
        checkpointer.save(path, args=RunSave(lambda: contents, in_background, hosts), force=True)
        contents.arrays.clear()  # They must not keep the devices' memory from the next step.
        yield
        checkpointer.close()
        if hosts.leads:
            for written in (path / COMMIT_FILE, path, folder):
                paths.sync(written)
            remove_old_saves(folder, keep)


@contextlib.contextmanager
def _taking_turn(folder: epath.Path, step: int, check: Callable[[], None]) -> Iterator[str]:
    """The name of the new save, while other saves to `folder` wait."""
    if is_new := not folder.is_dir():
        paths.check_can_create(folder)
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with paths.locked(folder) as is_locked:
            check()
            with new_save(folder, step, is_locked) as name:
                yield name
    except BaseException:
        if is_new:
            paths.remove_if_empty(folder)
        raise


def _checkpointer(hosts: Hosts) -> Any:
    import orbax.checkpoint as ocp

    from jaxoptim.training.checkpoint.handler import RunHandler

    return ocp.AsyncCheckpointer(
        RunHandler(),
        async_options=ocp.AsyncOptions(_NO_TIMEOUT, create_directories_asynchronously=False),
        # This turns off Orbax's barriers, which carry no errors. `hosts` takes their place.
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={hosts.index}),
        # The commit is a file everywhere, as neither a bucket nor gcsfuse can rename a folder.
        temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
    )


def _finish_saves() -> None:
    futures.wait(list(_under_way))


# Python stops its thread pools, which Orbax needs, before it calls the functions of `atexit`.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
