"""TorchRec's row-wise Adagrad."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import ScalarOrSchedule
from jaxoptim.core.layout import Axes, Layout
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Slots
from jaxoptim.optimizers.adagrad import Adagrad


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowWiseAdagrad(Adagrad):
    name: ClassVar[str] = "rowwise_adagrad"
    elementwise: ClassVar[bool] = False
    reads_axes: ClassVar[bool] = True

    def slots(self) -> Mapping[str, Any]:
        return {}

    def local_slots(self, zeros: jax.Array, axes: Axes) -> Slots:
        start = self.initial_accumulator_value
        start = start(jnp.zeros((), jnp.int32)) if callable(start) else start
        return {"sum": (zeros.sum(axes[1], keepdims=True) + start).astype(zeros.dtype)}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        g = leaf.grad
        total = leaf.store("sum", leaf.slots["sum"] + (g * g).mean(leaf.axes[1], keepdims=True))
        return -k["step_size"] * g / (jnp.sqrt(total) + self.eps)

    def check_axes(self, name: str, param: jax.Array, axes: Axes) -> None:
        if len(axes) != 2:
            raise TreeError(
                f"RowWiseAdagrad trains only matrices, as in TorchRec, but {name!r} has shape "
                f"{jnp.shape(param)}. Give it another optimizer with jaxoptim.towers."
            )


@OPTIMIZERS.register("torchrec", "RowWiseAdagrad")
def rowwise_adagrad(
    learning_rate: ScalarOrSchedule = 1e-2,
    *,
    lr_decay: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    initial_accumulator_value: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-10,
    maximize: bool = False,
    mask: Mask = None,
    layout: Layout = "auto",
) -> optax.GradientTransformationExtraArgs:
    """TorchRec's `RowWiseAdagrad`: `adagrad` with one sum for each row of a matrix.

        g ← g + λθ
        s ← s + the row's mean of g²
        θ ← θ − η/(1 + (t − 1)·lr_decay) · g/(√s + ε)

    The rows are those of torch's layout; `layout` says how your weights are stored. Without weight
    decay, gradients may be `Rows`. optax does not have this optimizer.
    """
    rule = RowWiseAdagrad(
        learning_rate=learning_rate,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask, layout=layout)
