"""Writes the manual's tables of optimizers, schedules and quirks from the code: `make tables`.

A page asks for a table with the two lines `<!-- make tables: KIND SOURCE -->` and `<!-- end -->`.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import jaxoptim
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES, Entry, Registry

PAGES = sorted(Path(__file__).resolve().parent.parent.glob("docs/*.md"))
MARKED = re.compile(r"(<!-- make tables: (\w+) (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
_CODE = re.compile(r"[\w.]+[_=][\w.*=]*(?<!\.)(\(.*?\))?")
_STATUSES = ("Kept", "Fixed", "Differs")


def with_fresh_tables(text: str) -> str:
    """The text of a page, with each marked table generated again."""

    def table(marked: re.Match[str]) -> str:
        marker, kind, source = marked.groups()
        heading, *rows = (f"| {' | '.join(row)} |" for row in _ROWS[kind](source))
        return "\n".join([marker, heading, "|---|---|", *rows, "\n"])

    return MARKED.sub(table, text)


def _entries(registry: Registry, public: ModuleType, source: str) -> Iterator[tuple[str, str]]:
    """One row for each factory. Several names can share a factory."""
    yield "Optimizer" if registry is OPTIMIZERS else "Schedule", "What it computes"
    exported = {inspect.unwrap(getattr(public, name)): name for name in public.__all__}
    by_factory: dict[object, list[Entry]] = {}
    for entry in sorted(registry, key=lambda entry: entry.name.lower()):
        if entry.source == source:
            by_factory.setdefault(entry.factory, []).append(entry)
    for factory, entries in by_factory.items():
        entry = entries[0]
        lines = [*_description(entry), f"Arguments: `{entry.signature()}`"]
        if fixed := ", ".join(f"{name}={value!r}" for name, value in entry.fixed.items()):
            lines.append(f"Only with these values: `{fixed}`")
        if factory in exported and (registry is OPTIMIZERS or source == "torch"):
            lines.append(f"Factory: `{public.__name__}.{exported[factory]}`")
        yield "<br>".join(f"`{each.name}`" for each in entries), "<br>".join(lines)


def _description(entry: Entry) -> Iterator[str]:
    """The lines of the factory's docstring: one for each paragraph and for each formula."""
    text = inspect.getdoc(entry.factory)
    if not text:
        raise ValueError(f"{entry.source}'s {entry.name} needs a docstring for its table.")
    for paragraph in _escaped(text).split("\n\n"):
        if paragraph.startswith(" "):
            yield from (re.sub(" {2,}", "&emsp;", line) for line in paragraph.splitlines())
        else:
            yield from (" ".join(item.split()) for item in re.split(r"\n(?=- )", paragraph))
    for theirs, ours in entry.spelling.items():
        if isinstance(ours, str) and ours != theirs and _is_symbol(ours, text):
            yield f"Here `{ours}` means the argument `{theirs}`."


def _is_symbol(name: str, text: str) -> bool:
    """Whether `text` uses `name` in code or in a formula, and not only as an English word."""
    return re.search(rf"(?<![a-z] )\b{name}\b|\b{name}[·/]", text) is not None


def _quirks(source: str) -> Iterator[tuple[str, str]]:
    yield "Status", "Quirk"
    module = vars(importlib.import_module(f"jaxoptim.dialects.{source}.quirks"))
    quirks = [text for name, text in module.items() if name.isupper() and isinstance(text, str)]
    rows = [quirk.split(": ", 1) for quirk in (*quirks, *module.get("MANUAL_ONLY", ()))]
    for status, text in sorted(rows, key=lambda row: _STATUSES.index(row[0])):
        # A recipe's sentences are plain text, so mark the words that look like code.
        yield status, _CODE.sub(r"`\g<0>`", text)


def _escaped(text: str) -> str:
    """`text`, in which `|` and `*` have no meaning in Markdown. Code in backticks is unchanged."""
    return re.sub(r"(`[^`]*`)|[|*]", lambda found: found[1] or f"\\{found[0]}", text)


_ROWS = {
    "optimizers": lambda source: _entries(OPTIMIZERS, jaxoptim, source),
    "schedules": lambda source: _entries(SCHEDULES, jaxoptim.schedules, source),
    "quirks": _quirks,
}

if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_fresh_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
