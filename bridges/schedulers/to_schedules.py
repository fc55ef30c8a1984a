"""Converts live schedulers to schedules for the hyper-parameters of each group."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridges.description.notes import Level, Note, Question
from bridges.schedulers.closed_forms import Translator
from bridges.schedulers.family import NoClosedFormError, SchedulerFamily
from bridges.schedulers.members import groups_driven, label
from bridges.schedulers.outside_state import check_schedulers
from bridges.schedulers.positionless import Positionless
from bridges.schedulers.rates import is_rough, same_rates, sharing_rate
from bridges.schedulers.replay import PASS_LENGTH, History, ReplayError, replay
from jaxoptim import schedules
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.compose import FACTORS, Product
from jaxoptim.schedules.table import Table, too_long

Arguments = dict[str, Any]

# A closed form covers the whole run. This many steps check that the scheduler still follows it.
_CHECKED_STEPS = 200


def scheduled_arguments(
    schedulers: Sequence[Any],
    read: Callable[[dict[str, Any]], Arguments],
    *,
    position: int,
    horizon: int | None,
    notes: list[Note],
    families: Sequence[SchedulerFamily],
    shared: Sequence[Any] = (),
) -> list[Arguments]:
    """Returns each group's arguments, with a schedule for each one that will change.

    The schedules count scheduler steps.

    Args:
        schedulers: One or more schedulers that are stepped together, without a metric.
        read: Returns a group's arguments as plain numbers.
        position: How often the schedulers have been stepped.
        horizon: The position at which the run ends, if it is known.
        notes: Receives notes on what was assumed.
        families: The third-party schedulers that have closed forms.
        shared: Objects, such as the model, that must not be copied with a scheduler.
    """
    optimizer = schedulers[0].optimizer
    check_schedulers(schedulers, position, notes, shared)
    for scheduler in schedulers:
        if (driven := groups_driven(scheduler)) and driven < len(optimizer.param_groups):
            text = (
                f"Group {driven} was added after {label([scheduler])} was built, so the scheduler "
                "does not change its rate. Newer releases of torch refuse to step it."
            )
            notes.append(Note(text, level=Level.ASSUMPTION))
    future = _Future(optimizer, schedulers, read, position, horizon, families, shared)
    try:
        return future.closed_forms(notes)
    except NoClosedFormError as reason:
        cause = str(reason)
    return future.tables(cause, notes)


class _PositionlessFamily(SchedulerFamily):
    def owns(self, scheduler: Any) -> bool:
        return isinstance(scheduler, Positionless)

    def translate(self, scheduler: Any, index: int, group: Any) -> dict[str, Schedule]:
        return scheduler.translate(index)


@dataclasses.dataclass(frozen=True)
class _Future:
    optimizer: Any
    schedulers: Sequence[Any]
    read: Callable[[dict[str, Any]], Arguments]
    position: int
    horizon: int | None
    families: Sequence[SchedulerFamily]
    shared: Sequence[Any]

    def _replay(self, steps: int) -> History:
        return replay(self.optimizer, self.schedulers, steps, self.read, self.shared)

    def closed_forms(self, notes: list[Note]) -> list[Arguments]:
        """Returns closed forms, each checked against the next steps of a copy of the scheduler."""
        families = _PositionlessFamily(), *self.families
        family = next((f for f in families if any(map(f.owns, self.schedulers))), None)
        groups, edits = self.optimizer.param_groups, list[Note]()
        found = [
            self._of_torch(index, group, edits) if family is None else self._of(family, index)
            for index, group in enumerate(groups)
        ]
        for index, arguments in enumerate(found):
            if any(found[other]["lr"] != arguments["lr"] for other in sharing_rate(groups, index)):
                raise NoClosedFormError("it gives different rates to groups that share one tensor")
        remaining = _CHECKED_STEPS if self.horizon is None else self.horizon - self.position
        try:
            future = self._replay(min(remaining, _CHECKED_STEPS))
        except ReplayError as error:  # For example, OneCycleLR raises at its end.
            future = error.history
        # A family may compute in float32, and leave a stale value after `load_state_dict`.
        skip = 0 if family is None else 1
        for group, arguments, coming in zip(groups, found, future, strict=True):
            rough = family is not None or is_rough(group)
            if coming[skip:] and not _agrees(arguments, coming[skip:], self.position + skip, rough):
                raise NoClosedFormError(
                    "its current rate does not match its formula, as after a change by hand"
                )
        notes.extend(edits)
        return found

    def _of(self, family: SchedulerFamily, index: int) -> Arguments:
        group = self.optimizer.param_groups[index]
        arguments = self.read(group)
        for scheduler in self.schedulers:
            driven = family.translate(scheduler, index, group)
            arguments = arguments | {key: driven[key] for key in driven if key in arguments}
        return arguments

    def _of_torch(self, index: int, group: Arguments, notes: list[Note]) -> Arguments:
        shared = (*self.shared, self.optimizer)
        rate = Translator(index, group, self.horizon, shared, self.families).rate(self.schedulers)
        arguments, expected = self.read(group), float(rate(self.position))
        edited = not same_rates(expected, arguments["lr"], rough=is_rough(group))
        # If the formula has decayed to almost 0, the correction would be too large for float32.
        if edited and _only_factors(rate) and expected > 1e-20 * arguments["lr"]:
            text = f"The rate of group {index} was changed by hand, or the group was added late."
            notes.append(Note(f"{text} The change is kept."))
            rate = schedules.scaled(rate, arguments["lr"] / expected)
        return arguments | {"lr": rate} | _cycled_momentum(rate, arguments)

    def tables(self, reason: str, notes: list[Note]) -> list[Arguments]:
        """Steps a copy of the scheduler, and stores its values in tables."""
        name = label(self.schedulers)
        if self.horizon is None:
            self._replay(1)  # If it cannot be stepped at all, a length would not help.
            raise Question(f"{name} has no closed form: {reason}.", PASS_LENGTH)
        if problem := too_long(self.horizon - self.position):
            remedy = "Pass one of jaxoptim.schedules as {rate} instead, or lower {total_steps}."
            raise Question(f"{name} has no closed form: {reason}. {problem}", remedy)
        future = self._replay(self.horizon - self.position)
        notes.append(
            Note(
                f"{name} has no closed form ({reason}), so a copy of it was stepped into a table, "
                f"from its step {self.position} to {self.horizon}. Outside that range, the "
                "nearest value is used."
            )
        )
        found = [
            {key: self._table([arguments[key] for arguments in coming]) for key in coming[0]}
            for coming in future
        ]
        if self.horizon > self.position and found == [coming[0] for coming in future]:
            text = f"The step() of {name} changes nothing up to the end of the run."
            remedy = "If something else changes the rate, pass {rate} instead of the scheduler."
            notes.append(Note(text, remedy, Level.ASSUMPTION))
        return found

    def _table(self, values: Sequence[Any]) -> Any:
        if all(value == values[0] for value in values):
            return values[0]
        if isinstance(values[0], tuple):
            return tuple(self._table(part) for part in zip(*values, strict=True))
        return Table(values, start=self.position)


def _only_factors(rate: Schedule) -> bool:
    """Whether torch only multiplies the current rate, so that a change by hand persists."""
    parts = rate.schedules if isinstance(rate, Product) else [rate]
    return all(isinstance(part, FACTORS) for part in parts)


def _cycled_momentum(rate: Schedule, arguments: Arguments) -> Arguments:
    if not isinstance(rate, schedules.one_cycle | schedules.cyclic) or not rate.cycle_momentum:
        return {}
    if "betas" in arguments:
        return {"betas": (rate.momentum, *arguments["betas"][1:])}
    return {"momentum": rate.momentum} if "momentum" in arguments else {}


def _agrees(found: Any, coming: Sequence[Any], position: int, rough: bool) -> bool:
    if isinstance(found, dict | tuple):
        keys = found if isinstance(found, dict) else range(len(found))
        return all(_agrees(found[k], [c[k] for c in coming], position, rough) for k in keys)
    if not isinstance(found, Schedule):
        return all(value == found for value in coming)
    past = found(np.linspace(0, position, 100).astype(int))
    peak = np.abs([*coming, *past[np.isfinite(past)]]).max()
    return same_rates(found(position + np.arange(len(coming))), coming, peak=peak, rough=rough)
