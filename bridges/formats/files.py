"""The files of a checkpoint, each read at most once."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from bridges.description.notes import Question
from bridges.readers.distributed import is_distributed, read_distributed
from bridges.readers.files import read_file
from bridges.readers.limits import AnyPath, FileError, reading
from bridges.readers.paths import as_path
from bridges.readers.torch_files import Document
from jaxoptim.core.errors import JaxoptimError, MigrationError, listing
from jaxoptim.training.checkpoint.folder import holds_checkpoint

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors", ".index.json")
_NOT_STATE = re.compile(r"rng_state|random_states|training_args|sampler|.*-\d+-of-\d+\.|\.")


@dataclasses.dataclass(frozen=True)
class Files:
    """What the user passed as a checkpoint: files, folders or both."""

    paths: Sequence[AnyPath]

    @classmethod
    def at(cls, path: Paths) -> "Files":
        """Returns the files at one path or at several."""
        paths = [path] if isinstance(path, str | os.PathLike) else path
        is_list = isinstance(paths, Sequence) and not isinstance(path, Mapping)
        if not (is_list and paths and all(isinstance(p, str | os.PathLike) for p in paths)):
            raise MigrationError(
                f"The checkpoint is given as {path!r:.60}. Pass a file, a folder or a list of "
                "files. bridges.from_torch takes live objects."
            )
        return cls([as_path(each) for each in paths])

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Adds the checkpoint's path to each error that does not name its file."""
        try:
            yield
        except FileError:
            raise
        except JaxoptimError as error:
            asked = error if isinstance(error, Question) else Question(str(error))
            located = Question(f"{self}: {asked.text}".strip(), asked.remedy, **asked.values)
            raise located.with_traceback(error.__traceback__) from None

    def folder_with(self, *names: str) -> AnyPath | None:
        """Returns the first folder that contains a file with one of these names."""
        folders = (path for path in self.paths if path.is_dir())
        return next((f for f in folders if any((f / name).exists() for name in names)), None)

    @functools.cached_property
    def documents(self) -> dict[AnyPath, Document]:
        """The content of each file, and of each distributed checkpoint. Tensors stay on disk."""
        files = dict.fromkeys(file for path in self.paths for file in _members(path))
        return {file: (read_distributed if file.is_dir() else read_file)(file) for file in files}


def _members(path: AnyPath) -> list[AnyPath]:
    if not path.is_dir():
        return [path]
    with reading(path):
        entries = sorted(path.iterdir(), key=str)
    files = [
        entry
        for entry in entries
        if not _NOT_STATE.match(entry.name)
        and (is_distributed(entry) if entry.is_dir() else entry.name.endswith(_SUFFIXES))
    ]
    if is_distributed(path):  # Loops save the unsharded parts in a file next to the shards.
        return [path, *(file for file in files if not file.is_dir())]
    if any(file.name.startswith("model.safetensors") for file in files):
        files = [file for file in files if not file.name.startswith("pytorch_model.bin")]
    series = [entry.name for entry in entries if re.fullmatch(r"checkpoint[-_]\d+", entry.name)]
    if not series and len({re.sub(r"\d+", "0", file.name) for file in files}) < len(files):
        series = [file.name for file in files]
    if series:
        raise MigrationError(
            f"It holds a series of checkpoints: {listing(series)}. Pass one, or a list of the "
            "files of one."
        )
    if not files and holds_checkpoint(path):
        raise MigrationError("It is jaxoptim's own checkpoint. jaxoptim.restore opens it.")
    if not files:
        raise MigrationError(
            f"It holds no checkpoint: nothing in it ends in {', '.join(_SUFFIXES)}. Pass the file, "
            "or the folder, that training wrote."
        )
    return files
