"""One jitted training step for a model with several tasks."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxoptim.core import compat
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import Number, checked
from jaxoptim.core.names import Tree
from jaxoptim.core.state import find_states
from jaxoptim.training.bindings import Binding, NnxBinding
from jaxoptim.training.devices import on_mesh, place_batch, replicated
from jaxoptim.training.gradient_step import GradientStep, LossFn, StepState
from jaxoptim.training.losses import RunningLosses
from jaxoptim.training.nnx_glue import check_pair
from jaxoptim.transforms.guard import GuardState

Tasks: TypeAlias = Mapping[str, float] | Iterable[str]


def multitask_step(
    loss_fn: LossFn,
    tasks: Tasks,
    *,
    compute_dtype: Any = None,
    plateau: bool = False,
    mesh: Mesh | None = None,
    donate: bool = True,
) -> "MultitaskStep":
    """Returns the jitted step of `learn`, for use in your own loop.

        step = jaxoptim.multitask_step(loss_fn, {"click": 1.0, "like": 0.5})
        running = None
        for batch in batches:
            running = step(model, optimizer, batch, running)
        print(running.means())

    The step updates an NNX model and its optimizer in place. It minimizes the weighted sum of the
    losses of the tasks in the batch. A parameter that none of these tasks depends on is inactive,
    like a parameter whose `grad` is None in torch: it gets no weight decay, and its slots and step
    count do not change.

    Accumulation, clipping and loss scaling are part of the optimizer. A `RowEmbed` gets its
    gradient as `Rows`.

    Args:
        loss_fn: Takes the model and a batch, and returns `{task: loss}` for the tasks in the batch.
            A loss is a scalar, an array with one entry for each example, or a pair of such an array
            and a boolean mask. Arrays are averaged. A task whose mask is all False counts as
            absent. The function may also return a pair `(losses, outputs)`; `step.outputs` then
            holds the outputs.
        tasks: The weight of each task, or only the names of the tasks.
        compute_dtype: The dtype to which floating-point parameters and inputs are cast for
            `loss_fn`. The model keeps its own dtypes. float16 needs `guard(tx, loss_scale=...)`.
        plateau: Whether to pass the running loss to the optimizer as `value=`.
        mesh: The devices to run on. Each batch is sharded over the first axis of the mesh.
        donate: Whether to donate the arrays of the model and the optimizer. A `Run` or a clone that
            shares these arrays then becomes unusable.
    """
    step = gradient_step(loss_fn, tasks, compute_dtype)
    if plateau:
        step = dataclasses.replace(step, plateau=RunningLosses.overall)
    return MultitaskStep(step, mesh, donate)


def gradient_step(loss_fn: LossFn, tasks: Tasks, compute_dtype: Any) -> GradientStep:
    """Checks the user's arguments and builds the step."""
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn is {loss_fn!r:.60}. Pass a function of the model and a batch.")
    return GradientStep(loss_fn, _weights(tasks), _floating(compute_dtype))


def _weights(tasks: Tasks) -> dict[str, float]:
    if isinstance(tasks, Iterable) and not isinstance(tasks, Mapping):
        tasks = dict.fromkeys([tasks] if isinstance(tasks, str) else tasks, 1.0)
    if not (isinstance(tasks, Mapping) and tasks and all(isinstance(t, str) for t in tasks)):
        raise ConfigError(f"tasks is {tasks!r:.60}. Pass their names, or {{name: weight}}.")
    return {task: checked("tasks", task, weight, Number) for task, weight in tasks.items()}


def _floating(dtype: Any) -> Any:
    with contextlib.suppress(TypeError):
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jnp.dtype(dtype)
    raise ConfigError(f"compute_dtype is {dtype!r:.60}. Pass jnp.bfloat16, jnp.float16 or None.")


class MultitaskStep:
    """The step that `multitask_step` returns. It compiles once per structure and shape of batch.

    Attributes:
        weights: The weight of each task.
        outputs: The outputs that `loss_fn` returned with its losses in the last call, or None.
    """

    def __init__(
        self, step: GradientStep, mesh: Mesh | None, donate: bool, may_underflow: bool = False
    ) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise ConfigError(f"mesh is {mesh!r:.60}. Pass the result of jax.make_mesh.")
        self.weights, self._mesh = step.weights, mesh
        self._needs_scale = step.compute_dtype == jnp.float16 and not may_underflow
        self.outputs: Any = None
        self._jitted = jax.jit(step, static_argnums=(0, 1), donate_argnums=2 if donate else ())
        self._checked: Any = None

    def __call__(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer[Any],
        batch: Tree,
        running: RunningLosses | None = None,
        *,
        flush: bool = False,
    ) -> RunningLosses:
        """Trains on one batch, without waiting for the device.

        Args:
            model: The model, which is updated in place.
            optimizer: Its optimizer, which is updated in place.
            batch: A tree of arrays for `loss_fn`.
            running: The result of the last call, or None to start new means.
            flush: Whether to close the open accumulation window. Pass True for the last batch.

        Returns:
            `running`, with the losses of this batch added.
        """
        running, (self.outputs,) = self.on_nnx(model, optimizer, [batch], running, flush)
        return running

    def on_nnx(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer[Any],
        batches: Sequence[Tree],
        running: RunningLosses | None,
        flush: bool,
    ) -> tuple[RunningLosses, list[Any]]:
        """For `learn`: takes one step on the summed losses of several batches."""
        check_pair(model, optimizer)
        parts: Any = nnx.split(model, optimizer.wrt, nnx.Param, ...)
        graph, params, fixed, buffers = parts
        old = StepState(params, buffers, optimizer.opt_state, compat.get_value(optimizer.step))
        new, running, outputs = self.on_arrays(
            NnxBinding(graph), optimizer.tx, old, fixed, batches, running, flush
        )
        nnx.update(model, new.params, new.buffers)
        optimizer.opt_state = new.opt_state
        compat.set_value(optimizer.step, new.calls)
        return running, outputs

    def on_arrays(
        self,
        binding: Binding,
        tx: optax.GradientTransformation,
        old: StepState,
        fixed: Tree,
        batches: Sequence[Tree],
        running: RunningLosses | None,
        flush: bool,
    ) -> tuple[StepState, RunningLosses, list[Any]]:
        """For `learn`: `on_nnx` for any kind of model, given as its binding and its arrays."""
        if tx is not self._checked:
            self._check_scaling(old.opt_state)
            self._checked = tx
        running = jax.tree.map(_strongly_typed, running or RunningLosses.zeros(self.weights))
        with on_mesh(self._mesh):
            if self._mesh is not None:
                place = functools.partial(replicated, mesh=self._mesh)
                old, fixed, running = jax.tree.map(place, (old, fixed, running))
            batches = [place_batch(batch, self._mesh) for batch in batches]
            return self._jitted(binding, tx, old, fixed, batches, running, np.bool_(flush))

    def _check_scaling(self, state: Any) -> None:
        scales = jax.tree.leaves([guard.scale for guard in find_states(state, GuardState)])
        if len(scales) > 1 and any(scale != 1 for scale in scales):
            raise ConfigError(
                "The towers share one loss, so give the loss scale to one outer guard."
            )
        if self._needs_scale and len(scales) != 1:
            raise ConfigError(
                "float16 gradients underflow without a loss scale. Use jaxoptim.guard(tx, "
                "loss_scale='dynamic'), or compute_dtype=jnp.bfloat16."
            )


def _strongly_typed(number: Any) -> Any:
    """Converts a Python float to the array type that a step returns, to avoid a recompilation."""
    return np.asarray(number, jnp.result_type(float)) if isinstance(number, float) else number
