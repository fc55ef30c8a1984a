"""Carries `ReduceLROnPlateau` over."""

from typing import Any

import jax.numpy as jnp
from torch.optim.lr_scheduler import ReduceLROnPlateau

from jaxoptim.core.errors import MigrationError
from jaxoptim.core.state import map_states
from jaxoptim.transforms.plateau import Plateau, PlateauState

_SETTINGS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")


def read_plateau(scheduler: ReduceLROnPlateau, group_index: int) -> Plateau:
    """The settings for one group."""
    for method in ("step", "_reduce_lr", "_is_better"):
        if getattr(type(scheduler), method) is not getattr(ReduceLROnPlateau, method):
            raise MigrationError(
                f"{type(scheduler).__name__} changes ReduceLROnPlateau's {method}, which jaxoptim "
                "cannot follow. Leave it out, and wrap run.tx in your own scheduler."
            )
    late = group_index >= len(scheduler.min_lrs)  # The group was added after the scheduler.
    min_lr: Any = scheduler.default_min_lr if late else scheduler.min_lrs[group_index]
    return Plateau(min_lr=min_lr, **{key: getattr(scheduler, key) for key in _SETTINGS})


def with_patience(state: Any, scheduler: ReduceLROnPlateau) -> Any:
    """`state` with the scheduler's memory. Past cuts are already in the group's rate."""

    def fill(node: PlateauState) -> PlateauState:
        remembered = {
            key: jnp.asarray(getattr(scheduler, key), getattr(node.patience, key).dtype)
            for key in ("best", "num_bad_epochs", "cooldown_counter")
        }
        return node._replace(patience=node.patience._replace(**remembered))

    return map_states(fill, state, PlateauState)
