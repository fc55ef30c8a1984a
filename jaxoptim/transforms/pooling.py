"""Runs many towers on one `Pool`, in a time that grows linearly with their number."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import masks
from jaxoptim.core.names import Tree, collapse_masked, named_leaves, with_leaves
from jaxoptim.core.part import Part, Whole
from jaxoptim.core.pool import Pool, pool_of
from jaxoptim.core.rows import Rows
from jaxoptim.core.rule import Rule
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import FrozenState, RuleState, unless_empty
from jaxoptim.transforms.frozen import Frozen
from jaxoptim.transforms.guard import GuardState
from jaxoptim.transforms.lookahead import LookaheadState, SyncState
from jaxoptim.transforms.plateau import PlateauState

# What a `Group` can put around its optimizer.
_WRAPPERS = (PlateauState, GuardState, LookaheadState, SyncState)


def new_pools(
    stages: Mapping[str, Stage], owners: Mapping[str, str], params: Tree
) -> tuple[Pool, ...]:
    """The first states of the towers that can be pooled, with one pool for each kind of state."""
    whole = Whole(params)
    names = _by_tower(whole, owners)
    by_kind = collections.defaultdict[Hashable, dict[str, Any]](dict)
    for tower in sorted(stages):
        if _can_pool(stages[tower]):
            state = stages[tower].init(_part(whole, whole.leaves, names[tower]))
            by_kind[_kind(stages[tower], state)][tower] = state

    def members(tower: str) -> Any:
        return unless_empty(params, lambda: {name: {} for name in names[tower]})

    def pool(states: dict[str, Any]) -> Pool:
        own = whole.holding({n: whole.leaves[n] for tower in states for n in names[tower]})
        return pool_of(states, {tower: members(tower) for tower in states}, collapse_masked(own))

    return tuple(map(pool, by_kind.values()))


def as_one_tower(
    first: Pool, stages: Mapping[str, Stage], owners: Mapping[str, str], method: str
) -> optax.GradientTransformationExtraArgs:
    """The transformation that starts from `first`, and calls `method` of each of its towers."""

    def init(params: Tree) -> Any:
        return first

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        whole = Whole(updates if params is None else params)
        names = _by_tower(whole, owners)
        grads = named_leaves(updates, lambda node: node is None or isinstance(node, Rows))
        # A mask need not cover frozen parameters.
        active = None if isinstance(state.state, FrozenState) else extra.get("active")
        flags = masks.resolve(active, whole.tree, "active")
        results, states = {}, {}
        for tower, own_state in state.split().items():
            own = names[tower]
            if active is not None:
                extra["active"] = {name: flags[name] for name in own}
            own_params = None if params is None else _part(whole, whole.leaves, own)
            call = getattr(stages[tower], method)
            result, states[tower] = call(_part(whole, grads, own), own_state, own_params, **extra)
            results.update(result)
        return with_leaves(whole.tree, results), state.refilled(states)

    return optax.GradientTransformationExtraArgs(init, update)


def _by_tower(whole: Whole, owners: Mapping[str, str]) -> dict[str, list[str]]:
    names = collections.defaultdict(list)
    for name in whole.leaves:
        names[owners[name]].append(name)
    return names


def _part(whole: Whole, leaves: Mapping[str, Any], names: list[str]) -> Part:
    return Part(whole, ((name, leaves[name]) for name in names))


def _can_pool(stage: Stage) -> bool:
    """Whether it is one rule or `frozen()`, inside wrappers that a pool can hold."""
    *wrappers, last = stage.walk()
    if not (isinstance(last, Frozen) or isinstance(getattr(last, "rule", None), Rule)):
        return False
    # Towers inside a tower may hold any optimizer, whose `init` need not accept an empty tree.
    if not all(hasattr(wrapper, "inner") for wrapper in wrappers):
        return False
    # The towers of a pool share one count, so none may hold it back.
    if any(getattr(wrapper, "hold_schedules", False) for wrapper in wrappers):
        return False
    if not wrappers:
        return True
    *outer, innermost = _layers(stage.init({}))
    return isinstance(innermost, RuleState | FrozenState) and all(
        isinstance(layer, _WRAPPERS) for layer in outer
    )


def _layers(state: Any) -> list[Any]:
    return [state, *_layers(state.inner)] if hasattr(state, "inner") else [state]


def _kind(stage: Stage, state: Any) -> Hashable:
    """What the states in one pool have in common."""
    *wrappers, last = _layers(state)
    # The memory of a plateau's scheduler differs in its type and in its shapes.
    memories = [wrapper.patience for wrapper in wrappers if isinstance(wrapper, PlateauState)]
    leaves, structure = jax.tree.flatten(memories)
    outer = tuple(map(type, wrappers)), structure, tuple(map(jnp.shape, leaves))
    if isinstance(last, FrozenState):
        return outer
    rule = vars([*stage.walk()][-1])["rule"]
    return outer, rule.name, frozenset(rule.slots()), tuple(rule.scalar_slots()), last.rate.dtype
