"""A parameter's name: its tree path joined by dots, the same for every kind of tree."""

from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import jax
import optax
from flax import nnx
from flax.core import meta

from jaxoptim.core.errors import TreeError
from jaxoptim.core.rows import Rows

Tree: TypeAlias = Any
IsLeaf: TypeAlias = Callable[[Any], bool]


def _is_rows(node: Any) -> bool:
    return isinstance(node, Rows)


def _is_box(node: Any) -> bool:
    return isinstance(node, nnx.Variable | meta.AxisMetadata)


def _walk(tree: Tree, is_leaf: IsLeaf, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields (name, leaf) in flattening order. Flax's boxes add nothing to a name."""
    for path, node in jax.tree.leaves_with_path(tree, lambda x: is_leaf(x) or _is_box(x)):
        if _is_box(node) and not is_leaf(node):
            for content in _children(node):
                yield from _walk(content, is_leaf, prefix + path)
        else:
            yield jax.tree_util.keystr(prefix + path, simple=True, separator="."), node


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda x: x is not node)


def named_leaves(tree: Tree, is_leaf: IsLeaf = _is_rows) -> dict[str, Any]:
    """The leaves of `tree` by name. `Rows` count as one leaf."""
    leaves: dict[str, Any] = {}
    for name, leaf in _walk(tree, is_leaf):
        if name in leaves:
            raise TreeError(f"Two leaves of the tree are both named {name!r}. Rename one key.")
        leaves[name] = leaf
    return leaves


def map_named(function: Callable[[str, Any], Any], tree: Tree, is_leaf: IsLeaf = _is_rows) -> Tree:
    """A tree like `tree` that holds `function(name, leaf)`."""
    leaves = [function(name, leaf) for name, leaf in _walk(tree, is_leaf)]
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf), leaves)


def with_leaves(tree: Tree, leaves: dict[str, Any]) -> Tree:
    """`tree` with the leaves that `leaves` names replaced."""
    return map_named(leaves.get, tree)


def is_masked(node: Any) -> bool:
    """Whether `node` replaces parameters that optax has hidden from this stage."""
    return isinstance(node, optax.MaskedNode)


def collapse_masked(tree: Tree) -> Tree:
    """`tree` with one `MaskedNode` for each subtree that is masked throughout.

    jit rebuilds every node at each call, and each tower masks all the other towers' parameters.
    """

    def is_hidden(node: Any) -> bool:
        leaves = jax.tree.leaves(node, is_masked)
        return node is not tree and bool(leaves) and all(map(is_masked, leaves))

    return jax.tree.map(
        lambda x: optax.MaskedNode() if is_hidden(x) else x, tree, is_leaf=is_hidden
    )


def names_where(tree: Tree, condition: IsLeaf) -> set[str]:
    """The names of the nodes that meet `condition`, such as None or masked ones."""
    nodes = _walk(tree, lambda node: condition(node) or _is_rows(node))
    return {name for name, node in nodes if condition(node)}


def lineage(name: str) -> Iterator[str]:
    """Yields "a.b.c", "a.b", "a" and last "", which names the whole tree."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def nearest_in(name: str, names: Container[str]) -> str | None:
    """`name` or its nearest ancestor among `names`, if there is one."""
    return next((ancestor for ancestor in lineage(name) if ancestor in names), None)
