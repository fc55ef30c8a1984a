"""recap's constant and piecewise constant schedules."""

from collections.abc import Sequence

from jaxoptim.core.fields import Count, FieldError, Rate, checked
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.compose import Sequential
from jaxoptim.schedules.functions import as_schedule


@SCHEDULES.register("recap", "constant")
def level(learning_rate: float) -> Schedule:
    """recap's `constant`: the same rate at every step."""
    return as_schedule(checked("constant", "learning_rate", learning_rate, Rate))


@SCHEDULES.register("recap", "piecewise_constant")
def piecewise_constant(
    learning_rate_boundaries: Sequence[int], learning_rate_values: Sequence[float]
) -> Schedule:
    """recap's `piecewise_constant`: `values[n]`, where n is the number of boundaries ≤ t."""
    owner = "piecewise_constant"
    steps = checked(owner, "learning_rate_boundaries", learning_rate_boundaries, list[Count])
    rates = checked(owner, "learning_rate_values", learning_rate_values, list[Rate])
    if steps != sorted(steps):
        raise FieldError(owner, "learning_rate_boundaries", f"should rise, but is {steps!r:.80}")
    if len(rates) <= len(steps):
        complaint = f"should hold {len(steps) + 1} rates, one more than there are boundaries"
        raise FieldError(owner, "learning_rate_values", f"{complaint}, but holds {len(rates)}")
    return Sequential([as_schedule(rate) for rate in rates[: len(steps) + 1]], steps)
