"""Adam, AdamW and SparseAdam."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Beta, Flag, NonNegative, Positive, ScalarOrSchedule, checked
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import bias_correction, is_zero, lerp
from jaxoptim.core.registry import OPTAX_ONLY, OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moments(Rule):
    """What Adam's relatives share: moving averages of the gradient and of its square."""

    b1: Beta
    b2: Beta
    eps: NonNegative

    def slots(self) -> Mapping[str, Any]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def moments(self, leaf: Leaf) -> tuple[jax.Array, jax.Array]:
        m = lerp(leaf.slots["exp_avg"], leaf.grad, 1 - self.b1)
        v = self.second_moment(leaf.slots["exp_avg_sq"], leaf.grad)
        return leaf.store("exp_avg", m), leaf.store("exp_avg_sq", v)

    def second_moment(self, v: jax.Array, g: jax.Array) -> jax.Array:
        return self.b2 * v + (1 - self.b2) * g * g


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam(Moments):
    name: ClassVar[str] = "adam"
    amsgrad: Flag = False
    eps_before_correction: Flag = False  # ε joins √v rather than √(v/c₂).
    correct_bias: Flag = True

    def slots(self) -> Mapping[str, Any]:
        return {**super().slots(), **({"max_exp_avg_sq": 0.0} if self.amsgrad else {})}

    def bfloat16_slots(self) -> tuple[str, ...]:
        # A running maximum keeps the peaks of the rounding noise, which would shrink the steps.
        return ("exp_avg_sq", "max_exp_avg_sq") if self.amsgrad else ()

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        if not self.correct_bias:
            return {"step_size": self.learning_rate, "eps": self.eps}
        # √c₂ is moved into the scalars, which leaves one root and one division an entry.
        root_c2 = jnp.sqrt(bias_correction(self.b2, t))
        return {
            "step_size": self.learning_rate * root_c2 / bias_correction(self.b1, t),
            "eps": self.eps if self.eps_before_correction else self.eps * root_c2,
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        m, v = self.moments(leaf)
        if self.amsgrad:
            v = leaf.store("max_exp_avg_sq", jnp.maximum(leaf.slots["max_exp_avg_sq"], v))
        return -k["step_size"] * m / self.denominator(v, k["eps"])

    def denominator(self, v: jax.Array, eps: Any) -> jax.Array:
        return jnp.sqrt(v) + eps


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptaxAdam(Adam):
    """Adam with options that torch lacks. It has its own name, so `to_torch` refuses its state."""

    name: ClassVar[str] = "optax_adam"
    eps_root: NonNegative
    nesterov: Flag

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        c1, next_c1 = (bias_correction(self.b1, step) for step in (t, optax.safe_increment(t)))
        return {
            **super().coefficients(t, scalars),
            "eps_root": self.eps_root * bias_correction(self.b2, t),
            "ahead": self.b1 * c1 / next_c1,
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        m, v = self.moments(leaf)
        if self.amsgrad:
            v = leaf.store("max_exp_avg_sq", jnp.maximum(leaf.slots["max_exp_avg_sq"], v))
        if self.nesterov:
            m = k["ahead"] * m + (1 - self.b1) * leaf.grad
        return -k["step_size"] * m / self.denominator(v + k["eps_root"], k["eps"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseAdam(Adam):
    name: ClassVar[str] = "sparse_adam"
    skips_zero_rows: ClassVar[bool] = True
    learning_rate: Positive
    eps: Positive
    eps_before_correction: Flag = True

    def second_moment(self, v: jax.Array, g: jax.Array) -> jax.Array:
        return lerp(v, g * g, 1 - self.b2)  # The same average, rounded as torch rounds it here.

    def rows_suffice(self) -> bool:
        return True


@OPTIMIZERS.register("torch", "Adam", betas=("b1", "b2"))
def adam(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
    mask: Mask = None,
    eps_root: Annotated[ScalarOrSchedule | None, OPTAX_ONLY] = None,
    nesterov: Annotated[bool, OPTAX_ONLY] = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adam`: Kingma and Ba (2015), and the AMSGrad of Reddi et al. (2018).

        g ← g + λθ, unless the decay is decoupled as in `adamw`
        m ← β₁m + (1 − β₁)g          c₁ = 1 − β₁ᵗ
        v ← β₂v + (1 − β₂)g²         c₂ = 1 − β₂ᵗ
        θ ← θ − η·(m/c₁) / (√(v/c₂) + ε)

    With `amsgrad` the largest v so far replaces v; `optax.amsgrad` takes the largest v/c₂.
    `optax.adam` has no weight decay, and loses digits of c₂ in float32 if β₂ is near 1.

    `eps_root` and `nesterov` are optax's. The first is added to v/c₂ under the root. With the
    second, β₁m/(1 − β₁ᵗ⁺¹) + (1 − β₁)g/c₁ replaces m/c₁. torch has neither.
    """
    kind: Any = Adam
    if checked("Adam", "nesterov", nesterov, Flag) or not (eps_root is None or is_zero(eps_root)):
        root = 0.0 if eps_root is None else eps_root
        kind = functools.partial(OptaxAdam, eps_root=root, nesterov=nesterov)
    rule = kind(
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
    )
    return lift(rule, mask=mask)


@OPTIMIZERS.register("torch", "AdamW", betas=("b1", "b2"), fixed={"decoupled_weight_decay": True})
def adamw(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    mask: Mask = None,
    eps_root: Annotated[ScalarOrSchedule | None, OPTAX_ONLY] = None,
    nesterov: Annotated[bool, OPTAX_ONLY] = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.AdamW`: `adam` with the decoupled decay of Loshchilov and Hutter (2019).

        θ ← (1 − ηλ)·θ − η·(m/c₁) / (√(v/c₂) + ε)

    λ defaults to 1e-2, where `optax.adamw` has 1e-4. `mask` selects the parameters that decay.
    """
    return adam(
        learning_rate,
        b1,
        b2,
        eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=True,
        amsgrad=amsgrad,
        maximize=maximize,
        mask=mask,
        eps_root=eps_root,
        nesterov=nesterov,
    )


@OPTIMIZERS.register("torch", "SparseAdam", betas=("b1", "b2"))
def sparse_adam(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    maximize: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.SparseAdam`: `adam` on only the rows that have a gradient.

        θ ← θ − η·(√c₂/c₁)·m / (√v + ε)

    t counts the table's updates, not the row's. Gradients are `Rows`, or dense arrays, where a row
    of zeros counts as absent; only `Rows` can say that a row was looked up and got exactly zero.
    optax does not have this optimizer.
    """
    return lift(SparseAdam(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, maximize=maximize))
