"""Continues a rate that the training loop set by hand."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bridges.description.notes import Level, Note, Question
from bridges.description.tensors import plain
from bridges.schedulers.outside_state import check_function
from bridges.schedulers.rates import is_rough, same_rates
from bridges.schedulers.replay import PASS_LENGTH
from jaxoptim import schedules
from jaxoptim.core.errors import ConfigError
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.formula import Formula, capture
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.schedules.table import Table, too_long

_WHAT = "Pass {rate} with a number, or a function from the update's number (from 0) to its rate."


def hand_set_rates(
    rate: Any,
    groups: Sequence[Mapping[str, Any]],
    *,
    updates: int,
    total_steps: int | None,
    notes: list[Note],
) -> list[Schedule | float]:
    """Returns each group's rate by the update's number. `rate` is for the first group.

    Args:
        rate: A number, a `Schedule`, or any Python function of the update's number.
        groups: The groups' settings, with the rates that were saved.
        updates: The number of updates so far, which is also the number of the next one.
        total_steps: The number of updates in the whole run, if it is known.
        notes: Receives notes on what was checked and assumed.
    """
    if callable(rate):
        check_function(rate, "The function given for the rate", updates, notes, needs_step=True)
        checked = _compared(rate, groups[0], updates)
        first: Schedule | float = _as_schedule(rate, updates, total_steps, notes)
        notes.append(checked)
    else:
        first = _value(lambda _: rate, updates)
        notes.append(Note(f"The rate is {first:.9g}, as asked. It was {plain(groups[0]['lr'])}."))
    ratios = ratios_of(groups, ("lr", "lr_scale", "initial_lr"))
    if ratios is None and any(saved := [plain(group["lr"]) for group in groups]):
        text = "The first group's saved rate is 0, so the others have no ratio to it. Those that "
        notes.append(Note(f"{text}have a rate keep it unchanged.", level=Level.WARNING))
        return [own or first for own in saved]
    if ratios is None and len(groups) > 1:
        text = "Every group's saved rate is 0, so they are all assumed to have the same rate."
        notes.append(Note(text, level=Level.ASSUMPTION))
    return [times(first, ratio) for ratio in ratios or [1.0] * len(groups)]


def ratios_of(groups: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[float] | None:
    """Returns each group's ratio to the first group, by the first of `keys` that gives one."""
    for key in keys:
        values = [plain(group.get(key)) for group in groups]
        if all(isinstance(value, int | float) for value in values) and values[0]:
            return [value / values[0] for value in values]
    return None


def times(rate: Any, ratio: float) -> Any:
    """Multiplies a number or a schedule by a ratio."""
    if ratio == 1:
        return rate
    return schedules.scaled(rate, ratio) if isinstance(rate, Schedule) else rate * ratio


def _value(function: Callable[[int], Any], update: int, remedy: str = _WHAT) -> float:
    try:
        value = function(update)
        value = plain(np.asarray(value) if isinstance(value, jax.Array) else value)
    except Exception as error:
        raise Question(
            f"The rate's function raised {error!r} at update {update}.", remedy
        ) from error
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise Question(f"The rate given for update {update} is {value!r:.60}.", remedy)
    return float(value)


def _as_schedule(
    function: Any, updates: int, total_steps: int | None, notes: list[Note]
) -> Schedule | float:
    closed = function if isinstance(function, Schedule) else capture(function)
    if closed is not None:
        is_constant = isinstance(closed, Formula) and isinstance(closed.expression, int | float)
        return float(closed(0)) if is_constant else closed
    if total_steps is None:
        try:
            return as_schedule(function)
        except ConfigError:
            raise Question(
                "The rate's function has no closed form: it branches on the update's number, or "
                "needs it as a Python number.",
                PASS_LENGTH,
            ) from None
    remaining = range(updates, max(total_steps, updates + 1))
    if problem := too_long(len(remaining)):
        raise Question(problem, "Pass one of jaxoptim.schedules as {rate}, or lower {total_steps}.")
    remedy = "It must give a rate for each update before {total_steps}."
    values = [_value(function, update, remedy) for update in remaining]
    notes.append(
        Note(
            "The rate's function has no closed form, so its values were stored in a table, from "
            f"update {updates} to {updates + len(values) - 1}. Outside that range, the nearest "
            "value is used."
        )
    )
    return Table(values, start=updates)


def _compared(function: Any, group: Mapping[str, Any], updates: int) -> Note:
    """Checks the function against the saved rate, which is that of the last or the next update."""
    saved = plain(group["lr"])
    given = {update: _value(function, update) for update in (updates, max(updates - 1, 0))}
    if updates == 0:
        return Note(
            "The rate comes from the given function. It was not checked, because there has been "
            "no update yet."
        )
    for update, value in given.items():
        # The function, or the loop's own, may compute in float32.
        if same_rates(value, saved, rough=is_rough(group)) or abs(value - saved) < 5e-7 * saved:
            return Note(f"The function given for the rate gives the saved rate at update {update}.")
    raise Question(
        f"The saved rate is {saved:.9g}, but the function given for the rate gives "
        f"{given[updates - 1]:.9g} for the last update, number {updates - 1}, and "
        f"{given[updates]:.9g} for the next.",
        "Check that {rate} counts updates, from 0, or give the true count as {step}. To change the "
        "rate, migrate without it and call run.with_rate.",
    )
