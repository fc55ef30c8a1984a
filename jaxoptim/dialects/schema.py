"""The building blocks of the dialects' schemas, and `parse`, which checks a value against one.

class Warmup(Section):
    steps: Count
    unit: Annotated[str, one_of("batch", "epoch")] = "batch"

warmup = parse(Warmup, config["warmup"], at=("warmup",))
"""

import math
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from jaxoptim.core.errors import suggestion
from jaxoptim.dialects.messages import KeyPath, error_at, spell, warn

# Warning filters name this class by the path that it had in the first release.
from jaxoptim.dialects.messages import UnusedKeyWarning as UnusedKeyWarning

_T = TypeVar("_T")
_NEVER_BLANK = ("lr", "learning_rate", "optim", "optimizer")
_NUMERAL = re.compile(r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d+)?|\.?inf(inity)?|\.?nan)")


class Section(pydantic.BaseModel):
    """A mapping in a config. An unknown key raises an error that suggests a similar key."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    raise _UnknownKeyError(key, known)
        return data


class _UnknownKeyError(ValueError):
    def __init__(self, key: Any, known: list[str]) -> None:
        super().__init__(f"is an unknown key. {suggestion(str(key), known)}")
        self.key = key


def unquoted(value: Any) -> Any:
    """Converts quoted numbers, such as "3e-4", to numbers, also inside lists and mappings."""
    if isinstance(value, Mapping):
        return {key: unquoted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [unquoted(item) for item in value]
    if (
        isinstance(value, str)
        and len(value) < 100
        and _NUMERAL.fullmatch(text := value.strip().lower())
    ):
        text = text.replace("_", "").replace(".inf", "inf").replace(".nan", "nan")
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return value


def _as_number(value: Any) -> Any:
    number = value.item() if getattr(value, "size", None) == 1 else unquoted(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or number != number:
        raise ValueError("should be a number")
    return number


def _as_integer(value: Any) -> int:
    number = _as_number(value)
    if abs(number) == math.inf or number != int(number):
        raise ValueError("should be a whole number")
    if abs(number) >= 2**63:
        raise ValueError("should be less than 2⁶³")
    return int(number)


def real(allow_inf: bool = False, **bounds: Any) -> Any:
    """Metadata for a number that may be quoted: `Annotated[float, real(ge=0, lt=1)]`."""
    return _Combined(Field(allow_inf_nan=allow_inf, **bounds), BeforeValidator(_as_number))


def whole(**bounds: Any) -> Any:
    """Metadata for an integer that may be written `2e4` or quoted: `Annotated[int, whole()]`."""
    return _Combined(Field(**bounds), BeforeValidator(_as_integer))


class _Combined:
    """Metadata that combines several other pieces of metadata."""

    def __init__(self, *metadata: Any) -> None:
        self._metadata = metadata

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler.generate_schema(Annotated[(source, *self._metadata)])


def canonical(name: Any, choices: Iterable[str]) -> str:
    """The choice that equals `name`, ignoring case. Raises a `ValueError` for pydantic if none."""
    by_lower = {choice.lower(): choice for choice in choices}
    if not isinstance(name, str) or name.strip().lower() not in by_lower:
        near = suggestion(str(name)[:80], by_lower.values())
        raise ValueError(f"has the unknown name {name!r:.80}. {near}")
    return by_lower[name.strip().lower()]


def one_of(*choices: str) -> Any:
    """Metadata for one of `choices` in any letter case. The result has the case of `choices`."""
    return BeforeValidator(lambda name: canonical(name, choices))


Real: TypeAlias = Annotated[float, real()]
NonNegative: TypeAlias = Annotated[float, real(ge=0)]
Positive: TypeAlias = Annotated[float, real(gt=0)]
Fraction: TypeAlias = Annotated[float, real(ge=0, le=1)]
Beta: TypeAlias = Annotated[float, real(ge=0, lt=1)]
Integer: TypeAlias = Annotated[int, whole()]
Count: TypeAlias = Annotated[int, whole(ge=0)]
PositiveCount: TypeAlias = Annotated[int, whole(ge=1)]
Flag: TypeAlias = bool
"""pydantic also accepts values such as 0, 1, "true", "False", "yes" and "off"."""


@typing.overload
def parse(schema: type[_T], value: Any, at: KeyPath = ()) -> _T: ...
@typing.overload
def parse(schema: Any, value: Any, at: KeyPath = ()) -> Any: ...
def parse(schema: Any, value: Any, at: KeyPath = ()) -> Any:
    """Converts `value`, which is at the path `at`, to a `Section` or any other type.

    A validator reports a problem by raising a `ValueError`. Its text is appended to the key's path.

    Raises:
        ConfigError: With the path of the first bad key, and a suggestion if it is misspelled.
    """
    try:
        parsed = pydantic.TypeAdapter(schema).validate_python(value)
    except pydantic.ValidationError as error:
        # For a union, report the member whose error is deepest: the user probably meant that one.
        located = [(_path_in(value, problem), problem) for problem in error.errors()]
        first = located[0][0]
        rivals = (pair for pair in located if pair[0][: len(first)] == first)
        path, problem = max(rivals, key=lambda pair: len(pair[0]))
        raise error_at((*at, *path), _complaint(problem)) from None
    _check_blanks(parsed, value, at)
    return parsed


def _check_blanks(parsed: Any, given: Any, at: KeyPath) -> None:
    if isinstance(parsed, Section) and isinstance(given, Mapping):
        for key, value in given.items():
            if (field := type(parsed).model_fields.get(name := str(key).lower())) is None:
                continue
            if value is None:
                check_blank((*at, key), field.default)
            _check_blanks(getattr(parsed, name), value, (*at, key))


def check_blank(path: KeyPath, default: Any) -> None:
    """Checks a key without a value. People often mean "none" by that, but it gets its default.

    A blank learning rate or optimizer is an error. Any other default except 0 or "off" gives a
    warning.
    """
    is_number = isinstance(default, int | float | tuple) and not isinstance(default, bool)
    if str(path[-1]).lower() in _NEVER_BLANK and (is_number or isinstance(default, str)):
        raise error_at(path, f"is blank. Give it a value, or remove it for the default, {default}")
    if is_number and default not in (0, -1):
        warn(f"{spell(path)} is blank, so it has its default, {default}.")


def _path_in(value: Any, problem: Any) -> KeyPath:
    """pydantic's location without the labels that it gives to the members of a union."""
    path, missing = [], problem["type"] == "missing"
    for key in problem["loc"][:-1] if missing else problem["loc"]:
        in_list = isinstance(value, list | tuple) and isinstance(key, int) and key < len(value)
        if in_list or (isinstance(value, Mapping) and key in value):
            path.append(key)
            value = value[key]
    if missing:
        path.append(problem["loc"][-1])
    if isinstance(cause := problem.get("ctx", {}).get("error"), _UnknownKeyError):
        path.append(cause.key)
    return tuple(path)


def _complaint(problem: Any) -> str:
    if problem["type"] == "missing":
        return "is missing. Add it"
    text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] in ("model_type", "dict_type"):
        text = "should be a mapping"
    text = re.sub(r"^(List|Tuple|String|Dictionary) should", "should", text)
    text = text.replace(" after validation", "")
    return text if text[-1] in ".?" else f"{text}, but is {problem['input']!r:.80}"
