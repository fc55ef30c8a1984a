"""Float32 master weights under half-precision parameters."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.numerics import no_update
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import check_kind, frozen_names


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes `tx` train float32 copies of the bfloat16 and float16 parameters.

    Each parameter is its master, rounded, so updates too small for half precision still add up.
    If other code changes a parameter, its master gets the new value. Updates are float32.
    """
    return Masters(stage_of(tx)).as_optax()


class MasterState(NamedTuple):
    """The state of `master_weights`. `masters` is masked where a parameter is wide, or frozen."""

    masters: Tree
    inner: Any


def is_half(leaf: Any) -> bool:
    """Whether `leaf` has a floating-point dtype that is narrower than float32."""
    dtype = jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widen(tree: Tree) -> Tree:
    """`tree` with its half-precision leaves in float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_half(x) else x, tree)


@dataclasses.dataclass(frozen=True, eq=False)
class Masters(Stage):
    """The stage behind `master_weights`."""

    inner: Stage

    def init(self, params: Tree) -> MasterState:
        wide = widen(params)
        inner = self.inner.init(wide)
        halves = {n for n, p in named_leaves(params).items() if is_half(p)} - frozen_names(inner)
        masters = map_named(lambda name, p: p if name in halves else optax.MaskedNode(), wide)
        return MasterState(masters, inner)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, MasterState]:
        if params is None:
            raise TreeError("master_weights reads the parameters. Pass them to update.")
        masters, halves = _current(state, params), named_leaves(params)
        wide = with_leaves(params, masters)
        updates, inner = self.inner.update(widen(updates), state.inner, wide, **extra)
        changes = named_leaves(updates)
        for name, master in masters.items():
            masters[name] = (master + changes[name]).astype(master.dtype)
            rounded = masters[name].astype(halves[name].dtype).astype(master.dtype)
            changes[name] = update_to(halves[name], rounded)
        return with_leaves(updates, changes), MasterState(
            with_leaves(state.masters, masters), inner
        )

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        wide = with_leaves(params, _current(state, params))
        wide, inner = self.inner.step(widen(grads), state.inner, wide, **extra)
        masters = with_leaves(state.masters, named_leaves(wide))
        return optax.tree.cast_like(wide, params), MasterState(masters, inner)


def _current(state: MasterState, params: Tree) -> dict[str, jax.Array]:
    """The masters, except for entries whose parameter was set from outside, as by a `lookahead`."""
    check_kind(state, MasterState, "master_weights")
    halves = named_leaves(params)
    return {
        name: jnp.where(master.astype(halves[name].dtype) == halves[name], master, halves[name])
        for name, master in named_leaves(state.masters).items()
    }


def update_to(param: jax.Array, target: jax.Array) -> jax.Array:
    """The float32 update that takes `param` to `target`. One in half precision could miss it."""
    delta = target - param
    return jnp.where(delta == 0, no_update(delta), delta)
