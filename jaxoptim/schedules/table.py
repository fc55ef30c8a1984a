"""A schedule that lists its values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import AS_TUPLE, Count, Number
from jaxoptim.schedules.base import Array, Namespace, Schedule


@dataclasses.dataclass(frozen=True, repr=False)
class Table(Schedule, kind="table"):
    """`values[t − start]`. Before `start` the first value holds, and past the end the last."""

    values: Annotated[Sequence[Number], Field(min_length=1), AS_TUPLE]
    start: Count = 0

    def value(self, t: Array, xp: Namespace) -> Array:
        index = xp.clip(t - self.start, 0, len(self.values) - 1).astype(int)
        return xp.asarray(np.array(self.values))[index]

    def __repr__(self) -> str:
        return f"Table({len(self.values)} values from step {self.start})"


def tabulate(function: Callable[[int], Any], total_steps: int) -> Table:
    """Any Python function of the step as a schedule: its values at steps 0 to `total_steps`."""
    if not isinstance(total_steps, int | np.integer) or total_steps < 0:
        raise ConfigError(f"total_steps should be a whole number, but is {total_steps!r}.")
    return Table([function(step) for step in range(total_steps + 1)])
