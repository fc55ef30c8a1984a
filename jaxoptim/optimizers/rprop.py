"""Resilient backpropagation."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import NonNegative, Real, ScalarOrSchedule, hyper
from jaxoptim.core.lift import lift
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rprop(Rule):
    name: ClassVar[str] = "rprop"
    eta_minus: Annotated[Any, hyper(gt=0, lt=1)]
    eta_plus: Annotated[Any, hyper(gt=1)]
    min_step_size: Real
    max_step_size: Annotated[Any, hyper(allow_inf=True)]
    initial_rate: NonNegative | None = None  # The first s, if it is not the learning rate.

    def slots(self) -> Mapping[str, Any]:
        return {"prev": 0.0, "step_size": 0.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {"first": t == 1}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        # Multiply the signs, because XLA flushes the product of two tiny gradients to zero.
        agreement = jnp.sign(leaf.grad) * jnp.sign(leaf.slots["prev"])
        start = self.learning_rate if self.initial_rate is None else self.initial_rate
        size = jnp.where(k["first"], start, leaf.slots["step_size"])
        size *= jnp.where(agreement > 0, self.eta_plus, jnp.where(agreement < 0, self.eta_minus, 1))
        # XLA's CPU back end copies both slots unless the clip is a `where` and `prev` reads `size`.
        size = jnp.maximum(size, self.min_step_size)
        size = leaf.store(
            "step_size", jnp.where(size > self.max_step_size, self.max_step_size, size)
        )
        g = leaf.store("prev", jnp.where((agreement < 0) | jnp.isnan(size), 0, leaf.grad))
        return -jnp.sign(g) * size


@OPTIMIZERS.register(
    "torch", "Rprop", etas=("eta_minus", "eta_plus"), step_sizes=("min_step_size", "max_step_size")
)
def rprop(
    learning_rate: ScalarOrSchedule = 1e-2,
    eta_minus: ScalarOrSchedule = 0.5,
    eta_plus: ScalarOrSchedule = 1.2,
    min_step_size: ScalarOrSchedule = 1e-6,
    max_step_size: ScalarOrSchedule = 50.0,
    *,
    maximize: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Rprop`: Riedmiller and Braun (1993).

        s ← clip(s·η₊) where g kept its sign
        s ← clip(s·η₋) and g ← 0 where it flipped
        θ ← θ − s·sign(g)

    The learning rate is only the initial value of s, so a schedule affects only the first step of
    each parameter. `optax.rprop` applies each step one update later.
    """
    rule = Rprop(
        learning_rate=learning_rate,
        eta_minus=eta_minus,
        eta_plus=eta_plus,
        min_step_size=min_step_size,
        max_step_size=max_step_size,
        maximize=maximize,
    )
    return lift(rule)
