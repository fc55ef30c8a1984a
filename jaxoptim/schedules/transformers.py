"""The schedules of Hugging Face's transformers, by the Trainer's `lr_scheduler_type`.

Each is `lr` times a factor, as in the `LambdaLR` that transformers builds. A number of steps may
be a fraction, as `0.1 * total` often is.
"""

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import (
    FieldError,
    NonNegativeNumber,
    Number,
    PositiveNumber,
    Rate,
    SignedRate,
    checked,
)
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules.base import Array, Namespace, Schedule
from jaxoptim.schedules.compose import sequential
from jaxoptim.schedules.formula import Formula
from jaxoptim.schedules.stretch import Scaled

_Steps: TypeAlias = NonNegativeNumber
_Shape: TypeAlias = Literal["linear", "cosine", "1-sqrt"]
_Phase: TypeAlias = tuple[float, Callable[[Any], Any]]
"""The step at which a phase starts, and the factor as a function of the steps since then."""
_Factory: TypeAlias = Callable[..., Schedule]

# Each schedule is linear in these. The first are rates, and the second are shares of `lr`.
_RATES, _SHARES = ("min_lr", "lr_end"), ("min_lr_rate", "min_lr_ratio", "warmup_lr_rate")


@dataclasses.dataclass(frozen=True)
class _Traced(Schedule):
    """A schedule with traced rates, as a weighted sum of formulas, which hold only constants."""

    terms: Any

    def value(self, t: Array, xp: Namespace) -> Array:
        return sum(weight * factor.value(t, xp) for weight, factor in self.terms)


def _with_traced_rates(factor: _Factory, arguments: dict[str, Any]) -> Schedule:
    lr = arguments["lr"]
    levels = {key: arguments[key] for key in (*_RATES, *_SHARES) if arguments.get(key) is not None}
    rates = {key: value if key in _RATES else lr * value for key, value in levels.items()}
    at_zero = arguments | dict.fromkeys(levels, 0.0) | {"lr": 1.0}
    terms = [(rate, factor(**at_zero | {key: 1.0})) for key, rate in rates.items()]
    return _Traced([(lr - sum(rates.values()), factor(**at_zero)), *terms])


def _register(*names: str) -> Callable[[_Factory], _Factory]:
    """Registers a function that gives the factor. Its arguments are checked by their types."""

    def enter(factor: _Factory) -> _Factory:
        @functools.wraps(factor)
        def factory(**given: Any) -> Schedule:
            hints = typing.get_type_hints(factor, include_extras=True)
            given = {key: checked(names[0], key, v, hints[key]) for key, v in given.items()}
            arguments = inspect.signature(factor).bind(**given)
            arguments.apply_defaults()
            if any(isinstance(value, jax.core.Tracer) for value in given.values()):
                return _with_traced_rates(factor, arguments.arguments)
            return Scaled(factor(**given), given["lr"])

        for name in names:
            SCHEDULES.register("transformers", name)(factory)
        return factory

    return enter


def _in_turn(*phases: _Phase) -> Schedule:
    def shifted(function: Callable[[Any], Any], offset: float) -> Callable[[Any], Any]:
        return (lambda t: function(t + offset)) if offset else function

    firsts = np.maximum.accumulate([math.ceil(start) for start, _ in phases]).tolist()
    parts = [shifted(f, first - start) for first, (start, f) in zip(firsts, phases, strict=True)]
    return sequential(parts, firsts[1:])


def _ramp(steps: float) -> _Phase:
    return 0, lambda t: t / max(1, steps)


def _wave(progress: Any, num_cycles: float, floor: float = 0) -> Any:
    height = np.cos(math.pi * num_cycles * progress) ** 2
    return np.maximum(height * (1 - floor) + floor, 0)


def _floor(lr: float, min_lr: float | None, min_lr_rate: float | None) -> float:
    if min_lr is not None and min_lr_rate is not None:
        raise ConfigError("min_lr and min_lr_rate both set the lowest rate. Give only one.")
    return min_lr / lr if min_lr and lr else min_lr_rate or 0.0


@_register("constant")
def _constant(lr: Rate) -> Schedule:
    """The learning rate stays at `lr`. There is no warm-up."""
    return Formula(1)


@_register("constant_with_warmup")
def _constant_with_warmup(lr: Rate, num_warmup_steps: _Steps) -> Schedule:
    """A linear warm-up from 0 to `lr`, where the learning rate then stays."""
    return _in_turn(_ramp(num_warmup_steps), (num_warmup_steps, lambda t: 1))


@_register("linear")
def _linear(lr: Rate, num_warmup_steps: _Steps, num_training_steps: _Steps) -> Schedule:
    """A linear warm-up from 0 to `lr`, then a line down to 0 at `num_training_steps`."""
    span = num_training_steps - num_warmup_steps
    fall = num_warmup_steps, lambda t: np.maximum((span - t) / max(1, span), 0)
    return _in_turn(_ramp(num_warmup_steps), fall)


@_register("cosine", "cosine_with_min_lr")
def _cosine(
    lr: Rate,
    num_warmup_steps: _Steps,
    num_training_steps: _Steps,
    num_cycles: Number = 0.5,
    min_lr: SignedRate | None = None,
    min_lr_rate: SignedRate | None = None,
) -> Schedule:
    """A linear warm-up from 0 to `lr`, then a cosine. x is the share of the other steps done:

        floor + (lr − floor)·cos²(π·num_cycles·x)

    The floor is `min_lr`, or `min_lr_rate` times `lr`, or 0.
    """
    span, floor = max(1, num_training_steps - num_warmup_steps), _floor(lr, min_lr, min_lr_rate)
    fall = num_warmup_steps, lambda t: _wave(t / span, num_cycles, floor)
    return _in_turn(_ramp(num_warmup_steps), fall)


@_register("cosine_with_restarts")
def _cosine_with_restarts(
    lr: Rate, num_warmup_steps: _Steps, num_training_steps: _Steps, num_cycles: Number = 1
) -> Schedule:
    """A linear warm-up from 0, then `num_cycles` half cosines from `lr` to 0, and then 0."""
    span = max(1, num_training_steps - num_warmup_steps)
    cycles = num_warmup_steps, lambda t: _wave(num_cycles * t % span / span, 0.5)
    return _in_turn(_ramp(num_warmup_steps), cycles, (num_warmup_steps + span, lambda t: 0))


@_register("cosine_warmup_with_min_lr")
def _cosine_warmup_with_min_lr(
    lr: Rate,
    num_warmup_steps: _Steps,
    num_training_steps: _Steps,
    num_cycles: Number = 0.5,
    min_lr: SignedRate | None = None,
    min_lr_rate: SignedRate | None = None,
    warmup_lr_rate: SignedRate | None = None,
) -> Schedule:
    """`cosine_with_min_lr`, one step ahead.

    If `warmup_lr_rate` is given, the warm-up starts from that share of `lr`.
    """
    span, floor = max(1, num_training_steps - num_warmup_steps), _floor(lr, min_lr, min_lr_rate)

    def rise(t: Any) -> Any:
        if warmup_lr_rate is None:
            return (t + 1) / max(1, num_warmup_steps)
        return warmup_lr_rate + (1 - warmup_lr_rate) * t / max(1, num_warmup_steps - 1)

    fall = num_warmup_steps, lambda t: _wave((t + 1) / span, num_cycles, floor)
    return _in_turn((0, rise), fall)


@_register("polynomial")
def _polynomial(
    lr: Rate,
    num_warmup_steps: _Steps,
    num_training_steps: _Steps,
    lr_end: SignedRate = 1e-7,
    power: NonNegativeNumber = 1.0,
) -> Schedule:
    """A linear warm-up from 0 to `lr`, then a decay. x is the share of the other steps done:

        lr_end + (lr − lr_end)·(1 − x)^power

    After `num_training_steps`, the learning rate stays at `lr_end`.
    """
    if lr == 0:
        raise FieldError("polynomial", "lr", "should be greater than 0, but is 0")
    span, end = num_training_steps - num_warmup_steps, lr_end / lr

    def fall(t: Any) -> Any:
        return (1 - end) * np.maximum((span - t) / (span or 1), 0) ** power + end

    after = math.floor(num_training_steps) + 1, lambda t: end
    return _in_turn(_ramp(num_warmup_steps), (num_warmup_steps, fall), after)


@_register("inverse_sqrt")
def _inverse_sqrt(
    lr: Rate, num_warmup_steps: _Steps, timescale: PositiveNumber | None = None
) -> Schedule:
    """A linear warm-up from 0 to `lr`. s steps after it, the learning rate is

        lr·√(timescale/(timescale + s))

    `timescale` defaults to `num_warmup_steps`, or to 10,000 without a warm-up.
    """
    scale = timescale or num_warmup_steps or 10_000
    fall = num_warmup_steps, lambda t: np.sqrt(scale / (t + scale))
    return _in_turn(_ramp(num_warmup_steps), fall)


@_register("warmup_stable_decay")
def _warmup_stable_decay(
    lr: Rate,
    num_warmup_steps: _Steps,
    num_decay_steps: _Steps,
    num_training_steps: _Steps | None = None,
    num_stable_steps: Number | None = None,
    warmup_type: _Shape = "linear",
    decay_type: _Shape = "cosine",
    min_lr_ratio: SignedRate = 0.0,
    num_cycles: Number = 0.5,
) -> Schedule:
    """A warm-up to `lr`, a constant phase, and a decay over `num_decay_steps`.

    Give either `num_stable_steps` or `num_training_steps`. The warm-up starts from `min_lr_ratio`
    times `lr`, and the decay ends there. Each has the shape "linear", "cosine" or "1-sqrt".
    """
    rises: dict[str, Callable[[Any], Any]] = {
        "linear": lambda x: x,
        "cosine": lambda x: np.sin(math.pi / 2 * x) ** 2,
        "1-sqrt": lambda x: 1 - np.sqrt(np.maximum(1 - x, 0)),
    }
    falls: dict[str, Callable[[Any], Any]] = {
        "linear": lambda x: 1 - x,
        "cosine": lambda x: _wave(x, num_cycles),
        "1-sqrt": lambda x: 1 - np.sqrt(x),
    }

    def above_floor(shape: Callable[[Any], Any], steps: float) -> Callable[[Any], Any]:
        return lambda t: np.maximum(shape(t / max(1, steps)) * (1 - min_lr_ratio) + min_lr_ratio, 0)

    if num_stable_steps is None:
        if num_training_steps is None:
            raise ConfigError("warmup_stable_decay needs num_training_steps or num_stable_steps.")
        num_stable_steps = num_training_steps - num_warmup_steps - num_decay_steps
    turn = num_warmup_steps + num_stable_steps
    return _in_turn(
        (0, above_floor(rises[warmup_type], num_warmup_steps)),
        (num_warmup_steps, lambda t: 1),
        (turn, above_floor(falls[decay_type], num_decay_steps)),
        (turn + num_decay_steps, lambda t: min_lr_ratio),
    )
