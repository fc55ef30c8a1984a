"""`frozen`: the optimizer that does not change its parameters."""

from typing import Any

import optax

from jaxoptim.core.gradients import pair_up
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.numerics import no_update
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import FrozenState, unless_empty


def frozen() -> optax.GradientTransformationExtraArgs:
    """Keeps parameters exactly as they are, whatever their gradients. It has no slots."""
    return Frozen().as_optax()


class Frozen(Stage):
    def init(self, params: Tree) -> FrozenState:
        return FrozenState(unless_empty(params, lambda: {n: {} for n in named_leaves(params)}))

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        if params is None:
            # Raises for Rows, because the size of the table is unknown.
            pair_up(updates, params, None)
        return map_named(lambda _, x: no_update(x), updates if params is None else params), state

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        return params, state
