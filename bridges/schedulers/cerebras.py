"""Translates Cerebras' live schedulers, of the rate and of the weight decay, into closed forms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridges.optimizers.classes import PACKAGES, entry_of
from bridges.optimizers.groups import DECOUPLED_IN_ADAM, plain
from bridges.schedulers.closed_forms import NoClosedFormError
from bridges.schedulers.scheduling import Arguments, Scheduling
from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules import Schedule

_CHECKED_STEPS = 200
_TOLERANCE = 1e-4  # They compute in float32.


def is_cerebras(scheduler: Any) -> bool:
    """Whether it is one of Cerebras' schedulers, or derives from one."""
    return any(base.__module__.startswith(PACKAGES["cerebras"]) for base in type(scheduler).__mro__)


class CerebrasScheduling(Scheduling):
    """Each scheduler sets one key of the groups that carry its tags, whatever was there before."""

    def _closed_forms(self, live: list[Arguments], notes: list[str]) -> list[Arguments]:
        keys = [getattr(scheduler, "param_group_key", "lr") for scheduler in self.schedulers]
        if "weight_decay" in keys and entry_of(self.optimizer).name == "Adam":
            raise MigrationError(DECOUPLED_IN_ADAM)
        remaining = _CHECKED_STEPS if self.horizon is None else self.horizon - self.position
        future = self._replay(min(remaining, _CHECKED_STEPS))
        found = []
        for index, group in enumerate(self.optimizer.param_groups):
            driven = {
                key: _translate(scheduler, index)
                for key, scheduler in zip(keys, self.schedulers, strict=True)
                if _drives(scheduler, group)
            }
            for key, schedule in driven.items():
                # Not the value of now: after `load_state_dict`, that is stale until the next step.
                self._check(schedule, [arguments.get(key) for arguments in future[index][1:]])
            found.append(live[index] | driven)
        return found

    def _check(self, schedule: Schedule, coming: Sequence[Any]) -> None:
        values = schedule(self.position + 1 + np.arange(len(coming)))
        past = schedule(np.linspace(0, self.position, 1000).astype(int))
        peak = np.abs(np.concatenate([past, values])).max()
        if not np.allclose(values, np.array(coming, float), rtol=0, atol=_TOLERANCE * peak):
            raise NoClosedFormError("it has left its formula")


def _drives(scheduler: Any, group: Mapping[str, Any]) -> bool:
    tags = getattr(scheduler, "param_group_tags", None)
    return tags is None or not set(tags).isdisjoint(group.get("tags", [None]) or ())


def _translate(scheduler: Any, index: int) -> Schedule:
    kind = type(scheduler)
    if not kind.__module__.startswith(PACKAGES["cerebras"]):
        raise NoClosedFormError(f"{kind.__name__} is not one of Cerebras' own schedulers")
    try:
        # A piecewise constant keeps its values only as a sequence of constants.
        entry = SCHEDULES.find(kind.__name__.replace("PiecewiseConstant", "Sequential"), "cerebras")
        return entry.build({key: _argument(scheduler, key, index) for key in entry.spelling})
    except (ConfigError, AttributeError) as error:
        raise NoClosedFormError(f"its settings are unusual ({error})") from None


def _argument(scheduler: Any, key: str, index: int) -> Any:
    match key:
        case "schedulers":
            return [_translate(part, index) for part in scheduler._schedulers]
        case "scheduler":
            return _translate(scheduler._scheduler_nested, index)
        case "adjust_learning_rate":
            factors = getattr(scheduler, "lr_adjustment_scalars", None)
            return plain((factors or scheduler.adjustment_scalars)[index])
    return plain(getattr(scheduler, key if hasattr(scheduler, key) else f"_{key}"))
