"""Sorts the schedulers that a caller passed by the optimizer that each drives."""

from collections.abc import Sequence
from typing import Any

from jaxoptim.core.errors import MigrationError


def as_list(objects: Any) -> list[Any]:
    """One object, several or None, as a list."""
    return list(objects) if isinstance(objects, list | tuple) else [objects] * (objects is not None)


def schedulers_of(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> list[list[Any]]:
    """Each optimizer's own schedulers. None may be left over."""
    for scheduler in schedulers:
        if not any(_drives(scheduler, optimizer) for optimizer in optimizers):
            raise MigrationError(
                f"The {type(scheduler).__name__} does not drive this optimizer. Pass the scheduler "
                "that was built on it."
            )
    return [[each for each in schedulers if _drives(each, optimizer)] for optimizer in optimizers]


def _drives(scheduler: Any, optimizer: Any) -> bool:
    """Whether it was built on this optimizer, or on the one that this wraps."""
    target = getattr(scheduler, "optimizer", None)
    return target is optimizer or target is getattr(optimizer, "optimizer", optimizer)
