"""Lion: evolved sign momentum."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Beta, Flag, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import is_constant
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    name: ClassVar[str] = "lion"
    b1: Beta
    b2: Beta
    decoupled_weight_decay: Flag = True

    def slots(self) -> Mapping[str, Any]:
        return {"exp_avg": 0.0}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g, m = leaf.grad, leaf.slots["exp_avg"]
        ahead = self.b1 * m + (1 - self.b1) * g
        m = leaf.store("exp_avg", self.b2 * m + (1 - self.b2) * g)
        if is_constant(self.b1) and is_constant(self.b2) and self.b1 < self.b2:
            # β₂ times the same, from the new m, so that the old one is overwritten in place.
            ahead = self.b1 * m + (self.b2 - self.b1) * g
        return -self.learning_rate * jnp.sign(ahead)


@OPTIMIZERS.register("cerebras", "Lion", betas=("b1", "b2"))
def lion(
    learning_rate: ScalarOrSchedule = 1e-4,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Cerebras' `Lion`: Chen et al. (2023).

        θ ← (1 − ηλ)·θ − η·sign(β₁m + (1 − β₁)g)
        m ← β₂m + (1 − β₂)g

    `optax.lion` computes the same, but its λ defaults to 1e-3.
    """
    rule = Lion(learning_rate=learning_rate, b1=b1, b2=b2, weight_decay=weight_decay)
    return lift(rule, mask=mask)
