"""What one training step computes, as a pure function of arrays."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import compat
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.state import find_states
from jaxoptim.training.bindings import Binding
from jaxoptim.training.losses import RunningLosses, TaskLoss, read_losses
from jaxoptim.training.reach import reached
from jaxoptim.training.row_embed import table_names
from jaxoptim.training.row_gradients import grad_with_rows, step_with_rows
from jaxoptim.transforms.guard import GuardState, scale_loss

LossFn: TypeAlias = Callable[[Any, Any], Any]


class StepState(NamedTuple):
    """The arrays that a step replaces. Donation needs them in the same order in and out."""

    params: Tree
    buffers: Tree
    opt_state: Any
    calls: jax.Array


class _Forward(NamedTuple):
    losses: list[TaskLoss]
    outputs: list[Any]
    buffers: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class GradientStep:
    """One training step with its settings. Call it to take the step.

    Attributes:
        loss_fn: Takes the model and a batch. Returns the tasks' losses, and optionally outputs.
        weights: The weight of each task.
        compute_dtype: The dtype to which floats are cast for `loss_fn`, or None.
        plateau: Computes the optimizer's `value=` from the running losses, if it needs one.
    """

    loss_fn: LossFn
    weights: Mapping[str, float]
    compute_dtype: Any
    plateau: Callable[[RunningLosses], Any] | None = None

    def __call__(
        self,
        binding: Binding,
        tx: optax.GradientTransformation,
        old: StepState,
        fixed: Tree,
        batches: Sequence[Tree],
        running: RunningLosses,
        flush: jax.Array,
    ) -> tuple[StepState, RunningLosses, list[Any]]:
        """Takes a step on the sum of the batches' losses. Also returns each batch's outputs."""
        params, state = compat.as_pure(old.params), compat.as_pure(old.opt_state)

        def forward(params: Tree) -> _Forward:
            floats = (_refilled(old.params, params), fixed, batches)
            trained, untrained, inputs = jax.tree.map(self._cast, floats)
            model = binding.bind(trained, untrained, old.buffers, old.calls)
            results = [read_losses(self.loss_fn(model, batch), self.weights) for batch in inputs]
            return _Forward(
                [loss for losses, _ in results for loss in losses],
                [outputs for _, outputs in results],
                _current(old.buffers, binding.variables(model)),
            )

        known: dict[int, bool] = {}  # Whether each loss without a mask is present.

        def objective(params: Tree) -> tuple[jax.Array, _Forward]:
            result = forward(params)
            flags = enumerate(loss.present for loss in result.losses)
            known.update((index, flag) for index, flag in flags if isinstance(flag, bool))
            total, is_guarded = self._total(result.losses), len(find_states(state, GuardState)) == 1
            return scale_loss(total, state) if is_guarded else total, result

        tables = table_names(binding.bind(old.params, fixed, old.buffers, old.calls))
        grads, (losses, outputs, buffers) = grad_with_rows(objective, params, tables, self._cast)
        running = running.add(losses)

        def reach(indices: list[int]) -> set[str]:
            def total(params: Tree) -> jax.Array:
                losses = forward(params).losses
                return self._total(losses[index] for index in indices)

            return reached(total, params) if indices else set()

        certain = reach([index for index, present in known.items() if present])
        possible = {index: reach([index]) for index in range(len(losses)) if index not in known}

        def is_active(name: str, _: Any) -> Any:
            flags = (losses[index].present for index, names in possible.items() if name in names)
            return name in certain or functools.reduce(operator.or_, flags, False)

        params, state = step_with_rows(
            tx,
            jax.tree.map(jnp.conj, grads),  # JAX's complex gradient is the conjugate of torch's.
            state,
            params,
            active=map_named(is_active, params),
            flush=flush,
            value_fn=lambda params: self._total(forward(params).losses),
            **({} if self.plateau is None else {"value": self.plateau(running)}),
        )
        params, state = _refilled(old.params, params), _refilled(old.opt_state, state)
        return StepState(params, buffers, state, old.calls + 1), running, outputs

    def _total(self, losses: Iterable[TaskLoss]) -> jax.Array:
        return jnp.asarray(sum((self.weights[loss.task] * loss.mean for loss in losses), 0.0))

    def _cast(self, leaf: jax.Array) -> jax.Array:
        if self.compute_dtype is None or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        # A table is recognized by identity, so a second cast must not make a new array.
        return leaf if leaf.dtype == self.compute_dtype else leaf.astype(self.compute_dtype)


def _refilled(boxed: Tree, pure: Tree) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(boxed), jax.tree.leaves(pure))


def _current(old: Tree, variables: Tree) -> Tree:
    """The current values of the leaves of `old`, in their old dtypes. Ignores sown variables."""
    now = named_leaves(variables)

    def current(name: str, leaf: jax.Array) -> jax.Array:
        return now[name] if now[name].dtype == leaf.dtype else now[name].astype(leaf.dtype)

    return map_named(current, old)
