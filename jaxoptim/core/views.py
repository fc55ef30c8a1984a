"""Views: the pieces into which `per_layer` splits a leaf. Each is a parameter with its own name.

The views of `layers.kernel` are `layers.kernel.#0`, `layers.kernel.#1` and so on. A view can be
split again, for example a layer into its experts: `layers.kernel.#0.#5`.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxoptim.core.names import Tree
from jaxoptim.core.sharding import explicit_sharding, resharded

Index: TypeAlias = tuple[int | range, ...]
"""The position of a piece in an array, with one entry for each axis. An int removes its axis."""

MARK = "#"
_Value = TypeVar("_Value")


class ViewsState(NamedTuple):
    """The state of `per_layer`. `views` is `{name: {index as text: {}}}`, and holds no arrays."""

    views: Any
    inner: Any


def index_text(index: Index) -> str:
    """An index in NumPy's notation, such as "3,0:16"."""
    return ",".join(f"{at.start}:{at.stop}" if isinstance(at, range) else str(at) for at in index)


def parse_index(text: str) -> Index:
    """The inverse of `index_text`."""
    entries = (list(map(int, entry.split(":"))) for entry in text.split(","))
    return tuple(range(*at) if len(at) > 1 else at[0] for at in entries)


def as_slices(index: Index) -> tuple[int | slice, ...]:
    """Converts `index` to the form that indexes an array."""
    return tuple(slice(at.start, at.stop) if isinstance(at, range) else at for at in index)


def shape_at(index: Index) -> tuple[int, ...]:
    """The shape of the piece at `index`."""
    return tuple(len(at) for at in index if isinstance(at, range))


def piece_at(array: Any, index: Index) -> jax.Array:
    """The piece of `array` at `index`, on any kind of mesh."""
    sharding = uncut = explicit_sharding(array)
    for axis, at in enumerate(index):
        if at != range(jnp.shape(array)[axis]):
            uncut = whole_along(axis, uncut)
    return resharded(resharded(array, uncut)[as_slices(index)], sharding_at(sharding, index))


def parent_of(view: str) -> str:
    """The name of the leaf or view that `view` is a piece of."""
    return view.rpartition(f".{MARK}")[0]


def leaf_of(name: str) -> str:
    """The name of the leaf that contains a view. Other names are returned unchanged."""
    return name.partition(f".{MARK}")[0]


def views_in(state: Tree) -> dict[str, Index]:
    """Each view in an optimizer's state, with its index in its parent. Parents come first."""
    found: dict[str, Index] = {}
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ViewsState)):
        if isinstance(node, ViewsState) and isinstance(node.views, Mapping):
            found |= {name: parse_index(text) for name, (text,) in node.views.items()}
            found |= views_in(node.inner)
    return found


def by_parent(views: Mapping[str, Index]) -> dict[str, dict[str, Index]]:
    """Groups the views by their parent."""
    children = collections.defaultdict[str, dict[str, Index]](dict)
    for name, index in views.items():
        children[parent_of(name)][name] = index
    return dict(children)


def with_parents(names: set[str], state: Tree) -> set[str]:
    """`names`, and each leaf whose views are all among them."""
    names = set(names)
    for parent, children in reversed(by_parent(views_in(state)).items()):
        if names.issuperset(children):
            names.add(parent)
    return names


def with_views(
    values: Mapping[str, _Value], state: Tree, take: Callable[[_Value, Index], _Value]
) -> dict[str, _Value]:
    """Adds `take(parent's value, index)` to `values` for each view of the leaves in it."""
    values = dict(values)
    for name, index in views_in(state).items():
        if parent_of(name) in values:
            values[name] = take(values[parent_of(name)], index)
    return values


def as_leaves(values: Mapping[str, Any], current: Mapping[str, Any], state: Tree) -> dict[str, Any]:
    """Adds to `values` each leaf that has a view in it. Other views come from `current`."""
    values = dict(values)
    for parent, views in reversed(by_parent(views_in(state)).items()):
        if not values.keys().isdisjoint(views):
            indices, like = list(views.values()), current[parent]
            axis = next((n for n, at in enumerate(indices[0]) if at != range(like.shape[n])), 0)
            pieces = [values.get(view, current[view]) for view in views]
            values[parent] = joined(pieces, axis, like)
    return values


def joined(pieces: Sequence[Any], axis: int, like: Any) -> jax.Array:
    """Joins `pieces` along `axis`, into an array with the rank and sharding of `like`."""
    sharding = explicit_sharding(like)
    if jnp.ndim(pieces[0]) < jnp.ndim(like):
        return resharded(jnp.stack(pieces, axis), sharding)
    pieces = [resharded(piece, whole_along(axis, sharding)) for piece in pieces]
    return resharded(jnp.concatenate(pieces, axis), sharding)


def whole_along(axis: int, sharding: NamedSharding | None) -> NamedSharding | None:
    """`sharding` with `axis` replicated. An explicit mesh cannot split or join a sharded axis."""
    if sharding is None:
        return None
    spec = (None if at == axis else names for at, names in enumerate(sharding.spec))
    return sharding.update(spec=PartitionSpec(*spec))


def sharding_at(sharding: Any, index: Index) -> Any:
    """The sharding of a piece: its array's, on the remaining axes that still divide evenly."""
    if not isinstance(sharding, NamedSharding):
        return sharding

    def divides(names: Any, length: int) -> bool:
        return length % math.prod(sharding.mesh.shape[n] for n in jax.tree.leaves(names)) == 0

    pairs = zip(sharding.spec, index, strict=False)
    spec = [
        names if divides(names, len(at)) else None for names, at in pairs if isinstance(at, range)
    ]
    return sharding.update(spec=PartitionSpec(*spec))
