"""Runs any optax transformation as a `Stage`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.names import Tree, map_named, names_where, with_leaves
from jaxoptim.core.numerics import both, choose, no_update
from jaxoptim.core.rows import Rows
from jaxoptim.core.skipping import hold_stock, hold_unless, is_ours
from jaxoptim.core.stage import STEERING, Stage
from jaxoptim.core.state import find_states, served_names

_OPTAX_ACCUMULATORS: Any = optax.MultiStepsState | optax.ApplyEvery


def stage_of(tx: optax.GradientTransformation) -> Stage:
    """The `Stage` behind one of jaxoptim's transformations, or an adapter for any other."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ConfigError(
            f"Expected an optax transformation, such as jaxoptim.adam(1e-3), but got {tx!r:.80}."
        )
    owner = getattr(tx.update, "__self__", None)
    if isinstance(owner, Stage) and tx.init == owner.init:
        return owner
    takes_extras = isinstance(tx, optax.GradientTransformationExtraArgs)
    return _OptaxAdapter(optax.with_extra_args_support(tx), takes_extras)


def is_stock(stage: Stage) -> bool:
    """Whether `stage` adapts a transformation that is not jaxoptim's."""
    return isinstance(stage, _OptaxAdapter)


def step(
    tx: optax.GradientTransformation, grads: Tree, state: Any, params: Tree, **extra: Any
) -> tuple[Tree, Any]:
    """Takes one optimizer step, and returns the new `(params, state)`.

    The result is the same as that of `tx.update` followed by `optax.apply_updates`, but it can be
    faster. For a `Rows` gradient, only those rows are read and written, if the optimizer allows it.

    Call it inside `jax.jit` and donate the params and the state, so that both are updated in place.
    The jitted function must take them in the same order as it returns them, because JAX matches
    donated buffers by position.

    Args:
        tx: Any optax transformation.
        grads: A tree like `params`. Its leaves may be `Rows` or None.
        state: The state from `tx.init` or from the last step.
        params: The parameters.
        **extra: Keywords for `tx.update`, such as `active=`, `weight=` or `value_fn=`.
    """
    stage = stage_of(tx)
    if isinstance(stage, _OptaxAdapter) and (
        _has_jaxoptim_state(state) or not _needs_adapter(grads, extra)
    ):
        stage.check_weight(state, extra)
        updates, state = stage.tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state
    return stage.step(grads, state, params, **extra)


def _has_jaxoptim_state(state: Any) -> bool:
    return any(map(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))


def _has_jaxoptim_wrapper(state: Any) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=is_ours)
    return any(is_ours(node) and hasattr(node, "inner") for node in nodes)


def _needs_adapter(grads: Tree, extra: dict[str, Any]) -> bool:
    return "active" in extra or bool(names_where(grads, lambda x: x is None or isinstance(x, Rows)))


@dataclasses.dataclass(frozen=True, eq=False)
class _OptaxAdapter(Stage):
    """Adds support for `Rows`, None, `active=` and `proceed=` to a plain optax transformation."""

    tx: optax.GradientTransformationExtraArgs
    takes_extras: bool

    def check_weight(self, state: Any, extra: dict[str, Any]) -> None:
        """Raises if micro-batches would be accumulated without their `weight`."""
        if extra.get("weight") is None:
            return
        if find_states(state, _OPTAX_ACCUMULATORS):
            raise ConfigError(
                "optax.MultiSteps and optax.apply_every ignore weight=. Use "
                "jaxoptim.accumulate(tx, every) instead."
            )
        if not self.takes_extras and _has_jaxoptim_wrapper(state):
            raise ConfigError(
                "weight= cannot pass through a plain optax.GradientTransformation. Put "
                "jaxoptim.accumulate outside it, or make it a GradientTransformationExtraArgs."
            )

    def init(self, params: Tree) -> Any:
        return self.tx.init(params)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        self.check_weight(state, extra)
        proceed = extra.get("proceed", True)
        gradients = pair_up(updates, params, extra.get("active"))
        served, wrapped = served_names(state), _has_jaxoptim_wrapper(state)
        grads = {
            name: _inner_gradient(gradient, name in served) for name, gradient in gradients.items()
        }
        if _has_jaxoptim_state(state):
            extra["active"] = {name: gradient.active for name, gradient in gradients.items()}
        else:  # Some transformations, such as optax.lbfgs, refuse unknown keywords.
            extra = {key: value for key, value in extra.items() if key not in STEERING}
        grads = with_leaves(updates if params is None else params, grads)
        updates, new_state = self.tx.update(grads, state, params, **extra)

        def gate(name: str, update: jax.Array) -> jax.Array:
            # A jaxoptim wrapper may still apply earlier gradients to a parameter that is now
            # inactive.
            active = True if wrapped else gradients[name].active
            return choose(both(proceed, active), update, no_update(update))

        new_state = hold_stock(functools.partial(_is_updated, gradients), new_state, state)
        return map_named(gate, updates), hold_unless(proceed, new_state, state)


def _inner_gradient(gradient: Gradient, takes_rows: bool) -> Any:
    """The gradient to pass on. It is zero if inactive, so that it does not affect any norm."""
    if takes_rows and isinstance(gradient.grad, Rows):
        values = gradient.grad.values
        return Rows(gradient.grad.indices, choose(gradient.active, values, jnp.zeros_like(values)))
    return gradient.dense()


def _is_updated(gradients: dict[str, Gradient], path: str) -> Any:
    """Whether a state leaf is updated: if its parameter is active or, for a count, if any is."""
    keys = path.split(".")
    endings = (".".join(keys[start:]) for start in range(len(keys)))
    if owner := next((gradients[end] for end in endings if end in gradients), None):
        return owner.active
    flags = [gradient.active for gradient in gradients.values()]
    return not flags or any(flag is True for flag in flags) or jnp.any(jnp.asarray(flags))
