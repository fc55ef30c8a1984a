"""Reads config sections that a source passes to an optimizer as keyword arguments."""

from collections.abc import Mapping
from typing import Any

from jaxoptim.core.registry import Entry
from jaxoptim.dialects.messages import KeyPath, error_at, located
from jaxoptim.dialects.schema import check_blank, unquoted
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.cyclic import Cyclic
from jaxoptim.schedules.one_cycle import OneCycle


def read_keywords(entry: Entry, section: Mapping[str, Any], at: KeyPath) -> dict[str, Any]:
    """Checks the section as arguments of `entry`. Drops nulls and converts quoted numbers."""
    for key, value in section.items():
        if value is None and key in entry.spelling:
            check_blank((*at, key), entry.default(key))
    arguments = {key: value for key, value in unquoted(section).items() if value is not None}
    with located(*at):
        entry.build(arguments)
    return arguments


def refuse_set_elsewhere(
    section: Mapping[str, Any], setters: Mapping[str, str], at: KeyPath
) -> None:
    """Raises for an argument that the source passes itself, and names the key that sets it."""
    for key, setter in setters.items():
        if section.get(key) is not None:
            raise error_at((*at, key), f"is set by {setter}. Move it")


def cycled_momentum(schedule: Schedule) -> Schedule | None:
    """The schedule for the momentum, if torch's scheduler also cycles the momentum."""
    if isinstance(schedule, Cyclic | OneCycle) and schedule.cycle_momentum:
        return schedule.momentum
    return None


def with_momentum(
    entry: Entry, arguments: Mapping[str, Any], momentum: Schedule, at: KeyPath
) -> dict[str, Any]:
    """`arguments` with `momentum` as β₁ or as the momentum, for the scheduler at `at`."""
    if "betas" in entry.spelling:
        return {**arguments, "betas": (momentum, arguments.get("betas", entry.default("betas"))[1])}
    if "momentum" not in entry.spelling:
        complaint = f"needs a momentum or betas, but {entry.name} has neither. Set it to false"
        raise error_at((*at, "cycle_momentum"), complaint)
    return {**arguments, "momentum": momentum}
