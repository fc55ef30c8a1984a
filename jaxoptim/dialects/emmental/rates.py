"""Emmental's warm-up and schedulers, as closed forms of the number of batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxoptim.core.errors import suggestion
from jaxoptim.dialects.emmental import quirks as quirk
from jaxoptim.dialects.emmental.config import UNLOGGED_METRIC
from jaxoptim.dialects.emmental.settings import Settings
from jaxoptim.dialects.keywords import cycled_momentum, refuse_set_elsewhere
from jaxoptim.dialects.messages import KeyPath, error_at, located
from jaxoptim.dialects.schema import unquoted
from jaxoptim.schedules import by_name
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.compose import Sequential
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.schedules.geometric import MultiStep
from jaxoptim.schedules.stretch import PerEpoch, Scaled
from jaxoptim.schedules.warmups import WarmedUp, linear_decay
from jaxoptim.transforms.plateau import Plateau

# torch's class for each, with Emmental's defaults where torch has none.
_TORCH: dict[str, tuple[str, dict[str, Any]]] = {
    "exponential": ("ExponentialLR", {"gamma": 0.9}),
    "step": ("StepLR", {"step_size": 1}),
    "multi_step": ("MultiStepLR", {"milestones": [1000]}),
    "cosine_annealing": ("CosineAnnealingLR", {}),
    "cyclic": ("CyclicLR", {"base_lr": 1e-3, "max_lr": 0.1}),
    "one_cycle": ("OneCycleLR", {"max_lr": 0.1}),
}
_SET_ELSEWHERE = {
    "lr": "optimizer_config.lr",
    "source": "lr_scheduler",
    "eta_min": "min_lr",
    **dict.fromkeys(("T_max", "total_steps"), "n_steps or n_epochs"),
}
_PER_GROUP = ("base_lr", "max_lr", "base_momentum", "max_momentum")
_PLATEAU_KEYS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")


class Rates(NamedTuple):
    """A group's learning rate, and its momentum if the scheduler also controls that."""

    lr: float | Schedule
    momentum: Schedule | None = None


def rates(settings: Settings, lr: float, index: int, n_groups: int) -> Rates:
    """The rates of group number `index`, whose optimizer was given the rate `lr`."""
    name, warmup, period = settings.scheduler.lr_scheduler, settings.warmup_steps, settings.period
    floor = settings.scheduler.min_lr if index == 0 and name is not None else 0.0
    if name in (None, "plateau"):
        if not warmup and floor <= lr:
            return Rates(lr)
        return Rates(WarmedUp(as_schedule(lr), lr, warmup, 1, floor, 0.0 if warmup else lr))

    scheduler = _scheduler(settings, lr, index, n_groups)
    if (momentum := cycled_momentum(scheduler)) is not None:
        if waited := warmup // period:
            momentum = Sequential([as_schedule(momentum(0)), momentum], [waited])
        momentum = _every(momentum, period)
    if not warmup and not floor:
        return Rates(_every(scheduler, period), momentum)
    first = float(scheduler(0))
    if warmup and name not in ("linear", "one_cycle"):
        # Building torch's scheduler sets the rate once more, after the warm-up has set it to 0.
        first = lr if name == "cyclic" else 0.0
    return Rates(WarmedUp(scheduler, lr, warmup, period, floor, first), momentum)


def plateau(settings: Settings) -> Plateau | None:
    """The plateau scheduler, if the config has one."""
    config, at = settings.scheduler, (*settings.scheduler_at, "plateau_config")
    if config.lr_scheduler != "plateau":
        return None
    options = _options(settings, "plateau")
    options.pop("metric", None)
    for key in options.keys() - _PLATEAU_KEYS:
        raise error_at((*at, key), f"is an unknown key. {suggestion(key, _PLATEAU_KEYS)}")
    options |= {"start": settings.warmup_steps, "every": settings.period}
    with located(*at):
        return Plateau(**options, min_lr=config.min_lr)


def rate_quirks(settings: Settings, n_groups: int) -> Iterator[str]:
    """The quirks of Emmental's schedules that affect this config."""
    config, warmup = settings.scheduler, settings.warmup_steps
    name = config.lr_scheduler
    if warmup and name in ("linear", "cyclic", "one_cycle"):
        yield quirk.FIRST_BATCH
    if name in ("linear", "cosine_annealing", "one_cycle") and (
        settings.period > 1 or (warmup and name != "linear")
    ):
        yield quirk.STOPS_SHORT
    if config.min_lr and name is None:
        yield quirk.NO_FLOOR
    elif config.min_lr and n_groups > 1 and name not in ("plateau", "cosine_annealing"):
        yield quirk.FIRST_GROUP
    metric = config.plateau_config.get("metric") or UNLOGGED_METRIC
    if name == "plateau" and metric == UNLOGGED_METRIC:
        yield quirk.METRIC


def scheduler_at(settings: Settings) -> KeyPath:
    """The path of the chosen scheduler's own section."""
    return (*settings.scheduler_at, f"{settings.scheduler.lr_scheduler}_config")


def _scheduler(settings: Settings, lr: float, index: int, n_groups: int) -> Schedule:
    """The main scheduler, as a function of the number of times that it has been stepped."""
    name, chosen_at = settings.scheduler.lr_scheduler, (*settings.scheduler_at, "lr_scheduler")
    if callable(name):
        with located(*chosen_at):
            return Scaled(as_schedule(name, settings.total_steps), lr)
    if name == "linear":
        return linear_decay(lr, settings.length(chosen_at), settings.warmup_steps)

    torch_name, defaults = _TORCH[name]
    options = _options(settings, name)
    refuse_set_elsewhere(options, _SET_ELSEWHERE, scheduler_at(settings))
    arguments = {"lr": lr, **defaults, **options}
    if name == "cosine_annealing":
        arguments |= {"T_max": settings.length(chosen_at), "eta_min": settings.scheduler.min_lr}
    if name == "one_cycle":
        arguments["total_steps"] = settings.length(chosen_at)
    for key in _PER_GROUP:
        if isinstance(values := arguments.get(key), list):
            if len(values) != n_groups:
                complaint = f"should be one number, or one for each of {n_groups} groups"
                raise error_at((*scheduler_at(settings), key), f"{complaint}, but is {values}")
            arguments[key] = values[index]
    with located(*scheduler_at(settings)):
        schedule = by_name.schedule(torch_name, **arguments)
    if isinstance(schedule, MultiStep) and settings.warmup_steps:
        # The warm-up overwrites the rate, so a milestone at step 0 has no effect.
        return MultiStep(lr, [step for step in schedule.milestones if step], schedule.gamma)
    return schedule


def _options(settings: Settings, name: str) -> dict[str, Any]:
    section = unquoted(getattr(settings.scheduler, f"{name}_config"))
    names = ("mode", "threshold_mode", "anneal_strategy", "scale_mode")
    return {
        key: value.lower() if key in names and isinstance(value, str) else value
        for key, value in section.items()
        if value is not None
    }


def _every(schedule: Schedule, period: int) -> Schedule:
    return schedule if period == 1 else PerEpoch(schedule, period)
