"""Converts a Python function that does arithmetic on the step into a storable formula.

JAX could trace `lambda t: 0.9999**t` directly, but in float32 the result would have an error of
2e-3, and a function cannot be stored. So the function is called with a symbol that records the
operations.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from jaxoptim.core import elementary
from jaxoptim.core.errors import ConfigError
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import as_float, cycles, power, since

_STEP = "t"
_UNARY = ("negative", "absolute", "sqrt", "exp", "log", "cos", "sin")
_BINARY = ("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power")
_ARITY = dict.fromkeys(_UNARY, 1) | dict.fromkeys((*_BINARY, "minimum", "maximum"), 2)


@dataclasses.dataclass(frozen=True)
class Formula(Schedule, kind="formula"):
    """An expression: "t", a number, or a tuple of a NumPy function's name and its operands."""

    expression: Any

    def __post_init__(self) -> None:
        _check(self.expression)

    def value(self, t: Array, xp: Namespace) -> Array:
        return xp.broadcast_to(as_float(_evaluate(self.expression, t, xp), xp), t.shape)


def capture(function: Callable[[Any], Any]) -> Formula | None:
    """`function` as a `Formula`, or None if it does more with the step than arithmetic."""
    try:
        formula = Formula(_expression_of(function(_Symbol(_STEP))))
    except Exception:  # The user's code may raise anything when it gets a symbol.
        return None
    # Check the result: a function that tests the step's type or keeps state is recorded wrongly.
    for step in (1, 2, 7, 100):
        try:
            expected = float(function(step))
        except (ArithmeticError, TypeError, ValueError):  # It need not be defined everywhere.
            continue
        if not np.isclose(formula(step), expected, rtol=1e-9, atol=1e-15, equal_nan=True):
            return None
    return formula


def _check(expression: Any) -> None:
    if isinstance(expression, int | float) or expression == _STEP:
        return
    name, *operands = expression if isinstance(expression, tuple) and expression else (None,)
    if not isinstance(name, str) or _ARITY.get(name) != len(operands):
        raise ConfigError(f"{expression!r:.80} is not a formula. It may use {', '.join(_ARITY)}.")
    for operand in operands:
        _check(operand)


def _evaluate(expression: Any, t: Array, xp: Namespace) -> Any:
    if not isinstance(expression, tuple):
        return t if expression == _STEP else expression
    name, *operands = expression
    values = [_evaluate(operand, t, xp) for operand in operands]
    exact = _exactly(name, values, xp) if len(values) == 2 else None
    function = getattr(elementary if name in ("exp", "log", "power") else xp, name)
    return function(*(as_float(v, xp) for v in values)) if exact is None else exact


def _exactly(name: str, operands: list[Any], xp: Namespace) -> Any:
    """Computes the operations with a constant that are inaccurate in float32. None for others."""
    left, right = operands
    if isinstance(left, int | float):
        if name == "power" and left > 0:
            return power(left, right, xp)
        if name == "divide" and xp is not np:
            return left * elementary.reciprocal(as_float(right, xp))
        whole = not isinstance(right, int | float) and right.dtype.kind == "i"
        return -since(right, left, xp) if name == "subtract" and whole else None
    if name == "power" and isinstance(right, int | float):
        return elementary.power(as_float(left, xp), right)
    if not isinstance(right, int | float) or left.dtype.kind != "i":
        return None
    if name == "subtract" and isinstance(right, int) and 0 <= right <= LAST_STEP:
        return left - right
    if name == "add" and isinstance(right, int) and 0 <= right <= LAST_STEP:
        return xp.minimum(left, np.iinfo(left.dtype).max - right) + right
    if name in ("floor_divide", "remainder") and isinstance(right, int) and right > 0:
        return cycles(left, right, xp)[name == "remainder"]
    return None


def _expression_of(value: Any) -> Any:
    if isinstance(value, _Symbol):
        return value.expression
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    raise TypeError(f"{value!r} is not a number")


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Represents the step. The mixin turns Python's operators into calls of NumPy's functions."""

    def __init__(self, expression: Any) -> None:
        self.expression = expression

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> "_Symbol":
        if method != "__call__" or ufunc.__name__ not in _ARITY:
            raise TypeError(f"{ufunc.__name__} is not an arithmetic operation")
        return _Symbol((ufunc.__name__, *map(_expression_of, inputs)))

    def __bool__(self) -> NoReturn:
        raise TypeError("The function branches on the step")
