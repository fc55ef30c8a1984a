"""Works out where a run stands, from what its optimizers and schedulers have counted."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from bridges.optimizers.source_state import count_of
from bridges.optimizers.wrappers import Unwrapped
from jaxoptim import schedules
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.fields import Count, PositiveCount, checked
from jaxoptim.schedules import Schedule


@dataclasses.dataclass(frozen=True)
class Clock:
    """The number of updates so far and in all, and how many pass between scheduler steps."""

    step: int
    total_steps: int | None
    every: int

    @property
    def position(self) -> int:
        return self.step // self.every

    @property
    def horizon(self) -> int | None:
        return None if self.total_steps is None else self.total_steps // self.every

    def in_updates(self, argument: Any) -> Any:
        """A hyper-parameter whose schedules count scheduler steps, made to count updates."""
        if isinstance(argument, tuple):
            return tuple(self.in_updates(part) for part in argument)
        if isinstance(argument, Schedule) and self.every > 1:
            return schedules.per_epoch(argument, self.every)
        return argument


def counted_updates(optimizers: Sequence[Unwrapped]) -> int | None:
    """The highest step count of any parameter or wrapper. Some optimizers keep none."""
    counts = [
        count_of(group, each.optimizer.state.get(param, {}))
        for each in optimizers
        for group in each.optimizer.param_groups
        for param in group["params"]
    ]
    counts += [each.calls for each in optimizers]  # These include what a parameter has missed.
    return max((count for count in counts if count is not None), default=None)


def position_of(scheduler: Any) -> int | None:
    """How often a scheduler has been stepped, if it says."""
    if type(scheduler) is torch.optim.lr_scheduler.ChainedScheduler:
        return position_of(scheduler._schedulers[0])
    if _is_stepped_by_fractions(scheduler):
        raise MigrationError(
            "CosineAnnealingWarmRestarts was stepped by fractions of an epoch, and does not record "
            "how many updates make one. Its smooth equal is jaxoptim.schedules."
            "cosine_annealing_warm_restarts(lr, T_0 * steps_per_epoch, ...): use that in recipe= "
            "for bridges.load, or give from_torch a scheduler with that T_0 and a plain step()."
        )
    position = getattr(scheduler, "last_epoch", None)
    return int(position) if isinstance(position, torch.Tensor) else position


def _is_stepped_by_fractions(scheduler: Any) -> bool:
    if not isinstance(scheduler, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts):
        return False
    # With a T_mult above 1, torch turns even a whole epoch into a float.
    elapsed: Any = scheduler.T_cur
    return isinstance(elapsed, float) and (scheduler.T_mult == 1 or not elapsed.is_integer())


def read_clock(
    counted: int | None,
    positions: Sequence[int | None],
    notes: list[str],
    *,
    step: int | None,
    total_steps: int | None,
    steps_per_epoch: int | None,
) -> Clock:
    """The clock that fits the counts and what the user has said, or an error that asks for more."""
    step = checked("from_torch", "step", step, Count | None)
    total_steps = checked("from_torch", "total_steps", total_steps, Count | None)
    every = checked("from_torch", "steps_per_epoch", steps_per_epoch, PositiveCount | None)
    known = sorted({position for position in positions if position is not None})
    if len(known) > 1:
        raise MigrationError(f"The schedulers stand at {known}. Pass those that step together.")
    updates = counted if step is None else step
    if known:
        updates = _reconcile(updates, known[0], every, notes, insist=step is not None)
    elif updates is None:
        notes.append("The optimizer has counted no steps, so run.step is 0. step= sets it.")
    clock = Clock(updates or 0, total_steps, every or 1)
    if total_steps is not None and total_steps < clock.step:
        raise MigrationError(
            f"total_steps is {total_steps}, but the run is at step {clock.step}. It counts the "
            "updates of the whole run, not those that are left."
        )
    return clock


def _reconcile(
    updates: int | None, position: int, every: int | None, notes: list[str], *, insist: bool
) -> int:
    """The step at which the schedule gives the rate that the scheduler has now."""
    if updates is not None and updates // (every or 1) == position:
        return updates
    facts = f"The optimizer has made {updates} updates, but the scheduler {position} steps"
    if updates is None:
        assumed = "after every update; steps_per_epoch=" if every is None else "just now; step="
        notes.append(
            f"The optimizer keeps no count. The scheduler is taken to have stepped {assumed} "
            "says otherwise."
        )
    elif every is None and updates >= 2 * max(position, 1):
        raise MigrationError(
            f"{facts}. If it steps once an epoch, pass steps_per_epoch=. If it steps after every "
            "update and was only attached late, pass steps_per_epoch=1."
        )
    elif not insist and position >= 2 * max(updates, 1):
        raise MigrationError(
            f"{facts}. If it steps after each micro-batch, pass accumulate=jaxoptim.Accumulation("
            f"n, schedule_clock='call'). If the updates were only skipped, pass step={position}."
        )
    elif (every or 1) > 1 and updates == (position + 1) * (every or 1):
        raise MigrationError(
            f"{facts}. It seems that an epoch has ended but scheduler.step() is still due. Call it "
            "first; for a file, load it into torch, step the scheduler and use from_torch."
        )
    elif insist or (every or 1) > 1:
        raise MigrationError(
            f"{facts}, which is not one step in {every or 1} updates. Check steps_per_epoch=, "
            "or give the updates since the scheduler began as step=."
        )
    else:
        notes.append(
            f"{facts}. run.step follows the scheduler; each parameter keeps its own count."
        )
    return position * (every or 1)
