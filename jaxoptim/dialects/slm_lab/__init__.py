"""The spec files of SLM-Lab, v4 and v5. `jaxoptim.hogwild` replaces its asynchronous workers."""

from collections.abc import Mapping
from typing import Any

import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.entry_points import Optimizer, shows_usage
from jaxoptim.dialects.facts import count_fact
from jaxoptim.dialects.reading import with_facts
from jaxoptim.dialects.schema import NonNegative, parse
from jaxoptim.dialects.slm_lab.clock import Clock
from jaxoptim.dialects.slm_lab.nets import read_scheduler
from jaxoptim.dialects.slm_lab.translation import KEYS as KEYS
from jaxoptim.dialects.slm_lab.translation import detect as detect
from jaxoptim.dialects.slm_lab.translation import translate
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.functions import as_schedule

__all__ = ["get_lr_scheduler", "get_optim", "translate"]

_OPTIM_USAGE = (
    "An optimizer in JAX holds no network, so call tx = get_optim(optim_spec, lr_scheduler_spec, "
    "clip_grad_val), and then state = tx.init(params)."
)
_SCHEDULER_USAGE = (
    "In jaxoptim a schedule is part of its optimizer: call get_optim(optim_spec, "
    "lr_scheduler_spec). For only the schedule, call get_lr_scheduler(lr, lr_scheduler_spec)."
)


@shows_usage(_OPTIM_USAGE)
def get_optim(
    optim_spec: Mapping[str, Any] | None = None,
    lr_scheduler_spec: Mapping[str, Any] | None = None,
    clip_grad_val: float | None = None,
    **facts: Any,
) -> optax.GradientTransformationExtraArgs:
    """SLM-Lab's `get_optim`: the optimizer of one network, including its schedule and clipping.

    `facts` are the keywords of `translate`. A schedule needs `frames_per_iteration`.
    """
    is_spec = optim_spec is None or (
        isinstance(optim_spec, Mapping) and ("name" in optim_spec or not lr_scheduler_spec)
    )
    if "net" in facts or not is_spec:
        raise ConfigError(f"get_optim got a network, or a spec without a name. {_OPTIM_USAGE}")
    net = {"lr_scheduler_spec": lr_scheduler_spec, "clip_grad_val": clip_grad_val}
    return Optimizer(
        *with_facts(translate, facts, "slm_lab")({"optim_spec": optim_spec, **net}).build()
    )


@shows_usage(_SCHEDULER_USAGE)
def get_lr_scheduler(
    lr: float, lr_scheduler_spec: Mapping[str, Any] | None, steps_per_schedule: int = 1
) -> Schedule:
    """SLM-Lab's `get_lr_scheduler`, as a function of the scheduler's own step count.

    Args:
        lr: The learning rate of the optimizer.
        lr_scheduler_spec: The spec. None or an empty spec gives a constant rate.
        steps_per_schedule: The number of frames in one step, for `LinearToZero` and `LinearToMin`.
            Leave it at 1 to call the schedule with the frame number, as v4 does.
    """
    if hasattr(lr, "update") or hasattr(lr, "param_groups"):
        raise ConfigError(f"get_lr_scheduler got an optimizer. {_SCHEDULER_USAGE}")
    lr = parse(NonNegative, lr, ("lr",))
    if not lr_scheduler_spec:
        return as_schedule(lr)
    clock = Clock(5, count_fact(steps_per_schedule, "steps_per_schedule"))
    return read_scheduler(lr_scheduler_spec, lr, lambda: clock, ("lr_scheduler_spec",))[0]
