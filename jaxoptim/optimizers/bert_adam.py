"""The Adams that BERT was trained with, whose weight decay follows the size of the step."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxoptim.core.fields import Flag, hyper
from jaxoptim.core.numerics import choose, is_constant, norm
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots
from jaxoptim.optimizers.adam import Adam


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedAdam(Adam):
    """θ ← θ − step_size·(m/(√v + ε) + λθ): the bias correction, if any, scales the decay too."""

    name: ClassVar[str] = "fused_adam"
    decoupled_weight_decay: Flag = True
    eps_before_correction: Flag = True
    eps_inside_sqrt: Flag = False

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        return Rule.update(self.replace(learning_rate=k["step_size"]), leaf, k)

    def denominator(self, v: jax.Array, eps: Any) -> jax.Array:
        return jnp.sqrt(v + eps) if self.eps_inside_sqrt else super().denominator(v, eps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertAdam(FusedAdam):
    """No bias correction. Each tensor is clipped on its own, and warms up on its own count."""

    name: ClassVar[str] = "bert_adam"
    elementwise: ClassVar[bool] = False
    max_grad_norm: Annotated[Any, hyper(allow_inf=True)]
    warmup: Callable[[jax.Array], Any]
    peak_rate: Any = None

    def at(self, count: jax.Array, /, *args: Any, **extra: Any) -> Self:
        # `learning_rate` is what gets reported: the rate of a parameter that missed no update.
        now = super().at(count, *args, **extra)
        peak = now.learning_rate
        return now.replace(learning_rate=peak * now.warmup, peak_rate=peak, warmup=self.warmup)

    def first_rate(self, dtype: Any) -> jax.Array:
        return jnp.array(super().first_rate(dtype) * self.warmup(jnp.zeros((), jnp.int32)), dtype)

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {"step_size": self.peak_rate * self.warmup(t - 1), "eps": self.eps}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        limit = self.max_grad_norm
        if is_constant(limit) and limit <= 0:
            return super().step(leaf, k)
        factor = jnp.minimum(limit / (norm(leaf.grad) + 1e-6), 1)
        return super().step(leaf._replace(grad=leaf.grad * choose(limit > 0, factor, 1)), k)
