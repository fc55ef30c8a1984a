"""The errors that bad input raises, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class JaxoptimError(ValueError):
    """The base of all errors for bad input. The message gives the cause, location and remedy."""


class ConfigError(JaxoptimError):
    """An unknown name, a bad hyper-parameter or a malformed recipe."""


class TreeError(JaxoptimError):
    """Parameters, gradients, masks, patterns or state that do not fit each other."""


class MigrationError(JaxoptimError):
    """A run cannot be migrated exactly."""


class CheckpointError(MigrationError):
    """A jaxoptim checkpoint cannot be saved or restored."""


class MigrationWarning(UserWarning):
    """The loss of a migrated run may differ from the loss that it would have had in torch."""


def listing(names: Iterable[object], most: int = 6) -> str:
    """Quotes the first few of `names` and counts the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choices closest to `word`, or lists all if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower):
        return f"Did you mean {' or '.join(repr(by_lower[choice]) for choice in near)}?"
    return f"Choose from {listing(by_lower.values(), most=16)}." if by_lower else "There are none."
