"""Registers Cerebras' schedulers. Each also exists for weight decay: `LinearLR`, `LinearWD`."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import Field

from jaxoptim.core.fields import (
    Count,
    FieldError,
    NonNegativeNumber,
    Rate,
    ScalarOrSchedule,
    checked,
)
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules import cerebras_forms as forms
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.compose import Product, Sequential
from jaxoptim.schedules.cosine import CosineAnnealing
from jaxoptim.schedules.cyclic import Cyclic
from jaxoptim.schedules.formula import Formula
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.schedules.geometric import Exponential, MultiStep, Step
from jaxoptim.schedules.stretch import Scaled

_Factory = TypeVar("_Factory", bound=Callable[..., Any])

# Maps jaxoptim's argument names to Cerebras' names in an LR scheduler and in a WD scheduler.
_SPELLINGS = {
    "lr": ("initial_learning_rate", "initial_val"),
    "end": ("end_learning_rate", "end_val"),
    "value": ("learning_rate", "val"),
    "values": ("learning_rates", "vals"),
    "base_lr": ("base_lr", "base_val"),
    "max_lr": ("max_lr", "max_val"),
}


def _register_lr_and_wd(
    stem: str, suffix: str = "LR", **renamed: str
) -> Callable[[_Factory], _Factory]:
    def add(factory: _Factory) -> _Factory:
        parameters = inspect.signature(factory).parameters
        for index, name in enumerate((stem + suffix, stem + "WD")):
            spelling: dict[str, Any] = {
                _SPELLINGS[p][index]: p for p in parameters if p in _SPELLINGS
            }
            SCHEDULES.register("cerebras", name, fixed=None, **spelling, **renamed)(factory)
        return factory

    return add


_register_lr_and_wd("Polynomial")(forms.PolynomialDecay)
_register_lr_and_wd("CosineDecay")(forms.CosineDecay)
_register_lr_and_wd("Exponential")(forms.ExponentialDecay)
_register_lr_and_wd("InverseExponentialTimeDecay")(forms.InverseTimeDecay)
_register_lr_and_wd("InverseSquareRootDecay")(forms.InverseSquareRoot)
_register_lr_and_wd("CosineAnnealing")(CosineAnnealing)
_register_lr_and_wd("CosineAnnealingWarmRestarts", suffix="")(forms.SquareRestarts)
_register_lr_and_wd("Multiplicative", coefficient="gamma")(Exponential)
_register_lr_and_wd("Lambda")(forms.FixedLambda)
_register_lr_and_wd("OneCycle")(forms.EndlessOneCycle)


@_register_lr_and_wd("Constant")
def _constant(value: float, total_iters: int | None = None) -> Schedule:
    """A constant value. `total_iters` only sets how long it lasts in a sequence of schedulers."""
    checked("Constant", "total_iters", total_iters, Count | None)
    return as_schedule(checked("Constant", "value", value, Rate))


@_register_lr_and_wd("Linear")
def _linear(lr: float, end: float, total_iters: int, cycle: bool = False) -> Schedule:
    """Changes linearly from the initial value to the end value, and then stays there."""
    return forms.PolynomialDecay(lr, end, total_iters, 1.0, cycle)


@_register_lr_and_wd("Step")
def _step(lr: float, step_size: int, gamma: float) -> Schedule:
    """torch's `StepLR`, with no default for gamma."""
    return Step(lr, step_size, gamma)


@_register_lr_and_wd("MultiStep")
def _multi_step(lr: float, gamma: float, milestones: Sequence[int]) -> Schedule:
    """torch's `MultiStepLR`, with no default for gamma."""
    return MultiStep(lr, milestones, gamma)


@_register_lr_and_wd("PiecewiseConstant")
def _piecewise_constant(values: Sequence[float], milestones: Sequence[int]) -> Schedule:
    """Starts at the first value, and switches to the next value at each milestone."""
    values = checked("PiecewiseConstant", "values", values, list[Rate])
    if not values:
        raise FieldError("PiecewiseConstant", "values", "should hold at least one value")
    return Sequential([as_schedule(value) for value in values], milestones)


@_register_lr_and_wd("Cyclic")
def _cyclic(
    base_lr: float,
    max_lr: float,
    step_size_up: float = 2000,
    step_size_down: float | None = None,
    mode: str = "triangular",
    gamma: float = 1.0,
    scale_mode: str = "cycle",
) -> Schedule:
    """torch's `CyclicLR`. An unknown mode means "exp_range", and `scale_mode` has no effect."""
    if checked("Cyclic", "mode", mode, str) not in ("triangular", "triangular2"):
        mode = "exp_range"
    return Cyclic(base_lr, max_lr, step_size_up, step_size_down, mode, gamma, cycle_momentum=False)


@_register_lr_and_wd("Sequential")
def _sequential(schedulers: Sequence[ScalarOrSchedule], milestones: Sequence[int]) -> Schedule:
    """Uses the schedulers one after another. Each starts at its own step 0."""
    parts = _listed("Sequential", schedulers)
    return Sequential([nested(part, in_chain=False) for part in parts], milestones)


@SCHEDULES.register("cerebras", "ChainedScheduler")
@_register_lr_and_wd("Chained")
def _chained(schedulers: Sequence[ScalarOrSchedule]) -> Schedule:
    """The product of the schedulers. Each except the first is divided by its initial value."""
    first, *rest = _listed("Chained", schedulers)
    for index, part in enumerate(rest, start=1):
        if not getattr(part, "lr", 0):
            complaint = "should have an initial value above 0, which the chain divides by"
            raise FieldError("Chained", f"schedulers[{index}]", f"{complaint}. Put it first")
    return Product([nested(first, in_chain=True), *(Scaled(part, 1 / part.lr) for part in rest)])


@_register_lr_and_wd("ScalePerParam")
def _scale_per_param(scheduler: ScalarOrSchedule, adjust_learning_rate: float = 1.0) -> Schedule:
    """A scheduler multiplied by the factor that Cerebras reads from the parameter group."""
    factor = checked(
        "ScalePerParam", "adjust_learning_rate", adjust_learning_rate, NonNegativeNumber
    )
    return Scaled(as_schedule(scheduler), factor)


def _listed(owner: str, schedulers: Sequence[ScalarOrSchedule]) -> list[Any]:
    some = Annotated[list[Any], Field(min_length=1)]
    return [as_schedule(part) for part in checked(owner, "schedulers", schedulers, some)]


def nested(part: Schedule, in_chain: bool) -> Schedule:
    """`part` as it behaves inside another scheduler. Cerebras steps only one level of nesting."""
    if isinstance(part, Sequential):
        return dataclasses.replace(
            part, schedules=[_held_at_step_0(inner) for inner in part.schedules]
        )
    if isinstance(part, Scaled):
        return _held_at_step_0(part.schedule)
    return _held_at_step_0(part) if in_chain and isinstance(part, Product) else part


def _held_at_step_0(schedule: Schedule) -> Schedule:
    return Formula(float(schedule(0)))
