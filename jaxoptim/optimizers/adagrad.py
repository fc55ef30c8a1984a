"""Adagrad."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import NonNegative, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import as_float, is_zero
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    name: ClassVar[str] = "adagrad"
    initial_accumulator_value: NonNegative
    eps: NonNegative
    lr_decay: NonNegative

    def slots(self) -> Mapping[str, Any]:
        return {"sum": self.initial_accumulator_value}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {"step_size": self.learning_rate / (1 + as_float(t - 1) * self.lr_decay)}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g = leaf.grad
        total = leaf.store("sum", leaf.slots["sum"] + g * g)
        return -k["step_size"] * g / (jnp.sqrt(total) + self.eps)

    def rows_suffice(self) -> bool | None:
        return True if is_zero(self.weight_decay) else None


@OPTIMIZERS.register("torch", "Adagrad")
def adagrad(
    learning_rate: ScalarOrSchedule = 1e-2,
    initial_accumulator_value: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-10,
    *,
    lr_decay: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adagrad`: Duchi et al. (2011).

        g ← g + λθ
        s ← s + g²
        θ ← θ − η/(1 + (t − 1)·lr_decay) · g/(√s + ε)

    `optax.adagrad` starts s at 0.1 and puts ε under the square root. Here, gradients may be `Rows`.
    """
    rule = Adagrad(
        learning_rate=learning_rate,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
