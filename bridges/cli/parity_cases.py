"""The settings under which `jaxoptim parity` checks each optimizer and schedule."""

import inspect
from typing import Any

import torch

import jaxoptim
from bridges.parity.optimizer import check_parity
from bridges.parity.report import ParityReport
from bridges.references import reference
from bridges.sources import kind_of_entry
from jaxoptim.core.registry import SCHEDULES, Entry

_RATE = 0.1
# Each applies to every optimizer that has the argument, so that all its terms are tested.
_SETTINGS = {"weight_decay": 0.01, "momentum": 0.9, "amsgrad": True, "lr_decay": 0.01, "t0": 10}
_WARM_UP = ("LinearLR", {"start_factor": 0.1, "total_iters": 20})
_DECAY = ("ExponentialLR", {"gamma": 0.99})
_SCHEDULES: dict[str, dict[str, Any]] = dict([_WARM_UP, _DECAY]) | {
    "ChainedScheduler": {"schedulers": [_WARM_UP, _DECAY]},
    "ConstantLR": {"factor": 0.3, "total_iters": 20},
    "CosineAnnealingLR": {"T_max": 70, "eta_min": 0.01},
    "CosineAnnealingWarmRestarts": {"T_0": 10, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": _RATE, "step_size_up": 15, "cycle_momentum": False},
    "LambdaLR": {"lr_lambda": lambda step: 1 / (1 + step / 50)},
    "MultiStepLR": {"milestones": [20, 90], "gamma": 0.5},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.99},
    "OneCycleLR": {"max_lr": _RATE, "total_steps": 200, "cycle_momentum": False},
    "PolynomialLR": {"total_iters": 150, "power": 2.0},
    "SequentialLR": {"schedulers": [_WARM_UP, _DECAY], "milestones": [20]},
    "StepLR": {"step_size": 30, "gamma": 0.5},
}


def can_check(entry: Entry) -> bool:
    """False for a class that the installed torch lacks, or whose package is not installed."""
    return entry in SCHEDULES or kind_of_entry(entry).is_installed


def check(entry: Entry, dtype: str | None, steps: int | None) -> ParityReport:
    """Compares an optimizer with its torch class, or a schedule with its scheduler under SGD."""
    if entry in SCHEDULES:
        case = entry.name, _SCHEDULES[entry.name]
        length = case[1].get("total_steps")  # torch raises after this step.

        def scheduled(params: Any) -> Any:
            optimizer = torch.optim.SGD(params, lr=_RATE)
            return optimizer, _scheduler(optimizer, *case)

        steps = min(steps, length) if steps and length else steps
        return check_parity(scheduled, jaxoptim.sgd(_schedule(*case)), steps=steps, dtype=dtype)
    settings: dict[str, Any] = {k: v for k, v in _SETTINGS.items() if k in entry.spelling}
    if "lr" in entry.spelling and entry.default("lr") is inspect.Parameter.empty:
        settings["lr"] = 0.01
    settings |= kind_of_entry(entry).parity_settings
    theirs: Any = reference(entry.source, entry.name)
    ours = entry.build(settings)
    return check_parity(lambda params: theirs(params, **settings), ours, steps=steps, dtype=dtype)


def _scheduler(optimizer: Any, name: str, arguments: dict[str, Any]) -> Any:
    if parts := arguments.get("schedulers"):
        arguments = arguments | {"schedulers": [_scheduler(optimizer, *part) for part in parts]}
    return getattr(torch.optim.lr_scheduler, name)(optimizer=optimizer, **arguments)


def _schedule(name: str, arguments: dict[str, Any]) -> Any:
    if parts := arguments.get("schedulers"):
        arguments = arguments | {"schedulers": [_schedule(*part) for part in parts]}
    return jaxoptim.schedule(name, lr=_RATE, **arguments)
