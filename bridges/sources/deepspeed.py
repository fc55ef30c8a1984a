"""DeepSpeed's FusedAdam and DeepSpeedCPUAdam, and its warm-up schedulers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import plain
from bridges.description.weights import Weight
from bridges.schedulers import NoClosedFormError, SchedulerFamily
from bridges.schedulers.closed_forms import GivenSchedule
from bridges.sources.equivalent import Equivalent
from bridges.sources.slot_forms import Count
from bridges.sources.source import LookAlike, Source
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.deepspeed import WarmupCosineLR, WarmupDecayLR, WarmupLR

_SETTINGS = {"lr", "betas", "eps", "weight_decay", "bias_correction"}
_SCHEDULES = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}


class _Adam(Equivalent):
    """The attribute `adam_w_mode` says whether the decay is decoupled. It is never saved."""

    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        return self is _DECOUPLED and "max_grad_norm" not in saved.groups[0]

    def for_object(self, optimizer: Any) -> TorchOptimizer:
        return _DECOUPLED if optimizer.adam_w_mode else _COUPLED

    def as_current(self, group: Settings) -> Settings:
        return {**group, "amsgrad": False}  # DeepSpeedCPUAdam stores it, and never reads it.

    def read_arguments(self, group: Settings) -> dict[str, Any]:
        if not group["bias_correction"]:
            raise ConfigError(f"{self} has bias_correction=False, which jaxoptim does not support.")
        return super().read_arguments(self.as_current(group))

    def read_state(
        self, group: Settings, states: Mapping[Weight, Slots], updates: int
    ) -> tuple[dict[Weight, Slots], Slots]:
        found, shared = super().read_state(group, states, updates)
        if "step" in group:  # FusedAdam keeps one count for the group, in its last parameter.
            count = max((slots["step"] for slots in found.values() if slots), default=0)
            found = {weight: own and {**own, "step": count} for weight, own in found.items()}
        return found, shared

    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        moments = {key: slots[key].to(param).contiguous() for key in ("exp_avg", "exp_avg_sq")}
        return {"step": slots["step"], **moments} if slots["step"] else {}


def _record(name: str, *classes: str) -> _Adam:
    return _Adam(
        OPTIMIZERS.find(name, "torch"),
        {"exp_avg", "exp_avg_sq"},
        Count.NUMBER,
        packages=["deepspeed"],
        classes=classes,
        stores=["bias_correction"],
        optional=["amsgrad", "maximize", "decoupled_weight_decay"],
    )


_DECOUPLED = _record("AdamW", "FusedAdam", "DeepSpeedCPUAdam")
_COUPLED = _record("Adam", "L2Adam")


def schedule_of(name: str, arguments: Mapping[str, Any], index: int, lr: float) -> Schedule:
    """Builds one group's schedule from a scheduler's arguments. `lr` is the initial rate."""
    own = {k: v[index] if isinstance(v, list | tuple) else v for k, v in arguments.items()}
    own.pop("last_batch_iteration", None)
    peak = "lr" if name == "WarmupCosineLR" else "warmup_max_lr"
    if own.get(peak) is None:
        own[peak] = 1e-3 if name == "WarmupDecayLR" else lr
    return _SCHEDULES[name](**own)


class _Schedulers(SchedulerFamily):
    names = tuple(_SCHEDULES)

    def build(
        self, name: str, arguments: Mapping[str, Any], optimizer: Any, total_steps: int | None
    ) -> Any:
        groups = enumerate(optimizer.param_groups)
        rates = [schedule_of(name, arguments, index, plain(group["lr"])) for index, group in groups]
        if not any(getattr(rate, "lr", 0) or getattr(rate, "warmup_max_lr", 0) for rate in rates):
            raise ConfigError(
                "its peak rate is not saved. Add warmup_max_lr, or lr for WarmupCosineLR"
            )
        return GivenSchedule(optimizer, rates)

    def owns(self, scheduler: Any) -> bool:
        return type(scheduler).__module__ == "deepspeed.runtime.lr_schedules"

    def translate(
        self, scheduler: Any, index: int, group: Mapping[str, Any]
    ) -> dict[str, Schedule]:
        if (name := type(scheduler).__name__) not in _SCHEDULES:
            raise NoClosedFormError(f"{name} is not one of DeepSpeed's warm-up schedulers")
        attributes = {"warmup_min_lr": "min_lrs", "warmup_max_lr": "max_lrs", "lr": "org_lrs"}
        keys = [field.name for field in dataclasses.fields(_SCHEDULES[name])]
        arguments = {key: getattr(scheduler, attributes.get(key, key)) for key in keys}
        return {"lr": schedule_of(name, arguments, index, 0.0)}


_L2 = "DeepSpeed's Adam with adam_w_mode=False, whose name here is deepspeed.L2Adam,"
SOURCE = Source(
    "deepspeed",
    [_DECOUPLED, _COUPLED],
    look_alikes=[
        LookAlike(_L2, keys, {"exp_avg"}) for keys in (_SETTINGS, {*_SETTINGS, "amsgrad"})
    ],
    schedulers=_Schedulers(),
)
