"""timm's schedulers, live or from their state dicts. The loop passes them the epoch or update."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.notes import Question
from bridges.description.tensors import plain
from bridges.schedulers import NoClosedFormError, Positionless, Rebuilt, SchedulerFamily
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.registry import SCHEDULES, Entry
from jaxoptim.schedules import Schedule

BUILD_IT = (
    "Pass as {scheduler} a function that builds timm's own on an optimizer, and {total_steps}. Or "
    "pass {rate} with a function of the update's number."
)
# What each of them saves beside the arguments of its schedule.
_COMMON = {"param_group_field", "_initial_param_group_field", "base_values", "metric", "optimizer"}
_COMMON |= {"noise_type", "warmup_steps", "class_name"}


class _Live(Positionless):
    def __init__(self, scheduler: Any) -> None:
        by_epoch = bool(getattr(scheduler, "t_in_epochs", True))
        super().__init__(scheduler.optimizer, type(scheduler).__name__, by_epoch)
        self._scheduler = scheduler

    def set_step(self, step: int) -> None:
        own = self._scheduler
        (own.step if self.by_epoch else own.step_update)(step, own.metric)

    def schedules(self) -> Sequence[Schedule]:
        state = vars(self._scheduler)
        if not _is_timms(type(self._scheduler)) or (entry := _entry(state)) is None:
            raise NoClosedFormError("it is not one of timm's current schedulers")
        return _schedules(entry, state, self.optimizer.param_groups)


class _Timm(SchedulerFamily):
    def positionless(self, scheduler: Any) -> Positionless | None:
        bases = [kind.__name__ for kind in type(scheduler).__mro__ if _is_timms(kind)]
        if "PlateauLRScheduler" in bases:
            raise Question(
                "timm's PlateauLRScheduler depends on a metric, and is not carried over.",
                "Pass {scheduler} to keep the rate, and add a jaxoptim.Plateau to the recipe.",
                scheduler=False,
            )
        return _Live(scheduler) if "Scheduler" in bases else None

    def positionless_from_state(
        self, state: Mapping[Any, Any], optimizer: Any
    ) -> Positionless | None:
        entry = _entry(state)
        if entry is None or state.get("class_name", entry.name) != entry.name:
            return None
        try:
            rates = _schedules(entry, state, optimizer.param_groups)
        except NoClosedFormError as reason:
            raise Question(f"timm's {entry.name} has no closed form: {reason}.", BUILD_IT) from None
        return Rebuilt(optimizer, entry.name, bool(state["t_in_epochs"]), rates)


def _is_timms(kind: type) -> bool:
    return kind.__module__.startswith("timm.scheduler.")


def _entry(state: Mapping[Any, Any]) -> Entry | None:
    """The schedule whose class has just these attributes."""
    if not {"base_values", "t_in_epochs"} <= state.keys():
        return None
    is_list = isinstance(state.get("decay_t"), list | tuple)
    for entry in (each for each in SCHEDULES if each.source == "timm"):
        keys = state.keys() - _COMMON - entry.ignored
        if keys == entry.spelling.keys() - {"lr", "lr_scale"} and is_list == (
            "Multi" in entry.name
        ):
            return entry
    return None


def _schedules(entry: Entry, state: Mapping[Any, Any], groups: Sequence[Any]) -> list[Schedule]:
    if state["noise_range_t"] is not None:
        raise NoClosedFormError("it adds noise to the rate")
    arguments = {key: plain(state[key]) for key in entry.spelling if key in state}
    try:
        return [
            entry.build(arguments | {"lr": plain(base), "lr_scale": plain(g.get("lr_scale", 1.0))})
            for base, g in zip(state["base_values"], groups, strict=False)
        ]
    except (ConfigError, TypeError) as error:
        raise NoClosedFormError(f"its settings are unusual ({error})") from None


SCHEDULERS = _Timm()
