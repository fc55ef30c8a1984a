"""The schedules of Hugging Face's transformers, as closed forms of the factor on the rate."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxoptim import schedules
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.formula import Formula


def _after_ramp(warmup: int, *pieces: Any, lengths: tuple[int, ...] = ()) -> Schedule:
    """A line from 0 to 1, and then each piece from its own step 0."""
    milestones = np.cumsum([warmup, *lengths]).tolist()
    return schedules.sequential([lambda t: t / max(1, warmup), *pieces], milestones)


def _wave(progress: Any, num_cycles: float, floor: float) -> Any:
    height = np.cos(math.pi * num_cycles * progress) ** 2
    return np.maximum(height * (1 - floor) + floor, 0)


def _floor(min_lr: float | None, min_lr_rate: float | None, lr_init: float | None) -> float:
    return min_lr_rate or 0.0 if min_lr is None or not lr_init else min_lr / lr_init


def _constant() -> Schedule:
    return Formula(1)


def _constant_with_warmup(num_warmup_steps: int) -> Schedule:
    return _after_ramp(num_warmup_steps, 1)


def _linear(num_warmup_steps: int, num_training_steps: int) -> Schedule:
    span = num_training_steps - num_warmup_steps
    return _after_ramp(num_warmup_steps, lambda t: np.maximum((span - t) / max(1, span), 0))


def _cosine(
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    lr_init: float | None = None,
) -> Schedule:
    span, floor = (
        max(1, num_training_steps - num_warmup_steps),
        _floor(min_lr, min_lr_rate, lr_init),
    )
    return _after_ramp(num_warmup_steps, lambda t: _wave(t / span, num_cycles, floor))


def _cosine_with_restarts(
    num_warmup_steps: int, num_training_steps: int, num_cycles: int = 1
) -> Schedule:
    span = max(1, num_training_steps - num_warmup_steps)
    return _after_ramp(
        num_warmup_steps, lambda t: _wave(num_cycles * t % span / span, 0.5, 0), 0, lengths=(span,)
    )


def _polynomial(
    num_warmup_steps: int,
    num_training_steps: int,
    lr_init: float,
    lr_end: float = 1e-7,
    power: float = 1.0,
) -> Schedule:
    span, end = max(num_training_steps - num_warmup_steps, 0), lr_end / lr_init

    def decay(t: Any) -> Any:
        return (1 - end) * np.maximum((span - t) / max(1, span), 0) ** power + end

    return _after_ramp(num_warmup_steps, decay, end, lengths=(span + 1,))


def _inverse_sqrt(num_warmup_steps: int, timescale: int | None = None) -> Schedule:
    scale = timescale or num_warmup_steps or 10_000
    return _after_ramp(num_warmup_steps, lambda t: np.sqrt(scale / (t + scale)))


def _cosine_warmup_with_min_lr(
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
    lr_init: float | None = None,
) -> Schedule:
    span, floor = (
        max(1, num_training_steps - num_warmup_steps),
        _floor(min_lr, min_lr_rate, lr_init),
    )
    start = 1 / max(1, num_warmup_steps) if warmup_lr_rate is None else warmup_lr_rate
    pieces = [
        lambda t: start + (1 - start) * t / max(1, num_warmup_steps - 1),
        lambda t: _wave((t + 1) / span, num_cycles, floor),
    ]
    return schedules.sequential(pieces, [num_warmup_steps])


def _warmup_stable_decay(
    num_warmup_steps: int,
    num_decay_steps: int,
    num_training_steps: int = 0,
    num_stable_steps: int | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0.0,
    num_cycles: float = 0.5,
) -> Schedule:
    rises: dict[str, Callable[[Any], Any]] = {
        "linear": lambda x: x,
        "cosine": lambda x: np.sin(math.pi / 2 * x) ** 2,
        "1-sqrt": lambda x: 1 - np.sqrt(np.maximum(1 - x, 0)),
    }
    falls: dict[str, Callable[[Any], Any]] = {
        "linear": lambda x: 1 - x,
        "cosine": lambda x: _wave(x, num_cycles, 0),
        "1-sqrt": lambda x: 1 - np.sqrt(x),
    }

    def above_floor(shape: Callable[[Any], Any], steps: int) -> Callable[[Any], Any]:
        return lambda t: np.maximum(shape(t / max(1, steps)) * (1 - min_lr_ratio) + min_lr_ratio, 0)

    if num_stable_steps is None:
        num_stable_steps = num_training_steps - num_warmup_steps - num_decay_steps
    rise = above_floor(rises[warmup_type], num_warmup_steps)
    fall = above_floor(falls[decay_type], num_decay_steps)
    milestones = np.cumsum([num_warmup_steps, num_stable_steps, num_decay_steps]).tolist()
    return schedules.sequential([rise, 1, fall, min_lr_ratio], milestones)


WARMUPS: dict[str, Callable[..., Schedule]] = {
    "constant": _constant,
    "constant_with_warmup": _constant_with_warmup,
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "warmup_stable_decay": _warmup_stable_decay,
}
"""By the Trainer's `lr_scheduler_type`."""

_LAMBDAS: dict[str, Callable[..., Schedule]] = {
    "_get_constant_schedule_with_warmup_lr_lambda": _constant_with_warmup,
    "_get_linear_schedule_with_warmup_lr_lambda": _linear,
    "_get_cosine_schedule_with_warmup_lr_lambda": _cosine,
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": _cosine_with_restarts,
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": _cosine_warmup_with_min_lr,
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": _polynomial,
    "_get_inverse_sqrt_schedule_lr_lambda": _inverse_sqrt,
    "_get_wsd_scheduler_lambda": _warmup_stable_decay,
}


def warmup_factor(name: str, arguments: Mapping[str, Any], context: Mapping[str, Any]) -> Schedule:
    """One of `WARMUPS`. It takes from `context` what it needs and `arguments` lacks."""
    parameters = inspect.signature(WARMUPS[name]).parameters
    known = {key: v for key, v in context.items() if key in parameters and v is not None}
    try:
        return WARMUPS[name](**known | dict(arguments))
    except (TypeError, KeyError, ValueError, ZeroDivisionError) as error:
        takes = listing((key for key in parameters if key != "lr_init"), most=8) or "no arguments"
        raise MigrationError(
            f"The schedule {name!r} cannot be built from {dict(arguments)} ({error}). It takes "
            f"{takes}."
        ) from None


def recognize(function: Any) -> Schedule | None:
    """The closed form of a function that transformers gave to `LambdaLR`, or None."""
    if not isinstance(function, functools.partial) or function.args:
        return None
    if getattr(function.func, "__module__", None) != "transformers.optimization":
        return None
    try:
        return _LAMBDAS[function.func.__name__](**function.keywords)
    except (TypeError, KeyError, ValueError):  # Another release may have other functions.
        return None
