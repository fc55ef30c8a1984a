"""`per_layer`: treats each layer of a stacked leaf, or part of a joined leaf, as a parameter."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.core import meta

from jaxoptim.core.data import Data
from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import AS_TUPLE, Count, PositiveCount
from jaxoptim.core.globs import check_globs, matching
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.rows import Rows
from jaxoptim.core.rule import Rule
from jaxoptim.core.sharding import explicit_sharding, resharded
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.state import check_kind, unless_empty
from jaxoptim.core.views import (
    MARK,
    Index,
    ViewsState,
    index_text,
    joined,
    sharding_at,
    whole_along,
)


def per_layer(
    tx: optax.GradientTransformation,
    glob: str | Sequence[str],
    axis: int = 0,
    *,
    sizes: Sequence[int] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes `tx` treat each slice of some leaves as a separate parameter, like a layer in torch.

        jaxoptim.per_layer(jaxoptim.lamb(1e-3), "layers.*")

    Your params and gradients stay stacked. `tx` sees the slices of `layers.kernel` as the
    parameters `layers.kernel.#0`, `layers.kernel.#1` and so on. Each has its own slots, step count
    and norms.

    A glob that matches a leaf also matches its slices. To select the first four layers for a tower
    or a mask, use `"*.#[0-3]"`. In `active=`, such a leaf may have a vector with one flag for each
    slice.

    Args:
        tx: Any optax transformation.
        glob: One or more globs that select the stacked leaves by name.
        axis: The layer axis.
        sizes: For a leaf that joins several tensors, such as q, k and v: their lengths along
            `axis`. The parts then keep that axis.
    """
    return Cut([glob] if isinstance(glob, str) else glob, axis, sizes).wrap(tx)


@dataclasses.dataclass(frozen=True)
class Cut(Data, kind="cut"):
    """The arguments of `per_layer` as plain data, for a `Recipe`."""

    params: Annotated[Sequence[str], AS_TUPLE]
    axis: Count = 0
    sizes: Annotated[Sequence[PositiveCount], AS_TUPLE] | None = None

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`per_layer(tx, ...)` with these arguments."""
        return _Cutter(stage_of(tx), self).as_optax()

    def indices(self, name: str, shape: Sequence[int]) -> dict[str, Index]:
        """Maps the name of each view of a leaf to its index in the leaf."""
        if self.axis >= len(shape) or not shape[self.axis]:
            raise TreeError(
                f"per_layer cuts along axis {self.axis}, but {name!r} has shape {tuple(shape)}. "
                f"Give the axis of its layers, or leave it out with the glob {'!' + name!r}."
            )
        along: Sequence[int | range] = range(shape[self.axis])
        if self.sizes is not None:
            if sum(self.sizes) != shape[self.axis]:
                raise TreeError(
                    f"per_layer has sizes={self.sizes}, but axis {self.axis} of {name!r} has "
                    f"length {shape[self.axis]}. Give sizes that add up to it."
                )
            ends = itertools.accumulate(self.sizes, initial=0)
            along = [range(*pair) for pair in itertools.pairwise(ends)]
        whole = tuple(map(range, shape))
        before, after = whole[: self.axis], whole[self.axis + 1 :]
        return {f"{name}.{MARK}{n}": (*before, at, *after) for n, at in enumerate(along)}


def is_elementwise(tx: optax.GradientTransformation) -> bool:
    """Whether `tx` certainly updates each entry independently, and so needs no `per_layer`."""
    rules = [getattr(stage, "rule", None) for stage in stage_of(tx).walk() if not stage.parts()]
    return all(isinstance(r, Rule) and r.elementwise and not r.skips_zero_rows for r in rules)


_Views = Mapping[str, Mapping[str, Index]]
"""The views of each leaf that is split."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Cutter(Wrapper):
    inner: Stage
    cut: Cut

    def init(self, params: Tree) -> ViewsState:
        check_globs(self.cut.params, params, "per_layer")
        views = self._views(params)
        indices = {name: index for own in views.values() for name, index in own.items()}
        names: dict[str, Any] = {name: {index_text(at): {}} for name, at in indices.items()}
        inner = self.inner.init(self._split(params, views))
        return ViewsState(unless_empty(params, lambda: names), inner)

    def around(
        self, method: Method, grads: Tree, state: ViewsState, params: Tree, /, **extra: Any
    ) -> tuple[Tree, ViewsState]:
        check_kind(state, ViewsState, "per_layer")
        like = grads if params is None else params
        views = self._views(like)
        if "active" in extra:
            extra["active"] = _split_flags(extra["active"], views)
        if extra.get("grad") is not None:
            extra["grad"] = self._split(extra["grad"], views)
        if (value_fn := extra.get("value_fn")) is not None:
            extra["value_fn"] = functools.wraps(value_fn)(
                lambda pieces, **keywords: value_fn(self._merge(pieces, views, like), **keywords)
            )
        pieces = self._split(grads, views), state.inner, self._split(params, views)
        result, inner = method(*pieces, **extra)
        return self._merge(result, views, like), ViewsState(state.views, inner)

    def _views(self, tree: Tree) -> _Views:
        leaves = named_leaves(tree)
        chosen = sorted(matching(self.cut.params, leaves))
        return {name: self.cut.indices(name, jnp.shape(_dense(name, leaves))) for name in chosen}

    def _split(self, tree: Tree, views: _Views) -> Tree:
        """Replaces each selected leaf of `tree`, and its Flax variable, with a dict of views."""
        leaves, axis = named_leaves(tree), self.cut.axis

        def split(name: str, node: Any) -> Any:
            if name not in views or name not in leaves:
                return node
            leaf, indices = _dense(name, leaves), views[name].values()
            self._check_shape(name, leaf, views[name])
            sharding = explicit_sharding(leaf)
            leaf = resharded(leaf, whole_along(axis, sharding))
            if self.cut.sizes is None:
                pieces: Sequence[jax.Array] = jnp.unstack(leaf, axis=axis)
            else:
                pieces = jax.lax.split(leaf, self.cut.sizes, axis)
            return {
                f"{MARK}{n}": resharded(piece, sharding_at(sharding, index))
                for n, (piece, index) in enumerate(zip(pieces, indices, strict=True))
            }

        return map_named(split, tree, _is_whole)

    def _check_shape(self, name: str, leaf: Any, views: Mapping[str, Index]) -> None:
        if self.cut.indices(name, jnp.shape(leaf)) != views:
            raise TreeError(
                f"The gradient of {name!r} has shape {jnp.shape(leaf)}, which is not the shape "
                "of the parameter."
            )

    def _merge(self, tree: Tree, views: _Views, like: Tree) -> Tree:
        """The inverse of `_split`, in the containers of `like`."""
        found, axis = named_leaves(tree), self.cut.axis

        def merge(name: str, leaf: Any) -> Any:
            if name not in views:
                return found[name]
            return joined([found[view] for view in views[name]], axis, leaf)

        return map_named(merge, like)


def _is_whole(node: Any) -> bool:
    # Replace the Flax wrapper with its leaf, because its sharding annotation does not fit a slice.
    return isinstance(node, Rows | nnx.Variable | meta.AxisMetadata)


def _dense(name: str, leaves: Mapping[str, Any]) -> Any:
    if isinstance(leaves[name], Rows):
        raise TreeError(
            f"The gradient of {name!r} is Rows, which per_layer cannot cut. Use Rows.to_dense."
        )
    return leaves[name]


def _split_flags(active: Any, views: _Views) -> Any:
    """Replaces each vector of flags in `active` with one flag for each view."""

    def split(name: str, flag: Any) -> Any:
        if name not in views or jnp.shape(flag)[:1] != (len(views[name]),):
            return flag
        return {f"{MARK}{n}": each for n, each in enumerate(flag)}

    return map_named(split, active)
