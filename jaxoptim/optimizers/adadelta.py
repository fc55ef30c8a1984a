"""Adadelta."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import NonNegative, ScalarOrSchedule, hyper
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adadelta(Rule):
    name: ClassVar[str] = "adadelta"
    rho: Annotated[Any, hyper(ge=0, le=1)]
    eps: NonNegative

    def slots(self) -> Mapping[str, Any]:
        return {"square_avg": 0.0, "acc_delta": 0.0}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g, u, rho, eps = leaf.grad, leaf.slots["acc_delta"], self.rho, self.eps
        v = leaf.store("square_avg", rho * leaf.slots["square_avg"] + (1 - rho) * g * g)
        u = leaf.store("acc_delta", rho * u + (1 - rho) * g * g * ((u + eps) / (v + eps)))
        # Computes (old u + ε)/(v + ε) from the new u, so that XLA does not have to keep the old u.
        weight = jnp.maximum(rho * (v + eps) + (1 - rho) * g * g, jnp.finfo(g.dtype).tiny)
        return -self.learning_rate * g * jnp.sqrt((u + rho * eps) / weight)


@OPTIMIZERS.register("torch", "Adadelta")
def adadelta(
    learning_rate: ScalarOrSchedule = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adadelta`: Zeiler (2012).

        g ← g + λθ
        v ← ρv + (1 − ρ)g²
        Δ = g·√(u + ε)/√(v + ε)
        u ← ρu + (1 − ρ)Δ²
        θ ← θ − η·Δ

    `optax.adadelta` computes the same update.
    """
    rule = Adadelta(
        learning_rate=learning_rate, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize
    )
    return lift(rule, mask=mask)
