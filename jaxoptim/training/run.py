"""A training run at some step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

from jaxoptim.core.names import Tree
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training import linen_glue, nnx_glue


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """All that a run needs to go on.

    Attributes:
        params: The parameters: a flat `{torch name: array}`, or a Flax model's tree.
        buffers: What is not trained, such as running statistics, in the same form. For a Linen
            model it holds the other collections: `{"params": run.params, **run.buffers}`.
        tx: The optimizer, with its schedules and clipping.
        opt_state: The state of `tx`.
        step: The number of updates so far, which is where the schedules stand.
        recipe: `tx` as plain data, or None if it was built by hand.
        notes: What was inferred, approximated or left behind. Read them.
    """

    params: Tree = dataclasses.field(repr=False)
    buffers: Tree = dataclasses.field(repr=False)
    tx: optax.GradientTransformationExtraArgs = dataclasses.field(repr=False)
    opt_state: Any = dataclasses.field(repr=False)
    step: int
    recipe: Recipe | None = None
    notes: tuple[str, ...] = ()

    def nnx_optimizer(self, model: nnx.Module) -> nnx.Optimizer[Any]:
        """Fills `model` with the run's weights, and returns its optimizer at the run's step.

        Arrays are shared and not copied, so a step that donates them uses up this `Run`.
        """
        optimizer = nnx_glue.resume(model, self.params, self.buffers, self.tx, self.opt_state)
        optimizer.step[...] = jnp.asarray(self.step, optimizer.step.dtype)
        return optimizer

    def train_state(self, apply_fn: Callable[..., Any]) -> linen_glue.TrainState:
        """A Linen `TrainState` at the run's step. Its `apply_gradients` also takes `active=`."""
        step = jnp.asarray(self.step, jnp.int32)
        return linen_glue.TrainState(step, apply_fn, self.params, self.tx, self.opt_state)
