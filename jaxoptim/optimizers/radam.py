"""Rectified Adam."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoptim.core import elementary
from jaxoptim.core.fields import Flag, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import as_float, bias_correction, is_constant, log, once
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Slots
from jaxoptim.optimizers.adam import Moments

# (1 − h(x))/x as a series in x², from the Bernoulli numbers: exact in float64 below x = ½.
_SERIES = (
    1 / 37362124800,
    -691 / 653837184000,
    1 / 23950080,
    -1 / 604800,
    1 / 15120,
    -1 / 360,
    1 / 6,
)


def _h(x: jax.Array) -> jax.Array:
    """2/x − 2/(eˣ − 1), whose two terms cancel for small x."""
    series = 1 - x * jnp.polyval(jnp.asarray(_SERIES, x.dtype), jnp.minimum(x, 0.5) ** 2)
    return jnp.where(x < 0.5, series, 2 / x - 2 / elementary.expm1(x))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RAdam(Moments):
    name: ClassVar[str] = "radam"

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        # ρ is a small difference of two large numbers. At β₂ = 0.9999, its error in float32 is 0.4.
        # With a = −log β₂, ρ equals t·h(ta) + 1 − h(a), which has no cancellation.
        a, steps = -as_float(log(self.b2)), as_float(t)
        rho = steps * _h(steps * a) + (1 - _h(a))
        return self.rectify(rho, bias_correction(self.b2, t), t)

    def rectify(self, rho: jax.Array, c2: jax.Array, t: jax.Array) -> Coefficients:
        rectified = rho > 5
        limit = 2 / (1 - self.b2) - 1
        r_squared = _variance_term(rho) / _variance_term(as_float(limit))
        scale = jnp.sqrt(jnp.where(rectified, r_squared * c2, 1))
        return {
            "rectified": rectified,
            "step_size": self.learning_rate * scale / bias_correction(self.b1, t),
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        m, v = self.moments(leaf)
        denominator = jnp.where(k["rectified"], jnp.sqrt(v) + self.eps, 1)
        return -k["step_size"] * m / denominator


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundedRAdam(RAdam):
    """Computes ρ = ρ∞ − 2t·β₂ᵗ/c₂ with the source's rounding errors, for float32 parameters.

    These errors affect the run: at β₂ = 0.999, they change the first rectified step by up to 0.6%.
    """

    rounds_limit: Flag  # Whether ρ∞ too is computed from β₂ in float32.

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        b2 = float(np.float32(self.b2)) if is_constant(self.b2) else self.b2
        limit = jnp.float32(2 / (1 - (b2 if self.rounds_limit else self.b2)) - 1)
        # Computing β₂ᵗ from c₂ rounds it correctly, even if the device's `pow` is inexact.
        power = once({"power": jnp.float32(1 - bias_correction(b2, t))})["power"]
        rounded = self.rectify(limit - 2 * jnp.float32(t) * power / (1 - power), 1 - power, t)
        return {**super().coefficients(t, scalars), **{f"{k}32": rounded[k] for k in rounded}}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        if leaf.grad.dtype == jnp.float32:
            k = {key: k[f"{key}32"] for key in ("rectified", "step_size")}
        return super().step(leaf, k)


def _variance_term(rho: jax.Array) -> jax.Array:
    return (rho - 4) * (rho - 2) / rho


@OPTIMIZERS.register("torch", "RAdam", betas=("b1", "b2"))
def radam(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.RAdam`: Liu et al. (2020). With m, v, c₁, c₂ and weight decay as in `adam`:

        ρ∞ = 2/(1 − β₂) − 1          ρ = ρ∞ − 2t·β₂ᵗ/c₂
        r² = (ρ − 4)(ρ − 2)·ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)·ρ)
        θ ← θ − η·(m/c₁)·r·√c₂/(√v + ε) once ρ > 5, and θ − η·m/c₁ before

    `optax.radam` adds ε after the bias correction. In float32 and with β₂ ≥ 0.9995, it also starts
    to rectify at the wrong step.
    """
    rule = RAdam(
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
