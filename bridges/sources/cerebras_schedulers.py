"""Translates Cerebras' live schedulers, of the rate and of the weight decay, into closed forms."""

from collections.abc import Mapping
from typing import Any

from bridges.description.tensors import plain
from bridges.schedulers import NoClosedFormError, SchedulerFamily
from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules import Schedule


class _Cerebras(SchedulerFamily):
    """Each scheduler overwrites one key in the groups that have its tags."""

    def owns(self, scheduler: Any) -> bool:
        return any(map(_is_cerebras, type(scheduler).__mro__))

    def translate(
        self, scheduler: Any, index: int, group: Mapping[str, Any]
    ) -> dict[str, Schedule]:
        key = getattr(scheduler, "param_group_key", "lr")
        kinds = type(scheduler.optimizer).__mro__
        if key == "weight_decay" and any(kind.__name__ == "Adam" for kind in kinds):
            raise MigrationError(
                f"{type(scheduler).__name__} gives Cerebras' Adam a decoupled weight decay in "
                "addition to its own l2_regularization_rate. jaxoptim supports either one, but "
                "not both. For the decoupled one, load the state into Cerebras' AdamW and pass "
                "that."
            )
        tags = getattr(scheduler, "param_group_tags", None)
        if tags is not None and set(tags).isdisjoint(group.get("tags", [None]) or ()):
            return {}
        return {key: _schedule(scheduler, index)}


def _is_cerebras(kind: type) -> bool:
    return kind.__module__.startswith(("cerebras.pytorch.", "cerebras_pytorch."))


def _schedule(scheduler: Any, index: int) -> Schedule:
    kind = type(scheduler)
    if not _is_cerebras(kind):
        raise NoClosedFormError(f"{kind.__name__} is not one of Cerebras' own schedulers")
    try:
        # A piecewise constant keeps its values only as a sequence of constants.
        entry = SCHEDULES.find(kind.__name__.replace("PiecewiseConstant", "Sequential"), "cerebras")
        return entry.build({key: _argument(scheduler, key, index) for key in entry.spelling})
    except (ConfigError, AttributeError, IndexError) as error:
        raise NoClosedFormError(f"its settings are unusual ({error})") from None


def _argument(scheduler: Any, key: str, index: int) -> Any:
    match key:
        case "schedulers":
            return [_schedule(part, index) for part in scheduler._schedulers]
        case "scheduler":
            return _schedule(scheduler._scheduler_nested, index)
        case "adjust_learning_rate":
            factors = getattr(scheduler, "lr_adjustment_scalars", None)
            return plain((factors or scheduler.adjustment_scalars)[index])
    return plain(getattr(scheduler, key if hasattr(scheduler, key) else f"_{key}"))


SCHEDULERS = _Cerebras()
