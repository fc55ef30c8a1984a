"""From timm's flags to its schedules, as its `create_scheduler_v2` goes."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.schema import (
    Count,
    Flag,
    NonNegative,
    Positive,
    PositiveCount,
    one_of,
    parse,
)
from jaxoptim.dialects.sections import NullableSection
from jaxoptim.schedules import Schedule, timm

_IN_CYCLES = ("cosine", "poly", "tanh")
_STABLE = ("wsd", "rsqrt")
_NAMES = (*_IN_CYCLES, *_STABLE, "step", "multistep", "constant", "plateau", "none")


class RateFlags(NullableSection):
    """The flags for the schedule, with the script's defaults."""

    sched: Annotated[str, one_of(*_NAMES)] = "cosine"
    sched_on_updates: Flag = False
    epochs: PositiveCount = 300
    warmup_epochs: NonNegative = 5
    warmup_lr: NonNegative = 1e-5
    warmup_prefix: Flag = False
    min_lr: NonNegative = 0.0
    cooldown_epochs: Count = 0
    decay_epochs: NonNegative | None = None
    decay_milestones: tuple[NonNegative, ...] = (90, 180, 270)
    decay_rate: NonNegative = 0.1
    lr_cycle_mul: Positive = 1.0
    lr_cycle_decay: NonNegative = 0.5
    lr_cycle_limit: Count = 1
    lr_k_decay: Positive = 1.0
    lr_decay_fn: str | None = None
    lr_stable_timescale: Positive | None = None

    @property
    def total_epochs(self) -> int:
        """The epochs that the script runs, with cycles, a warm-up in front and the cool-down."""
        length, cycles, growth = float(self.epochs), max(self.lr_cycle_limit, 1), self.lr_cycle_mul
        if self.sched in _IN_CYCLES:
            length *= cycles if growth == 1 else (growth ** min(cycles, 100) - 1) / (growth - 1)
        cooldown = self.cooldown_epochs if self.sched in (*_IN_CYCLES, *_STABLE) else 0
        return math.floor(length + (self.warmup_epochs if self.warmup_prefix else 0)) + cooldown

    def schedule(self, lr: float, lr_scale: float, steps_per_epoch: int) -> Schedule:
        """One group's rate. It counts updates under `sched_on_updates`, and else epochs."""
        unit = steps_per_epoch if self.sched_on_updates else 1
        common: dict[str, Any] = {"lr": lr, "lr_scale": lr_scale, "warmup_lr_init": self.warmup_lr}
        common["warmup_t"] = self.warmup_epochs * unit
        if self.sched in _STABLE:
            return self._stable(unit, common)
        common["warmup_prefix"] = self.warmup_prefix
        match self.sched:
            case "constant":
                return timm.Step(decay_t=1, **common)
            case "step":
                period = 90 if self.decay_epochs is None else self.decay_epochs
                return timm.Step(decay_t=period * unit, decay_rate=self.decay_rate, **common)
            case "multistep":
                cuts = [epoch * unit for epoch in self.decay_milestones]
                return timm.MultiStep(decay_t=cuts, decay_rate=self.decay_rate, **common)
        common |= {"t_initial": self.epochs * unit, "lr_min": self.min_lr}
        common |= {f"cycle_{k}": getattr(self, f"lr_cycle_{k}") for k in ("mul", "decay", "limit")}
        match self.sched:
            case "cosine":
                return timm.Cosine(k_decay=self.lr_k_decay, **common)
            case "poly":
                return timm.Poly(power=self.decay_rate, k_decay=self.lr_k_decay, **common)
            case "tanh":
                return timm.Tanh(**common)
        raise ConfigError(f"sched is {self.sched!r}, which is no function of the step.")

    def _stable(self, unit: int, common: Mapping[str, Any]) -> Schedule:
        length = self.epochs * unit - (0 if self.warmup_prefix else common["warmup_t"])
        decay, is_flat = (
            0.2 if self.decay_epochs is None else self.decay_epochs,
            self.sched == "wsd",
        )
        shapes: dict[str, Any] = {
            "stable_fn": "constant" if is_flat else "rsqrt",
            "decay_fn": self.lr_decay_fn or ("1-sqrt" if is_flat else "linear"),
        }
        return timm.WarmupStableDecay(
            t_initial=length,
            decay_t=round(decay * (length if 0 < decay < 1 else unit)),
            lr_min=self.min_lr,
            stable_timescale=self.lr_stable_timescale and self.lr_stable_timescale * unit,
            **shapes,
            **common,
        )


def read_rates(config: Mapping[str, Any], at: KeyPath = ()) -> RateFlags:
    """Those flags, from all of the script's."""
    if config.get("lr_noise") is not None:
        complaint = "draws noise from torch's generator, which has no closed form here"
        raise error_at((*at, "lr_noise"), f"{complaint}. Remove it to train without noise")
    return parse(RateFlags, {k: config[k] for k in RateFlags.model_fields if k in config}, at)
