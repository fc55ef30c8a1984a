"""A schedule that lists its values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field, WrapValidator

from jaxoptim.core.data import Floats
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import AS_TUPLE, Count, Number
from jaxoptim.schedules.base import Array, Namespace, Schedule

MAX_STEPS = 10_000_000
"""The most steps that are listed. A value takes 40 bytes on the host, and 4 in a compiled step."""

_PLAIN_NUMBERS = {float, int, np.float64, np.float32}


def _as_floats(values: Any, check: Callable[[Any], Any]) -> Floats:
    """Checks plain numbers with NumPy. pydantic is much slower, so it gets only the other cases."""
    if isinstance(values, Floats):
        return values
    if isinstance(values, list | tuple) and set(map(type, values)) <= _PLAIN_NUMBERS:
        array = np.array(values)
        if array.size and array.dtype != object and np.isfinite(array).all():
            return Floats(map(float, values))
    return Floats(check(values))


@dataclasses.dataclass(frozen=True, repr=False)
class Table(Schedule, kind="table"):
    """`values[t − start]`. Earlier steps get the first value, and later steps the last."""

    values: Annotated[Sequence[Number], Field(min_length=1), AS_TUPLE, WrapValidator(_as_floats)]
    start: Count = 0

    def value(self, t: Array, xp: Namespace) -> Array:
        index = xp.clip(t - self.start, 0, len(self.values) - 1).astype(int)
        return xp.asarray(cast(Floats, self.values).array)[index]

    def __repr__(self) -> str:
        return f"Table({len(self.values)} values from step {self.start})"


def too_long(steps: int) -> str | None:
    """Says that a table of so many steps is over the limit, or returns None."""
    if steps <= MAX_STEPS:
        return None
    return f"A schedule's table can list at most {MAX_STEPS:,} steps, but this one needs {steps:,}."


def tabulate(function: Callable[[int], Any], total_steps: int) -> Table:
    """Any Python function of the step as a schedule: its values at steps 0 to `total_steps`.

    `total_steps` can be at most 10 million.
    """
    if not isinstance(total_steps, int | np.integer) or total_steps < 0:
        raise ConfigError(f"total_steps should be a whole number, but is {total_steps!r}.")
    if problem := too_long(total_steps):
        raise ConfigError(
            f"{problem} Write the function with operators and NumPy's functions, which needs no "
            "table. Or list one value for every n steps, with "
            "schedules.per_epoch(schedules.tabulate(lambda i: f(i * n), total_steps // n), n)."
        )
    return Table([function(step) for step in range(total_steps + 1)])
