"""Matches the keys of a section to the arguments of an optimizer or a scheduler."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import FieldError
from jaxoptim.core.registry import Entry
from jaxoptim.dialects.messages import KeyPath, error_at, spell, warn_unused
from jaxoptim.dialects.schema import check_blank, parse, unquoted

Aliases: TypeAlias = Mapping[str, tuple[str | tuple[str, str], ...]]
"""Alternative keys for each argument. A pair of keys gives an argument that has two values."""


class Keys:
    """The keys of a section that have not been read yet. Look-ups ignore letter case."""

    def __init__(self, section: Any, at: KeyPath) -> None:
        self.at = at
        self._asked: list[str] = []
        self._left: dict[str, tuple[str, Any]] = {}
        for key, value in parse(dict[str, Any], {} if section is None else section, at).items():
            if key.lower() in self._left:
                other = self._left[key.lower()][0]
                raise error_at((*at, key), f"is given twice, also as {other!r}. Keep one")
            self._left[key.lower()] = key, value

    def __contains__(self, name: str) -> bool:
        return self._left.get(name.lower(), (name, None))[1] is not None

    def is_blank(self, name: str) -> bool:
        """Whether the key is there without a value."""
        return name.lower() in self._left and name not in self

    def take(self, name: str, schema: Any = Any) -> Any:
        """Removes a key and returns its value, or None if it is missing or blank."""
        self._asked.append(name)
        key, value = self._left.pop(name.lower(), (name, None))
        return value if value is None or schema is Any else parse(schema, value, (*self.at, key))

    def missing(self, name: str, why: str = "") -> ConfigError:
        """The error for a required key. It points to a misspelling of the key, if there is one."""
        if name.lower() in self._left:
            return error_at((*self.at, name), f"is empty{why}. Give it a value")
        near = suggestion(name, (key for key, _ in self._left.values()))
        remedy = f"{near[:-1].replace('Did you mean', 'Is')} meant for it?"
        complaint = f"is missing{why}. {remedy if near.startswith('Did') else 'Add it'}"
        return error_at((*self.at, name), complaint)

    def finish(self, strict: bool = False) -> None:
        """Warns about each key that was not read. With `strict`, raises for the first one."""
        for name, (key, _) in self._left.items():
            known = [asked for asked in self._asked if asked.lower() != name]
            if strict:
                raise error_at((*self.at, key), f"is an unknown key. {suggestion(key, known)}")
            warn_unused((*self.at, key), known)


class Arguments(NamedTuple):
    """The arguments that a section passes to `entry`, and the config key of each."""

    entry: Entry
    values: dict[str, Any]
    keys: dict[str, str]
    at: KeyPath

    def build(self) -> Any:
        """Calls the factory. An error has the path of the key as the user wrote it."""
        try:
            return self.entry.build(self.values)
        except FieldError as error:
            name, bracket, index = error.field.partition("[")
            key = self.keys.get(error.field) or self.keys.get(name, name) + bracket + index
            raise error_at((*self.at, key), error.complaint) from None
        except ConfigError as error:
            raise ConfigError(f"{spell(self.at)}: {error}") from None


def take_arguments(
    entry: Entry, keys: Keys, aliases: Aliases, but: tuple[str, ...] = ()
) -> Arguments:
    """Reads the keys that are arguments of `entry`, except those in `but`."""
    arguments = Arguments(entry, {}, {}, keys.at)
    names = [name for name in (*entry.spelling, *entry.fixed) if name not in but]
    for name in names:
        for alias in (name, *aliases.get(name, ())):
            parts = (alias,) if isinstance(alias, str) else alias
            if all(part in keys for part in parts):
                values = [_typed(entry, name, keys, part) for part in parts]
                if isinstance(alias, str):
                    arguments.values[name], arguments.keys[name] = values[0], alias
                else:
                    arguments.values[name] = values
                    arguments.keys.update({f"{name}[{i}]": part for i, part in enumerate(parts)})
                break
    for name in names:
        if name not in arguments.values:
            if _default(entry, name) is inspect.Parameter.empty:
                raise keys.missing(name, f", and {entry.name} needs it")
            if keys.is_blank(name):
                check_blank((*keys.at, name), _default(entry, name))
            keys.take(name)
    return arguments


def _default(entry: Entry, name: str) -> Any:
    return entry.fixed[name] if name in entry.fixed else entry.default(name)


def _typed(entry: Entry, name: str, keys: Keys, key: str) -> Any:
    default = _default(entry, name)
    if isinstance(default, str):
        return keys.take(key, str).strip().lower()
    return keys.take(key, bool) if isinstance(default, bool) else unquoted(keys.take(key))


def only_key(section: Any, at: KeyPath, example: str) -> tuple[str, Any]:
    """The name and the arguments in `{Name: {...}}`."""
    if not isinstance(section, Mapping) or len(section) != 1:
        found = list(section) if isinstance(section, Mapping) else section
        complaint = f"should be one name with its arguments, such as {{{example}: {{...}}}}"
        raise error_at(at, f"{complaint}, but is {found!r:.80}")
    return next((str(name), arguments) for name, arguments in section.items())
