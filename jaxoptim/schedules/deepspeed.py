"""DeepSpeed's warm-up schedulers.

DeepSpeed counts from −1, so update number t uses the rate of its iteration i = t − 1.
"""

import dataclasses
import math
from typing import Literal

from jaxoptim.core import elementary
from jaxoptim.core.fields import Count, NonNegativeNumber, PositiveCount
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import as_float, half_cosine, progress, reached, since


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Warmup(Schedule):
    warmup_num_steps: PositiveCount = 1000
    warmup_type: Literal["log", "linear"] = "log"

    @property
    def _length(self) -> int:
        return max(self.warmup_num_steps, 2)

    def _warmup_fraction(self, t: Array, xp: Namespace) -> Array:
        """Rises from 0 to 1 during the warm-up."""
        if self.warmup_type == "linear":
            return xp.clip(since(t, 1, xp) / self._length, 0, 1)
        steps = as_float(xp.clip(t, 1, self._length), xp)
        return elementary.log(steps) / math.log(self._length)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmupLR(_Warmup, kind="deepspeed_warmup"):
    """Rises from the minimum rate to the maximum, linearly or as log(i + 1), and stays there."""

    warmup_min_lr: NonNegativeNumber = 0.0
    warmup_max_lr: NonNegativeNumber

    def value(self, t: Array, xp: Namespace) -> Array:
        return self.warmup_min_lr + (self.warmup_max_lr - self.warmup_min_lr) * self._height(t, xp)

    def _height(self, t: Array, xp: Namespace) -> Array:
        return self._warmup_fraction(t, xp)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmupDecayLR(WarmupLR, kind="deepspeed_warmup_decay"):
    """`WarmupLR`, followed by a linear decay to the minimum rate at i = `total_num_steps`."""

    total_num_steps: Count

    def _height(self, t: Array, xp: Namespace) -> Array:
        left = xp.maximum(-since(t, self.total_num_steps + 1, xp), 0)
        decayed = left / max(self.total_num_steps - self._length, 1)
        return xp.where(reached(t, self._length + 1, xp), decayed, self._warmup_fraction(t, xp))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmupCosineLR(_Warmup, kind="deepspeed_warmup_cosine"):
    """A warm-up to `lr`, then a half cosine. Its ends are fractions of `lr`, but step 0 is 0."""

    lr: NonNegativeNumber
    total_num_steps: Count
    warmup_min_ratio: NonNegativeNumber = 0.0
    cos_min_ratio: NonNegativeNumber = 1e-4

    def value(self, t: Array, xp: Namespace) -> Array:
        start, end, length = self.warmup_min_ratio, self.cos_min_ratio, self._length
        left = progress(xp.maximum(t - length, 0), max(self.total_num_steps - length, 1), xp)[1]
        rising = xp.where(reached(t, 1, xp), start + (1 - start) * self._warmup_fraction(t, xp), 0)
        falling = end + (1 - end) * half_cosine(left, xp)
        return self.lr * xp.where(reached(t, length + 1, xp), falling, rising)
