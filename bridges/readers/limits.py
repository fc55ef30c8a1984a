"""Limits on the sizes that a file may declare. Real checkpoints stay far below them."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath

from jaxoptim.core.errors import MigrationError

AnyPath: TypeAlias = Path | epath.Path

NESTING = 100
"""The maximum nesting depth of dicts, lists and tuples."""
ITEMS = 20_000_000
"""The maximum number of entries in all containers. A shared container counts each time."""
JSON_BYTES = 2**28
_GROWTH, _ALLOWANCE = 16, 2**28


class FileError(MigrationError):
    """An error whose message already names its file."""


class UnreadableError(Exception):
    """A file cannot be read. The message completes a sentence that starts with the file's name."""


class DamageError(Exception):
    """Some bytes failed a check. The message says which."""


@contextlib.contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Converts any exception from reading a file to an error that names the file."""
    try:
        yield
    except MigrationError:
        raise
    except UnreadableError as error:
        raise FileError(f"{path} {error}") from None
    except FileNotFoundError:
        raise FileError(f"{path} does not exist. Check the path, or copy it again.") from None
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (DamageError, json.JSONDecodeError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(
            f"{path} is truncated or damaged ({error!s:.200}). Copy or save it again."
        ) from error
    except Exception as error:
        raise FileError(
            f"{path} cannot be understood ({error!r:.200}). If the program that wrote it can open "
            "it, save only state dicts of tensors and plain values. If not, copy it again."
        ) from error


def is_plausible(declared: int, held: int) -> bool:
    """Whether `held` bytes on disk may expand to `declared` bytes."""
    return declared <= _GROWTH * held + _ALLOWANCE


def check_declared(declared: int, held: int) -> None:
    """Raises if `held` bytes on disk declare far more data than they can contain."""
    if not is_plausible(declared, held):
        raise UnreadableError(
            f"declares {declared:,} bytes of data but holds {held:,}. The limit is {_GROWTH} times "
            f"its size plus {_ALLOWANCE >> 20} MiB. Save it again, with contiguous tensors."
        )


def size_of(path: AnyPath) -> int:
    """Returns the size of a file. Raises if it is empty or not a regular file."""
    status: Any = path.stat()
    if not path.is_file():
        raise UnreadableError("is not a regular file. Pass the checkpoint itself.")
    size: int = status.length if isinstance(path, epath.Path) else status.st_size
    if size == 0:
        raise UnreadableError(
            "is empty, so saving or copying it did not finish. Use another checkpoint."
        )
    return size


def read_json(path: AnyPath) -> dict[str, Any]:
    """Reads the JSON object in a file."""
    with reading(path):
        if size_of(path) > JSON_BYTES:
            raise UnreadableError(f"is over the limit of {JSON_BYTES >> 20} MiB for JSON.")
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict):
            raise UnreadableError("holds no JSON object. Use the file that training wrote.")
        return document


def member(folder: AnyPath, name: str) -> AnyPath:
    """Returns the path of a file that an index names. It must be inside the index's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UnreadableError(f"names the file {name!r}, which is outside its folder.")
    return folder / name
