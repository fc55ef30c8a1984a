"""Gives each group's hyper-parameters the schedules that torch's schedulers would drive."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridges.optimizers.classes import entry_of
from bridges.optimizers.groups import read_arguments
from bridges.schedulers.closed_forms import NoClosedFormError, Translator
from bridges.schedulers.replay import ReplayError, replay
from jaxoptim import schedules
from jaxoptim.core.errors import MigrationError
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.compose import FACTORS, Product
from jaxoptim.schedules.table import Table

Arguments = dict[str, Any]

_CHECKED_STEPS = 1000


def tolerance_of(group: Mapping[str, Any]) -> float:
    """How far torch's recursion may drift from a closed form. A tensor rate drifts far more."""
    return 1e-4 if torch.is_tensor(group["lr"]) else 1e-9


@dataclasses.dataclass(frozen=True)
class Scheduling:
    """An optimizer's schedulers, and where they stand. Steps here are the schedulers' own.

    Attributes:
        optimizer: The optimizer that they drive.
        schedulers: Those that are stepped without a metric.
        position: How often they have been stepped.
        horizon: The position at which the run ends, if it is known.
        model: The model, which is not to be copied along with a scheduler.
    """

    optimizer: torch.optim.Optimizer
    schedulers: Sequence[Any]
    position: int
    horizon: int | None
    model: Any = None

    def arguments(self, notes: list[str]) -> list[Arguments]:
        """Each group's arguments, with a schedule for whatever will change."""
        live = [self._read(group) for group in self.optimizer.param_groups]
        if not self.schedulers:
            return live
        try:
            return self._closed_forms(live, notes)
        except NoClosedFormError as reason:
            return self._tables(str(reason), notes)

    @property
    def _label(self) -> str:
        return " with ".join(type(scheduler).__name__ for scheduler in self.schedulers)

    @functools.cached_property
    def _read(self) -> Any:
        return functools.partial(read_arguments, entry_of(self.optimizer))

    def _replay(self, steps: int) -> list[list[Arguments]]:
        return replay(self.optimizer, self.schedulers, steps, self._read, [self.model])

    def _closed_forms(self, live: list[Arguments], notes: list[str]) -> list[Arguments]:
        """Closed forms, each held against what a copy of the scheduler does next."""
        groups = self.optimizer.param_groups
        rates = [
            Translator(i, g, self.horizon, (self.model, self.optimizer)).rate(self.schedulers)
            for i, g in enumerate(groups)
        ]
        remaining = _CHECKED_STEPS if self.horizon is None else self.horizon - self.position
        try:
            future = self._replay(min(remaining, _CHECKED_STEPS))
        except ReplayError as error:  # OneCycleLR, for one, raises at its end.
            future = error.history
        found, edits = [], []
        for index, (rate, arguments, coming) in enumerate(zip(rates, live, future, strict=True)):
            tolerance = tolerance_of(groups[index])
            expected = rate(self.position)
            edited = abs(arguments["lr"] - expected) > tolerance * abs(expected)
            if edited and expected and _only_factors(rate):
                edits.append(
                    f"The rate of group {index} was changed by hand, or the group added late; the "
                    "change is kept."
                )
                rate = schedules.scaled(rate, arguments["lr"] / expected)
            found.append(arguments | {"lr": rate} | _cycled_momentum(rate, arguments))
            if not _agrees(found[-1], coming, self.position, tolerance):
                raise NoClosedFormError(
                    "it has left its formula, as after a change of rate by hand"
                )
        notes.extend(edits)
        return found

    def _tables(self, reason: str, notes: list[str]) -> list[Arguments]:
        if self.horizon is None:
            raise MigrationError(
                f"{self._label} has no closed form: {reason}. Pass total_steps=, the number of "
                "updates in the whole run, to have its values listed up to there."
            )
        future = self._replay(self.horizon - self.position)
        notes.append(
            f"{self._label} has no closed form ({reason}), so a copy of it was stepped into a "
            f"table, from its step {self.position} to {self.horizon}. Outside those steps the "
            "nearest value holds."
        )
        return [
            {key: self._table([arguments[key] for arguments in coming]) for key in coming[0]}
            for coming in future
        ]

    def _table(self, values: Sequence[Any]) -> Any:
        if all(value == values[0] for value in values):
            return values[0]
        if isinstance(values[0], tuple):
            return tuple(self._table(part) for part in zip(*values, strict=True))
        return Table(values, start=self.position)


def _only_factors(rate: Schedule) -> bool:
    """Whether torch only ever multiplies the rate that it finds, so that an edit lasts."""
    return (
        all(map(_only_factors, rate.schedules))
        if isinstance(rate, Product)
        else isinstance(rate, FACTORS)
    )


def _cycled_momentum(rate: Schedule, arguments: Arguments) -> Arguments:
    if not isinstance(rate, schedules.one_cycle | schedules.cyclic) or not rate.cycle_momentum:
        return {}
    if "betas" in arguments:
        return {"betas": (rate.momentum, *arguments["betas"][1:])}
    return {"momentum": rate.momentum}


def _agrees(found: Any, coming: Sequence[Any], position: int, tolerance: float) -> bool:
    if isinstance(found, dict | tuple):
        keys = found if isinstance(found, dict) else range(len(found))
        return all(_agrees(found[k], [c[k] for c in coming], position, tolerance) for k in keys)
    if not isinstance(found, Schedule):
        return all(value == found for value in coming)
    values = found(position + np.arange(len(coming)))
    peak = max(np.abs(coming).max(), abs(found(0)))
    return bool(np.abs(values - coming).max() <= tolerance * peak)
