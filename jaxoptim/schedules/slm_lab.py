"""SLM-Lab's schedules, which count environment frames."""

import dataclasses
from typing import Annotated

from jaxoptim.core.fields import PositiveNumber, Rate, number
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import progress


@SCHEDULES.register("slm_lab", "LinearToMin")
@dataclasses.dataclass(frozen=True)
class LinearToMin(Schedule, kind="linear_to_min"):
    """SLM-Lab's `LinearToMin`: linear from `lr` to lr·min_factor at `frame`, then constant."""

    lr: Rate
    frame: PositiveNumber
    min_factor: Annotated[float, number(ge=0, le=1)]

    def value(self, t: Array, xp: Namespace) -> Array:
        done, remaining = progress(t, self.frame, xp)
        return self.lr * (remaining + self.min_factor * done)


@SCHEDULES.register("slm_lab", "LinearToZero")
def linear_to_zero(lr: float, frame: float) -> Schedule:
    """SLM-Lab's `LinearToZero`: lr·max(0, 1 − t/frame)."""
    return LinearToMin(lr, frame, 0.0)
