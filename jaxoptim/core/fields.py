"""Field types that include their bounds, and a base class for dataclasses that checks them."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, WrapValidator
from pydantic_core import core_schema

from jaxoptim.core.errors import ConfigError

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[jax.Array], Any]


class FieldError(ConfigError):
    """An invalid field. A caller can use its parts to repeat it with the user's argument names."""

    def __init__(self, owner: str, field: str, complaint: str) -> None:
        super().__init__(owner, field, complaint)
        self.owner, self.field, self.complaint = owner, field, complaint

    def __str__(self) -> str:
        return f"{self.owner}: {self.field} {self.complaint}."


def _as_number(value: Any) -> Any:
    """The Python number in a one-element array or tensor of any library."""
    if isinstance(value, str | bytes | bool):
        raise ValueError("should be a number")
    if isinstance(value, jax.core.Tracer):
        raise ValueError("should be known before tracing")
    if hasattr(value, "shape"):
        if np.prod(value.shape) != 1:
            raise ValueError("should be a single number")
        value = value.item()
    if isinstance(value, float) and np.isnan(value):
        raise ValueError("should be a number")
    return value


def _as_flag(value: Any) -> Any:
    return bool(value) if isinstance(value, int | np.bool_) and value in (0, 1) else value


def _allow_dynamic(value: Any, check: Callable[[Any], float]) -> Any:
    if callable(value):
        return value
    if isinstance(value, jax.Array) and value.size == 1:
        if value.dtype in (jnp.bfloat16, jnp.float16):  # 0.999 has become 1, or 1e-8 has become 0.
            raise ValueError(
                f"was rounded to {value.dtype}. Pass a float, or give optax.inject_hyperparams "
                "hyperparam_dtype=jnp.float32. It should have at least 32 bits"
            )
        if not isinstance(value, jax.core.Tracer):
            check(value)
        # Keep it an array, so that the state has the same structure whether or not it is traced.
        return value.reshape(())
    return check(value)


def _allow_traced(value: Any, check: Callable[[Any], float]) -> Any:
    if isinstance(value, jax.core.Tracer) and value.size == 1:
        return jnp.asarray(value, float).reshape(())
    return check(value)


_NUMBER = BeforeValidator(_as_number)
_DYNAMIC = WrapValidator(_allow_dynamic)

Flag: TypeAlias = Annotated[bool, pydantic.Strict(), BeforeValidator(_as_flag)]
Count: TypeAlias = Annotated[int, Field(ge=0), _NUMBER]
PositiveCount: TypeAlias = Annotated[int, Field(ge=1), _NUMBER]


def _as_tuple(value: Any, check: Callable[[Any], Any]) -> tuple[Any, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return tuple(check(list(value) if many else value))


AS_TUPLE = WrapValidator(_as_tuple)
"""Metadata that accepts any iterable for a `Sequence`, and stores it as a hashable tuple."""


@dataclasses.dataclass(frozen=True, eq=False)
class _CheckedAs:
    """Metadata that makes pydantic check a field as `hint`, whatever its static type is."""

    hint: Any

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler.generate_schema(self.hint)


def number(allow_inf: bool = False, **bounds: Any) -> Any:
    """Metadata for a constant: `Annotated[float, number(ge=0, lt=1)]`. It is never NaN."""
    return _CheckedAs(Annotated[float, Field(allow_inf_nan=allow_inf, **bounds), _NUMBER])


def hyper(**bounds: Any) -> Any:
    """Metadata for a hyper-parameter: a `number`, a JAX scalar, or a schedule of either."""
    return _CheckedAs(Annotated[float, number(**bounds), _DYNAMIC])


Number: TypeAlias = Annotated[float, number()]
NonNegativeNumber: TypeAlias = Annotated[float, number(ge=0)]
PositiveNumber: TypeAlias = Annotated[float, number(gt=0)]

# A schedule's rates may be traced, so that `vmap` can sweep them. Its other fields must be static.
Rate: TypeAlias = Annotated[
    float, _CheckedAs(Annotated[NonNegativeNumber, WrapValidator(_allow_traced)])
]
SignedRate: TypeAlias = Annotated[
    float, _CheckedAs(Annotated[Number, WrapValidator(_allow_traced)])
]

# These hold a schedule when a rule is built and its value in `step`, so they have no static type.
Real: TypeAlias = Annotated[Any, hyper()]
"""The type of a rule's field that accepts any finite number, or a schedule."""
NonNegative: TypeAlias = Annotated[Any, hyper(ge=0)]
"""The type of a rule's field that accepts a finite number of at least 0, or a schedule."""
Positive: TypeAlias = Annotated[Any, hyper(gt=0)]
"""The type of a rule's field that accepts a finite number above 0, or a schedule."""
Beta: TypeAlias = Annotated[Any, hyper(ge=0, lt=1)]
"""The type of a rule's field that accepts a number in [0, 1), or a schedule."""


@dataclasses.dataclass(frozen=True)
class Checked:
    """A frozen dataclass that checks each field against its annotation when it is built."""

    def __post_init__(self) -> None:
        cls: Any = type(self)
        for field, hint in _hints(cls).items():
            value = checked(cls.__name__, field, getattr(self, field), hint)
            object.__setattr__(self, field, value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        # As a field of another dataclass, an instance has been checked already.
        return core_schema.is_instance_schema(cls)


def checked(owner: str, field: str, value: Any, hint: Any) -> Any:
    """Converts `value` to the type `hint`, or raises an error that names `owner` and `field`."""
    try:
        return _adapter(hint).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise FieldError(owner, field, f"{cause}, but is {problem['input']!r:.80}") from None


_adapter = functools.cache(pydantic.TypeAdapter)


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
