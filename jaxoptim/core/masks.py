"""A yes or no for each parameter, from a tree, a callable or globs."""

from collections.abc import Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core.errors import TreeError, listing, suggestion
from jaxoptim.core.globs import check_globs, matching
from jaxoptim.core.names import Tree, is_masked, lineage, named_leaves, names_where, nearest_in
from jaxoptim.core.part import as_masked

Mask: TypeAlias = Any
"""A glob or a list of them; a tree of bools, where one may cover a subtree; or a function
from the parameters to either."""


def resolve(mask: Mask, tree: Tree, role: str) -> dict[str, Any]:
    """The flag of each leaf of `tree`: a Python bool, unless the mask holds a traced one.

    Flags are matched by name, so the mask need not be the same kind of tree, and it may cover
    parameters that belong to other towers. A mask of None says yes to everything.
    """
    names = named_leaves(tree)
    if mask is None or not names:
        return dict.fromkeys(names, True)
    # An Equinox module full of bools is callable too, but it is a tree.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(as_masked(tree))
    globs = [mask] if isinstance(mask, str) else mask
    if isinstance(globs, list | tuple | set) and all(isinstance(glob, str) for glob in globs):
        check_globs(globs, tree, role)
        chosen = matching(globs, names)
        return {name: name in chosen for name in names}

    flags = {key: _as_flag(key, flag, role) for key, flag in named_leaves(mask).items()}
    if others := [key for key in flags if key not in names]:
        _check_keys(others, as_masked(tree), role)
    keys = {name: nearest_in(name, flags) for name in names}
    if missing := [name for name, key in keys.items() if key is None]:
        raise TreeError(
            f"{role} has no entry for {listing(missing)}. Give each parameter, or a subtree "
            "that holds it, True or False."
        )
    return {name: flags[key] for name, key in keys.items() if key is not None}


def resolve_static(mask: Mask, tree: Tree, role: str) -> dict[str, bool]:
    """`resolve` for a mask that decides what is compiled."""
    flags = resolve(mask, tree, role)
    if traced := [name for name, flag in flags.items() if not isinstance(flag, bool)]:
        raise TreeError(f"{role} is traced for {listing(traced)}. Use Python bools.")
    return flags


def _as_flag(key: str, flag: Any, role: str) -> Any:
    if isinstance(flag, int | np.generic | np.ndarray | jax.Array) and jnp.ndim(flag) == 0:
        return flag.astype(bool) if isinstance(flag, jax.core.Tracer) else bool(flag)
    raise TreeError(f"{role} needs one bool per parameter, but has {flag!r:.60} at {key!r}.")


def _check_keys(keys: Collection[str], tree: Tree, role: str) -> None:
    absent = names_where(tree, lambda node: node is None or is_masked(node))
    known = {ancestor for name in [*named_leaves(tree), *absent] for ancestor in lineage(name)}
    for key in keys:
        if key not in known and nearest_in(key, absent) is None:
            raise TreeError(
                f"{role} names {key!r}, which is not a parameter. "
                f"{suggestion(key, sorted(known - {''}))}"
            )
