"""Cyclical learning rates, from Smith (2017)."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import (
    FieldError,
    Flag,
    NonNegativeNumber,
    PositiveNumber,
    Rate,
    SignedRate,
)
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.schedules.geometric import Exponential
from jaxoptim.schedules.step_arithmetic import as_float, cycles, reached, since


@dataclasses.dataclass(frozen=True)
class Triangle(Schedule, kind="triangle"):
    """Repeatedly goes from `start` to `peak` in `up` steps, and back in `down` steps.

    `envelope`, if given, scales the height. Its input is the number of the cycle (from 1) if
    `per_cycle` is set, and otherwise the step.
    """

    start: SignedRate
    peak: SignedRate
    up: PositiveNumber
    down: NonNegativeNumber
    envelope: Schedule | None = None
    per_cycle: Flag = True

    def value(self, t: Array, xp: Namespace) -> Array:
        completed, elapsed = cycles(t, self.up + self.down, xp)
        height = as_float(elapsed, xp) / self.up
        if self.down:
            falling = -since(elapsed, self.up + self.down, xp) / self.down
            height = xp.where(reached(elapsed, self.up, xp), falling, height)
        if self.envelope is not None:
            height = height * self.envelope.value(completed + 1 if self.per_cycle else t, xp)
        return self.start + (self.peak - self.start) * height


@SCHEDULES.register("torch", "CyclicLR")
@dataclasses.dataclass(frozen=True)
class Cyclic(Schedule, kind="cyclic"):
    """torch's `CyclicLR`: triangles from `base_lr` up to `max_lr` and back.

    Their height is constant ("triangular"), halves in each cycle ("triangular2"), or is scaled by
    γᵗ ("exp_range"). If you pass `scale_fn`, the height is scaled by that function of the cycle or
    the step.

    By default, torch also cycles the momentum or β₁. To do the same, pass this schedule's
    `momentum` to the optimizer.
    """

    base_lr: Rate
    max_lr: Rate
    step_size_up: PositiveNumber = 2000
    step_size_down: NonNegativeNumber | None = None
    mode: str = "triangular"
    gamma: NonNegativeNumber = 1.0
    scale_fn: Callable[[Any], Any] | None = None
    scale_mode: Literal["cycle", "iterations"] = "cycle"
    cycle_momentum: Flag = True
    base_momentum: Rate = 0.8
    max_momentum: Rate = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale_fn is not None:
            object.__setattr__(self, "scale_fn", as_schedule(self.scale_fn))
        elif self.mode not in ("triangular", "triangular2", "exp_range"):
            choices = "'triangular', 'triangular2' or 'exp_range'"
            raise FieldError("Cyclic", "mode", f"should be {choices}, but is {self.mode!r}")

    def value(self, t: Array, xp: Namespace) -> Array:
        """The learning rate at the steps `t`. See `momentum` for the momentum."""
        return self._triangle(self.base_lr, self.max_lr).value(t, xp)

    @property
    def momentum(self) -> Schedule:
        """The schedule for the momentum or β₁, which falls as the rate rises."""
        if not self.cycle_momentum:
            raise ConfigError("This schedule has no momentum. Build it with cycle_momentum=True.")
        return self._triangle(self.max_momentum, self.base_momentum)

    def _triangle(self, start: float, peak: float) -> Triangle:
        up = self.step_size_up
        sides = start, peak, up, up if self.step_size_down is None else self.step_size_down
        if self.scale_fn is not None:
            return Triangle(*sides, as_schedule(self.scale_fn), self.scale_mode == "cycle")
        if self.mode == "triangular2":
            return Triangle(*sides, Exponential(2.0, 0.5))
        if self.mode == "exp_range":
            return Triangle(*sides, Exponential(1.0, self.gamma), per_cycle=False)
        return Triangle(*sides)
