"""Cosine annealing, from Loshchilov and Hutter (2017)."""

import dataclasses

import numpy as np

from jaxoptim.core.fields import PositiveCount, PositiveNumber, Rate, SignedRate
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace, Schedule
from jaxoptim.schedules.step_arithmetic import (
    as_float,
    cycles,
    half_cosine,
    how_many_reached,
    since,
)


@SCHEDULES.register("torch", "CosineAnnealingLR")
@dataclasses.dataclass(frozen=True)
class CosineAnnealing(Schedule, kind="cosine_annealing"):
    """torch's `CosineAnnealingLR`: eta_min + (lr − eta_min)·(1 + cos(πt/T_max))/2.

    After `T_max` it rises again. `optax.cosine_decay_schedule` stays at its minimum.
    """

    lr: Rate
    T_max: PositiveNumber
    eta_min: SignedRate = 0.0

    def value(self, t: Array, xp: Namespace) -> Array:
        """The cosine's value at the steps `t`."""
        _, in_period = cycles(t, 2 * self.T_max, xp)
        height = half_cosine(since(in_period, self.T_max, xp) / self.T_max, xp)
        return self.eta_min + (self.lr - self.eta_min) * height


@SCHEDULES.register("torch", "CosineAnnealingWarmRestarts")
@dataclasses.dataclass(frozen=True)
class CosineAnnealingWarmRestarts(Schedule, kind="cosine_annealing_warm_restarts"):
    """torch's `CosineAnnealingWarmRestarts`: half cosines of T_0, T_0·T_mult, … steps."""

    lr: Rate
    T_0: PositiveCount
    T_mult: PositiveCount = 1
    eta_min: SignedRate = 0.0

    def value(self, t: Array, xp: Namespace) -> Array:
        """The value of the current half cosine at the steps `t`."""
        if self.T_mult == 1:
            elapsed, length = cycles(t, self.T_0, xp)[1], float(self.T_0)
        else:
            starts, lengths = [0], [self.T_0]
            while starts[-1] + lengths[-1] <= LAST_STEP:
                starts.append(starts[-1] + lengths[-1])
                lengths.append(lengths[-1] * self.T_mult)
            cycle = how_many_reached(t, starts[1:], xp)
            elapsed = t - xp.asarray(starts)[cycle]
            length = xp.asarray(np.array(lengths, float))[cycle]
        height = half_cosine(1 - as_float(elapsed, xp) / length, xp)
        return self.eta_min + (self.lr - self.eta_min) * height
