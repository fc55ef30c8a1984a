"""Moves torch's schedulers with their own arithmetic, so that their state is exact bit for bit."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Question
from bridges.schedulers.members import children, groups_known, label, members, position_of
from bridges.schedulers.positionless import Positionless
from bridges.schedulers.replay import first_groups, quietly
from jaxoptim.schedules.compose import Product, Sequential
from jaxoptim.schedules.stretch import PerEpoch, Scaled


def rebase(schedulers: Sequence[Any], index: int, group: dict[str, Any], rate: Any) -> bool:
    """Gives a group the base rate of the run's schedule. Returns whether that changed anything."""
    for positionless in (each for each in schedulers if isinstance(each, Positionless)):
        positionless.follow(rate)
    parts, bases = list(members(*schedulers)), set(_base_rates(rate))
    # The cyclic ones take their rates from their own arguments.
    has_base = all(
        type(each).__module__ == lrs.__name__ and type(each) not in (lrs.CyclicLR, lrs.OneCycleLR)
        for each in parts
    )
    if not has_base or len(bases) != 1 or index >= (groups_known(*schedulers) or 0):
        return False
    old, base = group.get("initial_lr"), bases.pop()
    if torch.is_tensor(old) or base == old:
        return False
    group["initial_lr"] = base
    for each in parts:
        if hasattr(each, "base_lrs"):
            each.base_lrs[index] = base
    return True


def _base_rates(schedule: Any) -> list[float]:
    match schedule:
        case Product():  # Its other parts are only factors.
            return _base_rates(schedule.schedules[0])
        case Sequential():
            return [rate for part in schedule.schedules for rate in _base_rates(part)]
        case Scaled():  # LambdaLR, or else a change by hand.
            return _base_rates(schedule.schedule) or [schedule.factor]
        case PerEpoch():
            return _base_rates(schedule.schedule)
    return [schedule.lr] if hasattr(schedule, "lr") else []


def seek(
    optimizer: Any, schedulers: Sequence[Any], position: int, uncounted: int, *, restart: bool
) -> None:
    """Steps live schedulers to `position`. Restarts them if `restart` or if they are past it.

    A scheduler without a count is assumed to be at `uncounted`. The caller must set the groups that
    were added after the schedulers were built, because nothing records when they were added.
    """
    for positionless in (each for each in schedulers if isinstance(each, Positionless)):
        positionless.go_to(position)
    schedulers = [each for each in schedulers if not isinstance(each, Positionless)]
    starts = [uncounted if (known := position_of(each)) is None else known for each in schedulers]
    try:
        with quietly(), first_groups(optimizer, groups_known(*schedulers)):
            if restart or any(start > position for start in starts):
                for group in optimizer.param_groups:
                    group["lr"] = copy.deepcopy(group.get("initial_lr", group["lr"]))
                for scheduler in schedulers:
                    _rewind(scheduler)
                starts = [0] * len(schedulers)
            for step in range(min(starts, default=position), position):
                for scheduler, start in zip(schedulers, starts, strict=True):
                    if step >= start:
                        scheduler.step()
    except Exception as error:
        raise Question(
            f"{label(schedulers)} raised {error!r} on its way to the run's step {position}.",
            "Pass a fresh one that is built with the run's settings, and use {steps_per_epoch} "
            "to say how often it steps. Leave out a scheduler whose step() needs an argument.",
        ) from error


def _rewind(scheduler: Any) -> None:
    """Repeats what the scheduler's constructor did."""
    for child in (parts := children(scheduler)):
        _rewind(child)
    if isinstance(scheduler, lrs.SequentialLR):
        lrs.SequentialLR.__init__(scheduler, scheduler.optimizer, [*parts], scheduler._milestones)
    elif not isinstance(scheduler, lrs.ChainedScheduler):
        scheduler.last_epoch = -1
        scheduler._initial_step()
