"""pytorch-pretrained-bert's optimizer, and the schedule objects that its groups hold."""

import math
from typing import ClassVar

from torch import Tensor

from bridges.references.base import REQUIRED, Entries, Reference, average, clip_factor, zeros


class ConstantLR:
    """A factor on the rate at each step. The subclasses warm up, and then follow `after`."""

    def __init__(self, warmup: float = 0.002, t_total: float = -1) -> None:
        self.warmup, self.t_total = float(max(warmup, 0)), float(t_total)

    def get_lr(self, step: int) -> float:
        return 1.0


class WarmupConstantSchedule(ConstantLR):
    def get_lr(self, step: int) -> float:
        if self.t_total < 0:
            return 1.0
        x = self.progress(step)
        return (
            x / self.warmup
            if x < self.warmup
            else self.after((x - self.warmup) / (1 - self.warmup))
        )

    def progress(self, step: int) -> float:
        return step / self.t_total

    def after(self, done: float) -> float:
        return 1.0


class WarmupLinearSchedule(WarmupConstantSchedule):
    def after(self, done: float) -> float:
        return max(1 - done, 0.0)


class WarmupCosineSchedule(WarmupConstantSchedule):
    def __init__(self, warmup: float = 0.002, t_total: float = -1, cycles: float = 0.5) -> None:
        super().__init__(warmup, t_total)
        self.cycles = cycles

    def after(self, done: float) -> float:
        return (1 + math.cos(math.pi * self.half_turns(done))) / 2

    def half_turns(self, done: float) -> float:
        return 2 * self.cycles * done


class WarmupCosineWithHardRestartsSchedule(WarmupCosineSchedule):
    def __init__(self, warmup: float = 0.002, t_total: float = -1, cycles: float = 1.0) -> None:
        super().__init__(warmup, t_total, cycles)

    def half_turns(self, done: float) -> float:
        return self.cycles * done % 1


class WarmupCosineWithWarmupRestartsSchedule(WarmupCosineSchedule):
    def __init__(self, warmup: float = 0.002, t_total: float = -1, cycles: float = 1.0) -> None:
        super().__init__(warmup * cycles, t_total, cycles)

    def progress(self, step: int) -> float:
        return step / self.t_total * self.cycles % 1

    def half_turns(self, done: float) -> float:
        return done


SCHEDULES: dict[str, type[ConstantLR]] = {
    "none": ConstantLR,
    "warmup_constant": WarmupConstantSchedule,
    "warmup_linear": WarmupLinearSchedule,
    "warmup_cosine": WarmupCosineSchedule,
    "warmup_cosine_hard_restarts": WarmupCosineWithHardRestartsSchedule,
    "warmup_cosine_warmup_restarts": WarmupCosineWithWarmupRestartsSchedule,
}


class BertAdam(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": REQUIRED, "warmup": -1, "t_total": -1}
    ARGUMENTS |= {"schedule": "warmup_linear", "b1": 0.9, "b2": 0.999, "e": 1e-6}
    ARGUMENTS |= {"weight_decay": 0.01, "max_grad_norm": 1.0}
    LAZY: ClassVar[bool] = True

    def as_stored(self, arguments: Entries) -> Entries:
        settings = arguments.pop("warmup"), arguments.pop("t_total")
        if not isinstance(schedule := arguments["schedule"] or "none", str):
            return arguments
        return arguments | {"schedule": SCHEDULES[schedule](*settings)}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return {"step": 0} | zeros(p, "next_m", "next_v")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g = g * clip_factor(g.norm(), group["max_grad_norm"])
        m, v = (
            average(state["next_m"], g, group["b1"]),
            average(state["next_v"], g * g, group["b2"]),
        )
        rate = group["lr"] * group["schedule"].get_lr(state["step"])
        p -= rate * (m / (v.sqrt() + group["e"]) + group["weight_decay"] * p)
        state["step"] += 1
