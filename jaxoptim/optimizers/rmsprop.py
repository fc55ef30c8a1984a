"""RMSprop."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Flag, NonNegative, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import choose, is_zero, lerp
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class RMSprop(Rule):
    name: ClassVar[str] = "rmsprop"
    decay: NonNegative
    eps: NonNegative
    momentum: NonNegative
    centered: Flag

    def slots(self) -> Mapping[str, Any]:
        used = {
            "square_avg": True,
            "grad_avg": self.centered,
            "momentum_buffer": not is_zero(self.momentum),
        }
        return {slot: 0.0 for slot in used if used[slot]}

    def wide_slots(self) -> tuple[str, ...]:
        # Rounded, their difference could be negative under the root.
        return ("square_avg", "grad_avg") if self.centered else ()

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g, slots = leaf.grad, leaf.slots
        v = leaf.store("square_avg", self.second_moment(slots["square_avg"], g))
        if self.centered:
            v -= leaf.store("grad_avg", lerp(slots["grad_avg"], g, 1 - self.decay)) ** 2
        direction = self.normalized(g, v)
        if "momentum_buffer" in slots:
            b = slots["momentum_buffer"]
            moving = self.momentum > 0  # A schedule may pass through 0, where torch skips b.
            b = leaf.store("momentum_buffer", choose(moving, self.momentum * b + direction, b))
            direction = choose(moving, b, direction)
        return self.scaled(direction)

    def second_moment(self, v: jax.Array, g: jax.Array) -> jax.Array:
        return self.decay * v + (1 - self.decay) * g * g

    def normalized(self, g: jax.Array, v: jax.Array) -> jax.Array:
        return g / (jnp.sqrt(v) + self.eps)

    def scaled(self, direction: jax.Array) -> jax.Array:
        return -self.learning_rate * direction


@dataclasses.dataclass(frozen=True, kw_only=True)
class RMSpropTF(RMSprop):
    """TensorFlow 1's RMSprop: v starts at 1, ε is under the root, and b may include η."""

    name: ClassVar[str] = "rmsprop_tf"
    lr_in_momentum: Flag = False

    def slots(self) -> Mapping[str, Any]:
        return {**super().slots(), "square_avg": 1.0}

    def normalized(self, g: jax.Array, v: jax.Array) -> jax.Array:
        direction = g / jnp.sqrt(v + self.eps)
        return self.learning_rate * direction if self.lr_in_momentum else direction

    def scaled(self, direction: jax.Array) -> jax.Array:
        return -direction if self.lr_in_momentum else super().scaled(direction)


@OPTIMIZERS.register("torch", "RMSprop", alpha="decay")
def rmsprop(
    learning_rate: ScalarOrSchedule = 1e-2,
    decay: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    *,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.RMSprop`: Hinton's lecture notes, centered as in Graves (2013).

        g ← g + λθ
        v ← αv + (1 − α)g²          α is `decay`
        ḡ ← αḡ + (1 − α)g           if centered, else 0
        b ← μb + g/(√(v − ḡ²) + ε)
        θ ← θ − η·b

    `optax.rmsprop` has α = 0.9, puts ε under the square root, and applies η before the momentum.
    """
    rule = RMSprop(
        learning_rate=learning_rate,
        decay=decay,
        eps=eps,
        centered=centered,
        momentum=0.0 if momentum is None else momentum,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
