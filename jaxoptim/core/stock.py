"""Runs any optax transformation as a `Stage`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.numerics import choose, no_update
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import hold_unless, served_names


def stage_of(tx: optax.GradientTransformation) -> Stage:
    """The `Stage` behind one of jaxoptim's transformations, or an adapter for any other."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ConfigError(
            f"Expected an optax transformation, such as jaxoptim.adam(1e-3), but got {tx!r:.80}."
        )
    owner = getattr(tx.update, "__self__", None)
    if isinstance(owner, Stage) and tx.init == owner.init:
        return owner
    return _Stock(optax.with_extra_args_support(tx))


def step(
    tx: optax.GradientTransformation, grads: Tree, state: Any, params: Tree, **extra: Any
) -> tuple[Tree, Any]:
    """Returns the new `(params, state)`: `tx.update` and `optax.apply_updates`, by the fastest way.

    Under a `Rows` gradient it reads and writes only those rows, where the rule allows. Call it
    inside `jax.jit` with params and state donated, so that both are updated in place. The jitted
    function must take them in the order in which it returns them, because JAX pairs donated
    buffers by position.

    Args:
        tx: Any optax transformation.
        grads: A tree like `params`, whose leaves may be `Rows` or None.
        state: What `tx.init` or the last step gave.
        params: The parameters.
        **extra: Passed on as to `tx.update`, such as `active=` or `value_fn=`.
    """
    return stage_of(tx).step(grads, state, params, **extra)


@dataclasses.dataclass(frozen=True, eq=False)
class _Stock(Stage):
    """Gives `Rows`, None and `active=` a meaning for an optimizer that knows none of them."""

    tx: optax.GradientTransformationExtraArgs

    def init(self, params: Tree) -> Any:
        return self.tx.init(params)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        proceed = extra.get("proceed", True)
        updates, new_state = self._update(updates, state, params, extra)
        if proceed is True:
            return updates, new_state
        updates = jax.tree.map(lambda u: choose(proceed, u, no_update(u)), updates)
        return updates, hold_unless(proceed, new_state, state)

    def _update(self, updates: Tree, state: Any, params: Tree, extra: Any) -> tuple[Tree, Any]:
        if served_names(state):  # One of our optimizers is inside, and sees to them itself.
            return self.tx.update(updates, state, params, **extra)
        gradients = pair_up(updates, params, extra.get("active"))
        dense = {name: gradient.dense() for name, gradient in gradients.items()}
        grads = with_leaves(updates if params is None else params, dense)
        updates, new_state = self.tx.update(grads, state, params, **extra)
        if all(gradient.active is True for gradient in gradients.values()):
            return updates, new_state
        updates = map_named(lambda n, u: choose(gradients[n].active, u, no_update(u)), updates)
        return updates, _hold_inactive(gradients, state, new_state)


def _hold_inactive(gradients: dict[str, Gradient], old_state: Any, new_state: Any) -> Any:
    """Keeps the slots of inactive parameters, and what all share (a count) if none is active."""
    any_active = functools.reduce(jnp.logical_or, (g.active for g in gradients.values()))
    old = named_leaves(old_state)

    def hold(path: str, new: Any) -> Any:
        keys = path.split(".")
        endings = (".".join(keys[start:]) for start in range(1, len(keys)))
        owner = next((gradients[end] for end in endings if end in gradients), None)
        return choose(any_active if owner is None else owner.active, new, old[path])

    return map_named(hold, new_state)
