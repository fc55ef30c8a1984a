"""Fills the state of one transformation from the state of another, by name."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.numerics import cast_like
from jaxoptim.core.state import RuleState, find_states, map_states, packed_like, unpacked
from jaxoptim.core.views import parent_of, piece_at, shape_at, sharding_at, views_in, with_views
from jaxoptim.training.change_notes import change_notes
from jaxoptim.training.counts import on_host
from jaxoptim.training.devices import mesh_of, on_mesh, replicated, shardings_of
from jaxoptim.training.keyed_leaves import Key, KeyedLeaf, keyed_leaves
from jaxoptim.transforms.accumulation import AccumulateState


def carry_over(
    state: Any,
    params: Tree,
    tx: optax.GradientTransformation,
    notes: list[str],
    *,
    updates: int,
    calls: int,
    recount: bool,
    reset: Collection[str],
) -> Any:
    """The state of `tx`, with each array of `state` that fits it. Only the rest is allocated.

    Args:
        state: The old state. Its arrays are shared with the result.
        params: The parameters of both.
        tx: The new transformation.
        notes: Where to say what is new and what was dropped.
        updates: Where a new count of updates starts.
        calls: Where a new count of calls starts.
        recount: Whether the old counts are set to those values too.
        reset: The kinds of state that must not be carried over, such as "Patience".
    """
    packed = jax.eval_shape(tx.init, params)
    template, state = jax.eval_shape(unpacked, packed), unpacked(state)
    old, new = keyed_leaves(state, params), keyed_leaves(template, params)
    values = {key: value for leaf in old for key, value in _entries(leaf)}
    values |= _for_new_views(values, params, template)
    old_rules = with_views(_rules(state), template, lambda rule, _: rule)
    sources = _sources(values, new, old_rules | _rules(state), template)
    counts = {key for leaf in new if recount and leaf.is_count for key in leaf.keys}
    sources = {k: v for k, v in sources.items() if k not in counts and k.kind not in reset}
    notes += change_notes(old, new, sources)

    mesh = mesh_of(shardings_of(params))
    missing = [i for i, leaf in enumerate(new) if not sources.keys() >= set(leaf.keys)]
    fresh = _fresh(tx, params, template, {i: new[i] for i in missing if not new[i].is_count}, old)

    def filled(index: int, leaf: KeyedLeaf, sees_calls: bool) -> Any:
        found = [values[sources[key]] for key in leaf.keys if key in sources]
        if leaf.address.form == "whole" and found:
            # Two towers may now have one old count, and one buffer cannot be donated twice.
            kept = found[0] if leaf.address.parameter is not None else jnp.copy(found[0])
            return cast_like(kept, leaf.value)
        if leaf.is_count:
            value = max(found, default=calls if sees_calls else updates)
        elif not found:
            return fresh[index]
        elif leaf.address.form == "copies":
            value = found[0]
        else:
            starts = on_host(fresh[index]) if index in fresh else found
            pairs = zip(leaf.keys, starts, strict=True)
            value = [values[sources[key]] if key in sources else start for key, start in pairs]
        return replicated(jnp.asarray(np.asarray(value, leaf.value.dtype)), mesh)

    leaves = map(filled, range(len(new)), new, _sees_calls(template))
    return packed_like(packed, jax.tree.unflatten(jax.tree.structure(template), leaves))


def _entries(leaf: KeyedLeaf) -> Iterable[tuple[Key, Any]]:
    if leaf.address.form == "whole":
        return [(leaf.keys[0], leaf.value)]
    return zip(leaf.keys, np.broadcast_to(on_host(leaf.value), len(leaf.keys)), strict=True)


def _for_new_views(values: Mapping[Key, Any], params: Tree, template: Any) -> dict[Key, Any]:
    """Where `per_layer` now cuts a leaf, each view's slice of its slots, and its count."""
    shapes = {name: jnp.shape(leaf) for name, leaf in named_leaves(params).items()}
    shapes = with_views(shapes, template, lambda _, index: shape_at(index))
    by_parameter = collections.defaultdict[str, dict[Key, Any]](dict)
    for key, value in values.items():
        by_parameter[key.parameter][key] = value
    found = {}
    for view, index in views_in(template).items():
        for key, value in by_parameter[parent_of(view)].items():
            if jnp.shape(value) in ((), shapes[parent_of(view)]):
                own = key._replace(parameter=view)
                found[own] = piece_at(value, index) if jnp.ndim(value) else value
                by_parameter[view][own] = found[own]
    return found


def _rules(state: Any) -> dict[str, str]:
    """The rule that trains each parameter."""
    nodes = find_states(state, RuleState)
    return {name: rule for node in nodes for rule in node.slots for name in node.names}


def _sources(
    values: Mapping[Key, Any], new: list[KeyedLeaf], old_rules: Mapping[str, str], template: Any
) -> dict[Key, Key]:
    """For each new key that an old one fits, that old key."""
    shapes = {
        key: leaf.value.shape if leaf.address.form == "whole" else ()
        for leaf in new
        for key in leaf.keys
        if not key.is_setting
    }
    rules = _rules(template)
    spare = collections.defaultdict(list)
    for key in values:
        if key not in shapes and not key.parameter:
            spare[key[:2]].append(key)

    def source(key: Key) -> Key | None:
        if key in values:
            return key
        if key.parameter:  # Another rule may have a slot of this name.
            is_rule = rules.get(key.parameter) == key.kind
            return key._replace(kind=old_rules.get(key.parameter, "")) if is_rule else None
        others = spare[key[:2]]  # The towers may have been renamed, split or merged.
        agree = all(np.array_equal(on_host(values[k]), on_host(values[others[0]])) for k in others)
        return others[0] if others and agree else None

    sources = {
        key: found
        for key, shape in shapes.items()
        if (found := source(key)) and found in values and jnp.shape(values[found]) == shape
    }

    # A parameter whose slots are all new is at its first step, as bias corrections must know.
    slots = [leaf.keys[0] for leaf in new if leaf.address.parameter is not None]
    slots = [key for key in slots if rules.get(key.parameter) == key.kind]
    restarted = {k.parameter for k in slots} - {k.parameter for k in slots if k in sources}
    scalars = (key for leaf in new if leaf.address.form == "entries" for key in leaf.keys)
    unfit = {key for key in scalars if key.parameter in restarted}
    # A history that all parameters share, as that of L-BFGS, is of use only if it is whole.
    for rule in {r for node in find_states(template, RuleState) if node.shared for r in node.slots}:
        memory = {k for leaf in new if leaf.is_memory for k in leaf.keys if k.kind == rule}
        left = {name for name, old in old_rules.items() if old == rule != rules.get(name)}
        if left or not memory <= sources.keys():
            unfit |= memory
    return {key: found for key, found in sources.items() if key not in unfit}


def _sees_calls(template: Any) -> list[bool]:
    """For each leaf, whether its stage sees every micro-batch of an accumulation."""

    def mark(node: Any) -> Any:
        return node._replace(inner=jax.tree.map(lambda _: False, node.inner), updates=False)

    accumulates = bool(find_states(template, AccumulateState))
    marked = jax.tree.leaves(map_states(mark, template, AccumulateState))
    return [accumulates and leaf is not False for leaf in marked]


def _fresh(
    tx: optax.GradientTransformation,
    params: Tree,
    template: Any,
    wanted: Mapping[int, KeyedLeaf],
    old: list[KeyedLeaf],
) -> dict[int, jax.Array]:
    """Some leaves of a new state, by index. Under jit, the others are never allocated."""

    def init(params: Tree) -> dict[int, jax.Array]:
        leaves = jax.tree.leaves(unpacked(tx.init(params)))
        return {index: leaves[index] for index in wanted}

    mesh, shardings = mesh_of(shardings_of(params)), None
    if mesh is not None:
        # A new slot is sharded like its parameter's old slots, or else like the parameter.
        arrays = [*named_leaves(params).items(), *((x.address.parameter, x.value) for x in old)]
        known = {(n, jnp.shape(x)): s for n, x in arrays if n for s in shardings_of(x).values()}
        views = with_views(shardings_of(params), template, sharding_at)
        shapes = {name: shape_at(index) for name, index in views_in(template).items()}
        known = {(n, shapes[n]): s for n, s in views.items() if n in shapes} | known
        whole = NamedSharding(mesh, PartitionSpec())
        shardings = {
            index: known.get((leaf.keys[0].parameter, leaf.value.shape), whole)
            for index, leaf in wanted.items()
        }
    with on_mesh(mesh):
        return jax.jit(init, out_shardings=shardings, keep_unused=True)(params) if wanted else {}
