"""The interface for the schedulers of a third-party package."""

from collections.abc import Mapping
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.description.tensors import plain
from bridges.schedulers.positionless import Positionless
from jaxoptim.schedules import Schedule


class NoClosedFormError(Exception):
    """A scheduler has no closed form. The message says why."""


class SchedulerFamily:
    """One package's schedulers: functions for `LambdaLR`, classes of its own, or both."""

    names: tuple[str, ...] = ()
    """The names that `scheduler=` accepts."""

    def build(
        self, name: str, arguments: Mapping[str, Any], optimizer: Any, total_steps: int | None
    ) -> Any:
        """Builds the scheduler with this name, on an optimizer that has its initial rates."""
        lr = plain(optimizer.defaults["lr"])
        return lrs.LambdaLR(optimizer, self.factor_named(name, arguments, lr, total_steps))

    def factor_named(
        self, name: str, arguments: Mapping[str, Any], lr: float, total_steps: int | None
    ) -> Schedule:
        """Returns the named scheduler's factor on the rate. `lr` is the first group's rate."""
        raise NotImplementedError

    def factor_of(self, function: Any) -> Schedule | None:
        """Returns the closed form of a `LambdaLR`'s function, if it belongs to this family."""
        return None

    def positionless(self, scheduler: Any) -> Positionless | None:
        """Returns a `Positionless` for a live scheduler of this family that stores no position."""
        return None

    def positionless_from_state(
        self, state: Mapping[Any, Any], optimizer: Any
    ) -> Positionless | None:
        """Like `positionless`, but from a state dict. The result drives `optimizer`."""
        return None

    def owns(self, scheduler: Any) -> bool:
        """Whether a live scheduler belongs to this family."""
        return False

    def translate(
        self, scheduler: Any, index: int, group: Mapping[str, Any]
    ) -> dict[str, Schedule]:
        """Returns a scheduler's schedules for one group by key, or raises `NoClosedFormError`."""
        raise NotImplementedError
