"""The formulas of the Cerebras schedulers that have no equivalent in torch.

Each names its initial value `lr`, because a chained scheduler divides by that field.
"""

import dataclasses
from typing import Annotated

from jaxoptim.core import elementary
from jaxoptim.core.fields import (
    Count,
    FieldError,
    Flag,
    NonNegativeNumber,
    PositiveCount,
    PositiveNumber,
    Rate,
    SignedRate,
    number,
)
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace, Schedule
from jaxoptim.schedules.compose import Sequential
from jaxoptim.schedules.cosine import CosineAnnealing
from jaxoptim.schedules.one_cycle import Knots
from jaxoptim.schedules.ramps import Polynomial
from jaxoptim.schedules.step_arithmetic import (
    as_float,
    cycles,
    half_cosine,
    power,
    progress,
    reached,
)


@dataclasses.dataclass(frozen=True)
class PolynomialDecay(Schedule, kind="cerebras_polynomial"):
    """end + (lr − end)·(1 − t/total_iters)^power, and then `end`. `cycle` has no effect."""

    lr: Rate
    end: Rate
    total_iters: Count
    power: NonNegativeNumber = 1.0
    cycle: Flag = False

    def value(self, t: Array, xp: Namespace) -> Array:
        length = max(self.total_iters, 1)
        if self.power == 1:  # A weighted sum of both ends is accurate in a warm-up's first steps.
            done, remaining = progress(t, length, xp)
        else:
            remaining = Polynomial(1.0, length, self.power).value(t, xp)
            done = 1 - remaining
        ended = reached(t, self.total_iters, xp)
        return xp.where(ended, self.end, self.lr * remaining + self.end * done)


@dataclasses.dataclass(frozen=True)
class CosineDecay(Schedule, kind="cerebras_cosine_decay"):
    """Half a cosine from `lr` to `end` in `total_iters` steps, and then `end`."""

    lr: Rate
    end: Rate
    total_iters: Count

    def value(self, t: Array, xp: Namespace) -> Array:
        done, remaining = progress(t, max(self.total_iters, 1), xp)
        value = self.lr * half_cosine(remaining, xp) + self.end * half_cosine(done, xp)
        return xp.where(reached(t, self.total_iters, xp), self.end, value)


@dataclasses.dataclass(frozen=True)
class ExponentialDecay(Schedule, kind="cerebras_exponential"):
    """lr·decay_rate^(t/total_iters), with no last step. `staircase` rounds the exponent down."""

    lr: Rate
    total_iters: PositiveCount
    decay_rate: NonNegativeNumber
    staircase: Flag = False

    def value(self, t: Array, xp: Namespace) -> Array:
        periods = _periods(t, self.total_iters, self.staircase, xp)
        return self.lr * power(self.decay_rate, periods, xp)


@dataclasses.dataclass(frozen=True)
class InverseTimeDecay(Schedule, kind="cerebras_inverse_time"):
    """lr/(1 + decay_rate·t^step_exponent/total_iters). `staircase` rounds the quotient down."""

    lr: Rate
    step_exponent: NonNegativeNumber
    total_iters: PositiveCount
    decay_rate: NonNegativeNumber
    staircase: Flag = False

    def value(self, t: Array, xp: Namespace) -> Array:
        if (exponent := self.step_exponent) != 1:
            # An integer exponent gives an exact result, so each stair starts at the right step.
            t = elementary.power(as_float(t, xp), exponent)
            t = xp.minimum(t, xp.finfo(t.dtype).max)
        periods = _periods(t, self.total_iters, self.staircase, xp)
        return self.lr * elementary.reciprocal(1 + self.decay_rate * periods)


def _periods(t: Array, length: int, staircase: bool, xp: Namespace) -> Array:
    if staircase:
        return as_float(cycles(t, length, xp)[0], xp)
    return as_float(t, xp) / float(length)


@dataclasses.dataclass(frozen=True)
class InverseSquareRoot(Schedule, kind="cerebras_inverse_square_root"):
    """lr·scale/√max(t, warmup_steps). During the warm-up it is constant, and does not rise."""

    lr: Rate = 1.0
    scale: NonNegativeNumber = 1.0
    warmup_steps: PositiveNumber = 1.0

    def value(self, t: Array, xp: Namespace) -> Array:
        return self.lr * self.scale / xp.sqrt(xp.maximum(as_float(t, xp), self.warmup_steps))


@dataclasses.dataclass(frozen=True)
class SquareRestarts(Schedule, kind="cerebras_warm_restarts"):
    """Half a cosine for `T_0` steps. Then alternates `lr` and `eta_min`, for `T_0` steps each."""

    lr: Rate
    T_0: PositiveCount
    T_mult: PositiveCount = 1
    eta_min: SignedRate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.T_mult != 1:
            complaint = "can only be 1 in Cerebras. torch's scheduler of this name takes others"
            raise FieldError("CosineAnnealingWarmRestarts", "T_mult", complaint)

    def value(self, t: Array, xp: Namespace) -> Array:
        completed, _ = cycles(t, self.T_0, xp)
        first = CosineAnnealing(self.lr, self.T_0, self.eta_min).value(t, xp)
        return xp.where(completed == 0, first, xp.where(completed % 2 == 1, self.lr, self.eta_min))


@dataclasses.dataclass(frozen=True)
class FixedLambda(Schedule, kind="cerebras_lambda"):
    """lr²·(t/30)·0.95ᵗ. Cerebras' `LambdaLR` accepts no function, and always computes this."""

    lr: Rate

    def value(self, t: Array, xp: Namespace) -> Array:
        return self.lr * self.lr / 30 * as_float(t, xp) * power(0.95, t, xp)


@dataclasses.dataclass(frozen=True)
class EndlessOneCycle(Schedule, kind="cerebras_one_cycle"):
    """One cycle from `lr` up to `max_lr` and down to lr/final_div_factor.

    The last phase continues after `total_steps`: a cosine rises again, and a line goes below 0. Any
    `anneal_strategy` except "cos" means linear.
    """

    lr: Rate
    max_lr: Rate
    total_steps: PositiveCount = 1000
    pct_start: Annotated[float, number(ge=0, le=1)] = 0.3
    final_div_factor: Annotated[float, number(gt=0, allow_inf=True)] = 1e4
    three_phase: Flag = False
    anneal_strategy: str = "cos"

    def value(self, t: Array, xp: Namespace) -> Array:
        peak_step, last = self.pct_start * self.total_steps - 1, self.total_steps - 1
        back = [(2 * peak_step, self.lr)] if self.three_phase else []
        end = self.lr / self.final_div_factor
        steps, values = zip((0, self.lr), (peak_step, self.max_lr), *back, (last, end), strict=True)
        knots = Knots(
            steps, values, "cos" if self.anneal_strategy == "cos" else "linear", LAST_STEP
        )
        if knots.shape == "linear" or steps[-2] >= last:
            return knots.value(t, xp)
        # The same cosine, in a form that stays accurate at large steps.
        rebound = CosineAnnealing(end, last - steps[-2], eta_min=values[-2])
        return Sequential([knots, rebound], [last]).value(t, xp)
