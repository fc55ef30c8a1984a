"""Explains which extra to install when an optional package is missing."""

import contextlib
from collections.abc import Iterator

EXTRAS = {"torch": "torch", "torchax": "torchax", "matplotlib": "plot"}


class MissingExtraError(ModuleNotFoundError):
    """An optional package is not installed. The message says how to install it."""


@contextlib.contextmanager
def naming_extras(needer: str) -> Iterator[None]:
    """Turns a failed import of an optional package into an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in EXTRAS:
            raise
        message = f"{needer} needs {package}. Run: pip install 'jaxoptim[{EXTRAS[package]}]'"
        raise MissingExtraError(message, name=package) from None
