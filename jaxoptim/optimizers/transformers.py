"""The Adafactor of Hugging Face's transformers, and the AdamW that it had until version 4.49."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core.fields import Beta, FieldError, Flag, hyper
from jaxoptim.core.numerics import as_float, is_zero, lerp
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Slots
from jaxoptim.optimizers.adafactor import CerebrasAdafactor
from jaxoptim.optimizers.adam import Adam
from jaxoptim.optimizers.variants import variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformersAdamW(Adam):
    eps_before_correction: Flag = True

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        step = self.step(leaf, k)
        if is_zero(self.weight_decay):
            return step
        return step - self.learning_rate * self.weight_decay * (leaf.param + step)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformersAdafactor(CerebrasAdafactor):
    """Cerebras' class is a port of this one, without momentum and relative steps."""

    clipping_threshold: Annotated[Any, hyper(gt=0, allow_inf=True)] = 1.0
    beta1: Beta | None
    relative_step: Flag
    warmup_init: Flag

    def slots(self) -> Mapping[str, Any]:
        return {} if self.beta1 is None else {"exp_avg": 0.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        # A relative step follows each parameter's own count.
        rate = _relative(self.warmup_init, t - 1) if self.relative_step else self.learning_rate
        return {**super().coefficients(t, scalars), "rate": rate}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        rate = k["rate"] * self.scale(leaf)
        u = rate * self.direction(leaf, k)
        if self.beta1 is not None:
            u = leaf.store("exp_avg", lerp(leaf.slots["exp_avg"], u, 1 - self.beta1))
        return -u - rate * self.weight_decay * leaf.param


def _relative(warmup_init: bool, count: Any) -> Any:
    """The rate of the update that follows `count` others."""
    xp: Any = jnp if isinstance(count, jax.Array) else np
    t = (as_float(count) if xp is jnp else np.asarray(count, float)) + 1
    return xp.minimum(1e-6 * t if warmup_init else 1e-2, 1 / xp.sqrt(t))


def _adafactor(learning_rate: Any, **fields: Any) -> TransformersAdafactor:
    if fields["relative_step"]:
        if learning_rate is not None:
            complaint = "cannot be used with relative steps. Pass relative_step=False, or no rate"
            raise FieldError("Adafactor", "learning_rate", complaint)
        learning_rate = partial(_relative, fields["warmup_init"])  # For `jaxoptim.metrics`.
    elif fields["warmup_init"]:
        raise FieldError("Adafactor", "warmup_init", "needs relative_step=True")
    return TransformersAdafactor(learning_rate=learning_rate, **fields)


variant(
    "transformers",
    "Adafactor",
    _adafactor,
    """transformers' `Adafactor`: Shazeer and Stern (2018), as fairseq wrote it.

        R, C ← moving averages of the row and column means of g² + ε₁, with weight t^decay_rate
        u = g/√(R·C / mean R)
        α = η·max(ε₂, rms θ), or η without `scale_parameter`
        m ← β₁m + (1 − β₁)·α·u / max(1, rms u / clip_threshold)
        θ ← (1 − αλ)·θ − m

    With `relative_step`, η is min(1e-2, 1/√t), or min(1e-6·t, 1/√t) with `warmup_init`. Without
    `beta1`, β₁ is 0 and m is not kept. `optax.adafactor` factors only large tensors, and its decay
    ignores η.
    """,
    {
        "lr": None,
        "eps": (1e-30, 1e-3),
        "clip_threshold": 1.0,
        "decay_rate": -0.8,
        "beta1": None,
        "weight_decay": 0.0,
        "scale_parameter": True,
        "relative_step": True,
        "warmup_init": False,
        "layout": "auto",
    },
    eps=("eps", "min_scale"),
    clip_threshold="clipping_threshold",
    decay_rate="beta2_decay",
)
OPTIMIZERS.put(
    dataclasses.replace(
        OPTIMIZERS.find("Adafactor", "transformers"),
        own_rate=lambda arguments, step: _relative(arguments.get("warmup_init", False), step),
    )
)
variant(
    "transformers",
    "AdamW",
    TransformersAdamW,
    """The `AdamW` of transformers up to 4.49, which the Trainer called `adamw_hf`.

        θ ← (1 − ηλ)·(θ − η·k·m/(√v + ε))          k = √c₂/c₁, or 1 without `correct_bias`

    torch and `optax.adamw` add ε after the bias correction, and decay θ before the step.
    """,
    {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0, "correct_bias": True},
)
OPTIMIZERS.put(
    dataclasses.replace(
        adamw := OPTIMIZERS.find("AdamW", "transformers"),
        ignored=adamw.ignored | {"no_deprecation_warning"},
    )
)
