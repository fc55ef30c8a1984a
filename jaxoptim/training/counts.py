"""Reads the number of updates and calls from any optax state."""

from typing import Any

import jax
import numpy as np
import optax

from jaxoptim.core.errors import TreeError
from jaxoptim.core.state import RuleState, find_states
from jaxoptim.transforms.accumulation import AccumulateState

_ACCUMULATORS: Any = AccumulateState | optax.MultiStepsState


def count_updates(state: Any) -> int | None:
    """The updates so far, as schedules count them. None if the state keeps no count."""
    if rules := find_states(state, RuleState):
        return max(number(rule.count) for rule in rules)
    # Counters outside an accumulator count calls.
    if accumulators := find_states(state, _ACCUMULATORS):
        return max(map(_windows, accumulators))
    return max(_counters(state, "count") or _counters(state, "calls"), default=None)


def count_calls(state: Any) -> int | None:
    """The calls of `update` so far. None if the state does not show them."""
    counts = _counters(state, "calls")
    if not counts and find_states(state, optax.MultiStepsState):
        return None  # Its state does not record the length of a window.
    refused = max(_counters(state, "total_notfinite"), default=0)  # By optax.apply_if_finite.
    counts += _counters(state, "count")
    return max(counts) + refused if counts else None


def count_pending(state: Any) -> int:
    """The micro-batches in an open window of accumulation."""
    return max(_counters(state, "pending") + _counters(state, "mini_step"), default=0)


def in_own_unit(step: int, state: Any) -> int:
    """Converts Flax's step counter to the unit of `Run.step`.

    Flax's counter starts at `Run.step` and adds 1 for each call. If it is behind the number of
    calls, the run must be one that counts updates.
    """
    if not find_states(state, AccumulateState):
        return step
    updates, calls = count_updates(state) or 0, count_calls(state) or 0
    return updates if updates <= step < calls else step


def number(leaf: Any) -> Any:
    """A scalar of a state as a Python number."""
    return on_host(leaf).max().item()


def on_host(leaf: Any) -> np.ndarray[Any, Any]:
    """Copies a small, replicated array to the host, even from inside a Flax variable."""
    (array,) = jax.tree.leaves(leaf)
    if isinstance(array, jax.Array):
        if array.is_deleted():
            raise TreeError(
                "This run's arrays were donated to a step. Make an up-to-date Run with "
                "dataclasses.replace(run, params=..., opt_state=..., step=...) or Run.from_nnx."
            )
        array = array.addressable_data(0)
    return np.asarray(array)


def _windows(node: Any) -> int:
    if isinstance(node, optax.MultiStepsState):
        return int(number(node.gradient_step))
    inner = count_updates(node.inner)
    return int(number(node.updates)) if inner is None else inner


def _counters(state: Any, field: str) -> list[int]:
    """The values of all fields with this name in the named tuples of `state`, at any depth."""

    def has_field(node: Any) -> bool:
        return field in getattr(type(node), "_fields", ())

    found = []
    for node in filter(has_field, jax.tree.leaves(state, is_leaf=has_field)):
        found += [int(number(leaf)) for leaf in jax.tree.leaves(getattr(node, field))]
        found += _counters(tuple(node), field)
    return found
