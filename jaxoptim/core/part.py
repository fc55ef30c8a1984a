"""One tower's parameters by name, without a mark for each parameter of the other towers."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import optax

from jaxoptim.core.names import Tree, is_masked, named_leaves, names_where


class Names(dict[str, None]):
    """Parameter names, indexed so that a glob need not be tried on all of them."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(dict.fromkeys(names))
        self._sorted = sorted(self)

    def starting_with(self, prefix: str) -> Iterator[str]:
        """Yields the names that have this prefix."""
        rest = range(bisect.bisect_left(self._sorted, prefix), len(self._sorted))
        names = map(self._sorted.__getitem__, rest)
        return itertools.takewhile(lambda name: name.startswith(prefix), names)


class Whole:
    """The tree that parts are taken from. Masks and globs refer to it, and not to one part."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    @functools.cached_property
    def leaves(self) -> dict[str, Any]:
        return named_leaves(self.tree)

    @functools.cached_property
    def names(self) -> Names:
        """The names of all parameters, including those that optax has masked out."""
        return Names([*self.leaves, *sorted(names_where(self.tree, is_masked))])

    @functools.cached_property
    def _structure(self) -> Any:
        return jax.tree.structure(self.tree)

    def holding(self, leaves: Mapping[str, Any]) -> Tree:
        """The tree with these leaves, and with all others masked out."""
        masked = optax.MaskedNode()
        return self._structure.unflatten([leaves.get(name, masked) for name in self.leaves])


@jax.tree_util.register_pytree_with_keys_class
class Part(dict[str, Any]):
    """A flat tree by name. It keeps the order of `whole`, on which the rounding of sums depends."""

    def __init__(self, whole: Whole, leaves: Iterable[tuple[str, Any]]) -> None:
        super().__init__(leaves)
        self.whole = whole

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        keyed = [(jax.tree_util.DictKey(name), leaf) for name, leaf in self.items()]
        return keyed, (self.whole, tuple(self))

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Iterable[Any]) -> "Part":
        whole, names = static
        return cls(whole, zip(names, leaves, strict=True))


def whole_of(tree: Tree) -> Whole:
    """The tree that `tree` is a part of, or else `tree` itself."""
    return tree.whole if isinstance(tree, Part) else Whole(tree)


def as_masked(tree: Tree) -> Tree:
    """`tree` as `optax.multi_transform` would give it to a tower."""
    return tree.whole.holding(tree) if isinstance(tree, Part) else tree
