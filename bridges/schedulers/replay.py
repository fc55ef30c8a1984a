"""Steps a copy of a scheduler to learn what it will do, and leaves the original as it is."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxoptim.core.errors import MigrationError


def replay(
    optimizer: torch.optim.Optimizer,
    schedulers: Sequence[Any],
    steps: int,
    read: Callable[[dict[str, Any]], dict[str, Any]],
    shared: Sequence[Any] = (),
) -> list[list[dict[str, Any]]]:
    """For each group, what `read` finds in it now and after each of `steps` scheduler steps.

    `shared` lists objects, such as the model, that a scheduler may refer to but that are not to
    be copied with it.
    """
    stand_in = stand_in_for(optimizer)
    memo = {id(optimizer): stand_in} | {id(item): item for item in shared}
    memo |= dict(zip(map(id, optimizer.param_groups), stand_in.param_groups, strict=True))
    names = " and ".join(type(scheduler).__name__ for scheduler in schedulers)
    history = [[read(group)] for group in stand_in.param_groups]
    try:
        copies = copy.deepcopy(list(schedulers), memo)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch would warn that the optimizer never steps.
            for _ in range(steps):
                for scheduler in copies:
                    scheduler.step()
                for values, group in zip(history, stand_in.param_groups, strict=True):
                    values.append(read(group))
    except Exception as error:
        raise ReplayError(names, error, history) from error
    return history


class ReplayError(MigrationError):
    """The copy failed. `history` holds what it gave until then."""

    def __init__(self, names: str, error: Exception, history: list[list[dict[str, Any]]]) -> None:
        super().__init__(
            f"A copy of {names} raised {error!r} after {len(history[0]) - 1} further steps. It "
            "must take step() without arguments up to total_steps. Lower total_steps, or leave "
            "the scheduler out."
        )
        self.history = history


def stand_in_for(optimizer: torch.optim.Optimizer) -> Any:
    """An optimizer of the same class that has hyper-parameters of its own, and no state."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state={}, defaults=dict(optimizer.defaults))
    stand_in.param_groups = [
        {key: _own_copy(value) for key, value in group.items()} for group in optimizer.param_groups
    ]
    return stand_in


def _own_copy(value: Any) -> Any:
    # torch writes a tensor rate in place, and in float32.
    is_number = isinstance(value, torch.Tensor) and value.numel() == 1
    return value.item() if is_number else copy.copy(value)
