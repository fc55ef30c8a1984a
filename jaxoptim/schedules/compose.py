"""Schedules built from other schedules. A part may be any optax schedule, or a number."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import AS_TUPLE, Count, FieldError, ScalarOrSchedule, checked
from jaxoptim.core.numerics import is_zero
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace, Schedule
from jaxoptim.schedules.cosine import CosineAnnealing
from jaxoptim.schedules.functions import RunningProduct, as_schedule
from jaxoptim.schedules.geometric import Exponential, MultiStep, Step
from jaxoptim.schedules.ramps import Constant, Linear, Polynomial
from jaxoptim.schedules.stretch import PerEpoch, Scaled

# torch computes these by multiplying the previous rate, so in a chain they act as factors.
FACTORS = (Step, MultiStep, Exponential, Constant, Linear, Polynomial, RunningProduct)


@dataclasses.dataclass(frozen=True)
class Sequential(Schedule, kind="sequential"):
    """Uses the schedules one after another. Each starts at its own step 0."""

    schedules: Annotated[Sequence[Schedule], AS_TUPLE]
    milestones: Annotated[Sequence[Count], AS_TUPLE]

    def __post_init__(self) -> None:
        super().__post_init__()
        steps, needed = list(self.milestones), len(self.schedules) - 1
        if len(steps) != needed or steps != sorted(steps):
            complaint = f"should be {needed} rising steps, one between schedules, but is {steps}"
            raise FieldError("sequential", "milestones", complaint)

    def value(self, t: Array, xp: Namespace) -> Array:
        value = self.schedules[0].value(t, xp)
        for start, schedule in zip(self.milestones, self.schedules[1:], strict=True):
            if start <= LAST_STEP:
                value = xp.where(t >= start, schedule.value(xp.maximum(t - start, 0), xp), value)
        return value


@dataclasses.dataclass(frozen=True)
class Product(Schedule, kind="product"):
    """The product of schedules."""

    schedules: Annotated[Sequence[Schedule], Field(min_length=1), AS_TUPLE]

    def value(self, t: Array, xp: Namespace) -> Array:
        return math.prod(schedule.value(t, xp) for schedule in self.schedules)


@SCHEDULES.register("torch", "SequentialLR")
def sequential(schedulers: Sequence[ScalarOrSchedule], milestones: Sequence[int]) -> Schedule:
    """torch's `SequentialLR`: at each milestone, the next schedule starts at its own step 0."""
    return Sequential(_parts("sequential", schedulers), milestones)


@SCHEDULES.register("torch", "ChainedScheduler")
def chained(schedulers: Sequence[ScalarOrSchedule]) -> Schedule:
    """torch's `ChainedScheduler`: the first schedule, multiplied by the factor of each other one.

    The factor of a schedule is its value with `lr=1`. Every schedule except the first must be
    `step`, `multi_step`, `exponential`, `constant`, `linear`, `polynomial`, `multiplicative`, or a
    cosine that ends at 0. torch's chain is a product only for these, and for a cosine only up to
    its `T_max`. For any other chain, `bridges.from_torch` makes a table of torch's values.
    """
    first, *rest = _parts("chained", schedulers)
    for part in [first, *rest] if rest and isinstance(first, CosineAnnealing) else rest:
        if not is_factor(part):
            raise ConfigError(
                f"A chain with {part!r} is not a product in torch. Use "
                "jaxoptim.schedules.product to multiply schedules, or bridges.from_torch(..., "
                "total_steps=) for torch's values."
            )
    return Product([first, *(dataclasses.replace(part, lr=1.0) for part in rest)])


def is_factor(schedule: Schedule) -> bool:
    """Whether torch's version of this schedule multiplies the previous rate by a factor."""
    if isinstance(schedule, CosineAnnealing):
        return is_zero(schedule.eta_min)
    return isinstance(schedule, FACTORS)


def product(*schedules: ScalarOrSchedule) -> Schedule:
    """The product of schedules, such as a decay and a warm-up from 0 to 1."""
    return Product(_parts("product", schedules))


def scaled(schedule: ScalarOrSchedule, factor: float) -> Schedule:
    """`schedule` multiplied by a constant."""
    return Scaled(as_schedule(schedule), factor)


def per_epoch(schedule: ScalarOrSchedule, steps_per_epoch: int) -> Schedule:
    """Advances `schedule` once every `steps_per_epoch` updates, like a step after each epoch."""
    return PerEpoch(as_schedule(schedule), steps_per_epoch)


def _parts(owner: str, schedules: Sequence[ScalarOrSchedule]) -> list[Any]:
    parts = checked(owner, "schedulers", schedules, list[Any])
    if not parts:
        raise FieldError(owner, "schedulers", "should hold at least one schedule")
    return [as_schedule(part) for part in parts]
