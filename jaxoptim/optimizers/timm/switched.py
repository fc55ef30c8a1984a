"""timm's Lion, SGDW and RMSpropTF: rules of other sources, with its switches."""

import dataclasses
from typing import ClassVar

import jax

from jaxoptim.core.fields import Flag, NonNegative
from jaxoptim.core.numerics import choose, lerp
from jaxoptim.core.rule import Coefficients, Leaf
from jaxoptim.optimizers.lion import Lion
from jaxoptim.optimizers.rmsprop import RMSpropTF
from jaxoptim.optimizers.sgd import SGD
from jaxoptim.optimizers.timm.switches import SWITCHES, Switches
from jaxoptim.optimizers.variants import variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimmLion(Switches, Lion):
    name: ClassVar[str] = "timm_lion"
    decoupled_weight_decay: Flag = True

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        return self.cautious(super().step(leaf, k), -leaf.grad)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CautiousMomentum(Switches):
    """For a rule with momentum. timm applies `caution` only while the momentum is above 0."""

    momentum: NonNegative

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        update = super().step(leaf, k)  # type: ignore[safe-super]
        return choose(self.momentum > 0, self.cautious(update, -leaf.grad), update)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SGDW(_CautiousMomentum, SGD):
    name: ClassVar[str] = "sgdw"
    decoupled_weight_decay: Flag = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimmRMSprop(_CautiousMomentum, RMSpropTF):
    name: ClassVar[str] = "timm_rmsprop"

    def second_moment(self, v: jax.Array, g: jax.Array) -> jax.Array:
        return lerp(v, g * g, 1 - self.decay)  # The same average, rounded as timm rounds it.


variant(
    "timm",
    "Lion",
    TimmLion,
    """timm's `Lion`: Chen et al. (2023).

        θ ← (1 − ηλ)·θ − η·sign(β₁m + (1 − β₁)g)          `caution` acts on the sign
        m ← β₂m + (1 − β₂)g

    `optax.lion` has neither of timm's switches, and its λ defaults to 1e-3.
    """,
    {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0, "maximize": False, **SWITCHES},
    torch_class="timm.optim.Lion",
)

variant(
    "timm",
    "SGDW",
    SGDW,
    """timm's `SGDW`: `sgd` with the decoupled decay of Loshchilov and Hutter (2019).

        b ← μb + (1 − dampening)·g, but b ← g at the first step
        θ ← (1 − ηλ)·θ − η·b, or with g + μb for b under `nesterov`

    `caution` acts on the last term, and only with momentum. optax does not have this optimizer.
    """,
    {
        "lr": 1e-3,
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
        "nesterov": False,
        "maximize": False,
        **SWITCHES,
    },
    torch_class="timm.optim.SGDW",
)

variant(
    "timm",
    "RMSpropTF",
    TimmRMSprop,
    """timm's `RMSpropTF`: `rmsprop` as TensorFlow 1 has it.

        g ← g + λθ, or θ ← (1 − ηλ)·θ with `decoupled_decay`
        v ← αv + (1 − α)g²          v starts from 1
        ḡ ← αḡ + (1 − α)g           if centered, else 0
        b ← μb + η·g/√(v − ḡ² + ε)
        θ ← θ − b

    Without `lr_in_momentum`, η multiplies b in the last line instead. `caution` acts on b, and only
    with momentum. `optax.rmsprop` starts v from 0, and has no weight decay.
    """,
    {
        "lr": 1e-2,
        "alpha": 0.9,
        "eps": 1e-10,
        "weight_decay": 0.0,
        "momentum": 0.0,
        "centered": False,
        "decoupled_decay": False,
        "lr_in_momentum": True,
        **SWITCHES,
    },
    torch_class="timm.optim.RMSpropTF",
    alpha="decay",
    decoupled_decay="decoupled_weight_decay",
)
