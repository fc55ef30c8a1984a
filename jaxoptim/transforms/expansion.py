"""Converts an optimizer's state between its compact form and full precision."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxoptim.core import remainders, rounding, storage
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.numerics import widened
from jaxoptim.core.sharding import explicit_sharding, resharded
from jaxoptim.core.state import RuleState, find_states, map_states, packed_like, unpacked
from jaxoptim.core.views import piece_at, with_views
from jaxoptim.transforms.compact import CompactState
from jaxoptim.transforms.master_weights import MasterState


def narrow_parts(state: Tree) -> dict[tuple[str, str], Any]:
    """The dtype of each (parameter, slot) that is stored in fewer bits than float32."""
    state = jax.eval_shape(unpacked, state)
    trees = [pair for node in find_states(state, RuleState) for pair in node.full_size.items()]
    trees += [("remainder", node.remainders) for node in find_states(state, CompactState)]
    leaves = {(name, slot): x for slot, tree in trees for name, x in named_leaves(tree).items()}
    return {key: leaf.dtype for key, leaf in leaves.items() if storage.is_narrow(leaf)}


def expanded(state: Tree, params: Tree) -> Tree:
    """`state` with float32 slots, and with master weights instead of remainders."""
    halves = with_views(named_leaves(params), state, piece_at)

    def master(name: str, rest: jax.Array) -> jax.Array:
        half = resharded(halves[name], explicit_sharding(rest))
        weight = remainders.joined(half, rest)
        # In the middle between two halves it may round to the other one, and would be discarded.
        nearer = remainders.joined(half, rest - jnp.sign(rest))
        return jnp.where(weight.astype(half.dtype) == half, weight, nearer)

    def with_masters(node: CompactState) -> MasterState:
        return MasterState(map_named(master, node.remainders), node.inner)

    def with_wide_slots(node: RuleState) -> RuleState:
        slots = {name: storage.decoded(stored) for name, stored in _arrays(node).items()}
        return _with_arrays(node, jax.tree.map(_widened, slots))

    if narrow_parts(state):
        state = packed_like(state, map_states(with_wide_slots, unpacked(state), RuleState))
    return map_states(with_masters, state, CompactState)


def compacted_like(template: Tree, state: Tree, params: Tree) -> Tree:
    """The inverse of `expanded`: `state`, stored as in `template`, which may be only shapes."""
    halves = with_views(named_leaves(params), state, piece_at)
    rules = iter(find_states(jax.eval_shape(unpacked, template), RuleState))
    wrappers = iter(find_states(template, CompactState | MasterState))  # type: ignore[arg-type]

    def with_narrow_slots(node: RuleState) -> RuleState:
        like, slots = _arrays(next(rules)), _arrays(node)
        seeds = rounding.seeds(slots, jnp.zeros((), jnp.int32))
        pairs = zip(slots, seeds, strict=True)
        return _with_arrays(node, {n: storage.encoded(slots[n], like[n], s) for n, s in pairs})

    def remainder(name: str, master: jax.Array) -> jax.Array:
        half = resharded(halves[name], explicit_sharding(master))
        # A parameter that was set from outside has left its master behind.
        master = jnp.where(master.astype(half.dtype) == half, master, half)
        return remainders.remainder_of(master, half.astype(master.dtype), half.dtype).astype("int8")

    def with_remainders(node: MasterState) -> Any:
        if isinstance(next(wrappers), MasterState):
            return node
        counts = [jnp.max(rule.count) for rule in find_states(node.inner, RuleState)]
        steps = jnp.copy(counts[0]) if counts else jnp.zeros((), jnp.int32)
        return CompactState(steps, map_named(remainder, node.masters), node.inner)

    state = packed_like(template, map_states(with_narrow_slots, unpacked(state), RuleState))
    return map_states(with_remainders, state, MasterState)


def _widened(slot: jax.Array) -> jax.Array:
    return slot.astype(widened(slot.dtype)) if jnp.issubdtype(slot.dtype, jnp.floating) else slot


def _arrays(node: RuleState) -> dict[str, dict[str, Any]]:
    """Each parameter's full-size and local slots."""
    trees = {slot: named_leaves(tree) for slot, tree in node.full_size.items()}
    return {
        name: {slot: leaves[name] for slot, leaves in trees.items()} | node.local[name]
        for name in node.names
    }


def _with_arrays(node: RuleState, arrays: Mapping[str, Mapping[str, Any]]) -> RuleState:
    if not node.names:
        return node
    trees = {
        slot: with_leaves(tree, {name: slots[slot] for name, slots in arrays.items()})
        for slot, tree in node.full_size.items()
    }
    local = {n: {s: x for s, x in slots.items() if s not in trees} for n, slots in arrays.items()}
    return node._replace(slots=dict.fromkeys(node.slots, trees), local=local)
