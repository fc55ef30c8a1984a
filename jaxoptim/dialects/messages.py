"""Errors and warnings that name the path of a key in a config."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import FieldError

KeyPath: TypeAlias = tuple[str | int, ...]


class UnusedKeyWarning(UserWarning):
    """A config has a key that jaxoptim does not apply."""


def spell(path: Iterable[str | int]) -> str:
    """A key's path as people write it: `optimizer.learning_rate[1].scheduler`."""
    parts = (f"[{key}]" if isinstance(key, int) else f".{key!s:.80}" for key in path)
    return "".join(parts).removeprefix(".") or "The config"


def error_at(path: KeyPath, complaint: str) -> ConfigError:
    """An error for a key. `complaint` follows the path, as in "should be above 0, but is -1"."""
    return ConfigError(f"{spell(path)} {complaint}{'' if complaint[-1] in '.?' else '.'}")


@contextlib.contextmanager
def located(*path: str | int) -> Iterator[None]:
    """Adds a path to the errors of optimizers, schedules and groups built from that section."""
    try:
        yield
    except FieldError as error:
        raise error_at((*path, error.field), error.complaint) from None
    except ConfigError as error:
        if not path or str(error).startswith(spell(path)):
            raise
        raise ConfigError(f"{spell(path)}: {error}") from None


def warn_unused(path: KeyPath, known: Iterable[str] = ()) -> None:
    """Warns about a key that its source also ignores, and suggests a similar one from `known`."""
    near = suggestion(str(path[-1]), known)
    warn(f"{spell(path)} is not used.{f' {near}' if near.startswith('Did') else ''}")


def warn_differs(path: KeyPath, consequence: str) -> str:
    """Warns about a key that changes training but is not applied. Returns it as a quirk."""
    message = f"{spell(path)} is not applied: {consequence.removesuffix('.')}."
    warn(message)
    return f"Differs: {message}"


def warn(message: str) -> None:
    """Issues an `UnusedKeyWarning` that points at the user's call."""
    warnings.warn(message, UnusedKeyWarning, stacklevel=_first_foreign_frame())


def _first_foreign_frame() -> int:
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level
