"""Inspects a live scheduler: its parts, its position and the groups that it drives."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Question
from bridges.description.tensors import plain
from bridges.schedulers.positionless import Positionless

# These keep a list with an entry for each group, and compute nothing for any other group.
_BY_LIST = (lrs.LambdaLR, lrs.MultiplicativeLR, lrs.CosineAnnealingWarmRestarts, lrs.CyclicLR)


def children(scheduler: Any) -> Sequence[Any]:
    """Returns the parts of a sequence or a chain. torch has no public name for them."""
    return getattr(scheduler, "_schedulers", ())


def members(*schedulers: Any) -> Iterator[Any]:
    """Yields the schedulers and all their nested parts."""
    for scheduler in schedulers:
        yield scheduler
        yield from members(*children(scheduler))


def label(schedulers: Sequence[Any]) -> str:
    """Returns the schedulers' names, for a message."""
    return " with ".join(
        s.name if isinstance(s, Positionless) else type(s).__name__ for s in schedulers
    )


def groups_known(*schedulers: Any) -> int | None:
    """Returns the number of groups when the schedulers were built, if they record it."""
    lists = [getattr(each, "base_lrs", None) for each in members(*schedulers)]
    return min((len(each) for each in lists if isinstance(each, list)), default=None)


def groups_driven(scheduler: Any) -> int | None:
    """Returns the number of groups that it drives, or None for all, including later ones."""
    return groups_known(scheduler) if type(scheduler) in _BY_LIST else None


def position_of(scheduler: Any) -> int | None:
    """Returns how often a scheduler has been stepped, if it records that."""
    if isinstance(scheduler, lrs.ChainedScheduler):
        return position_of(children(scheduler)[0])
    if _is_stepped_by_fractions(scheduler):
        raise Question(
            "CosineAnnealingWarmRestarts was stepped by fractions of an epoch, and does not "
            "record how many updates an epoch has.",
            "Instead of the scheduler, pass {rate} with "
            "jaxoptim.schedules.cosine_annealing_warm_restarts(lr, T_0 * steps_per_epoch, "
            "T_mult, eta_min).",
        )
    position = plain(getattr(scheduler, "last_epoch", None))
    return int(float(position)) if isinstance(position, Real) else None


def _is_stepped_by_fractions(scheduler: Any) -> bool:
    if not isinstance(scheduler, lrs.CosineAnnealingWarmRestarts):
        return False
    # With a T_mult above 1, torch turns even a whole epoch into a float.
    elapsed: Any = scheduler.T_cur
    return isinstance(elapsed, float) and (scheduler.T_mult == 1 or not elapsed.is_integer())
