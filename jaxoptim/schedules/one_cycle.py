"""The one-cycle policy of Smith and Topin (2019)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Literal

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import (
    AS_TUPLE,
    Count,
    FieldError,
    Flag,
    Number,
    PositiveCount,
    PositiveNumber,
    Rate,
    SignedRate,
    number,
)
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import half_cosine, reached, since


@dataclasses.dataclass(frozen=True)
class Knots(Schedule, kind="knots"):
    """Interpolates between `values` at `steps`, with lines or half cosines.

    The last segment continues up to and including step `until`. After that, the schedule stays at
    the last value.
    """

    steps: Annotated[Sequence[Number], AS_TUPLE]
    values: Annotated[Sequence[SignedRate], AS_TUPLE]
    shape: Literal["cos", "linear"]
    until: Count

    def value(self, t: Array, xp: Namespace) -> Array:
        last = len(self.steps) - 2
        ended = reached(t, self.until + 1, xp)
        value = xp.where(ended, self.values[-1], self._piece(last, t, xp))
        for index in reversed(range(last)):
            passed = reached(t, math.nextafter(self.steps[index + 1], math.inf), xp)
            value = xp.where(passed | ended, value, self._piece(index, t, xp))
        return value

    def _piece(self, index: int, t: Array, xp: Namespace) -> Array:
        (begin, end), (first, last) = self.steps[index : index + 2], self.values[index : index + 2]
        if begin == end:
            return last
        remaining = since(t, end, xp) / (begin - end)
        if self.shape == "cos":
            remaining = half_cosine(remaining, xp)
        return last + (first - last) * remaining


@SCHEDULES.register("torch", "OneCycleLR")
@dataclasses.dataclass(frozen=True)
class OneCycle(Schedule, kind="one_cycle"):
    """torch's `OneCycleLR`: rises to `max_lr`, and then falls.

    It starts at max_lr/div_factor and ends at that value divided by `final_div_factor`. Pass
    `total_steps`, or `epochs` and `steps_per_epoch`. After the end, where torch raises an error, it
    stays at the final rate. optax's one-cycle schedules end each phase one step later.

    By default, torch also cycles the momentum or β₁. To do the same, pass this schedule's
    `momentum` to the optimizer.
    """

    max_lr: Rate
    total_steps: PositiveCount | None = None
    epochs: PositiveCount | None = None
    steps_per_epoch: PositiveCount | None = None
    pct_start: Annotated[float, number(ge=0, le=1)] = 0.3
    anneal_strategy: Literal["cos", "linear"] = "cos"
    cycle_momentum: Flag = True
    base_momentum: Rate = 0.85
    max_momentum: Rate = 0.95
    div_factor: PositiveNumber = 25.0
    final_div_factor: Annotated[float, number(gt=0, allow_inf=True)] = 1e4
    three_phase: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._length == 0:
            raise FieldError("OneCycle", "total_steps", "is needed, or epochs and steps_per_epoch")

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`. See `momentum` for the momentum."""
        start = self.max_lr / self.div_factor
        return self._knots(start, self.max_lr, start / self.final_div_factor).value(t, xp)

    @property
    def momentum(self) -> Schedule:
        """The schedule for the momentum or β₁, which falls as the rate rises."""
        if not self.cycle_momentum:
            raise ConfigError("This schedule has no momentum. Build it with cycle_momentum=True.")
        return self._knots(self.max_momentum, self.base_momentum, self.max_momentum)

    @property
    def _length(self) -> int:
        return self.total_steps or (self.epochs or 0) * (self.steps_per_epoch or 0)

    def _knots(self, start: float, peak: float, end: float) -> Knots:
        peak_step = self.pct_start * self._length - 1
        back = [(2 * peak_step, start)] if self.three_phase else []
        steps, values = zip(
            (0, start), (peak_step, peak), *back, (self._length - 1, end), strict=True
        )
        return Knots(steps, values, self.anneal_strategy, until=self._length)
