"""Schedule-free AdamW, and the weights at which it is evaluated."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp

from jaxoptim.core import elementary
from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.fields import Beta, NonNegative, Real, hyper
from jaxoptim.core.names import Tree, named_leaves, with_leaves
from jaxoptim.core.numerics import as_float, bias_correction, overwrite
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots
from jaxoptim.core.state import RuleState, find_states, slots_by_name
from jaxoptim.optimizers.variants import variant
from jaxoptim.transforms.master_weights import MasterState

_OF_THE_GROUP = {
    "scheduled_lr": 0.0,
    "lr_max": -1.0,
    "weight_sum": 0.0,
    "weight_sum_rest": 0.0,
    "beta1": 1.0,  # Kept for `evaluation_params`.
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamWScheduleFree(Rule):
    name: ClassVar[str] = "schedule_free_adamw"
    group_scalars: ClassVar[tuple[str, ...]] = ("step", *_OF_THE_GROUP)
    b1: Annotated[Any, hyper(gt=0, le=1)]
    b2: Beta
    eps: NonNegative
    warmup_steps: NonNegative
    r: Real
    weight_lr_power: Real

    def slots(self) -> Mapping[str, Any]:
        return {"z": 0.0, "exp_avg_sq": 0.0}

    def wide_slots(self) -> tuple[str, ...]:
        return ("z",)

    def scalar_slots(self) -> Mapping[str, float]:
        return {"started": 0.0, **_OF_THE_GROUP}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        # As in the original, a fractional warm-up overshoots at its last step.
        length = jnp.where(t - 1 < self.warmup_steps, self.warmup_steps, as_float(t))
        rate = self.learning_rate * as_float(t) / length
        peak = jnp.maximum(rate, scalars["lr_max"])
        weight = elementary.power(as_float(t), self.r)
        weight *= elementary.power(peak, self.weight_lr_power)
        # A plain float32 sum would lose the digits of each new weight. This is Kahan's.
        added = weight + scalars["weight_sum_rest"]
        total = scalars["weight_sum"] + added
        return {
            "scheduled_lr": overwrite(scalars["scheduled_lr"], rate),
            "lr_max": peak,
            "weight_sum": total,
            "weight_sum_rest": added - (total - scalars["weight_sum"]),
            "beta1": overwrite(scalars["beta1"], self.b1),
            "c": jnp.where(total > 0, weight / total, 0),
            "c2": bias_correction(self.b2, t),
            "is_first": scalars["started"] == 0,
            "started": 1.0,
        }

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        return self.step(leaf, k)  # The decay is part of the step.

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g, y, c = leaf.grad, leaf.param, k["c"]
        v = leaf.store("exp_avg_sq", self.b2 * leaf.slots["exp_avg_sq"] + (1 - self.b2) * g * g)
        u = k["scheduled_lr"] * (g / (jnp.sqrt(v / k["c2"]) + self.eps) + self.weight_decay * y)
        z = leaf.store("z", jnp.where(k["is_first"], y, leaf.slots["z"]) - u)
        return c * (z - y) - (1 - self.b1) * (1 - c) * u

    def needs_params(self) -> bool:
        return True


variant(
    "schedulefree",
    "AdamWScheduleFree",
    AdamWScheduleFree,
    """schedulefree's `AdamWScheduleFree`: Defazio et al. (2024). The parameters are y.

        η ← η·t/warmup_steps                       while t − 1 < warmup_steps
        v ← β₂v + (1 − β₂)g²                       c₂ = 1 − β₂ᵗ
        z ← z − η·(g/(√(v/c₂) + ε) + λy)           z starts from y
        x ← (1 − c)·x + c·z                        c = w/Σw, w = tʳ·(largest η)^weight_lr_power
        y = β₁x + (1 − β₁)z

    x is not stored: `evaluation_params` computes it. t counts the optimizer's updates, not the
    parameter's. `optax.contrib.schedule_free_adamw` has no `r`, and its warm-up starts from 0.
    """,
    {
        "lr": 0.0025,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "warmup_steps": 0,
        "r": 0.0,
        "weight_lr_power": 2.0,
    },
    torch_class="schedulefree.AdamWScheduleFree",
)


def evaluation_params(state: Any, params: Tree) -> Tree:
    """The weights to evaluate and to publish under a schedule-free optimizer: `optimizer.eval()`.

    Training continues from `params`, so there is nothing to switch back. Parameters that another
    optimizer trains, and frozen ones, are returned as they are.

    Args:
        state: The optimizer's state, inside any chain or wrapper.
        params: The parameters that are being trained.
    """
    nodes = [node for node in find_states(state, RuleState) if AdamWScheduleFree.name in node.slots]
    if not nodes:
        raise TreeError(
            "evaluation_params found no schedule-free optimizer in its first argument. Pass that "
            "optimizer's state and then the parameters. Under any other, evaluate the parameters."
        )
    slots, leaves = slots_by_name(nodes), named_leaves(params)
    if missing := sorted(slots.keys() - leaves.keys()):
        raise TreeError(f"params has no {listing(missing)}. Pass the trained parameters.")
    masters = {
        n: x for s in find_states(state, MasterState) for n, x in named_leaves(s.masters).items()
    }

    def averaged(name: str) -> jax.Array:
        own, y = slots[name], masters.get(name, leaves[name])
        x = y + (1 - 1 / own["beta1"]) * (own["z"] - y)
        return jnp.where(own["started"] > 0, x, y).astype(leaves[name].dtype)

    return with_leaves(params, {name: averaged(name) for name in slots})
