"""Adam with Nesterov momentum."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Flag, NonNegative, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import as_float, bias_correction, power
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Slots
from jaxoptim.optimizers.adam import Moments


@dataclasses.dataclass(frozen=True, kw_only=True)
class NAdam(Moments):
    name: ClassVar[str] = "nadam"
    momentum_decay: NonNegative
    counts_mu_twice: Flag = False  # Πₜ₊₁ is taken as Πₜ·μₜ·μₜ₊₁.

    def scalar_slots(self) -> Mapping[str, float]:
        return {"mu_product": 1.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        mu, mu_next = self.mu(as_float(t)), self.mu(as_float(t) + 1)
        product = scalars["mu_product"] * mu
        product_next = product * mu_next * (mu if self.counts_mu_twice else 1)
        root_c2 = jnp.sqrt(bias_correction(self.b2, t))
        return {
            "mu_product": product,
            "of_grad": self.learning_rate * root_c2 * (1 - mu) / (1 - product),
            "of_momentum": self.learning_rate * root_c2 * mu_next / (1 - product_next),
            "eps": self.eps * root_c2,
        }

    def mu(self, t: jax.Array) -> jax.Array:
        return self.b1 * (1 - 0.5 * power(0.96, t * self.momentum_decay))

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        m, v = self.moments(leaf)
        ahead = k["of_grad"] * leaf.grad + k["of_momentum"] * m
        return -ahead / (jnp.sqrt(v) + k["eps"])


@OPTIMIZERS.register("torch", "NAdam", betas=("b1", "b2"))
def nadam(
    learning_rate: ScalarOrSchedule = 2e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    momentum_decay: ScalarOrSchedule = 4e-3,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.NAdam`: Dozat (2016). With m, v, c₂ and weight decay as in `adam`:

        μₜ = β₁·(1 − ½·0.96^(t·momentum_decay))          Πₜ = μ₁⋯μₜ
        θ ← θ − η·((1 − μₜ)·g/(1 − Πₜ) + μₜ₊₁·m/(1 − Πₜ₊₁)) / (√(v/c₂) + ε)

    `optax.nadam` has no momentum schedule: its μ is always β₁.
    """
    rule = NAdam(
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        momentum_decay=momentum_decay,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
