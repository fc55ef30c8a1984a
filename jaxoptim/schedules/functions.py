"""Schedules made from a user's function of the step."""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import Number, Rate, SignedRate, checked
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.formula import Formula, capture
from jaxoptim.schedules.geometric import Exponential
from jaxoptim.schedules.step_arithmetic import as_float
from jaxoptim.schedules.stretch import Scaled
from jaxoptim.schedules.table import Table, tabulate


@dataclasses.dataclass(frozen=True)
class Function(Schedule):
    """Any `optax.Schedule`. A function cannot be stored, so this class has no `kind`."""

    function: Callable[[Any], Any]

    def value(self, t: Array, xp: Namespace) -> Array:
        return xp.broadcast_to(as_float(self.function(jnp.asarray(t)), xp), t.shape)


@dataclasses.dataclass(frozen=True)
class RunningProduct(Schedule, kind="running_product"):
    """lr·f(1)⋯f(t), which is computed from the start at every call."""

    lr: Rate
    factor: Schedule

    def value(self, t: Array, xp: Namespace) -> Array:
        if xp is np:
            factors = self.factor(np.arange(1, np.max(t, initial=0) + 1))
            return np.cumprod([self.lr, *factors])[t]

        def multiply(step: jax.Array, product: jax.Array) -> jax.Array:
            return jnp.where(step < t, product * self.factor(step + 1), product)

        return jax.lax.fori_loop(0, t.max(), multiply, jnp.full(t.shape, self.lr, float))


def as_schedule(function: Any, total_steps: int | None = None) -> Schedule:
    """A number or any function of the step as a `Schedule`, in the most exact form possible."""
    if isinstance(function, Schedule):
        return function
    if isinstance(function, jax.core.Tracer):
        return Scaled(Formula(1), checked("schedule", "value", function, SignedRate))
    if not callable(function):
        return Formula(checked("schedule", "value", function, Number))
    if (formula := capture(function)) is not None:
        return formula
    if total_steps is not None:
        return tabulate(function, total_steps)
    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct((), jnp.int32))
    except Exception as error:
        raise ConfigError(
            f"{getattr(function, '__name__', function)} has no closed form: it branches on the "
            "step, or needs it as a Python number. Pass total_steps= to list its values, wrap it "
            "in jaxoptim.schedules.tabulate, or write it with jax.numpy."
        ) from error
    return Function(function)


@SCHEDULES.register("torch", "LambdaLR")
def lambda_lr(
    lr: float, lr_lambda: Callable[[Any], Any], total_steps: int | None = None
) -> Schedule:
    """torch's `LambdaLR`: lr·lr_lambda(t).

    Plain arithmetic and NumPy's functions become a closed form. A function that branches or calls
    `math` needs `total_steps`, and becomes a table. One written with `jax.numpy` is traced
    unchanged, and cannot be stored in a recipe.
    """
    lr = checked("lambda_lr", "lr", lr, Rate)
    checked("lambda_lr", "lr_lambda", lr_lambda, Callable[[Any], Any])
    return Scaled(as_schedule(lr_lambda, total_steps), lr)


@SCHEDULES.register("torch", "MultiplicativeLR")
def multiplicative(
    lr: float, lr_lambda: Callable[[Any], Any], total_steps: int | None = None
) -> Schedule:
    """torch's `MultiplicativeLR`: lr·lr_lambda(1)⋯lr_lambda(t).

    A constant factor has a closed form. For any other, give `total_steps` to get a table.
    Otherwise each call multiplies t factors, and their rounding errors add up in float32.
    """
    lr = checked("multiplicative", "lr", lr, Rate)
    formula = capture(checked("multiplicative", "lr_lambda", lr_lambda, Callable[[Any], Any]))
    if formula is not None and isinstance(formula.expression, int | float):
        return Exponential(lr, formula.expression)
    if total_steps is None:
        return RunningProduct(lr, as_schedule(lr_lambda))
    factors = tabulate(lambda step: lr_lambda(step) if step else lr, total_steps).values
    return Table(list(itertools.accumulate(factors, operator.mul)))
