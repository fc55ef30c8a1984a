"""Paths on a disk or in a bucket, and the few things that differ between the two."""

import contextlib
import importlib.util
import os
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import TypeAlias

from etils import epath

from jaxoptim.core.errors import CheckpointError, ConfigError

Directory: TypeAlias = str | os.PathLike[str]

_BUCKET = "gs://"
# gcsfs expands wildcards, even when it deletes, and the path ends up in URLs unquoted.
_UNUSABLE_IN_BUCKET = re.compile(r"[\[\]*?#;\x00-\x1f\ud800-\udfff]|/\.\.(?=/|$)|gs:(?=/|$)")
_UNUSABLE_ON_DISK = re.compile(
    r"^/(gs|s3|az|hf)(?=/|$)|gs:(?=/|$)"  # epath and Orbax take these for a bucket.
    r"|[\x00\ud800-\udfff\\]|\.__lock(?=/|$)"  # TensorStore refuses these, or writes elsewhere.
)


def as_folder(directory: Directory) -> epath.Path:
    """`directory` as an absolute path. Raises if Orbax would misread its name."""
    text = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise ConfigError(f"directory is {directory!r:.60}. Pass the path of a folder.")
    if re.match("gs://[^/]", text):
        if importlib.util.find_spec("gcsfs") is None:  # Only newer releases of Orbax bring it.
            raise ConfigError(f"{text} needs the package gcsfs. Run `pip install gcsfs`.")
        unusable = _UNUSABLE_IN_BUCKET.search(text, len(_BUCKET))
    elif "://" in text or text.startswith("gs:/"):
        raise ConfigError(
            f"{text} is not a URL that jaxoptim can use. Pass a folder on a disk, or a string "
            "like 'gs://bucket/folder'. pathlib.Path drops one slash of such a string."
        )
    else:
        if "\0" not in text:
            text = pathlib.Path(text).expanduser().resolve().as_posix()
        unusable = _UNUSABLE_ON_DISK.search(text)
    if unusable:
        raise CheckpointError(
            f"Orbax cannot use the folder {text!r}, because its path has {unusable[0]!r}. Choose "
            "a name without that."
        )
    return epath.Path(text)


def in_bucket(path: epath.Path) -> bool:
    """Whether `path` is under gs://."""
    return os.fspath(path).startswith(_BUCKET)


def refresh(path: epath.Path) -> None:
    """Drops gcsfs's cached listings, which miss what TensorStore or another host has written."""
    if in_bucket(path):
        epath.backend.fsspec_backend.fs(path).invalidate_cache()


def exists_now(path: epath.Path) -> bool:
    """`path.exists()`, for what another process may just have created."""
    refresh(path)
    return path.exists()


def names_in(folder: epath.Path) -> list[str]:
    """The names of the files and folders now in `folder`, if it exists."""
    refresh(folder)
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_under(folder: epath.Path) -> list[str]:
    """The files now under `folder` at any depth, relative to it."""
    files = []
    for name in names_in(folder):
        if (folder / name).is_dir():
            files += [f"{name}/{inner}" for inner in files_under(folder / name)]
        else:
            files.append(name)
    return files


def check_can_create(folder: epath.Path) -> None:
    """Raises if it is already clear that nothing can be written in `folder`."""
    if in_bucket(folder):
        nearest = folder
        bucket = _BUCKET + os.fspath(folder).removeprefix(_BUCKET).split("/")[0]
        with contextlib.suppress(OSError):  # An account may have access to the folder alone.
            if not epath.Path(bucket).exists():
                raise CheckpointError(
                    f"The bucket {bucket} does not exist, or this account has no access. Check its "
                    "name and your credentials."
                )
    else:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() and nearest.exists():
        raise CheckpointError(f"{nearest} is a file. A checkpoint needs a folder of its own.")
    if not in_bucket(folder) and not os.access(nearest, os.W_OK):
        raise CheckpointError(f"{nearest} is read-only. Choose a folder that you can write to.")


def remove_if_empty(folder: epath.Path) -> None:
    """Removes an empty folder. Most buckets have no folders, only names with slashes."""
    with contextlib.suppress(OSError):
        if not in_bucket(folder):
            os.rmdir(folder)
        elif folder.is_dir() and not names_in(folder):
            folder.rmtree()


def sync(path: epath.Path) -> None:
    """Flushes a file or a folder's entries to the disk, so that they survive a loss of power."""
    if _has_descriptors(path):
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[bool]:
    """Waits for the others that save to `folder`. Yields False where there are no locks.

    The system frees the lock of a killed process.
    """
    if not _has_descriptors(folder):
        yield False
        return
    import fcntl

    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:  # Some network file systems have no locks.
            is_held = False
        else:
            is_held = True
        try:
            yield is_held
        finally:
            if is_held:  # Closing is not enough if a data loader has forked in the meantime.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _has_descriptors(path: epath.Path) -> bool:
    return sys.platform != "win32" and not in_bucket(path)  # Windows cannot open a folder.


@contextlib.contextmanager
def _descriptor(path: epath.Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
