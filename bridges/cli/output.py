"""Prints plain text. Nothing from a user's file is interpreted as markup or as a control code."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNWRAPPED = 1000  # In a pipe or a file a row stays on one line, for grep.


def printable(value: Any) -> str:
    """Converts `value` to text, and escapes its control characters, including line breaks."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(line: Any = "", style: str = "") -> None:
    """Prints one line."""
    # In a notebook, rich would make a separate block of HTML of each line.
    Console(force_jupyter=False).print(Text(printable(line), style), soft_wrap=True)


def print_error(message: str) -> None:
    """Prints a message on the standard error."""
    lines = "\n".join(printable(line) for line in message.split("\n"))
    Console(stderr=True).print(Text(lines), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints rows under headers. Long cells wrap, and none is cut short."""
    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    for line in console.render_lines(table, console.options.update_width(_UNWRAPPED), pad=False):
        print("".join(segment.text for segment in line).rstrip())


def print_json(document: Any) -> None:
    """Prints strict JSON, in ASCII."""
    print(json.dumps(document, indent=2, allow_nan=False))
