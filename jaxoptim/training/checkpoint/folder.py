"""Lists, names and removes the saves in a checkpoint folder.

    save-000007-step-1200-3fa9c1d2/    finished: Orbax has written its commit file there
    save-000008-step-1300-b04e77a5/    in progress or killed, so it is ignored
    jaxoptim.json, arrays-4/           format 1 had one save, at the top. It counts as number 0

Saves are ordered by their number and not by their step, so no save ever overwrites another. The
random end of the name separates the saves of two jobs, and marks the folder as jaxoptim's.
"""

import contextlib
import os
import re
import secrets
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from jaxoptim.core.errors import CheckpointError, JaxoptimError, listing
from jaxoptim.training.checkpoint import paths
from jaxoptim.training.checkpoint.manifest import MANIFEST, DamageError, read_manifest
from jaxoptim.training.checkpoint.paths import Directory, as_folder

__all__ = ["as_folder", "check_writable", "holds_checkpoint"]

COMMIT_FILE = "commit_success.txt"
_SAVE = re.compile(r"save-(\d{6,})-step-(-?\d+)-[0-9a-f]{8}")
_WRITTEN_BY_ORBAX = re.compile(
    r"_CHECKPOINT_METADATA|_METADATA|_sharding|d|manifest\.ocdbt(\.__lock)?|ocdbt\.process_\d+"
)


class Save(NamedTuple):
    """One save. Its `name` is that of its subfolder, or "" if it is at the top."""

    number: int
    name: str
    step: int


def finished_saves(folder: epath.Path) -> list[Save]:
    """The saves that can be restored, the latest last."""
    names = paths.names_in(folder)
    saves = [save for save in _numbered(names) if _is_finished(folder / save.name)]
    if MANIFEST in names:
        try:
            saves.insert(0, Save(0, "", read_manifest(folder).step))
        except DamageError:
            if not saves:  # Otherwise it has been saved over.
                raise
    return saves


def holds_checkpoint(directory: Directory) -> bool:
    """Whether a save has ever finished in `directory`."""
    folder = epath.Path(directory)
    try:
        return bool(finished_saves(folder))
    except DamageError:  # Either format 1, or someone else's file with the manifest's name.
        return any(name.startswith("arrays-") for name in paths.names_in(folder))


def find_save(folder: epath.Path, step: int | None) -> Save:
    """The latest save, or the latest of `step`."""
    saves = finished_saves(folder)
    if matching := [save for save in saves if step in (None, save.step)]:
        return matching[-1]
    if saves:
        steps = listing(sorted({save.step for save in saves}), most=20)
        raise CheckpointError(f"{folder} has no save of step {step}. Choose from {steps}.")
    way_out = "Pass a folder that jaxoptim wrote; bridges.load reads torch's files."
    if not folder.is_dir():
        raise CheckpointError(f"There is no folder {folder}. {way_out}")
    names = paths.names_in(folder)
    if _numbered(names):
        way_out = f"The first save to it never finished, or has lost its {COMMIT_FILE}."
    elif inside := [name for name in names[:100] if _seems_to_hold_checkpoint(folder / name)]:
        way_out = f"There are checkpoints in its folders {listing(inside)}."
    raise CheckpointError(f"{folder} holds no jaxoptim checkpoint. {way_out}")


def check_writable(directory: Directory, overwrite: bool) -> None:
    """Raises if `save` would refuse `directory`, on a disk or under gs://. Nothing is changed."""
    folder = as_folder(directory)
    with reporting(f"Could not read {folder}"):
        paths.check_can_create(folder)
        if holds_checkpoint(folder):
            if not overwrite:
                raise CheckpointError(
                    f"{folder} already holds a checkpoint. Pass overwrite=True to replace it, or "
                    "choose another folder."
                )
        elif others := [name for name in paths.names_in(folder) if not _SAVE.fullmatch(name)]:
            raise CheckpointError(
                f"{folder} is not a jaxoptim checkpoint, and holds {listing(others)}. It is never "
                "replaced: choose a new or empty folder."
            )


@contextlib.contextmanager
def new_save(folder: epath.Path, step: int, is_locked: bool) -> Iterator[str]:
    """A name for the next save. If the block fails before the commit, its files are removed."""
    earlier = _numbered(paths.names_in(folder))
    if is_locked:  # No other save is in progress, and killed saves may have filled the disk.
        _remove_all(folder, [save for save in earlier if not _is_finished(folder / save.name)])
    number = 1 + max((save.number for save in earlier), default=0)
    name = f"save-{number:06}-step-{step}-{secrets.token_hex(4)}"
    try:
        yield name
    except BaseException:
        with contextlib.suppress(Exception):  # The next save tries again.
            if not _is_finished(folder / name):
                _remove(folder, name)
        raise


def remove_old_saves(folder: epath.Path, keep: int | None) -> None:
    """Leaves the last `keep` finished saves, one for each step, and any save that is newer."""
    finished = finished_saves(folder)
    latest_of_step = sorted({save.step: save for save in finished}.values())
    kept = latest_of_step if keep is None else latest_of_step[-keep:]
    saves = {*finished, *_numbered(paths.names_in(folder))}
    _remove_all(folder, [save for save in sorted(saves) if save < kept[-1] and save not in kept])


@contextlib.contextmanager
def reporting(failure: str, way_out: str = "Check the path and the permissions.") -> Iterator[None]:
    """Converts the errors of disks, buckets, TensorStore and Orbax to `CheckpointError`."""
    try:
        yield
    except (JaxoptimError, Warning):
        raise
    except Exception as error:
        raise CheckpointError(f"{failure}: {error!s:.300}. {way_out}") from error


def _numbered(names: list[str]) -> list[Save]:
    matches = filter(None, map(_SAVE.fullmatch, names))
    return sorted(Save(int(match[1]), match[0], int(match[2])) for match in matches)


def _is_finished(path: epath.Path) -> bool:
    return (path / COMMIT_FILE).exists()


def _seems_to_hold_checkpoint(path: epath.Path) -> bool:
    with contextlib.suppress(OSError):
        names = paths.names_in(path)
        return MANIFEST in names or bool(_numbered(names))
    return False


def _remove_all(folder: epath.Path, saves: list[Save]) -> None:
    for save in saves:
        try:
            _remove(folder, save.name)
        except Exception as error:  # An old save that stays is no reason to stop training.
            warnings.warn(f"Could not remove {folder / save.name}: {error!s:.200}", stacklevel=1)


def _remove(folder: epath.Path, name: str) -> None:
    """Deletes what a save wrote. A file that someone has put beside it stays."""
    path = folder / name
    arrays = path if name else path / read_manifest(path).arrays
    if os.path.islink(arrays):  # Someone has linked in a save that is stored elsewhere.
        return
    (arrays / COMMIT_FILE).unlink(missing_ok=True)  # From now on the save is ignored.
    with contextlib.suppress(FileNotFoundError):
        paths.sync(arrays)
    for entry in filter(_WRITTEN_BY_ORBAX.fullmatch, paths.names_in(arrays)):
        (arrays / entry).rmtree(missing_ok=True)
    (path / MANIFEST).unlink(missing_ok=True)
    paths.remove_if_empty(arrays)
