"""Lamb: Adam with a trust ratio for each tensor."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Flag, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import norm
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf
from jaxoptim.optimizers.adam import Moments

_MAX_WEIGHT_NORM = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lamb(Moments):
    name: ClassVar[str] = "lamb"
    elementwise: ClassVar[bool] = False
    adam: Flag

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        return self.step(leaf, k)  # The decay is part of the step.

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        m, v = self.moments(leaf)
        u = m / (jnp.sqrt(v) + self.eps) + self.weight_decay * leaf.param
        return -self.learning_rate * (1.0 if self.adam else _trust_ratio(leaf.param, u)) * u

    def needs_params(self) -> bool:
        return True


def _trust_ratio(param: jax.Array, u: jax.Array) -> jax.Array:
    weight_norm = jnp.minimum(norm(param), _MAX_WEIGHT_NORM)
    update_norm = norm(u)
    return jnp.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)


@OPTIMIZERS.register("cerebras", "Lamb", betas=("b1", "b2"))
def lamb(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    adam: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Cerebras' `Lamb`: You et al. (2020). With m and v as in `adam`:

        u = m/(√v + ε) + λθ
        r = min(‖θ‖, 10)/‖u‖, or 1 if either norm is 0 or `adam` is set
        θ ← θ − η·r·u

    `optax.lamb` applies bias correction to m and v, and does not limit ‖θ‖.
    """
    rule = Lamb(
        learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay, adam=adam
    )
    return lift(rule, mask=mask)
