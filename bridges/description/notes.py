"""The bridge's notes and questions for the user, as data.

A message has two parts. Its `text` states the facts, and may quote the user's own names. Its
`remedy` is a literal template whose fields are arguments of `load` or `from_torch`. So Python can
show `step=20` where the command line shows `--step 20`:

    Question(f"{path} counts no steps.", "If it made 20 updates, pass {step}.", step=20)
"""

import enum
import string
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from jaxoptim.core.errors import MigrationError, MigrationWarning

ArgumentFormat: TypeAlias = Callable[..., str]
"""Formats an argument's name, and its suggested value if it has one, as the user types them."""


def as_keyword(argument: str, *value: Any) -> str:
    """Formats an argument as a Python keyword."""
    return f"{argument}={value[0]!r}" if value else f"{argument}="


class Message:
    """Facts and a remedy. `values` has suggested values for the arguments in the remedy."""

    def __init__(self, text: str, remedy: str = "", **values: Any) -> None:
        self.text, self.remedy, self.values = text, remedy, values

    def __str__(self) -> str:
        return self.formatted(as_keyword)

    @property
    def arguments(self) -> list[str]:
        """The arguments that the remedy names."""
        return [field for _, field, _, _ in string.Formatter().parse(self.remedy) if field]

    def formatted(self, format_argument: ArgumentFormat) -> str:
        """Returns the whole message, with its arguments formatted by `format_argument`."""
        typed = {
            name: format_argument(name, self.values[name])
            if name in self.values
            else format_argument(name)
            for name in self.arguments
        }
        return f"{self.text} {self.remedy.format_map(typed)}".strip()


class Level(enum.IntEnum):
    """How important a note is. Notes are shown in this order."""

    WARNING = 0
    """The input suggests that the loss will differ from torch's.

    It is also a `MigrationWarning`.
    """
    ASSUMPTION = 1
    """The bridge had to assume something. If that is wrong, the loss will differ from torch's."""
    INFO = 2


class Note(Message):
    """A message about something that was inferred, assumed or not carried over."""

    def __init__(
        self, text: str, remedy: str = "", level: Level = Level.INFO, **values: Any
    ) -> None:
        super().__init__(text, remedy, **values)
        self.level = level


class Question(Message, MigrationError):
    """An error that the user can fix by passing an argument."""

    def __init__(self, text: str, remedy: str = "", **values: Any) -> None:
        Message.__init__(self, text, remedy, **values)
        MigrationError.__init__(self, str(self))


def in_order(notes: Iterable[Note]) -> list[Note]:
    """Returns the notes without duplicates, the most important first."""
    return sorted({str(note): note for note in notes}.values(), key=lambda note: note.level)


def as_sentences(
    notes: Iterable[Note], format_argument: ArgumentFormat = as_keyword
) -> tuple[str, ...]:
    """Formats the notes for `Run.notes`. Those that can affect the loss start with "Warning:"."""
    return tuple(
        ("" if note.level is Level.INFO else "Warning: ") + note.formatted(format_argument)
        for note in in_order(notes)
    )


def warn_about(notes: Iterable[Note]) -> None:
    """Issues a `MigrationWarning` for each warning, at the line that called the public function."""
    for note in in_order(notes):
        if note.level is Level.WARNING:
            warnings.warn(str(note), MigrationWarning, stacklevel=3)
