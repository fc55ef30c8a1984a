"""timm's schedulers. A step is what the loop passes to them: an epoch, or a count of updates."""

import abc
import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from jaxoptim.core import elementary
from jaxoptim.core.fields import (
    AS_TUPLE,
    Count,
    FieldError,
    Flag,
    NonNegativeNumber,
    Number,
    PositiveNumber,
    Rate,
    number,
)
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules import step_arithmetic as steps
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace, Schedule

_Class = TypeVar("_Class", bound=type[Any])
# The first says when the loop steps the scheduler. The others do nothing without noise_range_t.
_IGNORED = frozenset({"t_in_epochs", "initialize", "noise_pct", "noise_std", "noise_seed"})
_SHORTEST_CYCLE = 1e-6


def _register(name: str) -> Callable[[_Class], _Class]:
    def enter(cls: _Class) -> _Class:
        SCHEDULES.register("timm", name)(cls)
        SCHEDULES.put(dataclasses.replace(SCHEDULES.find(name, "timm"), ignored=_IGNORED))
        return cls

    return enter


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WarmedUp(Schedule):
    """A line from `warmup_lr_init` for `warmup_t` steps, then a decay; all times `lr_scale`."""

    lr: Rate
    warmup_t: NonNegativeNumber = 0
    warmup_lr_init: Rate = 0.0
    lr_scale: Rate = 1.0
    noise_range_t: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_range_t is not None:
            complaint = (
                "asks for noise from torch's generator, which has no closed form. Leave it out, or "
                "pass timm's scheduler to bridges.from_torch with total_steps= to list its rates"
            )
            raise FieldError("timm's scheduler", "noise_range_t", complaint)

    def value(self, t: Array, xp: Namespace) -> Array:
        rate = self._after_warmup(t, xp)
        if self.warmup_t:
            done = steps.progress(t, self.warmup_t, xp)[0]
            rising = self.warmup_lr_init + done * (self._peak(xp) - self.warmup_lr_init)
            rate = xp.where(steps.reached(t, self.warmup_t, xp), rate, rising)
        return self.lr_scale * rate

    def _after_warmup(self, t: Array, xp: Namespace) -> Array:
        if getattr(self, "warmup_prefix", True):
            shift = min(self.warmup_t, LAST_STEP)
            t = xp.maximum(t - (int(shift) if shift == int(shift) else shift), 0)
        return self._decayed(t, xp)

    def _peak(self, xp: Namespace) -> Array:
        """The rate that the warm-up aims at."""
        return self.lr

    @abc.abstractmethod
    def _decayed(self, t: Array, xp: Namespace) -> Array:
        """The rate at the decay's own steps `t`."""


@_register("StepLRScheduler")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(_WarmedUp, kind="timm.step"):
    """timm's `StepLRScheduler`: a warm-up, then a factor of `decay_rate` every `decay_t` steps."""

    decay_t: PositiveNumber
    decay_rate: NonNegativeNumber = 1.0
    warmup_prefix: Flag = True

    def _decayed(self, t: Array, xp: Namespace) -> Array:
        return self.lr * steps.power(self.decay_rate, steps.cycles(t, self.decay_t, xp)[0], xp)


@_register("MultiStepLRScheduler")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiStep(_WarmedUp, kind="timm.multi_step"):
    """timm's `MultiStepLRScheduler`: a warm-up, then a factor of `decay_rate` at each `decay_t`.

    As in timm, each reduction comes one step before its entry in `decay_t`.
    """

    decay_t: Annotated[Sequence[NonNegativeNumber], AS_TUPLE]
    decay_rate: NonNegativeNumber = 1.0
    warmup_prefix: Flag = True

    def _decayed(self, t: Array, xp: Namespace) -> Array:
        entries = sorted(self.decay_t)
        reached = steps.how_many_reached(t, [math.ceil(each) - 1 for each in entries], xp)
        # timm bisects the list as it is given, so an unsorted list has other counts of cuts.
        cuts = [0, *(bisect.bisect_right(self.decay_t, each) for each in entries)]
        return self.lr * xp.asarray(np.float64(self.decay_rate) ** np.array(cuts), float)[reached]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InCycles(_WarmedUp):
    """Decays to `lr_min` in `cycle_limit` cycles, each `cycle_mul` times as long as the last."""

    t_initial: PositiveNumber
    lr_min: Rate = 0.0
    cycle_mul: PositiveNumber = 1.0
    cycle_decay: NonNegativeNumber = 1.0
    cycle_limit: Count = 1
    warmup_prefix: Flag = False

    def _decayed(self, t: Array, xp: Namespace) -> Array:
        if self.cycle_mul == 1:
            cycle, elapsed = steps.cycles(t, self.t_initial, xp)
            done, left = steps.progress(elapsed, self.t_initial, xp)
            is_over = steps.reached(cycle, self.cycle_limit, xp)
        else:
            firsts, starts = _cycle_starts(self.t_initial, self.cycle_mul, self.cycle_limit)
            cycle = steps.how_many_reached(t, firsts[1:], xp)
            is_over = cycle >= len(firsts) - 1
            cycle = xp.minimum(cycle, len(firsts) - 2)
            whole = np.minimum(np.floor(starts), LAST_STEP).astype(np.int32)

            def since(at: Array) -> Array:
                return steps.as_float(t - xp.asarray(whole)[at], xp) - xp.asarray(rest)[at]

            rest, length = np.array(starts) - whole, xp.asarray(np.diff(starts))[cycle]
            done, left = (xp.clip(x / length, 0, 1) for x in (since(cycle), -since(cycle + 1)))
            is_over |= self.cycle_limit == 0
        top = self.lr * steps.power(self.cycle_decay, cycle, xp)
        rate = self.lr_min + (top - self.lr_min) * self._height(done, left, xp)
        return xp.where(is_over, self.lr_min, rate)

    @abc.abstractmethod
    def _height(self, done: Array, left: Array, xp: Namespace) -> Array:
        """From 1 down to 0, given the shares of the cycle that are done and left."""


@functools.lru_cache(maxsize=64)
def _cycle_starts(length: float, growth: float, limit: int) -> tuple[list[int], list[float]]:
    """Each cycle's first whole step, and its exact start. The last entries mark the end."""

    def cycle_at(t: int) -> float:
        inside = 1 - t / length * (1 - growth)
        return math.log(inside, growth) if inside > 0 else math.inf

    firsts, starts = [0], [0.0]
    for cycle in range(1, max(limit, 1) + 1):
        starts.append(starts[-1] + length * growth ** (cycle - 1))
        # timm takes a logarithm, whose rounding can put a boundary one step late.
        near = math.floor(starts[-1])
        firsts.append(next((t for t in (near, near + 1) if cycle_at(t) >= cycle), near + 2))
        if starts[-1] > LAST_STEP or starts[-1] - starts[-2] < _SHORTEST_CYCLE:
            break
    return firsts, starts


def _one_minus_power(done: Array, left: Array, k: float, xp: Namespace) -> Array:
    """1 − doneᵏ, accurate at both ends."""
    if k == 1:
        return left
    log = xp.where(done < 0.5, elementary.log(done), elementary.log1p(-left))
    return xp.abs(elementary.expm1(k * log))


@_register("CosineLRScheduler")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Cosine(_InCycles, kind="timm.cosine"):
    """timm's `CosineLRScheduler`: a warm-up, then half a cosine to `lr_min` in `t_initial` steps.

        lr_min + (lr − lr_min)·(1 + cos(π·x^k_decay))/2          x is the share of the cycle done

    The warm-up counts towards x, unless `warmup_prefix` is set. There are `cycle_limit` cycles.
    Each is `cycle_mul` times as long as the one before, and starts `cycle_decay` times as high.
    """

    k_decay: PositiveNumber = 1.0

    def _height(self, done: Array, left: Array, xp: Namespace) -> Array:
        return steps.half_cosine(_one_minus_power(done, left, self.k_decay, xp), xp)


@_register("PolyLRScheduler")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Poly(_InCycles, kind="timm.poly"):
    """timm's `PolyLRScheduler`: the warm-up and cycles of `CosineLRScheduler`, with a power.

    lr_min + (lr − lr_min)·(1 − x^k_decay)^power
    """

    power: NonNegativeNumber = 0.5
    k_decay: PositiveNumber = 1.0

    def _height(self, done: Array, left: Array, xp: Namespace) -> Array:
        return elementary.power(_one_minus_power(done, left, self.k_decay, xp), self.power)


@_register("TanhLRScheduler")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Tanh(_InCycles, kind="timm.tanh"):
    """timm's `TanhLRScheduler`: the cycles of `CosineLRScheduler`, with a tanh.

        lr_min + (lr − lr_min)·(1 − tanh z)/2          z goes from lb to ub in each cycle

    The warm-up ends on this curve, or at `lr` with `warmup_prefix`.
    """

    lb: Number = -7.0
    ub: Number = 3.0

    def _height(self, done: Array, left: Array, xp: Namespace) -> Array:
        return elementary.reciprocal(1 + elementary.exp(2 * (self.lb * left + self.ub * done)))

    def _peak(self, xp: Namespace) -> Array:
        end = steps.as_float(self.warmup_t, xp)
        return self.lr if self.warmup_prefix else self._decayed(end, xp)


@_register("WSDLRScheduler")
@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmupStableDecay(_WarmedUp, kind="timm.wsd"):
    """timm's `WSDLRScheduler`: a warm-up, a stable phase, and a decay to `lr_min`.

    The two later phases take `t_initial` steps together, and the decay takes the last `decay_t`.
    `stable_fn` and `decay_fn` set their shapes.
    """

    t_initial: PositiveNumber
    decay_t: PositiveNumber
    lr_min: Rate = 0.0
    stable_fn: Literal["constant", "rsqrt", "power"] = "constant"
    stable_timescale: PositiveNumber | None = None
    stable_power: PositiveNumber = 0.5
    decay_fn: Literal["linear", "1-sqrt", "cosine", "power", "exp"] = "1-sqrt"
    decay_power: PositiveNumber = 0.5
    decay_ratio: Annotated[float, number(gt=0, lt=1)] = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay_t > self.t_initial:
            complaint = f"should be at most t_initial, {self.t_initial:g}, but is {self.decay_t:g}"
            raise FieldError("WSDLRScheduler", "decay_t", complaint)
        if self.stable_fn != "constant" and not (self.stable_timescale or self.warmup_t):
            raise FieldError("WSDLRScheduler", "stable_timescale", "is needed without a warm-up")

    def _decayed(self, t: Array, xp: Namespace) -> Array:
        stable = self.lr
        if self.stable_fn != "constant":
            elapsed = steps.as_float(t, xp) / (self.stable_timescale or self.warmup_t)
            exponent = 0.5 if self.stable_fn == "rsqrt" else self.stable_power
            stable = stable * elementary.power(1 + elapsed, -exponent)
        done = xp.clip(steps.since(t, self.t_initial - self.decay_t, xp) / self.decay_t, 0, 1)
        left = xp.clip(-steps.since(t, self.t_initial, xp) / self.decay_t, 0, 1)
        return self.lr_min + xp.maximum(stable - self.lr_min, 0) * self._height(done, left, xp)

    def _height(self, done: Array, left: Array, xp: Namespace) -> Array:
        if self.decay_fn == "cosine":
            return steps.half_cosine(left, xp)
        if self.decay_fn == "exp":
            ratio = self.decay_ratio
            return elementary.expm1(-left * math.log(ratio)) * (ratio / (1 - ratio))
        exponent = {"linear": 1, "1-sqrt": 0.5, "power": self.decay_power}[self.decay_fn]
        return _one_minus_power(done, left, exponent, xp)
