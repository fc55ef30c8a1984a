"""Adan: adaptive Nesterov momentum."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxoptim.core.fields import Beta, Flag, NonNegative
from jaxoptim.core.numerics import bias_correction, lerp
from jaxoptim.core.rule import Coefficients, Leaf, Slots
from jaxoptim.optimizers.timm.after import after
from jaxoptim.optimizers.timm.switches import Switches
from jaxoptim.optimizers.variants import variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adan(Switches):
    name: ClassVar[str] = "adan"
    group_scalars: ClassVar[tuple[str, ...]] = ("step",)
    b1: Beta
    b2: Beta
    b3: Beta
    eps: NonNegative
    no_prox: Flag
    decoupled_weight_decay: Flag = True

    def slots(self) -> Mapping[str, Any]:
        return dict.fromkeys(("exp_avg", "exp_avg_diff", "exp_avg_sq", "neg_pre_grad"), 0.0)

    def scalar_slots(self) -> Mapping[str, float]:
        return {"started": 0.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {
            "c1": bias_correction(self.b1, t),
            "c2": bias_correction(self.b2, t),
            "c3": bias_correction(self.b3, t),
            "has_previous": (scalars["started"] > 0) & (t > 1),
            "started": 1.0,
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g, slots = leaf.grad, leaf.slots
        change = jnp.where(k["has_previous"], g + slots["neg_pre_grad"], 0)
        m = leaf.store("exp_avg", lerp(slots["exp_avg"], g, 1 - self.b1))
        d = leaf.store("exp_avg_diff", self.b2 * slots["exp_avg_diff"] + (1 - self.b2) * change)
        square = (g + self.b2 * change) ** 2
        v = leaf.store("exp_avg_sq", self.b3 * slots["exp_avg_sq"] + (1 - self.b3) * square)
        leaf.store("neg_pre_grad", after(d + v, -g))  # Both read the old one.
        direction = self.cautious(m, g) / k["c1"] + self.b2 * d / k["c2"]
        return -self.learning_rate * direction / (jnp.sqrt(v / k["c3"]) + self.eps)

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        update = super().update(leaf, k)
        # (θ + u)/(1 + ηλ) − θ is (u − ηλθ)/(1 + ηλ).
        return update if self.no_prox else update / (1 + self.learning_rate * self.weight_decay)


variant(
    "timm",
    "Adan",
    Adan,
    """timm's `Adan`: Xie et al. (2022). With Δ = g − the previous g, which is 0 at first:

        m ← β₁m + (1 − β₁)g                 cᵢ = 1 − βᵢᵗ; `caution` acts on m
        d ← β₂d + (1 − β₂)Δ
        v ← β₃v + (1 − β₃)(g + β₂Δ)²
        u = η·(m/c₁ + β₂·d/c₂) / (√(v/c₃) + ε)
        θ ← (θ − u)/(1 + ηλ), or (1 − ηλ)·θ − u with `no_prox`

    t counts the optimizer's updates, not the parameter's. `optax.adan` weighs Δ and d by 1 − β₂,
    has a second ε under the root, and decays as `no_prox` does.
    """,
    {
        "lr": 1e-3,
        "betas": (0.98, 0.92, 0.99),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "no_prox": False,
        "caution": False,
    },
    torch_class="timm.optim.Adan",
    betas=("b1", "b2", "b3"),
)
