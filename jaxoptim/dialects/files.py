"""Config files as people write them, read into plain dicts and lists. No code in them is run."""

import argparse
import dataclasses
import json
import os
import pathlib
import types
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import json5
import yaml

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.schema import KeyPath, error_at

MAX_BYTES = 2**20
MAX_JSON5_BYTES = 2**18
"""For JSON that strict parsers refuse. Its parser is a few hundred times slower than theirs."""
MAX_DEPTH = 50
MAX_VALUES = 200_000
"""Keys, scalars and collections, with each alias counted as all that it stands for."""

ConfigLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | argparse.Namespace

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_TOO_DEEP = f"The config nests more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
_TOO_MANY = (
    f"The config holds more than {MAX_VALUES:,} values once its aliases are expanded. "
    "Pass only its optimizer section."
)


def load_config(config: ConfigLike) -> dict[str, Any]:
    """A YAML or JSON file, a mapping or a Namespace as plain dicts and lists, copied."""
    if isinstance(config, (Mapping, *_NAMESPACES)):
        return _Copier().copy(config)
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"A config is a path, a mapping or a Namespace, not {config!r:.80}.")
    path = pathlib.Path(config)
    try:
        document = _Copier().copy(_parse(_text(path), path.suffix.lower()))
        if not isinstance(document, dict):
            found = "nothing" if document is None else f"{document!r:.60}"
            raise ConfigError(f"A config is a mapping of keys to values, but this holds {found}.")
    except ConfigError as error:
        raise ConfigError(f"{path!s:.300}: {error}") from None
    return document


def _text(path: pathlib.Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{cause}. Give the path of a YAML or JSON file.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"The file is larger than {MAX_BYTES:,} bytes. Pass only its optimizer section."
        )
    # A stray byte in a comment does no harm. `_Copier` refuses one that lands in the data.
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff")
    if "\0" in text.rstrip("\0"):
        raise ConfigError("This is a binary file. A config is YAML or JSON text.")
    text = text.rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\xa0", " ")  # Pasted from a web page, it would join the key beside it.


def _parse(text: str, suffix: str) -> Any:
    if not text.lstrip().startswith(("{", "[", "//", "/*")):
        return _parse_yaml(text)
    try:
        return _parse_json(text)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        if suffix.startswith(".json"):
            cause = str(error).replace("<string>:", "line ").rstrip(".")
            raise ConfigError(f"This is not valid JSON: {cause}.") from None
    return _parse_yaml(text)  # Its flow style also starts with a brace.


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """A JSON object whose keys may still repeat."""

    pairs: list[tuple[str, Any]]


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        if len(text) > MAX_JSON5_BYTES:
            limit = f"Trailing commas and comments are read up to {MAX_JSON5_BYTES:,} bytes"
            raise ValueError(f"{error}. {limit}") from None
    return json5.loads(text, object_pairs_hook=lambda pairs: _Pairs(list(pairs)))


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML's plain types, and the tuples that `yaml.dump` writes."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", yaml.SafeLoader.construct_yaml_seq)


def _parse_yaml(text: str) -> Any:
    try:
        _measure(text)
        roots = [root for root in yaml.compose_all(text, _Loader) if root.value != ""]
        if len(roots) > 1:
            raise ConfigError(
                f"A second YAML document starts at line {roots[1].start_mark.line + 1}. "
                "Keep one config in a file."
            )
        if not roots:
            return None
        _refuse_repeated_keys(roots[0], ())
        return _Loader("").construct_document(roots[0])
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe(error, text)) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML lets these escape from scalars such as `2024-13-45` or `!!bool maybe`.
        raise ConfigError(f"This is not valid YAML: {' '.join(str(error).split()):.200}.") from None


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    line, column = (mark.line, mark.column) if (mark := error.problem_mark) else (0, 0)
    problem = f"{error.problem} {error.context or ''}".strip()
    if "nesting depth" in problem:  # libyaml's own limit, met while it looks ahead.
        return _TOO_DEEP
    written = "".join(text.split("\n")[line : line + 1])
    if "constructor for the tag" in problem:
        problem += ". Tags could run code, so write the plain value"
    elif "\t" in written:
        problem += ". Indent with spaces, not tabs"
    place = f"line {line + 1}, column {column + 1}, in {written.strip()[:60]!r}"
    return f"This is not valid YAML: {place}: {problem}."


def _measure(text: str) -> None:
    """Checks the limits on the stream of events, before anything is built or expanded."""
    anchored: dict[str | None, tuple[int, int]] = {}  # The values in each, and its height.
    unclosed: list[tuple[str | None, int]] = []  # Its anchor, and the values before it.
    heights, values = [0], 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            anchored[event.anchor] = 0, MAX_DEPTH + 1  # An alias from within would be a cycle.
            heights.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), height = unclosed.pop(), heights.pop() + 1
            anchored[anchor] = values - before, height
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchored.get(event.anchor, (1, 0))
            heights[-1] = max(heights[-1], height)
            values += size
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if len(unclosed) + heights[-1] > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        if values > MAX_VALUES:
            raise ConfigError(_TOO_MANY)


def _refuse_repeated_keys(node: yaml.Node, path: KeyPath) -> None:
    """A key may override one that a merge brings in, but not one beside it."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _refuse_repeated_keys(item, (*path, index))
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = key.value if isinstance(key.value, str) else "?", key.start_mark.line + 1
            if name in lines and name not in ("<<", "?"):
                complaint = f"is given twice, on lines {lines[name]} and {line}. Keep one"
                raise error_at((*path, name), complaint)
            lines[name] = line
            _refuse_repeated_keys(value, (*path, name))


class _Copier:
    """Copies nested containers as dicts and lists, within the limits."""

    def __init__(self) -> None:
        self._values = 0

    def copy(self, value: Any, path: KeyPath = ()) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(_TOO_MANY)
        if len(path) > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        if isinstance(value, _NAMESPACES):
            value = vars(value)
        if isinstance(value, _Pairs | Mapping):
            copied = {}
            for key, item in value.pairs if isinstance(value, _Pairs) else value.items():
                if key in copied:
                    raise error_at((*path, key), "is given twice. Keep one")
                copied[self._scalar(key, path)] = self.copy(item, (*path, key))
            return copied
        # A named tuple, such as an optax transformation, is an object rather than a list.
        if isinstance(value, Sequence) and not (
            isinstance(value, str | bytes) or hasattr(value, "_fields")
        ):
            return [self.copy(item, (*path, index)) for index, item in enumerate(value)]
        return self._scalar(value, path)

    def _scalar(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, str) and "\ufffd" in value[:1000]:
            raise error_at(path, f"holds {value!r:.80}, which is not UTF-8. Save the file as UTF-8")
        if isinstance(value, int) and value.bit_length() > 1000:
            raise error_at(path, "is a number beyond any float. Mend it")
        return value
