"""Checks rebuilt schedulers against the rates that a checkpoint's optimizers have saved."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Level, Note, Question
from bridges.description.tensors import plain
from bridges.schedulers import states as saved
from bridges.schedulers.closed_forms import Translator, active_part
from bridges.schedulers.family import NoClosedFormError
from bridges.schedulers.members import groups_known, position_of
from bridges.schedulers.rates import is_rough, same_rates, sharing_rate

Groups = Sequence[Mapping[str, Any]]
States = Mapping[str, Mapping[Any, Any]]

PASS_SCHEDULER = (
    "Pass {scheduler} with a function such as lambda optimizer: LambdaLR(optimizer, f), with a "
    "name and arguments such as {{'name': 'StepLR', 'step_size': 100}}, or with False to keep the "
    "rate as it is. Or pass {rate} with a function of the update's number, or {recipe}."
)
PASS_RECIPE = "Pass {recipe}, or load the run in torch and use from_torch."


def saved_rates(groups: Groups) -> tuple[float, ...]:
    """Returns the saved rate of each group."""
    return plain([group.get("lr") for group in groups])


def assign_to_optimizers(
    states: States, groups_of_each_optimizer: Sequence[Groups], notes: list[Note]
) -> list[dict[str, Any]]:
    """Assigns each saved scheduler to an optimizer, by the rates that it last set."""
    rates = [saved_rates(groups) for groups in groups_of_each_optimizer]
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
                PASS_RECIPE,
            )
        shares[owners[0]][key] = state
    return shares


def check_groups(groups: Groups, schedulers: Sequence[Any]) -> None:
    """Raises if the schedulers were built for more groups than were saved."""
    known, count = groups_known(*schedulers), len(groups)
    if known is not None and not 0 < known <= count:
        raise Question(
            f"The scheduler has {known} groups, and the optimizer {count}. They are from "
            "different runs.",
            "Use the files of one run. To continue without the scheduler, pass {rate} or "
            "{scheduler}.",
            scheduler=False,
        )


def current_rates(
    groups: Groups, schedulers: Sequence[Any], shared: Sequence[Any]
) -> Sequence[float]:
    """Returns the rates by the schedulers' formulas, or else the rates that they last set."""
    last, groups = schedulers[-1], groups[: groups_known(*schedulers)]
    active = active_part(last)[0] if type(last) is lrs.SequentialLR else last
    if any(sharing_rate(groups, index) for index in range(len(groups))):
        return saved.last_rates(vars(last))  # The groups overwrite each other's rate.
    if type(active) is lrs.LambdaLR:
        try:
            pairs = zip(active.base_lrs, active.lr_lambdas, strict=False)
            return [plain(base) * float(f(active.last_epoch)) for base, f in pairs]
        except Exception as error:
            text = f"LambdaLR's function raised {error!r} at its step {active.last_epoch}."
            raise Question(text, PASS_SCHEDULER) from error
    try:
        forms = [Translator(i, g, None, shared) for i, g in enumerate(groups)]
        return [float(form.rate(schedulers)(position_of(last))) for form in forms]
    except NoClosedFormError:
        return saved.last_rates(vars(last))


def check_rates(
    groups: Groups,
    rates: Sequence[float],
    schedulers: Sequence[Any],
    subject: str,
    remedy: str,
    **values: Any,
) -> None:
    """Raises unless the schedulers' `rates` are the saved rates of the groups."""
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
