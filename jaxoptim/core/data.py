"""Frozen dataclasses that can be written as JSON and read back."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import Checked

_TYPE = "@type"
_INFINITIES = {"inf": math.inf, "-inf": -math.inf}
_ARRAY = "array"
_LONGEST_LIST = 1000
_CLASSES: dict[str, type["Data"]] = {}


@dataclasses.dataclass(frozen=True)
class Data(Checked):
    """Plain data. `class Foo(Data, kind="foo")` is stored under that kind, which never changes."""

    kind: ClassVar[str | None] = None

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind
        if kind is not None:
            _CLASSES[kind] = cls


class Floats(tuple[float, ...]):
    """A tuple of finite floats that may be long. A checkpoint stores a long one as an array."""

    @functools.cached_property
    def array(self) -> np.ndarray[Any, Any]:
        """The same numbers in float64."""
        return np.array(self, np.float64)


def encode(value: Any, arrays: list[Floats] | None = None) -> Any:
    """`value` as the dicts, lists and scalars of strict JSON.

    If `arrays` is given, each long `Floats` is added to it once, and the result has only its index.
    """
    if isinstance(value, Data) and value.kind is not None:
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return {_TYPE: value.kind, **encode(fields, arrays)}
    if isinstance(value, Mapping):
        return {key: encode(item, arrays) for key, item in value.items()}
    if isinstance(value, Floats):
        if arrays is None or len(value) <= _LONGEST_LIST:
            return list(value)
        if value not in arrays:
            arrays.append(value)
        return {_TYPE: _ARRAY, "index": arrays.index(value)}
    if isinstance(value, tuple | list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return {_TYPE: str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(
        f"{value!r:.80} is not plain data, so it cannot be stored. Use a schedule from "
        "jaxoptim.schedules (tabulate() turns any function into one), and globs for masks."
    )


def decode(value: Any, arrays: Sequence[Floats] = ()) -> Any:
    """The inverse of `encode`. The only classes that it builds are subclasses of `Data`."""
    if isinstance(value, list):
        return tuple(decode(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item, arrays) for key, item in value.items() if key != _TYPE}
    if _TYPE not in value:
        return fields
    kind = str(value[_TYPE])
    if kind in _INFINITIES:
        return _INFINITIES[kind]
    if kind == _ARRAY:
        if fields.get("index") not in range(len(arrays)):
            raise ConfigError(
                "A table's values are missing, because a checkpoint stores them as an array. To "
                "get the whole recipe, use jaxoptim.restore(directory).recipe.to_json()."
            )
        return arrays[fields["index"]]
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
