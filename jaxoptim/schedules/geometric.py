"""Schedules that repeatedly multiply the learning rate by a constant."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from jaxoptim.core.fields import AS_TUPLE, Count, NonNegativeNumber, PositiveCount, Rate
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import cycles, how_many_reached, power


@SCHEDULES.register("torch", "StepLR")
@dataclasses.dataclass(frozen=True)
class Step(Schedule, kind="step"):
    """torch's `StepLR`: lr·γ^⌊t/step_size⌋."""

    lr: Rate
    step_size: PositiveCount
    gamma: NonNegativeNumber = 0.1

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`."""
        return self.lr * power(self.gamma, cycles(t, self.step_size, xp)[0], xp)


@SCHEDULES.register("torch", "MultiStepLR")
@dataclasses.dataclass(frozen=True)
class MultiStep(Schedule, kind="multi_step"):
    """torch's `MultiStepLR`: lr·γⁿ, where n is the number of milestones ≤ t, with repeats."""

    lr: Rate
    milestones: Annotated[Sequence[Count], AS_TUPLE]
    gamma: NonNegativeNumber = 0.1

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`."""
        rates = [self.lr * np.float64(self.gamma) ** n for n in range(len(self.milestones) + 1)]
        return xp.asarray(rates, dtype=float)[how_many_reached(t, self.milestones, xp)]


@SCHEDULES.register("torch", "ExponentialLR")
@dataclasses.dataclass(frozen=True)
class Exponential(Schedule, kind="exponential"):
    """torch's `ExponentialLR`: lr·γᵗ."""

    lr: Rate
    gamma: NonNegativeNumber

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`."""
        return self.lr * power(self.gamma, t, xp)
