"""Stochastic gradient descent."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import optax

from jaxoptim.core.fields import FieldError, Flag, NonNegative, Real, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import choose, is_constant, is_zero
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    name: ClassVar[str] = "sgd"
    momentum: NonNegative
    dampening: Real
    nesterov: Flag
    dampens_first: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        dampened = is_constant(self.dampening) and self.dampening != 0
        if self.nesterov and (is_zero(self.momentum) or dampened):
            raise FieldError("SGD", "nesterov", "needs a momentum above 0 and no dampening")

    def slots(self) -> Mapping[str, Any]:
        return {} if is_zero(self.momentum) else {"momentum_buffer": 0.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        # The first gradient added to the buffer is not dampened. So `step` counts only the steps
        # that update the buffer.
        same_gain = self.dampens_first or is_zero(self.dampening)
        return {
            "step": choose(self.momentum != 0, t, scalars["step"]),
            "gain": choose(same_gain or t > 1, 1 - self.dampening, 1.0),
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g = leaf.grad
        if not leaf.slots:
            return -self.learning_rate * g
        old = leaf.slots["momentum_buffer"]
        moving = self.momentum != 0  # A schedule may pass through 0, where torch skips the buffer.
        b = leaf.store("momentum_buffer", choose(moving, self.momentum * old + k["gain"] * g, old))
        direction = g + self.momentum * b if self.nesterov else b
        return -self.learning_rate * choose(moving, direction, g)

    def rows_suffice(self) -> bool | None:
        return is_zero(self.momentum) if is_zero(self.weight_decay) else None


@OPTIMIZERS.register("torch", "SGD")
def sgd(
    learning_rate: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule | None = 0.0,
    nesterov: bool = False,
    *,
    dampening: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.SGD`, with the momentum of Sutskever et al. (2013).

        g ← g + λθ
        b ← μb + (1 − dampening)·g, but b ← g at the first step
        θ ← θ − η·b, or θ − η·(g + μb) with `nesterov`

    `optax.sgd` has neither dampening nor weight decay. Here, gradients may be `Rows`. As in torch,
    only those rows change if there is no momentum. With momentum, the whole table changes.
    """
    rule = SGD(
        learning_rate=learning_rate,
        momentum=0.0 if momentum is None else momentum,
        dampening=dampening,
        nesterov=nesterov,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
