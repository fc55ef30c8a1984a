"""The schedules of recap, consistency and Emmental that have a linear warm-up from 0."""

import dataclasses

from jaxoptim.core.fields import (
    Count,
    FieldError,
    NonNegativeNumber,
    PositiveCount,
    PositiveNumber,
    Rate,
    checked,
)
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace, Schedule
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.schedules.ramps import Polynomial
from jaxoptim.schedules.step_arithmetic import cycles, half_cosine, progress, reached


@SCHEDULES.register("recap", "linear_ramp_to_constant")
@dataclasses.dataclass(frozen=True)
class RampToConstant(Schedule, kind="ramp_to_constant"):
    """recap's `linear_ramp_to_constant`: learning_rate·min(1, t/num_ramp_steps)."""

    learning_rate: Rate
    num_ramp_steps: PositiveNumber

    def value(self, t: Array, xp: Namespace) -> Array:
        return self.learning_rate * progress(t, self.num_ramp_steps, xp)[0]


@SCHEDULES.register("recap", "linear_ramp_to_cosine")
@dataclasses.dataclass(frozen=True)
class RampToCosine(Schedule, kind="ramp_to_cosine"):
    """recap's `linear_ramp_to_cosine`: a ramp, then a half cosine that ends at `final_num_steps`.

    If that step comes before the end of the ramp, the rate jumps from the ramp to its final value.
    """

    learning_rate: Rate
    final_learning_rate: Rate
    num_ramp_steps: PositiveCount
    final_num_steps: PositiveCount

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.final_num_steps == self.num_ramp_steps:
            complaint = f"should be above num_ramp_steps, but both are {self.num_ramp_steps}"
            raise FieldError("RampToCosine", "final_num_steps", complaint)

    def value(self, t: Array, xp: Namespace) -> Array:
        peak, final, ramp_end = self.learning_rate, self.final_learning_rate, self.num_ramp_steps
        height = 0.0
        if self.final_num_steps > ramp_end:
            left = progress(t, self.final_num_steps, xp)[1] * self.final_num_steps
            height = half_cosine(left / (self.final_num_steps - ramp_end), xp)
        ramp = RampToConstant(peak, ramp_end).value(t, xp)
        return xp.where(reached(t, ramp_end, xp), final + (peak - final) * height, ramp)


@SCHEDULES.register("consistency", "warmup_linear_flat")
def warmup_linear_flat(lr: float, total_steps: float, warmup: float = 0.002) -> Schedule:
    """consistency's linear warm-up for `warmup · total_steps` steps, and then a constant rate."""
    owner = "warmup_linear_flat"
    lr = checked(owner, "lr", lr, Rate)
    total_steps = checked(owner, "total_steps", total_steps, PositiveNumber)
    warmup = checked(owner, "warmup", warmup, NonNegativeNumber)
    return RampToConstant(lr, warmup * total_steps) if warmup else as_schedule(lr)


@SCHEDULES.register("emmental", "linear")
def linear_decay(lr: float, total_steps: int, warmup_steps: int = 0) -> Schedule:
    """Emmental's `linear` after its warm-up: falls from `lr` to 0 in the remaining steps."""
    total_steps = checked("linear", "total_steps", total_steps, PositiveCount)
    warmup_steps = checked("linear", "warmup_steps", warmup_steps, Count)
    return Polynomial(lr, max(total_steps - warmup_steps, 1))


@dataclasses.dataclass(frozen=True)
class WarmedUp(Schedule, kind="warmed_up"):
    """Emmental's warm-up, followed by a scheduler.

    Attributes:
        schedule: The scheduler, as a function of the number of times that it has been stepped.
        lr: The rate at the end of the warm-up. It is used until the scheduler's first step.
        warmup_steps: The step at which the warm-up ends.
        every: After the warm-up, the scheduler is stepped at each multiple of this.
        min_lr: A lower limit for the rate after the warm-up.
        first: The rate at step 0.
    """

    schedule: Schedule
    lr: Rate
    warmup_steps: Count
    every: PositiveCount = 1
    min_lr: Rate = 0.0
    first: Rate = 0.0

    def value(self, t: Array, xp: Namespace) -> Array:
        missed = min(self.warmup_steps // self.every, LAST_STEP)
        position = xp.maximum(cycles(t, self.every, xp)[0] - missed, 0)
        held = self.lr if self.warmup_steps else self.first
        rate = xp.where(position > 0, self.schedule.value(position, xp), held)
        rate = xp.maximum(rate, self.min_lr)
        ramp = RampToConstant(self.lr, max(self.warmup_steps, 1)).value(t, xp)
        rate = xp.where(reached(t, self.warmup_steps + 1, xp), rate, ramp)
        return xp.where(t == 0, self.first, rate)
