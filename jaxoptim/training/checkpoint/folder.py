"""A checkpoint's folder, which passes from one whole checkpoint to the next in a single rename.

    jaxoptim.json       the manifest, which names the folder of arrays that is in force
    arrays-7/           that folder
    draft-8.json        a save under way, or a killed one: it and arrays-8/ count for nothing

No portable call swaps two folders, but one replaces a file. So a save writes its arrays beside
the old ones, and then moves its draft over the manifest.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
from jax.experimental import multihost_utils

from jaxoptim.core.errors import ConfigError, MigrationError, listing

FORMAT = 1
MANIFEST = "jaxoptim.json"
_ARRAYS = re.compile(r"arrays-(\d+)")
_DRAFT = re.compile(r"draft-(\d+)\.json")
_BLOCK = 2**20

Directory: TypeAlias = str | os.PathLike[str]
Manifest: TypeAlias = dict[str, Any]


def as_folder(directory: Directory) -> Path:
    """`directory` as an absolute path, which Orbax needs."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise ConfigError(f"directory is {directory!r:.60}. Pass the path of a folder.")
    if "://" in os.fspath(directory):
        raise ConfigError(f"{directory} is a URL. Pass a folder on a local or mounted file system.")
    return Path(directory).expanduser().resolve()


def holds_checkpoint(folder: Path) -> bool:
    """Whether a save has ever finished in `folder`."""
    return (folder / MANIFEST).is_file()


def check_writable(folder: Path, overwrite: bool) -> None:
    """Raises if a save to `folder` would destroy what it may not."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise MigrationError(f"{folder} is a file. A checkpoint needs a folder of its own.")
    if holds_checkpoint(folder) and _numbered(folder, _ARRAYS):
        if not overwrite:
            raise MigrationError(
                f"{folder} already holds a checkpoint. Pass overwrite=True to replace it, or "
                "choose another folder."
            )
    elif strangers := _strangers(folder):
        raise MigrationError(
            f"{folder} is no jaxoptim checkpoint, and holds {listing(strangers)}. It is never "
            "replaced: choose a new or empty folder."
        )


def commit(
    folder: Path, manifest: Manifest, write_arrays: Callable[[Path], None], overwrite: bool
) -> None:
    """Makes `manifest`, and what `write_arrays` puts at its argument, the folder's checkpoint."""
    check_writable(folder, overwrite)
    created, leads = not folder.exists(), jax.process_index() == 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, writing=True) if leads else contextlib.nullcontext():
            check_writable(folder, overwrite)  # Another save may have held the lock.
            _replace(folder, manifest, write_arrays, leads)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        if created:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, MigrationError):
            raise
        raise MigrationError(
            f"Could not save to {folder}: {error!s:.300}. An earlier checkpoint there is still "
            "whole. Check the free space and the permissions, and save again."
        ) from error


def _replace(
    folder: Path, manifest: Manifest, write_arrays: Callable[[Path], None], leads: bool
) -> None:
    number = 1 + max([0, *_numbered(folder, _ARRAYS), *_numbered(folder, _DRAFT)])
    draft, arrays = folder / f"draft-{number}.json", folder / f"arrays-{number}"
    _meet("numbered")
    try:
        if leads:
            _discard_drafts(folder)  # What killed saves left may be what fills the disk.
            draft.touch()
        write_arrays(arrays)
        if leads:
            body = {**manifest, "arrays": arrays.name, "files": _seal(arrays)}
            text = json.dumps({"format": FORMAT, "crc32": _checksum(body), "checkpoint": body})
            draft.write_text(text, encoding="ascii")
            _sync(draft)
            _sync(folder)
            draft.replace(folder / MANIFEST)
            _sync(folder)
            for old in set(_numbered(folder, _ARRAYS)) - {number}:
                shutil.rmtree(folder / f"arrays-{old}", ignore_errors=True)
    finally:
        if leads:
            _discard_drafts(folder)
    _meet("committed")


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[tuple[Manifest, Path]]:
    """The manifest and the folder of arrays, both verified. Meanwhile, saves to `folder` wait."""
    if not folder.is_dir():
        raise MigrationError(
            f"There is no folder {folder}. Pass one that jaxoptim.save wrote; bridges.load reads "
            "torch's files."
        )
    with _locked(folder, writing=False):
        manifest = _read_manifest(folder)
        arrays = folder / manifest["arrays"]
        if jax.process_index() == 0:
            found = _files(arrays)
            for name, fingerprint in manifest["files"].items():
                if name not in found:
                    raise damaged(folder, f"{arrays.name}/{name} is missing")
                if _fingerprint(found[name]) != fingerprint:
                    raise damaged(folder, f"{arrays.name}/{name} has changed since it was saved")
        yield manifest, arrays


def damaged(folder: Path, cause: str) -> MigrationError:
    """The error for a checkpoint that is not as it was saved."""
    return MigrationError(f"The checkpoint in {folder} is damaged: {cause}. Use another copy.")


def _read_manifest(folder: Path) -> Manifest:
    if not holds_checkpoint(folder):
        inside = sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}"))
        way_out = "Pass a folder that jaxoptim.save wrote; bridges.load reads torch's files."
        if inside:
            way_out = f"There are checkpoints in its folders {listing(inside)}."
        elif _numbered(folder, _DRAFT):
            way_out = "The first save to it never finished."
        raise MigrationError(f"{folder} is no jaxoptim checkpoint: it lacks {MANIFEST}. {way_out}")
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        if document["format"] == FORMAT:
            manifest = document["checkpoint"]
            if _checksum(manifest) != document["crc32"] or not _ARRAYS.fullmatch(
                manifest["arrays"]
            ):
                raise ValueError("it has changed since it was saved")
            return manifest | {"files": {**manifest["files"]}}
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be used ({error!s:.100})") from None
    raise MigrationError(
        f"The checkpoint in {folder} has format {document['format']!r:.40}, but this jaxoptim "
        f"reads format {FORMAT}. Upgrade jaxoptim."
    )


def _numbered(folder: Path, pattern: re.Pattern[str]) -> list[int]:
    return [int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name))]


def _drafted(folder: Path) -> list[Path]:
    """What unfinished saves wrote. The drafts come last, as they tell that the rest is ours."""
    numbers = _numbered(folder, _DRAFT)
    globs = ["arrays-*.orbax-checkpoint-tmp*", *(f"arrays-{number}" for number in numbers)]
    globs += [f"draft-{number}.json" for number in numbers]
    return [path for glob in globs for path in folder.glob(glob)]


def _strangers(folder: Path) -> list[str]:
    return sorted(path.name for path in set(folder.iterdir()) - set(_drafted(folder)))


def _discard_drafts(folder: Path) -> None:
    with contextlib.suppress(OSError):  # The draft then stays, and the next save tries again.
        for path in _drafted(folder):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _files(arrays: Path) -> dict[str, Path]:
    paths = sorted(path for path in arrays.rglob("*") if path.is_file())
    return {path.relative_to(arrays).as_posix(): path for path in paths}


def _seal(arrays: Path) -> dict[str, list[int]]:
    """Forces `arrays` to the disk, and gives each file's fingerprint. Orbax checksums no data."""
    for path in (*arrays.rglob("*"), arrays):
        _sync(path)
    return {name: _fingerprint(path) for name, path in _files(arrays).items()}


def _fingerprint(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
        return [file.tell(), crc]


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


@contextlib.contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    if sys.platform != "win32":  # Windows neither opens a folder nor syncs a file that it reads.
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path, writing: bool) -> Iterator[None]:
    """Waits for the others that use `folder`. The system frees the lock of a killed process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _descriptor(folder) as descriptor:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield


def _meet(point: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"jaxoptim.save: {point}")
