"""The objects that `Accelerator.prepare` returns. The Hugging Face Trainer uses them too."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from bridges.description.runs import Loop, Settings
from bridges.sources.source import Source, Unwrapped, Wrapper, steps_as


def holds_schedules(groups: Iterable[Settings]) -> bool:
    """Whether a skipped update also skips the scheduler. A fused optimizer hides its skips."""
    return not any(group.get("fused") for group in groups)


class _AcceleratedOptimizer(Wrapper):
    def matches(self, optimizer: Any) -> bool:
        return steps_as(optimizer, "AcceleratedOptimizer")

    def unwrap(self, wrapper: Any, parts: Unwrapped) -> Unwrapped:
        window = wrapper.gradient_state.num_steps
        arguments = {"accumulate": window} if window > 1 else {}
        loop = Loop(
            "the Accelerator's settings",
            holds_schedules=holds_schedules(parts.groups),
            arguments=arguments,
        )
        return dataclasses.replace(parts, scaler=wrapper.scaler, loop=loop)


def _unwrap_scheduler(wrapper: Any) -> tuple[Any, int] | None:
    if not steps_as(wrapper, "AcceleratedScheduler"):
        return None
    if wrapper.split_batches or not wrapper.step_with_optimizer:
        return wrapper.scheduler, 1
    return wrapper.scheduler, wrapper.optimizers[0].accelerator_state.num_processes


SOURCE = Source(
    "accelerate", wrappers=[_AcceleratedOptimizer()], unwrap_scheduler=_unwrap_scheduler
)
