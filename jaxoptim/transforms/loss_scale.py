"""Loss scaling, which prevents half-precision gradients from underflowing."""

import dataclasses
import math
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxoptim.core.data import Data
from jaxoptim.core.fields import (
    FieldError,
    NonNegativeNumber,
    PositiveCount,
    PositiveNumber,
    number,
)


@dataclasses.dataclass(frozen=True)
class LossScale(Data, kind="loss_scale"):
    """The settings of a dynamic loss scale. The defaults are those of torch's `GradScaler`.

    Attributes:
        initial: The scale of the first step.
        growth_interval: The scale grows after this many finite steps in a row.
        growth_factor: The factor by which it grows.
        backoff_factor: The factor by which it shrinks after a non-finite step.
        min_scale: The lower limit of the scale.
        max_scale: The upper limit of the scale.
    """

    initial: PositiveNumber = 2.0**16
    growth_interval: PositiveCount = 2000
    growth_factor: Annotated[float, number(ge=1)] = 2.0
    backoff_factor: Annotated[float, number(gt=0, le=1)] = 0.5
    min_scale: NonNegativeNumber = 0.0
    max_scale: Annotated[float, number(gt=0, allow_inf=True)] = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.min_scale <= self.initial <= self.max_scale:
            bounds = f"from min_scale {self.min_scale} to max_scale {self.max_scale}"
            raise FieldError("LossScale", "initial", f"should be {bounds}, but is {self.initial}")

    @classmethod
    def static(cls, scale: float) -> "LossScale":
        """Returns a loss scale that never changes."""
        return cls(scale, growth_factor=1.0, backoff_factor=1.0)

    @property
    def is_static(self) -> bool:
        """Whether the scale never changes."""
        return self.growth_factor == self.backoff_factor == 1


def rescale(
    settings: LossScale, scale: jax.Array, clean_steps: jax.Array, finite: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale after a step, and the number of finite steps since it last changed."""
    clean_steps = jnp.where(finite, clean_steps + 1, 0)
    grow = clean_steps >= settings.growth_interval
    grown = scale * settings.growth_factor
    kept = jnp.where(grow & jnp.isfinite(grown), grown, scale)
    # At 0, the scale could never recover.
    floor = max(settings.min_scale, float(jnp.finfo(scale.dtype).tiny))
    scale = jnp.where(finite, kept, scale * settings.backoff_factor).clip(floor, settings.max_scale)
    return scale, jnp.where(grow, 0, clean_steps)
