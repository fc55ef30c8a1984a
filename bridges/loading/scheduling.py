"""Gives a rebuilt optimizer its schedulers, which must arrive at the saved rate."""

import bisect
import copy
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import lr_scheduler as lrs

from bridges.loading.saved_schedulers import (
    UnknownSchedulerError,
    load_into,
    loadable,
    needs_function,
    position_in,
    rebuild_scheduler,
    settings_of,
)
from bridges.loading.saved_values import damaged
from bridges.optimizers.groups import plain
from bridges.schedulers.clock import position_of
from bridges.schedulers.closed_forms import NoClosedFormError, Translator
from bridges.schedulers.replay import stand_in_for
from bridges.schedulers.warmups import WARMUPS, warmup_factor
from jaxoptim.core.errors import MigrationError, listing, suggestion
from jaxoptim.schedules import Schedule, scaled

HOW_TO_SCHEDULE = (
    "Pass scheduler=: a function such as lambda optimizer: LambdaLR(optimizer, f), a name with "
    "arguments such as {'name': 'linear', 'num_warmup_steps': 100, 'num_training_steps': 1000}, "
    "or False to keep the rate as it is. recipe= also serves."
)
_TORCH = {name: getattr(lrs, name) for name in lrs.__all__ if name != "LRScheduler"}


def share_out(
    states: Mapping[str, dict[str, Any]], optimizers: Sequence[Optimizer], notes: list[str]
) -> list[dict[str, dict[str, Any]]]:
    """The saved schedulers of each optimizer, told by the rates that they last set."""
    if len(optimizers) == 1:
        return [dict(states)]
    shares: list[dict[str, dict[str, Any]]] = [{} for _ in optimizers]
    for number, (key, state) in enumerate(states.items()):
        rates = plain(state.get("_last_lr", ()))
        owners = [i for i, optimizer in enumerate(optimizers) if _rates(optimizer) == rates]
        if len(owners) > 1 and len(states) == len(optimizers) and number in owners:
            owners = [number]
            notes.append(f"{key!r} fits several optimizers, and went to number {number}, in order.")
        if len(owners) != 1:
            raise MigrationError(
                f"The scheduler at {key!r} last set the rates {rates}, which {len(owners)} "
                "optimizers have. Pass recipe=, or load the run in torch and use from_torch."
            )
        shares[owners[0]][key] = state
    return shares


@dataclasses.dataclass(frozen=True)
class Rescheduling:
    """The search for one optimizer's schedulers.

    Attributes:
        optimizer: The rebuilt optimizer, with the saved rates.
        states: Its saved schedulers, by key.
        position: Where a scheduler must stand if none was saved.
        total_steps: The length of the run, if it is known.
        default: What the folder says about a scheduler whose function was not saved.
        model: The user's model, which is not to be copied along with a scheduler.
    """

    optimizer: Optimizer
    states: Mapping[str, dict[str, Any]]
    position: int | None
    total_steps: int | None
    default: Mapping[str, Any] | None = None
    model: Any = None

    def schedulers(self, given: Any, notes: list[str]) -> list[Any]:
        """Live schedulers at the saved position. `given` is the user's `scheduler=`."""
        if given is False:
            notes.append("There is no scheduler, as asked: the rate stays as it was saved.")
            return []
        origin = "scheduler="
        if given is None and self.default and all(map(needs_function, self.states.values())):
            given, origin = self.default, "the Trainer's arguments"
        if given is None or (isinstance(given, str) and given in _TORCH and self.states):
            return self._saved(given, notes)
        scheduler = self._given(given)
        self._check_rate([scheduler], f"The scheduler from {origin}", "Check its arguments.")
        what = dict(given) if isinstance(given, Mapping) else type(scheduler).__name__
        notes.append(f"The scheduler, {what}, is from {origin}, and gives the saved rate.")
        return [scheduler]

    def _saved(self, confirmed: str | None, notes: list[str]) -> list[Any]:
        schedulers = []
        for key, state in self.states.items():
            try:
                schedulers.append(rebuild_scheduler(state, self.optimizer))
            except UnknownSchedulerError as reason:
                raise MigrationError(
                    f"The scheduler at {key!r} {reason}. {HOW_TO_SCHEDULE}"
                ) from None
            except MigrationError:
                raise
            except (TypeError, ValueError, KeyError) as error:
                raise damaged(f"The scheduler at {key!r}", repr(error)) from None
        if not schedulers:
            return []
        names = " with ".join(type(scheduler).__name__ for scheduler in schedulers)
        if confirmed is None:
            way_out = (
                f"If the loop changed the rate by hand, pass "
                f"scheduler={type(schedulers[0]).__name__!r}. Else: {HOW_TO_SCHEDULE}"
            )
            self._check_rate(
                schedulers, f"The scheduler has the keys of {names}, but that", way_out
            )
            notes.append(f"The scheduler was inferred from its keys to be {names}.")
            if any(type(scheduler) is lrs.CyclicLR for scheduler in schedulers):
                notes.append("CyclicLR does not save a scale_fn. If it had one, pass scheduler=.")
        elif confirmed not in [type(scheduler).__name__ for scheduler in schedulers]:
            raise MigrationError(f"scheduler= is {confirmed}, but the keys are those of {names}.")
        return schedulers

    def _given(self, given: Any) -> Any:
        if len(self.states) > 1:
            raise MigrationError(
                f"scheduler= is one scheduler, but {listing(self.states)} were saved. Pass "
                "recipe=, or load the run in torch and use from_torch."
            )
        state = next(iter(self.states.values()), None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch would warn that the optimizer never steps.
            scheduler = self._own_copy(given)
            if state is not None and _is_state_of(state, scheduler):
                load_into(scheduler, state)
            else:
                self._advance(scheduler, self.position if state is None else position_in(state))
        for ours, theirs in zip(
            self.optimizer.param_groups, scheduler.optimizer.param_groups, strict=True
        ):
            ours.update({key: value for key, value in theirs.items() if key not in ours})
        return self._moved(scheduler, self.optimizer)

    def _own_copy(self, given: Any) -> Any:
        """The user's scheduler on a stand-in for the optimizer, so that it can be stepped."""
        if hasattr(given, "optimizer"):
            if len(given.optimizer.param_groups) != len(self.optimizer.param_groups):
                raise MigrationError("scheduler= drives another number of groups than was saved.")
            return self._moved(given, stand_in_for(given.optimizer))
        stand_in = stand_in_for(self.optimizer)
        for group in stand_in.param_groups:
            group["lr"] = group.pop("initial_lr", group["lr"])
        stand_in.defaults["lr"] = stand_in.param_groups[0]["lr"]
        scheduler = self._build(given, stand_in)
        if getattr(scheduler, "optimizer", None) is not stand_in:
            raise MigrationError(
                f"scheduler= gave {scheduler!r:.60}, not a scheduler. {HOW_TO_SCHEDULE}"
            )
        return scheduler

    def _build(self, given: Any, optimizer: Optimizer) -> Any:
        first = optimizer.defaults["lr"]
        if isinstance(
            given, Schedule
        ):  # It is the first group's rate; the others keep their ratio.
            return lrs.LambdaLR(optimizer, scaled(given, 1 / first))
        if callable(given):
            try:
                return given(optimizer)
            except TypeError as error:
                raise MigrationError(
                    f"scheduler= was given the optimizer: {error}. {HOW_TO_SCHEDULE}"
                ) from None
        arguments = dict(given) if isinstance(given, Mapping) else {"name": given}
        name = str(arguments.pop("name", ""))
        if name in WARMUPS:
            context = {"num_training_steps": self.total_steps, "lr_init": first}
            return lrs.LambdaLR(optimizer, warmup_factor(name, arguments, context))
        if name not in _TORCH:
            near = suggestion(name, [*_TORCH, *WARMUPS])
            raise MigrationError(f"There is no scheduler named {name!r}. {near} {HOW_TO_SCHEDULE}")
        try:
            return _TORCH[name](optimizer, **arguments)
        except (TypeError, ValueError) as error:
            raise MigrationError(f"{name} cannot be built from {arguments}: {error}.") from None

    def _moved(self, scheduler: Any, optimizer: Optimizer) -> Any:
        memo = {id(scheduler.optimizer): optimizer, id(self.model): self.model}
        return copy.deepcopy(scheduler, memo)

    def _advance(self, scheduler: Any, position: int | None) -> None:
        """Steps a scheduler whose state was not saved to where the run stands."""
        if isinstance(scheduler, lrs.ReduceLROnPlateau):
            return
        if position is None:
            raise MigrationError("Nothing in it says where the scheduler stands. Pass step=.")
        if type(scheduler) is lrs.LambdaLR:
            scheduler.last_epoch = position - 1
        for _ in range(position - (position_of(scheduler) or 0)):
            scheduler.step()
        way_out = "Check its arguments, and steps_per_epoch= if it steps once an epoch."
        self._compare(_rates(scheduler.optimizer), position, "The scheduler given", way_out)

    def _check_rate(self, schedulers: Sequence[Any], subject: str, way_out: str) -> None:
        groups = self.optimizer.param_groups
        try:
            rates = [_rate_now(schedulers, index, group) for index, group in enumerate(groups)]
        except (IndexError, KeyError, TypeError, AttributeError) as error:
            raise MigrationError(
                f"{subject} does not fit the optimizer's {len(groups)} groups ({error!r}). They "
                "are from different runs."
            ) from None
        self._compare(rates, position_of(schedulers[0]), subject, way_out)

    def _compare(self, rates: Sequence[float], position: Any, subject: str, way_out: str) -> None:
        for index, (rate, group) in enumerate(zip(rates, self.optimizer.param_groups, strict=True)):
            if not same_rate(rate, group):
                raise MigrationError(
                    f"{subject} gives group {index} the rate {rate:.9g} at its step {position}, "
                    f"where the saved rate is {plain(group['lr']):.9g}. {way_out}"
                )


def same_rate(rate: float, group: Mapping[str, Any]) -> bool:
    """Whether `rate` is the group's, but for the drift of torch's recursions."""
    tolerance = 1e-4 if torch.is_tensor(group["lr"]) else 1e-7
    floor = 1e-3 * tolerance * abs(plain(group.get("initial_lr", 0)))
    return math.isclose(rate, plain(group["lr"]), rel_tol=tolerance, abs_tol=floor)


def _rates(optimizer: Optimizer) -> tuple[float, ...]:
    return plain([group["lr"] for group in optimizer.param_groups])


def _is_state_of(state: Mapping[str, Any], scheduler: Any) -> bool:
    own, saved = scheduler.state_dict(), loadable(state)
    if len(own.get("_schedulers", ())) != len(saved.get("_schedulers", ())):
        return False
    return settings_of(loadable(own)) == settings_of(saved)


def _rate_now(schedulers: Sequence[Any], index: int, group: Mapping[str, Any]) -> float:
    """The rate by the schedulers' formulas or, if they have none, the one that they last set."""
    last = schedulers[-1]
    if len(schedulers) == 1 and type(last) is lrs.LambdaLR:
        return plain(last.base_lrs[index]) * float(last.lr_lambdas[index](last.last_epoch))
    if len(schedulers) == 1 and type(last) is lrs.SequentialLR:
        active = last._schedulers[bisect.bisect_right(last._milestones, last.last_epoch)]
        if type(active) is lrs.LambdaLR:
            return _rate_now([active], index, group)
    try:
        return float(Translator(index, group, None).rate(schedulers)(position_of(last)))
    except NoClosedFormError:
        return plain(last._last_lr[index] if hasattr(last, "_last_lr") else group["lr"])
