"""Schedules that scale another schedule's values or steps."""

import dataclasses

import numpy as np

from jaxoptim.core.fields import Count, PositiveCount, SignedRate
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import cycles


@dataclasses.dataclass(frozen=True)
class Scaled(Schedule, kind="scaled"):
    """`schedule` multiplied by a constant."""

    schedule: Schedule
    factor: SignedRate

    def value(self, t: Array, xp: Namespace) -> Array:
        return self.factor * self.schedule.value(t, xp)


@dataclasses.dataclass(frozen=True)
class PerEpoch(Schedule, kind="per_epoch"):
    """`schedule`, advanced once per epoch: its value at ⌊t/steps_per_epoch⌋."""

    schedule: Schedule
    steps_per_epoch: PositiveCount

    def value(self, t: Array, xp: Namespace) -> Array:
        return self.schedule.value(cycles(t, self.steps_per_epoch, xp)[0], xp)


@dataclasses.dataclass(frozen=True)
class Strided(Schedule, kind="strided"):
    """`schedule` at (start + t)·stride. The step is limited so that its type does not overflow."""

    schedule: Schedule
    stride: PositiveCount = 1
    start: Count = 0

    def value(self, t: Array, xp: Namespace) -> Array:
        if t.dtype.kind != "f":
            t = xp.minimum(t, np.iinfo(t.dtype).max // self.stride - self.start)
        return self.schedule.value((t + self.start) * self.stride, xp)
