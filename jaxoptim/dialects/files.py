"""Reads config files into plain dicts and lists, without running any code from them."""

import argparse
import dataclasses
import io
import json
import os
import pathlib
import tomllib
import types
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import json5
import pydantic

from jaxoptim.core.errors import ConfigError, JaxoptimError
from jaxoptim.dialects.limits import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_JSON5_BYTES,
    MAX_REPEATED,
    TOO_DEEP,
    TOO_MANY,
)
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.pickled import ZIP_MAGIC, read_attributes
from jaxoptim.dialects.repeated_keys import RepeatedKeys
from jaxoptim.dialects.yaml_text import parse_yaml


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


ConfigLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | argparse.Namespace | _Dataclass
_T = TypeVar("_T")


def load_config(config: ConfigLike) -> dict[str, Any]:
    """Copies a YAML, JSON or TOML file, a mapping or a Namespace into plain dicts and lists."""
    return read_with(lambda document: document, config)


def read_with(translate: Callable[[dict[str, Any]], _T], config: ConfigLike) -> _T:
    """Loads a config and calls `translate` on it. Errors name the file.

    A repeated key is an error only if its values give different results.
    """
    if dataclasses.is_dataclass(config) and not isinstance(config, type | Mapping):
        config = {f.name: getattr(config, f.name, None) for f in dataclasses.fields(config)}
    if isinstance(config, Mapping) or _has_fields(config):
        return translate(_Copier(RepeatedKeys()).copy(config))
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"A config is a path, a mapping or a Namespace, not {config!r:.80}.")
    path, repeated = pathlib.Path(config), RepeatedKeys()
    try:
        data = _read(path)
        document = _parse(data, path.suffix.lower(), repeated)

        def changes_result(first: Container[KeyPath]) -> bool:
            other = _parse(data, path.suffix.lower(), RepeatedKeys(first))
            return _outcome(translate, other) != _outcome(translate, document)

        if repeated.found and changes_result(repeated.found):
            culprits = (key for key in repeated.found if changes_result([key]))
            raise repeated.error(next(culprits, next(iter(repeated.found))))
        return translate(document)
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(config)!s:.300}: {error}") from None


def _outcome(translate: Callable[[dict[str, Any]], Any], document: dict[str, Any]) -> str:
    """The result or the error as text. `==` would ignore some fields of a recipe."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return repr(translate(document))
        except JaxoptimError as error:
            return str(error)


def _read(path: pathlib.Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{cause}. Give the path of a YAML, JSON or TOML file.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"The file is larger than {MAX_BYTES:,} bytes. Pass only its optimizer section."
        )
    return data


def _parse(data: bytes, suffix: str, repeated: RepeatedKeys) -> dict[str, Any]:
    if data.startswith(ZIP_MAGIC):
        return dict(_Copier(repeated).copy(read_attributes(data)))
    # Given bytes, PyYAML would refuse UTF-32, UTF-16 without a BOM and a Latin-1 comment. It would
    # also read a no-break space as part of a key.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\xa0", " ")
    has_stray_bytes = "\ufffd" in text and "\ufffd".encode() not in data
    errors = []
    for parser in _parsers(text, suffix):
        try:
            document = _Copier(repeated, has_stray_bytes).copy(parser(text, repeated))
        except RecursionError:
            raise ConfigError(TOO_DEEP) from None
        except ConfigError as error:
            errors.append(error)
            continue
        if document and isinstance(document, dict):
            return document
        found = f"{document!r:.60}" if document else "nothing"
        errors.append(
            ConfigError(f"A config is a mapping of keys to values, but this holds {found}.")
        )
    raise errors[0]


def _parsers(text: str, suffix: str) -> list[Callable[[str, RepeatedKeys], Any]]:
    """The parsers to try. If all fail, the error of the first one is shown."""
    start = text.lstrip()[:2]
    if start in ("//", "/*") or (start[:1] in ("{", "[") and suffix.startswith(".json")):
        return [_parse_json]
    if start[:1] == "{":  # YAML's flow style also starts with a brace.
        return [_parse_json, parse_yaml]
    return [_parse_toml, parse_yaml] if suffix == ".toml" else [parse_yaml, _parse_toml]


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """A JSON object whose keys may still repeat."""

    pairs: Sequence[tuple[str, Any]]


def _parse_json(text: str, _: RepeatedKeys) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Pairs)
    except ValueError as error:
        if len(text) > MAX_JSON5_BYTES:
            limit = f"Trailing commas and comments are read only up to {MAX_JSON5_BYTES:,} bytes"
            raise ConfigError(f"This is not valid JSON: {error}. {limit}.") from None
    try:
        return json5.loads(text, object_pairs_hook=lambda pairs: _Pairs(list(pairs)))
    except ValueError as error:
        cause = str(error).replace("<string>:", "line ").rstrip(".")
        raise ConfigError(f"This is not valid JSON: {cause}.") from None


def _parse_toml(text: str, _: RepeatedKeys) -> Any:
    try:
        return tomllib.loads(io.StringIO(text, newline=None).read())  # tomllib refuses a lone CR.
    except ValueError as error:
        raise ConfigError(f"This is not valid TOML: {error}.") from None


def _has_fields(value: Any) -> bool:
    """Whether `value` is a Namespace or a pydantic model. recap uses pydantic version 1."""
    kinds = (argparse.Namespace, types.SimpleNamespace, pydantic.BaseModel)
    return isinstance(value, kinds) or hasattr(type(value), "__fields__")


class _Copier:
    """Copies nested containers into dicts and lists, and checks the size limits."""

    def __init__(self, repeated: RepeatedKeys, has_stray_bytes: bool = False) -> None:
        self._repeated, self._has_stray_bytes = repeated, has_stray_bytes
        self._seen: dict[int, Any] = {}
        self._values_seen_again = 0

    def copy(self, value: Any, path: KeyPath = ()) -> Any:
        if value is None or isinstance(value, str | bytes | int | float):
            return self._scalar(value, path)
        if _has_fields(value):
            value = vars(value)
        if isinstance(value, _Pairs):
            pairs = value.pairs
            value = dict(pairs[i] for i in self._repeated.kept([key for key, _ in pairs], path))
        # A named tuple, such as an optax transformation, is an object rather than a list.
        if not isinstance(value, Mapping | Sequence) or hasattr(value, "_fields"):
            return value
        self._check_limits(value, path)
        if isinstance(value, Mapping):
            return {self._scalar(k, path): self.copy(v, (*path, k)) for k, v in value.items()}
        return [self.copy(item, (*path, index)) for index, item in enumerate(value)]

    def _check_limits(self, container: Any, path: KeyPath) -> None:
        if id(container) in self._seen:
            self._values_seen_again += len(container)
        self._seen[id(container)] = container
        if self._values_seen_again > MAX_REPEATED:
            raise ConfigError(TOO_MANY)
        if len(path) >= MAX_DEPTH:
            raise ConfigError(TOO_DEEP)

    def _scalar(self, value: Any, path: KeyPath) -> Any:
        if self._has_stray_bytes and isinstance(value, str) and "\ufffd" in value:
            raise error_at(path, f"holds {value!r:.80}, which is not UTF-8. Save the file as UTF-8")
        if isinstance(value, int) and value.bit_length() > 1000:
            raise error_at(path, "is a number too large for any float. Correct it")
        return value
