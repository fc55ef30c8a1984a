"""Schedulers that store no position, because the loop passes them the epoch or the update."""

from collections.abc import Sequence
from typing import Any

from jaxoptim.schedules import Schedule, sequential
from jaxoptim.schedules.compose import Sequential
from jaxoptim.schedules.stretch import PerEpoch


class Positionless:
    """Wraps such a scheduler and counts its steps, so that it steps like one of torch's.

    Attributes:
        optimizer: The optimizer that it drives.
        name: Its name, for messages.
        by_epoch: Whether the loop passes epochs, not updates.
        is_late: Whether the loop passes the step that has just ended, not the next one.
    """

    def __init__(self, optimizer: Any, name: str, by_epoch: bool) -> None:
        self.optimizer, self.name, self.by_epoch = optimizer, name, by_epoch
        self.is_late, self._position = False, 0

    def set_step(self, step: int) -> None:
        """Sets the groups' rates to those of a step."""
        raise NotImplementedError

    def schedules(self) -> Sequence[Schedule]:
        """Returns the rate of each group that it drives, or raises `NoClosedFormError`."""
        raise NotImplementedError

    def go_to(self, position: int) -> None:
        self._position = position
        self.set_step(max(position - 1, 0) if self.is_late else position)

    def step(self) -> None:
        self.go_to(self._position + 1)

    def translate(self, index: int) -> dict[str, Schedule]:
        """Returns the schedules that it sets in one group, by key."""
        if index >= len(rates := self.schedules()):  # The group was added later.
            return {}
        return {"lr": sequential([rates[index]] * 2, [1]) if self.is_late else rates[index]}

    def follow(self, rate: Any) -> None:
        """Sets `is_late` to match `rate`, the schedule of a run."""
        rate = rate.schedule if isinstance(rate, PerEpoch) else rate
        self.is_late = isinstance(rate, Sequential) and rate.schedules == (rate.schedules[0],) * 2


class Rebuilt(Positionless):
    """A `Positionless` scheduler that is known only by its closed forms."""

    def __init__(
        self, optimizer: Any, name: str, by_epoch: bool, rates: Sequence[Schedule]
    ) -> None:
        super().__init__(optimizer, name, by_epoch)
        self._rates = rates

    def set_step(self, step: int) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=False):
            group["lr"] = float(rate(step))

    def schedules(self) -> Sequence[Schedule]:
        return self._rates
