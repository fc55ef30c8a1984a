"""The states of many towers of one kind, stored as one state.

jit takes a state apart and rebuilds it at every call. Separate towers each have three small
arrays, and a `MaskedNode` for each parameter of every other tower. That cost grows with the square
of their number, while a pool costs about as much as one tower.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoptim.core.names import Tree, collapse_masked, is_masked, map_named, named_leaves
from jaxoptim.core.numerics import choose, hidden
from jaxoptim.core.sharding import is_traced

# The fields of a state that are dicts by parameter name.
_BY_NAME = ("local", "synced", "members")


class Pool(NamedTuple):
    """Towers whose states have the same types and slots.

    Attributes:
        members: `{tower: {parameter: {}}}`. It holds no arrays.
        state: The state that one tower would have for all these parameters. A number that each
            tower has once, such as its rate, gains a last axis here, in the order of the towers'
            names. Only the optimizer's `count` is shared, unless the towers' counts differ.
    """

    members: dict[str, Any]
    state: Any

    @property
    def towers(self) -> list[str]:
        """The names of the towers, sorted."""
        return sorted(self.members)

    def names(self, tower: str) -> list[str]:
        """The parameters of a tower, sorted."""
        members = self.members[tower]
        return sorted(members) if isinstance(members, Mapping) else []

    def split(self) -> dict[str, Any]:
        """Each tower's own state. Its trees are flat dicts by name, without other towers' marks."""

        def flat(tree: Tree) -> dict[str, Tree]:
            leaves = named_leaves(tree)
            return {t: {n: leaves.get(n, optax.MaskedNode()) for n in names[t]} for t in names}

        names = {tower: self.names(tower) for tower in self.towers}
        return _Splitter(self, names, flat).split(self.state)

    def view(self, tower: str) -> Any:
        """One tower's state, as it would be outside a pool."""
        names = self.names(tower)

        def masked(tree: Tree) -> dict[str, Tree]:
            own = map_named(lambda name, x: x if name in names else optax.MaskedNode(), tree)
            return {tower: collapse_masked(own)}

        return _Splitter(self, {tower: names}, masked, copies=True).split(self.state)[tower]

    def refilled(self, states: Mapping[str, Any]) -> "Pool":
        """This pool with new states for its towers. It is the inverse of `split`."""
        # A pool without parameters has dummy scalars as members, and `self` may be only shapes.
        members = jax.tree.map(lambda _: jnp.zeros((), jnp.int32), self.members)
        return Pool(members, _merge(self, states, self.state, None))

    def with_own_counts(self) -> "Pool":
        """This pool with a count for each tower, so that `refilled` need not read the counts."""

        def spread(node: Any) -> Any:
            if hasattr(node, "inner"):
                return node._replace(inner=spread(node.inner))
            if "count" not in node._fields or has_own_counts(node):
                return node
            counts = jax.tree.map(lambda x: jnp.stack([x] * len(self.members), -1), node.count)
            return node._replace(count=counts)

        return self._replace(state=spread(self.state))

    def with_numbers(self, other: "Pool", condition: Any) -> "Pool":
        """This pool, with the counts and other numbers of `other`'s towers if `condition` holds."""
        shapes = (), (len(self.members),)
        return jax.tree.map(
            lambda x, y: choose(condition, y, x) if jnp.shape(x) in shapes else x, self, other
        )


def pool_of(states: Mapping[str, Any], members: dict[str, Any], params: Tree) -> Pool:
    """A new pool of these towers' states. `params` masks out the parameters of other towers."""
    pool = Pool(members, None)
    return pool._replace(state=_merge(pool, states, states[pool.towers[0]], params))


class _Splitter(NamedTuple):
    """Takes the states of the towers in `names` out of a pool.

    `subtrees` gives each tower's part of a tree like params. With `copies`, no two towers share a
    count, because a buffer can be donated only once.
    """

    pool: Pool
    names: dict[str, list[str]]
    subtrees: Callable[[Tree], dict[str, Tree]]
    copies: bool = False

    def split(self, node: Any) -> dict[str, Any]:
        fields = [self._field(node, field, value) for field, value in node._asdict().items()]
        return {tower: node._make(each[tower] for each in fields) for tower in self.names}

    def _field(self, node: Any, field: str, value: Any) -> dict[str, Any]:
        if field == "inner":
            return self.split(value)
        if field == "slow":
            return self.subtrees(value)
        if field == "slots":
            ((rule, slots),) = value.items()
            trees = {slot: self.subtrees(tree) for slot, tree in slots.items()}
            return {t: {rule: {slot: trees[slot][t] for slot in slots}} for t in self.names}
        if field in _BY_NAME:  # `synced` leaves frozen parameters out.
            return self._unless_empty(lambda names: {n: value[n] for n in names if n in value})
        if field == "scalars":
            return self._scalars(value, node.names)
        if field == "stacks":
            stacks = value if node.names else ()
            return {t: tuple(s for s in stacks if s.names[0] in n) for t, n in self.names.items()}
        if _is_clock(node, field) and not has_own_counts(node):
            return dict.fromkeys(self.names, jax.tree.map(_copy, value) if self.copies else value)
        positions = {t: i for i, t in enumerate(self.pool.towers) if t in self.names}
        return {
            t: _at(value, i) for t, i in zip(positions, hidden(positions.values()), strict=True)
        }

    def _scalars(self, vectors: Tree, all_names: list[str]) -> dict[str, Any]:
        positions = {name: index for index, name in enumerate(all_names)}
        # Towers of one parameter can be very many, so their kernels should be equal.
        alone = [names[0] for names in self.names.values() if len(names) == 1]
        starts = dict(zip(alone, hidden(positions[name] for name in alone), strict=True))

        def own(names: list[str]) -> Tree:
            if len(names) == 1:
                return _at(vectors, starts[names[0]], keepdims=True)
            return _at(vectors, np.array([positions[name] for name in names], np.int32))

        return self._unless_empty(own)

    def _unless_empty(self, by_name: Callable[[list[str]], Any]) -> dict[str, Any]:
        """A tower without parameters has a dummy scalar, as `state.unless_empty` explains."""
        return {t: by_name(n) if n else jnp.zeros((), jnp.int32) for t, n in self.names.items()}


def _merge(pool: Pool, states: Mapping[str, Any], like: Any, params: Tree) -> Any:
    """One state for all of `states`. Its trees are like `params`, or else like those of `like`."""
    names = {tower: pool.names(tower) for tower in pool.towers}
    filled = [tower for tower in names if names[tower]]

    def shares_count(node: Any) -> bool:
        return params is not None or not has_own_counts(node)

    def joined(trees: Mapping[str, Tree], old: Tree) -> Tree:
        leaves = {tower: named_leaves(trees[tower], is_masked) for tower in filled}
        new = {n: leaves[t].get(n, optax.MaskedNode()) for t in filled for n in names[t]}
        return map_named(new.get, old if params is None else params, is_masked)

    def merged(field: str, old: Any) -> Any:
        values = {tower: getattr(states[tower], field) for tower in names}
        if field == "inner":
            return _merge(pool, values, old, params)
        if field == "slow":
            return joined(values, old)
        if field == "slots":
            ((rule, slots),) = old.items()
            trees = {s: {t: values[t][rule][s] for t in filled} for s in slots}
            return {rule: {slot: joined(trees[slot], tree) for slot, tree in slots.items()}}
        if field in (*_BY_NAME, "scalars", "stacks") and not filled:
            return values[pool.towers[0]]
        if field in _BY_NAME:
            return {name: x for tower in filled for name, x in values[tower].items()}
        if field == "scalars":
            listed = (name for tower in filled for name in names[tower])
            return _in_name_order([values[tower] for tower in filled], list(listed))
        if field == "stacks":
            return tuple(itertools.chain(*(values[tower] for tower in filled)))
        if _is_clock(like, field) and _agree(values.values(), unknown=shares_count(like)):
            return values[pool.towers[0]]
        return jax.tree.map(lambda *numbers: jnp.stack(numbers, -1), *values.values())

    return like._make(merged(field, old) for field, old in like._asdict().items())


def _in_name_order(vectors: Iterable[Tree], names: list[str]) -> Tree:
    """The vectors joined into one, and sorted by the names of their entries."""
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *vectors)
    order = sorted(range(len(names)), key=names.__getitem__)
    return joined if names == sorted(names) else _at(joined, np.array(order, np.int32))


def _is_clock(node: Any, field: str) -> bool:
    return field == "count" and "slots" in node._fields


def has_own_counts(node: Any) -> bool:
    """Whether the `RuleState` of a pool has a count for each tower, as it has a rate for each."""
    count, rate = (getattr(jax.tree.leaves(x)[0], "ndim", 0) for x in (node.count, node.rate))
    return count == rate > 0


def _agree(counts: Collection[Any], unknown: bool) -> bool:
    """Whether the counts are equal, or `unknown` if they have no values yet."""
    first, *others = leaves = jax.tree.leaves(list(counts))
    if any(is_traced(x) or not hasattr(x, "item") for x in leaves):
        return unknown
    return all(x is first or np.array_equal(x, first) for x in others)


def _copy(leaf: Any) -> Any:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf


def _at(vectors: Tree, index: Any, keepdims: bool = False) -> Tree:
    """The entries at `index` of each last axis. A leaf may also be a shape, or a sharding."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(shape=leaf.shape[:-1] + ((1,) if keepdims else jnp.shape(index)))
        is_vector = isinstance(leaf, jax.Array | np.ndarray) and leaf.ndim
        return _take(leaf, index, keepdims) if is_vector else leaf

    return jax.tree.map(take, vectors)


# One trace, and outside jit one compiled program, serves all towers.
@functools.partial(jax.jit, static_argnums=2)
def _take(vector: jax.Array, index: jax.Array, keepdims: bool) -> jax.Array:
    if index.ndim:
        return vector[..., index]
    return jax.lax.dynamic_index_in_dim(
        vector, index, vector.ndim - 1, keepdims, allow_negative_indices=False
    )
