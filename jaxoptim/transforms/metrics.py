"""Reads the values for a log from an optimizer's state."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

from jaxoptim.core.state import RuleState, find_states, unpooled
from jaxoptim.transforms.guard import GuardState


def metrics(state: Any) -> dict[str, jax.Array]:
    """The metrics of the last update, from any optax state. It works under jit, and does not sync.

    Returns:
        "learning_rate/<tower>" for each tower with one of jaxoptim's optimizers, or just
        "learning_rate" without towers. Under a `guard`, also "grad_norm" (unscaled, and before
        clipping), "loss_scale" and "skipped_steps".
    """
    return {key: jax.tree.leaves(value)[0] for key, value in _figures(unpooled(state), "", False)}


def _figures(state: Any, tower: str, guarded: bool) -> Iterator[tuple[str, Any]]:
    kinds: Any = RuleState | GuardState | optax.MultiTransformState
    for node in find_states(state, kinds):
        if isinstance(node, RuleState):
            if node.names:
                yield f"learning_rate{tower}", node.rate
        elif isinstance(node, GuardState):
            # A guard inside another only clips. The outer one's norm comes last, and so it wins.
            yield from _figures(node.inner, tower, True)
            yield f"grad_norm{tower}", node.grad_norm
            if not guarded:
                yield f"loss_scale{tower}", node.scale
                yield f"skipped_steps{tower}", node.skipped
        else:
            for name, inner in node.inner_states.items():
                yield from _figures(inner, f"{tower}/{name}", guarded)
