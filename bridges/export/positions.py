"""Moves torch's schedulers by their own arithmetic, so that they hold the bits they would have."""

import bisect
import copy
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.optim import lr_scheduler as lrs

from bridges.export.contents import Contents
from bridges.schedulers.clock import position_of
from bridges.schedulers.plateaus import read_plateau
from jaxoptim.core.errors import MigrationError
from jaxoptim.schedules.compose import Product, Sequential
from jaxoptim.schedules.stretch import PerEpoch, Scaled


def family(scheduler: Any) -> Iterator[Any]:
    """A scheduler and all that are inside it."""
    yield scheduler
    for child in getattr(scheduler, "_schedulers", ()):
        yield from family(child)


def rebase(schedulers: Sequence[Any], index: int, group: dict[str, Any], rate: Any) -> bool:
    """Gives a group the rate from which the run's schedule starts. Says whether that is news."""
    members = [each for scheduler in schedulers for each in family(scheduler)]
    bases = set(_base_rates(rate))
    # The cyclic ones take their rates from their own arguments.
    plain = all(
        type(each).__module__ == lrs.__name__
        and not isinstance(each, lrs.CyclicLR | lrs.OneCycleLR)
        for each in members
    )
    if not (members and plain and len(bases) == 1) or torch.is_tensor(group["initial_lr"]):
        return False
    if (base := bases.pop()) == group["initial_lr"]:
        return False
    group["initial_lr"] = base
    for each in members:
        if hasattr(each, "base_lrs"):
            each.base_lrs[index] = base
    return True


def _base_rates(schedule: Any) -> list[float]:
    match schedule:
        case Product():  # Its other parts are bare factors.
            return _base_rates(schedule.schedules[0])
        case Sequential():
            return [rate for part in schedule.schedules for rate in _base_rates(part)]
        case Scaled():  # LambdaLR, or else a change by hand.
            return _base_rates(schedule.schedule) or [schedule.factor]
        case PerEpoch():
            return _base_rates(schedule.schedule)
    return [schedule.lr] if hasattr(schedule, "lr") else []


def move_to(
    optimizer: Any, schedulers: Sequence[Any], position: int, uncounted: int, *, afresh: bool
) -> None:
    """Steps the schedulers to `position`. One that keeps no count stands at `uncounted`."""
    starts = [uncounted if (known := position_of(each)) is None else known for each in schedulers]
    names = " with ".join(type(scheduler).__name__ for scheduler in schedulers)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch would warn that the optimizer never steps.
            if afresh or any(start > position for start in starts):
                _reset_rates(optimizer)
                for scheduler in schedulers:
                    _rewind(scheduler)
                starts = [0] * len(schedulers)
            for step in range(min(starts, default=position), position):
                for scheduler, start in zip(schedulers, starts, strict=True):
                    if step >= start:
                        scheduler.step()
    except Exception as error:
        raise MigrationError(
            f"{names} raised {error!r} on its way to the run's step {position}. Pass a fresh one "
            "that is built with the run's settings; steps_per_epoch= says how often it steps."
        ) from error


def _reset_rates(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        group["lr"] = copy.deepcopy(group["initial_lr"])


def _rewind(scheduler: Any) -> None:
    """Does again what the scheduler's constructor did."""
    if isinstance(scheduler, lrs.ChainedScheduler | lrs.SequentialLR):
        for child in scheduler._schedulers:
            _rewind(child)
    if isinstance(scheduler, lrs.SequentialLR):
        _reset_rates(scheduler.optimizer)
        scheduler.recursive_undo()
        scheduler.last_epoch = 0
        scheduler._schedulers[bisect.bisect_right(scheduler._milestones, 0)]._initial_step()
    elif not isinstance(scheduler, lrs.ChainedScheduler):
        if isinstance(scheduler, lrs.CosineAnnealingWarmRestarts):
            scheduler.T_cur, scheduler.T_i = -1, scheduler.T_0
        scheduler.last_epoch = -1
        scheduler._initial_step()


def restore_patience(
    plateaus: Sequence[Any],
    index: int,
    group: dict[str, Any],
    name: str,
    contents: Contents,
    notes: list[str],
) -> None:
    """Makes the run's cuts in one group's rate, and gives `ReduceLROnPlateau` its memory."""
    node = contents.plateaus.get(name)
    if node is None:
        if plateaus:
            notes.append(f"The run has no plateau for group {index}, but torch will have one.")
        return
    ours, recipe = contents.group(name), contents.recipe
    settings = (ours.plateau or recipe.plateau) if ours and recipe else None
    if settings is None:
        if not plateaus:
            raise MigrationError("The run lowers its rate on a plateau. Pass ReduceLROnPlateau.")
        settings = read_plateau(plateaus[0], index)
        group["lr"] = group.setdefault("initial_lr", group["lr"])
    patience = jax.device_get(node.patience)
    # A scheduler of our own makes the cuts, and reads a metric that is still waiting.
    stand_in = torch.optim.SGD([torch.zeros(())], lr=float(group["lr"]))
    values = {k: v for k, v in dataclasses.asdict(settings).items() if k not in ("start", "every")}
    own = lrs.ReduceLROnPlateau(stand_in, **values)
    for _ in range(int(patience.cuts)):
        own._reduce_lr(0)
    own.best = float(patience.best)
    if plateaus and patience.best.dtype.type(plateaus[0].best) == patience.best:
        own.best = plateaus[0].best  # It has more digits.
    own.num_bad_epochs = int(patience.num_bad_epochs)
    own.cooldown_counter = int(patience.cooldown_counter)
    if np.asarray(node.reported):
        own.step(float(node.metric))
    rate = stand_in.param_groups[0]["lr"]
    group["lr"] = torch.full_like(group["lr"], rate) if torch.is_tensor(group["lr"]) else rate
    if not plateaus:
        notes.append("The run has a plateau, but no scheduler was passed: the rate stays as it is.")
    for scheduler in plateaus:
        floor = values.pop("min_lr")
        for key in (*values, "mode_worse", "best", "num_bad_epochs", "cooldown_counter"):
            setattr(scheduler, key, getattr(own, key))
        if index < len(scheduler.min_lrs):
            scheduler.min_lrs[index] = floor
