"""Rebuilds a checkpoint's schedulers on a dummy optimizer, and checks them by the saved rate."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Level, Note, Question
from bridges.schedulers import states as saved
from bridges.schedulers.closed_forms import GivenSchedule
from bridges.schedulers.family import SchedulerFamily
from bridges.schedulers.hand_set import ratios_of, times
from bridges.schedulers.members import label, members, position_of
from bridges.schedulers.outside_state import check_schedulers
from bridges.schedulers.plateau import is_plateau
from bridges.schedulers.positionless import Positionless
from bridges.schedulers.replay import PASS_RATE, DummyOptimizer, copies_on, dummy_for, quietly, step
from bridges.schedulers.saved_rates import (
    PASS_RECIPE,
    PASS_SCHEDULER,
    Groups,
    States,
    check_groups,
    check_rates,
    current_rates,
    saved_rates,
)
from jaxoptim.core.errors import listing, suggestion
from jaxoptim.schedules import Schedule


def rebuild_schedulers(
    groups: Groups,
    states: States,
    given: Any,
    *,
    position: int | None,
    total_steps: int | None,
    notes: list[Note],
    families: Sequence[SchedulerFamily],
    default: tuple[Any, str] | None = None,
    shared: Sequence[Any] = (),
    build: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """Rebuilds one optimizer's schedulers at their saved position, on a dummy optimizer.

    Args:
        groups: The saved settings of the groups.
        states: The saved schedulers, by key.
        given: The user's `scheduler=`.
        position: The position to use if no saved state has one.
        total_steps: The number of scheduler steps in the whole run, if it is known.
        notes: Receives notes on what was inferred and assumed.
        families: The third-party schedulers that `given` may name.
        default: The scheduler in the folder's settings, and the name of those settings. It is used
            if the scheduler's function was not saved.
        shared: Objects, such as the model, that must not be copied with a scheduler.
        build: Builds the scheduler on an optimizer, if the loop saved only its settings.
    """
    if given is False:
        notes.append(Note("There is no scheduler, as asked: the rate stays as it was saved."))
        return []
    search = _Search(DummyOptimizer(groups), states, position, total_steps, families, shared)
    if given is None and build and not states:
        return [build(search.optimizer)]
    if given is None and len(states) == 1:
        (state,) = states.values()
        found = (family.positionless_from_state(state, search.optimizer) for family in families)
        if positionless := next(filter(None, found), None):
            return [positionless]
    if given is None and default and all(map(saved.needs_function, states.values())):
        spec, origin = default
        remedy = "If the run had a custom scheduler, pass it as {scheduler}."
        scheduler = search.given(spec, f"The scheduler from {origin}", remedy)
        text = (
            "The scheduler's function is not saved, so its type is assumed to be the one in "
            f"{origin}: {spec}. That gives the saved rate, but other types may give it too."
        )
        notes.append(Note(text, remedy, Level.ASSUMPTION))
        return [scheduler]
    if given is None or (isinstance(given, str) and given in saved.CLASSES and states):
        return search.saved(given, notes)
    remedy = "Check the arguments of {scheduler}, and {steps_per_epoch} if it steps once an epoch."
    scheduler = search.given(given, "The scheduler given", remedy)
    if isinstance(scheduler, Positionless):  # It is checked once its position is known.
        return [scheduler]
    what = given if isinstance(given, Mapping | Schedule) else type(scheduler).__name__
    is_known = isinstance(scheduler, GivenSchedule) or type(scheduler) in saved.CLASSES.values()
    checked = "gives the saved rate" if is_known else "was stepped to the saved position"
    notes.append(Note(f"The scheduler given, {what}, {checked}."))
    return [scheduler]


@dataclasses.dataclass(frozen=True)
class _Search:
    optimizer: DummyOptimizer
    states: States
    position: int | None
    total_steps: int | None
    families: Sequence[SchedulerFamily]
    shared: Sequence[Any]

    def saved(self, confirmed: str | None, notes: list[Note]) -> list[Any]:
        """Infers the schedulers from their keys. A confirmed name skips the check of the rates."""
        # The order can matter. The scheduler that stepped last has recorded the saved rates.
        rates = saved_rates(self.optimizer.param_groups)
        keys = sorted(self.states, key=lambda key: saved.last_rates(self.states[key]) == rates)
        schedulers = [self._loaded(key) for key in keys]
        names, kinds = label(schedulers), [type(each).__name__ for each in schedulers]
        if confirmed is not None and confirmed not in kinds:
            text = f"The scheduler given is {confirmed}, but the keys are those of {names}."
            raise Question(text, PASS_SCHEDULER)
        check_groups(self.optimizer.param_groups, schedulers)
        if schedulers and confirmed is None:
            remedy = (
                "If the loop changed the rate by hand, pass {scheduler}. If the class is your "
                "own, pass a function that builds it instead. If the loop sets the rate at every "
                "step, pass {rate}."
            )
            subject = f"The scheduler has the keys of {names}, but that"
            now = current_rates(self.optimizer.param_groups, schedulers, self.shared)
            check_rates(
                self.optimizer.param_groups, now, schedulers, subject, remedy, scheduler=kinds[0]
            )
            notes.append(Note(f"The scheduler was inferred from its keys to be {names}."))
            if any(type(each) is lrs.CyclicLR for each in members(*schedulers)):
                text = "CyclicLR does not save a scale_fn."
                notes.append(Note(text, "If it had one, pass {scheduler}.", Level.ASSUMPTION))
        return schedulers

    def _loaded(self, key: str, scheduler: Any = None) -> Any:
        """Loads the state at `key` into a copy of `scheduler`, or into one of torch's classes."""
        try:
            scheduler = self._copy(scheduler or saved.blank_for(self.states[key]), self.optimizer)
            saved.load_into(scheduler, self.states[key])
        except saved.StateError as reason:
            raise Question(f"The scheduler at {key!r} {reason}.", PASS_SCHEDULER) from None
        return scheduler

    def given(self, given: Any, subject: str, remedy: str) -> Any:
        """Loads the saved state into the user's scheduler, or steps it to the run's position."""
        if len(self.states) > 1:
            text = f"One scheduler was given, but {listing(self.states)} were saved."
            raise Question(text, f"{PASS_RATE} {PASS_RECIPE}")
        key, state = next(iter(self.states.items()), ("", {}))
        scheduler = self._built(given, saved.groups_in(state))
        if positionless := next(
            filter(None, (family.positionless(scheduler) for family in self.families)), None
        ):
            return self._copy(positionless, self.optimizer)
        fresh, position = scheduler.optimizer.param_groups, saved.position_in(state)
        position = self.position if position is None else position
        check_schedulers([scheduler], position or 0, [], self.shared)
        # Only stepping a MultiplicativeLR from its start shows whether its function is right.
        if state and saved.is_state_of(state, scheduler) and not _is_product(scheduler, position):
            scheduler = self._loaded(key, scheduler)
            check_groups(self.optimizer.param_groups, [scheduler])
            rates = current_rates(self.optimizer.param_groups, [scheduler], self.shared)
        else:
            self._advance(scheduler, position)
            rates = () if is_plateau(scheduler) else saved_rates(fresh)
            scheduler = self._copy(scheduler, self.optimizer)
        check_rates(self.optimizer.param_groups, rates, [scheduler], subject, remedy)
        for ours, theirs in zip(self.optimizer.param_groups, fresh, strict=False):
            ours.update({name: value for name, value in theirs.items() if name not in ours})
        return scheduler

    def _built(self, given: Any, known: int | None) -> Any:
        """Builds the user's scheduler on a separate dummy optimizer, so that it can be stepped."""
        groups = self.optimizer.param_groups
        if hasattr(given, "optimizer"):
            if len(given.optimizer.param_groups) not in (len(groups), known):
                raise Question(
                    "The scheduler given drives other groups than were saved.", PASS_SCHEDULER
                )
            return self._copy(given, dummy_for(given.optimizer))
        if isinstance(given, Schedule):
            ratios = ratios_of(groups, ("initial_lr", "lr")) or [1.0] * len(groups)
            return GivenSchedule(DummyOptimizer(groups), [times(given, ratio) for ratio in ratios])
        # Build it as the run did: with the initial rates, and before any group was added.
        known = known or sum("initial_lr" in group for group in groups) or None
        starts = [dict(group) for group in groups[:known]]
        for group in starts:
            group["lr"] = group.pop("initial_lr", group["lr"])
        optimizer = DummyOptimizer(starts)
        try:
            with quietly():
                scheduler = given(optimizer) if callable(given) else self._named(given, optimizer)
        except Question:
            raise
        except Exception as error:
            text = f"A scheduler cannot be built from {given!r:.200}: {error}"
            raise Question(f"{text.rstrip('.')}.", PASS_SCHEDULER) from error
        if getattr(scheduler, "optimizer", None) is not optimizer:
            raise Question(
                f"The given function returned {scheduler!r:.60}, not a scheduler.", PASS_SCHEDULER
            )
        return scheduler

    def _named(self, given: Any, optimizer: DummyOptimizer) -> Any:
        arguments = dict(given) if isinstance(given, Mapping) else {"name": given}
        name = str(arguments.pop("name", ""))
        if name in saved.CLASSES:
            return saved.CLASSES[name](optimizer, **arguments)
        families = {name: family for family in self.families for name in family.names}
        if name not in families:
            near = suggestion(name, [*saved.CLASSES, *families])
            raise Question(f"There is no scheduler named {name!r}. {near}", PASS_SCHEDULER)
        return families[name].build(name, arguments, optimizer, self.total_steps)

    def _copy(self, scheduler: Any, optimizer: Any) -> Any:
        try:
            return copies_on(optimizer, [scheduler], self.shared)[0]
        except Exception as error:
            text = f"{label([scheduler])} cannot be copied ({error!r})."
            raise Question(text, PASS_RATE) from error

    def _advance(self, scheduler: Any, position: int | None) -> None:
        if is_plateau(scheduler):
            return
        if position is None:
            raise Question(
                "The checkpoint does not record the scheduler's position.", "Pass {step}."
            )
        if type(scheduler) in (lrs.LambdaLR, GivenSchedule):  # These can jump to a step.
            scheduler.last_epoch = position - 1
        start = position_of(scheduler) or 0
        if start > position:
            text = f"The scheduler given is at its step {start}, but the run is at {position}."
            raise Question(text, "Pass a fresh one as {scheduler}.")
        try:
            with quietly():
                for _ in range(position - start):
                    step(scheduler)
        except Exception as error:
            text = f"{label([scheduler])} raised {error!r} on its way to its step {position}."
            raise Question(text, PASS_RATE) from error


def _is_product(scheduler: Any, position: int | None) -> bool:
    return type(scheduler) is lrs.MultiplicativeLR and scheduler.last_epoch <= (position or 0)
