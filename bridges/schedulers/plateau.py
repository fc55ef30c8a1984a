"""Converts the schedulers that follow a metric, in both directions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bridges.description.notes import Note, Question
from bridges.description.tensors import plain
from bridges.schedulers import greedy
from bridges.schedulers.rates import sharing_rate
from bridges.schedulers.replay import PASS_RATE, DummyOptimizer
from jaxoptim.core.errors import MigrationError
from jaxoptim.transforms.greedy import Greedy, GreedyMemory
from jaxoptim.transforms.plateau import Plateau, PlateauState

_SETTINGS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
_METHODS = ("step", "_reduce_lr", "_increase_lr", "_reset", "is_better", "_is_better")
_MEMORY = ("best", "num_bad_epochs", "cooldown_counter")


def is_plateau(scheduler_or_state: Any) -> bool:
    """Whether this is a `ReduceLROnPlateau` or a `GreedyLR`, or the state of one."""
    if isinstance(scheduler_or_state, Mapping):
        return "num_bad_epochs" in scheduler_or_state
    return isinstance(scheduler_or_state, ReduceLROnPlateau) or greedy.is_greedy(scheduler_or_state)


def read_plateau(scheduler: ReduceLROnPlateau, group_index: int) -> Plateau:
    """Returns the scheduler's settings for one group."""
    base = greedy.greedy_base(scheduler) or ReduceLROnPlateau
    for name in _METHODS:
        own = getattr(base, name, None)
        if own is not None and getattr(type(scheduler), name) is not own:
            raise Question(
                f"{type(scheduler).__name__} overrides {base.__name__}'s {name}, which jaxoptim "
                "cannot reproduce.",
                f"{PASS_RATE} Or leave it out, and call run.with_rate when the rate should change.",
            )
    if base is not ReduceLROnPlateau:
        return greedy.read_greedy(scheduler, group_index)
    if others := sharing_rate(scheduler.optimizer.param_groups, group_index):
        raise MigrationError(
            f"Groups {group_index} and {others[0]} share one tensor as their rate, which some "
            "releases of ReduceLROnPlateau reduce once for each group. In torch, give each group "
            "its own tensor with group['lr'] = group['lr'].clone(), and use from_torch."
        )
    floors = scheduler.min_lrs
    floor = floors[group_index] if group_index < len(floors) else scheduler.default_min_lr
    if floor is None:
        raise MigrationError(
            f"Group {group_index} was added after ReduceLROnPlateau was built, and has no min_lr. "
            "Append one to the scheduler's min_lrs, as torch also requires."
        )
    settings = {key: plain(getattr(scheduler, key)) for key in _SETTINGS}
    return Plateau(min_lr=plain(floor), **settings)


def plateau_memory(
    scheduler_or_state: Any, groups: Sequence[Any] = (), index: int = 0
) -> dict[str, Any]:
    """Returns the state that tracks the metric. Past changes are already in the groups' rates."""
    is_state = isinstance(scheduler_or_state, Mapping)
    if greedy.is_greedy(scheduler_or_state):
        state = scheduler_or_state if is_state else scheduler_or_state.state_dict()
        return greedy.greedy_memory(state, groups, index)
    state = scheduler_or_state if is_state else vars(scheduler_or_state)
    return {key: plain(state[key]) for key in _MEMORY if key in state}


def remembering(new: Any, saved: Mapping[str, Any], cuts: int) -> Any:
    """Fills a plateau's new state with the result of `plateau_memory` and its number of cuts."""
    if isinstance(new, GreedyMemory):
        return greedy.remembering(new, saved)
    values = {key: saved[key] for key in _MEMORY if key in saved} | {"cuts": cuts}
    return new._replace(**{k: jnp.asarray(v, getattr(new, k).dtype) for k, v in values.items()})


def restore_plateau(
    plateaus: Sequence[Any],
    index: int,
    group: dict[str, Any],
    settings: Plateau | None,
    state: PlateauState | None,
    notes: list[Note],
) -> None:
    """Applies the run's rate reductions to one group, and restores each `ReduceLROnPlateau`.

    Args:
        plateaus: The live `ReduceLROnPlateau` schedulers, if there are any.
        index: The group's number.
        group: The live group, with its rate before any reduction.
        settings: The recipe's plateau for this group, if the run has a recipe.
        state: The run's state for that plateau, or None.
        notes: Receives notes on what differs between the run and torch.
    """
    if state is None:
        if plateaus:
            notes.append(
                Note(f"The run has no plateau for group {index}, but torch will have one.")
            )
        return
    is_greedy = isinstance(state.patience, GreedyMemory)
    if any(greedy.is_greedy(each) != is_greedy for each in plateaus) or not (plateaus or settings):
        kind = "GreedyLR" if is_greedy else "ReduceLROnPlateau"
        raise MigrationError(f"The run changes its rate by a metric. Pass {kind} as the scheduler.")
    if not plateaus:
        text = "The run has a plateau, but no scheduler was passed: the rate stays as it is."
        notes.append(Note(text))
    if is_greedy:
        assert isinstance(settings, Greedy | None)
        greedy.restore_greedy(next(iter(plateaus), None), index, group, settings, state)
        return
    if settings is None:
        settings = read_plateau(plateaus[0], index)
        group["lr"] = group.setdefault("initial_lr", group["lr"])
    patience, rate = jax.device_get(state.patience), float(group["lr"])
    for _ in range(int(patience.cuts)):
        lower = max(rate * settings.factor, settings.min_lr)
        rate = lower if rate - lower > settings.eps else rate
    # A temporary scheduler processes a metric that was reported but not used yet.
    values = {k: v for k, v in dataclasses.asdict(settings).items() if k in (*_SETTINGS, "min_lr")}
    own = ReduceLROnPlateau(dummy := DummyOptimizer([{"lr": rate}]), **values)
    vars(own).update({key: plain(getattr(patience, key)) for key in _MEMORY})
    if plateaus and patience.best.dtype.type(plateaus[0].best) == patience.best:
        own.best = plateaus[0].best  # It has more digits.
    if state.reported:
        own.step(float(state.metric))
    rate = dummy.param_groups[0]["lr"]
    group["lr"] = torch.full_like(group["lr"], rate) if torch.is_tensor(group["lr"]) else rate
    for scheduler in plateaus:
        vars(scheduler).update({k: getattr(own, k) for k in (*_SETTINGS, *_MEMORY, "mode_worse")})
        if index < len(scheduler.min_lrs):
            scheduler.min_lrs[index] = settings.min_lr
