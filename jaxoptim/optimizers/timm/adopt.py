"""ADOPT: Adam that normalizes each gradient before it joins the momentum."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxoptim.core import elementary
from jaxoptim.core.fields import Real
from jaxoptim.core.numerics import as_float, lerp, no_update
from jaxoptim.core.rule import Coefficients, Leaf, Slots
from jaxoptim.optimizers.adam import Moments
from jaxoptim.optimizers.timm.after import after
from jaxoptim.optimizers.timm.switches import SWITCHES, Switches
from jaxoptim.optimizers.variants import variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adopt(Switches, Moments):
    name: ClassVar[str] = "adopt"
    clip_exp: Real | None

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        before = as_float(jnp.maximum(t - 1, 1))
        limit = jnp.inf if self.clip_exp is None else elementary.power(before, self.clip_exp)
        return {"is_first": t == 1, "limit": limit}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g, m, v = leaf.grad, leaf.slots["exp_avg"], leaf.slots["exp_avg_sq"]
        normalized = jnp.clip(g / jnp.maximum(jnp.sqrt(v), self.eps), -k["limit"], k["limit"])
        m = leaf.store("exp_avg", jnp.where(k["is_first"], m, lerp(m, normalized, 1 - self.b1)))
        v = jnp.where(k["is_first"], g * g, self.second_moment(v, g))
        v = leaf.store("exp_avg_sq", after(m, v))  # m reads the old v.
        return after(v, -self.learning_rate * self.cautious(m, g))  # Under L2 decay, v reads θ.

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        update = super().update(leaf, k)
        return jnp.where(k["is_first"], no_update(update), update)


variant(
    "timm",
    "Adopt",
    Adopt,
    """timm's `Adopt`: Taniguchi et al. (2024). The first step only sets v = g². After it:

        g ← g + λθ, or θ ← (1 − ηλ)·θ with `decoupled`
        m ← β₁m + (1 − β₁)·clip(g/max(√v, ε), ±(t − 1)^clip_exp)
        θ ← θ − η·m          `caution` acts on m
        v ← β₂v + (1 − β₂)g²

    `clip_exp=None` turns the clip off. `optax.contrib.adopt` clips at the power 0.25 by default,
    and has no weight decay.
    """,
    {
        "lr": 1e-3,
        "betas": (0.9, 0.9999),
        "eps": 1e-6,
        "clip_exp": 0.333,
        "weight_decay": 0.0,
        "decoupled": False,
        "maximize": False,
        **SWITCHES,
    },
    torch_class="timm.optim.Adopt",
    decoupled="decoupled_weight_decay",
)
