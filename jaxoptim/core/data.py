"""Frozen dataclasses that go to JSON and back."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import Checked

_TYPE = "@type"
_INFINITIES = {"inf": math.inf, "-inf": -math.inf}
_CLASSES: dict[str, type["Data"]] = {}


@dataclasses.dataclass(frozen=True)
class Data(Checked):
    """Plain data. `class Foo(Data, kind="foo")` is stored under that kind, which never changes."""

    kind: ClassVar[str | None] = None

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind
        if kind is not None:
            _CLASSES[kind] = cls


def encode(value: Any) -> Any:
    """`value` as the dicts, lists and scalars that strict JSON holds."""
    if isinstance(value, Data) and value.kind is not None:
        fields = {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {_TYPE: value.kind, **fields}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return {_TYPE: str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(
        f"{value!r:.80} is not plain data, so it cannot be stored. Use a schedule from "
        "jaxoptim.schedules (tabulate() turns any function into one), and globs for masks."
    )


def decode(value: Any) -> Any:
    """The inverse of `encode`. It builds nothing but subclasses of `Data`."""
    if isinstance(value, list):
        return tuple(decode(item) for item in value)
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item) for key, item in value.items() if key != _TYPE}
    if _TYPE not in value:
        return fields
    kind = str(value[_TYPE])
    if kind in _INFINITIES:
        return _INFINITIES[kind]
    if kind not in _CLASSES:
        raise ConfigError(f"Unknown {_TYPE} {kind!r}. {suggestion(kind, _CLASSES)}")
    signature = inspect.signature(_CLASSES[kind])
    try:
        signature.bind(**fields)
    except TypeError as error:
        raise ConfigError(
            f"Bad {kind!r}: {error}. Its keys are {', '.join(signature.parameters)}."
        ) from None
    return _CLASSES[kind](**fields)
