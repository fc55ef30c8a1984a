"""The positions of torch's axes in an array that is stored in another order."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import jax.numpy as jnp

from jaxoptim.core.errors import ConfigError, TreeError
from jaxoptim.core.globs import check_globs, matching
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.views import leaf_of

Axes: TypeAlias = tuple[int | tuple[int, ...], ...]
"""The permutation for which `array.transpose(axes)` is the tensor as torch holds it. A tuple in it
lists axes that torch holds as one, such as an attention kernel's heads and their features."""

Layout: TypeAlias = Literal["auto", "torch", "flax"] | Mapping[str, Sequence[int | Sequence[int]]]
"""How weights are stored: as in torch (out, in, *window), as in Flax (*window, in, out), as in
Flax only for leaves named `kernel` ("auto"), or as in torch but for a mapping of glob to `Axes`."""


def flax_axes(ndim: int) -> Axes:
    """The `Axes` of a Flax kernel."""
    return (ndim - 1, ndim - 2, *range(ndim - 2)) if ndim > 1 else tuple(range(ndim))


def flat_axes(axes: Sequence[int | Sequence[int]]) -> tuple[int, ...]:
    """`axes` as a plain permutation."""
    return tuple(a for entry in axes for a in (entry if isinstance(entry, Sequence) else [entry]))


def check_layout(layout: Layout) -> None:
    """Raises unless `layout` is a `Layout`."""
    if not isinstance(layout, Mapping) and layout not in ("auto", "torch", "flax"):
        raise ConfigError(
            f"layout is {layout!r}. Use 'auto', 'torch', 'flax' or a mapping from globs to axes."
        )


def resolve_axes(layout: Layout, tree: Tree) -> dict[str, Axes]:
    """The `Axes` of each leaf of `tree`."""
    ranks = {name: jnp.ndim(leaf) for name, leaf in named_leaves(tree).items()}
    axes: dict[str, Axes] = {name: tuple(range(ndim)) for name, ndim in ranks.items()}
    if not isinstance(layout, Mapping):
        for name, ndim in ranks.items():
            is_kernel = leaf_of(name).rpartition(".")[2] == "kernel"
            if layout == "flax" or (layout == "auto" and is_kernel):
                axes[name] = flax_axes(ndim)
        return axes
    check_globs(layout, tree, "layout")
    for glob, order in layout.items():
        for name in matching([glob], ranks):
            if sorted(flat_axes(order)) != list(range(ranks[name])):
                raise TreeError(
                    f"layout gives {name!r} the axes {tuple(order)}, which are not a permutation "
                    f"of its {ranks[name]} axes."
                )
            axes[name] = tuple(tuple(a) if isinstance(a, Sequence) else a for a in order)
    return axes
