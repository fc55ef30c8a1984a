"""The warm-up schedules of pytorch-pretrained-bert, as factors of the learning rate."""

import dataclasses
import math
from typing import Annotated, Literal, TypeAlias

import numpy as np

from jaxoptim.core.fields import FieldError, PositiveNumber, number
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import as_float, half_cosine, how_many_reached, since

Shape: TypeAlias = Literal[
    "warmup_linear",
    "warmup_constant",
    "warmup_cosine",
    "warmup_cosine_hard_restarts",
    "warmup_cosine_warmup_restarts",
]


@dataclasses.dataclass(frozen=True)
class BertWarmup(Schedule, kind="bert_warmup"):
    """A factor that rises from 0 to 1 during the first `warmup · t_total` steps.

    After that, it depends on `shape`:

    - "warmup_constant" stays at 1.
    - "warmup_linear" falls to 0 at `t_total`.
    - "warmup_cosine" follows `cycles` periods of a cosine (0.5 by default), and continues after
      `t_total`.
    - "warmup_cosine_hard_restarts" repeats a half cosine `cycles` times.
    - "warmup_cosine_warmup_restarts" does the same, with a warm-up before each cycle.
    """

    shape: Shape
    warmup: Annotated[float, number(ge=0, lt=1)]
    t_total: PositiveNumber
    cycles: PositiveNumber | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape == "warmup_cosine_warmup_restarts" and self.warmup * (self.cycles or 1) >= 1:
            raise FieldError("BertWarmup", "warmup", "should be shorter than one of the cycles")

    def value(self, t: Array, xp: Namespace) -> Array:
        ramp, length = self.warmup * self.t_total, self.t_total
        elapsed = as_float(t, xp)
        if self.shape == "warmup_cosine_warmup_restarts":
            length /= self.cycles or 1
            elapsed = self._phase(t, 0.0, xp) * length
        done = (elapsed - ramp) / (length - ramp)
        match self.shape:
            case "warmup_constant":
                later = xp.ones_like(done)
            case "warmup_linear":
                later = xp.maximum(-since(t, length, xp) / (length - ramp), 0)
            case "warmup_cosine":
                later = half_cosine(1 - 2 * (self.cycles or 0.5) * done, xp)
            case "warmup_cosine_hard_restarts":
                later = half_cosine(1 - self._phase(t, self.warmup, xp), xp)
            case "warmup_cosine_warmup_restarts":
                later = half_cosine(1 - done, xp)
        return xp.where(elapsed < ramp, elapsed / ramp, later) if ramp else later

    def _phase(self, t: Array, start: float, xp: Namespace) -> Array:
        """The completed fraction of the current cycle. Cycles begin at step `start · t_total`."""
        cycles = self.cycles or 1

        def cycles_done(steps: Array) -> Array:
            return cycles * ((steps / self.t_total - start) / (1 - start))

        # Rounding must not move a restart, so find the restarts up to `t_total` in float64.
        whole = np.arange(1, math.floor(cycles) + 1)
        near = np.round(self.t_total * (start + (1 - start) * whole / cycles))
        restarts = np.where(cycles_done(near) >= whole, near, near + 1).astype(int)
        passed = how_many_reached(t, restarts.tolist(), xp)
        phase = xp.maximum(cycles_done(as_float(t, xp)) - passed, 0)
        return xp.where(passed < len(whole), phase, phase % 1)
