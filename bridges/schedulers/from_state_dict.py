"""Rebuilds a checkpoint's schedulers on a dummy optimizer, and checks them by the saved rate."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Level, Note, Question
from bridges.description.tensors import plain
from bridges.schedulers import states as saved
from bridges.schedulers.closed_forms import GivenSchedule, Translator, active_part
from bridges.schedulers.family import NoClosedFormError, SchedulerFamily
from bridges.schedulers.hand_set import ratios_of, times
from bridges.schedulers.members import groups_known, label, members, position_of
from bridges.schedulers.outside_state import check_schedulers
from bridges.schedulers.plateau import is_plateau
from bridges.schedulers.rates import is_rough, same_rates, sharing_rate
from bridges.schedulers.replay import (
    PASS_RATE,
    DummyOptimizer,
    copies_on,
    quietly,
    stand_in_for,
    step,
)
from bridges.schedulers.told import Told
from jaxoptim.core.errors import listing, suggestion
from jaxoptim.schedules import Schedule

Groups = Sequence[Mapping[str, Any]]
States = Mapping[str, Mapping[Any, Any]]

_HOW = (
    "Pass {scheduler} with a function such as lambda optimizer: LambdaLR(optimizer, f), with a "
    "name and arguments such as {{'name': 'StepLR', 'step_size': 100}}, or with False to keep the "
    "rate as it is. Or pass {rate} with a function of the update's number, or {recipe}."
)
_BY_HAND = "Pass {recipe}, or load the run in torch and use from_torch."


def share_out(
    states: States, groups_of_each_optimizer: Sequence[Groups], notes: list[Note]
) -> list[dict[str, Any]]:
    """Assigns each saved scheduler to an optimizer, by the rates that it last set."""
    rates = [_rates(groups) for groups in groups_of_each_optimizer]
    if len(rates) == 1:
        return [dict(states)]
    shares: list[dict[str, Any]] = [{} for _ in rates]
    for number, (key, state) in enumerate(states.items()):
        last = saved.last_rates(state)
        owners = [i for i, own in enumerate(rates) if own == last]
        # A group may have been added since, and some schedulers record no rates at all.
        owners = owners or [i for i, own in enumerate(rates) if own[: len(last)] == last]
        if len(owners) > 1 and len(states) == len(rates) and number in owners:
            owners = [number]
            text = (
                f"{key!r} fits several optimizers. By its position, it was assigned to number "
                f"{number}."
            )
            notes.append(Note(text, level=Level.ASSUMPTION))
        if len(owners) != 1:
            raise Question(
                f"The scheduler at {key!r} last set the rates {last}, which {len(owners)} "
                "optimizers have.",
                _BY_HAND,
            )
        shares[owners[0]][key] = state
    return shares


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
        found = (family.told_by_state(state, search.optimizer) for family in families)
        if told := next(filter(None, found), None):
            return [told]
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
    if isinstance(scheduler, Told):  # It is checked once its position is known.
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
        rates = _rates(self.optimizer.param_groups)
        keys = sorted(self.states, key=lambda key: saved.last_rates(self.states[key]) == rates)
        schedulers = [self._loaded(key) for key in keys]
        names, kinds = label(schedulers), [type(each).__name__ for each in schedulers]
        if confirmed is not None and confirmed not in kinds:
            text = f"The scheduler given is {confirmed}, but the keys are those of {names}."
            raise Question(text, _HOW)
        self._check_groups(schedulers)
        if schedulers and confirmed is None:
            remedy = (
                "If the loop changed the rate by hand, pass {scheduler}. If the class is your "
                "own, pass a function that builds it instead. If the loop sets the rate at every "
                "step, pass {rate}."
            )
            subject = f"The scheduler has the keys of {names}, but that"
            now = self._rates_now(schedulers)
            self._compare(now, schedulers, subject, remedy, scheduler=kinds[0])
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
            raise Question(f"The scheduler at {key!r} {reason}.", _HOW) from None
        return scheduler

    def given(self, given: Any, subject: str, remedy: str) -> Any:
        """Loads the saved state into the user's scheduler, or steps it to the run's position."""
        if len(self.states) > 1:
            text = f"One scheduler was given, but {listing(self.states)} were saved."
            raise Question(text, f"{PASS_RATE} {_BY_HAND}")
        key, state = next(iter(self.states.items()), ("", {}))
        scheduler = self._built(given, saved.groups_in(state))
        if told := next(filter(None, (family.told(scheduler) for family in self.families)), None):
            return self._copy(told, self.optimizer)
        fresh, position = scheduler.optimizer.param_groups, saved.position_in(state)
        position = self.position if position is None else position
        check_schedulers([scheduler], position or 0, [], self.shared)
        # Only stepping a MultiplicativeLR from its start shows whether its function is right.
        if state and saved.is_state_of(state, scheduler) and not _is_product(scheduler, position):
            scheduler = self._loaded(key, scheduler)
            self._check_groups([scheduler])
            rates = self._rates_now([scheduler])
        else:
            self._advance(scheduler, position)
            rates = () if is_plateau(scheduler) else _rates(fresh)
            scheduler = self._copy(scheduler, self.optimizer)
        self._compare(rates, [scheduler], subject, remedy)
        for ours, theirs in zip(self.optimizer.param_groups, fresh, strict=False):
            ours.update({name: value for name, value in theirs.items() if name not in ours})
        return scheduler

    def _built(self, given: Any, known: int | None) -> Any:
        """Builds the user's scheduler on a separate dummy optimizer, so that it can be stepped."""
        groups = self.optimizer.param_groups
        if hasattr(given, "optimizer"):
            if len(given.optimizer.param_groups) not in (len(groups), known):
                raise Question("The scheduler given drives other groups than were saved.", _HOW)
            return self._copy(given, stand_in_for(given.optimizer))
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
            raise Question(f"{text.rstrip('.')}.", _HOW) from error
        if getattr(scheduler, "optimizer", None) is not optimizer:
            raise Question(f"The given function returned {scheduler!r:.60}, not a scheduler.", _HOW)
        return scheduler

    def _named(self, given: Any, optimizer: DummyOptimizer) -> Any:
        arguments = dict(given) if isinstance(given, Mapping) else {"name": given}
        name = str(arguments.pop("name", ""))
        if name in saved.CLASSES:
            return saved.CLASSES[name](optimizer, **arguments)
        families = {name: family for family in self.families for name in family.names}
        if name not in families:
            near = suggestion(name, [*saved.CLASSES, *families])
            raise Question(f"There is no scheduler named {name!r}. {near}", _HOW)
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

    def _check_groups(self, schedulers: Sequence[Any]) -> None:
        known, count = groups_known(*schedulers), len(self.optimizer.param_groups)
        if known is not None and not 0 < known <= count:
            raise Question(
                f"The scheduler has {known} groups, and the optimizer {count}. They are from "
                "different runs.",
                "Use the files of one run. To continue without the scheduler, pass {rate} or "
                "{scheduler}.",
                scheduler=False,
            )

    def _rates_now(self, schedulers: Sequence[Any]) -> Sequence[float]:
        """Returns the rates by the schedulers' formulas, or else the rates that they last set."""
        last, groups = schedulers[-1], self.optimizer.param_groups[: groups_known(*schedulers)]
        active = active_part(last)[0] if type(last) is lrs.SequentialLR else last
        if any(sharing_rate(groups, index) for index in range(len(groups))):
            return saved.last_rates(vars(last))  # The groups overwrite each other's rate.
        if type(active) is lrs.LambdaLR:
            try:
                pairs = zip(active.base_lrs, active.lr_lambdas, strict=False)
                return [plain(base) * float(f(active.last_epoch)) for base, f in pairs]
            except Exception as error:
                text = f"LambdaLR's function raised {error!r} at its step {active.last_epoch}."
                raise Question(text, _HOW) from error
        try:
            forms = [Translator(i, g, None, self.shared) for i, g in enumerate(groups)]
            return [float(form.rate(schedulers)(position_of(last))) for form in forms]
        except NoClosedFormError:
            return saved.last_rates(vars(last))

    def _compare(
        self,
        rates: Sequence[float],
        schedulers: Sequence[Any],
        subject: str,
        remedy: str,
        **values: Any,
    ) -> None:
        groups = self.optimizer.param_groups
        for index, (rate, group) in enumerate(zip(rates, groups, strict=False)):
            own, peak = plain(group["lr"]), plain(group.get("initial_lr", 0))
            if not same_rates(rate, own, peak=peak, rough=is_rough(group)):
                position = position_of(schedulers[0])
                where = "" if position is None else f" at its step {position}"
                raise Question(
                    f"{subject} gives group {index} the rate {rate:.9g}{where}, where the saved "
                    f"rate is {own:.9g}.",
                    remedy,
                    **values,
                )


def _is_product(scheduler: Any, position: int | None) -> bool:
    return type(scheduler) is lrs.MultiplicativeLR and scheduler.last_epoch <= (position or 0)


def _rates(groups: Groups) -> tuple[float, ...]:
    return plain([group.get("lr") for group in groups])
