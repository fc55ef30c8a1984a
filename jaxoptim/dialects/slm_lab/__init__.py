"""The spec files of SLM-Lab, v4 and v5. Its asynchronous workers are `jaxoptim.hogwild`."""

from collections.abc import Mapping
from typing import Any

import optax

from jaxoptim.dialects.schema import NonNegative, parse
from jaxoptim.dialects.sections import count_fact
from jaxoptim.dialects.slm_lab.clock import Clock
from jaxoptim.dialects.slm_lab.nets import read_scheduler
from jaxoptim.dialects.slm_lab.translation import detect as detect
from jaxoptim.dialects.slm_lab.translation import translate
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.functions import as_schedule

__all__ = ["get_lr_scheduler", "get_optim", "translate"]


def get_optim(
    optim_spec: Mapping[str, Any] | None = None,
    lr_scheduler_spec: Mapping[str, Any] | None = None,
    clip_grad_val: float | None = None,
    **facts: Any,
) -> optax.GradientTransformationExtraArgs:
    """SLM-Lab's `get_optim` for one network, with its schedule and clipping inside.

    `facts` are as for `translate`. A schedule needs `frames_per_iteration`.
    """
    net = {"lr_scheduler_spec": lr_scheduler_spec, "clip_grad_val": clip_grad_val}
    return translate({"optim_spec": optim_spec, **net}, **facts).build()


def get_lr_scheduler(
    lr: float, lr_scheduler_spec: Mapping[str, Any] | None, steps_per_schedule: int = 1
) -> Schedule:
    """SLM-Lab's `get_lr_scheduler`, as a function of the scheduler's own count of steps.

    Args:
        lr: The optimizer's rate.
        lr_scheduler_spec: The spec. None or an empty one gives a constant rate.
        steps_per_schedule: The frames to a step, for `LinearToZero` and `LinearToMin`. Leave it
            at 1 to call the schedule with the frame, as v4 does.
    """
    lr = parse(NonNegative, lr, ("lr",))
    if not lr_scheduler_spec:
        return as_schedule(lr)
    clock = Clock(5, count_fact(steps_per_schedule, "steps_per_schedule"))
    return read_scheduler(lr_scheduler_spec, lr, lambda: clock, ("lr_scheduler_spec",))[0]
