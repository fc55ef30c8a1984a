"""Averaged stochastic gradient descent."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import elementary
from jaxoptim.core.fields import NonNegative, Real, ScalarOrSchedule, hyper
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import as_float, choose, lerp, no_update
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class ASGD(Rule):
    name: ClassVar[str] = "asgd"
    lambd: Real
    alpha: Real
    t0: Annotated[Any, hyper(allow_inf=True)]
    initial_rate: NonNegative | None = None  # η₁, if it differs from the learning rate.

    def slots(self) -> Mapping[str, Any]:
        return {"ax": 0.0}

    def wide_slots(self) -> tuple[str, ...]:
        return ("ax",)

    def scalar_slots(self) -> Mapping[str, float]:
        return {"eta": 0.0, "mu": 1.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        # Each step uses the η and μ that the previous step computed.
        growth = elementary.log1p(self.lambd * self.learning_rate * as_float(t))
        first = self.learning_rate if self.initial_rate is None else self.initial_rate
        return {
            "rate": jnp.where(t == 1, first, scalars["eta"]),
            "weight": scalars["mu"],
            "eta": self.learning_rate * elementary.exp(-self.alpha * growth),
            "mu": elementary.reciprocal(jnp.maximum(1, as_float(t) - self.t0)),
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        update = -k["rate"] * (leaf.grad + self.lambd * leaf.param)
        # Use exactly the expression for the new θ, so that XLA does not have to keep the old θ.
        moved = leaf.param + choose(leaf.active, update, no_update(update))
        leaf.store("ax", lerp(leaf.slots["ax"], moved, k["weight"]))
        return update

    def needs_params(self) -> bool:
        return True


@OPTIMIZERS.register("torch", "ASGD")
def asgd(
    learning_rate: ScalarOrSchedule = 1e-2,
    *,
    lambd: ScalarOrSchedule = 1e-4,
    alpha: ScalarOrSchedule = 0.75,
    t0: ScalarOrSchedule = 1e6,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.ASGD`: Polyak and Juditsky (1992). `averaged_params` reads the average.

        g ← g + λθ
        θ ← θ − ηₜ·(g + lambd·θ)          η₁ = η, ηₜ₊₁ = η/(1 + lambd·η·t)^α
        θ̄ ← θ̄ + μₜ·(θ − θ̄)               μ₁ = 1, μₜ₊₁ = 1/max(1, t − t₀)

    optax does not have this optimizer.
    """
    rule = ASGD(
        learning_rate=learning_rate,
        lambd=lambd,
        alpha=alpha,
        t0=t0,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
