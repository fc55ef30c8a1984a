"""Schedules that move from one rate to another and stay there."""

import dataclasses
from typing import Annotated

from jaxoptim.core import elementary
from jaxoptim.core.fields import Count, NonNegativeNumber, PositiveCount, Rate, number
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import progress, reached


@SCHEDULES.register("torch", "ConstantLR")
@dataclasses.dataclass(frozen=True)
class Constant(Schedule, kind="constant"):
    """torch's `ConstantLR`, which is not constant: lr·factor before `total_iters`, then lr."""

    lr: Rate
    factor: Annotated[float, number(ge=0, le=1)] = 1 / 3
    total_iters: Count = 5

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`."""
        return xp.where(reached(t, self.total_iters, xp), self.lr, self.lr * self.factor)


@SCHEDULES.register("torch", "LinearLR")
@dataclasses.dataclass(frozen=True)
class Linear(Schedule, kind="linear"):
    """torch's `LinearLR`: from lr·start_factor to lr·end_factor in `total_iters` steps."""

    lr: Rate
    start_factor: Annotated[float, number(gt=0, le=1)] = 1 / 3
    end_factor: Annotated[float, number(ge=0, le=1)] = 1.0
    total_iters: PositiveCount = 5

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`."""
        done, remaining = progress(t, self.total_iters, xp)
        return self.lr * self.start_factor * remaining + self.lr * self.end_factor * done


@SCHEDULES.register("torch", "PolynomialLR")
@dataclasses.dataclass(frozen=True)
class Polynomial(Schedule, kind="polynomial"):
    """torch's `PolynomialLR`: lr·(1 − t/total_iters)^power, and 0 from then on."""

    lr: Rate
    total_iters: PositiveCount = 5
    power: NonNegativeNumber = 1.0

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`."""
        done, remaining = progress(t, self.total_iters, xp)
        # A high power would magnify the rounding error of `remaining` near 1.
        early = elementary.exp(self.power * elementary.log1p(-xp.minimum(done, 0.5)))
        return self.lr * xp.where(done < 0.5, early, elementary.power(remaining, self.power))
