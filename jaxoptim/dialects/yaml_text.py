"""Reads YAML as plain data. It checks the size limits before it expands any alias."""

from typing import Any

import yaml

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.limits import MAX_DEPTH, MAX_REPEATED, TOO_DEEP, TOO_MANY
from jaxoptim.dialects.messages import KeyPath
from jaxoptim.dialects.repeated_keys import RepeatedKeys


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML's plain types, and the tuples that `yaml.dump` writes."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", yaml.SafeLoader.construct_yaml_seq)


def parse_yaml(text: str, repeated: RepeatedKeys) -> Any:
    """The one document in `text`, or None if there is none."""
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
        _drop_repeats(roots[0], (), repeated)
        return _Loader("").construct_document(roots[0])
    except ConfigError:
        raise
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"This is a binary file, or text with a control character at position "
            f"{error.position}. A config is YAML, JSON or TOML text."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe(error, text)) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML raises these for scalars such as `2024-13-45` or `!!bool maybe`.
        raise ConfigError(f"This is not valid YAML: {' '.join(str(error).split()):.200}.") from None


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    line, column = (mark.line, mark.column) if (mark := error.problem_mark) else (0, 0)
    problem = f"{error.problem} {error.context or ''}".strip()
    if "nesting depth" in problem:  # libyaml's own limit, reached while it looks ahead.
        return TOO_DEEP
    written = "".join(text.splitlines()[line : line + 1])
    if "constructor for the tag" in problem:
        problem += ". Tags could run code, so write the plain value"
    elif "\t" in written:
        problem += ". Indent with spaces, not tabs"
    location = f"line {line + 1}, column {column + 1}, in {written.strip()[:60]!r}"
    return f"This is not valid YAML: {location}: {problem}."


def _measure(text: str) -> None:
    """Checks the limits on the stream of events, before anything is built or expanded."""
    anchored: dict[str | None, tuple[int, int]] = {}  # The values in each, and its height.
    unclosed: list[tuple[str | None, int]] = []  # Its anchor, and the values before it.
    heights, values, aliased = [0], 0, 0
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
            values, aliased = values + size, aliased + size
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if len(unclosed) + heights[-1] > MAX_DEPTH:
            raise ConfigError(TOO_DEEP)
        if aliased > MAX_REPEATED:
            raise ConfigError(TOO_MANY)


def _drop_repeats(node: yaml.Node, path: KeyPath, repeated: RepeatedKeys) -> None:
    """Resolves repeated keys. A second `<<` merge, or an override of a merged key, is allowed."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _drop_repeats(item, (*path, index), repeated)
    elif isinstance(node, yaml.MappingNode):
        keys = [key for key, _ in node.value]
        names = [k.value if isinstance(k.value, str) and k.value != "<<" else k for k in keys]
        kept = repeated.kept(names, path, [key.start_mark.line + 1 for key in keys])
        node.value = [node.value[position] for position in kept]
        for key, value in node.value:
            _drop_repeats(value, (*path, str(key.value)), repeated)
